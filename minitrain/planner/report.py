"""A plan as text, or as JSON."""

import json
import math
from dataclasses import asdict

from minitrain.flags import spelled
from minitrain.hub.architectures import name_of
from minitrain.measure.memory import KINDS
from minitrain.planner.alternatives import alternatives
from minitrain.planner.estimate import Estimate, cheapest, devices_that_fit
from minitrain.planner.job import METHODS, Job
from minitrain.trainer.config import MOST_RANKS

MIX = ["precision", "recompute", "zero", "micro", "chunk"]
MEMORY = ["weights", "Adam", "grads", "activ.", "other", "total"]


def as_text(job: Job, estimates: list[Estimate], source: str | None, every_mix: bool) -> str:
    """`source` is what the trainer's --init-from takes for this model, if it can train it."""
    best = cheapest(estimates)
    parts = [_answer(job, best, source) if best else _remedy(job, estimates)]
    if others := alternatives(job, estimates):
        rows = [[change, *_mix(e), *_brief(e)] for change, e in others]
        parts.append(_table(["Alternatives", *MIX, "GB", "hours", "cost", "MFU"], rows))
        if any("--lora" in change or "--optimizer" in change for change, _ in others):
            parts[-1].append(
                "8-bit Adam and LoRA change what is learned. LoRA needs a trained model."
            )
    parts.append(assumptions(job))
    if every_mix:
        headings = [*MIX, *MEMORY, "fits", "FLOPs", "sent", "hours", "cost"]
        parts.append(["Memory is peak GB per device, and traffic is GB sent per device per step."])
        parts.append(_table(headings, [_in_full(e) for e in estimates]))
    return "\n\n".join("\n".join(lines) for lines in parts)


def as_json(job: Job, estimates: list[Estimate], source: str | None = None) -> str:
    def record(estimate: Estimate) -> dict[str, object]:
        figures = asdict(estimate)
        return figures.pop("mix") | figures | {"peak": estimate.peak}

    best, assumed = cheapest(estimates), asdict(job)
    if name_of(job.model.config) == "llama":  # it has no other kind, and so no such setting
        assumed["model"]["config"]["fused_attention"] = True
    if job.utilisation is None:  # each mix has its own, so give that of the one that matters
        e = best or min(estimates, key=lambda e: e.peak)
        computing = 3600 * e.hours * e.seconds["compute"] / sum(e.seconds.values())
        peak = job.devices * job.hardware.flops[e.mix.precision]
        assumed["utilisation"] = e.flops / (computing * peak)
    answer = {
        "assumptions": assumed,
        "mixes": list(map(record, estimates)),
        "recommended": best and record(best),
        "command": None
        if not best or _obstacle(job, best, source)
        else _command(job, best, source),
        "alternatives": [{"change": c} | record(e) for c, e in alternatives(job, estimates)],
    }
    return json.dumps(answer, indent=2)


def _answer(job: Job, best: Estimate, source: str | None) -> list[str]:
    step = sum(best.seconds.values())
    names = {"communication": "waiting for messages"}
    shares = (
        f"{t / step:.0%} {names.get(n, n)}" for n, t in best.seconds.items() if t > step / 200
    )
    days = f", or {_figure(best.hours / 24)} days" if best.hours > 48 else ""
    command = _obstacle(job, best, source) or _command(job, best, source)
    return [
        f"Use       {best.mix.flags}",
        f"Memory    {_figure(best.peak / 1e9)} GB per device, of {job.hardware.memory / 1e9:.4g}",
        f"Time      {_figure(best.hours)} hours{days}",
        f"Cost      {_figure(best.cost)}",
        f"MFU       {best.mfu:.0%}, bound by {best.bound.replace('bubble', 'the bubble')}",
        f"A step    {_figure(step)} s: {', '.join(shares)}",
        f"To run    {command}",
    ]


