"""Running a page's graded tests in this very process, where a notebook's classes are.

pytest runs them, with the plugin tests/in_process.py. Afterwards the process is as it was.
"""

import ctypes
import inspect
import io
import os
import pdb
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, redirect_stdout
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

import psutil
import torch

from minitrain.course.catalogue import Task
from minitrain.course.your_turn import NOT_WRITTEN, is_blank
from minitrain.errors import RankError
from minitrain.ranks.stacks import USER, format_stack, lines_of
from minitrain.ranks.trace import Trace

MEMORY_LIMIT = 2e9  # bytes that a check may add to the process

_helpers: dict[str, ModuleType] = {}  # the tests' own modules, which are kept for the next check


@dataclass(frozen=True)
class Failure:
    stage: str
    detail: str
    prints: str
    trace: Trace | None


class NotWritten(AttributeError):
    """A test has asked for something that the reader's page does not have."""


class Overrun(KeyboardInterrupt):
    """It stops a test that takes too much time or memory, as the reader's own Ctrl-C would."""


def run_stages(
    root: Path,
    stages: Sequence[Task],
    names: Mapping[str, Any],
    file: str | None,
    seed: int,
    time_limit: float,
) -> tuple[list[bool], list[Failure]]:
    """Return whether each stage has passed, and the first failure of each that has not."""
    listener = _Listener(stages, time_limit)
    arguments = [str(root / stage.selection) for stage in stages]
    arguments += [f"--config-file={os.devnull}", f"--rootdir={root}", f"--confcutdir={root}"]
    arguments += ["--noconftest", "--capture=no", "--tb=no", "-p", "in_process"]
    for unwanted in (
        "cacheprovider",
        "faulthandler",
        "debugging",
        "logging",
        "unraisableexception",
    ):
        arguments += ["-p", f"no:{unwanted}"]
    with _borrowed_process(root / "tests", seed), listener.watching():
        plugin = import_module("in_process").Attempt(_Page(names, file), listener)
        with redirect_stdout(io.StringIO()) as log:
            import_module("pytest").main(arguments, [plugin])
    if listener.was_interrupted:
        raise KeyboardInterrupt
    if listener.obstacle or not listener.begun:
        raise RuntimeError(f"the tests could not be run:\n{log.getvalue()}") from listener.obstacle
    return listener.verdicts(), listener.failures


class _Page:
    """What the tests find in the place of the page's module."""

    def __init__(self, names: Mapping[str, Any], file: str | None) -> None:
        self._names, self.__file__ = names, file

    def __getattr__(self, name: str) -> Any:
        if name not in self._names:
            raise NotWritten(f"This stage needs {name}, which you have not written yet.")
        return self._names[name]


