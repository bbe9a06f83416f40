"""The settings that a run goes by: its options, with all that they leave open filled in."""

from dataclasses import KW_ONLY, asdict, dataclass, replace
from functools import cached_property

import torch

from minitrain.architectures import DEFAULT
from minitrain.errors import UserError
from minitrain.measure.kernels import Kernels, kernels_of
from minitrain.trainer.config_checks import (
    check_batch_splits,
    check_methods,
    check_ranges,
    check_step_in_backward,
)
from minitrain.trainer.machine import cores, find_device, local_ranks, torchrun_ranks
from minitrain.trainer.options import DTYPES as DTYPES  # programs import it from here
from minitrain.trainer.options import PRECISIONS, TrainConfig
from minitrain.trainer.recomputation import (
    BlockPlan,
    gpt_options,
    plan_by_rule,
    plan_within,
    with_adapters,
)

TOKENS_AT_ONCE = 1024  # in a micro-batch of a trained Llama, unless told: SmolLM2 then takes 2 GB
TIMEOUT = 600  # seconds that a rank waits for the others


@dataclass(frozen=True)
class Settings(TrainConfig):
    """What `resolve` makes of a `TrainConfig`: nothing is left open."""

    _: KW_ONLY
    micro_batch: int
    recompute: str
    zero: int
    nproc: int
    threads: int
    device: str

    @staticmethod
    def of(config: TrainConfig) -> "Settings":
        return config if isinstance(config, Settings) else resolve(config)

    @property
    def dtype(self) -> torch.dtype:
        return PRECISIONS[self.precision]

    @property
    def trained_dtype(self) -> torch.dtype:
        """The type of what the optimizer steps, and of its gradients."""
        return self.dtype if self.is_stochastic else torch.float32

    @property
    def trains_in_place(self) -> bool:
        """Whether the command's own process can train, with no ranks started for it."""
        return self.nproc == 1 and bool(self.offload or not self.zero)

    @property
    def could_offload(self) -> bool:
        """Whether `--offload` is worth suggesting: it is off, and would not be refused."""
        return not self.offload and self.has_plain_adamw and self.device != "mps"

    @property
    def kernels(self) -> Kernels:
        return kernels_of(self.device)

    @cached_property
    def plan(self) -> BlockPlan:
        """What to recompute. It raises `UserError` if nothing fits the budget."""
        model = replace(self.model, context=self.length)
        chunked = bool(self.loss_chunk)
        step = model, self.micro_batch, self.dtype
        stages = gpt_options(*step, self.batch_size, chunked, self.kernels)
        if self.lora:
            stages = with_adapters(stages, *step, self.lora, chunked)
        if self.activation_budget is not None and self.recompute == "selective":
            return plan_within(stages, self.activation_budget)
        return plan_by_rule(stages, self.recompute)


def resolve(config: TrainConfig) -> Settings:
    """Return `config` with its defaults filled in, or raise `UserError`."""
    check_ranges(config)
    started = torchrun_ranks()
    if started and config.nproc not in (None, started):
        raise UserError(f"--nproc is {config.nproc}, but torchrun started {started}: omit --nproc")
    nproc = started or config.nproc or 1
    here = local_ranks(nproc)

    shards = nproc > 1 and config.optimizer == "adamw"
    zero = config.zero if config.zero is not None else (3 if shards else 0)
    check_methods(config, zero)
    device = find_device(config.device, here, distributed=bool(zero or started or nproc > 1))
    if config.offload is not None and device == "mps":  # it frees a weight by resizing its storage
        raise UserError(
            "torch cannot free an offloaded weight on an Apple GPU: "
            "use --device cpu for --offload and --ladder"
        )
    if config.activation_budget is not None and config.recompute not in (None, "selective"):
        raise UserError(
            f"--activation-budget plans the recomputation: omit --recompute {config.recompute}"
        )
    if config.offload is not None and nproc > 1 and zero != 3:
        raise UserError(f"--offload is ZeRO-3 with its shards in files: use --zero 3, not {zero}")
    check_batch_splits(config, nproc)
    share = config.batch_size // nproc
    micro_batch = config.micro_batch or _usual_micro_batch(config, share)
    if config.step_in_backward:
        check_step_in_backward(config, micro_batch, share)
    return replace(
        Settings(**asdict(config)),
        recompute=config.recompute or ("none" if config.activation_budget is None else "selective"),
        nproc=nproc,
        zero=zero,
        micro_batch=micro_batch,
        threads=config.threads or max(1, cores() // here),
        device=device,
    )


def _usual_micro_batch(config: TrainConfig, share: int) -> int:
    is_trained_llama = config.init_from and config.architecture != DEFAULT
    if not is_trained_llama or config.step_in_backward:
        return share
    most = min(share, TOKENS_AT_ONCE // config.length)
    return next((size for size in range(most, 0, -1) if share % size == 0), 1)
