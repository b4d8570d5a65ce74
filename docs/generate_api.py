"""Write docs/api.md from the docstrings of the public names: `make docs`."""

import dataclasses
import importlib
import inspect
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import docstring_parser
import torch

import diffperf
from diffperf.training.settings import TrainerConfig

PAGE = Path(__file__).with_name("api.md")
MODULES = ("diffperf", *(f"diffperf.{name}" for name in (*diffperf._PUBLIC_MODULES, "patching")))
INTRODUCTION = """# API reference

`make docs` generates this page from the docstrings. Every example assumes `import torch` and `import diffperf`."""


def list_public_objects() -> Iterator[tuple[str, str, Any]]:
    """Yield the module, the name and the object of each public function and class, once."""
    seen = set()
    for module_name in MODULES:
        module = importlib.import_module(module_name)
        for name in module.__all__:
            if callable(value := getattr(module, name)) and value not in seen:
                seen.add(value)
                yield module_name, name, value


def list_public_members(kind: type) -> Iterator[tuple[str, Any]]:
    """Yield the methods with an example in their docstring, and the documented properties of a class that has any."""
    members = {name: value for name, value in inspect.getmembers(kind) if name == "__call__" or name[0] != "_"}
    methods = {name: value for name, value in members.items() if _is_ours(value) and ">>>" in (value.__doc__ or "")}
    yield from methods.items()
    for name, value in vars(kind).items():
        if methods and isinstance(value, property) and name in members and value.__doc__:
            yield name, value


def _is_ours(value: Any) -> bool:
    return inspect.isroutine(value) and (getattr(value, "__module__", None) or "").startswith("diffperf")


def format_signature(name: str, value: Any) -> str:
    if isinstance(value, property):
        return name
    parameters = [each for each in inspect.signature(value).parameters.values() if each.name != "self"]
    signature = inspect.Signature([each.replace(annotation=each.empty) for each in parameters])
    return f"{name}{signature}".replace(repr(torch.randn_like), "torch.randn_like")


def describe_parameters(value: Any, docstring: docstring_parser.Docstring) -> dict[str, str | None]:
    """A dataclass describes each field in a string below it."""
    descriptions: dict[str, str | None] = {}
    value = TrainerConfig if value is diffperf.Trainer else value
    for base in reversed(value.__mro__) if dataclasses.is_dataclass(value) and isinstance(value, type) else ():
        if dataclasses.is_dataclass(base):
            attributes = docstring_parser.parse_from_object(base).params
            descriptions |= {each.arg_name: each.description for each in attributes if each.args[0] == "attribute"}
    descriptions = {name: text for name, text in descriptions.items() if name in inspect.signature(value).parameters}
    return descriptions | {each.arg_name: each.description for each in docstring.params}


def format_entry(heading: str, name: str, value: Any) -> Iterator[str]:
    def join_lines(text: str | None) -> str:
        return re.sub(r"\s+", " ", text or "")

    docstring = docstring_parser.parse(inspect.getdoc(value) or "", docstring_parser.DocstringStyle.GOOGLE)
    yield f"{heading} {name}"
    yield f"`{format_signature(name, value)}`"
    yield (docstring.description or "").strip()
    yield "\n".join(f"- `{key}`: {join_lines(text)}" for key, text in describe_parameters(value, docstring).items())
    for title, sections in (("Returns", docstring.many_returns), ("Raises", docstring.raises)):
        for section in sections:
            prefix = f"{section.type_name}: " if section.type_name else ""
            yield f"**{title}:** {prefix}{join_lines(section.description)}"
    for example in docstring.examples:
        yield f"```pycon\n{re.sub(r' *# doctest:.*', '', example.description or '')}\n```"


def render_page() -> str:
    paragraphs, current_module = [INTRODUCTION], None
    for module_name, name, value in list_public_objects():
        if module_name != current_module:
            paragraphs.append(f"## {(current_module := module_name)}")
        paragraphs += format_entry("###", name, value)
        for member_name, member in list_public_members(value) if isinstance(value, type) else ():
            paragraphs += format_entry("####", f"{name}.{member_name}", member)
    return "\n\n".join(filter(None, paragraphs)) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render_page(), encoding="utf-8")
