"""Under `no_sync`, stage 1 adds gradients up at home, and stage 2 sends each at once."""

import pytest
import torch
from by_hand import lone_unit, shard_gradients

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


@pytest.mark.parametrize(
    ("stage", "micro_batches", "gradients"),
    [
        (1, [[1, 2]], [[1, 2]]),
        (2, [[1, 2], [10, 20]], [[1, 2], [11, 22]]),
        (1, [[1, 2], [10, 20]], [[None, None], [11, 22]]),
        (1, [[1, None], [None, None], [None, 20]], [[None, None], [None, None], [1, 20]]),
        (1, [[1, None], [10, None]], [[None, None], [11, None]]),
    ],
    ids=str,
)
def test_the_gradients_of_two_weights_after_each_micro_batch(
    on_ranks, stage, micro_batches, gradients
):
    assert totals(on_ranks, stage, micro_batches) == gradients


def test_stage_1_adds_up_bf16_gradients_of_256_and_1_in_fp32(on_ranks):
    assert totals(on_ranks, 1, [[256, 1], [1, 256]], torch.bfloat16)[-1] == [257, 257]


@pytest.mark.parametrize("stage", [1, 2])
def test_a_lone_bf16_gradient_travels_as_bf16(on_ranks, stage):
    def job():
        _, unit = lone_unit(stage, torch.bfloat16, a=[0.0] * 20_000)
        with mt.measure_traffic() as traffic:
            unit.take_gradients([torch.ones(20_000, dtype=torch.bfloat16)])
        return round(traffic.sent, -3)  # without the labels

    assert on_ranks(2, job) == [20_000] * 2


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

    assert on_ranks(2, job) == [[None, [2], [2]]] * 2
