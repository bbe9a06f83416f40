"""What `--offload` will ask of the disk: checked, and said, before the run starts."""

import shutil
from collections import Counter
from pathlib import Path

import psutil

from minitrain.errors import UserError
from minitrain.measure.formulas import FP32
from minitrain.offload.disk import File
from minitrain.trainer.checkpoint import KEPT
from minitrain.trainer.config import TrainConfig
from minitrain.trainer.machine import local_ranks
from minitrain.trainer.sizes import format_size
from minitrain.trainer.state_size import census_of

STATE = 3 * FP32  # bytes per parameter: a weight, and Adam's two moments
IN_MEMORY = ("tmpfs", "ramfs")  # kinds of file system


def offload_bytes(config: TrainConfig) -> tuple[int, int]:
    """Return the size of this machine's offload files, and the bytes written to them per step."""
    census, here = census_of(config), local_ranks(config.nproc)
    count = census.trained * here // config.nproc
    frozen = census.frozen_bytes(config.dtype) * here // config.nproc
    gradient = 0 if config.step_in_backward else FP32
    micro_batches = config.batch_size // (config.micro_batch * config.nproc)
    return frozen + count * (STATE + gradient), count * (STATE + micro_batches * gradient)


def run_folder_bytes(config: TrainConfig, done: int, saved: int) -> int:
    """Return the most that the run's folder will grow by. It has `saved` checkpoints so far."""
    left = config.steps - done
    due = left if config.save_every else min(left, 1)  # the clock may call for one at any step
    count = census_of(config).trained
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
    (size, per_step), records = offload_bytes(config), run_folder_bytes(config, done, saved)
    home = next(path for path in [run, *run.absolute().parents] if path.exists())
    needs: Counter[int] = Counter()  # by disk
    for path, need in (folder, size), (home, records):
        needs[path.stat().st_dev] += need
    uses = (
        f"{format_size(size)} of offloaded state in {folder}, and up to {format_size(records)} "
        "of checkpoints and final weights"
    )
    for path in folder, home:
        if (free := shutil.disk_usage(path).free) < (need := needs[path.stat().st_dev]):
            raise UserError(
                f"the disk of {path} has {format_size(free)} free, and this run needs "
                f"{format_size(need)} there ({uses}): make room, choose another --offload or "
                "--out, or keep one checkpoint with --save-every 0"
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
