"""`minitrain course grade`: testing each submission, and noting what deserves a closer look."""

import ast
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from minitrain.common.terminal import say
from minitrain.course import sandbox
from minitrain.course.assignments import (
    Assignment,
    Selection,
    Student,
    read_class,
    require_the_reference_to_pass,
    run_privately,
)
from minitrain.course.catalogue import Task, counted, numbers_of
from minitrain.course.cheating import ALIKE, likeness
from minitrain.course.marks import Marks, Spreadsheet, one_line, write_results
from minitrain.course.processes import in_parallel
from minitrain.course.releases import History
from minitrain.course.runner import Outcome, Settings, first_failure, run_in_copy
from minitrain.course.submissions import list_submissions, same_code
from minitrain.course.tree import find_definition, require_vacant, scratch_folder
from minitrain.errors import UserError

NOT_REACHED = Outcome(
    "stopped", "Grading ended before this task did: it ran out of time or memory."
)


def grade(
    clone: Path,
    path: Path,
    out: Path,
    single: bool | None,
    selection: Selection,
    settings: Settings,
    results_file: Path | None = None,
) -> None:
    """Grade what is in `path`, and write grades.csv and each student's results into `out`."""
    require_vacant(out, "--out")
    if results_file and results_file.is_dir():
        raise UserError(f"--results {results_file} is a folder: name a file")
    with scratch_folder() as scratch:
        history = History(clone, scratch)
        known = history.named(selection.release)
        roster = list_submissions(path, {task.file for task in known.tasks}, single)
        if results_file and len(roster) > 1:
            raise UserError(f"--results is for one submission, and {path} has several: omit it")
        usual, students = read_class(history, roster, selection, must_be_one=single is None)
        assignments = list(dict.fromkeys([usual, *(student.assignment for student in students)]))
        if settings.sandbox:
            sandbox.require()
        if not results_file:  # an autograder has no time to spare, and `package` has seen to it
            for each in assignments:
                _test_the_reference(each, settings, is_present=each.release is history.present)

        count = counted(len(roster), "submission")
        say(f"Grading {count} on {numbers_of(usual.tasks)} of {usual.release.name}.")
        confinement = "confined" if settings.sandbox else "with your rights, in no sandbox"
        say(f"The seed is {settings.seed}. Students' code runs {confinement}.")
        alone = list(roster.values()) == [[path.resolve()]]
        if not alone:
            _name_what_is_passed_over(path, roster)

        sheet = Spreadsheet(out / "grades.csv", [task for a in assignments for task in a.tasks])
        work = [partial(_outcome, s, t, settings) for s in students for t in s.assignment.tasks]
        with in_parallel(work, settings.jobs) as outcomes:
            for student in students:
                folder = out if alone else out / "results" / student.name
                shown = _remarks(student)
                private = [*_oddities(student, usual), *_copies(student, students)]
                file = results_file or folder / "results.json"
                marks = _collect(student.assignment.tasks, outcomes, file, shown, private)
                say(sheet.add(student.name, marks, shown + private))
    say(f"The marks are in {sheet.file}")


def _test_the_reference(assignment: Assignment, settings: Settings, is_present: bool) -> None:
    """If the reference itself fails, so would everybody, and none could see why."""
    tree, tasks = assignment.reference, assignment.tasks
    # Another release may need libraries that are not installed.
    if not is_present and (failure := first_failure(tree, tasks, settings)):
        task, outcome = failure
        remedy = "install the versions in its constraints.txt"
        if outcome.ran_out_of_time:
            remedy = "raise --time-limit"
        raise UserError(
            f"the reference of {assignment.release.name} fails {task.label} here "
            f"({outcome.in_one_line}): {remedy}"
        )
    require_the_reference_to_pass(tree | assignment.private_tests, tasks, settings)


