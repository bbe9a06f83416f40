# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # 10. Overlap
#
# A GPU and its network link are separate pieces of hardware. Yet in chapter 9's ZeRO stage 3 they take
# turns: while weights travel, nothing computes. To *overlap* them is to keep both busy at once.
#
# In this notebook you speed up a training step without changing a bit of its result. You start with four
# layers of four weights, and a clock that you can read. Then you measure the same ideas on a GPT.
# [Chapter 10](../chapters/10_overlap/README.md) goes on to the pitfalls.
#
# Run the cells in order. At **Predict**, guess before you run. At **Your turn**, fill in a blank and
# run its cell, which checks your code. You may skip those: all the other cells run the book's code.
# Names in capitals are knobs to turn. An `assert` states what the text claims, so a knob may trip it.

# %%
import io
import os
import statistics
import time
from collections import Counter
from contextlib import redirect_stderr
from functools import partial
from math import prod
from pathlib import Path

import matplotlib.pyplot as plt
import torch
import torch.distributed as dist
from torch import Tensor, UntypedStorage
from torch.profiler import profile

import minitrain as mt
from minitrain.measure.link import slow_link
from minitrain.measure.plots import activity_patches, plot_timelines, use_book_style
from minitrain.measure.timeline import save_trace
from minitrain.simple.zero3 import Zero3

use_book_style()  # the colours and sizes of the book's figures

# %% [markdown]
# ## Start now, wait later
#
# Several processes, called *ranks*, train one model, each on its own data. At ZeRO stage 3, a rank
# keeps only a piece of each weight, its *shard*. Ranks talk through *collectives*, which are calls that
# they all make together. We need two:
#
# | collective | rank 0 gives | rank 1 gives | rank 0 gets | rank 1 gets | used for |
# |---|---|---|---|---|---|
# | all-gather | 1, 2 | 3, 4 | 1, 2, 3, 4 | 1, 2, 3, 4 | a layer's full weights, before its forward and again before its backward |
# | reduce-scatter | 1, 2, 3, 4 | 10, 20, 30, 40 | 11, 22 | 33, 44 | a shard of the summed gradient, after the layer's backward |
#
# Normally a collective returns when it is done. With `async_op=True` it only *starts*, and returns a
# *handle* at once. The numbers travel in the background, and `handle.wait()` waits until they are there.
#
# `mt.simulate(fn)` runs a function as two ranks, and returns a list of their results. Its `trace` shows
# what each rank gave and got. `full.chunk(2)` is the two halves of `full`, for the all-gather to fill.


# %%
def gather_in_background():
    shard = torch.tensor([[1.0, 2.0], [3.0, 4.0]][dist.get_rank()])
    full = torch.zeros(4)
    handle = dist.all_gather(list(full.chunk(2)), shard, async_op=True)
    print("started, and free to do other work")
    handle.wait()
    print("arrived:", full.tolist())


mt.simulate(gather_in_background).trace

# %% [markdown]
# Between the start and the wait, the tensors belong to the collective. We must not read the result,
# nor change the input.
#
# **Predict.** What happens if we forget to wait?
#
# <details><summary>Show the answer</summary>
#
# On real ranks, `full` has whatever has arrived so far. That may be all of it, so the bug shows only
# on some runs. Simulated ranks report it every time.
#
# </details>


# %% name="no_wait"
def forget_to_wait():
    shard, full = torch.ones(2), torch.zeros(4)
    dist.all_gather(list(full.chunk(2)), shard, async_op=True)
    return full.sum()


try:
    mt.simulate(forget_to_wait)
except mt.RankError as error:
    print(error)

# %% [markdown]
# [Debugging ranks](../docs/debugging.md) has more on such errors.
#
# ## A toy, and a clock
#
# All the ideas of this notebook are about *when* to start and when to wait. So we want a model whose
# step is a plain loop, with no hooks and no autograd.
#
# Our toy has four layers. Each multiplies its input by four weights: 1 to 4 in layer 0, 5 to 8 in
# layer 1, and so on. The loss is the sum of the last output. For `y = x * w`, backward is easy by hand.
# The gradient of `x` is that of `y` times `w`. The gradient of `w` is that of `y` times `x`.
#
# A `Toy` has one rank's shards. It can start either collective, which gives a `Transfer` to wait for.
# And it writes all that it does in a log.

# %%
LAYERS = 4


def weights_of(layer):
    return torch.arange(1.0, 5.0) + 4 * layer


