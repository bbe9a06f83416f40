"""Gradient checkpointing: drop what autograd saves, and recompute it when backward asks.

Autograd passes every tensor that it saves through a *pack* hook, and gets it back through an
*unpack* hook. Our pack hook keeps a number in place of the tensor. The first unpack runs the
function again, and the n-th tensor saved in that second run stands in for the n-th of the first.

Backward walks the first run's graph, so the gradients are right if the two runs save the same
values. replay.py sets the second run up so that they do, and fingerprint.py checks that they did.

Chen et al., Training Deep Nets with Sublinear Memory Cost: https://arxiv.org/abs/1604.06174
"""

import copy
import sys
import weakref
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import wraps
from typing import Any, NamedTuple, ParamSpec, TypeVar, cast

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.overrides import TorchFunctionMode

from minitrain.activations.fingerprint import Fingerprint, differing, fingerprint, is_workspace
from minitrain.activations.keep import KeptResults, operations_named
from minitrain.activations.replay import Conditions, ModuleState
from minitrain.common.nested import map_tensors, tensors_in
from minitrain.common.torch_internals import (
    base_of,
    current_autograd_node,
    disable_compiler,
    version_of,
)

P = ParamSpec("P")
T = TypeVar("T")
Function = TypeVar("Function", bound=Callable[..., Any])

# The names of the autograd nodes of matmuls and convolutions start with these.
MATMUL_NODES = ("Mm", "Addmm", "Bmm", "Baddbmm", "Convolution")

REMEDY = """\
The function must do the same in both runs. Look for what has changed since forward:
- A variable, an attribute, an array, an iterator or a generator of your own: work the value out \
before the call, and pass it in as an argument.
- A cache or a list that the function adds to: turn it off, or add to it outside the function.
- A weight that was changed, frozen or unfrozen: wait until after backward.
- The buffers of a module that it runs without calling it, or in compiled code: give recompute \
that module.
- A result that varies by itself: use torch.use_deterministic_algorithms(True), and torch.zeros \
for torch.empty, or name the operation in Recompute(keep=...)."""


