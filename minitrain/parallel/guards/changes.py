"""What has happened to a sharded model since it was wrapped, looked into before each forward."""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from minitrain.nested import tensors_in
from minitrain.parallel.backward_pass import in_backward
from minitrain.parallel.data_parallel import BUCKET_BYTES, Reducer
from minitrain.parallel.guards.guarded_unit import GuardedUnit
from minitrain.parallel.guards.replicas import Replicas
from minitrain.parallel.parts import compute_dtype_of
from minitrain.parallel.shard import is_shard
from minitrain.parallel.unit import Policy
from minitrain.torch_internals import slots_of

Place = tuple[nn.Module, str]


class Changes:
    """Take in new parameters and unfrozen ones, and refuse what cannot be done to a shard.

    A parameter that was added or replaced stays whole on every rank, as under `DataParallel`.
    """

    def __init__(
        self, root: nn.Module, units: list[GuardedUnit], policy: Policy, dtype: torch.dtype | None
    ) -> None:
        self.root, self.units, self.policy, self.compute_dtype = root, units, policy, dtype
        self.shard_at = {
            place: shard
            for unit in units
            for shard, home in zip(unit.shards, unit.homes, strict=True)
            for place in home
        }
        self.newcomers: dict[Place, Tensor] = {}
        self.outermost: nn.Module | None = None  # the root, or a unit that was called by itself
        self.give_masters()

    @cached_property
    def replicas(self) -> Replicas:
        return Replicas(self.root, Reducer(self.policy.mean, BUCKET_BYTES), self.policy)

    def before_forward(self, module: nn.Module, _inputs: Any) -> None:
        if module is not self.root and self.outermost is not None:
            return
        self.after_forward(self.outermost)  # Ctrl-C skips even the hooks that are always called
        if not in_backward():
            self.check_shards()
            self.give_masters()
            self.newcomers = self.find_newcomers()
            if self.newcomers:
                self.replicas.before_forward()
        self.outermost = module
        casts: dict[Tensor, Tensor] = {}
        for (holder, name), parameter in self.newcomers.items():
            dtype = compute_dtype_of(parameter, holder, self.compute_dtype)
            slots_of(holder)[0][name] = casts.setdefault(parameter, parameter.to(dtype))

    def after_forward(self, module: nn.Module | None, _inputs: Any = (), output: Any = ()) -> None:
        if module is not None and module is self.outermost:
            self.outermost = None
            for (holder, name), parameter in self.newcomers.items():
                slots_of(holder)[0][name] = parameter
            for tensor in tensors_in(output) if self.newcomers else ():
                if tensor.grad_fn:
                    tensor.register_hook(self.begin_reducing)

    def begin_reducing(self, _gradient: Tensor) -> None:
        """Even a pass that leaves the new parameters out reduces what they have accumulated."""
        self.replicas.before_backward()
        if self.replicas.reducer.nodes:
            self.replicas.reducer.begin(None)

    def check_shards(self) -> None:
        for unit in self.units:
            for shard, shape in zip(unit.shards, unit.shard_shapes, strict=True):
                if (shard.dtype, shard.device, shard.shape) != (unit.dtype, unit.device, shape):
                    raise RuntimeError(
                        f"a weight of {unit.name} was cast, moved or resized after Sharded: do "
                        "that before, or pass compute_dtype. To set values, use load_state_dict"
                    )

    def give_masters(self) -> None:
        """With a compute type, shards that train are masters, and half precision will not do."""
        for unit in self.units if self.compute_dtype else ():
            if unit.dtype.itemsize < 4 and any(shard.requires_grad for shard in unit.shards):
                unit.dtype = torch.float32
                with torch.inference_mode(False):
                    for shard in unit.shards:
                        shard.data = shard.data.float()

    def find_newcomers(self) -> dict[Place, Tensor]:
        newcomers: dict[Place, Tensor] = {}
        for path, module in self.root.named_modules():
            for name, parameter in slots_of(module)[0].items():
                shard = self.shard_at.get((module, name))
                if parameter is shard or not isinstance(parameter, nn.Parameter):
                    continue
                if is_shard(parameter) or (shard is not None and _is_made_from(parameter, shard)):
                    raise RuntimeError(
                        f"{f'{path}.{name}'.lstrip('.')} was tied to a shard, or made from one, "
                        "which is only a part of the weight: do that before Sharded"
                    )
                newcomers[module, name] = parameter
        return newcomers


def _is_made_from(parameter: Tensor, shard: Any) -> bool:
    """Recognise, for one, what `load_state_dict(assign=True)` leaves."""
    return parameter.shape == shard.shape and not shard.is_whole