class Transfer:
    """A collective that is under way."""

    def __init__(self, log, what, handle, result):
        self.log, self.what, self.handle, self.result = log, what, handle, result
        log.append(("start", *what))

    def wait(self):
        self.handle.wait()
        self.log.append(("wait", *self.what))
        return self.result


class Toy:
    def __init__(self):
        rank = dist.get_rank()
        self.shards = [weights_of(layer).chunk(2)[rank].clone() for layer in range(LAYERS)]
        self.x = torch.full((4,), 1.0 + 2 * rank)  # ones on rank 0, and threes on rank 1
        self.gradient = torch.ones(4)  # of the last output, since the loss is its sum
        self.inputs, self.sums, self.log = {}, {}, []

    def start_gather(self, layer, buffer=None):
        """Start to all-gather the layer's weights, into new memory or into `buffer`."""
        full = torch.empty(4) if buffer is None else buffer
        handle = dist.all_gather(list(full.chunk(2)), self.shards[layer], async_op=True)
        return Transfer(self.log, ("gather", layer), handle, full)

    def forward(self, layer, full):
        """Take `x` through one layer."""
        self.log.append(("compute", "forward", layer))
        self.inputs[layer], self.x = self.x, self.x * full

    def backward(self, layer, full):
        """Take `gradient` back through one layer, and return the gradient of its full weights."""
        self.log.append(("compute", "backward", layer))
        of_weights, self.gradient = self.gradient * self.inputs[layer], self.gradient * full
        return of_weights

    def start_reduce(self, layer, of_weights):
        """Start to reduce-scatter that gradient, into `sums[layer]`."""
        self.sums[layer] = torch.empty(2)
        handle = dist.reduce_scatter(self.sums[layer], list(of_weights.chunk(2)), async_op=True)
        return Transfer(self.log, ("reduce", layer), handle, self.sums[layer])


# %% [markdown]
# Here is chapter 9's forward on the toy. It waits for each all-gather as soon as it has started it.
# `run` takes some such functions, calls them in turn on both ranks, and returns rank 0's toy.


# %%
def plain_forward(toy):
    for layer in range(LAYERS):
        toy.forward(layer, toy.start_gather(layer).wait())


def run(*passes):
    def on_each_rank():
        toy = Toy()
        for one_pass in passes:
            one_pass(toy)
        toy.means = [toy.sums[layer] / 2 for layer in sorted(toy.sums)]  # of the ranks' gradients
        return toy

    return mt.simulate(on_each_rank)[0]


toy = run(plain_forward)
print("output:", toy.x.tolist())
print("the log begins:", *toy.log[:4], sep="\n  ")

# %% [markdown]
# Four numbers take no time to send. So we pretend that a transfer takes 3 ms, a layer's forward 4 ms,
# and its backward twice that. `play` works out from the log how long the rank would need. It has three rules:
#
# - Computing moves the rank's clock on.
# - Starting a transfer takes no time. But the link carries one transfer at a time, so it may have to queue.
# - Waiting moves the clock to the end of that transfer, unless that has passed.
#
# `draw` prints the result, with one character for each millisecond. A digit is the number of a layer.

# %% name="plain_forward"
MILLISECONDS = {"gather": 3, "reduce": 3, "forward": 4, "backward": 8}


def play(log, milliseconds=MILLISECONDS):
    """Return the time that the rank needs, and each piece of work with the time of its start."""
    now, link_is_free, ends, pieces = 0, 0, {}, []
    for action, kind, layer in log:
        if action == "compute":
            pieces.append((kind, layer, now))
            now += milliseconds[kind]
        elif action == "start":
            start = max(now, link_is_free)
            pieces.append((kind, layer, start))
            ends[kind, layer] = link_is_free = start + milliseconds[kind]
        else:
            now = max(now, ends[kind, layer])
    return now, pieces


def draw(toy):
    total, pieces = play(toy.log)
    lanes = {}
    for kind, layer, start in pieces:
        lane = lanes.setdefault(kind if kind in ("gather", "reduce") else "compute", ["."] * total)
        lane[start : start + MILLISECONDS[kind]] = str(layer) * MILLISECONDS[kind]
    for name, lane in sorted(lanes.items()):
        print(f"{name:8}{''.join(lane)}")
    print(f"{total} ms")


draw(run(plain_forward))

