"""Mixed precision: compute in 16 bits, and lose neither small gradients nor small updates.

A gradient under 3e-8 is zero in fp16, so `LossScaler` multiplies the loss, and with it every
gradient. An update under 1/2048 of an fp16 weight can be rounded away, so `MasterWeights` gives the
optimizer fp32 copies to step. bf16 has the range of fp32, and needs only the masters.

    masters = MasterWeights(model, torch.float16)
    optimizer = torch.optim.AdamW(masters.parameters())
    scaler = LossScaler()
    for batch in batches:
        scaler.scale(loss_of(model, batch)).backward()
        finite = scaler.unscale_(masters.parameters())
        if finite:
            optimizer.step()
            masters.copy_to_model()
        scaler.update(finite)
        optimizer.zero_grad()

Left out, and where the engine in minitrain/precision/ has it:
- saving the scale, other factors than 2, and calls in the wrong order: loss_scaler.py
- saving and loading the masters, and batch norms, which need fp32: master_weights.py
- weights that are loaded or unfrozen after the masters were made: master_weights.py
- writing to the model's weights, which `copy_to_model` undoes here: master_weights.py
- half-precision arithmetic that is fast and accurate on a CPU: tensor_cores.py
"""

from collections.abc import Iterable, Iterator

import torch
import torch.distributed as dist
from torch import Tensor, nn


class LossScaler:
    """Search for the largest loss scale at which the gradients do not overflow."""

    def __init__(self, init_scale: float = 2.0**16, growth_interval: int = 2000) -> None:
        # Multiplying by a power of two changes only a float's exponent, so it rounds nothing.
        self.loss_scale = init_scale
        self.growth_interval = growth_interval
        self.finite_steps = 0  # since the scale last changed

    def scale(self, loss: Tensor) -> Tensor:
        """Return the loss to call `backward` on."""
        return loss.float() * self.loss_scale

    def unscale_(self, parameters: Iterable[Tensor]) -> bool:
        """Bring fp32 gradients back to their true size. Return whether all of them are finite."""
        parameters = list(parameters)
        overflows = torch.zeros((), device=parameters[0].device if parameters else None)
        for parameter in parameters:
            if parameter.grad is not None:
                parameter.grad *= 1 / self.loss_scale
                overflows += ~parameter.grad.isfinite().all()

        # With sharded gradients, perhaps only one rank sees the overflow. All must skip the step.
        if dist.is_initialized():
            dist.all_reduce(overflows)
        return overflows.item() == 0

    def update(self, finite: bool) -> None:
        """Halve the scale after an overflow, and double it after a long stretch without one."""
        if finite:
            self.finite_steps += 1
            if self.finite_steps == self.growth_interval:
                self.loss_scale *= 2
                self.finite_steps = 0
        elif self.loss_scale > 1:
            self.loss_scale /= 2
            self.finite_steps = 0
        else:
            raise FloatingPointError("even unscaled gradients overflow: the model has diverged")


class MasterWeights:
    """Turn the model's parameters into `dtype`, and keep an fp32 master of each trainable one.

    A weight and its master share one fp32 gradient, so you can clip or clear it through either.
    """

    def __init__(self, model: nn.Module, dtype: torch.dtype) -> None:
        self.masters: list[Master] = []
        for weight in model.parameters():
            if weight.requires_grad:
                # Copy first and round afterwards, so that the master starts with all its digits.
                master = Master(weight.data.to(torch.float32, copy=True))
                master.weight = weight
                master.register_hook(refuse_gradient)
                self.masters.append(master)
                keep_gradient_in_fp32(weight, dtype)
            if weight.is_floating_point():
                weight.data = weight.data.to(dtype)

    def parameters(self) -> Iterator[nn.Parameter]:
        """Yield the masters, for the optimizer."""
        return iter(self.masters)

    @torch.no_grad()
    def copy_to_model(self) -> None:
        """Round each master into its weight. Call this after every step of the optimizer."""
        for master in self.masters:
            master.weight.copy_(master)


class Master(nn.Parameter):
    """An fp32 copy of `weight`. Reading or setting its `.grad` reads or sets the weight's."""

    weight: Tensor

    @property
    def grad(self) -> Tensor | None:
        return self.weight.grad

    @grad.setter
    def grad(self, gradient: Tensor | None) -> None:
        self.weight.grad = gradient


def keep_gradient_in_fp32(weight: Tensor, dtype: torch.dtype) -> None:
    """Widen `weight.grad` as soon as backward has written it. Micro-batches then add up in fp32."""

    def widen(weight: Tensor) -> None:
        if weight.grad is not None:
            weight.grad = weight.grad.float()

    def round_to_dtype(gradient: Tensor | None) -> Tensor | None:
        return None if gradient is None else gradient.to(dtype).to(gradient.dtype)

    weight.grad_dtype = None  # or torch insists that a gradient has the type of its weight
    weight.register_post_accumulate_grad_hook(widen)
    # Without a `grad_dtype`, autograd no longer rounds a gradient that arrives in fp32.
    # We round it ourselves, so that each micro-batch gives the bits of a plain half model.
    weight.register_hook(round_to_dtype)


def refuse_gradient(_gradient: Tensor) -> None:
    """Backward calls this if it reaches a master, whose own gradient nobody would ever read."""
    raise RuntimeError("the loss uses a master: compute it from the model's weights")
