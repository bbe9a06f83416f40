"""A half-precision model that learns through fp32 copies of its weights.

An update under about 1/2048 of an fp16 weight is rounded away. So the optimizer steps a master copy
in fp32, where small updates add up, and the model computes with that copy rounded to half.

A weight and its master stand for one parameter, so it must not matter which of the two a program
reaches. `HalfWeight` gives them one gradient, and `MasterLink` keeps their values in agreement.

Micikevicius et al., Mixed Precision Training: https://arxiv.org/abs/1710.03740
"""

import warnings
import weakref
from collections.abc import Iterator
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from minitrain.common.master_links import link_of, register_link
from minitrain.common.torch_internals import (
    _BatchNorm,
    compiler_is_at_work,
    gradient_hooks,
    post_accumulate_hooks,
    version_of,
)
from minitrain.parallel.shard import is_shard


class MasterWeights:
    """Turn the model's parameters into `dtype`, and keep an fp32 master of each trainable one.

    Give `parameters()` to the optimizer, and call `copy_to_model()` after each step. A weight and
    its master share one fp32 gradient, so you can read, clip or clear it through either. A write to
    a weight reaches its master. Buffers and batch norms, whose running averages need the precision,
    stay as they are.
    """

    def __init__(self, model: nn.Module, dtype: torch.dtype) -> None:
        if dtype not in (torch.float16, torch.bfloat16):
            raise ValueError(f"dtype must be torch.float16 or torch.bfloat16, not {dtype}")
        if any(link_of(weight) or is_shard(weight) for weight in model.parameters()):
            raise ValueError("the model has masters already, from MasterWeights or from Sharded")
        self._model = model
        self._weights = {n: p for n, p in model.named_parameters() if p.is_floating_point()}
        self._masters: dict[str, nn.Parameter] = {}

        batch_norms = [module for module in model.modules() if isinstance(module, _BatchNorm)]
        stay_in_fp32 = {weight for module in batch_norms for weight in module.parameters()}
        for name, weight in self._weights.items():
            # Copy first and round afterwards, so that the master starts with all its digits.
            if weight.requires_grad:
                self._masters[name] = nn.Parameter(weight.detach().to(torch.float32, copy=True))
            weight.grad = None
            if weight not in stay_in_fp32:
                weight.data = weight.data.to(dtype)
        self._link_weights()
        for module in model.modules():
            module.register_load_state_dict_pre_hook(_load_masters_too)

    def parameters(self) -> Iterator[nn.Parameter]:
        """Yield the masters."""
        return (master for _, master in self.named_parameters())

    def named_parameters(self) -> Iterator[tuple[str, nn.Parameter]]:
        """Yield the masters, with the names that their weights have in the model."""
        for master in self._masters.values():
            link_of(master).pass_on_writes()
        return iter(self._masters.items())

    def copy_to_model(self) -> None:
        """Round each master into its weight."""
        for name, weight in self._model.named_parameters():
            if weight.requires_grad and weight.is_floating_point() and not link_of(weight):
                raise RuntimeError(
                    f"{name} has no master: add it, or unfreeze it, before making MasterWeights"
                )
        for master in self.parameters():
            link_of(master).copy_to_weight()

    def state_dict(self) -> dict[str, Tensor]:
        """Return the masters by name."""
        return {name: master.detach() for name, master in self.named_parameters()}

    @torch.no_grad()
    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        """Set the masters, and the model from them."""
        for name, master in self._masters.items():
            if name not in state or state[name].shape != master.shape:
                raise ValueError(f"the state has no {name} of shape {tuple(master.shape)}")
        for name, master in self._masters.items():
            master.copy_(state[name])
            link_of(master).copy_to_weight()

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Finish a deep copy or an unpickling, which copies the tensors but not their links."""
        vars(self).update(state)
        self._link_weights()

    def _link_weights(self) -> None:
        for name, master in self._masters.items():
            if not link_of(weight := self._weights[name]):
                register_link(MasterLink(name, weight, master), weight, master)


# Tensor's own `.grad` and `.data`, which the properties of `HalfWeight` hide.
_OWN_GRAD: Any = Tensor.grad
_OWN_DATA: Any = Tensor.data


class HalfWeight(nn.Parameter):
    """A weight whose `.grad` is its master's. A copy of it has no master, and is like any other.

    Autograd does not go through these properties, and writes a half gradient as usual. So each
    micro-batch has the bits of a plain half model, and only then joins the sum in fp32.
    """

    @property
    def grad(self) -> Tensor | None:
        # `torch.compile` looks at each weight, and refuses one whose gradient has another type.
        if (link := link_of(self)) and not compiler_is_at_work():
            link.move_gradient()
            return link.master.grad
        return _OWN_GRAD.__get__(self)

    @grad.setter
    def grad(self, gradient: Tensor | None) -> None:
        if link := link_of(self):
            _OWN_GRAD.__set__(self, None)
            link.master.grad = None if gradient is None else _widen(gradient, link.master)
        else:
            _OWN_GRAD.__set__(self, gradient)

    @property
    def data(self) -> Tensor:
        if link := link_of(self):
            link.expect_uncounted_writes()
        return _OWN_DATA.__get__(self)

    @data.setter
    def data(self, values: Tensor) -> None:
        if link := link_of(self):
            link.expect_uncounted_writes()
        _OWN_DATA.__set__(self, values)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(nn.Parameter(self.detach(), self.requires_grad))


class MasterLink:
    """Ties a weight to its master, and remembers when the two last agreed.

    If only the weight has changed since then, the master takes the change. If only the master has,
    the model is waiting for `copy_to_model`. If both have, no result is right, and it is an error.

    Torch counts the writes to each tensor in its *version*, which costs nothing to read. It does
    not count those through `.data`, so once that has been used we compare checksums as well.
    """

    def __init__(self, name: str, weight: nn.Parameter, master: nn.Parameter) -> None:
        self.name, self.master, self.dtype = name, master, weight.dtype
        self.weight: Any = weakref.ref(weight)  # the link lasts as long as the weight does
        self.data_was_used = False
        self.note_agreement()

        weight.__class__ = _with_half_weight(type(weight))
        trainable = weight.requires_grad  # torch refuses to hook a frozen weight
        weight.requires_grad_().register_post_accumulate_grad_hook(self.after_gradient)
        weight.requires_grad_(trainable)

    def after_gradient(self, weight: Tensor) -> None:
        """Backward calls this as soon as the weight's half gradient is complete."""
        if weight.device != self.master.device:
            raise RuntimeError(f"{self.name} has changed device: move it before MasterWeights")
        if gradient_hooks(self.master):
            raise RuntimeError(
                f"backward does not pass through the master of {self.name}: "
                "call register_hook on the model's own weight"
            )
        self.pass_on_writes()
        if self.master_was_written() and self.checksum_of(self.master) != self.checksum_of(weight):
            # Not an error: a program may copy only now and then, or only measure a step.
            warnings.warn(
                "the model has computed with old weights: call copy_to_model() after each step "
                "of the optimizer, and after any other change to the masters",
                stacklevel=1,
            )
        self.move_gradient()
        if self.master.requires_grad:  # `step_in_backward` hooks the master, for one
            for hook in list(post_accumulate_hooks(self.master).values()):
                hook(self.master)

    def move_gradient(self) -> None:
        """Add the weight's half gradient, if it has one, to the master's, and free it."""
        weight, master = self.weight(), self.master
        if master.grad is not None and master.grad.dtype != torch.float32:
            master.grad = master.grad.float()  # `model.to(dtype)` casts gradients too
        gradient = _OWN_GRAD.__get__(weight)
        _OWN_GRAD.__set__(weight, None)
        if gradient is None or not master.requires_grad:
            return
        if master.grad is None:
            master.grad = _widen(gradient, master)
        else:
            master.grad += gradient

    def before_step(self, parameter: Tensor) -> None:
        """Every optimizer that holds the weight or the master calls this, with the one it holds."""
        if parameter is not self.master:
            raise RuntimeError(
                f"the optimizer has the model's own {self.name}, and not its master: "
                "make the optimizer from the parameters() of MasterWeights"
            )
        self.move_gradient()
        self.pass_on_writes()
        self.stepped = True  # a fused optimizer does not raise the master's version

    @torch.no_grad()
    def copy_to_weight(self) -> None:
        self.weight().copy_(self.master)
        # An ordinary loop, which steps and copies, is spared the cost of a checksum.
        self.note_agreement(with_checksum=self.data_was_used or not self.stepped)

    def note_agreement(self, with_checksum: bool = True) -> None:
        self.weight_version = version_of(self.weight())
        self.master_version, self.stepped = version_of(self.master), False
        self.checksum = self.checksum_of(self.weight()) if with_checksum else None

    def expect_uncounted_writes(self) -> None:
        if self.checksum is None:
            self.pass_on_writes()
            self.checksum = self.checksum_of(self.weight())
        self.data_was_used = True

    def pass_on_writes(self) -> None:
        """Give the master whatever has been written to the weight since the two agreed."""
        weight, master = self.weight(), self.master
        was_written = version_of(weight) != self.weight_version
        if not (was_written or self.data_was_used):
            return
        if weight.shape != master.shape:
            raise RuntimeError(f"{self.name} was resized: do that before making MasterWeights")

        if self.checksum is None:
            master_has_changed = self.master_was_written()
        # After a step, even a write that changed nothing counts: think of a clamp, which leaves
        # the old values alone, but is meant for the new ones.
        elif self.checksum_of(weight) != self.checksum or (was_written and self.stepped):
            master_has_changed = self.checksum_of(master) != self.checksum
        else:
            self.weight_version = version_of(weight)
            return

        written = weight.detach().to(master.device)
        agree = master.detach().to(self.dtype) == written
        if master_has_changed and not agree.all():
            raise RuntimeError(
                f"{self.name} was changed while its master held newer values: "
                "call copy_to_model() first, and change the weight after that"
            )
        # The elements that were not written keep the digits that only the master has.
        master.data.copy_(torch.where(agree, master.detach(), written))
        self.note_agreement()

    def master_was_written(self) -> bool:
        return self.stepped or version_of(self.master) != self.master_version

    def checksum_of(self, tensor: Tensor) -> int:
        """Add up the running sums of the rounded bits, so that a change of order shows too."""
        bits = tensor.detach().to(self.dtype).flatten().contiguous()
        in_fours = bits.numel() % 4 == 0 and bits.storage_offset() % 4 == 0  # it is faster
        return int(bits.view(torch.int64 if in_fours else torch.int16).cumsum(0).sum())