# %% [markdown]
# Every dot in the first line is a millisecond in which the rank stands still.
#
# ## Step 1: prefetch
#
# To *prefetch* is to start an all-gather before its weights are needed. The simplest way is to start
# all four at once. We also count the most full weights that are in memory together. One is there from the
# start of its all-gather until its layer has computed.
#
# **Predict.** How long does forward take now? What is the catch?
#
# <details><summary>Show the answer</summary>
#
# 19 ms. Only the first all-gather shows, followed by four times 4 ms of computing. But all four layers
# are in memory at once, which is what stage 3 was meant to avoid.
#
# </details>


# %% name="greedy_forward"
def greedy_forward(toy):
    arriving = [toy.start_gather(layer) for layer in range(LAYERS)]
    for layer in range(LAYERS):
        toy.forward(layer, arriving[layer].wait())


def most_full_weights(toy):
    count = most = 0
    for action, kind, _ in toy.log:
        if (action, kind) == ("start", "gather"):
            count += 1
        elif action == "compute":
            count -= 1
        most = max(most, count)
    return most


toy = run(greedy_forward)
draw(toy)
print(most_full_weights(toy), "full weights at once")

# %% [markdown]
# **Your turn.** Be just as fast with only two full weights in memory: those of the layer that is
# computing, and those of the next.


# %%
def my_forward(toy):
    raise NotImplementedError


with mt.your_turn() as expect:
    yours = run(my_forward)
    draw(yours)
    expect(yours.x, run(plain_forward).x, "the output")
    expect(most_full_weights(yours), 2, "the most full weights at once")
    expect(play(yours.log)[0], play(run(greedy_forward).log)[0], "the milliseconds")

# %% [markdown]
# <details class="solution"><summary>Show the answer</summary>
#
# ```python
# def my_forward(toy):
#     arriving = {0: toy.start_gather(0)}
#     for layer in range(LAYERS):
#         if layer + 1 < LAYERS:
#             arriving[layer + 1] = toy.start_gather(layer + 1)
#         toy.forward(layer, arriving.pop(layer).wait())
# ```
#
# </details>
#
# ## Step 2: reuse the buffers
#
# Each all-gather so far has asked for new memory, and soon given it back. For a real layer that is
# slow. It is better to allocate a few *buffers* once, and gather into those.
#
# Here is prefetching with a given number of buffers, which the layers use in turn. It starts the next
# layer's all-gather *before* it waits for this layer's, so that the link always has work in its queue.
#
# **Predict.** Only one layer computes at a time. Is one buffer enough?
#
# <details><summary>Show the answer</summary>
#
# No. Layer 1's weights would be written over layer 0's, which have not been used yet. It takes two:
# one to compute with, and one to receive into.
#
# </details>


# %% name="two_buffers"
def prefetching_forward(toy, buffer_count=2):
    toy.buffers = [torch.empty(4) for _ in range(buffer_count)]
    arriving = {0: toy.start_gather(0, toy.buffers[0])}
    for layer in range(LAYERS):
        if layer + 1 < LAYERS:
            buffer = toy.buffers[(layer + 1) % buffer_count]
            arriving[layer + 1] = toy.start_gather(layer + 1, buffer)
        toy.forward(layer, arriving.pop(layer).wait())


try:
    run(partial(prefetching_forward, buffer_count=1))
except mt.RankError as error:
    print("one buffer:", str(error).partition(" at ")[0])

print("\ntwo buffers:")
toy = run(prefetching_forward)
draw(toy)

assert toy.x.equal(run(plain_forward).x), "prefetching should not change the output"

# %% [markdown]
# ## Step 3: overlap the reduce-scatter
#
# Now for backward. It takes the layers in reverse order. Each is gathered again, computes, and has its
# gradient reduce-scattered. Here is a whole step, first as in chapter 9, and then with prefetching in
# both passes.


# %% name="whole_step"
def plain_backward(toy):
    for layer in reversed(range(LAYERS)):
        of_weights = toy.backward(layer, toy.start_gather(layer).wait())
        toy.start_reduce(layer, of_weights).wait()


def prefetching_backward(toy):
    arriving = {LAYERS - 1: toy.start_gather(LAYERS - 1)}
    for layer in reversed(range(LAYERS)):
        if layer > 0:
            arriving[layer - 1] = toy.start_gather(layer - 1)
        of_weights = toy.backward(layer, arriving.pop(layer).wait())
        toy.start_reduce(layer, of_weights).wait()


plain = run(plain_forward, plain_backward)
draw(plain)
print()
draw(run(prefetching_forward, prefetching_backward))

