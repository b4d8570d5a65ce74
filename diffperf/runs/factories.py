"""module:factory, the user's own network or data.

A run directory never makes code run. Only a name that the user has just given goes to `import_factory`, and whatever
builds a network or opens data takes the function, and imports nothing.
"""

import pkgutil
import re
from collections.abc import Callable
from typing import Any, NamedTuple

Factory = Callable[..., Any]


class Factories(NamedTuple):
    network: Factory | None = None
    data: Factory | None = None


def is_factory(name: str | None) -> bool:
    return name is not None and re.fullmatch(r"\w+(\.\w+)*:\w+(\.\w+)*", name) is not None


def import_factory(flag: str, name: str | None) -> Factory | None:
    """Import the callable `name`, or return None unless it has the form module:factory."""
    if name is None or not is_factory(name):
        return None
    try:
        factory = pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise ValueError(f"{flag} {name}: {error}; the module must be in the current directory or installed") from error
    if not callable(factory):
        raise ValueError(f"{flag} {name} must be a function or a class, not {type(factory).__name__}")
    return factory


def require_factory(factory: Factory | None, flag: str, name: str | None) -> Factory:
    if factory is None:
        raise ValueError(
            f"the run was trained with {flag} {name}, and a run directory never makes code run; name that factory again"
        )
    return factory
