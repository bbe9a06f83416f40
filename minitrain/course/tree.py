"""A copy of the package and of some tasks' tests, held in memory until it is written."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from minitrain.course.catalogue import Bug, Task
from minitrain.course.cutting import cut, plant

Tree = dict[str, bytes]  # by path, with forward slashes

TOP_FILES = ("pyproject.toml", "constraints.txt", "install.py", "hatch_build.py", "LICENSE")


def reference_tree(clone: Path, tasks: Sequence[Task]) -> Tree:
    """Take files by kind, so that no bytecode, editor's backup or ungraded test comes along."""
    paths = [path for pattern in (*TOP_FILES, "minitrain/**/*.py") for path in clone.glob(pattern)]
    paths += clone.glob("minitrain/course/templates/*")
    paths += [clone / task.tests for task in tasks]
    for folder in {"", *(task.folder for task in tasks)}:
        paths += [p for p in (clone / "tests" / folder).glob("*.py") if p.name[:5] != "test_"]
    return read_files(clone, paths)


def read_files(root: Path, paths: Iterable[Path]) -> Tree:
    """Hidden files are left out: JupyterLab keeps a copy of each file that it has opened."""
    names = (path.relative_to(root).as_posix() for path in paths)
    return {name: (root / name).read_bytes() for name in sorted(names) if "/." not in name}


def source_of(tree: Tree, file: str) -> str:
    return tree[file].decode().replace("\r\n", "\n")


def with_blanks(tree: Tree, tasks: Sequence[Task]) -> Tree:
    return tree | {
        file: cut(source_of(tree, file), [task for task in tasks if task.file == file]).encode()
        for file in {task.file for task in tasks}
    }


def with_bug(tree: Tree, task: Task, bug: Bug) -> Tree:
    return tree | {task.file: plant(source_of(tree, task.file), bug).encode()}


def write_tree(tree: Tree, folder: Path) -> None:
    for name, content in tree.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        with (folder / name).open("xb") as file:
            file.write(content)


def template(name: str, **values: object) -> bytes:
    """Fill in each @NAME@ of a file in `templates`."""
    text = (Path(__file__).parent / "templates" / name).read_text(encoding="utf-8")
    for key, value in values.items():
        text = text.replace(f"@{key.upper()}@", str(value))
    return text.encode()
