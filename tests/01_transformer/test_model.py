"""The GPT computes what PyTorch's own attention and transformer layer compute."""

import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from support import assert_same_in_float64, gpt_configs, random_tokens, seeds

import minitrain as mt
from minitrain.model import causal_attention


@given(st.sampled_from([0.1, 0.5]), seeds)
def test_attention_drops_the_same_weights_as_stock(dropout, seed):
    inputs = torch.randn(3, 2, 2, 6, 4, dtype=torch.float64)
    torch.manual_seed(seed)
    ours = causal_attention(*inputs, dropout)
    torch.manual_seed(seed)
    stock = F.scaled_dot_product_attention(*inputs, dropout_p=dropout, is_causal=True)
    assert_same_in_float64(ours, stock)


@given(gpt_configs())
def test_the_formula_counts_the_parameters(config):
    assert config.parameter_count == sum(p.numel() for p in mt.GPT(config).parameters())


def test_gpt2_has_its_published_size():
    gpt2 = mt.GPTConfig(vocab_size=50257, context=1024, layers=12, heads=12, width=768)
    assert gpt2.parameter_count == 124_439_808


def test_a_new_model_guesses_almost_evenly():
    config = mt.GPTConfig()
    logits = mt.GPT(config)(random_tokens(config, 16))
    loss = F.cross_entropy(logits.flatten(0, 1), random_tokens(config, 16).flatten())
    # Logits of variance 1/2 cost half of that, 0.25, more than an even guess.
    assert loss.item() == pytest.approx(math.log(256) + 0.25, abs=0.1)


@pytest.mark.parametrize("setting", [{"heads": 3}, {"layers": 0}, {"dropout": 1.0}])
def test_an_impossible_shape_is_named(setting):
    with pytest.raises(ValueError, match=next(iter(setting))):
        mt.GPTConfig(**setting)
