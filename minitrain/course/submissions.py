"""Finding who handed in what, and the solution files among it, however they were packed.

Nothing is unpacked. Files are read into memory, up to a limit, so no name in a zip can write
anywhere and no archive can fill the disk.
"""

import io
import json
import os
import re
import tokenize
import zipfile
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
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
    # Inside a submission "build" and ".bob" are clutter, but up here they may be students.
    children = [
        child
        for child in everything
        if not _is_junk(child.name) or _may_be_a_student(child, wanted)
    ]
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
    if own.isdisjoint(_file_names(wanted)):
        return False
    bundles = [child for child in children if child.is_dir() or _is_zip(child)]
    return len(bundles) < 2 or not any(_has_a_solution(each, wanted) for each in bundles)


def _may_be_a_student(path: Path, wanted: Collection[str]) -> bool:
    return path.name not in ("__MACOSX", ".git") and _has_a_solution(path, wanted)


def _has_a_solution(path: Path, wanted: Collection[str]) -> bool:
    names = _file_names(wanted)
    return bool(_read_packed([path], lambda name: _plain_name(name) in names)[0])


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

    found: Found
    unreadable: list[str]
    manifests: dict[PurePosixPath, dict[str, Any]]  # by their workspace's folder
    damaged: list[str]  # a sentence on each workspace whose tasks could not be read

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

    def is_wanted(name: str) -> bool:
        return _plain_name(name) == MANIFEST or name.lower().endswith(".py")

    found, unreadable = _read_packed(paths, is_wanted)
    manifests, damaged = {}, []
    for place in (place for place in found if _plain_name(place.name) == MANIFEST):
        try:
            set_by(manifest := json.loads(found[place]))
            manifests[place.parent] = manifest
        except (ValueError, KeyError, TypeError, RecursionError):
            damaged.append(f"{place} is damaged, and was passed over.")
    return Upload(found, unreadable, manifests, damaged)


def set_by(manifest: dict[str, Any]) -> set[str]:
    """Return the names of the tasks that a workspace sets."""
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
    if _plain_name(place.name) != name:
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


def _read_packed(
    paths: Iterable[Path], is_wanted: Callable[[str], bool]
) -> tuple[Found, list[str]]:
    """Return the files whose names are wanted, and a sentence on each thing that was unreadable."""
    found: Found = {}
    reader = _Reader()
    try:
        for path in paths:
            for place, opener in reader.open_zips(_on_disk(path)):
                if is_wanted(place.name):
                    with reader.noting(place):
                        found[place] = reader.read(opener, LARGEST_FILE)
    except _TooMuchError:
        return {}, [f"It was refused: it unpacks to more than {LARGEST_TOTAL:,} bytes in all."]
    return found, reader.unreadable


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
    pass


class _Reader:
    """Keeps count of the bytes that one submission has taken, and of what could not be read."""

    def __init__(self) -> None:
        self.total, self.unreadable = 0, list[str]()

    def open_zips(self, entries: Iterator[Entry], depth: int = 0) -> Iterator[Entry]:
        for place, opener in entries:
            suffix = place.suffix.lower()
            if suffix in (".rar", ".7z", ".gz", ".tgz", ".tar"):
                self.unreadable.append(f"{place} is not a zip.")
            elif suffix != ".zip" or depth == DEEPEST_ZIP:
                yield place, opener
            else:
                with self.noting(place):
                    stream = io.BytesIO(self.read(opener, LARGEST_INNER_ZIP)) if depth else opener()
                    with stream, zipfile.ZipFile(stream) as archive:
                        yield from self.open_zips(_in_zip(place, archive), depth + 1)

    @contextmanager
    def noting(self, place: PurePosixPath) -> Iterator[None]:
        try:
            yield
        except _TooMuchError:
            raise
        except Exception as error:  # each kind of damage, compression and password has its own
            self.unreadable.append(f"{place} cannot be read: {error}.")

    def read(self, opener: Callable[[], IO[bytes]], limit: int) -> bytes:
        with opener() as stream:
            content = stream.read(limit + 1)
        self.total += len(content)
        if self.total > LARGEST_TOTAL:
            raise _TooMuchError
        if len(content) > limit:
            raise ValueError(f"it has more than {limit:,} bytes")
        return content
