"""`from_bits` reads a pattern as torch does, in formats that torch lacks too."""

import math

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st
from patterns import EVERY_PATTERN, both_formats, stock_values
from support import assert_same_bits

from minitrain.precision.formats import FP16, Format, from_bits


@both_formats
def test_every_pattern_stands_for_the_same_number_as_in_pytorch(format, dtype):
    ours, stock = from_bits(EVERY_PATTERN, format), stock_values(dtype)
    assert_same_bits(torch.as_tensor(ours), torch.as_tensor(stock), equal_nan=True)


def test_one_pattern_will_do_and_zero_has_a_sign():
    assert [str(float(from_bits(bits, FP16))) for bits in (0, 0x8000)] == ["0.0", "-0.0"]


@given(st.integers(2, 8), st.integers(1, 7))
def test_in_any_format_the_gaps_double_with_each_exponent(exponent_bits, fraction_bits):
    format = Format(exponent_bits, fraction_bits)
    values = from_bits(np.arange(format.infinity + 1), format).tolist()
    gaps = np.diff(values[:-1])[:: 2**fraction_bits].tolist()
    smallest = 2.0 ** (1 - format.bias - fraction_bits)
    assert gaps == [smallest] + [smallest * 2**n for n in range(2**exponent_bits - 2)]
    assert (values[0], values[format.bias << fraction_bits], values[-1]) == (0, 1, math.inf)
