"""`mt.check` and `course check FILE.py`: a page's graded stages, on the reader's own code."""

import re
import sys
import textwrap
import traceback
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from importlib.machinery import SourceFileLoader
from itertools import groupby
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from minitrain.course.catalogue import Task, find_clone, listed_tasks
from minitrain.course.in_process import Failure, run_stages
from minitrain.course.stages import checklist
from minitrain.course.workspace import MANIFEST, Workspace
from minitrain.errors import UserError
from minitrain.extras import require
from minitrain.terminal import say

TIME_LIMIT = 20  # seconds for one test
LAST_PRINTS, LAST_CALLS = 20, 4  # lines, and rows of the trace


@dataclass(frozen=True, repr=False)
class Report:
    """How a check went. `passed` has a verdict for each stage, by its title."""

    score: float
    max_score: float
    passed: dict[str, bool]
    failure: Failure | None  # the first, with all its `prints` and its whole `trace`

    def __repr__(self) -> str:
        return f"<{self.score:g} of {self.max_score:g} points>"


def check(*definitions: Any, **by_name: Any) -> Report:
    """Run a page's graded stages on your class or function, and show how far it gets.

    `check(Zero3)` knows the page by the name, and `check(Zero3=Mine)` takes one with another name.
    Anything else that the page must have is looked for beside it, in your notebook or module.
    """
    for definition in definitions:
        if not hasattr(definition, "__name__"):
            raise TypeError(f"check takes a class or a function, and not {definition!r:.60}")
    given = {definition.__name__: definition for definition in definitions} | by_name
    if not (found := [page for page in _pages() if given and given.keys() <= page.names]):
        raise ValueError(
            f"no page has {' and '.join(given) or 'been named'}: give {_known_names()}, or "
            "say what yours stands for, as in check(Zero3=Mine)"
        )
    home = getattr(next(iter(given.values())), "__module__", "")
    beside = vars(sys.modules[home]) if home in sys.modules else {}
    # What the notebook has only imported is not the reader's, and may well be our own answer.
    own = {name: x for name, x in beside.items() if getattr(x, "__module__", None) == home}
    return _checked(found[0].stages, own | given, None, seed=0, time_limit=TIME_LIMIT)


def check_file(path: Path, seed: int, time_limit: float | None) -> Report:
    """Check each page of which the file has a class or a function."""
    if not path.is_file():
        raise UserError(f"there is no file {path}: check the name")
    sys.modules["readers_page"] = module = ModuleType("readers_page")  # for its dataclasses
    module.__file__ = str(path.absolute())
    try:
        loader = SourceFileLoader(module.__name__, module.__file__)
        exec(loader.source_to_code(path.read_bytes(), module.__file__), vars(module))
    except (Exception, SystemExit) as error:
        lines = traceback.format_exception(error.with_traceback(_from_file(error, module.__file__)))
        say("".join(lines), end="")
        raise UserError(f"{path} cannot be imported, for the reason above") from None
    pages = (page for page in _pages() if vars(module).keys() & page.own_names)
    if not (stages := [stage for page in pages for stage in page.stages]):
        raise UserError(f"{path} has no page in it: name your class or function {_known_names()}")
    return _checked(stages, vars(module), module.__file__, seed, time_limit or TIME_LIMIT)


def _from_file(error: BaseException, file: str) -> Any:
    trace = error.__traceback__
    while trace and trace.tb_frame.f_code.co_filename != file:
        trace = trace.tb_next
    return trace


def _root() -> Path:
    """Find the tasks and their tests. A wheel has a copy, which hatch_build.py puts there."""
    in_wheel, beside = Path(__file__).with_name("graded"), Path(__file__).resolve().parents[2]
    if (beside / MANIFEST).is_file():
        return beside
    return in_wheel if in_wheel.is_dir() else find_clone()


def _tasks() -> list[Task]:
    is_workspace = (_root() / MANIFEST).is_file()
    return Workspace.around(_root()).tasks if is_workspace else listed_tasks(_root())


class _Page(NamedTuple):
    stages: list[Task]
    names: set[str]  # those that its tests ask it for
    own_names: list[str]  # those that it is known by


@cache
def _pages() -> list[_Page]:
    pages: list[_Page] = []
    capstones = (task for task in _tasks() if task.is_capstone)
    for _, (first, *others) in groupby(capstones, lambda task: task.chapter):
        tests = (_root() / first.tests).read_text(encoding="utf-8")
        names = set(re.findall(r"\bpage\.([A-Za-z]\w*)", tests))
        # Several pages have a function that clips, and chapter 5's tests use chapter 4's class.
        taken = {"clip_grad_norm_"}.union(*(page.names for page in pages))
        pages.append(_Page([first, *others], names, sorted(names - taken)))
    return pages


def _known_names() -> str:
    if not _pages():
        raise UserError(f"the workspace {_root()} sets no page: use `minitrain course check` there")
    *names, last = (name for page in _pages() for name in page.own_names)
    return f"{', '.join(names)} or {last}" if names else last


def _checked(
    stages: list[Task], names: Mapping[str, Any], file: str | None, seed: int, time_limit: float
) -> Report:
    require("course")
    passed, failures = run_stages(_root(), stages, names, file, seed, time_limit)
    score = sum(
        stage.points for stage, has_passed in zip(stages, passed, strict=True) if has_passed
    )
    titles = {stage.title: verdict for stage, verdict in zip(stages, passed, strict=True)}
    report = Report(
        score, sum(stage.points for stage in stages), titles, next(iter(failures), None)
    )
    say(f"{checklist(stages, passed)}\n\n{report.score:g} of {report.max_score:g} points.")
    if report.failure:
        _show(report.failure)
    return report


def _show(failure: Failure) -> None:
    say(f"\n{failure.stage}\n{textwrap.indent(failure.detail, '  ')}")
    if prints := failure.prints.splitlines():
        which = f"The last {LAST_PRINTS} lines that" if len(prints) > LAST_PRINTS else "What"
        say(f"\n{which} it printed:\n" + textwrap.indent("\n".join(prints[-LAST_PRINTS:]), "  "))
    if failure.trace:
        say(
            "\nThe ranks' last calls:" if len(failure.trace) > LAST_CALLS else "\nThe ranks' calls:"
        )
        if "ipykernel" in sys.modules and sys.modules["IPython"].get_ipython():
            sys.modules["IPython.display"].display(failure.trace[-LAST_CALLS:])
        else:
            say(str(failure.trace[-LAST_CALLS:]))
