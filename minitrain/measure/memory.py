"""The memory meter: how many bytes of tensors are alive after each operation, and what for."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, UntypedStorage, nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook

from minitrain.common.nested import tensors_in
from minitrain.common.rank_state import on_this_rank
from minitrain.common.torch_internals import (
    TorchDispatchMode,
    after_backward,
    current_graph_task_id,
    in_backward,
)
from minitrain.measure.ledger import Allocation, Ledger, ResizeAwareLedger, storages_in

# If two names fit, the earlier wins: autograd saves weights too, but they are not activations.
KINDS = ("parameters", "optimizer state", "gradients", "activations", "temporaries")


@dataclass(frozen=True)
class Moment:
    """The bytes of each kind that were alive just as `operation` finished."""

    operation: str
    in_backward: bool
    by_kind: dict[str, int]

    @property
    def total(self) -> int:
        """The bytes of all kinds together."""
        return sum(self.by_kind.values())


@dataclass(repr=False)
class Memory:
    """What `measure_memory` saw. It can be read once the block has ended."""

    _timeline: list[Moment] = field(default_factory=list)

    @property
    def timeline(self) -> list[Moment]:
        """A moment on entry, one for each operation, and one on exit."""
        if not self._timeline:
            raise RuntimeError("read the result of measure_memory after its `with` block")
        return self._timeline

    @property
    def at_peak(self) -> Moment:
        """The first moment at which the most was alive."""
        return max(self.timeline, key=lambda moment: moment.total)

    @property
    def peak(self) -> int:
        """The most bytes that were alive at once, above the level on entry."""
        return self.at_peak.total - self.timeline[0].total

    def most(self, kind: str) -> int:
        """Return the most bytes that one kind held at once, counting those from before entry."""
        if kind not in KINDS:
            raise ValueError(f"kind must be one of {KINDS}, not {kind!r}")
        return max(moment.by_kind[kind] for moment in self.timeline)


@contextmanager
def measure_memory(*owners: Any, device: str | torch.device | None = None) -> Iterator[Memory]:
    """Follow the memory of tensors through a block of code.

    Older tensors are found as the block uses them. Pass models and optimizers as `owners` to have
    them counted even if it does not, as when it begins by freeing old gradients. One `device` is
    reported: by default the GPU if the block used one, and otherwise the CPU.
    """
    memory, meter = Memory(), _Meter()
    with meter.ledger.open(), meter.kinds.listening():
        for owner in owners:
            meter.kinds.learn_from(owner)
        try:
            with meter:
                yield memory
        finally:
            memory._timeline = meter.finish(device)


class _Meter(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.ledger = ResizeAwareLedger()
        self.kinds = _Kinds(self.ledger)
        self.operations = [("entry", False, 0)]  # each with the ledger's length when it finished
        self.from_forward: set[Allocation] = set()
        self.backward_is_due = False
        self.backward_pass = -1  # autograd's number for the latest one
        self.gloos_copies: list[torch.Size] = []

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        in_forward = not in_backward() or torch.is_grad_enabled()  # recomputation is forward too
        # A view does not mean that backward has taken over: pack hooks make them in mid-forward.
        if self.backward_is_due and not in_forward and not op.is_view:
            self.name_activations()
        if not in_forward and self.backward_pass != current_graph_task_id():  # a new one has begun
            self.backward_pass = current_graph_task_id()
            after_backward(self.kinds.name_gradients)

        # `torch.tensor(...)` allocates out of sight, and then shows its result to `lift_fresh`.
        # So does gloo, the library that will connect several processes from chapter 7 on.
        fresh = op is torch.ops.aten.lift_fresh.default or self.shows_gloos_copy(op, args)
        inputs = tensors_in((args, kwargs))
        touched = [self.ledger.see(storage, new=fresh) for storage in storages_in(inputs)]
        result = op(*args, **(kwargs or {}))
        touched += [self.ledger.see(storage, new=True) for storage in storages_in(result)]
        self.operations.append((op.__name__, in_backward(), len(self.ledger.changes)))

        if in_forward:
            self.from_forward.update(touched)
            self.backward_is_due |= torch.is_grad_enabled() and any(x.requires_grad for x in inputs)
        for tensor in inputs:
            if isinstance(tensor, nn.Parameter):
                self.kinds.learn_from(tensor)
        return result

    def shows_gloos_copy(self, op: Any, args: Any) -> bool:
        """gloo's reduce-scatter of one tensor copies it out of sight, and later splits the copy.

        If we took the copy for an older tensor, it would count from the start of the measurement.
        """
        if op.__name__.startswith(("_reduce_scatter_base_", "reduce_scatter_tensor_coalesced_")):
            self.gloos_copies += [x.shape for x in tensors_in(args[1]) if x.is_cpu]
        elif op is torch.ops.aten.split.Tensor and args[0].shape in self.gloos_copies:
            self.gloos_copies.remove(args[0].shape)
            return True
        return False

    def see_storage(self, storage: UntypedStorage, new: bool) -> None:
        """Take note of memory that no operation shows. The pool of spare buffers calls this."""
        self.ledger.see(storage, new)

    def name_activations(self) -> None:
        """An activation is whatever forward has left alive when backward takes over."""
        for allocation in self.from_forward:
            if allocation.size:
                self.kinds.name(allocation, "activations")
        self.from_forward.clear()
        self.backward_is_due = False

    def finish(self, device: str | torch.device | None) -> list[Moment]:
        """Replay the ledger, now that every allocation has its name."""
        self.ledger.notice_resizes()
        if self.backward_is_due:
            self.name_activations()
        self.kinds.name_gradients()
        changes = [*self.ledger.opening.items(), *self.ledger.changes]
        self.operations.append(("exit", False, len(self.ledger.changes)))
        wanted = torch.device(device) if device else _gpu_or_cpu(changes)

        timeline, level, start = [], dict.fromkeys(KINDS, 0), 0
        for operation, backward, length in self.operations:
            end = len(self.ledger.opening) + length
            for allocation, change in changes[start:end]:
                place = allocation.device
                if place.type == wanted.type and wanted.index in (None, place.index or 0):
                    level[self.kinds.of(allocation)] += change
            timeline.append(Moment(operation, backward, level.copy()))
            start = end
        return timeline


class _Kinds:
    """What each of a ledger's allocations is for. One that never gets a name is a temporary.

    Nothing about a new tensor says what it will become: a gradient starts as the output of a matmul
    like any other. So an allocation is named once its purpose shows, and has that name from birth.
    """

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


def _gpu_or_cpu(changes: list[tuple[Allocation, int]]) -> torch.device:
    devices = (allocation.device for allocation, _ in changes)
    return next((d for d in devices if d.type not in ("cpu", "meta")), torch.device("cpu"))