def _name_what_is_passed_over(path: Path, roster: dict[str, list[Path]]) -> None:
    taken = {each for paths in roster.values() for each in paths}
    if others := [one_line(each.name) for each in sorted(path.iterdir()) if each not in taken]:
        say(f"Passed over, as they hold no solution: {', '.join(others)}")


def _outcome(student: Student, task: Task, settings: Settings) -> Outcome:
    """Only the task's own file is the student's, so a broken one costs no other file's tasks."""
    files, reference = student.submission.files, student.assignment.reference
    if task.file not in files:
        return Outcome("missing", student.submission.problems[task.file])
    if student.was_not_set(task) and _came_solved(
        task, files[task.file], student.handed_out[task.file]
    ):
        return Outcome("missing", "Its workspace did not set this task, so it came solved.")
    tree = reference | {task.file: files[task.file]}
    outcome = run_in_copy(tree, task, settings)
    if outcome.passed and task.private_tests in student.assignment.private_tests:
        return run_privately(tree, student.assignment.private_tests, task, settings)
    return outcome


def _came_solved(task: Task, content: bytes, handed_out: bytes) -> bool:
    """A file can have one task that was set, and another that was not."""
    everything = [node.name for node in ast.parse(handed_out).body if hasattr(node, "name")]
    names = task.blanks + task.helpers or everything
    with suppress(SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        now, then = (
            [ast.dump(find_definition(source.decode("utf-8-sig"), name)) for name in names]
            for source in (content, handed_out)
        )
        return bool(names) and now == then
    return False


def _collect(
    tasks: Sequence[Task],
    outcomes: Iterator[Outcome],
    file: Path,
    shown: list[str],
    private: list[str],
) -> Marks:
    """Wait for one student's outcomes. Their notes for the instructor are added to `private`."""
    marks = [(task, NOT_REACHED) for task in tasks]
    for index, task in enumerate(tasks):
        write_results(file, marks, shown, private)  # in case time or memory runs out
        marks[index] = task, (outcome := next(outcomes))
        private += [note for note in outcome.notes if note not in private]
    write_results(file, marks, shown, private)
    return marks


def _remarks(student: Student) -> list[str]:
    """Say what became of the files. The student sees this too."""
    submission = student.submission
    problems = dict.fromkeys(submission.problems.values())
    return [*problems, *submission.doubts.values(), *student.upload.damaged[:3]]


def _oddities(student: Student, usual: Assignment) -> Iterator[str]:
    """Say how a workspace differs from what was handed out. A student could have edited it."""
    release = student.assignment.release
    if release is not usual.release:
        yield f"Of another release: graded by {release.name}, not {usual.release.name}."
    elif not all(map(release.may_have_made, student.upload.manifests.values())):
        yield f"It has a workspace of another release, and was graded by {release.name}."
    tasks = [task for task in student.assignment.tasks if task.file in student.submission.files]
    if unset := [task.label for task in tasks if student.was_not_set(task)]:
        yield f"Its workspace did not set {', '.join(unset)}."


def _copies(student: Student, everybody: Sequence[Student]) -> Iterator[str]:
    if any(manifest.get("clues") for manifest in student.upload.manifests.values()):
        yield "Its workspace is a bug hunt, and so was not compared with other code."
        return
    for file, content in student.submission.files.items():
        if same_code(content, student.assignment.reference[file]):
            yield f"The same as the reference: {file}."
        elif (share := student.like_the_reference(file)) >= ALIKE:
            yield f"Like the reference, names and comments aside: {file} ({share:.0%})."
        else:  # copies of the reference are like each other too, and that says nothing more
            others = (each for each in everybody if each is not student and file in each.phrases)
            shares = {o.name: likeness(student.phrases[file], o.phrases[file]) for o in others}
            if alike := [f"{name} ({x:.0%})" for name, x in shares.items() if x >= ALIKE]:
                more = f" and {len(alike) - 3} more" if len(alike) > 3 else ""
                names = ", ".join(alike[:3]) + more
                yield f"Like a classmate's, names and comments aside: {file} of {names}."
