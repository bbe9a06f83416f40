# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # 12. What will it cost?
#
# Before you rent GPUs to train a model, you need three answers. Will it fit in their memory? How long
# will it take? And what will you pay?
#
# In this notebook you build a small planner that gives them. You start with two rules of thumb, and
# mend them one term at a time, against measurements on your own machine. In the end it finds the
# cheapest way to train a model of 7 billion parameters.
# [Chapter 12](../chapters/12_cost/README.md) goes on to examine what people claim for these techniques.
#
# Run the cells in order. At **Predict**, guess before you run. At **Your turn**, fill in a blank and
# run its cell, which checks your code. You may skip those: all the other cells run the book's code.
# Names in capitals are knobs to turn. An `assert` states what the text claims, so a knob may trip it.

# %%
import json
import subprocess
import sys
from functools import partial
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import matplotlib.pyplot as plt
import torch
from IPython.display import Image, display
from torch.utils.flop_counter import FlopCounterMode

import minitrain as mt
from minitrain.data import training_batch
from minitrain.loss import accumulate_gradients, loss_share
from minitrain.measure.plots import use_book_style

use_book_style()  # the colours and sizes of the book's figures

# %% [markdown]
# ## The back of an envelope
#
# Our job is to train Llama 2, a model of 6.7 billion parameters, on 140 billion tokens of text. We rent
# eight A100 GPUs, at a price of 2 per hour each. Each has 86 GB of memory.
#
# Arithmetic is counted in *FLOPs*, floating-point operations. One multiplication is a FLOP, and so is
# one addition. By its data sheet, an A100 does 312 trillion per second in *half precision*, where a
# number has 16 bits.
#
# Two rules of thumb are often quoted. A weight takes 2 bytes. And training takes 6 FLOPs for each
# parameter and token.


# %%
def flops(parameters, tokens):
    return 6 * parameters * tokens


def envelope(parameters, tokens, devices, peak_flops, price):
    """Return the GB per device, the hours and the cost."""
    hours = flops(parameters, tokens) / (devices * peak_flops) / 3600
    return 2 * parameters / 1e9, hours, hours * devices * price


gigabytes, hours, cost = envelope(6.74e9, 140e9, devices=8, peak_flops=312e12, price=2)
print(f"{gigabytes:.0f} GB of 86, {hours / 24:.0f} days, cost {cost:,.0f}")

# %% [markdown]
# That looks comfortable. We cannot try it, but we can try the rules on a toy. `mt.GPT` is chapter 1's
# model, a stack of equal *blocks*. Its *width* is the length of the vector that stands for a token. Its
# *context* is the number of tokens in a sequence.
#
# We train it on a batch of 8 sequences, 4 at a time. Such a part of a batch is a *micro-batch*, and
# `accumulate_gradients` adds up the gradients of the parts. `mt.measure_memory` is chapter 2's meter.
# We measure the second step, because the optimizer allocates its memory during the first.
#
# **Predict.** The toy trains in fp32, where a weight has 4 bytes. How many bytes per parameter are
# alive at the peak of a step?
#
# <details><summary>Show the answer</summary>
#
# About 27. The weights are less than a sixth of it.
#
# </details>

# %% name="kinds"
CONFIG = mt.GPTConfig(vocab_size=256, context=48, layers=8, heads=4, width=96)


def random_batch(sequences):
    return training_batch(torch.randint(256, (1000,)), sequences, CONFIG.context, seed=0, step=1)


def peak_of_one_process(micro_batch):
    gpt, batch = mt.GPT(CONFIG), random_batch(2 * micro_batch)
    optimizer = mt.AdamW(gpt.parameters())
    for _ in range(2):
        with mt.measure_memory(gpt, optimizer) as memory:
            accumulate_gradients(gpt, batch, micro_batch)
            optimizer.step()
            optimizer.zero_grad()
    return memory.at_peak