# %% [markdown]
# The rank still stands still during every reduce-scatter. It need not. Nobody reads the summed gradients
# until backward is over, and the optimizer steps.
#
# We could put off all the waits until then. But a full gradient stays in memory while it travels. On a
# slow link, those would pile up. So we allow only one reduce-scatter to be under way.
#
# **Your turn.** Start from a copy of `prefetching_backward`. Let each reduce-scatter run while the next
# layer computes, and wait for it only when you are about to start another. Mind the last one.


# %%
def my_backward(toy):
    raise NotImplementedError


def most_reductions(toy):
    count = most = 0
    for action, kind, _ in toy.log:
        if kind == "reduce":
            count += 1 if action == "start" else -1
        most = max(most, count)
    return most


with mt.your_turn() as expect:
    yours = run(prefetching_forward, my_backward)
    draw(yours)
    expect(yours.means, plain.means, "rank 0's shards of the mean gradients")
    expect(most_reductions(yours), 1, "the most reduce-scatters under way at once")
    expect(play(yours.log)[0], 57, "the milliseconds, with the knobs as they came")

# %% [markdown]
# <details class="solution"><summary>Show the answer</summary>
#
# ```python
# def my_backward(toy):
#     arriving, reducing = {LAYERS - 1: toy.start_gather(LAYERS - 1)}, None
#     for layer in reversed(range(LAYERS)):
#         if layer > 0:
#             arriving[layer - 1] = toy.start_gather(layer - 1)
#         of_weights = toy.backward(layer, arriving.pop(layer).wait())
#         if reducing:
#             reducing.wait()
#         reducing = toy.start_reduce(layer, of_weights)
#     reducing.wait()
# ```
#
# </details>
#
# ## Step 4: keep the last layer
#
# Look at the place where forward turns into backward. Layer 3 is gathered, computes, and is at once
# gathered again. Nothing can hide that all-gather, since backward cannot begin without it.
#
# But we do not need it. Layer 3's weights are still in their buffer. Here is backward with all four ideas.
#
# **Predict.** The plain step took 84 ms, of which 48 were computing. Which transfers can we still not hide?
#
# <details><summary>Show the answer</summary>
#
# The very first all-gather and the very last reduce-scatter. Nothing is left to compute beside them.
# So the step takes 48 + 3 + 3 = 54 ms.
#
# </details>


# %% name="tuned_step"
def tuned_backward(toy):
    arriving, reducing = {}, None
    for layer in reversed(range(LAYERS)):
        if layer > 0:
            arriving[layer - 1] = toy.start_gather(layer - 1, toy.buffers[(layer - 1) % 2])
        if layer in arriving:  # the last layer is not: forward has left it in its buffer
            arriving.pop(layer).wait()
        of_weights = toy.backward(layer, toy.buffers[layer % 2])
        if reducing:
            reducing.wait()
        reducing = toy.start_reduce(layer, of_weights)
    reducing.wait()


tuned = run(prefetching_forward, tuned_backward)
draw(tuned)

weights = [weights_of(layer).requires_grad_() for layer in range(LAYERS)]
(2 * prod(weights)).sum().backward()  # the mean of the two ranks' inputs is 2
for name, gradients in [("plain", plain.means), ("tuned", tuned.means)]:
    same = all(ours.equal(w.grad[:2]) for ours, w in zip(gradients, weights, strict=True))
    print(f"the {name} step has autograd's gradients: {same}")
    assert same, "the order of the waits should change no result, unless many LAYERS make it round"

# %% [markdown]
# ### A slower link
#
# Overlap can hide a transfer only if there is enough computing to put it under. We replay the two logs with
# other times for a transfer.
#
# **Predict.** Up to what time does the tuned step hide all but its first and last transfer? What does it gain
# when the link is far slower than that?
#
# <details><summary>Show the answer</summary>
#
# Up to 4 ms. Forward then fits one transfer under each 4 ms of computing, and backward two under each 8.
# Beyond that, the link is nearly always busy. It is now the computing that is hidden, and a faster
# processor would hardly help.
#
# </details>

# %% alt="The time of a step against the time of a transfer. The plain step rises steadily. The tuned step stays close to the computing time until a transfer takes 4 ms, and then rises almost as steeply."
transfer_times = range(11)
for name, toy in [("plain", plain), ("tuned", tuned)]:
    totals = [play(toy.log, MILLISECONDS | {"gather": t, "reduce": t})[0] for t in transfer_times]
    plt.plot(transfer_times, totals, "o-", label=name)
