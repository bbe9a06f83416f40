"""From `--data` to a file of tokens, which the ranks read as they need it."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from minitrain.corpus import read_pieces, standard_library
from minitrain.data import split_tokens
from minitrain.errors import UserError
from minitrain.hub.tokenizer import Tokenizer
from minitrain.trainer.config import TrainConfig


@dataclass(frozen=True)
class Corpus:
    path: Path
    dtype: torch.dtype
    length: int
    checksum: str

    def open(self) -> tuple[Tensor, Tensor]:
        """Map the training and validation tokens. Only the pages that are read take memory.

        They take it for as long as the tensors live, so open the corpus anew for each batch.
        """
        tokens = torch.from_file(str(self.path), shared=False, size=self.length, dtype=self.dtype)
        return split_tokens(tokens)


def tokenize(config: TrainConfig, tokenizer: Tokenizer, scratch: Path) -> Corpus:
    """Write the tokens into the folder `scratch`, or raise `UserError`."""
    source, path, checksum, length = source_name(config), scratch / "tokens", hashlib.sha256(), 0
    if config.data == "":
        raise UserError("--data is empty: give it a text file, or a folder of them")
    pieces = [standard_library()] if config.data is None else read_pieces(config.data)
    try:
        with path.open("wb") as file:
            for tokens in tokenizer.encode(pieces):
                file.write(tokens.data)
                checksum.update(tokens.data)
                length += len(tokens)
    except OSError as error:
        if error.filename is None:
            raise UserError(
                f"cannot copy {source} to {scratch.parent} ({error.strerror}): "
                "make room there, or set TMPDIR to another folder"
            ) from None
        raise UserError(
            f"cannot read {error.filename} ({error.strerror}): "
            "give --data a text file, or a folder of them"
        ) from None
    except ValueError as error:
        raise UserError(str(error)) from None

    if length == 0:
        raise UserError(f"{source} is empty: give --data a file with text in it")
    corpus = Corpus(path, tokenizer.dtype, length, checksum.hexdigest())
    if min(map(len, corpus.open())) <= config.context:
        raise UserError(
            f"{source} is too short, with {length:,} {tokenizer.unit}: give --data at least "
            f"{10 * config.context + 1:,}, or use a smaller --context"
        )
    return corpus


def source_name(config: TrainConfig) -> str:
    return "Python's standard library" if config.data is None else config.data
