"""Selective recomputation: store the results of some operations, and skip them the second time.

It works below autograd. The second run still builds its graph and saves its tensors as usual, and
only the kernel is replaced by a lookup.

Korthikanti et al., Reducing Activation Recomputation in Large Transformer Models:
https://arxiv.org/abs/2205.05198
"""

from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

from minitrain.activations.replay import RandomState
from minitrain.common.nested import map_tensors, tensors_in
from minitrain.common.torch_internals import (
    CPU_ATTENTION,
    GPU_ATTENTIONS,
    OpOverloadPacket,
    TorchDispatchMode,
)

aten = torch.ops.aten

FAMILIES = {
    "matmul": {aten.mm, aten.addmm, aten.bmm, aten.baddbmm},
    "convolution": {aten.convolution},
    "attention": {CPU_ATTENTION, *GPU_ATTENTIONS},  # the fused kernels
}


def operations_named(keep: Iterable[Any]) -> set[Any]:
    """Turn the names in `Recompute(keep=...)` into torch's operations."""
    operations = set()
    for item in [keep] if isinstance(keep, str) else keep:
        if item in FAMILIES:
            operations |= FAMILIES[item]
        elif isinstance(item, OpOverloadPacket):
            operations.add(item)
        else:
            raise ValueError(f"keep takes {list(FAMILIES)} or the likes of aten.gelu, not {item!r}")
    return operations


class _Kept(NamedTuple):
    result: Any
    random_state: RandomState | None  # just after the operation, if it may draw random numbers


class KeptResults(TorchDispatchMode):
    """The results of the chosen operations, in order. One that is missing is computed again."""

    def __init__(self, operations: set[Any]) -> None:
        super().__init__()
        self.operations = operations
        self.results: dict[int, _Kept] = {}
        self.count = 0  # how many of the chosen operations this run has called
        self.needed = 0  # `count` when the first run saved its last tensor
        self.first_run = True

    def recording(self) -> AbstractContextManager[Any]:
        return self if self.operations else nullcontext()

    def replaying(self) -> AbstractContextManager[Any]:
        self.count, self.first_run = 0, False
        return self.recording()  # even with no results: compiled code runs otherwise under a mode

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op._schema.is_mutable and self.first_run:
            self.forget([args[0], kwargs.get("out")])  # about to be overwritten
        if op.overloadpacket not in self.operations or op.is_view or op._schema.is_mutable:
            return op(*args, **kwargs)

        self.count += 1
        if not self.first_run and self.count in self.results:
            result, random_state = self.results.pop(self.count)
            if random_state:
                random_state.restore()  # or a later dropout would draw this operation's numbers
            return result

        result = op(*args, **kwargs)
        if self.first_run:
            random_state = RandomState() if torch.Tag.nondeterministic_seeded in op.tags else None
            # The graph keeps this object alive. Detach, or the result would keep the graph alive
            # in turn, and neither would ever be freed.
            self.results[self.count] = _Kept(map_tensors(Tensor.detach, result), random_state)
        return result

    def mark_needed(self) -> None:
        """Note that autograd is saving a tensor: the second run must get at least this far."""
        self.needed = self.count

    def trim(self, returned: Any) -> None:
        """Drop results that the second run does not need, or that the caller may overwrite."""
        self.results = {n: kept for n, kept in self.results.items() if n <= self.needed}
        self.forget(returned)

    def forget(self, tensors: Any) -> None:
        """Drop every kept result that shares memory with one of `tensors`."""
        if self.results:
            doomed = _storages(tensors)
            self.results = {
                n: k for n, k in self.results.items() if not doomed & _storages(k.result)
            }


def _storages(value: Any) -> set[torch.UntypedStorage]:
    return {x.untyped_storage() for x in tensors_in(value) if x.layout == torch.strided}
