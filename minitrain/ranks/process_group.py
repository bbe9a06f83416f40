"""The process group of simulated ranks: what each of `torch.distributed`'s calls means.

torch hands every call to a method of its group, and lets a backend of our own supply that group.
"""

from collections.abc import Callable, Hashable, Sequence
from functools import partial, reduce
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from minitrain.common.torch_internals import unseen
from minitrain.measure.traffic import count_simulated
from minitrain.ranks.exchange import Call, Combine, Exchange, Handle
from minitrain.ranks.memory_checks import Mistake
from minitrain.ranks.stacks import current_line
from minitrain.ranks.trace import size_of

PerRank = list[list[Tensor]]  # some tensors of each rank of a group

REDUCTIONS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    **dict.fromkeys(["SUM", "AVG"], torch.add),
    "PRODUCT": torch.mul,
    # Like gloo's, these keep the first value if either is NaN.
    "MAX": lambda a, b: torch.where(a < b, b, a),
    "MIN": lambda a, b: torch.where(b < a, b, a),
    "BAND": torch.bitwise_and,
    "BOR": torch.bitwise_or,
    "BXOR": torch.bitwise_xor,
}
SUMMABLE = {torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.bool}
SUMMABLE |= {torch.int64, torch.int32, torch.int8, torch.uint8}  # the types that gloo can reduce


