"""The stages of minitrain/simple/data_parallel.py."""

from contextlib import nullcontext, suppress
from math import inf, nan
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from capstones import (
    BLOCK_BYTES,
    DEEP,
    STEPS,
    Scale,
    Stack,
    assert_own_work,
    assert_same_in_fp32,
    given_runs,
    train,
    trained_alone,
)
from ddp_runs import (
    CALLS,
    PRECISIONS,
    Run,
    Trainer,
    are_finite,
    empty_tensors_full_of_nan,
    mean_in_one_process,
    train_on_this_rank,
)
from hypothesis import example
from hypothesis import strategies as st
from per_rank import PerRank
from support import assert_close, assert_same_bits, gradients
from wrapping import Weights

import minitrain as mt
from minitrain.simple import data_parallel as page

LEARNED = "the weights after three steps, and those of one process with all the ranks' batches"


class Stage:
    def test_a_first_small_use_works_with_torch_alone(self, on_ranks):
        on_ranks(2, lambda: assert_own_work(page, lambda: page.DataParallel(Scale())))


class TestDdpBroadcast(Stage):
    def test_every_rank_starts_from_rank_0s_weights_and_buffers(self, on_ranks):
        def run():
            stack = Stack(seed=dist.get_rank())
            return page.DataParallel(stack)(x=stack.batch(0)).item(), dict(stack.state_dict())

        stack = Stack(seed=0)
        for loss, state in on_ranks(2, run):
            what = "the state after wrapping, and rank 0's"
            assert_same_bits(state, dict(stack.state_dict()), what=what)
            what = "the wrapper's result, and that of rank 0's plain model"
            assert_same_in_fp32(loss, stack(stack.batch(0)).item(), what=what)

    def test_frozen_parameters_and_every_kind_of_buffer_are_rank_0s_too(self, on_ranks):
        def run():
            number = 7 + dist.get_rank()
            weights = Weights(trained=1.0, frozen=float(number))
            weights.frozen.requires_grad_(False)
            weights.register_buffer("integer", torch.tensor(number))
            weights.register_buffer("unsaved", torch.tensor(float(number)), persistent=False)
            page.DataParallel(weights)
            return [tensor.item() for tensor in (weights.frozen, weights.integer, weights.unsaved)]

        what = "a frozen parameter, a buffer of integers, and one that state_dict leaves out"
        assert on_ranks(2, run) == [[7, 7, 7]] * 2, what

    def test_the_wrapper_passes_on_any_arguments_and_returns_any_result(self, on_ranks):
        class Echo(Scale):
            def forward(self, *args, **kwargs):
                return args, kwargs

        def run():
            return page.DataParallel(Echo())(1, [2, None], name="three")

        what = "the result of a module that returns its args and kwargs"
        assert on_ranks(2, run) == [((1, [2, None]), {"name": "three"})] * 2, what

    def test_a_call_runs_the_hooks_of_the_module(self, on_ranks):
        def run():
            scale = Scale()
            scale.register_forward_hook(lambda _module, _inputs, output: -output)
            return page.DataParallel(scale)(torch.ones(())).item()

        assert on_ranks(2, run) == [-4, -4], "a result of 4, which a forward hook negates"

    def test_the_module_is_a_submodule_of_the_wrapper(self, on_ranks):
        def run():
            return [name for name, _ in page.DataParallel(Scale()).named_parameters()]

        assert on_ranks(2, run) == [["module.weight"]] * 2, "the wrapper's named parameters"


def trained(micro_batches=1, tied=False, **options):
    stack = Stack(tied=tied)
    model = page.DataParallel(stack, **options)
    train(stack, model, model.parameters(), micro_batches)
    return dict(stack.state_dict())


