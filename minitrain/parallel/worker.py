"""The life of one rank that `launch` started: join the others, then run jobs."""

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
from typing import BinaryIO

import cloudpickle
import torch.distributed as dist

from minitrain.errors import is_out_of_memory
from minitrain.files import ScratchFile
from minitrain.parallel.group import join_group

Order = tuple[bytes, ScratchFile, ScratchFile]  # a job, a place for its result, and one to say so


@dataclass
class Failure:
    time: float
    traceback: str
    mishap: OSError | MemoryError | None  # such as a full disk, which is no fault of the code


def serve() -> None:
    folder, device, timeout = Path(sys.argv[1]), sys.argv[2], float(sys.argv[3])
    rank, world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    jobs: SimpleQueue[Order] = SimpleQueue()
    threading.Thread(target=_listen, args=(_take_stdin(), jobs, folder), daemon=True).start()

    while True:
        job, outbox, is_ready = jobs.get()
        try:
            if not dist.is_initialized():
                join_group(device, timeout, dist.FileStore(str(folder / "store"), world_size))
            fn, args = pickle.loads(job)
            result = cloudpickle.dumps(fn(*args))
        except Exception as error:
            result = pickle.dumps(Failure(time.time(), traceback.format_exc(), _mishap(error)))
        with suppress(OSError):  # the terminal may have closed
            sys.stdout.flush()
        with outbox.writing() as output:
            output.write(result)
        is_ready.map()[rank] = 1


def _mishap(error: Exception) -> OSError | MemoryError | None:
    if is_out_of_memory(error):
        return MemoryError(str(error))
    return OSError(error.strerror or str(error)) if isinstance(error, OSError) else None


def _take_stdin() -> BinaryIO:
    """Keep the parent's pipe to ourselves, so that a job that calls `input()` cannot drain it."""
    pipe = os.fdopen(os.dup(0), "rb")
    with open(os.devnull) as nothing:
        os.dup2(nothing.fileno(), 0)
    return pipe


def _listen(parent: BinaryIO, jobs: SimpleQueue[Order], folder: Path) -> None:
    """Pass jobs on. The pipe closes however the parent ends, and then this rank ends too."""
    try:
        while True:
            jobs.put(pickle.load(parent))
    finally:
        shutil.rmtree(folder, ignore_errors=True)
        os._exit(1)
