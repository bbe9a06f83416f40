"""What a step has cost: its speed, the memory so far, and the share of the GPU's peak rate."""

import re
import sys
from contextlib import suppress
from pathlib import Path
from time import perf_counter

import psutil
import torch

from minitrain.cost.architectures import Sizes, sizes_of
from minitrain.data import IGNORE, Batch
from minitrain.measure.formulas import attention_flops, matmul_flops
from minitrain.measure.hardware import HARDWARE
from minitrain.trainer.config import TrainConfig

STATUS = Path("/proc/self/status")
# By the names that CUDA gives. The PCIe forms of the V100 and the H100 are slower.
KNOWN_GPUS = {
    r"\bT4\b": "t4",
    r"\bL4\b": "l4",
    r"RTX 4090$": "rtx-4090",
    "V100-SXM": "v100-32gb",
    r"\bA100\b": "a100-80gb",
    "H100.*HBM3": "h100",
}


class Stopwatch:
    """Start one just before a step, and ask for its `figures` just after."""

    def __init__(self, config: TrainConfig) -> None:
        self.config, self.started = config, perf_counter()

    def figures(self, batch: Batch) -> dict[str, float]:
        config, on_gpu = self.config, self.config.device.startswith("cuda")
        if on_gpu:
            torch.cuda.synchronize(config.device)  # or the step's last kernels would not count
        seconds = perf_counter() - self.started
        # A sequence ends at its last target. The rest of its row is padding.
        places = 1 + torch.arange(batch.targets.shape[1])
        lengths = (places * (batch.targets != IGNORE)).amax(dim=1).tolist()
        figures = {
            "tokens_per_second": round(sum(lengths) / seconds, 1),
            "peak_memory": peak_memory(config.device),
        }
        if on_gpu and (peak := peak_flops(torch.cuda.get_device_name(config.device), config)):
            sizes = sizes_of(config.model)
            figures["mfu"] = (
                model_flops(sizes, lengths, bool(config.lora)) / seconds / (config.nproc * peak)
            )
        return figures


def peak_flops(gpu: str, config: TrainConfig) -> float | None:
    known = next((name for pattern, name in KNOWN_GPUS.items() if re.search(pattern, gpu)), None)
    return HARDWARE[known].flops.get(config.precision.partition("-")[0]) if known else None


def model_flops(model: Sizes, lengths: list[int], frozen: bool = False) -> int:
    """Count a forward and a backward pass. Recomputation and padding are no credit to a run."""
    layers = model.config.layers
    attention = sum(attention_flops(model.with_context(n).config, n) for n in lengths)
    matmuls = matmul_flops(layers * model.matrices + model.head, sum(lengths))
    return (2 if frozen else 3) * matmuls + 3 * layers * attention  # frozen weights get no gradient


def peak_memory(device: str) -> int:
    """Return the most bytes so far: allocated by torch on CUDA, or else resident in the process."""
    if device.startswith("cuda"):
        return torch.cuda.max_memory_allocated(device)
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    # On Linux `getrusage` can count the parent's memory as our own, so it is the second choice.
    # It is the only one on macOS, and in a gVisor container, whose status has no such line.
    with suppress(OSError):
        if found := re.search(rb"VmHWM:\s*(\d+) kB", STATUS.read_bytes()):
            return 1024 * int(found[1])
    import resource

    unit = 1 if sys.platform == "darwin" else 1024
    return unit * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
