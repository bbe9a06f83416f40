"""Weights on the disk: safetensors files, which we read and write one tensor at a time.

`TensorFiles` knows the format. `Weights` finds a model's parameters in such files, where they may
have our names or those of `transformers`.
"""

import hashlib
import json
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from minitrain.common.pieces import memory_of, pieces
from minitrain.hub import gpt2

CHECKSUM = "minitrain_sha256"  # a key of the metadata
CODES = {torch.float64: "F64", torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16"}


def write_tensors(path: Path, tensors: dict[str, Tensor], **notes: str) -> None:
    path.touch()
    mode = path.stat().st_mode  # safetensors would make the file private, whatever the umask
    try:
        save_file(tensors, path, metadata={"format": "pt", **notes})
    except SafetensorError as error:
        raise OSError(f"{path.name}: {error}") from None
    path.chmod(mode)


def write_model(
    path: Path, like: Mapping[str, Tensor], groups: Iterable[dict[str, Tensor]], **notes: str
) -> None:
    """Write tensors with the names, shapes and types of `like`, which come a few at a time.

    safetensors' own writer needs them all in memory at once. The file holds its own checksum,
    since it has no manifest to travel with.
    """
    entries: dict[str, Any] = {}
    end = 0
    for name in sorted(like, key=lambda name: (-like[name].dtype.itemsize, name)):  # for alignment
        span = [end, end := end + like[name].nbytes]
        entry = {"dtype": CODES[like[name].dtype], "shape": like[name].shape, "data_offsets": span}
        entries[name] = entry

    def header(checksum: dict[str, str]) -> bytes:
        metadata = {"format": "pt", **notes, **checksum}
        return json.dumps({"__metadata__": metadata, **entries}, separators=(",", ":")).encode()

    length = 8 * math.ceil(len(header({CHECKSUM: "0" * 64})) / 8)
    with path.open("wb") as file:
        file.write(length.to_bytes(8, "little") + header({}).ljust(length))
        missing = set(like)
        for group in groups:
            while group:
                name, tensor = group.popitem()
                missing.remove(name)
                file.seek(8 + length + entries[name]["data_offsets"][0])
                tensor = tensor.to(like[name].dtype).reshape(like[name].shape).contiguous()
                file.write(memory_of(tensor))
                del tensor  # before the next group is made
        assert not missing, missing
        file.flush()
        checksum = _checksum(like, TensorFiles([path]).read, notes.get("step"))
        file.seek(8)
        file.write(header({CHECKSUM: checksum}))


class TensorFiles:
    """The tensors of some safetensors files, by name. A damaged file is a `ValueError`."""

    def __init__(self, paths: Iterable[Path]) -> None:
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.notes: dict[str, str] = {}
        self._places: dict[str, tuple[Path, int, torch.dtype]] = {}  # file, first byte and type
        for path in paths:
            try:
                self._add(path)
            except SafetensorError as error:
                raise ValueError(f"{path} is damaged ({error})") from None

    def read(self, name: str) -> Tensor:
        # Opening the file with safetensors would parse its whole header again for each tensor, and
        # leaving it open would keep all that had been read of it in this process's memory.
        path, start, dtype = self._places[name]
        size = math.prod(self.shapes[name]) * dtype.itemsize
        raw = np.fromfile(path, np.uint8, size, offset=start)
        return torch.from_numpy(raw).view(dtype).view(self.shapes[name])

    def read_into(self, name: str, tensor: Tensor) -> None:
        """Fill a tensor of the same shape. If it has the file's type, no second copy is made."""
        path, start, dtype = self._places[name]
        is_alike = (tensor.dtype, tensor.shape) == (dtype, self.shapes[name])
        if is_alike and tensor.is_cpu and tensor.is_contiguous():
            with path.open("rb") as file:
                file.seek(start)
                if file.readinto(memory_of(tensor)) == tensor.nbytes:
                    return
        tensor.copy_(self.read(name))

    def _add(self, path: Path) -> None:
        """A file is the length of its header, the header in JSON, and then the tensors' bytes."""
        with safe_open(path, "pt") as checked, path.open("rb") as file:
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            notes = header.pop("__metadata__", None) or {}
            # To learn torch's type for each of the format's, read the smallest tensor that has it.
            by_size = sorted(header, key=lambda name: -math.prod(header[name]["shape"]))
            examples = {header[name]["dtype"]: name for name in by_size}
            dtypes = {code: checked.get_tensor(name).dtype for code, name in examples.items()}
            for name, entry in header.items():
                start = file.tell() + entry["data_offsets"][0]
                self.shapes[name] = tuple(entry["shape"])
                self._places[name] = path, start, dtypes[entry["dtype"]]
        self.notes |= notes
        if CHECKSUM in notes and notes[CHECKSUM] != _checksum(header, self.read, notes.get("step")):
            raise ValueError(f"{path} is damaged (it does not match its checksum)")


def _checksum(names: Iterable[str], read: Callable[[str], Tensor], step: str | None) -> str:
    checksum = hashlib.sha256(json.dumps(step).encode())
    for name in sorted(names):
        tensor = read(name)
        checksum.update(json.dumps([name, str(tensor.dtype), tensor.shape]).encode())
        checksum.update(memory_of(tensor))
        del tensor  # before the next is read
    return checksum.hexdigest()


@dataclass(frozen=True)
class Weights:
    """A model's weights, still on the disk. `fill` reads one, and can be `Sharded`'s `init`."""

    files: TensorFiles
    prefix: str = ""  # it precedes our names, as "weight/" does in a checkpoint
    their_names: Mapping[str, str] = field(default_factory=dict)  # for files of transformers'
    is_gpt2: bool = False  # and so has its matrices transposed

    def stored_name(self, name: str) -> str:
        return self.their_names.get(name, self.prefix + name)

    def __contains__(self, name: str) -> bool:
        return self.stored_name(name) in self.files.shapes

    def read(self, name: str) -> Tensor:
        return self._transposed(name, self.files.read(self.stored_name(name)))

    @torch.no_grad()
    def fill(self, name: str, parameter: Tensor) -> None:
        self.files.read_into(self.stored_name(name), self._transposed(name, parameter))

    def first_misfit(self, parameters: Iterable[tuple[str, Tensor]]) -> str | None:
        """Describe one of these named parameters that the files do not have."""
        for name, parameter in parameters:
            stored, shape = self.stored_name(name), tuple(self._transposed(name, parameter).shape)
            if self.files.shapes.get(stored) != shape:
                return f"{stored} of shape {shape}"
        return None

    def checksum(self, names: Iterable[str]) -> str:
        """Return a SHA-256 of these weights' values in fp32, however the files store them."""
        checksum = hashlib.sha256()
        for name in names:
            flat = self.read(name).flatten()
            for piece in pieces(len(flat)):
                values = flat[piece].float()
                checksum.update(memory_of(values))
            del flat, values  # before the next is read
        return checksum.hexdigest()

    def _transposed(self, name: str, tensor: Tensor) -> Tensor:
        return gpt2.transposed(name, tensor) if self.is_gpt2 else tensor
