"""ZeRO-3, or FSDP: each rank keeps a shard of every weight, and borrows the rest to compute.

    model = Zero3(gpt, units=gpt.blocks)
    optimizer = torch.optim.AdamW(model.parameters())  # it sees only this rank's shards

Each unit in turn, in forward:   all-gather, compute, free
                   in backward:  all-gather, compute, free, reduce-scatter

Left out, and where the engine in minitrain/parallel/ has it:
- None, not zeros, for an unused weight's gradient; freeing frozen units early: unit.py, schedule.py
- results in dataclasses, which this page refuses: schedule.py
- a reentrant checkpoint inside a unit, which it refuses too: full_weight.py
- a tensor that leaves a unit outside its result, say in an attribute: full_weight.py
- an error for stock clipping, which sees one rank's shards. Use zero2's: shard.py
- errors for ranks out of step, and for create_graph: transfer.py, unit.py
- weights that must not be half, loading weights, and gathering ahead: sharded.py, overlap.py
"""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils._pytree import tree_map, tree_map_only

Place = tuple[nn.Module, str]  # a module and an attribute. A tied weight has several places.
HOLDS_NO_TENSOR = (type(None), int, float, complex, str, torch.dtype, torch.device, torch.Size)


class Zero3(nn.Module):
    """Shard `model` in place. With a `compute_dtype`, the shards are its master weights."""

    def __init__(
        self, model: nn.Module, units: Iterable[nn.Module], compute_dtype: torch.dtype | None = None
    ) -> None:
        super().__init__()
        self.module, self.compute_dtype = model, compute_dtype
        for tensor in [*model.parameters(), *model.buffers()]:
            dist.broadcast(tensor.detach(), src=0)
        self.shapes = {weight: weight.shape for weight in model.parameters()}
        # A unit claims the weights that only it has. The model, as the root unit, gets the rest.
        unclaimed = find_places(model)
        for module in [*units, model]:
            if own := [w for w, at in find_places(module).items() if at == unclaimed.get(w)]:
                unit = Unit({weight: unclaimed.pop(weight) for weight in own}, compute_dtype)
                module.forward = partial(unit.run, module.forward)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        args, kwargs = tree_map_only(Tensor, self.cast, (args, kwargs))
        return self.module(*args, **kwargs)

    def cast(self, x: Tensor) -> Tensor:
        return x.to(dtype=self.compute_dtype) if x.is_floating_point() else x

    def full_state_dict(self) -> dict[str, Tensor]:
        """Return the state dict of the unsharded model. Every rank must call this."""
        full = {shard: all_gather([shard.data], [shape])[0] for shard, shape in self.shapes.items()}
        return {name: full.get(t, t) for name, t in self.module.state_dict(keep_vars=True).items()}


