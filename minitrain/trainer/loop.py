"""The training loop: start the ranks, and on each take the steps, validate and save.

Every rank runs the same loop. Only rank 0 is given a `RunWriter`, so only it writes and prints.
"""

import math
import os
import signal
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import closing, contextmanager, nullcontext, suppress
from dataclasses import asdict
from time import monotonic, perf_counter
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from minitrain.common.files import ScratchFile
from minitrain.common.terminal import CLOSED_PIPE, say
from minitrain.errors import RankError, UserError
from minitrain.inputs.dataset import Corpus
from minitrain.parallel.collectives import from_every_rank, join_group, rank_and_count
from minitrain.parallel.full_state import Init
from minitrain.ranks.launch import launch
from minitrain.trainer.allocator import tune_allocator
from minitrain.trainer.checkpoint import Checkpoint
from minitrain.trainer.config import TrainConfig
from minitrain.trainer.learner import Learner
from minitrain.trainer.log import Log, step_costs
from minitrain.trainer.machine import TIMEOUT, torchrun_ranks
from minitrain.trainer.run_folder import RunWriter
from minitrain.trainer.start import Start

QUICK_EVALUATION, FULL_EVALUATION = 8192, 131_072  # tokens: along the way, and at either end
INTERVAL = 600  # seconds after which a checkpoint or a validation is due, however few the steps

# The signals that end a process, come from outside it, and can be caught. No system has them all.
NAMES = {"INT", "TERM", "HUP", "QUIT", "BREAK", "USR1", "USR2", "XCPU", "ALRM", "PWR"}
SIGNALS = [number for number in signal.Signals if number.name.removeprefix("SIG") in NAMES]
ANSWER = b"minitrain: stopping as soon as the run is saved. Ctrl-C twice stops it at once\n"


class Ending(NamedTuple):
    """How a run ended. All ranks see the same loss and signals, so they end at the same step."""

    step: int
    divergence: str | None = None  # what showed that training had diverged
    signal: int = 0  # the one that stopped it


def train_on_ranks(start: Start, stop: "StopRequest", writer: RunWriter | None) -> Ending:
    """Run `train`: as one of torchrun's ranks, in this process, or on ranks that we start."""
    config = start.config
    arguments = config, start.corpus, start.init, start.checkpoint, stop
    if torchrun_ranks():
        join_group(config.device, TIMEOUT)
        try:
            check_same_start(start.corpus.checksum, start.done, config.micro_batch)
            return train(*arguments, writer)
        finally:
            dist.destroy_process_group()
    if config.trains_in_place:
        return train(*arguments, writer)

    def one_rank() -> Ending:
        with stop.listening():  # a job scheduler signals every process, and not just the parent
            return train(*arguments, writer if dist.get_rank() == 0 else None)

    try:
        options: dict[str, Any] = {"threads": config.threads, "device": config.device}
        return launch(one_rank, nproc=config.nproc, timeout=TIMEOUT, **options)[0]
    except RankError as error:
        raise error.__cause__ or error from None


def train(
    config: TrainConfig,
    corpus: Corpus,
    init: Init | None,
    checkpoint: Checkpoint | None,
    stop: "StopRequest",
    writer: RunWriter | None,
) -> Ending:
    """Take this rank's part in the steps that are left."""
    torch.set_num_threads(config.threads)
    tune_allocator(config)
    learner, done = Learner(config, init, checkpoint.weights.fill if checkpoint else None), 0
    if checkpoint:
        learner.restore(checkpoint)
        done = checkpoint.step

    if writer and config.init_from and corpus.validation and not done:
        with stop.printing():
            say("Validating the model as it came, which can take a few minutes")
    before = None if done else validate(learner, corpus, FULL_EVALUATION, stop)
    if not done and (stopped := stop.agreed()):
        return Ending(0, signal=stopped)

    saving, validating = Periodic(config.save_every), Periodic(config.eval_every)
    with closing(Log(writer.run, config, done)) if writer else nullcontext() as log:
        for step in range(done + 1, config.steps + 1):
            started = perf_counter()
            batch = corpus.training.training_batch(
                config.batch_size, config.context, config.seed, step
            )
            try:
                figures = learner.step(batch, step) | step_costs(config, batch, started)
            except FloatingPointError:
                return Ending(step, "gradients overflow even at the lowest loss scale")

            if step == 1 and before is not None:
                figures["val_loss_before"] = before
            if step < config.steps and validating.is_due(step):
                with validating.doing():
                    val_loss = validate(learner, corpus, QUICK_EVALUATION, stop)
                if val_loss is not None:
                    figures["val_loss"] = val_loss
            if log:
                log.write(figures)
                with stop.printing():
                    log.show(figures)
            if not math.isfinite(loss := figures["loss"] + figures.get("val_loss", 0.0)):
                return Ending(step, f"the loss is {loss}")

            stopped = stop.agreed()
            if stopped or step == config.steps or saving.is_due(step):
                # The step's loss is from before its update, which may have ruined the weights.
                data = corpus.validation or corpus.training
                loss = learner.evaluate(data.validation_batch(config.context, config.context))
                if not math.isfinite(loss):
                    return Ending(step, f"the loss after it is {loss}")
                with saving.doing():
                    save(learner, corpus, step, writer)
            if stopped:
                return Ending(step, signal=stopped)

        val_loss = validate(learner, corpus, FULL_EVALUATION, stop)
        if val_loss is None and (stopped := stop.agreed()):
            return Ending(config.steps, signal=stopped)
        if log and val_loss is not None:
            log.write_to_tensorboard({"step": config.steps, "val_loss": val_loss})

    if val_loss is not None and not math.isfinite(val_loss):
        return Ending(config.steps, f"the validation loss is {val_loss}")
    weights = learner.unsharded()
    if writer:
        writer.finish(val_loss, weights)
    _help_to_gather(weights)
    return Ending(config.steps)


