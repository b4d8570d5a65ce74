"""Reads the loops of a kernel out of its PTX."""

import re

WIDE_LOAD = r"ld\.global[\w.:]*\.v4\.[buf]32"


def split_kernels(ptx):
    """Return the body of each kernel in `ptx`, by name."""
    functions = re.split(r"(?=\.entry |\.func )", ptx)
    return {name[1]: function for function in functions if (name := re.match(r"\.entry (\w+)", function))}


def find_loops(ptx):
    """Return the text of each outermost loop: a strongly connected component of the control-flow graph."""
    ended = re.sub(r"\bbra\b.*;|\bret;", lambda jump: jump[0] + "\0", ptx)
    blocks = re.split(r"(?m)\0|^(?=\$L__BB\w+:)", ended)
    label_indices = {
        label[1]: index for index, block in enumerate(blocks) if (label := re.match(r"(\$L__BB\w+):", block))
    }

    def find_successors(index):
        jump = re.search(r"(@!?%p\d+\s+)?(?:bra(?:\.uni)?\s+(\$\w+)|\bret);\Z", blocks[index])
        falls_through = (jump is None or jump[1]) and index + 1 < len(blocks)
        return [index + 1] * bool(falls_through) + ([label_indices[jump[2]]] if jump and jump[2] else [])

    successors = [find_successors(index) for index in range(len(blocks))]

    def find_reachable(index):
        found, pending = set(), list(successors[index])
        while pending:
            if (block := pending.pop()) not in found:
                found.add(block)
                pending += successors[block]
        return found

    reachable = [find_reachable(index) for index in range(len(blocks))]
    cycles = {
        frozenset(other for other in targets if index in reachable[other]) for index, targets in enumerate(reachable)
    }
    return ["".join(blocks[index] for index in sorted(cycle)) for cycle in cycles if cycle]


def count_float64_instructions(ptx):
    """Count the arithmetic, comparison and conversion instructions that run on the float64 units."""
    return len(re.findall(r"^\s*(?:@!?%p\d+\s+)?(?!ld\.|st\.|mov\.|selp\.)[a-z][\w.]*\.f64\b", ptx, re.MULTILINE))


def count_float64_in_loops(ptx, load=WIDE_LOAD):
    """Count the float64 instructions in each loop that contains a match of `load`."""
    return [count_float64_instructions(loop) for loop in find_loops(ptx) if re.search(load, loop)]
