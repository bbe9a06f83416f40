"""Running code that may never end, hearing how its tests went, and leaving nothing behind."""

import hmac
import json
import os
import secrets
import signal
import socket
import statistics
import sys
import threading
import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import takewhile
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import psutil

from minitrain.course.sandbox import start_confined
from minitrain.ranks.forks import Process, Streams, fork_server, start_python

# For telling a slow solution from a slow machine.
PAUSE = 3  # seconds between two looks that should have been a tenth of a second apart
BUSY = 2.5  # a task's own ranks can slow everything down by less than this
SLOWEST = 20  # the most that a time limit is stretched by
PROBE, PROBE_EVERY = 0.05, 2  # seconds

T = TypeVar("T")

MEMORY_LIMIT = 4 * 10**9  # bytes, in any one process; a correct solution needs a tenth of that
PROCESS_LIMIT = 100  # the ranks of a correct solution need a quarter of that
MARK = "MINITRAIN_RUN"  # a variable that all the processes of one run inherit

_interrupted = threading.Event()

REPORT_BYTES, STACK_BYTES = 4 << 20, 64 << 10  # what is sent beyond these is dropped


class Pace:
    """Notices that the machine slept or was busy, so that a time limit does not blame the student.

    Call `look` several times per second. Probing costs time, so it waits for `quiet` seconds.
    """

    def __init__(self, quiet: float) -> None:
        self.last_look = time.time()  # unlike the monotonic clock, this one counts a laptop's sleep
        self.next_probe = self.last_look + quiet
        self.paused, self.slowdowns = False, list[float]()

    def look(self) -> None:
        if time.time() > self.next_probe:
            self.slowdowns.append(_slowdown())
            self.next_probe = time.time() + PROBE_EVERY
        self.paused |= time.time() - self.last_look > PAUSE
        self.last_look = time.time()

    @property
    def allowance(self) -> float | None:
        """The factor for the time limit of a second try, or None if the first one was fair."""
        slowdown = statistics.median(self.slowdowns or [1])
        return min(max(slowdown, 1), SLOWEST) if self.paused or slowdown > BUSY else None


def _slowdown() -> float:
    """Compute for a moment, and see how much longer that takes than on an idle machine."""
    started, computed = time.monotonic(), time.thread_time()
    while time.thread_time() < computed + PROBE:
        pass
    return (time.monotonic() - started) / PROBE


def run_limited(
    code: str,
    arguments: list[str],
    folder: Path,
    environment: dict[str, str],
    seconds: float,
    pace: Pace,
    streams: Streams | None = None,
    confined: bool = False,
) -> str | None:
    """Run Python code, and say which limit stopped it, if one did.

    Without `streams`, its output is thrown away.
    """
    mark = uuid.uuid4().hex
    start = start_confined if confined else partial(start_python, own_session=True)
    with open(os.devnull, "r+b") as nowhere:
        streams = streams or (nowhere.fileno(),) * 3
        process = start(code, arguments, environment | {MARK: mark}, streams, folder)
    deadline = time.monotonic() + seconds
    try:
        while process.poll() is None:
            if _interrupted.wait(0.1):
                return "an interruption"
            pace.look()
            if time.monotonic() > deadline:
                return "time"
            sizes = _memory_of_each(process.pid)
            if max(sizes, default=0) > MEMORY_LIMIT:
                return "memory"
            if len(sizes) > PROCESS_LIMIT:
                return "processes"
        pace.look()
        return None
    finally:
        _kill_all(process, mark)


@contextmanager
def in_parallel(work: Iterable[Callable[[], T]], jobs: int) -> Iterator[Iterator[T]]:
    """Yield the results in order. However the block ends, every `run_limited` ends with it."""

    def interrupt(*_: Any) -> None:
        raise KeyboardInterrupt

    _interrupted.clear()
    pool = ThreadPoolExecutor(jobs)
    signals = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
    # Under nohup, SIGHUP is ignored and has to stay so.
    fatal = [number for number in signals if signal.getsignal(number) == signal.SIG_DFL]
    with fork_server():
        try:
            for number in fatal:
                signal.signal(number, interrupt)
            yield pool.map(lambda piece: piece(), work)
        finally:
            _interrupted.set()
            pool.shutdown(cancel_futures=True)
            _interrupted.clear()
            for number in fatal:
                signal.signal(number, signal.SIG_DFL)


