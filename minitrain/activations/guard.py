"""The ways in which a second run can differ from the first, each turned into an error.

Saved-tensor hooks switch off autograd's own check for in-place changes, and a recomputation can go
wrong in more ways than plain autograd: it reads everything again, not just what was saved.
"""

import hashlib
import weakref
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from minitrain.module_calls import before_each_module
from minitrain.nested import tensors_in
from minitrain.parallel.shard import is_shard
from minitrain.torch_internals import no_function_modes, version_of

# An operation may save a tensor first and fill it afterwards, as RReLU does with its noise. So the
# second run finishes its last operation, unless it is one of these, which are dear and do not.
PRODUCTS = {
    *(F.linear, F.conv1d, F.conv2d, F.conv3d),
    *(getattr(x, name) for x in (torch, Tensor) for name in ("matmul", "mm", "bmm", "addmm")),
    Tensor.__matmul__,
}
TAKING_DATA = (Tensor.data.__get__, Tensor.data.__set__)  # type: ignore[attr-defined]

Description = tuple[torch.dtype, torch.Size, str]  # the last is a checksum, if values are checked


class _AllTensorsBack(BaseException):
    """Ends the second run early. An `except Exception` in the function does not catch it."""


class Guard(TorchFunctionMode):
    """Note what the first run reads and saves, and hold the second run to it.

    Changes are noticed by a tensor's *version*, a counter that each in-place operation raises.
    """

    def __init__(self, check_values: bool) -> None:
        self.check_values = check_values
        self.saved: list[Description] = []  # of each tensor that the first run saved
        self.versions: list[int] = []  # of each tensor that the second run saved, at that moment
        # By id, each tensor that the function read but did not make: its version, `requires_grad`.
        self.read: dict[int, tuple[weakref.ref[Tensor], int, bool]] = {}
        self.made: set[int] | None = None  # the ids of the first run's own tensors, while it lasts
        self.unread: set[int] = set()  # the ids of its modules' parameters that it did not read
        self.compiled = False  # whether it has code whose operations we cannot see
        self.must_finish = False  # whether it may change a saved tensor after saving the last one
        self.again = self.stopping = False  # in the second run; and at its last operation
        self.operation: Any = None  # the one that is under way
        self.last_to_save: Any = None  # the operation that saved the first run's last tensor

    @contextmanager
    def watching(self, allowed: Container[int]) -> Iterator[None]:
        """Watch the first run. By its end, `allowed` has the ids of tensors that may change."""
        self.made = set()
        try:
            with self:
                yield
        finally:
            self.made = None
        self.read = {key: entry for key, entry in self.read.items() if key not in allowed}

    @contextmanager
    def watching_again(self) -> Iterator[None]:
        """Watch the second run, which `stop_second_run` ends."""
        # Compiled code must find the mode and the hook that it was compiled with. Otherwise they
        # only cost time, if there is no parameter to look out for and no operation to finish.
        hook = before_each_module(lambda _: None) if self.compiled else nullcontext()
        needed = self.compiled or self.unread or self.last_to_save not in PRODUCTS
        self.again, self.operation = True, None
        try:
            with suppress(_AllTensorsBack), hook, self if needed else nullcontext():
                yield
        finally:
            self.again = self.stopping = False

    def stop_second_run(self) -> None:
        """The last saved tensor is back. Stop as soon as its values are sure to be final."""
        if not self.must_finish:
            if self.operation is None or self.operation in PRODUCTS:
                raise _AllTensorsBack
            self.stopping = True

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling():  # our notes must not become part of the compiled code
            self.compiled = True
            return func(*args, **kwargs)
        if self.again:
            return self._call_again(func, args, kwargs)
        # Between the runs there is nothing to note. This mode can still be called then: a
        # nested `recompute` restores the modes of its own first run, including this one.
        if self.made is None:
            return func(*args, **kwargs)
        for tensor in tensors_in((args, kwargs)):
            self._note_read(tensor)
        self.must_finish |= func in TAKING_DATA and id(args[0]) in self.made
        self.operation = func
        result = func(*args, **kwargs)
        self.operation = None
        self.made.update(map(id, tensors_in(result)))
        return result

    def _call_again(self, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        if self.unread and not self.unread.isdisjoint(map(id, tensors_in((args, kwargs)))):
            raise went_differently("read a parameter that it had not read the first time")
        self.operation = func
        try:
            result = func(*args, **kwargs)
        finally:
            self.operation = None
        if self.stopping:
            raise _AllTensorsBack
        return result

    def note_parameters(self, parameters: list[Tensor]) -> None:
        """After the first run, take note of the parameters of the modules that it called."""
        with no_function_modes():
            for parameter in parameters:
                if id(parameter) in self.read or is_shard(parameter) or not parameter.is_leaf:
                    continue
                if self.compiled:  # it may have read any of them
                    self._remember(parameter)
                elif not parameter.is_inference():  # reads of those are not noted
                    self.unread.add(id(parameter))

    def _note_read(self, tensor: Tensor) -> None:
        if self.made is not None and id(tensor) not in self.made:
            self._remember(tensor)

    def _remember(self, tensor: Tensor) -> None:
        if id(tensor) not in self.read and not tensor.is_inference():
            self.read[id(tensor)] = weakref.ref(tensor), version_of(tensor), tensor.requires_grad

    def check_nothing_changed(self) -> None:
        for reference, version, requires_grad in self.read.values():
            if (tensor := reference()) is None:
                continue
            if version_of(tensor) != version:
                raise _changed_in_place(tensor, "that the function reads")
            if tensor.requires_grad != requires_grad:
                raise RuntimeError("recompute: a weight was frozen or unfrozen before backward")
        self.versions = []

    def note(self, tensor: Tensor) -> None:
        self.last_to_save, self.must_finish = self.operation, False
        self.saved.append(self._describe(tensor))

    def compare(self, index: int, tensor: Tensor) -> None:
        if index == len(self.saved):
            raise went_differently(f"saved more than {index} tensors")
        self.versions.append(version_of(tensor))
        if (now := self._describe(tensor)) != (before := self.saved[index]):
            raise went_differently(f"saved {_in_words(now)} in place of {_in_words(before)}")

    def check_complete(self, found: list[Tensor]) -> None:
        if len(found) != len(self.saved):
            raise went_differently(f"saved {len(found)} tensors in place of {len(self.saved)}")
        for index, tensor in enumerate(found):
            self.check_unchanged(index, tensor)

    def check_unchanged(self, index: int, tensor: Tensor) -> None:
        """A recomputed tensor may wait for a later backward, and share its memory with a weight."""
        if version_of(tensor) != self.versions[index]:
            raise _changed_in_place(tensor, "that backward needs")

    def _describe(self, tensor: Tensor) -> Description:
        if not self.check_values:
            return tensor.dtype, tensor.shape, ""
        dense = tensor.detach().to_dense().cpu().clone(memory_format=torch.contiguous_format)
        digest = hashlib.sha256(dense.flatten().view(torch.uint8).numpy().data).hexdigest()
        return tensor.dtype, tensor.shape, f" with checksum {digest[:16]}"


def _in_words(description: Description) -> str:
    dtype, shape, checksum = description
    return f"{dtype} {tuple(shape)}{checksum}"


def refuse_inner_backward(_: None) -> Tensor:
    raise RuntimeError("recompute cannot replay a function that itself runs a backward pass")


def _changed_in_place(tensor: Tensor, role: str) -> RuntimeError:
    return RuntimeError(
        f"recompute: a tensor {role}, of shape {tuple(tensor.shape)}, was modified by an inplace "
        "operation. Change a clone of it, or wait until after backward."
    )


def went_differently(how: str) -> RuntimeError:
    return RuntimeError(
        f"recompute ran the function again, and it {how}. It depends on something that has changed "
        "since forward and cannot be rewound, such as a cache inside a library or an iterator. "
        "Work that out before the call, and pass it in."
    )
