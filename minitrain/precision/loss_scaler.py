"""Dynamic loss scaling: keep fp16 gradients inside the range that fp16 can hold.

Multiplying the loss by a scale multiplies every gradient by it, which lifts small ones clear of
zero. The best scale is the largest that does not overflow, and the scaler finds it by trying: it
backs off after an overflow, and grows after a stretch without one.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from minitrain.buffer_backup import BufferBackup
from minitrain.parallel.shard import sum_over_gradients
from minitrain.pieces import multiply_, piece_by_piece
from minitrain.precision.scaler_checks import Unscaled, check_settings, refuse_backward_into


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
        self._overflowed: dict[Optimizer, bool] = {}  # has those unscaled since the last `update`
        self._stepped: set[Optimizer] = set()
        self._unscaled, self._buffers = Unscaled(), BufferBackup()

    def scale(self, loss: Tensor) -> Tensor:
        """Return the loss to call `backward` on."""
        scaled = loss.to(torch.promote_types(loss.dtype, torch.float32)) * self._scale
        if scaled.requires_grad:
            scaled.register_hook(self._before_backward)
        return scaled

    @torch.no_grad()
    def unscale_(self, optimizer: Optimizer) -> None:
        """Bring the optimizer's gradients back to their true size, and look for overflow."""
        if optimizer in self._overflowed:
            raise RuntimeError("these gradients are unscaled already: call update() after a step")
        if not self._overflowed:  # the step's first optimizer
            self._unscaled = Unscaled()
        parameters = [p for group in optimizer.param_groups for p in group["params"]]
        if any(p.grad is not None and p.grad.dtype == torch.float16 for p in parameters):
            raise ValueError("fp16 gradients would underflow when unscaled: use MasterWeights")
        gradients = self._unscaled.claim(parameters)  # less those shared with an earlier optimizer
        multiply_(gradients, _round_to_fp32(1 / self._scale))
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
        """Choose the next scale. Raise `FloatingPointError` if even `min_scale` overflows."""
        if not self._overflowed:
            raise RuntimeError("there is nothing to update from: call step(optimizer) first")
        overflowed = any(self._overflowed.values())
        self._overflowed.clear()
        self._stepped.clear()
        self._buffers.end_step(overflowed)

        if overflowed:
            self._healthy_steps = 0
            if self._scale <= _round_to_fp32(self.min_scale):
                raise FloatingPointError(
                    f"gradients are not finite even at the lowest loss scale, {self._scale:g}: "
                    "the model has diverged, or its forward pass overflows"
                )
            self._scale = _round_to_fp32(max(self._scale * self.backoff_factor, self.min_scale))
        else:
            self._healthy_steps += 1
            if self._healthy_steps >= self.growth_interval:
                self._healthy_steps = 0
                grown = _round_to_fp32(self._scale * self.growth_factor)
                if math.isfinite(grown):
                    self._scale = grown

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

    def _configure(self, scale: float, growth: float, backoff: float, interval: int) -> None:
        check_settings(scale, growth, backoff, interval, self.min_scale)
        self._scale = _round_to_fp32(scale)
        self.growth_factor: float = growth
        self.backoff_factor: float = backoff
        self.growth_interval: int = interval

    def _before_backward(self, _: Tensor) -> None:
        refuse_backward_into(self._overflowed.keys() - self._stepped)
        if self._overflowed:
            self._unscaled.follow_backward()


def _round_to_fp32(number: float) -> float:
    return torch.tensor(number, dtype=torch.float64, device="cpu").float().item()


@piece_by_piece
def _is_not_finite(gradient: Tensor) -> Tensor:
    # Zero times a finite number is zero, but times inf or NaN it is NaN. Faster than `isfinite`.
    return (gradient * 0).sum().isnan()