class Unit:
    """Weights that are gathered together, and freed together."""

    def __init__(self, places: dict[Tensor, list[Place]], dtype: torch.dtype | None) -> None:
        self.places, self.shards = places, list(places)
        self.in_backward = False  # whether backward has gathered the weights, and still needs them
        self.backward_id = -1  # autograd's number for the backward that gathered them
        self.full = [weight.new_empty(weight.shape, dtype=dtype) for weight in self.shards]
        for weight in self.shards:
            shape = [1] * (weight.dim() - 1) + [-1]  # flat, but weight decay often goes by `dim()`
            weight.data = cut(weight.data)[dist.get_rank()].view(shape).clone()
        self.free()

    def run(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Take the place of a module's `forward`."""
        if self.in_backward:  # then this is a recomputation, and the weights are here already
            return forward(*args, **kwargs)
        weights = AllGather.apply(self, *self.shards)
        self.install(weights)
        try:
            result = forward(*args, **kwargs)
            return tree_map(partial(self.watch, weights), result)  # enters tuples, lists and dicts
        finally:
            self.free()

    def watch(self, weights: Sequence[Tensor], output: Any) -> Any:
        """Have backward gather the weights when it reaches this part of the unit's result."""
        if not isinstance(output, Tensor):
            if torch.is_grad_enabled() and not isinstance(output, HOLDS_NO_TENSOR):
                raise TypeError(
                    f"a unit's result has a {type(output).__name__}, in which Zero3 cannot find "
                    "the tensors: return them in a tuple, a named tuple, a list or a dict"
                )
            return output
        output = output.clone()  # a view could be one of a weight, or lose its hook to a `+=`
        if output.requires_grad:
            output.register_hook(lambda _: self.before_backward(weights))
        return output

    def before_backward(self, weights: Sequence[Tensor]) -> None:
        if not self.in_backward:
            self.in_backward = True
            self.backward_id = torch._C._current_graph_task_id()
            self.gather()
            self.install(weights)  # for a recomputation to find
            # A frozen unit never gets to `AllGather.backward`, so free it when backward ends.
            torch.autograd.Variable._execution_engine.queue_callback(self.free)

    def gather(self) -> None:
        rounded = [shard.to(full.dtype) for shard, full in zip(self.shards, self.full, strict=True)]
        gathered = all_gather(rounded, [full.shape for full in self.full])
        for full, values in zip(self.full, gathered, strict=True):
            full.untyped_storage().resize_(full.nbytes)
            full.data.copy_(values)  # without `.data`, autograd would object to the change

    def free(self) -> None:
        """Autograd has saved the full weights, so we take the memory from under its tensors."""
        for full in self.full:
            full.untyped_storage().resize_(0)
        self.install(self.shards)
        self.in_backward = False

    def install(self, weights: Sequence[Any]) -> None:
        """Choose what the modules find when they read `self.weight`."""
        for weight, places in zip(weights, self.places.values(), strict=True):
            for module, name in places:
                module._parameters[name] = weight


class AllGather(torch.autograd.Function):
    """Shards in, full weights out. Its backward runs once the unit's gradients are all finished."""

    @staticmethod
    def forward(ctx: Any, unit: Unit, *shards: Tensor) -> tuple[Tensor, ...]:
        ctx.unit = unit
        unit.gather()
        return tuple(full.detach() for full in unit.full)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        ctx.unit.free()
        # A reentrant checkpoint starts a backward of its own, which frees the weights too early.
        if ctx.unit.backward_id != torch._C._current_graph_task_id():
            raise RuntimeError(
                "backward reached a unit's weights, but not through its result: return all that "
                "the loss needs, and give a checkpoint inside a unit use_reentrant=False"
            )
        return None, *reduce_scatter(gradients, ctx.unit.shards)


def find_places(module: nn.Module) -> dict[Tensor, list[Place]]:
    places: dict[Tensor, list[Place]] = {}
    for path, weight in module.named_parameters(remove_duplicate=False):
        parent, _, name = path.rpartition(".")
        places.setdefault(weight, []).append((module.get_submodule(parent), name))
    return places


def cut(tensor: Tensor) -> Tensor:
    """Flatten a tensor and pad it with zeros, into a matrix whose row r is rank r's shard."""
    padding = -tensor.numel() % dist.get_world_size()
    return nn.functional.pad(tensor.flatten(), (0, padding)).view(dist.get_world_size(), -1)


def all_gather(shards: Sequence[Tensor], shapes: Sequence[torch.Size]) -> list[Tensor]:
    """Rebuild full tensors from every rank's shards of them, in one collective."""
    flat = torch.cat([shard.flatten() for shard in shards])
    gathered = flat.new_empty(dist.get_world_size(), len(flat))
    dist.all_gather(list(gathered), flat)
    pieces = gathered.split([shard.numel() for shard in shards], dim=1)
    return [p.flatten()[: s.numel()].view(s) for p, s in zip(pieces, shapes, strict=True)]


def reduce_scatter(gradients: Sequence[Tensor], shards: Sequence[Tensor]) -> list[Tensor]:
    """Return this rank's shards of the mean gradients. The sum is in the shards' type, not half."""
    flat = torch.cat([cut(g).to(s.dtype) for g, s in zip(gradients, shards, strict=True)], dim=1)
    total = torch.empty_like(flat[0])
    dist.reduce_scatter(total, list(flat))
    means = (total / dist.get_world_size()).split([shard.numel() for shard in shards])
    return [mean.view_as(shard) for mean, shard in zip(means, shards, strict=True)]
