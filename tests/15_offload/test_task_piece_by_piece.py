"""An optimizer that steps on a piece of the files at a time takes the step that it always takes."""

from functools import partial

import pytest
import torch
from hypothesis import given, settings
from support import Awkward, assert_same_bits, ones_layer, quirks
from torch import nn

import minitrain as mt
from minitrain.common.pieces import PIECE
from minitrain.offload.disk import OnDisk
from minitrain.optim import decay_groups


class DecayingSGD(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {})

    @torch.no_grad()
    def step(self):
        for weight in self.param_groups[0]["params"]:
            rates = self.state[weight].setdefault("rates", [1.0, 0.5, 0.25])
            weight -= rates.pop(0) * weight.grad


OPTIMIZERS = {
    "our AdamW": mt.AdamW,
    "SGD with momentum": partial(torch.optim.SGD, lr=0.1, momentum=0.9),
}
CHANGING_IN_PLACE = {
    "torch's AdamW, which counts its steps in a tensor": torch.optim.AdamW,
    "SGD that takes its rates out of a list in its state": DecayingSGD,
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("offload")


def offloaded_ones(count, folder, make_optimizer):
    """The gradient of this model's weight is its input."""
    model = mt.Offloaded(ones_layer(count), [], folder)
    return model, model.offload(make_optimizer(model.parameters()))


def train(model, optimizer, inputs):
    for x in inputs:
        model(x).backward()
        optimizer.step()
        optimizer.zero_grad()


def weights_of(model):
    return model.full_state_dict()["weight"].tolist()


def assert_three_steps_as_in_memory(count, folder, make_optimizer):
    plain, inputs = ones_layer(count), torch.randn(3, count)
    train(plain, make_optimizer(plain.parameters()), inputs)
    model, optimizer = offloaded_ones(count, folder, make_optimizer)
    train(model, optimizer, inputs)
    what = "the weights after three steps, and after three in memory"
    assert_same_bits(model.full_state_dict(), plain.state_dict(), what=what)


sizes = pytest.mark.parametrize("count", [5, 2 * PIECE + 5], ids=["one piece", "three pieces"])


def test_weights_of_1_with_gradients_of_3_and_4_go_to_minus_2_and_minus_3(folder):
    model, optimizer = offloaded_ones(2, folder, partial(torch.optim.SGD, lr=1.0))
    train(model, optimizer, [torch.tensor([3.0, 4])])
    assert weights_of(model) == [[-2, -3]], "the weights after a step of SGD at a rate of 1"


def test_the_step_sees_the_factor_of_clipping(folder):
    model, optimizer = offloaded_ones(2, folder, partial(torch.optim.SGD, lr=1.0))
    model(torch.tensor([3.0, 4])).backward()
    model.module.weight.grad.mul_(0.5)
    optimizer.step()
    assert weights_of(model) == [[-0.5, -1]], "the weights of 1, after a step by half of (3, 4)"


def test_each_step_starts_from_the_last_ones_weights_and_takes_the_current_rate(folder):
    model, optimizer = offloaded_ones(2, folder, torch.optim.SGD)
    for rate in 1.0, 0.5:
        optimizer.param_groups[0]["lr"] = rate
        train(model, optimizer, [torch.tensor([2.0, 4])])
    assert weights_of(model) == [[-2, -5]], "the weights of 1, after steps by (2, 4) and half of it"


@sizes
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_three_steps_give_the_bits_of_a_weight_in_memory(folder, name, count):
    assert_three_steps_as_in_memory(count, folder, OPTIMIZERS[name])


@settings(max_examples=15)
@given(quirks)
def test_each_group_keeps_its_settings_and_a_weight_without_a_gradient_stays(folder, quirks):
    plain, inner = Awkward(quirks), Awkward(quirks)
    model, inputs = mt.Offloaded(inner, inner.blocks, folder), [plain.batch(i) for i in range(2)]
    train(plain, mt.AdamW(decay_groups(plain.parameters())), inputs)
    train(model, model.offload(mt.AdamW(decay_groups(model.parameters()))), inputs)
    what = "the weights after two steps, and after two in memory"
    assert_same_bits(model.full_state_dict(), plain.state_dict(), what=what)


def test_a_weight_that_starts_late_or_misses_a_step_keeps_its_own_moments_and_count(folder):
    class Pair(nn.ModuleList):
        def forward(self, x):  # an input of two numbers is for the first layer, one of three is not
            return self[len(x) - 2](x)

    plain, inner = (Pair([ones_layer(2), ones_layer(3)]) for _ in range(2))
    model, inputs = mt.Offloaded(inner, [], folder), [torch.randn(n) for n in (2, 2, 3, 2, 3)]
    train(plain, mt.AdamW(plain.parameters()), inputs)
    train(model, model.offload(mt.AdamW(model.parameters())), inputs)
    what = "the weights of two layers that take turns, and of two in memory"
    assert_same_bits(model.full_state_dict(), plain.state_dict(), what=what)


def test_the_moments_are_the_shards_and_keep_their_places_in_their_own_files(folder):
    model, optimizer = offloaded_ones(PIECE + 5, folder, mt.AdamW)
    train(model, optimizer, torch.ones(3, PIECE + 5))
    assert len(optimizer.state) == 1, "the number of entries in optimizer.state, for one weight"
    state = optimizer.state[model.module.weight]
    assert state["step"] == 3, "the count in the state, after three steps"
    for key in "exp_avg", "exp_avg_sq":
        assert isinstance(state[key], OnDisk), f"{key} is in memory"
        assert model.files[key].size == 4 * (PIECE + 5), f"the bytes in the file of {key}"


def test_a_step_holds_less_than_one_copy_of_a_weight_of_16_pieces(folder):
    model, optimizer = offloaded_ones(16 * PIECE, folder, mt.AdamW)
    model(torch.ones(16 * PIECE)).backward()
    for _ in range(2):  # the first step makes the moments, and the second reads them
        with mt.measure_memory() as memory:
            optimizer.step()
        assert memory.peak < 4 * 16 * PIECE, "the step's peak in bytes, and one whole weight"


@sizes
@pytest.mark.parametrize("name", CHANGING_IN_PLACE)
def test_each_piece_starts_from_the_same_state_though_it_is_changed_in_place(folder, name, count):
    assert_three_steps_as_in_memory(count, folder, CHANGING_IN_PLACE[name])


def test_moments_that_were_loaded_into_memory_are_used_and_moved_to_the_disk(folder):
    plain, inputs = ones_layer(5), torch.randn(2, 5)
    stock = mt.AdamW(plain.parameters())
    model, optimizer = offloaded_ones(5, folder, mt.AdamW)
    train(plain, stock, inputs[:1])
    model.load_full_state_dict(plain.state_dict())
    state = stock.state[plain.weight]
    moments = {key: state[key].clone() for key in ("exp_avg", "exp_avg_sq")}
    optimizer.state[model.module.weight] = state | moments

    train(plain, stock, inputs[1:])
    train(model, optimizer, inputs[1:])
    what = "the weights after a step from loaded moments, and after one in memory"
    assert_same_bits(model.full_state_dict(), plain.state_dict(), what=what)
    moment = optimizer.state[model.module.weight]["exp_avg"]
    assert isinstance(moment, OnDisk), "exp_avg is still in memory"


def test_a_parameter_that_is_not_offloaded_steps_once_as_usual(folder):
    model, optimizer = offloaded_ones(2, folder, partial(torch.optim.SGD, lr=1.0))
    gain, bias = (nn.Parameter(torch.ones(())) for _ in range(2))
    optimizer.add_param_group({"params": [gain, bias], "lr": 0.5})
    (bias + gain * model(torch.tensor([3.0, 4]))).backward()
    optimizer.step()
    assert gain.item() == 1 - 0.5 * 7, "a parameter of 1, after a step by half of 7"
    assert bias.item() == 1 - 0.5, "the next one in its group, after a step by half of 1"
    assert weights_of(model) == [[-2, -3]], "the offloaded weights, after the same step"
