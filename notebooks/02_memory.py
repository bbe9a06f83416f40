# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # 2. Where the memory goes
#
# A model whose weights take 38 MB can need over 300 MB to train. Before we can save any of that, we
# have to know what it is for.
#
# In this notebook you count it, starting with a tensor of six numbers. Then you build a meter that
# follows memory through a training step, and check it against PyTorch's profiler. On the way you meet
# the tools from which the rest of the book is made.
# [Chapter 2](../chapters/02_memory/README.md) goes on to the pitfalls.
#
# Run the cells in order. At **Predict**, guess before you run. At **Your turn**, fill in a blank and
# run its cell, which checks your code. You may skip those: all the other cells run the book's code.
# Names in capitals are knobs to turn. An `assert` states what the text claims, so a knob may trip it.

# %%
import itertools
import os
import weakref
from dataclasses import replace

os.environ["KINETO_LOG_LEVEL"] = "6"  # or the profiler announces every start and stop

import matplotlib.pyplot as plt
import torch
from torch.autograd.graph import saved_tensors_hooks
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import minitrain as mt
from minitrain.data import Batch
from minitrain.loss import accumulate_gradients, loss_share
from minitrain.measure.formulas import activation_bytes
from minitrain.measure.plots import COLOURS, plot_memory, use_book_style

use_book_style()  # the colours and sizes of the book's figures
_ = torch.manual_seed(0)

# %% [markdown]
# ## What a tensor costs
#
# PyTorch's usual number is a 32-bit float, or *fp32*. It takes 4 bytes. So six of them take 24, which
# `nbytes` tells us.
#
# **Predict.** We make a table of six numbers, and take its transpose and its first row. How many
# bytes do the three take together?
#
# <details><summary>Show the answer</summary>
#
# Their `nbytes` add up to 60, but they take only 24. The cell changes one number, and all three
# change.
#
# </details>

# %%
table = torch.zeros(2, 3)
three = {"table": table, "transpose": table.T, "first row": table[0]}
table[0, 0] = 7
for name, tensor in three.items():
    print(f"{name:10} nbytes {tensor.nbytes}  {tensor.tolist()}")

# %% [markdown]
# A tensor is two things. Its *storage* is a flat run of bytes. Its header says how to read them, as a
# table of 2 by 3, for example. A transpose or a slice is a *view*: a new header on the old storage.
#
# `untyped_storage()` returns a tensor's storage. Views give the very same object.

# %%
for name, tensor in {**three, "a clone": table[0].clone()}.items():
    storage = tensor.untyped_storage()
    is_shared = storage is table.untyped_storage()
    print(f"{name:10} storage of {storage.nbytes()} bytes, the table's own: {is_shared}")

# %% [markdown]
# Notice that the first row holds on to all 24 bytes. A storage lives as long as any view of it does.
#
# **Your turn.** Return the bytes that a list of tensors really keeps in memory. Storages can be put
# in a Python `set`.


# %%
def bytes_held(tensors):
    raise NotImplementedError


with mt.your_turn() as expect:
    a, b = torch.zeros(10, 10), torch.zeros(10, 10)
    expect(bytes_held([a, b]), 800, "the bytes of two tables of 100 numbers")
    expect(bytes_held([a, a.T, a[3]]), 400, "the bytes of one table and two views of it")
    expect(bytes_held([a[3]]), 400, "the bytes that one row of a table keeps alive")

# %% [markdown]
# <details class="solution"><summary>Show the answer</summary>
#
# ```python
# def bytes_held(tensors):
#     distinct = {tensor.untyped_storage() for tensor in tensors}
#     return sum(storage.nbytes() for storage in distinct)
# ```
#
# </details>
#
# We will need that all the time, in two halves. Our tensors will often sit in nested lists, tuples
# and dicts. PyTorch's `tree_leaves` takes such a nest, and returns a flat list of what is in it.


# %%
def storages(nest):
    """Return the set of storages behind all the tensors in some lists, tuples and dicts."""
    return {x.untyped_storage() for x in tree_leaves(nest) if isinstance(x, torch.Tensor)}


