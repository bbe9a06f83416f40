"""The loss of a batch, computed one micro-batch at a time: gradient accumulation.

The model maps inputs (sequences, length) to logits (sequences, length, vocab_size). A token's loss
is the cross-entropy between its logits and its target, and a batch's is the mean over its targets.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from minitrain.data import IGNORE, Batch


def loss_share(model: nn.Module, micro_batch: Batch, batch_tokens: int) -> Tensor:
    """Return this micro-batch's share of the mean loss of a batch that has `batch_tokens` targets.

    The shares add up to the batch's loss, and so do their gradients, however it was cut.
    """
    if batch_tokens == 0:
        raise ValueError("the batch has no mean loss, because all of its targets are padding")
    logits = model(micro_batch.inputs).flatten(0, 1)
    # A sum over thousands of tokens is too large and too fine for half precision.
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    targets = micro_batch.targets.flatten()
    return F.cross_entropy(logits, targets, ignore_index=IGNORE, reduction="sum") / batch_tokens


def accumulate_gradients(model: nn.Module, batch: Batch, micro_batch_size: int) -> float:
    """Add the gradient of the batch's mean loss to each `.grad`, and return that loss."""
    loss, tokens = 0.0, batch.tokens
    for micro_batch in batch.split(micro_batch_size):
        share = loss_share(model, micro_batch, tokens)
        share.backward()  # frees this micro-batch's activations before the next one makes its own
        loss += share.item()
    return loss


def evaluate(model: nn.Module, batch: Batch, micro_batch_size: int) -> float:
    """Return the batch's mean loss, with dropout off."""
    tokens = batch.tokens
    with evaluating(model):
        return sum(loss_share(model, m, tokens).item() for m in batch.split(micro_batch_size))


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Turn dropout and gradients off for a while."""
    was_training = model.training
    try:
        model.eval()
        with torch.no_grad():
            yield
    finally:
        model.train(was_training)
