"""What `--recompute` and `--activation-budget` do to each of the GPT's blocks."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from functools import partial

import torch

from minitrain.activations.plan import Option, Plan, cheapest_plan, least_budget
from minitrain.activations.recompute import Recompute
from minitrain.errors import UserError
from minitrain.measure.formulas import (
    FP32,
    INT64,
    activation_bytes,
    attention_flops,
    block_activation_bytes,
    matmul_flops,
)
from minitrain.model import GPT, GPTConfig
from minitrain.trainer.config import DTYPES, TrainConfig
from minitrain.trainer.sizes import format_size, parse_size

# The ways to run a block, and what each keeps of the work that it would do again.
KEEP: dict[str, tuple[str, ...] | None] = {
    "full": (),
    "attention": ("attention",),
    "products": ("attention", "matmul"),
    "none": None,
}

# Norms and GELU do little arithmetic, and wait for memory. As a rough price for each number that
# they write, this many floating-point operations take about as long.
ELEMENTWISE = 300


def choose_plan(config: TrainConfig) -> list[str]:
    """Name the way to run each block, or raise `UserError` if the budget is too small."""
    assert config.recompute and config.micro_batch, "the config must be resolved"
    if config.recompute != "selective":
        return [config.recompute] * config.layers
    if config.activation_budget is None:
        # Backward needs the last block's activations at once, so dropping them gains little.
        fused = config.device != "cpu" or not config.dropout
        return ["attention" if fused else "full"] * (config.layers - 1) + ["none"]

    try:
        budget = parse_size(config.activation_budget)
    except ValueError as error:
        raise UserError(f"--activation-budget {error}") from None
    stages = _stages(config)
    plan = cheapest_plan(stages, budget)
    if plan is None:
        raise UserError(
            f"no plan fits --activation-budget {config.activation_budget}: use at least "
            f"{format_size(least_budget(stages))}, or a smaller --micro-batch or --context"
        )
    return [option.name for option in plan.options[1:-1]]


def peak_activations(config: TrainConfig) -> int:
    """Return the most bytes of activations that a rank holds under the chosen plan."""
    plan = Plan()
    for options, name in zip(_stages(config), ["batch", *choose_plan(config), "loss"], strict=True):
        plan = plan.then(next((option for option in options if option.name == name), options[0]))
    return plan.peak


def _stages(config: TrainConfig) -> list[list[Option]]:
    assert config.micro_batch
    model = replace(config.model, context=config.context)
    return gpt_options(model, config.micro_batch, DTYPES[config.precision], config.batch_size)


def apply_plan(gpt: GPT, names: Iterable[str]) -> None:
    """Make each block run in the way that is named for it."""
    for block, name in zip(gpt.blocks, names, strict=True):
        if (keep := KEEP[name]) is not None:
            block.forward = partial(Recompute(keep), block.forward)


def describe_plan(names: Iterable[str]) -> str:
    """Say in one line what the blocks keep for backward."""
    keeps = {"full": "the input", "none": "everything"}
    parts = (f"{keeps.get(name, name)} in {count}" for name, count in Counter(names).items())
    return f"Kept for backward, by number of blocks: {', '.join(parts)}"


def gpt_options(
    config: GPTConfig, sequences: int, dtype: torch.dtype, batch_size: int
) -> list[list[Option]]:
    """List the options of each stage of a step: the batch, every block, and the loss."""
    block = block_activation_bytes(config, sequences, dtype)
    ends = activation_bytes(config, sequences, dtype) - config.layers * block
    # The batch and the embedding's mask outlive the blocks, and so do a few scalars a micro-batch.
    mask = sequences * config.context * config.width * dtype.itemsize if config.dropout else 0
    tokens = (batch_size + 1) * (config.context + 1) * INT64 + 8 * batch_size * FP32
    return [
        [Option("batch", tokens + mask, tokens + mask, 0)],
        *[block_options(config, sequences, dtype)] * config.layers,
        [Option("loss", ends - mask, ends - mask, 0)],
    ]


def block_options(config: GPTConfig, sequences: int, dtype: torch.dtype) -> list[Option]:
    """List the ways to run one block."""
    width, tokens = config.width, sequences * config.context
    everything = block_activation_bytes(config, sequences, dtype)
    vectors = tokens * width * dtype.itemsize  # one for each token, as in the block's input
    log_sums = tokens * config.heads * FP32

    # The second run stops at the last saved tensor: before `down`, unless a dropout follows that.
    matmuls = matmul_flops(width**2 * (12 if config.dropout else 8), tokens)
    attention = attention_flops(config, tokens)
    elementwise = tokens * 7 * width * ELEMENTWISE
    options = [
        Option("full", vectors, everything, matmuls + attention + elementwise),
        Option("none", everything, everything, 0),
    ]
    if config.fused_attention and not config.dropout:  # or else a CPU has no fused result to keep
        options += [
            Option("attention", 2 * vectors + log_sums, everything, matmuls + elementwise),
            Option("products", 10 * vectors + log_sums, everything, elementwise),
        ]
    return options
