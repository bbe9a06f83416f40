"""Draw the README's picture: a rank's peak memory, as the four techniques are added one by one.

Usage: python benchmarks/four_techniques.py PICTURE

Nothing is trained. docs/measurements.md says how the bytes are worked out.
"""

import math
import sys
from dataclasses import replace

import matplotlib.pyplot as plt
import torch
from torch._subclasses import FakeTensorMode

from minitrain.cost.architectures import PRESETS
from minitrain.cost.job import Job
from minitrain.cost.memory import peak_memory
from minitrain.llama import Llama
from minitrain.measure.plots import COLOURS, use_book_style

RANKS, MICRO_BATCHES, SEQUENCES = 8, 2, 4
BATCH_SIZE = RANKS * MICRO_BATCHES * SEQUENCES
JOB = Job(PRESETS["llama-2-7b"], BATCH_SIZE, micro_batch=SEQUENCES, devices=RANKS)


def planned(precision, recompute="none", zero=0):
    return peak_memory(replace(JOB, precision=precision, recompute=recompute, zero=zero))


def counted_activations(weights, autocast=False):
    """Add up what a micro-batch saves for backward, on tensors that have a shape and no data."""
    config, saved = JOB.model.config, set()
    with FakeTensorMode():
        model = Llama(config)
        for parameter in model.parameters():
            parameter.data = parameter.data.to(weights)
        tokens = torch.zeros(SEQUENCES, config.context, dtype=torch.long)
        with (
            torch.autograd.graph.saved_tensors_hooks(
                lambda tensor: saved.add(tensor.untyped_storage()), lambda _: None
            ),
            torch.autocast("cpu", torch.float16, enabled=autocast),
        ):
            model(tokens).float().log_softmax(dim=-1)
        saved -= {parameter.untyped_storage() for parameter in model.parameters()}
    return sum(storage.nbytes() for storage in saved)


def bars():
    """Return the bytes of each bar, by kind."""
    # The planner has no formula for autocast, so that bar's activations are counted.
    # Where it has one, the count must agree with it.
    for precision, dtype in {"fp32": torch.float32, "fp16": torch.float16}.items():
        formula = planned(precision)["activations"]
        assert math.isclose(counted_activations(dtype), formula, rel_tol=1e-3), precision
    under_autocast = {"activations": counted_activations(torch.float32, autocast=True)}
    return {
        "plain training, in fp32": planned("fp32"),
        "+ fp16 arithmetic, made usable by loss scaling": planned("fp32") | under_autocast,
        "+ fp16 weights, with fp32 masters": planned("fp16"),
        "+ recomputation": planned("fp16", "full"),
        "+ ZeRO-3": planned("fp16", "full", zero=3),
    }


def draw(holdings, picture):
    use_book_style()
    figure, axes = plt.subplots(figsize=(7, 4.2))
    for row, (name, held) in enumerate(holdings.items()):
        end = 0
        for kind, colour in COLOURS.items():
            axes.barh(row, held[kind] / 1e9, 0.48, end, color=colour, label=None if row else kind)
            end += held[kind] / 1e9
        paper = {"facecolor": "white", "edgecolor": "none", "pad": 0.5}
        axes.text(0, row - 0.33, name, fontsize=11, bbox=paper)
        axes.text(end + 3, row, f"{end:.0f} GB", va="center", weight="bold")
    limit, bottom = JOB.usable_memory / 1e9, len(holdings) - 0.55
    axes.axvline(limit, color="black", linestyle="--", linewidth=1)
    axes.text(limit + 3, bottom - 0.1, "the most that fits on an A100", style="italic")
    axes.set(xlabel="peak memory per rank (GB), computed", yticks=[], ylim=(bottom, -0.65))
    axes.margins(x=0.12)
    axes.spines.left.set_visible(False)
    tokens = f"{SEQUENCES} sequences of {JOB.model.config.context:,} tokens"
    axes.set_title(f"Llama 2 7B on {RANKS} ranks, each with {tokens} at a time", pad=12)
    figure.legend(loc="outside lower center", ncols=len(COLOURS), columnspacing=1, handlelength=1)
    figure.savefig(picture)


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    holdings = bars()
    for name, held in holdings.items():
        sizes = ", ".join(f"{kind} {size / 1e9:.1f}" for kind, size in held.items())
        print(f"{name}: {sum(held.values()) / 1e9:.1f} GB ({sizes})")
    draw(holdings, sys.argv[1])
