"""Train one model under each technique and under all together, and measure each."""

import math
import statistics
import time
from dataclasses import dataclass, replace

import torch.distributed as dist
from tqdm import tqdm

from minitrain.errors import UserError
from minitrain.inputs.dataset import Corpus
from minitrain.measure.memory import measure_memory
from minitrain.measure.traffic import measure_traffic
from minitrain.ranks.launch import launch
from minitrain.trainer.config import TrainConfig, resolve
from minitrain.trainer.fit import check_fit
from minitrain.trainer.learner import Learner
from minitrain.trainer.loop import QUICK_EVALUATION
from minitrain.trainer.machine import TIMEOUT, torchrun_ranks

# About as many bytes of activations as of training state, so that every technique has work to do.
DEFAULTS = TrainConfig(
    steps=60, layers=6, width=160, context=128, batch_size=8, precision="fp16", nproc=2
)
FLAGS = {
    *("data", "out", "steps", "seed", "lr", "clip", "dropout", "layers", "heads", "width"),
    *("context", "batch_size", "micro_batch", "precision", "nproc", "threads", "device"),
    *("encoding", "data_format", "columns", "architecture", "kv_heads"),
}
FEWEST_STEPS = 4  # one to warm up, one to time, and one for each meter, since they slow it down


@dataclass(frozen=True)
class Outcome:
    """What one side cost, and what it learned."""

    peak: dict[str, int]  # peak bytes per rank, by kind
    seconds: float  # the median step's
    sent: int  # a rank's bytes in a step
    val_loss: float


def check_comparison(request: TrainConfig) -> None:
    if torchrun_ranks():
        raise UserError("compare starts its own ranks: run it without torchrun")
    if request.steps < FEWEST_STEPS:
        raise UserError(f"--steps is {request.steps}: use {FEWEST_STEPS} or more")


def make_sides(request: TrainConfig) -> dict[str, TrainConfig]:
    """Return each side's settings, or raise `UserError`."""
    check_comparison(request)
    plain = replace(request, precision="fp32", recompute="none", zero=0)
    requests = {
        "plain": plain,
        request.precision: replace(plain, precision=request.precision),
        "recomputation": replace(plain, recompute="full"),
        "ZeRO-3": replace(plain, zero=3),
        "all together": replace(request, recompute="full", zero=3),
    }
    sides = {name: resolve(config) for name, config in requests.items()}
    check_fit(sides["plain"])
    return sides


def run_sides(sides: dict[str, TrainConfig], corpus: Corpus) -> dict[str, Outcome]:
    """Return the figures of the rank that held the most."""
    plain = sides["plain"]
    ranks = launch(
        lambda: _train_in_turn(sides, corpus),
        nproc=plain.nproc,
        timeout=TIMEOUT,
        threads=plain.threads,
        device=plain.device,
    )
    for rank in ranks:
        if isinstance(rank, str):
            raise UserError(f"training diverged ({rank}): use an --lr below {plain.lr:g}")
    outcomes = [rank for rank in ranks if not isinstance(rank, str)]
    return {n: max((o[n] for o in outcomes), key=lambda o: sum(o.peak.values())) for n in sides}


def table(outcomes: dict[str, Outcome]) -> str:
    lines = [
        f"{'':14}{'peak per rank':>13}{'step':>10}{'sent per step':>15}{'validation loss':>18}"
    ]
    for name, o in outcomes.items():
        lines.append(
            f"{name:14}{sum(o.peak.values()) / 1e6:10.1f} MB{1000 * o.seconds:7.0f} ms"
            f"{o.sent / 1e6:12.1f} MB{o.val_loss:18.4f}"
        )
    return "\n".join(lines)


def _train_in_turn(sides: dict[str, TrainConfig], corpus: Corpus) -> dict[str, Outcome] | str:
    """The sides take each step one after another, so that a busy machine slows them all alike."""
    config = sides["plain"]
    learners = {name: Learner(settings) for name, settings in sides.items()}
    seconds: dict[str, list[float]] = {name: [] for name in sides}
    peak, sent = {}, {}
    steps = range(1, config.steps + 1)
    for step in tqdm(steps, unit="step", leave=False, disable=True if dist.get_rank() else None):
        batch = corpus.training.training_batch(config.batch_size, config.context, config.seed, step)
        for name, learner in learners.items():
            try:
                if step == config.steps:
                    with measure_memory(learner.optimizer) as memory:
                        learner.step(batch, step)
                    peak[name] = memory.at_peak.by_kind
                elif step == config.steps - 1:
                    with measure_traffic() as traffic:
                        learner.step(batch, step)
                    sent[name] = traffic.sent
                else:
                    started = time.perf_counter()
                    learner.step(batch, step)
                    seconds[name].append(time.perf_counter() - started)
            except FloatingPointError:
                return f"{name} overflows even at the lowest loss scale"

    held_out = corpus.held_out().validation_batch(config.context, QUICK_EVALUATION)
    losses = {name: learner.evaluate(held_out) for name, learner in learners.items()}
    if not math.isfinite(sum(losses.values())):
        return "a loss is not finite"
    return {
        n: Outcome(peak[n], statistics.median(seconds[n][1:]), sent[n], losses[n]) for n in sides
    }
