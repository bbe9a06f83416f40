"""A `Bucket` all-reduces several gradients in one go, and waits only when it must."""

import copy

import pytest
import torch
import torch.distributed as dist
from by_hand import by_rank
from from_scratch import COLLECTIVES, assert_from_scratch
from support import assert_same_bits, assert_same_in_float64
from torch import nn

import minitrain as mt
from minitrain.parallel.data_parallel import Bucket


def reduced(gradients, mean=False):
    """Reduce twice, as two steps would, and return the second result."""
    weights = [
        nn.Parameter(torch.zeros(2) if g is None else torch.zeros_like(g)) for g in gradients
    ]
    bucket = Bucket("the bucket", weights, mean)
    for _ in range(2):
        for weight, gradient in zip(weights, gradients, strict=True):
            weight.grad = copy.deepcopy(gradient)
        for step in (bucket.scatter, bucket.add_and_share, bucket.finish):
            step()
    return [weight.grad for weight in weights]


def steps_of_two_buckets(steps):
    """Each bucket has one weight. A step gives them their gradients, and they take turns."""
    weights, seen = [nn.Parameter(torch.zeros(())) for _ in range(2)], []
    buckets = [Bucket(f"bucket {i}", [weight], mean=False) for i, weight in enumerate(weights)]
    for gradients in steps:
        for weight, gradient in zip(weights, gradients, strict=True):
            weight.grad = gradient and torch.tensor(gradient)
        for method in (Bucket.scatter, Bucket.add_and_share, Bucket.finish):
            for bucket in buckets:
                method(bucket)
        seen.append([weight.grad and weight.grad.item() for weight in weights])
    return seen


@pytest.mark.parametrize("mean", [False, True])
@pytest.mark.parametrize("shapes", [[(3,)], [()], [(2,), (5, 7), ()]], ids=str)
def test_on_three_ranks_each_gradient_becomes_the_sum_or_the_mean(on_ranks, shapes, mean):
    values = [torch.randint(100, (3, *shape)).double() for shape in shapes]
    results = on_ranks(3, lambda: reduced([by_rank(*value) for value in values], mean))
    what = "each .grad after a second reduction, and the ranks' sum or mean"
    assert_same_in_float64(
        results, [[v.mean(0) if mean else v.sum(0) for v in values]] * 3, what=what
    )


def test_two_buckets_may_be_under_way_at_once_with_new_gradients_at_each_step(on_ranks):
    seen = on_ranks(3, steps_of_two_buckets, [[1.0, 2.0], [10.0, 20.0]])
    assert seen == [[[3, 6], [30, 60]]] * 3, "the two buckets' sums at each step"


def test_it_is_built_from_scratch(on_ranks):
    on_ranks(3, assert_from_scratch, lambda: reduced([torch.ones(3)]), *COLLECTIVES)


def test_a_gradient_that_some_ranks_lack_counts_as_zero_and_one_that_all_lack_stays_none(on_ranks):
    results = on_ranks(3, lambda: reduced([by_rank(None, torch.ones(2), None), None]))
    what = "the gradients of a weight that only rank 1 used, and of one that none did"
    assert_same_bits(results, [[torch.ones(2), None]] * 3, what=what)


def test_the_gradients_that_are_missing_may_change_from_step_to_step(on_ranks):
    def job():
        return steps_of_two_buckets([[1.0, None], [None, 2.0], [None, by_rank(5.0, None, None)]])

    expected = [[3, None], [None, 6], [None, 5]]
    assert on_ranks(3, job) == [expected] * 3, "the two buckets' sums at each step"


def test_ten_gradients_take_no_more_messages_than_one_and_no_more_bytes_than_a_ring(on_ranks):
    def job(count):
        with mt.measure_traffic() as traffic:
            reduced([torch.ones(96_000 // count)] * count)
        return traffic.calls.total(), traffic.sent

    (messages, _), (more_messages, sent) = on_ranks(3, job, 1)[0], on_ranks(3, job, 10)[0]
    assert more_messages == messages, "the messages for ten gradients, and those for one"
    ring = 2 * (2 * 64_000 * 4)  # twice over, two thirds out and two thirds back
    assert sent <= 1.01 * ring, "the bytes that rank 0 sent, and a ring's plus 1%"


def test_scatter_takes_the_gradients_away_and_returns_before_the_others_have_begun(on_ranks):
    def job():
        weight = nn.Parameter(torch.zeros(3))
        weight.grad, bucket = torch.ones(3), Bucket("the bucket", [weight], mean=False)
        for turn in range(3):
            if turn == dist.get_rank():
                bucket.scatter()
            dist.barrier()
        left = weight.grad
        bucket.add_and_share()
        bucket.finish()
        return left

    assert on_ranks(3, job) == [None] * 3, ".grad after scatter"
