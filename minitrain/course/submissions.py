"""Choosing the solution files among whatever a student has handed in."""

import io
import json
import re
import tokenize
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

from minitrain.course.catalogue import Task
from minitrain.course.packing import Found, read_packed
from minitrain.course.roster import plain_name, student_in
from minitrain.course.tree import Tree
from minitrain.course.workspace import MANIFEST


@dataclass(frozen=True)
class Upload:
    """Every file of a student's that could be a solution."""

    found: Found
    unreadable: list[str]
    manifests: dict[PurePosixPath, dict[str, Any]]  # by their workspace's folder
    damaged: list[str]  # a sentence on each workspace whose tasks could not be read

    @property
    def workspaces(self) -> dict[PurePosixPath, set[str]]:
        """The names of the tasks that each workspace sets."""
        return {folder: set_by(manifest) for folder, manifest in self.manifests.items()}

    @property
    def looks_like_a_class(self) -> bool:
        students = {student_in(part) for place in self.found for part in place.parts} - {None}
        return len(students) > 1 or len(self.workspaces) > 1

    def is_for_other_tasks(self, place: PurePosixPath, tasks: set[str]) -> bool:
        root = next((folder for folder in place.parents if folder in self.workspaces), None)
        return root is not None and tasks.isdisjoint(self.workspaces[root])


@dataclass
class Submission:
    """The files that were chosen from an upload."""

    files: dict[str, bytes] = field(default_factory=dict)  # by their path in the package
    problems: dict[str, str] = field(default_factory=dict)  # why each of the others is missing
    doubts: dict[str, str] = field(default_factory=dict)  # about the choice of a file


def read_upload(paths: Sequence[Path], tasks: Sequence[Task]) -> Upload:
    names = {MANIFEST, *(PurePosixPath(task.file).name for task in tasks)}
    found, unreadable = read_packed(paths, lambda name: plain_name(name) in names)
    manifests, damaged = {}, []
    for place in (place for place in found if plain_name(place.name) == MANIFEST):
        try:
            set_by(manifest := json.loads(found[place]))
            manifests[place.parent] = manifest
        except (ValueError, KeyError, TypeError, RecursionError):
            damaged.append(f"{place} is damaged, and was passed over.")
    return Upload(found, unreadable, manifests, damaged)


def set_by(manifest: dict[str, Any]) -> set[str]:
    return {task["name"] for task in manifest["tasks"]}


def choose_files(
    upload: Upload,
    tasks: Sequence[Task],
    handed_out: Tree,
    is_ours: Callable[[str, bytes], bool],
) -> Submission:
    """Find the student's version of each task's file. `is_ours` knows the reference's files."""
    submission, found = Submission(), upload.found
    for file in dict.fromkeys(task.file for task in tasks):
        copies = [place for place in found if _could_be(file, place, found[place], handed_out)]
        own = {task.name for task in tasks if task.file == file}
        # Last week's workspace has the reference's answers to this week's tasks.
        eligible = [place for place in copies if not upload.is_for_other_tasks(place, own)]
        eligible = eligible or [place for place in copies if not is_ours(file, found[place])]
        best = _likeliest(PurePosixPath(file), handed_out[file], eligible, found)
        if len({found[place] for place in best}) == 1:
            submission.files[file] = _importable(found[best[0]])
            if others := [place for place in eligible if found[place] != found[best[0]]]:
                submission.doubts[file] = f"Graded {best[0]}, and not {_some(others)}."
        elif best:
            submission.problems[file] = f"There are different versions of {file}: {_some(best)}."
        elif copies:
            submission.problems[file] = f"{copies[0]} is from a workspace for other tasks."
        else:
            submission.problems[file] = " ".join([f"{file} was not found.", *upload.unreadable[:3]])
    return submission


def same_code(first: bytes, second: bytes) -> bool:
    """An editor may have changed the line endings."""
    return first.split() == second.split()


def _could_be(file: str, place: PurePosixPath, content: bytes, package: Tree) -> bool:
    """Go by the name. Where a page and a file of the engine share one, tell which is meant."""
    name = PurePosixPath(file).name
    if plain_name(place.name) != name:
        return False
    folders = {PurePosixPath(path).parent.name for path in package if path.endswith(f"/{name}")}
    if len(folders) == 1:
        return True
    if place.parent.name in folders:
        return place.parent.name == PurePosixPath(file).parent.name
    is_page = not re.search(rb"(?m)^(from|import) minitrain", _importable(content))
    return is_page == file.startswith("minitrain/simple/")


def _likeliest(
    file: PurePosixPath, blank: bytes, copies: list[PurePosixPath], found: Found
) -> list[PurePosixPath]:
    """Prefer a copy that was worked on, then one at the right path, then one near the top."""

    def merit(place: PurePosixPath) -> tuple[bool, int, int]:
        shared = sum(place.parts[-n:] == file.parts[-n:] for n in range(1, len(file.parts) + 1))
        return not same_code(found[place], blank), shared, -len(place.parts)

    best = max(map(merit, copies), default=None)
    return [place for place in copies if merit(place) == best]


def _importable(content: bytes) -> bytes:
    """Python reads UTF-8, or what a file declares. PowerShell's `>`, for one, writes UTF-16."""
    if (encoding := json.detect_encoding(content)) not in ("utf-8", "utf-8-sig"):
        with suppress(SyntaxError, LookupError, UnicodeError):  # the tests will report it
            text = content.decode(encoding)
            declared, _ = tokenize.detect_encoding(io.BytesIO(text.encode()).readline)
            return text.encode(declared)
    return content


def _some(places: list[PurePosixPath]) -> str:
    return ", ".join(map(str, places[:4]))
