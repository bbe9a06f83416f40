# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # 15. The step inside backward, and offload
#
# To train one weight with Adam, we keep four numbers: the weight, its gradient, and two running
# averages called *moments*. Together they are the *training state*. In fp32 that is 16 bytes for each
# parameter, or 27 GB for a model with 1.7 billion.
#
# In this notebook you first get rid of the gradients. Then you move everything else into a file, which
# is called *offload*. Neither changes one bit of what the model learns.
# [Chapter 15](../chapters/15_offload/README.md) goes on to the costs and the pitfalls.
#
# Run the cells in order. At **Predict**, guess before you run. At **Your turn**, fill in a blank and
# run its cell, which checks your code. You may skip those: all the other cells run the book's code.
# Names in capitals are knobs to turn. An `assert` states what the text claims, so a knob may trip it.

# %%
import math
import os
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile
from typing import Any

import matplotlib.pyplot as plt
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

import minitrain as mt
from minitrain.data import Batch
from minitrain.loss import accumulate_gradients, loss_share
from minitrain.measure.plots import plot_memory, use_book_style

use_book_style()  # the colours and sizes of the book's figures
FOLDER = "."  # where the files go. They take up to 200 MB while the notebook runs.

# %% [markdown]
# ## Gradients that lie idle
#
# Here is a model of three layers, each of which multiplies by one weight.
#
# A *hook* is a function that we ask PyTorch to call when something happens. One that is given to
# `register_post_accumulate_grad_hook` is called during backward, as soon as that parameter's `.grad` is
# complete. Ours prints all three gradients.


# %%
def three_weights():
    return [nn.Parameter(torch.tensor(value)) for value in (2.0, 3.0, 4.0)]


def loss_of(weights):
    first, second, third = weights
    return third * (second * (first * 1.0))


def report(weights, number, _parameter):
    print(f"weight {number} has its gradient:", [weight.grad for weight in weights])


weights = three_weights()
for number, weight in enumerate(weights):
    weight.register_post_accumulate_grad_hook(partial(report, weights, number))
loss_of(weights).backward()

# %% [markdown]
# The last layer's gradient comes first. Then it lies idle until backward has ended, and so they all
# pile up. But an optimizer's step for one weight needs only that weight's own gradient.
#
# ## Step 1: step in the hook
#
# So let us step each weight in its hook, and free its gradient at once. We give each weight an
# optimizer of its own. For small examples we use SGD at a rate of 1, which just subtracts the gradient.
#
# **Predict.** The last weight changes while backward is still running. Does that spoil the gradients of
# the other two?
#
# <details><summary>Show the answer</summary>
#
# No. A layer's backward makes two gradients together: its weight's, and the one that it passes on to
# the layer before. So by the time the hook is called, backward has finished with that weight.
#
# </details>


# %%
def step_in_hooks(parameters, make_optimizer):
    """Give each parameter an optimizer of its own, which steps when the gradient arrives."""

    def step(optimizer, _parameter):
        optimizer.step()
        optimizer.zero_grad()

    for parameter in parameters:
        parameter.register_post_accumulate_grad_hook(partial(step, make_optimizer([parameter])))


def sgd(parameters):
    return torch.optim.SGD(parameters, lr=1.0)


weights = three_weights()
loss_of(weights).backward()
sgd(weights).step()
print("a plain step:", [weight.item() for weight in weights])

weights = three_weights()
step_in_hooks(weights, sgd)
loss_of(weights).backward()
print("in the hooks:", [weight.item() for weight in weights])
print("gradients left:", [weight.grad for weight in weights])

# %% [markdown]
# The weights are the same, and no gradient was kept. But real training loops do more between `backward`
# and `step`. Here are three such loops. Each should take a weight from 1 to 0.
#
# - *Clipping* shrinks the gradients if their *norm*, their length as one vector, is above a limit.
# - *Accumulation* runs backward on several parts of a batch, the *micro-batches*, and adds up their
#   gradients before it steps.
# - A *loss scale* multiplies the loss by a large number, and later divides the gradients by it.
#
# **Predict.** Which of the three still work with our hooks? Which raise an error?
#
# <details><summary>Show the answer</summary>
#
# None works, and none raises an error. The hook has stepped before the gradient is clipped or divided.
# With accumulation, it takes a step for each micro-batch.
#
# </details>


# %% name="three_loops"
def clipping(weight, optimizer):
    (5 * weight).backward()
    mt.clip_grad_norm_(weight, 1.0)
    optimizer.step()


