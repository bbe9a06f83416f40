"""Each method of `LossScaler`, in the order of a step."""

import itertools
import math
from functools import partial

import pytest
import torch
from from_scratch import assert_from_scratch
from hypothesis import given, settings
from hypothesis import strategies as st
from steps import step_with
from support import (
    add_gradient_of_another_rank,
    assert_close,
    assert_same_bits,
    one_weight,
    small_numbers,
)
from torch import nn

import minitrain as mt
from minitrain.precision import loss_scaler

# `LossScaler.scale` multiplies the loss, and with it every gradient.


@given(small_numbers, st.integers(0, 40))
def test_the_loss_and_its_gradient_are_as_in_pytorch(loss, exponent):
    def run(make):
        weight = torch.tensor(loss, requires_grad=True)
        scaled = make(init_scale=2.0**exponent).scale(weight)
        return {"scaled": scaled, "gradient": torch.autograd.grad(scaled, weight), "loss": weight}

    stock = run(partial(torch.amp.GradScaler, "cpu"))
    assert_same_bits(run(mt.LossScaler), stock, what="the loss and gradient, and GradScaler's")


@pytest.mark.parametrize(
    ("dtype", "wide"),
    [(torch.float16, torch.float32), (torch.bfloat16, torch.float32), (torch.float64,) * 2],
)
def test_the_product_is_made_in_at_least_fp32(dtype, wide):
    scaled = mt.LossScaler(init_scale=65536).scale(torch.tensor(5.0, dtype=dtype))
    assert (scaled.item(), scaled.dtype) == (5 * 65536, wide), "a loss of 5 scaled, and its type"


def test_the_current_scale_is_used_and_not_the_first():
    scaler = mt.LossScaler(init_scale=2)
    scaler.scale(torch.ones(()))
    scaler._scale = 8.0
    assert scaler.scale(torch.ones(())).item() == 8, "a loss of 1, once the scale has become 8"


def test_scaling_is_built_from_scratch():
    assert_from_scratch(lambda: mt.LossScaler().scale(torch.ones(())))


# `LossScaler.unscale_` gives an optimizer's gradients their true size, once.


def unscaled(scaler, groups):
    weights = [[nn.Parameter(torch.ones(())) for _ in group] for group in groups]
    for weight, gradient in zip(itertools.chain(*weights), itertools.chain(*groups), strict=True):
        weight.grad = None if gradient is None else torch.tensor(gradient)
    scaler.unscale_(torch.optim.SGD([{"params": group} for group in weights]))
    return [[weight.grad for weight in group] for group in weights]


gradient = small_numbers | st.sampled_from([None, math.inf, math.nan])


@given(
    st.lists(st.lists(gradient, min_size=1, max_size=2), min_size=1, max_size=2),
    st.sampled_from([2.0, 1.0, 65536.0, 1000.0]),
)
def test_the_gradients_of_every_group_are_as_in_pytorch(groups, scale):
    stock = torch.amp.GradScaler("cpu", init_scale=scale)
    stock.scale(torch.ones(()))  # it sets itself up on first use
    ours = unscaled(mt.LossScaler(init_scale=scale), groups)
    # A division rounds once and a product with the reciprocal twice, by 2**-24 each time.
    what = "the unscaled gradients by group, and GradScaler's"
    assert_close(ours, unscaled(stock, groups), rtol=3 * 2**-24, equal_nan=True, what=what)


def test_scaling_rescues_a_gradient_that_fp16_would_lose():
    def gradient(scaler):
        weight, optimizer = one_weight()
        (weight.half().float() * 2**-30 * scaler.get_scale()).backward()
        scaler.unscale_(optimizer)
        return weight.grad.item()

    assert gradient(mt.LossScaler(init_scale=1)) == 0, "a gradient of 2**-30, at a scale of 1"
    assert gradient(mt.LossScaler()) == 2**-30, "a gradient of 2**-30, at a scale of 65,536"


def test_unscaling_is_built_from_scratch():
    assert_from_scratch(lambda: unscaled(mt.LossScaler(), [[1.0]]))


@given(st.lists(gradient, min_size=1, max_size=3))
def test_an_overflow_in_any_group_is_recorded(gradients):
    scaler = mt.LossScaler()
    unscaled(scaler, [[each] for each in gradients])
    overflow = not all(math.isfinite(each or 0) for each in gradients)
    recorded = list(map(bool, scaler._overflowed.values()))
    assert recorded == [overflow], "the values of self._overflowed"


