"""Every chapter gives a student a way in: stages, failures in words, outlines and questions."""

import ast
import re
from random import Random

import pytest
from pythons import run_python
from support import ROOT

from minitrain.course import handout
from minitrain.course.catalogue import load_tasks
from minitrain.course.questions import load_questions
from minitrain.course.tree import reference_tree, with_blanks, write_tree

TASKS = load_tasks(ROOT)
CHAPTERS = sorted(path.parent.name for path in ROOT.glob("chapters/*/README.md"))
COMPARISONS = {"assert_close", "assert_same_bits", "assert_same_in_float64", "assert_same_in_fp32"}

with_tasks = pytest.mark.parametrize("chapter", sorted({task.folder for task in TASKS}))


def tasks_of(chapter):
    return [task for task in TASKS if task.folder == chapter]


@with_tasks
def test_no_stage_of_a_blank_is_worth_more_than_one_and_a_half_points(chapter):
    for task in tasks_of(chapter):
        parts = task.stages or [task]
        assert task.is_capstone or max(part.points for part in parts) <= 1.5, task.label


@with_tasks
def test_a_borrowed_solution_earns_no_stage(chapter):
    for task in tasks_of(chapter):
        source = (ROOT / task.tests).read_text(encoding="utf-8")
        if task.stages and "assert_from_scratch" in source:
            first_stage = source.partition(f"def {task.stages[1].first_test}(")[0]
            assert "def test_it_is_built_from_scratch" in first_stage, task.label


def is_unexplained(node):
    if isinstance(node, ast.Assert):
        is_two_claims = isinstance(node.test, ast.BoolOp) and isinstance(node.test.op, ast.And)
        return node.msg is None or is_two_claims
    if isinstance(node, ast.Call) and getattr(node.func, "id", None) in COMPARISONS:
        return "what" not in [keyword.arg for keyword in node.keywords]
    return isinstance(node, ast.Attribute) and node.attr == "testing"  # torch's, and numpy's


@with_tasks
def test_every_graded_assertion_says_what_it_compares(chapter):
    helpers = [p for p in (ROOT / "tests" / chapter).glob("*.py") if p.name[:5] != "test_"]
    graded = {ROOT / task.tests for task in tasks_of(chapter)}
    imported = "".join(path.read_text(encoding="utf-8") for path in graded)
    unexplained = [
        f"{path.name}:{node.lineno}"
        for path in [*graded, *(p for p in helpers if f"from {p.stem} import" in imported)]
        for node in ast.walk(ast.parse(path.read_bytes()))
        if is_unexplained(node)
    ]
    assert unexplained == []


@with_tasks
def test_every_withheld_listing_has_an_outline_and_no_other_does(chapter):
    text = (ROOT / "chapters" / chapter / "README.md").read_text(encoding="utf-8")
    withheld = [x for x in handout.PASTED.finditer(text) if handout.gives_away(x, TASKS)]
    outlines = handout.load_outlines(ROOT / "chapters" / chapter)
    assert set(outlines) == set(map(handout.outline_key, withheld))
    assert [x for text in outlines.values() for x in text.splitlines() if len(x) > 90] == []


@pytest.fixture(scope="module")
def all_blank(tmp_path_factory):
    """A workspace's code, with no task begun. A script at its top imports this package."""
    folder = tmp_path_factory.mktemp("blank")
    write_tree(with_blanks(reference_tree(ROOT, TASKS), TASKS), folder)
    return folder


@pytest.mark.slow
def test_a_script_in_the_blank_workspace_runs_into_its_blanks(all_blank):
    script = all_blank / "needs_a_task.py"
    script.write_text("from minitrain.model import *\ncausal_attention(0, 0, 0)", encoding="utf-8")
    assert "NotImplementedError: task" in run_python(script, folder=all_blank, check=False).stderr


@pytest.mark.slow
@pytest.mark.parametrize("chapter", CHAPTERS)
def test_students_get_other_answers_and_a_script_prints_its_key_with_no_task_done(
    chapter, all_blank
):
    on_paper, measured = load_questions(ROOT, chapter[:2]).values()
    assert len({on_paper(Random(student)).answer for student in range(30)}) >= 27
    assert on_paper(Random(0)) == on_paper(Random(0))

    first, second = (measured(Random(student)) for student in range(2))
    assert first.answer != second.answer
    [script] = re.findall(r"```python\n(.*?)```", first.for_the_sheet(), re.S)
    (all_blank / "script.py").write_text(script, encoding="utf-8")
    printed = run_python(all_blank / "script.py", folder=all_blank).stdout.strip()
    assert f"The script prints `{printed}`" in first.for_the_key()
    assert re.findall(r"\*\*(\w+)\.\*\*", first.text) == ["Predict", "Measure", "Explain"]
