"""What is to be trained, on what, and in which way."""

import math
from dataclasses import KW_ONLY, dataclass, replace
from functools import cached_property

import torch

from minitrain.cost.architectures import Sizes
from minitrain.flags import spelled
from minitrain.measure.hardware import Hardware
from minitrain.trainer.config import DTYPES
from minitrain.trainer.state_size import Census, take_census

METHODS = ("optimizer", "lora", "quantize")


@dataclass(frozen=True)
class Job:
    model: Sizes
    tokens: int
    batch_size: int  # sequences per step, all devices together
    micro_batch: int | None  # None for the fastest that fits
    hardware: Hardware
    devices: int
    link: float  # bytes per second that a device can send to other nodes, while it receives as many
    price: float  # for one device and hour
    utilisation: float | None  # the share of the peak FLOPs while computing. None to work it out.
    overlap: float  # the share of the shorter of computing and sending that hides behind the other
    reserve: float  # the share of memory that is kept for the allocator and the driver
    paper: bool = False  # count the training state as the ZeRO paper does
    _: KW_ONLY
    node_size: int = 1  # devices in a machine
    tensor_parallel: int = 1
    pipeline_parallel: int = 1
    loss_chunk: int | None = None  # None to chunk the loss only where a mix would not fit otherwise
    offload: float | None = None  # bytes per second, to and from where a device's state is kept
    optimizer: str = "adamw"
    lora: int | None = None
    quantize: str | None = None

    @property
    def replicas(self) -> int:
        """The degree of data parallelism. ZeRO shards over this many devices."""
        return self.devices // (self.tensor_parallel * self.pipeline_parallel)

    @property
    def share(self) -> int:
        """A replica's sequences in a step."""
        return self.batch_size // self.replicas

    @property
    def usable_memory(self) -> float:
        return (1 - self.reserve) * self.hardware.memory

    @cached_property
    def stage(self) -> Sizes:
        """The model of a pipeline's fullest stage. The first and last each have an embedding."""
        if self.pipeline_parallel == 1:
            return self.model
        model, layers = self.model, math.ceil(self.model.config.layers / self.pipeline_parallel)
        parameters = model.head + layers * model.block
        config = replace(model.config, layers=layers)
        return replace(model, config=config, parameters=parameters, root=model.head)

    @cached_property
    def census(self) -> Census:
        """The stage's numbers, by what happens to them."""
        return take_census(self.stage, self.optimizer, self.lora, self.quantize)


@dataclass(frozen=True)
class Mix:
    """The values of the trainer's flags of these names."""

    precision: str
    recompute: str
    zero: int
    micro_batch: int
    loss_chunk: int | None = None

    @property
    def dtype(self) -> torch.dtype:
        return DTYPES[self.precision]

    @property
    def flags(self) -> str:
        return " ".join(spelled(name, x) for name, x in vars(self).items() if x is not None)
