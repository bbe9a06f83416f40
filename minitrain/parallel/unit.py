"""An FSDP unit: parameters that are gathered together, used, and freed together.

At every stage a rank owns one shard of each parameter, and the optimizer sees only that. The stage
decides what else the rank keeps:

    stage 1    the whole weights, and whole gradients during `no_sync`
    stage 2    the whole weights
    stage 3    nothing
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from minitrain.parallel.backward_pass import in_backward
from minitrain.parallel.collectives import ReduceScatter, add_up, broadcast_, start_all_gather
from minitrain.parallel.shard import make_shard
from minitrain.parallel.strides import StridedLayout
from minitrain.parallel.transfer import Transfer

Places = list[tuple[nn.Module, str]]  # the attributes that hold a parameter: several, if it is tied
Gradients = Sequence[Tensor | None]

ROOT = "the root unit"


@dataclass
class Policy:
    """What the units of one model have in common."""

    stage: int
    mean: bool
    accumulating: bool = False  # inside `no_sync`


class Unit:
    """Shrink each parameter to this rank's shard, and all-gather the full weights on demand."""

    def __init__(
        self,
        name: str,
        places: dict[nn.Parameter, Places],
        compute_dtype: torch.dtype | None,
        policy: Policy,
    ) -> None:
        self.name, self.policy = name, policy
        self.shards, self.places = list(places), list(places.values())
        self.dtype, self.device = self.shards[0].dtype, self.shards[0].device
        self.layout = StridedLayout(self.shards)
        self.unreduced: Gradients = []  # full gradients that stage 1 accumulates under `no_sync`

        flat = self.layout.fill(self.layout.new_flat(self.dtype, self.device), self.shards)
        broadcast_(flat, f"copying rank 0's weights of {name}")
        self.flat = flat.to(compute_dtype or self.dtype)
        self.gathered: int | None = None  # the shards' `version` when `flat` was last gathered
        # If the buffer is never freed and has the shards' type, they can be views of it.
        as_views = policy.stage < 3 and self.flat is flat
        for shard, piece in zip(self.shards, self.layout.own_shards(flat), strict=True):
            shard.grad = None
            # Change the parameter in place, since an optimizer may already refer to it.
            shard.data = piece if as_views else piece.clone()
            make_shard(shard)
        if policy.stage == 3:
            self.flat.untyped_storage().resize_(0)

    @property
    def version(self) -> int:
        """A number that grows whenever a shard is changed in place."""
        return sum(shard._version for shard in self.shards)

    @property
    def is_stale(self) -> bool:
        return self.gathered != self.version

    def gather(self) -> None:
        """Make sure that `flat` holds the whole parameters, as they are now."""
        if self.is_stale:
            self.start_gather().wait()

    def start_gather(self) -> Transfer:
        if not self.flat.untyped_storage().nbytes():
            self.allocate()
        self.gathered = self.version
        # Autograd has saved views of the buffer, and backward refuses them if it has seen a
        # write since. It does not see a write through `.data`.
        return self.gather_into(self.flat.data, f"gathering {self.name} for {_purpose()}")

    @torch.no_grad()
    def gather_into(self, flat: Tensor, what: str) -> Transfer:
        for slot, shard in zip(self.layout.own_shards(flat), self.shards, strict=True):
            slot.copy_(shard)  # rounds to the buffer's type, so half precision halves the traffic
        return start_all_gather(flat, what)

    def install(self, tensors: Sequence[Tensor]) -> None:
        """Make `tensors` the modules' parameters."""
        for tensor, places in zip(tensors, self.places, strict=True):
            for module, name in places:
                module._parameters[name] = tensor  # type: ignore[assignment]

    def release(self) -> None:
        """Leave the modules holding shards, and at stage 3 give up the whole weights."""
        self.install(self.shards)
        if self.policy.stage == 3:
            self.free()

    def allocate(self) -> None:
        self.flat.untyped_storage().resize_(self.flat.nbytes)

    def free(self) -> None:
        """Shrink the storage to nothing, which also frees the views that autograd has saved."""
        self.flat.untyped_storage().resize_(0)
        self.gathered = None

    def take_gradients(self, gradients: Gradients) -> None:
        """Reduce-scatter this rank's full gradients, or accumulate them for later at stage 1."""
        wait = self.policy.stage == 1 and self.policy.accumulating
        if wait or self.unreduced:
            totals = self.unreduced or [None] * len(gradients)
            self.unreduced = [
                total if gradient is None else add_up([gradient], self.dtype, onto=total)
                for total, gradient in zip(totals, gradients, strict=True)
            ]
            self.reduce_leftovers()
        else:
            self.reduce(gradients, self.flat.dtype)

    def reduce_leftovers(self) -> None:
        if self.unreduced and not self.policy.accumulating:
            gradients, self.unreduced = self.unreduced, []
            self.reduce(gradients, self.dtype)

    def reduce(self, gradients: Gradients, dtype: torch.dtype) -> None:
        """Add every rank's gradients to the shards' `.grad`. They travel as `dtype`."""
        self.finish_reduce(self.start_reduce(gradients, dtype))

    def start_reduce(self, gradients: Gradients, dtype: torch.dtype) -> ReduceScatter:
        if self.policy.stage < 3 and not self.policy.accumulating:
            # The optimizer steps next. It may write through `.data`, which does not raise the
            # version counter, so gather again to be safe.
            self.gathered = None
        flat = self.layout.fill(self.new_flat(self.layout.world_size, dtype), gradients)
        inbox = self.new_flat(self.layout.world_size - 1, dtype)
        return ReduceScatter(
            flat, inbox, [g is not None for g in gradients], f"reducing {self.name}"
        )

    @torch.no_grad()
    def finish_reduce(self, reduce_scatter: ReduceScatter) -> None:
        chunks, used = reduce_scatter.wait()
        pieces = zip(*map(self.layout.shards, chunks), strict=True)
        for shard, terms, is_used in zip(self.shards, pieces, used, strict=True):
            if not is_used:
                continue  # None, unlike zero, tells the optimizer to leave the parameter alone
            if self.policy.mean:
                mean = add_up(terms, self.dtype).div_(len(terms))
                shard.grad = mean if shard.grad is None else shard.grad.add_(mean)
            else:
                shard.grad = add_up(terms, self.dtype, onto=shard.grad)

    def new_flat(self, count: int, dtype: torch.dtype) -> Tensor:
        """Allocate a buffer of `count` chunks."""
        return torch.empty(count, self.layout.shard_size, dtype=dtype, device=self.device)


def _purpose() -> str:
    """Name the pass, so that ranks that gather the same unit for different passes notice."""
    return "backward" if in_backward() else "forward" if torch.is_grad_enabled() else "evaluation"
