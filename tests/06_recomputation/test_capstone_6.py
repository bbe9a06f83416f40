"""The stages of minitrain/simple/recompute.py."""

from math import inf, nan

import pytest
import torch
from capstones import STEPS, Stack, assert_at_most, assert_own_work, given_runs, memory_by_phase
from hypothesis import example
from hypothesis import strategies as st
from recomputed_runs import CALLS, training_run
from references import plain
from support import assert_same_bits, dtypes, gradients
from torch import nn

from minitrain.simple import recompute as page

ROWS, WIDTH, LAYERS, REGIONS = 512, 4, 12, 4
ACTIVATION = 4 * ROWS * WIDTH  # bytes. Beside it, the weights are next to nothing.


def after_some_steps(call, **shape):
    """Return the gradients of each step, and the random numbers that come next."""
    model, found = Stack(**shape), {}
    model.call = call
    for step in range(STEPS):
        model.zero_grad()
        loss = model(model.batch(step, rows=2 + step))
        torch.rand(1)  # someone else draws between forward and backward
        loss.backward()
        found[f"gradients of step {step + 1}"] = gradients(model)
        torch.optim.SGD(model.parameters(), lr=0.1).step()
    return found | {"the next random numbers": torch.rand(3)}


def measured_steps():
    """Each of the regions saves one activation per layer. The losses are kept, as for a log."""
    regions = [
        nn.Sequential(*(m for _ in range(LAYERS) for m in (nn.Linear(WIDTH, WIDTH), nn.Tanh())))
        for _ in range(REGIONS)
    ]
    losses = []
    with memory_by_phase() as phases:
        for step in range(1, STEPS + 1):
            x = torch.ones(ROWS, WIDTH)
            for region in regions:
                x = page.recompute(region, x)
            losses.append(x.sum())
            del x
            phases.end(f"forward {step}")
            losses[-1].backward()
            phases.end(f"backward {step}")
    return phases


class Stage:
    def test_a_first_small_use_works_with_torch_alone(self):
        x = torch.ones(2, requires_grad=True)
        assert_own_work(page, lambda: page.recompute(torch.sin, x))

    def test_forward_keeps_only_the_arguments(self):
        left = measured_steps().left["forward 1"]
        assert_at_most(left, (REGIONS + 2) * ACTIVATION, "after forward", "each call's argument")


class TestRecomputeHooks(Stage):
    def test_the_gradients_are_those_of_the_plain_call(self):
        ours, stock = after_some_steps(page.recompute), after_some_steps(plain)
        assert_same_bits(ours, stock, what="the gradients of each step, and the plain call's")

    def test_arguments_and_results_can_be_anything(self):
        def fn(x, power, *, times):
            return {"y": x**power * times, "name": "y"}

        x, times = (torch.tensor(value, requires_grad=True) for value in (2.0, 5.0))
        result = page.recompute(fn, x, 3, times=times)
        found = [g.item() for g in torch.autograd.grad(result["y"], [x, times])]
        assert result["name"] == "y", "a string among the results"
        assert found == [60, 8], "the gradients of x**3 * times, at x = 2 and times = 5"

    def test_keywords_reach_every_run_and_need_not_be_tensors(self):
        def fn(x, power=2):
            return (x**power).square()

        x = torch.tensor(2.0, requires_grad=True)
        page.recompute(fn, x=x, power=3).backward()
        assert x.grad.item() == 192, "the gradient of (x**3)**2 at x = 2"
        with torch.no_grad():
            assert page.recompute(fn, x, power=3).item() == 64, "(2**3)**2, under no_grad"

    def test_autograd_grad_finds_a_weight_though_no_argument_needs_a_gradient(self):
        weight = torch.ones((), requires_grad=True)
        loss = page.recompute(lambda x: x * weight, torch.tensor(2.0))
        assert torch.autograd.grad(loss, weight)[0].item() == 2, "w's gradient in x * w, at x = 2"

    def test_a_module_is_called_with_its_hooks_in_both_runs(self):
        x, module = torch.ones(()).requires_grad_(), nn.ReLU()
        module.register_forward_pre_hook(lambda _, args: -args[0])
        page.recompute(module, x).backward()
        assert x.grad.item() == 0, "the gradient of relu(-x) at 1, where a hook adds the minus"

    def test_one_tensor_can_be_several_arguments(self):
        def gradient_by(call):
            torch.manual_seed(0)
            x, attention = torch.rand(3, 2, 4, requires_grad=True), nn.MultiheadAttention(4, 1)
            # This module takes a shorter path if `query is key`.
            return torch.autograd.grad(call(attention, x, x, x)[0].sum(), x)

        what = "the gradient of attention(x, x, x), and the plain call's"
        assert_same_bits(gradient_by(page.recompute), gradient_by(plain), what=what)

    def test_the_function_runs_twice_in_all_and_once_under_no_grad(self):
        runs, x = [], torch.ones(2, requires_grad=True)

        def fn(x):
            runs.append(len(runs))
            return x.sin().cos().exp()

        page.recompute(fn, x).sum().backward()
        assert len(runs) == 2, "the number of runs in one forward and backward"
        with torch.no_grad():
            assert not page.recompute(fn, x).requires_grad, "a graph was built under no_grad"
        assert len(runs) == 3, "the number of runs, after one more call under no_grad"


