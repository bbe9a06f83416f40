"""Making a user's hooks on a parameter, and `backward(inputs=...)`, work on a shard.

A unit writes its shards' `.grad` itself, and gives autograd None for them. Autograd still calls
each shard's hooks then, though there is nothing for them to see. So each kind gets a wrapper:

    register_hook                         we call it, on this rank's full gradient
    register_post_accumulate_grad_hook    autograd calls it, and it first waits for the reduction
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torch import Tensor

from minitrain.common.torch_internals import (
    gradient_hooks,
    post_accumulate_hooks,
    will_engine_execute_node,
)


def have_gradient_hooks(shards: Sequence[Tensor]) -> bool:
    return any(map(gradient_hooks, shards))


def have_post_accumulate_hooks(shards: Sequence[Tensor]) -> bool:
    return any(map(post_accumulate_hooks, shards))


def is_wanted(shard: Tensor, accumulator: Any) -> bool:
    """Say whether this backward pass is for `shard`, whose node in the graph is `accumulator`."""
    if accumulator is None or not shard.requires_grad:  # frozen in forward, or since
        return False
    try:
        return will_engine_execute_node(accumulator)
    except RuntimeError:
        raise RuntimeError(
            "torch.autograd.grad cannot return the gradient of a shard: call backward(inputs=...), "
            "and read `.grad`"
        ) from None


def run_gradient_hooks(shard: Tensor, gradient: Tensor | None) -> Tensor | None:
    """Pass a full gradient through the hooks that `shard.register_hook` was given."""
    hooks = gradient_hooks(shard)
    _make_conditional(hooks, lambda given: given is not None)
    for hook in list(hooks.values()):
        if (replacement := hook(gradient)) is not None:
            gradient = replacement
    return gradient


def delay_post_accumulate_hooks(shard: Tensor, await_gradient: Callable[[Tensor], bool]) -> None:
    """Make these hooks call `await_gradient` first, and run only if it says that there is one."""
    _make_conditional(post_accumulate_hooks(shard), await_gradient)


def _make_conditional(hooks: dict[int, Any], condition: Callable[[Any], bool]) -> None:
    for key, hook in list(hooks.items()):
        if getattr(hook, "func", None) is not _call_if:
            hooks[key] = partial(_call_if, condition, hook)  # its handle removes it by this key


def _call_if(condition: Callable[[Any], bool], hook: Callable[[Any], Any], tensor: Any) -> Any:
    return hook(tensor) if condition(tensor) else None
