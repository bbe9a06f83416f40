"""Mistakes in the use of the wrappers, and what to say about each."""

from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from minitrain.marks import master_of
from minitrain.nested import tensors_in
from minitrain.parallel.group import peers
from minitrain.parallel.shard import is_shard
from minitrain.torch_internals import tree_leaves


def check_wrapping(
    module: nn.Module, reduction: str, may_be_meta: bool = False, needs_ranks: bool = True
) -> None:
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


def check_sharding(module: nn.Module, units: list[nn.Module], stage: int, dtype: Any) -> None:
    if stage not in (1, 2, 3):
        raise ValueError(f"stage must be 1, 2 or 3, not {stage!r}; DataParallel is stage 0")
    if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
        raise ValueError(f"compute_dtype must be a type such as torch.bfloat16, not {dtype!r}")
    if not set(units) <= set(module.modules()):
        raise ValueError("every unit must be a submodule of the model")
    if any(getattr(unit.forward, "__func__", None) is nn.Module.forward for unit in units):
        raise ValueError("a unit must have a forward: for a ModuleList, pass the modules in it")
    if any(master_of(parameter) is not parameter for parameter in module.parameters()):
        raise ValueError("shards are masters too: in place of MasterWeights, pass compute_dtype")


def check_output(name: str, output: Any) -> None:
    """Refuse an output in which we cannot find the tensors.

    A hook on those is what gives the modules their weights back for backward.
    """
    if not torch.is_grad_enabled() or tensors_in(output):
        return
    for leaf in tree_leaves(output):
        if not isinstance(leaf, (int, float, str, type(None))):
            raise TypeError(
                f"cannot find the tensors in the {type(leaf).__name__} that {name} returned: "
                "return them in a tuple, a list, a dict or a dataclass"
            )


def check_backward(name: str, weights_changed: bool) -> None:
    if weights_changed:
        raise RuntimeError(f"a weight of {name} was changed between forward and backward")
    if torch.is_grad_enabled():
        raise RuntimeError("Sharded frees what a second derivative needs: omit create_graph")
