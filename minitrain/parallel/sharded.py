"""ZeRO: every rank owns a slice of each parameter, and of its gradient and optimizer state.

`Sharded` divides a model's parameters into units (unit.py), and hooks them to the model's forward
and backward (schedule.py).

ZeRO: https://arxiv.org/abs/1910.02054    FSDP: https://arxiv.org/abs/2304.11277
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn

from minitrain.common.master_links import master_of
from minitrain.common.nested import map_tensors, tensors_in
from minitrain.common.torch_internals import _BatchNorm, slots_of, tree_leaves
from minitrain.parallel.collectives import broadcast_
from minitrain.parallel.full_state import (
    Homes,
    Init,
    cut_out,
    cut_to_shards,
    materialise,
    put_together,
    warn_of_shards,
)
from minitrain.parallel.overlap import TUNED, Overlap, Tuning
from minitrain.parallel.schedule import Schedule
from minitrain.parallel.shard import Shard, is_shard
from minitrain.parallel.structure import check_wrapping
from minitrain.parallel.unit import ROOT, Places, Policy, Unit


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

    All ranks must call the same units in the same order. Finish the module before you shard it:
    a parameter that is added, replaced or cast afterwards is an error.
    """

    _needs_ranks = True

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
        _check_arguments(module, units, stage, compute_dtype)
        self.module, self.compute_dtype, self.cast_inputs = module, compute_dtype, cast_inputs
        self._policy = Policy(stage, mean=reduction == "mean", masters=compute_dtype is not None)
        self._overlap = Overlap(tuning) if tuning else None

        names: dict[Any, str] = {m: name or ROOT for name, m in module.named_modules()}
        names |= {p: name for name, p in module.named_parameters()}
        owned = assign_parameters(module, set(units))
        made: list[tuple[nn.Module, Unit]] = []
        for owner, places in owned.items():
            materialise({names[p]: p for p in places}, init, device)
            for part, dtype in _split_by_type(places, compute_dtype):
                made.append((owner, self._make_unit(names[owner], part, dtype, self._policy)))
        self._units = [unit for _, unit in made]
        self._homes: Homes = {s: (u, i) for u in self._units for i, s in enumerate(u.shards)}
        materialise(dict(module.named_buffers()), init, device)
        for name, buffer in module.named_buffers():
            broadcast_(buffer, f"copying rank 0's {name}")

        self._schedule = Schedule(module, made)
        if self._overlap:
            self._overlap.follow(module)
        for owner in {module, *owned}:
            owner.register_state_dict_pre_hook(partial(warn_of_shards, owner is module))
            owner.register_load_state_dict_pre_hook(partial(cut_to_shards, self._homes))
        _refuse_calls_outside_units(module)

    def _make_unit(self, *args: Any) -> Unit:
        return self._overlap.make_unit(*args) if self._overlap else Unit(*args)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Call the module."""
        if self.compute_dtype is not None and self.cast_inputs:
            return _call_with_inputs_in(self.compute_dtype, self.module, args, kwargs)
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

    def full_state_dict(self) -> dict[str, Tensor]:
        """Return the unsharded module's state dict, on the CPU. Every rank must call."""
        unsharded: dict[Tensor, Tensor] = {}
        for unit in self._units:
            unsharded |= put_together(unit, partial(self._read, Tensor.detach))
        return {
            name: unsharded[tensor] if is_shard(tensor) else tensor.detach().to("cpu", copy=True)
            for name, tensor in self.module.state_dict(keep_vars=True).items()
        }

    def load_full_state_dict(self, state: Mapping[str, Tensor]) -> None:
        """Load an unsharded module's state dict. Every rank must be given the same."""
        own = self.module.state_dict(keep_vars=True)
        if odd_names := own.keys() ^ state.keys():
            raise ValueError(f"not in both the model and the state: {', '.join(sorted(odd_names))}")
        self._load({name: self.shard_of(own[name], state[name]) for name in own})

    def whole_units(
        self, pick: Callable[[Tensor], Any] = Tensor.detach, frozen: bool = True
    ) -> Iterator[dict[str, Tensor]]:
        """Yield one unit's whole parameters after another, by name. Every rank must take them all.

        `pick(shard)` chooses something else of a shard's shape to gather, such as Adam's moment.
        With `frozen=False`, the parameters that do not train are left out.
        """
        self._schedule.structure.check()
        named = self.module.named_parameters()
        names: dict[Tensor, str] = {p: name for name, p in named if frozen or p.requires_grad}
        for unit in self._units:
            if any(shard in names for shard in unit.shards):
                wholes = put_together(unit, partial(self._read, pick)).items()
                yield {names[shard]: whole for shard, whole in wholes if shard in names}

    def shard_of(self, shard: Tensor, whole: Tensor) -> Tensor:
        """Return the piece of `whole` that lies where `shard` does in its own parameter."""
        try:
            return cut_out(*self._homes[shard], whole) if is_shard(shard) else whole
        except ValueError as error:
            name = next(name for name, p in self.module.named_parameters() if p is shard)
            raise ValueError(f"{name}: {error}") from None

    # `Offloaded` keeps its values in files, and overrides these two.

    def _read(self, pick: Callable[[Tensor], Any], shard: Any) -> Tensor:
        return pick(shard)

    def _load(self, shards: dict[str, Tensor]) -> None:
        self.module.load_state_dict(shards)


