"""Run a function on several ranks of this machine, from a script, a test or a notebook.

Each rank is a Python process. It reads jobs from its standard input, and writes each result
into a file that has no name. The ranks find each other in a private folder, so no port is fixed.
"""

import codecs
import io
import linecache
import marshal
import os
import pickle
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from types import CodeType, ModuleType
from typing import Any, BinaryIO, Self, TypeVar

import cloudpickle
import psutil

from minitrain.common.files import ScratchFile
from minitrain.errors import RankError
from minitrain.ranks.forks import Process, start_python
from minitrain.ranks.stacks import by_rank, format_stack, lines_in
from minitrain.ranks.worker import Failure, Job, ReplyFiles

T = TypeVar("T")

TRY_SIMULATING = "mt.simulate runs the same function in this process, and may name the cause."

# Ctrl-C reaches every process of the terminal. The parent alone acts on it, and stops the ranks.
_START_RANK = (
    "import signal; signal.signal(signal.SIGINT, signal.SIG_IGN); "
    "from minitrain.ranks.worker import serve; serve()"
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
        self._is_ready = ScratchFile(bytes(nproc))
        self._replies = [
            ReplyFiles(ScratchFile(), self._is_ready, ScratchFile()) for _ in range(nproc)
        ]
        self._relays = _Relay("stdout", 1), _Relay("stderr", 2)
        arguments = [self._folder.name, device, str(timeout)]
        options: dict[str, Any] = {"shares_files": True}
        options["may_fork"] = device == "cpu"  # CUDA does not survive a fork
        for rank, files in enumerate(self._replies):
            theirs, ours = os.pipe()
            self._inboxes.append(os.fdopen(ours, "wb"))
            environment = _environment(rank, nproc, threads)
            if self._relays[0].file:
                environment["PYTHONIOENCODING"] = "utf-8"
            streams = theirs, self._relays[0].descriptor, self._relays[1].descriptor
            process = start_python(_START_RANK, arguments, environment, streams, **options)
            self._processes.append(process)
            os.close(theirs)
            _send(files, self._inboxes[rank])

    def run(self, fn: Callable[..., T], *args: Any) -> list[T]:
        """Run `fn(*args)` on every rank, and return the results in rank order."""
        if self.closed:
            raise RuntimeError("these ranks are closed: start new ones")
        _Pickler(call := io.BytesIO()).dump((fn, args))
        job = Job(call.getvalue(), _cells())
        try:
            for inbox in self._inboxes:
                _send(job, inbox)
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
        self._processes, self._replies = [], []
        self._folder.cleanup()
        self._pass_on_prints()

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
                    results[rank] = pickle.loads(self._replies[rank].result.map())
                    is_ready[rank] = 0
            self._pass_on_prints()
            self._raise_first_failure(results)
        return [results[rank] for rank in range(self.nproc)]

    def _pass_on_prints(self) -> None:
        for relay in self._relays:
            relay.pass_on()

    def _raise_first_failure(self, results: dict[int, Any]) -> None:
        failures = {rank: r for rank, r in results.items() if isinstance(r, Failure)}
        has_timed_out = any("timed out" in each.traceback.lower() for each in failures.values())
        if has_timed_out:
            for inbox in self._inboxes:
                _send(None, inbox)  # each then writes down where it is
        if failures:
            time.sleep(0.2)  # a dying rank breaks its connections before its exit can be seen
        for rank, process in enumerate(self._processes):
            if (code := process.poll()) is not None:
                how = f"was killed by signal {-code}" if code < 0 else f"exited with code {code}"
                if lines := lines_in(self._replies[rank].stack.read()):
                    how += f"\nIt was here:{format_stack(lines)}\n{TRY_SIMULATING}"
                raise RankError(rank, how)
        if failures:
            rank = min(failures, key=lambda rank: failures[rank].time)
            what = f"failed:\n\n{failures[rank].traceback}"
            if has_timed_out:  # the rank that gives up first is seldom the one at fault
                states = (self._whereabouts(other, results) for other in range(self.nproc))
                what += f"\nThe ranks were here:{by_rank(states)}\n{TRY_SIMULATING}"
            raise RankError(rank, what) from failures[rank].system_error

    def _whereabouts(self, rank: int, results: dict[int, Any]) -> str:
        files = self._replies[rank]
        if rank not in results and not files.is_ready.map()[rank]:
            return f"still running{format_stack(lines_in(files.stack.read()))}"
        result = results[rank] if rank in results else pickle.loads(files.result.map())
        return f"gave up{format_stack(result.lines)}" if isinstance(result, Failure) else "finished"


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Unlike pickle, cloudpickle can send closures, lambdas and the functions of a notebook."""

    def reducer_override(self, thing: object) -> Any:
        # cloudpickle would drop the name of the code's file, by which a traceback finds its lines.
        if isinstance(thing, CodeType):
            return marshal.loads, (marshal.dumps(thing),)
        # It knows only plain modules, and torch's settings, such as `dist.config`, are a subclass.
        if isinstance(thing, ModuleType) and type(thing) is not ModuleType:
            return import_module, (thing.__name__,)
        return super().reducer_override(thing)


class _Relay:
    """Ranks write straight to our own output, unless that is no real file, as in a notebook."""

    def __init__(self, name: str, descriptor: int) -> None:
        self._name, self._passed_on = name, 0
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        try:
            is_real = getattr(sys, name).fileno() == descriptor
        except (AttributeError, OSError, ValueError):
            is_real = False
        self.file = None if is_real else ScratchFile()
        self.descriptor = self.file.fileno() if self.file else None

    def pass_on(self) -> None:
        if self.file and (new := self.file.read(self._passed_on)) and getattr(sys, self._name):
            self._passed_on += len(new)
            getattr(sys, self._name).write(self._decoder.decode(new))
            getattr(sys, self._name).flush()


def _send(message: object, inbox: BinaryIO) -> None:
    with suppress(OSError):  # a dead rank is reported by `_collect`
        pickle.dump(message, inbox)
        inbox.flush()


def _cells() -> dict[str, Any]:
    """A notebook keeps each cell's source in `linecache`, marked as having no file's date."""
    entries: Any = linecache.cache.copy().items()
    return {name: entry for name, entry in entries if len(entry) == 4 and entry[1] is None}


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
