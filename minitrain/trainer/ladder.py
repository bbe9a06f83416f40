"""`minitrain compare --ladder`: add one saving after another, each in a process of its own."""

import math
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from minitrain.errors import UserError
from minitrain.hub.loading import trained_parameters
from minitrain.hub.weights import TensorFiles, Weights, write_model
from minitrain.inputs.dataset import Corpus
from minitrain.parallel.full_state import Init
from minitrain.ranks.launch import launch
from minitrain.trainer.allocator import tune_allocator
from minitrain.trainer.config import STOCHASTIC, TrainConfig, resolve
from minitrain.trainer.fit import check_fit, explaining_memory
from minitrain.trainer.learner import Learner
from minitrain.trainer.loop import QUICK_EVALUATION
from minitrain.trainer.machine import TIMEOUT, peak_memory

T = TypeVar("T")

PLAIN, TRUNK = "plain", "step in backward"  # the first rung, and the one that the branches leave
LORA_SPEED_UP = 10  # times the rate of the other rungs, as in the defaults of `train`


class Rung(NamedTuple):
    below: str | None  # the rung that this one adds a technique to
    config: TrainConfig


@dataclass(frozen=True)
class Outcome:
    """What one rung cost, and what it learned."""

    below: str | None
    peak_memory: int  # resident in the process, or on CUDA allocated by torch
    tokens_per_second: float  # in the median step
    val_loss: float
    weights: str  # a checksum of those that were trained
    same_bits: bool = False  # as the rung below
    # Only the first rung has these two.
    other_seeds: list[float] = field(default_factory=list)  # their validation losses
    val_loss_before: float | None = None


def make_rungs(request: TrainConfig) -> dict[str, Rung]:
    """`request` has what the rungs that need it use as `lora`, `loss_chunk` and `offload`."""
    plain = replace(request, precision="fp32", lora=None, loss_chunk=None, offload=None)
    plain = replace(plain, micro_batch=request.batch_size, init_from=request.init_from or "its own")
    additions: dict[str, tuple[str, dict[str, Any]]] = {
        "half precision": (PLAIN, {"precision": "bf16"}),
        "recomputation": ("half precision", {"recompute": "full"}),
        "chunked loss": ("recomputation", {"loss_chunk": request.loss_chunk}),
        TRUNK: ("chunked loss", {"step_in_backward": True}),
        "offload": (TRUNK, {"offload": request.offload}),
        "8-bit Adam": (TRUNK, {"optimizer": "adamw8bit"}),
        "stochastic rounding": (TRUNK, {"precision": STOCHASTIC}),
        "8-bit Adam too": ("stochastic rounding", {"optimizer": "adamw8bit"}),
        "LoRA": (TRUNK, {"lora": request.lora, "lr": LORA_SPEED_UP * request.lr}),
        "QLoRA": ("LoRA", {"quantize": "nf4"}),
    }
    rungs = {PLAIN: Rung(None, resolve(plain))}
    for name, (below, flags) in additions.items():
        rungs[name] = Rung(below, resolve(replace(rungs[below].config, **flags)))
    return rungs


def climb(
    rungs: dict[str, Rung], corpus: Corpus, init: Init, seeds: int, scratch: Path
) -> Iterator[tuple[str, Outcome | None]]:
    """Yield each rung's outcome, or None if the machine is too small for it.

    The first rung that fits is repeated with other seeds, to show what chance does to the loss.
    """
    checksums: dict[str | None, str] = {}
    for name, rung in rungs.items():
        try:
            check_fit(rung.config)
        except UserError:
            yield name, None
            continue
        work = _measure if checksums else partial(_measure_first, seeds=seeds)
        outcome = in_a_new_process(rung.config, work, corpus, init, scratch / "rung.safetensors")
        checksums[name] = outcome.weights
        is_same = checksums.get(rung.below) == outcome.weights
        yield name, replace(outcome, below=rung.below, same_bits=is_same)


def pretrained(config: TrainConfig, corpus: Corpus, path: Path) -> Init:
    """Train a new model into the file `path`, since LoRA has nothing to adapt in random weights."""
    in_a_new_process(config, _train, corpus, None, path)
    return Weights(TensorFiles([path]), "").fill


def in_a_new_process(config: TrainConfig, work: Callable[..., T], *args: Any) -> T:
    """A process never forgets its peak, so each rung needs its own."""
    options: dict[str, Any] = {"threads": config.threads, "device": config.device}
    with explaining_memory(config):
        return launch(work, config, *args, nproc=1, timeout=TIMEOUT, **options)[0]


def _train(config: TrainConfig, corpus: Corpus, init: Init | None, path: Path) -> tuple[int, float]:
    """Train into the file `path`. Return the peak of memory, and the speed."""
    tune_allocator(config)
    learner = Learner(config, init)
    speed, peak = tokens_per_second(learner.step, config, corpus), peak_memory(config.device)
    write_model(path, trained_parameters(config.model, config.lora), learner.unsharded())
    return peak, speed


def _measure(config: TrainConfig, corpus: Corpus, init: Init, path: Path) -> Outcome:
    """Validate in fp32, as `eval` does. bf16 would round away much of what a short run learns."""
    peak, speed = _train(config, corpus, init, path)
    trained = Weights(TensorFiles([path]), "")
    in_fp32 = replace(config, precision="fp32")
    loss = _validate(Learner(in_fp32, init if config.lora else trained.fill, trained.fill), corpus)
    return Outcome(None, peak, speed, loss, trained.checksum(sorted(trained.files.shapes)))


def _measure_first(
    config: TrainConfig, corpus: Corpus, init: Init, path: Path, seeds: int
) -> Outcome:
    outcome = _measure(config, corpus, init, path)
    others = (replace(config, seed=config.seed + more) for more in range(1, seeds))
    losses = [_measure(other, corpus, init, path).val_loss for other in others]
    before = _validate(Learner(replace(config, precision="fp32"), init), corpus)
    return replace(outcome, other_seeds=losses, val_loss_before=before)


def _validate(learner: Learner, corpus: Corpus) -> float:
    batch = corpus.held_out().validation_batch(learner.config.context, QUICK_EVALUATION)
    return learner.evaluate(batch)


def tokens_per_second(learn: Callable[..., Any], config: TrainConfig, corpus: Corpus) -> float:
    """Call `learn(batch, step)` for every step, and return the median speed after the first."""
    speeds = []
    for step in range(1, config.steps + 1):
        batch = corpus.training.training_batch(config.batch_size, config.context, config.seed, step)
        started = time.perf_counter()
        loss = learn(batch, step)["loss"]  # a Python number, so a GPU has had to finish
        speeds.append(batch.inputs.numel() / (time.perf_counter() - started))
        if not math.isfinite(loss):
            break
    return statistics.median(speeds[1:] or speeds)