def assign_parameters(
    root: nn.Module, units: Collection[nn.Module]
) -> dict[nn.Module, dict[nn.Parameter, Places]]:
    """Give each parameter to the one unit that uses it, or else to the root."""
    places: dict[nn.Parameter, Places] = defaultdict(list)
    users: dict[nn.Parameter, set[nn.Module]] = defaultdict(set)

    def visit(module: nn.Module, unit: nn.Module) -> None:
        for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
            places[parameter].append((module, name))
            users[parameter].add(unit)
        for child in module.children():
            visit(child, child if child in units else unit)

    visit(root, root)
    owned: dict[nn.Module, dict[nn.Parameter, Places]] = defaultdict(dict)
    for parameter, its_users in users.items():
        owner = its_users.pop() if len(its_users) == 1 else root
        owned[owner][parameter] = places[parameter]
    return owned


def _split_by_type(
    places: dict[nn.Parameter, Places], compute_dtype: torch.dtype | None
) -> list[tuple[dict[nn.Parameter, Places], torch.dtype]]:
    """Return the groups of parameters that can share a buffer, each with its compute type."""
    parts: dict[Any, dict[nn.Parameter, Places]] = defaultdict(dict)
    for parameter, its_places in places.items():
        # Integers keep their type, and so do batch norms, whose running averages need precision.
        is_cast = parameter.is_floating_point() and not isinstance(its_places[0][0], _BatchNorm)
        dtype = compute_dtype if compute_dtype and is_cast else parameter.dtype
        # Frozen weights stay apart. They need no masters, and have no gradients to send.
        kind = dtype, parameter.dtype, parameter.device, parameter.requires_grad
        parts[kind][parameter] = its_places
    return [(part, dtype) for (dtype, *_), part in parts.items()]


def _call_with_inputs_in(dtype: torch.dtype, module: nn.Module, args: Any, kwargs: Any) -> Any:
    """Call `module` with its floating-point tensors cast to `dtype`.

    A list or a dict with something to cast is copied. The caller would miss what forward does to
    the copy, such as appending to a cache, so that is refused.
    """
    copies: list[tuple[Any, list[Any]]] = []  # each with what it held before the call

    def needs_cast(tensor: Tensor) -> bool:
        return tensor.is_floating_point() and tensor.dtype != dtype

    def contents(value: Any) -> list[Any]:
        leaves = tree_leaves(value)
        return [*leaves, *tensors_in(leaves)]

    def cast(value: Any) -> Any:
        if not any(map(needs_cast, tensors_in(tree_leaves(value)))):
            return value
        copy = map_tensors(lambda x: x.to(dtype) if needs_cast(x) else x, value)
        copies.append((copy, contents(copy)))
        return copy

    output = module(*map(cast, args), **{name: cast(value) for name, value in kwargs.items()})
    for copy, before in copies:
        if list(map(id, contents(copy))) != list(map(id, before)):
            raise RuntimeError(
                f"forward changed a {type(copy).__name__} among its inputs, which Sharded had "
                f"copied to cast it: cast its tensors to {dtype} first, or pass cast_inputs=False"
            )
    return output


def _check_arguments(module: nn.Module, units: list[nn.Module], stage: int, dtype: Any) -> None:
    if stage not in (1, 2, 3):
        raise ValueError(f"stage must be 1, 2 or 3, not {stage!r}; DataParallel is stage 0")
    if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
        raise ValueError(f"compute_dtype must be a type such as torch.bfloat16, not {dtype!r}")
    if not set(units) <= set(module.modules()):
        raise ValueError("every unit must be a submodule of the model")
    if any(getattr(unit.forward, "__func__", None) is nn.Module.forward for unit in units):
        raise ValueError("a unit must have a forward: for a ModuleList, pass the modules in it")
    if any(master_of(parameter) is not parameter for parameter in module.parameters()):
        raise ValueError("shards are masters too: in place of MasterWeights, pass compute_dtype")


def _refuse_calls_outside_units(root: nn.Module) -> None:
    """Make each layer raise an error if it is called while it holds only shards."""
    # A hook anywhere in one of torch's encoder layers would turn its fused kernel off.
    layers = (m for m in root.modules() if isinstance(m, nn.TransformerEncoderLayer))  # noqa: TID251
    fused = {module for layer in layers for module in layer.modules()}
    for module in root.modules():
        can_be_hooked = module not in fused and not isinstance(module, torch.jit.ScriptModule)
        if can_be_hooked and slots_of(module)[0]:
            module.register_forward_pre_hook(_refuse_shards)


def _refuse_shards(module: nn.Module, _inputs: Any) -> None:
    for name, parameter in slots_of(module)[0].items():
        if isinstance(parameter, Shard) and not parameter.is_whole:
            raise RuntimeError(
                f"a {type(module).__name__} was called outside its unit, where its {name} is only "
                "a shard: call it from the model's forward, or list it in `units`"
            )
