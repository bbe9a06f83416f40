"""What the tests of chapters 7 to 10 share. Stage 0 stands for `DataParallel`."""

from contextlib import nullcontext
from functools import cache, partial

import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st
from references import STEPS, arithmetic_for, train
from support import Awkward, assert_same_bits
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import minitrain as mt
from minitrain.common.torch_internals import in_backward

world_sizes = st.integers(1, 8)  # for simulated ranks
recomputations = st.sampled_from(["nothing", "inside a unit", "around a unit", "around all"])

# Large enough that padding does not count, and deep enough that one block is a small part.
LARGE = mt.GPTConfig(layers=6, width=96, heads=2, context=4)


def given_on_ranks(*strategies, share=0.5):
    """Like `given`, with fewer examples, since each takes a round trip to real processes."""
    return lambda test: settings(max_examples=round(share * settings().max_examples))(
        given(*strategies)(test)
    )


# Every rank sends to every other, so eight ranks make 28 times as many messages as two.
given_on_many_ranks = partial(given_on_ranks, share=0.25)


class Weights(nn.Module):
    """Parameters by name. Forward applies any function to them."""

    def __init__(self, **values):
        super().__init__()
        for name, value in values.items():
            self.register_parameter(name, nn.Parameter(torch.tensor(value)))

    def forward(self, fn):
        return fn(self)


class Wanderer(Awkward):
    def forward(self, x, route):
        for index in route:
            x = self.call(self.blocks[index], x)
        return (self.gain * x).square().mean()


def wrap(module, stage, **options):
    if stage == 0:
        return mt.DataParallel(module, **options)
    return mt.Sharded(module, getattr(module, "blocks", ()), stage, **options)


every_sharding = pytest.mark.parametrize(
    "shard",
    [*(partial(wrap, stage=stage) for stage in (1, 2, 3)), partial(wrap, stage=3, tuning=None)],
    ids=["stage 1", "stage 2", "stage 3", "stage 3, plain"],
)
every_wrapper = pytest.mark.parametrize(
    "any_wrapper",
    [partial(wrap, stage=stage) for stage in range(4)],
    ids=[f"stage {stage}" for stage in range(4)],
)


def with_blocks(*blocks, **values):
    """Return `Weights` with these modules as its units."""
    module = Weights(**values)
    module.blocks = nn.ModuleList(blocks)
    return module


def assert_as_plain(on_ranks, wrapper, habit):
    """`habit(wrapper)` must give what it gives unwrapped. The mean of two equal terms is exact."""

    def seeded(wrapper):
        torch.manual_seed(0)
        return habit(wrapper)

    assert_same_bits(on_ranks(2, seeded, wrapper), [seeded(lambda module, **_: module)] * 2)


def weights_of(model):
    if isinstance(model, mt.Sharded):
        return model.full_state_dict()
    return dict(getattr(model, "module", model).state_dict())


def whole_gradients(model):
    """Read a model's gradients, sharded or not, from the effect of one step on zero weights."""
    for parameter in model.parameters():
        nn.init.zeros_(parameter)
    torch.optim.SGD(model.parameters(), lr=1, maximize=True).step()
    return {name: tensor.tolist() for name, tensor in weights_of(model).items()}


def awkward(quirks, recompute="nothing"):
    model = Awkward(quirks)
    if recompute == "inside a unit":
        for block in model.blocks:
            block.forward = partial(mt.recompute, block.forward)
    elif recompute == "around a unit":
        model.call = mt.recompute
    elif recompute == "around all":
        model.forward = partial(mt.recompute, model.forward)
    return model


def trained(model, optimizer=mt.AdamW, **options):
    """Train for a few steps, and return the whole weights."""
    train(model, optimizer(model.parameters(), lr=0.01), **options)
    return weights_of(model)


def trained_alone(model, micro_batches, dtype=None, divisor=1):
    """Train one process on the micro-batches of all the ranks, in order."""
    masters = model if dtype in (None, torch.float32) else mt.MasterWeights(model, dtype)
    optimizer = mt.AdamW(masters.parameters(), lr=0.01)
    for step in range(STEPS):
        for index in range(micro_batches):
            with arithmetic_for(model):
                (model(model.batch(step, index)) / divisor).backward()
        optimizer.step()
        optimizer.zero_grad()
        if masters is not model:
            masters.copy_to_model()
    return dict(masters.state_dict())


def gpt_backward(model, last=True):
    """Run one micro-batch of a wrapped `LARGE` GPT."""
    with nullcontext() if last else model.no_sync(), arithmetic_for(model):
        model(torch.full((1, LARGE.context), dist.get_rank())).float().mean().backward()


def bytes_sent_in_a_step(wrapper, micro_batches=1):
    model = wrapper(mt.GPT(LARGE))
    optimizer = mt.AdamW(model.parameters())
    for _ in range(2):  # the first step may differ from the rest
        with mt.measure_traffic() as traffic:
            for index in range(micro_batches):
                gpt_backward(model, last=index == micro_batches - 1)
            optimizer.step()
            optimizer.zero_grad()
    return traffic.sent


@cache
def bytes_sent_by_ddp(on_ranks, nproc):
    return sum(on_ranks(nproc, bytes_sent_in_a_step, DistributedDataParallel))


def bytes_held_in_an_accumulation(stage, dtype, **options):
    """Return all that is alive after a backward, from a count that began before the model did."""
    with mt.measure_memory() as memory:
        gpt = mt.GPT(LARGE)
        if stage == 0:
            masters = gpt if dtype == torch.float32 else mt.MasterWeights(gpt, dtype)
            model = wrap(gpt, 0)
        else:
            masters = model = wrap(gpt, stage, compute_dtype=dtype, **options)
        optimizer = mt.AdamW(masters.parameters())
        gpt_backward(model)
        optimizer.step()
        optimizer.zero_grad()
        if isinstance(masters, mt.MasterWeights):
            masters.copy_to_model()
        gpt_backward(model, last=False)
    return memory.timeline[-1].total


LOOKS = (
    "for each rank: as each block runs forward, after that, as each runs backward, and after that"
)


class Gathered:
    """Note which blocks' weights have memory, whenever a block computes in forward or backward."""

    def __init__(self, module):
        self.storages, self.seen = {}, []
        for index, block in enumerate(module.blocks):
            layer = next(m for m in block.modules() if isinstance(m, nn.Linear))
            layer.register_forward_hook(partial(self.spy, index))

    def spy(self, index, layer, _, output):
        self.storages[index] = layer.weight.untyped_storage()
        if not in_backward():  # not in a recomputation
            self.look()
            if output.requires_grad:
                output.register_hook(self.look)

    def look(self, *_):
        self.seen.append([index for index, storage in self.storages.items() if storage.nbytes()])

    def during_a_step(self, model, x=None):
        """Return the looks of forward, one after it, those of backward, and one at the end."""
        self.seen = []
        loss = model(torch.zeros(1, 4, dtype=torch.long) if x is None else x).sum()
        self.look()
        loss.backward()
        self.look()
        return self.seen
