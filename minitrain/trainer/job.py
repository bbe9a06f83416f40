"""A run from start to finish: check the request, start the ranks, train."""

import math
import os
import signal
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from minitrain.errors import RankError, Stopped, UserError
from minitrain.files import emptied_on_failure
from minitrain.flags import spelled
from minitrain.inputs.tokens import counted
from minitrain.parallel.collectives import from_every_rank
from minitrain.parallel.group import join_group
from minitrain.ranks.launch import launch
from minitrain.terminal import CLOSED_PIPE, say, warn
from minitrain.trainer.config import TrainConfig
from minitrain.trainer.fit import explaining_memory
from minitrain.trainer.loop import Ending, train
from minitrain.trainer.machine import TIMEOUT, torchrun_ranks
from minitrain.trainer.max_memory import describe_choice
from minitrain.trainer.recomputation import describe_plan
from minitrain.trainer.records import Records
from minitrain.trainer.resume import changes, find_run
from minitrain.trainer.run_folder import RunFolder
from minitrain.trainer.setup import Setup, prepare
from minitrain.trainer.state_size import census_of
from minitrain.trainer.stop import StopRequest

FAR = 1.0  # nats of loss: the text has become e times less likely per token


class Finished(NamedTuple):
    run: RunFolder
    question: list[int]  # the tokens before the first reply of the validation examples, if any


def run_job(flags: dict[str, Any], resume: bool = False) -> Finished | None:
    """Train. Under `torchrun`, all but rank 0 return None.

    `flags` has only the settings that were given, as a resumed run keeps its own for the rest.
    """
    keeps_records = not torchrun_ranks() or os.environ["RANK"] == "0"
    with ExitStack() as stack:
        earlier = find_run(flags.get("out")) if resume else None
        if earlier and keeps_records:
            stack.enter_context(earlier.locked())
        setup, stop = prepare(flags, earlier), StopRequest()

        records, question = None, setup.corpus.question()
        if keeps_records:
            run = earlier or RunFolder.create(setup.request, setup.config)
            with nullcontext() if earlier else emptied_on_failure(run.path):
                if not earlier:
                    stack.enter_context(run.locked())
                records = _records(setup, run)
                summary = _summary(setup, run, resume)
                if not setup.checkpoint:
                    records.start(setup.tokenizer, setup.conventions)
            with stop.printing():
                say(summary)
        try:
            with (
                stop.listening(answer=keeps_records),
                records.going_on_after(setup.done) if records else nullcontext(),
                explaining_memory(setup.config),
            ):
                ending = _train_on_ranks(setup, records, stop)
                if ending.divergence:
                    raise UserError(
                        f"training diverged (at step {ending.step}, {ending.divergence}): "
                        f"use an --lr below {setup.config.lr:g}"
                    )
        except OSError as error:
            if not records:
                raise
            # Flags that came with --resume are saved only along with a checkpoint.
            cause, remedy = error.strerror or error, _remedy(records.run, flags if resume else {})
            raise OSError(f"a write failed ({cause}): mend that, and {remedy}") from None

    if ending.signal:
        how = {signal.SIGINT: "interrupted", signal.SIGTERM: "terminated", CLOSED_PIPE: "cut off"}
        when = f"after step {ending.step}, and saved" if ending.step else "before the first step"
        remedy = f": {_remedy(records.run, {})}" if records else ""
        message = f"{how.get(ending.signal, 'stopped')} {when}{remedy}"
        raise Stopped(message, ending.signal)
    if records:
        _warn_if_worse(records.run.metrics(), setup.config)
    return Finished(records.run, question) if records else None


def _records(setup: Setup, run: RunFolder) -> Records:
    has_moved = setup.request.init_from != run.settings("request").init_from
    if setup.checkpoint and setup.config.lora and has_moved:
        # The base has moved, and has been found. That is worth keeping, whatever else happens.
        place: dict[str, Any] = {"init_from": setup.request.init_from, "base_revision": None}
        run.save_settings(*(replace(run.settings(key), **place) for key in ("request", "train")))
    if setup.done < setup.config.steps:
        return Records(run, setup.request, setup.config)
    # No step will use the flags, so the folder keeps the settings that its steps did use.
    kept = (replace(run.settings(key), steps=setup.done) for key in ("request", "train"))
    return Records(run, *kept)