def accumulation(weight, optimizer):
    for _ in range(2):
        (weight**2 / 4).backward()
    optimizer.step()


def loss_scale(weight, optimizer):
    (65536 * weight).backward()
    if weight.grad is not None:
        weight.grad /= 65536
    optimizer.step()


def weight_after(loop, in_hooks):
    """Start from 1, and take one step of SGD at a rate of 1."""
    weight = nn.Parameter(torch.ones(()))
    if in_hooks:
        step_in_hooks([weight], sgd)
    loop(weight, sgd([weight]))
    return weight.item()


print(f"{'the weight after':<18}{'a plain step':>12}{'the hook':>12}")
for loop in clipping, accumulation, loss_scale:
    plain, hooked = weight_after(loop, in_hooks=False), weight_after(loop, in_hooks=True)
    print(f"{loop.__name__.replace('_', ' '):<18}{plain:12,.2f}{hooked:12,.2f}")

# %% [markdown]
# Clipping cannot be mended. It needs the norm of all the gradients before the first step, and our whole
# purpose is never to have them all. What we can mend is that the hooks lie in wait, unseen.
#
# ## Step 2: one call for backward and the step
#
# We will write one function that does the work of `backward`, `step` and `zero_grad`. Its hooks last
# only for that call, and it is plain to see that nothing can go in between.
#
# It should also use the one ordinary optimizer, so that setting its rate or saving its state works as
# ever. An optimizer finds its parameters in `param_groups`. That is a list of dictionaries, each with
# some `"params"` and their settings. To step just one parameter, we swap in another list for a moment.


# %% tags=["solution"] same_as="minitrain/offload/step_in_backward.py"
def step_only(
    parameter: Tensor, group: dict[str, Any], optimizer: Optimizer, step: Callable[[], Any]
) -> None:
    """Call `step` while the optimizer knows just this parameter, with the settings of `group`."""
    groups, optimizer.param_groups = optimizer.param_groups, [group | {"params": [parameter]}]
    try:
        step()
    finally:
        optimizer.param_groups = groups


weights = three_weights()
optimizer = sgd(weights)
loss_of(weights).backward()
step_only(weights[1], optimizer.param_groups[0], optimizer, optimizer.step)
print("only the middle one has moved:", [weight.item() for weight in weights])

# %% [markdown]
# **Your turn.** Write that function. Give every parameter of every group a hook, which steps it
# with `step_only` and sets its `.grad` to `None`. Run backward. Then take the hooks off again:
# registering one returns a *handle*, which has a method `remove()`.


# %%
def my_step_in_backward(loss, optimizer):
    raise NotImplementedError


with mt.your_turn() as expect:
    weights, alive = three_weights(), []
    groups = [{"params": weights[:2], "lr": 1.0}, {"params": weights[2:], "lr": 0.5}]
    weights[0].register_hook(lambda _: alive.append(sum(w.grad is not None for w in weights)))
    my_step_in_backward(loss_of(weights), torch.optim.SGD(groups))
    expect(weights, [-10, -5, 1], "the weights, after a step at the rates 1, 1 and 0.5")
    expect(alive, [0], "the number of gradients that are alive when the last one arrives")
    loss_of(weights).backward()
    expect(weights, [-10, -5, 1], "the weights, after an ordinary backward later on")

# %% [markdown]
# <details class="solution"><summary>Show the answer</summary>
#
# ```python
# def my_step_in_backward(loss, optimizer):
#     def step(group, parameter):
#         step_only(parameter, group, optimizer, optimizer.step)
#         parameter.grad = None
#
#     handles = []
#     for group in optimizer.param_groups:
#         for parameter in group["params"]:
#             handles.append(parameter.register_post_accumulate_grad_hook(partial(step, group)))
#     loss.backward()
#     for handle in handles:
#         handle.remove()
# ```
#
# `partial` ties each hook to its own group. A `lambda` in the loop would see only the last one.
#
# </details>
#
# Here is the book's. It also passes over frozen parameters, which can take no hook. And it removes its
# hooks even if backward raises an error.


# %% tags=["solution"]
def step_in_backward(loss, optimizer):
    """Do the work of `loss.backward()`, `optimizer.step()` and `optimizer.zero_grad()`."""

    def step(group, parameter):
        step_only(parameter, group, optimizer, optimizer.step)
        parameter.grad = None

    handles = []
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            if parameter.requires_grad:
                hook = partial(step, group)
                handles.append(parameter.register_post_accumulate_grad_hook(hook))
    try:
        loss.backward()
    finally:
        for handle in handles:
            handle.remove()