plt.axhline(totals[0], color="0.6", linestyle=":", label="computing alone")
plt.gca().set(xlabel="one transfer (ms)", ylabel="one step (ms)", ylim=(0, None))
plt.legend()
plt.show()

# %% [markdown]
# ## From the toy to any model
#
# Our loops had it easy in two ways. They knew which layer comes next, and they had no autograd to
# please. The *engine*, which is the part of minitrain that its trainer runs, has to work for any model.
#
# ### Which layer comes next?
#
# The engine gathers a whole module at a time, usually a transformer's block, and calls that a *unit*. A
# model's forward is ordinary Python, and may call its units in any order. So the engine guesses that
# this pass will go like the last one.
#
# **Your turn.** `last` lists the units of the last pass. `current` lists those of this pass so far, and
# ends with the one that is about to compute. If the last pass had that same unit *at the same position*,
# return the one that followed it. Otherwise, or if none followed, return `None`.


# %%
def guess_next(last, current):
    raise NotImplementedError


with mt.your_turn() as expect:
    for last, current, guess in [
        ("abc", "a", "b"),
        ("abc", "abc", None),
        ("abc", "ax", None),
        ("abac", "aba", "c"),
        ("", "a", None),
    ]:
        yours = guess_next(list(last), list(current))
        expect(yours, guess, f"the guess after {list(current)}, if the last pass was {list(last)}")

# %% [markdown]
# <details class="solution"><summary>Show the answer</summary>
#
# ```python
# def guess_next(last, current):
#     position = len(current) - 1
#     if position + 1 < len(last) and last[position] == current[position]:
#         return last[position + 1]
#     return None
# ```
#
# </details>
#
# The engine's `Forecast` keeps the two lists. `end_pass` makes this pass the last one, unless it was empty.
# We follow it through four passes, of which the third takes another route. A dash means no guess.

# %% tags=["solution"] same_as="minitrain/parallel/forecast.py" name="forecast"
Unit = str  # here a letter stands for a unit


class Forecast:
    """Expect a pass to ask for the units in the order in which the last one did."""

    def __init__(self) -> None:
        self.last: list[Unit] = []
        self.current: list[Unit] = []

    def next_after(self, unit: Unit) -> Unit | None:
        self.current.append(unit)
        place = len(self.current)
        on_course = place < len(self.last) and self.last[place - 1] is unit
        return self.last[place] if on_course else None

    def end_pass(self) -> None:
        if self.current:
            self.last, self.current = self.current, []


forecast = Forecast()
for route in ("abcd", "abcd", "axcd", "axcd"):
    guesses = [forecast.next_after(unit) or "-" for unit in route]
    forecast.end_pass()
    print("pass", *route, "  guesses", *guesses)

# %% [markdown]
# The first pass has nothing to go by. In the third, the guess `b` is wrong. That wastes one all-gather,
# and changes no result: the engine lets it finish, frees the weights, and gathers `x`.
#
# ### Buffers that autograd has saved
#
# A tensor's bytes are in its *storage*. In forward, autograd saves tensors on each unit's own storage,
# and backward reads that very storage. So units cannot simply take turns at two buffers.
#
# But they can take turns at the *memory*. `a._swap_data_ptr_(b)` exchanges the memory of two storages, without
# copying it. So each unit keeps its storage, which is empty most of the time. A *pool* keeps the spare memory:
#
# - `lend` moves the smallest spare that is large enough into an empty storage. If there is none, it
#   allocates, and drops a spare that was too small.
# - `take_back` moves a storage's memory into a new spare, which leaves that storage empty.
# - `empty` makes a matrix in lent memory. The engine uses it for gradients.


# %% tags=["solution"] same_as="minitrain/parallel/pool.py"
class Pool:
    """Spare blocks of memory. There are never more than were once on loan at the same time."""

    def __init__(self) -> None:
        self.spares: list[UntypedStorage] = []

    def lend(self, borrower: UntypedStorage, size: int) -> None:
        """Give an empty storage the smallest spare that has `size` bytes."""
        spares = sorted((s for s in self.spares if s.device == borrower.device), key=len)
        fitting = [spare for spare in spares if len(spare) >= size]
        if fitting:
            borrower._swap_data_ptr_(fitting[0])  # type: ignore[attr-defined]
        else:
            borrower.resize_(size)
        if replaced := fitting[:1] or spares[-1:]:  # one that is too small makes way
            self.spares.remove(replaced[0])

    def take_back(self, borrower: UntypedStorage) -> None:
        if len(borrower):
            spare = UntypedStorage(0, device=borrower.device)
            spare._swap_data_ptr_(borrower)  # type: ignore[attr-defined]
            self.spares.append(spare)

    def empty(self, rows: int, columns: int, dtype: torch.dtype, device: torch.device) -> Tensor:
        """Return a matrix in lent memory."""
        tensor = torch.empty(0, dtype=dtype, device=device)
        if rows:
            self.lend(tensor.untyped_storage(), rows * columns * dtype.itemsize)
        return tensor.resize_(rows, columns)


