"""`to_bits` rounds as torch does, in formats that torch lacks too."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from patterns import both_formats, stock_values
from support import assert_same_bits

from minitrain.precision.formats import Format, to_bits


def assert_torchs_bits(values, format, dtype):
    stock = torch.from_numpy(values).to(dtype).view(torch.int16).long() % 2**16
    ours = torch.as_tensor(to_bits(values, format))
    for index in (ours != stock).nonzero()[:1].flatten().tolist():
        value = f"the bits of {values[index]}"
        assert_same_bits({value: ours[index]}, {value: stock[index]})


@both_formats
def test_a_number_that_the_format_holds_gets_its_own_bits(format, dtype):
    values = stock_values(dtype)
    assert_torchs_bits(values[~np.isnan(values)], format, dtype)


@both_formats
@given(st.floats(width=32, allow_nan=False))
def test_any_float_is_rounded_to_the_nearest(format, dtype, value):
    assert_torchs_bits(np.float32([value]), format, dtype)


@both_formats
def test_a_tie_goes_to_the_even_pattern_and_a_near_tie_does_not(format, dtype):
    steps = np.append(stock_values(dtype)[: format.infinity], 2.0 ** (format.bias + 1))
    ties = np.float32(steps[:-1] + np.diff(steps) / 2)
    for values in (ties, -ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf)):
        assert_torchs_bits(values, format, dtype)


@both_formats
def test_nan_stays_nan(format, dtype):
    assert int(to_bits(math.nan, format)) % format.sign_bit > format.infinity


@pytest.mark.parametrize(
    ("value", "bits"), [(1.0, 0b0_011_00), (-1.4, 0b1_011_10), (0.1, 0b0_000_10), (15, 0b0_111_00)]
)
def test_a_format_with_3_exponent_and_2_fraction_bits(value, bits):
    assert int(to_bits(value, Format(3, 2))) == bits
