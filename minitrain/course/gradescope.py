"""The autograder's zip: two scripts, and as much of a clone as `course grade` needs."""

import zipfile
from collections.abc import Sequence
from pathlib import Path

from minitrain.course.catalogue import Task, chapter_list
from minitrain.course.runner import Settings
from minitrain.course.tree import read_files, reference_tree, template
from minitrain.errors import UserError
from minitrain.files import atomically

SCRIPTS = ("setup.sh", "run_autograder")


def package(clone: Path, tasks: Sequence[Task], out: Path, settings: Settings) -> None:
    if out.exists():
        raise UserError(f"{out} exists, and would be overwritten: name a new --out")
    lists = {clone / "chapters" / task.folder / "tasks.toml" for task in tasks}
    tree = reference_tree(clone, tasks) | read_files(clone, [*lists, clone / "README.md"])
    flags = f"--chapters {chapter_list(tasks)} --seed {settings.seed}"
    flags += f" --time-limit {settings.time_limit:g}"
    tree |= {name: template(name, flags=flags) for name in SCRIPTS}

    out.parent.mkdir(parents=True, exist_ok=True)
    with atomically(out) as draft, zipfile.ZipFile(draft, "w") as archive:
        for name, content in tree.items():
            member = zipfile.ZipInfo(name)
            member.create_system = 3  # Unix, or the mode would be ignored
            member.external_attr = (0o100755 if name in SCRIPTS else 0o100644) << 16
            archive.writestr(member, content, zipfile.ZIP_DEFLATED)
