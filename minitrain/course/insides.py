"""Reading a solution for signs that it reaches for the insides of the process that tests it.

A solution shares that process with the tests, so nothing can keep it from them. This reading finds
the plain ways. It gives the instructor a line to look at, and never changes a mark.
"""

import ast
import threading
import warnings
from collections.abc import Iterator
from pathlib import PurePosixPath

from minitrain.course.tree import Tree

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
SHOWN = 4

_parsing = threading.Lock()  # Python 3.11 can fail when two threads parse at once


def notes_on(tree: Tree, file: str) -> tuple[str, ...]:
    """Return a sentence on what the file reaches for, if on anything."""
    tests = {PurePosixPath(path).stem for path in tree if path.startswith("tests/")}
    try:
        with _parsing, warnings.catch_warnings(action="ignore"):
            module = ast.parse(tree.get(file, b""))
        found = sorted(_reaches(module, MODULES_AND_FUNCTIONS | tests))
    except (SyntaxError, ValueError):  # it cannot run either
        return ()
    except (RecursionError, MemoryError):
        return (f"{file} is nested too deeply to be read for what it reaches for.",)
    first_lines: dict[str, int] = {}
    for line, what in found:
        first_lines.setdefault(what, line)
    places = [f"{what[:60]} (line {line})" for what, line in first_lines.items()][:SHOWN]
    return (f"{file} reaches for the test process's insides: {', '.join(places)}.",) * bool(places)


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
