"""8-bit Adam: each moment is kept as one byte, and is fp32 only while a step works on it.

8-bit Optimizers via Block-wise Quantization: https://arxiv.org/abs/2110.02861
"""

from functools import cache
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from minitrain.precision.stochastic import (
    MOMENTS,
    Betas,
    State,
    StochasticAdamW,
    moving_averages,
)
from minitrain.quantized.blocks import (
    Codebook,
    TabledCodebook,
    dequantize,
    dynamic_values,
    quantize,
)

BLOCK = 256
SMALLEST = 4096  # elements. Biases and norms are too small to be worth the error.


def is_quantized(elements: int) -> bool:
    """Say whether a parameter of this size gets coded moments. The rule is torchao's."""
    return elements >= SMALLEST and elements % BLOCK == 0


@cache
def codebook_for(kind: str, device: torch.device) -> Codebook:
    """Return a moment's codebook. A mean of squares is never negative, so it needs no sign."""
    return TabledCodebook(dynamic_values(signed=kind == "exp_avg").to(device))


class AdamW8bit(StochasticAdamW):
    """AdamW with 2.03 bytes of state per parameter, where it has 8 in fp32.

    It has the bits of torchao's `AdamW8bit`, except where that lets a second moment collapse. A
    parameter of under 4,096 elements, or not a multiple of 256, keeps plain moments. bf16
    parameters are rounded stochastically.
    """

    is_element_wise = False  # a block's elements share their scale

    def _new_moments(self, weight: Tensor) -> State:
        if not is_quantized(weight.numel()):
            return super()._new_moments(weight)
        state = {}
        for kind in MOMENTS:  # with a scale of zero, any code means zero
            state[kind] = weight.new_zeros(weight.shape, dtype=torch.uint8)
            state[f"{kind}_scale"] = weight.new_zeros(weight.numel() // BLOCK, dtype=torch.float32)
        return state

    def _advance(
        self, state: State, piece: slice, gradient: Tensor, betas: Betas, noise: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """Take the gradient into a piece of the coded moments. Return them, still unrounded."""
        if "exp_avg_scale" not in state:
            return super()._advance(state, piece, gradient, betas, noise)
        kept = [coded_piece(state, kind, piece) for kind in MOMENTS]
        old_mean, old_mean_square = (dequantize(*parts) for parts in kept)
        mean, mean_square = moving_averages(old_mean, old_mean_square, gradient, betas)
        mean_square.clamp_(min=floor_of(old_mean, old_mean_square, state["step"] - 1, betas))

        for (codes, scales, codebook), moment in zip(kept, (mean, mean_square), strict=True):
            codes[:], scales[:] = quantize(moment, codebook, BLOCK)
        return mean, mean_square

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load an `AdamW8bit`'s state as it is, or encode the moments of an ordinary AdamW."""
        # torch casts all state to its parameter's type, so keep the codes and scales from it.
        coded = {i: state for i, state in state_dict["state"].items() if "exp_avg_scale" in state}
        plain = {i: state for i, state in state_dict["state"].items() if i not in coded}
        super().load_state_dict(state_dict | {"state": plain})
        for weight, state in self.state.items():
            for kind in MOMENTS if state and is_quantized(weight.numel()) else ():
                moment, codebook = state[kind].flatten().float(), codebook_for(kind, weight.device)
                codes, state[f"{kind}_scale"] = quantize(moment, codebook, BLOCK)
                state[kind] = codes.view(weight.shape)

        indices, weights = (
            chain.from_iterable(group["params"] for group in groups)
            for groups in (state_dict["param_groups"], self.param_groups)
        )
        for index, weight in zip(indices, weights, strict=True):
            for key, x in coded.get(index, {}).items():
                self.state[weight][key] = x if key == "step" else x.to(weight.device, copy=True)


def coded_piece(state: State, kind: str, piece: slice) -> tuple[Tensor, Tensor, Codebook]:
    """Return views of the codes and the scales of a piece of one moment, and their codebook."""
    blocks = slice(piece.start // BLOCK, piece.stop // BLOCK)  # a piece is a whole number of them
    codes, scales = state[kind].view(-1)[piece], state[f"{kind}_scale"][blocks]
    return codes, scales, codebook_for(kind, codes.device)


def floor_of(mean: Tensor, mean_square: Tensor, steps: int, betas: Betas) -> Tensor:
    """Return the least second moment to accept in the next step, from the moments after `steps`.

    Squares span twice as many decades as the gradients do. So a second moment can be rounded to
    zero, or get stuck on a low code, while the mean lives on. Adam would divide by almost nothing.
    """
    beta1, beta2 = betas
    # Whatever the gradients were, exact moments have mean_square >= possible * mean**2.
    possible = max(0, beta2 - beta1**2) * (1 - beta2) / (1 - beta1) ** 2 / (beta2 or 1)
    # Where it has been lost altogether, assume a steady gradient, whose step is just the rate.
    steady = (1 - beta2**steps) / (1 - beta1**steps) ** 2 if steps else 0.0
    factor = mean_square.sign().mul_(possible - steady).add_(steady)  # `where` takes far longer
    return factor.mul_(mean).mul_(mean).mul_(beta2)  # the next step lets it decay
