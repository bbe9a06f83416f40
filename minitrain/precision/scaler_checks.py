"""Mistakes with a loss scaler that would otherwise pass in silence."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.optim import Optimizer

from minitrain.parallel.backward_pass import after_backward
from minitrain.rank_state import rank_state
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
    if rank_state().get("stepping in backward"):
        raise RuntimeError(
            "a loss scaler must see every gradient before the first step, so it cannot go with "
            "step_in_backward: use bf16, which needs no scaler, or step after backward"
        )

    def refuse(_: list[Tensor]) -> None:
        raise _scaled_onto_unscaled("call unscale_ after the last backward of a step")

    parameters = [p for each in unscaled for group in each.param_groups for p in group["params"]]
    _if_backward_adds_to(parameters, refuse)


@contextmanager
def refusing_scaled_losses() -> Iterator[None]:
    """Make the backward pass of a scaled loss fail before it has reached any weight."""
    rank_state()["stepping in backward"] = True
    try:
        yield
    finally:
        rank_state()["stepping in backward"] = False


class Unscaled:
    """The parameters whose gradients this step has unscaled. Two optimizers may share one."""

    def __init__(self) -> None:
        self.done: set[Tensor] = set()
        self.mixed: set[Tensor] = set()  # a later backward has added to these

    def claim(self, parameters: Sequence[Tensor]) -> list[Tensor]:
        """Return the gradients that are still scaled, and count them as unscaled from now on."""
        if any(p in self.mixed and not _is_cleared(p) for p in parameters):
            raise _scaled_onto_unscaled("if optimizers share a weight, call zero_grad between them")
        new = {p: p.grad for p in parameters if p.grad is not None and p not in self.done}
        self.done.update(new)
        return list(new.values())

    def follow_backward(self) -> None:
        """The backward pass that is starting fills cleared gradients with scaled ones again."""
        self.done = {p for p in self.done if not _is_cleared(p)}
        self.mixed &= self.done
        _if_backward_adds_to(list(self.done), self.mixed.update)


def _is_cleared(parameter: Tensor) -> bool:
    return parameter.grad is None or not parameter.grad.any()


def _if_backward_adds_to(parameters: list[Tensor], act: Callable[[list[Tensor]], None]) -> None:
    """When the running backward pass ends, call `act` with those whose gradients it changed."""

    def state(parameter: Tensor) -> tuple[int, int] | None:
        return None if parameter.grad is None else (id(parameter.grad), version_of(parameter.grad))

    def compare() -> None:
        if changed := [p for p in before if state(p) != before[p]]:
            act(changed)

    if before := {p: state(p) for p in parameters}:
        after_backward(compare)


def _scaled_onto_unscaled(remedy: str) -> RuntimeError:
    return RuntimeError(f"backward has added scaled gradients to unscaled ones: {remedy}")