def size_of(some_storages):
    return sum(storage.nbytes() for storage in some_storages)


size_of(storages([three, "not a tensor", (5, table)]))

# %% [markdown]
# ## Sixteen bytes per parameter
#
# Now for a real model. `mt.GPT` is the transformer of notebook 1, and `mt.AdamW` is its optimizer. We
# call this size of it *deep*: 12 blocks, with 256 numbers for each token, on sequences of 256 tokens.
#
# Memory does not depend on what the text says, so our batches are random tokens. A `Batch` holds the
# inputs and their right answers. `accumulate_gradients(model, batch, n)` runs forward and backward
# on it, n sequences at a time.
#
# We count what the model and the optimizer hold, at three moments. A MB is a million bytes.

# %%
DEEP = mt.GPTConfig(layers=12, width=256, heads=4, context=256)


def random_batch(sequences, length):
    inputs, targets = torch.randint(256, (2, sequences, length))
    return Batch(inputs, targets)


deep = mt.GPT(DEEP)
deep_optimizer = mt.AdamW(deep.parameters())


def count_state(moment):
    weights = list(deep.parameters())
    gradients = [weight.grad for weight in weights]
    averages = list(deep_optimizer.state.values())
    size = size_of(storages([weights, gradients, averages]))
    print(f"{moment:15}{size / 1e6:4.0f} MB, or {size / DEEP.parameter_count:2.0f} bytes each")


print(f"{DEEP.parameter_count:,} parameters")
count_state("at the start")
accumulate_gradients(deep, random_batch(1, DEEP.context), 1)
count_state("after backward")
deep_optimizer.step()
count_state("after the step")
deep_optimizer.zero_grad()

# %% [markdown]
# Each parameter takes 4 bytes. Backward gives it a gradient, which is 4 more. AdamW's first step
# gives it two running averages, which are 8 more. These **16 bytes per parameter** are called the
# *training state*. They do not depend on the batch.
#
# That explains 154 MB. The rest is in tensors to which we have no variable.
#
# ## What backward needs
#
# ### Step 1: look at the graph
#
# Take a weight w of 2, an input x of 3, and the loss (wx)². While forward computes that, PyTorch's
# *autograd* records each operation as a *node* of a graph. A tensor's `grad_fn` is the node that made
# it. Each node's `next_functions` lead on to the nodes that made its inputs.


# %% name="graph"
def compute():
    w = torch.tensor(2.0, requires_grad=True)
    x = torch.tensor(3.0)
    y = w * x
    return w, y.square()


def walk_the_graph():
    _, loss = compute()
    node = loss.grad_fn
    while node:
        print(node.name())
        node = node.next_functions[0][0] if node.next_functions else None  # its first input's


walk_the_graph()

# %% [markdown]
# Backward visits those three in that order. Let us do its work by hand:
#
# 1. The square's node. The derivative of y² is 2y. **It needs y**, which is 6, and passes on 12.
# 2. The product's node. The derivative of wx by w is x. **It needs x**, which is 3, and passes on 36.
# 3. The last node adds 36 to `w.grad`.
#
# We can check that with a *hook*: a function of ours that PyTorch calls at a set moment. A tensor's
# hook is called when its gradient is ready.


# %%
def hook_a_gradient():
    w, loss = compute()
    w.register_hook(lambda gradient: print("gradient", gradient.item()))
    loss.backward()


hook_a_gradient()

# %% [markdown]
# ### Step 2: watch it save
#
# But `compute` had returned before backward began, and its variables `x` and `y` were gone. So the
# nodes must have kept them. Those *saved tensors* are the memory that we are looking for.
#
# There is a pair of hooks for them. Inside `with saved_tensors_hooks(pack, unpack)`, autograd calls
# `pack` on each tensor that it saves, and keeps whatever that returns. When backward needs the tensor,
# it calls `unpack` on what was kept.
#
# Our `pack` returns `tensor.detach()`, a view with no `grad_fn`. Otherwise a node that saves its own
# result would point to itself, and might never be freed.


