"""Recomputation, or gradient checkpointing: drop the activations, and compute them again later.

    for block in blocks:
        x = recompute(block, x)

Autograd hands each tensor that it saves for backward to a *pack* hook, and keeps whatever the hook
returns. Backward gives that to an *unpack* hook, to get the tensor back. Our pack hook returns only
a number. The first unpack runs the function again, and the n-th tensor that is saved in this second
run stands in for the n-th of the first. The gradients do not change by a bit.

Left out, and where the engine in minitrain/activations/ has it:
- replaying autocast, and the random state of other devices than the CPU and CUDA: replay.py
- buffers that a second run would update twice, as a batch norm's: replay.py
- a second run that saves other values in the same shapes, unnoticed here, as after a change to a
  variable, a bias or a generator of your own: fingerprint.py
- dropping the arguments of a `recompute` that is inside another: recompute.py
- saving time, by stopping the second run early or keeping costly results: recompute.py, keep.py
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.utils._pytree import tree_leaves


def recompute(fn: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Return `fn(*args, **kwargs)`, keeping only the arguments for backward."""
    if not torch.is_grad_enabled():
        return fn(*args, **kwargs)
    call = Call(fn, args, kwargs)
    with saved_tensors_hooks(call.pack, call.unpack):
        return fn(*args, **kwargs)


class Call:
    """All that it takes to repeat one call. It lives as long as the graph needs its hooks."""

    def __init__(self, fn: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> None:
        self.run = lambda: fn(*args, **kwargs)
        # `tree_leaves` looks inside tuples, lists and dicts, though not inside other objects.
        self.inputs = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
        self.input_versions = [version(x) for x in self.inputs]
        self.random_state = get_random_state()
        self.dropped: list[str] = []  # a description of each tensor that the first run saved
        self.recomputed: dict[int, Tensor] = {}

    def pack(self, tensor: Tensor) -> int:
        """Give autograd a number to keep, so that the tensor itself can be freed."""
        self.dropped.append(describe(tensor))
        return len(self.dropped) - 1

    def unpack(self, number: int) -> Tensor:
        """Give a tensor back, and forget it, so that it is freed as soon as it has been used."""
        if number not in self.recomputed:
            saved = self.run_again()
            self.check(saved)
            self.recomputed = dict(enumerate(saved))
        elif describe(self.recomputed[number]) != self.dropped[number]:
            # It may have waited here since an earlier backward, and a weight can change meanwhile.
            raise RuntimeError("a tensor that recompute had saved was changed in place")
        return self.recomputed.pop(number)

    def run_again(self) -> list[Tensor]:
        """Repeat the call with the same random numbers, and return what autograd saves in it."""
        saved: list[Tensor] = []

        def collect(tensor: Tensor) -> None:
            saved.append(tensor.detach())  # we want the values, and not this run's graph

        present = get_random_state()
        set_random_state(self.random_state)  # so that dropout draws the same masks
        try:
            # Autograd is off during backward, and would save nothing.
            with torch.enable_grad(), saved_tensors_hooks(collect, lambda nothing: nothing):
                self.run()
        finally:
            set_random_state(present)  # or the next step would draw these masks once more
        return saved

    def check(self, saved: list[Tensor]) -> None:
        """Hooks turn off autograd's own check for changes in place, so we must make it."""
        if [version(x) for x in self.inputs] != self.input_versions:
            raise RuntimeError("an argument of recompute was changed in place: pass it a clone")
        if [describe(tensor) for tensor in saved] != self.dropped:
            raise RuntimeError(
                "recompute's second run saved other tensors than its first: the function took "
                "another path, ran under autocast, or uses a tensor that was changed in place"
            )


def describe(tensor: Tensor) -> str:
    return f"{tensor.dtype} {tensor.shape}, version {version(tensor)}"


def version(tensor: Tensor) -> int:
    """Count the changes that were made to a tensor in place."""
    return tensor._version


def get_random_state() -> tuple[Tensor, list[Tensor]]:
    """Return the state of the CPU's generator, and that of each GPU's, if any is in use."""
    gpus = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []
    return torch.get_rng_state(), gpus


def set_random_state(state: tuple[Tensor, list[Tensor]]) -> None:
    cpu, gpus = state
    torch.set_rng_state(cpu)
    torch.cuda.set_rng_state_all(gpus)
