"""Backward leaves its gradients on the masters, in fp32, and none on the model."""

import torch
from hypothesis import given
from hypothesis import strategies as st
from support import Awkward, assert_same_bits, half_dtypes, ones_layer, quirks, small_numbers
from torch import nn

import minitrain as mt


@given(st.lists(small_numbers, min_size=1, max_size=4), half_dtypes)
def test_the_masters_gradient_is_that_of_an_fp32_weight(inputs, dtype):
    ours, stock = ones_layer(), ones_layer()
    [master] = mt.MasterWeights(ours, dtype).parameters()
    for x in torch.tensor(inputs)[:, None]:
        ours(x.to(dtype)).backward()
        stock(x).backward()
    assert_same_bits(master.grad, stock.weight.grad)


@given(quirks, half_dtypes)
def test_the_model_is_half_and_keeps_no_gradients(quirks, dtype):
    model = Awkward(quirks)
    masters = mt.MasterWeights(model, dtype)
    model(model.batch()).backward()
    assert {(p.dtype, p.grad) for p in model.parameters()} == {(dtype, None)}
    assert {p.grad.dtype for p in masters.parameters() if p.grad is not None} == {torch.float32}


def test_micro_batches_add_up_in_fp32():
    model = ones_layer()
    masters = mt.MasterWeights(model, torch.bfloat16)
    for _ in range(300):  # bf16 cannot count past 256
        model.weight.sum().backward()
    assert next(masters.parameters()).grad.item() == 300


def test_half_gradients_do_not_pile_up_during_backward():
    model, held = nn.Sequential(*(ones_layer() for _ in range(5))), []
    mt.MasterWeights(model, torch.float16)
    for layer in model:
        layer.weight.register_hook(lambda _: held.extend(p.grad for p in model.parameters()))
    model(torch.ones(1).half()).backward()
    assert held == [None] * 25
