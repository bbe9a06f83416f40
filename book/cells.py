"""Take functions and classes from a notebook's source, without running its experiments."""

import ast
from pathlib import Path
from types import SimpleNamespace

NOTEBOOKS = Path(__file__).parents[1] / "notebooks"


def definitions(chapter: str, *names: str) -> SimpleNamespace:
    """Define `names`, with the imports, definitions and NAMES_IN_CAPITALS that they use."""
    source = NOTEBOOKS / f"{chapter}.py"
    statements = ast.parse(source.read_bytes()).body
    wanted, needed = set(names), []
    while more := [s for s in statements if s not in needed and _defined_by(s) & wanted]:
        needed += more
        wanted |= {node.id for s in more for node in ast.walk(s) if isinstance(node, ast.Name)}
    module = ast.Module([statement for statement in statements if statement in needed], [])
    namespace = {"__name__": f"notebook_{chapter}"}
    exec(compile(module, source, "exec"), namespace)
    return SimpleNamespace(**{name: namespace[name] for name in names})


def _defined_by(statement: ast.stmt) -> set[str]:
    match statement:
        case ast.FunctionDef() | ast.ClassDef():
            return {statement.name}
        case ast.Import() | ast.ImportFrom():
            return {alias.asname or alias.name.partition(".")[0] for alias in statement.names}
        case ast.Assign():
            targets = (node for target in statement.targets for node in ast.walk(target))
            return {node.id for node in targets if isinstance(node, ast.Name) and node.id.isupper()}
    return set()
