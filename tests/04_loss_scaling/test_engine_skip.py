"""`LossScaler.step` steps on true gradients, and not at all after an overflow."""

import math

import pytest
import torch
from from_scratch import assert_from_scratch
from hypothesis import given
from hypothesis import strategies as st
from support import assert_same_bits, one_weight, small_numbers
from torch import nn

import minitrain as mt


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


def test_it_is_built_from_scratch():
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
