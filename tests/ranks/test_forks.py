"""A Python from the fork server cannot be told from a new one, and leaves nothing behind."""

import json
import os
import select
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from minitrain.ranks.forks import ADDRESS, FIXED, Fork, fork_server, start_python

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the fork server is for Linux")


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def output_of(code, *arguments, may_fork=True, own_session=False, **variables):
    environment = os.environ | {"OMP_NUM_THREADS": "1", **variables}
    with open("output", "w+") as output:
        streams = (None, output.fileno(), output.fileno())
        Path("folder").mkdir(exist_ok=True)
        process = start_python(
            code, arguments, environment, streams, Path("folder"), own_session, may_fork
        )
        status = process.wait()
    return process, status, Path("output").read_text()


def test_a_fork_has_what_a_new_python_would_have(tmp_path):
    Path("own_module.py").write_text("ANSWER = 42")
    code = """
import json, os, sys, tempfile, own_module
facts = [sys.argv, os.getcwd(), os.environ["GREETING"], tempfile.gettempdir(), own_module.ANSWER]
print(json.dumps([*facts, os.getsid(0) == os.getpid(), "minitrain" in sys.modules]))
raise SystemExit(3)
"""
    variables = {"GREETING": "grüß", "TMPDIR": str(tmp_path), "PYTHONPATH": str(tmp_path)}
    (fork, *forked), (new, *fresh) = (
        output_of(code, "a b", may_fork=may_fork, own_session=True, **variables)
        for may_fork in (True, False)
    )
    assert (type(fork), type(new)) == (Fork, subprocess.Popen)
    assert forked == fresh and json.loads(fresh[1])[0] == ["-c", "a b"]


def test_forks_draw_different_numbers():
    code = "import numpy, random, torch\n"
    code += "print(random.random(), numpy.random.rand(), torch.rand(()).item())"
    first, second = (output_of(code)[2].split() for _ in range(2))
    assert [a == b for a, b in zip(first, second, strict=True)] == [False] * 3


@pytest.mark.parametrize(
    ("code", "status", "said"),
    [
        ("1 / 0", 1, "ZeroDivisionError"),
        ("raise SystemExit('the reason')", 1, "the reason"),
        ("import os; os.kill(os.getpid(), 9)", -signal.SIGKILL, ""),
    ],
)
def test_how_a_fork_ended_is_reported(code, status, said):
    _, ended, output = output_of(code)
    assert ended == status and said in output


def test_what_a_fork_starts_is_its_descendant_and_ends_with_it():
    code = """
import os, time, psutil
from minitrain.ranks.forks import start_python
rank = start_python("import time; time.sleep(600)", [], dict(os.environ))
if not (runaway := os.fork()):
    os.setsid()
    time.sleep(600)
assert rank.pid in [child.pid for child in psutil.Process().children(recursive=True)]
print(rank.pid, runaway)
"""
    _, status, output = output_of(code, own_session=True)
    assert status == 0, output
    assert [psutil.pid_exists(int(pid)) for pid in output.split()] == [False, False]


def test_a_terminal_gets_each_line_at_once_and_a_fork_ends_with_its_client():
    screen, terminal = os.openpty()
    code, environment = "import time; print('stuck'); time.sleep(600)", os.environ | FIXED
    fork = start_python(code, [], environment, (None, terminal, None))
    assert select.select([screen], [], [], 30)[0] and os.read(screen, 5) == b"stuck"
    process = psutil.Process(fork.pid)
    fork._line.close()  # as the client's death would
    process.wait(timeout=30)
    os.close(screen)
    os.close(terminal)


@pytest.mark.parametrize("reason", ["two threads", "no server", "a server that has gone"])
def test_a_new_python_is_started_where_a_fork_would_not_do(monkeypatch, reason):
    if reason == "no server":
        monkeypatch.delenv(ADDRESS)
    elif reason == "a server that has gone":
        monkeypatch.setenv(ADDRESS, os.environ[ADDRESS] + "-gone")
    process, status, _ = output_of("pass", OMP_NUM_THREADS="2" if "two" in reason else "1")
    assert (type(process), status) == (subprocess.Popen, 0)


def test_a_server_lasts_as_long_as_its_block(monkeypatch):
    monkeypatch.delenv(ADDRESS)
    before = set(psutil.Process().children())
    with fork_server(), fork_server():
        assert len(set(psutil.Process().children()) - before) == 1
    assert set(psutil.Process().children()) == before and ADDRESS not in os.environ
