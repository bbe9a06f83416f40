"""Finding who handed in what, and the solution files among it, however they were packed.

Nothing is unpacked. Files are read into memory, up to a limit, so no name in a zip can write
anywhere and no archive can fill the disk.
"""

import io
import json
import os
import re
import zipfile
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path, PurePosixPath
from typing import IO, Any

from minitrain.course.catalogue import Task
from minitrain.course.tree import Tree
from minitrain.course.workspace import MANIFEST
from minitrain.errors import UserError

# What a course site puts before an upload's name. The groups together say whose it is.
SITE_PREFIX = re.compile(
    # Moodle: "Ada King_102_assignsubmission_file_". Its "Default group" comes without a number.
    r"(.+?)_assignsubmission_[a-z]+_?"
    # Canvas: "ada_LATE_102_9002_", or when it grades anonymously "LATE_anon_x7Kq2_9002_".
    r"|(?:(?:LATE_)?(anon_[^\W_]{5})|(.+?)(?:_LATE)?(_\d+))_"
    # 9002 is the file's number. Typed text and links have none: "ada_102_text.html".
    r"(?:\d{3,}_|(?=(?:text|link)\.html$))",
    re.DOTALL,
)
COPY_MARK = re.compile(r"( ?\(\d+\)|-\d+|( -)? copy( \d+)?)+(?=\.py$)")

LARGEST_FILE, LARGEST_INNER_ZIP = 10**6, 200 * 10**6  # bytes
LARGEST_TOTAL = 300 * 10**6  # of all that is read from one submission
DEEPEST_ZIP = 3
JUNK = {"__MACOSX", "__pycache__", "site-packages", "venv", "build", "Thumbs.db", "desktop.ini"}

Found = dict[PurePosixPath, bytes]  # a zip counts as a folder in these paths
Entry = tuple[PurePosixPath, Callable[[], IO[bytes]]]


def list_submissions(
    path: Path, wanted: Collection[str], single: bool | None = None
) -> dict[str, list[Path]]:
    """Return each student's files and folders, by the student's name.

    `path` is one submission or a folder of them. Unless `single` says which, go by its look.
    `wanted` has the paths of the tasks' files.
    """
    if not path.exists():
        raise UserError(f"{path} does not exist: name a submission, or a folder of them")
    everything = [] if single or path.is_file() else sorted(path.iterdir())
    children = [child for child in everything if not _is_junk(child.name)]
    if single is None:
        single = path.is_file() or _looks_like_one(children, wanted)
    if single:
        return {_name_of(path.resolve()): [path.resolve()]}
    if not children:
        raise UserError(f"{path} is not a folder with submissions in it: unzip, or name another")

    groups = defaultdict(list)
    for child in children:
        groups[_student_in(child.name) or _name_of(child).casefold()].append(child)
    roster = {}
    for group in groups.values():
        student = _student_in(group[0].name)
        if len(group) == 1 or (student and sum(map(_is_zip, group)) < 2):
            roster[student or _name_of(group[0])] = group
        else:  # they may be different people's
            roster |= {child.name: [child] for child in group}
    return roster


def _looks_like_one(children: list[Path], wanted: Collection[str]) -> bool:
    """A loose solution file is one student's work, unless it lies among several others' folders."""
    own = {_plain_name(child.name) for child in children if not _student_in(child.name)}
    if own & {MANIFEST, *(part for file in wanted for part in file.split("/")[:-1])}:
        return True
    names = _file_names(wanted)
    if own.isdisjoint(names):
        return False
    bundles = [child for child in children if child.is_dir() or _is_zip(child)]
    return len(bundles) < 2 or not any(
        _plain_name(place.name) in names for each in bundles for place in read_upload([each]).found
    )


def _file_names(wanted: Collection[str]) -> set[str]:
    return {file.rpartition("/")[2] for file in wanted}


def _student_in(name: str) -> str | None:
    prefix = SITE_PREFIX.match(name)
    return "".join(prefix.groups("")) if prefix else None


def _plain_name(name: str) -> str:
    """Undo what course sites, browsers and file managers do to a name."""
    prefix = SITE_PREFIX.match(name)
    return COPY_MARK.sub("", name[prefix.end() if prefix else 0 :].lower())


def _is_zip(path: Path) -> bool:
    return path.suffix.lower() == ".zip"


def _name_of(path: Path) -> str:
    return path.stem if _is_zip(path) else path.name


@dataclass(frozen=True)
class Upload:
    """Every file of a student's that could be a solution."""

    found: Found = field(default_factory=dict)  # its manifests and Python files
    manifests: dict[PurePosixPath, dict[str, Any]] = field(default_factory=dict)  # by their folder
    unreadable: list[str] = field(default_factory=list)  # a sentence on each such file
    damaged: list[str] = field(default_factory=list)  # and on each such manifest

    @property
    def workspaces(self) -> dict[PurePosixPath, set[str]]:
        """The names of the tasks that each workspace sets."""
        return {folder: set_by(manifest) for folder, manifest in self.manifests.items()}

    def looks_like_a_class(self, wanted: Collection[str]) -> bool:
        names = {MANIFEST, *_file_names(wanted)}
        places = (place for place in self.found if _plain_name(place.name) in names)
        students = {_student_in(part) for place in places for part in place.parts} - {None}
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


