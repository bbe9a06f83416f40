"""What each `minitrain course` command does, once its flags have been parsed."""

from pathlib import Path
from typing import Any

from minitrain.course import gradescope, grading, learning, proofs, workspace
from minitrain.course.catalogue import find_clone, load_tasks, of_chapters
from minitrain.course.questions import write_sheets
from minitrain.course.runner import Settings
from minitrain.errors import UserError
from minitrain.terminal import say

GRADES, AUTOGRADER = Path("grades"), Path("autograder.zip")


def new(
    folder: Path, chapters: str | None = None, bug: str | None = None, seed: int | None = None
) -> None:
    """An empty `bug` stands for any."""
    if bug is None and seed is not None:
        raise UserError("--seed only chooses a bug: add --bug")
    clone = find_clone()
    tasks = of_chapters(load_tasks(clone), chapters)
    workspace.create(folder, clone, tasks, bug, seed)
    what = f"{len(tasks)} tasks" if bug is None else "one planted bug"
    say(f"{folder} has {what}. Read its README.md, and run `minitrain course check` inside it.")


def check(which: str | None = None, **flags: Any) -> int:
    if which is not None and (which.lower().endswith(".py") or Path(which).is_file()):
        from minitrain.course.checking import check_file  # late, since torch is slow to load

        report = check_file(Path(which), Settings(**flags).seed, flags.get("time_limit"))
        return 0 if report.score == report.max_score else 1
    return 0 if learning.check(which, Settings(**flags)) else 1


def hint(which: str | None = None) -> None:
    learning.hint(which)


def questions(
    folder: Path, chapters: str | None = None, students: int = 1, seed: int | None = None
) -> None:
    write_sheets(find_clone(), folder, chapters, students, seed)


def grade(
    path: Path,
    out: Path = GRADES,
    chapters: str | None = None,
    single: bool | None = None,
    results: Path | None = None,
    private: Path | None = None,
    **flags: Any,
) -> None:
    grading.grade(find_clone(), path, out, chapters, single, Settings(**flags), results, private)


def package(
    out: Path = AUTOGRADER,
    chapters: str | None = None,
    minutes: int = gradescope.MINUTES,
    private: Path | None = None,
    **flags: Any,
) -> None:
    clone = find_clone()
    tasks = of_chapters(load_tasks(clone), chapters)
    gradescope.package(clone, tasks, out, Settings(**flags), minutes, private)
    say(f"Upload {out} as the autograder. It holds the reference, so keep it from students.")
    say(gradescope.settings_needed(clone, tasks, minutes))


def verify(chapters: str | None = None, only: str | None = None, **flags: Any) -> int:
    clone = find_clone()
    tasks = of_chapters(load_tasks(clone), chapters)
    return 0 if proofs.verify(clone, tasks, only, Settings(**flags)) else 1
