"""The fastest way to compute in half precision on this CPU.

Most CPUs need `emulate_tensor_cores`. A few have half-precision instructions, and their own matmuls
beat the emulation.
"""

from functools import cache

import torch

from minitrain.common.torch_internals import onednn_supports
from minitrain.precision.tensor_cores import MATMULS, emulate_tensor_cores


@cache
def has_fast_matmul(dtype: torch.dtype) -> bool:
    """Tell whether this CPU multiplies matrices of a half type in hardware.

    It goes by the processor's features. A timed trial could go either way, and the same command
    would then give different bits from one run to the next.
    """
    if not torch.backends.mkldnn.is_available():
        return False
    features = torch.cpu.get_capabilities()
    instructions = ["avx512_bf16", "amx_bf16"] if dtype == torch.bfloat16 else ["amx_fp16"]
    return any(features.get(name) for name in instructions) and onednn_supports(dtype)


def fastest_half_arithmetic(dtype: torch.dtype) -> emulate_tensor_cores:
    """Return the emulation of tensor cores, but leave matmuls to a CPU that is fast at them."""
    # Attention stays emulated: its fp32 kernel is faster, even on a CPU with bf16 instructions.
    return emulate_tensor_cores(leave=MATMULS if has_fast_matmul(dtype) else ())
