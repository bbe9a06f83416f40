"""Running text as a file of tokens, which the ranks read as they need it."""

import hashlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from minitrain.chat import PaddedBatch
from minitrain.data import Batch, split_tokens, training_batch, validation_batch
from minitrain.files import ScratchFile
from minitrain.hub.tokenizer import Tokenizer

SAMPLE = 1024  # tokens of one text that are looked for in another
SEARCHED = 1 << 24  # bytes at once


@dataclass(frozen=True)
class Stream:
    """Some of a file's tokens. `Examples` has the same methods."""

    file: ScratchFile
    dtype: torch.dtype
    unit: str
    checksum: str  # of the whole file
    start: int
    end: int

    def __len__(self) -> int:
        return self.end - self.start

    def __str__(self) -> str:
        return f"{len(self):,} {self.unit}"

    def open(self) -> Tensor:
        """Map the tokens. The pages that are read take memory for as long as the tensor lives."""
        return torch.frombuffer(self.file.map(), dtype=self.dtype)[self.start : self.end]

    def split(self) -> tuple["Stream", "Stream"]:
        cut = self.start + len(split_tokens(self.open())[0])
        return replace(self, end=cut), replace(self, start=cut)

    def includes(self, other: "Stream") -> bool:
        """Tell whether this file has the beginning, the middle and the end of `other` in it."""
        inner = other.open()[8:-8]  # where a text was cut out, it splits into other tokens
        if len(inner) < 64:  # so few could be there by chance
            return self.checksum == other.checksum
        parts = inner[:SAMPLE], inner[len(inner) // 2 :][:SAMPLE], inner[-SAMPLE:]
        starts = range(0, len(self.file.map()), SEARCHED)
        return all(
            any(sample in self.file.map()[i : i + SEARCHED + len(sample)] for i in starts)
            for sample in (part.numpy().tobytes() for part in parts)
        )

    def steps_per_epoch(self, size: int, context: int) -> float:
        """Windows are drawn at random, so an epoch is just as many tokens as there are."""
        return len(self) / (size * context)

    def training_batch(self, size: int, context: int, seed: int, step: int) -> Batch:
        return training_batch(self.open(), size, context, seed, step)

    def validation_batch(self, context: int, limit: int) -> Batch:
        return validation_batch(self.open(), context, limit)

    def all_batches(self, size: int, context: int) -> Iterator[Batch]:
        """Make each token but the first a target once."""
        for start in range(0, len(self) - 1, stride := size * context):
            tokens = self.open()[start : start + stride + 1]
            yield PaddedBatch(*validation_batch(tokens, context, stride))


def write_stream(pieces: Iterable[str], tokenizer: Tokenizer, first: list[int]) -> Stream:
    """Tokenize a text into a new file, after the tokens `first`."""
    checksum, length, file = hashlib.sha256(), 0, ScratchFile()
    with file.writing() as output:
        for tokens in chain([np.array(first, np.int32)], tokenizer.encode(pieces)):
            output.write(tokens.data)
            checksum.update(tokens.data)
            length += len(tokens)
    return Stream(file, tokenizer.dtype, tokenizer.unit, checksum.hexdigest(), 0, length)
