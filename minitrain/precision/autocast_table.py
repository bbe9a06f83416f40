"""Which type each operation runs in under autocast. Any other runs in the type of its inputs.

A name covers the functions in `torch` and `torch.nn.functional`, the method and the operator.
"""

from enum import Enum


class Rule(Enum):
    HALF = "half precision"
    FP32 = "fp32"
    WIDEST = "the widest type among the inputs"


# Nearly all of a model's arithmetic. Tensor cores make it fast, and sum it in fp32 anyway.
PRODUCTS = """
    linear matmul linalg_matmul mm bmm addmm addbmm baddbmm prelu
    conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d
    scaled_dot_product_attention multi_head_attention_forward
"""
MORE_PRODUCTS = "mv addmv addr einsum"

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


TABLE = {
    "cpu": {
        **_rows(Rule.HALF, PRODUCTS),
        **_rows(Rule.FP32, LOSSES, "prod cdist binary_cross_entropy"),
        **_rows(Rule.WIDEST, "cat stack index_copy"),
    },
    "cuda": {
        **_rows(Rule.HALF, PRODUCTS, MORE_PRODUCTS),
        **_rows(Rule.FP32, LOSSES, STEEP, SUMS, "prod cdist"),
        **_rows(Rule.WIDEST, "addcdiv addcmul atan2 dot tensordot scatter_add"),
    },
}
