"""The chapters and their scripts still say what the code does."""

import re

import pytest
from pythons import run_python
from support import ROOT

pytestmark = pytest.mark.slow

CHAPTERS = sorted(path.parent.name for path in ROOT.glob("chapters/*/README.md"))
every_chapter = pytest.mark.parametrize("chapter", CHAPTERS)


def python(*arguments):
    return run_python(*arguments, folder=ROOT).stdout


@pytest.mark.parametrize(
    "page", [*(f"chapters/{c}/README.md" for c in CHAPTERS), "docs/teaching.md"]
)
def test_no_listing_has_drifted(page):
    cog = ["-m", "cogapp", "--check", "--diff", "-I", "book", "-I", "tests"]
    cog += ["-p", "from listings import *"]
    result = run_python(*cog, page, folder=ROOT, check=False)
    assert result.returncode == 0, f"run `make listings`:\n{result.stdout}{result.stderr}"


@every_chapter
def test_the_training_script_learns(chapter):
    output = python(f"chapters/{chapter}/train.py")
    *before, after = map(float, re.findall(r"validation loss (\S+)", output))
    # Byte frequencies alone give 3.1, so below 2.6 a new model has learned to use its context.
    assert after < (before[0] - 0.1 if before else 2.6)
    if chapter == "12_cost":
        planned, measured = map(float, re.findall(r"(\S+) MB at the peak", output))
        assert measured == pytest.approx(planned, rel=0.1)  # as docs/planning.md promises


@pytest.mark.parametrize(
    "script", sorted(ROOT.glob("chapters/*/failure.py")), ids=lambda p: p.parent.name
)
def test_the_opening_failure_runs(script):
    assert python(script).strip()
