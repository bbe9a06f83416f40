"""All that the trainer, the checkpoints and the planner know about a kind of model."""

from collections.abc import Callable, Sequence
from dataclasses import Field, dataclass, replace
from typing import Any, ClassVar, Protocol

import torch
from torch import Tensor, nn

from minitrain.activations.plan import Option
from minitrain.hub.weights import Spelling
from minitrain.measure.kernels import Kernels


class ModelConfig(Protocol):
    """A frozen dataclass. Any further fields need defaults, and values that JSON can hold."""

    __dataclass_fields__: ClassVar[dict[str, Field[Any]]]

    def __hash__(self) -> int: ...
    @property
    def vocab_size(self) -> int: ...
    @property
    def context(self) -> int: ...
    @property
    def layers(self) -> int: ...
    @property
    def heads(self) -> int: ...
    @property
    def width(self) -> int: ...
    @property
    def dropout(self) -> float: ...
    @property
    def parameter_count(self) -> int: ...


@dataclass(frozen=True)
class Sizes:
    """The sizes of a model that its cost depends on."""

    config: ModelConfig
    parameters: int
    root: int  # the parameters outside the blocks
    matrices: int  # a block's weights in linear layers
    hidden: int  # the width inside the MLP
    extra_saved: int = 0  # always 0, and here because `plan --json` offers the key

    @property
    def block(self) -> int:
        return (self.parameters - self.root) // self.config.layers

    @property
    def head(self) -> int:
        """The weights of the output layer."""
        return self.config.vocab_size * self.config.width

    def with_context(self, context: int) -> "Sizes":
        return replace(self, config=replace(self.config, context=context))


@dataclass(frozen=True)
class Architecture:
    """One kind of model. Each `Any` is its own config or, where the name says so, its own model."""

    title: str  # for messages
    config: type[Any]
    build: Callable[[Any], nn.Module]  # a model that keeps `.config`, and maps tokens to logits

    # The parts of a model.
    blocks: Callable[[Any], Sequence[nn.Module]]  # each is sharded and recomputed as one
    hidden_states: Callable[[Any, Tensor], Tensor]
    head: Callable[[Any], Tensor]  # the logits are `F.linear(hidden_states, head)`

    # Values for a model that was built on the meta device. Buffers, such as a table of rotations,
    # follow from the config alone. So they are never drawn at random, saved or loaded.
    initialise: Callable[[str, Tensor, Any], None]  # fills in the parameter of that name
    buffers: Callable[[Any], dict[str, Tensor]]  # by name

    hub: Spelling

    # Memory formulas. The last two start with a config, a number of sequences and the compute type.
    sizes: Callable[[Any], Sizes]
    block_options: Callable[[Any, int, torch.dtype, Kernels], list[Option]]  # named as in `KEEP`
    outer_bytes: Callable[[Any, int, torch.dtype], tuple[int, int]]  # saved before and after blocks