class TestDdpMean(Stage):
    def test_gradients_of_1_and_3_become_2(self, on_ranks):
        def run():
            scale = Scale()
            model = page.DataParallel(scale)
            model(torch.tensor(1.0 + 2 * dist.get_rank())).backward()
            return scale.weight.grad.tolist()

        assert on_ranks(2, run) == [[2] * 4] * 2, "the gradient when backward returns"

    @pytest.mark.parametrize(
        ("world_size", "micro_batches", "tied"), [(2, 1, False), (2, 2, True), (3, 1, False)]
    )
    def test_ranks_learn_what_one_process_would(self, on_ranks, world_size, micro_batches, tied):
        for state in on_ranks(world_size, trained, micro_batches, tied):
            alone = trained_alone(world_size, micro_batches, tied=tied)
            assert_same_in_fp32(state, alone, what=LEARNED)

    @pytest.mark.parametrize("overflow", [inf, nan])
    def test_an_overflow_on_one_rank_shows_on_both(self, on_ranks, overflow):
        def run():
            scale = Scale()
            model = page.DataParallel(scale)
            model(torch.tensor([1.0, overflow][dist.get_rank()])).backward()
            return scale.weight.grad.isfinite().any().item()

        assert on_ranks(2, run) == [False] * 2, "whether the mean gradient is finite"

    def test_every_backward_takes_the_mean_whatever_holds_the_loss_and_in_eval_too(self, on_ranks):
        def run():
            weights, found = Weights(a=1.0), []
            model = page.DataParallel(weights).eval()
            result = model(lambda w: SimpleNamespace(loss=w.a * (1 + 2 * dist.get_rank())))
            for _ in range(2):
                result.loss.backward(retain_graph=True)
                found.append(weights.a.grad.item())
            return found

        assert on_ranks(2, run) == [[2, 4]] * 2, "the gradient after each backward of one forward"

    def test_a_frozen_parameter_is_left_alone(self, on_ranks):
        def run():
            weights = Weights(a=1.0, b=1.0)
            weights.a.requires_grad_(False)
            model = page.DataParallel(weights)
            model(lambda w: w.a * w.b * dist.get_rank()).backward()
            return gradients(weights)

        expected = {"a": None, "b": torch.tensor(0.5)}
        assert_same_bits(on_ranks(2, run), [expected] * 2, what="the gradients, if a is frozen")

    def test_two_models_may_run_forward_twice_and_evaluate_before_any_backward(self, on_ranks):
        def run():
            scales, x = [Scale(), Scale()], torch.tensor(1.0 + 2 * dist.get_rank())
            first, second = map(page.DataParallel, scales)
            losses = [first(x) + second(10 * x) for _ in range(2)]
            with torch.no_grad():
                first(x)
            for loss in losses:
                loss.backward()
            return [scale.weight.grad[0].item() for scale in scales]

        assert on_ranks(2, run) == [[4, 40]] * 2, "the two models' gradients after both backwards"


def count_collectives(bucket_bytes, dtype=torch.float32):
    """Count those of the last step: until backward reaches the first block, and in all."""
    stack, early = Stack(**DEEP).to(dtype), []
    model = page.DataParallel(stack, bucket_bytes=bucket_bytes)

    def watch(_module, _inputs, output):
        output.register_hook(lambda _: early.append(traffic.calls.total()))

    stack.blocks[0].register_forward_hook(watch)
    for step in range(STEPS):
        with mt.measure_traffic() as traffic:
            model(stack.batch(step)).backward()
    return early[-1], traffic.calls.total()


