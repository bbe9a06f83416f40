"""What training a GPT should take, worked out on paper. Chapter 2 derives the terms for memory."""

from typing import Any

import torch

from minitrain.model import GPTConfig

FP32 = 4  # bytes
INT64 = 8


def state_bytes(
    model: GPTConfig | int,
    dtype: torch.dtype = torch.float32,
    stage: int = 0,
    nproc: int = 1,
    paper: bool = False,
) -> dict[str, int]:
    """Return the bytes that a rank holds while it trains with AdamW, whatever the batch.

    `model` can be a count of parameters. Each takes 16 bytes in fp32, and a half `dtype` adds a
    rounded copy, which makes 18. Each ZeRO `stage` divides more of them among the `nproc` ranks, as
    chapter 8 derives. The ZeRO `paper` keeps half gradients, and at stage 3 half shards too.
    """
    count = model if isinstance(model, int) else model.parameter_count

    def held(size: int, sharded_from_stage: int) -> int:
        return size * count // (nproc if stage >= sharded_from_stage else 1)

    half = dtype != torch.float32
    weights = 0 if half and stage == 3 and not paper else held(dtype.itemsize, 3)
    return {
        "parameters": weights + (held(FP32, 1) if half else 0),
        "gradients": held(dtype.itemsize if paper else FP32, 2),
        "optimizer state": held(2 * FP32, 1),
    }


def block_activation_bytes(
    config: GPTConfig, sequences: int, dtype: torch.dtype = torch.float32
) -> int:
    """Return the bytes that one block saves for backward, with torch's CPU kernels."""
    size, width = dtype.itemsize, config.width
    # Every term is for one token.
    norms = 2 * (width + 2) * size  # each one's input, with its mean and spread
    linears = (1 + 1 + 1 + 4) * width * size  # the inputs of qkv, out, up and down
    gelu = 4 * width * size
    masks = 2 * width * size if config.dropout else 0
    tokens = sequences * config.context
    return tokens * (norms + linears + gelu + masks) + _attention_bytes(config, sequences, size)


def _attention_bytes(config: GPTConfig, sequences: int, size: int) -> int:
    tokens = sequences * config.context
    qkv = tokens * 3 * config.width
    if config.fused_attention and not config.dropout:
        return qkv * size + tokens * config.heads * FP32  # one number in place of a row of weights

    weights = tokens * config.heads * config.context
    if config.dropout:
        weights *= 3  # before dropout, its mask, and after
    if not config.fused_attention:
        return (qkv + weights) * size + config.context**2  # the causal mask is one byte per entry

    # The CPU has no fused kernel with dropout. torch then writes attention out itself, in fp32.
    if size == FP32 and 1 in (sequences, config.heads):
        qkv += tokens * 2 * config.width  # the values stay a view, which keeps all of qkv alive
    return (qkv + weights) * FP32


def activation_bytes(config: GPTConfig, sequences: int, dtype: torch.dtype = torch.float32) -> int:
    """Return the bytes that the whole model and its loss save for backward."""
    size, width = dtype.itemsize, config.width
    ids = 2 * INT64  # an input and a target
    mask = width * size if config.dropout else 0
    head = (2 * width + 2) * size  # the last norm's input, mean and spread, and its output
    log_probabilities = config.vocab_size * FP32
    ends = sequences * config.context * (ids + mask + head + log_probabilities)
    once = config.context * INT64 + 3 * FP32  # the positions; the loss, its count and its gradient
    return config.layers * block_activation_bytes(config, sequences, dtype) + ends + once


def chunked_loss_bytes(config: Any, tokens: int, chunk: int, size: int, widened: int) -> int:
    """Return the temporaries of chapter 14's loss: a chunk's logits, and copies in another type.

    A number takes `size` bytes, and `widened` more if matmuls are made on fp32 copies.
    """
    vocabulary, width = config.vocab_size, config.width
    half = size if size < FP32 else 0  # the logits are in fp32, and in half precision rounded too
    logits = min(chunk, tokens) * (vocabulary * (FP32 + half) + 2 * width * FP32)
    copies = tokens * width * (size + widened) + vocabulary * width * max(widened, half)
    return logits + copies


def decoding_bytes(weights: int) -> int:
    """NF4 is decoded into fp32, by way of int32 indices, and then rounded."""
    return weights * (FP32 + 2)


def matmul_flops(weights: int, tokens: int) -> int:
    """Return linear layers' FLOPs in forward: a product and a sum for each weight and token."""
    return 2 * weights * tokens


def attention_flops(config: Any, tokens: int) -> int:
    """Return the FLOPs of one block's scores and weighted means in forward, the masked ones too.

    `config` is that of any transformer: it needs only a `context` and a `width`, unless its
    `heads` have a `head_width` of their own.
    """
    width = config.heads * config.head_width if hasattr(config, "head_width") else config.width
    return 4 * config.context * width * tokens
