"""Settings that are both keywords in Python and flags of a command.

Each is declared once, as a field of a dataclass: its type holds its range or its choices, and its docstring its help.

    lr: Positive[float | None] = None
"""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass, fields
from numbers import Real
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, TypeVar, Union, get_args, get_origin

T = TypeVar("T")


@dataclass(frozen=True)
class Range:
    """A constraint on a number, or on each number of a sequence. None satisfies every range."""

    description: str
    contains: Callable[[float], bool]


def between(low: float, high: float) -> Range:
    return Range(f"between {low} and {high}", lambda value: low <= value <= high)


def at_least(low: float) -> Range:
    return Range(f"at least {low}", lambda value: low <= value < math.inf)


Positive = Annotated[T, Range("positive", lambda value: 0 < value < math.inf)]
NonNegative = Annotated[T, at_least(0)]
Finite = Annotated[T, Range("finite", math.isfinite)]
Fraction = Annotated[T, between(0, 1)]
FractionBelowOne = Annotated[T, Range("at least 0 and below 1", lambda value: 0 <= value < 1)]


class SettingError(ValueError):
    """An invalid setting. The message names settings in backticks, and `group` is their flags' prefix."""

    def __init__(self, message: str, group: str | None = None) -> None:
        super().__init__(message)
        self.group = group

    def format_with_flags(self) -> str:
        prefix = f"--{self.group}." if self.group else "--"
        return re.sub(r"`(\w+)`", lambda name: prefix + name[1].replace("_", "-"), str(self))


def check_setting(name: str, value: Any, annotation: Any, group: str | None = None) -> None:
    """Raise SettingError for a value outside the annotation's ranges, or one that its Literal does not list."""
    members = flatten_annotation(annotation)
    choices = [choice for member in members if get_origin(member) is Literal for choice in get_args(member)]
    if (isinstance(value, str) and value in choices) or (value is None and NoneType in members):
        return
    is_number = float in members and isinstance(value, Real)
    if choices and not is_number and type(value) not in members:
        raise SettingError(f"`{name}` must be {describe_type(annotation)}, not {value!r}", group)
    numbers = value if isinstance(value, tuple | list) else [value]
    for member in members:
        if isinstance(member, Range) and value is not None and not all(map(member.contains, numbers)):
            raise SettingError(f"`{name}` must be {member.description}, not {value}", group)


def describe_type(annotation: Any) -> str:
    """Describe the values of a setting for an error message, as in "a number or one of auto"."""
    names = {bool: "true or false", int: "an integer", float: "a number", str: "a string"}
    descriptions = []
    for member in flatten_annotation(annotation):
        if get_origin(member) is Literal:
            descriptions.append(f"one of {', '.join(get_args(member))}")
        elif get_origin(member) is tuple:
            count = "" if ... in get_args(member) else f"{len(get_args(member))} "
            descriptions.append(f"a list of {count}{'integers' if int in get_args(member) else 'numbers'}")
        elif isinstance(member, type) and member in names:
            descriptions.append(names[member])
    return " or ".join(descriptions)


def flatten_annotation(annotation: Any) -> list[Any]:
    """Return the alternatives of a union, followed by the metadata of `Annotated`."""
    if get_origin(annotation) in (Annotated, Union, UnionType):
        return [member for argument in get_args(annotation) for member in flatten_annotation(argument)]
    return [annotation]


def check_settings(settings: Any, group: str | None = None) -> None:
    for field in fields(settings):
        check_setting(field.name, getattr(settings, field.name), field.type, group)


def extract_settings(source: object, settings_class: Any) -> dict[str, Any]:
    """Return the attributes of `source` that are fields of the dataclass `settings_class`."""
    return {field.name: getattr(source, field.name) for field in fields(settings_class)}