class TestDdpBuckets(Stage):
    def test_49_gradients_travel_in_a_few_buckets_most_of_them_during_backward(self, on_ranks):
        early, in_all = on_ranks(2, count_collectives, 4 * BLOCK_BYTES)[0]
        assert in_all >= 5, "the collectives for 24 blocks in buckets of 4"
        assert in_all <= 8, "the collectives for 24 blocks in buckets of 4"
        assert early >= 4, "the collectives started when backward reached the first block"

    def test_a_bucket_holds_twice_as_many_gradients_of_half_the_size(self, on_ranks):
        _, in_all = on_ranks(2, count_collectives, 4 * BLOCK_BYTES, torch.bfloat16)[0]
        assert 3 <= in_all <= 4, "the collectives for 24 bf16 blocks in buckets of 8"

    def test_backward_goes_on_while_its_first_bucket_waits_for_a_late_rank(self, on_ranks):
        def loss(w):
            early = w.a * 1
            if dist.get_rank() == 0:  # backward comes here once b's gradient is finished
                early.register_hook(lambda _: dist.send(torch.zeros(1), dst=1))
            return early * w.b * dist.get_rank()

        def run():
            weights = Weights(a=1.0, b=1.0)
            result = page.DataParallel(weights, bucket_bytes=1)(loss)
            if dist.get_rank() == 1:
                dist.recv(torch.zeros(1), src=0)
            result.backward()
            return weights.b.grad.item()

        assert on_ranks(2, run) == [0.5, 0.5], "the mean of the gradients 0 and 1"

    @pytest.mark.parametrize("bucket_bytes", [1, 100])
    def test_the_size_of_a_bucket_does_not_change_what_is_learned(self, on_ranks, bucket_bytes):
        for state in on_ranks(2, lambda: trained(bucket_bytes=bucket_bytes)):
            assert_same_in_fp32(state, trained_alone(2), what=LEARNED)

    @pytest.mark.parametrize("bucket_bytes", [1, 100])
    def test_ranks_may_finish_their_gradients_in_different_orders(self, on_ranks, bucket_bytes):
        def run():
            weights = Weights(a=1.0, b=1.0)
            model = page.DataParallel(weights, bucket_bytes=bucket_bytes)
            orders = [lambda w: 1 * w.a + 10 * w.b, lambda w: 30 * w.b + 3 * w.a]
            model(orders[dist.get_rank()]).backward()
            return weights.a.grad.item(), weights.b.grad.item()

        assert on_ranks(2, run) == [(2, 20)] * 2, "the mean gradients of a and b"


class TestDdpAccumulate(Stage):
    def test_no_sync_sends_nothing_and_the_next_backward_reduces_the_sum(self, on_ranks):
        def run():
            scale, found = Scale(), []
            model = page.DataParallel(scale)
            for _ in range(STEPS):
                with mt.measure_traffic() as traffic, model.no_sync():
                    model(torch.tensor(2.0 * dist.get_rank())).backward()
                model(torch.tensor(20.0 * dist.get_rank())).backward()
                found.append((traffic.sent, scale.weight.grad[0].item()))
                model.zero_grad()
            return found

        what = "for each step, the bytes sent under no_sync and the final gradient"
        assert on_ranks(2, run) == [[(0, 11)] * STEPS] * 2, what

    def test_no_sync_holds_for_an_earlier_forward_and_after_an_inner_no_sync(self, on_ranks):
        def run():
            model = page.DataParallel(Scale())
            loss = model(torch.ones(()))
            with mt.measure_traffic() as traffic, model.no_sync():
                with model.no_sync():
                    pass
                loss.backward()
            return traffic.sent

        assert on_ranks(2, run) == [0, 0], "the bytes sent by a backward inside no_sync"

    def test_no_sync_ends_even_if_its_block_raises(self, on_ranks):
        def run():
            scale = Scale()
            model = page.DataParallel(scale)
            with suppress(KeyError), model.no_sync():
                raise KeyError
            model(torch.tensor(1.0 + 2 * dist.get_rank())).backward()
            return scale.weight.grad[0].item()

        assert on_ranks(2, run) == [2, 2], "the mean of the gradients 1 and 3, after the error"

    def test_masters_are_broadcast_and_their_fp32_gradients_are_averaged(self, on_ranks):
        def run():
            scale = Scale()
            scale.weight.data += dist.get_rank()
            masters = mt.MasterWeights(scale, torch.float16)
            model = page.DataParallel(scale, masters.parameters())
            model(torch.tensor([2048.0, 1.0][dist.get_rank()])).backward()
            [master] = masters.parameters()
            return master[0].item(), master.grad[0].item()

        assert on_ranks(2, run) == [(1, 1024.5)] * 2, "the master's value, and its gradient"

    def test_masters_pair_with_the_trainable_weights_and_accumulate_at_every_step(self, on_ranks):
        def run():
            weights, found = Weights(frozen=1.0, a=1.0, b=1.0), []
            weights.frozen.requires_grad_(False)
            masters = mt.MasterWeights(weights, torch.float16)
            trained = [master for master in masters.parameters() if master.requires_grad]
            model = page.DataParallel(weights, iter(trained))
            for _ in range(2):
                for context in (model.no_sync, nullcontext):
                    with context():
                        model(lambda w: (w.a + 10 * w.b) * w.frozen * dist.get_rank()).backward()
                found.append([master.grad.item() for master in trained])
                torch.optim.SGD(trained).zero_grad()
            return found

        assert on_ranks(2, run) == [[[1, 10]] * 2] * 2, "the two masters' gradients at each step"


