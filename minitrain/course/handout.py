"""The chapters and notebooks of a workspace, without the parts that give answers away."""

import json
import posixpath
import re
from collections.abc import Sequence
from pathlib import Path

from minitrain.course.catalogue import Task
from minitrain.course.tree import Tree, read_files, source_of

PASTED = re.compile(r'<!-- \[\[\[cog (\w+)\("(.*?)".*?-->\n(.*?)<!-- \[\[\[end\]\]\] -->', re.S)
ANSWER = re.compile(r'\n*<details class="solution">.*?</details>', re.S)
LINK = re.compile(r"\[([^][]*)\]\((\.\./[^)#]*)[^)]*\)")

WITHHELD_CELL = (
    "# This cell would give a task away, and is withheld. The outputs below are the book's.\n"
    "# Cells that need what it defines can be read, but not run again."
)


def reading_for(clone: Path, tasks: Sequence[Task], code: Tree) -> Tree:
    """Return the tasks' chapters and notebooks. `code` is the rest of the workspace."""
    tree: Tree = {}
    folders = sorted({task.folder for task in tasks})
    for folder in folders:
        files = [p for p in (clone / "chapters" / folder).iterdir() if _is_handed_out(p)]
        tree |= read_files(clone, [*files, clone / "notebooks" / f"{folder}.ipynb"])
    for folder in folders:
        page, notebook = f"chapters/{folder}/README.md", f"notebooks/{folder}.ipynb"
        text = source_of(tree, page)
        for kind, path, _ in PASTED.findall(text):
            if kind == "solution":
                tree.pop(path, None)  # a script of first attempts
        text = PASTED.sub(lambda match: _listing(match, tasks), ANSWER.sub("", text))
        tree[page] = _without_dead_links(text, page, tree | code).encode()
        tree[notebook] = _without_solution_cells(tree[notebook])
    return tree


def _is_handed_out(path: Path) -> bool:
    # Every chapter's train.py has the whole step, which is one of the tasks.
    return path.suffix in (".md", ".svg", ".png", ".py") and path.name != "train.py"


def _listing(pasted: re.Match[str], tasks: Sequence[Task]) -> str:
    kind, path, listing = pasted.groups()
    if kind == "tasks":
        return "The tasks to hand in are in [the README](../../README.md)."
    if kind == "step":
        return "> The change to the training script is withheld here."
    if kind == "solution" and not path.startswith("minitrain/"):
        return "> This listing comes close to a task's answer, and is withheld here."
    if kind == "solution" and any(task.file == path for task in tasks):
        return f"> This listing is withheld here. Your version is in [{path}](../../{path})."
    return listing.rstrip()


def _without_dead_links(text: str, page: str, tree: Tree) -> str:
    def visit(link: re.Match[str]) -> str:
        target = posixpath.normpath(posixpath.join(posixpath.dirname(page), link[2]))
        return link[0] if target in tree else link[1]

    return LINK.sub(visit, text)


def _without_solution_cells(content: bytes) -> bytes:
    notebook = json.loads(content)
    notebook["metadata"].pop("jupytext", None)  # its paired script is not handed out
    for cell in notebook["cells"]:
        if "solution" in cell["metadata"].get("tags", []):
            cell["source"] = WITHHELD_CELL
    return json.dumps(notebook, indent=1).encode()
