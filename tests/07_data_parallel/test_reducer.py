"""`DataParallel` on two ranks learns what one process learns, and sends as it goes."""

from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
from by_hand import by_rank, descend, descended_alone, every_model, quirks_of, wide_stack
from from_scratch import COLLECTIVES, assert_from_scratch
from support import Awkward, assert_same_in_float64
from wrapping import Weights, weights_of, wrap

import minitrain as mt


@pytest.mark.parametrize("bucket_bytes", [4_000_000, 1])
def test_at_each_step_backward_leaves_the_mean_gradients(on_ranks, bucket_bytes):
    def job():
        model, seen = mt.DataParallel(Weights(a=1.0, b=2.0), bucket_bytes=bucket_bytes), []
        for step in (1, 10, 100):
            (step * model(lambda m: by_rank(1, 3) * m.a * m.b)).backward()
            seen.append([p.grad.item() for p in model.parameters()])
            model.zero_grad()
        return seen

    expected = [[4, 2], [40, 20], [400, 200]]
    assert on_ranks(2, job) == [expected] * 2, "the gradients of two weights, at each step"


def test_ranks_may_finish_their_gradients_in_different_orders(on_ranks):
    def job():
        model = mt.DataParallel(Weights(a=1.0, b=1.0), bucket_bytes=1)
        model(by_rank(lambda m: 1 * m.a + 10 * m.b, lambda m: 30 * m.b + 3 * m.a)).backward()
        return [p.grad.item() for p in model.parameters()]

    assert on_ranks(2, job) == [[2, 20]] * 2, "the mean gradients of two weights"


def test_it_is_built_from_scratch(on_ranks):
    def work():
        mt.DataParallel(Weights(a=1.0))(lambda m: 1 * m.a).backward()

    on_ranks(2, assert_from_scratch, work, *COLLECTIVES)


@pytest.mark.parametrize("bucket_bytes", [4_000_000, 1])
@every_model
def test_the_mean_over_the_ranks_is_applied(on_ranks, model, bucket_bytes):
    quirks = quirks_of(model)

    def job():
        return weights_of(descend(wrap(Awkward(quirks).double(), 0, bucket_bytes=bucket_bytes)))

    what = "the weights after two steps, and those of one process with both ranks' batches"
    assert_same_in_float64(on_ranks(2, job), [descended_alone(quirks, 2, divisor=2)] * 2, what=what)


def test_ranks_may_use_different_weights_and_one_that_none_uses_gets_no_gradient(on_ranks):
    def job():
        model = mt.DataParallel(Weights(a=1.0, b=1.0, unused=1.0), bucket_bytes=1)
        model(lambda m: by_rank(1 * m.a, 10 * m.b)).backward()
        return [p.grad and p.grad.item() for p in model.parameters()]

    assert on_ranks(2, job) == [[0.5, 5, None]] * 2, (
        "the gradients of rank 0's weight, rank 1's and nobody's"
    )


def test_weights_may_be_frozen_and_thawed_between_steps(on_ranks):
    def job():
        model, seen = mt.DataParallel(Weights(a=1.0, b=1.0), bucket_bytes=1), []
        for trains in (False, True, False, True):
            model.module.b.requires_grad_(trains)
            model.zero_grad()
            # As in most loops, the last loss and its graph are still alive during this forward.
            loss = model(lambda m: m.a * m.b * (1 + dist.get_rank()))
            loss.backward()
            seen.append([p.grad and p.grad.item() for p in model.parameters()])
        return seen

    expected = [[1.5, None], [1.5, 1.5]] * 2
    assert on_ranks(2, job) == [expected] * 2, "each step's gradients, as b is frozen and thawed"


def test_one_weight_may_be_frozen_as_another_is_thawed(on_ranks):
    def job():
        model, seen = mt.DataParallel(Weights(a=1.0, b=1.0)), []
        for trained in (model.module.a, model.module.b):
            model.requires_grad_(False)
            trained.requires_grad_(True)
            model(lambda m: m.a * m.b * by_rank(1, 2)).backward()
            seen.append(trained.grad.item())
        return seen

    assert on_ranks(2, job) == [[1.5, 1.5]] * 2, "the gradient of each step's trained weight"


def test_of_a_model_with_masters_it_is_their_gradients_that_are_reduced(on_ranks):
    def job():
        module = Weights(a=1.0)
        [master] = mt.MasterWeights(module, torch.bfloat16).parameters()
        mt.DataParallel(module, "sum")(lambda m: by_rank(256, 1) * m.a).backward()
        return master.grad.item()

    assert on_ranks(2, job) == [257] * 2, "the master's gradient, from 256 and 1 in bf16"


def accumulated(reduction, no_sync):
    """Return the gradient of each of two steps. Rank r adds 10**r in each of three passes."""
    model, seen = mt.DataParallel(Weights(a=0.0), reduction), []
    for _ in range(2):
        for last in (False, False, True):
            with model.no_sync() if no_sync and not last else nullcontext():
                model(lambda m: 10 ** dist.get_rank() * m.a).backward()
        seen.append(model.module.a.grad.item())
        model.zero_grad()
    return seen


@pytest.mark.parametrize("no_sync", [False, True])
def test_three_micro_batches_of_gradient_1_on_one_rank_and_10_on_the_other(on_ranks, no_sync):
    seen = on_ranks(2, accumulated, "mean", no_sync)
    assert seen == [[3 * 5.5] * 2] * 2, "the mean gradient in each of two steps"


