"""An instructor's own tests, which run after a task's public ones and which no student sees."""

import re
from collections.abc import Sequence
from pathlib import Path

from minitrain.course.catalogue import Task
from minitrain.course.runner import Outcome, Settings, first_failure, run_in_copy
from minitrain.course.stages import HIDDEN
from minitrain.course.tree import Tree
from minitrain.errors import UserError


def read_private_tests(folder: Path | None, every_task: Sequence[Task]) -> Tree:
    """Read each `test_NAME.py`. A misspelt name would go unnoticed, so any other is refused."""
    if folder is None:
        return {}
    places = {f"test_{task.name}.py": task.private_tests for task in every_task}
    files = sorted(folder.glob("[!.]*.py"))
    strangers = [file.name for file in files if file.name not in places]
    if strangers or not files:
        raise UserError(
            f"--private {folder} has {', '.join(strangers) or 'no tests'}: give a folder whose "
            "files are named after tasks, as in test_to_bits.py"
        )
    for file in files:
        if not re.search(rb"\bdef test", file.read_bytes()):
            raise UserError(f"{file} has no test, so all would pass it: name one `def test_...`")
    return {places[file.name]: file.read_bytes() for file in files}


def require_the_reference_to_pass(tree: Tree, tasks: Sequence[Task], settings: Settings) -> None:
    """A mistake in a private test would cost every student points, and none could see why."""
    tasks = [task for task in tasks if task.private_tests in tree]
    if failure := first_failure(tree, tasks, settings):
        task, outcome = failure
        why = "; ".join(outcome.detail.splitlines())
        raise UserError(f"the reference fails the private tests of {task.label}: {why}")


def run_privately(tree: Tree, private_tests: Tree, task: Task, settings: Settings) -> Outcome:
    """Test a solution that has passed the public tests again, with its private ones.

    It could read those, and quote them in an error. So the student sees no word from this run.
    """
    own = {task.private_tests: private_tests[task.private_tests]}
    outcome = run_in_copy(tree | own, task, settings)
    if outcome.passed:
        return outcome
    note = f"{task.number} failed a private test. {'; '.join(outcome.detail.splitlines())}"
    all_but_the_last = len(task.stages[:-1])
    return Outcome("failed", HIDDEN, all_but_the_last, notes=(*outcome.notes, note))
