"""Reading what a run has left behind."""

import shutil
from pathlib import Path

from safetensors.torch import load_file

from minitrain.trainer.checkpoint import checkpoints_in
from minitrain.trainer.run_folder import RunFolder

PROMISE = "--micro-batch 2 --clip 0 --dropout 0.1"


def result(name):
    run = RunFolder(Path(name))
    return load_file(run.weights_file), run.metrics()


def saved(name):
    return checkpoints_in(Path(name, "checkpoints"))


def cut_short(name):
    """Leave a finished run as if it had been killed before its last checkpoint."""
    shutil.rmtree(saved(name)[-1])
    RunFolder(Path(name)).weights_file.unlink()


def files_of(name):
    return {p: p.read_bytes() for p in Path(name).rglob("*") if p.is_file() and p.name != ".lock"}
