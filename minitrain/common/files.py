"""Writing files so that a crash leaves the old or the new, or nothing at all."""

import mmap
import os
import tempfile
import time
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from shutil import rmtree
from typing import Any, BinaryIO

PAUSES = [0.1, 0.2, 0.5, 1, 2, 4] if os.name == "nt" else []  # seconds


@contextmanager
def atomically(path: Path) -> Iterator[Path]:
    """Yield a place to write a file or a folder. It takes `path`'s name only if the block ends."""
    draft = path.with_name(f".{path.name}.partial")
    remove(draft)
    try:
        yield draft
        for written in [*draft.iterdir(), draft] if draft.is_dir() else [draft]:
            flush(written)  # or after a power cut the new name might be there, and the data not
        rename(draft, path)
        flush(path.parent)
    finally:
        remove(draft)


@contextmanager
def emptied_on_failure(folder: Path) -> Iterator[None]:
    """Fill a folder that was empty. If the block fails, the same command can use it again."""
    folder.mkdir(parents=True, exist_ok=True)
    try:
        yield
    except BaseException:
        for written in folder.iterdir():
            with suppress(OSError):
                remove(written)
        raise


def rename(old: Path, new: Path) -> Path:
    """Windows refuses while another program has the file open, as a virus scanner briefly does."""
    for pause in PAUSES:
        with suppress(PermissionError):
            return old.replace(new)
        time.sleep(pause)
    return old.replace(new)


def flush(path: Path) -> None:
    """Wait until a file, or a folder's list of names, is on the disk."""
    if os.name == "nt" and path.is_dir():
        return
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def remove(path: Path) -> None:
    if path.is_dir():
        rmtree(path)
    else:
        path.unlink(missing_ok=True)


def is_vacant(path: Path) -> bool:
    """Tell whether `path` can become a new folder. A draft that a crash has left does not count."""
    return not path.exists() or (
        path.is_dir() and all(each.match(".*.partial") for each in path.iterdir())
    )


def write_text(path: Path, text: str) -> None:
    with atomically(path) as draft:
        draft.write_bytes(text.encode())


class ScratchFile:
    """A temporary file with no name, so nothing can delete it early, and a kill leaves nothing.

    It can be pickled for a process that this one starts later, which then shares it.
    """

    def __init__(self, content: bytes = b"") -> None:
        file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115 (it lives as long as we do)
        weakref.finalize(self, file.close)
        self._descriptor = file.fileno()
        os.set_inheritable(self._descriptor, True)
        # Windows does give it a name, and deletes it when the last process has closed it.
        self._way_in = file.name if os.name == "nt" else f"/proc/{os.getpid()}/fd/{file.fileno()}"
        with self.writing() as output:
            output.write(content)

    @contextmanager
    def writing(self) -> Iterator[BinaryIO]:
        """Replace all that it holds."""
        with open(self._descriptor, "wb", closefd=False) as output:
            output.truncate(output.seek(0))
            yield output

    def map(self) -> mmap.mmap:
        """Return its bytes. Those that are read take memory for as long as the result lives."""
        return mmap.mmap(self._descriptor, 0)

    def read(self, start: int = 0) -> bytes:
        return self.map()[start:] if os.fstat(self._descriptor).st_size > start else b""

    def fileno(self) -> int:
        return self._descriptor

    def __getstate__(self) -> tuple[Any, ...]:
        return self._descriptor, self._way_in, os.fstat(self._descriptor)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        descriptor, self._way_in, identity = state
        try:
            is_inherited = os.path.samestat(os.fstat(descriptor), identity)
        except OSError:
            is_inherited = False
        if is_inherited:
            self._descriptor = os.dup(descriptor)
        else:  # on Windows, or in a process from the fork server
            self._descriptor = os.open(self._way_in, os.O_RDWR | getattr(os, "O_TEMPORARY", 0))
        weakref.finalize(self, os.close, self._descriptor)
