"""Questions on paper and at the keyboard, with other numbers for each student, and their keys.

Each chapter's `questions.py` lists functions that take a `random.Random` and return a `Question`.
"""

import inspect
import runpy
import secrets
import textwrap
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from random import Random
from typing import Any

from minitrain.common.terminal import say
from minitrain.course.catalogue import chosen_chapters
from minitrain.course.tree import Tree, require_vacant, template, write_tree
from minitrain.errors import UserError
from minitrain.ranks.forks import fork_server

MOST_STUDENTS = 9999


class Measurement:
    """Runs an experiment for the key. The sheet gets that same function, to run it again.

    A student may have any task blank, or solved in another way. So an experiment imports what it
    needs itself, and uses only PyTorch and those parts of minitrain that no task takes out.
    """

    def __init__(self, experiment: Callable[..., dict[str, Any]], **numbers: Any) -> None:
        self.result = experiment(**numbers)
        arguments = ", ".join(f"{name}={value!r}" for name, value in numbers.items())
        self.script = (
            f"{inspect.getsource(experiment)}\n\nprint({experiment.__name__}({arguments}))"
        )


@dataclass(frozen=True)
class Question:
    title: str
    text: str
    answer: str
    rubric: dict[str, float]  # what earns how many points
    measurement: Measurement | None = None

    def for_the_sheet(self) -> str:
        script = f"\n\n```python\n{self.measurement.script}\n```" if self.measurement else ""
        return _paragraphs(self.text) + script

    def for_the_key(self) -> str:
        parts = [_paragraphs(self.text), "### Answer", _paragraphs(self.answer)]
        if self.measurement:
            parts.append(f"The script prints `{self.measurement.result}`.")
        rows = [f"| {points:g} | {what} |" for what, points in self.rubric.items()]
        return "\n\n".join([*parts, "\n".join(["| points | for |", "|---|---|", *rows])])


def write_sheets(
    clone: Path, folder: Path, chapters: str | None, students: int, seed: int | None
) -> None:
    """A sheet depends only on the seed and its own number, so a class can grow later."""
    if not 1 <= students <= MOST_STUDENTS:
        raise UserError(f"--students is {students}: use a number from 1 to {MOST_STUDENTS}")
    require_vacant(folder)
    # The questions are public, so a seed that everyone knows would give the keys away.
    seed = secrets.randbelow(10**12) if seed is None else seed
    makers = load_questions(clone, chapters)
    say(f"The seed is {seed}. Keep it from students, and give it as --seed to get these again.")
    with fork_server():
        for student in range(1, students + 1):
            questions = {n: make(Random(f"{seed} {student} {n}")) for n, make in makers.items()}
            write_tree(_sheet_and_key(student, seed, questions), folder)
    say(f"Hand out {folder / 'sheets'}, a file to each student, and keep {folder / 'keys'}.")


def load_questions(clone: Path, chapters: str | None) -> dict[str, Callable[[Random], Question]]:
    """Return the questions' functions, by numbers such as "4a"."""
    paths = sorted(clone.glob("chapters/*/questions.py"))
    files = {int(path.parent.name.partition("_")[0]): path for path in paths}
    return {
        f"{chapter}{chr(ord('a') + index)}": make
        for chapter in chosen_chapters(set(files), chapters, "questions")
        for index, make in enumerate(runpy.run_path(str(files[chapter]))["QUESTIONS"])
    }


def _sheet_and_key(student: int, seed: int, questions: dict[str, Question]) -> Tree:
    on_sheet, in_key = [], []
    for number, question in questions.items():
        heading = f"## {number}. {question.title} ({sum(question.rubric.values()):g} points)"
        on_sheet += [heading, question.for_the_sheet()]
        in_key += [heading, question.for_the_key()]
    sheet = template("sheet.md", student=student, questions="\n\n".join(on_sheet))
    key = template("key.md", student=student, seed=seed, questions="\n\n".join(in_key))
    return {f"sheets/{student:03}.md": sheet, f"keys/{student:03}.md": key}


def _paragraphs(text: str) -> str:
    return textwrap.dedent(text).strip()
