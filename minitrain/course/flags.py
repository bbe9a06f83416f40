"""The flags of the `minitrain course` commands."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from minitrain.course import commands, gradescope
from minitrain.course.proofs import KINDS
from minitrain.course.runner import Settings

# For each flag that several commands have: its default, and the rest of its declaration.
SHARED: dict[str, tuple[Any, dict[str, Any]]] = {
    "chapters": ("all", {"type": str, "metavar": "LIST", "help": "such as 4,6 or 1-3"}),
    "tasks": (
        "all",
        {"nargs": "+", "action": "extend", "metavar": "TASK", "help": "such as 6.1-6.6,plan"},
    ),
    "seed": (Settings.seed, {"type": int, "help": "another seed gives other test examples"}),
    "time_limit": (Settings.time_limit, {"type": float, "help": "seconds for each task"}),
    "jobs": (Settings.jobs, {"type": int, "help": "tasks to test at once"}),
    "private": (None, {"type": Path, "metavar": "DIR", "help": "your own further tests"}),
}
CHOOSING = ("chapters", "tasks")
RUNNING = ("seed", "time_limit", "jobs")


def add_course_commands(subparsers: Any) -> None:
    def add(command: Callable[..., Any], meaning: str, *flags: str) -> Any:
        description = f"{meaning[0].upper()}{meaning[1:]}."
        parser = subparsers.add_parser(command.__name__, help=meaning, description=description)
        parser.set_defaults(command=command)
        for name in flags:
            parser.add_flag(name, SHARED[name][0], **SHARED[name][1])
        return parser

    new = add(commands.new, "write a workspace with blanks to fill in", *CHOOSING)
    new.add_argument("folder", type=Path, metavar="DIR", help="a new or empty folder")
    new.add_argument(
        "--bug", nargs="?", const="", metavar="NAME", help="plant a bug, in place of the blanks"
    )
    new.add_flag("seed", None, type=int, help="decides which bug (default: any)")

    check = add(commands.check, "test the workspace that you are in, or a page's file", *RUNNING)
    several = "such as 4, 4.2, 4.1-4.3 or plan; or any one FILE.py"
    check.add_argument("which", nargs="*", metavar="CHAPTER_OR_TASK", help=several)
    hint = add(commands.hint, "show the next hint for a task")
    hint.add_argument("which", nargs="?", metavar="CHAPTER_OR_TASK", help="such as 4, 4.2 or plan")

    sheets = add(commands.questions, "write question sheets, and their keys", "chapters")
    sheets.add_argument("folder", type=Path, metavar="DIR", help="a new or empty folder")
    sheets.add_flag("students", 1, type=int, help="how many sheets, each with its own numbers")
    sheets.add_flag("seed", None, type=int, help="decides the numbers (default: a secret one)")

    grade = add(commands.grade, "score submissions", *RUNNING, "private")
    grade.add_argument(
        "path", type=Path, metavar="PATH", help="a folder or zip, or a folder of them"
    )
    for name in CHOOSING:
        grade.add_flag(name, "those of the workspaces", **SHARED[name][1])
    grade.add_flag(
        "release", "each workspace's own", metavar="COMMIT", help="a commit or a clone to grade by"
    )
    grade.add_flag("no_sandbox", False, type=bool, help="run students' code with your rights")
    grade.add_flag("out", commands.GRADES, type=Path, metavar="DIR", help="a new folder")
    grade.add_flag(
        "results", None, type=Path, metavar="FILE", help="where one submission's results.json goes"
    )
    form = grade.add_mutually_exclusive_group()
    either = {"dest": "single", "action": "store_const"}
    form.add_argument("--single", const=True, help="PATH is one submission", **either)
    form.add_argument("--batch", const=False, help="PATH is a folder of them", **either)

    package = add(
        commands.package,
        "build Gradescope's autograder",
        *CHOOSING,
        "seed",
        "time_limit",
        "private",
    )
    package.add_flag("minutes", gradescope.MINUTES, type=int, help="the assignment's timeout")
    package.add_flag("out", commands.AUTOGRADER, type=Path, metavar="FILE", help="a new file")

    verify = add(commands.verify, "prove that tests catch blanks and bugs", *CHOOSING, *RUNNING)
    verify.add_flag("only", None, choices=KINDS, help="one kind of claim")