def _memory_of_each(pid: int) -> list[int]:
    """Measure a process and its descendants. Any of them may end meanwhile."""
    sizes = []
    with suppress(psutil.Error):
        parent = psutil.Process(pid)
        for each in [parent, *parent.children(recursive=True)]:
            with suppress(psutil.Error):
                sizes.append(each.memory_info().rss)
    return sizes


def _kill_all(process: Process, mark: str) -> None:
    if sys.platform != "win32":
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
    process.kill()
    process.wait()
    # The fork server ends all that a fork has started. Without the server, a process that has left
    # the group and lost its parent is found by our mark in its environment.
    while strays := [each for each in psutil.process_iter() if _has_mark(each, mark)]:
        for stray in strays:
            with suppress(psutil.Error):
                stray.kill()
        time.sleep(0.05)


def _has_mark(process: psutil.Process, mark: str) -> bool:
    with suppress(psutil.Error, OSError, SystemError):  # the last is psutil's, on macOS
        return process.environ().get(MARK) == mark
    return False


class Failure(NamedTuple):
    test: str
    case: str
    message: str
    trace: str


@dataclass
class Verdict:
    """What `testbed/reporter.py` said, up to the first failure. Tests go by pytest's names."""

    has_started: bool = False
    tests: list[str] = field(default_factory=list)
    passed: set[str] = field(default_factory=set)
    failure: Failure | None = None
    has_forgeries: bool = False
    stack: str = ""  # not signed, so it may explain a verdict and never decide one

    @property
    def all_passed(self) -> bool:
        return bool(self.tests) and self.passed.issuperset(self.tests) and not self.failure

    @property
    def reached(self) -> list[str]:
        """The tests before which every other has passed."""
        if self.failure and self.failure.test not in self.tests:  # while they were collected
            return []
        return self.tests[: 1 + len(list(takewhile(self.passed.__contains__, self.tests)))]


@contextmanager
def listening() -> Iterator[tuple[Streams, Verdict]]:
    """Yield the streams for a test process. The verdict is filled in when the block ends.

    The student's code can write to those streams too, so only lines that our plugin signed count.
    """
    key, verdict = secrets.token_hex(16).encode(), Verdict()
    key_out, key_in = os.pipe()
    os.write(key_in, key)
    os.close(key_in)
    try:
        with _channel(REPORT_BYTES) as (output, report), _channel(STACK_BYTES) as (errors, stack):
            yield (key_out, output, errors), verdict
    finally:
        os.close(key_out)
    verdict.stack = stack.decode(errors="replace").replace("\r\n", "\n")
    *lines, _ = bytes(report).split(b"\n")  # a kill may have cut the last one short
    for line in filter(None, lines):
        signature, _, text = line.partition(b" ")
        if signature != hmac.digest(key, text, "sha256").hex().encode():
            verdict.has_forgeries = True
        elif not verdict.failure:
            with suppress(ValueError, TypeError, RecursionError):  # somebody has found the key
                _note(verdict, text)


def _note(verdict: Verdict, text: bytes) -> None:
    match json.loads(text):
        case ["started", _]:
            verdict.has_started = True
        case ["tests", tests]:
            verdict.tests = list(map(str, tests))
        case ["passed", test]:
            verdict.passed.add(str(test))
        case ["failed", texts]:
            verdict.failure = Failure(*map(str, texts))


@contextmanager
def _channel(limit: int) -> Iterator[tuple[int, bytearray]]:
    """Yield a descriptor to write to, and the bytes that arrive.

    What went into a socket cannot be taken back, as it could from a file or, by /proc, a pipe.
    """
    if sys.platform == "win32":
        ours, theirs = os.pipe()
    else:
        ours, theirs = (end.detach() for end in socket.socketpair())
    received = bytearray()

    def receive() -> None:
        with open(ours, "rb", buffering=0) as source:
            while piece := source.read(1 << 16):
                received.extend(piece[: limit - len(received)])

    receiver = threading.Thread(target=receive, daemon=True)
    receiver.start()
    try:
        yield theirs, received
    finally:
        os.close(theirs)
        receiver.join(timeout=5)  # at once, unless an unconfined process has got away with its end
