"""Refusing a run that is too large for the memory or the disk, before it starts if we can tell."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil

from minitrain.cost.memory import least_memory, training_state
from minitrain.cost.speed import offload_files
from minitrain.cost.units import format_size
from minitrain.errors import RankError, UserError, is_out_of_memory
from minitrain.measure.formulas import FP32
from minitrain.offload.disk import File
from minitrain.trainer.checkpoint import KEPT
from minitrain.trainer.config import TrainConfig
from minitrain.trainer.machine import local_ranks

CONTAINER_LIMITS = ["/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"]
PROCESS_BYTES = 200_000_000  # what Python and torch take in each rank, beyond the code they share
STATE = 3 * FP32  # bytes per parameter in a checkpoint: a weight, and Adam's two moments
IN_MEMORY = ("tmpfs", "ramfs")  # kinds of file system


def check_fit(config: TrainConfig) -> None:
    """Raise `UserError` if even a lower bound is more than this machine's memory."""
    ranks, present = local_ranks(config.nproc), machine_memory()
    activations = ranks * config.plan.peak  # on any device, this checks the budget
    if config.device.startswith("cuda"):  # an Apple GPU has no memory of its own
        return
    processes, state = ranks * PROCESS_BYTES, ranks * sum(training_state(config.job).values())
    needed = processes + ranks * least_memory(config.job)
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
    half = "fp16" if config.job.hardware.kernels == "old cuda" else "bf16"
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


# What `--offload` will ask of the disk.


def run_folder_bytes(config: TrainConfig, done: int, saved: int) -> int:
    """Return the most that the run's folder will grow by. It has `saved` checkpoints so far."""
    left = config.steps - done
    due = left if config.save_every else min(left, 1)  # the clock may call for one at any step
    count = config.job.counts.trained
    # The oldest checkpoint goes only when the new one is complete. The final weights come last.
    while_saving = (min(saved + due, KEPT + 1) - saved) * STATE
    at_the_end = (min(saved + due, KEPT) - saved) * STATE + FP32
    return count * max(while_saving, at_the_end)


def check_folder(folder: Path) -> None:
    try:
        File(folder)
    except OSError as error:
        cause = "it is a file" if folder.is_file() else error.strerror
        raise UserError(f"cannot write to {folder} ({cause}): choose another --offload") from None


def check_disk(config: TrainConfig, run: Path, done: int, saved: int) -> list[str]:
    """Raise `UserError` unless the offload files and the run's folder fit. Return what to say."""
    assert config.offload
    folder = Path(config.offload)
    check_folder(folder)
    here = local_ranks(config.nproc)  # each rank offloads its own shard
    size, per_step = (in_all * here // config.nproc for in_all in offload_files(config.job))
    records = run_folder_bytes(config, done, saved)
    uses = (
        f"{format_size(size)} of offloaded state in {folder}, and up to {format_size(records)} "
        "of checkpoints and final weights"
    )
    home = next(path for path in [run, *run.absolute().parents] if path.exists())
    is_one_disk = folder.stat().st_dev == home.stat().st_dev
    needs = {folder: size + records} if is_one_disk else {folder: size, home: records}
    for path, need in needs.items():
        if (free := shutil.disk_usage(path).free) < need:
            raise UserError(
                f"the disk of {path} has {format_size(free)} free, and this run needs {uses}: make "
                "room, choose another --offload or --out, or use --save-every 0"
            )
    total = format_size(per_step * (config.steps - done))
    notes = [
        f"Disk space needed: {uses}",
        f"Each step writes {format_size(per_step)}, which wears an SSD: {total} in this run",
    ]
    if _file_system_of(folder) in IN_MEMORY:
        notes.append(f"Warning: {folder} is in RAM, so nothing is saved: offload to a real disk")
    return notes


def _file_system_of(folder: Path) -> str:
    kinds = {Path(part.mountpoint): part.fstype for part in psutil.disk_partitions(all=True)}
    real = folder.resolve()
    return next((kinds[path] for path in [real, *real.parents] if path in kinds), "")
