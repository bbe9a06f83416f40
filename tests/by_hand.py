"""What the tasks of chapters 7 to 10 are tested with. It needs no other task to be solved.

A rank takes seconds to start, and a failure stops it. So these tasks try a few cases in order of
size, where the earlier ones let Hypothesis shrink a failure.
"""

from contextlib import nullcontext
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
from support import Awkward, Quirks
from torch import nn
from wrapping import Weights

from minitrain.parallel.collectives import rank_and_count
from minitrain.parallel.unit import Policy, Unit

QUIRKS = {
    "one wide": Quirks(width=1),
    "five wide": Quirks(width=5),
    "a frozen bias": Quirks(frozen="blocks.0.linear.bias"),
    "a frozen block": Quirks(frozen="blocks.1"),
    "a block that is called twice": Quirks(reused=True),
    "a weight tied across blocks": Quirks(tied=True),
}
every_model = pytest.mark.parametrize("model", QUIRKS)


def quirks_of(model):
    """The values change with the seed of the test."""
    return replace(QUIRKS[model], seed=torch.initial_seed())


def descend(model, micro_batches=1, no_sync=False, divisor=1):
    """Take two steps of gradient descent. Micro-batch i goes to rank i mod nproc."""
    (rank, nproc), batch = rank_and_count(), getattr(model, "module", model).batch
    for step in range(2):
        indices = range(rank, micro_batches * nproc, nproc)
        for index in indices:
            with model.no_sync() if no_sync and index != indices[-1] else nullcontext():
                (model(batch(step, index)) / divisor).backward()
        with torch.no_grad():
            for parameter in model.parameters():
                if parameter.grad is not None:
                    parameter -= 0.01 * parameter.grad
        model.zero_grad()
    return model


def descended_alone(quirks, micro_batches, divisor=1):
    """Return the weights that plain PyTorch reaches on the micro-batches of all the ranks."""
    return descend(Awkward(quirks).double(), micro_batches, divisor=divisor).state_dict()


def lone_unit(stage, dtype=None, mean=False, make=Unit, **values):
    """Return a module and its unit, with no hooks: the test itself says what happens when."""
    module = Weights(**values)
    places = {parameter: [(module, name)] for name, parameter in module.named_parameters()}
    return module, make("the unit", places, dtype, Policy(stage, mean))


def shard_gradients(shards):
    return [None if shard.grad is None else shard.grad.flatten().tolist() for shard in shards]


def by_rank(*values):
    return values[dist.get_rank()]


def wide_stack(layers=16, width=64):
    """A model whose memory is all in its weights."""
    return nn.Sequential(*(nn.Linear(width, width, bias=False) for _ in range(layers)))
