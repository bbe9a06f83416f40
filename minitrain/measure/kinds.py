"""What each piece of memory is for.

Nothing about a new tensor says what it will become: a gradient starts as the output of a matmul
like any other. So each allocation is named once its purpose shows, and has that name from birth.
"""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook

from minitrain.measure.ledger import Allocation, Ledger, storages_in
from minitrain.rank_state import on_this_rank

# If two names fit, the earlier wins: autograd saves weights too, but they are not activations.
KINDS = ("parameters", "optimizer state", "gradients", "activations", "temporaries")


class Kinds:
    """The names of a ledger's allocations. One that never gets a name is a temporary."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._names: dict[Allocation, str] = {}
        self._parameters: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()

    def of(self, allocation: Allocation) -> str:
        return self._names.get(allocation, "temporaries")

    def name(self, allocation: Allocation, kind: str) -> None:
        self._names[allocation] = min(self.of(allocation), kind, key=KINDS.index)

    def learn_from(self, owner: Any) -> None:
        """Name what an optimizer, a module, `MasterWeights` or a parameter holds."""
        if isinstance(owner, Optimizer):
            self._name_all(list(owner.state.values()), "optimizer state")
            parameters = [p for group in owner.param_groups for p in group["params"]]
        elif isinstance(owner, Tensor):
            parameters = [owner]
        elif isinstance(owner, nn.Module):
            parameters = [*owner.parameters(), *owner.buffers()]
        elif hasattr(owner, "parameters"):
            parameters = list(owner.parameters())
        else:
            raise TypeError(f"expected a model, an optimizer or a tensor, not {owner!r}")
        self._name_all(parameters, "parameters")
        # A meta parameter could not be made real while we had even a weak reference to it.
        leaves = [p for p in parameters if p.is_leaf and not p.is_meta]
        self._name_all([p.grad for p in leaves], "gradients")
        self._parameters.update({id(p): p for p in leaves})

    def name_gradients(self) -> None:
        self._name_all([p.grad for p in self._parameters.values()], "gradients")

    @contextmanager
    def listening(self) -> Iterator[None]:
        """Learn from every module that is called and every optimizer that steps."""
        learn = on_this_rank(lambda owner, *_: self.learn_from(owner))
        with register_module_forward_pre_hook(learn), register_optimizer_step_post_hook(learn):
            yield

    def _name_all(self, tensors: Any, kind: str) -> None:
        for storage in storages_in(tensors):
            self.name(self._ledger.see(storage, new=False), kind)
