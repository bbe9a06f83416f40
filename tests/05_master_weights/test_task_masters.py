"""`MasterWeights` rounds the model, and keeps the exact value of each trainable weight."""

import torch
from from_scratch import assert_from_scratch
from hypothesis import given
from support import Awkward, assert_same_bits, half_dtypes, ones_layer, quirks
from torch import nn

import minitrain as mt
from minitrain.precision import master_weights
from minitrain.precision.master_weights import master_of


@given(quirks, half_dtypes)
def test_the_model_is_rounded_and_the_masters_are_not(quirks, dtype):
    model, stock = Awkward(quirks), Awkward(quirks)
    before = list(model.parameters())
    masters = mt.MasterWeights(model, dtype)

    trainable = {name: p for name, p in stock.named_parameters() if p.requires_grad}
    assert_same_bits(dict(masters.named_parameters()), trainable)
    assert_same_bits(model.state_dict(), stock.to(dtype).state_dict())
    assert list(map(id, model.parameters())) == list(map(id, before)), "weights were replaced"
    assert {(p.is_leaf, p.requires_grad) for p in masters.parameters()} == {(True, True)}


def test_buffers_and_batch_norms_are_left_in_fp32_with_masters_of_their_own():
    model = nn.Sequential(nn.Linear(1, 1), nn.BatchNorm2d(1))
    model.register_buffer("table", torch.ones(1))
    masters = dict(mt.MasterWeights(model, torch.float16).named_parameters())
    wide = {name for name, x in model.state_dict().items() if x.dtype == torch.float32}
    assert wide == {"table", "1.weight", "1.bias", "1.running_mean", "1.running_var"}
    nn.init.zeros_(masters["1.weight"])
    assert model[1].weight.item() == 1


def test_master_of_leads_from_a_weight_to_its_master():
    model = ones_layer()
    [master] = mt.MasterWeights(model, torch.float16).parameters()
    assert master_of(model.weight) is master


def test_fp32_weights_loaded_into_the_model_reach_the_masters_unrounded():
    model = nn.Sequential(ones_layer())
    masters = mt.MasterWeights(model, torch.float16)
    model.load_state_dict({"0.weight": torch.full((1, 1), 1 + 2**-12)})
    assert masters.state_dict()["0.weight"].item() == 1 + 2**-12


def test_masters_are_fp32_whatever_the_model_was_and_integers_are_left_alone():
    model = ones_layer().double()
    model.count = nn.Parameter(torch.tensor(1), requires_grad=False)
    [master] = mt.MasterWeights(model, torch.float16).parameters()
    assert (master.dtype, model.count.dtype) == (torch.float32, torch.int64)


def test_move_gradient_is_called_once_backward_has_written_a_gradient(monkeypatch):
    model, seen = ones_layer(), []
    monkeypatch.setattr(master_weights, "_move_gradient", lambda w: seen.append(w.grad.item()))
    mt.MasterWeights(model, torch.float16)
    (3 * model.weight).sum().backward()
    assert seen == [3]


def test_it_is_built_from_scratch():
    assert_from_scratch(lambda: mt.MasterWeights(ones_layer(), torch.float16))
