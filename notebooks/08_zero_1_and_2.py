# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # 8. ZeRO, stages 1 and 2
#
# In data parallelism, several processes train one model together, and each keeps its own copy of
# everything. ZeRO, the *zero redundancy optimizer*, has each keep only a part of the optimizer's
# state and of the gradients. The model learns exactly the same, in much less memory.
#
# In this notebook you start with four weights on two processes, and end with a class that does this
# for a whole model. [Chapter 8](../chapters/08_zero_1_and_2/README.md) goes on to the pitfalls.
#
# Run the cells in order. At **Predict**, guess before you run. At **Your turn**, fill in a blank
# and run its cell, which checks your code. You may skip those: all the other cells run the book's
# code. Names in capitals are knobs to turn. An `assert` states what the text claims, so a knob may
# trip it.

# %%
import statistics
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import nullcontext
from typing import Any

import matplotlib.pyplot as plt
import torch
import torch.distributed as dist
from matplotlib.colors import ListedColormap
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

import minitrain as mt
from minitrain.measure.plots import plot_holdings, use_book_style
from minitrain.simple.data_parallel import DataParallel

use_book_style()  # the colours and sizes of the book's figures

# %% [markdown]
# ## The same numbers, twice
#
# This is what we need from [notebook 7](07_data_parallel.ipynb):
#
# - Each process is a *rank*, and their number is the *world size*, N. All ranks run the same code.
#   `dist.get_rank()` tells a rank which one it is, counting from 0.
# - A *collective* is a function that all ranks call together, to exchange tensors. They must all
#   make the same collectives in the same order, or some will wait for ever.
# - `dist.all_reduce(tensor)` is a collective that replaces each rank's tensor with the sum of them
#   all.
# - `mt.simulate(fn)` runs a function as two ranks, and returns a list of their results. Its
#   `.trace` is a table of the collectives: what each rank `gives`, what it `gets`, and what it then
#   `holds` in memory.
#
# Here is one step of data parallelism, on four weights. Each rank has computed a gradient on its
# own data, and we simply make those up. The ranks average their gradients, and each takes a step
# with Adam. `mt.AdamW` is chapter 1's Adam. For each weight it keeps two running averages, its
# *moments*.


# %%
def own_gradient(length):
    """1, 2, 3, ... on rank 0, and 3, 6, 9, ... on rank 1. So their mean is 2, 4, 6, ..."""
    return torch.arange(1.0, length + 1) * (1 + 2 * dist.get_rank())


def rounded(tensor):
    return [round(number, 3) for number in tensor.flatten().tolist()]


def data_parallel_step():
    weight = nn.Parameter(torch.tensor([10.0, 20.0, 30.0, 40.0]))
    optimizer = mt.AdamW([weight], lr=1, weight_decay=0)
    weight.grad = own_gradient(4)
    dist.all_reduce(weight.grad)
    weight.grad /= dist.get_world_size()
    optimizer.step()

    print("weights      ", rounded(weight))
    print("gradients    ", rounded(weight.grad))
    print("first moment ", rounded(optimizer.state[weight]["exp_avg"]))
    print("second moment", rounded(optimizer.state[weight]["exp_avg_sq"]))


mt.simulate(data_parallel_step).trace

# %% [markdown]
# Each weight costs four numbers: itself, its gradient and two moments. In *fp32*, PyTorch's usual
# floats of 32 bits, that is 16 bytes. And rank 1 holds the very same numbers as rank 0. With a
# thousand ranks there would be a thousand copies, and no room for a larger model.
#
# Does every rank have to step every weight?
#
# **Predict.** We give the first two weights to one Adam, and the last two to another. Each sees
# only its own gradients. After 100 steps, how far are they from one Adam that had all four?
#
# <details><summary>Show the answer</summary>
#
# Not a bit differs. Adam updates a weight from its own gradient and its own moments, and from
# nothing else.
#
# </details>


# %%
def stepped_by_adam(part):
    torch.manual_seed(0)
    weight = nn.Parameter(torch.randn(4)[part])
    optimizer = mt.AdamW([weight])
    for _ in range(100):
        weight.grad = torch.randn(4)[part]
        optimizer.step()
    return weight.detach()


whole = stepped_by_adam(slice(0, 4))
halves = torch.cat([stepped_by_adam(slice(0, 2)), stepped_by_adam(slice(2, 4))])
print("whole: ", whole.tolist())
print("halves:", halves.tolist())

assert whole.equal(halves), "Adam should treat each element by itself"

# %% [markdown]
# Such an optimizer is called *element-wise*. It lets us share out the work. Each rank steps only a
# part of the weights, and keeps moments only for that part. A rank's part of something is its
# *shard*.
#
# ZeRO shards more and more, in three *ZeRO stages*:
#
# | | each rank keeps only its shard of | notebook |
# |---|---|---|
# | stage 1 | the optimizer's state | this one |
# | stage 2 | that, and the gradients | this one |
# | stage 3 | those, and the weights | 9 |
#
# At stages 1 and 2, every rank still has all the weights. So forward and backward run as they
# always did.
#
# ## Step 1: give each parameter an owner
#
# The simplest way is to deal out whole parameters. We take the largest first, and give each to the
# rank that has the fewest elements so far. A rank's optimizer gets only the parameters that it
# owns. That might be none, and an optimizer refuses an empty list. But it accepts an empty group of
# parameters, written `[{"params": own}]`.
#
# After the step, only the owner has a parameter's new values. `dist.broadcast(tensor, owner)` is
# the collective that copies the owner's tensor to everyone. We pass it `parameter.detach()`, which
# has the same memory. That hides the broadcast from *autograd*, the part of PyTorch that records
# operations for backward.


# %%
class OwnersAdamW:
    """An optimizer for a model under `DataParallel`."""

    def __init__(self, parameters, **settings):
        self.owners = {}
        loads = [0] * dist.get_world_size()  # how many elements each rank has so far
        for parameter in sorted(parameters, key=lambda p: -p.numel()):
            owner = loads.index(min(loads))
            self.owners[parameter] = owner
            loads[owner] += parameter.numel()
        own = [p for p, owner in self.owners.items() if owner == dist.get_rank()]
        self.optimizer = mt.AdamW([{"params": own}], **settings)  # in this form, it may be empty

    def step(self):
        self.optimizer.step()
        for parameter, owner in self.owners.items():
            dist.broadcast(parameter.detach(), owner)

    def zero_grad(self):
        for parameter in self.owners:
            parameter.grad = None


# %% [markdown]
# We try it on a toy with two parameters, a matrix and a bias. They hold the numbers 10 to 90. Its
# loss is made so that its gradients are those of `own_gradient`.
#
# `DataParallel` is the class that notebook 7 built. It begins by broadcasting rank 0's parameters.
# From then on, it averages the gradients during every backward. It does so whether we call the
# wrapper or the model inside it.


# %%
class Toy(nn.Module):
    def __init__(self):
        super().__init__()
        self.matrix = nn.Parameter(torch.tensor([[10.0, 20.0, 30.0], [40.0, 50.0, 60.0]]))
        self.bias = nn.Parameter(torch.tensor([70.0, 80.0, 90.0]))

    def forward(self):
        weights = torch.cat([self.matrix.flatten(), self.bias])
        return weights.float() @ own_gradient(9)


