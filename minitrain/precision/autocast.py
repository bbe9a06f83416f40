"""Autocast: the weights stay fp32, and each operation gets its inputs in the type that suits it.

Matmuls are fast and safe in half precision. Long sums, losses and steep functions are not. A table
says which is which, and a function mode casts the inputs of each call before autograd sees it.

Micikevicius et al., Mixed Precision Training: https://arxiv.org/abs/1710.03740
"""

import threading
from collections.abc import Callable
from enum import Enum
from functools import cache, reduce
from inspect import isfunction
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from minitrain.common.nested import map_tensors, tensors_in
from minitrain.precision.tensor_cores import HALF_DTYPES


class Rule(Enum):
    """The type that an operation's inputs are cast to."""

    HALF = "half precision"
    FP32 = "fp32"
    WIDEST = "the widest type among the inputs"


# Nearly all of a model's arithmetic. Tensor cores make it fast, and sum it in fp32 anyway.
MATMULS = """
    linear matmul linalg_matmul mm bmm addmm addbmm baddbmm prelu
    conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d
    scaled_dot_product_attention multi_head_attention_forward
"""
MORE_MATMULS = "mv addmv addr einsum"

# A loss sums over the whole batch and is then multiplied by the loss scale: too large for fp16.
LOSSES = """
    cross_entropy nll_loss mse_loss l1_loss smooth_l1_loss huber_loss kl_div
    binary_cross_entropy_with_logits
"""

# Steep: they magnify an error, or leave fp16's range, as exp(12) and 256 squared do.
STEEP = """
    exp expm1 log log1p log2 log10 softplus cosh sinh tan
    pow __rpow__ square reciprocal __rdiv__ rsqrt
"""

# They add up many numbers.
SUMS = """
    sum cumsum cumprod logsumexp softmax log_softmax
    norm linalg_vector_norm layer_norm group_norm rms_norm
"""


def _rows(rule: Rule, *groups: str) -> dict[str, Rule]:
    return {name: rule for group in groups for name in group.split()}


# The rule for each operation, by its name. A name covers the functions in `torch` and
# `torch.nn.functional`, the method and the operator. Any other operation gets its inputs uncast.
TABLE = {
    "cpu": {
        **_rows(Rule.HALF, MATMULS),
        **_rows(Rule.FP32, LOSSES, "prod cdist binary_cross_entropy"),
        **_rows(Rule.WIDEST, "cat stack index_copy"),
    },
    "cuda": {
        **_rows(Rule.HALF, MATMULS, MORE_MATMULS),
        **_rows(Rule.FP32, LOSSES, STEEP, SUMS, "prod cdist"),
        **_rows(Rule.WIDEST, "addcdiv addcmul atan2 dot tensordot scatter_add"),
    },
}

_thread = threading.local()  # has a mark for each device type on which a call has been cast already


class autocast(TorchFunctionMode):
    """Inside this context, cast the inputs of the table's operations, as `torch.autocast` does.

    Put it around forward only: autograd records the casts, and backward undoes them by itself.
    Of nested contexts the innermost decides, so `enabled=False` turns the casts off inside it.
    """

    def __init__(
        self, device_type: str, dtype: torch.dtype | None = None, enabled: bool = True
    ) -> None:
        if device_type not in TABLE:
            raise ValueError(f"device_type must be one of {list(TABLE)}, not {device_type!r}")
        if dtype not in (None, *HALF_DTYPES):
            raise ValueError(f"dtype must be torch.float16 or torch.bfloat16, not {dtype}")
        self.device_type, self.enabled = device_type, enabled
        self.dtype = dtype or (torch.bfloat16 if device_type == "cpu" else torch.float16)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        rule = TABLE[self.device_type].get(func.__name__)
        if rule is None or kwargs.get("out") is not None or self.device_type in vars(_thread):
            return func(*args, **kwargs)
        if self.enabled:
            args, kwargs = self._cast(func, (args, kwargs), rule)

        # `func` passes through any outer autocast next. This flag tells it not to cast again.
        setattr(_thread, self.device_type, "decided")
        try:
            return func(*args, **kwargs)
        finally:
            delattr(_thread, self.device_type)

    def _cast(self, func: Callable[..., Any], inputs: Any, rule: Rule) -> Any:
        if rule is Rule.WIDEST:
            present = (x.dtype for x in tensors_in(inputs) if self._may_cast(x))
            dtype = reduce(torch.promote_types, present, self.dtype)
        else:
            dtype = self.dtype if rule is Rule.HALF else torch.float32

        def cast(tensor: Tensor) -> Tensor:
            return tensor.to(dtype) if self._may_cast(tensor) else tensor

        # torch's attention, a Python function, tests `query is key`. With the cache, a tensor that
        # is passed twice is cast once, so that the test still holds.
        return map_tensors(cache(cast) if isfunction(func) else cast, inputs)

    def _may_cast(self, tensor: Tensor) -> bool:
        # float64 is never a default, so it was chosen on purpose: leave it alone.
        floating = tensor.dtype in (torch.float32, *HALF_DTYPES)
        return floating and tensor.device.type == self.device_type
