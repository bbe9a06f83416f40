"""A unit leaves each rank with its own shard of the ranks' summed gradients."""

import itertools

import pytest
import torch
import torch.distributed as dist
from by_hand import by_rank, lone_unit, shard_gradients
from support import assert_close, assert_same_bits

import minitrain as mt


def reduced(micro_batches, dtype=torch.float32, mean=False):
    """Reduce this rank's gradients of a weight with three elements: one for each rank."""
    _, unit = lone_unit(2, dtype, mean, a=[0.0] * 3)
    for gradient in micro_batches:
        unit.reduce([gradient and torch.tensor(gradient, dtype=dtype)], dtype)
    return unit.shards[0].grad


@pytest.mark.parametrize("micro_batches", [1, 2])
@pytest.mark.parametrize("mean", [False, True])
def test_rank_r_of_three_gets_element_r_of_the_sum_or_the_mean(on_ranks, mean, micro_batches):
    values = 3.0 * torch.randint(10, (3, micro_batches, 3))
    ours = on_ranks(3, lambda: reduced(by_rank(*values.tolist()), mean=mean))
    # Small multiples of three: only a product with a rounded 1/3 could round at all.
    expected = values.sum(dim=(0, 1)) / (3 if mean else 1)
    what = "the three ranks' shards of the gradient, and the sum or mean of the whole gradients"
    assert_close(torch.cat(ours), expected, rtol=8 * 2**-24, what=what)


def test_several_parameters_each_get_their_own_shard(on_ranks):
    a, b = torch.randint(10, (3, 20)).float(), torch.randint(10, (3, 2, 9)).float()

    def job():
        _, unit = lone_unit(2, a=a[0].tolist(), b=b[0].tolist())
        unit.reduce([by_rank(*a), by_rank(*b)], torch.float32)
        return shard_gradients(unit.shards)

    ours_a, ours_b = zip(*on_ranks(3, job), strict=True)
    ours, sums = list(itertools.chain(*ours_a, *ours_b)), torch.cat([a, b.flatten(1)], 1).sum(0)
    assert ours == sums.tolist(), "all the shards' gradients end to end, and the whole sums"


@pytest.mark.parametrize("mean", [False, True])
def test_a_gradient_that_has_been_cleared_starts_afresh(on_ranks, mean):
    def job():
        (_, unit), seen = lone_unit(2, mean=mean, a=[0.0] * 3), []
        for value in (1.0, 10.0):
            unit.reduce([torch.full((3,), value)], torch.float32)
            seen.append(round(unit.shards[0].grad.item(), 3))
            unit.shards[0].grad = None
        return seen

    expected = [1, 10] if mean else [3, 30]
    assert on_ranks(3, job) == [expected] * 3, "the shard's gradient in each of two steps"


def test_a_gradient_that_only_one_rank_has_reaches_every_shard(on_ranks):
    ours = on_ranks(3, lambda: reduced([by_rank(None, [1.0, 2.0, 3.0], None)]))
    what = "the shard's gradient, and its piece of the only whole one"
    assert_same_bits(ours, list(torch.tensor([[1.0], [2.0], [3.0]])), what=what)


def test_a_weight_that_nobody_used_gets_no_gradient_and_the_others_get_theirs(on_ranks):
    def job():
        (_, unit), seen = lone_unit(2, a=[0.0] * 20, b=[0.0] * 20), []
        for gradients in ([torch.ones(20), None], [None, torch.ones(20)]):
            unit.reduce(gradients, torch.float32)
            seen.append([None if s.grad is None else s.grad.sum().item() for s in unit.shards])
            for shard in unit.shards:
                shard.grad = None
        return seen

    # With padding there are 52 elements, in chunks of 18. So a is cut 18, 2, 0, and b 0, 4, 16.
    expected = [[[3 * a, None], [None, 3 * b]] for a, b in [(18, 0), (2, 4), (0, 16)]]
    assert on_ranks(3, job) == expected, "each shard's total, if only a is used and then only b"