peak = peak_of_one_process(micro_batch=4)
for kind, size in [*peak.by_kind.items(), ("in all", peak.total)]:
    print(f"{kind:16}{size / 1e6:5.1f} MB {size / CONFIG.parameter_count:5.1f} bytes per parameter")

# %% [markdown]
# ## Step 1: count the training state
#
# The first three lines are the *training state*. Each weight has a gradient. And the optimizer, AdamW,
# keeps two running means for it, called *moments*. That makes 4 + 4 + 8 = 16 bytes in fp32.
#
# Half precision does not reduce that. We use the format bf16, whose numbers are too coarse to take small
# updates. So the fp32 weights stay, as *masters*, and a 2-byte copy of them is added to compute with.
#
# What does reduce it is ZeRO, from chapters 8 and 9. Each GPU is driven by a process, called a *rank*.
# ZeRO *shards* the state: it gives each of N ranks one N-th. Each ZeRO *stage* shards more of it.
#
# | in bf16, a parameter has | bytes | which are sharded from |
# |---|---|---|
# | a master | 4 | stage 1 |
# | two moments | 8 | stage 1 |
# | a gradient | 4 | stage 2 |
# | a half copy | 2 | never, but stage 3 keeps no such copy |
#
# Stage 0 shards nothing. Stage 3 fetches each block's weights from the other ranks just before it uses
# them, which is why it needs no copy.
#
# **Your turn.** Return the bytes per parameter that one rank holds, in bf16.


# %%
def bytes_in_bf16(stage, ranks):
    raise NotImplementedError


with mt.your_turn() as expect:
    for stage, size in enumerate([18, 7.5, 4, 2]):
        expect(bytes_in_bf16(stage, 8), size, f"the bytes at stage {stage} on 8 ranks")
    expect(bytes_in_bf16(3, 1), 16, "the bytes at stage 3 on a single rank")

# %% [markdown]
# <details class="solution"><summary>Show the answer</summary>
#
# ```python
# def bytes_in_bf16(stage, ranks):
#     master_and_moments = 12 / ranks if stage >= 1 else 12
#     gradient = 4 / ranks if stage >= 2 else 4
#     half_copy = 0 if stage == 3 else 2
#     return master_and_moments + gradient + half_copy
# ```
#
# </details>
#
# The planner needs that for fp32 as well. There the weights are their own masters, and they stay whole
# until stage 3.
#
# We describe a model by a few sizes. And we call one choice of the techniques a *mix*. The fields `saved`
# and `recompute` are for the next step.


# %%
class Model(NamedTuple):
    layers: int  # how many blocks it has
    width: int
    context: int
    vocabulary: int  # how many different tokens there are
    block: float  # the weights in one block's matrices
    outside: float  # the weights outside the blocks: the embeddings and the output layer
    saved: int  # a block saves this many times `width` numbers for each token

    @property
    def parameters(self):
        return self.layers * self.block + self.outside


class Mix(NamedTuple):
    precision: str
    recompute: bool
    stage: int
    micro_batch: int  # sequences


BYTES = {"fp32": 4, "bf16": 2}


def state_bytes(model, mix, ranks):
    def held(size, sharded_from):
        return size / ranks if mix.stage >= sharded_from else size

    if mix.precision == "fp32":
        weights = held(4, sharded_from=3)
    else:
        weights = held(4, sharded_from=1) + (0 if mix.stage == 3 else 2)
    gradient, moments = held(4, sharded_from=2), held(8, sharded_from=1)
    return model.parameters * (weights + gradient + moments)


# %% [markdown]
# A GPT's block has four matrices, with 12 × width² weights in all. We leave out its biases and norms,
# which are about 1% of the toy. Let us hold the formula against the meter.


# %%
def describe(config):
    block = 12 * config.width**2
    outside = (config.vocab_size + config.context) * config.width
    return Model(config.layers, config.width, config.context, config.vocab_size, block, outside, 16)


