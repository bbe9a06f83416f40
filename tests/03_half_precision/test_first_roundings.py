"""The notebook's first attempts go wrong exactly as it says."""

import numpy as np
import pytest
import torch
from cells import definitions
from support import assert_same_bits

import minitrain as mt
from minitrain.precision.formats import BF16, round_to

naive = definitions("03_half_precision", "chop_to_bf16", "dot", "CastLinears")


def test_chopping_always_errs_towards_zero_and_rounding_does_not():
    values = np.linspace(1, 2, 100_001, dtype=np.float32)
    step = 2**-7
    assert (naive.chop_to_bf16(values) <= values).all()
    assert (values - naive.chop_to_bf16(values)).mean() == pytest.approx(step / 2, rel=0.01)
    assert abs((values - round_to(values, BF16)).mean()) < step / 1000


@pytest.mark.parametrize(("dtype", "stall"), [(torch.bfloat16, 256), (torch.float16, 2048)])
def test_a_half_total_stalls_and_an_fp32_total_does_not(dtype, stall):
    ones = torch.ones(4096, dtype=dtype)
    assert (naive.dot(ones, ones, dtype), naive.dot(ones, ones, torch.float32)) == (stall, 4096)


def test_casting_the_linear_layers_is_all_that_autocast_does_to_the_gpt():
    model, tokens = mt.GPT(mt.GPTConfig(layers=1, width=8)), torch.arange(6)[None]
    with naive.CastLinears():
        logits = model(tokens)
    with torch.autocast("cpu"):
        assert_same_bits(logits, model(tokens))
