"""The formula gives the bytes that autograd saves for the layers of one block."""

import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from support import Spy, assert_close, dtypes
from torch import nn

import minitrain as mt
from minitrain.measure.formulas import block_activation_bytes


def saved_by_stock_layers(config, sequences, dtype):
    """The additions to `x` save nothing, so the layers can simply follow each other."""
    width, saved = config.width, set()
    before = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width)).to(dtype)
    after = nn.Sequential(
        *(nn.Linear(width, width), nn.Dropout(config.dropout), nn.LayerNorm(width)),
        *(nn.Linear(width, 4 * width), nn.GELU()),
        *(nn.Linear(4 * width, width), nn.Dropout(config.dropout)),
    ).to(dtype)
    x = torch.ones(sequences, config.context, width, dtype=dtype, requires_grad=True)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.add(t.untyped_storage()), id):
        qkv = before(x).unflatten(2, (3, config.heads, -1)).permute(2, 0, 3, 1, 4)
        y = F.scaled_dot_product_attention(*qkv, dropout_p=config.dropout, is_causal=True)
        after(y.transpose(1, 2).flatten(2))
    weights = {p.untyped_storage() for p in [*before.parameters(), *after.parameters()]}
    return sum(storage.nbytes() for storage in saved - weights)


@given(st.integers(2, 4), st.integers(2, 9), st.integers(2, 9), st.sampled_from([0.0, 0.1]), dtypes)
def test_the_formula_is_within_2_percent(sequences, context, head_width, dropout, dtype):
    config = mt.GPTConfig(context=context, heads=2, width=2 * head_width, dropout=dropout)
    ours = block_activation_bytes(config, sequences, dtype)
    assert_close(float(ours), float(saved_by_stock_layers(config, sequences, dtype)), rtol=0.02)


def test_it_is_worked_out_and_not_measured():
    with Spy() as spy:
        block_activation_bytes(mt.GPTConfig(), 2)
    assert [name for name, _ in spy.calls] == []
