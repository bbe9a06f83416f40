"""From shards to full tensors and back, for saving and loading a model."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from minitrain.parallel.collectives import start_all_gather
from minitrain.parallel.shard import start_of
from minitrain.parallel.strides import in_memory_order
from minitrain.parallel.unit import Unit

Homes = dict[Tensor, tuple[Unit, int]]  # each shard's unit, and its index there


@torch.no_grad()
def put_together(unit: Unit, pick: Callable[[Tensor], Tensor]) -> dict[Tensor, Tensor]:
    """All-gather `pick(shard)` for each shard, such as its values or Adam's moment of it."""
    layout = unit.layout
    flat = layout.new_flat(unit.dtype, unit.device)
    for slot, shard in zip(layout.own_shards(flat), unit.shards, strict=True):
        slot.copy_(pick(shard))
    start_all_gather(flat, f"gathering {unit.name} to be saved").wait()
    unsharded = (
        whole.to("cpu", copy=True, memory_format=torch.contiguous_format)
        for whole in layout.unflatten(flat)
    )
    return dict(zip(unit.shards, unsharded, strict=True))


def cut_out(unit: Unit, index: int, whole: Tensor) -> Tensor:
    """Return this rank's piece of a tensor with the shape of the unit's parameter `index`."""
    layout, shard = unit.layout, unit.shards[index]
    if whole.shape != layout.shapes[index]:
        raise ValueError(
            f"expected the shape {tuple(layout.shapes[index])}, not {tuple(whole.shape)}"
        )
    start = start_of(shard)
    return in_memory_order(layout, index, whole)[start : start + shard.numel()].view(shard.shape)


def warn_of_shards(is_root: bool, _module: nn.Module, prefix: str, keep_vars: bool) -> None:
    """A hook before `state_dict`. With `keep_vars`, the caller gets shards that say they are."""
    if (is_root or not prefix) and not keep_vars:
        warnings.warn(
            "the state_dict of a sharded model has only this rank's shards. To save the model, "
            "call the wrapper's full_state_dict() on every rank",
            stacklevel=3,
        )


def cut_to_shards(
    homes: Homes, module: nn.Module, state: dict[str, Any], prefix: str, *_: Any
) -> None:
    """A hook before `load_state_dict`, which lets it take whole weights as well as shards."""
    for name, shard in module.named_parameters(prefix.removesuffix("."), remove_duplicate=False):
        if shard in homes and isinstance(whole := state.get(name), Tensor):
            unit, index = homes[shard]
            if whole.shape == unit.layout.shapes[index]:
                state[name] = cut_out(unit, index, whole)