def try_owners():
    model = DataParallel(Toy())
    optimizer = OwnersAdamW(model.parameters(), lr=1, weight_decay=0)
    model().backward()
    optimizer.step()


mt.simulate(try_owners).trace[2:]  # without the two broadcasts at the start

# %% [markdown]
# Row 3 is the all-reduce of all nine gradients, with the bias's first. Adam's first step moves a
# weight by the learning rate, however large its gradient is. So it takes 1 from each weight. Rank 0
# does that for the matrix, and rank 1 for the bias. In rows 4 and 5, each tells the other. (`holds`
# lists every tensor that a rank has, so it gets crowded. It is enough to read `gives` and `gets`.)
#
# To see what this saves, we need a larger model. `mt.GPT` is chapter 1's. This one has four
# *blocks*, which are its repeated layers, and a large *embedding*, the table that has a vector for
# each *token*, or piece of text.
#
# We will put each of our steps through the same trial. It takes one training step, and compares the
# weights with those of plain data parallelism. `mt.measure_traffic()` counts the collectives, and
# the bytes that a rank sends. `set_up` is the part that changes: it returns the optimizer, and a
# function that takes the step.

# %% name="plain"
CONFIG = mt.GPTConfig(vocab_size=8192, context=8, width=64)


def new_gpt(config=CONFIG):
    torch.manual_seed(0)  # so all ranks start from the same weights
    return mt.GPT(config)


def backward(model, config=CONFIG, step=0):
    torch.manual_seed(1000 * step + dist.get_rank())  # every rank has its own data
    tokens = torch.randint(config.vocab_size, (config.context + 1,))
    nn.functional.cross_entropy(model(tokens[None, :-1])[0], tokens[1:]).backward()


def megabytes(tensors):
    return f"{sum(tensor.nbytes for tensor in tensors if tensor is not None) / 1e6:.1f} MB"


def trial(set_up):
    twin = DataParallel(new_gpt())
    backward(twin)
    mt.AdamW(twin.parameters()).step()

    gpt = new_gpt()
    optimizer, take_step = set_up(gpt)
    stepped = optimizer.param_groups[0]["params"]
    with mt.measure_traffic() as traffic:
        backward(gpt)
        gradients = megabytes(p.grad for p in {*gpt.parameters(), *stepped})
        take_step()

    states = optimizer.state.values()
    return {
        "the same weights": all(map(torch.equal, gpt.parameters(), twin.parameters())),
        "Adam's moments": megabytes(s[name] for s in states for name in ("exp_avg", "exp_avg_sq")),
        "gradients after backward": gradients,
        "collectives": traffic.calls.total(),
        **{f"sent by {name}": f"{n / 1e6:.1f} MB" for name, n in traffic.by_operation.items()},
    }


def show_trial(set_up):
    first, second = mt.simulate(trial, set_up)
    print(f"{'':26}{'rank 0':>8}{'rank 1':>8}")
    for name in first:
        print(f"{name:26}{first[name]!s:>8}{second[name]!s:>8}")
    assert first["the same weights"] and second["the same weights"], "no bit should change"


def plain(gpt):
    optimizer = mt.AdamW(DataParallel(gpt).parameters())
    return optimizer, optimizer.step


show_trial(plain)

# %% [markdown]
# That was plain data parallelism. The weights take 2.9 MB, and Adam's moments twice that.
#
# **Predict.** With owners, does each rank have half of the moments? The embedding is 2.1 of the 2.9
# MB.
#
# <details><summary>Show the answer</summary>
#
# No. The embedding is one parameter, so one rank has to take all of it.
#
# </details>


# %% name="owners"
def with_owners(gpt):
    owners = OwnersAdamW(DataParallel(gpt).parameters())
    return owners.optimizer, owners.step


show_trial(with_owners)

# %% [markdown]
# This is a working stage 1, with two faults. The shares are unequal, and more ranks would not help
# rank 0. And the broadcasts are new traffic. (Their bytes are the average over the ranks.)
#
# ## Step 2: put the step in the middle
#
# The all-reduce gives every rank the whole summed gradient. But a rank uses only the part that it
# owns, so the rest was sent for nothing. We can leave that out, because an all-reduce is made of
# two collectives. Both see a tensor as N equal *chunks*. Here they are on two ranks:
#
# | | rank 0 | rank 1 |
# |---|---|---|
# | at the start | [1, 2] [3, 4] | [3, 6] [9, 12] |
# | after a *reduce-scatter*, rank r has the sum of everybody's chunk r | [4, 8] | [12, 16] |
# | after an *all-gather*, everybody has everybody's chunk | [4, 8] [12, 16] | [4, 8] [12, 16] |
#
# Half-way, each rank has just the gradients that it needs to step its own chunk. So we take the
# step right there. Then we all-gather the new *weights*, in place of the gradients. That is the
# whole idea of ZeRO.
#
# - `dist.reduce_scatter(total, chunks)` takes a list of N chunks, and writes this rank's sum into
#   `total`.
# - `dist.all_gather(chunks, own)` writes every rank's `own` into a list of N chunks.
# - We keep the chunks as the rows of a matrix. `list(matrix)` lists its rows, which share its
#   memory.
#
# **Predict.** We step by plain gradient descent, at a rate of 1. What does rank 1 give to the
# all-gather?
#
# <details><summary>Show the answer</summary>
#
# Its shard is [30, 40], and the mean gradient of that is [6, 8]. So it gives [24, 32].
#
# </details>


# %%
def zero_by_hand():
    weight = torch.tensor([10.0, 20.0, 30.0, 40.0])
    shard = weight.view(2, -1)[dist.get_rank()].clone()

    total = torch.zeros(2)
    dist.reduce_scatter(total, list(own_gradient(4).view(2, -1)))
    shard -= total / 2
    print("stepped:  shard", shard.tolist(), " weight", weight.tolist())

    dist.all_gather(list(weight.view(2, -1)), shard)
    print("gathered: shard", shard.tolist(), " weight", weight.tolist())


mt.simulate(zero_by_hand).trace

# %% [markdown]
# The step changes only the shard. The full weight is out of date until the all-gather. No rank ever
# had the whole mean gradient, and an optimizer would need moments for only two numbers.
#
# ### Cutting any tensor
#
# Four numbers divide nicely between two ranks. The toy's bias has three.


# %%
def unequal_chunks():
    chunks = list(own_gradient(3).chunk(2))  # two numbers, and one
    dist.all_gather(chunks, chunks[dist.get_rank()].clone())


try:
    mt.simulate(unequal_chunks)
except mt.RankError as error:
    print(error)

# %% [markdown]
# The chunks of a collective must all have the same size. So we *pad* the tensor with zeros until it
# divides.
#
# **Your turn.** Flatten `tensor`, add as few zeros at its end as will do, and return a matrix of
# `world_size` rows. `nn.functional.pad(vector, (0, n))` adds `n` zeros at the end.


# %%
def my_cut(tensor, world_size):
    raise NotImplementedError


with mt.your_turn() as expect:
    expect(my_cut(torch.tensor([7.0, 8.0, 9.0]), 2), [[7, 8], [9, 0]], "3 numbers on 2 ranks")
    expect(my_cut(torch.ones(2, 3), 2), [[1, 1, 1], [1, 1, 1]], "a 2 by 3 matrix on 2 ranks")
    expect(my_cut(torch.ones(2, 2), 3), [[1, 1], [1, 1], [0, 0]], "a 2 by 2 matrix on 3 ranks")

