"""Every pattern of 16 bits, and what torch takes it for."""

import numpy as np
import pytest
import torch

from minitrain.precision.formats import BF16, FP16

both_formats = pytest.mark.parametrize(
    ("format", "dtype"), [(FP16, torch.float16), (BF16, torch.bfloat16)], ids=["fp16", "bf16"]
)


EVERY_PATTERN = np.arange(2**16)


def stock_values(dtype):
    return torch.from_numpy(EVERY_PATTERN.astype(np.uint16)).view(dtype).float().numpy()


def assert_same_floats(ours, stock):
    """Equal, with the same sign on zero. Any NaN equals any other."""
    np.testing.assert_array_equal(ours, stock, strict=True)
    np.testing.assert_array_equal(np.signbit(ours[ours == 0]), np.signbit(stock[stock == 0]))
