"""Partial credit, private tests and question sheets, through the commands."""

import json
import re
import shutil
import zipfile
from pathlib import Path

import pytest
from support import ROOT
from uploads import FILE, write

from minitrain.course.catalogue import load_tasks, named
from minitrain.course.runner import Settings, run_in_copy
from minitrain.course.stages import earned
from minitrain.course.tree import reference_tree
from minitrain.errors import UserError

[UPDATE] = named(load_tasks(ROOT), "update")
RIGHT = (ROOT / FILE).read_text(encoding="utf-8")
FLOOR = "if self._scale <= _round_to_fp32(self.min_scale):"  # the third of four stages needs it
NO_FLOOR = RIGHT.replace(FLOOR, "if False:")


def results_of(folder):
    return json.loads(Path(folder, "results.json").read_text())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("at_the_floor", "status"),
    [
        ("False", "failed"),
        ("self.min_scale == 3 and __import__('os')._exit(0)", "stopped"),
        (
            "self.min_scale == 3 and exec('raise NotImplementedError(\"task 4.4 update\")')",
            "unfinished",
        ),
        ("self.min_scale == 3 and __import__('pytest').skip() or self._scale <= 1", "failed"),
    ],
)
def test_the_stages_before_a_failure_count_however_it_ends(at_the_floor, status):
    code = RIGHT.replace(FLOOR, f"if {at_the_floor}:").encode()
    outcome = run_in_copy(reference_tree(ROOT, [UPDATE]) | {FILE: code}, UPDATE, Settings())
    assert (outcome.status, earned(UPDATE, outcome)) == (status, 2)


@pytest.mark.parametrize(("format", "points"), [(1, 0), (2, 2)])
def test_a_workspace_of_each_format_is_checked_as_it_was_set(
    minitrain, monkeypatch, format, points
):
    minitrain("course new work --chapters 4")
    monkeypatch.chdir("work")
    shutil.copy(ROOT / f"tests/product/workspaces/format_{format}.json", "course.json")
    Path(FILE).write_text(NO_FLOOR)
    out = minitrain("course check update").out
    assert f"for {points} of 4 points" in out
    checklist = "[x] Growing (1)\n  [ ] The floor and the ceiling (1)  <- next\n  [ ] Two"
    assert (checklist in out) == (format == 2)
    assert "Hint 1 of 3" in minitrain("course hint update").out


@pytest.mark.slow
def test_grading_gives_partial_credit_and_keeps_a_private_test_private(minitrain):
    write(
        "ada",
        {
            FILE: NO_FLOOR.replace(
                "return scaled", "return scaled.clamp(max=1e6 * self._scale)"
            ).encode()
        },
    )
    shutil.copy(ROOT / "tests/product/workspaces/format_1.json", "ada/course.json")
    test = """
import torch, minitrain as mt
def test_secret():
    assert mt.LossScaler(1).scale(torch.tensor(1e7)).item() == 1e7, "a huge loss"
"""
    write("mine", {"test_scale.py": test.encode()})

    minitrain("course grade ada --private mine")

    results = results_of("grades")
    assert (results["score"], [test["score"] for test in results["tests"]]) == (7, [0, 3, 2, 2])
    assert '"ada",7,10,0,3,2,2,' in Path("grades/grades.csv").read_text(encoding="utf-8")
    assert "<- next" in results["tests"][3]["output"]
    assert "4.1 failed a private test. Test: secret" in results.pop("extra_data")["notes"][0]
    assert not re.search("secret|huge", json.dumps(results))

    assert minitrain("course package --chapters 4 --private mine").status == 0
    with zipfile.ZipFile("autograder.zip") as archive:
        assert archive.read("private/test_scale.py") == test.encode()
        assert b"--private private" in archive.read("run_autograder")


@pytest.mark.parametrize("command", ["grade ada", "package"])
@pytest.mark.parametrize(
    ("files", "phrase"),
    [
        ({}, "has no tests"),
        ({"test_scael.py": b""}, "has test_scael.py"),
        ({"test_scale.py": b"def test(:"}, "the reference fails the private tests of 4.1"),
    ],
)
def test_a_mistake_in_private_tests_stops_all_grading(minitrain, command, files, phrase):
    write(".", {f"mine/{name}": code for name, code in files.items()} | {f"ada/{FILE}": b""})
    outcome = minitrain(f"course {command} --chapters 4 --private mine")
    assert (outcome.status, phrase in outcome.err) == (2, True)
    assert not (Path("grades").exists() or Path("autograder.zip").exists())


@pytest.mark.parametrize(
    ("right", "wrong", "phrase"),
    [
        ('1, title = "Growing"', '2, title = "Growing"', "add up to 4"),
        ("test_each_overflow_halves", "test_none_such", "must begin at tests of"),
    ],
)
def test_stages_that_do_not_fit_their_task_are_refused(right, wrong, phrase):
    listed = f"chapters/{UPDATE.folder}/tasks.toml"
    tasks = [task for task in load_tasks(ROOT) if task.chapter == 4]
    text = (ROOT / listed).read_text(encoding="utf-8").replace(right, wrong)
    with pytest.raises(UserError, match=phrase):
        load_tasks(write("clone", reference_tree(ROOT, tasks) | {listed: text.encode()}))


def test_a_sheet_depends_on_the_seed_and_its_number_alone_and_has_no_answer(minitrain):
    def read(folder):
        return {p.relative_to(folder).as_posix(): p.read_text() for p in Path(folder).glob("*/*")}

    said = minitrain("course questions two --chapters 4 --students 2").out
    seed = re.search(r"The seed is (\d+)", said)[1]
    minitrain(f"course questions three --chapters 4 --students 3 --seed {seed}")
    minitrain("course questions other --chapters 4")
    two, three, other = map(read, ("two", "three", "other"))

    assert set(two) == {f"{kind}/00{n}.md" for kind in ("sheets", "keys") for n in (1, 2)}
    assert two.items() <= three.items()
    figures = [
        sheet.partition("## 4a")[2] for sheet in (two["sheets/001.md"], two["sheets/002.md"])
    ]
    assert figures[0] != figures[1] and two["sheets/001.md"] != other["sheets/001.md"]
    for secret in (seed, "### Answer", "The script prints", "| points | for |"):
        assert (secret in two["keys/001.md"], secret in two["sheets/001.md"]) == (True, False)