class TestRecomputeRandom(Stage):
    def test_dropout_draws_the_same_masks_and_later_draws_do_not_change(self):
        ours, stock = (after_some_steps(call, dropout=0.5) for call in (page.recompute, plain))
        assert_same_bits(ours, stock, what="the gradients and later draws, and the plain call's")

    def test_a_draw_before_the_first_saved_tensor_is_repeated_too(self):
        x = torch.ones(6, requires_grad=True)
        result = page.recompute(lambda x: torch.rand(6) * x, x)
        result.sum().backward()
        what = "the gradient of rand(6) * x, and the numbers that forward drew"
        assert_same_bits(x.grad, result.detach(), what=what)

    def test_the_generator_is_put_back_even_if_the_second_run_raises(self):
        runs = iter([torch.sin, lambda x: 1 / 0])
        loss = page.recompute(lambda x: next(runs)(x), torch.ones((), requires_grad=True))
        torch.rand(1)
        before = torch.get_rng_state()
        with pytest.raises(ZeroDivisionError):
            loss.backward()
        assert torch.get_rng_state().equal(before), "the generator was left in an earlier state"


class TestRecomputeMemory(Stage):
    def test_backward_frees_the_activations_of_one_call_before_the_next(self):
        phases = measured_steps()
        for step in range(1, STEPS + 1):
            when, allowed = f"backward {step}", (REGIONS + LAYERS + 6) * ACTIVATION
            assert_at_most(
                phases.peak[when], allowed, when, "the arguments and one call. Is a graph kept?"
            )

    def test_backward_frees_each_activation_of_a_call_as_it_goes(self):
        def fn(x):
            first = x.tanh()
            first.register_hook(lambda _: phases.end("all but one layer"))
            return nn.Sequential(*[nn.Tanh()] * LAYERS)(first)

        with memory_by_phase() as phases:
            page.recompute(fn, torch.ones(ROWS, WIDTH, requires_grad=True)).sum().backward()
        when, why = "with one layer of backward to go", "the argument, that layer and two gradients"
        assert_at_most(phases.left["all but one layer"], 4.5 * ACTIVATION, when, why)

    def test_nothing_is_left_after_backward_though_the_loss_is_kept(self):
        phases = measured_steps()
        for step in range(1, STEPS + 1):
            when = f"backward {step}"
            assert_at_most(phases.left[when], 1.5 * ACTIVATION, f"after {when}", "the weights")

    def test_the_gradients_do_not_hold_a_graph(self):
        x = torch.ones((), requires_grad=True)
        [gradient] = torch.autograd.grad(page.recompute(torch.mul, x, x), x)
        assert not gradient.requires_grad, "autograd was left on after the second run"

    def test_a_retained_graph_does_not_keep_the_second_run(self):
        with memory_by_phase() as phases:
            x = torch.ones(ROWS, WIDTH, requires_grad=True)
            loss = page.recompute(nn.Sequential(*[nn.Tanh()] * LAYERS), x).sum()
            loss.backward(retain_graph=True)
            phases.end("backward")
        why = "the argument and its gradient"
        assert_at_most(phases.left["backward"], 2.5 * ACTIVATION, "after backward", why)


class TestRecomputeAgain(Stage):
    @pytest.mark.parametrize("results_in_turn", ["a a b", "a b a", "b b a", "b ab ab", "ab a ab"])
    def test_backward_can_go_through_results_a_and_b_again_and_again(self, results_in_turn):
        def found_by(call):
            torch.manual_seed(0)
            x = torch.rand(6, requires_grad=True)
            results = call(
                lambda x: {"a": x.sin().exp(), "b": torch.dropout(x, 0.5, True).cos()}, x
            )
            losses = [
                sum(results[name].sum() for name in names) for names in results_in_turn.split()
            ]
            return [torch.autograd.grad(loss, x, retain_graph=True)[0] for loss in losses]

        what = "the gradients, and the plain call's"
        assert_same_bits(found_by(page.recompute), found_by(plain), what=what)

    def test_two_forwards_can_come_before_their_backwards(self):
        def found_by(call):
            model = Stack(dropout=0.5)
            model.call = call
            for loss in [model(model.batch(index)) for index in range(2)]:
                loss.backward()
            return gradients(model)

        what = "the gradients, and the plain call's"
        assert_same_bits(found_by(page.recompute), found_by(plain), what=what)


