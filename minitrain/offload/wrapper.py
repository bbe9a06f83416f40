"""`Offloaded`: the units of offloaded.py on any module, with their guards."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from os import PathLike
from pathlib import Path
from types import MethodType
from typing import Any, Literal, NoReturn, TypeVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from minitrain.offload.disk import File, OnDisk, ReadAhead
from minitrain.offload.offloaded import Files, OffloadedUnit, move_state_to, step_piece_by_piece
from minitrain.parallel.backward_pass import in_backward
from minitrain.parallel.full_state import put_together
from minitrain.parallel.guards.guarded_unit import GuardedUnit
from minitrain.parallel.materialise import Init
from minitrain.parallel.shard import check_element_wise, element_wise_only, is_offloaded
from minitrain.parallel.sharded import Sharded
from minitrain.parallel.transfer import Transfer
from minitrain.torch_internals import version_of

AnyOptimizer = TypeVar("AnyOptimizer", bound=Optimizer)


class Offloaded(Sharded):
    """Keep the weights and gradients of `module` in files in `folder`, and read a unit at a time.

    It is `Sharded` at stage 3, whose other arguments it shares, and it needs no ranks. Pass the
    optimizer through `offload`, and its state goes to the disk as well.

    Outside forward and backward, a parameter holds only NaN, and its `.grad` is an `OnDisk`. Read
    and set the weights with `full_state_dict` and `load_full_state_dict`.
    """

    _needs_ranks = False

    def __init__(
        self,
        module: nn.Module,
        units: Iterable[nn.Module],
        folder: str | PathLike[str],
        compute_dtype: torch.dtype | None = None,
        reduction: Literal["mean", "sum"] = "mean",
        init: Init | None = None,
        device: torch.device | str = "cpu",
        cast_inputs: bool = True,
    ) -> None:
        self.files: Files = defaultdict(partial(File, Path(folder)))
        self.files["weight"]  # a folder that will not do fails here, before the module is changed
        in_order: list[GuardedOffloadedUnit] = []
        self._make_unit = partial(
            GuardedOffloadedUnit, self.files, bool(compute_dtype), in_order, ReadAhead()
        )
        super().__init__(
            module, units, 3, compute_dtype, reduction, None, init, device, cast_inputs
        )
        for holder in module.modules():
            if any(map(is_offloaded, holder.parameters(recurse=False))):
                holder.register_state_dict_pre_hook(_refuse_state_dict)
                holder.register_load_state_dict_pre_hook(_refuse_loading)

    def offload(self, optimizer: AnyOptimizer) -> AnyOptimizer:
        """Make an element-wise optimizer step on the files, and keep its state there. Return it."""
        check_element_wise(optimizer)
        if getattr(optimizer, "minds_places", False):
            raise TypeError(f"{type(optimizer).__name__} cannot step on the files: use AdamW")
        files = self.files

        def step_on_piece() -> None:
            with element_wise_only(optimizer):
                type(optimizer).step(optimizer)

        def step(optimizer: Optimizer, closure: Callable[[], Any] | None = None) -> Any:
            loss = closure() if closure else None
            step_piece_by_piece(optimizer, step_on_piece, files)
            return loss

        optimizer.step = MethodType(step, optimizer)  # type: ignore[method-assign]
        for shard in filter(is_offloaded, list(optimizer.state)):
            optimizer.state[shard] = move_state_to(files, optimizer.state[shard], shard)
        return optimizer

    def full_state_dict(self) -> dict[str, Tensor]:
        """Return the module's whole state dict, in memory. `whole_units` takes less of that."""
        unsharded: dict[Tensor, Tensor] = {}
        for unit in self._units:
            unsharded |= put_together(unit, _values)
        return {
            name: unsharded[t] if is_offloaded(t) else t.detach().to("cpu", copy=True)
            for name, t in self.module.state_dict(keep_vars=True).items()
        }

    @torch.no_grad()
    def load_full_state_dict(self, state: Mapping[str, Tensor]) -> None:
        """Load an unsharded module's state dict. Every rank must be given the same."""
        own = self.module.state_dict(keep_vars=True)
        if odd_names := own.keys() ^ state.keys():
            raise ValueError(f"not in both the model and the state: {', '.join(sorted(odd_names))}")
        for name, values in {name: self.shard_of(own[name], state[name]) for name in own}.items():
            if is_offloaded(own[name]):
                own[name].on_disk[:] = values
            else:
                own[name].copy_(values)

    def whole_units(
        self, pick: Callable[[Tensor], Any] = Tensor.detach, frozen: bool = True
    ) -> Iterator[dict[str, Tensor]]:
        """Yield one unit's weights after another, or `pick(shard)`, which may be on the disk."""
        read = _values if pick is Tensor.detach else lambda p: _values(pick(p))
        return super().whole_units(read, frozen)

    def __reduce_ex__(self, _protocol: Any) -> NoReturn:
        _refuse_copy()


class GuardedOffloadedUnit(GuardedUnit, OffloadedUnit):
    """It also reads the next unit ahead, and notices writes to the NaN in its shards."""

    shards: list[Any]

    def __init__(
        self, files: Files, masters: bool, units: list[Any], ahead: ReadAhead, *args: Any
    ) -> None:
        super().__init__(*args)
        if masters and self.dtype.itemsize < 4 and any(s.requires_grad for s in self.shards):
            self.dtype = torch.float32
            for shard in self.shards:
                shard.data = shard.data.float()
        self.move_to(files)
        for shard in self.shards:
            shard.is_whole = False
        self.untouched = self.writes_to_shards()
        self.units, self.index, self.ahead = units, len(units), ahead
        units.append(self)

    def writes_to_shards(self) -> int:
        return self.data_version + sum(map(version_of, self.shards))

    def gather(self) -> None:
        if self.writes_to_shards() != self.untouched:
            raise RuntimeError(
                f"a weight of {self.name} was written to, but its values are on the disk: set "
                "them before Offloaded, or with load_full_state_dict"
            )
        super().gather()

    def gather_into(self, flat: Tensor, what: str) -> Transfer:
        transfer = super().gather_into(flat, what)
        # Guess that units run in the order of the modules. A wrong guess costs only its reading.
        following = self.units[(self.index + (-1 if in_backward() else 1)) % len(self.units)]
        self.ahead.start([shard.on_disk for shard in following.shards])
        return transfer

    @torch.no_grad()
    def keep_writes(self) -> None:
        for shard, slot in zip(self.shards, self.layout.own_shards(self.flat), strict=True):
            stored, writes = shard.on_disk.read(), shard.on_disk.writes
            if not (same := stored.to(slot.dtype) == slot).all():
                shard.on_disk[:] = torch.where(same, stored, slot)
                shard.on_disk.writes = writes  # backward will find what forward has left

    def await_gradient(self, shard: Tensor) -> bool:
        return isinstance(shard.grad, Tensor)

    def _state(self) -> NoReturn:
        _refuse_copy()


def _values(source: Any) -> Tensor:
    source = source.on_disk if is_offloaded(source) else source
    return source.read() if isinstance(source, OnDisk) else source.detach()


def _refuse_state_dict(_module: nn.Module, _prefix: str, keep_vars: bool) -> None:
    if not keep_vars:
        raise RuntimeError("the weights are on the disk: call Offloaded's full_state_dict()")


def _refuse_loading(*_: Any) -> NoReturn:
    raise RuntimeError("the weights are on the disk: call Offloaded's load_full_state_dict()")


def _refuse_copy() -> NoReturn:
    raise TypeError("an offloaded model cannot be copied or pickled: take its full_state_dict()")
