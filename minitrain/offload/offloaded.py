"""Offload: ZeRO-3 with a file in place of the other ranks.

ZeRO-3 already keeps a unit's weights away until it computes, and sends its gradients off once they
are complete. So the timetable in parallel/schedule.py stays, and only the destination changes:

                  ZeRO-3                         offload
    gather        receive the other shards       read the weights
    reduce        send the gradients away        add the gradients to the file
    step          on this rank's shards          on one piece of the file at a time

With several ranks, both happen: each rank's file holds its own shards.
"""

from collections.abc import Callable, Sequence
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from minitrain.offload.disk import File, OnDisk
from minitrain.offload.step_in_backward import step_only
from minitrain.parallel.collectives import add_up, start_all_gather
from minitrain.parallel.guards.delivery import have_post_accumulate_hooks
from minitrain.parallel.shard import is_offloaded
from minitrain.parallel.strides import in_memory_order
from minitrain.parallel.transfer import Transfer
from minitrain.parallel.unit import Gradients, Unit
from minitrain.pieces import pieces

Files = dict[str, File]  # one for each kind of tensor. It opens a new one when it is asked for it.


class OffloadedUnit(Unit):
    """A unit whose shards are in files. A shard's `on_disk` has its values."""

    shards: list[Any]

    def move_to(self, files: Files) -> None:
        """Write the shards out, and set room aside for their gradients."""
        self.gradients = {shard: OnDisk(files["gradient"], shard) for shard in self.shards}
        for shard in self.shards:
            shard.on_disk = put_on_disk(shard, files["weight"])
            # One number, repeated to the old shape. NaN cannot be taken for a real weight.
            nothing = torch.nan if shard.is_floating_point() else 0
            shard.data = shard.new_full((), nothing).expand(shard.shape)

    @property
    def version(self) -> int:
        return sum(shard.on_disk.writes for shard in self.shards)

    @torch.no_grad()
    def gather_into(self, flat: Tensor, what: str) -> Transfer:
        for slot, shard in zip(self.layout.own_shards(flat), self.shards, strict=True):
            shard.on_disk.read_into(slot)
        return start_all_gather(flat, what)

    @torch.no_grad()
    def reduce(self, gradients: Gradients, dtype: torch.dtype) -> None:
        if self.layout.world_size == 1:  # nothing travels, so no buffer is needed
            for index, (shard, gradient) in enumerate(zip(self.shards, gradients, strict=True)):
                if gradient is not None:
                    term = in_memory_order(self.layout, index, gradient.to_dense())
                    self.add_to_gradient(shard, [term])
        else:
            chunks, used = self.start_reduce(gradients, dtype).wait()
            by_shard = zip(*map(self.layout.shards, chunks), strict=True)
            for shard, terms, is_used in zip(self.shards, by_shard, used, strict=True):
                if is_used:
                    self.add_to_gradient(shard, [term.flatten() for term in terms])

    def add_to_gradient(self, shard: Any, terms: Sequence[Tensor]) -> None:
        """Add every rank's flat term to `shard.grad`, in the order that `Unit` does."""
        earlier = None if shard.grad is None else shard.grad.flatten()
        # A hook, such as the step inside backward, is about to use it. Then it is never written.
        in_memory = have_post_accumulate_hooks([shard])
        total = shard.new_empty(shard.numel()) if in_memory else self.gradients[shard]
        for piece in pieces(shard.numel()):
            parts, onto = [t[piece] for t in terms], None if earlier is None else earlier[piece]
            if self.policy.mean:
                parts = [add_up(parts, self.dtype).div_(len(parts))]
            total[piece] = add_up(parts, self.dtype, onto)
        self.gradients[shard].factors.clear()  # `earlier[piece]` has applied them
        shard.grad = None
        if in_memory:
            shard.grad = total.view(shard.shape)
        else:
            shard.stand_in = total  # `.grad` shows this, which need not be a tensor


def step_piece_by_piece(optimizer: Optimizer, step: Callable[[], Any], files: Files) -> None:
    """Let the optimizer's own `step` see each piece of a shard as a parameter of its own."""
    for group in optimizer.param_groups:
        for shard in (p for p in group["params"] if p.grad is not None):
            if not is_offloaded(shard):
                step_only(shard, group, optimizer, step)
                continue
            before, after = move_state_to(files, optimizer.state[shard], shard), {}
            for piece in pieces(shard.numel()):
                weight = nn.Parameter(_read(shard.on_disk, piece))
                weight.grad = _read(shard.grad, piece)
                # Each piece starts from the same count of steps, and ends with the same.
                optimizer.state[weight] = {
                    key: _read(value, piece) if isinstance(value, OnDisk) else deepcopy(value)
                    for key, value in before.items()
                }
                try:
                    step_only(weight, group, optimizer, step)
                finally:
                    state = optimizer.state.pop(weight)
                shard.on_disk[piece] = weight
                for key, value in state.items():
                    if _is_per_element(value, weight):
                        if key not in after:
                            after[key] = before.get(key) or OnDisk(files[key], shard)
                        after[key][piece] = value
                    else:
                        after[key] = value
            optimizer.state[shard] = after


def move_state_to(files: Files, state: dict[str, Any], shard: Tensor) -> dict[str, Any]:
    """Return an optimizer's state for one shard, with its moments on the disk."""
    return {
        key: put_on_disk(value, files[key]) if _is_per_element(value, shard) else value
        for key, value in state.items()
    }


def put_on_disk(tensor: Tensor, file: File) -> OnDisk:
    on_disk = OnDisk(file, tensor)
    on_disk[:] = tensor
    return on_disk


def _is_per_element(value: Any, weight: Tensor) -> bool:
    return isinstance(value, Tensor) and value.shape == weight.shape and weight.dim() > 0


def _read(source: Any, piece: slice) -> Tensor:
    """A piece keeps its shard's `dim()`, by which some optimizers choose what to do."""
    values = source.flatten()[piece]
    return values.view(*source.shape[:-1], len(values)) if source.shape else values.view(())
