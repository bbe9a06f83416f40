"""A device's memory at the worst moment of a step, by kind.

The terms are those of `--max-memory`, which adds them up to an upper bound. This is a best guess.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from minitrain.measure.formulas import FP32, chunked_loss_bytes, decoding_bytes
from minitrain.measure.memory import KINDS
from minitrain.parallel.data_parallel import BUCKET_BYTES
from minitrain.pieces import PIECE
from minitrain.planner.job import Job, Mix
from minitrain.trainer.recomputation import gpt_options, selective, with_adapters
from minitrain.trainer.state_size import trained_parts


def peak_memory(job: Job, mix: Mix) -> dict[str, int]:
    """Add the fullest of the step's moments to what is there throughout."""
    state = _state(job, mix)
    # Gradients appear as backward goes, unless an earlier micro-batch has left them.
    all_there = mix.micro_batch < job.share or job.paper
    moments = []
    for done, activations, temporaries in _moments(job, mix):
        gradients = state["gradients"] * (1 if all_there else done)
        moments.append(
            {"gradients": gradients, "activations": activations, "temporaries": temporaries}
        )
    held = state | max(moments, key=lambda moment: sum(moment.values()))
    if mix.zero == 3:
        # The paper's table leaves these out, so under its accounting they stand apart.
        held["temporaries" if job.paper else "parameters"] += _gathered(job, mix)
    return {kind: round(held[kind] / job.tensor_parallel) for kind in KINDS}


def _state(job: Job, mix: Mix) -> dict[str, int]:
    state = job.census.held(mix.precision, mix.zero, job.replicas, job.paper)
    if mix.zero == 1 and mix.micro_batch == job.share and not job.paper:
        state["gradients"] //= job.replicas  # whole gradients are never kept
    return dict.fromkeys(state, 0) if job.offload else state


def _gathered(job: Job, mix: Mix) -> float:
    """Return the bytes of the root and two blocks, or of one if it comes from the disk."""
    blocks = 1 if job.offload else 2
    return job.stage.root * mix.dtype.itemsize + blocks * block_bytes(job, mix)


def block_bytes(job: Job, mix: Mix) -> float:
    """Return the size of one block's weights, as they are computed with or decoded from."""
    model, census = job.stage, job.census
    numbers = census.trained + census.frozen - model.root
    return (numbers * mix.dtype.itemsize + census.packed) / model.config.layers


class Saved(NamedTuple):
    """The bytes that one micro-batch saves for backward."""

    whole: int  # in a block, while its backward runs
    kept: int  # in a block, until then
    ends: int  # outside the blocks


def saved_bytes(job: Job, mix: Mix) -> Saved:
    step = replace(job.model.config, layers=1), mix.micro_batch, mix.dtype
    stages = gpt_options(*step, 0, bool(mix.loss_chunk), job.hardware.kernels)
    if job.lora:
        stages = with_adapters(stages, *step, job.lora, bool(mix.loss_chunk))
    (before,), block, (after,) = stages
    stored = {option.name: option.stored for option in block}
    kept = selective(block).stored if mix.recompute == "selective" else stored[mix.recompute]
    return Saved(stored["none"], kept, before.stored + after.stored)


def _moments(job: Job, mix: Mix) -> Iterator[tuple[float, float, float]]:
    """Yield the share of backward done, activations and temporaries, wherever the peak could be."""
    for done, activations, temporaries in _moments_of_backward(job, mix):
        yield done, activations, temporaries + _travelling(job, mix, done)

    trained = trained_parts(job.stage, job.census, job.lora)
    largest: float = trained.largest
    if mix.zero:
        largest = min(largest, max(trained.root, trained.block) / job.replicas)
    if job.offload or job.census.in_8_bits:  # these take a piece of a weight at a time
        largest = min(largest, PIECE)
    # Adam has one fp32 temporary of the size of a weight. Clipping has one piece of it in float64.
    update = max(FP32 * largest, 8 * min(largest, PIECE))
    yield 1, 0, update + (_travelling(job, mix, 1) if mix.zero else 0)


def _moments_of_backward(job: Job, mix: Mix) -> Iterator[tuple[float, float, float]]:
    model, config, size = job.stage, job.stage.config, mix.dtype.itemsize
    trained, tokens = trained_parts(model, job.census, job.lora), mix.micro_batch * config.context
    logits, matrix = tokens * config.vocab_size, model.hidden * config.width
    widened = FP32 if job.hardware.emulates_half and size < FP32 else 0

    whole, kept, ends = saved_bytes(job, mix)
    blocks = (config.layers - 1) * kept + (kept if mix.recompute == "full" else whole)
    # Under 1F1B, the first stage holds a micro-batch for each stage.
    others = (min(job.pipeline_parallel, job.share // mix.micro_batch) - 1) * blocks
    after_forward = others + blocks + ends
    if mix.loss_chunk:
        yield 0, after_forward, chunked_loss_bytes(config, tokens, mix.loss_chunk, size, widened)
    else:  # the loss's backward makes two tensors of the logits' size, and the head's a gradient
        yield 0, after_forward, 2 * logits * FP32
        yield 0, after_forward - logits * FP32, (logits + trained.head) * (size + widened)

    # A block's backward starts with the MLP's last product: its operands and its results.
    working = ((model.hidden + config.width) * tokens + trained.matrix) * (size + widened)
    if job.quantize:
        working = max(decoding_bytes(matrix), matrix * size + working)
    waiting = (trained.head + tokens * config.width) * size
    for before in (config.layers - 1, 0):
        done = (config.layers - 1 - before) * trained.block / job.census.trained
        yield done, others + before * kept + whole, waiting + working
    if job.offload and job.replicas > 1:  # a block's gradients replace its weights, and are packed
        yield 0, others + blocks - kept, waiting + trained.block * size * _out_and_in(job)

    # A tied embedding's gradient is the sum of two. Then the root's are packed and sent.
    yield 1 - trained.root / job.census.trained, 0, trained.head * max(3 * size, size + widened)
    yield 1, 0, trained.root * size * (1 + _out_and_in(job)) if mix.zero else 0


def _travelling(job: Job, mix: Mix, done: float) -> float:
    """Return the bytes that hold gradients on their way out and in."""
    trained, in_all = trained_parts(job.stage, job.census, job.lora), FP32 * job.census.trained
    if mix.zero:  # the pool keeps them
        return 0 if job.offload else trained.block * gradient_size(job, mix) * _out_and_in(job)
    # A bucket takes parameters until it is over full, and leaves once they all have gradients.
    bucket = min(BUCKET_BYTES + FP32 * (trained.largest if done == 1 else trained.matrix), in_all)
    is_leaving = job.replicas > 1 and done * in_all >= bucket
    return bucket * _out_and_in(job) if is_leaving else 0


def _out_and_in(job: Job) -> float:
    """All the chunks go into one buffer, and the other devices' versions of ours into another."""
    return 1 + (job.replicas - 1) / job.replicas


def gradient_size(job: Job, mix: Mix) -> int:
    """Return the bytes in which a gradient travels: fp32 once it has been added to anything."""
    added_up = mix.zero == 0 or (mix.zero == 1 and mix.micro_batch < job.share)
    return FP32 if added_up and not job.paper else mix.dtype.itemsize
