"""A shard, which is one rank's piece of a parameter, and what can be done with one.

Whatever works element by element, such as AdamW's step, gives the same result on pieces. Whatever
combines elements does not: the norm of a piece is not the norm of the whole. Stock PyTorch takes a
shard for a whole parameter, and would go wrong without a word. So the tensors themselves refuse:

    ShardGradient    a shard's `.grad` refuses torch's clipping by the norm, and its `GradScaler`
    ElementWise      during the step of an unknown optimizer, all that it sees refuses to be summed

`sum_over_gradients` is how our own clipping and loss scaler get the whole model's answer.
"""

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.optim.optimizer import (
    Optimizer,
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from minitrain.common.pieces import condensed
from minitrain.common.torch_internals import DisableTorchFunctionSubclass, slots_of
from minitrain.parallel.collectives import from_every_rank, peers

# The attributes of a plain tensor, which `Shard` wraps.
_DATA: Any = Tensor.data
_GRAD: Any = Tensor.grad


class Shard(nn.Parameter):
    """One rank's piece of a parameter."""

    is_whole: bool  # on a single rank, a vector's shard is the vector
    has_peers: bool  # other ranks hold the rest of the parameter
    start: int  # the place of its first element in the whole parameter
    data_writes: Tensor  # an empty tensor, whose version counts the writes through `.data`
    step_hooks: "StepHooks"
    in_step: object = None  # stands for the call of an optimizer's `step` that is at work on it
    # Where the gradient is kept elsewhere, `.grad` shows this in its place. So every way of
    # zeroing a gradient finds something to zero.
    stand_in: Any = None

    @property
    def data(self) -> Tensor:
        # Autograd still does not see a write to this alias, but `data_writes` counts it.
        values, alias = _DATA.__get__(self), self.data_writes.detach()
        alias.data = values
        alias.__class__ = type(values)
        return alias

    @data.setter
    def data(self, values: Tensor) -> None:
        if values.untyped_storage() is not self.untyped_storage():
            torch.autograd.graph.increment_version(self.data_writes)
        _DATA.__set__(self, values)

    @property
    def grad(self) -> Tensor | None:
        gradient = _GRAD.__get__(self) if self.stand_in is None else self.stand_in
        if type(gradient) is Tensor and self.has_peers and self.in_step is None:
            gradient.__class__ = ShardGradient
        return gradient

    @grad.setter
    def grad(self, gradient: Tensor | None) -> None:
        self.stand_in = self.in_step = None
        _GRAD.__set__(self, gradient)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        with plain_tensors():
            copied = nn.Parameter(self.detach().clone(), self.requires_grad)
        return memo.setdefault(id(self), make_shard(copied, self.is_whole))


def make_shard(parameter: Any, is_whole: bool = False, data_writes: Tensor | None = None) -> Shard:
    """Change a parameter's class in place, since an optimizer may already refer to it."""
    if not isinstance(parameter, Shard):
        parameter.__class__ = _subclass(Shard, parameter.__class__)
    parameter.is_whole, parameter.has_peers = is_whole, bool(peers())
    parameter.data_writes = new_counter() if data_writes is None else data_writes
    parameter.step_hooks = StepHooks.shared()
    return parameter


def new_counter() -> Tensor:
    return torch.empty(0, device="cpu")


def is_shard(parameter: Tensor) -> bool:
    return isinstance(parameter, Shard)


def start_of(parameter: Tensor) -> int:
    """Return the place of a shard's first element in its whole parameter."""
    return getattr(parameter, "start", 0)


def is_offloaded(parameter: Tensor) -> bool:
    return "on_disk" in vars(parameter)


def refuse_shards(module: nn.Module, _inputs: Any) -> None:
    """Keep a module from computing with shards. This is a forward pre-hook."""
    for name, parameter in slots_of(module)[0].items():
        if isinstance(parameter, Shard) and not parameter.is_whole:
            raise RuntimeError(
                f"a {type(module).__name__} was called outside its unit, where its {name} is only "
                "a shard: call it from the model's forward, or list it in `units`"
            )


# Questions about the whole gradient.


def sum_over_gradients(parameters: Sequence[Tensor], measure: Callable[[Tensor], Tensor]) -> Tensor:
    """Add up the number `measure(gradient)` over the whole model, wherever its pieces are.

    If any parameter is a shard, every rank must call. One that is whole on all ranks counts once.
    On a GPU, `measure` gets the gradients' norms in their place. So it may ask only what the norms
    can tell: the sum of the squares, or whether all is finite.
    """
    if not any(map(is_shard, parameters)):
        return _sum_on_this_rank(parameters, measure)
    sharded = _sum_on_this_rank([p for p in parameters if is_shard(p)], measure)
    whole = _sum_on_this_rank([p for p in parameters if not is_shard(p)], measure)
    per_rank = from_every_rank(sharded, "clipping or unscaling the gradients")
    return per_rank.sum() + whole.to(sharded)


def _sum_on_this_rank(parameters: Sequence[Tensor], measure: Callable[[Tensor], Tensor]) -> Tensor:
    device = parameters[0].device if parameters else torch.device("cpu")
    widest = torch.float32 if device.type == "mps" else torch.float64
    total = torch.zeros((), dtype=widest, device=device)
    with plain_tensors():
        for gradient in condensed([p.grad for p in parameters if p.grad is not None]):
            total += measure(gradient).to(device)
    return total


# Tensors that refuse. torch shows a subclass each call that it takes part in, through
# `__torch_function__`: https://docs.pytorch.org/docs/stable/notes/extending.html

# Inside `with plain_tensors():` they refuse nothing, and are as fast as any tensor. It is for code
# that knows what a shard is.
plain_tensors = DisableTorchFunctionSubclass

NORMS = {"norm", "linalg_norm", "linalg_vector_norm", "foreach_norm"}
NOT_ELEMENT_WISE = NORMS | {
    *("sum", "nansum", "mean", "nanmean", "prod", "std", "var", "std_mean", "var_mean"),
    *("max", "min", "amax", "amin", "aminmax", "argmax", "argmin", "foreach_max", "count_nonzero"),
    *("median", "quantile", "sort", "argsort", "topk", "kthvalue", "cumsum", "roll", "flip"),
    *("matmul", "rmatmul", "mm", "bmm", "mv", "addmm", "baddbmm", "addmv", "linear", "einsum"),
    *("dot", "vdot", "inner", "outer", "tensordot", "svd", "svd_lowrank", "qr", "trace", "dist"),
    *("softmax", "logsumexp", "normalize", "renorm", "cosine_similarity", "layer_norm", "rms_norm"),
}


class _SavedPlain(Tensor):
    """A copy or a pickle of it is a plain tensor, or else a parameter as before."""

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        if isinstance(self, nn.Parameter):
            return super().__deepcopy__(memo)
        with plain_tensors():
            return memo.setdefault(id(self), self.detach().clone())

    def __reduce_ex__(self, protocol: Any) -> Any:
        if isinstance(self, nn.Parameter):
            return super().__reduce_ex__(protocol)
        with plain_tensors():
            return self.detach().__reduce_ex__(protocol)


class ShardGradient(_SavedPlain):
    """The gradient of a shard, when other ranks hold the rest."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = _name_of(func)
        if name in NORMS:
            raise RuntimeError(
                "this would be the norm of one rank's shard, and not of the whole gradient: use "
                "minitrain.clip_grad_norm_, which returns the norm. To measure the shard itself, "
                "detach() it first"
            )
        if name == "amp_foreach_non_finite_check_and_unscale":
            raise RuntimeError(
                "torch's GradScaler would not see an overflow in another rank's shards: use "
                "minitrain.LossScaler"
            )
        with plain_tensors():
            return func(*args, **(kwargs or {}))


class ElementWise(_SavedPlain):
    """A shard, or a tensor that an optimizer has computed from one. Results inherit the class."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = _name_of(func)
        is_of_two = name in ("max", "min") and len(args) > 1 and isinstance(args[1], Tensor)
        if (name in NOT_ELEMENT_WISE and not is_of_two) or name.startswith(("linalg_", "fft_")):
            raise RuntimeError(f"this optimizer calls `{name}`, and so {_NOT_ELEMENT_WISE}")
        with plain_tensors():
            result = func(*args, **(kwargs or {}))
        for tensor in result if isinstance(result, (list, tuple)) else [result]:
            # An operation in place returns its first argument, which may be anybody's tensor.
            if type(tensor) is Tensor and not (args and tensor is args[0]):
                tensor.__class__ = ElementWise
        return result


def _name_of(func: Any) -> str:
    """Give `torch.sum`, `Tensor.sum` and `torch.ops.aten.sum.default` one name."""
    return getattr(func, "__name__", "").partition(".")[0].strip("_")


@cache
def _subclass(ours: type, cls: type) -> type:
    """Return a class that is both `ours` and `cls`, which may be a user's kind of parameter."""
    return ours if issubclass(ours, cls) else type(cls.__name__, (ours, cls), {})


# Optimizers.

_NOT_ELEMENT_WISE = (
    "is not element-wise, so on shards it would take another step: use one that is, such as AdamW "
    "or SGD, or use DataParallel. If it does its own communication, set `handles_shards = True`"
)


def check_element_wise(optimizer: Optimizer) -> None:
    """Refuse an optimizer that is known to be wrong on shards, before it has changed anything."""
    if getattr(optimizer, "handles_shards", False):
        return
    is_known = isinstance(optimizer, (torch.optim.Adafactor, torch.optim.LBFGS, torch.optim.Muon))
    if is_known or not getattr(optimizer, "is_element_wise", True):
        raise TypeError(f"{type(optimizer).__name__} {_NOT_ELEMENT_WISE}")


@contextmanager
def element_wise_only(optimizer: Optimizer) -> Iterator[None]:
    """Hold a step to the rule for shards, though the optimizer's parameters are plain pieces."""
    pieces = [p for group in optimizer.param_groups for p in group["params"]]
    _restrict(optimizer, pieces)
    try:
        yield
    finally:
        _release(optimizer, pieces)


def _is_trusted(optimizer: Optimizer) -> bool:
    """Say whether its step can go unwatched, which saves some microseconds for each operation."""
    cls = type(optimizer)
    is_usual = cls in (torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW)  # noqa: TID251
    is_ours = cls.__module__.startswith("minitrain.")
    return is_usual or is_ours or getattr(optimizer, "handles_shards", False)


def _restrict(optimizer: Optimizer, weights: Sequence[Tensor]) -> None:
    """Make the weights and their state `ElementWise`. A gradient becomes so when it is read."""
    if _is_trusted(optimizer):
        return
    for weight in weights:
        if not isinstance(weight, ElementWise):
            weight.__class__ = _subclass(ElementWise, type(weight))
        for value in optimizer.state.get(weight, {}).values():
            if type(value) is Tensor:
                value.__class__ = ElementWise


def _release(optimizer: Optimizer, weights: Sequence[Tensor]) -> None:
    for weight in weights:
        if isinstance(weight, ElementWise):
            weight.__class__ = type(weight).__bases__[1]  # the `cls` of `_subclass`
            for value in [weight.grad, *optimizer.state.get(weight, {}).values()]:
                if type(value) is ElementWise:
                    value.__class__ = Tensor  # type: ignore[assignment]


class StepHooks:
    """Hooks around the step of every optimizer, since we are not told which one has the shards.

    All shards hold one such object, and the hooks are removed when the last of them is gone.
    """

    latest: ClassVar[Callable[[], "StepHooks | None"]] = lambda: None

    def __init__(self) -> None:
        weakref.finalize(self, register_optimizer_step_pre_hook(_before_step).remove)
        weakref.finalize(self, register_optimizer_step_post_hook(_after_step).remove)

    @staticmethod
    def shared() -> "StepHooks":
        hooks = StepHooks.latest() or StepHooks()
        StepHooks.latest = weakref.ref(hooks)
        return hooks

    def __reduce__(self) -> Any:
        return StepHooks.shared, ()


def _before_step(optimizer: Optimizer, _args: Any, kwargs: Any) -> None:
    shards = _shards_of(optimizer)
    if any(map(is_offloaded, shards)):
        raise RuntimeError(
            "these weights are on the disk: pass the optimizer through the model's `offload`"
        )
    if any(shard.stand_in is not None for shard in shards):
        raise RuntimeError(
            "the gradients of no_sync have not been reduced: run the last backward outside it"
        )
    if pieces := [shard for shard in shards if not shard.is_whole]:
        check_element_wise(optimizer)
    for shard in pieces:
        if shard.in_step is None:
            shard.in_step = kwargs  # `_after_step` is given the very same dict
        if type(gradient := shard.grad) is ShardGradient:
            gradient.__class__ = Tensor  # type: ignore[assignment]
    _restrict(optimizer, pieces)


def _after_step(optimizer: Optimizer, _args: Any, kwargs: Any) -> None:
    shards = _shards_of(optimizer)
    # The hooks also run around a `super().step()`, after which the outer step goes on.
    finished = [shard for shard in shards if shard.in_step is None or shard.in_step is kwargs]
    _release(optimizer, finished)
    # A unit gathers its weights again when a shard's version has changed. Fused optimizers write
    # without raising it, which would leave the model computing with old weights.
    torch.autograd.graph.increment_version([shard for shard in shards if shard.grad is not None])
    for shard in finished:
        shard.in_step = None


def _shards_of(optimizer: Optimizer) -> list[Shard]:
    return [p for group in optimizer.param_groups for p in group["params"] if isinstance(p, Shard)]
