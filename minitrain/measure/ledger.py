"""A record of when each piece of tensor memory appears and disappears.

Memory belongs to a *storage*. A tensor is only a way of looking at one, so views and tied weights
need no special care: they lead to a storage that the ledger has seen before.
"""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import UntypedStorage

from minitrain.common.nested import tensors_in
from minitrain.common.torch_internals import is_traceable_wrapper_subclass, live_storages


@dataclass(eq=False)
class Allocation:
    """One storage. It holds no reference to that storage, which is therefore free to die."""

    device: torch.device
    size: int = 0


class Ledger:
    """`opening` has the bytes that were there from the start, and `changes` all that followed."""

    def __init__(self) -> None:
        self.opening: dict[Allocation, int] = {}
        self.changes: list[tuple[Allocation, int]] = []
        self._alive: dict[int, tuple[Allocation, weakref.ref[UntypedStorage]]] = {}

    def see(self, storage: UntypedStorage, new: bool) -> Allocation:
        """Account for `storage`. One that is unknown and not `new` was there from the start."""
        key = id(storage)
        if key not in self._alive:
            allocation = Allocation(storage.device)
            self._alive[key] = allocation, weakref.ref(storage, lambda _: self._died(key))
            if not new:
                self.opening[allocation] = allocation.size = storage.nbytes()
        allocation, _ = self._alive[key]
        self._resize(allocation, storage.nbytes())
        return allocation

    def _died(self, key: int) -> None:
        allocation, _ = self._alive.pop(key)
        self._resize(allocation, 0)

    def _resize(self, allocation: Allocation, size: int) -> None:
        if size != allocation.size:
            self.changes.append((allocation, size - allocation.size))
            allocation.size = size

    def notice_resizes(self) -> None:
        """Compare every living storage with its record."""
        for allocation, reference in list(self._alive.values()):
            if (storage := reference()) is not None and storage.nbytes() != allocation.size:
                Ledger.see(self, storage, new=False)

    @contextmanager
    def open(self) -> Iterator[None]:
        """Follow storages until the end of this context."""
        try:
            yield
        finally:
            self._alive.clear()  # a weak reference that is gone calls nobody back


class ResizeAwareLedger(Ledger):
    """A ledger that also follows `storage.resize_`, with which sharding frees and refills a weight.

    torch tells nobody of that call. So we look at every storage whenever memory is about to rise.
    A fall can be noted a few operations late, but never so late that it changes a peak.
    """

    def __init__(self) -> None:
        super().__init__()
        # A storage that is refilled before we first see it would pass for an old tensor. So find
        # those that are empty now.
        self._were_empty = weakref.WeakSet(x for x in live_storages() if x.nbytes() == 0)

    def see(self, storage: UntypedStorage, new: bool) -> Allocation:
        if known := self._alive.get(id(storage)):
            rises = storage.nbytes() > known[0].size
        else:
            rises = new = new or storage in self._were_empty
        if rises:
            self.notice_resizes()
        return super().see(storage, new)


def storages_in(value: Any) -> Iterator[UntypedStorage]:
    """Yield the storage of each dense tensor in `value`."""
    for tensor in tensors_in(value):
        if is_traceable_wrapper_subclass(tensor):  # such as the shards of stock FSDP
            yield from storages_in(
                [getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]]
            )
        elif tensor.layout == torch.strided:
            yield tensor.untyped_storage()
