"""Facts about a parameter: whether it has an fp32 master, or is a replica.

They are kept here so that mixed precision and sharding can ask without importing each other.
"""

from typing import Any

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

# Masters are noted here, not on the model, which can therefore still be copied and pickled.
_master_of = WeakIdKeyDictionary()
# For each parameter that is whole on every rank, a weak reference to what reduces its gradient:
# the latest wrapper to be made or called. A model whose wrapper is gone is plain again.
reduced_by: Any = WeakIdKeyDictionary()


def master_of(weight: Tensor) -> Tensor:
    """Return the tensor that collects the gradients of `weight`: its master, or else itself."""
    return _master_of.get(weight, weight)


def is_replica(parameter: Tensor) -> bool:
    return parameter in reduced_by and reduced_by[parameter]() is not None
