"""`AdamW8bit` decodes its moments, advances them, keeps to the floor, and encodes them again."""

import pytest
import torch
from by_steps import of_like_size, starting_with, stepped_by
from support import assert_same_bits
from torch import nn

import minitrain as mt
from minitrain.common.pieces import PIECE
from minitrain.precision.stochastic import MOMENTS, moving_averages, stepped
from minitrain.quantized.adamw8bit import BLOCK, codebook_for, floor_of
from minitrain.quantized.blocks import dequantize, quantize

SETTINGS = {"lr": 0.001, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0}
BY_HAND = "the weight, codes and scales, and those from stepping the whole tensor by hand"


def ours(start, gradients, optimizer=mt.AdamW8bit):
    weight, state = stepped_by(optimizer, start, gradients, **SETTINGS)
    return {"weight": weight} | {key: x for key, x in state.items() if key != "step"}


def by_hand(weight, gradients, betas=SETTINGS["betas"]):
    """Take the steps on the whole flat tensor at once."""
    old, state = [torch.zeros_like(weight)] * 2, {}
    for step, gradient in enumerate(gradients, start=1):
        mean, mean_square = moving_averages(*old, gradient, betas)
        moments = mean, mean_square.maximum(floor_of(*old, step - 1, betas))
        weight, old = stepped(weight, *moments, step, SETTINGS | {"betas": betas}), []
        for kind, moment in zip(MOMENTS, moments, strict=True):
            codebook = codebook_for(kind, weight.device)
            state[kind], state[f"{kind}_scale"] = quantize(moment, codebook, BLOCK)
            old.append(dequantize(state[kind], state[f"{kind}_scale"], codebook))
    return {"weight": weight} | state


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["fp32", "bf16"])
def test_a_moment_is_a_byte_for_each_element_and_an_fp32_scale_for_each_block(dtype):
    found = ours(torch.zeros(64, 128, dtype=dtype), torch.randn(1, 64, 128))
    for kind in MOMENTS:
        wanted = {kind: (torch.uint8, (64, 128)), f"{kind}_scale": (torch.float32, (32,))}
        for key, expected in wanted.items():
            assert key in found, f"the state has no {key}"
            what = f"the type and shape of {key}, for a weight of 64 by 128"
            assert (found[key].dtype, found[key].shape) == expected, what


def test_the_first_step_is_taken_before_anything_is_rounded():
    start, gradients = torch.randn(4096), torch.randn(1, 4096)
    full_size = ours(start, gradients, mt.StochasticAdamW)
    what = "the weight after one step, and StochasticAdamW's"
    assert_same_bits(ours(start, gradients)["weight"], full_size["weight"], what=what)


def test_later_steps_go_on_from_the_stored_codes_and_scales():
    start, gradients = torch.randn(4096), of_like_size(3, 4096)  # so the floor plays no part
    assert_same_bits(ours(start, gradients), by_hand(start, gradients), what=BY_HAND)


def test_a_weight_whose_second_moment_was_rounded_to_zero_takes_adams_step():
    gradients = [starting_with(1, 1e-4), starting_with(1)]
    first, second = (ours(torch.zeros(4096), gradients[:steps])["weight"] for steps in (1, 2))
    what = "the second step of a weight whose gradients were 0.0001 and 0, and exact Adam's"
    assert round((second - first)[1].item(), 5) == -0.00067, what
    assert second[2].item() == 0, "a weight of 0 whose gradients were both 0"


def test_three_steps_are_those_worked_out_by_hand():
    start, gradients = torch.randn(4096), torch.randn(3, 4096) ** 5  # of very different sizes
    assert_same_bits(ours(start, gradients), by_hand(start, gradients), what=BY_HAND)


def test_each_piece_of_a_large_weight_has_its_own_codes_and_scales():
    start, gradients = torch.randn(PIECE + 2 * BLOCK), torch.randn(3, PIECE + 2 * BLOCK) ** 5
    assert_same_bits(ours(start, gradients), by_hand(start, gradients), what=BY_HAND)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["fp32", "bf16"])
@pytest.mark.parametrize("length", [4096 - BLOCK, 4097])
def test_a_small_or_odd_tensor_keeps_plain_moments(length, dtype):
    start, gradients = torch.randn(length).to(dtype), torch.randn(3, length)
    expected = ours(start, gradients, mt.StochasticAdamW)
    what = "the weight and its moments after three steps, and StochasticAdamW's"
    assert_same_bits(ours(start, gradients), expected, what=what)


def test_coded_and_plain_tensors_in_one_optimizer_are_each_stepped_as_if_alone():
    starts, betas = [torch.randn(length) for length in (4096, 10, 8192)], (0.8, 0.9)
    gradients = [torch.randn(3, len(start)) ** 5 for start in starts]
    gradients[2] = [None, *gradients[2][1:]]
    weights = [nn.Parameter(start.clone()) for start in starts]
    groups = [{"params": weights[:2]}, {"params": weights[2:], "betas": betas}]
    optimizer = mt.AdamW8bit(groups, **SETTINGS)
    for step in range(3):
        for weight, own in zip(weights, gradients, strict=True):
            weight.grad = own[step]
        optimizer.step()
    expected = [
        by_hand(starts[0], gradients[0]),
        ours(starts[1], gradients[1], mt.StochasticAdamW),
        by_hand(starts[2], gradients[2][1:], betas),
    ]
    what = "a coded weight, a plain one, and one with other betas that starts late, and each alone"
    assert_same_bits(weights, [each["weight"] for each in expected], what=what)
