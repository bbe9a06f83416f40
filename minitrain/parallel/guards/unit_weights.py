"""A unit whose weights may be written to, replaced, or read after they have left it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, UntypedStorage, nn

from minitrain.parallel.backward_pass import clean_up_after_backward, in_backward
from minitrain.parallel.checks import check_backward
from minitrain.parallel.guards.full_weight import FullWeight, mark_as_full_weight
from minitrain.parallel.guards.strays import Strays
from minitrain.parallel.shard import Shard, make_shard, new_counter
from minitrain.parallel.transfer import Transfer
from minitrain.parallel.unit import Places, Unit
from minitrain.torch_internals import has_storage, slots_of, version_of


class WeightGuards(Unit):
    shards: list[Shard]  # type: ignore[assignment]
    arriving: Transfer | None = None

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.data_writes = new_counter()
        for shard, shape in zip(self.shards, self.layout.shapes, strict=True):
            is_whole = self.layout.world_size == 1 and shard.shape == shape
            make_shard(shard, is_whole, self.data_writes)
        self.mark_starts()
        self.homes = self.places  # `places` is those that nobody has given another tensor since
        self.shard_shapes = [shard.shape for shard in self.shards]
        self.data_version_gathered = self.data_version
        self.is_installed = self.may_be_written = False
        self.strays = Strays()
        # Attention's fused kernel for evaluation is only for weights of the plain class.
        attention = nn.MultiheadAttention  # noqa: TID251
        holders = (module for places in self.places for module, _ in places)
        self.has_fused_attention = any(isinstance(module, attention) for module in holders)

    def mark_starts(self) -> None:
        """Tell each shard how many elements of its parameter lie on earlier ranks."""
        for shard, (start, _) in zip(self.shards, self.layout.spans, strict=True):
            shard.start = max(self.layout.rank * self.layout.shard_size - start, 0)

    @property
    def data_version(self) -> int:
        return version_of(self.data_writes)

    @property
    def is_stale(self) -> bool:
        return super().is_stale or self.data_version_gathered != self.data_version

    def start_gather(self) -> Transfer:
        self.data_version_gathered = self.data_version
        return super().start_gather()

    def install(self, tensors: Sequence[Tensor]) -> None:
        was_installed, self.is_installed = self.is_installed, tensors is not self.shards
        if self.is_installed:
            self.strays.start(self.flat, tensors)
            self.places = [
                home if self.holds(home, shard) else [p for p in home if self.is_ours(*p)]
                for shard, home in zip(self.shards, self.homes, strict=True)
            ]
            if torch.is_grad_enabled() or not self.has_fused_attention:
                for tensor in tensors:
                    if type(tensor) is Tensor:
                        mark_as_full_weight(tensor, self)
        if self.is_installed or was_installed:
            super().install(tensors)

    @staticmethod
    def holds(home: Places, shard: Tensor) -> bool:
        """Recognise the usual case quickly."""
        slots, name = slots_of(home[0][0])[0], home[0][1]
        return len(home) == 1 and name in slots and slots[name] is shard

    def is_ours(self, module: nn.Module, name: str) -> bool:
        """Say whether a place still holds a shard or a full weight, and not a user's new tensor."""
        slots, _ = slots_of(module)
        tensor = slots[name] if name in slots else None  # noqa: SIM401 (TorchScript's has no `get`)
        if tensor is None or isinstance(tensor, (Shard, FullWeight)):
            return tensor is not None
        return has_storage(tensor) and tensor.untyped_storage() is self.storage

    @torch.no_grad()
    def keep_writes(self) -> None:
        """Copy to the shards what forward has changed in the full weights, and nothing else."""
        for shard, slot in zip(self.shards, self.layout.own_shards(self.flat), strict=True):
            shard.data.copy_(torch.where(shard.to(slot.dtype) == slot, shard, slot))
        self.data_version_gathered = self.data_version

    def release(self) -> None:
        if self.may_be_written and self.is_installed and not (self.is_stale or in_backward()):
            self.keep_writes()
        if self.is_installed and self.policy.stage == 3 and not in_backward():
            for view in self.strays.find(self.flat):
                if type(view) is Tensor:
                    mark_as_full_weight(view, self)
                else:  # it has a class of its own to keep
                    view.data = view.data.clone()
        self.may_be_written, self.strays.known = False, []
        super().release()

    # The rest is what `FullWeight` asks for.

    @property
    def storage(self) -> UntypedStorage:
        return self.flat.untyped_storage()

    @property
    def has_weights(self) -> bool:
        return self.arriving is None and (self.storage.nbytes() > 0)

    def demand_weights(self) -> None:
        if self.has_weights:
            return
        if not in_backward():
            raise RuntimeError(
                f"a weight of {self.name}, or a view of one, was used after that unit's forward "
                "had freed it: keep a clone of it, or return it from the unit"
            )
        self.gather()
        clean_up_after_backward(self.release)

    def before_node(self, version: int, _gradients: Any) -> None:
        if not self.is_installed:  # so the schedule has not seen this part of backward coming
            check_backward(self.name, weights_changed=version != self.version)
            self.demand_weights()