weights = three_weights()
step_in_backward(loss_of(weights), sgd(weights))
print([weight.item() for weight in weights])

# %% [markdown]
# That takes us from 16 bytes per parameter to 12.
#
# ## Step 3: a block in a file
#
# The other 12 bytes must be kept from one step to the next. But they need not be kept in memory. A
# model is a chain of *blocks*, groups of layers, and only one of them computes at a time. The others
# could wait on the disk.
#
# As a first attempt, we save a block to a file, along with its optimizer. To run it, we subclass
# `torch.autograd.Function`, which lets us write both halves of an operation ourselves:
#
# - `forward` loads the block, and runs it. Autograd records nothing in there, so the block is freed
#   afterwards. We keep only its input, on the object `ctx`.
# - `backward` is handed the gradient of the output. It loads the block again, and runs it again,
#   this time with autograd recording. That is chapter 6's *recomputation*. Then it runs the block's
#   backward, steps, and saves the block. It returns the gradient of the input, and `None` for the
#   path.


# %%
class BlockInFile(torch.autograd.Function):
    """Train a block that `torch.save` has put in a file, along with its optimizer."""

    @staticmethod
    def forward(ctx, x, path):
        ctx.x, ctx.path = x.detach(), path
        block, _ = torch.load(path, weights_only=False)
        return block(x)

    @staticmethod
    def backward(ctx, gradient):
        block, optimizer = torch.load(ctx.path, weights_only=False)
        with torch.enable_grad():
            block(ctx.x.requires_grad_()).backward(gradient)
        optimizer.step()
        optimizer.zero_grad()
        torch.save((block, optimizer), ctx.path)
        return ctx.x.grad, None


def tiny_block():
    """Return a block that multiplies by one weight, which is 1."""
    block = nn.Linear(1, 1, bias=False)
    nn.init.ones_(block.weight)
    return block


with TemporaryDirectory(dir=FOLDER) as folder:
    block, path = tiny_block(), Path(folder) / "block.pt"
    torch.save((block, sgd(block.parameters())), path)
    for micro_batch in (1, 2):
        output = BlockInFile.apply(torch.ones(1, requires_grad=True), path)
        (output**2 / 4).backward()
        block, _ = torch.load(path, weights_only=False)
        print(f"after micro-batch {micro_batch}, the weight in the file is {block.weight.item()}")

# %% [markdown]
# The block learns, although it lives in a file. But that was the accumulation loop again, and it
# should have ended at 0. This attempt steps inside backward too, so it has the same three faults.
# It also reads the moments in forward, where they are of no use.
#
# On the disk there is room to keep the gradients until backward has ended. So we want to read and write
# each of the four tensors separately, and at the time when it is needed.
#
# ## Step 4: a tensor in a file
#
# A file is a row of bytes, and an fp32 tensor is too, with four for each number.
#
# - `TemporaryFile` opens a new file that disappears when it is closed.
# - `file.seek(n)` says that the next read or write begins at byte `n`.
# - `tensor.numpy()` shows a tensor's own memory in a form that a file understands. `file.write` copies
#   from there, and `file.readinto` fills it.

# %%
with TemporaryFile(dir=FOLDER) as file:
    file.write(torch.tensor([10.0, 11.0, 12.0, 13.0, 14.0]).numpy())
    print("bytes in the file:", file.tell())
    values = torch.empty(2)
    file.seek(8)
    file.readinto(values.numpy())
    print("two numbers, from byte 8 on:", values)

# %% [markdown]
# **Your turn.** We lay many tensors end to end in one file. One of them begins at the byte `offset`.
# Read its numbers from `start` up to `stop`, as `tensor[start:stop]` would.


# %%
def read_numbers(file, offset, start, stop):
    raise NotImplementedError


with mt.your_turn() as expect, TemporaryFile(dir=FOLDER) as file:
    file.write(torch.tensor([10.0, 11.0, 12.0]).numpy())
    file.write(torch.tensor([20.0, 21.0, 22.0, 23.0, 24.0]).numpy())
    expect(read_numbers(file, 0, 0, 2), [10, 11], "numbers 0 and 1 of the first tensor")
    expect(read_numbers(file, 12, 0, 1), [20], "number 0 of the second, which begins at byte 12")
    expect(read_numbers(file, 12, 2, 4), [22, 23], "numbers 2 and 3 of the second")

