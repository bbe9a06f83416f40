"""Scoring submissions, and writing the marks for Gradescope and for a spreadsheet."""

import csv
import io
import json
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from minitrain.commands import printable
from minitrain.course.catalogue import Task, chapter_list, load_tasks, of_chapters
from minitrain.course.processes import in_parallel
from minitrain.course.runner import Outcome, Settings, run_in_copy
from minitrain.course.submissions import Submission, list_submissions, read_submission
from minitrain.course.tree import Tree, reference_tree, with_blanks
from minitrain.trainer.config import UserError
from minitrain.trainer.files import write_text
from minitrain.trainer.run_folder import is_vacant

Marks = list[tuple[Task, Outcome]]

NO_SANDBOX = "This runs students' code with your rights. It is no sandbox."


def grade(
    clone: Path, path: Path, out: Path, chapters: str | None, single: bool, settings: Settings
) -> None:
    every_task = load_tasks(clone)
    tasks = of_chapters(every_task, chapters)
    if not is_vacant(out):
        raise UserError(f"{out} is in use, and would be overwritten: name a new --out")
    reference = reference_tree(clone, tasks)
    handed_out = with_blanks(reference, tasks)
    blanks = {task.file: handed_out[task.file] for task in tasks}
    paths = list_submissions(path, {task.file for task in every_task}, single)
    submissions = [read_submission(name, where, blanks) for name, where in paths.items()]
    if chapters is None:
        tasks = of_chapters(tasks, _agreed_chapters(submissions))

    print(
        f"{NO_SANDBOX}\nGrading chapters {chapter_list(tasks)}, seed {settings.seed}.", flush=True
    )
    rows: list[list[Any]] = [["name", "score", "max_score", *(t.label for t in tasks), "notes"]]
    work = [partial(_outcome, reference, s, task, settings) for s in submissions for task in tasks]
    with in_parallel(work, settings.jobs) as outcomes:
        for submission in submissions:
            marks = [(task, next(outcomes)) for task in tasks]
            results = gradescope_results(marks)
            folder = out if paths[submission.name] == path else out / "results" / submission.name
            folder.mkdir(parents=True, exist_ok=True)
            write_text(folder / "results.json", json.dumps(results, indent=2) + "\n")
            rows.append(_row(submission.name, marks))
            write_text(out / "grades.csv", _csv(rows))  # each time, in case of an interruption
            score, most = rows[-1][1:3]
            print(f"{score:5g} of {most:g}  {printable(_encodable(submission.name))}", flush=True)
    print(f"The marks are in {out / 'grades.csv'}")


def _agreed_chapters(submissions: Sequence[Submission]) -> str | None:
    """Students can edit what their workspaces say, so it is believed only if all say the same."""
    claims = {submission.chapters for submission in submissions} - {None}
    if len(claims) > 1:
        raise UserError("the workspaces are for different chapters: choose with --chapters")
    return claims.pop() if claims else None


def _outcome(reference: Tree, submission: Submission, task: Task, settings: Settings) -> Outcome:
    """Only the task's own file is the student's, so a broken one costs no other file's tasks."""
    if task.file not in submission.files:
        return Outcome("missing", submission.problems[task.file])
    return run_in_copy(reference | {task.file: submission.files[task.file]}, task, settings)


def gradescope_results(marks: Marks) -> dict[str, Any]:
    tests = [
        {
            "name": f"{task.name}: {task.title}",
            "number": task.number,
            "score": task.points * outcome.passed,
            "max_score": task.points,
            "output": _encodable(outcome.detail or outcome.status),
            "visibility": "visible",
        }
        for task, outcome in marks
    ]
    return {"score": sum(task.points for task, outcome in marks if outcome.passed), "tests": tests}


def _row(name: str, marks: Marks) -> list[Any]:
    scores = [task.points * outcome.passed for task, outcome in marks]
    notes = "; ".join(f"{task.number} {o.status}" for task, o in marks if not o.passed)
    # A spreadsheet would run a name such as "=1+1" as a formula, in quotes or not.
    text = f"'{name}" if name.lstrip().startswith(("=", "+", "-", "@")) else name
    return [_encodable(text), sum(scores), sum(task.points for task, _ in marks), *scores, notes]


def _csv(rows: list[list[Any]]) -> str:
    buffer = io.StringIO()
    csv.writer(buffer, quoting=csv.QUOTE_NONNUMERIC).writerows(rows)
    return "\ufeff" + buffer.getvalue()  # without this mark, Excel misreads accents


def _encodable(text: str) -> str:
    """A file's name need not be valid Unicode."""
    return text.encode(errors="backslashreplace").decode()
