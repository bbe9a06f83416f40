"""The GPT of `model.py`, as an entry."""

import torch

from minitrain.activations.plan import Option
from minitrain.architectures.interface import Architecture, Sizes
from minitrain.hub import gpt2 as spelling
from minitrain.measure.formulas import (
    activation_bytes,
    attention_flops,
    block_activation_bytes,
    matmul_flops,
)
from minitrain.measure.kernels import AttentionBytes, Kernels, attention_bytes
from minitrain.model import GPT, GPTConfig, initialise

# Norms and GELU do little arithmetic, and wait for memory. As a rough price for each number that
# they write, this many floating-point operations take about as long.
ELEMENTWISE = 300


def sizes(config: GPTConfig) -> Sizes:
    root = (config.vocab_size + config.context + 2) * config.width
    return Sizes(config, config.parameter_count, root, 12 * config.width**2, 4 * config.width)


def block_options(
    config: GPTConfig, sequences: int, dtype: torch.dtype, kernels: Kernels
) -> list[Option]:
    """List the ways to run one block."""
    width, tokens = config.width, sequences * config.context
    everything = block_activation_bytes(config, sequences, dtype)
    vectors = tokens * width * dtype.itemsize  # one for each token, as in the block's input
    result = None
    if config.fused_attention:
        # Chapter 2's formula is for a CPU. Put this device's attention in the place of that one's.
        in_attention, result = _attention_bytes(config, sequences, dtype, kernels)
        everything += in_attention - _attention_bytes(config, sequences, dtype, "cpu").saved

    # The second run stops at the last saved tensor: before `down`, unless a dropout follows that.
    matmuls = matmul_flops(width**2 * (12 if config.dropout else 8), tokens)
    attention = attention_flops(config, tokens)
    elementwise = tokens * 7 * width * ELEMENTWISE
    options = [
        Option("full", vectors, everything, matmuls + attention + elementwise),
        Option("none", everything, everything, 0),
    ]
    if result is not None:
        products = (9 if config.dropout else 8) * vectors  # the results of those same matmuls
        options += [
            Option("attention", vectors + result, everything, matmuls + elementwise),
            Option("products", vectors + result + products, everything, elementwise),
        ]
    return options


def _attention_bytes(
    config: GPTConfig, sequences: int, dtype: torch.dtype, kernels: Kernels
) -> AttentionBytes:
    saved, result = attention_bytes(config, sequences, dtype, kernels)
    if result is None and dtype == torch.float32 and 1 in (sequences, config.heads):
        # The values stay a view of the one projection, which keeps its other two thirds alive.
        saved += 2 * sequences * config.context * config.width * dtype.itemsize
    return AttentionBytes(saved, result)


def outer_bytes(config: GPTConfig, sequences: int, dtype: torch.dtype) -> tuple[int, int]:
    """Before the blocks, only the mask of the embeddings' dropout is saved."""
    mask = sequences * config.context * config.width * dtype.itemsize if config.dropout else 0
    blocks = config.layers * block_activation_bytes(config, sequences, dtype)
    return mask, activation_bytes(config, sequences, dtype) - blocks - mask


GPT2 = Architecture(
    title="GPT-2",
    config=GPTConfig,
    build=GPT,
    blocks=lambda gpt: gpt.blocks,
    hidden_states=GPT.hidden_states,
    head=lambda gpt: gpt.token_embedding.weight,
    initialise=initialise,
    buffers=lambda config: {},
    hub=spelling,
    sizes=sizes,
    block_options=block_options,
    outer_bytes=outer_bytes,
)
