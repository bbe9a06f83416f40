# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # 12. Experiments with the planner
#
# These go with [chapter 12](../chapters/12_cost/README.md). Predict, run, then turn the knobs, which are
# the names in capitals. The `assert` lines state what the text claims, so a turned knob may trip one.

# %%
import runpy
from dataclasses import replace
from itertools import product

import matplotlib.pyplot as plt
import torch
from torch.utils.flop_counter import FlopCounterMode

import minitrain as mt
from minitrain.measure.plots import use_book_style
from minitrain.planner.architecture import PRESETS, gpt
from minitrain.planner.estimate import cheapest, estimate, estimate_all, flops_per_token
from minitrain.planner.evidence import LLAMA_2_HOURS, estimate_here, llama_2_hours, measure_step
from minitrain.planner.job import Mix
from minitrain.planner.picture import plot_estimates
from minitrain.planner.question import Question
from minitrain.trainer.config import TrainConfig, resolve

use_book_style()

# %% [markdown]
# ## Six FLOPs per parameter per token
#
# **Predict.** PyTorch can count the FLOPs of a step. For a GPT of width 64, at which context does the
# count reach twice the rule of thumb?

# %%
for context in (16, 128, 384, 1024):
    config = mt.GPTConfig(vocab_size=16, context=context, width=64, fused_attention=False)
    with FlopCounterMode(display=False) as counter:
        mt.GPT(config)(torch.zeros(1, context, dtype=torch.long)).sum().backward()
    counted, thumb = counter.get_total_flops() / context, 6 * config.layers * 12 * config.width**2
    print(f"context {context:4}: {counted / thumb:.2f} times the rule of thumb")
    assert counted == flops_per_token(gpt(config)), (
        "the planner's count of FLOPs must equal PyTorch's exactly"
    )

# %% [markdown]
# At six times the width. The planner's count is PyTorch's, exactly.
#
# ## Is the memory right?
#
# We run the trainer's step on two ranks under all 36 mixes, and compare each peak with the plan.
#
# **Predict.** The planner looks at only a handful of moments in a step. Will it err on the high side or
# the low?

# %% figure="peaks" alt="Planned against measured peak memory for 36 mixes. All the points lie within 10% of the diagonal."
BASE = TrainConfig(layers=4, width=96, context=48, batch_size=8, nproc=2, device="cpu")
mixes = product(["fp32", "fp16", "bf16"], ["none", "selective", "full"], range(4))
configs = [resolve(replace(BASE, precision=p, recompute=r, zero=z)) for p, r, z in mixes]
ranks = mt.launch(lambda: [measure_step(config)[0] for config in configs], nproc=2)
measured = torch.tensor(ranks).amax(dim=0) / 1e6
planned = torch.tensor([estimate_here(config).peak for config in configs]) / 1e6

ends = torch.tensor([0, 1.1 * measured.max()])
plt.fill_between(ends, 0.9 * ends, 1.1 * ends, color="0.9", label="within 10%")
for stage, marker in enumerate("os^x"):
    plt.plot(
        measured[stage::4], planned[stage::4], marker, fillstyle="none", label=f"stage {stage}"
    )
plt.xlabel("measured peak (MB)")
plt.ylabel("planned peak (MB)")
plt.legend()
plt.show()

errors = planned / measured - 1
print(f"errors from {errors.min():+.1%} to {errors.max():+.1%}")
assert errors.abs().max() < 0.1, (
    "the planned peak should be within 10% of the measured one for every mix, "
    "but it is an estimate, and its error depends on BASE"
)

# %% [markdown]
# If anything, it is a little high, since it takes each moment's temporaries to be alive together. That is
# the safer side.
#
# ## Is the time right?
#
# **Predict.** Meta published the GPU-hours of four sizes of Llama 2, from 7 to 70 billion parameters. Can
# one MFU (model FLOPs utilisation) explain all four?

# %% figure="llama" alt="Published and planned GPU-hours for four sizes of Llama 2. With one MFU of 42%, the errors are 6, 0, minus 10 and 10 percent."
MFU = 0.42
hours = {size: llama_2_hours(size, MFU) for size in LLAMA_2_HOURS}
for size, published in LLAMA_2_HOURS.items():
    print(
        f"{size:>3}: published {published:9,}, planned {hours[size]:9,.0f} "
        f"({hours[size] / published - 1:+4.0%}); "
        f"its own MFU {llama_2_hours(size, 1) / published:.0%}"
    )
places = torch.arange(len(hours))
plt.bar(places - 0.2, [h / 1e6 for h in LLAMA_2_HOURS.values()], 0.4, label="published", color="C3")
plt.bar(places + 0.2, [h / 1e6 for h in hours.values()], 0.4, label=f"planned at {MFU:.0%}")
plt.xticks(places, [size.upper() for size in hours])
plt.ylabel("million GPU-hours")
plt.legend()
plt.show()

assert all(abs(hours[size] / published - 1) < 0.11 for size, published in LLAMA_2_HOURS.items()), (
    "all four sizes come within about a tenth of the published hours only with an MFU near 0.42"
)

