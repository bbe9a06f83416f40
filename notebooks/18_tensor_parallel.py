# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # 18. Tensor parallelism
#
# Some models are so large that one device cannot take even a single sequence through them. Then
# several devices have to share the work on that sequence. In *tensor parallelism*, each of them
# keeps a slice of every weight matrix, and does a part of every matrix multiplication.
#
# In this notebook you start by cutting a matrix of four numbers in two. You end with a whole
# language model, a Llama, that is split over several processes.
# [Chapter 18](../chapters/18_tensor_parallel/README.md) goes on to the costs and the pitfalls.
#
# Run the cells in order. At **Predict**, guess before you run. At **Your turn**, fill in a blank
# and run its cell, which checks your code. You may skip those: all the other cells run the book's
# code. Names in capitals are knobs to turn. An `assert` states what the text claims, so a knob may
# trip it.

# %%
import math
import statistics
import time
import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import matplotlib.pyplot as plt
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor import parallel as stock
from torch.distributed.tensor.debug import CommDebugMode

import minitrain as mt
from minitrain.measure.plots import plot_holdings, use_book_style

use_book_style()  # the colours and sizes of the book's figures

# %% [markdown]
# ## Two ways to cut a matrix
#
# Here is a linear layer with two inputs and two outputs. PyTorch stores its weight with the shape
# (outputs, inputs). So the first output is 1×1 + 2×2, and the second is 1×3 + 2×4.

# %%
X = torch.tensor([1.0, 2.0])
WEIGHT = torch.tensor([[1.0, 2.0], [3.0, 4.0]])

F.linear(X, WEIGHT)

# %% [markdown]
# We want two processes to share that work. Such processes are called *ranks*, and their number is
# the *world size*. They all run the same code.
#
# `mt.simulate(fn)` runs a function as two ranks, and returns a list of their two results. Inside
# the function, `dist.get_rank()` is 0 on one and 1 on the other. So each can pick its own half of a
# tensor.
#
# Later we will write `mt.simulate(fn, a, b)`, which calls `fn(a, b)` on each rank. Adding
# `world_size=4` gives four ranks.
#
# The first way to cut gives each rank some of the **outputs**. That is dimension 0 of the weight.


# %%
def own(tensor, dim):
    """Cut a tensor along `dim` into a piece for each rank, and return this rank's."""
    return tensor.tensor_split(dist.get_world_size(), dim)[dist.get_rank()]


mt.simulate(lambda: F.linear(X, own(WEIGHT, 0)))

# %% [markdown]
# Each rank needed all of `X`, and has made a finished slice of the result.
#
# The second way gives each rank some of the **inputs**, which is dimension 1. Now a rank needs only
# a slice of `X`. But it makes only one term of each output, and the terms have to be added up.
#
# `dist.all_reduce(tensor)` does that. It replaces a tensor, in place, with its sum over all the
# ranks. It is a *collective*: every rank must call it, and each waits there for the others.
#
# The `trace` of a simulation has a row for each collective. It shows what each rank gives, what it
# gets, and what tensors it holds afterwards. Every tensor is shown as a flat list, even a matrix.
# In this notebook, the lines to follow are `gives` and `gets`.


# %%
def by_inputs():
    y = F.linear(own(X, 0), own(WEIGHT, 1))
    dist.all_reduce(y)
    return y


mt.simulate(by_inputs).trace

# %% [markdown]
# Papers write a layer as y = xA, where A is the transpose of PyTorch's weight. They name the two
# cuts after A, and so will we:
#
# | name | dimension of the weight | each rank needs | and makes |
# |---|---|---|---|
# | *column* layer | 0, the outputs | the whole input | a slice of the output |
# | *row* layer | 1, the inputs | a slice of the input | a term of the whole output |
#
# ## Step 1: an MLP
#
# An *MLP*, or multilayer perceptron, is here two linear layers, `up` and `down`, with an activation
# function between them. We would like to split it with a single all-reduce, at the end. There are
# two ways to begin.
#
# Autograd knows nothing about `all_reduce`. For now we hand it `y.detach()`. That shares its memory
# with `y`, so `y` changes behind autograd's back.


# %%
def unsplit(x, up, down):
    return F.linear(F.relu(F.linear(x, up)), down)


def rows_first(x, up, down):
    """Each rank takes some of the inputs."""
    hidden = F.relu(F.linear(own(x, 0), own(up, 1)))
    y = F.linear(hidden, down)
    dist.all_reduce(y.detach())
    return y


def columns_first(x, up, down):
    """Each rank makes some of the hidden numbers."""
    hidden = F.relu(F.linear(x, own(up, 0)))
    y = F.linear(hidden, own(down, 1))
    dist.all_reduce(y.detach())
    return y


# %% [markdown]
# We try them on whole numbers, with the sum of the outputs as the loss.
#
# **Predict.** Which of the two gives the output of the unsplit MLP? Are its gradients right too?
#
# <details><summary>Show the answer</summary>
#
# Only `columns_first` gives the right output. Each rank also finds the right gradient for its own
# slice of the weight. But the gradient of `x` is wrong on both ranks.
#
# </details>


# %% name="two_orders"
def forward_and_backward(mlp):
    x = torch.tensor([1.0, 2.0], requires_grad=True)
    up = torch.tensor([[3.0, -1.0], [1.0, 2.0]], requires_grad=True)
    down = torch.tensor([[1.0, 2.0], [3.0, 1.0]])
    y = mlp(x, up, down)
    y.sum().backward()
    return f"y {y.tolist()!s:13} x.grad {x.grad.tolist()!s:13} up.grad {up.grad.tolist()}"


def compare_with_unsplit(*mlps):
    print("unsplit:", forward_and_backward(unsplit))
    for mlp in mlps:
        print(f"\n{mlp.__name__}")
        for rank, line in enumerate(mt.simulate(forward_and_backward, mlp)):
            print(f" rank {rank}:", line)


compare_with_unsplit(rows_first, columns_first)

# %% [markdown]
# The first hidden number is 3×1 − 1×2 = 1. With rows first, rank 0 has the term 3, and rank 1 has
# the term −2. Each applies ReLU to its own term, which gives 3 and 0. But ReLU had to see their
# sum.
#
# With columns first, each rank has finished hidden numbers, and ReLU takes each number on its own.
# The result is a slice, which is just what a row layer needs. So the recipe is **columns, then a
# row**, and nothing is sent in between.
#
# Now look at `x.grad`. It should be (15, 2). One rank has (12, −4), and the other has (3, 6). Every
# earlier layer of a model would learn from those.
#
# ## Step 2: a pair of functions
#
# Those two gradients add up to the right one. That is no accident. When a tensor is used twice, its
# gradient is the sum of what comes back from the two uses. Both ranks used `x`, but each rank's
# autograd saw only its own use. So we need an all-reduce in *backward*, at the place where `x` came
# in.
#
# A subclass of `torch.autograd.Function` lets us say what happens in each direction. You call it
# with `apply`. Its `backward` is given the gradient of the result. It returns one gradient for each
# argument of `forward`, or `None` for an argument that needs none. `ctx` carries notes from one
# method to the other. Here is one that changes nothing in forward, and multiplies the gradient.


# %%
class ScaleGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, factor):
        ctx.factor = factor
        return x

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.factor, None


number = torch.tensor(3.0, requires_grad=True)
ScaleGradient.apply(number, 10).backward()
print(number.grad)

# %% [markdown]
# **Your turn.** Write the `backward` that our MLP needs. It returns the sum of `gradient` over the
# ranks. Do not change `gradient` itself, because autograd may be handing that same tensor to
# another part of the model.


# %%
class SumGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x

    @staticmethod
    def backward(ctx, gradient):
        raise NotImplementedError


