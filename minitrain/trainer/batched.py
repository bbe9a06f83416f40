"""Tuning for CUDA: AdamW, clipping and unscaling, with one kernel for many tensors.

Launching a kernel takes some microseconds, however small its tensor is, and a model has hundreds
of small ones. torch's `_foreach` operations take a list. The arithmetic is that of optim.py and
loss_scaler.py, which are the ones to read. These serve only the trainer, whose gradients are
dense, in fp32 and on one device, and are either all shards or all whole.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from minitrain.marks import is_shard
from minitrain.optim import AdamW
from minitrain.parallel.collectives import from_every_rank
from minitrain.precision.loss_scaler import LossScaler
from minitrain.trainer.config import TrainConfig

BATCH = 2**24  # elements. It bounds the square roots, which exist all at once, to 64 MB.


def suits(config: TrainConfig) -> bool:
    """The other methods step one tensor, or one piece of it, at a time."""
    one_at_a_time = config.offload or config.step_in_backward or not config.has_plain_adamw
    return config.device.startswith("cuda") and not one_at_a_time


class BatchedAdamW(AdamW):
    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            by_step = defaultdict(list)  # a weight that once had no gradient is a step behind
            for weight in (p for p in group["params"] if p.grad is not None):
                if not (state := self.state[weight]):
                    state.update(step=0, exp_avg=torch.zeros_like(weight))
                    state["exp_avg_sq"] = torch.zeros_like(weight)
                state["step"] = int(state["step"]) + 1
                by_step[state["step"]].append(weight)
            for step, weights in by_step.items():
                for batch in _batches(weights):
                    self._update_all(batch, step, group)

    def _update_all(self, weights: list[Tensor], step: int, group: dict[str, Any]) -> None:
        lr, (beta1, beta2) = group["lr"], group["betas"]
        gradients = _gradients(weights)
        means = [self.state[weight]["exp_avg"] for weight in weights]
        mean_squares = [self.state[weight]["exp_avg_sq"] for weight in weights]

        torch._foreach_lerp_(means, gradients, 1 - beta1)
        torch._foreach_mul_(mean_squares, beta2)
        torch._foreach_addcmul_(mean_squares, gradients, gradients, 1 - beta2)
        typical_sizes = torch._foreach_sqrt(mean_squares)
        torch._foreach_div_(typical_sizes, [(1 - beta2**step) ** 0.5] * len(weights))
        torch._foreach_add_(typical_sizes, group["eps"])
        torch._foreach_mul_(weights, 1 - lr * group["weight_decay"])
        torch._foreach_addcdiv_(weights, means, typical_sizes, -lr / (1 - beta1**step))


class BatchedLossScaler(LossScaler):
    @torch.no_grad()
    def unscale_(self, optimizer: Optimizer) -> None:
        parameters = [p for group in optimizer.param_groups for p in group["params"]]
        torch._foreach_mul_(_gradients(parameters), 1 / self._scale)
        # No sum of fp32 squares overflows float64, so the norm is finite if all gradients are.
        self._overflowed[optimizer] = not _norm(parameters).isfinite()


@torch.no_grad()
def clip_grad_norm_(parameters: Sequence[Tensor], max_norm: float) -> Tensor:
    norm = _norm(parameters)
    torch._foreach_mul_(_gradients(parameters), (max_norm / (norm + 1e-6)).clamp(max=1.0).float())
    return norm.float()


def _norm(parameters: Sequence[Tensor]) -> Tensor:
    norms = torch._foreach_norm(_gradients(parameters), 2, torch.float64)
    squared = torch.stack(norms).square().sum()
    if is_shard(parameters[0]):
        squared = from_every_rank(squared, "clipping or unscaling the gradients").sum()
    return squared.sqrt()


def _gradients(parameters: Sequence[Tensor]) -> list[Tensor]:
    return [p.grad for p in parameters if p.grad is not None]


def _batches(weights: list[Tensor]) -> Iterator[list[Tensor]]:
    batch: list[Tensor] = []
    size = 0
    for weight in weights:
        if batch and size + weight.numel() > BATCH:
            yield batch
            batch, size = [], 0
        batch.append(weight)
        size += weight.numel()
    yield batch
