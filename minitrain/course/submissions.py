"""Choosing the solution files among whatever a student has handed in."""

import io
import json
import re
import tokenize
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from hashlib import sha256
from pathlib import Path, PurePosixPath

from minitrain.course.catalogue import Task
from minitrain.course.packing import Found, read_packed
from minitrain.course.roster import plain_name, student_in
from minitrain.course.tree import Tree, template
from minitrain.course.workspace import MANIFEST


@dataclass(frozen=True)
class Upload:
    """Every file of a student's that could be a solution."""

    found: Found
    unreadable: list[str]
    workspaces: dict[PurePosixPath, set[str]]  # and the names of their tasks
    damaged: list[str]  # a sentence on each workspace whose tasks could not be read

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
    workspaces, damaged = {}, []
    for place in (place for place in found if place.name == MANIFEST):
        try:
            workspaces[place.parent] = {task["name"] for task in json.loads(found[place])["tasks"]}
        except (ValueError, KeyError, TypeError, RecursionError):
            damaged.append(f"{place} is damaged, and was passed over.")
    return Upload(found, unreadable, workspaces, damaged)


def choose_files(
    upload: Upload, tasks: Sequence[Task], reference: Tree, handed_out: Tree
) -> Submission:
    """Find the student's version of each task's file."""
    submission, found = Submission(), upload.found
    for file in dict.fromkeys(task.file for task in tasks):
        copies = [place for place in found if _could_be(file, place, found[place], reference)]
        own = {task.name for task in tasks if task.file == file}
        # Last week's workspace has the reference's answers to this week's tasks.
        eligible = [place for place in copies if not upload.is_for_other_tasks(place, own)]
        eligible = eligible or [p for p in copies if not is_reference(found[p], reference[file])]
        best = _likeliest(PurePosixPath(file), handed_out[file], eligible, found)
        if len({found[place] for place in best}) == 1:
            submission.files[file] = _with_both_spellings(
                _importable(found[best[0]]), reference[file]
            )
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


def is_reference(content: bytes, reference: bytes) -> bool:
    """Recognise the reference's file, as it is or as an older workspace has it."""
    digest = sha256(b" ".join(content.split())).hexdigest()[:12]
    return same_code(content, reference) or digest.encode() in template("older_references").split()


def _could_be(file: str, place: PurePosixPath, content: bytes, reference: Tree) -> bool:
    """Go by the name. Where a page and a file of the engine share one, tell which is meant."""
    name = PurePosixPath(file).name
    if plain_name(place.name) != name:
        return False
    folders = {PurePosixPath(path).parent.name for path in reference if path.endswith(f"/{name}")}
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


def _with_both_spellings(content: bytes, reference: bytes) -> bytes:
    """A file from an old workspace may define names that the package now spells differently.

    Its own lines stay as they are. See `parallel/old_names.py` for the call that is added.
    """
    call = b"keep_old_names(globals())"
    if call in content or call not in reference:
        return content
    return content + b"\n\nfrom minitrain.parallel.old_names import keep_old_names\n" + call + b"\n"


def _some(places: list[PurePosixPath]) -> str:
    return ", ".join(map(str, places[:4]))
