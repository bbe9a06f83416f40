"""From gradients to new weights: AdamW, clipping, and the learning-rate schedule.

Adam: https://arxiv.org/abs/1412.6980
AdamW: https://arxiv.org/abs/1711.05101
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer, ParamsT

from minitrain.common.master_links import master_of
from minitrain.common.pieces import batches, multiply_, piece_by_piece
from minitrain.common.rounding import same_rounding_everywhere
from minitrain.parallel.shard import sum_over_gradients


class AdamW(Optimizer):
    """Adam with decoupled weight decay. On Linux, it has the bits of `torch.optim.AdamW`."""

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
    ) -> None:
        settings = {"lr": lr, "eps": eps, "weight_decay": weight_decay}
        for name, value in settings.items():
            if not value >= 0:
                raise ValueError(f"{name} must be 0 or more, not {value}")
        if len(betas) != 2 or not all(0 <= beta < 1 for beta in betas):
            raise ValueError(f"betas must be two numbers, at least 0 and below 1, not {betas}")
        super().__init__(params, {**settings, "betas": betas})

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update every parameter that has a gradient."""
        loss = closure() if closure else None
        with torch.no_grad(), same_rounding_everywhere():
            for group in self.param_groups:
                for weights in batches([p for p in group["params"] if p.grad is not None]):
                    self._update(weights, group)
        return loss

    def _update(self, weights: list[Any], group: dict[str, Any]) -> None:
        """Step a few weights. `_foreach_add_(xs, y)` does `x.add_(y)` for each x, and so on."""
        lr, (beta1, beta2) = group["lr"], group["betas"]
        states = [self.state[weight] for weight in weights]
        for weight, state in zip(weights, states, strict=True):
            if not state:  # under torch's names, so that its state dicts load
                state["step"] = 0
                state["exp_avg"] = torch.zeros_like(weight)
                state["exp_avg_sq"] = torch.zeros_like(weight)
            state["step"] = int(state["step"]) + 1
        gradients = [w.grad for w in weights]
        steps = [state["step"] for state in states]
        means = [state["exp_avg"] for state in states]
        mean_squares = [state["exp_avg_sq"] for state in states]

        # mean = beta1 * mean + (1 - beta1) * gradient, and likewise for the gradient's square.
        torch._foreach_lerp_(means, gradients, 1 - beta1)
        multiply_(mean_squares, beta2)
        torch._foreach_addcmul_(mean_squares, gradients, gradients, value=1 - beta2)

        # Both averages start at zero, so they fall short by a factor of 1 - beta**step.
        typical_sizes = torch._foreach_sqrt(mean_squares)
        torch._foreach_div_(typical_sizes, [(1 - beta2**step) ** 0.5 for step in steps])
        torch._foreach_add_(typical_sizes, group["eps"])
        rates = [float(-lr / (1 - beta1**step)) for step in steps]

        # Decay, and then weight += rate * mean / typical_size.
        multiply_(weights, 1 - lr * group["weight_decay"])
        torch._foreach_addcdiv_(weights, means, typical_sizes, rates)


def decay_groups(parameters: Iterable[Tensor]) -> list[dict[str, Any]]:
    """Group parameters for an optimizer so that matrices decay, and biases and norms do not."""
    parameters = list(parameters)
    return [
        {"params": [p for p in parameters if p.dim() >= 2]},
        {"params": [p for p in parameters if p.dim() < 2], "weight_decay": 0.0},
    ]


@torch.no_grad()
def clip_grad_norm_(params: Tensor | Iterable[Tensor], max_norm: float) -> Tensor:
    """Shrink all gradients by one factor until, as one long vector, they are within `max_norm`.

    Return the length that they had. On shards it is the whole model's, and every rank must call.
    """
    if not max_norm >= 0:
        raise ValueError(f"max_norm must be 0 or more, not {max_norm}")
    given = [params] if isinstance(params, Tensor) else params
    # Count each gradient once. A half weight shares its gradient with its master (chapter 5).
    parameters = list({master_of(p): p for p in given}.values())
    norm = sum_over_gradients(parameters, _sum_of_squares).sqrt()
    factor = (max_norm / (norm + 1e-6)).clamp(max=1.0).float()
    multiply_([p.grad for p in parameters if p.grad is not None], factor)
    return norm.float()


@piece_by_piece  # or the float64 copy of an embedding would be twice its size
def _sum_of_squares(gradient: Tensor) -> Tensor:
    # In float32, the square of 1e20 overflows, and a sum depends visibly on its order.
    wide = gradient.flatten().to(torch.float32 if gradient.is_mps else torch.float64)
    return wide @ wide


def learning_rate(step: int, steps: int, peak: float, warmup: int | None = None) -> float:
    """Return the rate for `step`, which counts from 1 to `steps`.

    It climbs over the first tenth of the run, or else over `warmup` steps. It then holds, and
    falls towards zero over the last half.
    """
    warm_up = step / (0.1 * steps if warmup is None else max(warmup, 1))
    decay = (steps - step + 1) / (0.5 * steps)
    return peak * min(warm_up, 1.0, decay)