class SimulatedGroup(dist.ProcessGroup):
    """All the ranks share the default group. Each makes its own object for any other."""

    def __init__(self, exchange: Exchange, members: Sequence[int], number: int) -> None:
        super().__init__(members.index(exchange.scheduler.running.number), len(members))  # type: ignore[call-arg]
        self._exchange, self._members, self._key = exchange, list(members), number

    @property
    def rank_state(self) -> dict[str, Any]:
        return self._exchange.scheduler.running.state

    def rank(self) -> int:
        return self._members.index(self._exchange.scheduler.running.number)

    def size(self) -> int:
        return len(self._members)

    def getBackendName(self) -> str:
        return "simulated"

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupName(self) -> str:
        return self._name

    def announce(self) -> None:
        """Real ranks meet when they make a group, and know it by how many they have made before."""
        self._start("new_group", f"of ranks {self._members}", [], [], _nothing)

    def shutdown(self) -> None:
        if self._key == 0 and not self._exchange.scheduler.is_over:
            raise Mistake(
                "destroys the process group, which all simulated ranks use: leave that out"
            )

    def barrier(self, opts: Any = None) -> Handle:
        return self._start("barrier", "", [], [], _nothing)

    def broadcast(self, tensors: list[Tensor], opts: Any) -> Handle:
        self._count("broadcast_", tensors)
        root, data = opts.rootRank, _in_memory_order(tensors)
        details = f"of {_sizes(data)} from rank {self._members[root]}"
        sides = (data, []) if self.rank() == root else ([], data)
        return self._start("broadcast", details, *sides, lambda all: [all[root]] * len(all))

    def allreduce(self, tensors: list[Tensor], opts: Any = None) -> Handle:
        self._count("allreduce_", tensors)
        data, op = _in_memory_order(tensors), _name_of(opts, tensors)
        details = f"of {_sizes(data)}, by {op}"
        return self._start("all_reduce", details, data, data, partial(_totals_for_all, op))

    def reduce(self, tensors: list[Tensor], opts: Any) -> Handle:
        self._count("reduce_", tensors)
        root, data, op = opts.rootRank, _in_memory_order(tensors), _name_of(opts, tensors)
        details = f"of {_sizes(data)} to rank {self._members[root]}, by {op}"
        outputs = data if self.rank() == root else []
        return self._start("reduce", details, data, outputs, partial(_totals_for_all, op))

    def allgather(
        self, lists: list[list[Tensor]], tensors: list[Tensor], opts: Any = None
    ) -> Handle:
        self._count("allgather_", tensors)
        return self._all_gather(lists[0], tensors[0])

    def all_gather_single(self, output: Tensor, tensor: Tensor, opts: Any = None) -> Handle:
        self._count("_allgather_base_", tensor)
        return self._all_gather(self._chunks(output), tensor)

    def gather(self, lists: list[list[Tensor]], tensors: list[Tensor], opts: Any) -> Handle:
        self._count("gather_", tensors)
        root = opts.rootRank
        outputs = self._one_for_each("gather", lists[0], tensors[0]) if self.rank() == root else []
        details = f"of {_sizes(tensors)} to rank {self._members[root]}"
        return self._start("gather", details, tensors, outputs, _gathered)

    def scatter(self, tensors: list[Tensor], lists: list[list[Tensor]], opts: Any) -> Handle:
        self._count("scatter_", lists)
        root = opts.rootRank
        parts = self._one_for_each("scatter", lists[0], tensors[0]) if self.rank() == root else []
        details = f"of {_sizes(tensors)} from rank {self._members[root]}"
        return self._start("scatter", details, parts, tensors, lambda all: [[x] for x in all[root]])

    def reduce_scatter(
        self, tensors: list[Tensor], lists: list[list[Tensor]], opts: Any = None
    ) -> Handle:
        self._count("reduce_scatter_", lists)
        return self._reduce_scatter(tensors[0], lists[0], opts)

    def reduce_scatter_single(self, output: Tensor, tensor: Tensor, opts: Any = None) -> Handle:
        self._count("_reduce_scatter_base_", tensor)
        parts = self._one_for_each("reduce_scatter", self._chunks(tensor), output)
        return self._reduce_scatter(output, parts, opts)

    def alltoall(self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None) -> Handle:
        self._count("alltoall_", inputs)
        return self._all_to_all(outputs, inputs)

    def all_to_all_single(
        self,
        output: Tensor,
        tensor: Tensor,
        sizes_in: list[int],
        sizes_out: list[int],
        opts: Any = None,
    ) -> Handle:
        self._count("alltoall_base_", tensor)
        _check_contiguous([output, tensor])
        return self._all_to_all(self._chunks(output, sizes_in), self._chunks(tensor, sizes_out))

    # Their names in torch 2.11.
    _allgather_base = all_gather_single
    _reduce_scatter_base = reduce_scatter_single
    alltoall_base = all_to_all_single

    def send(self, tensors: list[Tensor], peer: int, tag: int) -> Handle:
        self._count("send", tensors)
        return self._message("send", tensors, peer, tag)

    def recv(self, tensors: list[Tensor], peer: int, tag: int) -> Handle:
        return self._message("recv", tensors, peer, tag)

    def recv_anysource(self, tensors: list[Tensor], tag: int) -> Handle:
        return self._message("recv", tensors, None, tag)

    def _all_gather(self, outputs: list[Tensor], tensor: Tensor) -> Handle:
        self._one_for_each("all_gather", outputs, tensor)
        return self._start("all_gather", f"of {_sizes([tensor])}", [tensor], outputs, _gathered)

    def _reduce_scatter(self, output: Tensor, parts: list[Tensor], opts: Any) -> Handle:
        self._check_count("reduce_scatter", parts)
        self._check_alike("reduce_scatter", parts[self.rank()], output)
        op = _name_of(opts, parts)
        details = f"of {_sizes(parts)}, by {op}"
        return self._start("reduce_scatter", details, parts, [output], partial(_a_total_each, op))

    def _all_to_all(self, outputs: list[Tensor], inputs: list[Tensor]) -> Handle:
        for side in outputs, inputs:
            self._check_count("all_to_all", side)
        return self._start("all_to_all", "", inputs, outputs, _transposed)

    def _message(self, name: str, tensors: list[Tensor], peer: int | None, tag: int) -> Handle:
        if peer is not None and (peer == self.rank() or not 0 <= peer < self.size()):
            raise Mistake(f"has a message for or from rank {peer}, which is not one of the others")
        _check_contiguous(tensors)
        whom = "any rank" if peer is None else f"rank {self._members[peer]}"
        details = f"of {_sizes(tensors)} {'to' if name == 'send' else 'from'} {whom}"
        sides = (tensors, []) if name == "send" else ([], tensors)
        call = self._call(name, f"{details}, with tag {tag}" if tag else details, *sides)
        ends = (peer, self.rank()) if name == "send" else (self.rank(), peer)
        return self._exchange.message((self._identity, tag, *ends), call)

    def _start(
        self, name: str, details: str, inputs: list[Tensor], outputs: list[Tensor], combine: Combine
    ) -> Handle:
        call = self._call(name, details, inputs, outputs)
        return self._exchange.collective(self._identity, self._members, call, combine)

    @property
    def _identity(self) -> Hashable:
        return self._key, tuple(self._members)

    def _call(self, name: str, details: str, inputs: list[Tensor], outputs: list[Tensor]) -> Call:
        if not all(tensor.is_cpu for tensor in [*inputs, *outputs]):
            raise Mistake("has a tensor on a GPU. Simulated ranks run on the CPU: use mt.launch")
        rank = self._exchange.scheduler.running
        return Call(name, details, list(inputs), list(outputs), rank, current_line())

    def _count(self, operation: str, data: Any) -> None:
        count_simulated(operation, data, self.size())

    def _chunks(self, tensor: Tensor, sizes: Sequence[int] = ()) -> list[Tensor]:
        """Cut a tensor into a part for each rank, along its first dimension."""
        if not sizes and (not tensor.dim() or len(tensor) % self.size()):
            raise Mistake(
                f"has a tensor of shape {tuple(tensor.shape)}, which {self.size()} ranks cannot "
                f"share equally. Pad its first dimension to a multiple of {self.size()}"
            )
        with unseen():
            return list(tensor.split(list(sizes)) if sizes else tensor.tensor_split(self.size()))

    def _one_for_each(self, name: str, parts: list[Tensor], like: Tensor) -> list[Tensor]:
        self._check_count(name, parts)
        for part in parts:
            self._check_alike(name, part, like)
        return parts

    def _check_count(self, name: str, parts: list[Tensor]) -> None:
        if len(parts) != self.size():
            raise Mistake(
                f"gives {name} a list of {len(parts)} tensors, and there are {self.size()} ranks. "
                "Pad what is too short to give each rank a part"
            )

    def _check_alike(self, name: str, part: Tensor, like: Tensor) -> None:
        if (part.shape, part.dtype) != (like.shape, like.dtype):
            one, other = (f"{tuple(x.shape)} of {x.dtype}" for x in (part, like))
            raise Mistake(
                f"calls {name} with a part that is {one}, where its own is {other}. They must be "
                "alike: if a tensor does not divide among the ranks, pad it first"
            )


