"""Telling from names alone who handed in what."""

import re
from collections import defaultdict
from collections.abc import Collection
from pathlib import Path

from minitrain.course.packing import is_junk, read_packed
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


def list_submissions(
    path: Path, wanted: Collection[str], single: bool | None = None
) -> dict[str, list[Path]]:
    """`path` is one submission or a folder of them. Unless `single` says which, go by its look."""
    if not path.exists():
        raise UserError(f"{path} does not exist: name a submission, or a folder of them")
    everything = [] if single or path.is_file() else sorted(path.iterdir())
    # Inside a submission "build" and ".bob" are clutter, but up here they may be students.
    children = [
        child for child in everything if not is_junk(child.name) or _may_be_a_student(child, wanted)
    ]
    if single is None:
        single = path.is_file() or _looks_like_one(children, wanted)
    if single:
        return {_name_of(path.resolve()): [path.resolve()]}
    if not children:
        raise UserError(f"{path} is not a folder with submissions in it: unzip, or name another")

    groups = defaultdict(list)
    for child in children:
        groups[student_in(child.name) or _name_of(child).casefold()].append(child)
    roster = {}
    for group in groups.values():
        student = student_in(group[0].name)
        if len(group) == 1 or (student and sum(map(_is_zip, group)) < 2):
            roster[student or _name_of(group[0])] = group
        else:  # they may be different people's
            roster |= {child.name: [child] for child in group}
    return roster


def _looks_like_one(children: list[Path], wanted: Collection[str]) -> bool:
    """A loose solution file is one student's work, unless it lies among several others' folders."""
    own = {plain_name(child.name) for child in children if not student_in(child.name)}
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
    return bool(read_packed([path], lambda name: plain_name(name) in names)[0])


def _file_names(wanted: Collection[str]) -> set[str]:
    return {file.rpartition("/")[2] for file in wanted}


def student_in(name: str) -> str | None:
    prefix = SITE_PREFIX.match(name)
    return "".join(prefix.groups("")) if prefix else None


def plain_name(name: str) -> str:
    """Undo what course sites, browsers and file managers do to a name."""
    prefix = SITE_PREFIX.match(name)
    return COPY_MARK.sub("", name[prefix.end() if prefix else 0 :].lower())


def _is_zip(path: Path) -> bool:
    return path.suffix.lower() == ".zip"


def _name_of(path: Path) -> str:
    return path.stem if _is_zip(path) else path.name
