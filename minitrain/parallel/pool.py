"""Memory that is allocated once, and lent to one buffer after another.

Autograd has saved views of a unit's buffer, so the buffer must keep its storage object. We swap
only the memory behind that object. A buffer that has given its memory back is empty, so an old
view of it can never show another unit's weights.
"""

import torch
from torch import Tensor, UntypedStorage

from minitrain.common.torch_internals import dispatch_modes

CAN_LEND = hasattr(UntypedStorage, "_swap_data_ptr_")  # older versions of torch cannot


class Pool:
    """Spare blocks of memory. There are never more than were once on loan at the same time."""

    def __init__(self) -> None:
        self.spares: list[UntypedStorage] = []

    def lend(self, borrower: UntypedStorage, size: int) -> None:
        """Give an empty storage the smallest spare that has `size` bytes."""
        spares = sorted((s for s in self.spares if s.device == borrower.device), key=len)
        fitting = [spare for spare in spares if len(spare) >= size]
        if fitting:
            borrower._swap_data_ptr_(fitting[0])  # type: ignore[attr-defined]
        else:
            borrower.resize_(size)
        if replaced := fitting[:1] or spares[-1:]:  # one that is too small makes way
            self.spares.remove(replaced[0])

    def take_back(self, borrower: UntypedStorage) -> None:
        if len(borrower):
            spare = UntypedStorage(0, device=borrower.device)
            spare._swap_data_ptr_(borrower)  # type: ignore[attr-defined]
            self.spares.append(spare)

    def empty(self, rows: int, columns: int, dtype: torch.dtype, device: torch.device) -> Tensor:
        """Return a matrix in lent memory."""
        tensor = torch.empty(0, dtype=dtype, device=device)
        if rows:
            self.lend(tensor.untyped_storage(), rows * columns * dtype.itemsize)
        return tensor.resize_(rows, columns)


class MeteredPool(Pool):
    """A pool that shows its spares to any open memory meter, which finds only tensors by itself."""

    def lend(self, borrower: UntypedStorage, size: int) -> None:
        _show_to_meters([borrower, *self.spares], new=False)
        super().lend(borrower, size)

    def take_back(self, borrower: UntypedStorage) -> None:
        _show_to_meters([borrower, *self.spares], new=False)
        super().take_back(borrower)
        _show_to_meters(self.spares, new=True)


def _show_to_meters(storages: list[UntypedStorage], new: bool) -> None:
    for mode in dispatch_modes():
        if hasattr(mode, "see_storage"):
            for storage in storages:
                mode.see_storage(storage, new)
