"""Refusing a run that is too large, before it starts if that can be known."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil

from minitrain.errors import RankError, UserError, is_out_of_memory
from minitrain.trainer.config import TrainConfig
from minitrain.trainer.machine import local_ranks
from minitrain.trainer.state_size import held_bytes

CONTAINER_LIMITS = ["/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"]
PROCESS_BYTES = 200_000_000  # what Python and torch take in each rank, beyond the code they share


def check_fit(config: TrainConfig) -> None:
    """The estimate is a floor: it leaves out temporaries."""
    ranks, present = local_ranks(config.nproc), machine_memory()
    activations = ranks * config.plan.peak  # on any device, this checks the budget
    processes = ranks * PROCESS_BYTES
    if processes > present:
        raise UserError(
            f"{ranks} ranks need {processes / 1e9:,.1f} GB of memory just to start, and the "
            f"machine has {present / 1e9:,.1f}: use a smaller --nproc"
        )
    if config.device.startswith("cuda"):  # an Apple GPU has no memory of its own
        return
    held = held_bytes(config, config.zero)
    if config.offload:
        held = dict.fromkeys(held, 0)
    elif config.step_in_backward:
        held["gradients"] = 0
    state = ranks * sum(held.values())
    # Without gradient accumulation, backward frees activations as it makes gradients, so the two
    # do not peak together.
    needed = processes + max(state, state - ranks * held["gradients"] + activations)
    if needed > present:
        raise UserError(
            f"this run needs at least {needed / 1e9:,.1f} GB of memory ({state / 1e9:,.1f} of "
            f"training state, {activations / 1e9:,.1f} of activations, {processes / 1e9:,.1f} for "
            f"the processes), and the machine has {present / 1e9:,.1f}: "
            f"use {_remedies(config, state_fits=processes + state < present)}"
        )


@contextmanager
def explaining_memory(config: TrainConfig) -> Iterator[None]:
    """Name the flags that would help, if memory runs out all the same."""
    try:
        yield
    except Exception as error:
        cause = error.__cause__ if isinstance(error, RankError) else error
        if cause and is_out_of_memory(cause):
            raise UserError(f"memory ran out on {config.device}: use {_remedies(config)}") from None
        if isinstance(error, RankError) and str(error).endswith("killed by signal 9"):
            hint = f"which is what Linux does when memory runs out: if so, use {_remedies(config)}"
            raise RankError(error.rank, f"was killed by signal 9, {hint}") from None
        raise


def _remedies(config: TrainConfig, state_fits: bool = True) -> str:
    size = f"{machine_memory() // 10**6}MB" if config.device == "cpu" else "SIZE"
    # An old card has no fused attention in bf16. The step inside backward cannot use fp16.
    half = "fp16" if config.kernels == "old cuda" else "bf16"
    can_halve = config.precision == "fp32" and not (half == "fp16" and config.step_in_backward)
    helps = {
        f"--max-memory {size} to have the flags chosen": config.max_memory is None,
        "a smaller --max-memory": config.max_memory is not None,
        "--zero 3": config.nproc > 1 and config.zero < 3 and config.optimizer == "adamw",
        "a smaller --nproc": local_ranks(config.nproc) > 1 and config.device == "cpu",
        "--recompute full": state_fits and config.recompute != "full",
        "--micro-batch 1": state_fits and config.micro_batch > 1,
        f"--precision {half}": state_fits and can_halve,
        "--offload DIR": not state_fits and config.could_offload,
        "--lora 8 --quantize nf4": not state_fits and config.init_from and not config.quantize,
        "a smaller --context": state_fits,
        "a smaller model" if config.init_from else "a smaller --width or fewer --layers": True,
    }
    return ", or ".join(flag for flag, useful in helps.items() if useful)


def machine_memory() -> int:
    limits = (path.read_text().strip() for path in map(Path, CONTAINER_LIMITS) if path.is_file())
    return min([psutil.virtual_memory().total, *(int(x) for x in limits if x.isdecimal())])
