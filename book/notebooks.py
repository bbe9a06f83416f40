"""Run notebooks from their text sources, and save them with their outputs.

Usage: python book/notebooks.py [--text-only] [notebooks/NN_name.py ...]

With --text-only nothing is run: the outputs stay, and the prose and the Colab cell are renewed.

docs/contributing.md says what a cell's metadata can ask for.
"""

import ast
import base64
import re
import sys
from itertools import pairwise
from pathlib import Path

import jupytext
import nbformat
from nbclient import NotebookClient

from minitrain.course.your_turn import CORRECT, NOT_WRITTEN

ROOT = Path(__file__).parents[1]
COLAB_CELL = (ROOT / "book/colab_cell.py").read_text(encoding="utf-8").rstrip()
CHECK = "with mt.your_turn()"
FOLDED_CODE = re.compile(r'<details class="solution">.*?```python\n(.*?)```', re.S)


def own_cells(notebook: nbformat.NotebookNode) -> list[nbformat.NotebookNode]:
    return [cell for cell in notebook.cells if "colab" not in cell.metadata.get("tags", [])]


def printed_by(cell: nbformat.NotebookNode) -> str:
    parts = (each.get("text") or each.data["text/plain"] + "\n" for each in cell.outputs)
    return "".join(parts).rstrip()


def exercises(notebook: nbformat.NotebookNode) -> list[tuple[nbformat.NotebookNode, str]]:
    """Pair each "Your turn" cell with its check again, but on the answer that is folded below."""
    pairs = []
    for cell, below in pairwise(notebook.cells):
        if cell.cell_type == "code" and CHECK in cell.source:
            answer = FOLDED_CODE.search(below.source)
            assert answer, f"the next cell must fold the answer to:\n{cell.source}"
            pairs.append((cell, answer[1] + cell.source[cell.source.index(CHECK) :]))
    return pairs


def execute(source: Path) -> nbformat.NotebookNode:
    """Run a notebook as it stands. Then try its answers, in extra cells that are not kept."""
    notebook = jupytext.read(source)
    cells, pairs = notebook.cells, exercises(notebook)
    solved = [nbformat.v4.new_code_cell(code) for _, code in pairs]
    notebook.cells = cells + solved
    NotebookClient(notebook, record_timing=False, coalesce_streams=True).execute(cwd=source.parent)
    notebook.cells = cells
    for (blank, _), answer in zip(pairs, solved, strict=True):
        for cell, verdict in [(blank, NOT_WRITTEN), (answer, CORRECT)]:
            assert printed_by(cell).endswith(verdict), f"{cell.source}\n\n{printed_by(cell)}"
    return notebook


def with_saved_outputs(source: Path) -> nbformat.NotebookNode:
    notebook, saved = jupytext.read(source), jupytext.read(source.with_suffix(".ipynb"))
    new, old = ([c for c in own_cells(each) if c.cell_type == "code"] for each in (notebook, saved))
    if [ast.dump(ast.parse(c.source)) for c in new] != [ast.dump(ast.parse(c.source)) for c in old]:
        sys.exit(f"the code of {source.name} has changed: run it, without --text-only")
    for cell, before in zip(new, old, strict=True):
        cell.outputs, cell.execution_count = before.outputs, before.execution_count
    notebook.metadata = saved.metadata
    return notebook


def save(notebook: nbformat.NotebookNode, source: Path) -> None:
    setup = nbformat.v4.new_code_cell(COLAB_CELL, metadata={"tags": ["colab", "remove-cell"]})
    title, *others = own_cells(notebook)
    notebook.cells = [title, setup, *others]  # "remove-cell" keeps it off the site
    for number, cell in enumerate(notebook.cells):
        cell.id = f"cell-{number}"  # random ones would change with every run
        if description := cell.metadata.get("alt"):
            cell.metadata["mystnb"] = {"image": {"alt": description}}  # where the site looks
        if name := cell.metadata.get("figure"):
            [picture] = [
                o.data["image/png"] for o in cell.outputs if "image/png" in o.get("data", {})
            ]
            (ROOT / "chapters" / source.stem / f"{name}.png").write_bytes(base64.b64decode(picture))
    nbformat.write(notebook, source.with_suffix(".ipynb"))


if __name__ == "__main__":
    paths = [Path(argument) for argument in sys.argv[1:] if argument != "--text-only"]
    for source in paths or sorted(ROOT.glob("notebooks/*.py")):
        print(source.name, flush=True)
        save(with_saved_outputs(source) if "--text-only" in sys.argv else execute(source), source)
