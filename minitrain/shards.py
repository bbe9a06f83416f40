"""What optimizers, clipping and loss scaling need to know about sharding.

A shard is one rank's piece of a parameter. A question about a whole gradient (how long is it? is
it finite?) can be answered from shards only by asking every rank.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from minitrain.marks import is_shard
from minitrain.marks import mark_as_shard as mark_as_shard  # offered under this module's name
from minitrain.parallel.collectives import from_every_rank
from minitrain.pieces import condensed

Measure = Callable[[Tensor], Tensor]  # from a gradient to one number


def sum_over_gradients(parameters: Sequence[Tensor], measure: Measure) -> Tensor:
    """Add up `measure(gradient)` over the whole model, wherever its pieces are.

    On a GPU, `measure` gets the gradients' norms in their place. So it may ask only what the norms
    can tell: the sum of the squares, or whether all is finite.
    """
    if any(is_shard(parameter) for parameter in parameters):
        return sum_over_ranks(parameters, measure)
    return sum_on_this_rank(parameters, measure)


def sum_over_ranks(parameters: Sequence[Tensor], measure: Measure) -> Tensor:
    """Add up every rank's shards. A parameter that is whole on all ranks counts once."""
    sharded = sum_on_this_rank([p for p in parameters if is_shard(p)], measure)
    unsharded = sum_on_this_rank([p for p in parameters if not is_shard(p)], measure)
    per_rank = from_every_rank(sharded, "clipping or unscaling the gradients")
    return per_rank.sum() + unsharded.to(sharded)


def sum_on_this_rank(parameters: Sequence[Tensor], measure: Measure) -> Tensor:
    """Add up `measure(gradient)` over the gradients that are here, in the widest type there is."""
    device = parameters[0].device if parameters else torch.device("cpu")
    dtype = torch.float32 if device.type == "mps" else torch.float64
    total = torch.zeros((), dtype=dtype, device=device)
    for gradient in condensed([p.grad for p in parameters if p.grad is not None]):
        total += measure(gradient).to(device)
    return total
