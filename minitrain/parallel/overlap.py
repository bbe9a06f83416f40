"""The tuning of `Sharded`: transfers begun earlier and awaited later, in reused memory.

Nothing here changes the arithmetic, so the results are those of the plain `Unit`, bit for bit.

The prefetch and the overlapped reduction are FSDP's: https://arxiv.org/abs/2304.11277
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from minitrain.common.torch_internals import after_backward, disable_compiler, in_backward
from minitrain.parallel.collectives import ReduceScatter
from minitrain.parallel.forecast import Forecast
from minitrain.parallel.pool import CAN_LEND, MeteredPool
from minitrain.parallel.transfer import Transfer
from minitrain.parallel.unit import ROOT, Gradients, Unit


@dataclass(frozen=True)
class Tuning:
    """The ways in which `Sharded` saves time. Each can be turned off alone."""

    reuse_buffers: bool = True
    prefetch: bool = True
    overlap_reduction: bool = True
    keep_last: bool = True  # what forward used last stays gathered, since backward uses it first


TUNED = Tuning()


class Overlap:
    """What is under way while a model computes: at most one all-gather and one reduce-scatter."""

    def __init__(self, tuning: Tuning) -> None:
        self.tuning = tuning
        self.pool = MeteredPool() if tuning.reuse_buffers and CAN_LEND else None
        self.forward, self.backward = Forecast(), Forecast()
        self.in_memory: set[str] = set()  # the units that stage 3 has gathered
        self.ahead: TunedUnit | None = None  # being prefetched, on a guess that it comes next
        self.behind: set[TunedUnit] = set()  # done with forward, but kept in case backward is next
        self.reducing: tuple[TunedUnit, ReduceScatter] | None = None

    def follow(self, model: nn.Module) -> None:
        """Hook the model's forward. Call it after making the `Schedule`, to enclose its hooks."""
        model.register_forward_pre_hook(self.begin_forward, prepend=True)
        model.register_forward_hook(self.end_forward, always_call=True)

    def make_unit(self, *args: Any) -> Unit:
        return TunedUnit(self, *args)

    def make_way_for(self, unit: "TunedUnit") -> None:
        """Free what was kept or fetched in the hope that another unit would come next."""
        if in_backward() and not self.backward.current:  # the first unit of this backward pass
            after_backward(self.end_backward)
        self.settle_guess(wanted=unit)
        if unit in self.behind:
            self.behind.remove(unit)
        else:
            self.free_behind()

    def prefetch_after(self, unit: Unit) -> None:
        guess = (self.backward if in_backward() else self.forward).next_after(unit)
        has_room = self.tuning.prefetch and len(self.in_memory - {ROOT}) < 2
        if has_room and isinstance(guess, TunedUnit) and guess.is_stale:
            self.ahead = guess
            guess.arriving = guess.start_gather()

    def settle_guess(self, wanted: Unit | None = None) -> None:
        """Forget the prefetched unit. If it is not `wanted`, only its transfer was wasted."""
        guess, self.ahead = self.ahead, None
        if guess is not None and guess is not wanted:
            guess.await_weights()
            if guess.policy.stage == 3:
                guess.free()

    def free_behind(self) -> None:
        while self.behind:
            self.behind.pop().free()

    def finish_reduction(self) -> None:
        if self.reducing:
            (unit, reduce_scatter), self.reducing = self.reducing, None
            unit.finish_reduce(reduce_scatter)

    @disable_compiler
    def begin_forward(self, *_: Any) -> None:
        if not in_backward():  # drop whatever an exception has left unfinished
            self.settle_guess()
            self.free_behind()
            self.forward.current, self.backward.current, self.reducing = [], [], None

    @disable_compiler
    def end_forward(self, *_: Any) -> None:
        if not in_backward():
            self.settle_guess()
            self.forward.end_pass()

    def end_backward(self) -> None:
        self.settle_guess()
        self.free_behind()
        self.backward.end_pass()


class TunedUnit(Unit):
    """A unit whose transfers run while other units compute, in memory that they take turns at."""

    def __init__(self, overlap: Overlap, *args: Any) -> None:
        super().__init__(*args)
        self.overlap = overlap
        # The root unit is gathered for the whole pass, so it has no memory to share with others.
        self.pool = None if self.name == ROOT else overlap.pool
        self.arriving: Transfer | None = None

    @property
    def is_readable(self) -> bool:
        # Backward must still ask for weights that were kept, or another unit's gather frees them.
        is_only_kept = self in self.overlap.behind and in_backward()
        return super().is_readable and self.arriving is None and not is_only_kept

    def gather(self) -> None:
        self.overlap.make_way_for(self)
        if self.is_stale:
            self.await_weights()
            self.arriving = self.start_gather()
        self.overlap.prefetch_after(self)
        self.await_weights()

    def release(self) -> None:
        backward_is_due = torch.is_grad_enabled() and not in_backward()
        if self.overlap.tuning.keep_last and self.policy.stage == 3 and backward_is_due:
            self.install(self.shards)
            self.overlap.behind.add(self)
        else:
            super().release()

    def await_weights(self) -> None:
        arriving, self.arriving = self.arriving, None
        if arriving:
            arriving.wait()

    def reduce(self, gradients: Gradients, dtype: torch.dtype) -> None:
        self.overlap.finish_reduction()
        self.overlap.reducing = self, self.start_reduce(gradients, dtype)
        if self.overlap.tuning.overlap_reduction:
            after_backward(self.overlap.finish_reduction)
        else:
            self.overlap.finish_reduction()

    def finish_reduce(self, reduce_scatter: ReduceScatter) -> None:
        super().finish_reduce(reduce_scatter)
        if self.pool:
            self.pool.take_back(reduce_scatter.chunks.untyped_storage())
            self.pool.take_back(reduce_scatter.inbox.untyped_storage())

    def await_gradient(self, shard: Tensor) -> bool:
        self.overlap.finish_reduction()
        return super().await_gradient(shard)

    def allocate(self) -> None:
        if self.pool:
            self.pool.lend(self.flat.untyped_storage(), self.flat.nbytes)
        else:
            super().allocate()
        self.overlap.in_memory.add(self.name)

    def free(self) -> None:
        self.await_weights()  # a transfer that is under way must not write to freed memory
        if self.pool:
            self.pool.take_back(self.flat.untyped_storage())
        super().free()
        self.overlap.in_memory.discard(self.name)

    def new_flat(self, count: int, dtype: torch.dtype) -> Tensor:
        if self.pool:
            return self.pool.empty(count, self.layout.shard_size, dtype, self.device)
        return super().new_flat(count, dtype)
