"""Checking a model when it is wrapped, and noticing that it has changed since.

`DataParallel` and `Sharded` lay out their buffers for the parameters that they are given. One that
is added later would never be averaged over the ranks, and one that is cast would no longer fit.
"""

from typing import Any

import torch.distributed as dist
from torch import Tensor, nn

from minitrain.parallel.collectives import peers
from minitrain.parallel.shard import is_shard


def check_wrapping(
    module: nn.Module, reduction: str, may_be_meta: bool = False, needs_ranks: bool = True
) -> None:
    """Refuse a model, or a group of ranks, that neither wrapper can work with."""
    if reduction not in ("mean", "sum"):
        raise ValueError(f"reduction must be 'mean' or 'sum', not {reduction!r}")
    if needs_ranks and not dist.is_initialized():
        raise RuntimeError("there are no ranks: wrap the model under minitrain.launch or torchrun")
    if dist.is_initialized() and "cpu:" not in dist.get_backend_config():
        raise RuntimeError("ranks also talk on the CPU: use the backend 'cpu:gloo,cuda:nccl'")
    for name, layer in module.named_modules():
        renormalises = isinstance(layer, (nn.Embedding, nn.EmbeddingBag)) and layer.max_norm
        if renormalises and peers():
            raise ValueError(
                f"max_norm makes each rank change other rows of {name or 'the embedding'}: "
                "omit it, and normalise the rows that are looked up"
            )
    for name, parameter in [*module.named_parameters(), *module.named_buffers()]:
        if is_shard(parameter):
            raise ValueError("the model is sharded already")
        if (parameter.is_meta and not may_be_meta) or nn.parameter.is_lazy(parameter):
            raise ValueError(f"{name} has no values yet: fill it in first, or give Sharded an init")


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