TOY = describe(CONFIG)
peaks = {micro_batch: peak_of_one_process(micro_batch).total for micro_batch in (1, 4, 16)}


def compare(formula):
    for micro_batch, measured in peaks.items():
        planned = formula(TOY, Mix("fp32", False, 0, micro_batch), ranks=1)
        print(
            f"micro-batch {micro_batch:2}: planned {planned / 1e6:.1f} MB, "
            f"measured {measured / 1e6:.1f} MB ({planned / measured - 1:+.0%})"
        )


compare(state_bytes)

# %% [markdown]
# ## Step 2: count the activations
#
# What is missing grows with the micro-batch. It is the *activations*: the results of forward that
# backward will need. Chapter 2 counts them. For each token, a GPT's block saves 16 × width numbers.
#
# *Recomputation*, from chapter 6, saves far fewer. Each block keeps only its input, which is 1 × width.
# Backward then runs that block's forward again. So only one block at a time holds everything.
#
# The loss needs memory too. For each token, the model gives a score, or *logit*, to every entry of the
# vocabulary. As backward begins, three fp32 tensors of that size are alive.
#
# Last, stage 3 needs room for the weights that it has fetched. Those are the block that is running, the
# next one, and the weights outside the blocks.


# %%
def activation_bytes(model, mix):
    if mix.recompute:
        numbers = (model.layers + model.saved) * model.width
    else:
        numbers = model.layers * model.saved * model.width
    logits = 3 * 4 * model.vocabulary
    tokens = mix.micro_batch * model.context
    return tokens * (numbers * BYTES[mix.precision] + logits)


def peak_bytes(model, mix, ranks):
    fetched = 2 * model.block + model.outside if mix.stage == 3 else 0
    return (
        state_bytes(model, mix, ranks)
        + activation_bytes(model, mix)
        + fetched * BYTES[mix.precision]
    )


compare(peak_bytes)

# %% [markdown]
# ### Does it hold for every mix?
#
# We start two real ranks, and run the toy under 12 mixes. `mt.Sharded` is the package's ZeRO, and
# `mt.recompute` its recomputation. Each rank takes two micro-batches per step. `no_sync` tells the
# wrapper that another micro-batch will follow. `mt.measure_traffic` counts the bytes that a rank sends,
# which we will need later.
#
# **Predict.** Will our formula err on the high side, or the low?
#
# <details><summary>Show the answer</summary>
#
# A little on the low side. It leaves out what lives only briefly, such as the buffers in which gradients
# travel between the ranks. So we will keep a tenth of the memory in reserve.
#
# </details>

# %% figure="peaks" alt="Planned against measured peak memory for 12 mixes. All the points lie in a narrow band about the diagonal, just below it."
MIXES = [Mix(*choice) for choice in product(BYTES, [False, True], [1, 2, 3], [4])]


def measure(mix):
    """On a rank: return the bytes at the peak of a step, and the bytes sent in it."""
    gpt, batch = mt.GPT(CONFIG), random_batch(mix.micro_batch)
    if mix.recompute:
        for block in gpt.blocks:
            block.forward = partial(mt.recompute, block.forward)
    dtype = torch.bfloat16 if mix.precision == "bf16" else None
    model = mt.Sharded(gpt, gpt.blocks, stage=mix.stage, compute_dtype=dtype)
    optimizer = mt.AdamW(model.parameters())

    def step():
        with model.no_sync():
            loss_share(model, batch, 2 * batch.tokens).backward()
        loss_share(model, batch, 2 * batch.tokens).backward()
        optimizer.step()
        optimizer.zero_grad()

    step()
    with mt.measure_memory(model, optimizer) as memory, mt.measure_traffic() as traffic:
        step()
    return memory.at_peak.total, traffic.sent


with mt.Ranks(2) as pair:
    measurements = {mix: pair.run(measure, mix)[0] for mix in MIXES}  # rank 0's

