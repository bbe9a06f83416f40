"""The devices whose memory and speed we know, and what their attention kernels save for backward.

The rules by which CUDA picks a kernel are those of
https://github.com/pytorch/pytorch/blob/main/aten/src/ATen/native/transformers/cuda/sdp_utils.cpp
"""

import math
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import torch

from minitrain.hub.architectures import ModelConfig
from minitrain.measure.formulas import FP32
from minitrain.precision.native import has_fast_matmul

# The kinds of device whose kernels differ. "old cuda" is below capability 8.0, as Colab's T4 is.
Kernels = Literal["cpu", "mps", "cuda", "old cuda"]
SSD = 2e9  # bytes per second


@dataclass(frozen=True)
class Hardware:
    """One device. Rates are per second."""

    memory: int  # bytes
    flops: dict[str, float]  # the most it can do, for each precision that it has
    bandwidth: float  # bytes, to and from its own memory
    node_link: float  # bytes that it can send to the others in its machine
    kernels: Kernels
    emulates_half: bool = False  # it multiplies half matrices on fp32 copies, as in chapter 3
    # The shares of `flops` that large matmuls reach, and that attention does. These are an A100's,
    # and stand in for those of cards with no published runs to fit them to.
    reach: float = 0.77
    attention_reach: float = 0.53


def _gpu(gib: float, bandwidth: int, link: int, **teraflops: float) -> Hardware:
    flops = {precision: rate * 1e12 for precision, rate in teraflops.items()}
    kernels: Kernels = "cuda" if "bf16" in flops else "old cuda"  # both came with capability 8.0
    return Hardware(int(gib * 2**30), flops, bandwidth * 1e9, link * 1e9, kernels)


# GiB of memory; GB/s of memory and of the link; TFLOP/s. These are the makers' peaks, for dense
# matmuls that add up in fp32. fp32 is without TF32, as in torch.
HARDWARE = {
    "t4": _gpu(15, 320, 16, fp32=8.1, fp16=65),  # error correction takes a sixteenth of its 16 GiB
    "l4": _gpu(22.5, 300, 32, fp32=30.3, fp16=121, bf16=121),  # and of this one's 24
    "rtx-4090": _gpu(24, 1008, 32, fp32=82.6, fp16=165, bf16=165),
    "v100-32gb": _gpu(32, 900, 150, fp32=15.7, fp16=125),
    "a100-40gb": _gpu(40, 1555, 300, fp32=19.5, fp16=312, bf16=312),
    "a100-80gb": _gpu(80, 2039, 300, fp32=19.5, fp16=312, bf16=312),
    "h100": replace(
        _gpu(80, 3350, 450, fp32=67, fp16=989, bf16=989), reach=0.59, attention_reach=0.33
    ),
}
# Round figures for one rank on a laptop. Its link is a socket to another process.
CPU = Hardware(16 * 2**30, {"fp32": 1e11, "fp16": 1e11, "bf16": 1e11}, 1e10, 1e9, "cpu")


def hardware_like(device: str, dtype: torch.dtype) -> Hardware:
    """Describe one of this machine's devices, with its true kernels but only typical speeds.

    The trainer uses the speeds only to rank the ways to do a step. If it measured them, the same
    command would not always make the same choice.
    """
    if device == "cpu":
        return replace(CPU, emulates_half=dtype != torch.float32 and not has_fast_matmul(dtype))
    return replace(HARDWARE["a100-80gb"], kernels=kernels_of(device))


def kernels_of(device: str) -> Kernels:
    if device.startswith("cuda"):
        return "cuda" if torch.cuda.get_device_capability(device) >= (8, 0) else "old cuda"
    return "mps" if device == "mps" else "cpu"


def cuda_has(dtype: torch.dtype, kernels: Kernels) -> bool:
    """Tell whether the device is a CUDA card with instructions for this type."""
    return kernels == "cuda" or (kernels == "old cuda" and dtype != torch.bfloat16)


class AttentionBytes(NamedTuple):
    """What one block's attention holds for backward."""

    saved: int  # with the input of the layer that follows it
    result: int | None  # the part that a fused kernel returns. None if there is no such kernel.


def attention_bytes(
    config: ModelConfig, sequences: int, dtype: torch.dtype, kernels: Kernels
) -> AttentionBytes:
    """Follow torch's choice of a kernel for this model, type and device."""
    size, length, heads = dtype.itemsize, config.context, config.heads
    kv_heads = getattr(config, "kv_heads", heads)
    head_width = getattr(config, "head_width", config.width // heads)
    tokens = sequences * length

    def fused(kv_heads: int, width: int = head_width, rows: int = length) -> AttentionBytes:
        log_sums = sequences * heads * rows * FP32  # one number in place of each row of weights
        result = tokens * heads * width * size + log_sums
        inputs = tokens * (heads + 2 * kv_heads) * width * size
        unpadded = tokens * heads * head_width * size if width != head_width else 0
        return AttentionBytes(inputs + result + unpadded, result)

    if kernels == "cpu" and not config.dropout:
        return fused(kv_heads)
    # FlashAttention pads a head to a multiple of 8. Not every card lets it train on wider heads.
    if kernels == "cuda" and size < FP32 and head_width <= 192:
        return fused(kv_heads, width=8 * math.ceil(head_width / 8))
    # The memory-efficient kernel reads 16 bytes at once, and pads the log-sums to a multiple of 32.
    # `llama.py` gives it a copy of the keys and values for each head.
    if cuda_has(dtype, kernels) and head_width * size % 16 == 0:
        return fused(heads, rows=32 * math.ceil(length / 32))

    # Otherwise torch writes attention out, in fp32, with keys and values for each head. On MPS it
    # always does, since the fused kernel there has no backward.
    weights = heads * length * (3 if config.dropout else 1)  # before dropout, its mask, and after
    vectors = heads * head_width
    return AttentionBytes(tokens * ((3 * vectors + weights) * FP32 + vectors * size), None)
