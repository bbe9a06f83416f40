"""What a second run needs besides its arguments, to repeat the first.

`Conditions` has the global part: the random state, autocast, and the choice of kernels.
`ModuleState` has the buffers of the modules that the function runs. Nothing else is put back. If
the function depends on something else that has changed, the runs differ, and that is an error.
"""

import inspect
import random
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.utils.hooks import RemovableHandle

from minitrain.common.rank_state import on_this_rank
from minitrain.common.torch_internals import (
    dispatch_modes,
    function_modes,
    is_compiled,
    no_function_modes,
    set_dispatch_modes,
    set_function_modes,
    slots_of,
    version_of,
)

_cuda = torch.backends.cuda

# Settings that a `with` block around forward may have changed: how to read each, and how to set it.
SWITCHES: list[tuple[Callable[[], Any], Callable[[Any], Any]]] = [
    (torch.get_default_dtype, torch.set_default_dtype),
    # The kernels that attention may choose from, on the CPU too.
    (_cuda.flash_sdp_enabled, _cuda.enable_flash_sdp),
    (_cuda.mem_efficient_sdp_enabled, _cuda.enable_mem_efficient_sdp),
    (_cuda.cudnn_sdp_enabled, _cuda.enable_cudnn_sdp),
    (_cuda.math_sdp_enabled, _cuda.enable_math_sdp),
]


class RandomState:
    """A snapshot of the default random generators of torch, Python and NumPy."""

    def __init__(self) -> None:
        self.python, self.numpy = random.getstate(), np.random.get_state(legacy=False)
        self.cpu = torch.get_rng_state()
        # Each GPU has a generator of its own, and the model need not be on the current one.
        kinds = [torch.get_device_module(kind) for kind in _devices_in_use() if kind != "cpu"]
        self.gpus = [(x, i, x.get_rng_state(i)) for x in kinds for i in range(x.device_count())]

    def restore(self) -> None:
        random.setstate(self.python)
        np.random.set_state(self.numpy)
        torch.set_rng_state(self.cpu)
        for kind, index, state in self.gpus:
            kind.set_rng_state(state, index)


class Conditions:
    """A snapshot of the random state, of modes such as our autocast, and of `torch.autocast`."""

    def __init__(self) -> None:
        self.random_state = RandomState()
        self.function_modes = function_modes()
        self.arithmetic = [mode for mode in dispatch_modes() if _changes_results(mode)]
        self.switches = [read() for read, _ in SWITCHES]
        self.stock_autocast = {
            device: (torch.is_autocast_enabled(device), torch.get_autocast_dtype(device))
            for device in _devices_in_use()
        }

    @contextmanager
    def restored(self) -> Iterator[None]:
        """Go back to the snapshot, and afterwards return to the present."""
        present, modes = Conditions(), dispatch_modes()
        self._apply()
        if self.arithmetic != present.arithmetic:  # modes that only watch, such as a meter, stay on
            set_dispatch_modes([m for m in modes if not _changes_results(m)] + self.arithmetic)
        torch.autocast_increment_nesting()
        try:
            yield
        finally:
            # `torch.autocast` caches its casts of weights, and clears them when its outermost
            # context ends. Do the same, or they would be stale after the next optimizer step.
            if torch.autocast_decrement_nesting() == 0:
                torch.clear_autocast_cache()
            present._apply()
            if self.arithmetic != present.arithmetic:
                set_dispatch_modes(modes)

    def _apply(self) -> None:
        self.random_state.restore()
        set_function_modes(self.function_modes)
        for (read, write), value in zip(SWITCHES, self.switches, strict=True):
            if read() != value:
                write(value)
        for device, (enabled, dtype) in self.stock_autocast.items():
            torch.set_autocast_enabled(device, enabled)
            torch.set_autocast_dtype(device, dtype)


def _changes_results(mode: Any) -> bool:
    return getattr(mode, "changes_results", False)


def _devices_in_use() -> list[str]:
    """Name the CPU and the accelerator, but do not initialise a GPU that is not in use."""
    device = torch.accelerator.current_accelerator()
    if device is not None:
        module = torch.get_device_module(device)
        if getattr(module, "is_initialized", module.is_available)():
            return ["cpu", device.type]
    return ["cpu"]


class _Contents(NamedTuple):
    """The tensors that one module holds, by name, and its mode. No tensor is copied."""

    parameters: dict[str, Any]
    buffers: dict[str, Any]
    training: bool


def _contents(module: nn.Module) -> _Contents:
    parameters, buffers = slots_of(module)
    return _Contents(dict(parameters), dict(buffers), module.training)


def _put(module: nn.Module, contents: _Contents) -> None:
    for slots, tensors in zip(slots_of(module), contents[:2], strict=True):
        slots.clear()
        slots.update(tensors)
    vars(module)["training"] = contents.training


