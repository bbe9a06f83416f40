"""Looking at each operation of a simulated rank, for the mistakes that real ranks hide or die of.

Memory belongs to a storage, and a tensor is only a way of looking at one. So we follow storages.
"""

import math
import sys
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch.overrides import TorchFunctionMode

from minitrain.common.nested import tensors_in
from minitrain.common.torch_internals import (
    PlainDispatchMode,
    current_autograd_node,
    has_storage,
    no_function_modes,
    unseen,
    without_mode_check,
    written_arguments,
)
from minitrain.ranks.scheduler import Scheduler
from minitrain.ranks.stacks import Line, current_line
from minitrain.ranks.trace import TINY, values_of

aten = torch.ops.aten
UNFILLED = {aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.new_empty_strided}
# Like views, these look only at the shape and the type of their arguments.
SHAPE_ONLY = UNFILLED | {aten.zeros_like, aten.ones_like, aten.full_like, aten.rand_like}
SHAPE_ONLY |= {aten.randn_like, aten.new_zeros, aten.new_ones, aten.new_full, aten.is_same_size}
# These read a tensor with no operation that a dispatch mode could see.
DIRECT_READS = {Tensor.__repr__, Tensor.__format__, Tensor.__array__, Tensor.tolist, Tensor.numpy}
BACKWARDS: dict[Any, Any] = {
    fn: without_mode_check(fn)
    for fn in (Tensor.backward, torch.autograd.backward, torch.autograd.grad)
}


class Mistake(RuntimeError):
    """What a simulated rank has done wrong, in words that follow "rank 0"."""


@dataclass(eq=False)
class StorageRecord:
    """What is known of one storage. It holds no reference to it, which is therefore free to die."""

    storage: weakref.ref[UntypedStorage]
    dtype: torch.dtype
    maker: int | None  # the rank, or None if it was there before or was made out of sight
    largest: int = 0  # bytes
    users: set[int] = field(default_factory=set)
    writer: int | None = None
    written_at: Line | None = None
    in_flight: list["InFlight"] = field(default_factory=list)


@dataclass(eq=False)
class InFlight:
    """The bytes of a storage that a call is reading or writing, until the rank waits for it."""

    call: str  # its name and its line
    memory: StorageRecord
    span: range
    is_output: bool
    has_handle: bool = True  # without the handle, nothing can wait any more
    read_at: Line | None = None