def read_upload(paths: Sequence[Path]) -> Upload:
    """Read every manifest and Python file. Which of them are solutions depends on the release."""
    upload = Upload()
    reader = _Reader(upload)
    try:
        for path in paths:
            reader.read_all(_on_disk(path))
    except _TooMuchError:
        refusal = f"It was refused: it unpacks to more than {LARGEST_TOTAL:,} bytes in all."
        return Upload(unreadable=[refusal])
    for place in (place for place in upload.found if _plain_name(place.name) == MANIFEST):
        try:
            set_by(manifest := json.loads(upload.found[place]))
            upload.manifests[place.parent] = manifest
        except (ValueError, KeyError, TypeError, RecursionError):
            upload.damaged.append(f"{place} is damaged, and was passed over.")
    return upload


def set_by(manifest: dict[str, Any]) -> set[str]:
    """Return the names of the tasks that a workspace sets."""
    return {task["name"] for task in manifest["tasks"]}


def choose_files(upload: Upload, tasks: Sequence[Task], handed_out: Tree) -> Submission:
    """Find the student's version of each task's file."""
    submission, found = Submission(), upload.found
    for file in dict.fromkeys(task.file for task in tasks):
        copies = [place for place in found if _could_be(file, place, found[place], handed_out)]
        own = {task.name for task in tasks if task.file == file}
        # Last week's workspace has the reference's answers to this week's tasks.
        eligible = [place for place in copies if not upload.is_for_other_tasks(place, own)]
        best = _likeliest(PurePosixPath(file), handed_out[file], eligible, found)
        if len({found[place] for place in best}) == 1:
            submission.files[file] = found[best[0]]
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
    if _plain_name(place.name) != name:
        return False
    folders = {PurePosixPath(path).parent.name for path in package if path.endswith(f"/{name}")}
    if len(folders) == 1:
        return True
    if place.parent.name in folders:
        return place.parent.name == PurePosixPath(file).parent.name
    is_page = not re.search(rb"(?m)^(from|import) minitrain", content)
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


def _some(places: list[PurePosixPath]) -> str:
    return ", ".join(map(str, places[:4]))


def _is_junk(name: str) -> bool:
    return name in JUNK or name.startswith(".")


def _on_disk(path: Path) -> Iterator[Entry]:
    """A link inside a submission is not followed: it could lead to the reference."""
    if path.is_file():
        yield PurePosixPath(path.name), partial(io.FileIO, path)
    for folder, subfolders, names in os.walk(path):
        subfolders[:] = sorted(name for name in subfolders if not _is_junk(name))
        for file in (Path(folder, name) for name in sorted(names) if not _is_junk(name)):
            if file.is_file() and not file.is_symlink():
                place = PurePosixPath(path.name, *file.relative_to(path).parts)
                yield place, partial(io.FileIO, file)


def _in_zip(place: PurePosixPath, archive: zipfile.ZipFile) -> Iterator[Entry]:
    for member in archive.infolist():
        parts = member.filename.replace("\\", "/").split("/")  # as some Windows tools write them
        if parts[-1] and not any(_is_junk(part) for part in parts if part != "."):
            yield place.joinpath(*parts), partial(archive.open, member)


class _TooMuchError(Exception):
    """A submission is larger than `LARGEST_TOTAL`."""


class _Reader:
    """Fills an `Upload`, and keeps count of the bytes that this has taken."""

    def __init__(self, upload: Upload) -> None:
        self.upload, self.total = upload, 0

    def read_all(self, entries: Iterator[Entry], depth: int = 0) -> None:
        """`depth` is the number of zips that these entries are inside."""
        for place, opener in entries:
            suffix = place.suffix.lower()
            try:
                if suffix == ".py" or _plain_name(place.name) == MANIFEST:
                    self.upload.found[place] = self._read(opener, LARGEST_FILE)
                elif suffix == ".zip" and depth < DEEPEST_ZIP:
                    file = io.BytesIO(self._read(opener, LARGEST_INNER_ZIP)) if depth else opener()
                    with file, zipfile.ZipFile(file) as archive:
                        self.read_all(_in_zip(place, archive), depth + 1)
                elif suffix in (".rar", ".7z", ".gz", ".tgz", ".tar"):
                    self.upload.unreadable.append(f"{place} is not a zip.")
            except _TooMuchError:
                raise
            except Exception as error:  # each kind of damage, compression and password has its own
                self.upload.unreadable.append(f"{place} cannot be read: {error}.")

    def _read(self, opener: Callable[[], IO[bytes]], limit: int) -> bytes:
        with opener() as stream:
            content = stream.read(limit + 1)
        self.total += len(content)
        if self.total > LARGEST_TOTAL:
            raise _TooMuchError
        if len(content) > limit:
            raise ValueError(f"it has more than {limit:,} bytes")
        return content
