"""Each part of a step with `MasterWeights`: making them, backward, and the copy to the model."""

import copy

import pytest
import torch
from from_scratch import assert_from_scratch
from hypothesis import given
from hypothesis import strategies as st
from support import Awkward, assert_same_bits, half_dtypes, ones_layer, quirks, small_numbers
from torch import nn

import minitrain as mt

# `MasterWeights` rounds the model, and keeps the exact value of each trainable weight.


@given(quirks, half_dtypes)
def test_the_model_is_rounded_and_the_masters_are_not(quirks, dtype):
    model, stock = Awkward(quirks), Awkward(quirks)
    before = list(model.parameters())
    masters = mt.MasterWeights(model, dtype)

    trainable = {name: p for name, p in stock.named_parameters() if p.requires_grad}
    what = "the masters, and the trainable weights from before the rounding"
    assert_same_bits(dict(masters.named_parameters()), trainable, what=what)
    what = "the model's weights, and those of model.to(dtype)"
    assert_same_bits(model.state_dict(), stock.to(dtype).state_dict(), what=what)
    ids = list(map(id, model.parameters()))
    assert ids == list(map(id, before)), "the ids of the model's parameters, and their ids before"
    kinds = {(p.is_leaf, p.requires_grad) for p in masters.parameters()}
    assert kinds == {(True, True)}, "the masters' (is_leaf, requires_grad)"


def test_two_models_have_masters_of_their_own():
    models = [ones_layer(1), ones_layer(2)]
    both = [mt.MasterWeights(model, torch.float16) for model in models]
    sizes = [[master.numel() for master in masters.parameters()] for masters in both]
    assert sizes == [[1], [2]], "the sizes of the masters of two models, with 1 and 2 weights"


def test_it_is_built_from_scratch():
    assert_from_scratch(lambda: mt.MasterWeights(ones_layer(), torch.float16))


def test_fp32_weights_loaded_into_the_model_reach_the_masters_unrounded():
    model = ones_layer()
    model.inner = nn.Sequential(ones_layer())
    masters = mt.MasterWeights(model, torch.float16)
    for value in (1 + 2**-12, 2 + 2**-12):
        state = {name: torch.full((1, 1), value) for name in ("weight", "inner.0.weight")}
        model.load_state_dict(state)
        assert_same_bits(masters.state_dict(), state, what="the masters, and what was loaded")


def test_buffers_and_batch_norms_are_left_in_fp32_with_masters_of_their_own():
    model = nn.Sequential(nn.Linear(1, 1), nn.BatchNorm2d(1))
    model.register_buffer("table", torch.ones(1))
    masters = dict(mt.MasterWeights(model, torch.float16).named_parameters())
    wide = {name for name, x in model.state_dict().items() if x.dtype == torch.float32}
    expected = {"table", "1.weight", "1.bias", "1.running_mean", "1.running_var"}
    assert wide == expected, "the names of the tensors that are still fp32"
    assert set(masters) == {"0.weight", "0.bias", "1.weight", "1.bias"}, "the masters' names"
    nn.init.zeros_(masters["1.weight"])
    assert model[1].weight.item() == 1, "a batch norm's weight of 1, after its master is zeroed"


def test_a_frozen_batch_norm_is_left_in_fp32_too():
    mt.MasterWeights(norm := nn.BatchNorm1d(2).requires_grad_(False), torch.bfloat16)
    assert norm.weight.dtype == torch.float32, "the type of its weight"


def test_masters_are_fp32_whatever_the_model_was_and_integers_are_left_alone():
    model = ones_layer().double()
    model.count = nn.Parameter(torch.tensor(1), requires_grad=False)
    [master] = mt.MasterWeights(model, torch.float16).parameters()
    assert master.dtype == torch.float32, "the type of an fp64 weight's master"
    assert model.count.dtype == torch.int64, "the type of an integer parameter"


# Backward leaves each weight and its master one gradient, in fp32.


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


# `copy_to_model` rounds the masters into the weights that the model already has.


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_every_copy_rounds_the_masters_into_the_weights(dtype):
    model = nn.Linear(2, 2)
    masters = mt.MasterWeights(model, dtype)
    for _ in range(3):
        exact = [nn.init.normal_(master).detach().clone() for master in masters.parameters()]
        masters.copy_to_model()
        rounded = [master.to(dtype) for master in exact]
        what = "the weights, and their masters rounded"
        assert_same_bits(list(model.parameters()), rounded, what=what)
        what = "the masters after the copy, and before it"
        assert_same_bits(list(masters.parameters()), exact, what=what)


def test_a_weight_is_changed_in_place():
    model = ones_layer()
    masters, alias = mt.MasterWeights(model, torch.float16), model.weight.detach()
    nn.init.zeros_(next(masters.parameters()))
    masters.copy_to_model()
    assert alias.item() == 0, "a view of the weight, from before the copy"


def test_updates_too_small_for_fp16_add_up():
    model = ones_layer()
    masters = mt.MasterWeights(model, torch.float16)
    optimizer = torch.optim.SGD(masters.parameters(), lr=2**-14)
    for _ in range(16):
        model.weight.sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        masters.copy_to_model()
    assert model.weight.item() == 1 - 2**-10, "a weight of 1, after 16 updates of -2**-14"


def test_weights_loaded_into_the_model_reach_the_masters():
    model = nn.Sequential(ones_layer())
    masters = mt.MasterWeights(model, torch.float16)
    model.load_state_dict({"0.weight": torch.full((1, 1), 5 + 2**-12)})
    assert masters.state_dict()["0.weight"].item() == 5 + 2**-12, "the master, and what was loaded"
    model[0].weight.sum().backward()
    torch.optim.SGD(masters.parameters(), lr=0.125).step()
    masters.copy_to_model()
    assert model[0].weight.item() == 4.875, "the loaded weight, after an update of -0.125"


@given(quirks, half_dtypes)
def test_each_trainable_weight_becomes_its_master_rounded(quirks, dtype):
    model, stock = Awkward(quirks), Awkward(quirks)
    masters = mt.MasterWeights(model, dtype)
    for name, master in masters.named_parameters():
        stock.get_parameter(name).data.copy_(nn.init.normal_(master))
    exact = copy.deepcopy(masters.state_dict())
    masters.copy_to_model()
    what = "the weights, and their masters rounded or else their old values"
    assert_same_bits(model.state_dict(), stock.to(dtype).state_dict(), what=what)
    assert_same_bits(masters.state_dict(), exact, what="the masters after the copy, and before it")


def test_a_weight_that_was_frozen_later_still_gets_its_masters_value():
    masters = mt.MasterWeights(model := ones_layer(), torch.float16)
    nn.init.constant_(next(masters.parameters()), 2)
    model.requires_grad_(False)
    masters.copy_to_model()
    assert model.weight.item() == 2, "the weight, and its master"


def test_a_trainable_weight_without_a_master_is_a_runtime_error():
    model = nn.ModuleDict({"thawed": ones_layer()}).requires_grad_(False)
    masters = mt.MasterWeights(model, torch.float16)
    masters.copy_to_model()
    model.requires_grad_(True)
    with pytest.raises(RuntimeError) as error:
        masters.copy_to_model()
    assert "thawed.weight" in str(error.value), "the error does not name thawed.weight"
