"""The Llama of `llama.py`, as an entry."""

import torch

from minitrain.activations.plan import Option
from minitrain.architectures.gpt2 import ELEMENTWISE
from minitrain.architectures.interface import Architecture, Sizes
from minitrain.hub import llama as spelling
from minitrain.llama import Llama, LlamaConfig, initialise
from minitrain.measure.formulas import FP32, INT64, attention_flops, matmul_flops
from minitrain.measure.kernels import Kernels, attention_bytes


def sizes(config: LlamaConfig) -> Sizes:
    root = ((1 if config.tied else 2) * config.vocab_size + 1) * config.width
    matrices = (2 * sum(_attention_widths(config)) + 3 * config.mlp_width) * config.width
    return Sizes(config, config.parameter_count, root, matrices, config.mlp_width)


def block_options(
    config: LlamaConfig, sequences: int, dtype: torch.dtype, kernels: Kernels
) -> list[Option]:
    """List the ways to run one block."""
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
    matmuls = matmul_flops(sizes(config).matrices - hidden * width, tokens)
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


def outer_bytes(config: LlamaConfig, sequences: int, dtype: torch.dtype) -> tuple[int, int]:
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


LLAMA = Architecture(
    title="Llama",
    config=LlamaConfig,
    build=Llama,
    blocks=lambda llama: llama.blocks,
    hidden_states=Llama.hidden_states,
    head=lambda llama: (llama.head or llama.token_embedding).weight,
    initialise=initialise,
    buffers=lambda config: {},
    hub=spelling,
    sizes=sizes,
    block_options=block_options,
    outer_bytes=outer_bytes,
)