# %% [markdown]
# <details class="solution"><summary>Show the answer</summary>
#
# ```python
# def my_cut(tensor, world_size):
#     padding = -tensor.numel() % world_size
#     return nn.functional.pad(tensor.flatten(), (0, padding)).view(world_size, -1)
# ```
#
# </details>
#
# Here is the book's. In Python, `-4 % 3` is 2: the distance from 4 up to the next multiple of 3. If
# the length divides already, that is 0.


# %% tags=["solution"] same_as="minitrain/simple/zero2.py"
def cut(tensor: Tensor) -> Tensor:
    """Flatten a tensor and pad it with zeros, into a matrix whose row r is rank r's shard."""
    padding = -tensor.numel() % dist.get_world_size()
    return nn.functional.pad(tensor.flatten(), (0, padding)).view(dist.get_world_size(), -1)


# %% [markdown]
# Row r of the cut weight is rank r's shard. We always `clone()` it. Without that it would be a
# *view*, which shares the memory of the whole matrix, and keeps all of it alive.


# %%
def bytes_kept_alive():
    row = cut(torch.ones(1000))[dist.get_rank()]
    return {
        "a view": row.untyped_storage().nbytes(),
        "a clone": row.clone().untyped_storage().nbytes(),
    }


mt.simulate(bytes_kept_alive, world_size=4)[0]

# %% [markdown]
# **Your turn.** Now the way back. Each rank has its shard of a tensor. All-gather the shards, drop
# the padding, and return the tensor in its `shape`. `shape.numel()` is the number of its elements.


# %%
def rebuild(shard, shape):
    raise NotImplementedError


def cut_and_rebuild(tensor):
    return rebuild(cut(tensor)[dist.get_rank()].clone(), tensor.shape)


with mt.your_turn() as expect:
    for tensor, world_size in [(Toy().matrix, 2), (Toy().bias, 2), (Toy().matrix, 4)]:
        results = mt.simulate(cut_and_rebuild, tensor.detach(), world_size=world_size)
        expect(results, [tensor.tolist()] * world_size, f"the results on {world_size} ranks")

# %% [markdown]
# <details class="solution"><summary>Show the answer</summary>
#
# ```python
# def rebuild(shard, shape):
#     rows = shard.new_empty(dist.get_world_size(), len(shard))
#     dist.all_gather(list(rows), shard)
#     return rows.flatten()[: shape.numel()].view(shape)
# ```
#
# </details>
#
# ### Shards for a whole model
#
# We do this to every weight. Each shard is an `nn.Parameter` of its own, and **the optimizer is
# given the shards, and never the weights**. Forward and backward use the weights, and know nothing
# of the shards. Two methods carry numbers between them:
#
# - `reduce_gradients` runs after backward. It turns each weight's `.grad` into its shard's `.grad`.
#   If the shard has a gradient already, from an earlier backward, it adds to that.
# - It then sets the weight's `.grad` to `None`. That frees the memory. Nobody else would clear it,
#   since `optimizer.zero_grad()` knows only the shards.
# - `gather_weights` runs after the optimizer's step, and copies everybody's shards into the
#   weights.
#
# `weight.data` is the weight's values, hidden from autograd as with `detach()`. `@torch.no_grad()`
# hides a whole function from it.


# %% tags=["solution"]
class Shards:
    """Some weights, and this rank's shard of each."""

    def __init__(self, weights):
        self.weights = list(weights)
        self.shards = [nn.Parameter(cut(w.data)[dist.get_rank()].clone()) for w in self.weights]

    def reduce_gradients(self):
        for weight, shard in zip(self.weights, self.shards, strict=True):
            total = torch.empty_like(shard)
            dist.reduce_scatter(total, list(cut(weight.grad)))
            mean = total / dist.get_world_size()
            shard.grad = mean if shard.grad is None else shard.grad.add_(mean)
            weight.grad = None

    @torch.no_grad()
    def gather_weights(self):
        for weight, shard in zip(self.weights, self.shards, strict=True):
            rows = shard.new_empty(dist.get_world_size(), len(shard))
            dist.all_gather(list(rows), shard)
            weight.copy_(rows.flatten()[: weight.numel()].view_as(weight))


# %%
def try_shards():
    toy = Toy()
    sharded = Shards(toy.parameters())
    optimizer = torch.optim.SGD(sharded.shards, lr=1)
    print("shards ", [shard.tolist() for shard in sharded.shards])

    toy().backward()
    sharded.reduce_gradients()
    optimizer.step()
    sharded.gather_weights()
    print("weights", toy.matrix.tolist(), toy.bias.tolist())


mt.simulate(try_shards).trace

# %% [markdown]
# Follow the bias in rows 2 and 4. Rank 1's shard is 90 and a zero of padding. The padding travels
# like any other number, and is dropped at the end. Now the trial.


# %% name="shards"
def with_shards(gpt):
    sharded = Shards(gpt.parameters())
    optimizer = mt.AdamW(sharded.shards)

    def take_step():
        sharded.reduce_gradients()
        optimizer.step()
        sharded.gather_weights()

    return optimizer, take_step


show_trial(with_shards)

# %% [markdown]
# The moments are shared out evenly. This is ZeRO's stage 1.
#
# In each collective, a rank has to send the other rank one of two chunks. That is half of the
# model, or 1.4 MB. So the two together should send just what plain data parallelism does. But the
# reduce-scatter shows twice its share. The cause is *gloo*, the library that PyTorch uses to
# connect CPUs: its reduce-scatter sends as much as a whole all-reduce. The reduce-scatter that
# notebook 7 built by hand does not have that fault.
#
# ## Step 3: reduce during backward
#
# Each rank still ends backward with all the full gradients, and then throws most of them away. But
# backward finishes one layer after another. We could reduce each layer's gradients as soon as they
# are finished. Then the full gradients would never all exist at once.
#
# So we divide the weights into groups, called *units*. Usually each block of the model is a unit.
# Whatever is left over, such as the embedding, makes one more, the *root unit*.
#
# A *hook* is a function that PyTorch calls for us. One that is given to
# `register_post_accumulate_grad_hook` is called during backward, when that weight's `.grad` is
# finished. Ours looks whether all the weights of its unit have a gradient. If so, it reduces them.
# That sets them to `None` again, ready for the next backward.


# %% tags=["solution"]
class ShardsThatReduceEarly(Shards):
    def __init__(self, weights):
        super().__init__(weights)
        for weight in self.weights:
            weight.register_post_accumulate_grad_hook(self.on_gradient)

    def on_gradient(self, _weight):
        if all(weight.grad is not None for weight in self.weights):
            self.reduce_gradients()


# %% [markdown]
# We watch backward go through four layers, each of which is a unit. Whenever a layer's gradients
# are finished, we draw the model: `G` for a layer that has full gradients, `s` for one whose shards
# have theirs, and a dot for neither.
#
# **Predict.** What is the largest number of `G`s at one time, without the hooks and with them?
#
# <details><summary>Show the answer</summary>
#
# Four without, and one with.
#
# </details>