# %% [markdown]
# <details class="solution"><summary>Show the answer</summary>
#
# ```python
# def read_numbers(file, offset, start, stop):
#     values = torch.empty(stop - start)
#     file.seek(offset + 4 * start)
#     file.readinto(values.numpy())
#     return values
# ```
#
# </details>
#
# We wrap that in a class. Python turns `x[2:4]` into a call of `__getitem__` with `slice(2, 4)`,
# and an assignment into a call of `__setitem__`. A slice's method `indices` fills in any end that
# was left out. We call such a range of a tensor a *piece*.


# %% tags=["solution"]
class OnDisk:
    """A flat fp32 tensor at the end of a file. `x[a:b]` reads, and `x[a:b] = y` writes."""

    def __init__(self, file, length):
        self.file, self.length, self.bytes_written = file, length, 0
        self.offset = file.seek(0, os.SEEK_END)
        file.truncate(self.offset + 4 * length)  # makes the file longer, with zeros

    def __getitem__(self, piece):
        start, stop, _ = piece.indices(self.length)
        values = torch.empty(stop - start)
        self.file.seek(self.offset + 4 * start)
        self.file.readinto(values.numpy())
        return values

    def __setitem__(self, piece, values):
        start, _, _ = piece.indices(self.length)
        self.file.seek(self.offset + 4 * start)
        self.bytes_written += self.file.write(values.detach().flatten().numpy())


with TemporaryFile(dir=FOLDER) as file:
    first, second = OnDisk(file, 3), OnDisk(file, 5)
    second[1:3] = torch.tensor([7.0, 8.0])
    second[2:4] += 100  # reads, adds and writes
    print("first: ", first[:], "from byte", first.offset)
    print("second:", second[:], "from byte", second.offset)

# %% [markdown]
# ## Step 5: weights that come and go
#
# Each parameter gets four such tensors. The moments have the names that PyTorch's Adam gives them,
# `exp_avg` and `exp_avg_sq`.
#
# The parameter itself stays in its layer, and we swap its contents by assigning to `.data`. `load` puts
# the real values there. `drop` puts a single NaN there, which `expand` repeats to the old shape without
# taking any memory. So if code uses a weight that is not loaded, its result is NaN, and we will notice.
#
# `save_gradient` has to *add* to what is in the file, since an earlier micro-batch may have left a
# gradient there.


# %% tags=["solution"]
class Stored:
    """One parameter's training state, in a file."""

    def __init__(self, parameter, file):
        self.parameter, self.length = parameter, parameter.numel()
        self.weight, self.gradient = OnDisk(file, self.length), OnDisk(file, self.length)
        self.exp_avg, self.exp_avg_sq = OnDisk(file, self.length), OnDisk(file, self.length)
        self.has_gradient, self.steps = False, 0
        self.weight[:] = parameter
        self.drop()

    def load(self):
        self.parameter.data = self.weight[:].view(self.parameter.shape)

    def drop(self):
        self.parameter.data = torch.tensor(math.nan).expand(self.parameter.shape)

    def save_gradient(self):
        gradient = self.parameter.grad.flatten()
        if self.has_gradient:
            gradient += self.gradient[:]
        self.gradient[:] = gradient
        self.has_gradient, self.parameter.grad = True, None


# %% [markdown]
# Now we write `BlockInFile` again. It loads only the weights, and it saves the gradients and does
# not step. A block may take more arguments than `x`. We pass those on as `others`, and they get no
# gradient.
#
# `offload` makes a block run this way, by replacing its `forward`.


# %%
class FromDisk(torch.autograd.Function):
    @staticmethod
    def forward(ctx, run_block, stored, x, *others):
        ctx.run_block, ctx.stored, ctx.others = run_block, stored, others
        ctx.save_for_backward(x)
        for each in stored:
            each.load()
        output = run_block(x, *others)
        for each in stored:
            each.drop()
        return output

    @staticmethod
    def backward(ctx, gradient):
        x = ctx.saved_tensors[0].detach().requires_grad_()
        for each in ctx.stored:
            each.load()
        with torch.enable_grad():
            ctx.run_block(x, *ctx.others).backward(gradient)
        for each in ctx.stored:
            each.save_gradient()
            each.drop()
        return None, None, x.grad, *(None for _ in ctx.others)


def offload(block, file):
    """Move a block's training state to the file. Return a `Stored` for each of its parameters."""
    stored = [Stored(parameter, file) for parameter in block.parameters()]
    block.forward = partial(FromDisk.apply, block.forward, stored)
    return stored


