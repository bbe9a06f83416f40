"""Turning outcomes into points, and writing those down: for students, Gradescope or Excel."""

import csv
import io
import json
import re
from collections.abc import Sequence
from itertools import starmap
from pathlib import Path
from typing import Any

from minitrain.common.files import write_text
from minitrain.course.catalogue import Stage, Task
from minitrain.course.runner import Outcome

HIDDEN = "The public tests passed, and one of your instructor's did not."

Marks = list[tuple[Task, Outcome]]


def earned(task: Task, outcome: Outcome) -> float:
    """Add up the points. Stages are passed in order, and each earns its own."""
    if outcome.passed:
        return task.points
    return sum(stage.points for stage in task.stages[: outcome.stages_passed])


def checklist(
    stages: Sequence[Stage | Task], passed: Sequence[bool | None], failed: int | None = None
) -> str:
    """Draw a line for each stage. None stands for a stage whose state is not known.

    An arrow points at the stage `failed`, or else at the first that is known not to pass.
    """
    if failed is None and False in passed:
        failed = passed.index(False)
    boxes = {True: "[x]", False: "[ ]", None: "[?]"}
    lines = [
        f"{boxes[state]} {stage.title} ({stage.points:g}){'  <- next' if index == failed else ''}"
        for index, (stage, state) in enumerate(zip(stages, passed, strict=True))
    ]
    return "\n".join(lines)


def report(task: Task, outcome: Outcome) -> str:
    """Say how far through its stages a task got, and what stopped it."""
    if outcome.passed or not task.stages or outcome.detail == HIDDEN:
        return outcome.detail or outcome.status
    passed = [index < outcome.stages_passed for index in range(len(task.stages))]
    return f"{checklist(task.stages, passed)}\n\n{outcome.detail}"


def write_results(file: Path, marks: Marks, shown: list[str], private: list[str]) -> None:
    """Write Gradescope's format. It stores `extra_data`, and shows students the `output`s."""
    tests = [
        {
            "name": f"{task.name}: {task.title}",
            "number": task.number,
            "score": earned(task, outcome),
            "max_score": task.points,
            "output": _encodable(report(task, outcome)),
            "visibility": "visible",
        }
        for task, outcome in marks
    ]
    results = {
        "score": sum(starmap(earned, marks)),
        "output": _encodable("\n".join(shown)),
        "stdout_visibility": "hidden",  # all the notes are printed there
        "extra_data": {"notes": list(map(_encodable, private))},
        "tests": tests,
    }
    file.parent.mkdir(parents=True, exist_ok=True)
    write_text(file, json.dumps(results, indent=2) + "\n")


class Spreadsheet:
    """`grades.csv`, which is written again after each row, in case of an interruption."""

    def __init__(self, file: Path, tasks: Sequence[Task]) -> None:
        self.file, self.labels = file, list(dict.fromkeys(task.label for task in tasks))
        self.rows: list[list[Any]] = [["name", "score", "max_score", *self.labels, "notes"]]

    def add(self, name: str, marks: Marks, remarks: list[str]) -> str:
        """Return what the terminal should show of the row."""
        scores = {task.label: earned(task, outcome) for task, outcome in marks}
        score, most = sum(scores.values()), sum(task.points for task, _ in marks)
        notes = [f"{task.number} {outcome.status}" for task, outcome in marks if not outcome.passed]
        cells = [scores.get(label, "") for label in self.labels]  # empty if it was not set
        self.rows.append(
            [_as_text(name), score, most, *cells, _as_text("; ".join(notes + remarks))]
        )

        buffer = io.StringIO()
        csv.writer(buffer, quoting=csv.QUOTE_NONNUMERIC).writerows(self.rows)
        self.file.parent.mkdir(parents=True, exist_ok=True)
        write_text(self.file, "\ufeff" + buffer.getvalue())  # or Excel misreads accents
        return "\n        ".join(map(one_line, [f"{score:5g} of {most:g}  {name}", *remarks]))


def one_line(text: str) -> str:
    """Spell out line breaks and other control codes, as Python would."""
    text = re.sub(r"[\x00-\x1f\x85\u2028\u2029]", lambda found: ascii(found[0])[1:-1], text)
    return _encodable(text)


def _as_text(cell: str) -> str:
    """A spreadsheet would run "=1+1" as a formula, in quotes or not."""
    is_formula = cell.lstrip().startswith(("=", "+", "-", "@"))
    return ("'" if is_formula else "") + one_line(cell)


def _encodable(text: str) -> str:
    """A file's name need not be valid Unicode."""
    return text.encode(errors="backslashreplace").decode()
