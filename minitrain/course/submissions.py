"""Choosing the solution files among whatever a student has handed in."""

import codecs
import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from minitrain.course.catalogue import Task
from minitrain.course.packing import Found, read_packed
from minitrain.course.roster import plain_name, student_in
from minitrain.course.tree import Tree
from minitrain.course.workspace import MANIFEST


@dataclass
class Submission:
    name: str
    files: dict[str, bytes] = field(default_factory=dict)  # by their path in the package
    problems: dict[str, str] = field(default_factory=dict)  # why each of the others is missing
    doubts: dict[str, str] = field(default_factory=dict)  # about the choice of a file
    workspaces: dict[PurePosixPath, set[str]] = field(default_factory=dict)  # and their tasks
    looks_like_a_class: bool = False


def read_submission(
    name: str, paths: Sequence[Path], tasks: Sequence[Task], reference: Tree, handed_out: Tree
) -> Submission:
    """Find the student's version of each task's file."""
    files = dict.fromkeys(task.file for task in tasks)
    names = {MANIFEST, *(PurePosixPath(file).name for file in files)}
    found, unreadable = read_packed(paths, lambda name: plain_name(name) in names)
    submission = Submission(name, workspaces=_workspaces(found))
    students = {student_in(part) for place in found for part in place.parts} - {None}
    submission.looks_like_a_class = len(students) > 1 or len(submission.workspaces) > 1

    for file in files:
        copies = [place for place in found if plain_name(place.name) == PurePosixPath(file).name]
        own = {task.name for task in tasks if task.file == file}
        # Last week's workspace has the reference's answers to this week's tasks.
        eligible = [place for place in copies if not _is_for_other_tasks(place, own, submission)]
        eligible = eligible or [p for p in copies if found[p].split() != reference[file].split()]
        best = _likeliest(PurePosixPath(file), handed_out[file], eligible, found)
        if len({found[place] for place in best}) == 1:
            submission.files[file] = _as_utf8(found[best[0]])
            if others := [place for place in eligible if found[place] != found[best[0]]]:
                submission.doubts[file] = f"Graded {best[0]}, and not {_some(others)}."
        elif best:
            submission.problems[file] = f"There are different versions of {file}: {_some(best)}."
        elif copies:
            submission.problems[file] = f"{copies[0]} is from a workspace for other tasks."
        else:
            submission.problems[file] = " ".join([f"{file} was not found.", *unreadable[:3]])
    return submission


def _workspaces(found: Found) -> dict[PurePosixPath, set[str]]:
    workspaces = {}
    for place in (place for place in found if place.name == MANIFEST):
        with suppress(ValueError, KeyError, TypeError):
            workspaces[place.parent] = {task["name"] for task in json.loads(found[place])["tasks"]}
    return workspaces


def _is_for_other_tasks(place: PurePosixPath, tasks: set[str], submission: Submission) -> bool:
    root = next((folder for folder in place.parents if folder in submission.workspaces), None)
    return root is not None and tasks.isdisjoint(submission.workspaces[root])


def _likeliest(
    file: PurePosixPath, blank: bytes, copies: list[PurePosixPath], found: Found
) -> list[PurePosixPath]:
    """Prefer a copy that was worked on, then one at the right path, then one near the top."""

    def merit(place: PurePosixPath) -> tuple[bool, int, int]:
        shared = sum(place.parts[-n:] == file.parts[-n:] for n in range(1, len(file.parts) + 1))
        return found[place].split() != blank.split(), shared, -len(place.parts)

    best = max(map(merit, copies), default=None)
    return [place for place in copies if merit(place) == best]


def _as_utf8(content: bytes) -> bytes:
    """PowerShell's `>` writes UTF-16, which Python cannot import."""
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return content.decode("utf-16", errors="replace").encode()
    return content


def _some(places: list[PurePosixPath]) -> str:
    return ", ".join(map(str, places[:4]))
