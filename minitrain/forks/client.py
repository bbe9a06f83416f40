"""Starting a Python: from the fork server if there is one and it is safe, or else afresh.

Importing torch takes seconds, and the tests start hundreds of Pythons that need it. Ordinary runs
start a few, and use no server.
"""

import json
import multiprocessing.connection
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from minitrain.forks import server

Streams = tuple[int | None, int | None, int | None]  # input, output and errors; None for our own


@contextmanager
def fork_server() -> Iterator[None]:
    """Offer a server to this process and to those that it starts, unless they have one already.

    It is for Linux only: Windows cannot fork, and macOS's own libraries do not survive a fork.
    """
    if sys.platform != "linux" or server.ADDRESS in os.environ:
        yield
        return
    with running_server([sys.executable], dict(os.environ)) as address:
        os.environ[server.ADDRESS] = address
        try:
            yield
        finally:
            os.environ.pop(server.ADDRESS, None)


@contextmanager
def running_server(python: Sequence[str], environment: dict[str, str]) -> Iterator[str]:
    """Start a server with the command `python`, and yield its address."""
    listener, address = server.listen()
    with listener:
        process = subprocess.Popen(
            # By its path, so that it has no minitrain: a fork may be given a student's.
            [*python, "-P", server.__file__, str(listener.fileno())],
            env=environment | server.FIXED,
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

    def __init__(self, address: str, request: server.Request, streams: Streams) -> None:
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
    if may_fork and server.ADDRESS in os.environ and environment.get("OMP_NUM_THREADS") == "1":
        request = server.Request(
            code, list(arguments), environment, os.path.abspath(folder or "."), own_session
        )
        with suppress(OSError, ValueError):  # the server has gone
            return Fork(os.environ[server.ADDRESS], request, streams)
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