measured = torch.tensor([measurements[mix][0] for mix in MIXES]) / 1e6
planned = torch.tensor([peak_bytes(TOY, mix, ranks=2) for mix in MIXES]) / 1e6
ends = torch.tensor([0, 1.1 * measured.max()])
plt.fill_between(ends, 0.9 * ends, 1.1 * ends, color="0.9", label="within 10%")
for stage, marker in [(1, "o"), (2, "s"), (3, "^")]:
    chosen = [mix.stage == stage for mix in MIXES]
    plt.plot(measured[chosen], planned[chosen], marker, fillstyle="none", label=f"stage {stage}")
plt.gca().set(xlabel="measured peak (MB)", ylabel="planned peak (MB)")
plt.legend()
plt.show()

errors = planned / measured - 1
print(f"errors from {errors.min():+.0%} to {errors.max():+.0%}")
assert errors.abs().max() < 0.2 and errors.median() < 0, (
    "the plan should be a little low, and within a fifth for every mix, but with few "
    "layers in CONFIG the buffers that it leaves out are a larger share"
)

# %% [markdown]
# Now for the real job. A Llama's block is built a little differently, as chapter 13 shows. In half
# precision it saves about 23 × width numbers for each token.

# %% name="llama_memory"
LLAMA = Model(32, 4096, 4096, 32_000, block=202.4e6, outside=262.1e6, saved=23)

print("GB per GPU, in bf16   stage 0  stage 1  stage 2  stage 3")
for recompute in (False, True):
    sizes = [peak_bytes(LLAMA, Mix("bf16", recompute, stage, 1), ranks=8) for stage in range(4)]
    print(f"recompute={recompute!s:10}", *(f"{size / 1e9:8.0f}" for size in sizes))

# %% [markdown]
# The envelope said 13 GB. With none of the techniques it is over ten times that, even for a micro-batch
# of one sequence. The run would have crashed in its first step.
#
# ## Step 3: count the arithmetic
#
# Where does the rule's 6 come from? In a linear layer, each weight is multiplied by one input, and added
# to one output. That is 2 FLOPs for each token. Backward does two such matrix multiplications: one for
# the input's gradient, and one for the weight's. That makes 6.
#
# PyTorch can count the FLOPs of matrix multiplications. We turn `fused_attention` off, so that it sees
# those inside attention too.
#
# **Predict.** Does the count for each token depend on the context?
#
# <details><summary>Show the answer</summary>
#
# It does, although the rule has no place for that. In attention each token is compared with every other,
# and that work involves no weights. At a context of six times the width, it is as much as all the rest.
#
# </details>


# %%
def count_flops(config):
    """Return the FLOPs of forward and backward, for each token."""
    with FlopCounterMode(display=False) as counter:
        mt.GPT(config)(torch.zeros(1, config.context, dtype=torch.long)).sum().backward()
    return counter.get_total_flops() / config.context


counts = {}
for context in (16, 128, 384, 1024):
    config = mt.GPTConfig(vocab_size=16, context=context, width=64, fused_attention=False)
    counts[config] = count_flops(config)
    rule = flops(config.layers * 12 * config.width**2, tokens=1)
    print(f"context {context:4}: {counts[config] / rule:.2f} times the rule of thumb")

# %% [markdown]
# Attention does two things for a token. It multiplies one vector of that token with one of each of the
# `context` tokens, which takes 2 × context × width FLOPs. Then it adds up one vector of each, weighted
# by those products, which takes as many again. With backward, that is three times 4 × context × width.
#
# There is one more correction. An embedding is only looked up, so its weights cost no arithmetic. Of the
# weights outside the blocks, we count only the output layer's, which are vocabulary × width.


# %%
def flops_per_token(model):
    multiplied = model.layers * model.block + model.vocabulary * model.width
    attention = model.layers * 4 * model.context * model.width
    return 6 * multiplied + 3 * attention


