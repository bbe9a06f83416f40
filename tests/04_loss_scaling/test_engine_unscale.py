"""`LossScaler.unscale_` gives an optimizer's gradients their true size, once."""

import itertools
import math

import pytest
import torch
from from_scratch import assert_from_scratch
from hypothesis import given
from hypothesis import strategies as st
from support import add_gradient_of_another_rank, assert_close, one_weight, small_numbers
from torch import nn

import minitrain as mt
from minitrain.precision import loss_scaler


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


def test_it_is_built_from_scratch():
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
        scaler._scale, weight.grad = scale, torch.tensor(gradient)
        scaler.unscale_(optimizer)
        seen.append((weight.grad.item(), bool(scaler._overflowed.pop(optimizer))))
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
