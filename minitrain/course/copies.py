"""Noticing copied code, even when its names, comments and layout have been changed.

Code is reduced to the kinds of its syntax, such as "a call of `clone` on a name". Each run of a
few of those in a row is a *phrase*. Two people who solve a task alone share some phrases. A copy
shares nearly all.
"""

import ast
import warnings
from collections.abc import Iterator

Phrases = frozenset[tuple[str, ...]]

PHRASE_LENGTH = 8
FEWEST_PHRASES = 30  # about three lines. Shorter answers are alike without any copying.
ALIKE = 0.75  # the share of phrases from which we speak of a copy


def phrases_of(source: bytes) -> Phrases:
    try:
        with warnings.catch_warnings(action="ignore"):  # about the student's style
            tree = ast.parse(source)
    except (SyntaxError, ValueError, RecursionError, MemoryError):  # the tests will report it
        return frozenset()
    words = list(_words(tree, _own_attributes(tree)))
    return frozenset(zip(*(words[start:] for start in range(PHRASE_LENGTH)), strict=False))


def likeness(first: Phrases, second: Phrases) -> float:
    """Return the share of the shorter that is in the longer, so that padding hides nothing."""
    fewer = min(len(first), len(second))
    return len(first & second) / fewer if fewer >= FEWEST_PHRASES else 0.0


def _own_attributes(tree: ast.AST) -> set[str]:
    """The author is free to rename these. An attribute of torch's has to stay as it is."""
    names = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef):
            names.add(node.name)
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            names.add(node.attr)
    return names


def _words(tree: ast.AST, own_attributes: set[str]) -> Iterator[str]:
    """Go through the syntax in order, without all that can be changed to no effect."""
    stack = [tree]  # and no recursion, which a deeply nested file would break
    while stack:
        node = stack.pop()
        if isinstance(node, ast.Import | ast.ImportFrom | ast.Pass | ast.expr_context):
            continue
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
            continue  # a docstring
        if isinstance(node, ast.JoinedStr):
            node = ast.Constant("")  # a message
        elif isinstance(node, ast.AnnAssign):
            if node.value is None:
                continue
            node = ast.Assign([node.target], node.value)
        is_foreign = isinstance(node, ast.Attribute) and node.attr not in own_attributes
        yield getattr(node, "attr", "") if is_foreign else type(node).__name__
        hints = getattr(node, "annotation", None), getattr(node, "returns", None)
        stack += [child for child in ast.iter_child_nodes(node) if child not in hints][::-1]
