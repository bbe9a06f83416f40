"""The plain stage 3 learns what stock and a lone process learn, with a share of the memory."""

from dataclasses import replace
from functools import partial

import pytest
import torch
import torch.distributed as dist
from cells import definitions
from hypothesis import strategies as st
from random_models import Drawn, blueprints
from references import stock_fully_shard, train, whole_weights
from support import Awkward, assert_same_bits, dtypes, quirks
from torch.nn.parallel import DistributedDataParallel
from wrapping import (
    LARGE,
    Gathered,
    awkward,
    bytes_held_in_an_accumulation,
    bytes_sent_by_ddp,
    bytes_sent_in_a_step,
    given_on_many_ranks,
    given_on_ranks,
    recomputations,
    trained,
    trained_alone,
    world_sizes,
    wrap,
)

import minitrain as mt
from minitrain.measure.formulas import state_bytes

plain = partial(wrap, stage=3, tuning=None)


@given_on_ranks(quirks)
def test_two_ranks_are_bit_equal_to_ddp(on_ranks, quirks):
    def both():
        stock = DistributedDataParallel(Awkward(quirks), find_unused_parameters=True)
        return trained(plain(Awkward(quirks))), trained(stock, torch.optim.AdamW)

    for ours, stock in on_ranks(2, both):
        assert_same_bits(ours, stock)


@given_on_ranks(quirks, dtypes)
def test_two_ranks_are_bit_equal_to_fully_shard(on_ranks, quirks, dtype):
    # Stock refuses a weight that is tied across units, and reduces a reused unit twice.
    quirks = replace(quirks, tied=False, reused=False)

    def both():
        stock = Awkward(quirks)
        stock_fully_shard(stock, dtype, units=stock.blocks)
        train(stock, torch.optim.AdamW(stock.parameters(), lr=0.01))
        return trained(plain(Awkward(quirks), compute_dtype=dtype)), whole_weights(stock)

    for ours, stock in on_ranks(2, both):
        assert_same_bits(ours, stock)


@given_on_ranks(blueprints(shared=False), dtypes, st.integers(1, 3), st.booleans())
def test_any_model_is_bit_equal_to_fully_shard(on_ranks, blueprint, dtype, stage, tuned):
    def both():
        ours, stock = Drawn(blueprint), Drawn(blueprint)
        stock_fully_shard(stock, dtype, stock.units, reshard_after_forward=stage == 3)
        train(stock, torch.optim.AdamW(stock.parameters(), lr=0.01))
        sharded = mt.Sharded(ours, ours.units, stage, dtype, tuning=mt.Tuning() if tuned else None)
        return trained(sharded), whole_weights(stock)

    for ours, stock in on_ranks(2, both):
        assert_same_bits(ours, stock)


@given_on_many_ranks(quirks, dtypes, world_sizes, st.integers(1, 3), recomputations)
def test_a_sum_is_bit_equal_to_one_process(
    simulated, quirks, dtype, world_size, micro_batches, recompute
):
    def job():
        model = plain(awkward(quirks, recompute), compute_dtype=dtype, reduction="sum")
        return trained(model, micro_batches=micro_batches)

    alone = trained_alone(Awkward(quirks), world_size * micro_batches, dtype)
    for ours in simulated(world_size, job):
        assert_same_bits({name: ours[name] for name in alone}, alone)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("nproc", [1, 2, 3, 4])
def test_a_rank_holds_what_the_formula_says(on_ranks, nproc, dtype):
    held = on_ranks(nproc, partial(bytes_held_in_an_accumulation, 3, dtype, tuning=None))
    formula = sum(state_bytes(LARGE, dtype, 3, nproc).values())
    assert held == pytest.approx([formula] * nproc, rel=0.02)


@pytest.mark.parametrize("nproc", [2, 3, 4])
@pytest.mark.parametrize(("dtype", "multiple"), [(None, 1.5), (torch.bfloat16, 0.75)], ids=str)
def test_traffic_as_a_multiple_of_ddps(on_ranks, nproc, dtype, multiple):
    stock = bytes_sent_by_ddp(on_ranks, nproc)
    ours = sum(on_ranks(nproc, bytes_sent_in_a_step, partial(plain, compute_dtype=dtype)))
    assert ours / stock == pytest.approx(multiple, abs=0.02)


@pytest.mark.parametrize("quirk", ["none", "recomputed", "the middle one frozen"])
def test_one_block_at_a_time_is_gathered(on_ranks, quirk):
    def watch():
        gpt = mt.GPT(mt.GPTConfig(layers=3, width=8))
        gpt.blocks[1].requires_grad_("frozen" not in quirk)
        for block in gpt.blocks if quirk == "recomputed" else ():
            block.forward = partial(mt.recompute, block.forward)
        return Gathered(gpt).during_a_step(plain(gpt))

    assert on_ranks(2, watch) == [[[0], [1], [2], [], [2], [1], [0], []]] * 2


@given_on_many_ranks(quirks, world_sizes, st.integers(1, 3))
def test_ranks_start_from_rank_0_and_load_whole_weights(simulated, quirks, world_size, stage):
    other = Awkward(replace(quirks, seed=quirks.seed + 9))

    def job():
        model = wrap(Awkward(replace(quirks, seed=quirks.seed + dist.get_rank())), stage)
        first = model.full_state_dict()
        model(other.batch())
        model.load_full_state_dict(other.state_dict())
        dims = [p.dim() for p in model.parameters()]
        return first, model.full_state_dict(), model(other.batch()).item(), dims

    for first, second, loss, dims in simulated(world_size, job):
        assert_same_bits([first, second], [Awkward(quirks).state_dict(), other.state_dict()])
        assert loss == other(other.batch()).item()
        assert dims == [p.dim() for p in other.parameters()]


def test_the_first_step_has_the_right_gradient_and_saves_no_memory(on_ranks):
    weight, inputs = torch.randn(3, 3), torch.randn(2, 3)  # an odd size, which needs padding

    def job():
        steps = definitions("09_zero_3", "ShardedLinear", "sharded_linears", "held_after_forward")
        layer = steps.ShardedLinear(weight)
        layer(inputs[dist.get_rank()]).square().sum().backward()
        return layer.shard.grad, steps.held_after_forward(steps.sharded_linears())

    gradients, held = zip(*on_ranks(2, job), strict=True)
    weight.requires_grad_()
    for x in inputs:
        torch.nn.functional.linear(x, weight).square().sum().backward()
    assert_same_bits(torch.cat(gradients)[:-1], weight.grad.flatten() / 2)
    assert all(added >= 2 * shards for shards, added in held)
