"""A network's keyword arguments: which of them have a row for each sample, and their unconditional values."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, is_dataclass
from numbers import Number
from typing import Any

import numpy as np
import torch
from torch import Tensor

from diffperf.runtime.torch_internals import pytree

Conditions = Mapping[str, Any]
type Path = tuple[Any, ...]  # The pytree keys from the conditions to one value.

# Arguments of diffusers' models that have a row for each token, unless they have a third axis for the batch.
SHARED_NAMES = frozenset({"img_ids", "txt_ids", "image_rotary_emb"})


@dataclass(frozen=True, eq=False)
class Shared:
    """Mark a condition as shared by the whole batch, so that it is never split, repeated or expanded.

    Args:
        value: What the network receives: a tensor of any shape, or any other object.

    Example:
        >>> causal_mask = diffperf.Shared(torch.ones(4, 4).tril())  # Four tokens, even in a batch of four samples.
        >>> trainer.step(x0, causal_mask=causal_mask)  # doctest: +SKIP
    """

    value: Any


# As a pytree node, its tensors are found by whatever copies or checks the conditions.
pytree.register_pytree_node(
    Shared,
    lambda shared: ([shared.value], None),
    lambda children, _: Shared(*children),
    flatten_with_keys_fn=lambda shared: ([(pytree.GetAttrKey("value"), shared.value)], None),
)


def _is_marked(value: Any) -> bool:
    return isinstance(value, Shared)


def _is_shared(path: Path, value: Any) -> bool:
    is_matrix = isinstance(value, Tensor) and value.ndim == 2
    return _is_marked(value) or (is_matrix and any(getattr(step, "key", None) in SHARED_NAMES for step in path))


def _format_path(path: Path) -> str:
    return f"{path[0].key}{pytree.keystr(path[1:])}"


def mark_shared(conditions: Conditions) -> Conditions:
    """Wrap the tensors of `SHARED_NAMES` in `Shared`, so that the type alone identifies every shared condition."""

    def mark(path: Path, value: Any) -> Any:
        return Shared(value) if _is_shared(path, value) and not _is_marked(value) else value

    return pytree.tree_map_with_path(mark, dict(conditions), is_leaf=_is_marked)


def unwrap_shared(conditions: Conditions) -> Conditions:
    """Replace each `Shared` by its value. A condition without one stays the same object."""

    def unwrap(condition: Any) -> Any:
        if isinstance(condition, Tensor) or not any(map(_is_marked, pytree.tree_leaves(condition, _is_marked))):
            return condition
        return pytree.tree_map_only(Shared, lambda shared: unwrap(shared.value), condition, is_leaf=_is_marked)

    return {name: unwrap(condition) for name, condition in conditions.items()}


def expand_conditions(conditions: Conditions, count: int, device: torch.device) -> Conditions:
    """Validate the device of each tensor in `conditions`, and expand those with a single row to `count` rows."""

    def expand_row(path: Path, leaf: Any) -> Any:
        if not isinstance(leaf, Tensor) or leaf.ndim == 0:
            return leaf
        if leaf.device != device:
            raise ValueError(f"the condition {_format_path(path)} is on {leaf.device}, and the network on {device}")
        return leaf.expand(count, *leaf.shape[1:]) if leaf.shape[0] == 1 and not _is_shared(path, leaf) else leaf

    return pytree.tree_map_with_path(expand_row, dict(conditions), is_leaf=_is_marked) if conditions else conditions


def map_rows(function: Callable[[Any], Any], conditions: Conditions, count: int) -> Conditions:
    """Apply `function` to each condition that has `count` rows and is not shared by the batch."""

    def is_list_of_rows(value: Any) -> bool:
        return (
            isinstance(value, list) and len(value) == count and not any(isinstance(x, Tensor | Shared) for x in value)
        )

    def apply(path: Path, value: Any) -> Any:
        if _is_shared(path, value):
            return value
        if isinstance(value, Mapping) or is_dataclass(value):
            kind = type(value).__name__
            raise TypeError(f"the condition {path[0].key} holds a {kind}, whose rows cannot be found; give a dict")
        has_rows = isinstance(value, Tensor | np.ndarray) and value.shape[:1] == (count,)
        return function(value) if has_rows or is_list_of_rows(value) else value

    return pytree.tree_map_with_path(apply, dict(conditions), is_leaf=lambda x: _is_marked(x) or is_list_of_rows(x))


def pad_batch(x0: Tensor, conditions: Conditions, multiple: int) -> tuple[Tensor, Conditions]:
    """Pad the batch with its own first samples, until its size is a multiple of `multiple`."""
    count = len(x0)
    if count % multiple == 0:
        return x0, conditions
    rows = [row % count for row in range(count + -count % multiple)]
    repeated = map_rows(
        lambda value: [value[i] for i in rows] if isinstance(value, list) else value[rows], conditions, count
    )
    return x0[rows], repeated


def drop_conditions(conditions: Conditions, unconditional: Conditions, rows: Tensor | None = None) -> Conditions:
    """Replace conditions by their `unconditional` values: in all rows, or where the boolean (B,) `rows` is True.

    At every depth, a key that `unconditional` omits keeps its value.
    """

    def replace(path: Path, given: Any, null_value: Any) -> Any:
        null_value = null_value.value if isinstance(null_value, Shared) else null_value
        if _is_shared(path, given):
            if rows is not None:
                raise ValueError(f"{_format_path(path)} is shared by the batch, so it cannot be dropped per sample")
            value = given.value if isinstance(given, Shared) else given
            return Shared(
                torch.full_like(value, null_value)
                if isinstance(value, Tensor) and _is_number(null_value)
                else null_value
            )
        if isinstance(given, Mapping) and isinstance(null_value, Mapping):
            if missing := [_format_path((*path, pytree.MappingKey(key))) for key in null_value if key not in given]:
                raise ValueError(f"`unconditional` has {', '.join(sorted(missing))}, which the conditions lack")
            return {
                **given,
                **{key: replace((*path, pytree.MappingKey(key)), given[key], null_value[key]) for key in null_value},
            }
        if isinstance(given, list | tuple) and isinstance(null_value, list | tuple) and len(given) == len(null_value):
            items = [
                replace((*path, pytree.SequenceKey(index)), given[index], item) for index, item in enumerate(null_value)
            ]
            return type(given)(*items) if hasattr(given, "_fields") else type(given)(items)
        if isinstance(given, Tensor) and (isinstance(null_value, Tensor) or _is_number(null_value)):
            return _replace_tensor(path, given, null_value, rows)
        is_nested = not (pytree.tree_is_leaf(given) and pytree.tree_is_leaf(null_value))
        if null_value is not None and (is_nested or isinstance(given, Tensor)):
            raise ValueError(
                f"`unconditional` must have the structure of the condition {_format_path(path)}, "
                f"but has a {type(null_value).__name__} that does not match its {type(given).__name__}"
            )
        if rows is not None and given is not null_value:
            raise TypeError(f"to drop {_format_path(path)} per sample, it and its `unconditional` must be tensors")
        return null_value

    return replace((), conditions, unconditional)


def _is_number(value: Any) -> bool:
    return isinstance(value, Number | np.bool_)


def _replace_tensor(path: Path, given: Tensor, null_value: Any, rows: Tensor | None) -> Tensor:
    null_value = (
        null_value.to(given.device, given.dtype) if isinstance(null_value, Tensor) else given.new_full((), null_value)
    )
    try:
        if rows is not None:
            return torch.where(rows.view(-1, *[1] * (given.ndim - 1)), null_value, given)
        # An empty prompt may have another length than the prompts.
        return (
            null_value.expand(given.shape[0], *null_value.shape[1:])
            if null_value.ndim == given.ndim > 0
            else null_value.expand_as(given)
        )
    except RuntimeError as error:
        raise ValueError(
            f"`unconditional` has shape {tuple(null_value.shape)} for {_format_path(path)}, "
            f"which does not broadcast to that condition's {tuple(given.shape)}"
        ) from error
