"""Settling what each submission is graded on: which release, which tasks, which private tests."""

import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property, partial
from pathlib import Path

from minitrain.course.catalogue import Task, choose
from minitrain.course.cheating import Phrases, likeness, phrases_of
from minitrain.course.marks import HIDDEN
from minitrain.course.releases import History, Release, blob_id
from minitrain.course.runner import Outcome, Settings, first_failure, run_in_copy
from minitrain.course.submissions import (
    Submission,
    Upload,
    choose_files,
    read_upload,
    same_code,
    set_by,
)
from minitrain.course.tree import Tree, reference_tree, with_blanks
from minitrain.errors import UserError


@dataclass(frozen=True)
class Selection:
    """The flags of `course grade` that say what is graded."""

    chapters: str | None = None
    tasks: Sequence[str] = ()
    release: str | None = None
    private: Path | None = None


@dataclass(eq=False)
class Assignment:
    """Some tasks of one release."""

    release: Release
    tasks: list[Task]
    private_tests: Tree

    @cached_property
    def reference(self) -> Tree:
        return reference_tree(self.release.root, self.tasks)

    def as_handed_out(self, upload: Upload) -> Tree:
        """Return the package as the student got it, which may be with other tasks than these."""
        names = set[str]().union(*upload.workspaces.values())
        were_set = [task for task in self.release.tasks if task.name in names]
        return with_blanks(self.reference, were_set or self.tasks)


@dataclass(eq=False)
class Student:
    """One submission, with what it is graded on."""

    name: str
    assignment: Assignment
    upload: Upload
    submission: Submission
    handed_out: Tree

    @cached_property
    def phrases(self) -> dict[str, Phrases]:
        """What the student has added to each file."""
        files = self.submission.files
        return {file: phrases_of(files[file]) - phrases_of(self.handed_out[file]) for file in files}

    def like_the_reference(self, file: str) -> float:
        """Compare task by task, so that honest work on one does not hide a copy of another."""
        tasks = [task for task in self.assignment.tasks if task.file == file]
        answers = (_answer(self.assignment, task) for task in tasks)
        return max(likeness(self.phrases[file], answer) for answer in answers)

    def was_not_set(self, task: Task) -> bool:
        workspaces = self.upload.workspaces.values()
        return bool(workspaces) and not any(task.name in names for names in workspaces)


@cache
def _answer(assignment: Assignment, task: Task) -> Phrases:
    solved = assignment.reference
    return phrases_of(solved[task.file]) - phrases_of(with_blanks(solved, [task])[task.file])


def read_class(
    history: History, roster: dict[str, list[Path]], selection: Selection, must_be_one: bool
) -> tuple[Assignment, list[Student]]:
    """Return the assignment that most of the class has, and each student with their own."""
    uploads = {name: read_upload(paths) for name, paths in roster.items()}
    if must_be_one and len(uploads) == 1:
        [(name, upload)] = uploads.items()
        if upload.looks_like_a_class({task.file for task in history.present.tasks}):
            raise UserError(
                f"{name} seems to hold several people's work as one submission: unzip it, and "
                "name the folder that they are in with --batch, or else pass --single"
            )
    usual, own = _assign(history, uploads, selection)
    versions_of = cache(history.versions_of)

    def is_ours(assignment: Assignment, file: str, content: bytes) -> bool:
        is_the_reference = same_code(content, assignment.reference[file])
        return is_the_reference or blob_id(content) in versions_of(file)

    students = []
    for name, upload in uploads.items():
        if isinstance(assignment := own[name], UserError):
            problems = {task.file: f"Not graded, since {assignment}." for task in usual.tasks}
            students.append(Student(name, usual, upload, Submission(problems=problems), {}))
            continue
        handed_out = assignment.as_handed_out(upload)
        chosen = choose_files(upload, assignment.tasks, handed_out, partial(is_ours, assignment))
        students.append(Student(name, assignment, upload, chosen, handed_out))
    return usual, students


