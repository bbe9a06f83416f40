"""The life of one rank that `launch` started: join the others, then run jobs."""

import faulthandler
import io
import linecache
import os
import pickle
import shutil
import sys
import threading
import time
import traceback
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from queue import SimpleQueue
from typing import Any, BinaryIO, NamedTuple, NoReturn

import cloudpickle
import torch.distributed as dist

from minitrain.common.files import ScratchFile
from minitrain.errors import is_out_of_memory
from minitrain.parallel.collectives import join_group
from minitrain.ranks.stacks import Line, lines_of


class ReplyFiles(NamedTuple):
    """The files in which a rank answers. They are the first thing that it is sent."""

    result: ScratchFile
    is_ready: ScratchFile  # a byte for each rank, which it sets once its result is whole
    stack: ScratchFile  # where it was when it crashed, or when it was asked


class Job(NamedTuple):
    call: bytes  # a function and its arguments
    cells: dict[str, Any]  # source that is in no file, for tracebacks to quote


@dataclass
class Failure:
    """What a rank answers if its job has raised an exception."""

    time: float
    traceback: str
    lines: list[Line]
    system_error: OSError | MemoryError | None  # such as a full disk, which is no fault of the code


def serve() -> None:
    """Run each job that the parent sends, until the parent is gone."""
    folder, device, timeout = Path(sys.argv[1]), sys.argv[2], float(sys.argv[3])
    rank, world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    parent, jobs = _take_stdin(), SimpleQueue[Job]()
    try:
        files: ReplyFiles = pickle.load(parent)
    except (EOFError, OSError):  # the parent has ended already
        return shutil.rmtree(folder, ignore_errors=True)
    threading.Thread(target=_listen, args=(parent, jobs, files, folder), daemon=True).start()
    faulthandler.enable(files.stack.fileno())
    if isinstance(sys.stdout, io.TextIOWrapper):  # unless it is a terminal, Python would hold back
        sys.stdout.reconfigure(line_buffering=True)
    if os.environ.get("PYTHONBREAKPOINT") != "0":
        sys.breakpointhook = _refuse_breakpoint

    while True:
        job = jobs.get()
        linecache.cache.update(job.cells)
        try:
            if not dist.is_initialized():
                join_group(device, timeout, dist.FileStore(str(folder / "store"), world_size))
            fn, args = pickle.loads(job.call)
            result = cloudpickle.dumps(fn(*args))
        except Exception as error:
            failure = Failure(
                time.time(), traceback.format_exc(), lines_of(error), _system_error(error)
            )
            result = pickle.dumps(failure)
        with suppress(OSError):  # the terminal may have closed
            sys.stdout.flush()
        with files.result.writing() as output:
            output.write(result)
        files.is_ready.map()[rank] = 1


def _refuse_breakpoint(*_: Any, **__: Any) -> NoReturn:
    raise RuntimeError(
        "a debugger cannot stop in a real rank, which has no keyboard. Run the same function with "
        "mt.simulate, where breakpoint() works, or use print"
    )


def _system_error(error: Exception) -> OSError | MemoryError | None:
    if is_out_of_memory(error):
        return MemoryError(str(error))
    return OSError(error.strerror or str(error)) if isinstance(error, OSError) else None


def _take_stdin() -> BinaryIO:
    """Keep the parent's pipe to ourselves, so that a job that calls `input()` cannot drain it."""
    pipe = os.fdopen(os.dup(0), "rb")
    with open(os.devnull) as nothing:
        os.dup2(nothing.fileno(), 0)
    return pipe


def _listen(parent: BinaryIO, jobs: SimpleQueue[Job], files: ReplyFiles, folder: Path) -> None:
    """Pass jobs on. The pipe closes however the parent ends, and then this rank ends too."""
    try:
        while True:
            if job := pickle.load(parent):
                jobs.put(job)
            else:  # the parent asks where we are
                faulthandler.dump_traceback(files.stack.fileno())
    finally:
        shutil.rmtree(folder, ignore_errors=True)
        os._exit(1)
