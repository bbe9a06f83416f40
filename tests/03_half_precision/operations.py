"""A small call of every operation in autocast's table.

Each takes `x`, which makes a floating-point tensor of a given shape with values in (0, 1), and
`index`, which holds the integers 0, 1 and 2.
"""

import torch
import torch.nn.functional as F


def multi_head_attention(x, index):
    inputs, weights = [x(4, 2, 6)] * 3, (x(18, 6), x(18), None, None, False, 0.0, x(6, 6), x(6))
    return F.multi_head_attention_forward(*inputs, 6, 2, *weights, need_weights=False)[0]


def with_shapes(function, *shapes, **options):
    return lambda x, index: function(*(x(*shape) for shape in shapes), **options)


M, B = (3, 3), (2, 3, 3)  # a matrix, and a batch of them

CALLS = {
    "matmul": lambda x, index: x(*B) @ x(*M),
    "linalg_matmul": with_shapes(torch.linalg.matmul, M, M),
    "linear": with_shapes(F.linear, B, M, (3,)),
    "mm": with_shapes(torch.mm, M, M),
    "bmm": lambda x, index: x(*B).bmm(x(*B)),
    "addmm": with_shapes(torch.addmm, M, M, M),
    "addbmm": with_shapes(torch.addbmm, M, B, B),
    "baddbmm": with_shapes(torch.baddbmm, B, B, B),
    "mv": with_shapes(torch.mv, M, (3,)),
    "addmv": with_shapes(torch.addmv, (3,), M, (3,)),
    "addr": with_shapes(torch.addr, M, (3,), (3,)),
    "einsum": lambda x, index: torch.einsum("ab,bc", x(*M), x(*M)),
    "prelu": with_shapes(F.prelu, M, (1,)),
    "scaled_dot_product_attention": with_shapes(F.scaled_dot_product_attention, *[(1, *B)] * 3),
    "multi_head_attention_forward": multi_head_attention,
    "cross_entropy": lambda x, index: F.cross_entropy(x(*M), index),
    "nll_loss": lambda x, index: F.nll_loss(x(*M), target=index),
    "kl_div": with_shapes(F.kl_div, M, M, reduction="sum"),
    "pow": lambda x, index: x(*M) ** 3,
    "__rpow__": lambda x, index: 3 ** x(*M),
    "__rdiv__": lambda x, index: 3 / x(*M),
    "softplus": with_shapes(F.softplus, M),
    "layer_norm": lambda x, index: F.layer_norm(x(*M), (3,), weight=x(3), bias=x(3)),
    "rms_norm": lambda x, index: F.rms_norm(x(*M), (3,), weight=x(3)),
    "linalg_vector_norm": with_shapes(torch.linalg.vector_norm, M),
    "group_norm": with_shapes(F.group_norm, B, num_groups=1),
    "cdist": with_shapes(torch.cdist, M, M),
    "cat": lambda x, index: torch.cat([x(*M), x(*M)]),
    "stack": lambda x, index: torch.stack([x(*M), x(*M)]),
    "index_copy": lambda x, index: x(*M).index_copy(0, index, x(*M)),
    "scatter_add": lambda x, index: x(3).scatter_add(0, index, x(3)),
    "addcdiv": with_shapes(torch.addcdiv, M, M, M),
    "addcmul": with_shapes(torch.addcmul, M, M, M),
    "atan2": with_shapes(torch.atan2, M, M),
    "dot": with_shapes(torch.dot, (3,), (3,)),
    "tensordot": with_shapes(torch.tensordot, M, M),
}
for rank in (1, 2, 3):
    for name in (f"conv{rank}d", f"conv_transpose{rank}d"):
        CALLS[name] = with_shapes(getattr(F, name), *[(2,) * (rank + 2)] * 2, (2,))
for name in ("mse", "l1", "smooth_l1", "huber"):
    CALLS[f"{name}_loss"] = with_shapes(getattr(F, f"{name}_loss"), M, M)
for name in ("binary_cross_entropy", "binary_cross_entropy_with_logits"):
    CALLS[name] = with_shapes(getattr(F, name), M, M)
for name in ("cumsum", "cumprod", "logsumexp", "softmax", "log_softmax"):
    CALLS[name] = with_shapes(getattr(torch, name), M, dim=0)
for name in (
    *("exp", "expm1", "log", "log1p", "log2", "log10", "cosh", "sinh", "tan"),
    *("square", "reciprocal", "rsqrt", "sum", "prod", "norm"),
):
    CALLS[name] = with_shapes(getattr(torch, name), M)
