"""Fine-tune GPT-2 with every saving on, and compare a rank's resident memory with plain training's.

Usage: python benchmarks/fine_tuning.py TEXT_FILE [more flags of `minitrain train`]

The plain side takes two steps too small to change a weight, so its loss is the pretrained model's.
"""

import math
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
from sides import most_resident

from minitrain.trainer.run_folder import RunFolder

COMMON = "--init-from openai-community/gpt2 --context 1024 --batch-size 4 --micro-batch 1 --steps 5"
SIDES = {
    "plain fp32": "--steps 2 --lr 1e-30",
    "four ranks": "--nproc 4 --precision fp16 --recompute full --zero 3",
}


def train(flags):
    """Return the run's metrics, and the most that Linux saw any one of its processes hold."""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "minitrain", "train", "--out", folder, *flags]
        parent, most = psutil.Popen(command, stdout=subprocess.DEVNULL), 0
        while parent.poll() is None:
            with suppress(psutil.Error, OSError):
                most = max(most, *(most_resident(p.pid) for p in [parent, *parent.children()]))
            time.sleep(0.05)
        if parent.returncode:
            sys.exit(parent.returncode)
        return RunFolder(Path(folder)).metrics(), most


if __name__ == "__main__":
    if len(sys.argv) < 2 or math.isnan(most_resident()):
        sys.exit(__doc__ + "It needs Linux, and VmHWM in /proc/self/status.")
    plain = None
    for name, side in SIDES.items():
        metrics, most = train([*COMMON.split(), "--data", *sys.argv[1:], *side.split()])
        plain, updates = plain or most, sum(not line.get("skipped") for line in metrics)
        print(
            f"{name}: {most / 1e6:,.0f} MB ({most / plain:.2f}), validation loss "
            f"{metrics[-1]['val_loss']:.4f} after {len(metrics)} steps ({updates} not skipped)",
            flush=True,
        )
