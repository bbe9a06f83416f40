"""What the planner is held to: our own meters, and the hours that Meta published for Llama 2."""

from dataclasses import replace

import torch

from minitrain.data import training_batch
from minitrain.measure.hardware import Hardware
from minitrain.measure.memory import measure_memory
from minitrain.measure.traffic import measure_traffic
from minitrain.planner.architecture import gpt
from minitrain.planner.estimate import Estimate, estimate
from minitrain.planner.job import METHODS, Mix
from minitrain.planner.question import Question
from minitrain.precision.native import has_fast_matmul
from minitrain.trainer.config import TrainConfig, resolve
from minitrain.trainer.fit import machine_memory
from minitrain.trainer.learner import Learner

# A100-80GB hours for 2T tokens, from Touvron et al. 2023.
LLAMA_2_HOURS = {"7b": 184_320, "13b": 368_640, "34b": 1_038_336, "70b": 1_720_320}


def estimate_here(config: TrainConfig) -> Estimate:
    """Estimate a resolved config's run on the CPU, at 20 GFLOP/s per rank."""
    config = resolve(config)
    emulated = not has_fast_matmul(config.dtype)
    job = replace(
        Question().job(),
        model=gpt(config.model).with_context(config.context),
        tokens=config.steps * config.batch_size * config.context,
        batch_size=config.batch_size,
        hardware=Hardware(machine_memory() // config.nproc, {config.precision: 20e9}, emulated),
        devices=config.nproc,
        utilisation=1,
        offload=1e9 if config.offload else None,
        **{name: getattr(config, name) for name in METHODS},
    )
    zero = 3 if config.offload else config.zero
    return estimate(
        job, Mix(config.precision, config.recompute, zero, config.micro_batch, config.loss_chunk)
    )


def measure_step(config: TrainConfig) -> tuple[int, int]:
    """Return this rank's peak memory and traffic in a step of the trainer."""
    learner = Learner(config)
    batch = training_batch(torch.arange(2000) % 256, config.batch_size, config.context, 0, 0)
    with measure_traffic() as traffic:
        learner.step(batch, 1)  # which also makes Adam's moments
    with measure_memory(learner.optimizer) as memory:
        learner.step(batch, 2)
    return memory.at_peak.total, traffic.sent


def llama_2_hours(size: str, utilisation: float = 0.42) -> float:
    """Estimate GPU-hours from the FLOPs alone. `utilisation` is then the MFU, waits included."""
    job = Question(f"llama-2-{size}", "2T", devices=1, utilisation=utilisation).job()
    return estimate(job, Mix("bf16", "none", 0, 1)).hours