def send_back_2_and_5():
    x = torch.tensor(1.0, requires_grad=True)
    gradient = torch.tensor([2.0, 5.0][dist.get_rank()])
    SumGradient.apply(x).backward(gradient)
    return x.grad, gradient


with mt.your_turn() as expect:
    found, given = zip(*mt.simulate(send_back_2_and_5), strict=True)
    expect(found, [7, 7], "x.grad on each rank, if their gradients are 2 and 5")
    expect(given, [2, 5], "the tensors that backward was given, afterwards")

# %% [markdown]
# <details class="solution"><summary>Show the answer</summary>
#
# ```python
# class SumGradient(torch.autograd.Function):
#     @staticmethod
#     def forward(ctx, x):
#         return x
#
#     @staticmethod
#     def backward(ctx, gradient):
#         total = gradient.clone()
#         dist.all_reduce(total)
#         return total
# ```
#
# </details>
#
# What about the all-reduce at the end? It computes y = y₀ + y₁, so the gradient of each term is
# just the gradient of y. All the ranks have the same y, and go on to compute the same loss. So each
# has that gradient already, and backward sends nothing.
#
# That makes two functions, each of which is the other's backward:
#
# | | in forward | in backward |
# |---|---|---|
# | `CopyToRanks`, on the way in | nothing | all-reduce |
# | `SumOverRanks`, on the way out | all-reduce | nothing |
#
# We give them one more argument. A *process group* is a subset of the ranks, and a collective that
# is given a group involves only those. With groups, eight ranks can hold four models that are each
# split in two. `None` stands for all the ranks.

# %%
Group = dist.ProcessGroup | None

# %% [markdown]
# Here is the pair. It is the start of a *page*: a short file that holds one whole mechanism. This
# one is [`minitrain/simple/tensor_parallel.py`](../minitrain/simple/tensor_parallel.py), and we
# will meet all of it.
#
# The clone is made *contiguous*, which means that it is stored row by row. `all_reduce` adds
# numbers in the order in which they lie in memory, so that order must be the same on all ranks.


# %% tags=["solution"] same_as="minitrain/simple/tensor_parallel.py"
class CopyToRanks(torch.autograd.Function):
    """The way into a split region. Every rank uses `x`, so each finds a part of its gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Group) -> Tensor:
        ctx.group = group
        return x

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return SumOverRanks.apply(gradient, ctx.group), None


class SumOverRanks(torch.autograd.Function):
    """The way out. Each term of a sum has the sum's gradient, which every rank has already."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Group) -> Tensor:
        total = x.clone(memory_format=torch.contiguous_format)  # others may still need `x`
        dist.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


# %% name="with_the_pair"
def with_the_pair(x, up, down):
    x = CopyToRanks.apply(x, None)
    hidden = F.relu(F.linear(x, own(up, 0)))
    return SumOverRanks.apply(F.linear(hidden, own(down, 1)), None)


compare_with_unsplit(with_the_pair)

# %% [markdown]
# Everything is right. The trace has one all-reduce from forward, and one from backward.

# %%
mt.simulate(forward_and_backward, with_the_pair).trace

# %% [markdown]
# Before we go on, here are groups at work. Four ranks form two groups, the even and the odd. Every
# rank must call `new_group` for both. A group numbers its own ranks from 0, so ranks 2 and 3 are
# each number 1 in theirs. A `print` in a simulated rank is marked with the rank's number.


# %%
def sum_in_groups():
    even, odd = dist.new_group([0, 2]), dist.new_group([1, 3])
    group = odd if dist.get_rank() % 2 else even
    x = torch.tensor(10.0 ** dist.get_rank())
    total = SumOverRanks.apply(x, group)
    print(f"number {dist.get_rank(group)} in its group, gives {x:4.0f}, gets {total:4.0f}")


_ = mt.simulate(sum_in_groups, world_size=4)

# %% [markdown]
# ## Step 3: keep only a slice
#
# So far each rank has had the whole weight, and has used half of it. To save memory, it must drop
# the rest.
#
# **Your turn.** First, which things are a rank's? Seven things on three ranks are shared out as
# `0 1 2 | 3 4 | 5 6`: the first ranks take one more each, until none is left over. Return one
# rank's share as a `range`. `divmod(7, 3)` gives 2 for each, and 1 left over.


# %%
def share_of(count, rank, world_size):
    raise NotImplementedError


with mt.your_turn() as expect:
    for count, shares in [
        (6, [[0, 1], [2, 3], [4, 5]]),
        (7, [[0, 1, 2], [3, 4], [5, 6]]),
        (6, [[0, 1], [2, 3], [4], [5]]),
    ]:
        yours = [list(share_of(count, rank, len(shares))) for rank in range(len(shares))]
        expect(yours, shares, f"the shares of {count} things on {len(shares)} ranks")

# %% [markdown]
# <details class="solution"><summary>Show the answer</summary>
#
# ```python
# def share_of(count, rank, world_size):
#     each, extra = divmod(count, world_size)
#     start = rank * each + min(rank, extra)  # so many earlier ranks have taken one more
#     size = each + 1 if rank < extra else each
#     return range(start, start + size)
# ```
#
# </details>
#
# Assigning to a parameter's `.data` changes its contents and its shape, and leaves it the same
# parameter, under the same name. But there is a trap. A slice is only a *view* into the memory of
# the whole tensor, which is called its *storage*.

# %%
matrix = nn.Parameter(torch.zeros(100, 10))
print("whole:  ", matrix.untyped_storage().nbytes(), "bytes")
matrix.data = matrix.data[:50]
print("a slice:", matrix.untyped_storage().nbytes(), "bytes")
matrix.data = matrix.data.clone()
print("a copy: ", matrix.untyped_storage().nbytes(), "bytes")

# %% [markdown]
# So `keep_slice` has to make a copy. It does that with `torch.cat`, because it may have several
# pieces to join.
#
# Some layers are *fused*: they are really three layers, stacked into one matrix. The three layers
# at the start of attention, which we meet in step 7, are often made like that. Their results are
# called queries, keys and values, or *qkv*. A rank needs its share of each of the three. So we
# first `chunk` the weight into its `parts`, and then take a share of each part with
# `narrow(dim, start, length)`.
#
# Last, we mark the weight with an attribute of our own, `is_split`. Later steps will need to tell
# the slices from the weights that stay whole.


# %% tags=["solution"] same_as="minitrain/simple/tensor_parallel.py"
def own_range(count: int, group: Group) -> range:
    """Return this rank's share of `count` things. The first ranks get any that are left over."""
    rank, (each, extra) = dist.get_rank(group), divmod(count, dist.get_world_size(group))
    return range(rank * each + min(rank, extra), (rank + 1) * each + min(rank + 1, extra))


