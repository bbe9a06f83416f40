"""The figures that the trainer and the notebooks share."""

from collections.abc import Mapping, Sequence
from typing import Any

import matplotlib
import numpy as np
from cycler import cycler
from matplotlib.axes import Axes
from matplotlib.patches import Patch

from minitrain.measure.memory import KINDS, Memory
from minitrain.measure.timeline import Span, Timeline

# One colour for each kind of memory throughout the book, chosen to suit colour-blind readers too.
COLOURS = {
    "parameters": "#0072B2",
    "optimizer state": "#009E73",
    "gradients": "#D55E00",
    "activations": "#F0C42E",
    "temporaries": "#CC79A7",
}

ACTIVITIES = {
    "forward": "#D9D9D9",
    "backward": "#969696",
    "the rest": "#525252",
    "waiting": "#B2182B",
    "gathering": COLOURS["parameters"],
    "reducing": COLOURS["gradients"],
}


def use_book_style() -> None:
    """Set matplotlib's defaults for a notebook. Plain lines avoid the colours of memory."""
    matplotlib.rcParams.update(
        {
            "figure.figsize": (7, 3.2),
            "figure.dpi": 110,
            "figure.constrained_layout.use": True,
            "axes.spines.top": False,
            "axes.spines.right": False,
            "axes.titlesize": "medium",
            "axes.prop_cycle": cycler(color=["black", "#B2182B", "#6A51A3", "#8C8C8C", "#35B5C9"]),
            "legend.frameon": False,
        }
    )


def plot_losses(axes: Axes, metrics: list[dict[str, Any]]) -> None:
    """Draw the lines of a run's `metrics.jsonl`."""
    styles: dict[str, dict[str, Any]] = {
        "loss": {"label": "training batch", "color": "0.65", "linewidth": 0.7},
        "val_loss": {"label": "validation", "color": "black", "marker": "o", "markersize": 3},
    }
    before = [{"step": 0, "val_loss": line.get("val_loss_before")} for line in metrics[:1]]
    for name, style in styles.items():
        lines = [line for line in before + metrics if line.get(name) is not None]
        axes.plot([line["step"] for line in lines], [line[name] for line in lines], **style)
    axes.set(xlabel="step", ylabel="loss (nats per token)")
    axes.grid(alpha=0.25)
    axes.legend()


def plot_memory(axes: Axes, memory: Memory, legend: bool = True) -> None:
    """Stack the kinds of memory over time, with backward shaded."""
    timeline = memory.timeline
    time = range(len(timeline))
    layers = [[moment.by_kind[kind] / 1e6 for moment in timeline] for kind in KINDS]
    colours = [COLOURS[kind] for kind in KINDS]
    axes.stackplot(time, layers, labels=KINDS, colors=colours, step="post", linewidth=0, zorder=2)
    backward = [moment.in_backward for moment in timeline]
    axes.fill_between(
        time,
        1,
        where=backward,
        transform=axes.get_xaxis_transform(),
        color="0.92",
        linewidth=0,
        label="during backward" if any(backward) else None,
    )
    axes.set(xlabel="time (operations)", ylabel="memory (MB)", xlim=(0, time[-1]))
    if legend:
        axes.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False, reverse=True)


def plot_holdings(axes: Axes, holdings: Mapping[str, dict[str, int]], legend: bool = True) -> None:
    """Draw a bar for each holder, from its bytes by kind."""
    ends = np.zeros(len(holdings))
    for kind in KINDS:
        megabytes = np.array([held.get(kind, 0) / 1e6 for held in holdings.values()])
        if megabytes.any():
            axes.barh(list(holdings), megabytes, left=ends, color=COLOURS[kind], label=kind)
            ends += megabytes
    for row, end in enumerate(ends):
        axes.annotate(f"{end:.1f}", (end, row), (3, 0), textcoords="offset points", va="center")
    axes.set(xlabel="memory (MB)", xlim=(0, 1.15 * ends.max()), ylim=(len(ends) - 0.4, -0.6))
    if legend:
        axes.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False)


def plot_timelines(axes: Axes, timelines: Sequence[Timeline], legend: bool = True) -> None:
    """Draw two rows for each rank: what it does, and the transfers that go on meanwhile."""
    origin = min(span.start for timeline in timelines for span in timeline.spans)
    labels: list[str] = []
    for timeline in timelines:
        for span in timeline.spans:
            axes.barh(
                len(labels) + (span.lane == "communication"),
                1000 * (span.end - span.start),
                left=1000 * (span.start - origin),
                color=ACTIVITIES[_activity(span)],
            )
        labels += [f"rank {timeline.rank}", "its transfers"]
    axes.set_yticks(range(len(labels)), labels)
    axes.set(xlabel="time (ms)", ylim=(len(labels) - 0.4, -0.6))
    if legend:
        axes.legend(handles=activity_patches(), loc="upper left", bbox_to_anchor=(1, 1))


def activity_patches() -> list[Patch]:
    """Return the entries of a timeline's legend."""
    return [Patch(color=colour, label=name) for name, colour in ACTIVITIES.items()]


def _activity(span: Span) -> str:
    verb = span.name.partition(" ")[0]
    if span.lane == "compute":
        return {"forward": verb, "backward": verb, "recompute": "forward"}.get(verb, "the rest")
    if span.lane == "communication":
        return "gathering" if verb == "gathering" else "reducing"
    return "waiting"
