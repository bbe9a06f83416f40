"""`simulate`: ordinary `torch.distributed` code, on ranks that take turns inside this process."""

import copy
import pdb
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from minitrain.common.nested import tensors_in
from minitrain.common.torch_internals import PlainDispatchMode
from minitrain.errors import RankError
from minitrain.ranks.exchange import Call, Exchange
from minitrain.ranks.memory_checks import MemoryChecker, Mistake, is_freed
from minitrain.ranks.process_group import SimulatedGroup
from minitrain.ranks.scheduler import Cancelled, Rank, Scheduler
from minitrain.ranks.stacks import by_rank, for_debugging, format_stack, lines_of
from minitrain.ranks.trace import Trace, size_of

T = TypeVar("T")

MOST_RANKS = 1024


class Results(list[T]):
    """What each rank returned, in rank order. `trace` is a table of what they sent each other."""

    trace: Trace


def simulate(fn: Callable[..., T], *args: Any, world_size: int = 2) -> Results[T]:
    """Run `fn(*args)` on `world_size` simulated ranks, and return the results in rank order.

    Each rank gets its own copy of `args`. `print` and `breakpoint()` work. A failure or a deadlock
    is a `RankError` at once, after which `%debug` stops in that rank's variables.
    """
    __tracebackhide__ = True  # a notebook's traceback then goes straight to the rank's own lines
    return Simulation(world_size).run(fn, *args)


class Simulation:
    """One run. Unless it is `watched`, it is faster, but has no trace and misses some mistakes."""

    def __init__(self, world_size: int, watched: bool = True) -> None:
        if not (isinstance(world_size, int) and 1 <= world_size <= MOST_RANKS):
            raise ValueError(f"world_size must be from 1 to {MOST_RANKS}, not {world_size!r}")
        self.scheduler = Scheduler(world_size)
        self.checker = MemoryChecker(self.scheduler) if watched else None
        self.exchange = Exchange(self.scheduler, self.checker)
        self._groups_so_far = 0  # that all the ranks together had made when this turn began

    def run(self, fn: Callable[..., T], *args: Any) -> Results[T]:
        __tracebackhide__ = True
        copies = [copy.deepcopy(args) for _ in self.scheduler.ranks]
        try:
            with self._default_group(), _as_in_a_new_process():
                try:
                    self.scheduler.run(
                        lambda rank: self._work(fn, copies, rank), self._count_groups
                    )
                finally:
                    failed = self.scheduler.running if self.scheduler.running.error else None
                    self.scheduler.cancel()
                    if self.checker:
                        self.checker.refill()
        except KeyboardInterrupt as interrupt:
            interrupt.add_note(f"The ranks were here:{by_rank(map(_doing, self.scheduler.ranks))}")
            raise interrupt.with_traceback(None) from None
        if failed:
            raise self._failure(failed)
        was_cancelled = any(rank.error for rank in self.scheduler.ranks)
        if was_cancelled or self.exchange.clashes or self.exchange.incomplete:
            raise self._deadlock()
        results = Results(rank.result for rank in self.scheduler.ranks)
        results.trace = self.exchange.trace
        return results

    def _work(self, fn: Callable[..., T], copies: list[Any], rank: int) -> T:
        torch.set_num_threads(1)  # as `launch` does: the number of threads decides the last bits
        args, copies[rank] = copies[rank], None
        with self.checker.watching() if self.checker else nullcontext():
            result = fn(*args)
        if self.checker:
            self.checker.check_all_was_awaited(tensors_in(result))
        if any(map(is_freed, tensors_in(result))):
            raise Mistake("returns a tensor whose memory has been freed. Return a copy of it")
        return result

    @contextmanager
    def _default_group(self) -> Iterator[None]:
        """Make `torch.distributed` hand its calls to a `SimulatedGroup`, as a backend of ours."""
        if dist.is_initialized():
            raise RuntimeError("this process is a rank already, so it cannot simulate others")
        dist.Backend.register_backend("simulated", _new_group, extended_api=True, devices=["cpu"])
        hook, size = sys.excepthook, len(self.scheduler.ranks)
        _running.append(self)
        try:
            dist.init_process_group("simulated", store=dist.Store(), rank=0, world_size=size)
            sys.excepthook = hook  # torch's would put "[rank0]" before every later traceback
            self._groups_so_far = dist.get_pg_count()
            yield
        finally:
            _running.clear()
            self.scheduler.is_over = True
            if dist.is_initialized():
                dist.destroy_process_group()

    def new_group(self, members: list[int]) -> SimulatedGroup:
        if not members:  # the default group
            return SimulatedGroup(self.exchange, range(len(self.scheduler.ranks)), 0)
        self._count_groups()
        group = SimulatedGroup(self.exchange, members, self.scheduler.running.groups_made)
        group.announce()
        return group

    def _count_groups(self) -> None:
        """Credit the running rank with the groups that were made in its turn.

        Ranks know a group by how many they have made before it, and torch has one count for all.
        """
        self.scheduler.running.groups_made += dist.get_pg_count() - self._groups_so_far
        self._groups_so_far = dist.get_pg_count()

    def _failure(self, rank: Rank) -> RankError:
        assert rank.error
        said = f"raised {type(rank.error).__name__}: {rank.error}".removesuffix(": ")
        what = str(rank.error) if isinstance(rank.error, Mistake) else said
        lines = format_stack(lines_of(rank.error))
        error = self._error(rank, f"{what}\nIt was here:{lines}" if lines else what)
        if not isinstance(rank.error, Mistake):
            error.original = rank.error
            error.__cause__ = rank.error.__cause__
        return error

    def _deadlock(self) -> RankError:
        """No rank can run. Either some calls differ, or some have no partner."""
        ranks, exchange = self.scheduler.ranks, self.exchange
        stuck = [rank.awaiting for rank in ranks if rank.awaiting]
        if exchange.clashes:
            calls = exchange.clashes[0]
            what, remedy = "makes a call that differs from another rank's", _remedy_for_clash(calls)
        else:
            calls = stuck or next(iter(exchange.incomplete.values()), [])
            what = "is in a deadlock: no rank can go on"
            remedy = _remedy_for_deadlock(calls, exchange)
        own = {call.rank: call for call in calls}
        states = by_rank(_doing(rank, own.get(rank)) for rank in ranks)
        return self._error(min(own, key=ranks.index), f"{what}{states}\n{remedy}")

    def _error(self, rank: Rank, what: str) -> RankError:
        error = RankError(rank.number, what)
        error.trace = self.exchange.trace
        return error.with_traceback(for_debugging(rank.error.__traceback__) if rank.error else None)


