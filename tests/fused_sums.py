"""Lets the tests use torch's own optimizers on shards, on macOS and Windows too.

Many tests step a whole model and its shards with stock SGD or AdamW, and expect the same bits. On
those two systems, stock optimizers round an element by its position (see minitrain/rounding.py),
which is no fault of the code under test. So there, the tests step them as our own AdamW steps.
On Linux, this does nothing.
"""

import pytest
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from minitrain.optim import AdamW
from minitrain.rounding import Unfused, unfused_operations

needs_stock_rounding = pytest.mark.skipif(
    bool(unfused_operations()), reason="here torch's AdamW rounds by position, and ours does not"
)


def enter(optimizer, *_):
    if not isinstance(optimizer, AdamW):
        Unfused().__enter__()


def leave(optimizer, *_):
    if not isinstance(optimizer, AdamW):
        Unfused().__exit__(None, None, None)


if unfused_operations():
    register_optimizer_step_pre_hook(enter)
    register_optimizer_step_post_hook(leave)
