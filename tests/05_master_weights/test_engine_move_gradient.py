"""Backward leaves its gradients on the masters, in fp32, and none on the model."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import Awkward, assert_same_bits, half_dtypes, ones_layer, quirks, small_numbers
from torch import nn

import minitrain as mt


def test_backward_leaves_the_gradient_on_the_master():
    model = ones_layer(2)
    [master] = mt.MasterWeights(model, torch.float16).parameters()
    model(torch.tensor([2.0, 3.0]).half()).backward()
    what = "the master's gradient, and the layer's input"
    assert_same_bits(master.grad, torch.tensor([[2.0, 3.0]]), what=what)


@given(quirks, half_dtypes)
def test_a_weight_and_its_master_have_one_gradient_in_fp32(quirks, dtype):
    model = Awkward(quirks)
    masters = mt.MasterWeights(model, dtype)
    model(model.batch()).backward()
    for name, master in masters.named_parameters():
        assert model.get_parameter(name).grad is master.grad
    assert {p.grad.dtype for p in masters.parameters() if p.grad is not None} == {torch.float32}


def test_half_gradients_do_not_pile_up_during_backward():
    model, arrived = nn.Sequential(*(ones_layer() for _ in range(5))), []
    masters = list(mt.MasterWeights(model, torch.float16).parameters())
    for layer in model:
        layer.weight.register_hook(
            lambda _: arrived.append(sum(m.grad is not None for m in masters))
        )
    model(torch.ones(1).half()).backward()
    assert arrived == [0, 1, 2, 3, 4], "the masters with a gradient, as backward reaches each layer"


@given(st.lists(small_numbers, min_size=1, max_size=4), half_dtypes)
def test_the_masters_gradient_is_that_of_an_fp32_weight(inputs, dtype):
    ours, stock = ones_layer(), ones_layer()
    [master] = mt.MasterWeights(ours, dtype).parameters()
    for x in torch.tensor(inputs)[:, None]:
        ours(x.to(dtype)).backward()
        stock(x).backward()
    assert_same_bits(
        master.grad, stock.weight.grad, what="the master's gradient, and an fp32 weight's"
    )


def test_micro_batches_add_up_in_fp32():
    model = ones_layer()
    masters = mt.MasterWeights(model, torch.bfloat16)
    for _ in range(300):  # bf16 cannot count past 256
        model.weight.sum().backward()
    assert next(masters.parameters()).grad.item() == 300, "the sum of 300 gradients of 1"


@pytest.mark.parametrize("set_to_none", [True, False])
def test_each_step_starts_a_new_sum(set_to_none):
    model, sums = ones_layer(), []
    [master] = mt.MasterWeights(model, torch.float16).parameters()
    optimizer = torch.optim.SGD([master])
    for factors in [(1, 2), (4, 8), (16,)]:
        for loss in [factor * model.weight.sum() for factor in factors]:
            loss.backward()
        sums.append(master.grad.item())
        optimizer.zero_grad(set_to_none)
    assert sums == [3, 12, 16], "the master's gradient at steps of 1 + 2, 4 + 8 and 16"


@pytest.mark.parametrize("earlier", [None, torch.ones(1, 1)], ids=["first", "later"])
def test_a_weight_without_a_gradient_leaves_its_master_alone(earlier):
    class GivesNone(torch.autograd.Function):
        forward = staticmethod(lambda _, weight: weight.sum())
        backward = staticmethod(lambda _, gradient: None)

    model = ones_layer()
    [master] = mt.MasterWeights(model, torch.float16).parameters()
    master.grad = None if earlier is None else earlier.clone()
    GivesNone.apply(model.weight).backward()
    assert_same_bits(master.grad, earlier, what="the master's gradient, and what it was before")