_running: list[Simulation] = []  # torch never forgets a backend, so ours finds its simulation here


def _new_group(options: Any, _: Any) -> SimulatedGroup:
    return _running[0].new_group(options.global_ranks_in_group)


@contextmanager
def _as_in_a_new_process() -> Iterator[None]:
    """Put back what ranks may leave changed, since they end their `with` blocks in any order."""
    with ExitStack() as stack:
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        stack.enter_context(warnings.catch_warnings())
        stack.enter_context(PlainDispatchMode())  # torch has a global flag for "some mode is on"
        # A kernel's own hook does nothing unless its graphical debugger is open.
        if "pydevd" in getattr(sys.breakpointhook, "__module__", ""):
            stack.callback(setattr, sys, "breakpointhook", sys.breakpointhook)
            sys.breakpointhook = pdb.set_trace
        yield


def _doing(rank: Rank, call: Call | None = None) -> str:
    """Say what a rank was doing when the simulation stopped, and on which lines."""
    call = call or rank.awaiting
    stack = lines_of(rank.error) if isinstance(rank.error, Cancelled) else []
    if call is None and stack:
        return f"running{format_stack(stack)}"
    if call is None:
        return "finished" if rank.thread else "not begun"
    words = str(call)
    if call.name == "all_to_all":
        sides = (" + ".join(map(size_of, side)) for side in (call.inputs, call.outputs))
        words += " of {} into {}".format(*sides)
    if call is not rank.awaiting:
        return words + format_stack([call.line])
    began = "" if call.line in stack else f"\n    It waits for the call at {call.line}"
    return words + format_stack(stack) + began


def _remedy_for_clash(calls: list[Call]) -> str:
    if {call.name for call in calls} == {"send", "recv"}:
        return "A message needs a tensor of the same size and type at both its ends."
    if len({call.name for call in calls}) > 1:
        return "Every rank must make the same collectives, in the same order."
    return (
        "Every rank must give the same size, type and options. If a tensor does not divide among "
        "the ranks, pad it first."
    )


def _remedy_for_deadlock(stuck: list[Call], exchange: Exchange) -> str:
    names = {call.name for call in stuck}
    if any(parts[0].name == "new_group" for parts in exchange.incomplete.values()):
        return (
            "Every rank must call new_group for every group, in one order, even if it is no member."
        )
    if names == {"send"} and len(stuck) > 1:
        return "A send waits until it is received. Use isend, or have one rank receive first."
    if names <= {"send", "recv"}:
        return "Each send needs a recv on the other rank, with the same tag."
    return "Every rank must make each collective. Is one under an `if` that only some pass?"