def recompute(fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
    """Return `fn(*args, **kwargs)`, keeping only the arguments for backward.

    `fn` runs a second time during backward, with the same random numbers, autocast and buffers.
    The gradients are those of the plain call, bit for bit. If the second run computes other
    values than the first, backward raises an error.
    """
    return Recompute()(fn, *args, **kwargs)


def _never_compiled(fn: Function) -> Function:
    """Keep `torch.compile` out of `fn`, or it could compile one of the two runs and not the other.

    This is `torch.compiler.disable`, except that it never imports the compiler, which is slow.
    """
    disabled = disable_compiler(fn)

    @wraps(fn)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return (disabled if "torch._dynamo" in sys.modules else fn)(*args, **kwargs)

    return cast(Function, wrapper)


class Recompute:
    """`recompute` with options: call it as `Recompute(...)(fn, *args, **kwargs)`.

    `keep` names operations whose results are stored instead of computed again: "attention",
    "matmul", "convolution", or any such as `torch.ops.aten.gelu`. With `check`, the two runs are
    compared by a checksum of every byte that they save, and not by a quick fingerprint. It is slow.
    """

    def __init__(self, keep: Iterable[Any] = (), check: bool = False) -> None:
        self.keep, self.check = operations_named(keep), check

    @_never_compiled
    def __call__(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        if not torch.is_grad_enabled():
            return fn(*args, **kwargs)
        return _Region(fn, self).run(args, kwargs)


class _Saved(NamedTuple):
    """What we note about a tensor at the moment when autograd saves it."""

    fingerprint: Fingerprint
    base: weakref.ref[Tensor]  # the tensor itself, or the one that it is a view of
    version: int  # a counter that each change in place raises
    weight: Tensor | None  # the tensor, if it is a parameter or a view of one

    def was_changed(self, tensor: Tensor | None) -> bool:
        return tensor is not None and version_of(tensor) != self.version


class _AllTensorsBack(BaseException):
    """Ends the second run early. An `except Exception` in the function does not catch it."""


class _Region:
    """One call of `recompute`. Only the graph's hooks refer to it, so it dies with the graph."""

    def __init__(self, fn: Callable[..., Any], options: Recompute) -> None:
        self.fn, self.check = fn, options.check
        self.conditions, self.modules = Conditions(), ModuleState(fn)
        self.kept = KeptResults(options.keep)
        self.first: list[_Saved] = []  # what the first run saved
        self.second: list[_Saved] = []  # and what the second did
        self.collected: list[Tensor] = []  # the second run's tensors, while it lasts
        self.recomputed: dict[int, Tensor] = {}  # and from then until they are used
        self.different: set[int] = set()  # the numbers of those that have other values
        self.stop_early = False

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self.arguments = _SavedArguments(*_with_own_caches(args, kwargs))
        with (
            self.modules.recording(),
            self.kept.recording(),
            saved_tensors_hooks(self.pack, self.unpack),
        ):
            result = self.fn(*args, **kwargs)
        self.kept.trim(result)
        return result

    def note(self, tensor: Tensor) -> _Saved:
        # A weight is alive anyway, so we keep it, as autograd would. Backward then gets the first
        # run's, and its values need no comparing.
        base = base_of(tensor)
        weight = tensor if isinstance(base, nn.Parameter) and not self.check else None
        summary = fingerprint(tensor, every_byte=self.check, values=weight is None)
        return _Saved(summary, weakref.ref(base), version_of(tensor), weight)

    @_never_compiled
    def pack(self, tensor: Tensor) -> int:
        self.first.append(self.note(tensor))
        self.kept.mark_needed()
        return len(self.first) - 1

    @_never_compiled
    def unpack(self, number: int) -> Tensor:
        node = current_autograd_node()  # the step of backward that asks for the tensor
        operation = "" if node is None else node.name()
        first = self.first[number]
        if number not in self.recomputed:
            # A matmul saves its two inputs before it computes. So if it was the last to save, the
            # second run can skip it. Other operations must finish: a few, such as RReLU, save a
            # tensor first and fill it afterwards.
            self.stop_early = operation.startswith(MATMUL_NODES) and number >= len(self.first) - 2
            self.run_again()
        tensor = self.recomputed.pop(number)  # popped, so that it is freed as soon as it is used

        # Hooks switch off autograd's own check for changes in place, so we must make it.
        if first.was_changed(first.base()) or self.second[number].was_changed(tensor):
            raise RuntimeError(
                f"recompute: a tensor that backward needs, {first.fingerprint}, was modified by an "
                "inplace operation. Change a clone of it, or wait until after backward."
            )
        if number in self.different and not is_workspace(first.fingerprint, operation):
            raise _went_differently(f"saved other values in {first.fingerprint}, for {operation}")
        return tensor if first.weight is None else first.weight

    def run_again(self) -> None:
        args, kwargs = _with_own_caches(*self.arguments.load())
        self.second, self.collected, self.recomputed = [], [], {}
        with (
            self.conditions.restored(),
            self.modules.restored(),
            self.kept.replaying(),
            torch.inference_mode(False),
            torch.enable_grad(),
            saved_tensors_hooks(self.collect, _refuse_backward),
            suppress(_AllTensorsBack),
        ):
            try:
                self.fn(*args, **kwargs)
            except Exception as error:
                error.add_note(f"This happened when recompute ran a function again. {REMEDY}")
                raise
        self.compare_runs()
        self.recomputed, self.collected = dict(enumerate(self.collected)), []

    @_never_compiled
    def collect(self, tensor: Tensor) -> None:
        """The pack hook of the second run."""
        self.second.append(self.note(tensor))
        self.collected.append(tensor.detach())  # we want the values, and not this run's graph
        if self.stop_early and len(self.second) == len(self.first):
            raise _AllTensorsBack

    def compare_runs(self) -> None:
        """Refuse other shapes at once. Other values matter only if backward comes to use them."""
        first, second = ([saved.fingerprint for saved in run] for run in (self.first, self.second))
        if len(second) != len(first):
            raise _went_differently(f"saved {len(second)} tensors in place of {len(first)}")
        for old, new in zip(first, second, strict=True):
            if (new.dtype, new.shape) != (old.dtype, old.shape):
                raise _went_differently(f"saved {new} in place of {old}")
        self.different = differing(first, second)


def _went_differently(how: str) -> RuntimeError:
    return RuntimeError(f"recompute ran the function again, and it {how}. {REMEDY}")


def _refuse_backward(_: None) -> Tensor:
    raise RuntimeError(
        "backward cannot go through recompute's second run. The function must not run a backward "
        "pass of its own, and must return what the loss needs, rather than add it to a list."
    )


def _with_own_caches(args: Any, kwargs: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Copy each key-value cache of `transformers` among the arguments, but not its tensors.

    Its models give their blocks one by default, and each block adds to it. The second run needs
    the cache as the first run found it, and must not add to the caller's again.
    """

    def own(value: Any) -> Any:
        if not hasattr(type(value), "get_seq_length"):
            return value
        with _SharingTensors():
            return copy.deepcopy(value)

    return tuple(map(own, args)), {name: own(value) for name, value in kwargs.items()}


class _SharingTensors(TorchFunctionMode):
    """Inside this, the deep copy of a tensor is the tensor itself."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return args[0] if func is Tensor.__deepcopy__ else func(*args, **(kwargs or {}))


class _SavedArguments:
    """Arguments whose tensors are saved through autograd, like any others.

    Holding them directly would hide them from an enclosing `recompute`, which could then not
    drop them. This way, nesting saves memory, and autograd notices a change in place.
    """

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        tensors = {id(x): x for x in tensors_in((args, kwargs)) if not x.is_inference()}
        # `outline` is the arguments with an empty placeholder for each tensor. `load` swaps back.
        self.placeholders = {key: torch.empty(0) for key in tensors}
        self.outline = map_tensors(lambda x: self.placeholders.get(id(x), x), (args, kwargs))
        self.holder = _Hold.apply(torch.empty(0, requires_grad=True), *tensors.values())

    def load(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        saved = self.holder.grad_fn.saved_tensors
        tensors = dict(zip(map(id, self.placeholders.values()), saved, strict=True))
        return map_tensors(lambda x: tensors.get(id(x), x), self.outline)


class _Hold(torch.autograd.Function):
    """An autograd node that computes nothing, and only saves its inputs.

    Autograd makes no node unless some input requires a gradient, so `anchor` is one that does.
    """

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, *tensors: Tensor) -> Tensor:
        ctx.save_for_backward(*tensors)
        return torch.empty_like(anchor)
