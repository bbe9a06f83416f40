"""Matching the calls of simulated ranks with each other, and handing over their results."""

from collections import Counter, defaultdict, deque
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from minitrain.common.torch_internals import unseen
from minitrain.ranks.memory_checks import InFlight, MemoryChecker, Mistake, refuse_freed
from minitrain.ranks.scheduler import Cancelled, Rank, Scheduler
from minitrain.ranks.stacks import Line
from minitrain.ranks.trace import Cell, Row, Trace, described

# From the inputs of every rank of a group, to what goes into the outputs of each that has some.
Combine = Callable[[list[list[Tensor]]], list[list[Tensor]]]


@dataclass(eq=False)
class Call:
    """One rank's part in a collective, or one end of a message."""

    name: str
    details: str  # such as its size and type: all that the ranks must agree on
    inputs: list[Tensor]
    outputs: list[Tensor]
    rank: Rank
    line: Line
    peer: int | None = None  # the other end of a message, within the group
    partners: list["Call"] = field(default_factory=list)  # all the parts so far, with this one
    results: list[Tensor] | None = None  # there once all the parts have come, and agree
    is_delivered: bool = False
    has_handle: bool = True
    in_flight: list[InFlight] = field(default_factory=list)
    row: Row | None = None

    def __str__(self) -> str:
        return f"{self.name} {self.details}".strip()


class Exchange:
    """Where the calls meet. Without a `checker`, it keeps no trace either, which is faster."""

    def __init__(self, scheduler: Scheduler, checker: MemoryChecker | None) -> None:
        self.scheduler, self.checker, self.trace = scheduler, checker, Trace(len(scheduler.ranks))
        self.clashes: list[list[Call]] = []  # the parts of each collective or message that differ
        self.incomplete: dict[Hashable, list[Call]] = {}  # by group, and place in its sequence
        self._posted: Counter[Hashable] = Counter()  # collectives, by group and rank
        self._unanswered: dict[Hashable, deque[Call]] = defaultdict(deque)  # ends of messages

    def collective(
        self, group: Hashable, members: Sequence[int], call: Call, combine: Combine
    ) -> "Handle":
        """A rank's nth collective in a group meets the nth of the others, whatever those are."""
        self._posted[group, call.rank] += 1
        place = group, self._posted[group, call.rank]
        self._join(call, parts := self.incomplete.setdefault(place, []))
        if str(call) != str(parts[0]):
            self._note_clash(parts)
        elif len(parts) == len(members) and parts not in self.clashes:
            del self.incomplete[place]
            parts.sort(key=lambda part: members.index(part.rank.number))
            self._complete(parts, combine)
        return Handle(self, call)

    def message(self, route: tuple[Any, ...], call: Call) -> "Handle":
        """`route` is a group, a tag, a receiver and a sender, which is None if any will do."""
        routes: list[tuple[Any, ...]]
        if call.name == "send":
            routes = [("recv", *route), ("recv", *route[:-1], None)]
        else:
            senders = range(len(self.scheduler.ranks)) if route[-1] is None else route[-1:]
            routes = [("send", *route[:-1], sender) for sender in senders]
        found = next((key for key in routes if self._unanswered.get(key)), None)
        if found is None:
            self._join(call, [])
            self._unanswered[call.name, *route].append(call)
        else:
            self._join(call, parts := self._unanswered[found].popleft().partners)
            parts.sort(key=lambda part: part.name != "send")
            parts[1].peer = (route if call.name == "send" else found)[-1]
            self._complete(parts, lambda inputs: [[], inputs[0]])
        return Handle(self, call)

    def wait(self, call: Call) -> None:
        """Wait for the call, and only then write its results, as late as a real rank may."""
        if call.is_delivered:
            return
        if call.results is None:
            self.scheduler.wait_for(call)
        else:
            self.scheduler.give_way()
        assert call.results is not None
        sender = call.partners[0]
        if call.name == "recv" and not (sender.has_handle or sender.is_delivered):
            raise Mistake(
                f"waits for a message that may never leave, since rank {sender.rank.number} has "
                f"let go of the handle from {sender.line}\nKeep that handle, and call its wait()"
            )
        with unseen():
            for transfer in call.in_flight:
                transfer.memory.in_flight.remove(transfer)
            refuse_freed(call.inputs + call.outputs)
            for output, result in zip(call.outputs, call.results, strict=True):
                output.data.copy_(result.view(output.shape))
            if self.checker and call.row:
                cell = call.row.cells[call.rank.number]
                cell.gets = described(call.outputs)
                cell.bytes_held, cell.holds = self.checker.holdings()
        call.is_delivered = True
        call.inputs, call.outputs, call.results, call.in_flight = [], [], [], []

    def _join(self, call: Call, parts: list[Call]) -> None:
        """Add `call` to the parts that have come so far, and to the trace."""
        if self.scheduler.is_over:
            raise Cancelled
        with unseen():
            if self.checker:
                call.in_flight = self.checker.start_call(
                    f"{call.name} at {call.line}", call.inputs, call.outputs
                )
                call.row = parts[0].row if parts else self.trace.add(call.name, call.line)
                assert call.row
                call.row.cells[call.rank.number] = Cell(gives=described(call.inputs))
                names = {call.name, *(part.name for part in parts)}
                call.row.name = " / ".join(sorted(names, reverse=True))  # "send / recv"
        parts.append(call)
        call.partners = parts

    def _complete(self, parts: list[Call], combine: Combine) -> None:
        """Compute the results of a call whose parts have all come, and wake whoever waits."""
        with unseen():
            for part in parts:
                refuse_freed(part.inputs)
            copy = partial(torch.clone, memory_format=torch.contiguous_format)
            results = combine([list(map(copy, part.inputs)) for part in parts])
            results = [own if p.outputs else [] for p, own in zip(parts, results, strict=True)]
            fit = all(
                (result.numel(), result.dtype) == (output.numel(), output.dtype)
                for part, own in zip(parts, results, strict=True)
                for result, output in zip(own, part.outputs, strict=True)
            )
        if not fit:
            return self._note_clash(parts)
        for part, own in zip(parts, results, strict=True):
            part.results = own
            self.scheduler.wake(part.rank, part)

    def _note_clash(self, parts: list[Call]) -> None:
        """Note calls that differ. The other ranks run on until they wait too, and can be shown."""
        if parts not in self.clashes:
            self.clashes.append(parts)


class Handle(dist.Work):
    """What `async_op=True`, `isend` and `irecv` return."""

    def __init__(self, exchange: Exchange, call: Call) -> None:
        super().__init__()
        self._exchange, self._call = exchange, call
        self._tensors = call.inputs, call.outputs  # gloo's handles keep them alive too

    def wait(self, timeout: Any = None) -> bool:
        self._exchange.wait(self._call)
        return True

    def is_completed(self) -> bool:
        self._exchange.scheduler.give_way(to_any=True)  # or a loop that asks would never end
        return self._call.results is not None and self.wait()

    def get_future(self) -> torch.futures.Future[Any]:
        """A future would be awaited where no other rank could be given a turn, so wait now."""
        self.wait()
        future: torch.futures.Future[Any] = torch.futures.Future()
        future.set_result(self._tensors[1] or self._tensors[0])
        return future

    def _source_rank(self) -> int:
        assert self._call.peer is not None
        return self._call.peer

    def __del__(self) -> None:
        self._call.has_handle = False
        for transfer in self._call.in_flight:
            transfer.has_handle = False
