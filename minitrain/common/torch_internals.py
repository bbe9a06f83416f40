"""The private names of torch that minitrain relies on, each with the reason.

A new release of torch may move any of them, and this is then the file to mend. Unless a comment
says otherwise, torch 2.11, 2.13 and 2.14 all have them.

Three lessons are about a private name, and spell it out: `parallel/unit.py` swaps a module's
`_parameters` and reads a shard's `_version`, `parallel/pool.py` lends memory with
`_swap_data_ptr_`, and `activations/keep.py` asks an operation's `_schema` whether it writes.
So do three of the pages in `simple/`, which import nothing from this package.
`optim.py`, `pieces.py` and `rounding.py` name the `_foreach` operations, which take lists.
"""

import gc
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _python_dispatch, _pytree

# The way to see every operation below autograd. It is documented, though its module is private.
TorchDispatchMode = _python_dispatch.TorchDispatchMode

# The type of `torch.ops.aten.gelu` and its like, for checking an argument.
OpOverloadPacket = torch._ops.OpOverloadPacket

# The common base of all batch norms, which stay in fp32 when the rest of a model is half.
_BatchNorm = torch.nn.modules.batchnorm._BatchNorm

# They walk through nested containers, including those that other libraries have registered.
tree_map = _pytree.tree_map
tree_leaves = _pytree.tree_leaves

# It tells a tensor that only wraps others, and so has no memory of its own to measure.
is_traceable_wrapper_subclass = _python_dispatch.is_traceable_wrapper_subclass

# The number of the backward pass that is running, or -1. Nothing public tells, or awaits its end.
current_graph_task_id = torch._C._current_graph_task_id

# `F.scaled_dot_product_attention` reaches a dispatch mode as one of these fused kernels.
aten = torch.ops.aten
CPU_ATTENTION = aten._scaled_dot_product_flash_attention_for_cpu
CPU_ATTENTION_BACKWARD = aten._scaled_dot_product_flash_attention_for_cpu_backward
GPU_ATTENTIONS = {
    aten._scaled_dot_product_flash_attention,
    aten._scaled_dot_product_efficient_attention,
    aten._scaled_dot_product_cudnn_attention,
}


def in_backward() -> bool:
    """Say whether a backward pass is running."""
    return current_graph_task_id() != -1


def after_backward(callback: Callable[[], None]) -> None:
    """Have the running backward pass call `callback` just before it returns."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def clean_up_after_backward(callback: Callable[[], None]) -> None:
    """Like `after_backward`, but call `callback` even if the pass raises an exception.

    Autograd then discards its callbacks without calling them. A finalizer on ours runs `callback`
    at that moment, and never runs twice.
    """

    def on_success() -> None:
        once()

    once = weakref.finalize(on_success, callback)
    after_backward(on_success)


def compiler_is_at_work() -> bool:
    """Tell whether `torch.compile` is compiling, and not merely running what it has compiled.

    The public `torch.compiler.is_compiling` may be false in code that the compiler itself calls.
    """
    return torch._guards.CompileContext.try_get() is not None


def version_of(tensor: Tensor) -> int:
    """Count the in-place changes of a tensor. Nothing else shows one without keeping a copy."""
    return tensor._version


def slots_of(module: nn.Module) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the very dicts that hold a module's own parameters and its buffers.

    Assigning to the attribute would refuse a plain tensor, which a gathered weight is.
    """
    return module._parameters, module._buffers


def forward_hooks(module: nn.Module) -> list[Any]:
    """List the hooks that run before and after this one module's forward."""
    return [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]


def function_modes() -> list[Any]:
    """List the `TorchFunctionMode`s that are on, for a recomputation to run under them again."""
    return torch.overrides._get_current_function_mode_stack()


def set_function_modes(modes: Iterable[Any]) -> None:
    """Turn on just these. A `with` block could only add to those that are on already."""
    for _ in function_modes():
        torch.overrides._pop_mode()
    for mode in modes:
        torch.overrides._push_mode(mode)


def onednn_supports(dtype: torch.dtype) -> bool:
    """Ask what torch itself asks before it gives a half matmul to oneDNN's fast kernels."""
    if dtype == torch.bfloat16:
        return torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return torch.ops.mkldnn._is_mkldnn_fp16_supported()


def holders_of(storage: torch.UntypedStorage) -> int:
    """Count the tensors that share a storage, in Python and in C++."""
    return torch._C._storage_Use_Count(storage._cdata)


