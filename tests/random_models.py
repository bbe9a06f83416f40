"""Models of any shape that Hypothesis draws, with the kinds of part that wrappers get wrong."""

from dataclasses import dataclass

import torch
from hypothesis import strategies as st
from support import seeds
from torch import nn


@dataclass(frozen=True)
class Layer:
    kind: str
    hidden: int  # the width inside an "mlp"
    use: str  # "trained", "frozen", "frozen bias" or "unused"


@dataclass(frozen=True)
class Blueprint:
    seed: int
    width: int
    blocks: list[list[Layer]]
    route: list[int]  # the blocks in the order of their calls: each any number of times
    units: list[int]  # the blocks that are sharded on their own, and not with the root
    ties: list[tuple[int, int]]  # pairs of blocks that share a weight


layers = st.builds(
    Layer,
    kind=st.sampled_from(["linear", "mlp", "norm"]),
    hidden=st.integers(1, 7),
    use=st.sampled_from(["trained", "trained", "frozen", "frozen bias", "unused"]),
)


@st.composite
def blueprints(draw, shared=True):
    """Unless `shared`, no block is called twice or tied to another."""
    blocks = draw(st.lists(st.lists(layers, max_size=3), min_size=1, max_size=4))
    index = st.integers(0, len(blocks) - 1)
    return Blueprint(
        seed=draw(seeds),
        width=draw(st.integers(1, 9)),
        blocks=blocks,
        route=draw(st.lists(index, min_size=1, max_size=5, unique=not shared)),
        units=[number for number in range(len(blocks)) if draw(st.integers(0, 3)) < 3],
        ties=draw(st.lists(st.tuples(index, index), max_size=2 if shared else 0)),
    )


class DrawnBlock(nn.Module):
    def __init__(self, width, layers):
        super().__init__()
        self.uses = [layer.use for layer in layers]
        self.layers = nn.ModuleList(self.make(width, layer) for layer in layers)
        self.out = nn.Linear(width, width, bias=False)

    @staticmethod
    def make(width, layer):
        if layer.kind == "mlp":
            module = nn.Sequential(
                nn.Linear(width, layer.hidden), nn.GELU(), nn.Linear(layer.hidden, width)
            )
        else:
            module = nn.Linear(width, width) if layer.kind == "linear" else nn.LayerNorm(width)
        for name, parameter in module.named_parameters():
            frozen = layer.use == "frozen" or (layer.use == "frozen bias" and "bias" in name)
            parameter.requires_grad_(not frozen)
        return module

    def forward(self, x):
        y = x
        for layer, use in zip(self.layers, self.uses, strict=True):
            y = y if use == "unused" else layer(y)
        return x + self.out(y).tanh()


class Drawn(nn.Module):
    """The model of a blueprint. Like `Awkward`, it returns a loss, and makes its own batches."""

    def __init__(self, blueprint):
        super().__init__()
        torch.manual_seed(blueprint.seed)
        self.blueprint = blueprint
        self.gain = nn.Parameter(torch.rand(1) + 0.5)
        self.blocks = nn.ModuleList(DrawnBlock(blueprint.width, b) for b in blueprint.blocks)
        self.units = [self.blocks[index] for index in blueprint.units]
        for block, layers in zip(self.blocks, blueprint.blocks, strict=True):
            if layers and all(layer.use == "frozen" for layer in layers):
                block.requires_grad_(False)  # a unit with no gradient at all
        for first, second in blueprint.ties:
            self.blocks[second].out.weight = self.blocks[first].out.weight

    def forward(self, x):
        x = x.to(self.gain.dtype)
        for index in self.blueprint.route:
            x = self.blocks[index](x)
        return (self.gain * x).float().square().mean()

    def batch(self, *indices):
        generator = torch.Generator().manual_seed(hash((self.blueprint.seed, *indices)))
        return torch.randn(2, self.blueprint.width, generator=generator)