# %% name="saved"
def watch_saved_tensors():
    def pack(tensor):
        print("saved", tensor.item())
        return tensor.detach()

    def unpack(tensor):
        print("needed", tensor.item())
        return tensor

    with saved_tensors_hooks(pack, unpack):
        _, loss = compute()
    loss.backward()


watch_saved_tensors()

# %% [markdown]
# There are x and y. The first to be saved is the last to be needed. So at the end of forward, all of
# them are in memory at once.
#
# **Your turn.** Run `function(x)`, and return how many bytes it saves for backward. You may use
# `storages` and `size_of`. No backward is needed.


# %%
def bytes_saved(function, x):
    raise NotImplementedError


with mt.your_turn() as expect:
    x = torch.ones(100, requires_grad=True)  # 400 bytes
    expect(bytes_saved(lambda x: x.sin(), x), 400, "the bytes that sin(x) saves")
    expect(bytes_saved(lambda x: x + 1, x), 0, "the bytes that x + 1 saves")
    expect(bytes_saved(lambda x: x.sin().sin(), x), 800, "the bytes that sin(sin(x)) saves")
    expect(bytes_saved(lambda x: x * x, x), 400, "the bytes that x * x saves, which is x twice")

# %% [markdown]
# <details class="solution"><summary>Show the answer</summary>
#
# ```python
# def bytes_saved(function, x):
#     saved = []
#
#     def pack(tensor):
#         saved.append(tensor)
#         return tensor.detach()
#
#     with saved_tensors_hooks(pack, lambda tensor: tensor):
#         function(x)
#     return size_of(storages(saved))
# ```
#
# </details>
#
# ### Step 3: leave out the weights
#
# A linear layer saves two tensors. It needs its input, to work out its weight's gradient. And it
# needs its weight, to work out its input's gradient.
#
# But the weight is in memory anyway, and we have counted it already. So we take the model's own
# storages away. The saved tensors that remain are called *activations*.


# %%
def activations_of(model, forward):
    """Call `forward`, and return the storages that it saves, apart from the model's weights."""
    saved = set()

    def pack(tensor):
        saved.add(tensor.untyped_storage())
        return tensor.detach()

    with saved_tensors_hooks(pack, lambda tensor: tensor):
        forward()
    return saved - storages(list(model.parameters()))


linear = torch.nn.Linear(10, 1000)
for rows in (1, 2, 50):
    x = torch.ones(rows, 10, requires_grad=True)
    size = size_of(activations_of(linear, lambda x=x: linear(x)))
    print(f"an input of {rows:2} by 10: {size:4} bytes")

# %% [markdown]
# Unlike the training state, activations grow with the batch.
#
# ### What does a block save?
#
# A transformer block has a norm and attention, and then another norm and an MLP. Attention starts
# with a linear layer, `qkv`, whose result is three times as wide as its input. It ends with another,
# `out`. The MLP is a linear layer `up`, to four times the width, then the GELU function, and a linear
# layer `down`.
#
# We want to know which of those saves what. Modules have hooks too: one runs before a module's
# forward, and one after. With them we keep a list of the layers that are running.
#
# **Predict.** Take the block's input as the unit. How many such units does the block save?
#
# <details><summary>Show the answer</summary>
#
# Sixteen. Half of them are in the wide middle of the MLP.
#
# </details>


# %% tags=["solution"] alt="Bars of what each part of a block saves, in block inputs. Attention, GELU and mlp.down save four each, and the two norms, attention.qkv and mlp.up one each."
def saved_by_each_layer(block, x):
    running, first_saver = [], {}

    def leave(*_):
        running.pop()

    for name, layer in block.named_modules():
        layer.register_forward_pre_hook(lambda *_, name=name: running.append(name))
        layer.register_forward_hook(leave)

    def pack(tensor):
        first_saver.setdefault(tensor.untyped_storage(), running[-1])  # the innermost layer
        return tensor.detach()

    with saved_tensors_hooks(pack, lambda tensor: tensor):
        block(x)

    sizes, weights = {}, storages(list(block.parameters()))
    for storage, name in first_saver.items():
        if storage not in weights:
            sizes[name] = sizes.get(name, 0) + storage.nbytes()
    return sizes


