"""Starting a Python that has none of the instructor's files, variables, processes or network.

`testbed/confinement.py` shuts it in. Bubblewrap could only start a new program, which would
import torch anew for each task. This confines a fork.
"""

import atexit
import os
import re
import site
import subprocess
import sys
import threading
from contextlib import ExitStack
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

from minitrain.course.testbed import IMPORT_TESTBED
from minitrain.errors import UserError
from minitrain.ranks.forks import Fork, Request, Streams, running_server

TREE, SCRATCH = "/graded", "/tmp"  # as a confined process sees them
PASSED_ON = ("LANG", "LC_ALL", "LC_CTYPE", "LD_LIBRARY_PATH")
PYTHON = [sys.executable, "-P", str(Path(__file__).with_name("testbed") / "confinement.py")]
CONFINE = f"from testbed import confinement; confinement.confine({TREE!r})\n"
TRIAL = """
import importlib.util, subprocess
for name in ("torch", "pytest", "hypothesis"):
    if not importlib.util.find_spec(name):
        sys.exit(f"{name} is not among the installed packages")
subprocess.run([sys.executable, "-S", "-c", ""], check=True)
"""

_starting = threading.Lock()


def require() -> None:
    """Confine a small Python, and raise `UserError` if that cannot be done here."""
    if sys.platform != "linux":
        raise unavailable("that takes Linux")
    with TemporaryDirectory(prefix="minitrain-") as folder:
        command = [*PYTHON, "-P", "-c", IMPORT_TESTBED + CONFINE + TRIAL]
        trial = subprocess.run(
            command, cwd=folder, env=variables(), input=b"", capture_output=True, check=False
        )
    if trial.returncode:
        raise unavailable(trial.stderr.decode(errors="replace"))


def unavailable(complaint: str) -> UserError:
    """`complaint` may be a whole traceback."""
    cause = re.sub(r"^(\w+Error|Note): ", "", complaint.strip().rpartition("\n")[2])
    return UserError(
        f"submissions cannot be confined here ({cause or 'the process ended early'}): grade on "
        "Linux 5.13 or later with Landlock and user namespaces allowed, or pass --no-sandbox on a "
        "machine that holds nothing of value"
    )


def variables() -> dict[str, str]:
    """Return the little that Python needs of our environment."""
    passed_on = {name: os.environ[name] for name in PASSED_ON if name in os.environ}
    return passed_on | {"PYTHONUSERBASE": site.getuserbase(), "USER": "student"}


def start_confined(
    code: str, arguments: list[str], environment: dict[str, str], streams: Streams, folder: Path
) -> Fork:
    """Run `code` with `folder` at `TREE`. If confining fails, the process ends before the code.

    There is no falling back on a new Python, as there is in `start_python`.
    """
    if sys.platform != "linux":
        raise unavailable("that takes Linux")
    prelude = f"{IMPORT_TESTBED}from testbed import reporter\n{CONFINE}"  # while it can be read
    request = Request(code, arguments, environment, os.path.abspath(folder), True, prelude)
    with _starting:
        address = _server()
    try:
        return Fork(address, request, streams)
    except (OSError, ValueError):
        raise unavailable("the fork server has ended") from None


@cache
def _server() -> str:
    """A fork has its server's memory. So this server has never been told of our variables."""
    stack = ExitStack()
    atexit.register(stack.close)
    return stack.enter_context(running_server(PYTHON, variables()))