def _nothing(inputs: PerRank) -> PerRank:
    return inputs


def _gathered(inputs: PerRank) -> PerRank:
    return [[tensor for [tensor] in inputs]] * len(inputs)


def _transposed(inputs: PerRank) -> PerRank:
    return [list(column) for column in zip(*inputs, strict=True)]


def _totals_for_all(op: str, inputs: PerRank) -> PerRank:
    return [_reduced(inputs, op)] * len(inputs)


def _a_total_each(op: str, inputs: PerRank) -> PerRank:
    return [[total] for total in _reduced(inputs, op)]


def _sizes(tensors: Sequence[Tensor]) -> str:
    return " + ".join(map(size_of, tensors))


def _name_of(opts: Any, tensors: Sequence[Tensor]) -> str:
    name = "SUM" if opts is None else opts.reduceOp.op.name
    dtype = tensors[0].dtype
    if (
        name not in REDUCTIONS
        or dtype not in SUMMABLE
        or (name == "AVG" and not dtype.is_floating_point)
    ):
        raise Mistake(f"asks for the {name} of {dtype}, which gloo cannot do")
    return name


def _reduced(inputs: PerRank, op: str) -> list[Tensor]:
    """Add up in rank order. On more than two ranks gloo has another order, and other last bits."""
    columns = zip(*inputs, strict=True)
    totals = [reduce(REDUCTIONS[op], (x.flatten() for x in column)) for column in columns]
    return [total / len(inputs) for total in totals] if op == "AVG" else totals


def _in_memory_order(tensors: list[Tensor]) -> list[Tensor]:
    """gloo takes a tensor's bytes as they lie. So it can take a transposed one, but no gaps."""
    with unseen():
        views = [x.permute(sorted(range(x.dim()), key=x.stride, reverse=True)) for x in tensors]
    _check_contiguous(views)
    return views


def _check_contiguous(tensors: list[Tensor]) -> None:
    if not all(tensor.is_contiguous() for tensor in tensors):
        raise Mistake(
            "passes a tensor that has gaps or another order in memory, which gloo would refuse or "
            "garble. Pass a .contiguous() copy, and copy any result back"
        )
