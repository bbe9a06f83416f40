"""A run from start to finish: check the request, start the ranks, train."""

import os
import shlex
import signal
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch.distributed as dist

from minitrain.errors import RankError, Stopped, UserError
from minitrain.parallel.group import join_group
from minitrain.parallel.launch import launch
from minitrain.trainer.config import TIMEOUT, torchrun_ranks
from minitrain.trainer.loop import Ending, train
from minitrain.trainer.recomputation import describe_plan
from minitrain.trainer.resume import changes, find_run
from minitrain.trainer.run_folder import RunFolder
from minitrain.trainer.setup import Setup, prepare
from minitrain.trainer.stop import StopRequest


def run_job(flags: dict[str, Any], resume: bool = False) -> RunFolder | None:
    """Train, and return the run's folder. Under `torchrun`, all but rank 0 return None.

    `flags` has only the settings that were given, as a resumed run keeps its own for the rest.
    """
    keeps_records = not torchrun_ranks() or os.environ["RANK"] == "0"
    with ExitStack() as stack:
        scratch = tempfile.TemporaryDirectory(prefix="minitrain-", ignore_cleanup_errors=True)
        stop = StopRequest(Path(stack.enter_context(scratch)))
        earlier = find_run(flags.get("out")) if resume else None
        if earlier and keeps_records:
            stack.enter_context(earlier.locked())
        setup = prepare(flags, earlier, stop.folder)

        run = None
        if keeps_records:
            run = earlier or RunFolder.create(setup.request, setup.config)
            if not earlier:
                stack.enter_context(run.locked())
            print(_summary(setup, run, resume), flush=True)
        try:
            with stop.listening():
                if run:
                    _record(setup, run)
                ending = _train_on_ranks(setup, run, stop)
        except OSError as error:
            if run is None:
                raise
            cause = error.strerror or error
            raise OSError(f"a write failed ({cause}): mend that, and {_remedy(run)}") from None

    if ending.divergence:
        raise UserError(
            f"training diverged (at step {ending.step}, {ending.divergence}): "
            f"use an --lr below {setup.config.lr:g}"
        )
    if ending.signal:
        how = "interrupted" if ending.signal == signal.SIGINT else "terminated"
        saved = f", and saved: {_remedy(run)}" if run else ""
        raise Stopped(f"{how} after step {ending.step}{saved}", ending.signal)
    return run


def _record(setup: Setup, run: RunFolder) -> None:
    run.save_tokenizer(setup.tokenizer)
    run.save_settings(setup.request, setup.config)
    run.rewind(setup.checkpoint.step if setup.checkpoint else 0)


def _train_on_ranks(setup: Setup, run: RunFolder | None, stop: StopRequest) -> Ending:
    config, parts = setup.config, (setup.corpus, setup.init, setup.checkpoint, stop)
    if torchrun_ranks():
        join_group(config.device, TIMEOUT)
        try:
            return train(config, *parts, run)
        finally:
            dist.destroy_process_group()
    if config.nproc == 1 and not config.zero:
        return train(config, *parts, run)

    def one_rank() -> Ending:
        with stop.listening():  # a job scheduler signals every process, and not just the parent
            return train(config, *parts, run if dist.get_rank() == 0 else None)

    try:
        options: dict[str, Any] = {"threads": config.threads, "device": config.device}
        return launch(one_rank, nproc=config.nproc, timeout=TIMEOUT, **options)[0]
    except RankError as error:
        raise error.__cause__ or error from None


def _summary(setup: Setup, run: RunFolder, resume: bool) -> str:
    config = setup.config
    origin = f" from {config.init_from}" if config.init_from else ""
    lines = [
        f"Training {config.model.parameter_count:,} parameters{origin} on {setup.corpus.length:,} "
        f"{setup.tokenizer.unit} of {config.text.name}",
        f"{config.precision}, recompute {config.recompute}, ZeRO {config.zero}, "
        f"{config.ranks_in_words}, into {run.path}",
        *setup.corpus.notes,
    ]
    if config.recompute == "selective":
        lines.append(describe_plan(config.plan.names))
    if resume:
        start = f"after step {setup.checkpoint.step}" if setup.checkpoint else "from the start"
        lines.append(", ".join([f"Resuming {start}", *changes(run.settings("train"), config)]))
    return "\n".join(lines)


def _remedy(run: RunFolder) -> str:
    return f"go on with `minitrain train --resume --out {shlex.quote(str(run.path))}`"
