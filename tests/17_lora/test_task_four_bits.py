"""NF4's values are quantiles. A weight becomes the nearest of them, times its block's scale."""

import math

import pytest
import torch
from adapted import TABLE
from hypothesis import given
from hypothesis import strategies as st
from support import assert_close, assert_same_bits, dtypes, seeds

import minitrain as mt
from minitrain.common.pieces import PIECE
from minitrain.quantized.nf4 import decode, encode, nf4_values


def block(*first):
    return torch.tensor([*first] + [0.0] * (64 - len(first)))


def codes_in(packed):
    return torch.stack([packed // 16, packed % 16], dim=1).flatten().long()


def test_the_values_are_those_of_the_published_table():
    what = "the 16 values, and the published ones to six places"
    assert_close(nf4_values(), torch.tensor(TABLE), rtol=0, atol=1e-6, what=what)


def test_a_block_of_2_1_and_minus_half_has_the_scale_2_and_the_codes_15_12_and_4():
    packed, scales = encode(block(2, 1, -0.5))
    assert_same_bits(scales, torch.tensor([2.0]), what="the scales of one block")
    assert packed.dtype == torch.uint8, "the type of the packed codes"
    what = "the bytes of the codes 15, 12, 4, 7, 7 and so on, with the earlier in the upper half"
    assert packed.tolist() == [0xFC, 0x47] + [0x77] * 30, what


def test_the_scale_is_the_largest_magnitude_even_if_that_is_negative():
    scales = encode(torch.cat([block(1, -3), block(0.5)]))[1]
    what = "the scales of a block with 1 and -3, and of one with 0.5"
    assert_same_bits(scales, torch.tensor([3, 0.5]), what=what)


def test_those_codes_stand_for_their_values_times_the_scale():
    packed = torch.tensor([0xFC, 0x47] + [0x77] * 30, dtype=torch.uint8)
    expected = 2 * nf4_values()[[15, 12, 4] + [7] * 61].view(2, 32)
    what = "the decoded weight, and twice your values for the codes 15, 12, 4, 7, 7 and so on"
    assert_same_bits(decode(packed, torch.tensor([2.0]), (2, 32)), expected, what=what)


def test_decoding_again_changes_neither_its_arguments_nor_an_earlier_result():
    packed, scales = torch.full((64,), 0xF0, dtype=torch.uint8), torch.tensor([2.0, 3])
    results = [decode(packed, each, (2, 64)) for each in (scales, 10 * scales, scales)]
    ends = nf4_values()[[15, 0]].repeat(32)
    expected = [torch.outer(torch.tensor(each), ends) for each in ([2.0, 3], [20.0, 30], [2.0, 3])]
    what = "the codes 15 and 0, decoded at the scales 2 and 3, then 20 and 30, then 2 and 3 again"
    assert_same_bits(results, expected, what=what)


@given(st.integers(1, 9), st.integers(1, 40), dtypes, seeds)
def test_each_weight_of_any_shape_gets_the_nearest_value(rows, columns, dtype, seed):
    torch.manual_seed(seed)
    weight = (torch.randn(columns, rows) * torch.rand(rows)).to(dtype).T  # not contiguous
    original = weight.clone()
    packed, scales = encode(weight)
    assert torch.equal(weight, original), "encode changed the weight"
    flat, blocks = weight.flatten().float(), math.ceil(weight.numel() / 64)
    assert packed.shape == (32 * blocks,), (
        "the shape of the packed codes, with the last block filled"
    )
    largest = torch.stack([part.abs().max() for part in flat.split(64)])
    assert_same_bits(scales, largest, what="the scales, and each block's largest magnitude in fp32")

    choices = nf4_values() * scales.repeat_interleave(64)[: len(flat), None]
    decoded = choices.gather(1, codes_in(packed)[: len(flat), None])
    what = "the decoded weight, and each code's value times its block's scale"
    assert_same_bits(decode(packed, scales, weight.shape), decoded.view(rows, columns), what=what)
    best = (choices - flat[:, None]).abs().amin(dim=1)
    # Near a midpoint, a few roundings of 2**-24 of the scale may pick the other neighbour.
    excess = (decoded.flatten() - flat).abs() - best
    assert (excess <= 2**-21 * scales.max()).all(), "a weight did not get the nearest value"


def test_a_block_of_zeros_has_the_code_of_zero_and_the_scale_0():
    packed, scales = encode(torch.cat([block(), block(1)]))
    assert packed[:32].tolist() == [0x77] * 32, "the bytes of a block of zeros, whose code is 7"
    assert scales.tolist() == [0, 1], "the scales of a block of zeros, and of one with a 1"


@pytest.mark.parametrize("size", [1e-30, 1e30])
def test_a_block_of_any_size_keeps_its_largest_weights(size):
    weight = block(size, -size)
    assert_same_bits(decode(*encode(weight), (64,)), weight, what="the decoded block, and itself")


def test_a_large_weight_is_encoded_a_piece_at_a_time():
    weight = torch.randn(16 * PIECE + 70, dtype=torch.bfloat16)
    encode(weight[:64])  # which makes the codebook
    with mt.measure_memory() as memory:
        packed, scales = encode(weight)
    assert memory.peak < 4 * len(weight), "the peak in bytes, and the size of the weight in fp32"
    what = "[the codes, the scales] of the last 70 weights, and those that they get by themselves"
    assert_same_bits([packed[-64:], scales[-2:]], [*encode(weight[-70:])], what=what)


@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
def test_a_weight_that_is_not_finite_is_refused(bad):
    with pytest.raises(ValueError, match="NaN"):
        encode(torch.cat([block(1), block(1, bad)]))
    with pytest.raises(ValueError, match="NaN"):
        encode(torch.cat([torch.ones(PIECE), block(1, bad)]))  # in a later piece


def test_the_values_have_the_published_bits():
    what = "the 16 values, and the published ones (fp32 shares, float64 quantiles, then fp32)"
    assert nf4_values().tolist() == TABLE, what
