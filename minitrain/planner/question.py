"""The flags of `minitrain plan`, and the job that they describe."""

import math
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field, fields, replace
from typing import Any, TypeVar

from minitrain.cost.architectures import Sizes
from minitrain.errors import UserError
from minitrain.flags import flag
from minitrain.measure.hardware import HARDWARE, Hardware
from minitrain.planner.architecture import find_architecture
from minitrain.planner.job import Job
from minitrain.trainer.config import TrainConfig
from minitrain.trainer.sizes import parse_count, parse_size, parse_speed

T = TypeVar("T")


TOKENS_PER_PARAMETER, TOKENS_PER_STEP = 20, 2**19
NODE_SIZE, CLUSTER_LINK = 8, 12.5e9  # such nodes are rented with links of at least this speed


class NotGiven(float):
    """A default that the planner replaces by its own figure. Programs can read it as a number."""


def _as_in_train(name: str) -> Any:
    """Declare the flag that `minitrain train` has under this name."""
    (theirs,) = (each for each in fields(TrainConfig) if each.name == name)
    return field(default=theirs.default, metadata={**theirs.metadata, "heading": ""})


@dataclass(frozen=True)
class Question:
    """One field for each flag. Sizes are text, as people type them."""

    model: str = flag("llama-2-7b", "a preset, a Hub name, a config.json, or a count like 7B")
    tokens: str | None = flag(None, "tokens to train on (default: 20 per parameter)")
    context: str | None = flag(None, "tokens in a sequence (default: the model's)")
    batch_size: str | None = flag(None, "sequences per step (default: about 0.5M tokens)")
    micro_batch: int | None = flag(None, "sequences at once (default: the fastest that fits)")
    hardware: str = flag("a100-80gb", "the kind of device", choices=list(HARDWARE))
    devices: int = flag(8, "how many of them")
    memory: str | None = flag(None, "memory per device, in place of the hardware's")
    tflops: float | None = flag(None, "its peak TFLOP/s in half precision, likewise")
    fp32_tflops: float | None = flag(None, "its peak TFLOP/s in fp32, likewise")
    link: str = flag("100Gbit/s", "how fast a device can send to other nodes, such as 25GB/s")
    price: float = flag(2.0, "the price per device per hour, in any currency")
    utilisation: float = flag(
        NotGiven(0.42),
        "the share of peak FLOP/s while computing (default: worked out for the card and the mix)",
    )
    overlap: float = flag(0.8, "the share of the traffic that hides behind computing")
    reserve: float = flag(0.1, "the share of memory to leave free")
    accounting: str = flag(
        "ours", "bytes per parameter: ours, or the ZeRO paper's", choices=["ours", "paper"]
    )
    _: KW_ONLY
    node_size: int | None = flag(
        None, "devices in a machine (default: 8, or 1 with a --link below 100Gbit/s)"
    )
    node_link: str | None = flag(None, "how fast they send to each other (default: the card's)")
    tensor_parallel: int = flag(1, "devices that share each matrix")
    pipeline_parallel: int = flag(1, "stages of a pipeline")
    loss_chunk: int | None = flag(
        None,
        "tokens whose logits are made at once (default: 2048 if need be)",
        metavar="TOKENS",
    )
    offload: str | None = flag(
        None,
        "keep the state on a disk of this speed per device, such as 2GB/s",
        metavar="SPEED",
    )
    optimizer: str = _as_in_train("optimizer")
    lora: int | None = _as_in_train("lora")
    quantize: str | None = _as_in_train("quantize")

    def job(self) -> Job:
        """Read and check the flags, or raise `UserError`."""
        self._check_ranges()
        model = _read("model", find_architecture, self.model)
        if self.context is not None:
            model = model.with_context(_read("context", parse_count, self.context))
        tokens = TOKENS_PER_PARAMETER * model.parameters
        if self.tokens is not None:
            tokens = _read("tokens", parse_count, self.tokens)
        degrees = self.tensor_parallel, self.pipeline_parallel
        if obstacle := obstacle_to_splitting(model, self.devices, *degrees):
            raise UserError(obstacle)
        if self.quantize and not self.lora:
            raise UserError("--quantize leaves nothing to train in the matrices: add --lora 8")
        if (self.lora or 0) > (width := model.config.width):
            raise UserError(f"--lora {self.lora} is above the model's width: use from 1 to {width}")
        if self.offload is not None and self.optimizer != "adamw":
            raise UserError("--offload keeps fp32 moments on the disk: omit it, or --optimizer")
        link = _read("link", parse_speed, self.link)
        return Job(
            model,
            tokens,
            self._batch_size(model.config.context),
            self.micro_batch,
            self._hardware(),
            self.devices,
            link,
            self.price,
            None if isinstance(self.utilisation, NotGiven) else self.utilisation,
            self.overlap,
            self.reserve,
            self.accounting == "paper",
            node_size=self.node_size
            or (NODE_SIZE if link >= CLUSTER_LINK or self.node_link else 1),
            tensor_parallel=self.tensor_parallel,
            pipeline_parallel=self.pipeline_parallel,
            loss_chunk=self.loss_chunk,
            offload=None if self.offload is None else _read("offload", parse_speed, self.offload),
            optimizer=self.optimizer,
            lora=self.lora,
            quantize=self.quantize,
        )

    def _check_ranges(self) -> None:
        counts = ["micro_batch", "node_size", "loss_chunk", "lora"]
        counts += ["tensor_parallel", "pipeline_parallel"]
        ranges = {
            "devices": (1, 1e7, "1 or more, up to ten million"),
            **dict.fromkeys(counts, (1, 1e6, "1 or more, up to a million")),
            "tflops": (1e-6, 1e9, "a positive number, such as 312"),
            "fp32_tflops": (1e-6, 1e9, "a positive number, such as 19.5"),
            "price": (0, 1e12, "0 or more"),
            "utilisation": (1e-6, 1, "a share above 0 and up to 1, such as 0.4"),
            "overlap": (0, 1, "a share from 0 to 1"),
            "reserve": (0, 0.99, "a share from 0 to 0.99"),
        }
        for name, (least, most, remedy) in ranges.items():
            if (value := getattr(self, name)) is not None and not least <= value <= most:
                raise UserError(f"--{name.replace('_', '-')} is {value}: use {remedy}")

    def _batch_size(self, context: int) -> int:
        replicas = self.devices // (self.tensor_parallel * self.pipeline_parallel)
        at_once = replicas * (self.micro_batch or 1)
        if self.batch_size is None:
            return at_once * math.ceil(TOKENS_PER_STEP / context / at_once)
        size = _read("batch-size", parse_count, self.batch_size)
        if size > 10**6 * self.devices:
            raise UserError(
                f"--batch-size {self.batch_size} is too large: it counts sequences, not tokens"
            )
        if size % at_once:
            raise UserError(
                f"--batch-size {size} does not split evenly: use a multiple of {at_once}, such as "
                f"{at_once * math.ceil(size / at_once)}"
            )
        return size

    def _hardware(self) -> Hardware:
        hardware = HARDWARE[self.hardware]
        if self.memory is not None:
            hardware = replace(hardware, memory=_read("memory", parse_size, self.memory))
            if hardware.memory < 10**6:
                raise UserError(f"--memory {self.memory} is a few bytes: write it like 80GB")
        if self.node_link is not None:
            hardware = replace(hardware, node_link=_read("node-link", parse_speed, self.node_link))
        given = {"fp32": self.fp32_tflops, "fp16": self.tflops, "bf16": self.tflops}
        flops = {p: (given[p] or rate / 1e12) * 1e12 for p, rate in hardware.flops.items()}
        return replace(hardware, flops=flops)


def obstacle_to_splitting(model: Sizes, devices: int, slices: int, stages: int) -> str | None:
    heads = getattr(model.config, "kv_heads", model.config.heads)
    if heads % slices:
        counts = ", ".join(str(n) for n in range(1, min(heads, 1024) + 1) if heads % n == 0)
        return (
            f"--tensor-parallel {slices} does not divide {heads} heads of keys: use one of {counts}"
        )
    if stages > model.config.layers:
        return f"--pipeline-parallel {stages} leaves a stage empty: use up to {model.config.layers}"
    if devices % (slices * stages):
        return f"--devices {devices} does not split evenly: use a multiple of {slices * stages}"
    return None


def _read(name: str, parse: Callable[[str], T], text: str) -> T:
    try:
        return parse(text)
    except ValueError as error:
        raise UserError(f"--{name}: {error}") from None
