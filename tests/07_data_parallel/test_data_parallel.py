"""`DataParallel` learns what DDP and a lone process learn, and sends while backward runs."""

from dataclasses import replace
from functools import partial

import pytest
import torch
import torch.distributed as dist
from hypothesis import strategies as st
from references import STEPS
from support import (
    Awkward,
    Quirks,
    assert_same_bits,
    assert_same_in_float64,
    gradients,
    half_dtypes,
    quirks,
)
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint
from wrapping import (
    LARGE,
    awkward,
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
)

import minitrain as mt

bucket_sizes = st.sampled_from([1, 100, 4_000_000])


@given_on_ranks(quirks, bucket_sizes, st.integers(1, 3), st.booleans())
def test_two_ranks_are_bit_equal_to_ddp(on_ranks, quirks, bucket_bytes, micro_batches, no_sync):
    def both():
        ours = mt.DataParallel(Awkward(quirks), bucket_bytes=bucket_bytes)
        stock = DistributedDataParallel(Awkward(quirks), find_unused_parameters=True)
        run = partial(trained, micro_batches=micro_batches, no_sync=no_sync)
        return run(ours), run(stock, torch.optim.AdamW)

    for ours, stock in on_ranks(2, both):
        assert_same_bits(ours, stock)


@given_on_many_ranks(quirks, world_sizes, bucket_sizes, st.integers(1, 3), recomputations)
def test_a_sum_is_bit_equal_to_one_process(
    simulated, quirks, world_size, bucket_bytes, micro_batches, recompute
):
    def job():
        model = mt.DataParallel(awkward(quirks, recompute), "sum", bucket_bytes)
        return trained(model, micro_batches=micro_batches)

    alone = trained_alone(Awkward(quirks), world_size * micro_batches)
    assert_same_bits(simulated(world_size, job), [alone] * world_size)


@given_on_many_ranks(quirks, world_sizes, st.integers(1, 3), st.sampled_from(["mean", "sum"]))
def test_no_sync_changes_only_the_order_of_the_sum(
    simulated, quirks, world_size, micro_batches, reduction
):
    def job():
        model = mt.DataParallel(Awkward(quirks).double(), reduction)
        return trained(model, micro_batches=micro_batches, no_sync=True)

    divisor = world_size if reduction == "mean" else 1
    alone = trained_alone(Awkward(quirks).double(), world_size * micro_batches, divisor=divisor)
    assert_same_in_float64(simulated(world_size, job), [alone] * world_size)


@given_on_many_ranks(quirks, world_sizes, half_dtypes)
def test_it_is_the_masters_gradients_that_are_reduced(simulated, quirks, world_size, dtype):
    def job():
        rank = dist.get_rank()
        module = Awkward(replace(quirks, seed=quirks.seed + rank))
        module.quirks = quirks  # other weights to start with, but the common data
        masters = mt.MasterWeights(module, dtype)
        model, optimizer = mt.DataParallel(module, "sum"), mt.AdamW(masters.parameters(), lr=0.01)
        for step in range(STEPS):
            with mt.emulate_tensor_cores():
                model(module.batch(step, rank)).backward()
            optimizer.step()
            optimizer.zero_grad()
            masters.copy_to_model()
        return dict(masters.state_dict())

    assert_same_bits(
        simulated(world_size, job), [trained_alone(Awkward(quirks), world_size, dtype)] * world_size
    )


def test_buffers_start_from_rank_0_too(on_ranks):
    def job():
        norm = nn.BatchNorm1d(1)
        norm.running_mean += 5 + dist.get_rank()
        return weights_of(mt.DataParallel(norm))["running_mean"].item()

    assert on_ranks(2, job) == [5, 5]


def test_most_gradients_have_left_before_backward_reaches_the_first_block(on_ranks):
    def job():
        gpt, early = mt.GPT(LARGE), []
        model = mt.DataParallel(gpt, bucket_bytes=100_000)
        gpt.blocks[0].mlp.down.weight.register_hook(lambda _: early.append(traffic.sent))
        with mt.measure_traffic() as traffic:
            gpt_backward(model)
        return early[0] / traffic.sent

    assert min(on_ranks(2, job)) > 0.7  # five of the six blocks are behind it


def test_larger_buckets_mean_fewer_messages(on_ranks):
    def job(bucket_bytes):
        with mt.measure_traffic() as traffic:
            model = mt.DataParallel(mt.GPT(LARGE), bucket_bytes=bucket_bytes)
            before = traffic.calls.total()
            gpt_backward(model)
        return traffic.calls.total() - before

    parameters = len(list(mt.GPT(LARGE).parameters()))
    assert on_ranks(2, job, 1)[0] == parameters * on_ranks(2, job, 10**9)[0]


@pytest.mark.parametrize("nproc", [2, 3])
def test_an_accumulation_sends_what_ddp_sends_for_one_micro_batch(on_ranks, nproc):
    stock = bytes_sent_by_ddp(on_ranks, nproc)
    ours = sum(on_ranks(nproc, bytes_sent_in_a_step, mt.DataParallel, 3))
    assert ours == pytest.approx(stock, rel=0.01)


def test_a_reentrant_checkpoint_gives_the_right_gradients_or_an_error(on_ranks):
    def job(reentrant):
        module = Awkward(Quirks(reused=True))
        module.call = lambda block, x: checkpoint(block, x, use_reentrant=reentrant)
        model = mt.DataParallel(module, bucket_bytes=1)
        try:
            model(module.batch(dist.get_rank()).requires_grad_()).backward()
        except RuntimeError as error:
            return str(error)
        return gradients(module)

    for result, right in zip(on_ranks(2, job, True), on_ranks(2, job, False), strict=True):
        assert (
            "reentrant" in result
            if isinstance(result, str)
            else not assert_same_bits(result, right)
        )
