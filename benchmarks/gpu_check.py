"""Run the CUDA tests and three benchmarks on one GPU, and print a section for docs/measurements.md.

Usage: make gpu-check
With `--device cpu`, it rehearses on small models.
"""

import argparse
import io
import subprocess
import sys
import tempfile
import time
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path

import precision
import recomputation
import torch

from minitrain.cli.compare import compare_rungs
from minitrain.errors import UserError
from minitrain.trainer.machine import find_device

ROOT = Path(__file__).parents[1]
CUDA_TESTS = [
    "tests/commands/test_cuda.py",
    "tests/01_transformer/test_foreach.py",
    "tests/02_memory",
]
LADDERS = {
    "cuda": {"layers": 12, "width": 768, "heads": 12, "context": 512, "loss_chunk": 1024},
    "cpu": {"layers": 2, "width": 64, "context": 16, "steps": 4},
}


def tests_pass():
    """A failure is shown at once, and the measurements still follow."""
    command = [sys.executable, "-m", "pytest", "--quiet", "-k", "cuda", *CUDA_TESTS]
    return subprocess.run(command, cwd=ROOT, stdout=sys.stderr).returncode == 0


def ladder(device):
    with tempfile.TemporaryDirectory() as folder:
        compare_rungs(device=device, offload=folder, out=f"{folder}/run", **LADDERS[device])


def section(title, measure):
    print(f"Measuring: {title}", file=sys.stderr)
    with redirect_stdout(io.StringIO()) as table:
        measure()
    return f"{title}:\n\n```text\n{table.getvalue().rstrip()}\n```\n"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", choices=list(LADDERS), default="cuda")
    try:
        device = find_device(parser.parse_args().device)
    except UserError as error:
        return str(error)
    started, passed = time.monotonic(), tests_pass()
    workload, card = ("gpu", torch.cuda.get_device_name()) if device == "cuda" else ("small", "CPU")
    print(f"## On one {card}\n")
    verdict = "were skipped" if device == "cpu" else "passed" if passed else "FAILED"
    print(f"With torch {torch.__version__}, the CUDA tests {verdict}.\n")
    print(section("Half precision", partial(precision.main, workload, device)))
    print(section("Recomputation", partial(recomputation.main, workload, device)))
    torch.cuda.empty_cache()  # each rung has a process of its own, which needs the room
    print(section("The ladder", partial(ladder, device)))
    print(f"`make gpu-check` took {(time.monotonic() - started) / 60:.0f} minutes.")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
