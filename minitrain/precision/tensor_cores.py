"""Half-precision arithmetic as a GPU's tensor cores do it, on a CPU.

A tensor core takes half inputs, multiplies and adds in fp32, and rounds once at the end. Most CPUs
have no such unit, so their half matmuls are very slow, and a few of torch's CPU kernels keep their
running sums in half, where 256 + 1 can be 256. Widening the inputs mends both.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from minitrain.common.torch_internals import (
    CPU_ATTENTION,
    CPU_ATTENTION_BACKWARD,
    TorchDispatchMode,
)

aten = torch.ops.aten

HALF_DTYPES = (torch.float16, torch.bfloat16)
FUSED_ATTENTION = CPU_ATTENTION

MATMULS = {aten.mm, aten.addmm, aten.bmm, aten.baddbmm}

WIDENED = {
    # Slow in half.
    *MATMULS,
    aten.mv,
    aten.addmv,
    aten.dot,
    aten.convolution,
    aten.convolution_backward,
    FUSED_ATTENTION,
    CPU_ATTENTION_BACKWARD,
    # Usually torch breaks these up into the ones above, but not under `torch.inference_mode`.
    aten.linear,
    aten.matmul,
    aten.scaled_dot_product_attention,
    # Wrong in half: these sum over every token of the batch.
    aten.native_layer_norm_backward,
    aten.embedding_dense_backward,
}


class emulate_tensor_cores(TorchDispatchMode):
    """Inside this context, half-precision matmuls on the CPU are accumulated in fp32.

    Put it around both forward and backward. It works below autograd, so the tensors that are saved
    for backward stay half. Tensors on other devices are left alone, as are the operations in
    `leave`.
    """

    changes_results = True  # tells chapter 6's recomputation to turn this mode on again

    def __init__(self, leave: Iterable[Any] = ()) -> None:
        super().__init__()
        self.widened = WIDENED.difference(leave)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        half = _half_dtype(op, args) if op.overloadpacket in self.widened else None
        if half is None or "out" in kwargs:
            return op(*args, **kwargs)

        result = op(
            *(_cast(arg, half, torch.float32) for arg in args),
            **{name: _cast(arg, half, torch.float32) for name, arg in kwargs.items()},
        )
        if isinstance(result, Tensor):
            return result.to(half)
        if op.overloadpacket is FUSED_ATTENTION:
            output, log_sum_exp = result  # the softmax's denominators are always kept in fp32
            return output.to(half), log_sum_exp
        # What is left is a backward kernel's gradients. Autograd itself rounds each to its type.
        return result


def _half_dtype(op: Any, args: tuple[Any, ...]) -> torch.dtype | None:
    """Return the half type of an operation's inputs, if they have one and are on the CPU."""
    first = args[0]
    if not (first.is_cpu and first.dtype in HALF_DTYPES):
        return None
    # Leave a matmul of mixed types to torch, which reports the mistake. Backward kernels are the
    # exception: they get fp32 statistics from forward, such as a layer norm's mean.
    mixed = any(isinstance(arg, Tensor) and arg.dtype != first.dtype for arg in args)
    return None if mixed and "backward" not in op.__name__ else first.dtype


def _cast(value: Any, source: torch.dtype, target: torch.dtype) -> Any:
    return value.to(target) if isinstance(value, Tensor) and value.dtype == source else value