# %% [markdown]
# To about a tenth, over a tenfold range of sizes. Bear in mind that we chose the 42% to fit these very
# four numbers.
#
# ## Runs that it has not seen
#
# The planner works out its own utilisation, from five constants. We fitted those to MosaicML's runs of three
# sizes of model.
#
# **Predict.** How well does it time the six other sizes? And the runs of other programs?

# %% figure="published" alt="The error of the planned time for each published run. Nearly all of MosaicML's are within 15%, as are four of torchtitan's five, while those of llm.c and torchtune are planned up to 43% too long."
published = runpy.run_path("../chapters/12_cost/published.py")
mosaic, others = list(published["mosaic_runs"]()), list(published["other_runs"]())
held_out = [run for run in mosaic if run.name not in published["FITTED_TO"]]
sizes = list(dict.fromkeys(run.name for run in mosaic))
rows = sizes + [run.name for run in others]

axes = plt.subplots(figsize=(7.5, 5.4))[1]
axes.axvspan(-15, 15, color="0.92", label="within 15%")
axes.axvline(0, color="0.6", linewidth=0.8)
for label, runs, style in [
    ("MosaicML, fitted to", [run for run in mosaic if run.name in published["FITTED_TO"]], "C3o"),
    ("MosaicML, held out", held_out, "C0o"),
    ("other programs", [run for run in others if run.planned().fits], "C2s"),
    ("called too large", [run for run in mosaic + others if not run.planned().fits], "C1x"),
]:
    errors, places = [100 * run.error() for run in runs], [rows.index(run.name) for run in runs]
    axes.plot(errors, places, style, fillstyle="none", label=label)
axes.set_yticks(range(len(rows)), [f"MPT {name}" if name in sizes else name for name in rows])
axes.set(xlabel="error of the planned time (%)", ylim=(len(rows) - 0.3, -0.7))
axes.legend(loc="upper right")
plt.show()

print(published["summary"](held_out))
assert sum(abs(run.error()) <= 0.15 for run in held_out) >= 0.85 * len(held_out), (
    "at least 85% of the held-out runs must be timed to within 15%"
)

# %% [markdown]
# Runs of the same program are timed well, whatever their size. Another program can be faster than ours
# would be, and then we plan too long a time.
#
# ## Every mix
#
# **Predict.** Llama 2 7B on eight A100s: which of the techniques does the cheapest plan that fits use?

# %% figure="mixes" alt="Hours against memory for every mix. The fp32 mixes take over ten times as long as the half ones, and the cheapest is just left of the line of usable memory."
QUESTION = Question("llama-2-7b", tokens="140B", hardware="a100-80gb", devices=8)
job = QUESTION.job()
estimates = estimate_all(job)
plot_estimates(plt.subplots(figsize=(8, 3.8))[1], job, estimates)
plt.show()

best = cheapest(estimates)
print(best.mix.flags)
assert (best.mix.precision, best.mix.recompute) == ("bf16", "none") and best.mix.zero > 0, (
    "the cheapest plan no longer uses bf16 and sharding without recomputation: that is the "
    "answer to the text's QUESTION, and not to every one"
)

# %% [markdown]
# Half precision, which is the big gap in the picture, and sharding. Recomputation would cost
# a fifth more arithmetic, and here there is no need for it.
#
# ## When the link matters
#
# **Predict.** We keep the job, put each GPU in a machine of its own, and slow the link down. Does the best plan turn to a higher stage or a lower
# one? To more recomputation, or less?

# %%
plans = {}
for link in ("600GB/s", "100Gbit/s", "25Gbit/s", "10Gbit/s", "1Gbit/s"):
    plans[link] = cheapest(estimate_all(replace(QUESTION, link=link, node_size=1).job()))
    print(f"{link:>9}: {plans[link].hours / 24:4.0f} days with {plans[link].mix.flags}")

assert plans["1Gbit/s"].mix.recompute == "full" and plans["1Gbit/s"].sent < best.sent / 3, (
    "the slowest link should lead to full recomputation and a third of the traffic or less, "
    "which depends on how short of memory the QUESTION is"
)

# %% [markdown]
# On a slow link it pays to recompute. That makes room for larger micro-batches, and so for fewer
# reduce-scatters. Memory, arithmetic and traffic can each be traded for the others.
#
# ## What does 10²⁴ count?

# %%
llama, job = PRESETS["llama-2-70b"], Question("llama-2-70b", tokens="2T").job()
counts = {
    "6 x 70e9 x 2e12": 6 * 70e9 * 2e12,
    "with its true size, and attention": 2e12 * flops_per_token(llama),
    "with every block recomputed": estimate(job, Mix("bf16", "full", 3, 1)).flops,
    "what the GPUs could have done meanwhile": LLAMA_2_HOURS["70b"] * 3600 * 312e12,
}
for name, count in counts.items():
    print(f"{count:.2e}  {name}")

assert [count >= 1e24 for count in counts.values()] == [False, False, True, True], (
    "only the count with recomputation, and what the GPUs could have done, should reach 1e24"
)
