"""The most bytes of tensors that one rank holds, in each part of a run.

A promise rests on these figures, so they are upper bounds. The planner's are best guesses.
"""

from collections.abc import Iterator
from dataclasses import replace

import torch

from minitrain.cost.architectures import sizes_of
from minitrain.measure.formulas import FP32, chunked_loss_bytes, decoding_bytes
from minitrain.measure.kernels import attention_bytes, cuda_has
from minitrain.parallel.data_parallel import BUCKET_BYTES
from minitrain.pieces import GPU_BATCH, PIECE
from minitrain.precision.native import has_fast_matmul
from minitrain.trainer.config import TrainConfig
from minitrain.trainer.state_size import census_of, held_bytes, trained_parts

SAMPLE = 500  # the most tokens that the closing sample writes
TABLES = 4_000_000  # bytes: those that find the nearest code, and the making of them
SCALARS = 4000  # bytes: losses, norms and the like


class TensorPeak:
    """Each public method returns bytes. `root`, `block`, `head` and `matrix` count weights."""

    def __init__(self, config: TrainConfig) -> None:
        self.config, self.model = config, config.model
        sizes = sizes_of(self.model)
        self.root, self.block, self.head = sizes.root, sizes.block, sizes.head
        self.wide = max(sizes.hidden, self.model.width)  # a block's longest vector
        self.matrix = min(self.wide * self.model.width, self.block)  # and its largest weight
        self.largest = max(self.head, self.matrix, self.root - 2 * self.head)
        self.tokens, self.size = config.micro_batch * config.length, config.dtype.itemsize
        self.stage = 3 if config.offload else config.zero
        self.accumulating = config.micro_batch * config.nproc < config.batch_size

        # A CPU does some of its half arithmetic on fp32 copies, and without the hardware, all.
        self.widened = FP32 if config.device == "cpu" and self.size < FP32 else 0
        self.emulated = 0 if has_fast_matmul(config.dtype) else self.widened

        self.census, state = census_of(config), held_bytes(config, self.stage)
        self.state = 0 if config.offload else state["parameters"] + state["optimizer state"]
        self.gradients = self._gradient_bytes() * self.census.trained
        self.trained = trained_parts(sizes, self.census, config.lora)
        self.decoding = decoding_bytes(self.matrix) if config.quantize else 0

    def training(self) -> int:
        return max(self.loading(), self.step(), self.saving())

    def loading(self) -> int:
        """A unit is read, laid out flat and cut into shards. Moments come a tensor at a time."""
        unit = max(self.root, self.block) * (2 * FP32 + self.size % FP32) if self.stage else 0
        reading = FP32 * self.largest
        if self.config.quantize:
            reading = max(reading, 2 * FP32 * self.matrix + 6 * FP32 * min(self.matrix, PIECE))
        return self.state + self._buffers() + unit + reading

    def saving(self) -> int:
        """A unit is gathered and copied out, while the one before it is still there."""
        units = 2 * max(self.root, self.block) + self.block if self.stage else 0
        return self.state + self._buffers() + FP32 * (units or self.largest)

    def step(self) -> int:
        return self.state + self._buffers() + round(max(self._moments())) + SCALARS

    def sampling(self) -> int:
        """The closing sample is in fp32. It reads one sequence, and caches its keys and values."""
        model = self.model
        weights = self.root + self.block if self.config.offload else model.parameter_count
        if self.config.quantize:
            weights = self.census.frozen_bytes(torch.float32) // FP32 + 3 * self.matrix
        weights += self.census.trained + 4 * self.matrix if self.config.lora else 0  # to merge
        tokens = min(model.context, self.config.length + SAMPLE)
        per_token = 2 * model.layers * model.width + 4 * self.wide + 4 * model.width
        return FP32 * (weights + max(self.largest, tokens * per_token + 8 * model.vocab_size))

    def _moments(self) -> Iterator[float]:
        """Yield what comes on top of the state, wherever in a step the peak could be."""
        config, size, trained = self.config, self.size, self.trained
        head = trained.head * size
        gathered = self.root * size if self.stage == 3 else 0
        if config.offload:
            gathered += self.block * size

        # Backward starts at the loss, and frees each block's activations as it makes gradients.
        *earlier, loss = config.plan.options
        stored = sum(option.stored for option in earlier)
        yield gathered + self._gradients_after(0) + stored + loss.working + self._in_the_loss()
        for done, option in enumerate(reversed(earlier[1:])):
            stored -= option.stored
            gradients = self._gradients_after(done * trained.block) + trained.block * size + head
            yield gathered + gradients + stored + option.working + self._in_a_block()

        # The head's gradient waits for the embedding's, and if they are tied, the two are added.
        of_blocks = self._gradients_after(self.model.layers * trained.block) + stored
        vectors = 2 * self.tokens * self.model.width * (size + self.widened)
        embedding = trained.root * size + max(2 * head, head + trained.head * self.widened)
        yield gathered + of_blocks + vectors + embedding
        yield self.gradients + stored + self._delivering(trained.root, trained.largest)

        # AdamW makes one temporary. On the disk it has a piece of the weight and each moment too.
        yield self.gradients + stored + self._stepping(trained.largest)

    def _gradient_bytes(self) -> float:
        """Return what a finished gradient leaves in memory, per parameter."""
        config = self.config
        is_replica = self.stage == 0 and config.nproc > 1  # it steps only when backward has ended
        if config.offload or (config.step_in_backward and not is_replica):
            return 0
        is_whole = self.stage == 0 or (self.stage == 1 and self.accumulating)
        return config.trained_dtype.itemsize / (1 if is_whole else config.nproc)

    def _gradients_after(self, done: int) -> float:
        """An earlier micro-batch has left them all, or else only those of `done` weights exist."""
        return self.gradients if self.accumulating else self._gradient_bytes() * done

    def _in_the_loss(self) -> int:
        if chunk := self.config.loss_chunk:
            # Only CUDA multiplies half matrices into fp32. Elsewhere the loss widens them first.
            widens = self.size < FP32 and not cuda_has(self.config.dtype, self.config.kernels)
            widened = FP32 if widens else 0
            return chunked_loss_bytes(self.model, self.tokens, chunk, self.size, widened)
        vectors = self.tokens * self.model.width * (self.size + self.widened)
        # The log-probabilities are saved. Their gradient and the logits' come on top, and when two
        # of the three have gone, the head's gradient.
        logits = self.tokens * self.model.vocab_size
        head = (logits + self.head) * (self.size + self.emulated) - logits * FP32
        return max(2 * logits * FP32, head + vectors)

    def _in_a_block(self) -> float:
        """The gradients of a layer's input and output, and then those of the block on their way."""
        config, model = self.config, self.model
        vectors = self.tokens * (2 * self.wide + 2 * model.width) * (self.size + self.emulated)
        vectors = max(vectors, 8 * self.tokens * model.width * self.widened)  # in attention
        vectors += self._in_unfused_attention()
        if config.lora:  # a layer's result, the adapter's before and after its scale, and the sum
            vectors += 2 * self.tokens * self.wide * self.size
        computing = vectors + self.matrix * self.emulated + self.decoding
        _, block, _, matrix, _ = self.trained
        return max(computing, self._delivering(block, matrix) - block * self.size)

    def _in_unfused_attention(self) -> int:
        """The gradients of attention's weights and of its scores, beside the saved weights."""
        config, model = self.config, replace(self.model, context=self.config.length)
        if attention_bytes(model, config.micro_batch, config.dtype, config.kernels).result:
            return 0
        # With dropout, the second takes the place of a saved tensor that has been freed by then.
        return (1 if config.dropout else 2) * self.tokens * model.heads * config.length * FP32

    def _delivering(self, unit: int, largest: int) -> float:
        """Return the bytes that take a unit's gradients to the optimizer, themselves included."""
        config, gradients = self.config, float(unit * self.size)
        if self.stage and (config.nproc > 1 or not config.offload):
            gradients += self._packed(unit) + FP32 * unit / config.nproc
        elif config.offload:
            gradients += FP32 * (unit if config.step_in_backward else 2 * min(largest, PIECE))
        else:
            gradients += self._packed(largest) if config.nproc > 1 else largest * self.widened
        return gradients + (self._stepping(largest) if config.step_in_backward else 0)

    def _stepping(self, largest: int) -> int:
        piece = min(largest, PIECE)
        if not self.config.has_plain_adamw:  # these optimizers work on a piece at a time
            return 12 * FP32 * piece
        one_at_a_time = self.config.offload or self.config.step_in_backward
        if self.config.device.startswith("cuda") and not one_at_a_time:
            return FP32 * max(largest, min(self.census.trained, GPU_BATCH))
        return FP32 * (7 * piece if self.config.offload else max(largest, 2 * piece))

    def _packed(self, count: int) -> float:
        """Gradients go out in one buffer, and the other ranks' come into another."""
        added_up = self.stage == 0 or (self.stage == 1 and self.accumulating)
        return count * (FP32 if added_up else self.size) * (2 - 1 / self.config.nproc)

    def _buffers(self) -> int:
        """Return what is always set aside."""
        has_codes = self.config.quantize or self.config.optimizer == "adamw8bit"
        return self._transfer_buffers() + (TABLES if has_codes else 0)

    def _transfer_buffers(self) -> int:
        if self.config.offload:
            return FP32 * PIECE  # for reading ahead
        if self.stage:
            gathered = 2 * self.block * self.size if self.stage == 3 else 0
            return gathered + round(self._packed(self.block))
        bucket = min(BUCKET_BYTES // FP32 + self.matrix, self.census.trained)
        return round(self._packed(bucket)) if self.config.nproc > 1 else 0