# %% [markdown]
# Four units go through forward with prefetching. `data_ptr()` is the address of a storage's memory. We give
# each new address a letter.

# %% name="pool"
CAN_LEND = hasattr(UntypedStorage, "_swap_data_ptr_")  # older versions of torch cannot


def memory_of_each_unit():
    pool, storages, letters = Pool(), [UntypedStorage(0) for _ in range(4)], {}
    pool.lend(storages[0], 1000)
    for unit, storage in enumerate(storages):
        if unit + 1 < len(storages):
            pool.lend(storages[unit + 1], 1000)
        letter = letters.setdefault(storage.data_ptr(), "ABCD"[len(letters)])
        print(f"unit {unit} computes in memory {letter}; bytes:", [len(s) for s in storages])
        pool.take_back(storage)


if CAN_LEND:
    memory_of_each_unit()
else:
    print("This torch is too old to swap the memory of storages.")

# %% [markdown]
# Nobody told the pool to have two buffers. It has as many as were ever in use at once.
#
# ## A real model
#
# `mt.Sharded(gpt, gpt.blocks)` is the engine's stage 3, with each block of a GPT as a unit. The weights outside
# the blocks form one more, the *root unit*. Its `tuning` has a switch for each of our four steps, and
# `tuning=None` is the plain version.
#
# Times mean nothing on simulated ranks. So `mt.Ranks(2)` starts two real processes, and its `run(fn, *args)`
# is used like `mt.simulate`.
#
# ### Where the time goes
#
# Two processes of one machine are joined by a very fast link. To see what a network would do, `slow_link`
# lets no transfer end sooner than it would at `GIGABITS` per second. The bytes still travel for real.
# [The benchmark](../docs/measurements.md#a-slow-link) uses a link that is really slow.
#
# `mt.record_timeline` is the real version of our log, and `dist.barrier()` lets both ranks start together.
#
# **Predict.** Red is waiting. Where is there still red in the tuned step?
#
# <details><summary>Show the answer</summary>
#
# At the first all-gather and the last reduce-scatter, as in the toy. On a slow enough link, forward waits a little
# at each block as well. And a rank also waits whenever the other one is late.
#
# </details>

# %% figure="timeline" alt="Timelines of two ranks. In the plain version every transfer has a wait above it, and in the tuned one the transfers run beneath the computing and the step ends sooner."
CONFIG, SEQUENCES = mt.GPTConfig(layers=4, width=256, context=64), 4
GIGABITS = 1.5
TUNING = mt.Tuning(prefetch=True, reuse_buffers=True, overlap_reduction=True, keep_last=True)


def forward_and_backward(model):
    model.zero_grad()
    model(torch.full((SEQUENCES, CONFIG.context), dist.get_rank())).mean().backward()


def record(tuning):
    gpt = mt.GPT(CONFIG)
    model = mt.Sharded(gpt, gpt.blocks, tuning=tuning)
    for _ in range(2):  # the forecast needs a last pass to go by
        forward_and_backward(model)
    dist.barrier()
    with slow_link(GIGABITS), mt.record_timeline(*gpt.blocks) as timeline:
        forward_and_backward(model)
    return timeline


with mt.Ranks(2) as pair:
    runs = {"plain": pair.run(record, None), "tuned": pair.run(record, TUNING)}
figure, panels = plt.subplots(2, 1, figsize=(9.5, 4), sharex=True)
for axes, (name, timelines) in zip(panels, runs.items(), strict=True):
    plot_timelines(axes, timelines, legend=False)
    axes.set_title(f"{name}: rank 0 waits {1000 * timelines[0].seconds('waiting'):.0f} ms")
    axes.label_outer()
figure.legend(handles=activity_patches(), loc="outside right center")
plt.show()

