"""Partial credit. A task's stages are climbed in order, and each one passed earns its points."""

from collections.abc import Sequence

from minitrain.course.catalogue import Stage, Task
from minitrain.course.runner import Outcome


def earned(task: Task, outcome: Outcome) -> float:
    if outcome.passed:
        return task.points
    return sum(stage.points for stage in task.stages[: outcome.stages_passed])


def checklist(stages: Sequence[Stage | Task], passed: Sequence[bool]) -> str:
    """Draw a line for each stage, and point at the first that has not passed."""
    upcoming = next((index for index, done in enumerate(passed) if not done), None)
    return "\n".join(
        f"[{'x' if done else ' '}] {stage.title} ({stage.points:g}){'  <- next' * (i == upcoming)}"
        for i, (stage, done) in enumerate(zip(stages, passed, strict=True))
    )


def report(task: Task, outcome: Outcome) -> str:
    """Say how far through its stages a task got, and what stopped it."""
    if outcome.passed or not task.stages:
        return outcome.detail or outcome.status
    passed = [index < outcome.stages_passed for index in range(len(task.stages))]
    return f"{checklist(task.stages, passed)}\n\n{outcome.detail}"
