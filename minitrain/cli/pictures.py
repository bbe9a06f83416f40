"""The picture files that the commands leave behind."""

import math
from itertools import pairwise
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.patches import Patch

from minitrain.common.files import atomically
from minitrain.measure.plots import plot_holdings, plot_losses

RUNG_COLOURS = {
    "the start": "0.25",
    "changes no bit": "#0072b2",
    "changes the result": "#e69f00",
    "another program": "0.65",
}


def save_losses(metrics: list[dict[str, Any]], path: Path) -> None:
    figure = Figure(figsize=(7, 4), layout="constrained")
    plot_losses(figure.subplots(), metrics)
    with atomically(path) as draft:
        figure.savefig(draft, dpi=120, format="png")


def save_comparison(sides: dict[str, dict[str, Any]], title: str, path: Path) -> None:
    figure = Figure(figsize=(10, 2.9), layout="constrained")
    memory, *others = figure.subplots(1, 4, sharey=True, width_ratios=[2, 1, 1, 1])
    plot_holdings(memory, {name: side["peak"] for name, side in sides.items()}, legend=False)
    memory.set(title="peak memory per rank (MB)", xlabel="")
    panels = [
        ("step time (ms)", "seconds", 1000, "%.0f"),
        ("sent per step (MB)", "sent", 1e-6, "%.1f"),
        ("validation loss", "val_loss", 1, "%.3f"),
    ]
    for axes, (heading, key, factor, style) in zip(others, panels, strict=True):
        bars = axes.barh(list(sides), [factor * side[key] for side in sides.values()], color="0.6")
        axes.bar_label(bars, fmt=style, padding=3)
        axes.set(title=heading)
        axes.margins(x=0.35)
    for axes in (memory, *others):
        axes.set(xticks=[], frame_on=False)
        axes.tick_params(left=False)
        axes.title.set_fontsize("medium")
    figure.legend(loc="outside lower left", ncols=5, frameon=False, fontsize="small")
    figure.text(0.99, 0.04, title, horizontalalignment="right", fontsize="small", color="0.4")
    figure.savefig(path, dpi=120)


def save_ladder(ladder: dict[str, Any], path: Path) -> None:
    """`ladder` is as in ladder.json. A rung that is marked as a `peer` is another program's."""
    rungs = ladder["rungs"]
    kinds = [_kind_of(name, rungs) for name in rungs]
    names = [_label(name, above, rungs[name]["below"]) for above, name in pairwise(["", *rungs])]
    colours = [RUNG_COLOURS[kind] for kind in kinds]
    figure = Figure(figsize=(10, 1.3 + 0.27 * len(rungs)), layout="constrained")
    memory, speed, loss = figure.subplots(1, 3, sharey=True, width_ratios=[2, 1.1, 1.3])
    for axes, heading, key, factor in [
        (memory, "peak memory (MB)", "peak_memory", 1e-6),
        (speed, "tokens per second", "tokens_per_second", 1),
    ]:
        bars = axes.barh(names, [factor * rung[key] for rung in rungs.values()], color=colours)
        axes.bar_label(bars, fmt="{:,.0f}", padding=3)
        axes.set(title=heading, xticks=[], frame_on=False)
        axes.margins(x=0.18, y=0.02)

    losses = [rung["val_loss"] or math.nan for rung in rungs.values()]
    loss.scatter(losses, range(len(rungs)), c=colours, zorder=2)
    for place, value in enumerate(losses):
        label = loss.annotate(f"{value:.3f}", (value, place), (6, -3), textcoords="offset points")
        label.set_bbox({"color": "white", "pad": 0.5})  # a dotted line may pass behind it
    handles = [Patch(color=RUNG_COLOURS[kind], label=kind) for kind in dict.fromkeys(kinds)]
    first = next(iter(rungs.values()))
    if before := first["val_loss_before"]:
        handles.append(loss.axvline(before, color="0.5", linestyle=":", label="before training"))
    if others := [x for x in first["other_seeds"] if x is not None]:
        seeds = [*others, losses[0]]
        words = f"the first row, over {len(seeds)} seeds"
        handles.append(loss.axvspan(min(seeds), max(seeds), color="0.9", zorder=0, label=words))
    loss.set(title="validation loss", xticks=[], frame_on=False)
    loss.margins(x=0.35, y=0.02)
    memory.invert_yaxis()
    for axes in (memory, speed, loss):
        axes.tick_params(left=False)
        axes.title.set_fontsize("medium")
    figure.legend(handles=handles, loc="outside lower center", ncols=6, frameon=False, fontsize=8)
    figure.suptitle(ladder["title"], fontsize="small", color="0.4", parse_math=False)
    with atomically(path) as draft:
        figure.savefig(draft, dpi=120, format="png")


def _label(name: str, row_above: str, rung_below: str | None) -> str:
    """A rung adds to the row above it, or else starts another branch."""
    return name if rung_below is None else f"{'+' if rung_below == row_above else 'or'} {name}"


def _kind_of(name: str, rungs: dict[str, Any]) -> str:
    if rungs[name].get("peer"):
        return "another program"
    if rungs[name]["same_bits"]:
        return "changes no bit"
    return "changes the result" if rungs[name]["below"] else "the start"
