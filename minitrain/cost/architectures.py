"""Formulas for a GPT and for a Llama: how many weights each has, and what it saves for backward."""

from dataclasses import dataclass, replace

import torch

from minitrain.activations.plan import Option
from minitrain.hub.architectures import ModelConfig
from minitrain.llama import LlamaConfig
from minitrain.measure.formulas import (
    FP32,
    INT64,
    activation_bytes,
    attention_flops,
    block_activation_bytes,
    matmul_flops,
)
from minitrain.measure.kernels import AttentionBytes, Kernels, attention_bytes
from minitrain.model import GPTConfig

# Norms and GELU do little arithmetic, and wait for memory. As a rough price for each number that
# they write, this many floating-point operations take about as long.
ELEMENTWISE = 300


@dataclass(frozen=True)
class Sizes:
    """The sizes of a model that its cost depends on."""

    config: ModelConfig
    parameters: int
    root: int  # the parameters outside the blocks
    matrices: int  # a block's weights in linear layers
    hidden: int  # the width inside the MLP

    @property
    def block(self) -> int:
        return (self.parameters - self.root) // self.config.layers

    @property
    def head(self) -> int:
        """The weights of the output layer."""
        return self.config.vocab_size * self.config.width

    def with_context(self, context: int) -> "Sizes":
        return replace(self, config=replace(self.config, context=context))


def sizes_of(config: ModelConfig) -> Sizes:
    return _gpt_sizes(config) if isinstance(config, GPTConfig) else _llama_sizes(config)


def block_options(
    config: ModelConfig, sequences: int, dtype: torch.dtype, kernels: Kernels
) -> list[Option]:
    """List the ways to run one block, with more or less of it recomputed."""
    if isinstance(config, GPTConfig):
        return _gpt_block_options(config, sequences, dtype, kernels)
    return _llama_block_options(config, sequences, dtype, kernels)


def outer_bytes(config: ModelConfig, sequences: int, dtype: torch.dtype) -> tuple[int, int]:
    """Return the bytes that forward saves before the first block, and after the last."""
    if isinstance(config, GPTConfig):
        return _gpt_outer_bytes(config, sequences, dtype)
    return _llama_outer_bytes(config, sequences, dtype)


def _gpt_sizes(config: GPTConfig) -> Sizes:
    root = (config.vocab_size + config.context + 2) * config.width
    return Sizes(config, config.parameter_count, root, 12 * config.width**2, 4 * config.width)


def _gpt_block_options(
    config: GPTConfig, sequences: int, dtype: torch.dtype, kernels: Kernels
) -> list[Option]:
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


def _gpt_outer_bytes(config: GPTConfig, sequences: int, dtype: torch.dtype) -> tuple[int, int]:
    """Before the blocks, only the mask of the embeddings' dropout is saved."""
    mask = sequences * config.context * config.width * dtype.itemsize if config.dropout else 0
    blocks = config.layers * block_activation_bytes(config, sequences, dtype)
    return mask, activation_bytes(config, sequences, dtype) - blocks - mask


def _llama_sizes(config: LlamaConfig) -> Sizes:
    root = ((1 if config.tied else 2) * config.vocab_size + 1) * config.width
    matrices = (2 * sum(_attention_widths(config)) + 3 * config.mlp_width) * config.width
    return Sizes(config, config.parameter_count, root, matrices, config.mlp_width)


def _llama_block_options(
    config: LlamaConfig, sequences: int, dtype: torch.dtype, kernels: Kernels
) -> list[Option]:
    size, (queries, keys) = dtype.itemsize, _attention_widths(config)
    width, hidden, tokens = config.width, config.mlp_width, sequences * config.context
    in_attention, result = attention_bytes(config, sequences, dtype, kernels)
    mlp = 4 * hidden * size  # a token's gate before and after SiLU, its `up`, and their product
    everything = tokens * (2 * _norm_bytes(config, size) + mlp) + in_attention
    inputs = tokens * width * size
    # In half precision the first norm saves an fp32 copy, so a stored input comes on top.
    on_top = inputs if size < FP32 else 0
    working = everything + on_top

    # The second run stops at the last saved tensor, which is the input of `down`.
    matmuls = matmul_flops(_llama_sizes(config).matrices - hidden * width, tokens)
    elementwise = tokens * (2 * width + queries + keys + 2 * hidden) * ELEMENTWISE
    options = [
        Option("full", inputs, working, matmuls + attention_flops(config, tokens) + elementwise),
        Option("none", everything, everything, 0),
    ]
    if result is not None:
        attention = inputs + result
        products = attention + tokens * (queries + 2 * keys + width + 2 * hidden) * size
        # In the second run, the kept queries and keys briefly stand beside their rotated versions.
        first_norm = tokens * _norm_bytes(config, size) + on_top - inputs
        rotating = products + first_norm + tokens * (queries + keys) * size
        options += [
            Option("attention", attention, working, matmuls + elementwise),
            Option("products", products, max(working, rotating), elementwise),
        ]
    return options


def _llama_outer_bytes(config: LlamaConfig, sequences: int, dtype: torch.dtype) -> tuple[int, int]:
    """All the blocks share one table of cosines and sines, which is saved before the first."""
    rotation = 2 * config.context * config.head_width * dtype.itemsize
    # For each token: an input and a target, the last norm, and the log-probabilities.
    ends = 2 * INT64 + _norm_bytes(config, dtype.itemsize) + config.vocab_size * FP32
    scalars = 3 * FP32  # the loss, its count and its gradient
    return rotation, sequences * config.context * ends + scalars


def _attention_widths(config: LlamaConfig) -> tuple[int, int]:
    """Return how many numbers a token's queries have, and how many its keys."""
    return config.heads * config.head_width, config.kv_heads * config.head_width


def _norm_bytes(config: LlamaConfig, size: int) -> int:
    """A token's input and scale in fp32, and its result before and after the norm's weight."""
    return (config.width + 1) * FP32 + 2 * config.width * size