def test_a_weight_that_nobody_used_this_time_keeps_its_gradient(on_ranks):
    ours = on_ranks(3, lambda: reduced([[1.0] * 3, None]))
    what = "the shard's gradient, and what it was before"
    assert_same_bits(ours, [torch.tensor([3.0])] * 3, what=what)


def test_a_gradient_of_zeros_is_a_gradient(on_ranks):
    ours = on_ranks(3, lambda: reduced([[0.0] * 3]))
    assert_same_bits(ours, [torch.zeros(1)] * 3, what="the shard's gradient, and zero")


def test_bf16_gradients_of_256_and_1_and_1_are_added_in_fp32(on_ranks):
    def job(mean):
        return reduced([[by_rank(256.0, 1.0, 1.0)] * 3], torch.bfloat16, mean)

    assert_same_bits(on_ranks(3, job, False), [torch.tensor([258.0])] * 3, what="the shard's sum")
    means = on_ranks(3, job, True)
    assert_close(means, [torch.tensor([86.0])] * 3, rtol=8 * 2**-24, what="the shard's mean")


def test_a_sum_adds_one_term_at_a_time_to_grad_in_rank_order(on_ranks):
    terms = [2.0**24, 1.0, -1.0, 1.0, 1.0, -(2.0**24) + 2]  # in fp32, 2**24 + 1 is 2**24
    ours = on_ranks(3, lambda: reduced([[term] * 3 for term in terms[dist.get_rank() :: 3]]))
    what = "the shard's gradient after two micro-batches, and a lone process's sum"
    assert_same_bits(ours, [sum(torch.tensor(terms)[:, None])] * 3, what=what)


def test_both_buffers_come_from_new_flat(on_ranks):
    def job():
        (_, unit), counts = lone_unit(2, a=[0.0] * 3), []
        new_flat = unit.new_flat
        unit.new_flat = lambda count, dtype: counts.append(count) or new_flat(count, dtype)
        unit.new_rows = unit.new_flat  # its name in older workspaces
        unit.reduce([torch.ones(3)], torch.float32)
        return sorted(counts)

    assert on_ranks(3, job) == [[2, 3]] * 3, "the numbers of chunks that each rank asked for"


def test_a_rank_sends_two_thirds_of_a_gradient_and_keeps_memory_for_one_third(on_ranks):
    def job():
        _, unit = lone_unit(2, a=[0.0] * 30_000)
        with mt.measure_traffic() as traffic:
            unit.reduce([torch.ones(30_000)], torch.float32)
        kept = unit.shards[0].grad.untyped_storage().nbytes()
        return {"kB sent": traffic.sent // 1000, "kB kept": kept / 1000}  # labels add under 1 kB

    what = "the traffic for a gradient of 120 kB, and the storage behind the shard's .grad"
    assert on_ranks(3, job) == [{"kB sent": 80, "kB kept": 40}] * 3, what


def test_a_second_reduction_may_start_before_the_first_is_finished(on_ranks):
    def job():
        (_, unit), seen = lone_unit(2, a=[0.0] * 3), []
        started = [unit.start_reduce([torch.full((3,), x)], torch.float32) for x in (1.0, 10.0)]
        for reduce_scatter in started:
            unit.finish_reduce(reduce_scatter)
            seen += shard_gradients(unit.shards)
        return seen, started[0].transfer.what

    what = "the shard's gradient after each finish_reduce, and the name of the transfer"
    assert on_ranks(3, job) == [([[3], [33]], "reducing the unit")] * 3, what


@pytest.mark.parametrize(("stage", "accumulating"), [(2, False), (2, True), (3, False), (1, False)])
def test_below_stage_3_the_weights_count_as_stale_once_a_step_is_due(on_ranks, stage, accumulating):
    def job():
        _, unit = lone_unit(stage, a=[0.0] * 3)
        unit.gathered, unit.policy.accumulating = unit.version, accumulating
        unit.reduce([torch.ones(3)], torch.float32)
        return unit.is_stale

    assert on_ranks(3, job) == [stage < 3 and not accumulating] * 3, "is_stale after a reduction"
