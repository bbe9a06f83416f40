"""The autograder's zip: two scripts, and as much of a clone as `course grade` needs."""

import math
import zipfile
from collections.abc import Sequence
from pathlib import Path

from minitrain.course.catalogue import Task, load_tasks, numbers_of
from minitrain.course.private import read_private_tests, require_the_reference_to_pass
from minitrain.course.releases import graded_files
from minitrain.course.runner import Settings
from minitrain.course.tree import read_files, reference_tree, template
from minitrain.errors import UserError
from minitrain.files import atomically

SCRIPTS = ("setup.sh", "run_autograder")
MINUTES, MOST_MINUTES = 10, 40  # Gradescope's default timeout, and its longest
TASKS_PER_MINUTE = 2  # on its default half of a core, with time to spare


def package(
    clone: Path,
    tasks: Sequence[Task],
    out: Path,
    settings: Settings,
    minutes: int,
    private: Path | None,
) -> None:
    if not 1 <= minutes <= MOST_MINUTES:
        raise UserError(f"--minutes is {minutes}: Gradescope allows from 1 to {MOST_MINUTES}")
    if out.exists():
        raise UserError(f"{out} exists, and would be overwritten: name a new --out")
    tree = reference_tree(clone, tasks) | graded_files(clone)
    tree |= read_files(clone, [clone / "README.md"])  # which pip wants
    flags = f"--tasks {numbers_of(tasks)} --seed {settings.seed}"
    flags += f" --time-limit {settings.time_limit:g}"
    if private_tests := read_private_tests(private, load_tasks(clone)):
        require_the_reference_to_pass(tree | private_tests, tasks, settings)
        own = [task for task in tasks if task.private_tests in private_tests]
        tree |= {f"private/test_{task.name}.py": private_tests[task.private_tests] for task in own}
        flags += " --private private" * bool(own)
    tree |= {name: template(name, flags=flags, seconds=60 * minutes - 30) for name in SCRIPTS}

    out.parent.mkdir(parents=True, exist_ok=True)
    with atomically(out) as draft, zipfile.ZipFile(draft, "w") as archive:
        for name, content in tree.items():
            member = zipfile.ZipInfo(name)
            member.create_system = 3  # Unix, or the mode would be ignored
            member.external_attr = (0o100755 if name in SCRIPTS else 0o100644) << 16
            archive.writestr(member, content, zipfile.ZIP_DEFLATED)


def settings_needed(clone: Path, tasks: Sequence[Task], minutes: int) -> str:
    """Say what to choose under the assignment's Autograder Settings."""
    has_ranks = any(b"on_ranks" in (clone / task.tests).read_bytes() for task in tasks)
    memory = "1.5 GB, as ranks fill most of the default" if has_ranks else "the default of 768 MB"
    advice = f"Under Autograder Settings, choose {memory}, and a timeout of {minutes} minutes."
    if (needed := math.ceil(len(tasks) / TASKS_PER_MINUTE)) > minutes:
        remedy = f"--minutes {needed}" if needed <= MOST_MINUTES else "fewer --tasks"
        advice += f" That may be too short for {len(tasks)} tasks: package again with {remedy}."
    return advice
