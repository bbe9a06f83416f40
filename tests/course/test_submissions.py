"""Finding each student, and the solution files among what they have handed in."""

import os
from dataclasses import replace
from pathlib import Path

import pytest
from support import ROOT
from uploads import BLANK, FILE, REFERENCE, SOLVED, posix_only, workspace_for, write, zipped

from minitrain.course.catalogue import load_tasks
from minitrain.course.submissions import choose_files, list_submissions, read_upload

TASKS = [task for task in load_tasks(ROOT) if task.file == FILE]


def read(path):
    upload = read_upload([path])
    return choose_files(upload, TASKS, {FILE: BLANK}, lambda _, content: content == REFERENCE)


PACKINGS = {
    "the workspace": {FILE: SOLVED},
    "inside two folders": {f"hw 1/final/{FILE}": SOLVED},
    "the file alone": {"formats.py": SOLVED},
    "renamed by a browser": {"Formats (2).py": SOLVED},
    "renamed by Canvas": {"ada_LATE_102_9002_formats-1.py": SOLVED},
    "renamed by Moodle": {"Default group_assignsubmission_file_formats.py": SOLVED},
    "renamed by Canvas, anonymously": {"LATE_anon_x7Kq2_9002_formats.py": SOLVED},
    "in a copy beside the blank": {FILE: BLANK, FILE.replace(".py", " - Copy.py"): SOLVED},
    "saved as UTF-16": {FILE: SOLVED.decode().encode("utf-16")},
    "with last week's": workspace_for("gpt", "a", REFERENCE)
    | workspace_for("to_bits", "b", SOLVED),
    "put into last week's": workspace_for("gpt", "a", SOLVED),
    "from a Mac": {f"hw/{FILE}": SOLVED, "__MACOSX/hw/formats.py": b"?", ".DS_Store": b"?"},
    "with an environment": {
        f"env/lib/site-packages/{FILE}": b"installed",
        f".venv/{FILE}": b"installed",
        "src/formats.py": SOLVED,
    },
    "with a backup": {FILE: SOLVED, f"old/{FILE}": b"older", "formats.py": b"notes"},
    "beside the untouched handout": {FILE: b"blank\r\n", f"mine/{FILE}": SOLVED},
    "twice over": {f"a/{FILE}": SOLVED, f"b/{FILE}": SOLVED},
    "a zip in a zip": {"hw.ZIP": zipped({FILE: SOLVED})},
    "beside a damaged zip": {"a.zip": b"PK", FILE: SOLVED},
}


@pytest.mark.parametrize("as_zip", [False, True], ids=["folder", "zip"])
@pytest.mark.parametrize("packing", PACKINGS)
def test_the_solution_is_found(packing, as_zip):
    files = PACKINGS[packing]
    path = write(".", {"ada.zip": zipped(files)}) / "ada.zip" if as_zip else write("ada", files)
    assert read(path).files == {FILE: SOLVED}


@pytest.mark.parametrize(
    ("encoding", "first_line"),
    [("cp1252", "# coding: cp1252\n"), ("utf-16", "# coding: cp1252\n")]
    + [(encoding, "") for encoding in ("utf-8-sig", "utf-16", "utf-32", "utf-16-le")],
)
def test_a_solution_can_be_imported_however_it_was_saved(encoding, first_line):
    words, names = "Déjà vu : l'échelle est doublée à chaque étape réussie, près de la fin.", {}
    saved = f"{first_line}note = {words!r}\n".encode(encoding)
    exec(read(write("ada", {FILE: saved})).files[FILE], names)
    assert names["note"] == words


@pytest.mark.parametrize(
    "saved", ["# coding: undefined\n".encode("utf-16"), "# coding: latin-1\nx = 'été'\n".encode()]
)
def test_a_wrong_declaration_is_left_for_python_to_judge(saved):
    assert read(write("ada", {FILE: saved})).files[FILE] == saved


def test_a_zip_with_backslashes_is_read_and_one_that_climbs_out_writes_nothing():
    files = {FILE.replace("/", "\\"): SOLVED, "../formats.py": b"?", "/tmp/x.py": b"?"}
    path = write("in", {"ada.zip": zipped(files)}) / "ada.zip"
    assert read(path).files == {FILE: SOLVED}
    assert sorted(p.name for p in Path().rglob("*")) == ["ada.zip", "in", "text.txt"]


@pytest.mark.parametrize(
    ("files", "phrase"),
    [
        ({"essay.pdf": b"%PDF"}, "was not found"),
        ({"hw.zip": b"not a zip"}, "hw.zip cannot be read"),
        ({"hw.rar": b"Rar!"}, "hw.rar is not a zip"),
        ({"hw.zip": zipped({FILE: bytes(10**7)})}, "more than 1,000,000 bytes"),
        ({f"v1/{FILE}": b"one", f"v2/{FILE}": b"two"}, f"versions of {FILE}: ada/v1/"),
        (workspace_for("gpt", "week1", REFERENCE), "from a workspace for other tasks"),
    ],
    ids=["nothing", "damaged", "another format", "huge", "ambiguous", "last week's"],
)
def test_what_cannot_be_graded_is_explained(files, phrase):
    submission = read(write("ada", files))
    assert submission.files == {} and phrase in submission.problems[FILE]


