"""ZeRO's timetable: when a unit is gathered, released and reduced.

    forward:   gather, compute, release
    backward:  gather, compute, release, reduce

Hooks on the module run the first line. A hook on its output starts the second, and the backward
of the autograd node that links the shards to the full weights ends it. The timetable is the same
at every stage. Below stage 3, releasing keeps the weights, and most gathers find nothing to do.
"""

import itertools
import weakref
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from minitrain.common.nested import map_tensors, tensors_in
from minitrain.common.torch_internals import (
    after_backward,
    clean_up_after_backward,
    disable_compiler,
    in_backward,
    tree_leaves,
)
from minitrain.parallel.full_weight import BufferGuard
from minitrain.parallel.gradient_hooks import (
    delay_post_accumulate_hooks,
    have_gradient_hooks,
    is_wanted,
    run_gradient_hooks,
)
from minitrain.parallel.structure import Structure
from minitrain.parallel.unit import Unit


class Call(NamedTuple):
    """One forward of a unit."""

    unit: Unit
    weights: tuple[Tensor, ...]
    version: int  # of the shards, to notice a change between forward and backward
    began: int  # on the schedule's clock, which orders the calls


class Schedule:
    """Keep each unit gathered just while its module computes. A module may have several.

    The forward hooks move memory in ways that `torch.compile` cannot follow, so it skips them.
    """

    def __init__(self, model: nn.Module, units: Sequence[tuple[nn.Module, Unit]]) -> None:
        self.units = [unit for _, unit in units]
        self.guards = {unit: BufferGuard(unit) for unit in self.units}
        self.structure = Structure(model, "Sharded")
        self.in_model = False  # inside the whole model's forward
        self.clock = itertools.count()
        self.calls: dict[Unit, Call] = {}  # each unit's latest forward
        # A unit that is called twice reuses these, so autograd sums its gradients for us.
        self.full_weights: dict[Unit, tuple[Tensor, ...]] = {}
        self.held: dict[Unit, Call] = {}  # the calls that backward is working on
        for module, unit in units:
            module.register_forward_pre_hook(partial(self.before_forward, unit), prepend=True)
            module.register_forward_hook(partial(self.after_forward, unit), always_call=True)
        model.register_forward_pre_hook(self.before_model, prepend=True)
        model.register_forward_hook(self.after_model, always_call=True)

    @disable_compiler
    def before_model(self, *_: Any) -> None:
        if not in_backward():
            self.structure.check()
        self.in_model = True
        # Start a new graph. But a user's hook on a gradient must see its total over all the
        # forwards in one loss.
        kept = self.full_weights.items()
        self.full_weights = {unit: w for unit, w in kept if have_gradient_hooks(unit.shards)}

    @disable_compiler
    def after_model(self, *_: Any) -> None:
        self.in_model = False

    @disable_compiler
    def before_forward(self, unit: Unit, *_: Any) -> None:
        if not (self.in_model or in_backward()):  # the unit is called by itself
            self.structure.check()
        if unit not in self.held:  # a recomputation during backward finds it gathered already
            self.gather(unit)
        # A unit may have been frozen or unfrozen since its last call.
        trained = [weight.requires_grad for weight in self.full_weights.get(unit, ())]
        if torch.is_grad_enabled() and trained != [shard.requires_grad for shard in unit.shards]:
            self.full_weights[unit] = _AllGather.apply(self, unit, *unit.shards)
        weights = self.full_weights.get(unit) or tuple(unit.layout.unflatten(unit.flat))
        unit.install(weights)
        self.calls[unit] = call = Call(unit, weights, unit.version, next(self.clock))
        self.guards[unit].begin_forward(weights, call.version)

    @disable_compiler
    def after_forward(self, unit: Unit, _module: nn.Module, _inputs: Any, output: Any) -> Any:
        self.guards[unit].end_forward()
        output = map_tensors(partial(self.watch, unit), output)
        if unit not in self.held:
            unit.release()
        _check_output(unit, output)
        return output

    def watch(self, unit: Unit, output: Tensor) -> Tensor:
        """Hook an output, so that backward gathers the unit before it needs the weights."""
        # Hook a copy. It is the last thing that the unit computes, so backward reaches it first.
        # The output itself may be a view: of weights that are about to be freed, or of another
        # tensor, in which case changing it in place would drop the hook.
        if output.requires_grad or output.untyped_storage() is unit.flat.untyped_storage():
            output = output.clone()
        if output.requires_grad:
            output.register_hook(partial(self.before_backward, self.calls[unit], next(self.clock)))
        return output

    def before_backward(self, call: Call, ended: int, _: Tensor) -> None:
        call.unit.check_backward(call.version)
        # A frozen unit has no gradients whose arrival would release it, so do that here. Backward
        # runs in reverse order, so it is done with every call that began after this one ended.
        for later in list(self.held.values()):
            if later.began > ended and later.unit is not call.unit:
                self.release(later.unit)
        if call.unit not in self.held:
            self.gather(call.unit)
        call.unit.install(call.weights)
        self.held[call.unit] = call
        if call.unit.policy.stage == 1 and not any(w.requires_grad for w in call.weights):
            after_backward(self.reduce_leftovers)  # in case this backward reaches no trained unit

    def after_gradients(self, unit: Unit, gradients: Sequence[Tensor | None]) -> None:
        """End a unit's backward, now that its full gradients are complete."""
        for shard in unit.shards:
            delay_post_accumulate_hooks(shard, unit.await_gradient)
        self.release(unit)
        self.full_weights.pop(unit, None)
        unit.take_gradients(list(map(run_gradient_hooks, unit.shards, gradients)))
        if unit.policy.stage == 1:
            after_backward(self.reduce_leftovers)

    def gather(self, unit: Unit) -> None:
        unit.gather()
        if in_backward():  # release it at the end at the latest, even if backward fails
            clean_up_after_backward(partial(self.release, unit))

    def release(self, unit: Unit) -> None:
        self.held.pop(unit, None)
        unit.release()

    def reduce_leftovers(self) -> None:
        """Reduce what stage 1 has kept for units that the last micro-batch did not use."""
        for unit in self.units:
            if not unit.policy.accumulating and unit.has_unreduced:
                unit.reduce_unreduced()


