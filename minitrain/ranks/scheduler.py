"""Ranks that take turns. Each is a thread, and runs until it has to wait for another.

Only one runs at a time, so a simulation repeats exactly, and "none can run" is a sure deadlock.
"""

import contextvars
import ctypes
import heapq
import io
import random
import sys
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple, TextIO

import numpy as np
import torch


class Cancelled(BaseException):
    """Unwinds a rank once the simulation has failed. `except Exception` does not catch it."""


class Globals(NamedTuple):
    """What a process has only one of, and each rank needs for itself."""

    torch_random: torch.Tensor
    python_random: Any
    numpy_random: Any
    dtype: torch.dtype
    stdout: Any
    stderr: Any

    @classmethod
    def now(cls) -> "Globals":
        states = torch.get_rng_state(), random.getstate(), np.random.get_state()
        return cls(*states, torch.get_default_dtype(), sys.stdout, sys.stderr)

    def install(self) -> None:
        torch.set_rng_state(self.torch_random)
        random.setstate(self.python_random)
        np.random.set_state(self.numpy_random)
        torch.set_default_dtype(self.dtype)
        sys.stdout, sys.stderr = self.stdout, self.stderr


class Rank:
    """One simulated rank: its thread, its globals, and how it has ended."""

    def __init__(self, number: int, own: Globals) -> None:
        self.number, self.globals = number, own
        self.state: dict[str, Any] = {}  # see rank_state.py
        self.groups_made = 0
        self.awaiting: Any = None  # the call that it cannot go on without
        self.result: Any = None
        self.error: BaseException | None = None
        self.go: SimpleQueue[None] = SimpleQueue()  # it sleeps here until its next turn
        self.thread: threading.Thread | None = None


class Scheduler:
    """Gives out the turns. The lowest rank that can run goes next, so prints come in rank order."""

    def __init__(self, world_size: int) -> None:
        shared = _SharedStream(sys.stdout), _SharedStream(sys.stderr)
        self.ranks = [Rank(n, _first_globals(n, *shared)) for n in range(world_size)]
        self.running = self.ranks[0]
        self.is_over = False
        self._ready = list(range(world_size))  # a heap
        self._gave_way: list[int] = []  # ready again, once the next rank has been chosen
        self._paused: SimpleQueue[None] = SimpleQueue()  # a rank says here that its turn is over
        self._has_turn = False  # whether `running` is at work, and not the caller of `run`

    def run(self, work: Callable[[int], Any], after_turn: Callable[[], None]) -> None:
        """Give out turns until a rank fails, or none can run. The caller must then `cancel`."""
        outside = Globals.now()
        try:
            while self._ready and not self.running.error:
                self.running = self.ranks[heapq.heappop(self._ready)]
                while self._gave_way:
                    heapq.heappush(self._ready, self._gave_way.pop())
                self._give_turn(work)
                after_turn()
        finally:
            outside.install()

    def wait_for(self, call: object) -> None:
        """On a rank: let the others run, until one has passed `call` to `wake`."""
        self.running.awaiting = call
        self._pause()

    def wake(self, rank: Rank, call: object) -> None:
        """Let `rank` run again, if `call` is what it waits for."""
        if rank.awaiting is call:
            rank.awaiting = None
            heapq.heappush(self._ready, rank.number)

    def give_way(self, to_any: bool = False) -> None:
        """On a rank: let a lower rank that can run go first, or else any that can."""
        if self._ready and (to_any or self._ready[0] < self.running.number):
            self._gave_way.append(self.running.number)
            self._pause()

    def cancel(self) -> None:
        """Unwind each rank that has not ended. Its traceback then shows where it was."""
        self.is_over = True
        if self._has_turn and (thread := self.running.thread):  # after Ctrl-C, it is still at work
            stop = ctypes.pythonapi.PyThreadState_SetAsyncExc
            stop(ctypes.c_ulong(thread.ident or 0), ctypes.py_object(Cancelled))
        for rank in dict.fromkeys([self.running, *self.ranks]):
            if rank.thread:
                self.running = rank
                rank.go.put(None)
                rank.thread.join(timeout=1)  # nothing can wake one that sleeps: it ends after that

    def _give_turn(self, work: Callable[[int], Any]) -> None:
        rank = self.running
        rank.globals.install()
        self._has_turn = True
        if rank.thread is None:
            # The context tells Jupyter which cell a thread's prints and questions belong to.
            arguments = self._live, rank, work
            run = contextvars.copy_context().run
            rank.thread = threading.Thread(None, run, f"rank {rank.number}", arguments, daemon=True)
            rank.thread.start()
        else:
            rank.go.put(None)
        while self._has_turn:
            with suppress(Empty):  # on Windows, only a wait with a timeout lets Ctrl-C in
                self._has_turn = bool(self._paused.get(timeout=0.1))
        rank.globals = Globals.now()

    def _live(self, rank: Rank, work: Callable[[int], Any]) -> None:
        try:
            rank.result = work(rank.number)
        except BaseException as error:
            rank.error = error
        self._paused.put(None)

    def _pause(self) -> None:
        rank = self.running
        if not self.is_over:
            self._paused.put(None)
            rank.go.get()
        if self.is_over:
            raise Cancelled


def _first_globals(number: int, stdout: "_SharedStream", stderr: "_SharedStream") -> Globals:
    """New processes draw different numbers until they are seeded, so these ranks do too."""
    seed = hash((torch.initial_seed(), number)) % 2**32
    return Globals(
        torch.Generator().manual_seed(seed).get_state(),
        random.Random(seed).getstate(),
        np.random.RandomState(seed).get_state(),
        torch.get_default_dtype(),
        _RankStream(stdout, number),
        _RankStream(stderr, number),
    )


class _SharedStream:
    """A stream that all the ranks write to."""

    def __init__(self, stream: TextIO) -> None:
        self.stream = stream
        self.in_mid_line: int | None = None  # the rank that has begun a line, and not ended it


class _RankStream:
    """One rank's way into a stream. It begins each line with the rank's number."""

    def __init__(self, shared: _SharedStream, rank: int) -> None:
        self._shared, self._rank = shared, rank

    def write(self, text: str) -> int:
        shared = self._shared
        for line in io.StringIO(text, newline="\n"):
            if shared.in_mid_line != self._rank:
                start = "" if shared.in_mid_line is None else "\n"
                line = f"{start}[rank {self._rank}] {line}"
            shared.stream.write(line)
            shared.in_mid_line = None if line.endswith("\n") else self._rank
        return len(text)

    def writelines(self, lines: Iterable[str]) -> None:
        self.write("".join(lines))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._shared.stream, name)