def validate(learner: Learner, corpus: Corpus, tokens: int, stop: "StopRequest") -> float | None:
    """Return the loss on about this many tokens, or None if there are none or a signal comes."""

    def check_for_stop() -> None:
        if stop.agreed():
            raise _AskedToStop

    if corpus.validation:
        batch = corpus.validation.validation_batch(learner.config.context, tokens)
        with suppress(_AskedToStop):
            return learner.evaluate(batch, check_for_stop)
    return None


def save(learner: Learner, corpus: Corpus, step: int, writer: RunWriter | None) -> None:
    """Save a checkpoint. All ranks gather a block at a time, and rank 0 writes each as it comes."""
    config = learner.config
    if writer:
        facts = {"model": asdict(config.model), "corpus": corpus.checksum, "method": config.method}
        writer.save_checkpoint(step, learner.state_tensors(), facts | learner.state_numbers())
    else:
        _help_to_gather(learner.state_tensors())


def _help_to_gather(groups: Iterator[Any]) -> None:
    """Go through the groups and keep none. Rank 0 can gather them only if every rank does."""
    deque(groups, maxlen=0)


def check_same_start(text_checksum: str, done: int, micro_batch: int = 1) -> None:
    """Raise `UserError` if the ranks differ. Under `torchrun`, each has prepared for itself."""
    own = torch.tensor([int(text_checksum[:15], 16), done, micro_batch])
    if (from_every_rank(own, "comparing their starts") != own).any():
        raise UserError(
            "the ranks differ in their texts, checkpoints or micro-batches: give each the same "
            "--data and --micro-batch, and to resume, copy the run's folder to each again"
        )


class Periodic:
    """A checkpoint or a validation. It is due `every` so many steps, and by the clock as well."""

    def __init__(self, every: int) -> None:
        self.every, self.deadline = every, monotonic() + INTERVAL

    def is_due(self, step: int) -> bool:
        """Every rank must call, so that they agree although their clocks do not."""
        if not self.every or step % self.every == 0:
            return bool(self.every)
        is_late = torch.tensor(monotonic() >= self.deadline)
        if rank_and_count()[1] > 1:
            is_late = from_every_rank(is_late.long(), "looking at their clocks").any()
        return bool(is_late)

    @contextmanager
    def doing(self) -> Iterator[None]:
        """Time it, and set the next deadline so that it gets at most a tenth of the run."""
        started = monotonic()
        yield
        ended = monotonic()
        self.deadline = ended + max(INTERVAL, 9 * (ended - started))


class _AskedToStop(Exception):
    """It ends a validation early."""


class StopRequest:
    """Turns a signal into a request that all the ranks act on after the same step.

    The request is one byte of a file, so that a parent can write it and its ranks can see it.
    """

    def __init__(self) -> None:
        self._note = ScratchFile(bytes(1))

    def note(self, number: int) -> None:
        self._note.map()[0] = number

    @contextmanager
    def listening(self, answer: bool = False) -> Iterator[None]:
        """Note the signals in place of dying. A second Ctrl-C interrupts as usual."""

        def handle(number: int, _: Any) -> None:
            if answer:
                with suppress(OSError):  # not `print`, which may be half way through a line
                    os.write(2, ANSWER)
            self.note(number)
            if number == signal.SIGINT:
                signal.signal(number, signal.default_int_handler)

        may_listen = threading.current_thread() is threading.main_thread()
        fatal = (signal.SIG_DFL, signal.default_int_handler)  # under nohup, SIGHUP stays ignored
        heard = [s for s in SIGNALS if may_listen and signal.getsignal(s) in fatal]
        before = {number: signal.signal(number, handle) for number in heard}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)

    @contextmanager
    def printing(self) -> Iterator[None]:
        """Take a closed pipe as a request to stop, and ignore any other failure to print."""
        try:
            yield
        except OSError as error:
            if isinstance(error, BrokenPipeError):
                self.note(CLOSED_PIPE)

    def agreed(self) -> int:
        """Return the number of a signal that any rank has heard of, or 0. Every rank must call."""
        heard = self._note.map()[0]
        if rank_and_count()[1] == 1:
            return heard
        return int(from_every_rank(torch.tensor(heard), "asking whether to stop").max())
