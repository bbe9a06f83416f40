"""The planner beside published runs.

With --fit, find its five constants again. With --plot FILE, also draw the error of each run.
"""

import math
import statistics
import sys
import tomllib
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import matplotlib.pyplot as plt

import minitrain as mt
from minitrain.cost import activations
from minitrain.cost.architectures import PRESETS, sizes_of
from minitrain.cost.hardware import HARDWARE
from minitrain.cost.job import Job
from minitrain.cost.search import estimate_best
from minitrain.measure.plots import use_book_style

FITTED_TO = ("350M", "3B", "30B")  # the other six sizes of model are held out


class Run(NamedTuple):
    name: str
    job: Job
    recompute: str
    zero: int
    tokens_per_second: float

    def planned(self):
        job = replace(self.job, recompute=self.recompute, zero=self.zero)
        return estimate_best(job, job.micro_batch)

    def error(self):
        """Return the share by which the planned time is too long."""
        return 3600 * self.planned().hours * self.tokens_per_second / self.job.tokens - 1


def job_of(model, card, devices, context, micro_batch, batch, **more):
    machines = {"hardware": HARDWARE[card], "link": 50e9 if card == "h100" else 25e9, "reserve": 0}
    model = model.with_context(context)
    return Job(model, batch, micro_batch=micro_batch, devices=devices, **machines, **more)


def mosaic_runs():
    models = tomllib.loads(Path(__file__).with_name("mosaic_runs.toml").read_text(encoding="utf-8"))
    for name, entry in models.items():
        for card, devices, context, micro_batch, batch, *rest in entry["runs"]:
            model = sizes_of(mt.GPTConfig(50368, context, *entry["shape"]))
            yield Run(name, job_of(model, card, devices, context, micro_batch, batch), *rest)


def on_torchtitans_cards(job):
    """They have 96 GB at 2.4 TB/s. Their peak FLOP/s, at 500 W in place of 700, is not given."""
    return replace(job, hardware=replace(job.hardware, memory=96 * 10**9, bandwidth=2.4e12))


def other_runs():
    """The chapter's sources say where these three projects published them."""
    llama_8b, llama_405b = PRESETS["llama-3-8b"], PRESETS["llama-3-405b"]
    for devices, speeds in {8: (5762, 6667), 128: (5605, 6514)}.items():
        job = on_torchtitans_cards(job_of(llama_8b, "h100", devices, 8192, 2, 2 * devices))
        for how, speed in zip(("", ", compiled"), speeds, strict=True):
            yield Run(f"torchtitan 8B on {devices}{how}", job, "selective", 3, devices * speed)
    degrees = {"tensor_parallel": 8, "pipeline_parallel": 8}
    job = on_torchtitans_cards(job_of(llama_405b, "h100", 512, 8192, 1, 256, **degrees))
    yield Run("torchtitan 405B, 8 x 8 x 8, fp8", job, "full", 3, 512 * 100)

    for name, model, seconds in [("124M", "gpt2", 0.3), ("350M", "gpt2-medium", 0.82)]:
        job = job_of(PRESETS[model], "a100-80gb", 8, 1024, 64, 512)
        yield Run(f"llm.c {name}", job, "none", 1, 2**19 / seconds)
    job = job_of(PRESETS["gpt2-xl"], "h100", 8, 1024, 16, 1024)
    yield Run("llm.c 1558M", job, "none", 1, 2**20 / 2.8)

    for name, method, speed in [
        ("every weight", {"optimizer": "adamw8bit"}, 1650),
        ("LoRA", {"lora": 8}, 3083),
        ("QLoRA", {"lora": 8, "quantize": "nf4"}, 2413),
    ]:
        job = job_of(llama_8b, "rtx-4090", 1, 2048, 2, 2, **method)
        yield Run(f"torchtune 8B, {name}", job, "full", 0, speed)


def with_constants(run, constants):
    card = run.job.hardware
    kind = "H100" if card.flops == HARDWARE["h100"].flops else "A100"
    shares = {name: constants[f"{kind} {name}"] for name in ("reach", "attention_reach")}
    return run._replace(job=replace(run.job, hardware=replace(card, **shares)))


def fit(runs):
    """Nudge one constant at a time, for as long as the squared errors fall."""
    passes = activations.PASSES

    def squares(constants):
        activations.PASSES = constants["passes"]
        return sum(math.log(1 + with_constants(run, constants).error()) ** 2 for run in runs)

    names = [f"{card} {name}" for card in ("A100", "H100") for name in ("reach", "attention_reach")]
    best = dict.fromkeys(names, 0.5) | {"passes": 5.0}
    for factor in (1.2, 1.05, 1.01):
        while True:
            nearby = [best | {n: x * f} for n, x in best.items() for f in (factor, 1 / factor)]
            if (better := min([best, *nearby], key=squares)) is best:
                break
            best = better
    activations.PASSES = passes
    return best


def summary(runs):
    errors = [abs(run.error()) for run in runs]
    fitting, close = sum(run.planned().fits for run in runs), sum(e <= 0.15 for e in errors)
    return (
        f"{len(runs)} runs: {fitting} fit, {close} are within 15%, "
        f"the median error is {statistics.median(errors):.0%} and the worst {max(errors):.0%}"
    )


def save_errors(path):
    mosaic, others = list(mosaic_runs()), list(other_runs())
    sizes = list(dict.fromkeys(run.name for run in mosaic))
    rows = sizes + [run.name for run in others]

    use_book_style()
    figure, axes = plt.subplots(figsize=(7.5, 5.4))
    axes.axvspan(-15, 15, color="0.92", label="within 15%")
    axes.axvline(0, color="0.6", linewidth=0.8)
    for label, runs, style in [
        ("MosaicML, fitted to", [run for run in mosaic if run.name in FITTED_TO], "C3o"),
        ("MosaicML, held out", [run for run in mosaic if run.name not in FITTED_TO], "C0o"),
        ("other programs", [run for run in others if run.planned().fits], "C2s"),
        ("called too large", [run for run in mosaic + others if not run.planned().fits], "C1x"),
    ]:
        errors, places = [100 * run.error() for run in runs], [rows.index(run.name) for run in runs]
        axes.plot(errors, places, style, fillstyle="none", label=label)
    axes.set_yticks(range(len(rows)), [f"MPT {name}" if name in sizes else name for name in rows])
    axes.set(xlabel="error of the planned time (%)", ylim=(len(rows) - 0.3, -0.7))
    axes.legend(loc="upper right")
    figure.savefig(path)


if __name__ == "__main__":
    known = [run for run in mosaic_runs() if run.name in FITTED_TO]
    if "--fit" in sys.argv:
        print("\n".join(f"{name:22}{value:.2f}" for name, value in fit(known).items()))
    else:
        print(f"fitted to  {summary(known)}")
        print(f"held out   {summary([run for run in mosaic_runs() if run.name not in FITTED_TO])}")
        print(f"others     {summary(list(other_runs()))}")
    if "--plot" in sys.argv:
        save_errors(sys.argv[sys.argv.index("--plot") + 1])
