"""Noticing that a model has changed since it was wrapped.

`DataParallel` and `Sharded` lay out their buffers for the parameters that they are given. One that
is added later would never be averaged over the ranks, and one that is cast would no longer fit.
"""

from typing import Any

from torch import Tensor, nn


class Structure:
    """Note which parameters `module` has now, and their shapes, types and devices.

    Their values may change, and they may be frozen and unfrozen. `wrapper` is named in the error.
    """

    def __init__(self, module: nn.Module, wrapper: str) -> None:
        self.module, self.wrapper = module, wrapper
        named = module.named_parameters(remove_duplicate=False)
        self.noted = {name: (parameter, _form(parameter)) for name, parameter in named}

    def check(self) -> None:
        """Raise an error if the module's parameters are no longer the ones that were noted."""
        now = dict(self.module.named_parameters(remove_duplicate=False))
        for name, parameter in now.items():
            if not isinstance(parameter, nn.Parameter):
                continue  # it stands in for the length of a call, as under `functional_call`
            if name not in self.noted:
                raise self._error(name, "added")
            noted, form = self.noted[name]
            if parameter is not noted:
                raise self._error(name, "replaced")
            if _form(parameter) != form:
                raise self._error(name, "cast, moved or resized")
        if removed := self.noted.keys() - now.keys():
            raise self._error(min(removed), "removed")

    def _error(self, name: str, change: str) -> RuntimeError:
        return RuntimeError(
            f"{name} was {change} after {self.wrapper}: finish the model first, and then wrap it. "
            "To set values, use load_state_dict"
        )


def _form(parameter: Tensor) -> tuple[Any, ...]:
    # A dimension of length 1 may have any stride, so ask only whether the order is the usual one.
    return parameter.shape, parameter.dtype, parameter.device, parameter.is_contiguous()