def assert_trains_as_one_process(run, states, gradients, validation_losses):
    """Each argument after `run` has an entry for each rank.

    The one process compares each step's gradients with its own, and then steps with rank 0's. So
    no rounding is carried from step to step, and the weights must agree to the bit.
    """
    alone = Trainer(run, seed=0)

    def assert_same_on_all_ranks(ours, expected, what):
        assert_same_bits(PerRank(ours), [expected] * run.world_size, what=what)

    what = "the state after wrapping, and the one that rank 0 began with"
    assert_same_on_all_ranks([each[0] for each in states], alone.state(), what)
    for step in range(1, STEPS + 1):
        ours = [each[step - 1] for each in gradients]
        is_finite = step != 2 or not any(rank < run.world_size for rank in run.overflows)
        what = f"whether the gradients of step {step} are finite"
        assert PerRank(map(are_finite, ours)) == [is_finite] * run.world_size, what
        if is_finite:
            for name, mean, error in mean_in_one_process(alone, step):
                what = f"the gradient of {name} in step {step}, and the mean in one process"
                assert_close(ours[0][name], mean, rtol=0, atol=error, what=what)
                alone.trained[name].grad = ours[0][name].clone()
            assert_same_on_all_ranks(ours, ours[0], f"the gradients of step {step}, and rank 0's")
            alone.step()
        what = f"the state after step {step}, and that of one process"
        assert_same_on_all_ranks([each[step] for each in states], alone.state(), what)
    what = "the loss under eval() and no_grad, and that of one process"
    assert_same_on_all_ranks(validation_losses, alone.validation_loss(alone.module), what)


PLAIN_RUN = {"world_size": 2, "width": 3, "tied": False, "frozen": False, "call": "one argument"}
PLAIN_RUN |= {"precision": "fp32", "bucket_bytes": 40, "micro_batches": 1, "no_sync": False}
PLAIN_RUN |= {"set_to_none": True, "overflows": {}}
AS_IN_THE_SCRIPT = PLAIN_RUN | {"precision": "fp16 with masters", "tied": True}


class TestDdpRun(Stage):
    @example(**PLAIN_RUN | {"world_size": 1, "micro_batches": 2, "no_sync": True})
    @example(**PLAIN_RUN | {"world_size": 3, "call": "nested results", "precision": "fp64"})
    @example(**PLAIN_RUN | {"world_size": 4, "width": 1, "bucket_bytes": 1, "call": "keywords"})
    @example(**PLAIN_RUN | {"precision": "bf16", "micro_batches": 2, "set_to_none": False})
    @example(**AS_IN_THE_SCRIPT | {"overflows": {1: inf}, "call": "nested arguments"})
    @example(**AS_IN_THE_SCRIPT | {"overflows": {0: inf, 1: inf}, "call": "several arguments"})
    @example(**AS_IN_THE_SCRIPT | {"overflows": {0: nan}, "micro_batches": 3, "no_sync": True})
    @example(**AS_IN_THE_SCRIPT | {"world_size": 3, "frozen": True, "micro_batches": 2})
    @given_runs(
        12,
        world_size=st.integers(1, 4),
        width=st.integers(1, 5),
        tied=st.booleans(),
        frozen=st.booleans(),
        call=st.sampled_from(list(CALLS)),
        precision=st.sampled_from(list(PRECISIONS)),
        bucket_bytes=st.sampled_from([4_000_000, 100, 40, 1]),
        micro_batches=st.integers(1, 3),
        no_sync=st.booleans(),
        set_to_none=st.booleans(),
        overflows=st.dictionaries(st.integers(0, 3), st.sampled_from([inf, -inf, nan])),
    )
    def test_the_ranks_train_as_one_process_would(self, on_ranks, **drawn):
        run = Run(**drawn)
        # Simulated ranks share this setting, and would put it back in the wrong order.
        with empty_tensors_full_of_nan():
            found = on_ranks(run.world_size, lambda: train_on_this_rank(page.DataParallel, run))
        assert_trains_as_one_process(run, *zip(*found, strict=True))
