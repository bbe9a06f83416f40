"""Clipping and the loss scaler look at a large gradient a piece at a time."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import assert_same_bits
from torch import nn

import minitrain as mt
from minitrain.common.pieces import PIECE, piece_by_piece, pieces

LARGE = 8 * PIECE + 3


def with_gradient(gradient):
    weight = nn.Parameter(torch.zeros_like(gradient))
    weight.grad = gradient
    return weight


@given(st.integers(0, 3), st.integers(-2, 2))
def test_the_pieces_cover_every_place_once(whole, more):
    places = torch.arange(max(0, whole * PIECE + more))
    parts = [places[piece] for piece in pieces(len(places))]
    assert torch.equal(torch.cat(parts), places) and max(map(len, parts)) <= PIECE


@pytest.mark.parametrize("shape", [(), (0, 3), (5,), (3, PIECE - 1)], ids=str)
def test_a_sum_by_pieces_is_the_whole_sum(shape):
    numbers = torch.randint(100, shape)  # integers, so that the order cannot matter
    assert_same_bits(piece_by_piece(torch.sum)(numbers), numbers.sum())


def test_clipping_holds_one_piece_in_float64_and_finds_the_whole_norm():
    weight = with_gradient(torch.ones(LARGE))
    with mt.measure_memory() as memory:
        norm = mt.clip_grad_norm_(weight, 1.0)
    assert_same_bits(norm, torch.tensor(math.sqrt(LARGE)))
    assert memory.peak < 1.01 * 8 * PIECE


@pytest.mark.parametrize("place", [0, PIECE, LARGE - 1])
def test_the_scaler_holds_one_piece_and_finds_an_overflow_in_any(place):
    weight = with_gradient(torch.ones(LARGE))
    weight.grad[place] = math.inf
    optimizer, scaler = mt.AdamW([weight]), mt.LossScaler()
    with mt.measure_memory() as memory:
        scaler.unscale_(optimizer)
    assert not scaler.step(optimizer)
    assert memory.peak < 1.01 * 4 * PIECE