# %% name="piling_up"
def watch_backward(kind):
    model = nn.Sequential(*(nn.Linear(2, 2, bias=False) for _ in range(4)))
    pictures = []

    def letter(unit):
        if unit.weights[0].grad is not None:
            return "G"
        return "." if unit.shards[0].grad is None else "s"

    def draw(_weight=None):
        pictures.append("".join(map(letter, units)))

    for layer in model:  # hooks run in the order of their registration, so this one is first
        layer.weight.register_post_accumulate_grad_hook(draw)
    units = [kind(layer.parameters()) for layer in model]
    model(torch.ones(2)).sum().backward()
    draw()
    return "   ".join(pictures[:-1]) + "   and when backward returns: " + pictures[-1]


print("without hooks:", mt.simulate(watch_backward, Shards)[0])
print("with hooks:   ", mt.simulate(watch_backward, ShardsThatReduceEarly)[0])

# %% [markdown]
# That is ZeRO's stage 2. It relies on all ranks finishing their units in the same order, as they do
# when they all run the same layers.
#
# In the trial, there is no call left to make between backward and the step.


# %% name="early"
def reducing_early(gpt):
    root = [weight for name, weight in gpt.named_parameters() if not name.startswith("blocks")]
    units = [ShardsThatReduceEarly(block.parameters()) for block in gpt.blocks]
    units.append(ShardsThatReduceEarly(root))
    optimizer = mt.AdamW([shard for unit in units for shard in unit.shards])

    def take_step():
        optimizer.step()
        for unit in units:
            unit.gather_weights()

    return optimizer, take_step


show_trial(reducing_early)

# %% [markdown]
# The gradients take half the memory. But we make 104 collectives, two for every weight, and each
# has a fixed cost in time.
#
# ## Step 4: one message for a unit
#
# The weights of a unit can travel together. We have to join them in such a way that row r still
# holds all that belongs to rank r, and nothing else. So we cut each tensor first, and then put the
# cuts side by side.


# %% name="side_by_side"
def join_the_cuts():
    cuts = [cut(weight.data) for weight in Toy().parameters()]
    return *cuts, torch.cat(cuts, dim=1)


of_matrix, of_bias, joined = (rows.int().tolist() for rows in mt.simulate(join_the_cuts)[0])
print(f"{'':8}{'cut(matrix)':16}{'cut(bias)':12}side by side")
for rank in range(2):
    print(f"rank {rank}  {of_matrix[rank]!s:16}{of_bias[rank]!s:12}{joined[rank]}")

# %% [markdown]
# Row r is now rank r's shards, end to end. So one reduce-scatter of such a matrix serves the whole
# unit. The row that arrives is taken apart with `split`, which cuts a tensor into pieces of given
# lengths, here 3 and 2.
#
# The function below does that. It also converts the gradients to the type of the shards, with
# `.to`. So far everything is fp32, and that does nothing. It is there for step 6.


# %% tags=["solution"] same_as="minitrain/simple/zero2.py"
def reduce_scatter(gradients: Sequence[Tensor], shards: Sequence[Tensor]) -> list[Tensor]:
    """Return this rank's shards of the mean gradients. The sum is in the shards' type, not half."""
    flat = torch.cat([cut(g).to(s.dtype) for g, s in zip(gradients, shards, strict=True)], dim=1)
    total = torch.empty_like(flat[0])
    dist.reduce_scatter(total, list(flat))
    means = (total / dist.get_world_size()).split([shard.numel() for shard in shards])
    return [mean.view_as(shard) for mean, shard in zip(means, shards, strict=True)]


# %% [markdown]
# For the all-gather, each rank joins its shards end to end. What arrives is the side-by-side matrix
# again, and we have to get the weights back out of it.
#
# **Your turn.** `gathered` is such a matrix. Its first `sizes[0]` columns belong to the first
# tensor, the next `sizes[1]` to the second, and so on. Return a list of the tensors, in their
# `shapes` and without padding. `split(sizes, dim=1)` cuts a matrix between its columns.


# %%
def take_apart(gathered, sizes, shapes):
    raise NotImplementedError


with mt.your_turn() as expect:
    gathered = torch.tensor([[10, 20, 30, 70, 80], [40, 50, 60, 90, 0]])
    tensors = take_apart(gathered, [3, 2], [torch.Size([2, 3]), torch.Size([3])])
    expect(tensors, [[[10, 20, 30], [40, 50, 60]], [70, 80, 90]], "the toy's matrix and bias")
    gathered = torch.tensor([[1, 3, 4], [2, 5, 6], [0, 0, 0]])
    tensors = take_apart(gathered, [1, 2], [torch.Size([2]), torch.Size([2, 2])])
    expect(tensors, [[1, 2], [[3, 4], [5, 6]]], "two tensors from three ranks")

# %% [markdown]
# <details class="solution"><summary>Show the answer</summary>
#
# ```python
# def take_apart(gathered, sizes, shapes):
#     tensors = []
#     for columns, shape in zip(gathered.split(sizes, dim=1), shapes):
#         tensors.append(columns.flatten()[: shape.numel()].view(shape))
#     return tensors
# ```
#
# </details>
#
# Here is the book's all-gather. In its last line, `p` is one tensor's piece of the matrix, and `s`
# its shape. Like `reduce_scatter` above, it is our own function, and calls the `dist` function of
# the same name once.


# %% tags=["solution"] same_as="minitrain/simple/zero2.py"
def all_gather(shards: Sequence[Tensor], shapes: Sequence[torch.Size]) -> list[Tensor]:
    """Rebuild full tensors from every rank's shards of them, in one collective."""
    flat = torch.cat([shard.flatten() for shard in shards])
    gathered = flat.new_empty(dist.get_world_size(), len(flat))
    dist.all_gather(list(gathered), flat)
    pieces = gathered.split([shard.numel() for shard in shards], dim=1)
    return [p.flatten()[: s.numel()].view(s) for p, s in zip(pieces, shapes, strict=True)]


# %%
def try_one_message():
    toy = Toy()
    weights = list(toy.parameters())
    shards = [cut(weight.data)[dist.get_rank()].clone() for weight in weights]
    toy().backward()

    means = reduce_scatter([weight.grad for weight in weights], shards)
    stepped = [shard - mean for shard, mean in zip(shards, means, strict=True)]
    matrix, bias = all_gather(stepped, [weight.shape for weight in weights])
    print("weights", matrix.tolist(), bias.tolist())


mt.simulate(try_one_message).trace

# %% [markdown]
# The weights are those of step 2, from two collectives in place of four.
#
# ## Step 5: clip by one norm
#
# Most training loops *clip* the gradient before the step. They take its *norm*, the square root of
# the sum of the squares of all its elements. If that is above a limit, they shrink all the elements
# by one factor, so that the norm is at the limit. The gradient gets shorter, and keeps its
# direction.
#
# **Predict.** The gradient is (3, 4), and the limit is 1. Its norm is 5, so it should become (0.6,
# 0.8). But rank 0's shard has the 3, and rank 1's has the 4. What does PyTorch's `clip_grad_norm_`
# make of them?
#
# <details><summary>Show the answer</summary>
#
# (1, 1), and no error. Each rank takes its shard for the whole gradient, and shrinks it by its own
# factor.
#
# </details>


# %% name="stock_clipping"
def clip_3_and_4(clip):
    shard = nn.Parameter(torch.zeros(1))
    shard.grad = torch.tensor([3.0 + dist.get_rank()])
    norm = clip([shard], 1.0)
    print(f"finds a norm of {norm:.1f}, and leaves a gradient of {shard.grad.item():.1f}")


