"""Making the memory that a process holds follow the tensors that it has.

Linux's `malloc` keeps freed blocks of up to 32 MB for later, and often cannot use them again. That
can come to hundreds of megabytes. A block that is mapped by itself goes back to the system when it
is freed. The price is that the system has to clear fresh pages for the next one. It is cheaper, and
nearly as tight, to leave `malloc` as it is and have it give back its gaps every now and then.
"""

import ctypes
import platform
from collections.abc import Sequence

from torch import Tensor, nn

from minitrain.common.pieces import PIECE
from minitrain.trainer.config import TrainConfig
from minitrain.trainer.max_memory import expected_peak, limit_of

TRIM_THRESHOLD, MMAP_THRESHOLD = -1, -3  # from malloc.h
# Just over a piece in fp32, since pieces come and go too often to be mapped each time.
LARGE = 4 * PIECE + 4096
SMALL = 4 * 4096  # below a few pages, a mapping would waste more than it saves
TRIM_EVERY = 4  # of the model's blocks in a pass
IS_GLIBC = platform.libc_ver()[0] == "glibc"


def tune_allocator(config: TrainConfig) -> None:
    """A run that has to be as small as it can be pays the full price."""
    if config.max_memory and not config.device.startswith("cuda"):
        # The gaps between blocks under `LARGE` can equal all the tensors.
        has_room = limit_of(config.max_memory) >= 2 * expected_peak(config)
        give_back_freed_memory(LARGE if has_room else SMALL)
    elif is_tight(config):
        give_back_freed_memory(LARGE)


def is_tight(config: TrainConfig) -> bool:
    return bool(config.offload or config.max_memory or config.quantize)


def trim_between(blocks: Sequence[nn.Module], config: TrainConfig) -> None:
    """Give back the gaps during each pass, or they take much of what recomputation saves."""

    def after_forward(_block: nn.Module, _inputs: object, output: Tensor) -> None:
        trim()
        if output.requires_grad:
            output.register_hook(lambda _gradient: trim())

    if config.recompute != "none" and config.device == "cpu" and not is_tight(config):
        for block in list(blocks)[TRIM_EVERY::TRIM_EVERY]:
            block.register_forward_hook(after_forward)


def trim() -> None:
    if IS_GLIBC:
        ctypes.CDLL(None).malloc_trim(0)


def give_back_freed_memory(smallest: int = LARGE) -> None:
    """Do it now, and for blocks of that size or more from now on. Only glibc needs telling."""
    if IS_GLIBC:
        libc = ctypes.CDLL(None)
        libc.mallopt(MMAP_THRESHOLD, smallest)
        libc.mallopt(TRIM_THRESHOLD, 16 * LARGE)
    trim()
