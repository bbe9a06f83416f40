"""What each `minitrain course` command does, once its flags have been parsed."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from minitrain.course import gradescope, grading, learning, proofs, workspace
from minitrain.course.assignments import Wishes
from minitrain.course.catalogue import choose, find_clone, load_tasks
from minitrain.course.questions import write_sheets
from minitrain.course.releases import is_committed
from minitrain.course.runner import Settings
from minitrain.errors import UserError
from minitrain.terminal import say

GRADES, AUTOGRADER = Path("grades"), Path("autograder.zip")


def new(
    folder: Path,
    chapters: str | None = None,
    tasks: Sequence[str] = (),
    bug: str | None = None,
    seed: int | None = None,
) -> None:
    """An empty `bug` stands for any."""
    if bug is None and seed is not None:
        raise UserError("--seed only chooses a bug: add --bug")
    clone = find_clone()
    chosen = choose(load_tasks(clone), chapters, tasks)
    workspace.create(folder, clone, chosen, bug, seed)
    what = f"{len(chosen)} task{'s' * (len(chosen) != 1)}" if bug is None else "one planted bug"
    say(f"{folder} has {what}. Read its README.md, and run `minitrain course check` inside it.")
    if not is_committed(clone):
        say("To grade it, you will need this clone's files as they are now: commit them to git.")


def check(which: Sequence[str] = (), **flags: Any) -> int:
    files = [word for word in which if word.lower().endswith(".py") or Path(word).is_file()]
    if not files:
        return 0 if learning.check(which, Settings(**flags)) else 1
    if len(which) > 1:
        raise UserError(f"{files[0]} is a file, and all its stages are checked: name it alone")
    from minitrain.course.checking import check_file  # late, since torch is slow to load

    report = check_file(Path(files[0]), Settings(**flags).seed, flags.get("time_limit"))
    return 0 if report.score == report.max_score else 1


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
    tasks: Sequence[str] = (),
    release: str | None = None,
    no_sandbox: bool = False,
    single: bool | None = None,
    results: Path | None = None,
    private: Path | None = None,
    **flags: Any,
) -> None:
    wishes, settings = Wishes(chapters, tasks, release, private), Settings(**flags)
    grading.grade(find_clone(), path, out, single, wishes, settings, results)


def package(
    out: Path = AUTOGRADER,
    chapters: str | None = None,
    tasks: Sequence[str] = (),
    minutes: int = gradescope.MINUTES,
    private: Path | None = None,
    **flags: Any,
) -> None:
    clone = find_clone()
    chosen = choose(load_tasks(clone), chapters, tasks)
    gradescope.package(clone, chosen, out, Settings(**flags), minutes, private)
    say(f"Upload {out} as the autograder. It holds the reference, so keep it from students.")
    say(gradescope.settings_needed(clone, chosen, minutes))


def verify(
    chapters: str | None = None, tasks: Sequence[str] = (), only: str | None = None, **flags: Any
) -> int:
    clone = find_clone()
    chosen = choose(load_tasks(clone), chapters, tasks)
    return 0 if proofs.verify(clone, chosen, only, Settings(**flags)) else 1
