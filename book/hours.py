"""How long a task may take a student, from the size of its solution. See docs/teaching.md."""

import ast
from pathlib import Path

from minitrain.course.catalogue import Task, load_tasks
from minitrain.course.tree import cut

ROOT = Path(__file__).parents[1]
MINUTES_TO_START, MINUTES_PER_STATEMENT = 15, 4
ON_RANKS = 1.5  # a mistake is harder to find when it is spread over processes


def hours(task: Task) -> float:
    """Estimate, to a quarter of an hour."""
    source = (ROOT / task.file).read_text(encoding="utf-8")
    statements = _statements(source) - _statements(cut(source, [task])) + len(task.blanks)
    if task.is_capstone:  # its stages share the page by their points
        statements *= task.points / sum(t.points for t in load_tasks(ROOT) if t.file == task.file)
    on_ranks = task.chapter > 6 and b"on_ranks" in (ROOT / task.tests).read_bytes()
    minutes = MINUTES_TO_START + statements * MINUTES_PER_STATEMENT * (ON_RANKS if on_ranks else 1)
    return round(minutes / 15) / 4


def _statements(source: str) -> int:
    """Count those that do something: no imports or docstrings."""
    return sum(
        isinstance(node, ast.stmt)
        and not isinstance(node, ast.Import | ast.ImportFrom)
        and not (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant))
        for node in ast.walk(ast.parse(source))
    )