_ = mt.simulate(clip_3_and_4, nn.utils.clip_grad_norm_)

# %% [markdown]
# Clipping is not element-wise, so the ranks have to talk.
#
# **Your turn.** Each rank has a list with its shards' gradients, which may be empty. Return the
# norm of the whole gradient, as a Python number, on every rank. One all-reduce of one number is
# enough. Which number?


# %%
def whole_norm(gradients):
    raise NotImplementedError


def with_gradients(*lists):
    return mt.simulate(lambda: whole_norm([torch.tensor(g) for g in lists[dist.get_rank()]]))


with mt.your_turn() as expect:
    expect(with_gradients([[3.0]], [[4.0]]), [5, 5], "the norm of 3 and 4", 1e-6)
    expect(with_gradients([[1.0, -2.0], [2.0]], [[4.0]]), [5, 5], "that of 1, -2, 2 and 4", 1e-6)
    expect(with_gradients([[6.0, 8.0]], []), [10, 10], "that of 6 and 8, both on rank 0", 1e-6)

# %% [markdown]
# <details class="solution"><summary>Show the answer</summary>
#
# ```python
# def whole_norm(gradients):
#     squares = torch.zeros(())
#     for gradient in gradients:
#         squares += gradient.square().sum()
#     dist.all_reduce(squares)
#     return squares.sqrt().item()
# ```
#
# Squares add up across ranks, and norms do not: 9 + 16 is 25, but 3 + 4 is not 5.
#
# </details>
#
# The book's function finds the norm that way, and then shrinks the gradients. Four details:
#
# - The factor is `max_norm / norm`. A tiny `1e-6` keeps it from dividing by zero.
# - `clamp(max=1.0)` keeps the factor from going above 1. A small gradient is left alone.
# - The squares are added up in float64, with `.double()`, so that rounding hardly matters.
# - It is easy to pass `model.parameters()` from habit. But at this point the weights have no
#   gradients, so nothing would be clipped. Our finished class will mark each weight with an
#   attribute, `has_shards`, and this function refuses those.


# %% tags=["solution"] same_as="minitrain/simple/zero2.py"
def clip_grad_norm_(shards: Iterable[Tensor], max_norm: float) -> Tensor:
    """Shrink the whole model's gradient to a norm of at most `max_norm`. Return its old norm."""
    shards = list(shards)
    if any(hasattr(shard, "has_shards") for shard in shards):
        raise ValueError("the model's gradients move to the shards: clip `zero.parameters()`")
    gradients = [shard.grad for shard in shards if shard.grad is not None]
    # In float64, the sum hardly depends on how the elements are shared out among the ranks.
    zero = torch.zeros((), dtype=torch.float64)  # a rank may have no gradient at all
    squares = sum((gradient.double().square().sum() for gradient in gradients), zero)
    dist.all_reduce(squares)  # a rank that went by its own shards would find too small a norm
    norm = squares.sqrt()
    factor = (max_norm / (norm + 1e-6)).clamp(max=1.0).float()
    for gradient in gradients:
        gradient.mul_(factor)
    return norm.float()


# %% name="our_clipping"
_ = mt.simulate(clip_3_and_4, clip_grad_norm_)

# %% [markdown]
# ## Step 6: half precision
#
# Large models keep their weights in a 16-bit type, such as fp16, which has only about three decimal
# digits. A small update would be rounded away. So the optimizer steps an fp32 copy of each weight,
# its *master*, as in [notebook 5](05_master_weights.ipynb).
#
# We have such a copy already: the shard. So we leave the shards in fp32, and round only the model's
# weights. The masters are then sharded too, at no extra cost. We just have to round at the right
# moments.
#
# **Predict.** A weight starts at 1.0001. The gradients of two ranks are 2,048 and 1. What does fp16
# make of that weight, and of that sum?
#
# <details><summary>Show the answer</summary>
#
# 1 and 2,048. Above 2,048, fp16 has only even numbers.
#
# </details>


# %%
def sum_over_ranks_in(dtype):
    gradient = torch.tensor([2048.0, 1.0][dist.get_rank()], dtype=torch.float16).repeat(2)
    [mean] = reduce_scatter([gradient], [torch.zeros(1, dtype=dtype)])
    return 2 * mean.item()


print("1.0001 in fp16: ", torch.tensor(1.0001).half().item())
print("the sum in fp16:", mt.simulate(sum_over_ranks_in, torch.float16)[0])
print("the sum in fp32:", mt.simulate(sum_over_ranks_in, torch.float32)[0])

# %% [markdown]
# That gives us three rules:
#
# 1. **Cut the shards first, and round the weights afterwards.** Otherwise the masters start without
#    their last digits.
# 2. **Convert the gradients to fp32 before the reduce-scatter**, so that their sum is not rounded.
#    That is the `.to` in our `reduce_scatter`.
# 3. **Round the shards before the all-gather.** They have to be rounded anyway to become weights,
#    and this way half as many bytes travel.
#
# ## A unit, whole
#
# Here is `ShardsThatReduceEarly` again, with steps 4 to 6 built in. At stage 1 it sets no hooks.
# Two details are new.
#
# **A shard keeps its weight's number of dimensions.** Training scripts often give weight decay only
# to matrices, and find them with `p.dim() >= 2`. If every shard were a vector, they would find
# none. So the shard of our 2 by 3 matrix gets the shape (1, 3). That is
# `[1] * (weight.dim() - 1) + [-1]`, where `-1` stands for the whole length.
#
# **A missing gradient counts as zeros.** A weight that the loss did not use has a `.grad` of
# `None`. It still has its columns in the message, since all ranks must send the same size.


# %% tags=["solution"] same_as="minitrain/simple/zero2.py"
class Unit:
    """Weights that travel together, and this rank's shard of each."""

    def __init__(self, weights: list[Any], stage: int) -> None:
        self.weights, self.shards = weights, []
        for weight in weights:
            shape = [1] * (weight.dim() - 1) + [-1]  # flat, but weight decay often goes by `dim()`
            self.shards.append(nn.Parameter(cut(weight.data)[dist.get_rank()].view(shape).clone()))
            weight.has_shards = True  # for `clip_grad_norm_` to tell it from a shard
            if stage == 2:
                weight.register_post_accumulate_grad_hook(self.on_gradient)

    def on_gradient(self, _weight: Tensor) -> None:
        """Backward calls this as each gradient is finished."""
        if all(weight.grad is not None for weight in self.weights):
            self.reduce_gradients()

    def reduce_gradients(self) -> None:
        """Trade this rank's full gradients for its shards of the mean over the ranks."""
        gradients = [torch.zeros_like(w) if w.grad is None else w.grad for w in self.weights]
        means = reduce_scatter(gradients, self.shards)
        for weight, shard, mean in zip(self.weights, self.shards, means, strict=True):
            shard.grad = mean if shard.grad is None else shard.grad.add_(mean)
            weight.grad = None

    @torch.no_grad()
    def gather_weights(self) -> None:
        """Round the shards before they travel: in half precision, that halves the bytes."""
        rounded = [s.to(w.dtype) for s, w in zip(self.shards, self.weights, strict=True)]
        gathered = all_gather(rounded, [weight.shape for weight in self.weights])
        for weight, values in zip(self.weights, gathered, strict=True):
            weight.copy_(values)