for config, counted in counts.items():
    planned = flops_per_token(describe(config))
    print(f"context {config.context:4}: planned {planned:9,}, counted {counted:9,.0f}")
    assert planned == counted, "our count of FLOPs should equal PyTorch's exactly"

# %% [markdown]
# ## Step 4: from FLOPs to hours
#
# No real run reaches the speed on the data sheet. That speed is for one huge matrix multiplication. A
# step also has many small operations, which spend their time waiting for memory.
#
# The share of the peak speed that goes into the model's own FLOPs is the *model FLOPs utilisation*, or
# *MFU*. We cannot measure an A100's here, so we ask somebody who has paid for it. Meta trained four sizes
# of Llama 2 on two trillion tokens each, and published the hours of A100 that they took.
#
# **Your turn.** Return the MFU of a run. `gpu_hours` is the sum over all its GPUs, and `peak_flops` is
# what one GPU can do in a second.


# %%
def mfu_of(model, tokens, gpu_hours, peak_flops):
    raise NotImplementedError


with mt.your_turn() as expect:
    expect(mfu_of(LLAMA, 2e12, 184_320, 312e12), 0.445, "the MFU of Llama 2 7B", tolerance=0.002)

# %% [markdown]
# <details class="solution"><summary>Show the answer</summary>
#
# ```python
# def mfu_of(model, tokens, gpu_hours, peak_flops):
#     possible = gpu_hours * 3600 * peak_flops
#     return tokens * flops_per_token(model) / possible
# ```
#
# If you got 0.39, you have used the rule of thumb, and left attention out.
#
# </details>
#
# **Predict.** The sizes go from 7 to 70 billion parameters. Can one MFU explain all four?
#
# <details><summary>Show the answer</summary>
#
# Yes, to about a tenth. Bear in mind that we chose the 42% to fit these very four numbers.
#
# </details>

# %% figure="llama" alt="Published and planned GPU-hours for four sizes of Llama 2. With one MFU of 42%, the errors are 6, 0, minus 10 and 10 percent."
MFU = 0.42
LLAMAS = {
    "7B": LLAMA,
    "13B": LLAMA._replace(layers=40, width=5120, block=317.2e6, outside=327.7e6),
    "34B": LLAMA._replace(layers=48, width=8192, block=692.1e6, outside=524.3e6),
    "70B": LLAMA._replace(layers=80, width=8192, block=855.6e6, outside=524.3e6),
}
PUBLISHED_HOURS = {"7B": 184_320, "13B": 368_640, "34B": 1_038_336, "70B": 1_720_320}

published = torch.tensor(list(PUBLISHED_HOURS.values()))
planned = torch.tensor([2e12 * flops_per_token(m) / (MFU * 312e12) / 3600 for m in LLAMAS.values()])
errors = planned / published - 1

places = torch.arange(len(LLAMAS))
plt.bar(places - 0.2, published / 1e6, 0.4, label="published", color="C3")
bars = plt.bar(places + 0.2, planned / 1e6, 0.4, label=f"planned at {MFU:.0%}")
plt.bar_label(bars, [f"{error:+.0%}" for error in errors])
plt.xticks(places, list(LLAMAS))
plt.ylabel("million GPU-hours")
plt.margins(y=0.1)
plt.legend()
plt.show()

assert errors.abs().max() < 0.11, (
    "all four sizes come within about a tenth of the published hours only with an MFU near 0.42"
)