class ModuleState:
    """The modules that a function runs, as its first run found them.

    Batch norm, for one, updates its running averages at every forward. The second run must start
    from the averages that the first run saw, and must not update them again. So it gets copies.
    """

    def __init__(self, fn: Callable[..., Any]) -> None:
        self.fn = fn
        self.found: dict[nn.Module, _Contents] = {}
        self.old_values: dict[int, Tensor] = {}  # of the buffers that the first run changes, by id
        self.versions: list[tuple[Tensor, int]] = []  # of all the buffers, during the first run

    def note(self, module: nn.Module, has_run: bool = False) -> None:
        if module not in self.found:
            self.found[module] = _contents(module)
            for buffer in self.found[module].buffers.values():
                with no_function_modes():
                    if buffer is None or id(buffer) in self.old_values or buffer.is_inference():
                        continue
                    self.old_values[id(buffer)] = buffer.clone()
                    if not has_run:  # or else it is too late to tell, and it counts as changed
                        self.versions.append((buffer, version_of(buffer)))

    @contextmanager
    def recording(self) -> Iterator[None]:
        with _listening(self.note):
            # No hook fires for `recompute(block.forward, x)`, or for `lambda x: self.method(x)`.
            for module in (x for x in _named_by(self.fn) if isinstance(x, nn.Module)):
                # A function may name a whole model and use one block, so wait to hear which.
                waits = inspect.isfunction(self.fn) and not any(map(is_compiled, (self.fn, module)))
                _announce([module] if waits else module.modules())
            yield
        with no_function_modes():
            for buffer, version in self.versions:
                # Compare values too: batch norm updates its averages without raising their version.
                old = self.old_values[id(buffer)]
                if version_of(buffer) == version and torch.equal(buffer, old):
                    del self.old_values[id(buffer)]
        self.versions = []

    @contextmanager
    def restored(self) -> Iterator[None]:
        """Lend the modules their old buffers. Afterwards undo whatever was assigned to them."""
        if any(isinstance(module, torch.jit.ScriptModule) for module in self.found):
            raise RuntimeError("recompute cannot replay a TorchScript module: pass it the original")
        present = [(module, _contents(module), dict(vars(module))) for module in self.found]
        others = [*_named_by(self.fn), *(x for module in self.found for x in vars(module).values())]
        with no_function_modes():
            copies = {key: old.clone() for key, old in self.old_values.items()}
            tensors = [x for x in others if isinstance(x, Tensor) and not x.is_inference()]
            versions = list(map(version_of, tensors))
        try:
            for module, old in self.found.items():
                buffers = {name: copies.get(id(x), x) for name, x in old.buffers.items()}
                _put(module, _Contents(old.parameters, buffers, old.training))
            with _listening(lambda *_: None):  # compiled code must find the hook that it saw before
                yield
        finally:
            for module, contents, attributes in present:
                vars(module).clear()
                vars(module).update(attributes)
                _put(module, contents)
        with no_function_modes():
            if list(map(version_of, tensors)) != versions:
                raise RuntimeError(
                    "recompute ran the function again, and so repeated an inplace operation on a "
                    "tensor from outside it. Make that tensor a buffer of the module, with "
                    "register_buffer, or change it outside the function."
                )


def _named_by(fn: Any) -> list[Any]:
    """List what `fn` refers to directly: a method's object, or a function's outer variables."""
    if isinstance(fn, partial):
        return [x for part in (fn.func, *fn.args, *fn.keywords.values()) for x in _named_by(part)]
    if inspect.ismethod(fn):
        return [fn.__self__]
    if not inspect.isfunction(fn):
        return [fn]
    if hasattr(fn, "__wrapped__"):
        return _named_by(fn.__wrapped__)
    with suppress(ValueError):  # one of the variables has no value
        variables = inspect.getclosurevars(fn)
        return [*variables.nonlocals.values(), *variables.globals.values()]
    return []


# To learn which modules a function calls, we hook the calls of all modules while it runs.

_listeners: list[Callable[..., None]] = []  # one for each `recompute` that is running
_hooks: list[RemovableHandle] = []  # the one hook that they share, if there are any
_run_by_compiled_code: list[nn.Module] = []


@contextmanager
def _listening(listener: Callable[..., None]) -> Iterator[None]:
    """Give `listener` the modules that are called inside this context."""
    if not _listeners:
        _hooks.append(_register_hook())
    _listeners.append(listener := on_this_rank(listener))
    try:
        yield
    finally:
        _announce(_run_by_compiled_code, has_run=True)
        _run_by_compiled_code.clear()
        _listeners.remove(listener)
        if not _listeners:
            _hooks.pop().remove()


def _announce(modules: Iterable[nn.Module], has_run: bool = False) -> None:
    for module in modules:
        for listener in _listeners:
            listener(module, has_run)


def _before_each_module(module: nn.Module, _args: Any) -> None:
    if not torch.compiler.is_compiling():
        _announce(module.modules())  # its parts too: it may use them without calling them
    elif slots_of(module)[1]:  # it has buffers
        # The listeners must not be compiled into the model. This append is made after its graph.
        _run_by_compiled_code.append(module)


def _register_hook() -> RemovableHandle:
    """Register the hook under the same id each time, or compiled code would be compiled anew."""
    _silence_compile_warning()
    next_id, RemovableHandle.next_id = RemovableHandle.next_id, -1  # torch's own ids start at 0
    try:
        return register_module_forward_pre_hook(_before_each_module)
    finally:
        RemovableHandle.next_id = next_id


@cache
def _silence_compile_warning() -> None:
    """torch warns that a hook like ours also sees the compiled wrapper, which is what we want."""
    warnings.filterwarnings("ignore", r"Using `torch.compile\(module\)` when there are global")
