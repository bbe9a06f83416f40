"""Hooks into all of torch, for habits with parameters that have masters or are spread over ranks.

They see every model and optimizer in the process, and leave all other parameters alone.
"""

from collections.abc import Iterable
from functools import cache, wraps
from typing import Any

from torch import Tensor, nn
from torch.nn.modules.module import (
    register_module_module_registration_hook,
    register_module_parameter_registration_hook,
)
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from minitrain.marks import master_of
from minitrain.stock_clipping import before_stock_clipping

# The `Pair`s of precision/weight_pair.py, by the id of a living weight and by that of its master.
pairs: dict[int, Any] = {}
registrations = 0  # counts the parameters and submodules that any module has been given


def pair_of(tensor: Tensor) -> Any:
    return pairs.get(id(tensor))


def gradient_holders(parameters: Iterable[Tensor]) -> list[Tensor]:
    """Put each weight's master in its place, unless that master is listed as well."""
    parameters = list(parameters)
    listed = set(map(id, parameters))
    return [p if id(master := master_of(p)) in listed else master for p in parameters]


@cache
def follow_habits() -> None:
    """Step in before every clipping, optimizer step and `zero_grad`, from now on."""
    before_stock_clipping(gradient_holders)
    register_optimizer_step_pre_hook(_before_step)
    register_module_parameter_registration_hook(_count_registration)
    register_module_module_registration_hook(_count_registration)
    stock_zero_grad = nn.Module.zero_grad

    # It is replaced for all modules, since the one that is asked may only contain our model.
    @wraps(stock_zero_grad)
    def zero_grad(self: nn.Module, set_to_none: bool = True) -> None:
        stock_zero_grad(self, set_to_none)
        for master in (pair.master for p in self.parameters() if (pair := pair_of(p))):
            if master.grad is not None:
                master.grad = None if set_to_none else master.grad.detach().zero_()

    nn.Module.zero_grad = zero_grad  # type: ignore[method-assign]


def holds(optimizer: Optimizer, parameter: Tensor) -> bool:
    return any(each is parameter for each in parameters_of(optimizer))


def _count_registration(*_: Any) -> None:
    global registrations
    registrations += 1


def _before_step(optimizer: Optimizer, *_: Any) -> None:
    for parameter in parameters_of(optimizer):
        if (pair := pair_of(parameter)) is None:
            continue
        if parameter is pair.master:
            pair.take_up_writes()
            pair.stepped = True
        elif pair.master.grad is not None and not holds(optimizer, pair.master):
            raise RuntimeError(
                f"the optimizer has the model's own {pair.name}, whose gradient goes to its "
                "master: make the optimizer from the parameters() of MasterWeights"
            )


def parameters_of(optimizer: Optimizer) -> Iterable[Tensor]:
    groups = getattr(optimizer, "param_groups", [])  # it has none if its constructor failed
    return (parameter for group in groups for parameter in group["params"])
