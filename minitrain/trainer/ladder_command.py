"""The ladder as a command: its defaults and checks, and the table that it prints."""

import json
import math
import tempfile
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from minitrain.errors import UserError
from minitrain.files import write_text
from minitrain.flags import spelled
from minitrain.hub.chat_format import ChatFormat
from minitrain.hub.tokenizer import Bytes
from minitrain.parallel.full_state import Init
from minitrain.terminal import say
from minitrain.trainer.compare import check_comparison
from minitrain.trainer.config import TrainConfig, resolve
from minitrain.trainer.disk_use import check_folder
from minitrain.trainer.fit import check_fit
from minitrain.trainer.ladder import PLAIN, TRUNK, Outcome, climb, make_rungs, pretrained
from minitrain.trainer.machine import bf16_notes
from minitrain.trainer.pretrained import Pretrained
from minitrain.trainer.run_folder import RunFolder
from minitrain.trainer.start import with_data, with_model

# Large enough for its state and its activations to show beside Python's own 0.3 GB.
DEFAULTS = TrainConfig(
    steps=12,
    layers=6,
    width=256,
    context=128,
    batch_size=8,
    lr=3e-4,
    nproc=1,
    clip=0,
    lora=8,
    loss_chunk=128,
)
ONLY_FOR_LADDER = ("init_from", "val_data", "lora", "loss_chunk", "offload", "seeds")
# The step inside backward leaves no choice in these.
FIXED = {"nproc": 1, "clip": 0, "precision": "bf16", "micro_batch": None}
PRETRAINING: dict[str, Any] = {"lr": 1e-3, "clip": 1.0, "seed": 2**31}  # it sees other batches
PRETRAINING_STEPS = 8  # for each step of a rung
SEEDS = 3
HEADER = f"{'':22}{'peak memory':>12}{'tokens/s':>10}{'validation loss':>17}"


def run_ladder(seeds: int = SEEDS, **flags: Any) -> Path:
    """Print each rung as it is measured. Return the folder that has the figures."""
    for name, value in FIXED.items():
        if flags.get(name, value) != value:
            raise UserError(f"--ladder sets this itself: omit {spelled(name, flags[name])}")
    if not 1 <= seeds <= 100:
        raise UserError(f"--seeds is {seeds}: use from 1 to 100")
    request, chat, source = replace(DEFAULTS, **flags), ChatFormat(Bytes(), {}), None
    check_comparison(request)
    if request.init_from is not None:
        source = Pretrained(request.init_from)
        request = replace(request, batch_size=flags.get("batch_size", 1))
        request = replace(with_model(replace(request, lora=None), source, flags), lora=request.lora)
        chat = source.chat_format()
    request = replace(request, offload=flags.get("offload", "."))

    lightest, corpus = with_data(make_rungs(request)["offload"].config, chat, flags)
    corpus.held_out()
    rungs = make_rungs(replace(request, context=lightest.context, longest=lightest.longest))
    config = rungs[PLAIN].config
    first = resolve(replace(config, steps=PRETRAINING_STEPS * config.steps, **PRETRAINING))
    check_fit(resolve(lightest) if source else first)
    check_folder(Path(lightest.offload or ""))
    init: Init | None = source.weights().fill if source else None
    folder = RunFolder.create(request, config, prefix="ladder-").path
    model = request.init_from or f"{config.model.parameter_count:,} parameters"
    tokens = f"{config.steps} steps of {config.batch_size * config.length:,} tokens"
    title = f"{model}, {tokens}, on {config.device} with --threads {config.threads}"
    notes = [*corpus.notes, *bf16_notes(config.device)]
    say("\n".join([f"Training {len(rungs)} ways: {title}", *notes]))

    # The system's own temporary folder may be cleaned while a long ladder still needs its models.
    with tempfile.TemporaryDirectory(dir=folder, ignore_cleanup_errors=True) as scratch:
        if init is None:
            say(f"All start from one model, which is first trained for {first.steps} steps")
            init = pretrained(first, corpus, Path(scratch, "start.safetensors"))

        say(f"\n{HEADER}")
        outcomes: dict[str, Outcome] = {}
        for name, outcome in climb(rungs, corpus, init, seeds, Path(scratch)):
            say(row(name, outcome))
            outcomes |= {name: outcome} if outcome else {}
            # After every rung, so that a long ladder can be stopped with nothing lost.
            write_text(folder / "ladder.json", as_json(title, outcomes))
    say(f"\n{spread(outcomes)}")
    return folder


def row(name: str, outcome: Outcome | None) -> str:
    if outcome is None:
        return f"{name:22}  too large for this machine"
    remark = f"  a branch from {TRUNK}" if outcome.below == TRUNK else ""
    remark = f"  the bits of {outcome.below}" if outcome.same_bits else remark
    loss = f"{outcome.val_loss:.4f}" if math.isfinite(outcome.val_loss) else "diverged"
    memory = f"{outcome.peak_memory / 1e6:,.0f} MB"
    return f"{name:22}{memory:>12}{outcome.tokens_per_second:10,.0f}{loss:>17}{remark}"


def spread(outcomes: dict[str, Outcome]) -> str:
    name, first = next(iter(outcomes.items()))
    start = f"The validation loss was {first.val_loss_before:.4f} at the start."
    if not first.other_seeds:
        return f"{start} To see which differences are chance, add --seeds 3"
    losses = [first.val_loss, *first.other_seeds]
    return (
        f"{start} With {len(losses)} seeds, {name} ends between {min(losses):.4f} and "
        f"{max(losses):.4f}: this run cannot tell a smaller difference from chance"
    )


def as_json(title: str, outcomes: dict[str, Outcome]) -> str:
    """JSON has no NaN, so the loss of a rung that has diverged becomes null."""
    text = json.dumps({"title": title, "rungs": {name: asdict(o) for name, o in outcomes.items()}})
    return json.dumps(json.loads(text, parse_constant=lambda _: None), indent=2) + "\n"
