"""What `--recompute` and `--activation-budget` do to each of a model's blocks."""

import math
from collections import Counter
from collections.abc import Iterable
from functools import partial
from typing import Any, NamedTuple

import torch

from minitrain.activations.plan import Option, Plan, cheapest_plan, least_budget
from minitrain.activations.recompute import Recompute
from minitrain.cost.architectures import block_options, outer_bytes
from minitrain.errors import UserError
from minitrain.hub.architectures import ModelConfig
from minitrain.measure.formulas import FP32, INT64
from minitrain.measure.kernels import Kernels
from minitrain.trainer.sizes import format_size, parse_size

# The ways to run a block, and what each keeps of the work that it would do again.
KEEP: dict[str, tuple[str, ...] | None] = {
    "full": (),
    "attention": ("attention",),
    "products": ("attention", "matmul"),
    "none": None,
}
# The search for a plan takes time cubic in its choices. In a deeper model, neighbours share one.
MOST_CHOICES = 64
MOST_LAYERS = 7  # linear layers in a block


Stages = list[list[Option]]  # the options of each stage of a step: the batch, every block, the loss


class BlockPlan(NamedTuple):
    names: list[str]  # the way to run each block
    peak: int  # the most bytes of activations that a rank then holds
    options: list[Option]  # the one that each stage takes


def gpt_options(
    config: ModelConfig,
    sequences: int,
    dtype: torch.dtype,
    batch_size: int,
    chunked: bool = False,
    kernels: Kernels = "cpu",
) -> Stages:
    """List the options of each stage of a step, for a model of any architecture."""
    before, after = outer_bytes(config, sequences, dtype)
    # The batch outlives the blocks too, and so do a few scalars for each micro-batch.
    before += (batch_size + 1) * (config.context + 1) * INT64 + 8 * batch_size * FP32
    if chunked:  # the loss saves no log-probabilities, but the gradients of its two inputs
        tokens, vocabulary = sequences * config.context, config.vocab_size
        after += ((tokens + vocabulary) * config.width - tokens * vocabulary) * FP32
    return [
        [Option("batch", before, before, 0)],
        *[block_options(config, sequences, dtype, kernels)] * config.layers,
        [Option("loss", after, after, 0)],
    ]


def with_adapters(
    stages: Stages,
    config: ModelConfig,
    sequences: int,
    dtype: torch.dtype,
    rank: int,
    chunked: bool,
) -> Stages:
    """Amend the options for LoRA. They become upper bounds, since frozen layers save less."""
    saved = MOST_LAYERS * sequences * config.context * rank * dtype.itemsize  # the results of A
    block = [
        Option(name, stored + saved * (name == "none"), working + saved, cost)
        for name, stored, working, cost in stages[1]
        if name != "products"  # with those of the adapters, they are as large as all the rest
    ]
    # The chunked loss has no gradient of the head to hold.
    loss = stages[-1][0].stored - chunked * config.vocab_size * config.width * FP32
    return [stages[0], *[block] * config.layers, [Option("loss", loss, loss, 0)]]


def plan_by_rule(stages: Stages, recompute: str) -> BlockPlan:
    """Follow `--recompute`."""
    names = [recompute] * (len(stages) - 2)
    if recompute == "selective":
        # Backward needs the last block's activations at once, so dropping them gains little.
        names = [selective(stages[1]).name] * (len(names) - 1) + ["none"]
    return _following(stages, names)


def selective(block: list[Option]) -> Option:
    """Keep the result of fused attention. Where it is not fused, keep only the block's input."""
    options = {option.name: option for option in block}
    return options.get("attention", options["full"])


def plan_within(stages: Stages, budget: str) -> BlockPlan:
    """Follow `--activation-budget`, or raise `UserError` if it is too small."""
    blocks = stages[1:-1]  # all alike
    together = math.ceil(len(blocks) / MOST_CHOICES)
    groups = [blocks[i : i + together] for i in range(0, len(blocks), together)]
    grouped = [stages[0], *([_repeated(o, len(g)) for o in g[0]] for g in groups), stages[-1]]
    try:
        plan = cheapest_plan(grouped, parse_size(budget))
    except ValueError as error:
        raise UserError(f"--activation-budget {error}") from None
    if plan is None:
        raise UserError(
            f"no plan fits --activation-budget {budget}: use at least "
            f"{format_size(least_budget(grouped))}, or a smaller --micro-batch or --context"
        )
    chosen = zip(plan.options[1:-1], groups, strict=True)
    return _following(stages, [option.name for option, group in chosen for _ in group])


def _following(stages: Stages, names: list[str]) -> BlockPlan:
    plan, taken = Plan(), []
    for options, name in zip(stages, ["batch", *names, "loss"], strict=True):
        taken.append(next(option for option in options if option.name == name))
        plan = Plan((), plan.stored, plan.peak).then(taken[-1])  # `then` would copy a growing list
    return BlockPlan(names, plan.peak, taken)


def _repeated(option: Option, count: int) -> Option:
    """Describe `count` blocks in a row that all take this option."""
    working = (count - 1) * option.stored + option.working
    return Option(option.name, count * option.stored, working, count * option.cost)


def apply_plan(model: Any, names: Iterable[str]) -> None:
    """Make each block run in the way that is named for it."""
    for block, name in zip(model.blocks, names, strict=True):
        if (keep := KEEP[name]) is not None:
            block.forward = partial(Recompute(keep), block.forward)


def describe_plan(names: Iterable[str]) -> str:
    """Say in one line what the blocks keep for backward."""
    keeps = {"full": "the input", "none": "everything"}
    parts = (f"{keeps.get(name, name)} in {count}" for name, count in Counter(names).items())
    return f"Kept for backward, by number of blocks: {', '.join(parts)}"