def test_finite_elements_are_no_overflow_even_if_their_sum_would_be():
    scaler, weight = mt.LossScaler(init_scale=1), nn.Parameter(torch.ones(2))
    weight.grad = torch.tensor([3e38, 3e38])
    scaler.unscale_(torch.optim.SGD([weight]))
    assert not any(scaler._overflowed.values()), "two elements of 3e38 counted as an overflow"


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_gradient_is_changed_in_place(dtype):
    weight = nn.Parameter(torch.ones((), dtype=dtype))
    weight.grad = gradient = torch.tensor(8, dtype=dtype)
    mt.LossScaler(init_scale=4).unscale_(torch.optim.SGD([weight]))
    assert gradient.item() == 2, "the same tensor, which held 8, after unscaling by 4"


def test_a_later_step_is_unscaled_by_its_own_scale():
    scaler, (weight, optimizer), seen = mt.LossScaler(), one_weight(), []
    for scale, gradient in [(2.0, 8.0), (4.0, math.inf), (8.0, 8.0)]:
        scaler._scale = scale
        moved = step_with(gradient, scaler, weight, optimizer)
        seen.append((weight.grad.item(), not moved))
    expected = [(4, False), (math.inf, True), (1, False)]
    assert seen == expected, "each step's gradient, and whether it overflowed"


def test_the_count_goes_through_sum_over_gradients(monkeypatch):
    add_gradient_of_another_rank(monkeypatch, loss_scaler, math.inf)
    scaler = mt.LossScaler()
    unscaled(scaler, [[1.0]])
    assert any(scaler._overflowed.values()), "another rank's overflow went unnoticed"


def test_each_optimizer_is_unscaled_once():
    scaler, (_, first), (_, second) = mt.LossScaler(), one_weight(), one_weight()
    scaler.unscale_(first)
    scaler.unscale_(second)
    with pytest.raises(RuntimeError):
        scaler.unscale_(first)


def test_fp16_gradients_are_a_value_error():
    weight = nn.Parameter(torch.ones((), dtype=torch.float16))
    weight.backward()
    wide, _ = one_weight()
    wide.backward()
    for weights in ([weight], [wide, weight]):
        with pytest.raises(ValueError):
            mt.LossScaler().unscale_(torch.optim.SGD(weights))


# `LossScaler.step` steps on true gradients, and not at all after an overflow.


def stepped(scaler, gradients, unscale_first):
    weights = [nn.Parameter(torch.ones(2)) for _ in gradients]
    optimizer = torch.optim.SGD(weights, lr=1, weight_decay=0.5)
    for weight, gradient in zip(weights, gradients, strict=True):
        weight.grad = torch.tensor([4.0, gradient])
    if unscale_first:
        scaler.unscale_(optimizer)
    return scaler.step(optimizer), weights


@given(
    st.lists(small_numbers | st.sampled_from([math.inf, -math.inf, math.nan]), min_size=1),
    st.booleans(),
)
def test_the_weights_are_as_in_pytorch_and_the_result_says_if_they_moved(gradients, unscale_first):
    stock = torch.amp.GradScaler("cpu", init_scale=2)
    stock.scale(torch.ones(()))  # it sets itself up on first use
    moved, ours = stepped(mt.LossScaler(init_scale=2), gradients, unscale_first)
    _, expected = stepped(stock, gradients, unscale_first)
    assert_same_bits(ours, expected, what="the weights after a step, and after GradScaler's")
    assert moved is all(map(math.isfinite, gradients)), "what step returns"


@pytest.mark.parametrize(("scale", "moves"), [(1.0, True), (0.5, False)])
def test_huge_gradients_are_skipped_only_if_unscaling_makes_them_infinite(scale, moves):
    scaler = mt.LossScaler(init_scale=scale, min_scale=0.1)
    assert stepped(scaler, [3e38, 3e38], unscale_first=False)[0] is moves, "what step returns"


def test_stepping_is_built_from_scratch():
    assert_from_scratch(lambda: stepped(mt.LossScaler(), [1.0], unscale_first=False))


def test_each_optimizer_skips_for_its_own_gradients_only():
    scaler = mt.LossScaler()
    moved = [stepped(scaler, [g], False)[0] for g in (1.0, math.inf, 1.0)]
    assert moved == [True, False, True], "what step returns, if the second of three overflows"


