"""Refusing settings that are out of range, or that make no sense together."""

import math

from minitrain.architectures import DEFAULT
from minitrain.errors import UserError
from minitrain.trainer.machine import torchrun_ranks
from minitrain.trainer.options import TrainConfig

LIMITS = {  # far above real runs, so that a slip of the finger is refused and not attempted
    "steps": 10**15,
    "layers": 2048,
    "heads": 10**6,
    "kv_heads": 10**6,
    "width": 10**6,
    "context": 10**8,
    "batch_size": 10**7,
    "micro_batch": 10**7,
    "loss_chunk": 10**8,
    "lora": 10**6,
    "nproc": 256,  # of those that we start. torchrun may start more.
    "threads": 1024,
}


def check_seed(seed: int) -> None:
    if not 0 <= seed < 2**32:
        raise UserError(f"--seed is {seed}: use a number from 0 to {2**32 - 1}")


def check_ranges(config: TrainConfig) -> None:
    for name, limit in LIMITS.items():
        value = getattr(config, name)
        if value is None or (name == "nproc" and value == torchrun_ranks()):
            continue
        if not 1 <= value <= limit:
            remedy = f"use 1 or more, up to the limit of {limit:,}"
            raise UserError(f"--{name.replace('_', '-')} is {value}: {remedy}")
    check_seed(config.seed)
    for name in ("save_every", "eval_every", "warmup", "weight_decay"):
        if not 0 <= ((value := getattr(config, name)) or 0) <= LIMITS["steps"]:
            raise UserError(f"--{name.replace('_', '-')} is {value}: use 0 or more")
    if config.epochs is not None and not 0 < config.epochs <= LIMITS["steps"]:
        raise UserError(f"--epochs is {config.epochs}: use a positive number, such as 3 or 0.5")
    if not 0 < config.lr < math.inf:
        raise UserError(f"--lr is {config.lr}: use a positive number, such as 3e-3")
    if not 0 <= config.clip < math.inf:
        raise UserError(f"--clip is {config.clip}: use a positive number, or 0 for no clipping")
    if not 0 <= config.dropout < 1:
        raise UserError(f"--dropout is {config.dropout}: use at least 0 and less than 1")
    if config.offload == "":
        raise UserError("--offload is empty: name a folder, such as . for this one")
    if config.width % config.heads:
        raise UserError(
            f"--width {config.width} does not split among {config.heads} heads: "
            f"use --width {_multiples_near(config.width, config.heads)}"
        )
    if config.kv_heads and config.architecture == DEFAULT:
        raise UserError("a GPT-2 has keys and values for every head: add --architecture llama")
    try:
        config.model  # noqa: B018
    except ValueError as error:
        raise UserError(f"{error}: change --heads, --kv-heads or --width") from None


def check_batch_splits(config: TrainConfig, nproc: int) -> None:
    batch_size, micro_batch = config.batch_size, config.micro_batch
    if batch_size % nproc:
        raise UserError(
            f"--batch-size {batch_size} does not split among {nproc} ranks: "
            f"use --batch-size {_multiples_near(batch_size, nproc * (micro_batch or 1))}"
        )
    share = batch_size // nproc
    if micro_batch and share % micro_batch:
        divisors = ", ".join(str(size) for size in range(1, share + 1) if share % size == 0)
        raise UserError(
            f"--micro-batch {micro_batch} does not divide a rank's {share} sequences: use one of "
            f"{divisors}, or --batch-size {_multiples_near(batch_size, nproc * micro_batch)}"
        )


def check_methods(config: TrainConfig, zero: int) -> None:
    """The book's docs/memory.md has these refusals as a table."""
    is_8_bit = config.optimizer == "adamw8bit"
    refusals = {
        "--quantize leaves nothing to train in the matrices: add --lora 8": config.quantize
        and not config.lora,
        "--lora freezes the model, so it needs a trained one: add --init-from": config.lora
        and not config.init_from,
        f"--lora {config.lora} is above the model's width, and so adds no rank: use from 1 to "
        f"{config.width}": (config.lora or 0) > config.width,
        "--optimizer adamw8bit shares a scale among weights, and ZeRO would cut through those "
        "blocks: use --zero 0": is_8_bit and zero,
        "--offload keeps fp32 moments on the disk, where they take no memory: omit --offload, or "
        "--optimizer adamw8bit": is_8_bit and config.offload,
        "--offload keeps fp32 masters on the disk, where they take no memory: omit --offload, or "
        "use bf16 in place of bf16-stochastic": config.is_stochastic and config.offload,
    }
    if refusal := next((words for words, applies in refusals.items() if applies), None):
        raise UserError(refusal)


def check_step_in_backward(config: TrainConfig, micro_batch: int, share: int) -> None:
    obstacles = {
        "clipping needs the norm of all the gradients (add --clip 0)": config.clip,
        "gradient accumulation needs the gradients of later micro-batches "
        f"(use --micro-batch {share}, or a smaller --batch-size)": micro_batch < share,
        "fp16's loss scaler skips the step if any gradient overflows "
        "(use --precision bf16)": config.precision == "fp16",
    }
    if found := [obstacle for obstacle, applies in obstacles.items() if applies]:
        raise UserError(
            "--step-in-backward steps each weight as soon as backward reaches it, but "
            + ", and ".join(found)
        )


def _multiples_near(number: int, factor: int) -> str:
    below = number // factor * factor
    return f"{below} or {below + factor}" if below else str(factor)
