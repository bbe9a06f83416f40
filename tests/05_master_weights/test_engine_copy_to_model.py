"""`copy_to_model` rounds the masters into the weights that the model already has."""

import copy

import pytest
import torch
from hypothesis import given
from support import Awkward, assert_same_bits, half_dtypes, ones_layer, quirks
from torch import nn

import minitrain as mt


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
