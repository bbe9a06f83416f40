"""Under `no_sync`, stage 1 adds gradients up at home, and stage 2 sends each at once."""

import pytest
import torch
from by_hand import by_rank, lone_unit, shard_gradients

import minitrain as mt


def taken(stage, micro_batches, dtype=torch.float32):
    """Return the shards' gradients after each micro-batch. All but the last are under `no_sync`."""
    (_, unit), seen = lone_unit(stage, dtype, a=[0.0, 0.0], b=[0.0, 0.0]), []
    for index, values in enumerate(micro_batches):
        unit.policy.accumulating = index < len(micro_batches) - 1
        unit.take_gradients([x and torch.full((2,), x, dtype=dtype) for x in values])
        seen.append(
            [shard.grad if shard.grad is None else shard.grad.sum() for shard in unit.shards]
        )
    return seen


def totals(on_ranks, *arguments):
    """Add up the two ranks' shards: a gradient of x in both elements on both ranks gives 4x."""
    first, second = on_ranks(2, taken, *arguments)
    return [
        [None if x is None else (x + y).item() / 4 for x, y in zip(xs, ys, strict=True)]
        for xs, ys in zip(first, second, strict=True)
    ]


SO_FAR = "the mean gradients of two weights after each micro-batch"


@pytest.mark.parametrize(
    ("stage", "micro_batches", "gradients"),
    [
        (1, [[1, 2]], [[1, 2]]),
        *((stage, [[1, 2], [10, 20]], [[1, 2], [11, 22]]) for stage in (2, 3)),
    ],
    ids=str,
)
def test_the_gradients_of_two_weights_after_each_micro_batch(
    on_ranks, stage, micro_batches, gradients
):
    assert totals(on_ranks, stage, micro_batches) == gradients, SO_FAR


@pytest.mark.parametrize("stage", [1, 2])
def test_a_lone_bf16_gradient_travels_as_bf16(on_ranks, stage):
    def job():
        _, unit = lone_unit(stage, torch.bfloat16, a=[0.0] * 20_000)
        with mt.measure_traffic() as traffic:
            unit.take_gradients([torch.ones(20_000, dtype=torch.bfloat16)])
        return round(traffic.sent, -3)  # without the labels

    assert on_ranks(2, job) == [20_000] * 2, "the bytes sent for half of 20,000 elements"


def test_stage_1_waits_for_the_first_micro_batch_after_no_sync(on_ranks):
    assert totals(on_ranks, 1, [[1, 2], [10, 20]]) == [[None, None], [11, 22]], SO_FAR


def test_each_step_of_stage_1_sends_nothing_under_no_sync_and_starts_from_zero(on_ranks):
    def job():
        (_, unit), seen = lone_unit(1, a=[0.0, 0.0]), []
        for value in (1.0, 10.0):
            unit.policy.accumulating = True
            with mt.measure_traffic() as traffic:
                for _ in range(2):
                    unit.take_gradients([torch.full((2,), value)])
            unit.policy.accumulating = False
            unit.take_gradients([torch.full((2,), value)])
            seen.append((traffic.sent, *shard_gradients(unit.shards), len(unit.unreduced)))
            unit.shards[0].grad = None
        return seen

    what = "for each step: the bytes sent under no_sync, the gradient, and len(unreduced) after it"
    assert on_ranks(2, job) == [[(0, [6], 0), (0, [60], 0)]] * 2, what


def test_stage_1_adds_up_bf16_gradients_of_256_and_1_in_fp32(on_ranks):
    last = totals(on_ranks, 1, [[256, 1], [1, 256]], torch.bfloat16)[-1]
    assert last == [257, 257], "the mean gradients of two weights after both micro-batches"


def test_leftovers_are_reduced_once_and_only_outside_no_sync(on_ranks):
    def job():
        (_, unit), seen = lone_unit(1, a=[0.0, 0.0]), []
        unit.policy.accumulating = True
        unit.take_gradients([torch.ones(2)])
        for accumulating in (True, False, False):
            unit.policy.accumulating = accumulating
            unit.reduce_leftovers()
            seen += shard_gradients(unit.shards)
        return seen

    what = "the gradient after reduce_leftovers: under no_sync, outside it, and once more"
    assert on_ranks(2, job) == [[None, [2], [2]]] * 2, what


@pytest.mark.parametrize(
    ("micro_batches", "gradients"),
    [
        ([[1, None], [None, None], [None, 20]], [[None, None], [None, None], [1, 20]]),
        ([[1, None], [10, None]], [[None, None], [11, None]]),
    ],
    ids=str,
)
def test_a_micro_batch_may_have_no_gradient_for_a_weight(on_ranks, micro_batches, gradients):
    assert totals(on_ranks, 1, micro_batches) == gradients, SO_FAR


def test_two_weights_may_be_given_the_same_tensor_as_the_backward_of_a_sum_does(on_ranks):
    def job():
        _, unit = lone_unit(1, a=[0.0] * 16, b=[0.0] * 16)  # one for each rank
        for accumulating in (True, True, False):
            unit.policy.accumulating = accumulating
            unit.take_gradients([torch.ones(16)] * 2)
        return by_rank(*shard_gradients(unit.shards))

    assert on_ranks(2, job) == [[6] * 16] * 2, "the sum of three gradients of 1 from each rank"
