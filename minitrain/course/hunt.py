"""Planting a bug for a student to find, who is shown its symptom and nothing else."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, partial

from minitrain.course.catalogue import Bug, Task
from minitrain.course.symptoms import describe, observe, plot, trial_for
from minitrain.course.tree import Tree, template, with_bug
from minitrain.errors import UserError
from minitrain.ranks.forks import fork_server

NO_SYMPTOM = "An ordinary short run looks healthy, so the bug is in a rarer case."


@dataclass(frozen=True)
class Hunt:
    task: Task
    bug: Bug
    symptom: str = NO_SYMPTOM
    picture: bytes = b""

    @property
    def clues(self) -> list[str]:
        task = self.task
        return [
            f"The bug is in code that chapter {task.chapter} explains.",
            f"It is in {task.file}.",
            f"The tests of {task.label} notice it: see `minitrain course check {task.number}`.",
            self.bug.mistake,
        ]

    @property
    def brief(self) -> bytes:
        image = "\n\n![The run's curves, healthy and with the bug](symptom.png)"
        return template("hunt.md", symptom=self.symptom + image * bool(self.picture))


def choose_hunt(reference: Tree, tasks: Sequence[Task], name: str, seed: int | None) -> Hunt:
    """Take the bug of this name, or with no name the first at random that a short run shows."""
    bugs = [(task, bug) for task in tasks for bug in task.bugs]
    candidates = [(task, bug) for task, bug in bugs if name in ("", bug.name)]
    if not candidates:
        names = ", ".join(bug.name for _, bug in bugs)
        raise UserError(f"these chapters have no bug called {name!r}: they have {names}")
    random.Random(seed).shuffle(candidates)
    healthy_run = cache(partial(observe, reference))
    with fork_server():
        for task, bug in candidates:
            trial = trial_for(task)
            healthy, sick = healthy_run(trial), observe(with_bug(reference, task, bug), trial)
            if signs := describe(healthy, sick):
                symptom = f"`python tests/trials.py {trial}` trains {healthy.about}.\n{signs}"
                return Hunt(task, bug, symptom, plot(healthy, sick))
    return Hunt(*candidates[0])
