"""AdamW on bf16 weights that have no masters: it computes in fp32, and rounds at random.

A weight, its gradient and its two moments then take 8 bytes together. The moments need stochastic
rounding as much as the weight does, since a step changes the second by only a thousandth or so.
"""

from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from minitrain.marks import start_of
from minitrain.optim import AdamW
from minitrain.pieces import pieces
from minitrain.precision.stochastic import noise_at, round_stochastically

MOMENTS = ("exp_avg", "exp_avg_sq")
State = dict[str, Any]  # what an optimizer keeps for one parameter
Betas = tuple[float, float]


class StochasticAdamW(AdamW):
    """AdamW that rounds bf16 parameters and their moments stochastically. fp32 ones stay fp32.

    The noise depends only on `seed`, the step, the parameter's number in this optimizer, and the
    element's place in the whole parameter. So replicas and shards agree with one process. Like
    the other settings, the seed is saved with the groups.
    """

    minds_places = True  # tells `Offloaded`, which would show it pieces without their places

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        betas: Betas = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        seed: int = 0,
    ) -> None:
        self.seed = seed
        self.numbers: dict[Tensor, int] = {}  # without these, equal tensors would get equal noise
        super().__init__(params, lr, betas, eps, weight_decay)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        self.param_groups[-1].setdefault("seed", self.seed)
        for weight in self.param_groups[-1]["params"]:
            self.numbers[weight] = len(self.numbers)

    def _update(self, weights: list[Any], group: dict[str, Any]) -> None:
        for weight in weights:
            self._update_one(weight, weight.grad, group)

    def _update_one(self, weight: Tensor, gradient: Tensor, group: dict[str, Any]) -> None:
        """Take one parameter's step, a piece at a time, so that nothing large is ever in fp32."""
        self._check_types(weight, gradient)
        state = self.state[weight]
        if not state:
            state.update(step=0, **self._new_moments(weight))
        step = state["step"] = int(state["step"]) + 1
        weights, gradients = weight.contiguous().view(-1), gradient.reshape(-1)

        for piece in pieces(len(weights)):
            noise = None
            if weight.dtype == torch.bfloat16:
                key = group["seed"], step, self.numbers[weight]
                noise = noise_at(places_of(weight, piece), *key)
            moments = self._advance(state, piece, gradients[piece].float(), group["betas"], noise)
            store(weights[piece], stepped(weights[piece].float(), *moments, step, group), noise)
        if not weight.is_contiguous():  # then `weights` is a copy
            weight.copy_(weights.view_as(weight))

    def _new_moments(self, weight: Tensor) -> State:
        return {kind: weight.new_zeros(weight.shape) for kind in MOMENTS}

    def _advance(
        self, state: State, piece: slice, gradient: Tensor, betas: Betas, noise: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """Take the gradient into a piece of the moments. Return them, still unrounded."""
        kept = [state[kind].view(-1)[piece] for kind in MOMENTS]
        moments = moving_averages(kept[0].float(), kept[1].float(), gradient, betas)
        for place, moment in zip(kept, moments, strict=True):
            store(place, moment, noise)  # one draw serves all three, and each is still unbiased
        return moments

    def _check_types(self, weight: Tensor, gradient: Tensor) -> None:
        if weight.dtype not in (torch.float32, torch.bfloat16) or gradient.is_sparse:
            raise TypeError(
                f"{type(self).__name__} needs fp32 or bf16 parameters with dense gradients, not "
                f"{weight.dtype} with {gradient.layout}: use AdamW"
            )

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"seed": self.seed, "numbers": self.numbers}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Also take the state of an ordinary AdamW, which has no seed and may be transposed."""
        if any("exp_avg_scale" in state for state in state_dict["state"].values()):
            raise ValueError("these moments are 8-bit codes: load them into an AdamW8bit")
        super().load_state_dict(state_dict)
        for group in self.param_groups:
            group.setdefault("seed", self.seed)
        for state in self.state.values():
            state.update({kind: state[kind].contiguous() for kind in MOMENTS if kind in state})


def places_of(weight: Tensor, piece: slice) -> Tensor:
    """Return where a piece of the flattened weight, or shard, lies in the whole parameter."""
    places = torch.arange(piece.start, piece.stop, device=weight.device)
    if not weight.is_contiguous():  # count in the order of its memory, in which shards are cut
        strides = torch.empty_like(weight, device="meta").stride()
        indices = torch.stack(torch.unravel_index(places, weight.shape), dim=1)
        places = (indices * places.new_tensor(strides)).sum(dim=1)
    return places.int().add_(start_of(weight))


def store(place: Tensor, values: Tensor, noise: Tensor | None) -> None:
    """Write fp32 values into bf16 with this noise, or into fp32 with none."""
    place.copy_(values if noise is None else round_stochastically(values, noise))


def moving_averages(
    mean: Tensor, mean_square: Tensor, gradient: Tensor, betas: Betas
) -> tuple[Tensor, Tensor]:
    """Return the two moments after this gradient, as new tensors."""
    return mean.lerp(gradient, 1 - betas[0]), mean_square.lerp(gradient.square(), 1 - betas[1])


def stepped(
    weight: Tensor, mean: Tensor, mean_square: Tensor, step: int, group: dict[str, Any]
) -> Tensor:
    """Return the weight after chapter 1's step, with the operations in the order of torchao's."""
    # With these two in fp32, and not Python's floats, the last bit is torchao's as well.
    lr, count = (torch.as_tensor(x, dtype=torch.float32, device="cpu") for x in (group["lr"], step))
    shortfalls = [1 - beta**count for beta in group["betas"]]
    typical_size = mean_square.sqrt().div_(shortfalls[1].sqrt()).add_(group["eps"])
    change = (mean / shortfalls[0]).mul_(lr).div_(typical_size)
    return (weight - lr * group["weight_decay"] * weight).sub_(change)
