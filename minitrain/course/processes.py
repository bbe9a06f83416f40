"""Running a command that may never end, and leaving nothing of it behind."""

import os
import signal
import sys
import threading
import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import psutil

from minitrain.course.pace import Pace
from minitrain.course.sandbox import start_confined
from minitrain.ranks.forks import Process, Streams, fork_server, start_python

T = TypeVar("T")

MEMORY_LIMIT = 4 * 10**9  # bytes, in any one process; a correct solution needs a tenth of that
PROCESS_LIMIT = 100  # the ranks of a correct solution need a quarter of that
MARK = "MINITRAIN_RUN"

_interrupted = threading.Event()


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