for name, (timeline, _) in runs.items():  # block 1 is fetched while block 0 computes, or after it
    fetching = min(s.start for s in timeline.spans if s.name == "gathering blocks.1 for forward")
    computing = min(s.start for s in timeline.spans if s.name == "forward Block 0")
    assert (fetching <= computing) == (name == "tuned" and TUNING.prefetch), (
        "block 1 should be on its way before block 0 computes only if the engine prefetches"
    )

# %% [markdown]
# To zoom in and read the names, open the file that the next cell writes at
# [ui.perfetto.dev](https://ui.perfetto.dev).

# %%
trace_file = Path("..", "runs", "overlap-trace.json")
trace_file.parent.mkdir(exist_ok=True)
save_trace(runs["tuned"], trace_file)
print(f"{trace_file.name} is in the folder {trace_file.parent.name}")

# %% [markdown]
# ### One idea at a time
#
# To learn what each idea is worth, we add them one by one. That makes a *speed ladder* of seven rungs.
# The first two are chapter 9's `Zero3`, with each small layer as a unit, and then with each block as one.
# The third is the plain engine. It gathers straight into the memory that the layers compute with, and sends
# each piece directly to the rank that wants it. The last four turn on our four switches.


# %%
def small_layers(gpt):
    """List the blocks' linear layers and norms."""
    return [module for module in gpt.blocks.modules() if list(module.parameters(recurse=False))]


def engine(tuning):
    return lambda gpt: mt.Sharded(gpt, gpt.blocks, tuning=tuning)


def speed_ladder():
    """Return the rungs, which are ways to wrap a GPT. Each keeps the ideas of those before it."""
    return {
        "a unit per layer": lambda gpt: Zero3(gpt, small_layers(gpt)),
        "+ small ones grouped": lambda gpt: Zero3(gpt, gpt.blocks),  # chapter 9
        "+ views, direct sends": engine(tuning=None),
        # Each of Tuning's four switches is on, unless we turn it off.
        "+ reused buffers": engine(
            mt.Tuning(prefetch=False, overlap_reduction=False, keep_last=False)
        ),
        "+ prefetch": engine(mt.Tuning(overlap_reduction=False, keep_last=False)),
        "+ overlapped reduction": engine(mt.Tuning(keep_last=False)),
        "+ last block kept": engine(mt.Tuning()),
    }


# %% [markdown]
# Times are noisy, so we also count things that are exact. `mt.measure_traffic` counts PyTorch's collectives,
# and the bytes that a rank sends. PyTorch's `profile` lists every allocation and every operation, and we pick
# out the copies. You need not follow these functions line by line.


# %%
def count_work(step):
    """Count one fp32 step's transfers, and the bytes that it sends, allocates and copies."""
    return count_traffic(step) | count_bytes_handled(step)


def count_traffic(step):
    with mt.record_timeline() as timeline, mt.measure_traffic() as traffic:
        step()
    # The engine starts transfers of its own, and Zero3 calls torch's collectives.
    own = sum(span.lane == "communication" for span in timeline.spans)
    collectives = traffic.calls["allgather"] + traffic.calls["reduce_scatter"]
    return {"transfers": own + collectives, "sent": traffic.sent}


def count_bytes_handled(step):
    os.environ["KINETO_LOG_LEVEL"] = "6"  # or the profiler announces every start and stop
    with profile(profile_memory=True, record_shapes=True, acc_events=True) as profiler:
        step()
    counts = Counter()
    for event in profiler.profiler.kineto_results.events():
        if event.name() == "[memory]":
            counts["allocated"] += max(event.nbytes(), 0)
        elif event.name() == "aten::copy_":
            counts["copied"] += 4 * prod(event.shapes()[0])
    # `cat` copies as many bytes as it allocates.
    counts["copied"] += sum(e.cpu_memory_usage for e in profiler.events() if e.name == "aten::cat")
    return counts


# %% [markdown]
# We climb on the real, fast link. The rungs take turns, so that a slow moment of the machine hits them all.
#
# **Predict.** Which rungs change the number of transfers? Which change the bytes? What does prefetching save here?
#
# <details><summary>Show the answer</summary>
#
# Grouping saves the most transfers, and the plain engine the most bytes. Reused buffers save allocations.
# Prefetching and overlapping change none of the counts, and here little of the time. On this link a transfer is a
# copy, which needs the same core that would otherwise compute.
#
# </details>

