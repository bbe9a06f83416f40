"""A GPU's product of half matrices with an fp32 result, which torch lacks on a CPU."""

from contextlib import contextmanager
from unittest.mock import patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from minitrain import chunked_loss


class MixedMatmul(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op is not torch.ops.aten.addmm.dtype_out:
            return op(*args, **(kwargs or {}))
        total, a, b, dtype = args
        is_mixed = a.dtype == b.dtype != dtype == total.dtype == torch.float32
        assert is_mixed, f"a GPU cannot multiply {a.dtype} by {b.dtype} into {total.dtype}"
        return torch.addmm(total, a.float(), b.float(), **kwargs)


@contextmanager
def as_on_a_gpu():
    with patch.object(chunked_loss, "has_mixed_matmul", return_value=True), MixedMatmul():
        yield
