"""`MasterWeights` rounds the model, and keeps the exact value of each trainable weight."""

import torch
from from_scratch import assert_from_scratch
from hypothesis import given
from support import Awkward, assert_same_bits, half_dtypes, ones_layer, quirks
from torch import nn

import minitrain as mt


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
