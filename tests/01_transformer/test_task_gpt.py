"""The GPT computes what a stack of PyTorch's own transformer layers computes."""

import pytest
import torch
from from_scratch import assert_from_scratch
from hypothesis import given
from hypothesis import strategies as st
from support import assert_same_bits, assert_same_in_float64, gpt_configs, random_tokens, seeds
from torch import nn

import minitrain as mt

STOCK_NAMES = {
    "attention_norm.": "norm1.",
    "attention.qkv.": "self_attn.in_proj_",
    "attention.out.": "self_attn.out_proj.",
    "mlp_norm.": "norm2.",
    "mlp.up.": "linear1.",
    "mlp.down.": "linear2.",
}


def stock_logits(model, tokens):
    """Run stock layers on the model's own parameters."""
    config, length = model.config, tokens.shape[1]
    layer = nn.TransformerEncoderLayer(
        config.width,
        config.heads,
        dim_feedforward=4 * config.width,
        dropout=0.0,
        activation=nn.GELU(approximate="tanh"),
        batch_first=True,
        norm_first=True,
    )
    mask = nn.Transformer.generate_square_subsequent_mask(length, dtype=torch.float64)
    x = model.token_embedding.weight[tokens] + model.position_embedding.weight[:length]
    for block in model.blocks:
        weights = {
            stock + kind: block.get_parameter(ours + kind)
            for ours, stock in STOCK_NAMES.items()
            for kind in ("weight", "bias")
        }
        x = torch.func.functional_call(layer, weights, (x, mask), strict=True)
    return model.final_norm(x) @ model.token_embedding.weight.T


@given(gpt_configs(), seeds)
def test_the_model_equals_a_stack_of_stock_layers(config, seed):
    torch.manual_seed(seed)
    model = mt.GPT(config).double()
    parameters = list(model.parameters())
    for parameter in parameters:  # fresh biases and norms are all alike, and would hide a mix-up
        nn.init.normal_(parameter, std=0.5)
    tokens = random_tokens(config)

    ours, stock = model(tokens), stock_logits(model, tokens)

    assert_same_in_float64(ours, stock)
    upstream = torch.randn_like(ours)
    names = [f"the gradient of {name}" for name, _ in model.named_parameters()]
    gradients = (torch.autograd.grad(y, parameters, upstream) for y in (ours, stock))
    assert_same_in_float64(*(dict(zip(names, each, strict=True)) for each in gradients))


@given(gpt_configs(), st.data())
def test_no_position_sees_the_future(config, data):
    model, tokens = mt.GPT(config), random_tokens(config)
    position = data.draw(st.integers(0, config.context - 1))
    changed = tokens.clone()
    changed[:, position:] = (tokens[:, position:] + 1) % config.vocab_size

    assert_same_bits(model(changed)[:, :position], model(tokens)[:, :position])


@pytest.mark.parametrize("fused", [True, False])
def test_dropout_acts_in_training_only(fused):
    config = mt.GPTConfig(layers=1, dropout=0.5, fused_attention=fused)
    model, tokens = mt.GPT(config), random_tokens(config)
    assert not torch.equal(model(tokens), model(tokens))
    model.eval()
    assert_same_bits(model(tokens), model(tokens))


def test_too_long_a_sequence_is_refused():
    with pytest.raises(ValueError, match="context of 4"):
        mt.GPT(mt.GPTConfig(context=4))(torch.zeros(1, 5, dtype=torch.long))


def test_a_sequence_may_be_shorter_than_the_context():
    model, tokens = mt.GPT(mt.GPTConfig(layers=1, width=8)).double(), torch.tensor([[3, 1]])
    assert_same_in_float64(model(tokens), stock_logits(model, tokens))


def test_dropout_covers_the_embeddings_and_both_branches_of_a_block():
    model, x = mt.GPT(mt.GPTConfig(layers=1, width=8)), torch.randn(1, 2, 8)
    model.dropout.p = model.blocks[0].dropout.p = 1.0
    assert_same_bits(model.blocks[0](x), x)
    assert_same_bits(model(torch.tensor([[3, 1]])).abs(), torch.zeros(1, 2, 256))  # of either sign


@pytest.mark.parametrize("fused", [True, False])
def test_attention_has_dropout_of_its_own(fused):
    model = mt.GPT(mt.GPTConfig(layers=1, width=8, dropout=0.5, fused_attention=fused))
    attention, x = model.blocks[0].attention, torch.randn(4, 8, 8)
    assert not torch.equal(attention(x), attention(x)), "two calls in training gave one result"


@pytest.mark.parametrize("fused", [True, False])
def test_it_is_built_from_scratch_with_the_attention_that_the_config_asks_for(fused):
    model = mt.GPT(mt.GPTConfig(layers=1, width=8, fused_attention=fused))
    other_kind = "causal_attention" if fused else "scaled_dot_product"
    assert_from_scratch(lambda: model(torch.tensor([[3, 1]])), other_kind)