class _Listener:
    """Hears from the plugin how each test goes, and stops one that runs away."""

    def __init__(self, stages: Sequence[Task], time_limit: float) -> None:
        self._stages = {stage.selection.rpartition("::")[2]: stage for stage in stages}
        self._time_limit, self._deadline, self._overrun = time_limit, float("inf"), ""
        self._current, self._passed = "", Counter[str]()
        self.begun = Counter[str]()  # tests, by their stage's class
        self.failures: list[Failure] = []
        self.obstacle: BaseException | None = None
        self.was_interrupted = False

    def verdicts(self) -> list[bool]:
        return [0 < self._passed[name] == self.begun[name] for name in self._stages]

    def begins(self, stage: str) -> bool:
        """Say whether the test should run. A stage ends at its first failure."""
        self._current, self._deadline = stage, time.monotonic() + self._time_limit
        self.begun[stage] += 1
        return self.begun[stage] == self._passed[stage] + 1

    def passes(self) -> None:
        self._passed[self._current] += 1

    def cannot_run(self, error: BaseException) -> None:
        self.obstacle = error

    def fails(
        self, error: BaseException, claim: str, case: str, message: str, prints: str, trace: Any
    ) -> None:
        if isinstance(error, KeyboardInterrupt) and not (isinstance(error, Overrun) and claim):
            self.was_interrupted = True
            return
        inner = (error.original or error) if isinstance(error, RankError) else error
        own_lines = [line for line in lines_of(inner) if line.owner == USER]
        where = f"\nIt was here:{format_stack(own_lines)}" if own_lines else ""
        if isinstance(inner, RankError):  # the simulation's own words, which have the lines
            message, where = str(inner), ""
        elif isinstance(error, RankError):
            message = f"On rank {error.rank}: {message}"
        elif isinstance(error, Overrun):
            message = "\n".join([self._overrun, *getattr(error, "__notes__", [])])
        detail = f"Test: {claim}\n" + (f"Case: {case}\n" if case else "") + message + where
        if isinstance(inner, NotWritten):
            detail, prints, trace = str(inner), "", None
        elif is_blank(inner):
            detail, prints, trace = NOT_WRITTEN + where, "", None
        self.failures.append(Failure(self._stages[self._current].title, detail, prints, trace))

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Keep the limits, except while the reader is in the debugger."""
        is_over, streams, hook = threading.Event(), (sys.stdout, sys.stderr), sys.breakpointhook

        def stop_here(*_: Any, **__: Any) -> None:
            self._time_limit = self._deadline = float("inf")
            sys.stdout, sys.stderr = streams
            pdb.Pdb(skip=["minitrain.ranks.*"]).set_trace(inspect.stack(0)[1].frame)

        watchdog = threading.Thread(target=self._keep_limits, args=(threading.get_ident(), is_over))
        sys.breakpointhook = stop_here if os.environ.get("PYTHONBREAKPOINT") != "0" else hook
        watchdog.start()
        try:
            yield
        finally:
            is_over.set()
            watchdog.join()
            sys.breakpointhook = hook

    def _keep_limits(self, thread: int, is_over: threading.Event) -> None:
        process = psutil.Process()
        most = process.memory_info().rss + MEMORY_LIMIT
        while not self._overrun and not is_over.wait(0.1):
            if time.monotonic() > self._deadline:
                self._overrun = f"It ran for more than {self._time_limit:g} s: an endless loop?"
            elif process.memory_info().rss > most:
                self._overrun = f"It took more than {MEMORY_LIMIT / 1e9:g} GB: an endless loop?"
        if self._overrun:
            stop = ctypes.pythonapi.PyThreadState_SetAsyncExc
            stop(ctypes.c_ulong(thread), ctypes.py_object(Overrun))


@contextmanager
def _borrowed_process(tests: Path, seed: int) -> Iterator[None]:
    """The tests' modules have plain names, such as `support`, which the reader may be using too."""
    names = {path.stem for pattern in ("*.py", "*/*.py") for path in tests.glob(pattern)}
    theirs = {name: sys.modules.pop(name) for name in names & sys.modules.keys()}
    path, environment = sys.path[:], os.environ.copy()
    sys.modules.update(_helpers)
    sys.path.insert(0, str(tests))
    for name in [name for name in os.environ if name.startswith(("PYTEST_", "HYPOTHESIS_"))]:
        del os.environ[name]
    os.environ |= {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "MINITRAIN_SEED": str(seed)}
    os.environ["HYPOTHESIS_STORAGE_DIRECTORY"] = _storage().name
    with ExitStack() as stack:
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        stack.callback(torch.set_rng_state, torch.get_rng_state())
        stack.enter_context(torch.enable_grad())
        try:
            yield
        finally:
            ours = {name: sys.modules.pop(name) for name in names & sys.modules.keys()}
            _helpers.update({n: module for n, module in ours.items() if not n.startswith("test_")})
            sys.modules.update(theirs)
            sys.path[:] = path
            os.environ.clear()
            os.environ.update(environment)


@cache
def _storage() -> tempfile.TemporaryDirectory[str]:
    """Hypothesis would otherwise leave a folder beside the reader's notebook."""
    return tempfile.TemporaryDirectory(prefix="minitrain-", ignore_cleanup_errors=True)
