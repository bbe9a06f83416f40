"""ZeRO: every rank owns a slice of each parameter, and of its gradient and optimizer state."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Literal

import torch
from torch import Tensor, nn

from minitrain.parallel.checks import check_sharding, check_wrapping
from minitrain.parallel.collectives import broadcast_
from minitrain.parallel.full_state import Homes, cut_out, put_together
from minitrain.parallel.guards.guarded_unit import GuardedOverlap, GuardedUnit
from minitrain.parallel.guards.hooks import guard_model, hooks_not_compiled
from minitrain.parallel.inputs import call_with_inputs_in
from minitrain.parallel.materialise import Init, materialise
from minitrain.parallel.overlap import TUNED, Tuning
from minitrain.parallel.owners import assign_parameters
from minitrain.parallel.parts import SameModule, split_by_type
from minitrain.parallel.schedule import Schedule
from minitrain.parallel.shard import is_shard
from minitrain.parallel.unit import ROOT, Policy


class Sharded(nn.Module):
    """Shard `module` in place across the ranks, starting from rank 0's weights.

    Stage 1 shards the optimizer's state, stage 2 the gradients too, and stage 3 the weights as
    well: each of `units`, the FSDP units, is then all-gathered only while it computes. Parameters
    outside them, or tied across two, form the *root* unit, gathered while `module` computes.

    `parameters()` are this rank's shards, for any element-wise optimizer. Their gradients are the
    `reduction` over the ranks, and are ready when backward returns. With a `compute_dtype`, the
    module computes in that type and the shards are its master weights, in fp32 at least.
    Floating-point inputs are then cast too, unless `cast_inputs` is off. `tuning=None` gives the
    plain version, which waits for each transfer. No `Tuning` changes a bit of the result.

    A module on the meta device is filled in a unit at a time, so that stage 3 never holds all of
    it: `init(name, tensor)` gives each parameter and buffer its values, and they go to `device`.

    All ranks must call the same units in the same order.
    """

    # `Offloaded` changes these two.
    _needs_ranks = True
    _make_unit: Callable[..., GuardedUnit] = GuardedUnit

    def __init__(
        self,
        module: nn.Module,
        units: Iterable[nn.Module] = (),
        stage: int = 3,
        compute_dtype: torch.dtype | None = None,
        reduction: Literal["mean", "sum"] = "mean",
        tuning: Tuning | None = TUNED,
        init: Init | None = None,
        device: torch.device | str = "cpu",
        cast_inputs: bool = True,
    ) -> None:
        super().__init__()
        units = list(units)
        check_wrapping(module, reduction, init is not None, self._needs_ranks)
        check_sharding(module, units, stage, compute_dtype)
        self.module, self.compute_dtype, self.cast_inputs = module, compute_dtype, cast_inputs
        self._policy = Policy(stage, mean=reduction == "mean")

        names: dict[Any, str] = {m: name or ROOT for name, m in module.named_modules()}
        names |= {p: name for name, p in module.named_parameters()}
        overlap = GuardedOverlap(tuning) if tuning else None
        make_unit = overlap.make_unit if overlap else self._make_unit
        owned = assign_parameters(module, set(units))
        parts: dict[Any, Any] = {}
        for m, places in owned.items():
            materialise({names[p]: p for p in places}, init, device)
            for part, dtype in split_by_type(places, compute_dtype):
                key = SameModule(m) if m in parts else m
                parts[key] = make_unit(names[m], part, dtype, self._policy)
        self._units: list[GuardedUnit] = list(parts.values())
        self._homes: Homes = {s: (u, i) for u in self._units for i, s in enumerate(u.shards)}
        with hooks_not_compiled({module, *owned}):
            self._schedule = Schedule(module, parts)
            if overlap:
                overlap.follow(module)
        guard_model(module, owned, self._homes, self._policy, compute_dtype)
        materialise(dict(module.named_buffers()), init, device)
        for name, buffer in module.named_buffers():
            broadcast_(buffer, f"copying rank 0's {name}")

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Call the module."""
        if self.compute_dtype is not None and self.cast_inputs:
            return call_with_inputs_in(self.compute_dtype, self.module, args, kwargs)
        return self.module(*args, **kwargs)

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """For gradient accumulation: say that more micro-batches follow before the next step.

        Stage 1 then sends nothing, and stage 2 does not gather the weights again.
        """
        before, self._policy.accumulating = self._policy.accumulating, True
        try:
            yield
        finally:
            self._policy.accumulating = before

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Also free at once what stage 1 has added up under `no_sync`."""
        super().zero_grad(set_to_none)
        for unit in self._units:
            unit.lift_stand_ins()
            unit.unreduced = []

    def full_state_dict(self) -> dict[str, Tensor]:
        """Return the unsharded module's state dict, on the CPU. Every rank must call."""
        unsharded: dict[Tensor, Tensor] = {}
        for unit in self._units:
            unsharded |= put_together(unit, Tensor.detach)
        return {
            name: unsharded[tensor] if is_shard(tensor) else tensor.detach().to("cpu", copy=True)
            for name, tensor in self.module.state_dict(keep_vars=True).items()
        }

    def load_full_state_dict(self, state: Mapping[str, Tensor]) -> None:
        """Load an unsharded module's state dict. Every rank must be given the same."""
        own = self.module.state_dict(keep_vars=True)
        if odd_names := own.keys() ^ state.keys():
            raise ValueError(f"not in both the model and the state: {', '.join(sorted(odd_names))}")
        self.module.load_state_dict({name: self.shard_of(own[name], state[name]) for name in own})

    def whole_units(
        self, pick: Callable[[Tensor], Tensor] = Tensor.detach, frozen: bool = True
    ) -> Iterator[dict[str, Tensor]]:
        """Yield one unit's whole parameters after another, by name. Every rank must take them all.

        `pick(shard)` chooses something else of a shard's shape to gather, such as Adam's moment.
        With `frozen=False`, the parameters that do not train are left out.
        """
        named = self.module.named_parameters()
        names: dict[Tensor, str] = {p: name for name, p in named if frozen or p.requires_grad}
        for unit in self._units:
            if frozen or any(shard in names for shard in unit.shards):
                wholes = put_together(unit, pick).items()
                yield {names[shard]: whole for shard, whole in wholes if shard in names}
        if added := [p for p in names if not is_shard(p)]:
            yield {names[p]: pick(p).detach().to("cpu", copy=True) for p in added}

    def shard_of(self, shard: Tensor, whole: Tensor) -> Tensor:
        """Return the piece of `whole` that lies where `shard` does in its own parameter."""
        try:
            return cut_out(*self._homes[shard], whole) if is_shard(shard) else whole
        except ValueError as error:
            name = next(name for name, p in self.module.named_parameters() if p is shard)
            raise ValueError(f"{name}: {error}") from None
