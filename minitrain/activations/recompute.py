"""Gradient checkpointing: drop what autograd saves, and recompute it when backward asks.

Autograd passes every tensor that it saves through a *pack* hook, and gets it back through an
*unpack* hook. Our pack hook keeps a number in place of the tensor. The first unpack runs the
function again, and the n-th tensor saved in that second run stands in for the n-th of the first.
"""

from collections.abc import Callable, Iterable
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from minitrain.activations.arguments import SavedArguments
from minitrain.activations.conditions import Conditions
from minitrain.activations.guard import Guard, refuse_inner_backward
from minitrain.activations.keep import KeptResults, operations_named
from minitrain.activations.module_state import ModuleState
from minitrain.activations.uncompiled import never_compiled

P = ParamSpec("P")
T = TypeVar("T")


def recompute(fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
    """Return `fn(*args, **kwargs)`, keeping only the arguments for backward.

    The gradients are those of the plain call, bit for bit. `fn` runs a second time during backward,
    with its random numbers, autocast, modules, arguments and variables as they were.
    """
    return Recompute()(fn, *args, **kwargs)


class Recompute:
    """`recompute` with options: call it as `Recompute(...)(fn, *args, **kwargs)`.

    `keep` names operations whose results are stored instead of computed again: "attention",
    "matmul", "convolution", or any such as `torch.ops.aten.gelu`. With `check`, the second run must
    save the very same values as the first, which is slow.
    """

    def __init__(self, keep: Iterable[Any] = (), check: bool = False) -> None:
        self.keep, self.check = operations_named(keep), check

    @never_compiled
    def __call__(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        if not torch.is_grad_enabled():
            return fn(*args, **kwargs)
        return _Region(fn, self).run(args, kwargs)


class _Region:
    """One call of `recompute`. Only the graph's hooks refer to it, so it dies with the graph."""

    def __init__(self, fn: Callable[..., Any], options: Recompute) -> None:
        self.fn = fn
        self.dropped = 0  # how many tensors the first run saved
        self.recomputed: dict[int, Tensor] = {}
        self.conditions, self.modules = Conditions(), ModuleState(fn)
        self.kept, self.guard = KeptResults(options.keep), Guard(options.check)

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self.arguments = SavedArguments(args, kwargs)
        with (
            self.guard.watching(allowed=self.modules.changed),
            self.modules.recording(self.arguments.outline),
            self.kept.recording(),
            saved_tensors_hooks(self.pack, self.unpack),
        ):
            result = self.fn(*args, **kwargs)
        self.kept.trim(result)
        self.guard.note_parameters(self.modules.parameters())
        return result

    def pack(self, tensor: Tensor) -> int:
        self.guard.note(tensor)
        self.kept.mark_needed()
        self.dropped += 1
        return self.dropped - 1

    def unpack(self, index: int) -> Tensor:
        if index not in self.recomputed:
            self.run_again()
        self.guard.check_unchanged(index, self.recomputed[index])
        return self.recomputed.pop(index)  # popped, so that it is freed as soon as it is used

    @never_compiled
    def run_again(self) -> None:
        self.guard.check_nothing_changed()
        args, kwargs = self.arguments.load()
        found: list[Tensor] = []

        def collect(tensor: Tensor) -> None:
            self.guard.compare(len(found), tensor)
            self.kept.check_in_step(len(found))
            found.append(tensor.detach())
            if len(found) == self.dropped:
                self.guard.stop_second_run()

        with (
            self.conditions.restored(),
            self.modules.restored(),
            self.kept.replaying(),
            torch.inference_mode(False),
            torch.enable_grad(),
            self.guard.watching_again(),
            saved_tensors_hooks(collect, refuse_inner_backward),
        ):
            self.fn(*args, **kwargs)
        self.guard.check_complete(found)
        self.recomputed = dict(enumerate(found))
        # The second run's graph refers to this list through `collect`, and `fn` may have kept that
        # graph. Empty the list, so that each tensor can still be freed once it is used.
        found.clear()
