"""The training loop. Every rank runs it, and rank 0 keeps the records."""

import math
import time
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict
from typing import NamedTuple

import torch

from minitrain.inputs.dataset import Corpus
from minitrain.parallel.collectives import from_every_rank
from minitrain.parallel.group import rank_and_count
from minitrain.parallel.materialise import Init
from minitrain.terminal import say
from minitrain.trainer.allocator import tune_allocator
from minitrain.trainer.checkpoint import Checkpoint
from minitrain.trainer.config import TrainConfig
from minitrain.trainer.dashboard import dashboard
from minitrain.trainer.learner import Learner
from minitrain.trainer.progress import Progress
from minitrain.trainer.records import Records
from minitrain.trainer.speed import Stopwatch
from minitrain.trainer.state import numbers_of, restore, tensors_of
from minitrain.trainer.stop import StopRequest

QUICK_EVALUATION, FULL_EVALUATION = 8192, 131_072  # tokens: along the way, and at either end
INTERVAL = 600  # seconds after which a checkpoint or a validation is due, however few the steps


class Ending(NamedTuple):
    """All ranks see the same loss, overflows and signals, so they all end at the same step."""

    step: int
    divergence: str | None = None
    signal: int = 0


class Chore:
    """A checkpoint or a validation. It is due `every` so many steps, and by the clock as well."""

    def __init__(self, every: int) -> None:
        self.every, self.deadline = every, time.monotonic() + INTERVAL

    def is_due(self, step: int) -> bool:
        """Every rank must call, since no two have the same clock."""
        if not self.every or step % self.every == 0:
            return bool(self.every)
        is_late = torch.tensor(time.monotonic() >= self.deadline)
        if rank_and_count()[1] > 1:
            is_late = from_every_rank(is_late.long(), "looking at their clocks").any()
        return bool(is_late)

    @contextmanager
    def doing(self) -> Iterator[None]:
        """The clock never gives it more than a tenth of the run's time."""
        started = time.monotonic()
        yield
        ended = time.monotonic()
        self.deadline = ended + max(INTERVAL, 9 * (ended - started))


class _AskedToStop(Exception):
    """It ends a validation early."""


def train(
    config: TrainConfig,
    corpus: Corpus,
    init: Init | None,
    checkpoint: Checkpoint | None,
    stop: StopRequest,
    records: Records | None,
) -> Ending:
    """Train, and fill `records`, which only rank 0 is given."""
    torch.set_num_threads(config.threads)
    tune_allocator(config)
    learner, done = Learner(config, init, checkpoint.weights.fill if checkpoint else None), 0
    if checkpoint:
        restore(learner, checkpoint)
        done = checkpoint.step

    def check_for_stop() -> None:
        if stop.agreed():
            raise _AskedToStop

    def validate(tokens: int) -> float | None:
        """Return None if there is nothing to validate on, or if a signal has come."""
        if corpus.validation:
            batch = corpus.validation.validation_batch(config.context, tokens)
            with suppress(_AskedToStop):
                return learner.evaluate(batch, check_for_stop)
        return None

    def spot_check() -> float:
        """A step's loss is from before its update, which may have ruined the weights."""
        data = corpus.validation or corpus.training
        return learner.evaluate(data.validation_batch(config.context, config.context))

    if records and config.init_from and corpus.validation and not done:
        with stop.printing():
            say("Validating the model as it came, which can take a few minutes")
    before = None if done else validate(FULL_EVALUATION)
    if not done and (signal := stop.agreed()):
        return Ending(0, signal=signal)

    saving, validating = Chore(config.save_every), Chore(config.eval_every)
    with ExitStack() as stack:
        if records:
            progress = stack.enter_context(Progress(config.steps, done))
            board = records.run.dashboard_folder if config.tensorboard else None
            show = stack.enter_context(dashboard(board, done))
        for step in range(done + 1, config.steps + 1):
            watch = Stopwatch(config)
            batch = corpus.training.training_batch(
                config.batch_size, config.context, config.seed, step
            )
            try:
                figures = learner.step(batch, step) | watch.figures(batch)
            except FloatingPointError:
                return Ending(step, "gradients overflow even at the lowest loss scale")
            if step == 1 and before is not None:
                figures["val_loss_before"] = before
            if step < config.steps and validating.is_due(step):
                with validating.doing():
                    if (val_loss := validate(QUICK_EVALUATION)) is not None:
                        figures["val_loss"] = val_loss

            if records:
                records.log(figures)
                show(figures)
                with stop.printing():
                    progress.update(figures)
            if not math.isfinite(loss := figures["loss"] + figures.get("val_loss", 0.0)):
                return Ending(step, f"the loss is {loss}")

            signal = stop.agreed()
            if signal or step == config.steps or saving.is_due(step):
                if not math.isfinite(loss := spot_check()):
                    return Ending(step, f"the loss after it is {loss}")
                with saving.doing():
                    save(learner, corpus, step, records)
            if signal:
                return Ending(step, signal=signal)

        val_loss = validate(FULL_EVALUATION)
        if val_loss is None and (signal := stop.agreed()):
            return Ending(config.steps, signal=signal)
        if records and val_loss is not None:
            show({"step": config.steps, "val_loss": val_loss})

    if val_loss is not None and not math.isfinite(val_loss):
        return Ending(config.steps, f"the validation loss is {val_loss}")
    weights = learner.placement.unsharded()
    if records:
        records.finish(val_loss, weights)
    deque(weights, maxlen=0)  # every rank takes part in putting them together
    return Ending(config.steps)


def save(learner: Learner, corpus: Corpus, step: int, records: Records | None) -> None:
    """All ranks put the state together a block at a time, and rank 0 writes each as it comes."""
    if records:
        facts = {"model": asdict(learner.config.model), "corpus": corpus.checksum}
        facts |= {"method": learner.config.method} if learner.config.method else {}
        records.save_checkpoint(step, tensors_of(learner), facts | numbers_of(learner))
    else:
        deque(tensors_of(learner), maxlen=0)