def _obstacle(job: Job, best: Estimate, source: str | None) -> str | None:
    if job.replicas < job.devices:
        return "The trainer has no tensor or pipeline parallelism: see chapters 18 and 19."
    if job.optimizer != "adamw" and best.mix.zero:
        return "The trainer cannot shard 8-bit Adam: it takes only --zero 0 with that."
    return None if source else "The trainer cannot load this model, or not with this context."


def _command(job: Job, best: Estimate, source: str | None) -> str:
    context = job.model.config.context
    settings = {
        "init_from": source,
        "data": "my.txt",
        "context": context,
        "batch_size": job.batch_size,
        "steps": math.ceil(job.tokens / (job.batch_size * context)),
        "nproc": job.devices if job.devices <= min(job.node_size, MOST_RANKS) else None,
        "offload": "." if job.offload else None,
    } | {name: x for name in METHODS if (x := getattr(job, name)) != getattr(Job, name)}
    flags = [spelled(name, x) for name, x in settings.items() if x is not None]
    where = "" if settings["nproc"] else f"  # under torchrun, on {job.devices:,} ranks in all"
    return f"minitrain train {' '.join(flags)} {best.mix.flags}{where}"


def _remedy(job: Job, estimates: list[Estimate]) -> list[str]:
    least = _figure(min(e.peak for e in estimates) / 1e9)
    remedy = "More devices alone will not do: use --tensor-parallel, or a shorter --context."
    if devices := devices_that_fit(job):
        remedy = f"It would with --devices {devices} --micro-batch 1 --batch-size {devices}."
    usable = _figure(job.usable_memory / 1e9)
    return [f"Nothing fits in {usable} GB per device: the least is {least}.", remedy]


def assumptions(job: Job) -> list[str]:
    config, hardware = job.model.config, job.hardware
    rates = ", ".join(f"{rate / 1e12:g} in {name}" for name, rate in hardware.flops.items())
    links = [f"{job.link / 1e9:.3g} GB/s per device between nodes"] * (job.devices > job.node_size)
    if min(job.devices, job.node_size) > 1:
        links.insert(0, f"{hardware.node_link / 1e9:.3g} GB/s inside a node")
    given = f"--utilisation {job.utilisation:g} " if job.utilisation else ""
    return [
        f"Model     {job.model.parameters:,} parameters; "
        f"{config.layers} blocks of width {config.width:,}",
        f"Training  {job.tokens:,} tokens; "
        f"{job.batch_size:,} sequences of {config.context:,} per step",
        f"Devices   {job.devices:,} x {hardware.memory / 1e9:.4g} GB; peak TFLOP/s {rates}",
        *([f"Links     {'; '.join(links)}; --node-size {job.node_size}"] if links else []),
        f"Assumed   {given}--overlap {job.overlap:g} --reserve {job.reserve:g} "
        f"--price {job.price:g} --accounting {'paper' if job.paper else 'ours'}",
    ]


def _table(headings: list[str], rows: list[list[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(headings, *rows, strict=True)]
    return [
        " ".join([first.ljust(widths[0]), *map(str.rjust, cells, widths[1:])])
        for first, *cells in (headings, *rows)
    ]


def _mix(e: Estimate) -> list[str]:
    return ["-" if x is None else str(x) for x in vars(e.mix).values()]


def _brief(e: Estimate) -> list[str]:
    return [*map(_figure, (e.peak / 1e9, e.hours, e.cost)), f"{e.mfu:.0%}"]


def _in_full(e: Estimate) -> list[str]:
    sizes = (_figure(size / 1e9) for size in (*(e.memory[kind] for kind in KINDS), e.peak))
    totals = map(_figure, (e.sent / 1e9, e.hours, e.cost))
    return [*_mix(e), *sizes, "yes" if e.fits else "no", f"{e.flops:.2e}", *totals]


def _figure(number: float) -> str:
    return f"{number:,.0f}" if number >= 100 else f"{number:.3g}"