def test_nothing_is_sent_under_no_sync(on_ranks):
    def job():
        model, sent = mt.DataParallel(Weights(a=1.0)), []
        for _ in range(2):
            with mt.measure_traffic() as traffic, model.no_sync():
                model(lambda m: 1 * m.a).backward()
            sent.append(traffic.sent)
            model(lambda m: 1 * m.a).backward()
        return sent

    assert on_ranks(2, job) == [[0, 0]] * 2, "the bytes sent under no_sync, in each of two steps"


def test_two_models_may_run_forward_twice_before_any_backward(on_ranks):
    def job():
        first, second = (mt.DataParallel(Weights(a=1.0)) for _ in range(2))

        def loss():
            return first(lambda m: by_rank(1, 3) * m.a) + second(lambda m: by_rank(10, 30) * m.a)

        for each in [loss(), loss()]:
            each.backward()
        return [model.module.a.grad.item() for model in (first, second)]

    assert on_ranks(2, job) == [[4, 40]] * 2, "the two models' gradients after both backwards"


def test_much_is_sent_before_backward_ends(on_ranks):
    def job():
        module, early, shares = wide_stack(), [], []
        model = mt.DataParallel(module, bucket_bytes=1)
        module[0].weight.register_hook(lambda _: early.append(traffic.sent))
        for accumulates in (False, True):
            if accumulates:
                with model.no_sync():
                    model(torch.ones(64)).sum().backward()
            with mt.measure_traffic() as traffic:
                model(torch.ones(64)).sum().backward()
            shares.append(early[-1] / traffic.sent)
        return shares

    for shares in on_ranks(2, job):
        for step, share in enumerate(shares, start=1):
            # The first half of 15 buckets in 16.
            assert share > 0.4, f"the share of step {step}'s bytes sent before its last gradient"


def test_larger_buckets_take_fewer_messages(on_ranks):
    def job(bucket_bytes):
        model = mt.DataParallel(wide_stack(), bucket_bytes=bucket_bytes)
        with mt.measure_traffic() as traffic:
            model(torch.ones(64)).sum().backward()
        return traffic.calls.total()

    of_one, of_16 = on_ranks(2, job, 10**6)[0], on_ranks(2, job, 1)[0]
    assert of_one < of_16 / 4, "the messages of one bucket, and a quarter of those of 16"


@pytest.mark.parametrize(
    ("world_size", "each", "no_sync"),
    [(2, 11, False), (2, 11, True), (3, 111, False), (1, 1, False)],
)
def test_in_a_sum_each_of_three_micro_batches_counts_once(on_ranks, no_sync, world_size, each):
    seen = on_ranks(world_size, accumulated, "sum", no_sync)
    assert seen == [[3 * each] * 2] * world_size, "the summed gradient in each of two steps"


def test_a_sum_counts_once_even_if_a_rank_skips_its_weight_in_the_next_pass(on_ranks):
    def job():
        model = mt.DataParallel(Weights(a=1.0, b=1.0), "sum")
        model(lambda m: m.a + m.b).backward()
        model(lambda m: by_rank(m.a + m.b, 1 * m.a)).backward()
        return [p.grad.item() for p in model.parameters()]

    assert on_ranks(2, job) == [[4, 3]] * 2, "the summed gradients, if rank 1 used b only once"


@pytest.mark.parametrize("grad_enabled", [False, True])
def test_a_forward_without_a_backward_leaves_the_gradients_alone(on_ranks, grad_enabled):
    def job():
        model = mt.DataParallel(Weights(a=0.0), "sum")
        model(lambda m: 1 * m.a).backward()
        with torch.set_grad_enabled(grad_enabled):
            model(lambda m: 1 * m.a)
        return [p.grad and p.grad.item() for p in model.parameters()]

    assert on_ranks(2, job) == [[2]] * 2, "the summed gradient, after one more forward"


def test_autograd_grad_sends_nothing_and_leaves_the_gradients_alone(on_ranks):
    def job():
        model = mt.DataParallel(Weights(a=0.0), "sum")
        model(lambda m: 1 * m.a).backward()
        with mt.measure_traffic() as traffic:
            [own] = torch.autograd.grad(model(lambda m: by_rank(10, 30) * m.a), model.module.a)
        return own.item(), model.module.a.grad.item(), traffic.sent

    assert on_ranks(2, job) == [(10, 2, 0), (30, 2, 0)]


def test_the_step_inside_backward_waits_for_the_mean_of_the_masters_too(on_ranks):
    def job():
        module = Weights(a=0.0)
        [master] = mt.MasterWeights(module, torch.bfloat16).parameters()
        loss = mt.DataParallel(module)(lambda m: by_rank(1, 3) * m.a)
        mt.step_in_backward(loss, torch.optim.SGD([master], lr=1))
        return master.item()

    assert on_ranks(2, job) == [-2] * 2


def test_a_half_model_may_get_its_masters_after_a_backward(on_ranks):
    def job():
        model = mt.DataParallel(Weights(a=1.0).bfloat16(), "sum")
        model(lambda m: 1 * m.a).backward()
        [master] = mt.MasterWeights(model.module, torch.bfloat16).parameters()
        model(lambda m: by_rank(256, 1) * m.a).backward()
        return master.grad.item()

    assert on_ranks(2, job) == [257] * 2