with TemporaryFile(dir=FOLDER) as file:
    block = tiny_block()
    [stored] = offload(block, file)
    for micro_batch in (1, 2):
        (block(torch.ones(1, requires_grad=True)) ** 2 / 4).backward()
        print(f"after micro-batch {micro_batch}, the gradient in the file is {stored.gradient[:]}")
    print("the weight in the file:", stored.weight[:], " and in memory:", block.weight.item())

# %% [markdown]
# The two gradients of 0.5 have added up to 1, and the weight has not moved yet. Accumulation works
# again.
#
# Clipping can work again too, since all the gradients are there before any step. It needs their norm:
# the root of the sum of all their squares. We can add those up a piece at a time.
#
# **Your turn.** Return the norm of a list of `OnDisk` gradients, as a number. Read no more than `size`
# elements at once. `pieces` gives you the slices.


# %%
def pieces(length, size):
    return [slice(start, start + size) for start in range(0, length, size)]


print(pieces(5, size=2))


# %%
def norm_of(gradients, size):
    raise NotImplementedError


with mt.your_turn() as expect, TemporaryFile(dir=FOLDER) as file:
    first, second, long = OnDisk(file, 3), OnDisk(file, 2), OnDisk(file, 1000)
    first[:], second[:] = torch.tensor([3.0, 0.0, -4.0]), torch.tensor([0.0, 12.0])
    expect(norm_of([first], 2), 5, "the norm of (3, 0, -4)", tolerance=1e-6)
    expect(norm_of([first, second], 2), 13, "the norm of that and (0, 12)", tolerance=1e-6)
    with mt.measure_memory() as memory:  # its `peak` is the most bytes of new tensors at once
        norm_of([long], 100)
    expect(memory.peak < 4 * 1000, True, "whether you hold less than the whole gradient")

# %% [markdown]
# <details class="solution"><summary>Show the answer</summary>
#
# ```python
# def norm_of(gradients, size):
#     squares = 0.0
#     for gradient in gradients:
#         for piece in pieces(gradient.length, size):
#             squares += gradient[piece].square().sum().item()
#     return math.sqrt(squares)
# ```
#
# To clip, we then multiply each piece of a gradient by one factor when the step reads it. Nothing has
# to be written for that.
#
# </details>
#
# ## Step 6: the step, a piece at a time
#
# Adam treats each element by itself. So we can read a piece of the weight, with the same piece of its
# gradient and moments, and present it to an optimizer as a small parameter. `mt.AdamW` is chapter 1's
# optimizer, with the bits of PyTorch's. It keeps what it knows of a parameter in `optimizer.state`.
#
# Beside the moments, that state has a count of the steps so far. The moments start at zero, so at first
# they are too small, and Adam uses the count to correct for that.


# %% tags=["solution"]
def step_piece(stored, piece, steps, lr):
    """Step one piece of a parameter that has taken `steps` steps. Return the new count."""
    weight = nn.Parameter(stored.weight[piece])
    weight.grad = stored.gradient[piece]
    optimizer = mt.AdamW([weight], lr=lr)
    state = optimizer.state[weight]
    state["step"] = steps
    state["exp_avg"], state["exp_avg_sq"] = stored.exp_avg[piece], stored.exp_avg_sq[piece]

    optimizer.step()

    stored.weight[piece] = weight
    stored.exp_avg[piece], stored.exp_avg_sq[piece] = state["exp_avg"], state["exp_avg_sq"]
    return state["step"]


# %% [markdown]
# **Predict.** Six weights of 0 all have a gradient of −1. Adam's first step should move each by the
# rate, to 0.1. We step them in pieces of two, with the loop below. Where do they end?
#
# <details><summary>Show the answer</summary>
#
# Only the first piece gets to 0.1. It leaves the count at 1, so the second piece believes that it is
# taking its second step, and the third its third. Adam then applies the wrong correction.
#
# </details>


# %%
def first_try(stored, size, lr):
    for piece in pieces(stored.length, size):
        stored.steps = step_piece(stored, piece, stored.steps, lr)


def six_weights_after(step, times):
    """Return the weights and the count of steps, after so many steps in pieces of two."""
    with TemporaryFile(dir=FOLDER) as file:
        stored = Stored(nn.Parameter(torch.zeros(6)), file)
        for _ in range(times):
            stored.gradient[:] = -torch.ones(6)
            step(stored, size=2, lr=0.1)
        return stored.weight[:], stored.steps


