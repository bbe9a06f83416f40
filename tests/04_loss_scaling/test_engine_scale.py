"""`LossScaler.scale` multiplies the loss, and with it every gradient."""

from functools import partial

import pytest
import torch
from from_scratch import assert_from_scratch
from hypothesis import given
from hypothesis import strategies as st
from support import assert_same_bits, small_numbers

import minitrain as mt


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


def test_backward_calls_the_hook():
    scaler, calls = mt.LossScaler(), []
    scaler._before_backward = lambda _: calls.append("called")
    for _ in range(3):
        scaler.scale(torch.ones((), requires_grad=True)).backward()
    assert len(calls) == 3, "the calls of _before_backward in three backward passes"


def test_the_current_scale_is_used_and_not_the_first():
    scaler = mt.LossScaler(init_scale=2)
    scaler.scale(torch.ones(()))
    scaler._scale = 8.0
    assert scaler.scale(torch.ones(())).item() == 8, "a loss of 1, once the scale has become 8"


def test_it_is_built_from_scratch():
    assert_from_scratch(lambda: mt.LossScaler().scale(torch.ones(())))
