"""Finding the tensors in arguments and results: in lists, tuples, dicts and dataclasses."""

import copy
from collections.abc import Callable
from typing import Any

from torch import Tensor

from minitrain.torch_internals import tree_map


def tensors_in(value: Any) -> list[Tensor]:
    """List the tensors in `value`."""
    # Modes call this for every operation, and torch's `tree_leaves` takes several times as long.
    if isinstance(value, Tensor):
        return [value]
    if isinstance(value, (list, tuple)):
        return [tensor for item in value for tensor in tensors_in(item)]
    if isinstance(value, dict):
        return tensors_in(list(value.values()))
    return tensors_in(vars(value)) if _is_record(value) else []


def map_tensors(fn: Callable[[Tensor], Tensor], value: Any) -> Any:
    """Return a copy of `value` with `fn` applied to each tensor."""

    def visit(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return fn(leaf)
        if _is_record(leaf):
            leaf = copy.copy(leaf)
            vars(leaf).update(map_tensors(fn, vars(leaf)))
        return leaf

    return tree_map(visit, value)


def _is_record(value: Any) -> bool:
    return hasattr(type(value), "__dataclass_fields__") and hasattr(value, "__dict__")
