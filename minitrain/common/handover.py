"""In a course's workspace, `import minitrain` must give the learner's package.

An installed one has all the answers, and would run in its place without a word.
"""

import json
import os
import sys
from contextlib import suppress
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path

OUR_ROOT = Path(__file__).resolve().parents[2]
# No other command may run a workspace's code unasked, not even a mistyped one: an instructor may
# well stand in a student's folder.
TRAINING_COMMANDS = ("train", "eval", "sample", "export", "compare", "plan")


def hand_over_to_workspace() -> None:
    """If this Python works in a workspace, put that one's package in the place of ours."""
    if _is_another_command() or _has_been_given_us() or not (workspace := _workspace()):
        return
    if workspace != OUR_ROOT:
        _check(workspace)
        _import_package(workspace)
    sys.path.insert(0, str(workspace))  # ranks inherit this path


def _is_another_command() -> bool:
    program, *arguments = sys.argv or [""]
    if program == "-m":  # Python fills in the module only once it has imported its package
        program = sys.orig_argv[-len(sys.argv)]
    is_training = bool(arguments) and arguments[0] in TRAINING_COMMANDS
    return Path(program).stem == "minitrain" and not is_training


def _has_been_given_us() -> bool:
    """Ranks and graded tests start as `python -P -c`, with their package on the PYTHONPATH."""
    given = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    is_on_path = any(Path(folder).resolve() == OUR_ROOT for folder in given)
    return sys.argv[:1] == ["-c"] and bool(sys.flags.safe_path) and is_on_path


def _workspace() -> Path | None:
    """Return the workspace that holds the script, or else the one that we stand in."""
    # Under a profiler or a debugger, the main module is the tool, and the script is in `argv`.
    scripts = [getattr(sys.modules.get("__main__"), "__file__", None), *sys.argv[:1]]
    environment = Path(sys.prefix).resolve()
    for start in filter(None, [*scripts, os.curdir]):
        with suppress(OSError):  # the current folder may have been deleted
            path = Path(start).resolve()
            found = next(filter(_is_workspace, [path, *path.parents]), None)
            # One workspace's `.venv` may serve them all, so a tool in there tells us nothing.
            is_a_tool = environment in path.parents and found in environment.parents
            if found and (start == os.curdir or not is_a_tool):
                return found
    return None


def _is_workspace(folder: Path) -> bool:
    if not os.path.isfile(manifest := folder / "course.json"):
        return False
    if os.path.isfile(folder / "minitrain" / "__init__.py"):
        return True
    with suppress(OSError, ValueError, TypeError, RecursionError):  # other programs use this name
        return {"format", "tasks", "clues"} <= set(json.loads(manifest.read_bytes()))
    return False


def _check(workspace: Path) -> None:
    first_file = workspace / "minitrain" / "__init__.py"
    if not os.path.isfile(first_file):
        raise ImportError(f"this workspace's {first_file} is gone: copy it from a new workspace")
    # Anyone can make a workspace of a shared folder, such as /tmp. git has the same rule.
    owners = {path.lstat().st_uid for path in (first_file, first_file.parent)}
    if sys.platform != "win32" and owners != {os.geteuid()}:
        raise ImportError(
            f"the workspace {workspace} belongs to another user: work in a copy of it, or if you "
            f"trust its code, set PYTHONPATH={workspace}"
        )


def _import_package(workspace: Path) -> None:
    """The import that is under way returns whatever it finds in `sys.modules` at its end."""
    spec = spec_from_file_location("minitrain", workspace / "minitrain" / "__init__.py")
    assert spec and spec.loader
    for name in (__name__, "minitrain.common"):  # or the workspace's package would find ours
        del sys.modules[name]
    sys.modules["minitrain"] = package = module_from_spec(spec)
    spec.loader.exec_module(package)