# %% figure="ladder" alt="Bars of transfers, bytes sent, bytes allocated, bytes copied and time for each of the seven rungs. Grouping cuts the transfers from 75 to 15, views and direct sends cut all three kinds of bytes, and reused buffers cut the allocations again."
ROUNDS = 9
os.environ["TORCH_CPP_LOG_LEVEL"] = "ERROR"  # the profiler grumbles about memory older than itself


def climb():
    models = {}
    for name, wrap in speed_ladder().items():
        torch.manual_seed(0)
        models[name] = wrap(mt.GPT(CONFIG))
    seconds = {name: [] for name in models}
    for name in [*models] * ROUNDS:
        started = time.perf_counter()
        forward_and_backward(models[name])
        seconds[name].append(time.perf_counter() - started)

    rungs = {}
    for name, model in models.items():
        counts = count_work(partial(forward_and_backward, model))
        torch.optim.SGD(model.parameters(), lr=1).step()
        rungs[name] = dict(counts, time=statistics.median(seconds[name])), model.full_state_dict()
    return rungs


# The profiler may warn that it cannot size memory which is older than it. We count only new memory.
with redirect_stderr(io.StringIO()), mt.Ranks(2) as pair:
    rungs = pair.run(climb)[0]
columns = {
    "transfers": ("transfers", 1),
    "sent": ("sent (MB)", 1e-6),
    "allocated": ("allocated (MB)", 1e-6),
    "copied": ("copied (MB)", 1e-6),
    "time": ("time (ms)", 1000),
}
_, panels = plt.subplots(1, 5, figsize=(9.5, 3), sharey=True)
for axes, (key, (title, factor)) in zip(panels, columns.items(), strict=True):
    bars = axes.barh(
        list(rungs), [factor * counts[key] for counts, _ in rungs.values()], color="0.6"
    )
    axes.bar_label(bars, fmt="%.0f", padding=3)
    axes.set(title=title, xticks=[], frame_on=False)
    axes.margins(x=0.25)
axes.invert_yaxis()
plt.show()

counts, states = zip(*rungs.values(), strict=True)
torch.testing.assert_close(
    states[1:], states[:-1], rtol=0, atol=0, msg="all seven rungs must end with the same bits"
)
assert counts[1]["transfers"] < counts[0]["transfers"] / 4, (
    "grouping should cut the transfers to under a quarter, but it saves less "
    "in a model of very few layers"
)
assert counts[2]["sent"] < 0.8 * counts[1]["sent"], (
    "the engine's direct sends should save about a quarter of the page's bytes"
)
assert counts[2]["copied"] < 0.5 * counts[1]["copied"], (
    "the engine's views should save over half of the page's copying, but copies of "
    "activations grow with SEQUENCES and hide that"
)
if not CAN_LEND:
    print("This torch is too old to reuse buffers, so that rung saves nothing.")
assert counts[3]["allocated"] < 0.8 * counts[2]["allocated"] or not CAN_LEND, (
    "reused buffers should save over a fifth of the bytes allocated, but "
    "activations grow with SEQUENCES and hide that"
)

# %% [markdown]
# All seven rungs end with the same weights, to the last bit.
#
# ### What the tuning costs
#
# **Predict.** The tuned engine holds more memory at its peak than the plain one. How much more, counted in
# blocks of weights? Does that grow with the depth of the model?
#
# <details><summary>Show the answer</summary>
#
# A block or two, whatever the depth. The pool has two blocks for weights, one for the gradients on their way
# out, and half of one for those coming in. The plain engine needs some of those too, for a moment.
#
# </details>


# %%
def peak_in_blocks(depth, tuning):
    gpt = mt.GPT(mt.GPTConfig(layers=depth, width=CONFIG.width, context=CONFIG.context))
    block = sum(parameter.nbytes for parameter in gpt.blocks[0].parameters())
    model = mt.Sharded(gpt, gpt.blocks, tuning=tuning)
    with mt.measure_memory(model) as memory:
        for _ in range(2):
            forward_and_backward(model)
    return memory.at_peak.total / block


with mt.Ranks(2) as pair:
    for depth in (4, 8):
        without, with_tuning = (pair.run(peak_in_blocks, depth, t)[0] for t in (None, mt.Tuning()))
        print(f"{depth} layers: plain {without:.1f} blocks, tuned {with_tuning:.1f}")
        assert 0 < with_tuning - without < 3.6, (
            "tuning should add up to 3.5 blocks to the peak, whatever the depth, though in a narrow "
            "model the embeddings can outweigh a block"
        )

# %% [markdown]
# For that fixed price, stage 3 spends its time computing, as long as the link can keep up.
