"""A half-precision model that learns through fp32 copies of its weights.

An update under about 1/2048 of an fp16 weight is rounded away. So the optimizer steps a master copy
in fp32, where small updates add up, and the model computes with that copy rounded to half.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from minitrain.marks import _master_of
from minitrain.marks import master_of as master_of  # offered under this module's name
from minitrain.parallel.shard import is_shard
from minitrain.precision.master_guard import guarded
from minitrain.torch_internals import _BatchNorm


@guarded
class MasterWeights:
    """Turn the model's parameters into `dtype`, and keep an fp32 master of each trainable one.

    Give `parameters()` to the optimizer, and call `copy_to_model()` after each step. Backward
    leaves fp32 gradients on the masters and none on the model. Buffers and batch norms, whose
    running averages need the precision, stay as they are. Clipping the model's parameters, writing
    to them and clearing their gradients all reach the masters.
    """

    def __init__(self, model: nn.Module, dtype: torch.dtype) -> None:
        if dtype not in (torch.float16, torch.bfloat16):
            raise ValueError(f"dtype must be torch.float16 or torch.bfloat16, not {dtype}")
        self._weights = {n: p for n, p in model.named_parameters() if p.is_floating_point()}
        if any(weight in _master_of or is_shard(weight) for weight in self._weights.values()):
            raise ValueError("the model has masters already, from MasterWeights or from Sharded")
        self._masters: dict[str, nn.Parameter] = {}
        stay_wide = {
            p for m in model.modules() if isinstance(m, _BatchNorm) for p in m.parameters()
        }
        for name, weight in self._weights.items():
            if weight.requires_grad:
                master = nn.Parameter(weight.detach().to(torch.float32, copy=True))
                self._masters[name] = _master_of[weight] = master
                weight.register_post_accumulate_grad_hook(_move_gradient)
            if weight not in stay_wide:
                weight.grad = None
                weight.data = weight.data.to(dtype)
        for module in model.modules():
            module.register_load_state_dict_pre_hook(_load_masters_too)

    def parameters(self) -> Iterator[nn.Parameter]:
        """Yield the masters."""
        return iter(self._masters.values())

    def named_parameters(self) -> Iterator[tuple[str, nn.Parameter]]:
        """Yield the masters, with the names that their weights have in the model."""
        return iter(self._masters.items())

    @torch.no_grad()
    def copy_to_model(self) -> None:
        """Round each master into its weight."""
        for name, weight in self._weights.items():
            if name in self._masters:
                weight.copy_(self._masters[name])
            elif weight.requires_grad:
                raise RuntimeError(f"{name} has no master: unfreeze it before MasterWeights")

    def state_dict(self) -> dict[str, Tensor]:
        """Return the masters by name."""
        return {name: master.detach() for name, master in self._masters.items()}

    @torch.no_grad()
    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        """Set the masters, and the model from them."""
        for name, master in self._masters.items():
            if name not in state or state[name].shape != master.shape:
                raise ValueError(f"the state has no {name} of shape {tuple(master.shape)}")
        for name, master in self._masters.items():
            master.copy_(state[name])
        self.copy_to_model()

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Link a copy's weights to its masters, since hooks are not copied."""
        vars(self).update(state)
        for name, master in self._masters.items():
            if (weight := self._weights[name]) not in _master_of:
                _master_of[weight], trainable = master, weight.requires_grad
                weight.requires_grad_().register_post_accumulate_grad_hook(_move_gradient)
                weight.requires_grad_(trainable)  # a frozen weight would have refused the hook


def _move_gradient(weight: Tensor) -> None:
    """Move a finished half gradient to the master, so that micro-batches add up in fp32."""
    master = _master_of[weight]
    if weight.grad is None:
        return
    if master.grad is None:
        master.grad = weight.grad.float()
    else:
        master.grad += weight.grad
    weight.grad = None


@torch.no_grad()
def _load_masters_too(
    module: nn.Module, state: dict[str, Tensor], prefix: str, options: dict[str, Any], *_: Any
) -> None:
    """Make `model.load_state_dict` set the masters too, or `copy_to_model` would undo the load."""
    for name, weight in module.named_parameters(recurse=False):
        master, loaded = _master_of.get(weight), state.get(prefix + name)
        if master is not None and loaded is not None and loaded.shape == master.shape:
            if options.get("assign_to_params_buffers"):
                raise ValueError("assign=True would part the weights from their masters: omit it")
            loaded = loaded.to(master.device)
            # A half-precision state has lost the master's low bits. Where the master rounds to the
            # loaded value, keep it, so that saving and reloading loses nothing.
            master.copy_(torch.where(master.to(loaded.dtype) == loaded, master, loaded))
