"""The traffic meter: how many bytes this rank sends to the others."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch.distributed as dist

from minitrain.common.nested import tensors_in
from minitrain.common.torch_internals import TorchDispatchMode, dispatch_modes

# For each operation: the argument that holds its data, and how many times that size a rank sends on
# average, at world size n. A send is exact. For a collective, it follows from gloo's algorithm.
_SENT: dict[str, tuple[int, Callable[[int], float]]] = {
    "send": (0, lambda n: 1),
    "allreduce_": (0, lambda n: 2 * (n - 1) / n),
    "broadcast_": (0, lambda n: (n - 1) / n),
    "allgather_": (1, lambda n: n - 1),
    "_allgather_base_": (1, lambda n: n - 1),
    "alltoall_base_": (1, lambda n: (n - 1) / n),
    "reduce_scatter_": (1, lambda n: 2 * (n - 1) / n),  # an all-reduce in disguise
    "_reduce_scatter_base_": (1, lambda n: 2 * (n - 1) / n),
}
_SILENT = {"recv_", "recv_any_source_", "barrier", "monitored_barrier_"}


@dataclass
class Traffic:
    """What `measure_traffic` saw. `by_operation` has the bytes, and `calls` the counts."""

    by_operation: Counter[str] = field(default_factory=Counter)
    calls: Counter[str] = field(default_factory=Counter)

    @property
    def sent(self) -> int:
        """The bytes that this rank sent, without the transport's own headers."""
        return self.by_operation.total()


@contextmanager
def measure_traffic() -> Iterator[Traffic]:
    """Count the bytes that a block of code sends through torch.distributed."""
    with _Meter() as meter:
        yield meter.traffic


def count_simulated(name: str, data: Any, world_size: int) -> None:
    """Tell the open meters of a simulated rank's call, which no dispatch mode sees."""
    for mode in dispatch_modes():
        if isinstance(mode, _Meter) and _sends(name):
            mode.count(name, data, world_size)


def _sends(name: str) -> bool:
    if name not in _SENT and name not in _SILENT:
        raise NotImplementedError(f"the traffic meter has no formula for {name}")
    return name in _SENT


class _Meter(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.traffic = Traffic()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(kind.__name__ == "DTensor" for kind in types):
            return NotImplemented  # it goes first, so that we see the calls that it makes
        name = op.overloadpacket.__name__
        if op.namespace == "_c10d_functional":  # DTensor's, which would otherwise count as nothing
            raise NotImplementedError(f"the traffic meter has no formula for functional {name}")
        if op.namespace == "c10d" and _sends(name):
            position = _SENT[name][0]
            self.count(name, args[position], dist.ProcessGroup.unbox(args[position + 1]).size())
        return op(*args, **(kwargs or {}))

    def count(self, name: str, data: Any, world_size: int) -> None:
        size = sum(tensor.nbytes for tensor in tensors_in(data))
        self.traffic.by_operation[name.strip("_")] += round(size * _SENT[name][1](world_size))
        self.traffic.calls[name.strip("_")] += 1