block = mt.GPT(replace(DEEP, layers=1)).blocks[0]  # `replace` copies a config, with changes
x = torch.randn(4, DEEP.context, DEEP.width, requires_grad=True)
units = {name: size / x.nbytes for name, size in saved_by_each_layer(block, x).items()}

names = ["GELU" if name == "mlp" else name for name in units]  # all that the MLP does by itself
bars = plt.barh(names, units.values(), color=COLOURS["activations"])
plt.bar_label(bars, fmt="%.2f", padding=3)
plt.gca().invert_yaxis()
plt.xlabel("saved for backward (block inputs)")
plt.ylabel("saved by")
plt.show()

assert 16 < sum(units.values()) < 16.1, (
    "a block should save just over 16 times its input, but unfused attention, dropout "
    "or very narrow heads in DEEP add to that"
)

# %% [markdown]
# Each layer saves its input. Those of GELU and `mlp.down` are four times as wide as the others.
# Attention saves the three units that `qkv` made, and its own result. That result is also the input
# of `attention.out`, which therefore costs nothing more, and has no bar.
#
# So a block saves 16 × width numbers for each token. In fp32 that is **64 × width bytes for each
# token and each block**.
#
# **Your turn.** Put the two rules together. How many whole sequences fit in `memory` bytes, beside
# the training state? A config has `parameter_count`, `layers`, `width`, and `context`, which is the
# number of tokens in a sequence. If not even the state fits, return 0.


# %%
def sequences_that_fit(config, memory):
    raise NotImplementedError


with mt.your_turn() as expect:
    twelve_blocks = mt.GPTConfig(layers=12, width=256, context=256)
    expect(sequences_that_fit(twelve_blocks, 400e6), 4, "the sequences of deep in 400 MB")
    gpt2 = mt.GPTConfig(vocab_size=50_257, layers=12, width=768, context=1024)
    expect(sequences_that_fit(gpt2, 8e9), 9, "the sequences of GPT-2 in 8 GB")
    expect(sequences_that_fit(gpt2, 1e9), 0, "the sequences of GPT-2 in 1 GB")

# %% [markdown]
# <details class="solution"><summary>Show the answer</summary>
#
# ```python
# def sequences_that_fit(config, memory):
#     state = 16 * config.parameter_count
#     one_sequence = 64 * config.width * config.context * config.layers
#     return max(0, int((memory - state) // one_sequence))
# ```
#
# This leaves out the loss, which for GPT-2's large vocabulary costs much too. The chapter's first
# exercise adds it.
#
# </details>
#
# ## A memory meter
#
# So far we have counted what we knew to look for. A meter should see every tensor, and tell us the
# *peak*: the most memory that is in use at one time. The peak decides whether a run fits.
#
# ### Step 1: see every operation
#
# Underneath modules and autograd, all of PyTorch's work is a stream of basic operations. A *dispatch
# mode* steps into that stream. It is a class with one method, `__torch_dispatch__`. Inside a `with`
# block, PyTorch calls that method in place of each operation.
#
# The method gets the operation as `op`, and its arguments as `args` and `kwargs`. We never need
# `types`. It has to run the operation, and return the result. The mode is off while the method runs,
# so it does not end up calling itself.


