"""A unit: parameters that are gathered together, used, and freed together.

At every stage a rank owns one shard of each parameter, and the optimizer sees only that. The stage
decides what else the rank keeps:

    stage 1    the whole weights, and whole gradients during `no_sync`
    stage 2    the whole weights
    stage 3    nothing
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor, nn

from minitrain.marks import mark_as_shard
from minitrain.parallel.backward_pass import in_backward
from minitrain.parallel.collectives import Exchange, add_up, broadcast_, start_all_gather
from minitrain.parallel.layout import Layout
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
    """Shrink each parameter to this rank's shard of rank 0's values, and lend out the whole."""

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
        self.layout = Layout([p.shape for p in self.shards], dist.get_rank(), dist.get_world_size())
        self.unreduced: Gradients = []  # what stage 1 has added up locally

        rows = self.layout.fill(self.layout.new_rows(self.dtype, self.device), self.shards)
        broadcast_(rows, f"copying rank 0's weights of {name}")
        self.rows = rows.to(compute_dtype or self.dtype)
        self.gathered: int | None = None  # the `version` that `rows` holds
        stays = policy.stage < 3 and self.rows is rows  # then shards need no memory of their own
        for shard, piece in zip(self.shards, self.layout.own_shards(rows), strict=True):
            shard.grad = None
            shard.data = piece if stays else piece.clone()  # an optimizer may have the object
            mark_as_shard(shard)
        if policy.stage == 3:
            self.rows.untyped_storage().resize_(0)

    @property
    def version(self) -> int:
        """A number that grows whenever a shard is changed in place."""
        return sum(shard._version for shard in self.shards)

    @property
    def is_stale(self) -> bool:
        return self.gathered != self.version

    def gather(self) -> None:
        """Make sure that `rows` holds the whole parameters, as they are now."""
        if self.is_stale:
            self.start_gather().wait()

    def start_gather(self) -> Transfer:
        if not self.rows.untyped_storage().nbytes():
            self.allocate()
        self.gathered = self.version
        # `.data` hides the write from autograd, which has saved views of the buffer.
        return self.gather_into(self.rows.data, f"gathering {self.name} for {_purpose()}")

    @torch.no_grad()
    def gather_into(self, rows: Tensor, what: str) -> Transfer:
        for slot, shard in zip(self.layout.own_shards(rows), self.shards, strict=True):
            slot.copy_(shard)  # rounds to the buffer's type, so half precision halves the traffic
        return start_all_gather(rows, what)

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
        self.rows.untyped_storage().resize_(self.rows.nbytes)

    def free(self) -> None:
        """Empty the storage, and with it all views at once. Gathering brings them back."""
        self.rows.untyped_storage().resize_(0)
        self.gathered = None

    def take_gradients(self, gradients: Gradients) -> None:
        """Deal with this rank's gradients of the whole parameters."""
        wait = self.policy.stage == 1 and self.policy.accumulating
        if wait or self.unreduced:
            totals = self.unreduced or [None] * len(gradients)
            self.unreduced = [
                total if gradient is None else add_up([gradient], self.dtype, onto=total)
                for total, gradient in zip(totals, gradients, strict=True)
            ]
            self.reduce_leftovers()
        else:
            self.reduce(gradients, self.rows.dtype)

    def reduce_leftovers(self) -> None:
        if self.unreduced and not self.policy.accumulating:
            gradients, self.unreduced = self.unreduced, []
            self.reduce(gradients, self.dtype)

    def reduce(self, gradients: Gradients, dtype: torch.dtype) -> None:
        """Add every rank's gradients to the shards' `.grad`. They travel as `dtype`."""
        self.finish_reduce(self.start_reduce(gradients, dtype))

    def start_reduce(self, gradients: Gradients, dtype: torch.dtype) -> Exchange:
        if self.policy.stage < 3 and not self.policy.accumulating:
            self.gathered = None  # a step is due, and one made through `.data` leaves no trace
        rows = self.layout.fill(self.new_rows(self.layout.nproc, dtype), gradients)
        inbox = self.new_rows(self.layout.nproc - 1, dtype)
        return Exchange(rows, inbox, [g is not None for g in gradients], f"reducing {self.name}")

    @torch.no_grad()
    def finish_reduce(self, exchange: Exchange) -> None:
        rows, used = exchange.wait()
        pieces = zip(*map(self.layout.shards, rows), strict=True)
        for shard, terms, is_used in zip(self.shards, pieces, used, strict=True):
            if not is_used:
                continue  # None, unlike zero, tells the optimizer to leave the parameter alone
            if self.policy.mean:
                mean = add_up(terms, self.dtype).div_(len(terms))
                shard.grad = mean if shard.grad is None else shard.grad.add_(mean)
            else:
                shard.grad = add_up(terms, self.dtype, onto=shard.grad)

    def new_rows(self, count: int, dtype: torch.dtype) -> Tensor:
        return torch.empty(count, self.layout.row_length, dtype=dtype, device=self.device)


def _purpose() -> str:
    return "backward" if in_backward() else "forward" if torch.is_grad_enabled() else "evaluation"