class _AllGather(torch.autograd.Function):
    """The all-gather as autograd sees it: shards in, full weights out.

    The unit has gathered them already. This node is here for its backward, the reduce-scatter,
    which autograd runs once all the unit's gradients are complete.
    """

    @staticmethod
    def forward(ctx: Any, schedule: Schedule, unit: Unit, *shards: Tensor) -> tuple[Tensor, ...]:
        # The schedule refers to this node. A strong reference back would make a cycle through
        # autograd's graph, which Python's garbage collector cannot free.
        ctx.schedule, ctx.unit = weakref.proxy(schedule), weakref.ref(unit)
        ctx.set_materialize_grads(False)
        full_weights = unit.layout.unflatten(unit.flat)
        frozen = [
            w for w, shard in zip(full_weights, shards, strict=True) if not shard.requires_grad
        ]
        ctx.mark_non_differentiable(*frozen)
        return tuple(full_weights)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[None, ...]:
        unit, accumulators = ctx.unit(), [node for node, _ in ctx.next_functions]
        wanted = [
            gradient if is_wanted(shard, accumulator) else None
            for shard, accumulator, gradient in zip(
                unit.shards, accumulators, gradients, strict=True
            )
        ]
        ctx.schedule.after_gradients(unit, wanted)
        return (None,) * (2 + len(gradients))  # the unit writes the shards' `.grad` itself


def _check_output(unit: Unit, output: Any) -> None:
    """Refuse an output in which we find no tensor to hook."""
    if not torch.is_grad_enabled() or tensors_in(output):
        return
    for leaf in tree_leaves(output):
        if not isinstance(leaf, (int, float, str, type(None))):
            raise TypeError(
                f"cannot find the tensors in the {type(leaf).__name__} that {unit.name} returned: "
                "return them in a tuple, a list, a dict or a dataclass"
            )
