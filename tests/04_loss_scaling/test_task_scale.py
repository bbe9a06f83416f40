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

    assert_same_bits(run(mt.LossScaler), run(partial(torch.amp.GradScaler, "cpu")))


@pytest.mark.parametrize(
    ("dtype", "wide"),
    [(torch.float16, torch.float32), (torch.bfloat16, torch.float32), (torch.float64,) * 2],
)
def test_the_product_is_made_in_at_least_fp32(dtype, wide):
    scaled = mt.LossScaler(init_scale=65536).scale(torch.tensor(5.0, dtype=dtype))
    assert (scaled.item(), scaled.dtype) == (5 * 65536, wide)


def test_backward_calls_the_hook():
    scaler, calls = mt.LossScaler(), []
    scaler._before_backward = lambda _: calls.append("called")  # the task names this method
    scaler.scale(torch.ones((), requires_grad=True)).backward()
    assert calls == ["called"]


def test_it_is_built_from_scratch():
    assert_from_scratch(lambda: mt.LossScaler().scale(torch.ones(())))
