"""Mistakes with a loss scaler that would otherwise pass in silence."""

import math
from collections.abc import Iterable

import torch
from torch.optim import Optimizer

from minitrain.parallel.backward_pass import after_backward
from minitrain.torch_internals import version_of


def check_settings(
    scale: float, growth: float, backoff: float, interval: int, min_scale: float
) -> None:
    limits = torch.finfo(torch.float32)
    if not limits.smallest_normal <= min_scale <= limits.max:
        raise ValueError(f"min_scale must be a positive number that fp32 holds, not {min_scale}")
    # A saved scale has been rounded to fp32, which can leave it a hair below the floor.
    if not min_scale * (1 - limits.eps) <= scale <= limits.max:
        raise ValueError(
            f"the scale must be finite and at least min_scale, {min_scale}: not {scale}"
        )
    if not 0 < backoff < 1:
        raise ValueError(f"backoff_factor must be between 0 and 1, not {backoff}")
    if not 1 < growth < math.inf:
        raise ValueError(f"growth_factor must be above 1, not {growth}")
    if not interval >= 1:
        raise ValueError(f"growth_interval must be at least 1, not {interval}")


def refuse_backward_into(unscaled: Iterable[Optimizer]) -> None:
    """Make the backward pass that is starting fail if it adds to these optimizers' gradients."""
    parameters = [p for each in unscaled for group in each.param_groups for p in group["params"]]

    def versions() -> list[tuple[int, int] | None]:
        return [None if p.grad is None else (id(p.grad), version_of(p.grad)) for p in parameters]

    def compare() -> None:
        if versions() != before:
            raise RuntimeError(
                "backward has added scaled gradients to unscaled ones: "
                "call unscale_ after the last backward of a step"
            )

    if before := versions():
        after_backward(compare)
