"""ZeRO's timetable: when a unit is gathered, released and reduced.

    forward:   gather, compute, release
    backward:  gather, compute, release, reduce

Hooks on the module run the first line. A hook on its output starts the second, and the graph's
link from the shards to the whole parameters ends it. The timetable is the same at every stage.
Below stage 3, releasing keeps the weights, and most gathers find nothing to do.
"""

import itertools
import weakref
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from minitrain.nested import map_tensors
from minitrain.parallel.backward_pass import after_backward, clean_up_after_backward, in_backward
from minitrain.parallel.checks import check_backward, check_output
from minitrain.parallel.unit import Unit


class Call(NamedTuple):
    """One forward of a unit."""

    unit: Unit
    weights: tuple[Tensor, ...]
    version: int
    began: int


class Schedule:
    """Keep each unit gathered just while its module computes."""

    def __init__(self, model: nn.Module, units: dict[nn.Module, Unit]) -> None:
        self.units = list(units.values())
        self.clock = itertools.count()
        self.calls: dict[Unit, Call] = {}  # each unit's latest
        self.wholes: dict[Unit, tuple[Tensor, ...]] = {}  # shared by the calls of one graph
        self.held: dict[Unit, Call] = {}  # the calls that backward is working on
        for module, unit in units.items():
            module.register_forward_pre_hook(partial(self.before_forward, unit), prepend=True)
            module.register_forward_hook(partial(self.after_forward, unit), always_call=True)
        model.register_forward_pre_hook(self.new_graph, prepend=True)

    def new_graph(self, *_: Any) -> None:
        self.wholes = {}

    def before_forward(self, unit: Unit, *_: Any) -> None:
        if unit not in self.held:  # if it is, this forward is a recomputation
            self.gather(unit)
        if unit not in self.wholes and torch.is_grad_enabled():
            self.wholes[unit] = _Wholes.apply(self, unit, *unit.shards)
        weights = self.wholes.get(unit) or tuple(unit.layout.wholes(unit.rows))
        unit.install(weights)
        self.calls[unit] = Call(unit, weights, unit.version, next(self.clock))

    def after_forward(self, unit: Unit, _module: nn.Module, _inputs: Any, output: Any) -> Any:
        output = map_tensors(partial(self.watch, unit), output)
        if unit not in self.held:
            unit.release()
        check_output(unit.name, output)
        return output

    def watch(self, unit: Unit, output: Tensor) -> Tensor:
        # A copy is the call's last node, and so its first in backward. It is also no view of the
        # weights, nor a view at all, which would lose its hook when changed in place.
        if output.requires_grad or output.untyped_storage() is unit.rows.untyped_storage():
            output = output.clone()
        if output.requires_grad:
            output.register_hook(partial(self.before_backward, self.calls[unit], next(self.clock)))
        return output

    def before_backward(self, call: Call, ended: int, _: Tensor) -> None:
        check_backward(call.unit.name, weights_changed=call.version != call.unit.version)
        # Autograd takes the newest node first, so it is done with any call that came after this.
        # That is how a frozen unit, which has no gradients to wait for, comes to be released.
        for later in list(self.held.values()):
            if later.began > ended and later.unit is not call.unit:
                self.release(later.unit)
        if call.unit not in self.held:
            self.gather(call.unit)
        call.unit.install(call.weights)
        self.held[call.unit] = call

    def gather(self, unit: Unit) -> None:
        unit.gather()
        if in_backward():
            clean_up_after_backward(partial(self.release, unit))

    def release(self, unit: Unit) -> None:
        self.held.pop(unit, None)
        unit.release()

    def reduce_leftovers(self) -> None:
        """Reduce what stage 1 has kept for units that the last micro-batch did not use."""
        for unit in self.units:
            unit.reduce_leftovers()


class _Wholes(torch.autograd.Function):
    """Shards in, whole parameters out. Its backward runs once all their gradients are complete."""

    @staticmethod
    def forward(ctx: Any, schedule: Schedule, unit: Unit, *shards: Tensor) -> tuple[Tensor, ...]:
        # Python cannot collect a cycle that runs through the graph.
        ctx.schedule, ctx.unit = weakref.proxy(schedule), weakref.ref(unit)
        ctx.set_materialize_grads(False)
        wholes = unit.layout.wholes(unit.rows)
        frozen = [w for w, shard in zip(wholes, shards, strict=True) if not shard.requires_grad]
        ctx.mark_non_differentiable(*frozen)
        return tuple(wholes)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[None, ...]:
        ctx.schedule.release(ctx.unit())
        ctx.unit().take_gradients(gradients)
        if ctx.unit().policy.stage == 1:
            after_backward(ctx.schedule.reduce_leftovers)
        return (None,) * (2 + len(gradients))  # the unit writes the shards' `.grad` itself