# %% [markdown]
# ## Step 5: count the traffic
#
# Each rank trains on its own part of the batch, so the ranks have to talk. They do it in two ways, which
# chapter 7 builds:
#
# - A *reduce-scatter* adds up all the ranks' gradients, and leaves each rank a shard of the sum.
# - An *all-gather* gives each rank all the others' shards.
#
# In either, a rank sends all of the tensor but one shard. On N ranks that is (N − 1) / N of it. So we
# need only count how often each ZeRO stage does them, and with numbers of what size.
#
# | stage | once per step | for every micro-batch |
# |---|---|---|
# | 0 | It reduce-scatters the fp32 gradients, and all-gathers their sum. | |
# | 1 | It reduce-scatters the fp32 gradients, and all-gathers the new weights. | |
# | 2 | It all-gathers the new weights. | It reduce-scatters the gradients. |
# | 3 | | It all-gathers the weights for forward, and again for backward. It reduce-scatters the gradients. |
#
# Whatever is not marked as fp32 travels in the mix's own precision. We compare with what the meter saw
# above.


# %%
def bytes_sent(model, mix, ranks, micro_batches):
    """Return what one rank sends in a step."""
    size = BYTES[mix.precision]
    per_parameter = {
        0: 4 + 4,
        1: 4 + size,
        2: size + micro_batches * size,
        3: micro_batches * 3 * size,
    }
    return per_parameter[mix.stage] * model.parameters * (ranks - 1) / ranks


for mix in MIXES:
    if not mix.recompute:
        planned, measured = bytes_sent(TOY, mix, ranks=2, micro_batches=2), measurements[mix][1]
        print(
            f"{mix.precision}, stage {mix.stage}: "
            f"planned {planned / 1e6:4.1f} MB, measured {measured / 1e6:4.1f} MB"
        )
        assert abs(planned / measured - 1) < 0.1, "the traffic should be within a tenth of the plan"

# %% [markdown]
# Stage 3 sends a little less than we planned. Backward starts with the block that forward ended with, so
# it does not fetch that one again.
#
# A rank can compute while its messages travel, which is called *overlap*. At best, the shorter of the two
# then costs no time at all. We assume that 80% of the shorter one is hidden.
#
# **Your turn.** Return the seconds of a step, given those of its computing and of its sending.


# %%
def overlapped(computing, sending):
    raise NotImplementedError


with mt.your_turn() as expect:
    expect(overlapped(10, 0), 10, "10 s of computing, and nothing to send", tolerance=1e-9)
    expect(overlapped(10, 5), 11, "10 s of computing, and 5 s of sending", tolerance=1e-9)
    expect(overlapped(10, 100), 102, "10 s of computing, and 100 s of sending", tolerance=1e-9)

# %% [markdown]
# <details class="solution"><summary>Show the answer</summary>
#
# ```python
# def overlapped(computing, sending):
#     return computing + sending - 0.8 * min(computing, sending)
# ```
#
# </details>
#
# ## The planner, whole
#
# A `Job` is all that we are given. `plan` prices one mix for it. Only one thing in it is new.
# Recomputation runs forward a second time. Backward costs two forwards, so that makes four in the place of
# three.


# %%
class Job(NamedTuple):
    model: Model
    tokens: float
    batch: int  # sequences in a step, on all the ranks together
    ranks: int
    memory: float  # bytes, on each GPU
    peak_flops: dict  # FLOPs per second, for each precision
    link: float  # the bytes that a GPU can send in a second
    price: float  # of one GPU for one hour


class Plan(NamedTuple):
    mix: Mix
    peak: float  # bytes
    fits: bool
    hours: float
    cost: float