def live_storages() -> list[torch.UntypedStorage]:
    """List the storages that Python has seen. torch has no list, but each refers to its class."""
    return [x for x in gc.get_referrers(torch.UntypedStorage) if type(x) is torch.UntypedStorage]


def base_of(tensor: Tensor) -> Tensor:
    """Return the tensor that a view was taken from, or else the tensor itself."""
    return tensor if tensor._base is None else tensor._base


# The tensors inside `torch.vmap` and its like have none, and raise an error if asked for it.
has_storage = torch._C._has_storage

# It says whether the running backward pass, which `inputs=` may have narrowed, includes a node.
will_engine_execute_node = torch._C._will_engine_execute_node

# Inside it, a subclass of `Tensor` behaves as a plain one.
DisableTorchFunctionSubclass = torch._C.DisableTorchFunctionSubclass


class _TrueBelowTorchFunction:
    def __bool__(self) -> bool:
        return not torch._C._is_torch_function_enabled()


class CompilableSubclass(Tensor):
    """A base for subclasses of `Tensor` that may be passed to compiled code.

    The first run of a compiled function refuses every subclass but those of `nn.Parameter`. It
    asks from a dispatch mode, where `__torch_function__` is off, so only there do we pass for one.
    """

    _is_param: Any = _TrueBelowTorchFunction()  # what `isinstance(x, nn.Parameter)` looks at


# On a GPU, an `nn.LSTM` calls this to move its weights into one buffer of its own.
flatten_rnn_weights = torch._cudnn_rnn_flatten_weight


def gradient_hooks(parameter: Tensor) -> dict[int, Any]:
    """Return the very dict of the hooks from `register_hook`, by the ids of their handles."""
    return parameter._backward_hooks or {}


def post_accumulate_hooks(parameter: Tensor) -> dict[int, Any]:
    """Return the very dict of the hooks that run, in its order, once `.grad` is written."""
    return parameter._post_accumulate_grad_hooks or {}


def is_compiled(fn: Any) -> bool:
    """Tell what `torch.compile` has made of a module or a function, without its slow import."""
    if isinstance(fn, nn.Module):
        return "_orig_mod" in fn._modules or fn._compiled_call_impl is not None
    return hasattr(fn, "_torchdynamo_orig_callable")


def dispatch_modes() -> list[Any]:
    """List the `TorchDispatchMode`s that are on, from the outermost in."""
    return _python_dispatch._get_current_dispatch_mode_stack()


def set_dispatch_modes(modes: Iterable[Any]) -> None:
    """Turn on just these."""
    for _ in dispatch_modes():
        _python_dispatch._pop_mode()
    for mode in modes:
        _python_dispatch._push_mode(mode)


# Inside it, function modes do not see what we do with tensors for our own records.
no_function_modes = torch._C.DisableTorchFunction
no_dispatch_modes = torch._C._DisableTorchDispatch  # and likewise the modes below autograd

# `torch.compiler.disable`, except that it imports the compiler at the first call and not at once.
disable_compiler = torch._disable_dynamo

# The node of the graph that backward is at, or None. It tells who asks for a saved tensor.
current_autograd_node = torch._C._current_autograd_node


class PlainDispatchMode(TorchDispatchMode):
    """It lets every operation through. Others import the compiler, which takes a second or two."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return op(*args, **(kwargs or {}))


@contextmanager
def unseen() -> Iterator[None]:
    """Work on tensors out of sight of autograd and of every mode, as gloo's own threads do."""
    with no_function_modes(), no_dispatch_modes(), torch.no_grad():
        yield


def written_arguments(op: Any, args: Any, kwargs: Any) -> list[Any]:
    """List the arguments that an operation changes in place."""
    return [args[i] if i < len(args) else kwargs.get(name) for i, name in _written_places(op)]


@cache
def _written_places(op: Any) -> list[tuple[int, str]]:
    arguments = enumerate(op._schema.arguments)
    return [(i, each.name) for i, each in arguments if each.alias_info and each.alias_info.is_write]


def without_mode_check(fn: Any) -> Any:
    """Copy a Python function of torch's, so that a function mode can call it and yet stay on.

    `torch.overrides.redispatch_function` does this, but torch 2.11 does not have it.
    """
    checks = dict.fromkeys(["has_torch_function", "has_torch_function_unary"], lambda _: False)
    copy = FunctionType(fn.__code__, fn.__globals__ | checks, fn.__name__, fn.__defaults__)
    copy.__kwdefaults__ = fn.__kwdefaults__
    return copy
