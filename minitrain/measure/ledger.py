"""A record of when each piece of tensor memory appears and disappears.

Memory belongs to a *storage*. A tensor is only a way of looking at one, so views and tied weights
need no special care: they lead to a storage that the ledger has seen before.
"""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import product
from typing import Any

import torch
from torch import UntypedStorage

from minitrain.nested import tensors_in
from minitrain.rank_state import on_this_rank
from minitrain.torch_internals import STORAGE_RESIZERS, is_traceable_wrapper_subclass

_STOCK = {name: getattr(UntypedStorage, name) for name in STORAGE_RESIZERS}
_open: dict["Ledger", Callable[..., Any]] = {}  # each with what shows it a storage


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

    @contextmanager
    def open(self) -> Iterator[None]:
        """Follow storages until the end of this context."""
        # Sharding takes memory from a storage that lives on, and no hook or mode is told of that.
        if not _open:
            for name, method in _STOCK.items():
                setattr(UntypedStorage, name, _watched(method))
        _open[self] = on_this_rank(self.see)
        try:
            yield
        finally:
            del _open[self]
            if not _open:  # simulated ranks close their ledgers in any order
                for name, method in _STOCK.items():
                    setattr(UntypedStorage, name, method)
            self._alive.clear()  # a weak reference that is gone calls nobody back


def _watched(method: Callable[..., Any]) -> Callable[..., Any]:
    def show(args: tuple[Any, ...]) -> None:
        for see, storage in product(_open.values(), args):
            if isinstance(storage, UntypedStorage):
                see(storage, False)

    def watched(*args: Any) -> Any:
        show(args)
        result = method(*args)
        show(args)
        return result

    return watched


def storages_in(value: Any) -> Iterator[UntypedStorage]:
    """Yield the storage of each dense tensor in `value`."""
    for tensor in tensors_in(value):
        if is_traceable_wrapper_subclass(tensor):  # such as the shards of stock FSDP
            yield from storages_in(
                [getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]]
            )
        elif tensor.layout == torch.strided:
            yield tensor.untyped_storage()