# %% name="operations"
class Log(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        print(op, "->", result.item())
        return result


x = torch.tensor(0.0, requires_grad=True)
with Log():
    torch.autograd.grad(x.sin(), x)  # like backward, but it returns the gradient

# %% [markdown]
# We wrote only the sine. The other three are backward: it starts from a gradient of 1, and multiplies
# that by the cosine. So a mode sees backward too. `aten` is the name of PyTorch's library of basic
# operations.
#
# **Your turn.** Write a mode that counts matrix products. Their operation is
# `torch.ops.aten.mm.default`. How many do you expect backward to make, for each one in forward?


# %%
class CountProducts(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        raise NotImplementedError


with mt.your_turn() as expect:
    a, b = torch.ones(2, 2, requires_grad=True), torch.ones(2, 2, requires_grad=True)
    with CountProducts() as in_forward:
        loss = (a @ b).sum(dtype=torch.float64)
    with CountProducts() as in_backward:
        loss.backward()
    expect([in_forward.count, in_backward.count], [1, 2], "the products in forward and backward")
    expect(loss.dtype, torch.float64, "the type that sum was asked for, by a keyword")

# %% [markdown]
# <details class="solution"><summary>Show the answer</summary>
#
# ```python
# class CountProducts(TorchDispatchMode):
#     count = 0
#
#     def __torch_dispatch__(self, op, types, args=(), kwargs=None):
#         if op is torch.ops.aten.mm.default:
#             self.count += 1
#         return op(*args, **(kwargs or {}))
# ```
#
# Backward makes two, one for each input's gradient. So it takes about twice as long as forward.
#
# </details>
#
# ### Step 2: add up the results
#
# Every new tensor is the result of some operation. So here is a first meter.
#
# **Predict.** `work` makes 100 numbers, transposes them, adds 1 in place, and drops them. Then it
# makes another 100. What is its true peak, and what does this meter say?
#
# <details><summary>Show the answer</summary>
#
# The peak is 400 bytes. The meter sees four results of that size, and says 1,600.
#
# </details>


# %%
class AddUpResults(TorchDispatchMode):
    """Add up the size of every result. It counts too much, in two different ways."""

    total = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        for part in tree_leaves(result):  # some operations return several tensors
            if isinstance(part, torch.Tensor):
                self.total += part.nbytes
        return result


def work():
    torch.ones(100).t().add_(1)
    torch.ones(100)


with AddUpResults() as meter:
    work()
print(meter.total, "bytes")

# %% [markdown]
# ### Step 3: count only new storages
#
# The transpose is a view, and `add_` returns the very tensor that it was given. Neither takes any
# memory. We can tell, because the storage of their result is also that of an argument. So we take the
# set of the arguments' storages away from the set of the results'.


# %%
class AddUpStorages(TorchDispatchMode):
    total = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        self.total += size_of(storages(result) - storages([args, kwargs]))
        return result


with AddUpStorages() as meter:
    work()
print(meter.total, "bytes")

# %% [markdown]
# ### Step 4: subtract what is freed
#
# That is still twice the truth. The first 400 bytes were freed before the second were made.
#
# Freeing is no operation, so the mode does not see it. Python frees an object when the last reference
# to it goes. But we can ask to be told: `weakref.finalize(thing, function, *arguments)` calls the
# function when the thing is freed. It holds only a *weak* reference to the thing, which is one that
# does not keep it alive.

# %%
whole = torch.ones(100)
part = whole[:10]
weakref.finalize(whole.untyped_storage(), print, "  the storage is freed")

print("deleting the tensor")
del whole
print("deleting its view")
del part

# %% [markdown]
# **Your turn.** Append the size of a tensor's storage to the list `changes`. When that storage is
# freed, append minus its size. Take care that you do not keep it alive yourself.


# %%
def track(tensor, changes):
    raise NotImplementedError


with mt.your_turn() as expect:
    changes, whole = [], torch.ones(100)
    part = whole.detach()[:10]
    track(whole, changes)
    del whole
    expect(changes, [400], "the changes while a view is still alive")
    del part
    expect(changes, [400, -400], "the changes once the view is gone too")

# %% [markdown]
# <details class="solution"><summary>Show the answer</summary>
#
# ```python
# def track(tensor, changes):
#     storage = tensor.untyped_storage()
#     changes.append(storage.nbytes())
#     weakref.finalize(storage, changes.append, -storage.nbytes())
# ```
#
# A `lambda` that mentions `storage` or `tensor` would keep it alive for ever. So we work out the size
# now, and pass only the number.
#
# </details>
#
# ### The meter, whole
#
# `level` is the bytes that are alive, of those that were made inside the `with` block. We note it
# after every operation.


# %% tags=["solution"]
class Meter(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.level = 0
        self.levels = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        for storage in storages(result) - storages([args, kwargs]):
            self.level += storage.nbytes()
            weakref.finalize(storage, self.subtract, storage.nbytes())
        self.levels.append(self.level)
        return result

    def subtract(self, size):
        self.level -= size


with Meter() as meter:
    work()
print("after each operation:", meter.levels, "and at the end:", meter.level)

assert max(meter.levels) == 400, "there are never more than 100 numbers alive"

# %% [markdown]
# Let us try it on saved tensors. Under `torch.no_grad()`, autograd records no graph.
#
# **Predict.** `x` takes 1 MB, and we apply one function to it 20 times over. What is the peak if the
# function is `sin`? If it is `x + 1`? If it is `sin` again, under `torch.no_grad()`?
#
# <details><summary>Show the answer</summary>
#
# 20 MB, 2 MB and 2 MB. The derivative of `sin(x)` is `cos(x)`, so every input has to wait for
# backward. The derivative of `x + 1` needs nothing. There, only one input and one result are alive at
# a time.
#
# </details>

# %% alt="Memory over 20 operations. With sin it climbs by 1 MB each time, to 20 MB, while x + 1 and sin under no_grad stay at 2 MB."
DEPTH = 20
x = torch.randn(250_000, requires_grad=True)
peaks = {}
for name, function, with_graph, style in [
    ("sin", torch.sin, True, "-"),
    ("x + 1", lambda x: x + 1, True, "-"),
    ("sin, no_grad", torch.sin, False, "o"),
]:
    with Meter() as meter, torch.set_grad_enabled(with_graph):
        y = x
        for _ in range(DEPTH):
            y = function(y)
    peaks[name] = max(meter.levels) / 1e6
    plt.plot(range(1, DEPTH + 1), [level / 1e6 for level in meter.levels], style, lw=2, label=name)
plt.xticks(range(0, DEPTH + 1, 5))
plt.xlabel("time (operations)")
plt.ylabel("memory (MB)")
plt.legend()
plt.show()

assert peaks == {"sin": DEPTH, "x + 1": 2, "sin, no_grad": 2}, (
    "sin should hold 1 MB for each layer, and the other two just 2 MB, which "
    "takes a DEPTH of at least 2"
)

# %% [markdown]
# ## One training step
#
# Now we measure a step of *deep*, on four sequences. Its weights and AdamW's averages exist already,
# so our meter shows only what comes on top of them.
#
# **Predict.** What shape does the curve have? And how high does it go, by the rule of 64 bytes?
#
# <details><summary>Show the answer</summary>
#
# It climbs through forward, and falls through backward. The rule gives 64 × 256 bytes, times 1,024
# tokens, times 12 blocks, which is 201 MB.
#
# </details>


# %% alt="Memory above the starting level through one step. It climbs to 208 MB, falls to the 38 MB of the gradients, stays there while AdamW works, and ends at zero."
def train_step(micro_batch=4):
    accumulate_gradients(deep, random_batch(4, DEEP.context), micro_batch)
    deep_optimizer.step()
    deep_optimizer.zero_grad()


with Meter() as step_meter:
    train_step()

plt.plot([level / 1e6 for level in [*step_meter.levels, step_meter.level]])
plt.xlabel("time (operations)")
plt.ylabel("memory above the start (MB)")
plt.show()

by_the_rule = 64 * DEEP.width * 4 * DEEP.context * DEEP.layers
print(f"peak {max(step_meter.levels) / 1e6:.0f} MB, and by the rule {by_the_rule / 1e6:.0f} MB")

# %% [markdown]
# Backward frees each saved tensor once it has used it. What it leaves behind is the gradients, until
# `zero_grad` frees those too. The long flat stretch is AdamW. It has many small operations, and our
# clock counts operations.
#
# ### Beside PyTorch's profiler
#
# Can our meter be trusted? All tensor memory is handed out by PyTorch's *allocator*. Its profiler
# hears from the allocator directly, of every request and every return. We add up those events in the
# order in which they happened, and take the highest total.
#
# We also run the package's meter, `mt.measure_memory`, which later notebooks use.

# %% name="three_peaks"
with torch.profiler.profile(
    activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True, acc_events=True
) as profile:
    train_step()
events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
events.sort(key=lambda event: event.start_ns())
profiled = max(itertools.accumulate(event.nbytes() for event in events))  # a return is negative

with mt.measure_memory() as memory:
    train_step()

print(f"the notebook's Meter {max(step_meter.levels):,} bytes")
print(f"mt.measure_memory    {memory.peak:,} bytes")
print(f"PyTorch's profiler   {profiled:,} bytes")

for peak in (max(step_meter.levels), memory.peak):
    assert abs(peak / profiled - 1) < 0.05, "a meter must agree with the profiler to within 5%"

# %% [markdown]
# ### The same step, in colour
#
# The package's meter works as ours does, and adds two things. It also counts the older tensors that
# the step uses. And it sorts all memory into five kinds. You know four of them. The fifth,
# *temporaries*, is all the rest, such as the gradients that pass from one layer to the next.
#
# `memory.at_peak` is the moment of the peak, and `memory.most(kind)` is the most that one kind ever
# held. `plot_memory` draws the picture to which this book keeps coming back.

# %% figure="step" alt="Memory through one step of the deep model: a flat base of parameters and optimizer state, a tall triangle of activations that peaks at 324 MB, and gradients that grow during backward."
plot_memory(plt.gca(), memory)
plt.show()

for kind, size in memory.at_peak.by_kind.items():
    print(f"{kind:>16} {size / 1e6:6.1f} MB at the peak, {memory.most(kind) / 1e6:6.1f} at most")
print(f"{'total':>16} {memory.at_peak.total / 1e6:6.1f} MB")

assert memory.at_peak.in_backward and memory.at_peak.by_kind["gradients"] < 5e6, (
    "the peak should come early in backward with under 5 MB of gradients, but a wider "
    "or shorter-context DEEP can change that"
)
assert memory.at_peak.by_kind["activations"] > 5 * memory.most("parameters"), (
    "activations are no longer five times the weights: they grow with the context and the "
    "width, and the weights with the width squared"
)

# %% [markdown]
# That is where the memory goes. The peak comes just after backward begins. The activations are then
# five times the weights, and there is hardly a gradient yet.
#
# ## Three experiments
#
# ### What does gradient accumulation buy?
#
# **Predict.** We run the same four sequences one at a time, as *micro-batches*, and let their
# gradients add up. Does the peak fall to a quarter?
#
# <details><summary>Show the answer</summary>
#
# It falls by little more than a third. The activations do shrink to a quarter. But the training state
# does not shrink at all. And from the second micro-batch on, the gradients are there at the peak too.
#
# </details>

# %% alt="Memory through a step with micro-batches of four and of one. One tall triangle of activations becomes four small ones, and the peak falls from 324 MB to 207."
MICRO_BATCH = 1
with mt.measure_memory() as accumulated:
    train_step(MICRO_BATCH)

_, (left, right) = plt.subplots(1, 2, figsize=(9, 3.2), sharey=True, width_ratios=[2, 3])
for axes, run, size in [(left, memory, 4), (right, accumulated, MICRO_BATCH)]:
    plot_memory(axes, run, legend=axes is right)
    axes.set_title(f"micro-batch {size}: peak {run.at_peak.total / 1e6:.0f} MB")
plt.show()

assert 0.6 < accumulated.at_peak.total / memory.at_peak.total < 0.7, (
    "the peak no longer falls by about a third: the saving depends on MICRO_BATCH, and "
    "on the activations' share of the peak"
)

# %% [markdown]
# ### What does a longer context cost?
#
# Attention gives each token a weight for every token of its sequence. Written by hand, as in notebook
# 1, it saves all those weights for backward. PyTorch's *fused* attention, which our model has used so
# far, works them out again in backward instead. We try both, and also the fused one with *dropout*,
# which zeroes some weights at random.
#
# The dots are counted by our `activations_of`. The lines come from `activation_bytes`, which is the
# rule of 64 bytes with all the smaller terms added. `loss_share` runs forward, as far as the loss.
#
# **Predict.** We hold the batch at 1,024 tokens, and trade many short sequences for a few long ones.
# Do the activations grow?
#
# <details><summary>Show the answer</summary>
#
# Not with fused attention: a token costs the same, however long its sequence is. By hand they do.
# And on a CPU, dropout quietly turns the fused version off, and saves three tensors of weights.
#
# </details>

# %% alt="Activation memory against context, with the counted dots on the formula's lines. Fused attention stays at 37 MB, attention by hand rises to about 73, and fused attention with dropout to about 147."
TOKENS = 1024
contexts = [64, 128, 256, 512, 1024]


def count_activations(config):
    model, batch = mt.GPT(config), random_batch(TOKENS // config.context, config.context)
    return size_of(activations_of(model, lambda: loss_share(model, batch, TOKENS)))


counted, worst = {}, 0.0
for name, change in [
    ("fused attention", {}),
    ("attention by hand", {"fused_attention": False}),
    ("fused, with dropout on a CPU", {"dropout": 0.1}),
]:
    configs = [replace(DEEP, layers=2, context=context, **change) for context in contexts]
    counted[name] = torch.tensor([count_activations(config) for config in configs])
    formula = torch.tensor([activation_bytes(c, TOKENS // c.context) for c in configs])
    worst = max(worst, (formula / counted[name] - 1).abs().max())
    [line] = plt.plot(contexts, formula / 1e6, label=name)
    plt.plot(contexts, counted[name] / 1e6, "o", color=line.get_color())
plt.gca().set(xlabel="context (tokens)", ylabel="activations of 2 blocks (MB)", ylim=(0, None))
plt.legend()
plt.show()

print(f"the formula's largest error is {worst:.2%}")
fused, by_hand, _ = counted.values()
assert worst < 0.02 and fused[-1] < 1.01 * fused[0], (
    "the formula must match, and fused attention cost the same at every context, "
    "provided that TOKENS is a multiple of 1,024"
)
assert by_hand[-1] > 1.8 * by_hand[0], (
    "attention by hand should nearly double the memory at the longest context, but its "
    "share depends on DEEP's heads and width"
)

# %% [markdown]
# ### A leak of your own
#
# **Predict.** A loop evaluates a small model, and adds up its losses with `total += loss`. It forgets
# `torch.no_grad()`. Each loss is four bytes. What does the loop cost?
#
# <details><summary>Show the answer</summary>
#
# All the activations of all the batches. Each loss holds the graph that made it, and the graph holds
# its saved tensors. Training loops seldom show this leak, because backward frees those as it goes.
#
# </details>

# %% alt="Memory through six batches of evaluation. Without no_grad it climbs steadily to 162 MB, and with it memory stays at about 4 MB."
BATCHES = 6
model, batch = mt.GPT(mt.GPTConfig()), random_batch(12, 64)
peaks = []
for name, with_graph in [("without no_grad", True), ("with no_grad", False)]:
    with Meter() as meter, torch.set_grad_enabled(with_graph):
        total = 0
        for _ in range(BATCHES):
            total += loss_share(model, batch, batch.tokens)
    peaks.append(max(meter.levels))
    plt.plot([level / 1e6 for level in meter.levels], label=f"{name}: {peaks[-1] / 1e6:.0f} MB")
plt.xlabel("time (operations)")
plt.ylabel("memory above the start (MB)")
plt.legend()
plt.show()

assert peaks[0] > BATCHES * activation_bytes(model.config, 12) * 0.98 > 20 * peaks[1], (
    "the leak should hold every batch's activations, and it takes several BATCHES to "
    "reach 20 times the memory under no_grad"
)

# %% [markdown]
# Training memory has two large parts: 16 bytes for each parameter, and the activations. The rest of
# this book shrinks one or the other. [Notebook 3](03_half_precision.ipynb) starts with the
# activations, by giving each number two bytes in place of four.
