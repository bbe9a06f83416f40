"""Dynamic loss scaling: keep fp16 gradients inside the range that fp16 can hold.

Multiplying the loss by a scale multiplies every gradient by it, which lifts small ones clear of
zero. The best scale is the largest that does not overflow, and the scaler finds it by trying: it
backs off after an overflow, and grows after a stretch without one.

Micikevicius et al., Mixed Precision Training: https://arxiv.org/abs/1710.03740
"""

import gc
import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from minitrain.common.master_links import master_of
from minitrain.common.pieces import multiply_, piece_by_piece
from minitrain.common.rank_state import rank_state
from minitrain.common.torch_internals import after_backward, version_of
from minitrain.parallel.shard import sum_over_gradients


class LossScaler:
    """A loss scale that adapts, with the methods and the state dict of `torch.amp.GradScaler`.

    One step is `scale(loss).backward()`, then `unscale_(optimizer)` if the gradients are to be
    clipped, then `step(optimizer)` and `update()`. On shards, all ranks step or skip together.
    """

    _scale: float  # always a number that fp32 can hold

    def __init__(
        self,
        init_scale: float = 2.0**16,
        growth_factor: float = 2.0,
        backoff_factor: float = 0.5,
        growth_interval: int = 2000,
        min_scale: float = 1.0,
    ) -> None:
        self.min_scale = min_scale
        self._configure(init_scale, growth_factor, backoff_factor, growth_interval)
        self._healthy_steps = 0

        # What has happened in this step. `update` clears it all.
        self._losses: list[Tensor] = []
        self._overflowed: dict[Optimizer, bool] = {}  # for each optimizer that has been unscaled
        self._stepped: set[Optimizer] = set()
        # Two optimizers may share a parameter, whose gradient must be unscaled only once.
        self._unscaled: set[Tensor] = set()
        self._mixed: set[Tensor] = set()  # unscaled, but a later backward has added to them

    def scale(self, loss: Tensor) -> Tensor:
        """Return the loss to call `backward` on."""
        scaled = loss.to(torch.promote_types(loss.dtype, torch.float32)) * self._scale
        if scaled.requires_grad:
            scaled.register_hook(self._check_backward)
            self._losses.append(loss.detach())
        return scaled

    @torch.no_grad()
    def unscale_(self, optimizer: Optimizer) -> None:
        """Bring the optimizer's gradients back to their true size, and look for overflow."""
        if optimizer in self._overflowed:
            raise RuntimeError("these gradients are unscaled already: call update() after a step")
        parameters = _parameters_of([optimizer])
        gradients = {p: p.grad for p in parameters if p.grad is not None}
        if any(gradient.dtype == torch.float16 for gradient in gradients.values()):
            raise ValueError("fp16 gradients would underflow when unscaled: use MasterWeights")
        if any(p in self._mixed and not _is_cleared(p) for p in gradients):
            raise RuntimeError(
                "backward has added scaled gradients to unscaled ones: "
                "if optimizers share a weight, call zero_grad between them"
            )

        still_scaled = [gradient for p, gradient in gradients.items() if p not in self._unscaled]
        multiply_(still_scaled, _round_to_fp32(1 / self._scale))
        self._unscaled.update(gradients)
        # Check after unscaling: with a scale below 1, unscaling can itself overflow.
        self._overflowed[optimizer] = bool(sum_over_gradients(parameters, _is_not_finite))

    def step(self, optimizer: Optimizer) -> bool:
        """Step the optimizer unless a gradient overflowed. Return whether it stepped."""
        if optimizer in self._stepped:
            raise RuntimeError("this optimizer has had its step: call update() before the next")
        if optimizer not in self._overflowed:
            self.unscale_(optimizer)
        self._stepped.add(optimizer)
        if self._overflowed[optimizer]:
            return False
        optimizer.step()
        return True

    def update(self) -> None:
        """Choose the next scale, and end the step.

        Raise `FloatingPointError` if even `min_scale` overflows, or if an overflow in forward has
        spoiled one of the model's buffers.
        """
        if not self._overflowed:
            raise RuntimeError("there is nothing to update from: call step(optimizer) first")
        overflowed, losses = self._overflowed, self._losses
        self._losses, self._overflowed, self._stepped = [], {}, set()
        self._unscaled, self._mixed = set(), set()

        if any(overflowed.values()):
            self._back_off()
            if not all(loss.isfinite().all() for loss in losses):
                _check_buffers(_parameters_of(overflowed))
        else:
            self._healthy_steps += 1
            if self._healthy_steps >= self.growth_interval:
                self._grow()

    def get_scale(self) -> float:
        """Return the current scale."""
        return self._scale

    def state_dict(self) -> dict[str, Any]:
        """Return the state, under `GradScaler`'s names."""
        return {
            "scale": self._scale,
            "growth_factor": self.growth_factor,
            "backoff_factor": self.backoff_factor,
            "growth_interval": self.growth_interval,
            "_growth_tracker": self._healthy_steps,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Continue from a state of ours or of `GradScaler`'s."""
        self._configure(
            state["scale"],
            state["growth_factor"],
            state["backoff_factor"],
            state["growth_interval"],
        )
        self._healthy_steps = state["_growth_tracker"]

    def _back_off(self) -> None:
        self._healthy_steps = 0
        if self._scale <= _round_to_fp32(self.min_scale):
            raise FloatingPointError(
                f"gradients are not finite even at the lowest loss scale, {self._scale:g}: "
                "the model has diverged, or its forward pass overflows"
            )
        self._scale = _round_to_fp32(max(self._scale * self.backoff_factor, self.min_scale))

    def _grow(self) -> None:
        self._healthy_steps = 0
        grown = _round_to_fp32(self._scale * self.growth_factor)
        if math.isfinite(grown):
            self._scale = grown

    def _configure(self, scale: float, growth: float, backoff: float, interval: int) -> None:
        fp32, floor = torch.finfo(torch.float32), self.min_scale
        if not fp32.smallest_normal <= floor <= fp32.max:
            raise ValueError(f"min_scale must be a positive number that fp32 holds, not {floor}")
        # A saved scale has been rounded to fp32, which can leave it a hair below the floor.
        if not floor * (1 - fp32.eps) <= scale <= fp32.max:
            raise ValueError(
                f"the scale must be finite and at least min_scale, {floor}: not {scale}"
            )
        if not 0 < backoff < 1:
            raise ValueError(f"backoff_factor must be between 0 and 1, not {backoff}")
        if not 1 < growth < math.inf:
            raise ValueError(f"growth_factor must be above 1, not {growth}")
        if not interval >= 1:
            raise ValueError(f"growth_interval must be at least 1, not {interval}")
        self._scale = _round_to_fp32(scale)
        self.growth_factor: float = growth
        self.backoff_factor: float = backoff
        self.growth_interval: int = interval

    def _check_backward(self, _: Tensor) -> None:
        """As backward begins, see to it that its scaled gradients are not taken for true ones."""
        if rank_state().get("stepping in backward"):
            raise RuntimeError(
                "a loss scaler must see every gradient before the first step, so it cannot go with "
                "step_in_backward: use bf16, which needs no scaler, or step after backward"
            )
        if not self._overflowed:  # the usual case: nothing has been unscaled yet
            return

        # This pass may be for another optimizer, as in a GAN. So look at what it really changes.
        self._unscaled = {p for p in self._unscaled if not _is_cleared(p)}
        self._mixed &= self._unscaled
        about_to_step = set(_parameters_of(self._overflowed.keys() - self._stepped))
        before = {p: _gradient_version(p) for p in about_to_step | self._unscaled}

        def compare() -> None:
            changed = {p for p in before if _gradient_version(p) != before[p]}
            if changed & about_to_step:
                raise RuntimeError(
                    "backward has added scaled gradients to unscaled ones: "
                    "call unscale_ after the last backward of a step"
                )
            self._mixed |= changed

        after_backward(compare)


@contextmanager
def refusing_scaled_losses() -> Iterator[None]:
    """Make the backward pass of a scaled loss fail before it has reached any weight."""
    rank_state()["stepping in backward"] = True
    try:
        yield
    finally:
        rank_state()["stepping in backward"] = False


def _check_buffers(parameters: list[Tensor]) -> None:
    """Raise an error if the model that has these parameters has NaN or infinity in a buffer.

    A batch norm updates its running averages in forward, so skipping the step does not save them
    from an overflow there. They stay NaN for good, and it shows only when the model is evaluated.
    """
    # A parameter does not know its module, so we ask Python for all of them. That is slow, but it
    # happens only when the loss itself was not finite. Some may have failed in their `__init__`.
    everything = gc.get_objects()
    modules = [m for m in everything if issubclass(type(m), nn.Module) and "training" in vars(m)]
    trained = set(parameters)
    for module in modules:
        if any(master_of(weight) in trained for weight in module.parameters()):
            for name, buffer in module.named_buffers():
                has_values = buffer.is_floating_point() and not (buffer.is_meta or buffer.is_sparse)
                if has_values and not (buffer < math.inf).all():  # a mask may well hold -inf
                    raise FloatingPointError(
                        f"the forward pass overflowed, and {type(module).__name__}'s {name} is no "
                        "longer finite: reset it or load a checkpoint, and consider bf16"
                    )


def _parameters_of(optimizers: Iterable[Optimizer]) -> list[Tensor]:
    return [p for each in optimizers for group in each.param_groups for p in group["params"]]


def _is_cleared(parameter: Tensor) -> bool:
    return parameter.grad is None or not parameter.grad.any()


def _gradient_version(parameter: Tensor) -> tuple[int, int] | None:
    """Return something that changes whenever the gradient is replaced or written to."""
    return None if parameter.grad is None else (id(parameter.grad), version_of(parameter.grad))


def _round_to_fp32(number: float) -> float:
    return torch.tensor(number, dtype=torch.float64, device="cpu").float().item()


@piece_by_piece
def _is_not_finite(gradient: Tensor) -> Tensor:
    # Zero times a finite number is zero, but times inf or NaN it is NaN. Faster than `isfinite`.
    return (gradient * 0).sum().isnan()
