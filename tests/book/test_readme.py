"""The README's examples print what it shows, and its picture has the package's numbers."""

import re

import pytest
from pythons import run_python
from support import ROOT

README = (ROOT / "README.md").read_text(encoding="utf-8")


@pytest.mark.parametrize("name", ["ranks.py", "scaler.py"])
def test_an_example_prints_what_is_shown_below_it(name, tmp_path):
    example = rf"`{name}`:\n\n```python\n(.*?)```\n\n```text\n(.*?)```"
    code, shown = re.search(example, README, re.S).groups()
    (tmp_path / name).write_text(code, encoding="utf-8")
    assert run_python(tmp_path / name, folder=tmp_path).stdout == shown


@pytest.mark.slow
def test_the_first_picture_is_described_with_the_numbers_that_its_script_finds(tmp_path):
    printed = run_python(ROOT / "benchmarks/four_techniques.py", tmp_path / "picture.png").stdout
    measurements = (ROOT / "docs/measurements.md").read_text(encoding="utf-8")
    description = re.search(r"!\[(.*?)\]", README)[1]
    bars = [line.split(": ") for line in printed.splitlines()]
    assert len(bars) == 5
    for name, sizes in bars:
        total, *kinds = re.findall(r"[\d.]+", sizes)
        assert f"| {' | '.join([name, *kinds, total])} |" in measurements
        assert f" {float(total):.0f} GB" in description