# %% [markdown]
# ## The model, whole
#
# What remains is to sort a model's weights into units. The user names the modules that are to be
# units, and the root unit gets the rest. But a weight can be *tied*: two modules use the very same
# parameter. It must get one shard and not two, so the first unit that has it claims it. And a
# *frozen* weight, whose `requires_grad` is `False`, is never stepped, and needs no shard.
#
# **Your turn.** Return a list of weights for each of `units`, and then one for the root. Leave out
# any list that would be empty. To remember which weights are taken, use a `set`: `weight in a_list`
# would compare the tensors' values.


# %%
def sort_into_units(model, units):
    raise NotImplementedError


with mt.your_turn() as expect:
    layers = nn.Sequential(*(nn.Linear(2, 2) for _ in range(4)))
    layers[1].weight = layers[0].weight  # tied
    layers[2].requires_grad_(False)  # frozen
    names = {weight: name for name, weight in layers.named_parameters()}
    found = [[names[w] for w in weights] for weights in sort_into_units(layers, list(layers[:3]))]
    wanted = [["0.weight", "0.bias"], ["1.bias"], ["3.weight", "3.bias"]]
    expect(found, wanted, "the weights of each unit, when layers 0, 1 and 2 are named as units")

# %% [markdown]
# <details class="solution"><summary>Show the answer</summary>
#
# ```python
# def sort_into_units(model, units):
#     unclaimed = {weight for weight in model.parameters() if weight.requires_grad}
#     groups = []
#     for module in [*units, model]:
#         weights = [weight for weight in module.parameters() if weight in unclaimed]
#         unclaimed.difference_update(weights)
#         if weights:
#             groups.append(weights)
#     return groups
# ```
#
# The model itself comes last, and gets whatever is still unclaimed. Take the order from
# `parameters()`, and never from the set. A set's order can differ between ranks, and their messages
# would not line up.
#
# </details>
#
# The finished class is `Zero2`, which does stage 1 as well if you pass `stage=1`. Its `__init__`
# sorts the weights like that, and has three other jobs:
#
# - First it broadcasts rank 0's parameters, so that all ranks cut the same weights. It also
#   broadcasts the *buffers*, which are a module's tensors that are not trained.
# - After the shards are cut, it rounds the weights to `compute_dtype`, if one is given. Setting
#   `weight.data` changes a parameter's values and type, and keeps the parameter itself, with its
#   hook.
# - Last, it replaces `model.zero_grad`. Many loops call that, and it would miss the gradients on
#   the shards. An `nn.ParameterList` is a module that only holds parameters, so its `zero_grad`
#   clears just those.
#
# Its method `reduce_scatter()` reduces every unit that still has a full gradient. At stage 1 that
# is all of them. At stage 2 it is usually none. But if a weight was not used, its unit's hook never
# found all the gradients, and that unit is left over. So we call it at both stages.
#
# With the functions above, this makes a *page*: a short file that holds one whole mechanism. This
# one is [`minitrain/simple/zero2.py`](../minitrain/simple/zero2.py).


# %% tags=["solution"] same_as="minitrain/simple/zero2.py"
class Zero2:
    """Give this rank a shard of each trainable weight of `model`, starting from rank 0's values.

    With a `compute_dtype`, the model's weights get that type, and the shards are their masters.
    """

    def __init__(
        self,
        model: nn.Module,
        units: Iterable[nn.Module],
        compute_dtype: torch.dtype | None = None,
        stage: int = 2,
    ) -> None:
        if stage not in (1, 2):
            raise ValueError(f"stage must be 1 or 2, not {stage}")
        for tensor in [*model.parameters(), *model.buffers()]:
            dist.broadcast(tensor.detach(), src=0)

        self.units: list[Unit] = []
        unclaimed = {weight for weight in model.parameters() if weight.requires_grad}
        for module in [*units, model]:  # the model itself gets the weights that are in no unit
            if weights := [weight for weight in module.parameters() if weight in unclaimed]:
                unclaimed.difference_update(weights)
                self.units.append(Unit(weights, stage))
        for weight in model.parameters():
            if compute_dtype and weight.is_floating_point():
                weight.data = weight.data.to(compute_dtype)

        # The gradients move to the shards, so `model.zero_grad()` must clear those as well.
        weights_and_shards = nn.ParameterList([*model.parameters(), *self.parameters()])
        model.zero_grad = weights_and_shards.zero_grad  # type: ignore[method-assign]

    def parameters(self) -> Iterator[nn.Parameter]:
        """Yield the shards, for an optimizer that treats each element by itself."""
        return (shard for unit in self.units for shard in unit.shards)

    def reduce_scatter(self) -> None:
        """After the last backward of a step, reduce the full gradients that are still here."""
        for unit in self.units:
            if any(weight.grad is not None for weight in unit.weights):
                unit.reduce_gradients()

    def all_gather(self) -> None:
        """After the optimizer's step, rebuild the weights from all ranks' shards."""
        for unit in self.units:
            unit.gather_weights()


# %% [markdown]
# Here is a complete training step, with the toy in fp16. Look at the order of the calls. The trace
# has two broadcasts, the reduce-scatter, the all-reduce for the norm, and the all-gather. The
# ranks' squares add up to 1,140, so the norm is about 34. That is below our limit of 100, and
# nothing is clipped.


# %%
def a_whole_step():
    toy = Toy()
    zero = Zero2(toy, units=[], compute_dtype=torch.float16)
    optimizer = torch.optim.SGD(zero.parameters(), lr=1)

    toy().backward()
    zero.reduce_scatter()
    clip_grad_norm_(zero.parameters(), max_norm=100)
    optimizer.step()
    optimizer.zero_grad()
    zero.all_gather()
    print("weights", toy.matrix.tolist(), toy.bias.tolist(), toy.bias.dtype)


mt.simulate(a_whole_step).trace

# %% [markdown]
# In the trial, the five units need ten collectives.


# %% name="page"
def with_zero2(gpt):
    zero = Zero2(gpt, gpt.blocks)
    optimizer = mt.AdamW(zero.parameters())

    def take_step():
        zero.reduce_scatter()
        optimizer.step()
        zero.all_gather()

    return optimizer, take_step


show_trial(with_zero2)

# %% [markdown]
# `mt.check` runs the course's tests on code from a cell, in six graded stages.

# %%
report = mt.check(Zero2, clip_grad_norm_)

assert report.score == report.max_score, "the book's Zero2 should pass every graded stage"

# %% [markdown]
# ## What it saves
#
# `mt.measure_memory()` follows every tensor that is made inside a `with` block, and sorts the bytes
# by kind. We look just after a backward, in the second step, when weights, gradients and moments
# all exist. In the code, stage 0 stands for plain data parallelism. `mt.Ranks` starts real
# processes, and its `run` is used like `mt.simulate`.
#
# **Predict.** Data parallelism holds 16 bytes per parameter on each rank. How many do stages 1 and
# 2 hold, on four ranks and in fp32? Remember that the shards are copies.
#
# <details><summary>Show the answer</summary>
#
# | bytes per parameter | weights | shards | gradients | moments | in all |
# |---|---|---|---|---|---|
# | data parallel | 4 | | 4 | 8 | 16 |
# | stage 1 | 4 | 4/N | 4 | 8/N | 8 + 12/N = 11 |
# | stage 2 | 4 | 4/N | 4/N | 8/N | 4 + 16/N = 8 |
#
# </details>