def _train_on_ranks(setup: Setup, records: Records | None, stop: StopRequest) -> Ending:
    config, parts = setup.config, (setup.corpus, setup.init, setup.checkpoint, stop)
    if torchrun_ranks():
        join_group(config.device, TIMEOUT)
        try:
            check_same_start(setup.corpus.checksum, setup.done, config.micro_batch)
            return train(config, *parts, records)
        finally:
            dist.destroy_process_group()
    if config.trains_in_place:
        return train(config, *parts, records)

    def one_rank() -> Ending:
        with stop.listening():  # a job scheduler signals every process, and not just the parent
            return train(config, *parts, records if dist.get_rank() == 0 else None)

    try:
        options: dict[str, Any] = {"threads": config.threads, "device": config.device}
        return launch(one_rank, nproc=config.nproc, timeout=TIMEOUT, **options)[0]
    except RankError as error:
        raise error.__cause__ or error from None


def check_same_start(text_checksum: str, done: int, micro_batch: int = 1) -> None:
    """Under `torchrun`, each rank has read the text and the checkpoint, and chosen, for itself."""
    own = torch.tensor([int(text_checksum[:15], 16), done, micro_batch])
    everyones = from_every_rank(own, "comparing their starts")
    same_text, same_step, same_size = (everyones == own).all(dim=0)
    if not same_text:
        raise UserError("the ranks have read different texts: give each the same file as --data")
    if not same_step:
        raise UserError("the ranks have different checkpoints: copy the run's folder to each again")
    if not same_size:
        raise UserError("the ranks have different micro-batches: give each the same --micro-batch")


def _warn_if_worse(metrics: list[dict[str, Any]], config: TrainConfig) -> None:
    """Too high a rate can ruin a model while every number stays finite."""
    first, last = metrics[0].get("loss"), metrics[-1].get("loss")
    final = metrics[-1].get("val_loss", last)
    if first is None or last is None or final is None or final < first + FAR:
        return
    # Validation text that is just harder leaves the training loss low, and beats a blind guess.
    if last > first + FAR or final > math.log(config.vocab_size) + FAR:
        memorised = ", or fewer --steps if it has learnt the text by heart" if last < first else ""
        where = " in validation" if "val_loss" in metrics[-1] else ""
        warn(
            f"minitrain: warning: the loss began at {first:.3g} and ended at {final:.3g}{where}: "
            f"use an --lr below {config.lr:g}{memorised}"
        )


def _summary(setup: Setup, run: RunFolder, resume: bool) -> str:
    config = setup.config
    origin = f" from {config.init_from}" if config.init_from else ""
    optimizer = "" if config.optimizer == "adamw" else f", {config.optimizer}"
    epochs = config.steps / setup.corpus.training.steps_per_epoch(config.batch_size, config.context)
    lines = [
        f"Training {config.model.parameter_count:,} parameters{origin} on {setup.corpus.size} "
        f"of {setup.corpus.name}",
        f"{counted(config.steps, 'step')} of {counted(config.batch_size, 'sequence')} with up to "
        f"{config.length:,} tokens, which is {_in_epochs(epochs)}",
        f"{config.precision}{optimizer}, recompute {config.recompute}, ZeRO {config.zero}, "
        f"{config.ranks_in_words}, into {run.path}",
    ]
    if config.lora:
        frozen = "its blocks' matrices in NF4" if config.quantize else "the model"
        trained = census_of(config).trained
        lines.append(
            f"Only LoRA's {trained:,} parameters learn, at rank {config.lora}, beside {frozen}"
        )
    if config.max_memory is not None:
        lines.append(describe_choice(config))
    if config.recompute == "selective":
        lines.append(describe_plan(config.plan.names))
    if setup.done < config.steps and run.weights_file.exists():
        lines.append(f"The model that it had finished will be kept in {run.finished_folder}")
    if setup.done == config.steps:
        lines.append(
            f"Resuming after step {setup.done}, the last: nothing is trained and no setting "
            "changes, unless you give more --steps"
        )
    elif resume:
        start = f"after step {setup.checkpoint.step}" if setup.checkpoint else "from the start"
        lines.append(", ".join([f"Resuming {start}", *changes(run.settings("train"), config)]))
    return "\n".join(lines + setup.corpus.notes + setup.notes)


def _in_epochs(epochs: float) -> str:
    number = f"{epochs:,.0f}" if epochs >= 100 else f"{epochs:.3g}"
    return f"{number} epoch{'' if number == '1' else 's'}"


def _remedy(run: RunFolder, flags: dict[str, Any]) -> str:
    given = {"out": run.path} | flags
    words = (spelled(name, value) for name, value in given.items())
    return f"go on with `minitrain train --resume {' '.join(words)}`"