SECOND_RUNS = {
    "saves more tensors": lambda x: x.sin().sin(),
    "saves fewer tensors": lambda x: x + 1,
    "saves another shape": lambda x: x[:1].sin(),
    "saves as many numbers in another shape": lambda x: x.view(2, 1).sin().view(2),
    "saves another dtype": lambda x: x.half().sin().float(),
}


class TestRecomputeChecks(Stage):
    @pytest.mark.parametrize(
        "changed", ["argument", "integer argument", "keyword argument", "weight", "frozen weight"]
    )
    def test_a_change_in_place_before_backward_is_an_error(self, changed):
        x, count, y = torch.ones(2), torch.tensor(1), torch.ones(2)
        weight, frozen = torch.ones(2, requires_grad=True), torch.ones(2)

        def fn(x, count, y):
            return ((x + count + y) * weight.sin() * frozen).sum()

        loss = page.recompute(fn, x, count, y=y)
        tensors = {"argument": x, "integer argument": count, "keyword argument": y}
        tensors |= {"weight": weight, "frozen weight": frozen}
        with torch.no_grad():
            tensors[changed].add_(1)
        with pytest.raises(RuntimeError):
            loss.backward()

    def test_a_function_that_changes_its_own_argument_is_an_error(self):
        weight = torch.ones((), requires_grad=True)
        with pytest.raises(RuntimeError):  # in forward already, if you like
            page.recompute(lambda x: (x.mul_(2) + 1) * weight, torch.ones(())).backward()

    def test_a_change_in_place_between_two_backwards_is_an_error(self):
        x, weight = torch.ones(()), torch.ones((), requires_grad=True)
        loss = page.recompute(lambda x: (x + 1) * weight, x)
        loss.backward(retain_graph=True)
        x.add_(1)
        with pytest.raises(RuntimeError):
            loss.backward()

    def test_a_function_that_changes_a_tensor_after_saving_it_is_an_error(self):
        loss = page.recompute(lambda x: x.exp().mul_(2), torch.ones((), requires_grad=True))
        with pytest.raises(RuntimeError):
            loss.backward()

    @pytest.mark.parametrize("second_run", SECOND_RUNS)
    def test_a_second_run_that_saves_other_tensors_is_an_error(self, second_run):
        runs = iter([torch.sin, SECOND_RUNS[second_run]])
        x = torch.ones(2, requires_grad=True)
        loss = page.recompute(lambda x: next(runs)(x).sum().exp(), x)
        with pytest.raises(RuntimeError):
            loss.backward()

    def test_changes_in_place_that_autograd_allows_are_no_error(self):
        x = torch.tensor([-1.0, 2.0], requires_grad=True)
        page.recompute(lambda x: (x * 3).relu_().square(), x).sum().backward()
        assert x.grad.tolist() == [0, 36], "the gradient of relu(3x) squared, at -1 and 2"

    def test_an_argument_may_change_once_its_backward_is_over(self):
        x, factor = torch.ones((), requires_grad=True), torch.ones(())
        for _ in range(2):
            page.recompute(torch.mul, x, factor).backward()
            factor.mul_(7)
        assert x.grad.item() == 8, "the sum of two steps' gradients, which are 1 and 7"


PLAIN_RUN = {"calls": ["one argument"], "width": 3, "dropout": 0.0, "tied": False, "frozen": False}
PLAIN_RUN |= {"dtype": torch.float32, "micro_batches": 1, "overflow": None, "training": True}


class TestRecomputeRun(Stage):
    @example(**PLAIN_RUN | {"dtype": torch.float16, "overflow": inf})
    @example(**PLAIN_RUN | {"dtype": torch.bfloat16, "overflow": nan})
    @example(**PLAIN_RUN | {"calls": ["one argument"] * 2, "frozen": True})
    @example(**PLAIN_RUN | {"calls": ["several arguments", "keywords"], "tied": True})
    @example(**PLAIN_RUN | {"calls": ["keywords alone", "no argument"]})
    @example(**PLAIN_RUN | {"calls": ["nested arguments", "nested results"]})
    @example(**PLAIN_RUN | {"calls": ["inside another"], "dropout": 0.5})
    @example(**PLAIN_RUN | {"training": False, "dropout": 0.5})
    @given_runs(
        60,
        calls=st.lists(st.sampled_from(list(CALLS)), min_size=1, max_size=3),
        width=st.integers(1, 5),
        dropout=st.sampled_from([0.0, 0.5]),
        tied=st.booleans(),
        frozen=st.booleans(),
        training=st.booleans(),
        dtype=dtypes,
        micro_batches=st.integers(1, 2),
        overflow=st.sampled_from([None, inf, nan]),
    )
    def test_training_has_the_bits_of_the_plain_calls_and_holds_less(self, **run):
        ours, held = training_run(page.recompute, **run)
        stock, _ = training_run(plain, **run)
        assert_same_bits(ours, stock, equal_nan=True, what="your run, and one with plain calls")
        assert held == [], "the tensors from inside a call that are still held after forward"
