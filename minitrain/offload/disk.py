"""Tensors that live in files.

The files have no names. The system frees such a file when the process that opened it ends, however
it ends. So a crash leaves nothing behind, and runs that share a folder cannot meet.
"""

import tempfile
import threading
import weakref
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import torch
from torch import Tensor

from minitrain.common.pieces import PIECE, memory_of, pieces


class File:
    """Room for tensors, laid end to end."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.folder, self.size = folder, 0
        self.bytes_read = self.bytes_written = 0
        self._file = tempfile.TemporaryFile(dir=folder, buffering=0)  # noqa: SIM115
        self._lock = threading.Lock()  # the file has one position, and reading ahead moves it too
        weakref.finalize(self, self._file.close)

    def read(self, offset: int, tensor: Tensor) -> None:
        with self._at(offset) as file:
            left = memory_of(tensor)
            while left:  # the system may move fewer bytes than it is asked to
                if not (count := file.readinto(left)):  # type: ignore[attr-defined]
                    raise OSError("the file has been cut short")
                left = left[count:]
            self.bytes_read += tensor.nbytes

    def write(self, offset: int, tensor: Tensor) -> None:
        with self._at(offset) as file:
            left = memory_of(tensor)
            while left:
                left = left[file.write(left) :]
            self.bytes_written += tensor.nbytes

    @contextmanager
    def _at(self, offset: int) -> Iterator[IO[bytes]]:
        try:
            with self._lock:
                self._file.seek(offset)
                yield self._file
        except OSError as error:
            raise OSError(error.errno, f"{error.strerror or error} in {self.folder}") from None


class OnDisk:
    """A tensor in a file. Index it as if it were flat: `x[a:b]` reads, and `x[a:b] = y` writes."""

    is_sparse = False

    def __init__(self, file: File, like: Tensor) -> None:
        self.file, self.offset = file, file.size
        file.size += like.nbytes
        self.shape, self.dtype = like.shape, like.dtype
        # It has no `device`. torch's clipping asks for that first, and gets `__getattr__`'s error.
        self.read_to = like.device
        self.factors: list[Tensor | float] = []  # see `mul_`
        self.writes = 0

    def __getitem__(self, piece: slice) -> Tensor:
        start, stop, _ = piece.indices(self.numel())
        values = torch.empty(stop - start, dtype=self.dtype, device="cpu")
        self.file.read(self.offset + start * self.dtype.itemsize, values)
        values = values.to(self.read_to)
        for factor in self.factors:
            values.mul_(factor)
        return values

    def __setitem__(self, piece: slice, values: Tensor) -> None:
        values = values.detach().to("cpu", self.dtype).contiguous()
        self.file.write(self.offset + (piece.start or 0) * self.dtype.itemsize, values)
        self.writes += 1

    def read(self) -> Tensor:
        """Return all of it, in its own shape."""
        return self[:].view(self.shape)

    def read_into(self, tensor: Tensor) -> None:
        """Fill a contiguous tensor, of any type and on any device."""
        if tensor.is_cpu and tensor.dtype == self.dtype and not self.factors:
            self.file.read(self.offset, tensor)
        else:
            for piece in pieces(self.numel()):
                tensor.view(-1)[piece] = self[piece]

    # The rest is what clipping, a loss scaler and `zero_grad` ask of a gradient.

    def mul_(self, factor: Tensor | float) -> "OnDisk":
        """Multiply each piece when it is next read, which saves writing the whole tensor again."""
        self.factors.append(factor)
        return self

    def flatten(self) -> "OnDisk":
        return self

    def numel(self) -> int:
        return self.shape.numel()

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(
            f"a tensor on the disk has no {name}: read() it first. For gradients, use "
            "minitrain's clip_grad_norm_ and LossScaler, and zero_grad() with set_to_none"
        )

    def __reduce__(self) -> Any:
        """A copy or a pickle, as of an optimizer's `state_dict`, is an ordinary tensor."""
        return self.read().__reduce_ex__(2)


class ReadAhead:
    """Read tensors in the background and keep nothing, so that the system has them in its cache.

    That takes none of this process's memory, and the system can drop them if it runs short.
    """

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "read-ahead")
        self._latest: Future[None] = Future()
        self._scrap = torch.empty(4 * PIECE, dtype=torch.uint8, device="cpu")

    def start(self, tensors: list[OnDisk]) -> None:
        self._latest.cancel()  # if it has not even begun, it is too late to be of use
        self._latest = self._thread.submit(self._read, tensors)

    def _read(self, tensors: list[OnDisk]) -> None:
        for tensor in tensors:
            size = tensor.numel() * tensor.dtype.itemsize
            for start in range(0, size, len(self._scrap)):
                tensor.file.read(tensor.offset + start, self._scrap[: size - start])
