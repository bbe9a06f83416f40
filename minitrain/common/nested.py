"""Finding the tensors in arguments and results: in lists, tuples, dicts and dataclasses."""

import copy
from collections.abc import Callable
from typing import Any

from torch import Tensor

from minitrain.common.torch_internals import tree_map


def tensors_in(value: Any) -> list[Tensor]:
    """List the tensors in `value`."""
    # Modes call this for every operation, and torch's `tree_leaves` takes several times as long.
    if isinstance(value, Tensor):
        return [value]
    if isinstance(value, (list, tuple)):
        found = []
        for item in value:
            if isinstance(item, Tensor):
                found.append(item)
            elif item is not None:
                found += tensors_in(item)
        return found
    if isinstance(value, dict):
        return tensors_in(list(value.values()))
    return tensors_in(vars(value)) if _is_dataclass(value) else []


def map_tensors(fn: Callable[[Tensor], Tensor], value: Any) -> Any:
    """Return a copy of `value` with `fn` applied to each tensor."""

    def visit(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return fn(leaf)
        if not (_is_dataclass(leaf) or tensors_in(leaf)):
            return leaf
        # It is a dataclass, or a subclass of a container, which `tree_map` does not enter.
        if isinstance(leaf, tuple):
            new: Any = tuple.__new__(type(leaf), map_tensors(fn, tuple(leaf)))
        else:
            new = copy.copy(leaf)
        if isinstance(leaf, list):
            new[:] = map_tensors(fn, list(leaf))
        elif isinstance(leaf, dict):
            for key, part in leaf.items():
                new[key] = map_tensors(fn, part)
        if hasattr(leaf, "__dict__"):
            vars(new).update(map_tensors(fn, dict(vars(leaf))))
        return new

    return tree_map(visit, value)


def _is_dataclass(value: Any) -> bool:
    return hasattr(type(value), "__dataclass_fields__") and hasattr(value, "__dict__")
