"""The memory that a whole run needs: its tensors, and the processes that hold them."""

import math
from functools import cache

import psutil

from minitrain.trainer.config import TrainConfig
from minitrain.trainer.machine import local_ranks, torchrun_ranks
from minitrain.trainer.tensor_peak import TensorPeak

MB = 10**6
# What a process takes beyond its tensors and its start.
# The book's benchmarks/max_memory.py checks the sum.
TRAINING = 150 * MB  # the parts of torch that training loads, and the pages of its kernels
PER_THREAD = 16 * MB  # the kernels' scratch space
PER_BLOCK = MB // 4  # modules, hooks and autograd's graph
PER_TOKEN = 2000  # of the vocabulary, for the tokenizer
REPORTING = 30 * MB  # the closing plot
# On a GPU. These are allowances, and have not been measured.
CUDA_CONTEXT = 800 * MB
CUDA_ALLOCATOR = 1.1  # it rounds sizes up, and leaves gaps


def expected_peak(config: TrainConfig) -> int:
    """Return the resident bytes of all the run's processes on this machine, or those of one GPU."""
    tensors = TensorPeak(config)
    if config.device.startswith("cuda"):
        return CUDA_CONTEXT + round(CUDA_ALLOCATOR * tensors.training())
    ranks = local_ranks(config.nproc)
    working = TRAINING + config.threads * PER_THREAD + config.layers * PER_BLOCK
    has_launcher = bool(torchrun_ranks()) or not config.trains_in_place
    processes = (ranks + has_launcher) * (bytes_at_start() + working)
    processes += PER_TOKEN * config.vocab_size + REPORTING
    if has_launcher:  # it writes the closing sample, and each process counts with its own peak
        return processes + ranks * tensors.training() + tensors.sampling()
    return processes + max(tensors.training(), tensors.sampling())


@cache
def bytes_at_start() -> int:
    """Measure Python with torch imported, since that depends on the system and on torch's build.

    Round it up coarsely, so that the same command makes the same choice each time.
    """
    return 50 * MB * max(5, math.ceil(psutil.Process().memory_info().rss / (50 * MB)))
