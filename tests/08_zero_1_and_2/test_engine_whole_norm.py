"""A sum over gradients covers every rank's shards, and each whole parameter once."""

import math

import pytest
import torch
from by_hand import by_rank
from torch import nn

from minitrain.parallel.shard import make_shard, sum_over_gradients


def sum_of_squares(shards, unsharded):
    parameters = [nn.Parameter(torch.zeros(())) for _ in shards + unsharded]
    for parameter, gradient in zip(parameters, shards + unsharded, strict=True):
        parameter.grad = None if gradient is None else torch.tensor(gradient)
    for parameter in parameters[: len(shards)]:
        make_shard(parameter)
    return sum_over_gradients(parameters, torch.square).item()


@pytest.mark.parametrize(
    ("on_rank_0", "on_rank_1", "whole", "total"),
    [
        ([3.0], [4.0], [], 25),
        ([3.0], [4.0], [12.0], 169),
        ([None], [4.0], [], 16),
        ([1.0, None, 2.0], [3.0, None, 4.0], [None, 5.0], 55),
        ([1.0], [math.inf], [], math.inf),
    ],
    ids=str,
)
def test_both_ranks_get_the_whole_sum_of_squares(on_ranks, on_rank_0, on_rank_1, whole, total):
    totals = on_ranks(2, lambda: sum_of_squares(by_rank(on_rank_0, on_rank_1), whole))
    assert totals == [total] * 2, "the sum of the squared gradients"
