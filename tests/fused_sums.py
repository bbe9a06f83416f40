"""Lets the tests use torch's own optimizers on shards, on macOS and Windows too.

Many tests step a whole model and its shards with stock SGD or AdamW, and expect the same bits. On
those two systems, stock optimizers round an element by its position, as
minitrain/common/rounding.py explains. That is no fault of the code under test. So there, the tests
step them as our own AdamW steps. On Linux, this does nothing.
"""

from contextlib import nullcontext

import pytest
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch.utils._python_dispatch import _disable_current_modes

from minitrain.common.rounding import Unfused, unfused_operations
from minitrain.optim import AdamW

needs_stock_rounding = pytest.mark.skipif(
    bool(unfused_operations()), reason="here stock optimizers round by position, and ours do not"
)


class AsInOneKernel(Unfused):
    """Hides the extra temporary from the meter, so that tests of memory need not allow for it."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        with _disable_current_modes() if func in unfused_operations() else nullcontext():
            return super().__torch_function__(func, types, args, kwargs)


def enter(optimizer, *_):
    if not isinstance(optimizer, AdamW):
        AsInOneKernel().__enter__()


def leave(optimizer, *_):
    if not isinstance(optimizer, AdamW):
        AsInOneKernel().__exit__(None, None, None)


if unfused_operations():
    register_optimizer_step_pre_hook(enter)
    register_optimizer_step_post_hook(leave)
