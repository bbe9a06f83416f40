"""Keeping a `Reducer` up to date with the parameters that every rank holds whole.

The model may be cast, frozen or extended at any time, and called without its wrapper. So the
reducer is told which weights train once more as backward begins, by a hook that survives all that.
"""

import weakref
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from minitrain.marks import link_of, reduced_by
from minitrain.nested import tensors_in
from minitrain.parallel.backward_pass import clean_up_after_backward, in_backward
from minitrain.parallel.collectives import broadcast_
from minitrain.parallel.group import peers
from minitrain.parallel.shard import is_shard
from minitrain.parallel.unit import Policy


class Replicas:
    """The parameters of `module` that are not shards. They start equal, and `reducer` has them."""

    def __init__(self, module: nn.Module, reducer: Any, policy: Policy | None = None) -> None:
        """Beside shards, it is their `policy` that knows of `no_sync`."""
        self.module, self.reducer, self.policy = module, reducer, policy
        self.named: dict[str, Tensor] = {}  # as they were at the last look
        self.forms: list[Any] = []  # of those: identity, shape and whether they train
        self.shapes: dict[Tensor, torch.Size] = {}  # as they were when rank 0's values were copied
        self.lost: set[Tensor] = set()  # those that another wrapper has claimed since
        self.unsent: set[Tensor] = set()  # those that have accumulated under `no_sync`
        self.is_ready = False  # for the backward pass that is running

    def before_forward(self) -> None:
        # A recomputation must not reset the reduction that is under way, and one rank may
        # evaluate alone.
        if not torch.is_grad_enabled() or in_backward():
            return
        self.look()
        forms = [(id(p), p.shape, p.requires_grad) for p in self.named.values()]
        if forms != self.forms or self.lost:
            self.forms = forms
            self.adopt()
            self.watch()

    def kept_alive_by(self, output: Any) -> Any:
        """Backward needs the reducer, even if nobody has kept the wrapper."""
        for tensor in tensors_in(output):
            node: Any = tensor.grad_fn
            if node:
                node.metadata[self] = None
        return output

    def look(self) -> None:
        named = self.module.named_parameters()
        self.named = {n: p for n, p in named if isinstance(p, nn.Parameter) and not is_shard(p)}

    def adopt(self) -> None:
        """Give new and resized parameters rank 0's values, and hook them."""
        self.look()
        for name, parameter in self.named.items():
            if self.shapes.get(parameter) != parameter.shape:
                if link := link_of(parameter):  # it has a master, which must start equal too
                    link.pass_on_writes()
                    broadcast_(link.master, f"copying rank 0's master of {name}")
                    link.copy_to_weight()
                else:
                    broadcast_(parameter, f"copying rank 0's {name}")
        self.shapes = {parameter: parameter.shape for parameter in self.named.values()}
        self.claim()

    def claim(self) -> None:
        """Take the parameters from any other wrapper, since two would undo each other's work."""
        others = set()
        for parameter in self.shapes:
            previous, reduced_by[parameter] = reduced_by.get(parameter), weakref.ref(self)
            if previous and (other := previous()) and other is not self:
                other.lost.add(parameter)
                others.add(other)
            elif not previous and (parameter.is_floating_point() or parameter.is_complex()):
                trains = parameter.requires_grad  # torch hooks only a tensor that does
                hook = partial(_on_gradient, weakref.ref(parameter))
                parameter.requires_grad_().register_hook(hook)
                parameter.requires_grad_(trains)
        self.lost = set()
        for other in others:
            other.watch()

    def watch(self) -> None:
        # What has accumulated must still be reduced, even if its weight was frozen since.
        frozen = [
            parameter.requires_grad_() for parameter in self.unsent if not parameter.requires_grad
        ]
        self.reducer.watch(
            {n: p for n, p in self.named.items() if p.requires_grad and p not in self.lost}
        )
        for parameter in frozen:
            parameter.requires_grad_(False)

    def before_backward(self) -> None:
        if not self.is_ready:
            self.is_ready = True
            clean_up_after_backward(self.after_backward)
            clean_up_after_backward(register_optimizer_step_pre_hook(self.refuse_step).remove)
            if self.policy:
                self.reducer.accumulating = self.policy.accumulating
            self.look()
            self.watch()

    def refuse_step(self, optimizer: Any, *_: Any) -> None:
        parameters = (p for group in optimizer.param_groups for p in group["params"])
        if peers() and any(p in self.shapes for p in parameters):
            raise RuntimeError(
                "a step inside backward would use this rank's gradient before it is reduced: step "
                "after backward, or use Sharded, which calls such hooks after the reduction"
            )

    def after_backward(self) -> None:
        self.is_ready = False
        if self.reducer.accumulating:
            self.unsent.update(p for p in self.named.values() if p.requires_grad)
        else:
            self.unsent = set()

    def __getstate__(self) -> Any:
        """A copy gets a new reducer, since this one is hooked into the original's weights."""
        reducer = type(self.reducer)(self.reducer.mean, self.reducer.bucket_bytes)
        return {**vars(self), "reducer": reducer, "unsent": set(), "forms": [], "is_ready": False}

    def __setstate__(self, state: Any) -> None:
        vars(self).update(state)
        self.claim()


def _on_gradient(parameter: "weakref.ref[Tensor]", _gradient: Tensor) -> None:
    if replicas := reduced_by[parameter()]():
        replicas.before_backward()
