"""A unit whose gradients may be hooked, or zeroed before they have been reduced."""

from typing import Any

import torch
from torch import Tensor

from minitrain.parallel.collectives import ReduceScatter
from minitrain.parallel.guards.delivery import have_post_accumulate_hooks
from minitrain.parallel.shard import Shard
from minitrain.parallel.unit import Gradients, Unit
from minitrain.torch_internals import current_graph_task_id, version_of


class GradientGuards(Unit):
    shards: list[Shard]  # type: ignore[assignment]

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.stand_ins: dict[int, Tensor] = {}  # by the index of the shard: see `Shard.stand_in`
        self.used: tuple[int, set[Tensor]] = (-1, set())  # a backward pass, and what got a gradient

    def take_gradients(self, gradients: Gradients) -> None:
        self.lift_stand_ins()
        if not self.unreduced and have_post_accumulate_hooks(self.shards):
            self.reduce(gradients, self.flat.dtype)  # a hook needs `.grad` now, even at stage 1
        else:
            super().take_gradients(gradients)

    def reduce_leftovers(self) -> None:
        self.lift_stand_ins()
        super().reduce_leftovers()
        for index, total in enumerate(self.unreduced):
            if total is not None:
                shard = self.shards[index]
                shard.stand_in = self.stand_ins[index] = shard.new_zeros(()).expand(shard.shape)

    def lift_stand_ins(self) -> None:
        """Show the real gradients again, and forget the totals whose stand-ins were zeroed."""
        totals = list(self.unreduced)
        while self.stand_ins:
            index, stand_in = self.stand_ins.popitem()
            shard = self.shards[index]
            was_dropped, shard.stand_in = shard.stand_in is None, None
            if was_dropped or version_of(stand_in):
                totals[index] = None
            if version_of(stand_in) and not was_dropped:
                shard.grad = torch.zeros_like(shard)
        self.unreduced = totals

    def finish_reduce(self, reduce_scatter: ReduceScatter) -> None:
        super().finish_reduce(reduce_scatter)
        if have_post_accumulate_hooks(self.shards):
            if self.used[0] != current_graph_task_id():
                self.used = current_graph_task_id(), set()
            flags = reduce_scatter.used.any(dim=0).tolist()
            self.used[1].update(s for s, used in zip(self.shards, flags, strict=True) if used)

    def await_gradient(self, shard: Tensor) -> bool:
        """Let the reduction end, and say whether this backward pass gave `shard` a gradient."""
        backward_pass, used = self.used
        return shard in used if backward_pass == current_graph_task_id() else not self.unreduced
