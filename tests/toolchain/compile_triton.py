"""Compile the Triton kernels without a GPU: `python -m tests.toolchain.compile_triton sm_90 sm_120`.

The real launchers run on CPU tensors, and each launch is replaced by a compilation, so the kernels get the same
signatures as on a GPU. It prints one JSON line per compilation. `--named` selects kernels by a substring, `--once`
compiles one configuration per kernel, and `--widest` adds those that need the most shared memory.
"""

import argparse
import json
import re
from functools import partialmethod
from itertools import chain

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from diffperf import kernels
from diffperf.backends import registry
from tests.ops import cases
from tests.ops.backends import Backend
from tests.toolchain import muon_examples, ptx, tangent_examples

TARGETS = {f"sm_{n}": ("cuda", n, 32) for n in (80, 86, 89, 90, 120)} | {"gfx942": ("hip", "gfx942", 64)}
WIDE_LOADS = ("ld.global.v4.b32", "ld.global.v2.b64", "cp.async.cg")


class CompileOnlyDriver:
    def __init__(self, target):
        self.name = target

    def get_current_target(self):
        return GPUTarget(*TARGETS[self.name])

    def get_current_device(self):
        return list(TARGETS).index(self.name)  # Triton keeps a target and its kernels for each device

    def get_current_stream(self, device):
        return 0


def generate_cases():
    wide = {"batch": 2, "sample": (32, 8, 8)}
    for make in (*cases.LOSSES, *cases.MAPS, cases.group_norm_silu):
        yield make(**wide)
    yield cases.grouped_mmd(1, (2048,), 5, 3).with_options(kernel="rbf", unbiased=True, return_terms=True)
    yield (
        cases.imm_loss(1, (64,), 6).with_options(schedule="cosine", kernel="pseudo_huber").map_data(torch.Tensor.half)
    )
    yield cases.td_loss().with_options(weighting="student", coupling="shared")
    yield cases.edm_loss(1, (4096,)).map_data(torch.Tensor.bfloat16)
    channels_last = cases.group_norm_silu(2, (96, 8, 8), 8).map_data(
        lambda x: x.half().to(memory_format=torch.channels_last)
    )
    yield channels_last
    yield cases.group_norm(1, (32, 64, 64), 1)
    yield cases.layer_norm_modulate(2, (16, 768))
    # Triton turns an integer argument that is 1 into a constant, which takes other paths through its compiler.
    yield cases.grouped_mmd(1, (), 1).with_options(kernel="quadratic").map_data(torch.Tensor.double)
    yield from (make(1, ()) for make in (cases.td_loss, cases.edm_input))
    yield cases.group_norm_silu(1, (6,))
    yield cases.group_norm_silu(2, (35, 3), 7)
    yield cases.layer_norm_modulate(1, (1, 1))
    yield cases.gated_layer_norm_modulate(2, (16, 768)).with_options(dtype=torch.float16)
    yield cases.gated_layer_norm_modulate(2, (16, 768)).with_options(save_input=True)


def generate_widest_cases():
    yield from (cases.large_set_mmd(1, (d,)) for d in (128, 512))
    yield cases.gated_layer_norm_modulate(1, (2, 16384)).with_options(dtype=torch.float16)
    yield cases.group_norm_silu(1, (2048, 8, 8), 1).map_data(lambda x: x.to(memory_format=torch.channels_last))


def find_rounded_constants(ttir):
    """Return the float64 constants in `ttir` that were rounded to float32."""
    found = re.findall(r"arith.constant (?:dense<)?([-+.\deE]+)>? : (?:tensor<[\dx]+)?f64", ttir)
    values = torch.tensor([float(text) for text in found], dtype=torch.float64)
    return values[(values == values.float()) & (values * 2**16 % 1 != 0)].tolist()


def make_compile_only_launcher(kernel, is_selected, grid):
    name = f"{kernel.__module__}.{kernel.__name__}"

    def compile_kernel(*args, **kwargs):
        if not is_selected(name):
            return
        compiled = kernel.warmup(*args, grid=grid, **kwargs)
        code = compiled.asm.get("ptx", "")
        report = {
            "kernel": name,
            "arch": compiled.metadata.target.arch,
            "binary_bytes": len(compiled.kernel),
            "shared_bytes": compiled.metadata.shared,
            "float32_scalars": [name for name, kind in compiled.src.signature.items() if kind == "fp32"],
            "rounded_constants": find_rounded_constants(compiled.asm["ttir"]),
            "loads_16_bytes": any(op in code for op in WIDE_LOADS),
            "exact": any(name == "EXACT" and value for name, value in zip(kernel.arg_names, args, strict=False)),
            "fuses": kwargs.get("enable_fp_fusion"),
            "fusable": len(re.findall(r"\b(?:mul|add|sub)\.f32", code)),  # ptxas never fuses those marked .rn
            "float64": ptx.count_float64_instructions(code),
            "float64_in_loops": ptx.count_float64_in_loops(code),
        }
        print(json.dumps(report), flush=True)

    return compile_kernel


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("targets", nargs="+", choices=TARGETS)
    parser.add_argument("--named", default="")
    parser.add_argument("--once", action="store_true")
    parser.add_argument("--widest", action="store_true")
    args, seen, backend = parser.parse_args(), set(), Backend("triton", "triton")

    def is_selected(name):
        is_repeat = name in seen
        seen.add(name)
        return args.named in name and not (args.once and is_repeat)

    JITFunction.__getitem__ = partialmethod(make_compile_only_launcher, is_selected)
    registry.LOADERS["triton"] = lambda: registry.LoadedBackend(kernels, ("cpu",), "compiled only")
    for target in args.targets:
        triton.runtime.driver.set_active(CompileOnlyDriver(target))
        seen.clear()
        for case in chain(generate_cases(), generate_widest_cases() if args.widest else ()):
            cases.run_case(case, backend)
        tangent_examples.launch_kernels(backend, args.widest)
        muon_examples.launch_kernels()


if __name__ == "__main__":
    main()