def _assign(
    history: History, uploads: dict[str, Upload], selection: Selection
) -> tuple[Assignment, dict[str, Assignment | UserError]]:
    """Return the class's usual assignment, and each student's own or why it cannot be had."""
    claims: dict[str, Release | UserError | None] = dict.fromkeys(uploads)
    if selection.release is None:
        claims = {name: _release_of(history, upload, selection) for name, upload in uploads.items()}
    found = Counter(claim for claim in claims.values() if isinstance(claim, Release))
    lost = [claim for claim in claims.values() if isinstance(claim, UserError)]
    if len(lost) > len(uploads) / 2:  # and so not just the work of a student who has edited it
        raise lost[0]
    given = history.named(selection.release)
    usual = found.most_common(1)[0][0] if found else given
    releases = list(dict.fromkeys([usual, *found]))

    is_chosen = selection.chapters is not None or bool(selection.tasks)
    were_set = set() if is_chosen else _agreed_tasks(uploads)
    known = [task for release in [history.present, *releases] for task in release.tasks]
    private_tests, assignments = read_private_tests(selection.private, known), {}
    for release in releases:
        tasks = choose(release.tasks, selection.chapters, selection.tasks)
        tasks = [task for task in tasks if task.name in were_set] or tasks
        assignments[release] = Assignment(release, tasks, private_tests)
    return assignments[usual], {
        name: claim if isinstance(claim, UserError) else assignments[claim or usual]
        for name, claim in claims.items()
    }


def _release_of(
    history: History, upload: Upload, selection: Selection
) -> Release | UserError | None:
    """Go by the workspace that sets what is graded. Last week's may have come along with it."""
    lost = None
    for folder, manifest in upload.manifests.items():
        inside = (place for place in upload.found if place.is_relative_to(folder))
        try:
            release = history.of_workspace(manifest, {blob_id(upload.found[x]) for x in inside})
        except UserError as error:
            lost = error
        except (KeyError, TypeError, AttributeError, ValueError):
            upload.damaged.append(f"The workspace {folder} does not say which release it is from.")
        else:
            with suppress(UserError):  # its release does not even have those tasks
                asked = choose(release.tasks, selection.chapters, selection.tasks)
                if any(task.name in set_by(manifest) for task in asked):
                    return release
    return lost


def _agreed_tasks(uploads: dict[str, Upload]) -> set[str]:
    """Students can edit what their workspaces say, so it is believed only if all say the same."""
    claims = [(name, frozenset(x)) for name in uploads for x in uploads[name].workspaces.values()]
    counts = Counter(tasks for _, tasks in claims).most_common()
    if len(counts) > 1:
        name, odd = next(claim for claim in claims if claim[1] == counts[-1][0])
        names = ", ".join(sorted(map(str, odd)))
        raise UserError(
            f"the workspaces set different tasks. For one, {name} has {names}: "
            "choose with --chapters or --tasks"
        )
    return set(counts[0][0]) if counts else set()


def read_private_tests(folder: Path | None, every_task: Sequence[Task]) -> Tree:
    """Read an instructor's own tests, which run after a task's public ones.

    Each is in a `test_NAME.py`. A misspelt name would go unnoticed, so any other is refused.
    """
    if folder is None:
        return {}
    places = {f"test_{task.name}.py": task.private_tests for task in every_task}
    files = sorted(folder.glob("[!.]*.py"))
    strangers = [file.name for file in files if file.name not in places]
    if strangers or not files:
        raise UserError(
            f"--private {folder} has {', '.join(strangers) or 'no tests'}: give a folder whose "
            "files are named after tasks, as in test_to_bits.py"
        )
    for file in files:
        if not re.search(rb"\bdef test", file.read_bytes()):
            raise UserError(f"{file} has no test, so all would pass it: name one `def test_...`")
    return {places[file.name]: file.read_bytes() for file in files}


def require_the_reference_to_pass(tree: Tree, tasks: Sequence[Task], settings: Settings) -> None:
    """A mistake in a private test would cost every student points, and none could see why."""
    tasks = [task for task in tasks if task.private_tests in tree]
    if failure := first_failure(tree, tasks, settings):
        task, outcome = failure
        raise UserError(
            f"the reference fails the private tests of {task.label}: {outcome.in_one_line}"
        )


def run_privately(tree: Tree, private_tests: Tree, task: Task, settings: Settings) -> Outcome:
    """Test a solution that has passed the public tests again, with its private ones.

    It could read those, and quote them in an error. So the student sees no word from this run.
    """
    own = {task.private_tests: private_tests[task.private_tests]}
    outcome = run_in_copy(tree | own, task, settings)
    if outcome.passed:
        return outcome
    note = f"{task.number} failed a private test. {outcome.in_one_line}"
    all_but_the_last = len(task.stages[:-1])
    return Outcome("failed", HIDDEN, all_but_the_last, notes=(*outcome.notes, note))
