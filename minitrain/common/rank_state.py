"""State that each rank has for itself.

A global variable would do for a real rank, which is a process. Simulated ranks share one process.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import torch.distributed as dist

T = TypeVar("T")

_of_this_process: dict[str, Any] = {}


def rank_state() -> dict[str, Any]:
    """Return the dict that belongs to the rank which is running."""
    return getattr(dist.group.WORLD, "rank_state", _of_this_process)


def own(name: str, make: Callable[[], T]) -> T:
    """Return this rank's value of `name`, which `make` gives the first time."""
    if name not in (state := rank_state()):
        state[name] = make()
    return state[name]


def is_simulated() -> bool:
    return rank_state() is not _of_this_process


def on_this_rank(hook: Callable[..., T]) -> Callable[..., T | None]:
    """Keep one of torch's global hooks from hearing the other simulated ranks."""
    state = rank_state()
    return lambda *args: hook(*args) if rank_state() is state else None