def keep_slice(weight: Any, dim: int, group: Group, parts: int = 1) -> None:
    """Shrink a parameter to this rank's share of `dim`, or of each of its equal `parts`."""
    own = own_range(weight.shape[dim] // parts, group)
    slices = [part.narrow(dim, own.start, len(own)) for part in weight.data.chunk(parts, dim)]
    weight.data, weight.is_split = torch.cat(slices, dim), True


# %%
def rows_kept(parts):
    weight = nn.Parameter(torch.arange(6.0))
    keep_slice(weight, 0, None, parts)
    return weight.tolist()


print("one part:   ", mt.simulate(rows_kept, 1))
print("three parts:", mt.simulate(rows_kept, 3))

# %% [markdown]
# ## Step 4: split a module in place
#
# We do not want to rewrite every model. We want a function that takes a module as it is, and splits
# its layers. Our test is a tiny version of Llama's MLP. It has two column layers, `gate` and `up`,
# whose results are multiplied.
#
# For an input of 1, its hidden numbers are 2 and 5. `down` adds them up, and adds a bias of 10.


# %%
def linear(weight, bias=None):
    """Make a linear layer with these values."""
    layer = nn.Linear(len(weight[0]), len(weight), bias=bias is not None)
    layer.weight.data = torch.tensor(weight)
    if bias is not None:
        layer.bias.data = torch.tensor(bias)
    return layer


class TinyMLP(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate = linear([[1.0], [1.0]])
        self.up = linear([[2.0], [5.0]])
        self.down = linear([[1.0, 1.0]], bias=[10.0])

    def forward(self, x):
        return self.down(F.relu(self.gate(x)) * self.up(x))


TinyMLP()(torch.ones(1)).item()

# %% [markdown]
# Here is a first attempt. It slices the weights, and then replaces each layer's `forward`. A column
# gets a `CopyToRanks` before its old `forward`, and the row gets a `SumOverRanks` after its own.
#
# `partial(f, a)` is the function `f` with its first argument filled in. That is how each new
# `forward` remembers the old one.


# %% tags=["solution"]
def split_naively(module, columns, row):
    def start(forward, x):
        return forward(CopyToRanks.apply(x, None))

    def finish(forward, x):
        return SumOverRanks.apply(forward(x), None)

    for layer in columns:
        for parameter in layer.parameters():  # a bias has one number for each output
            keep_slice(parameter, 0, None)
        layer.forward = partial(start, layer.forward)
    keep_slice(row.weight, 1, None)
    row.forward = partial(finish, row.forward)


# %% [markdown]
# **Predict.** Is the output still 17? How many all-reduces do forward and backward take?
#
# <details><summary>Show the answer</summary>
#
# It is 27, because both ranks add the bias before the sum. And there are three all-reduces where
# two would do, because `gate` and `up` each have a `CopyToRanks` of their own.
#
# </details>


# %%
def try_tiny(split, kind=TinyMLP):
    """Split a tiny MLP with the function `split`, and take it forward and backward."""
    mlp, x = kind(), torch.ones(1, requires_grad=True)
    split(mlp, [mlp.gate, mlp.up], mlp.down)
    y = mlp(x)
    y.backward()
    found = {"y": y.item(), "x.grad": x.grad.item()}
    if hasattr(mlp, "gain"):
        found["gain.grad"] = mlp.gain.grad.item()
    return found


mt.simulate(try_tiny, split_naively).trace

# %% [markdown]
# Both faults are easy to mend. The row must add its bias *after* the sum. And columns that have the
# same input should share one copy of it. Autograd then adds their gradients on each rank, and one
# all-reduce does the rest.
#
# There is a third fault, and it is better hidden. Call everything between the columns and the row
# the *split region*. Some models have a small weight in there, which is not sliced. We add one: a
# `gain` of 1 that multiplies both hidden numbers. Its gradient should be 2 + 5.


# %% name="gain"
class WithGain(TinyMLP):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(1))

    def forward(self, x):
        return self.down(F.relu(self.gate(x)) * self.up(x) * self.gain)


for rank, result in enumerate(mt.simulate(try_tiny, split_naively, WithGain)):
    print(f"rank {rank}: the gain's gradient is {result['gain.grad']}")

# %% [markdown]
# It is the fault of step 1 again. Both ranks use `gain`, so each finds only a part of its gradient.
# The rule is general: **every whole tensor that enters the region needs a `CopyToRanks`**, if it
# has a gradient.
#
# We cannot know what a module's own `forward` does. But we can look afterwards, and raise an error.
# Autograd has recorded a graph, with a node for each operation. A tensor's `grad_fn` is the node
# that made it, and a node's `next_functions` lead to the nodes of its inputs. Each path ends at a
# parameter or an input, which is the last node's `variable`. Let us print such a graph.


# %%
def show_graph(node, depth=0):
    if node is not None:
        leaf = f" of {node.variable.tolist()}" if hasattr(node, "variable") else ""
        print("    " * depth + node.name().removeprefix("torch::autograd::") + leaf)
        for earlier, _ in node.next_functions:
            show_graph(earlier, depth + 1)


two, three = torch.tensor(2.0, requires_grad=True), torch.tensor(3.0, requires_grad=True)
show_graph((CopyToRanks.apply(two, None) * three).grad_fn)

# %% [markdown]
# The path to the 2 goes through a copy. The path to the 3 does not, and that is what we must catch.
#
# `check_region` walks back from the row's input. It keeps a list of the nodes that it has yet to
# visit, and a set of those that it has seen. A path is fine if it reaches a copy, or a weight that
# is marked `is_split`. Any other parameter or input is whole, and so is the result of an earlier
# `SumOverRanks`. For those it raises an error, with the weight's name if the module has one for it.


# %% tags=["solution"] same_as="minitrain/simple/tensor_parallel.py"
def is_copy(node: Any) -> bool:
    """Say whether a node of autograd's graph is the backward of `CopyToRanks`."""
    return node is not None and node.name() == "CopyToRanksBackward"


def check_region(end: Tensor, module: nn.Module) -> None:
    """Follow autograd's graph back from `end`. Each path must reach a slice or a `CopyToRanks`."""
    nodes: list[Any] = [end.grad_fn]
    seen = set()
    while nodes:
        node = nodes.pop()
        if node is None or node in seen or is_copy(node):
            continue
        seen.add(node)
        leaf = getattr(node, "variable", None)  # the tensor whose `.grad` this node writes, if any
        is_whole = leaf is not None and not hasattr(leaf, "is_split")
        if is_whole or node.name() == "SumOverRanksBackward":
            names = (name for name, weight in module.named_parameters() if weight is leaf)
            raise RuntimeError(
                f"{next(names, 'a tensor from outside')} is used between the columns and the row, "
                "where a rank finds only a part of its gradient: wrap that use in CopyToRanks.apply"
            )
        nodes += [earlier for earlier, _ in node.next_functions]


# %% [markdown]
# Now we can write `split_layers`, with all three faults mended.
#
# - `start` keeps each input's copy in the dict `copies`, so that a second column finds it there. If
#   the model has already sent the input through `CopyToRanks` itself, that counts as the copy.
# - `finish` empties the dict, so that it keeps no tensor alive. It checks the region, multiplies
#   without the bias, sums over the ranks, and adds the bias.
# - The last line adds a *pre-hook*, a function that PyTorch calls before each `forward` of the
#   module. It empties the dict too, in case the previous call never reached the row.


# %% tags=["solution"] same_as="minitrain/simple/tensor_parallel.py"
def split_layers(
    module: Any, columns: Sequence[Any], row: Any, group: Group = None, parts: int = 1
) -> None:
    """Split the region of a module that starts at the linear `columns`, and ends at `row`."""
    copies: dict[Tensor, Tensor] = {}  # columns with the same input then share one all-reduce

    def start(forward: Callable[[Tensor], Tensor], input: Tensor) -> Tensor:
        if input not in copies:  # a copy of a copy would have its gradient summed twice
            copies[input] = input if is_copy(input.grad_fn) else CopyToRanks.apply(input, group)
        return forward(copies[input])

    def finish(input: Tensor) -> Tensor:
        copies.clear()
        check_region(input, module)
        total = SumOverRanks.apply(F.linear(input, row.weight), group)
        return total if row.bias is None else total + row.bias  # after the sum, to count once

    for layer in columns:  # each rank makes some of the outputs. `parts` is 3 for a fused qkv.
        for parameter in layer.parameters():
            keep_slice(parameter, 0, group, parts)
        layer.forward = partial(start, layer.forward)
    keep_slice(row.weight, 1, group)  # those outputs are just the inputs that this slice needs
    row.forward = finish
    module.register_forward_pre_hook(lambda *_: copies.clear())


# %% [markdown]
# We try it on the plain MLP, on the one with a gain, and on one that copies its gain as it should.
# An error on a simulated rank comes out as an `mt.RankError`, whose `original` is the rank's own.


# %% name="mended"
class WithCopiedGain(WithGain):
    def forward(self, x):
        gain = CopyToRanks.apply(self.gain, None)
        return self.down(F.relu(self.gate(x)) * self.up(x) * gain)


for kind in (TinyMLP, WithGain, WithCopiedGain):
    try:
        results = mt.simulate(try_tiny, split_layers, kind)
        print(f"{kind.__name__}: {results[0]}, with {len(results.trace)} all-reduces")
    except mt.RankError as error:
        print(f"{kind.__name__}: {error.original}")

# %% [markdown]
# ## Step 5: the embedding
#
# A language model reads *tokens*, which are numbers that stand for pieces of text. All the possible
# tokens make up its *vocabulary*. The *embedding* is a table with a row for each of them. It is one
# of the model's largest matrices, so we give each rank a range of its rows.
#
# Here is a table for four tokens, whose rows are 10, 20, 30 and 40. We slice it, and look up tokens
# 3 and 0.


# %%
def tiny_embedding():
    rows = torch.tensor([[10.0], [20.0], [30.0], [40.0]])
    return nn.Embedding.from_pretrained(rows, freeze=False)


def look_up_in_a_slice():
    embedding = tiny_embedding()
    keep_slice(embedding.weight, 0, None)
    return embedding(torch.tensor([3, 0]))


try:
    mt.simulate(look_up_in_a_slice)
except mt.RankError as error:
    print(error)

# %% [markdown]
# Rank 0 does not have token 3. Rank 1 has it, but in its row 1. So a rank must ask two things about
# each token: is it mine, and in which row?
#
# `find_tokens` answers both. For another rank's token it gives row 0, just so that the lookup does
# not fail. It also refuses a token that is outside the whole vocabulary. Otherwise every rank would
# take that for somebody else's.


# %% tags=["solution"] same_as="minitrain/simple/tensor_parallel.py"
def find_tokens(tokens: Tensor, vocab_size: int, group: Group) -> tuple[Tensor, Tensor]:
    """Return each token's row in this rank's slice of the vocabulary, and whether it has one."""
    if ((tokens < 0) | (tokens >= vocab_size)).any():  # no rank would own it, and none would object
        raise IndexError(f"a token is outside the vocabulary of {vocab_size}")
    own = own_range(vocab_size, group)
    is_ours = (own.start <= tokens) & (tokens < own.stop)
    return (tokens - own.start) * is_ours, is_ours


# %%
for rank, (rows, is_ours) in enumerate(mt.simulate(find_tokens, torch.tensor([3, 0]), 4, None)):
    print(f"rank {rank}: rows {rows.tolist()}, ours {is_ours.tolist()}")

# %% [markdown]
# Each rank looks up those rows, and replaces the vectors that are not its own with zeros.
# `a.where(condition, 0)` keeps `a` where the condition holds, and has 0 elsewhere. `[..., None]`
# adds a dimension to the condition, so that it covers each whole vector. Just one rank offers
# something for each token, so a `SumOverRanks` gives every rank every vector.
#
# The first lines deal with options of `nn.Embedding`. Its `padding_idx` names a token whose row
# must get no gradient. The rank that has this token works out its new row, and the others use
# `None`. Two rarer options would go wrong because of our extra lookups of row 0, so we refuse them.


# %% tags=["solution"] same_as="minitrain/simple/tensor_parallel.py"
def split_embedding(embedding: Any, group: Group = None) -> None:
    """Each rank looks up the tokens that it has, and adds zeros to the sum for the others."""
    if embedding.max_norm is not None or embedding.scale_grad_by_freq:
        raise ValueError("a split embedding has no max_norm or scale_grad_by_freq: turn them off")
    own = own_range(embedding.num_embeddings, group)
    padding = own.index(embedding.padding_idx) if embedding.padding_idx in own else None
    keep_slice(embedding.weight, 0, group)

    def look_up(input: Tensor) -> Tensor:
        rows, is_ours = find_tokens(input, embedding.num_embeddings, group)
        vectors = F.embedding(rows, embedding.weight, padding)
        return SumOverRanks.apply(vectors.where(is_ours[..., None], 0), group)

    embedding.forward = look_up


# %%
def look_up_together():
    embedding = tiny_embedding()
    split_embedding(embedding)
    return embedding(torch.tensor([3, 0]))


mt.simulate(look_up_together).trace

# %% [markdown]
# ## Step 6: the loss
#
# The model's last layer, its *head*, makes a score for each token of the vocabulary. Those scores
# are the *logits*. We make the head a column layer, so each rank gets the logits of its own range.
#
# But no row layer follows, and the loss seems to need all the logits. They are often the largest
# tensor of the whole step, so we do not want to send them. Let us see what the cross-entropy loss
# really needs. The *target* is the token that did come next.
#
# ```text
# loss = log(sum of exp(logit), over the vocabulary) − the target's logit
# ```
#
# Each rank can sum over its own range. One rank has the target's logit, and the others can offer a
# zero. So two numbers for each token are enough. Here are four logits, with token 1 as the target.


# %% tags=["solution"]
def two_sums(logits, target, vocab_size):
    """Return one token's loss, from this rank's slice of its logits."""
    row, is_ours = find_tokens(target, vocab_size, None)
    offer = torch.stack([logits.exp().sum(), logits[row].where(is_ours, 0)])
    total, of_target = SumOverRanks.apply(offer, None)
    return total.log() - of_target


# %% [markdown]
# **Predict.** Adding the same number to all the logits does not change the loss. Does `two_sums`
# agree, if we add 100?
#
# <details><summary>Show the answer</summary>
#
# No. exp(100) is too large for fp32, whose largest number is about exp(88). The loss becomes
# infinite.
#
# </details>

# %% name="two_sums"
LOGITS, TARGET = torch.tensor([1.0, 2.0, 3.0, 0.0]), torch.tensor(1)


def compare_losses(split_loss):
    for added in (0, 100):
        whole = F.cross_entropy(LOGITS + added, TARGET)
        split = mt.simulate(lambda x: split_loss(own(x, 0), TARGET, len(x)), LOGITS + added)
        print(f"{added:3} added: unsplit {whole:.4f}, on the ranks", *(f"{x:.4f}" for x in split))


compare_losses(two_sums)

# %% [markdown]
# The usual cure is to subtract the largest logit first. Then no `exp` is above 1.
#
# **Your turn.** Return the log of the sum of `exp(logit)`, over the logits of all the ranks.
# Subtract a number before `exp`, and add it again after `log`. Think about which number that must
# be. `dist.all_reduce(tensor, dist.ReduceOp.MAX)` finds a maximum in place of a sum.


# %%
def log_sum_exp(own_logits):
    raise NotImplementedError


with mt.your_turn() as expect:
    for logits in ([1.0, 2.0, 3.0, 0.0], [1001.0, 1002.0, 1003.0, 1000.0]):
        yours = mt.simulate(lambda x: log_sum_exp(own(x, 0)), torch.tensor(logits))
        right = torch.tensor(logits).logsumexp(0).item()
        expect(yours, [right, right], f"each rank's result for {logits}", tolerance=1e-6)

# %% [markdown]
# <details class="solution"><summary>Show the answer</summary>
#
# ```python
# def log_sum_exp(own_logits):
#     largest = own_logits.max()
#     dist.all_reduce(largest, dist.ReduceOp.MAX)
#     total = (own_logits - largest).exp().sum()
#     dist.all_reduce(total)
#     return total.log() + largest
# ```
#
# All the ranks must subtract the same number. If each took its own largest, their sums would be in
# different units, and could not be added.
#
# </details>
#
# The page's version does this for a whole batch of tokens at once. Four details are new:
#
# - A target of −100 is PyTorch's way to say that a place does not count. We look up token 0 for it,
#   and set its loss to 0 at the end.
# - `promote_types` picks the wider of two types. So 16-bit logits are summed in fp32, and float64
#   stays float64.
# - The largest logit is detached. The loss does not depend on it, so it needs no gradient.
# - `gather` picks one logit for each token: the one in the target's row. It is taken after the
#   subtraction, so the largest logit cancels out, and need not be added again.


# %% tags=["solution"] same_as="minitrain/simple/tensor_parallel.py"
def split_cross_entropy(
    logits: Tensor, targets: Tensor, vocab_size: int, group: Group = None
) -> Tensor:
    """Return each target's loss, from this rank's slice of the logits. A target of -100 has 0."""
    counts = targets != -100
    rows, is_ours = find_tokens(targets * counts, vocab_size, group)
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    largest = logits.detach().amax(dim=-1, keepdim=True)
    dist.all_reduce(largest, dist.ReduceOp.MAX, group)
    shifted = logits - largest  # so that `exp` cannot overflow. The loss stays the same.
    of_target = shifted.gather(-1, rows[..., None])[..., 0].where(is_ours, 0)
    total, of_target = SumOverRanks.apply(torch.stack([shifted.exp().sum(-1), of_target]), group)
    return (total.log() - of_target).where(counts, 0)


# %%
compare_losses(split_cross_entropy)

mt.simulate(lambda: split_cross_entropy(own(LOGITS, 0), TARGET, len(LOGITS))).trace

# %% [markdown]
# First the ranks agree that the largest logit is 3. Then rank 0 offers e⁻² + e⁻¹, and 2 − 3 for the
# target. Backward will send nothing, since the sums went through `SumOverRanks`.
#
# How much has that saved? `mt.measure_traffic` counts the bytes that a rank sends. We compare with
# `dist.all_gather`, which gives every rank everybody's slice. The vocabulary is that of a small
# real model, SmolLM2.


# %% name="logits_traffic"
def traffic_of_the_loss(tokens=128, vocab_size=49_152):
    ours = torch.zeros(tokens, vocab_size // 2)
    with mt.measure_traffic() as gathering:
        dist.all_gather([torch.empty_like(ours), torch.empty_like(ours)], ours)
    with mt.measure_traffic() as splitting:
        split_cross_entropy(ours, torch.arange(tokens), vocab_size)
    return f"gathering the logits sends {gathering.sent:,} bytes, the split loss {splitting.sent:,}"


print(mt.simulate(traffic_of_the_loss)[0])

# %% [markdown]
# ## Step 7: a whole Llama
#
# `mt.Llama` is the model of chapter 13. Between its embedding and its head is a stack of *blocks*,
# which are all built alike. Each block has an MLP, and an *attention* that lets each token draw on
# the tokens before it. This is all that we need to know of the parts:
#
# | part | what it is | how we split it |
# |---|---|---|
# | `token_embedding` | the table of step 5 | `split_embedding` |
# | `attention`, in each of the `blocks` | the layers `query`, `key` and `value`, then attention itself, then the layer `out` | three columns and a row |
# | `mlp`, in each block | `gate` and `up`, then `down` | two columns and a row |
# | two norms in each block, and `final_norm` | each rescales a vector, with a small weight | not at all |
# | `head` | it makes the logits from the result of `final_norm` | a column |
#
# Attention can be split like an MLP because it consists of *heads*, which have nothing to do with
# the model's last layer. Each head uses its own slice of the queries, keys and values, and never
# looks at another. So each rank can take some whole heads. In a Llama, several heads of queries
# share one head of keys and values. It is the number of those, `config.kv_heads`, that must divide
# among the ranks.
#
# Every rank repeats the norms on the same inputs, and finds the same gradients for them. So those
# copies stay equal without any message.
#
# ### Dropout
#
# One thing in attention needs care. *Dropout* sets some numbers to zero at random, and the pattern
# of zeros is called its *mask*. We give all ranks the same seed, so that whatever they repeat stays
# equal. But then they all draw the same masks.


# %%
def draw_a_mask():
    return (F.dropout(torch.ones(8)) != 0).int().tolist()


def two_masks(draw):
    torch.manual_seed(0)
    print("masks", draw(), draw(), f"and then the random number {torch.rand(()):.3f}")


_ = mt.simulate(two_masks, draw_a_mask)

# %% [markdown]
# Inside attention the ranks have different heads, and those should be dropped independently. So
# each rank needs a seed of its own for a while, and must be back in step with the others
# afterwards.
#
# `with_own_seed` draws a number from the shared random generator, which gives the same number on
# all ranks. It adds the rank, and seeds with that. `fork_rng` puts the generator back when its
# block ends. It has to be told if a GPU's generator is in use too, and `weight` is there only to
# tell us that.
#
# Why not keep a second generator? Chapter 6's *recomputation* runs a forward pass again during
# backward, and rewinds the shared generator to get the same masks. Our seed comes from that
# generator, so it is repeated too.


# %% tags=["solution"] same_as="minitrain/simple/tensor_parallel.py"
def with_own_seed(forward: Any, weight: Tensor, group: Group, *args: Any, **kwargs: Any) -> Tensor:
    """Call `forward` with other random numbers on each rank, and leave the ranks in step."""
    seed = int(torch.randint(2**31, ()))  # the same on all ranks, and again in a recomputation
    with torch.random.fork_rng(devices=[weight.device] if weight.is_cuda else []):
        torch.manual_seed(seed + dist.get_rank(group))
        return forward(*args, **kwargs)


# %%
_ = mt.simulate(two_masks, lambda: with_own_seed(draw_a_mask, torch.ones(1), None))

# %% [markdown]
# The masks differ between the ranks and between the calls. The next random number is still shared.
#
# ### All the steps together
#
# `split_llama` follows the table above. Three things in it are new:
#
# - The slices must all come from one model. So we begin with `dist.broadcast`, which copies one
#   rank's tensor to the others. `group_src=0` names the group's first rank as the source.
# - The head is a column layer, so its input needs a `CopyToRanks`. We add that with a *forward
#   hook* on `final_norm`. PyTorch calls such a hook with the module, its inputs and its result.
#   What the hook returns takes the result's place.
# - A model's head may be *tied*: it uses the embedding's matrix, and `model.head` is `None`. That
#   matrix is sliced already, and the hook works for it too.


# %% tags=["solution"] same_as="minitrain/simple/tensor_parallel.py"
def split_llama(model: Any, group: Group = None) -> None:
    """Split the Llama of the group's first rank. It then returns a slice of the logits."""
    kv_heads, world_size = model.config.kv_heads, dist.get_world_size(group)
    if kv_heads % world_size:
        counts = [count for count in range(1, kv_heads + 1) if kv_heads % count == 0]
        raise ValueError(f"{kv_heads} key-value heads split over {counts} ranks, not {world_size}")
    for parameter in model.parameters():
        dist.broadcast(parameter.detach(), group=group, group_src=0)

    split_embedding(model.token_embedding, group)
    for block in model.blocks:
        heads, mlp = block.attention, block.mlp
        split_layers(heads, [heads.query, heads.key, heads.value], heads.out, group)
        split_layers(mlp, [mlp.gate, mlp.up], mlp.down, group)
        if model.config.dropout:  # each rank has other heads, which need other masks
            heads.forward = partial(with_own_seed, heads.forward, heads.out.weight, group)
    model.final_norm.register_forward_hook(lambda _, __, x: CopyToRanks.apply(x, group))
    if model.head is not None:  # a tied head is the embedding, which is split already
        keep_slice(model.head.weight, 0, group)


# %% [markdown]
# **Predict.** In the Llama below, the `up` weight has the shape (344, 128), and the `down` weight
# (128, 344). What are their shapes on one of two ranks? Which weights stay whole?
#
# <details><summary>Show the answer</summary>
#
# `up` is a column layer, and becomes (172, 128). `down` is a row layer, and becomes (128, 172).
# Only the norms stay whole.
#
# </details>

# %%
CONFIG = mt.LlamaConfig(context=1024, layers=4, heads=8, kv_heads=4, width=128)


def new_llama(**changes):
    torch.manual_seed(0)
    return mt.Llama(replace(CONFIG, **changes))


def new_split_llama(**changes):
    model = new_llama(**changes)
    split_llama(model)
    return model


def shapes_in_a_block(model):
    return {name: tuple(weight.shape) for name, weight in model.blocks[0].named_parameters()}


sliced = mt.simulate(lambda: shapes_in_a_block(new_split_llama(layers=1)))[0]
for name, shape in shapes_in_a_block(new_llama()).items():
    print(f"{name:24}{shape!s:>12} -> {sliced[name]}")

# %% [markdown]
# Is it still the same model? We compare the gradient of the very first norm, which has come back
# through every all-reduce. `eps` is the size of one rounding: the gap between 1 and the next number
# of a type.
#
# **Predict.** Does that gradient have the same bits as the unsplit model's?
#
# <details><summary>Show the answer</summary>
#
# No. A row layer cuts a long sum into pieces, so it rounds in other places. The difference is a few
# `eps`, in fp32 and in float64 alike.
#
# </details>


# %%
def random_text(length, seed=0):
    """Return one sequence of inputs, and one of targets."""
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(CONFIG.vocab_size, (2, 1, length), generator=generator)


def loss_of(model, inputs, targets):
    return split_cross_entropy(model(inputs), targets, CONFIG.vocab_size).mean()


def first_gradient(dtype, is_split):
    inputs, targets = random_text(64)
    if is_split:
        model = new_split_llama().to(dtype)
        loss_of(model, inputs, targets).backward()
    else:
        model = new_llama().to(dtype)
        F.cross_entropy(model(inputs)[0], targets[0]).backward()
    return model.blocks[0].attention_norm.weight.grad


for dtype in (torch.float32, torch.float64):
    ours, whole = mt.simulate(first_gradient, dtype, True)[0], first_gradient(dtype, False)
    distance, eps = (ours - whole).norm() / whole.norm(), torch.finfo(dtype).eps
    print(f"{dtype}: off by {distance:.0e} of its length, which is {distance / eps:.0f} eps")
    assert 0 < distance < 30 * eps, (
        "the split model's gradient should differ from the whole one's by just a few "
        "roundings, though a larger CONFIG adds more of them"
    )

# %% [markdown]
# That is how to tell rounding from a mistake. A mistake would not shrink when the type gets more
# bits.
#
# ## Step 8: clipping
#
# The optimizer needs no change, since it updates each number on its own. But most training loops
# also *clip*. They take all the gradients as one long vector, and find its length, or *norm*. If
# that is above a limit, they shrink all the gradients by the same factor. (This norm is a number,
# and has nothing to do with the layers that are called norms.)
#
# Say that one weight is sliced, and has a gradient of 2 on rank 0, and of 3 on rank 1. Another
# weight is whole, and has a gradient of 6 on both. The true norm is √(2² + 3² + 6²) = 7. We try
# PyTorch's own clipping, with a limit of 3.5. It should halve everything.


# %% name="stock_clipping"
def clip_two_weights(clip):
    sliced, whole = nn.Parameter(torch.zeros(2)), nn.Parameter(torch.zeros(1))
    keep_slice(sliced, 0, None)
    sliced.grad, whole.grad = own(torch.tensor([2.0, 3.0]), 0), torch.tensor([6.0])
    norm = clip([sliced, whole], 3.5)
    print(f"norm {norm:.2f}, slice {sliced.grad.item():.2f}, whole {whole.grad.item():.2f}")


_ = mt.simulate(clip_two_weights, nn.utils.clip_grad_norm_)

# %% [markdown]
# Each rank has seen only its own slice, so the two norms differ. Worse, the whole weight's gradient
# now differs between the ranks. Its two copies will drift apart.
#
# **Your turn.** Return the true norm on every rank. `of_slice` is this rank's part of one gradient,
# and `of_whole` is a gradient that all the ranks have alike.


# %%
def true_norm(of_slice, of_whole):
    raise NotImplementedError


def norms_on(world_size):
    of_slices, of_whole = torch.tensor([2.0, 0.0, 3.0]), torch.tensor([6.0])
    return mt.simulate(lambda: true_norm(own(of_slices, 0), of_whole), world_size=world_size)


with mt.your_turn() as expect:
    for size in (2, 3):
        what = f"the norm on each of {size} ranks, for slices of (2, 0, 3) and a whole 6"
        expect(norms_on(size), [7] * size, what, tolerance=1e-6)

# %% [markdown]
# <details class="solution"><summary>Show the answer</summary>
#
# ```python
# def true_norm(of_slice, of_whole):
#     total = of_slice.square().sum()
#     if dist.get_rank() == 0:
#         total += of_whole.square().sum()
#     dist.all_reduce(total)
#     return total.sqrt()
# ```
#
# Squares can be added over the ranks, and norms cannot. The whole gradient must count only once.
#
# </details>
#
# The page tells the two kinds of weight apart by the mark `is_split`. It passes over a weight that
# has no gradient. It squares in float64, since even 300² is too large for fp16.
#
# `model.parameters()` can be read only once, so both functions make a list of it. The 1e-6 keeps us
# from dividing by zero, and `clamp` makes sure that a short gradient is never stretched.


# %% tags=["solution"] same_as="minitrain/simple/tensor_parallel.py"
def squared_norm(parameters: Iterable[Tensor], group: Group = None) -> Tensor:
    """Return the whole gradient's squared length. A weight that all ranks have counts once."""
    parameters = list(parameters)
    device = parameters[0].device if parameters else None
    total = torch.zeros((), dtype=torch.float64, device=device)
    for weight in parameters:
        if weight.grad is not None and (hasattr(weight, "is_split") or dist.get_rank(group) == 0):
            total += weight.grad.double().square().sum()
    return SumOverRanks.apply(total, group)


def clip_grad_norm_(parameters: Iterable[Tensor], max_norm: float, group: Group = None) -> Tensor:
    """Shrink the whole model's gradient to `max_norm`. Return the length that it had."""
    parameters = list(parameters)
    norm = squared_norm(parameters, group).sqrt()
    for gradient in (weight.grad for weight in parameters if weight.grad is not None):
        gradient.mul_((max_norm / (norm + 1e-6)).clamp(max=1))
    return norm


# %%
_ = mt.simulate(clip_two_weights, clip_grad_norm_)

# %% [markdown]
# That was the last piece of the page. `mt.check` runs the course's tests on code from cells, in
# seven graded stages. We name one function, and it finds the others in this notebook.

# %%
report = mt.check(split_llama)

assert report.score == report.max_score, "the book's page should pass every graded stage"

# %% [markdown]
# ## What it saves
#
# A rank's memory holds its parameters, their gradients, and the optimizer's state. It also holds
# *activations*: the tensors that forward saves for backward. Any other tensor is a *temporary*.
# `mt.measure_memory` counts each kind. We
# give the Llama one sequence of 1,024 tokens.
#
# **Predict.** On four ranks, is each kind of memory a quarter of what it was on one?
#
# <details><summary>Show the answer</summary>
#
# The parameters, the gradients and the optimizer's state are. The activations fall only to about a
# half.
#
# </details>

# %% figure="memory" alt="Memory per rank on one, two and four ranks: 60, 37 and 26 MB. The training state falls in proportion, and the activations more slowly."
WORLD_SIZE = 4  # it must divide CONFIG.kv_heads


def bytes_at_the_peak():
    model = new_split_llama()
    optimizer = mt.AdamW(model.parameters())
    loss_of(model, *random_text(8)).backward()
    optimizer.step()  # now there are gradients, and the optimizer has its state
    with mt.measure_memory(model, optimizer) as memory:
        loss_of(model, *random_text(CONFIG.context)).backward()
    return memory.at_peak.by_kind


peaks = {t: mt.simulate(bytes_at_the_peak, world_size=t)[0] for t in sorted({1, 2, WORLD_SIZE})}
_, axes = plt.subplots(figsize=(7, 2.4))
plot_holdings(axes, {f"world size {t}": peak for t, peak in peaks.items()})
plt.show()

left = {kind: peaks[WORLD_SIZE][kind] / peaks[1][kind] for kind in ("parameters", "activations")}
for kind, share in left.items():
    print(f"{kind} per rank, on {WORLD_SIZE} ranks: {share:.2f} of what they were")
assert math.isclose(left["parameters"], 1 / WORLD_SIZE, abs_tol=0.01), (
    "the parameters should be divided by the world size, apart from the norms' few"
)
assert left["activations"] > 1 / WORLD_SIZE + 0.1, (
    "the activations should fall less than that, though how much less depends on CONFIG"
)

# %% [markdown]
# Only the activations inside the split regions are divided. Every rank still saves the inputs and
# the results of the norms.
#
# ## What it costs
#
# **Predict.** How many all-reduces does one block take, in forward and backward together?
#
# <details><summary>Show the answer</summary>
#
# Four. Attention and the MLP each take one in forward, and one in backward.
#
# </details>


# %% name="block_traffic"
def traffic_of_a_step(length, layers=CONFIG.layers):
    model = new_split_llama(layers=layers)
    with mt.measure_traffic() as traffic:
        loss_of(model, *random_text(length)).backward()
    return traffic


for depth in (1, 2, 3):
    counted = mt.simulate(traffic_of_a_step, 128, depth)[0]
    print(f"depth {depth}: {counted.calls.total():2} all-reduces, {counted.sent:,} bytes sent")

# %% [markdown]
# Each of a block's all-reduces has a vector of the model's width for every token. The embedding
# adds one more of that size in forward, and the head adds one in backward. The loss adds two small
# ones, with three numbers per token between them.
#
# On t ranks, an all-reduce makes each rank send 2(t − 1)/t times its tensor, as chapter 7 shows. So
# we can predict every byte. We compare with *data parallelism*, in which each rank has the whole
# model and other sequences. That takes one all-reduce of all the gradients, however many tokens
# there are.
#
# **Predict.** From how many tokens per step does data parallelism send less?
#
# <details><summary>Show the answer</summary>
#
# From about 330. Our four blocks take 16 all-reduces, and the embedding and the head take two more.
# Each has 128 numbers per token. With the loss's three, that makes 18 × 128 + 3 = 2,307 per token.
# The model has 758,912 gradients, which is about 330 times as many.
#
# </details>

# %% figure="traffic" alt="Bytes sent per rank against the tokens in a step, on two ranks and on four. Tensor parallelism rises in a straight line, and passes the level line of data parallelism at about 330 tokens."
LENGTHS = [64, 256, 512]


def bytes_sent(numbers, t):
    """Return what a rank sends in all-reduces of so many fp32 numbers, on t ranks."""
    return 4 * numbers * 2 * (t - 1) / t


numbers_per_token = (4 * CONFIG.layers + 2) * CONFIG.width + 3
measured, predicted = {}, {}
for t, colour in [(2, "C0"), (WORLD_SIZE, "C1")]:
    measured[t] = [mt.simulate(traffic_of_a_step, n, world_size=t)[0].sent for n in LENGTHS]
    predicted[t] = [bytes_sent(n * numbers_per_token, t) for n in LENGTHS]
    megabytes = [size / 1e6 for size in measured[t]]
    plt.plot(LENGTHS, megabytes, "o-", color=colour, label=f"tensor parallel, {t} ranks")
    level = bytes_sent(CONFIG.parameter_count, t) / 1e6
    plt.axhline(level, linestyle=":", color=colour, label=f"data parallel, {t} ranks")
plt.xlabel("tokens in a step")
plt.ylabel("MB sent per rank")
plt.legend(loc="lower right")
plt.show()

print("the meter agrees with the formula, to the byte:", measured == predicted)
assert measured == predicted, "the bytes sent must match the formula exactly"

# %% [markdown]
# A real step has many thousands of tokens. So tensor parallelism needs very fast links between its
# ranks.
#
# ## A mistake that nothing reports
#
# All the ranks must be given the *same* batch. Someone who is used to data parallelism may well
# give each its own.
#
# **Predict.** Does anything fail then? Do the ranks at least disagree on the loss?
#
# <details><summary>Show the answer</summary>
#
# No, and no. The loss comes out of an all-reduce, so the ranks agree on it. It looks like any other
# loss, and belongs to neither rank's tokens.
#
# </details>


# %%
def loss_on_text(seeds):
    text = random_text(64, seeds[dist.get_rank()])
    return loss_of(new_split_llama(layers=1), *text).item()


for seeds in ([0, 0], [1, 1], [0, 1]):
    losses = mt.simulate(loss_on_text, seeds)
    print(f"texts {seeds}: losses {losses[0]:.4f} and {losses[1]:.4f}")
    assert losses[0] == losses[1], "the loss comes out of an all-reduce, so the ranks must agree"

# %% [markdown]
# Only a comparison with the unsplit model finds such a mistake.
#
# ## Your turn: the whole page
#
# Now write it all yourself, without scrolling up. Take one graded stage at a time. Give your
# helpers names that start with `my_`, so that they do not replace the book's. Everywhere, only the
# ranks of `group` take part, and a rank's number is its number in that group. Several split modules
# may be in use at once, and several forwards may come before a backward.
#
# 1. **The pair.** `MyCopyToRanks` returns `x`, and sums the gradient over the ranks.
#    `MySumOverRanks` returns the sum of `x`, and passes the gradient on. Neither changes a tensor
#    that it is given. Such a tensor may be contiguous on one rank and not on another.
# 2. **Layers.** After `my_split_layers`, the module gives the same result as before, on every rank.
#    Its first argument goes into the columns, and it may take others, also by keyword.
#    A column keeps its share of the outputs, in each of its `parts`. The row keeps its share of the
#    inputs. The shares are in the order of the ranks, and the first ranks take one more each if
#    some are left over. The rest of the memory is freed. Layers may have biases, and parameters
#    keep their names. Forward takes one all-reduce and backward takes one, however many columns
#    there are. The tests do not ask for `check_region`.
# 3. **The vocabulary.** `my_split_embedding` keeps a share of the rows, and frees the rest. The
#    embedding still returns whole vectors, in its weight's type. Its `padding_idx` still gets no
#    gradient.
#    `my_split_cross_entropy` returns each target's loss, in the shape of `targets`, and 0 for a
#    target of −100. It works in fp32 unless the logits are wider. Logits may be huge or far below
#    zero, and some of a rank's may be −inf. Only three or four numbers per token may be sent. Both
#    raise `IndexError` for a token that is outside the vocabulary.
# 4. **A Llama.** `my_split_llama` starts from the weights of the group's first rank, and splits
#    `token_embedding` and `head`. In each of the `blocks`, `attention` has the columns `query`,
#    `key` and `value`, and the row `out`. The `mlp` has the columns `gate` and `up`, and the row
#    `down`. The head's input comes from `final_norm`, and a tied `head` is `None`. The model then
#    returns this rank's share of the logits, whether its head is tied or not. If `config.kv_heads`
#    does not divide among the ranks, raise a `ValueError`. It lists the world sizes that would do,
#    smallest first.
# 5. **Dropout.** If `config.dropout` is above 0, attention gets other masks on each rank, in each
#    block and in each call. That holds even if the model was in eval mode when it was split.
#    Afterwards the ranks' generators are in step. A recomputation gets the same masks again.
# 6. **Clipping.** `my_squared_norm` returns the square of the unsplit gradient's norm, as a float64
#    tensor. It has to tell slices from whole weights, so mark each weight that you slice. Some
#    weights may have no gradient, and some gradients may be in fp16. `my_clip_grad_norm_` takes any
#    iterable. It multiplies the gradients by `max_norm / (norm + 1e-6)` if that is below 1, and
#    returns the norm. An inf or a NaN in any rank's slice shows in the norm on every rank.
# 7. **A whole training run.** There is nothing new to write. The test draws a Llama, trains it on 1
#    to 4 ranks, and compares the losses, norms and weights with the unsplit model's.
#    - Only matrices get weight decay, so a slice of a matrix must keep both its dimensions.
#    - The MLP may have fewer hidden numbers than there are ranks. Some shares are then empty.
#    - A weight that does not train must stay so. It too comes from the first rank.
#    - The padding token gets no gradient from the lookup, but it still gets one from a tied head.
#    - Any of the targets may be −100, even all.
#    - In one step, some ranks may get an inf or a NaN in their logits or in a gradient. Hide
#      neither, in the loss or in the norm. The test skips that step, and trains on.
#
# Run the cell as often as you like. It shows the first failure. `print` and `breakpoint()` work
# inside your code, and [the manual](../docs/debugging.md) has more on debugging ranks.
#
# You can also write in a file, and check it with `minitrain course check FILE.py` in a terminal.
# The file needs its own imports, and the book's names: `CopyToRanks`, `split_layers` and so on,
# without the `My` or `my_`.


# %%
class MyCopyToRanks(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, group):
        raise NotImplementedError

    @staticmethod
    def backward(ctx, gradient):
        raise NotImplementedError


class MySumOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, group):
        raise NotImplementedError

    @staticmethod
    def backward(ctx, gradient):
        raise NotImplementedError


def my_split_layers(module, columns, row, group=None, parts=1):
    raise NotImplementedError


def my_split_embedding(embedding, group=None):
    raise NotImplementedError


def my_split_cross_entropy(logits, targets, vocab_size, group=None):
    raise NotImplementedError


def my_split_llama(model, group=None):
    raise NotImplementedError


def my_squared_norm(parameters, group=None):
    raise NotImplementedError


def my_clip_grad_norm_(parameters, max_norm, group=None):
    raise NotImplementedError


my_report = mt.check(
    CopyToRanks=MyCopyToRanks,
    SumOverRanks=MySumOverRanks,
    split_layers=my_split_layers,
    split_embedding=my_split_embedding,
    split_cross_entropy=my_split_cross_entropy,
    split_llama=my_split_llama,
    squared_norm=my_squared_norm,
    clip_grad_norm_=my_clip_grad_norm_,
)

# %% [markdown]
# ### Beside PyTorch's
#
# Last, we measure your page beside `torch.distributed.tensor.parallel`, which we imported as
# `stock`. Until yours passes, the book's takes its place.
#
# PyTorch's version takes a *plan*, which says for each layer whether it is a column or a row. It
# also takes a *mesh*, which lists the ranks. `Replicate()` says that all ranks have the same
# tokens, and `Shard(-1)` that the logits stay split. Under `loss_parallel`, the ordinary loss
# accepts such logits.

# %%
has_passed = my_report.score == my_report.max_score
whose = "yours" if has_passed else "the book's"
chosen_split = my_split_llama if has_passed else split_llama
chosen_loss = my_split_cross_entropy if has_passed else split_cross_entropy


def with_the_page(model, inputs, targets):
    """Split the model. Return a function that takes a step, and the all-reduces of one step."""
    chosen_split(model)

    def step():
        chosen_loss(model(inputs), targets, CONFIG.vocab_size).mean().backward()

    with mt.measure_traffic() as traffic:
        step()
    return step, traffic.calls.total()


def with_stock(model, inputs, targets):
    plan = {
        "token_embedding": stock.RowwiseParallel(input_layouts=Replicate()),
        "head": stock.ColwiseParallel(output_layouts=Shard(-1), use_local_output=False),
    }
    for name in ("attention.query", "attention.key", "attention.value", "mlp.gate", "mlp.up"):
        plan[f"blocks.*.{name}"] = stock.ColwiseParallel()
    for name in ("attention.out", "mlp.down"):
        plan[f"blocks.*.{name}"] = stock.RowwiseParallel()
    stock.parallelize_module(model, init_device_mesh("cpu", (2,)), plan)

    def step():
        with stock.loss_parallel():
            F.cross_entropy(model(inputs)[0], targets[0]).backward()

    warnings.filterwarnings("ignore", "Full backward hook")  # it is about the counter's own hooks
    with CommDebugMode() as counter:
        step()
    return step, counter.get_total_counts()


# %% [markdown]
# Our traffic meter refuses the collectives of PyTorch's version. They are of another kind, for
# which it has no formula, so it raises an error. We count them with PyTorch's own `CommDebugMode`.
#
# Simulated ranks take turns, so they are no good for timing. Both sides get real ranks:
# `mt.Ranks(2)` starts two processes, and its `run` works like `mt.simulate`.
#
# Counting slows a step down, so we time seven more steps, and take the middle time.
# `dist.barrier()` waits for all the ranks, so that they start together.


# %%
def measure(prepare):
    """Return a step's all-reduces, its seconds, and the gradient of the first norm."""
    model, seconds = new_llama(tied=False), []
    step, all_reduces = prepare(model, *random_text(128))
    for _ in range(7):
        model.zero_grad()
        dist.barrier()
        start = time.perf_counter()
        step()
        seconds.append(time.perf_counter() - start)
    return all_reduces, statistics.median(seconds), model.blocks[0].attention_norm.weight.grad


with mt.Ranks(2) as pair:
    our_count, our_seconds, our_gradient = pair.run(measure, with_the_page)[0]
    stock_count, stock_seconds, stock_gradient = pair.run(measure, with_stock)[0]

print(f"forward and backward through {CONFIG.layers} blocks")
for name, all_reduces, seconds in [
    (whose, our_count, our_seconds),
    ("PyTorch's", stock_count, stock_seconds),
]:
    print(f"{name:11} {all_reduces} all-reduces, {1000 * seconds:.0f} ms")
distance = (our_gradient - stock_gradient).norm() / stock_gradient.norm()
roundings = distance / torch.finfo(torch.float32).eps
print(f"the first norm's gradients differ by {roundings:.0f} eps")

assert roundings < 30, "both should find the same gradient, apart from a few roundings"

# %% [markdown]
# With this plan, PyTorch gives each column layer a copy of its own, as `split_naively` did. That
# makes seven all-reduces for each block, where we need four. The rest belong to the embedding, the
# head and the loss.
#
# The times vary from run to run, and with whatever else your machine is doing.
# [The measurements](../docs/measurements.md#splitting-the-model) have more careful ones.
#
# Even four all-reduces for each block are a lot, and the ranks wait for every one.
# [Notebook 19](19_pipeline.ipynb) cuts the model in another place, where hardly anything has to be
# sent.
