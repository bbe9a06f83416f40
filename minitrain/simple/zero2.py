"""ZeRO-2: all ranks have the full weights, but each has the gradient of a shard and steps that.

    zero = Zero2(gpt, units=gpt.blocks)
    optimizer = torch.optim.AdamW(zero.parameters())  # its state is 1 / world_size as large
    for batch in this_ranks_batches:
        loss_of(gpt, batch).backward()
        zero.reduce_scatter()
        clip_grad_norm_(zero.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        zero.all_gather()

An all-reduce is a reduce-scatter followed by an all-gather, and ZeRO steps between the two. Stage 1
is just that. Stage 2 also reduce-scatters during backward, so that full gradients never pile up.

Left out, and where the engine in minitrain/parallel/ has it:
- a submodule's `zero_grad`, which leaves the shards' gradients as they are: sharded.py
- an error for stock clipping, which never sees the whole gradient: shard.py
- a weight that gets no gradient: here it gets zeros, which weight decay acts on: unit.py
- weights of several types, and fp32 sums of the half gradients that stage 1 keeps: unit.py
- an error when ranks finish different units, or in different orders: transfer.py
- fp32 shards that are views of the weights, and not a second copy: unit.py, layout.py
- a reduce-scatter with half of gloo's traffic, sent during backward: collectives.py, overlap.py
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn


class Zero2:
    """Give this rank a shard of each trainable weight of `model`, starting from rank 0's values.

    With a `compute_dtype`, the model's weights get that type, and the shards are their masters.
    """

    def __init__(
        self,
        model: nn.Module,
        units: Iterable[nn.Module],
        compute_dtype: torch.dtype | None = None,
        stage: int = 2,
    ) -> None:
        if stage not in (1, 2):
            raise ValueError(f"stage must be 1 or 2, not {stage}")
        for tensor in [*model.parameters(), *model.buffers()]:
            dist.broadcast(tensor.detach(), src=0)

        self.units: list[Unit] = []
        unclaimed = {weight for weight in model.parameters() if weight.requires_grad}
        for module in [*units, model]:  # the model itself gets the weights that are in no unit
            if weights := [weight for weight in module.parameters() if weight in unclaimed]:
                unclaimed.difference_update(weights)
                self.units.append(Unit(weights, stage))
        for weight in model.parameters():
            if compute_dtype and weight.is_floating_point():
                weight.data = weight.data.to(compute_dtype)

        # The gradients move to the shards, so `model.zero_grad()` must clear those as well.
        weights_and_shards = nn.ParameterList([*model.parameters(), *self.parameters()])
        model.zero_grad = weights_and_shards.zero_grad  # type: ignore[method-assign]

    def parameters(self) -> Iterator[nn.Parameter]:
        """Yield the shards, for an optimizer that treats each element by itself."""
        return (shard for unit in self.units for shard in unit.shards)

    def reduce_scatter(self) -> None:
        """After the last backward of a step, reduce the full gradients that are still here."""
        for unit in self.units:
            if any(weight.grad is not None for weight in unit.weights):
                unit.reduce_gradients()

    def all_gather(self) -> None:
        """After the optimizer's step, rebuild the weights from all ranks' shards."""
        for unit in self.units:
            unit.gather_weights()


class Unit:
    """Weights that travel together, and this rank's shard of each."""

    def __init__(self, weights: list[Any], stage: int) -> None:
        self.weights, self.shards = weights, []
        for weight in weights:
            shape = [1] * (weight.dim() - 1) + [-1]  # flat, but weight decay often goes by `dim()`
            self.shards.append(nn.Parameter(cut(weight.data)[dist.get_rank()].view(shape).clone()))
            weight.has_shards = True  # for `clip_grad_norm_` to tell it from a shard
            if stage == 2:
                weight.register_post_accumulate_grad_hook(self.on_gradient)

    def on_gradient(self, _weight: Tensor) -> None:
        """Backward calls this as each gradient is finished."""
        if all(weight.grad is not None for weight in self.weights):
            self.reduce_gradients()

    def reduce_gradients(self) -> None:
        """Trade this rank's full gradients for its shards of the mean over the ranks."""
        gradients = [torch.zeros_like(w) if w.grad is None else w.grad for w in self.weights]
        means = reduce_scatter(gradients, self.shards)
        for weight, shard, mean in zip(self.weights, self.shards, means, strict=True):
            shard.grad = mean if shard.grad is None else shard.grad.add_(mean)
            weight.grad = None

    @torch.no_grad()
    def gather_weights(self) -> None:
        """Round the shards before they travel: in half precision, that halves the bytes."""
        rounded = [s.to(w.dtype) for s, w in zip(self.shards, self.weights, strict=True)]
        gathered = all_gather(rounded, [weight.shape for weight in self.weights])
        for weight, values in zip(self.weights, gathered, strict=True):
            weight.copy_(values)


def cut(tensor: Tensor) -> Tensor:
    """Flatten a tensor and pad it with zeros, into a matrix whose row r is rank r's shard."""
    padding = -tensor.numel() % dist.get_world_size()
    return nn.functional.pad(tensor.flatten(), (0, padding)).view(dist.get_world_size(), -1)


def all_gather(shards: Sequence[Tensor], shapes: Sequence[torch.Size]) -> list[Tensor]:
    """Rebuild full tensors from every rank's shards of them, in one collective."""
    flat = torch.cat([shard.flatten() for shard in shards])
    gathered = flat.new_empty(dist.get_world_size(), len(flat))
    dist.all_gather(list(gathered), flat)
    pieces = gathered.split([shard.numel() for shard in shards], dim=1)
    return [p.flatten()[: s.numel()].view(s) for p, s in zip(pieces, shapes, strict=True)]


def reduce_scatter(gradients: Sequence[Tensor], shards: Sequence[Tensor]) -> list[Tensor]:
    """Return this rank's shards of the mean gradients. The sum is in the shards' type, not half."""
    flat = torch.cat([cut(g).to(s.dtype) for g, s in zip(gradients, shards, strict=True)], dim=1)
    total = torch.empty_like(flat[0])
    dist.reduce_scatter(total, list(flat))
    means = (total / dist.get_world_size()).split([shard.numel() for shard in shards])
    return [mean.view_as(shard) for mean, shard in zip(means, shards, strict=True)]


def clip_grad_norm_(shards: Iterable[Tensor], max_norm: float) -> Tensor:
    """Shrink the whole model's gradient to a norm of at most `max_norm`. Return its old norm."""
    shards = list(shards)
    if any(hasattr(shard, "has_shards") for shard in shards):
        raise ValueError("the model's gradients move to the shards: clip `zero.parameters()`")
    gradients = [shard.grad for shard in shards if shard.grad is not None]
    # In float64, the sum hardly depends on how the elements are shared out among the ranks.
    zero = torch.zeros((), dtype=torch.float64)  # a rank may have no gradient at all
    squares = sum((gradient.double().square().sum() for gradient in gradients), zero)
    dist.all_reduce(squares)  # a rank that went by its own shards would find too small a norm
    norm = squares.sqrt()
    factor = (max_norm / (norm + 1e-6)).clamp(max=1.0).float()
    for gradient in gradients:
        gradient.mul_(factor)
    return norm.float()
