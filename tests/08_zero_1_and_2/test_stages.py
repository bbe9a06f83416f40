"""Stages 1 and 2 learn what the stock versions learn, hold less, and send no more."""

from dataclasses import replace
from functools import partial

import pytest
import torch
from cells import definitions
from hypothesis import strategies as st
from references import stock_fully_shard, train, whole_weights
from support import (
    Awkward,
    Quirks,
    assert_same_bits,
    assert_same_in_float64,
    dtypes,
    quirks,
)
from torch.nn.parallel import DistributedDataParallel
from wrapping import (
    LARGE,
    Weights,
    awkward,
    bytes_held_in_an_accumulation,
    bytes_sent_by_ddp,
    bytes_sent_in_a_step,
    given_on_many_ranks,
    given_on_ranks,
    gpt_backward,
    recomputations,
    trained,
    trained_alone,
    weights_of,
    world_sizes,
    wrap,
)

import minitrain as mt
from minitrain.measure.formulas import state_bytes

stages = st.sampled_from([1, 2])
tunings = st.sampled_from([None, mt.Tuning()])


@given_on_ranks(quirks, stages, tunings)
def test_two_ranks_are_bit_equal_to_the_zero_redundancy_optimizer(on_ranks, quirks, stage, tuning):
    def both():
        from torch.distributed.optim import ZeroRedundancyOptimizer

        stock = DistributedDataParallel(Awkward(quirks), find_unused_parameters=True)
        optimizer = partial(ZeroRedundancyOptimizer, optimizer_class=torch.optim.AdamW)
        return trained(wrap(Awkward(quirks), stage, tuning=tuning)), trained(stock, optimizer)

    for ours, stock in on_ranks(2, both):
        assert_same_bits(ours, stock)


@given_on_ranks(quirks, stages, dtypes)
def test_two_ranks_are_bit_equal_to_fully_shard(on_ranks, quirks, stage, dtype):
    # Stock refuses a weight that is tied across units, and reduces a reused unit twice.
    quirks = replace(quirks, tied=False, reused=False)

    def both():
        stock = Awkward(quirks)
        stock_fully_shard(stock, dtype, stock.blocks, reshard_after_forward=False)
        train(stock, torch.optim.AdamW(stock.parameters(), lr=0.01))
        return trained(wrap(Awkward(quirks), stage, compute_dtype=dtype)), whole_weights(stock)

    for ours, stock in on_ranks(2, both):
        assert_same_bits(ours, stock)


@given_on_many_ranks(
    quirks, stages, tunings, dtypes, world_sizes, st.integers(1, 3), recomputations
)
def test_a_sum_is_bit_equal_to_one_process(
    simulated, quirks, stage, tuning, dtype, world_size, micro_batches, recompute
):
    def job():
        options = {"compute_dtype": dtype, "reduction": "sum", "tuning": tuning}
        model = wrap(awkward(quirks, recompute), stage, **options)
        return trained(model, micro_batches=micro_batches, no_sync=stage == 2)

    alone = trained_alone(Awkward(quirks), world_size * micro_batches, dtype)
    for ours in simulated(world_size, job):
        assert_same_bits({name: ours[name] for name in alone}, alone)


@given_on_many_ranks(quirks, stages, tunings, world_sizes, st.integers(1, 3))
def test_a_mean_under_no_sync_differs_only_in_the_order_of_the_sum(
    simulated, quirks, stage, tuning, world_size, micro_batches
):
    def job():
        model = wrap(Awkward(quirks).double(), stage, tuning=tuning)
        return trained(model, micro_batches=micro_batches, no_sync=True)

    alone = trained_alone(Awkward(quirks).double(), world_size * micro_batches, divisor=world_size)
    assert_same_in_float64(simulated(world_size, job), [alone] * world_size)


class ThroughData(torch.optim.SGD):
    """Older optimizers write through `.data`, which leaves no trace in a tensor's version."""

    def step(self):
        for parameter in self.param_groups[0]["params"]:
            if parameter.grad is not None:
                parameter.data -= 0.01 * parameter.grad