@pytest.mark.parametrize("gradient", [1.0, math.inf])
def test_a_second_step_before_update_is_a_runtime_error(gradient):
    scaler, (weight, optimizer) = mt.LossScaler(), one_weight()
    weight.grad = torch.tensor(gradient)
    scaler.step(optimizer)
    with pytest.raises(RuntimeError):
        scaler.step(optimizer)


# `LossScaler.update` backs off and grows as `GradScaler` does, down to a floor.


def scales(scaler, overflows):
    pair, history = one_weight(), []
    for overflow in overflows:
        step_with(math.inf if overflow else 1.0, scaler, *pair)
        history.append(float(scaler.get_scale()))
    return torch.tensor(history, dtype=torch.float64)


def test_each_overflow_halves_the_scale():
    history = scales(mt.LossScaler(init_scale=16), [True, False, True, True]).tolist()
    assert history == [8, 8, 4, 2], "the scale after an overflow, a good step and two overflows"


def test_updating_is_built_from_scratch():
    assert_from_scratch(lambda: scales(mt.LossScaler(growth_interval=1), [True, False]))


@settings(max_examples=3 * settings().max_examples)
@given(
    overflows=st.lists(st.booleans(), min_size=1, max_size=8),
    growth_interval=st.integers(1, 3),
    growth_factor=st.sampled_from([2.0, 4.0, 1.1]),
    backoff_factor=st.sampled_from([0.5, 0.25, 0.9]),
)
def test_the_scale_after_each_step_is_as_in_pytorch(overflows, **options):
    stock = torch.amp.GradScaler("cpu", **options)
    stock.scale(torch.ones(()))  # it sets itself up on first use
    ours = scales(mt.LossScaler(**options), overflows)
    # Stock rounds to fp32 at each step. Yours may do so too, or not.
    what = "the scale after each step, and GradScaler's"
    assert_close(ours, scales(stock, overflows), rtol=2 * len(overflows) * 2**-24, what=what)


def test_backing_off_stops_at_the_floor_and_one_more_overflow_is_an_error():
    scaler = mt.LossScaler(init_scale=8, min_scale=3)
    assert scales(scaler, [True, True]).tolist() == [4, 3], "the scale after each of two overflows"
    with pytest.raises(FloatingPointError):
        scales(scaler, [True])


def test_a_floor_that_fp32_cannot_hold_is_reached_too():
    with pytest.raises(FloatingPointError):
        scales(mt.LossScaler(init_scale=1, min_scale=0.1), [True] * 8)


def test_the_scale_does_not_grow_to_infinity():
    scaler = mt.LossScaler(init_scale=2.0**127, growth_interval=1)
    step_with(1.0, scaler, *one_weight())
    assert scaler.get_scale() == 2.0**127, "the scale, which fp32 cannot double"
    assert scaler._healthy_steps == 0, "self._healthy_steps, at the end of an interval"


@pytest.mark.parametrize("gradients", [[math.inf, 3.0], [3.0, math.inf], [math.inf, math.inf]])
def test_two_optimizers_skip_separately_and_the_scale_backs_off_once(gradients):
    scaler, pairs = mt.LossScaler(init_scale=4), [one_weight(), one_weight()]
    for factor, (weight, optimizer) in zip(gradients, pairs, strict=True):
        weight.grad = torch.tensor(4 * factor)
        scaler.step(optimizer)
    scaler.update()
    weights = [weight.item() for weight, _ in pairs]
    assert weights == [-2 if g == 3 else 1 for g in gradients], "the two weights, which were 1"
    assert scaler.get_scale() == 2, "the scale, which was 4"


def test_unscaling_without_a_step_is_enough_for_an_update():
    scaler, (weight, optimizer) = mt.LossScaler(init_scale=4), one_weight()
    weight.grad = torch.tensor(math.inf)
    scaler.unscale_(optimizer)
    scaler.update()
    assert scaler.get_scale() == 2, "the scale, which was 4"


def test_a_loaded_scaler_continues_the_count():
    first, second = mt.LossScaler(init_scale=4, growth_interval=3), mt.LossScaler()
    for _ in range(2):
        step_with(1.0, first, *one_weight())
    second.load_state_dict(first.state_dict())
    step_with(1.0, second, *one_weight())
    assert second.get_scale() == 8, "the scale, which was 4, after the third good step"


def test_an_update_with_no_step_before_it_is_a_runtime_error():
    with pytest.raises(RuntimeError):
        mt.LossScaler().update()
    scaler = mt.LossScaler()
    scales(scaler, [False])
    with pytest.raises(RuntimeError):
        scaler.update()