@pytest.mark.parametrize("name", ["formats.py", "inner.zip"])
def test_many_files_that_are_each_small_enough_are_refused_at_a_total(monkeypatch, name):
    monkeypatch.setattr("minitrain.course.submissions.LARGEST_TOTAL", 10_000)
    files = {f"{copy}/{name}": bytes(1000) for copy in range(11)} | {FILE: SOLVED}
    submission = read(write(".", {"ada.zip": zipped(files)}) / "ada.zip")
    assert submission.files == {} and "more than 10,000 bytes in all" in submission.problems[FILE]


PAGE, ENGINE = (f"minitrain/{folder}/recompute.py" for folder in ("simple", "activations"))
OWN, IMPORTING = b"import torch\n", b"from minitrain.common.nested import map_tensors\n"


@pytest.mark.parametrize(
    ("files", "chosen"),
    [
        ({PAGE: IMPORTING, ENGINE: OWN}, {PAGE: IMPORTING, ENGINE: OWN}),
        ({"recompute.py": IMPORTING}, {ENGINE: IMPORTING}),
        ({"recompute.py": OWN, "recompute (1).py": IMPORTING}, {PAGE: OWN, ENGINE: IMPORTING}),
    ],
    ids=["by their folders", "the engine's alone", "by their imports"],
)
def test_a_page_is_told_from_the_engines_file_of_the_same_name(files, chosen):
    tasks = [replace(TASKS[0], file=file) for file in (PAGE, ENGINE)]  # as older releases set
    upload = read_upload([write("ada", files)])
    submission = choose_files(upload, tasks, {PAGE: BLANK, ENGINE: BLANK}, lambda *_: False)
    assert (submission.files, submission.doubts) == (chosen, {})


@posix_only
def test_a_link_to_the_reference_is_not_followed():
    Path("ada").mkdir()
    Path("ada/formats.py").symlink_to(ROOT / FILE)
    Path("ada/minitrain").symlink_to(ROOT / "minitrain")
    assert read(Path("ada")).files == {}


@pytest.mark.parametrize(
    ("files", "names"),
    [
        ([FILE], ["in"]),
        (["formats.py", "notes.txt"], ["in"]),
        (["precision/formats.py"], ["in"]),
        ([f"ada/{FILE}", "bo.zip", "cy.pdf", ".DS_Store", "__MACOSX/x"], ["ada", "bo", "cy.pdf"]),
        ([f"ada/{FILE}", "ada.zip", "j.doe.zip"], ["ada", "ada.zip", "j.doe"]),
        (["a_1_101_formats.py", "a_1_102_x.pdf", "b_LATE_2_103_hw.zip"], ["a_1", "b_2"]),
        ([f"A King_7_assignsubmission_{kind}/x" for kind in ("file", "onlinetext")], ["A King_7"]),
        (
            ["anon_x7Kq2_101_formats.py", "anon_x7Kq2_102_x.pdf", "LATE_anon_X7kQ2_103_hw.zip"],
            ["anon_X7kQ2", "anon_x7Kq2"],
        ),
        (["a\nb_1_101_formats.py", "a\nb_1_102_x.pdf"], ["a\nb_1"])
        if os.name == "posix"
        else ([FILE], ["in"]),
        ([f"ann/{FILE}", f"bob/{FILE}", "formats.py"], ["ann", "bob", "formats.py"]),
        (["formats.py", "old/formats.py"], ["in"]),
        ([f"ann/{FILE}", f"build/{FILE}", f".bob/{FILE}", "venv/x.py"], [".bob", "ann", "build"]),
        ([FILE, f"build/lib/{FILE}", f"old/{FILE}"], ["in"]),
        (
            ["a_1_101_hw.zip", "a_1_text.html", "b_LATE_2_link.html", "LATE_anon_x7Kq2_text.html"],
            ["anon_x7Kq2", "a_1", "b_2"],
        ),
        (
            [f"Default group_assignsubmission_{kind}/x" for kind in ("file", "onlinetext")],
            ["Default group"],
        ),
        (["hw_1_101_ada.zip", "hw_1_102_bo.zip"], ["hw_1_101_ada.zip", "hw_1_102_bo.zip"]),
    ],
)
def test_one_submission_is_told_from_a_folder_of_them(files, names):
    folder = write("in", dict.fromkeys(files, b""))
    assert list(list_submissions(folder, [FILE])) == names
