"""`LossScaler.update` backs off and grows as `GradScaler` does, down to a floor."""

import math

import pytest
import torch
from from_scratch import assert_from_scratch
from hypothesis import given, settings
from hypothesis import strategies as st
from steps import step_with
from support import assert_close, one_weight

import minitrain as mt


def scales(scaler, overflows):
    pair, history = one_weight(), []
    for overflow in overflows:
        step_with(math.inf if overflow else 1.0, scaler, *pair)
        history.append(float(scaler.get_scale()))
    return torch.tensor(history, dtype=torch.float64)


def test_each_overflow_halves_the_scale():
    history = scales(mt.LossScaler(init_scale=16), [True, False, True, True]).tolist()
    assert history == [8, 8, 4, 2], "the scale after an overflow, a good step and two overflows"


def test_it_is_built_from_scratch():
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
