"""Starting a Python in milliseconds, as a copy of one that has imported torch already.

Importing torch takes seconds, and the tests and the course start hundreds of Pythons that need it.
So a *fork server* imports it once, and copies itself on request. Ordinary runs use no server.

A fork copies only the calling thread, so a lock that another thread held would stay locked for
good. The server therefore has one thread, and never computes. For each request it forks a *keeper*,
which forks the process that was asked for, and reports its id and then its exit status.

The server runs this file as a script, so it must import nothing of minitrain.
"""

import ctypes
import gc
import importlib
import json
import multiprocessing.connection
import os
import select
import signal
import socket
import struct
import subprocess
import sys
import tempfile
import threading
import traceback
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

import psutil

ADDRESS = "MINITRAIN_FORK_SERVER"  # the environment variable that leads to a server
FIXED = {  # what is read as Python and torch start, and so is the same in every fork
    **dict.fromkeys(["OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"], "1"),
    "PYTHONHASHSEED": "0",
    # Otherwise glibc gives a step's memory back to the system, and the next step pays to get it.
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(256 << 20),
}
PRELOADED = ["torch", "torch.distributed.fsdp", "torch.testing", "hypothesis.strategies", "pytest"]
PR_SET_CHILD_SUBREAPER = 36  # from Linux's prctl.h

Streams = tuple[int | None, int | None, int | None]  # input, output and errors; None for our own


class Request(NamedTuple):
    """What to run. Graded code of earlier releases sends these too, so keep the fields' order."""

    code: str
    arguments: list[str]
    environment: dict[str, str]
    folder: str
    own_session: bool
    prelude: str = ""  # code that runs first, so that what it does holds for the ranks too


# The client.


@contextmanager
def fork_server() -> Iterator[None]:
    """Offer a server to this process and to those that it starts, unless they have one already.

    It is for Linux only: Windows cannot fork, and macOS's own libraries do not survive a fork.
    """
    if sys.platform != "linux" or ADDRESS in os.environ:
        yield
        return
    with running_server([sys.executable], dict(os.environ)) as address:
        os.environ[ADDRESS] = address
        try:
            yield
        finally:
            os.environ.pop(ADDRESS, None)


@contextmanager
def running_server(python: Sequence[str], environment: dict[str, str]) -> Iterator[str]:
    """Start a server with the command `python`, and yield its address."""
    listener, address = _listen()
    with listener:
        process = subprocess.Popen(
            # By its path, so that it has no minitrain: a fork may be given a student's.
            [*python, "-P", __file__, str(listener.fileno())],
            env=environment | FIXED,
            pass_fds=[listener.fileno()],
            stdin=subprocess.PIPE,  # it ends when this closes, however we end
            stdout=subprocess.DEVNULL,
            start_new_session=True,
        )
    with process:
        try:
            yield address
        finally:
            process.kill()


class Fork:
    """A process that the server has started, with the methods of a `Popen` that we use."""

    def __init__(self, address: str, request: Request, streams: Streams) -> None:
        self.returncode: int | None = None
        self._line = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        try:
            self._line.connect("\0" + address)
            files = [own if given is None else given for own, given in enumerate(streams)]
            socket.send_fds(self._line, [json.dumps(request).encode()], files)
            self.pid = int(self._line.recv(32))
        except BaseException:
            self._line.close()
            raise

    def poll(self) -> int | None:
        if self.returncode is None and multiprocessing.connection.wait([self._line], timeout=0):
            self.wait()
        return self.returncode

    def wait(self) -> int:
        if self.returncode is None:
            self.returncode = int(self._line.recv(32) or -signal.SIGKILL)
            self._line.close()
        return self.returncode

    def kill(self) -> None:
        if self.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGKILL)


Process = Fork | subprocess.Popen[bytes]


def start_python(
    code: str,
    arguments: Sequence[str],
    environment: dict[str, str],
    streams: Streams = (None, None, None),
    folder: Path | None = None,
    own_session: bool = False,
    may_fork: bool = True,
    shares_files: bool = False,
) -> Process:
    """Start `python -P -c code *arguments`. With `own_session`, it leads a new process group.

    With `shares_files`, it can be sent any `ScratchFile` that exists by now.
    """
    # The number of threads is settled when torch is imported, and a fork inherits it.
    if may_fork and ADDRESS in os.environ and environment.get("OMP_NUM_THREADS") == "1":
        request = Request(
            code, list(arguments), environment, os.path.abspath(folder or "."), own_session
        )
        with suppress(OSError, ValueError):  # the server has gone
            return Fork(os.environ[ADDRESS], request, streams)
    stdin, stdout, stderr = streams
    return subprocess.Popen(
        [sys.executable, "-P", "-c", code, *arguments],
        env=environment,
        cwd=folder,
        stdin=stdin,
        stdout=stdout,
        stderr=stderr,
        start_new_session=own_session,
        close_fds=not shares_files or os.name == "nt",
    )


