"""Making AdamW round an element the same way wherever it lies in a tensor.

A CPU kernel takes several elements at a time, and has a plain loop for the few that are left over.
A compiler may fuse a multiplication and an addition, which then round once and not twice, in one
of those loops only. The end of a shard would then get other bits than it has inside the whole
tensor. torch's builds have this fault in `lerp` and `add` on Windows, and in `addcmul` on macOS.

Where a probe finds the fault, our optimizers multiply and add in two operations, which nothing can
fuse. Their last bits then differ from those of torch's own optimizers. On Linux, nothing changes.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

Operation = Callable[..., Any]


def same_rounding_everywhere() -> AbstractContextManager[Any]:
    """Return a context for an optimizer's step, in which position does not affect rounding."""
    return Unfused() if unfused_operations() else nullcontext()


class Unfused(TorchFunctionMode):
    """Runs the unfused form of each operation that has the fault."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if unfused := unfused_operations().get(func):
            first = args[0] if isinstance(args[0], Tensor) else args[0][0]
            # Half types are left to torch, which keeps their intermediate results in fp32.
            if first.is_cpu and first.dtype in (torch.float32, torch.float64):
                func = unfused
        return func(*args, **(kwargs or {}))


@cache
def unfused_operations() -> dict[Operation, Operation]:
    """Map each operation that has the fault on this machine to its unfused form."""
    found: dict[Operation, Operation] = {}
    if depends_on_position(lambda a, b: a.lerp_(b, 0.1)):
        found[Tensor.lerp_] = _lerp_
        found[Tensor.lerp] = lambda start, end, weight: _lerp_(start.clone(), end, weight)
        found[torch._foreach_lerp_] = partial(_one_by_one, _lerp_)
    if depends_on_position(lambda a, b: a.addcmul_(b, b, value=0.1)):
        found[Tensor.addcmul_] = _addcmul_
        found[torch._foreach_addcmul_] = partial(_one_by_one, _addcmul_)
    if depends_on_position(lambda a, b: a.add_(b, alpha=0.1)):
        found[Tensor.add_] = _add_  # the AdamW that a learner writes for chapter 1 may use it
    return found


def depends_on_position(operation: Callable[[Tensor, Tensor], Tensor]) -> bool:
    """Compare a long row with the same numbers spaced out, which all go through the plain loop."""
    pairs = torch.arange(512, dtype=torch.float32, device="cpu").sin().view(-1, 2)
    in_a_row = operation(*pairs.T.contiguous())
    return not torch.equal(in_a_row, operation(*pairs.unbind(1)))


def _lerp_(start: Tensor, end: Tensor, weight: float) -> Tensor:
    if abs(weight) < 0.5:  # from the nearer end, as torch does, so that both ends are exact
        return start.add_((end - start).mul_(weight))
    return torch.sub(end, (end - start).mul_(1 - weight), out=start)


def _addcmul_(total: Tensor, a: Tensor, b: Tensor, value: float = 1) -> Tensor:
    return total.add_((a * value).mul_(b))


def _add_(total: Tensor, other: Tensor | float, alpha: float = 1) -> Tensor:
    return total.add_(other if alpha == 1 else other * alpha)


def _one_by_one(operation: Operation, *args: Any, **kwargs: Any) -> None:
    """Do what a `_foreach` operation does, whose arguments are lists of tensors, and numbers."""
    for i in range(len(args[0])):
        operation(*(x[i] if isinstance(x, list | tuple) else x for x in args), **kwargs)


unfused_operations()  # probe now, so that no meter takes the probe for a part of the first step
