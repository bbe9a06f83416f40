"""Putting the guards on a sharded model."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from minitrain.parallel.full_state import Homes, cut_to_shards, warn_of_shards
from minitrain.parallel.guards.changes import Changes
from minitrain.parallel.guards.full_weight import FullWeight
from minitrain.parallel.shard import refuse_shards
from minitrain.parallel.unit import Policy
from minitrain.torch_internals import (
    HOOK_TABLES,
    admit_to_compiled_code,
    disable_compiler,
    slots_of,
)


def guard_model(
    root: nn.Module,
    owners: Iterable[nn.Module],
    homes: Homes,
    policy: Policy,
    compute_dtype: torch.dtype | None,
) -> None:
    """Hook the model, around the schedule's hooks."""
    admit_to_compiled_code(FullWeight)
    units: Any = list(dict.fromkeys(unit for unit, _ in homes.values()))
    changes = Changes(root, units, policy, compute_dtype)
    entrances = {root, *owners}
    with hooks_not_compiled(entrances):
        for module in entrances:
            module.register_forward_pre_hook(changes.before_forward, prepend=True)
            module.register_forward_hook(changes.after_forward, always_call=True)
            module.register_state_dict_pre_hook(partial(warn_of_shards, module is root))
            module.register_load_state_dict_pre_hook(partial(cut_to_shards, homes))

    # A hook anywhere in one of torch's encoder layers would turn its fused kernel off.
    layers = (m for m in root.modules() if isinstance(m, nn.TransformerEncoderLayer))  # noqa: TID251
    fused = {module for layer in layers for module in layer.modules()}
    for module in root.modules():
        if (
            slots_of(module)[0]
            and module not in fused
            and not isinstance(module, torch.jit.ScriptModule)
        ):
            module.register_forward_pre_hook(refuse_shards)


@contextmanager
def hooks_not_compiled(modules: Iterable[nn.Module]) -> Iterator[None]:
    """The forward hooks that these modules are given inside this context run as plain Python.

    They move memory in ways that `torch.compile` cannot follow.
    """
    tables = [getattr(module, name) for module in modules for name in HOOK_TABLES]
    earlier = list(map(set, tables))
    yield
    for table, before in zip(tables, earlier, strict=True):
        for key in table.keys() - before:
            table[key] = _NotCompiled(table[key])


class _NotCompiled:
    """A class, since `deepcopy` would not copy the hook inside a closure."""

    def __init__(self, hook: Callable[..., Any]) -> None:
        self.hook = hook

    @disable_compiler
    def __call__(self, *args: Any) -> Any:
        return self.hook(*args)