def plan(job, mix):
    model, sequences = job.model, job.batch // job.ranks  # on each rank, in each step
    peak = peak_bytes(model, mix, job.ranks)
    fits = peak <= 0.9 * job.memory

    arithmetic = sequences * model.context * flops_per_token(model)
    if mix.recompute:
        arithmetic *= 4 / 3
    computing = arithmetic / (MFU * job.peak_flops[mix.precision])
    sending = bytes_sent(model, mix, job.ranks, sequences // mix.micro_batch) / job.link
    seconds = computing + sending - 0.8 * min(computing, sending)

    steps = job.tokens / (job.batch * model.context)
    hours = steps * seconds / 3600
    return Plan(mix, peak, fits, hours, hours * job.ranks * job.price)


# %% [markdown]
# There are few enough mixes to try them all. The micro-batch has to divide a rank's part of the batch.


# %%
def all_plans(job):
    sequences = job.batch // job.ranks
    sizes = [size for size in range(1, sequences + 1) if sequences % size == 0]
    choices = product(BYTES, [False, True], range(4), sizes)
    return [plan(job, Mix(*choice)) for choice in choices]


def cheapest(job):
    """Return the cheapest plan that fits, or None if none does."""
    fitting = [each for each in all_plans(job) if each.fits]
    return min(fitting, key=lambda each: each.cost, default=None)


def in_words(each):
    if each is None:
        return "nothing fits"
    mix = each.mix
    return (
        f"{mix.precision}, {'with' if mix.recompute else '  no'} recomputation, stage {mix.stage}, "
        f"micro-batch {mix.micro_batch:2}: {each.peak / 1e9:.0f} GB, {each.hours / 24:4.0f} days, "
        f"cost {each.cost:7,.0f}"
    )


# %% [markdown]
# Here is our job. An A100 is 16 times as fast in bf16 as in fp32. The eight are in one machine, where each
# can send 300 GB per second.
#
# **Predict.** Which of the three techniques does the cheapest plan use: half precision, recomputation or
# sharding?
#
# <details><summary>Show the answer</summary>
#
# Half precision, for its speed, and sharding, which is nearly free on so fast a link. Recomputation would
# add a third to the bill, and the model fits without it.
#
# </details>

# %%
JOB = Job(
    LLAMA,
    tokens=140e9,
    batch=128,
    ranks=8,
    memory=85.9e9,
    peak_flops={"fp32": 19.5e12, "bf16": 312e12},
    link=300e9,
    price=2,
)

ranking = sorted((each for each in all_plans(JOB) if each.fits), key=lambda each: each.cost)
print(f"{len(ranking)} of {len(all_plans(JOB))} mixes fit. The cheapest three, and the dearest:")
for each in ranking[:3] + ranking[-1:]:
    print(in_words(each))

best = cheapest(JOB).mix
assert best.precision == "bf16" and not best.recompute and best.stage > 0, (
    "bf16 and sharding without recomputation is the answer for the text's JOB, and not for every one"
)

# %% [markdown]
# The envelope promised 26 days, so its money would have run out well before half-way.
#
# ### When the link matters
#
# **Predict.** We take the next larger Llama, which still fits without recomputation. Then we put each GPU
# in a machine of its own, and slow the link down. Is there a link on which recomputation pays?
#
# <details><summary>Show the answer</summary>
#
# There is. Stages 2 and 3 send for every micro-batch. Recomputation makes room for larger micro-batches,
# and so for fewer of them. Memory, arithmetic and traffic can each be traded for the others.
#
# </details>

# %% name="links"
LINKS = [300e9, 12.5e9, 3e9, 1e9, 0.125e9]
for link in LINKS:
    best = cheapest(JOB._replace(model=LLAMAS["13B"], link=link))
    print(f"{link / 1e9:5g} GB/s  {in_words(best)}")

assert best.mix.recompute and best.mix.micro_batch > 1, (
    "the slowest of the LINKS should lead to recomputation and larger micro-batches, "
    "which depends on how short of memory the JOB is"
)

# %% [markdown]
# ### What does 10²⁴ count?
#
# It is often said that the largest Llama 2 took at least 10²⁴ FLOPs. We can check that.

# %% name="septillion"
useful = 2e12 * flops_per_token(LLAMAS["70B"])
totals = {
    "the rule of thumb": flops(70e9, 2e12),
    "with its true size, and attention": useful,
    "with a second forward, for recomputation": useful * 4 / 3,
    "what the GPUs could have done meanwhile": PUBLISHED_HOURS["70B"] * 3600 * 312e12,
}
for name, total in totals.items():
    print(f"{total:.1e}  {name}")

assert [total >= 1e24 for total in totals.values()] == [False, False, True, True], (
    "only the count with recomputation, and what the GPUs could have done, should reach 1e24"
)

# %% [markdown]
# ## Beside the package's planner
#
# The command `minitrain plan` is the same idea with more terms. We give it our job and our MFU, and have
# it answer in JSON. For each of its mixes that ours knows too, we print both answers.

# %%
QUESTION = "--model llama-2-7b --tokens 140B --hardware a100-80gb --devices 8 --price 2"


def run_python(*arguments):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, check=True, capture_output=True, encoding="utf-8").stdout


