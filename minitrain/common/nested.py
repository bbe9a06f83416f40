"""Finding the tensors in arguments and results: in lists, tuples, dicts and dataclasses."""

import copy
from collections import OrderedDict, defaultdict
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
    return tensors_in(vars(value)) if is_record(value) else []


def map_tensors(fn: Callable[[Tensor], Tensor], value: Any) -> Any:
    """Return a copy of `value` with `fn` applied to each tensor."""

    def visit(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return fn(leaf)
        if isinstance(leaf, (list, tuple, dict)):  # a subclass, which `tree_map` does not enter
            return rebuilt(leaf, lambda part: map_tensors(fn, part)) if tensors_in(leaf) else leaf
        if is_record(leaf):
            leaf = copy.copy(leaf)
            vars(leaf).update(map_tensors(fn, vars(leaf)))
        return leaf

    return tree_map(visit, value)


def rebuilt(container: Any, fn: Callable[[Any], Any]) -> Any:
    """Copy a list, tuple or dict, or a subclass of one, with `fn` applied to each part.

    A subclass's own constructor and setters could ask for anything, so only the base's are used.
    """
    new: Any
    if isinstance(container, tuple):
        new = tuple.__new__(type(container), map(fn, container))
    elif isinstance(container, list):
        new = list.__new__(type(container))
        list.extend(new, map(fn, container))
    else:
        base: Any = OrderedDict if isinstance(container, OrderedDict) else dict
        new = base.__new__(type(container))
        for key, part in base.items(container):
            base.__setitem__(new, key, fn(part))
        if isinstance(container, defaultdict):
            new.default_factory = container.default_factory
    attributes = getattr(container, "__dict__", None) if type(container).__dictoffset__ else None
    if attributes is container:  # the recipe for a dict whose keys are also attributes
        object.__setattr__(new, "__dict__", new)
    elif attributes:
        vars(new).update({name: fn(part) for name, part in attributes.items()})
    return new


def is_record(value: Any) -> bool:
    return hasattr(type(value), "__dataclass_fields__") and hasattr(value, "__dict__")
