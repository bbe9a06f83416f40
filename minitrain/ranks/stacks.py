"""Finding the user's own lines among the many frames of a stack, to say where a rank was."""

import inspect
import linecache
import os
import re
import sys
import sysconfig
from collections.abc import Iterable, Sequence
from functools import cache
from itertools import groupby
from pathlib import Path
from traceback import walk_tb
from types import FrameType, TracebackType
from typing import NamedTuple

import torch

PACKAGE = Path(__file__).parents[1]
MOST_LINES = 4  # of one rank's stack
# Who wrote a line: the user, a library, or torch and Python. We show the first that a stack has.
USER, LIBRARY, PLUMBING = range(3)


class Line(NamedTuple):
    file: str
    number: int
    owner: int

    @classmethod
    def at(cls, frame: FrameType, number: int) -> "Line":
        return cls(frame.f_code.co_filename, number, _owner_of_frame(frame))

    @property
    def place(self) -> str:
        """Such as "zero3.py, line 7", or in a notebook "Cell In[3], line 7"."""
        shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
        cell = shell and shell.compile.format_code_name(self.file)
        return f"{' '.join(cell) if cell else os.path.basename(self.file)}, line {self.number}"

    def __str__(self) -> str:
        code = linecache.getline(self.file, self.number).strip()
        return f"{self.place}: {code}" if code else self.place


def _owner_of_frame(frame: FrameType) -> int:
    """A module that pytest hides from tracebacks, as `check` has its tests, is a library."""
    is_hidden = frame.f_globals.get("__tracebackhide__")
    # Hypothesis wraps a test in code of its own, which claims to be in the test's file.
    is_hidden = is_hidden or str(frame.f_globals.get("__name__")).startswith("hypothesis_temp")
    return LIBRARY if is_hidden else _owner_of(frame.f_code.co_filename)


@cache
def _owner_of(file: str) -> int:
    path = Path(file)
    if path == PACKAGE.parent / os.environ.get("MINITRAIN_TASK_FILE", ""):  # the grader sets it
        return USER
    if path.is_relative_to(PACKAGE):
        return {"simple": USER, "ranks": PLUMBING}.get(path.parent.name, LIBRARY)
    if path.is_relative_to(Path(torch.__file__).parent) or file.startswith("<frozen"):
        return PLUMBING
    if path.is_relative_to(sysconfig.get_path("purelib")):
        return LIBRARY
    return PLUMBING if path.is_relative_to(sysconfig.get_path("stdlib")) else USER


def current_line() -> Line:
    """Return the innermost of the user's lines that is running."""
    frame = nearest = inspect.currentframe()
    assert nearest
    owner = PLUMBING
    while frame and owner != USER:
        if (candidate := _owner_of_frame(frame)) < owner:
            nearest, owner = frame, candidate
        frame = frame.f_back
    return Line.at(nearest, nearest.f_lineno)


def lines_of(error: BaseException) -> list[Line]:
    """List the lines of an exception's traceback, from the outermost in."""
    return [Line.at(frame, number) for frame, number in walk_tb(error.__traceback__)]


def lines_in(dump: bytes) -> list[Line]:
    """List those that `faulthandler` has written, which begins with the innermost."""
    found = re.findall(r'File "(.*)", line (\d+) in', dump.decode(errors="replace"))
    lines = [Line(file, int(number), _owner_of(file)) for file, number in reversed(found)]
    return [line for line in lines if line[:2] != ("<string>", 1)]  # the line that started the rank


def format_stack(lines: Sequence[Line]) -> str:
    """Write out the user's part of a stack: where it begins, and its last few lines."""
    nearest = min([LIBRARY, *(line.owner for line in lines)])
    # A comprehension has a frame of its own, on the same line. `groupby` drops such repeats.
    own = [line for line, _ in groupby(lines) if line.owner == nearest]
    return "".join(f"\n    {line}" for line in own[:1] + own[1:][1 - MOST_LINES :])


def by_rank(states: Iterable[str]) -> str:
    """Say what each rank is doing. Those that do the same share a line."""
    ranks_in: dict[str, list[str]] = {}
    for rank, state in enumerate(states):
        ranks_in.setdefault(state, []).append(str(rank))
    return "".join(
        f"\n  {'rank' if len(ranks) == 1 else 'ranks'} {', '.join(ranks)}: {state}"
        for state, ranks in ranks_in.items()
    )


def for_debugging(trace: TracebackType | None) -> TracebackType | None:
    """Drop the simulation's own frames, and end at the user's last line, where `%debug` stops."""
    steps = []
    while trace:
        if Path(trace.tb_frame.f_code.co_filename).parent != Path(__file__).parent:
            steps.append(trace)
        trace = trace.tb_next
    owners = [Line.at(step.tb_frame, step.tb_lineno).owner for step in steps]
    while owners and owners[-1] != min(owners):
        del steps[-1], owners[-1]
    for step in reversed(steps):
        trace = TracebackType(trace, step.tb_frame, step.tb_lasti, step.tb_lineno)
    return trace
