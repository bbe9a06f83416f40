"""Run a function on several ranks of this machine, from a script, a test or a notebook.

Each rank is a Python process. It reads jobs from its standard input, and writes each result
into a file that has no name. The ranks find each other in a private folder, so no port is fixed.
"""

import os
import pickle
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, BinaryIO, Self, TypeVar

import cloudpickle
import psutil

from minitrain.errors import RankError
from minitrain.files import ScratchFile
from minitrain.forks.client import Process, start_python
from minitrain.parallel.worker import Failure

T = TypeVar("T")

# Ctrl-C reaches every process of the terminal. The parent alone acts on it, and stops the ranks.
_START_RANK = (
    "import signal; signal.signal(signal.SIGINT, signal.SIG_IGN); "
    "from minitrain.parallel.worker import serve; serve()"
)


def launch(
    fn: Callable[..., T],
    *args: Any,
    nproc: int = 2,
    timeout: float = 60,
    threads: int = 1,
    device: str = "cpu",
) -> list[T]:
    """Run `fn(*args)` on `nproc` ranks, and return the results in rank order.

    `timeout` is the number of seconds that a rank waits in any one collective, and `threads` is
    for each rank. With `device="cuda"`, rank i uses GPU i.
    """
    with Ranks(nproc, timeout=timeout, threads=threads, device=device) as ranks:
        return ranks.run(fn, *args)


class Ranks:
    """The processes of `launch`, kept alive between calls. A failure closes them."""

    def __init__(
        self, nproc: int = 2, timeout: float = 60, threads: int = 1, device: str = "cpu"
    ) -> None:
        for name, value in {"nproc": nproc, "timeout": timeout, "threads": threads}.items():
            if not value > 0:
                raise ValueError(f"{name} must be positive, not {value}")
        self.nproc = nproc
        self._folder = tempfile.TemporaryDirectory(prefix="minitrain-", ignore_cleanup_errors=True)
        self._processes: list[Process] = []
        self._inboxes: list[BinaryIO] = []
        self._results = [ScratchFile() for _ in range(nproc)]
        self._is_ready = ScratchFile(bytes(nproc))  # a rank sets its byte once its result is whole
        arguments = [self._folder.name, device, str(timeout)]
        options: dict[str, Any] = {"shares_files": True}
        options["may_fork"] = device == "cpu"  # CUDA does not survive a fork
        for rank in range(nproc):
            theirs, ours = os.pipe()
            self._inboxes.append(os.fdopen(ours, "wb"))
            environment, streams = _environment(rank, nproc, threads), (theirs, None, None)
            process = start_python(_START_RANK, arguments, environment, streams, **options)
            self._processes.append(process)
            os.close(theirs)

    def run(self, fn: Callable[..., T], *args: Any) -> list[T]:
        """Run `fn(*args)` on every rank, and return the results in rank order."""
        if self.closed:
            raise RuntimeError("these ranks are closed: start new ones")
        job = cloudpickle.dumps((fn, args))  # unlike pickle, it can send closures and lambdas
        try:
            for inbox, result in zip(self._inboxes, self._results, strict=True):
                with suppress(OSError):  # a dead rank is reported by `_collect`
                    pickle.dump((job, result, self._is_ready), inbox)
                    inbox.flush()
            return self._collect()
        except BaseException:
            self.close()
            raise

    @property
    def closed(self) -> bool:
        """Whether the processes have been stopped."""
        return not self._processes

    def close(self) -> None:
        """Stop the processes."""
        for process in self._processes:
            process.kill()
        for process, inbox in zip(self._processes, self._inboxes, strict=False):
            with suppress(OSError):
                inbox.close()
            process.wait()
        self._processes, self._results = [], []
        self._folder.cleanup()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _collect(self) -> list[Any]:
        results: dict[int, Any] = {}
        started, is_ready = time.monotonic(), self._is_ready.map()
        while len(results) < self.nproc:
            # Look often at first, and seldom once the job has proved to be long.
            time.sleep(min(0.1, 0.001 + (time.monotonic() - started) / 20))
            for rank in range(self.nproc):
                if is_ready[rank]:
                    results[rank], is_ready[rank] = pickle.loads(self._results[rank].map()), 0
            self._raise_first_failure(results)
        return [results[rank] for rank in range(self.nproc)]

    def _raise_first_failure(self, results: dict[int, Any]) -> None:
        failures = {rank: r for rank, r in results.items() if isinstance(r, Failure)}
        if failures:
            time.sleep(0.2)  # a dying rank breaks its connections before its exit can be seen
        for rank, process in enumerate(self._processes):
            if (code := process.poll()) is not None:
                how = f"was killed by signal {-code}" if code < 0 else f"exited with code {code}"
                raise RankError(rank, how)
        if failures:
            rank = min(failures, key=lambda rank: failures[rank].time)
            first = failures[rank]
            raise RankError(rank, f"failed:\n\n{first.traceback}") from first.mishap


def _environment(rank: int, nproc: int, threads: int) -> dict[str, str]:
    loopback = next(
        name
        for name, addresses in psutil.net_if_addrs().items()
        if any(address.address == "127.0.0.1" for address in addresses)
    )
    return os.environ | {
        "RANK": str(rank),
        "LOCAL_RANK": str(rank),
        "WORLD_SIZE": str(nproc),
        "OMP_NUM_THREADS": str(threads),
        "MKL_NUM_THREADS": str(threads),
        # torch.distributed has no authentication, so local ranks must not listen on the network.
        "GLOO_SOCKET_IFNAME": loopback,
        "NCCL_SOCKET_IFNAME": loopback,
        "PYTHONPATH": os.pathsep.join(os.path.abspath(entry) for entry in sys.path),
    }