# %% figure="holdings" alt="Memory on each of four ranks: 14.7 MB under data parallelism, 10.1 at stage 1 and 7.4 at stage 2."
WORLD_SIZE = 4
DEEP = mt.GPTConfig(layers=8, width=96, context=8)


def held(stage):
    with mt.measure_memory() as memory:
        gpt = new_gpt(DEEP)
        wrapper = Zero2(gpt, gpt.blocks, stage=stage) if stage else DataParallel(gpt)
        optimizer = mt.AdamW(wrapper.parameters())
        backward(gpt, DEEP)
        if stage:
            wrapper.reduce_scatter()
        optimizer.step()  # the first step makes the moments
        optimizer.zero_grad()
        backward(gpt, DEEP)
    return memory.timeline[-1].by_kind


formulas = {"data parallel": 16, "stage 1": 8 + 12 / WORLD_SIZE, "stage 2": 4 + 16 / WORLD_SIZE}
holdings, per_parameter = {}, {}
with mt.Ranks(WORLD_SIZE) as ranks:  # real processes, on which the meter is quicker
    for stage, name in enumerate(formulas):
        for rank, by_kind in enumerate(ranks.run(held, stage)):
            holdings[f"{name}, rank {rank}"] = by_kind
        per_parameter[name] = sum(by_kind.values()) / DEEP.parameter_count
        print(f"{name}: {per_parameter[name]:.1f} bytes per parameter")
plot_holdings(plt.subplots(figsize=(7, 3.6))[1], holdings)
plt.show()

for name, by_kind in holdings.items():
    each = sum(by_kind.values()) / DEEP.parameter_count
    assert abs(each / formulas[name.partition(",")[0]] - 1) < 0.03, (
        "each rank should hold the formula's bytes per parameter, but padding adds to them "
        "if DEEP is tiny or WORLD_SIZE is large"
    )

# %% [markdown]
# Only the full weights do not shrink with more ranks. In half precision they take 2 bytes, so stage
# 2 needs 2 + 16/N. On 64 ranks that is 2.25 bytes per parameter.
#
# ## What it costs
#
# If stage 2 holds less, why would anyone use stage 1? Think of *gradient accumulation*: a rank runs
# backward on several *micro-batches*, and the gradients add up before one step. Data parallelism
# can add them up in `.grad` and send only the total, if the earlier passes run under
# `with model.no_sync():`.
#
# We measure our class, and also `mt.Sharded`, minitrain's own version of it. That one has a
# reduce-scatter of its own, without gloo's double traffic. It makes the calls to reduce and to
# gather by itself. `tuning=None` turns off its tricks for speed, which belong to chapter 10.
#
# **Predict.** With one micro-batch per step, do stages 1 and 2 send more than data parallelism? And
# with eight?
#
# <details><summary>Show the answer</summary>
#
# With a good reduce-scatter, stage 1 never sends more, and with one micro-batch neither does
# stage 2. But stage 2 keeps no full gradient to add to, so it reduces after every micro-batch.
# Eight reduce-scatters and an all-gather are nine halves of an all-reduce, so it sends 4.5 times as
# much.
#
# </details>

# %% figure="traffic" alt="Bytes sent against the micro-batches in a step, in two panels. Data parallelism and stage 1 stay level, while stage 2 rises in a straight line: at eight micro-batches, to 8.5 all-reduces with gloo's reduce-scatter, and to 4.5 with the library's."
MICRO_BATCHES = [1, 2, 4, 8]
SMALL = mt.GPTConfig(layers=1, width=128, context=8)


def sent_by_ours(stage, micro_batches):
    gpt = new_gpt(SMALL)
    zero = Zero2(gpt, gpt.blocks, stage=stage)
    with mt.measure_traffic() as traffic:
        for _ in range(micro_batches):
            backward(gpt, SMALL)
        zero.reduce_scatter()
        zero.all_gather()
    return traffic.sent


def sent_by_the_library(stage, micro_batches):
    gpt = new_gpt(SMALL)
    model = mt.Sharded(gpt, gpt.blocks, stage, tuning=None) if stage else mt.DataParallel(gpt)
    with mt.measure_traffic() as traffic:
        for index in range(1, micro_batches + 1):
            with nullcontext() if index == micro_batches else model.no_sync():
                backward(model, SMALL)
    return traffic.sent


def in_all_reduces(sent, stage):
    one = 4 * SMALL.parameter_count  # what an all-reduce sends on two ranks
    return [mt.simulate(sent, stage, m)[0] / one for m in MICRO_BATCHES]


plain_line = in_all_reduces(sent_by_the_library, 0)
_, panels = plt.subplots(1, 2, figsize=(8, 3.2), sharey=True)
titles = {sent_by_ours: "ours, with gloo's reduce-scatter", sent_by_the_library: "mt.Sharded"}
for axes, (sent, title) in zip(panels, titles.items(), strict=True):
    stage_1, stage_2 = in_all_reduces(sent, 1), in_all_reduces(sent, 2)
    axes.plot(MICRO_BATCHES, plain_line, "s-", label="data parallel")
    axes.plot(MICRO_BATCHES, stage_1, "x--", label="stage 1")
    axes.plot(MICRO_BATCHES, stage_2, "o-", label="stage 2")
    axes.set(title=title, xlabel="micro-batches per step on each rank")
panels[0].set(ylabel="bytes sent, in all-reduces", ylim=(0, None))
panels[0].legend()
plt.show()

assert all(abs(multiple - 1) < 0.01 for multiple in plain_line + stage_1), (
    "data parallelism and the library's stage 1 should send one all-reduce's worth for any "
    "number of micro-batches, apart from a little padding"
)
assert all(abs(x - (m + 1) / 2) < 0.02 for m, x in zip(MICRO_BATCHES, stage_2, strict=True)), (
    "the library's stage 2 should send (m + 1) / 2 all-reduces' worth for m micro-batches, "
    "though the labels of its messages add up if SMALL is tiny or m is large"
)

# %% [markdown]
# In the right panel, stage 1 lies on the line of data parallelism, so it costs no traffic. Stage 2
# buys its memory with traffic as soon as there are several micro-batches. In the left panel both
# lie higher, because each of gloo's reduce-scatters counts double.
#
# ### Another way to cut
#
# Our class gives every rank a part of every weight. That is a choice. `mt.Sharded` lays a unit's
# weights end to end, and cuts that one long vector into N chunks. To see who gets what, we let each
# rank fill its shards with its own number. `full_state_dict()` then gathers the weights, and we
# draw the four matrices of a block.


# %% figure="owners" alt="The four matrices of a block, coloured by owner. Rank 0 has all of qkv and rank 1 all of out, while up is cut in mid-row between ranks 1 and 2, and down between ranks 2 and 3."
def sign_the_shards():
    gpt = mt.GPT(mt.GPTConfig(layers=1, heads=1, width=10))
    model = mt.Sharded(gpt, gpt.blocks, stage=1, tuning=None)
    for shard in model.parameters():
        nn.init.constant_(shard, dist.get_rank())
    return model.full_state_dict()