# The server.


def _listen() -> tuple[socket.socket, str]:
    """Open a socket for a server, and return it with its address."""
    address = f"minitrain-{uuid.uuid4().hex}"
    listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    listener.bind("\0" + address)  # the zero makes it a name without a file: nothing is left over
    listener.listen()
    return listener, address


def _serve(listener: socket.socket, lifeline: int) -> None:
    """Answer requests until the pipe `lifeline` closes."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # nobody waits for the keepers
    while lifeline not in select.select([listener.fileno(), lifeline], [], [])[0]:
        with listener.accept()[0] as line:
            if _is_from_our_user(line):
                _preload()
                _fork(lambda: _keep(line), close=listener)


def _is_from_our_user(line: socket.socket) -> bool:
    """A name without a file has no permissions, so any user of the machine could connect."""
    credentials = line.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, struct.calcsize("iII"))
    return struct.unpack("iII", credentials)[1] == os.getuid()


@cache
def _preload() -> None:
    for name in PRELOADED:
        with suppress(ImportError):
            importlib.import_module(name)
    torch = sys.modules["torch"]
    torch.optim.SGD([torch.empty(0)])  # the first optimizer imports as much again
    gc.freeze()  # or each fork's garbage collector would go through all that, and copy its pages


def _fork(work: Callable[[], object], close: socket.socket | None = None) -> int:
    """Do `work` in a new process, which then ends at once, without `atexit`. Return its id."""
    if pid := os.fork():
        return pid
    status = 1
    try:
        if close:
            close.close()
        work()
        status = 0
    except SystemExit as ending:
        if isinstance(ending.code, int | None):
            status = ending.code or 0
        else:
            print(ending.code, file=sys.stderr)  # noqa: T201 (as Python itself does)
    except BaseException:
        traceback.print_exc()
    finally:
        with suppress(Exception):
            sys.stdout.flush()
        os._exit(status)


def _keep(line: socket.socket) -> None:
    message, streams, _, _ = socket.recv_fds(line, 1 << 20, 3)
    request = Request(*json.loads(message))
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1)  # its orphans become our children
    pid = _fork(lambda: _run(request, streams), close=line)
    for stream in streams:
        os.close(stream)
    with suppress(OSError):
        line.send(b"%d" % pid)
    threading.Thread(target=_end_with_client, args=(line, pid), daemon=True).start()
    status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    while orphans := psutil.Process().children():
        for orphan in orphans:
            orphan.kill()
            os.waitpid(orphan.pid, 0)
    with suppress(OSError):
        line.send(b"%d" % status)


def _end_with_client(line: socket.socket, pid: int) -> None:
    """No signal from the terminal reaches a fork, so without this it could run on for good."""
    with suppress(OSError):
        line.recv(1)  # it returns when the client has gone
    with suppress(ProcessLookupError):
        os.kill(pid, signal.SIGKILL)


def _run(request: Request, streams: list[int]) -> None:
    """Become what a new Python would be, and run the code."""
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    # Open them anew, since Python remembers whether each was a terminal, a pipe or a file.
    sys.stdout = os.fdopen(1, "w", closefd=False)
    sys.stderr = os.fdopen(2, "w", buffering=1, errors="backslashreplace", closefd=False)
    os.chdir(request.folder)
    os.environ.clear()
    os.environ.update(request.environment)
    if request.own_session:
        os.setsid()
    exec(request.prelude, {})
    if request.own_session:
        _start_own_server()

    sys.argv = ["-c", *request.arguments]
    sys.path[:0] = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    sys.dont_write_bytecode = bool(os.environ.get("PYTHONDONTWRITEBYTECODE"))
    importlib.invalidate_caches()
    tempfile.tempdir = None
    sys.modules["torch"].seed()  # or every fork would draw the same numbers
    importlib.import_module("numpy.random").seed()
    exec(request.code, {"__name__": "__main__"})


def _start_own_server() -> None:
    """The ranks that this process starts are then its descendants, and share its limits and end."""
    lifeline, _ = os.pipe()  # it never closes: the keeper ends this server
    listener, os.environ[ADDRESS] = _listen()
    with listener:
        _fork(lambda: _serve(listener, lifeline))


if __name__ == "__main__":
    # The tests run more ranks than there are cores. A thread of gloo's that wakes up would often
    # push aside the thread whose lock it needs, and then spin. Under this policy it waits its turn.
    with suppress(OSError):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    _serve(socket.socket(fileno=int(sys.argv[1])), sys.stdin.fileno())