OPTIMIZERS = {
    "momentum": partial(torch.optim.SGD, momentum=0.9, weight_decay=0.125),
    "foreach": partial(torch.optim.AdamW, foreach=True),
    "fused": partial(torch.optim.AdamW, fused=True),
    "RMSprop": torch.optim.RMSprop,
    "through .data": ThroughData,
}


@pytest.mark.parametrize("stage", [1, 2, 3])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_any_element_wise_optimizer_steps_the_shards(on_ranks, stage, name):
    def both(optimizer):  # in float64, since a fused kernel rounds differently at a tensor's end
        models = (wrap(Awkward(Quirks(width=5)).double(), s) for s in (stage, 0))
        return [trained(model, optimizer) for model in models]

    for ours, unsharded in on_ranks(3, both, OPTIMIZERS[name]):
        assert_same_in_float64(ours, unsharded)


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("evaluate_first", [False, True])
def test_forward_sees_the_latest_step(on_ranks, name, evaluate_first):
    def job(optimizer):
        model, fresh = wrap(Awkward(Quirks()), 2), Awkward(Quirks())
        model(fresh.batch()).backward()
        if evaluate_first:
            with torch.no_grad():
                model(fresh.batch())
        optimizer(model.parameters(), lr=0.1).step()
        fresh.load_state_dict(weights_of(model))
        return model(fresh.batch()).item(), fresh(fresh.batch()).item()

    for ours, right in on_ranks(2, job, OPTIMIZERS[name]):
        assert ours == right


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("stage", "nproc"), [(0, 2), (1, 2), (1, 3), (2, 2), (2, 3), (2, 4)])
def test_a_rank_holds_what_the_formula_says(on_ranks, stage, nproc, dtype):
    held = on_ranks(nproc, partial(bytes_held_in_an_accumulation, stage, dtype, tuning=None))
    formula = sum(state_bytes(LARGE, dtype, stage, nproc).values())
    assert held == pytest.approx([formula] * nproc, rel=0.02)


@pytest.mark.parametrize("nproc", [2, 3, 4])
@pytest.mark.parametrize(
    ("stage", "micro_batches", "multiple"), [(1, 1, 1), (1, 3, 1), (2, 1, 1), (2, 3, 2)]
)
def test_traffic_as_a_multiple_of_ddps(on_ranks, nproc, stage, micro_batches, multiple):
    stock = bytes_sent_by_ddp(on_ranks, nproc)
    ours = sum(on_ranks(nproc, bytes_sent_in_a_step, partial(wrap, stage=stage), micro_batches))
    assert ours / stock == pytest.approx(multiple, abs=0.02)


def test_the_first_step_is_right_but_sends_half_as_much_again(on_ranks):
    def job():
        optimizer = definitions("08_zero_1_and_2", "OwnersAdamW").OwnersAdamW
        results = [trained(wrap(Awkward(Quirks()), 0), o) for o in (optimizer, mt.AdamW)]
        model = wrap(mt.GPT(LARGE), 0)
        with mt.measure_traffic() as backward:
            gpt_backward(model)
        owners = optimizer(model.parameters())
        with mt.measure_traffic() as step:
            owners.step()
        stepped = sum(p.numel() for p in owners.optimizer.state) / LARGE.parameter_count
        return results, step.sent / backward.sent, stepped

    for results, extra, stepped in on_ranks(2, job):
        assert_same_bits(*results)
        assert (extra, stepped) == pytest.approx((0.5, 0.5), abs=0.01)


def test_stage_1_reduces_its_totals_even_if_the_last_micro_batch_trains_nothing(on_ranks):
    def job():
        root, x = Weights(), torch.ones(2, requires_grad=True)
        root.trained, root.frozen = (
            Weights(a=[2.0, 3.0]),
            Weights(a=[2.0, 3.0]).requires_grad_(False),
        )
        model = mt.Sharded(root, [root.trained, root.frozen], stage=1)
        with model.no_sync():
            model(lambda m: m.trained(lambda unit: x @ unit.a)).backward()
        model(lambda m: m.frozen(lambda unit: x @ unit.a)).backward()
        return root.trained.a.grad.tolist()

    assert on_ranks(2, job) == [[1], [1]]