signed = mt.simulate(sign_the_shards, world_size=WORLD_SIZE)[0]
block = {name: tensor for name, tensor in signed.items() if name.startswith("blocks.0")}
matrices = {name.split(".")[-2]: tensor for name, tensor in block.items() if tensor.dim() == 2}
colours = ListedColormap(plt.colormaps["cividis"].resampled(WORLD_SIZE)(range(WORLD_SIZE)))
widths = [matrix.shape[1] for matrix in matrices.values()]
_, panels = plt.subplots(1, 4, figsize=(6, 3.3), width_ratios=widths)
for axes, (name, matrix) in zip(panels, matrices.items(), strict=True):
    image = axes.imshow(matrix, cmap=colours, vmin=-0.5, vmax=WORLD_SIZE - 0.5)
    axes.set(title=name, xticks=[], yticks=[], frame_on=False, anchor="N")
plt.colorbar(image, ax=panels, ticks=range(WORLD_SIZE), label="rank")
plt.show()

loads = torch.cat([tensor.flatten() for tensor in block.values()]).long().bincount()
print("elements per rank:", loads.tolist())
assert len(matrices["out"].unique()) < WORLD_SIZE and loads.min() > 0.8 * loads.max(), (
    "some rank should own nothing of out, and the loads be nearly equal, but this tiny block "
    "divides well only for a small WORLD_SIZE above 1"
)

# %% [markdown]
# A cut can fall in the middle of a row, and most ranks have nothing of the small matrix called
# `out`. An element-wise optimizer does not mind. Any layout will do, as long as a gradient is cut
# just like its weight.
#
# ## Your turn: the whole class
#
# Now write it yourself, without scrolling up. Use only torch and the standard library. Give any
# helpers names of their own, such as `MyUnit`, so that they do not replace the book's. The six
# graded stages ask for this, on one to four ranks:
#
# 1. **Shards, and all-gather.** At the start, every rank gets the parameters and buffers of rank 0.
#    The model is then called as before. `parameters()` yields this rank's shards, about 1/N of all
#    the trainable elements, in any layout. `units` may be empty, and the model may have weights
#    outside them. A weight may be tied, even across units. A frozen weight has no shard.
#    A shard's `dim()` is 2 or more exactly if that of its weight is.
#    `all_gather()` rebuilds the weights from all ranks' shards.
# 2. **Stage 1.** With `stage=1`, backward sends nothing. `reduce_scatter()` is called after the
#    last backward of a step. It gives each shard its part of the mean gradient, and clears the
#    weights' own gradients. The gradient of any padding is zero. A weight may get no gradient,
#    and its shard then gets zeros or none.
# 3. **Stage 2.** With `stage=2`, a unit's gradients are reduced and dropped during backward, so
#    that full gradients never pile up. Several backward passes add up, even if all their forward
#    passes came first. `reduce_scatter()` is still called after the last.
# 4. **Half precision.** With a `compute_dtype`, the model's weights get that type. The shards stay
#    in fp32, with all the digits that the weights had. Gradients are summed over the ranks in fp32.
#    No full fp32 weight is kept alive. Frozen weights get the type too, and buffers do not.
# 5. **Clipping.** The function takes any iterable of parameters, some perhaps without a gradient.
#    It multiplies all the gradients by one factor, so that their norm over all ranks is at most
#    `max_norm`. It never makes them larger, and a gradient of zero stays zero. It returns the norm
#    that they had, as a number or a tensor.
# 6. **A whole training run.** The test draws a model and its settings, and compares three steps
#    with one process of plain PyTorch. A weight may have fewer elements than there are ranks. A unit
#    may have no trainable weight, be called twice, be recomputed, or be left out of some backward
#    passes. An inf or a NaN in any rank's gradient must reach a shard's gradient. The loop then
#    skips the step and `all_gather()`.
#
# The tests do not ask for the mark `has_shards`, or the new `model.zero_grad`. In them, all ranks
# use the same weights.
#
# Run the cell as often as you like, and take the graded stages one at a time. It shows the first
# failure, with the ranks' last calls. `print` and `breakpoint()` work inside your methods.
#
# If you prefer a file, use the names `Zero2` and `clip_grad_norm_` there, and run
# `minitrain course check FILE.py` in a terminal.


# %%
class MyZero2:
    def __init__(self, model, units, compute_dtype=None, stage=2):
        raise NotImplementedError

    def parameters(self):
        raise NotImplementedError

    def reduce_scatter(self):
        raise NotImplementedError

    def all_gather(self):
        raise NotImplementedError


def my_clip_grad_norm_(shards, max_norm):
    raise NotImplementedError


my_report = mt.check(Zero2=MyZero2, clip_grad_norm_=my_clip_grad_norm_)

# %% [markdown]
# ### Beside PyTorch's
#
# Last, we train on two real processes. PyTorch's data parallelism is
# `DistributedDataParallel`, or DDP. Its `ZeroRedundancyOptimizer` adds a stage 1 with owners, like
# our step 1. Until your class passes, the book's takes its place.

# %%
STEPS = 8
has_passed = my_report.score == my_report.max_score
whose, Zero = ("yours", MyZero2) if has_passed else ("the book's", Zero2)


def pytorchs(gpt, stage):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    model = DistributedDataParallel(gpt)
    if stage == 0:
        optimizer = mt.AdamW(model.parameters())
    else:
        optimizer = ZeroRedundancyOptimizer(model.parameters(), mt.AdamW)
    return model, optimizer, optimizer.step


def from_this_notebook(gpt, stage):
    zero = Zero(gpt, gpt.blocks, stage=stage)
    optimizer = mt.AdamW(zero.parameters())

    def take_step():
        zero.reduce_scatter()
        optimizer.step()
        zero.all_gather()

    return gpt, optimizer, take_step


def train(set_up, stage, steps):
    gpt, seconds = new_gpt(DEEP), []
    model, optimizer, take_step = set_up(gpt, stage)
    for step in range(steps):
        started = time.perf_counter()
        backward(model, DEEP, step)
        take_step()
        optimizer.zero_grad()
        seconds.append(time.perf_counter() - started)
    return list(gpt.state_dict().values()), statistics.median(seconds)


def peak_bytes(set_up, stage):
    with mt.measure_memory() as memory:  # the meter is slow, so this run is not timed
        train(set_up, stage, steps=2)
    return memory.peak


contestants = {
    "PyTorch's DDP": (pytorchs, 0),
    "PyTorch's, stage 1": (pytorchs, 1),
    f"{whose}, stage 1": (from_this_notebook, 1),
    f"{whose}, stage 2": (from_this_notebook, 2),
}
trained = []
with mt.Ranks(2) as pair:
    for name, (set_up, stage) in contestants.items():
        weights, seconds = pair.run(train, set_up, stage, STEPS)[0]
        peak = max(pair.run(peak_bytes, set_up, stage))
        print(f"{name:20} {peak / 1e6:5.1f} MB at the peak, {1000 * seconds:3.0f} ms per step")
        trained.append(torch.cat([weight.flatten() for weight in weights]))
same = all(weights.equal(trained[0]) for weights in trained)
print("the same weights, to the last bit:", same)

assert same, "sharding should change where the numbers are kept, and not one of the numbers"

# %% [markdown]
# Do not expect sharding to be quicker here. This model computes very little, so a step is mostly
# messages. And our class stands still during each message, where DDP goes on with backward.
#
# Two ranks can save only so much memory, and more ranks save more. But every rank still holds all
# the weights, so the model has to fit on each. [Notebook 9](09_zero_3.ipynb) shards those too.
