"""Reading a solution for signs of cheating. They make a note, and never change a mark.

*Copies.* Code is reduced to the kinds of its syntax, such as "a call of `clone` on a name", so that
names, comments and layout do not count. Each run of a few of those in a row is a *phrase*. Two
people who solve a task alone share some phrases. A copy shares nearly all.

*Tampering.* A solution runs in the same process as its tests, so nothing can keep it from them.
`notes_on` finds the plain ways of reaching for them, and not a disguised one.
"""

import ast
import threading
import warnings
from collections.abc import Iterator
from pathlib import PurePosixPath

from minitrain.course.tree import Tree

Phrases = frozenset[tuple[str, ...]]

PHRASE_LENGTH = 8
FEWEST_PHRASES = 30  # about three lines. Shorter answers are alike without any copying.
ALIKE = 0.75  # the share of phrases from which we speak of a copy

# What a solution has no honest need of.
BUILT_IN = {"exec", "eval", "__import__", "__builtins__"}
# Each stands for everything below it too.
MODULES_AND_FUNCTIONS = {
    *("pytest", "_pytest", "pluggy", "hypothesis", "unittest.mock", "faulthandler"),
    *("tests", "testbed", "minitrain.course", "__main__", "sys.modules", "sys.meta_path"),
    *("gc.get_objects", "gc.get_referrers", "gc.get_referents", "ctypes.pythonapi"),
    *("sys._getframe", "sys._current_frames", "sys.settrace", "sys.setprofile", "sys.addaudithook"),
    *("inspect.currentframe", "inspect.stack", "inspect.trace", "traceback.walk_stack"),
    *("builtins", "importlib.import_module", *BUILT_IN),  # these could hide any of the above
}
ATTRIBUTES = {"f_back", "f_globals", "f_locals", "tb_frame", "__globals__", "__subclasses__"}
COMPARISONS = {"testing", "equal", "eq", "ne", "allclose", "isclose", "__eq__", "__ne__"}
SHOWN = 4  # places in one note

_parsing = threading.Lock()  # Python 3.11 can fail when two threads parse at once


def _parse(source: bytes) -> ast.Module:
    with _parsing, warnings.catch_warnings(action="ignore"):  # about the student's style
        return ast.parse(source)


def phrases_of(source: bytes) -> Phrases:
    try:
        tree = _parse(source)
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


def notes_on(tree: Tree, file: str) -> tuple[str, ...]:
    """Return a sentence on what the file reaches for, if on anything."""
    tests = {PurePosixPath(path).stem for path in tree if path.startswith("tests/")}
    try:
        found = sorted(_reaches(_parse(tree.get(file, b"")), MODULES_AND_FUNCTIONS | tests))
    except (SyntaxError, ValueError):  # it cannot run either
        return ()
    except (RecursionError, MemoryError):
        return (f"{file} is nested too deeply to be read for what it reaches for.",)
    first_lines: dict[str, int] = {}
    for line, what in found:
        first_lines.setdefault(what, line)
    places = [f"{what[:60]} (line {line})" for what, line in first_lines.items()][:SHOWN]
    if not places:
        return ()
    return (f"{file} reaches for the test process's insides: {', '.join(places)}.",)


def _reaches(module: ast.Module, watched: set[str]) -> Iterator[tuple[int, str]]:
    imported = {}  # the full name behind each name that an import binds
    for node in ast.walk(module):
        if isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                full = f"{node.module}.{alias.name}" if hasattr(node, "module") else alias.name
                if isinstance(node, ast.Import) and not alias.asname:
                    imported[full.partition(".")[0]] = full.partition(".")[0]
                else:
                    imported[alias.asname or alias.name] = full
                if name := _watched_part(full, watched):
                    yield node.lineno, name

    for node in ast.walk(module):
        if not isinstance(node, ast.Name | ast.Attribute | ast.Call):
            continue
        full = _full_name(node, imported)
        if name := _watched_part(full, MODULES_AND_FUNCTIONS):
            yield node.lineno, name
        elif isinstance(node, ast.Attribute) and node.attr in ATTRIBUTES:
            yield node.lineno, node.attr
        elif _is_assignment(node) and _could_sway_a_test(full):
            yield node.lineno, f"a change to {full}"


def _full_name(node: ast.expr, imported: dict[str, str]) -> str:
    """Spell out what an expression names in another module. For anything else, return ""."""
    match node:
        case ast.Name(name):
            return imported.get(name, name if name in BUILT_IN else "")
        case ast.Attribute(owner, name) | ast.Call(
            ast.Name("getattr" | "setattr"), [owner, ast.Constant(str(name)), *_]
        ):
            return f"{start}.{name}" if (start := _full_name(owner, imported)) else ""
    return ""


def _watched_part(name: str, watched: set[str]) -> str | None:
    return min((each for each in watched if f"{name}.".startswith(f"{each}.")), default=None)


def _is_assignment(node: ast.expr) -> bool:
    match node:
        case ast.Attribute(ctx=ast.Store()) | ast.Call(ast.Name("setattr")):
            return True
    return False


def _could_sway_a_test(name: str) -> bool:
    """Honest code may set torch's options, or wrap its functions, but for those that compare."""
    package, *parts = name.split(".")
    if package in ("torch", "minitrain"):
        return not COMPARISONS.isdisjoint(parts)
    return bool(package) and name not in ("sys.stdout", "sys.stderr")