class MemoryChecker:
    """Follows the storages of all the ranks, and raises `Mistake` on a wrong use of one."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._memories: dict[int, StorageRecord] = {}
        self._held: list[dict[int, StorageRecord]] = [{} for _ in scheduler.ranks]

    @property
    def rank(self) -> int:
        return self._scheduler.running.number

    @contextmanager
    def watching(self) -> Iterator[None]:
        with _Operations(self), _DirectReads(self):
            yield

    def touch(self, tensor: Tensor, writes: bool = False) -> StorageRecord | None:
        """Check that the running rank may read this tensor now, or write to it."""
        if (memory := self.see(tensor)) is None:
            return None
        refuse_freed([tensor], memory.written_at)
        self._check_is_own(memory, writes)
        if writes:
            memory.written_at = current_line()
        for transfer in memory.in_flight:
            span = span_of(tensor)
            if span.start < transfer.span.stop and transfer.span.start < span.stop:
                _check_in_flight(transfer, writes)
        return memory

    def see(self, tensor: Tensor, is_new: bool = False) -> StorageRecord | None:
        """Note that the running rank holds this tensor, and return the record of its storage."""
        if not has_memory(tensor):
            return None
        storage = tensor.untyped_storage()
        if (memory := self._memories.get(key := id(storage))) is None:
            reference = weakref.ref(storage, lambda _: self._forget(key))
            memory = self._memories[key] = StorageRecord(
                reference, tensor.dtype, self.rank if is_new else None
            )
        memory.largest = max(memory.largest, storage.nbytes())
        self._held[self.rank][key] = memory
        memory.users.add(self.rank)
        return memory

    def start_call(
        self, call: str, inputs: Sequence[Tensor], outputs: Sequence[Tensor]
    ) -> list[InFlight]:
        """Mark the tensors of a call as in flight."""
        uses = [(tensor, False) for tensor in inputs] + [(tensor, True) for tensor in outputs]
        in_flight = [
            InFlight(call, memory, span_of(tensor), is_output)
            for tensor, is_output in uses
            if (memory := self.touch(tensor, writes=is_output))
        ]
        places = [
            (transfer.memory, transfer.span)
            for transfer in in_flight
            if transfer.is_output and transfer.span
        ]
        if len(set(places)) < len(places):
            raise Mistake(
                "has one tensor twice in its list for the results, so one result would overwrite "
                "another. [tensor] * 2 does that: make a new tensor for each rank"
            )
        for transfer in in_flight:
            transfer.memory.in_flight.append(transfer)
        return in_flight

    def holdings(self) -> tuple[int, str]:
        """Return the bytes of the running rank's tensors, and their values if they are few."""
        held = [(m.storage(), m.dtype) for m in list(self._held[self.rank].values())]
        alive = [
            (storage, dtype) for storage, dtype in held if storage is not None and len(storage)
        ]
        size = sum(len(storage) for storage, _ in alive)
        if not alive or sum(len(storage) // dtype.itemsize for storage, dtype in alive) > 2 * TINY:
            return size, f"{size:,} bytes"
        tensors = (torch.empty(0, dtype=dtype).set_(storage) for storage, dtype in alive)
        return size, f"{size:,} bytes: {' '.join(map(values_of, tensors))}"

    def check_all_was_awaited(self, returned: Sequence[Tensor]) -> None:
        """A call may be left under way, but not if the rank has read its result, or returns it."""
        in_the_result = set(map(self.see, returned))
        for memory in list(self._held[self.rank].values()):
            for transfer in memory.in_flight:
                if transfer.read_at:
                    raise never_awaited(transfer, f"It read the tensor at {transfer.read_at}\n")
                if transfer.is_output and memory in in_the_result:
                    raise never_awaited(transfer, "It returns the tensor.\n")

    def refill(self) -> None:
        """Give freed tensors NaNs, so that a debugger can print any variable without a crash."""
        for memory in list(self._memories.values()):
            if (storage := memory.storage()) is not None and len(storage) < memory.largest:
                storage.resize_(memory.largest).fill_(0xFF)
        self._memories.clear()
        for held in self._held:
            held.clear()

    def _check_is_own(self, memory: StorageRecord, writes: bool) -> None:
        """Ranks may read one tensor, such as their data. A change would reach them all."""
        if writes and len(memory.users) == 1:
            memory.writer = self.rank
        elif writes or memory.writer not in (None, self.rank, memory.maker):
            other = min(memory.users - {self.rank})
            raise Mistake(
                f"shares a tensor with rank {other}, and one of them changes it. Real ranks have "
                "a copy each. Build the model inside the function, or pass it as an argument"
            )

    def _forget(self, key: int) -> None:
        if memory := self._memories.pop(key, None):
            for rank in memory.users:
                self._held[rank].pop(key, None)


def _check_in_flight(transfer: InFlight, writes: bool) -> None:
    if transfer.is_output and not transfer.has_handle:
        raise never_awaited(transfer)
    if writes:
        raise Mistake(f"changes a tensor that is still in use. First wait() for {transfer.call}")
    if transfer.is_output and not transfer.read_at:
        transfer.read_at = current_line()
        sys.stderr.write(
            f"{transfer.read_at.place} reads old values, before the wait() for {transfer.call}\n"
        )


def never_awaited(transfer: InFlight, where: str = "") -> Mistake:
    return Mistake(
        f"uses a result that has not arrived, since it never waits for {transfer.call}\n{where}"
        "Keep the handle that this call returns, and call its wait() before you use the tensor"
    )


def refuse_freed(tensors: Sequence[Tensor], written_at: Line | None = None) -> None:
    for tensor in filter(is_freed, tensors):
        raise _freed(tensor, written_at) from None


def _freed(tensor: Tensor, written_at: Line | None = None) -> Mistake:
    what = f"uses a tensor of shape {tuple(tensor.shape)} whose memory has been freed"
    filled = f"\nIt was last filled at {written_at}" if written_at else ""
    if (node := current_autograd_node()) is None:
        return Mistake(f"{what}. Gather it first, or free it later{filled}")
    return Mistake(
        f"{what}, during backward, at {node.name()}. Gather it again before backward gets there, "
        f"into the storage that forward used{filled}"
    )


def has_memory(tensor: Tensor) -> bool:
    """Say whether a tensor has a storage of its own on the CPU, and does not just wrap others."""
    is_plain = type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__
    return is_plain and tensor.is_cpu and has_storage(tensor) and not tensor.is_nested


def is_freed(tensor: Tensor) -> bool:
    return has_memory(tensor) and tensor.untyped_storage().nbytes() < span_of(tensor).stop


def span_of(tensor: Tensor) -> range:
    """Return the bytes of its storage from a tensor's first element to its last."""
    if not (count := tensor.numel()):
        return range(0)
    if not tensor.is_contiguous():
        steps = zip(tensor.shape, tensor.stride(), strict=True)
        count = 1 + sum((size - 1) * stride for size, stride in steps)
    start = int(tensor.storage_offset()) * tensor.itemsize
    return range(start, start + count * tensor.itemsize)


class _Operations(PlainDispatchMode):
    """Shows the checker the tensors of every operation."""

    def __init__(self, checker: MemoryChecker) -> None:
        super().__init__()
        self.checker = checker

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with no_function_modes():
            inputs = tensors_in((args, kwargs) if kwargs else args)
            if op.is_view or op.overloadpacket in SHAPE_ONLY or torch.Tag.inplace_view in op.tags:
                for tensor in inputs:
                    self.checker.see(tensor, is_new=op is aten.lift_fresh.default)
            else:
                written = set(map(id, tensors_in(written_arguments(op, args, kwargs))))
                for tensor in inputs:
                    self.checker.touch(tensor, writes=id(tensor) in written)
            try:
                result = op(*args, **(kwargs or {}))
            except RuntimeError:  # perhaps a view of a freed tensor, of which torch says little
                refuse_freed(inputs)
                raise
            for tensor in tensors_in(result):
                self.checker.see(tensor, is_new=True)
            # What `empty` holds is often zeros by luck, which would hide a missing fill.
            if op.overloadpacket in UNFILLED and result.is_floating_point() and has_memory(result):
                result.fill_(math.nan)
        return result


class _DirectReads(TorchFunctionMode):
    """Shows the checker the reads that are no operation, such as `print` and `tolist`."""

    def __init__(self, checker: MemoryChecker) -> None:
        super().__init__()
        self.checker = checker

    def __torch_function__(self, fn: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if fn in DIRECT_READS:
            with unseen():
                self.checker.touch(args[0])
        elif fn in BACKWARDS:
            with self:  # torch has turned this mode off for the call, but hooks may print too
                return BACKWARDS[fn](*args, **(kwargs or {}))
        return fn(*args, **(kwargs or {}))
