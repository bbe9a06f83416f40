"""A shard, which is one rank's piece of a parameter, and what can be done with one.

Whatever works element by element, such as AdamW's step, gives the same result on pieces. Whatever
combines elements does not: the norm of a piece is not the norm of the whole. Stock PyTorch takes a
shard for a whole parameter, and would go wrong without a word. So the tensors themselves refuse:

    ShardGradient    a shard's `.grad` refuses to have its norm taken, and torch's `GradScaler`
    ElementWise      during the step of an unknown optimizer, only element-wise operations work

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

from minitrain.common.nested import tensors_in
from minitrain.common.pieces import condensed
from minitrain.common.torch_internals import DisableTorchFunctionSubclass, PlainDispatchMode
from minitrain.parallel.collectives import from_every_rank, peers

# The attributes of a plain tensor, which `Shard` wraps.
_DATA: Any = Tensor.data
_GRAD: Any = Tensor.grad


class Shard(nn.Parameter):
    """One rank's piece of a parameter."""

    is_whole = False  # on a single rank, a vector's shard is the vector
    has_peers = True  # other ranks hold the rest of the parameter
    start = 0  # the place of its first element in the whole parameter
    # An empty tensor, whose version counts the writes through `.data`. Each unit has its own.
    data_writes = torch.empty(0, device="cpu")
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


def make_shard(parameter: Any) -> Shard:
    """Change a parameter's class in place, since an optimizer may already refer to it."""
    parameter.__class__ = _subclass(Shard, parameter.__class__)
    parameter.has_peers = bool(peers())
    return parameter


def is_shard(parameter: Tensor) -> bool:
    return isinstance(parameter, Shard)


def start_of(parameter: Tensor) -> int:
    """Return the place of a shard's first element in its whole parameter."""
    return getattr(parameter, "start", 0)


def is_offloaded(parameter: Tensor) -> bool:
    return "on_disk" in vars(parameter)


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


class _Watched(Tensor):
    """A copy or a pickle of it is a plain tensor."""

    def __deepcopy__(self, _memo: Any) -> Any:
        with plain_tensors():
            return self.detach().clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        with plain_tensors():
            return self.detach().__reduce_ex__(protocol)

    @classmethod
    def pass_on(cls, value: Any) -> None:
        """Give this class to the plain tensors in `value`. A single number is not a piece."""
        for tensor in tensors_in(value):
            if type(tensor) is Tensor and tensor.dim():
                tensor.__class__ = cls


class ShardGradient(_Watched):
    """The gradient of a shard when other ranks hold the rest, or a tensor computed from one."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = _name_of(func)
        if name in ("norm", "linalg_norm", "linalg_vector_norm", "foreach_norm"):
            raise RuntimeError(
                "this would be the norm of one rank's shard, and not of the whole gradient: use "
                "minitrain.clip_grad_norm_, which returns the norm. To measure the shard itself, "
                "use .square().sum()"
            )
        if name == "amp_foreach_non_finite_check_and_unscale":
            raise RuntimeError(
                "torch's GradScaler would not see an overflow in another rank's shards: use "
                "minitrain.LossScaler"
            )
        with plain_tensors():
            result = func(*args, **(kwargs or {}))
        cls.pass_on(result)
        return result


class ElementWise(_Watched):
    """A shard, or a tensor that an optimizer has computed from one or has copied one into."""

    # The calls that have passed the check, which is too slow to repeat. The arguments' types tell
    # `torch.max(a, b)` from `torch.max(a)`.
    passed: ClassVar[set[Any]] = set()

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        call = func, *map(type, args), *(kwargs or ())
        with plain_tensors():
            if call in cls.passed:
                result = func(*args, **(kwargs or {}))
            elif _name_of(func) in ("numpy", "array", "tolist"):  # we could not follow the values
                raise _refusal(_name_of(func))
            else:
                with _OnlyElementWise():
                    result = func(*args, **(kwargs or {}))
                cls.passed.add(call)
        ElementWise.pass_on([result, *args[:1]])  # an operation in place writes to its first
        return result


class _OnlyElementWise(PlainDispatchMode):
    """Refuse each of torch's basic operations unless it is known to keep the elements apart."""

    # How the names begin of the others that do, though torch does not tag them as pointwise.
    ALSO = (
        *("empty", "zero", "ones", "full", "fill", "new_", "rand", "normal", "uniform"),
        *("copy", "to_copy", "scalar_tensor", "local_scalar_dense", "masked_fill", "index"),
        *("bernoulli", "floor_divide", "fused_ada", "fused_sgd"),
    )

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = _name_of(op).removeprefix("foreach_")
        if not (op.is_view or name.startswith(self.ALSO) or _is_pointwise(name)):
            raise _refusal(name)
        return op(*args, **(kwargs or {}))


def _is_pointwise(name: str) -> bool:
    """Ask by name, since torch tags `add`, and not every variant such as `_foreach_add_`."""
    op = getattr(torch.ops.aten, name, None)
    if op is None or name in ("max", "min"):  # of two tensors, they come as `maximum` and `minimum`
        return False
    return any(torch.Tag.pointwise in getattr(op, variant).tags for variant in op.overloads())


def _refusal(name: str) -> RuntimeError:
    return RuntimeError(f"this optimizer calls `{name}`, and so {_NOT_ELEMENT_WISE}")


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
    is_known = type(optimizer).__module__.startswith(("minitrain.", "torch.optim."))
    return is_known or getattr(optimizer, "handles_shards", False)


def _restrict(optimizer: Optimizer, weights: Sequence[Tensor]) -> None:
    """Make the weights and their state `ElementWise`. A gradient becomes so when it is read."""
    if _is_trusted(optimizer):
        return
    for weight in weights:
        if not isinstance(weight, ElementWise):
            weight.__class__ = _subclass(ElementWise, type(weight))
        ElementWise.pass_on(optimizer.state.get(weight))


def _release(optimizer: Optimizer, weights: Sequence[Tensor]) -> None:
    for weight in weights:
        if isinstance(weight, ElementWise):
            weight.__class__ = type(weight).__bases__[1]  # the `cls` of `_subclass`
            for value in [weight.grad, *optimizer.state.get(weight, {}).values()]:
                if type(value) is ElementWise:
                    value.__class__ = Tensor  # type: ignore[assignment]


class StepHooks:
    """Hooks around the step of every optimizer, since we are not told which one has the shards.

    All units share one such object, and the hooks are removed when the last of them is gone.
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
