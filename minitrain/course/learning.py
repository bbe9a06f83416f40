"""What a learner runs in a workspace: `check` and `hint`."""

import textwrap
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import starmap
from pathlib import Path

from minitrain.course.catalogue import Task, named, numbers_of
from minitrain.course.hunt import NO_SYMPTOM
from minitrain.course.processes import in_parallel
from minitrain.course.runner import Outcome, Settings, run_task
from minitrain.course.stages import checklist, earned, report
from minitrain.course.workspace import Workspace
from minitrain.terminal import say


def check(which: Sequence[str], settings: Settings) -> bool:
    """Print each task's state, and the first failure in full. Return whether all passed."""
    workspace = Workspace.around(Path.cwd())
    tasks, outcomes = named(workspace.tasks, *which), []
    versions = {task: workspace.checksum(task) for task in tasks}  # it may be edited meanwhile
    work = [partial(_outcome, workspace, task, settings) for task in tasks]
    with in_parallel(work, settings.jobs) as results:
        if workspace.symptom and not which:
            return _check_hunt(workspace, results)
        for task, outcome in zip(tasks, results, strict=True):
            share = f", with {earned(task, outcome):g} of {task.points:g} points"
            state = outcome.status + share * bool(outcome.stages_passed)
            say(f"{task.number:>5} {task.name:<21}{state}")
            workspace.note("passed", task.name, outcome.passed)
            workspace.note("checked", task.name, versions[task])
            outcomes.append((task, outcome))

    done = sum(outcome.passed for _, outcome in outcomes)
    points, possible = sum(starmap(earned, outcomes)), sum(task.points for task in tasks)
    say(f"\nPassed {done} of {len(tasks)}, for {points:g} of {possible:g} points.")
    unfinished = [(task, outcome) for task, outcome in outcomes if not outcome.passed]
    if unfinished:
        # A task that has been tried and went wrong is of more interest than one that is blank.
        tried = [
            pair for pair in unfinished if pair[1].status in ("failed", "stopped", "unfinished")
        ]
        task, outcome = (tried or unfinished)[0]
        text = _capstone_checklist(workspace, task) + report(task, outcome)
        say(f"\n{task.label}: {task.title}\n{textwrap.indent(text, '  ')}")
        say(f"\nFor a hint:      minitrain course hint {'' if workspace.clues else task.name}")
        if task.is_capstone:
            say(f"For a trace:     minitrain course check {task.file}")
        say(f"For the details: python -m pytest -x {task.selection}")
    return not unfinished


def _check_hunt(workspace: Workspace, outcomes: Iterator[Outcome]) -> bool:
    """Keep quiet about which test fails, since its name would end the hunt."""
    failure = next((outcome for outcome in outcomes if not outcome.passed), None)
    if failure is None:
        say("All the tests pass. You have mended the bug.")
        return True
    say(f"A test still fails. The symptom was:\n\n{textwrap.indent(workspace.symptom, '  ')}")
    if workspace.symptom == NO_SYMPTOM:
        lines = [x for x in failure.detail.splitlines() if not x.startswith(("Test: ", "At "))]
        say(textwrap.indent("\n".join(lines), "  "))
    say("\nFor a hint: minitrain course hint")
    return False


def _capstone_checklist(workspace: Workspace, task: Task) -> str:
    """A capstone's stages are tasks of their own. An earlier check counts if it saw this file."""
    if not task.is_capstone:
        return ""
    stages = [each for each in workspace.tasks if each.tests == task.tests]
    passed, checked, now = *map(workspace.recall, ("passed", "checked")), workspace.checksum(task)
    states = [bool(passed.get(s.name)) if checked.get(s.name) == now else None for s in stages]
    text = checklist(stages, states, failed=stages.index(task))
    if None in states:
        command = f"minitrain course check {numbers_of(stages)}"
        text += f"\n\n[?] has not been checked on the file as it is now. To do so: {command}"
    return text + "\n\n"


def _outcome(workspace: Workspace, task: Task, settings: Settings) -> Outcome:
    if workspace.is_untouched(task):
        work = "Write it" if task.is_capstone else f"Fill in {', '.join(task.blanks)}"
        return Outcome("not started", f"{work} in {task.file}.")
    for needed in (task.file, task.tests, "tests/conftest.py", "minitrain/__init__.py"):
        if not (workspace.path / needed).is_file():
            return Outcome("missing", f"{needed} is gone: copy it from a new workspace.")
    return run_task(workspace.path, task, settings)


def hint(which: str | None) -> None:
    """Show one hint more than last time, for the first task that has not passed a check."""
    workspace = Workspace.around(Path.cwd())
    tasks = named(workspace.tasks, which) if which else workspace.tasks
    passed = workspace.recall("passed")
    task = next((task for task in tasks if not passed.get(task.name)), None)
    if workspace.clues:
        title, hints = "The bug", workspace.clues
    elif task or len(tasks) == 1:
        task = task or tasks[0]
        title, hints = f"{task.label}: {task.title}", task.hints
    else:
        say("All of these passed their last check. Name a task to see its hints all the same.")
        return

    shown = min(workspace.recall("hints").get(title, 0) + 1, len(hints))
    workspace.note("hints", title, shown)
    say(title)
    for number, text in enumerate(hints[:shown], start=1):
        say(f"\nHint {number} of {len(hints)}\n{textwrap.indent(text, '  ')}")
    say("\nAsk again for the next." if shown < len(hints) else "\nThat was the last.")
