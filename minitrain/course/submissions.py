"""Finding the solution files in whatever a student has handed in.

Nothing is unpacked. Only the wanted files are read, into memory, so no name in a zip can write
anywhere and no archive can fill the disk.
"""

import io
import json
import os
import re
import zipfile
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path, PurePosixPath
from typing import IO

from minitrain.course.workspace import MANIFEST
from minitrain.trainer.config import UserError

LARGEST_FILE, LARGEST_INNER_ZIP = 10**6, 200 * 10**6  # bytes
DEEPEST_ZIP = 3
JUNK = {"__MACOSX", "__pycache__", "site-packages", "venv", "build", "Thumbs.db", "desktop.ini"}
COPY_NUMBER = re.compile(r"( ?\(\d+\)|-\d+)(?=\.py$)")  # as a browser or a course site adds it

Entry = tuple[PurePosixPath, Callable[[], IO[bytes]]]


@dataclass
class Submission:
    name: str
    files: dict[str, bytes] = field(default_factory=dict)  # by their path in the package
    problems: dict[str, str] = field(default_factory=dict)  # why each of the others is missing
    chapters: str | None = None  # those of the workspace that it came from, if it says


def list_submissions(path: Path, wanted: Collection[str], single: bool) -> dict[str, Path]:
    """`path` is one submission if it has the look of one, and otherwise a folder of them."""
    if not path.exists():
        raise UserError(f"{path} does not exist: name a submission, or a folder of them")
    children = [] if path.is_file() else sorted(p for p in path.iterdir() if not _is_junk(p.name))
    signs = {MANIFEST, *(part for file in wanted for part in file.split("/"))}
    if single or path.is_file() or any(_plain_name(child.name) in signs for child in children):
        return {_name_of(path.resolve()): path}
    if not children:
        raise UserError(f"{path} is empty: name a submission, or a folder of them")
    names = [_name_of(child).casefold() for child in children]
    return {
        _name_of(child) if names.count(name) == 1 else child.name: child
        for child, name in zip(children, names, strict=True)
    }


def read_submission(name: str, path: Path, blanks: dict[str, bytes]) -> Submission:
    """Find the student's version of each file in `blanks`, which has them as handed out."""
    submission, unreadable = Submission(name), list[str]()
    names = {MANIFEST, *(PurePosixPath(file).name for file in blanks)}
    found: dict[PurePosixPath, bytes] = {}
    for place, opener in _open_zips(_on_disk(path), unreadable):
        if _plain_name(place.name) in names:
            with _noting(place, unreadable):
                found[place] = _read(opener, LARGEST_FILE)

    for place in [place for place in found if place.name == MANIFEST]:
        with suppress(ValueError, KeyError, TypeError):
            submission.chapters = str(json.loads(found[place])["chapters"])
    for file, blank in blanks.items():
        best = _likeliest(PurePosixPath(file), blank, found)
        if len({found[place] for place in best}) == 1:
            submission.files[file] = found[best[0]]
        elif best:
            places = ", ".join(map(str, best[:4]))
            submission.problems[file] = f"There are different versions of {file}: {places}."
        else:
            submission.problems[file] = " ".join([f"{file} was not found.", *unreadable[:3]])
    return submission


def _likeliest(
    file: PurePosixPath, blank: bytes, found: dict[PurePosixPath, bytes]
) -> list[PurePosixPath]:
    """Prefer a copy that was worked on, then one at the right path, then one near the top."""

    def merit(place: PurePosixPath) -> tuple[bool, int, int]:
        shared = sum(place.parts[-n:] == file.parts[-n:] for n in range(1, len(file.parts) + 1))
        return found[place].split() != blank.split(), shared, -len(place.parts)

    candidates = [place for place in found if _plain_name(place.name) == file.name]
    best = max(map(merit, candidates), default=None)
    return [place for place in candidates if merit(place) == best]


def _on_disk(path: Path) -> Iterator[Entry]:
    """A link inside a submission is not followed: it could lead to the reference."""
    if path.is_file():
        yield PurePosixPath(path.name), partial(io.FileIO, path)
    for folder, subfolders, names in os.walk(path):
        subfolders[:] = sorted(name for name in subfolders if not _is_junk(name))
        for file in (Path(folder, name) for name in sorted(names) if not _is_junk(name)):
            if file.is_file() and not file.is_symlink():
                yield PurePosixPath(file.relative_to(path).as_posix()), partial(io.FileIO, file)


def _open_zips(entries: Iterator[Entry], unreadable: list[str], depth: int = 0) -> Iterator[Entry]:
    for place, opener in entries:
        suffix = place.suffix.lower()
        if suffix in (".rar", ".7z", ".gz", ".tgz", ".tar"):
            unreadable.append(f"{place} is not a zip.")
        elif suffix != ".zip" or depth == DEEPEST_ZIP:
            yield place, opener
        else:
            with _noting(place, unreadable):
                stream = io.BytesIO(_read(opener, LARGEST_INNER_ZIP)) if depth else opener()
                with stream, zipfile.ZipFile(stream) as archive:
                    yield from _open_zips(_in_zip(place, archive), unreadable, depth + 1)


def _in_zip(place: PurePosixPath, archive: zipfile.ZipFile) -> Iterator[Entry]:
    for member in archive.infolist():
        parts = member.filename.replace("\\", "/").split("/")  # as some Windows tools write them
        if parts[-1] and not any(_is_junk(part) for part in parts if part != "."):
            yield place.joinpath(*parts), partial(archive.open, member)


@contextmanager
def _noting(place: PurePosixPath, unreadable: list[str]) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # each kind of damage, compression and password has its own
        unreadable.append(f"{place} cannot be read: {error}.")


def _read(opener: Callable[[], IO[bytes]], limit: int) -> bytes:
    with opener() as stream:
        content = stream.read(limit + 1)
    if len(content) > limit:
        raise ValueError(f"it has more than {limit:,} bytes")
    return content


def _is_junk(name: str) -> bool:
    return name in JUNK or name.startswith(".")


def _plain_name(name: str) -> str:
    return COPY_NUMBER.sub("", name.lower())


def _name_of(path: Path) -> str:
    return path.stem if path.suffix.lower() == ".zip" else path.name
