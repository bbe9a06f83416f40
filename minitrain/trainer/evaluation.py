"""`minitrain eval`: a trained model's loss on the whole of a file."""

import math
from typing import Any

from tqdm import tqdm

from minitrain.errors import UserError
from minitrain.inputs.dataset import DataFile, Reading, context_for
from minitrain.inputs.tokens import Examples
from minitrain.loss import evaluating
from minitrain.trainer.chunked import end_in_the_loss
from minitrain.trainer.config import TOKENS_AT_ONCE
from minitrain.trainer.machine import find_device
from minitrain.trainer.pretrained import Pretrained

# The defaults of --context, unless the model's own is shorter, or an example is longer. They do not
# depend on how it was trained, so that a run and the model that it started from are measured alike.
TEXT_CONTEXT, EXAMPLE_CONTEXT = 1024, 8192
BATCH = 16  # sequences
CHUNK = 128  # tokens whose logits exist at once


def evaluate_file(
    source: Pretrained, path: str, reading: Reading, context: int | None, device: str | None
) -> tuple[dict[str, Any], list[str]]:
    """Return the figures, and notes on how the file was read. The model computes in fp32."""
    most = source.config.context
    if context is not None and not 1 <= context <= most:
        raise UserError(f"--context is {context}: use from 1 to {most}, the most for this model")
    device = find_device(device)
    file = DataFile("--data", path, reading, source.chat_format())
    file.tokenize(whole=True)
    usual = min(most, EXAMPLE_CONTEXT if file.has_examples else TEXT_CONTEXT)
    context = context or context_for([file], usual, most)
    data = file.fitted(context)
    model, total, tokens = source.model_for_inference(device), 0.0, 0
    end_in_the_loss(model, CHUNK)
    steps = math.ceil(data.steps_per_epoch(BATCH, context))
    for batch in tqdm(data.all_batches(BATCH, context), total=steps, leave=False, disable=None):
        micro_batch = max(1, TOKENS_AT_ONCE // batch.inputs.shape[1])
        with evaluating(model):
            total += sum(model(*each).item() for each in batch.to(device).split(micro_batch))
        tokens += batch.tokens
    if not math.isfinite(total):
        raise UserError(f"the loss is {total}, so {source.source} has diverged: use a lower --lr")

    figures: dict[str, Any] = {"loss": total / tokens, "tokens": tokens, "context": context}
    if isinstance(data, Examples):
        figures |= {
            "examples": len(data),
            "cut": len(file.tally.cut),
            "dropped": file.tally.dropped,
        }
    return figures | {"lost_characters": file.lost.total()}, file.notes