def _widen(gradient: Tensor, master: Tensor) -> Tensor:
    """Return the gradient in fp32, and in the master's memory order, as fused optimizers need."""
    if gradient.is_sparse or gradient.stride() == master.stride():
        return gradient.float()
    return torch.empty_like(master).copy_(gradient)


@cache
def _with_half_weight(cls: type) -> Any:
    """Return the class for a weight that was a `cls`. Some libraries have their own parameters."""
    if issubclass(cls, HalfWeight):
        return cls
    return HalfWeight if cls is nn.Parameter else type(cls.__name__, (HalfWeight, cls), {})


@torch.no_grad()
def _load_masters_too(
    module: nn.Module, state: dict[str, Tensor], prefix: str, options: dict[str, Any], *_: Any
) -> None:
    """Make `model.load_state_dict` set the masters too, with all the digits that the state has."""
    for name, weight in module.named_parameters(recurse=False):
        link, loaded = link_of(weight), state.get(prefix + name)
        if link and loaded is not None and loaded.shape == link.master.shape:
            if options.get("assign_to_params_buffers"):
                raise ValueError("assign=True would part the weights from their masters: omit it")
            master, loaded = link.master, loaded.to(link.master.device)
            # A half-precision state has lost the master's low bits. Where the master rounds to the
            # loaded value, keep it, so that saving and reloading loses nothing.
            master.copy_(torch.where(master.to(loaded.dtype) == loaded, master, loaded))
            weight.copy_(master)
            link.note_agreement()