six_weights_after(first_try, times=1)

# %% [markdown]
# **Your turn.** Mend the loop, so that one call is one step of the whole parameter.


# %%
def step_all_pieces(stored, size, lr):
    raise NotImplementedError


with mt.your_turn() as expect:
    for times, end in [(1, 0.1), (2, 0.1999)]:  # the second step has a little weight decay
        found, count = six_weights_after(step_all_pieces, times)
        expect(found, [end] * 6, f"the weights after step {times}", tolerance=1e-6)
        expect(count, times, f"the count after step {times}")

# %% [markdown]
# <details class="solution"><summary>Show the answer</summary>
#
# ```python
# def step_all_pieces(stored, size, lr):
#     for piece in pieces(stored.length, size):
#         step_piece(stored, piece, stored.steps, lr)
#     stored.steps += 1
# ```
#
# </details>
#
# ## Offload, whole
#
# We put it all into an optimizer, so that a training loop need not change. It offloads the model's
# blocks. The few parameters outside them stay in memory, and the parent class steps those. It passes
# over the offloaded ones, since their `.grad` is `None`.
#
# A piece is a megabyte long. That is small beside a model, and large enough for a disk to read quickly.

# %% tags=["solution"]
PIECE = 2**18  # elements


class OffloadedAdamW(mt.AdamW):
    def __init__(self, model, file):
        super().__init__(model.parameters())
        self.stored = [each for block in model.blocks for each in offload(block, file)]

    def step(self):
        super().step()
        for stored in self.stored:
            if stored.has_gradient:
                for piece in pieces(stored.length, PIECE):
                    step_piece(stored, piece, stored.steps, self.param_groups[0]["lr"])
                stored.steps += 1

    def zero_grad(self):
        super().zero_grad()
        for stored in self.stored:
            stored.has_gradient = False  # the next gradient will write over the old one


# %% [markdown]
# ## Experiments
#
# Our model is chapter 13's `mt.Llama`. It reads one short sequence of random tokens at a time, so
# nearly all of its memory is training state.
#
# - `loss_share(model, batch, n)` adds up the losses of a batch's tokens, and divides by `n`.
# - Our offload recomputes each block. To be fair, the model in memory does so too, with `mt.recompute`.
# - `mt.measure_memory` notes the bytes of all tensors after each operation, and what they are for.

# %%
CONFIG = mt.LlamaConfig(layers=6, width=256, context=32)
WAYS = ["an ordinary step", "the step inside backward", "offload"]


def recomputing_llama(config):
    torch.manual_seed(0)
    model = mt.Llama(config)
    for block in model.blocks:
        block.forward = partial(mt.recompute, block.forward)
    return model


def build(way, file, config=CONFIG):
    if way == "offload":
        torch.manual_seed(0)
        model = mt.Llama(config)
        return model, OffloadedAdamW(model, file)
    model = recomputing_llama(config)
    return model, mt.AdamW(model.parameters())


def ordinary_step(loss, optimizer):
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()


def random_batch(sequences=1):
    return Batch(*torch.randint(CONFIG.vocab_size, (2, sequences, CONFIG.context)))


def two_steps(model, optimizer, take_step):
    """Return the memory of the second step, since the first has no moments yet."""
    torch.manual_seed(1)
    first, second = random_batch(), random_batch()
    take_step(loss_share(model, first, first.tokens), optimizer)
    with mt.measure_memory(model, optimizer) as memory:
        take_step(loss_share(model, second, second.tokens), optimizer)
    return memory


def trained(way, config=CONFIG):
    """Return the memory of a step in this way, and all the weights after it, as one vector."""
    take_step = step_in_backward if way == "the step inside backward" else ordinary_step
    with TemporaryFile(dir=FOLDER) as file:
        model, optimizer = build(way, file, config)
        memory = two_steps(model, optimizer, take_step)
        if way == "offload":
            for stored in optimizer.stored:
                stored.load()
    return memory, torch.cat([weight.detach().flatten() for weight in model.parameters()])


# %% [markdown]
# ### One step, three ways
#
# **Predict.** The model has 4.8 million parameters in six blocks, so its training state is 77 MB.
# What is the peak with the step inside backward? And with offload?
#
# <details><summary>Show the answer</summary>
#
# Without the gradients, three quarters are left, or about 60 MB. With offload, the peak is about one
# block's weights and gradients, 6.3 MB, and the little that never left memory.
#
# </details>

