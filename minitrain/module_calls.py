"""Learning which modules some code uses, by listening to all of them."""

import warnings
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache
from typing import Any

import torch
from torch import nn

from minitrain.rank_state import on_this_rank
from minitrain.torch_internals import GLOBAL_PRE_HOOKS, is_compiled

# All listeners share one hook under one key, or compiled code would be compiled again for each.
_KEY = -1
_listeners: dict[object, Callable[[nn.Module], None]] = {}


def before_each_module(listener: Callable[[nn.Module], None]) -> ExitStack:
    """Give `listener` each module that is about to run, until the result is closed or exited."""
    _silence_compile_warning()
    token, stack = object(), ExitStack()
    _listeners[token], GLOBAL_PRE_HOOKS[_KEY] = on_this_rank(listener), _tell_listeners
    stack.callback(_remove, token)
    return stack


def _remove(token: object) -> None:
    del _listeners[token]
    if not _listeners:
        GLOBAL_PRE_HOOKS.pop(_KEY, None)


def _tell_listeners(module: nn.Module, _: Any) -> None:
    # Listeners must not be compiled into the model, so a compiled one reports all its parts.
    if not torch.compiler.is_compiling():
        for listener in list(_listeners.values()):
            for part in module.modules() if is_compiled(module) else (module,):
                listener(part)


@cache
def _silence_compile_warning() -> None:
    """torch warns that a hook like ours also sees the compiled wrapper, which is what we want."""
    warnings.filterwarnings("ignore", r"Using `torch.compile\(module\)` when there are global")
