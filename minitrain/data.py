"""From text to batches. A token is a byte, so the vocabulary has 256 entries in any language."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

IGNORE = -100  # a target that counts for nothing: padding


class Batch(NamedTuple):
    """Sequences of tokens, and for each token the one that follows it."""

    inputs: Tensor  # (sequences, length)
    targets: Tensor  # (sequences, length)

    @property
    def tokens(self) -> int:
        """The number of targets that count."""
        return int((self.targets != IGNORE).sum())

    def split(self, size: int) -> list["Batch"]:
        """Cut into micro-batches of `size` sequences."""
        return list(map(Batch, self.inputs.split(size), self.targets.split(size)))

    def to(self, device: torch.device | str) -> "Batch":
        return type(self)(self.inputs.to(device), self.targets.to(device))


def encode(text: str) -> Tensor:
    """Return the UTF-8 bytes of `text`."""
    return torch.from_numpy(np.frombuffer(bytearray(text, "utf-8"), dtype=np.uint8))


def decode(tokens: Tensor) -> str:
    """Turn bytes back into text. A broken character becomes U+FFFD."""
    return bytes(tokens.tolist()).decode("utf-8", errors="replace")


def split_tokens(tokens: Tensor) -> tuple[Tensor, Tensor]:
    """Return the first nine tenths, to train on, and the last tenth, for validation."""
    cut = len(tokens) * 9 // 10
    return tokens[:cut], tokens[cut:]


def training_batch(tokens: Tensor, size: int, context: int, seed: int, step: int) -> Batch:
    """Draw `size` windows. They depend on `seed` and `step`, and on nothing that ran before."""
    starts = np.random.default_rng([seed, step]).integers(len(tokens) - context, size=size)
    # (size, context + 1). Without its last token a window is the inputs, and without its first the
    # targets.
    windows = tokens[torch.from_numpy(starts)[:, None] + torch.arange(context + 1)].long()
    return Batch(windows[:, :-1], windows[:, 1:])


def validation_batch(tokens: Tensor, context: int, limit: int = 131_072) -> Batch:
    """Cover `tokens` with windows, or space `limit` targets' worth of windows evenly over them."""
    targets = len(tokens) - 1
    count = math.ceil(min(targets, limit) / context)
    stride = max(context, targets // count)
    # (count, context + 1). The last window may run past the end, where it gets no targets.
    positions = stride * torch.arange(count)[:, None] + torch.arange(context + 1)
    windows = tokens[positions.clamp(max=targets)].long()
    within_limit = torch.arange(count * context).view(count, -1) < limit
    counted = (positions[:, 1:] <= targets) & within_limit
    return Batch(windows[:, :-1], windows[:, 1:].masked_fill(~counted, IGNORE))
