"""A learner's folder: the package with blanks or with a bug, its tests, and the chapters."""

import codecs
import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from hashlib import sha256
from pathlib import Path
from typing import Any

from minitrain.course.catalogue import Task, load_tasks
from minitrain.course.handout import reading_for
from minitrain.course.hunt import choose_hunt
from minitrain.course.releases import record_of
from minitrain.course.tree import reference_tree, template, with_blanks, with_bug, write_tree
from minitrain.errors import UserError
from minitrain.files import is_vacant, write_text

MANIFEST, PROGRESS = "course.json", ".progress.json"
FORMAT = 3


@dataclass(frozen=True)
class Workspace:
    path: Path
    tasks: list[Task]
    untouched: dict[str, str]  # a checksum of each file with blanks, as it was handed out
    clues: list[str]  # the hints of a bug hunt
    symptom: str  # and all that it tells without them

    @classmethod
    def around(cls, start: Path) -> "Workspace":
        """Open the workspace that `start` is in."""
        path = next((p for p in [start, *start.parents] if (p / MANIFEST).is_file()), None)
        if path is None:
            raise UserError(
                f"there is no {MANIFEST} here or above: go into a workspace, or make one with "
                "`minitrain course new DIR`"
            )
        try:
            manifest = json.loads((path / MANIFEST).read_bytes())
            if manifest["format"] > FORMAT:
                raise UserError(f"{path} was made by a newer minitrain: upgrade this one")
            tasks = [Task.from_entry(t | {"hints": _rot13(t["hints"])}) for t in manifest["tasks"]]
            clues, symptom = _rot13(manifest["clues"]), manifest.get("symptom", "")
            return cls(path, tasks, manifest["untouched"], clues, symptom)
        except (ValueError, KeyError, TypeError, RecursionError):
            raise UserError(f"{path / MANIFEST} is damaged: copy it from a new workspace") from None

    def checksum(self, task: Task) -> str | None:
        """Tell one version of the task's file from another."""
        file = self.path / task.file
        return _checksum(file.read_bytes()) if file.is_file() else None

    def is_untouched(self, task: Task) -> bool:
        return task.file in self.untouched and self.untouched[task.file] == self.checksum(task)

    def recall(self, topic: str) -> dict[str, Any]:
        """Read what earlier commands noted. Losing that does no harm."""
        with suppress(OSError, ValueError, KeyError, TypeError, RecursionError):
            return dict(json.loads((self.path / PROGRESS).read_bytes())[topic])
        return {}

    def note(self, topic: str, name: str, value: Any) -> None:
        progress = {each: self.recall(each) for each in ("passed", "checked", "hints")}
        progress[topic][name] = value
        write_text(self.path / PROGRESS, json.dumps(progress))


def create(
    folder: Path, clone: Path, tasks: Sequence[Task], bug: str | None, seed: int | None
) -> None:
    """Write a workspace in which `tasks` are blank, or else solved but for a bug ("" for any)."""
    if not is_vacant(folder):
        raise UserError(f"{folder} is in use, and would be overwritten: name a new folder")
    tree, untouched = reference_tree(clone, tasks), {}
    hunt = None if bug is None else choose_hunt(tree, tasks, bug, seed)
    if hunt:
        tree = with_bug(tree, hunt.task, hunt.bug)
        tree |= {"symptom.png": hunt.picture} if hunt.picture else {}
    else:
        del tree["tests/trials.py"]  # its training loops would give a task away
        tree = with_blanks(tree, tasks)
        untouched = {task.file: _checksum(tree[task.file]) for task in tasks}

    manifest = {
        "format": FORMAT,
        "release": record_of(clone),
        "tasks": [
            asdict(replace(task, helpers=[], bugs=[], hints=_rot13(task.hints))) for task in tasks
        ],
        "untouched": untouched,
        "clues": _rot13(hunt.clues if hunt else []),
        "symptom": hunt.symptom if hunt else "",
    }
    tree |= reading_for(clone, tasks, tree)
    tree[MANIFEST] = json.dumps(manifest, indent=1).encode()
    tree[".gitignore"] = template("gitignore")
    brief = (hunt.brief if hunt else template("blanks.md")).decode().strip()
    tree["README.md"] = template("workspace.md", brief=brief, tasks=_describe(clone, tasks))
    write_tree(tree, folder)


def _describe(clone: Path, tasks: Sequence[Task]) -> str:
    """State each task, and each stage of a capstone that one of them builds on."""
    graded, chapter, sections = {task.name for task in tasks}, None, []
    last_stage = {task.chapter: task.position for task in tasks if task.is_capstone}
    for task in load_tasks(clone):
        is_needed = task.is_capstone and task.position < last_stage.get(task.chapter, 0)
        if not (task.name in graded or is_needed):
            continue
        if task.chapter != chapter:
            chapter = task.chapter
            sections.append(
                f"## Chapter {chapter}\n\nRead [the text](chapters/{task.folder}/README.md) "
                f"and [the notebook](notebooks/{task.folder}.ipynb) first."
            )
        names = ", ".join(f"`{name}`" for name in task.blanks) or "A stage of the capstone"
        points = f"{task.points:g} point{'s' * (task.points != 1)}"
        if task.name not in graded:
            points = "It earns no points here, but later stages build on it"
        sections += [
            f"### {task.label}: {task.title}",
            f"{names} in [{task.file}]({task.file}). {points}. [Tests]({task.tests}).",
            task.statement,
        ]
        if task.stages:
            rungs = [f"1. {stage.title} ({stage.points:g})" for stage in task.stages]
            sections += ["Its stages, which earn their points in this order:", "\n".join(rungs)]
    return "\n\n".join(sections)


def _rot13(texts: list[str]) -> list[str]:
    """Scramble or unscramble hints, so that nobody reads one by accident."""
    return [codecs.encode(text, "rot13") for text in texts]


def _checksum(content: bytes) -> str:
    return sha256(content).hexdigest()
