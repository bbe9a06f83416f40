"""A workspace's notebooks and scripts, which run the learner's code and never the book's."""

import json
from collections.abc import Callable, Sequence

from minitrain.course.catalogue import Task

WITHHELD_CELL = (
    "# This cell would give a task away, and is withheld. The outputs below are the book's.\n"
    "# Cells that need what it defines can be read, but not run again."
)


def script_for(source: bytes) -> bytes:
    """Return a script of a chapter's folder, which then imports its own workspace's package."""
    return source


def notebook_for(source: bytes, tasks: Sequence[Task], prose: Callable[[str], str]) -> bytes:
    """Return a notebook for a workspace that sets `tasks`. `prose` rewrites each of its texts."""
    notebook = json.loads(source)
    notebook["metadata"].pop("jupytext", None)  # its paired script is not handed out
    # Colab's cell would put the book's package in the place of the learner's.
    cells = notebook["cells"]
    notebook["cells"] = [cell for cell in cells if "colab" not in cell["metadata"].get("tags", [])]
    for cell in notebook["cells"]:
        if "solution" in cell["metadata"].get("tags", []):
            cell["source"] = WITHHELD_CELL
        elif cell["cell_type"] == "markdown":
            cell["source"] = prose("".join(cell["source"])).lstrip()
    return json.dumps(notebook, indent=1).encode()
