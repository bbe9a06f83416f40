"""The notebook's first attempts are right, or wrong, exactly as it says."""

import copy

import pytest
import torch
from cells import definitions
from hypothesis import given
from hypothesis import strategies as st
from support import assert_same_in_float64, gradients, random_batch

import minitrain as mt
from minitrain.data import IGNORE
from minitrain.loss import accumulate_gradients
from minitrain.model import causal_attention

naive = definitions("01_transformer", "attention_with_a_loop", "textbook_adamw", "mean_of_means")


@given(st.integers(1, 9), st.integers(1, 9))
def test_the_loop_is_causal_attention(length, width):
    inputs = torch.randn(3, length, width, dtype=torch.float64)
    assert_same_in_float64(naive.attention_with_a_loop(*inputs), causal_attention(*inputs))


def test_the_worked_example():
    query, key, value = torch.tensor([[1.0, 1, 1], [0, 2, 1], [10, 20, 30]])[..., None]
    outputs = naive.attention_with_a_loop(query, key, value).flatten().tolist()
    assert outputs == pytest.approx([10, 18.8, 21.5], abs=0.05)


def test_textbook_adamw_is_ours_but_for_the_last_bits():
    weight = torch.randn(100, dtype=torch.float64)
    state = weight.clone(), 0, 0
    optimizer = mt.AdamW([weight], lr=0.1, betas=(0.9, 0.99), eps=1e-3, weight_decay=0.1)
    for step in range(1, 10):
        weight.grad = torch.randn_like(weight)
        state = naive.textbook_adamw(
            state[0], weight.grad, *state[1:], step, 0.1, 0.9, 0.99, 1e-3, 0.1
        )
        optimizer.step()
    assert_same_in_float64(state[0], weight)
    assert not torch.equal(state[0], weight)


def test_the_mean_of_means_is_right_only_without_padding():
    config = mt.GPTConfig(layers=1, width=8, context=4)
    model, batch = mt.GPT(config).double(), random_batch(config, 2)

    def compare():
        usual, ours = copy.deepcopy(model), copy.deepcopy(model)
        naive.mean_of_means(usual, batch.split(1))
        accumulate_gradients(ours, batch, 1)
        assert_same_in_float64(gradients(usual), gradients(ours))

    compare()
    batch.targets[0, 1:] = IGNORE
    with pytest.raises(AssertionError):
        compare()