# %% figure="steps" alt="Memory through a step, in three ways. An ordinary step peaks at 78 MB with a wedge of gradients. The step inside backward removes the wedge and takes 60. Offload leaves only a tooth for each block, of 8 MB."
peaks, learned = {}, {}
_, panels = plt.subplots(1, 3, figsize=(10.5, 3.2), sharey=True)
for axes, way in zip(panels, WAYS, strict=True):
    memory, learned[way] = trained(way)
    peaks[way] = memory.at_peak.total
    plot_memory(axes, memory, legend=way == "offload")
    axes.set_title(f"{way}: {peaks[way] / 1e6:.1f} MB")
plt.show()

assert 16 < peaks["an ordinary step"] / CONFIG.parameter_count < 17, (
    "an ordinary step should peak just above 16 bytes per parameter, but activations add to "
    "that if CONFIG has a long context or a small width"
)
assert 12 < peaks["the step inside backward"] / CONFIG.parameter_count < 13, (
    "the step inside backward should peak just above 12 bytes per parameter, but few "
    "layers or a long context add to that"
)
assert peaks["offload"] < peaks["an ordinary step"] / 8, (
    "offload should cut the peak to under an eighth, but it still holds a block and the "
    "activations, so that takes enough layers and a short context"
)

# %% [markdown]
# On the left, the gradients pile up in a wedge during backward. In the middle that wedge is gone.
# On the right there is only a tooth each time that a block is loaded.
#
# ### The same bits
#
# **Predict.** Each of those three models has taken the same two steps. In how many of its weights
# does each differ from the first?
#
# <details><summary>Show the answer</summary>
#
# In none. We have changed where the numbers wait, and when they are used, but no arithmetic.
#
# </details>


# %%
def count_differences(weights):
    """Compare the 32 bits of each weight with those after ordinary steps."""
    ordinary = learned["an ordinary step"]
    return (weights.view(torch.int32) != ordinary.view(torch.int32)).sum().item()


for way in WAYS:
    different = count_differences(learned[way])
    print(f"{way:<25}{different} of {CONFIG.parameter_count:,} weights differ")
    assert different == 0, "offload and the step inside backward must change no bit of the weights"

# %% [markdown]
# ### What depth costs
#
# **Predict.** Each block has 0.8 million parameters. How much does one more add to the peak, in
# memory and with offload?
#
# <details><summary>Show the answer</summary>
#
# In memory a block costs its 16 bytes per parameter, or 12.7 MB. With offload it costs 33 kB, which
# is its input, saved for backward. A model can be as deep as the disk is large.
#
# </details>

# %% alt="Peak memory against the number of blocks. Each block adds 12.7 MB to an ordinary step and 9.5 with the step inside backward, while with offload the line is flat at about 8 MB."
DEPTHS = [2, 4, 8]
per_block = {}
for way in WAYS:
    sizes = [trained(way, replace(CONFIG, layers=depth))[0].at_peak.total for depth in DEPTHS]
    per_block[way] = (sizes[-1] - sizes[0]) / (DEPTHS[-1] - DEPTHS[0])
    label = f"{way}: {per_block[way] / 1e6:.2f} MB per block"
    plt.plot(DEPTHS, [size / 1e6 for size in sizes], "o-", label=label)
plt.gca().set(xlabel="blocks", ylabel="peak (MB)", xticks=DEPTHS, ylim=(0, None))
plt.legend()
plt.show()

block_input = 4 * CONFIG.context * CONFIG.width
assert per_block["an ordinary step"] > 12e6 and per_block["offload"] < 1.01 * block_input, (
    "a block should add over 12 MB in memory, which takes a width of 256 or more, and "
    "with offload no more than its input"
)

# %% [markdown]
# ### What the disk is asked to write
#
# Writing takes time, and it wears a disk out. Each `OnDisk` counts the bytes that it writes. We
# accumulate gradients over more and more micro-batches. `accumulate_gradients(model, batch, 1)`
# runs forward and backward on one sequence at a time.
#
# **Predict.** Does a step write more as it gets more micro-batches, or less? What about the bytes
# for each sequence?
#
# <details><summary>Show the answer</summary>
#
# A step writes more, because each micro-batch writes the gradients again, at 4 bytes per parameter.
# But the 12 bytes of the weights and moments are written only once. So the cost of a sequence falls
# from 16 towards 4.
#
# </details>

