"""Partial credit. A task's stages are climbed in order, and each one passed earns its points."""

from collections.abc import Sequence

from minitrain.course.catalogue import Stage, Task
from minitrain.course.runner import Outcome

HIDDEN = "The public tests passed, and one of your instructor's did not."


def earned(task: Task, outcome: Outcome) -> float:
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
