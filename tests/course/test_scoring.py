"""Partial credit, private tests and question sheets, through the commands."""

import json
import re
import zipfile
from pathlib import Path

import pytest
from support import ROOT
from uploads import FILE, write

from minitrain.course.catalogue import load_tasks, named
from minitrain.course.marks import earned
from minitrain.course.runner import Settings, run_in_copy
from minitrain.course.tree import reference_tree
from minitrain.errors import UserError

[TO_BITS] = named(load_tasks(ROOT), "to_bits")
RIGHT = (ROOT / FILE).read_text(encoding="utf-8")


def on_a_subnormal(action):
    """Return the reference with something to do when it first meets the third of four stages."""
    line = "    shortfall = "
    return RIGHT.replace(line, f"    if (exponent < 1).any(): {action}\n{line}")


def results_of(folder):
    return json.loads(Path(folder, "results.json").read_text())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("action", "status"),
    [
        ("return 0", "failed"),
        ("__import__('os')._exit(0)", "stopped"),
        ("raise NotImplementedError('task 3.2 to_bits')", "unfinished"),
        ("__import__('pytest').skip()", "failed"),
    ],
)
def test_the_stages_before_a_failure_count_however_it_ends(action, status):
    tree = reference_tree(ROOT, [TO_BITS]) | {FILE: on_a_subnormal(action).encode()}
    outcome = run_in_copy(tree, TO_BITS, Settings())
    assert (outcome.status, earned(TO_BITS, outcome)) == (status, 2)


@pytest.mark.slow
def test_grading_gives_partial_credit_and_keeps_a_private_test_private(minitrain):
    line = "    magnitude = bits % "
    code = on_a_subnormal("return 0").replace(line, f"    assert bits.ndim < 3\n{line}")
    write("ada", {FILE: code.encode()})
    test = """
from minitrain.precision.formats import FP16, from_bits
def test_secret():
    assert from_bits([[[0]]], FP16).shape == (1, 1, 1), "a deep array"
"""
    write("mine", {"test_from_bits.py": test.encode()})

    minitrain("course grade ada --tasks 3.1-3.2 --private mine")

    results = results_of("grades")
    assert [test["score"] for test in results["tests"]] == [1.5, 2]
    assert '"ada",3.5,5,1.5,2,' in Path("grades/grades.csv").read_text(encoding="utf-8")
    assert ["<- next" in test["output"] for test in results["tests"]] == [False, True]
    assert "3.1 failed a private test. Test: secret" in results.pop("extra_data")["notes"][-1]
    assert not re.search("secret|deep", json.dumps(results))

    assert minitrain("course package --chapters 3 --private mine").status == 0
    with zipfile.ZipFile("autograder.zip") as archive:
        assert archive.read("private/test_from_bits.py") == test.encode()
        assert b"--private private" in archive.read("run_autograder")


def test_a_solution_cannot_quote_a_private_test_to_its_author(minitrain):
    quote = """
import glob
for path in glob.glob("tests/*/test_private*"):
    raise ValueError(open(path).read())
"""
    write("ada", {FILE: (RIGHT + quote).encode()})
    write("mine", {"test_from_bits.py": b"def test_secret(): assert 2 > 1"})
    minitrain("course grade ada --tasks from_bits --private mine")
    results = results_of("grades")
    assert "secret" in str(results.pop("extra_data")) and "secret" not in json.dumps(results)


@pytest.mark.parametrize("command", ["grade ada", "package"])
@pytest.mark.parametrize(
    ("files", "phrase"),
    [
        ({}, "has no tests"),
        ({"test_to_bist.py": b""}, "has test_to_bist.py"),
        ({"test_to_bits.py": b"def check(): assert 0"}, "has no test, so all would pass"),
        ({"test_to_bits.py": b"def test(:"}, "the reference fails the private tests of 3.2"),
    ],
)
def test_a_mistake_in_private_tests_stops_all_grading(minitrain, command, files, phrase):
    write(".", {f"mine/{name}": code for name, code in files.items()} | {f"ada/{FILE}": b""})
    outcome = minitrain(f"course {command} --chapters 3 --private mine")
    assert (outcome.status, phrase in outcome.err) == (2, True)
    assert not (Path("grades").exists() or Path("autograder.zip").exists())


@pytest.mark.parametrize(
    ("right", "wrong", "phrase"),
    [
        ('1, title = "To the nearest', '2, title = "To the nearest', "add up to 3"),
        ("test_a_number_between_two", "test_none_such", "must begin at tests of"),
    ],
)
def test_stages_that_do_not_fit_their_task_are_refused(right, wrong, phrase):
    listed = f"chapters/{TO_BITS.folder}/tasks.toml"
    tasks = [task for task in load_tasks(ROOT) if task.chapter == 3]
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