answer = run_python("-m", "minitrain", "plan", *QUESTION.split(), "--utilisation", MFU, "--json")
print("                                 GB: ours theirs  days: ours theirs")
for theirs in json.loads(answer)["mixes"]:
    if theirs["precision"] == "bf16" and theirs["recompute"] != "selective":
        mix = Mix("bf16", theirs["recompute"] == "full", theirs["zero"], theirs["micro_batch"])
        ours = plan(JOB, mix)
        print(
            f"recompute {theirs['recompute']}, stage {mix.stage}, {mix.micro_batch:2} at once",
            f"{ours.peak / 1e9:6.0f} {theirs['peak'] / 1e9:6.0f}",
            f"{ours.hours / 24:11.0f} {theirs['hours'] / 24:6.0f}",
        )
        assert abs(ours.hours / theirs["hours"] - 1) < 0.1, (
            "the two planners should agree on the time, if QUESTION and JOB are the same job"
        )

# %% [markdown]
# Without recomputation they agree closely. With it, the command knows two things more. The second forward
# can stop before a block's last matrix, so it costs less than a third. And 16 sequences at once are a rank's
# whole part of the batch. Then no gradients of an earlier micro-batch lie beside the activations.
#
# Our weakest assumption is the one MFU. Left to itself, the command works out an MFU for each model, GPU
# and mix, as the chapter explains. It also knows a *selective* recomputation, which repeats only a part of
# each block. Here is its answer, with a point for every mix.

# %% figure="mixes" alt="Hours against memory for every mix. The fp32 mixes take over ten times as long as the half ones, and the cheapest is just left of the line of usable memory."
with TemporaryDirectory() as folder:
    picture = Path(folder, "plan.png")
    answer = run_python("-m", "minitrain", "plan", *QUESTION.split(), "--plot", picture)
    print(answer.partition("To run")[0])
    display(Image(picture.read_bytes()))

# %% [markdown]
# The big gap in the picture is half precision. The command expects a higher MFU than Meta's, and so fewer
# days than we did. Its figure is for eight GPUs in one machine, at their speed over a few steps. Meta's
# hours are for whole runs.
#
# ### Runs that it has not seen
#
# To work out an MFU, the command needs five constants. They were fitted to runs that the company MosaicML
# has published, of three sizes of its MPT models. The other six sizes were *held out*, as a test. The
# chapter's script `published.py` plans all of those runs, and some of three other training programs.
#
# **Predict.** How well does it time the held-out sizes? And the other programs?
#
# <details><summary>Show the answer</summary>
#
# Runs of the same program are timed well, whatever their size. Another program can be much faster than
# MosaicML's, and then the planned time is too long.
#
# </details>

# %% figure="published" alt="The error of the planned time for each published run. Nearly all of MosaicML's are within 15%, as are four of torchtitan's five, while those of llm.c and torchtune are planned up to 43% too long."
with TemporaryDirectory() as folder:
    picture = Path(folder, "published.png")
    print(run_python("../chapters/12_cost/published.py", "--plot", picture))
    display(Image(picture.read_bytes()))

# %% [markdown]
# So use a planner to rule plans out, and an hour's trial on the real GPUs to rule one in.
#
# The model that we have priced is a Llama. [Notebook 13](13_llama.ipynb) builds one.
