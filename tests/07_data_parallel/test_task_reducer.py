"""`DataParallel` on two ranks learns what one process learns, and sends as it goes."""

from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
from by_hand import by_rank, descend, descended_alone, every_model, quirks_of, wide_stack
from from_scratch import COLLECTIVES, assert_from_scratch
from support import Awkward, Quirks, assert_same_in_float64
from wrapping import Weights, weights_of, wrap

import minitrain as mt


@pytest.mark.parametrize("bucket_bytes", [4_000_000, 1])
@every_model
def test_the_mean_over_the_ranks_is_applied(on_ranks, model, bucket_bytes):
    quirks = quirks_of(model)

    def job():
        return weights_of(descend(wrap(Awkward(quirks).double(), 0, bucket_bytes=bucket_bytes)))

    assert_same_in_float64(on_ranks(2, job), [descended_alone(quirks, 2, divisor=2)] * 2)


@pytest.mark.parametrize("no_sync", [False, True])
@pytest.mark.parametrize(("reduction", "each"), [("mean", 5.5), ("sum", 11)])
def test_three_micro_batches_of_gradient_1_on_one_rank_and_10_on_the_other(
    on_ranks, reduction, each, no_sync
):
    def job():
        model = mt.DataParallel(Weights(a=0.0), reduction)
        for last in (False, False, True):
            with model.no_sync() if no_sync and not last else nullcontext():
                model(lambda m: by_rank(1, 10) * m.a).backward()
        return model.module.a.grad.item()

    assert on_ranks(2, job) == [3 * each] * 2


def test_ranks_may_use_different_weights_and_one_that_none_uses_gets_no_gradient(on_ranks):
    def job():
        model = mt.DataParallel(Weights(a=1.0, b=1.0, unused=1.0), bucket_bytes=1)
        model(lambda m: by_rank(1 * m.a, 10 * m.b)).backward()
        return [p.grad and p.grad.item() for p in model.parameters()]

    assert on_ranks(2, job) == [[0.5, 5, None]] * 2


def test_weights_may_be_frozen_and_thawed_between_steps(on_ranks):
    def job():
        model, seen = mt.DataParallel(Weights(a=1.0, b=1.0)), []
        for trains in (False, True, False):
            model.module.b.requires_grad_(trains)
            model.zero_grad()
            model(lambda m: m.a * m.b * (1 + dist.get_rank())).backward()
            seen.append([p.grad and p.grad.item() for p in model.parameters()])
        return seen

    assert on_ranks(2, job) == [[[1.5, None], [1.5, 1.5], [1.5, None]]] * 2


def test_of_a_model_with_masters_it_is_their_gradients_that_are_reduced(on_ranks):
    def job():
        module = Weights(a=1.0)
        [master] = mt.MasterWeights(module, torch.bfloat16).parameters()
        mt.DataParallel(module, "sum")(lambda m: by_rank(256, 1) * m.a).backward()
        return master.grad.item()

    assert on_ranks(2, job) == [257] * 2


def test_nothing_is_sent_under_no_sync_and_otherwise_much_is_sent_before_backward_ends(on_ranks):
    def job():
        module, early = wide_stack(), []
        model = mt.DataParallel(module, bucket_bytes=1)
        module[0].weight.register_hook(lambda _: early.append(traffic.sent))
        with mt.measure_traffic() as traffic:
            with model.no_sync():
                model(torch.ones(64)).sum().backward()
            while_accumulating = traffic.sent
            model(torch.ones(64)).sum().backward()
        return while_accumulating, early[-1] / traffic.sent

    for while_accumulating, share_sent_before_the_last_gradient in on_ranks(2, job):
        assert while_accumulating == 0
        assert share_sent_before_the_last_gradient > 0.4  # the first half of 15 buckets in 16


def test_larger_buckets_take_fewer_messages(on_ranks):
    def job(bucket_bytes):
        model = mt.DataParallel(wide_stack(), bucket_bytes=bucket_bytes)
        with mt.measure_traffic() as traffic:
            model(torch.ones(64)).sum().backward()
        return traffic.calls.total()

    assert on_ranks(2, job, 10**6)[0] < on_ranks(2, job, 1)[0] / 4, "for one bucket in place of 16"


@pytest.mark.parametrize("grad_enabled", [False, True])
def test_a_forward_without_a_backward_leaves_the_gradients_alone(on_ranks, grad_enabled):
    def job():
        model = mt.DataParallel(Weights(a=0.0), "sum")
        model(lambda m: 1 * m.a).backward()
        with torch.set_grad_enabled(grad_enabled):
            model(lambda m: 1 * m.a)
        return [p.grad and p.grad.item() for p in model.parameters()]

    assert on_ranks(2, job) == [[2]] * 2


def test_it_is_built_from_scratch(on_ranks):
    on_ranks(
        2, assert_from_scratch, lambda: descend(mt.DataParallel(Awkward(Quirks()))), *COLLECTIVES
    )
