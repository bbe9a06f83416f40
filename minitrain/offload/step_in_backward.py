"""The optimizer's step inside backward: each gradient is used, and freed, as soon as it is final.

An ordinary backward piles up every gradient before the first is used. But Adam's step of one
weight needs only that weight's gradient, and backward is done with a weight once it has delivered
that. So we can step at once, and the gradients of the whole model never exist together.

Whatever needs all the gradients before the first step is ruled out: clipping by the norm, and a
loss scaler, which skips the step if any of them has overflowed.
"""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from minitrain.parallel.data_parallel import is_replica
from minitrain.precision.loss_scaler import refusing_scaled_losses


def step_in_backward(loss: Tensor, optimizer: Optimizer) -> None:
    """Do the work of `loss.backward()`, `optimizer.step()` and `optimizer.zero_grad()`.

    The weights get the same bits, if the optimizer treats each parameter by itself, as AdamW and
    SGD do. The loss must not be scaled.
    """
    stepped: set[Tensor] = set()

    def step(group: dict[str, Any], parameter: Tensor) -> None:
        if parameter in stepped:
            raise RuntimeError(
                "a weight got a second gradient after its step: in place of a reentrant "
                "checkpoint, use minitrain.recompute"
            )
        stepped.add(parameter)
        step_only(parameter, group, optimizer, optimizer.step)
        parameter.grad = None

    with ExitStack() as hooks, refusing_scaled_losses():
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                # Under `DataParallel`, the other ranks' gradients are in only when backward ends.
                if parameter.requires_grad and not is_replica(parameter):
                    hook = partial(step, group)
                    hooks.enter_context(parameter.register_post_accumulate_grad_hook(hook))
        loss.backward()

    optimizer.step()  # for those, and for gradients that only an earlier backward has written
    optimizer.zero_grad()


def step_only(
    parameter: Tensor, group: dict[str, Any], optimizer: Optimizer, step: Callable[[], Any]
) -> None:
    """Call `step` while the optimizer knows just this parameter, with the settings of `group`."""
    groups, optimizer.param_groups = optimizer.param_groups, [group | {"params": [parameter]}]
    try:
        step()
    finally:
        optimizer.param_groups = groups