# %% alt="Bytes written per parameter, from one to eight micro-batches. Per step they rise from 16 to 44, and per sequence they fall from 16 to 5.5."
MICRO_BATCHES = [1, 2, 4, 8]


def written_per_parameter(optimizer):
    written = parameters = 0
    for stored in optimizer.stored:
        parameters += stored.length
        for tensor in (stored.weight, stored.gradient, stored.exp_avg, stored.exp_avg_sq):
            written += tensor.bytes_written
    return written / parameters


per_step = {}
with TemporaryFile(dir=FOLDER) as file:
    model, optimizer = build("offload", file, replace(CONFIG, layers=1))
    for count in MICRO_BATCHES:
        before = written_per_parameter(optimizer)
        accumulate_gradients(model, random_batch(count), 1)
        optimizer.step()
        optimizer.zero_grad()
        per_step[count] = written_per_parameter(optimizer) - before

plt.plot(per_step.keys(), per_step.values(), "o-", label="per step")
plt.plot(per_step.keys(), [size / m for m, size in per_step.items()], "o-", label="per sequence")
plt.gca().set(xlabel="micro-batches", ylabel="bytes written per parameter", ylim=(0, None))
plt.legend()
plt.show()

assert per_step == {m: 12 + 4 * m for m in MICRO_BATCHES}, (
    "a step must write 12 bytes per parameter, and 4 more for each micro-batch"
)

# %% [markdown]
# ## Beside the package's
#
# `mt.Offloaded(model, model.blocks, folder)` does the same for any model, and offloads the parameters
# outside the blocks too. Its method `offload` makes an optimizer step on the files. It also goes with
# `mt.step_in_backward`, so we can try both of this notebook's ideas together.
#
# **Predict.** Is the peak lower with both than with offload alone? Is anything else?
#
# <details><summary>Show the answer</summary>
#
# The peak is no lower, since the gradients were out of memory already. But each gradient is now used at
# once, and never written. So a step writes 12 bytes per parameter in place of 16.
#
# </details>

# %%
results = {}
for name, take_step in [("offload", ordinary_step), ("both", mt.step_in_backward)]:
    model = recomputing_llama(CONFIG)
    model = mt.Offloaded(model, model.blocks, FOLDER)
    before = sum(file.bytes_written for file in model.files.values())
    memory = two_steps(model, model.offload(mt.AdamW(model.parameters())), take_step)
    written = sum(file.bytes_written for file in model.files.values()) - before
    written /= 2 * CONFIG.parameter_count
    weights = torch.cat([weight.flatten() for weight in model.full_state_dict().values()])
    peak, different = memory.at_peak.total, count_differences(weights)
    print(
        f"{name:8} peak {peak / 1e6:.1f} MB, {written:g} bytes written, {different} weights differ"
    )
    results[name] = peak, written, different

assert results["offload"][1:] == (16, 0) and results["both"][1:] == (12, 0), (
    "a step should write 16 bytes per parameter, or 12 inside backward, and change no bit"
)
assert results["both"][0] > 0.9 * results["offload"][0], (
    "stepping inside backward should save little or no memory once the gradients are offloaded"
)

# %% [markdown]
# ### Where are the files?
#
# **Predict.** We offload a model to an empty folder, and take two steps. What is in the folder?
#
# <details><summary>Show the answer</summary>
#
# Nothing that has a name. The package keeps a `TemporaryFile` for each kind of tensor. They take
# room on that disk, but only this process can reach them. They go when it ends, however it ends, so
# a crash leaves nothing behind. We can even delete the folder, and the model does not mind.
#
# </details>

# %%
with TemporaryDirectory(dir=FOLDER) as empty:
    model = mt.Llama(replace(CONFIG, layers=1))
    model = mt.Offloaded(model, model.blocks, empty)
    two_steps(model, model.offload(mt.AdamW(model.parameters())), ordinary_step)
    for kind, file in model.files.items():
        print(f"{kind:<11}{file.size / 1e6:.1f} MB")
    names = os.listdir(empty)
    print("in the folder:", names)

weights = model.full_state_dict().values()
print(f"the folder is gone, and {sum(w.numel() for w in weights):,} weights are still there")
assert names == [] and all(weight.isfinite().all() for weight in weights), (
    "the files should have no names, and stay readable after their folder is deleted"
)

# %% [markdown]
# Offload keeps every bit of the training state, and pays for that with time.
# [Notebook 16](16_small_optimizers.ipynb) goes the other way, and keeps fewer bits.
