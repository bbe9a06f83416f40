"""The units that `Sharded` is made of: chapter 9's and 10's, with their guards."""

import warnings
from copy import deepcopy
from functools import partial
from typing import Any

from torch import Tensor

from minitrain.parallel.backward_pass import in_backward
from minitrain.parallel.guards.strays import Strays
from minitrain.parallel.guards.unit_gradients import GradientGuards
from minitrain.parallel.guards.unit_weights import WeightGuards
from minitrain.parallel.overlap import Overlap, TunedUnit
from minitrain.parallel.shard import make_shard


class GuardedUnit(WeightGuards, GradientGuards):
    """It can also be copied."""

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        copy = memo[id(self)] = object.__new__(type(self))
        copy.__setstate__(deepcopy(self._state(), memo))
        return copy

    def __getstate__(self) -> dict[str, Any]:
        warnings.warn("this pickles one rank's shards: save `full_state_dict()`", stacklevel=1)
        return self._state()

    def _state(self) -> dict[str, Any]:
        """Leave out the full weights, which may be freed, and the gradients, as torch does."""
        blank: dict[str, Any] = {
            "gathered": None,
            "arriving": None,
            "unreduced": [],
            "stand_ins": {},
        }
        return {**vars(self), **blank, "flat": self.flat.dtype, "strays": Strays()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        for shard in self.shards:
            make_shard(shard, shard.is_whole, self.data_writes)
        self.mark_starts()
        self.flat = self.layout.new_flat(state["flat"], self.device)
        self.storage.resize_(0)


class GuardedTunedUnit(GuardedUnit, TunedUnit):
    @property
    def has_weights(self) -> bool:
        # Weights kept from forward must still be asked for, or another unit's gather frees them.
        return super().has_weights and not (self in self.overlap.behind and in_backward())

    def await_gradient(self, shard: Tensor) -> bool:
        self.overlap.finish_reduction()
        return super().await_gradient(shard)


class GuardedOverlap(Overlap):
    def make_unit(self, *args: Any) -> GuardedUnit:
        return GuardedTunedUnit(self, *args)

    def __reduce__(self) -> Any:
        return partial(GuardedOverlap, self.tuning), ()  # a copy has nothing under way
