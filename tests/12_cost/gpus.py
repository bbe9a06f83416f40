"""Attention as other devices run it, on CPU tensors.

The choice of a kernel follows torch 2.13's `sdp_utils.cpp`. A fused kernel is torch's own
operation, so autograd saves what it would on a GPU. Its results are zeros of the right shapes.
"""

from contextlib import contextmanager
from functools import partial
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from minitrain import llama

FLASH = torch.ops.aten._scaled_dot_product_flash_attention
EFFICIENT = torch.ops.aten._scaled_dot_product_efficient_attention
STOCK = F.scaled_dot_product_attention


def takes_flash(kernels, query):
    return kernels == "cuda" and query.dtype != torch.float32


def attention(kernels, query, key, value, dropout_p=0.0, is_causal=False, enable_gqa=False):
    width = query.shape[-1]
    if takes_flash(kernels, query):
        padded = (F.pad(x, (0, -width % 8)) if width % 8 else x for x in (query, key, value))
        return FLASH(*padded, dropout_p, is_causal)[0][..., :width]
    lacks_the_type = kernels == "mps" or (kernels == "old cuda" and query.dtype == torch.bfloat16)
    if not lacks_the_type and key.shape == query.shape and width * query.itemsize % 16 == 0:
        return EFFICIENT(query, key, value, None, True, dropout_p, is_causal)[0]
    with sdpa_kernel(SDPBackend.MATH):
        return STOCK(query, key, value, None, dropout_p, is_causal, enable_gqa=enable_gqa)


def zeros_from(kernel, *args):
    """The attention and the log-sums come first. The rest, a few bytes of seeds, is left empty."""
    results = kernel(*(x.to("meta") if torch.is_tensor(x) else x for x in args))
    large = [torch.zeros_like(x, device="cpu") for x in results[:2]]
    return *large, *(x if isinstance(x, int) else torch.empty(0) for x in results[2:])


@contextmanager
def as_on(kernels):
    library = torch.library.Library("aten", "IMPL")
    for kernel in FLASH, EFFICIENT:
        library.impl(kernel.default, partial(zeros_from, kernel), "CPU")
    try:
        with (
            patch.object(torch.Tensor, "is_cuda", kernels != "mps"),
            patch.object(llama, "can_use_flash_attention", lambda p: takes_flash(kernels, p.query)),
            patch.object(F, "scaled_dot_product_attention", partial(attention, kernels)),
        ):
            yield
    finally:
        library._destroy()
