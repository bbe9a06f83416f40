# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # 14. The logits
#
# A language model ends by giving a score to every entry of its vocabulary, for every token that it
# has read. These scores are the *logits*. They are often the largest tensor of a training step, and
# all that we want from them is one number, the loss.
#
# In this notebook you compute that loss and its gradients without ever holding all the logits. You
# start with four tokens, and end with a loss that needs a twentieth of the memory, and no more
# arithmetic. [Chapter 14](../chapters/14_logits/README.md) goes on to the pitfalls.
#
# Run the cells in order. At **Predict**, guess before you run. At **Your turn**, fill in a blank and
# run its cell, which checks your code. You may skip those: all the other cells run the book's code.
# Names in capitals are knobs to turn. An `assert` states what the text claims, so a knob may trip it.

# %%
import math
from functools import partial

import matplotlib.pyplot as plt
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

import minitrain as mt
from minitrain.measure.plots import plot_memory, use_book_style

use_book_style()  # the colours and sizes of the book's figures

# %% [markdown]
# ## A table that is too large
#
# The loss is made from three tensors:
#
# - `hidden` has a row for each token. That row is the token's *hidden state*: the vector that the
#   rest of the model has made for it. Its length is the model's *width*.
# - `weight` is the matrix of the last layer, the *output layer*. It has a row for each entry of the
#   vocabulary. We call those entries *classes*.
# - `targets` says, for each token, which class really came next.
#
# Here are four tokens, a width of two, and three classes. The *softmax* turns a row of logits into
# probabilities: it takes the exponential of each, and divides by their sum.

# %%
HIDDEN = torch.tensor([[1.0, 0.0], [0.0, 1.0], [1.0, 1.0], [0.0, 0.0]])  # (tokens, width)
WEIGHT = torch.tensor([[1.0, 1.0], [2.0, 1.0], [5.0, 2.0]]).log()  # (classes, width)
TARGETS = torch.tensor([1, 2, 0, 1])

logits = HIDDEN @ WEIGHT.T  # (tokens, classes)
print("logits:", logits, "probabilities:", logits.softmax(dim=1), sep="\n")
print("losses:", F.cross_entropy(logits, TARGETS, reduction="none"))

# %% [markdown]
# A token's loss is minus the log of its target's probability. The first token's target is class 1,
# whose probability is 0.25. So its loss is 1.39. For now we add the tokens' losses up.
#
# The table grows with the tokens *times* the classes. Let us see what it costs with 1,024 tokens and
# 8,192 classes. We use two meters:
#
# - `mt.measure_memory` follows every tensor that is made or freed in a `with` block. Its `peak` is the
#   most bytes that were alive at once, beyond those that were there at the start.
# - PyTorch's `FlopCounterMode` counts the arithmetic of matrix multiplications, or *matmuls*. We give
#   the count in units of one whole `hidden @ weight.T`.
#
# **Predict.** In fp32, a number takes 4 bytes, so these logits take 33.6 MB. What is the peak of
# forward and backward?
#
# <details><summary>Show the answer</summary>
#
# Three times as much. Forward saves the log of every probability for backward. Backward makes the
# gradient of that table, and from both the gradient of the logits.
#
# </details>

# %%
TOKENS, WIDTH, CLASSES, CHUNK = 1024, 64, 8192, 64


def unchunked(hidden, weight, targets):
    return F.cross_entropy(hidden @ weight.T, targets, reduction="sum")


def random_inputs(tokens=TOKENS, width=WIDTH, classes=CLASSES):
    torch.manual_seed(0)
    hidden, weight = torch.randn(tokens, width), torch.randn(classes, width) / width**0.5
    return hidden, weight, torch.randint(classes, (tokens,))


def gradients(loss_of, hidden, weight, targets, scale=1):
    """Run backward from `scale` times the loss. Return the gradients of `hidden` and `weight`."""
    hidden, weight = hidden.detach().requires_grad_(), weight.detach().requires_grad_()
    (scale * loss_of(hidden, weight, targets)).backward()
    return hidden.grad, weight.grad


def cost(loss_of):
    """Return the peak of forward and backward in bytes, and their arithmetic in whole matmuls."""
    inputs = random_inputs()
    with mt.measure_memory() as memory, FlopCounterMode(display=False) as counter:
        gradients(loss_of, *inputs)
    return memory.peak, counter.get_total_flops() / (2 * TOKENS * WIDTH * CLASSES)


def show_costs(*losses):
    print(f"{'':12}{'peak':>11}{'matmuls':>10}")
    for loss_of in losses:
        peak, matmuls = cost(loss_of)
        print(f"{loss_of.__name__:12}{peak / 1e6:8.1f} MB{matmuls:10g}")


show_costs(unchunked)

# %% [markdown]
# Three matmuls is what any linear layer takes: one in forward, and one for each of the two gradients.
# We want to keep that number, and get rid of the 100 MB.
#
# ## Step 1: a few tokens at a time
#
# A token's loss depends only on its own row of the table. So we can take the rows in groups, called
# *chunks*, and add up the chunks' losses. `tensor.split(64)` cuts a tensor into chunks of 64 rows.
#
# **Predict.** One chunk's logits take 2.1 MB. Is the peak now three times that?
#
# <details><summary>Show the answer</summary>
#
# No, it is still above 33.6 MB. Each chunk saves its part of the table for backward, and backward
# does not start until the last chunk is done. By then the parts add up to the whole table.
#
# </details>


# %%
def in_a_loop(hidden, weight, targets):
    chunks = zip(hidden.split(CHUNK), targets.split(CHUNK), strict=True)
    return sum(unchunked(x, weight, y) for x, y in chunks)


show_costs(unchunked, in_a_loop)

# %% [markdown]
# Chapter 6 has a cure for saved tensors. `mt.recompute(function, *inputs)` calls a function, and saves
# only its inputs. When backward needs the rest, it runs the function a second time.


# %% name="first_attempts"
def recomputed(hidden, weight, targets):
    chunks = zip(hidden.split(CHUNK), targets.split(CHUNK), strict=True)
    return sum(mt.recompute(unchunked, x, weight, y) for x, y in chunks)


show_costs(unchunked, in_a_loop, recomputed)

# %% [markdown]
# The memory is gone. But each chunk's logits are made twice, so we pay a fourth matmul. We can avoid
# that, if we are willing to work out the gradients ourselves.
#
# ## Step 2: the gradient is known at once
#
# Let us ask autograd for the gradient of our small table, and put it beside the probabilities.

# %%
logits = (HIDDEN @ WEIGHT.T).requires_grad_()
F.cross_entropy(logits, TARGETS, reduction="sum").backward()
print("targets:", TARGETS.tolist())
print("probabilities:", logits.detach().softmax(dim=1), "gradient:", logits.grad, sep="\n")

# %% [markdown]
# They are the same, except at each row's target, where the gradient is smaller by 1. This always
# holds: **the gradient of the logits is their softmax, minus 1 at the target**. It is what the model
# predicted, minus what happened. So we call these numbers the *errors*.
#
# From the errors, it is one matmul to each gradient that we need:
#
# - A token's hidden state gets the rows of `weight`, each multiplied by that token's error for the
#   row's class, and added up.
# - A class's row of `weight` gets the rows of `hidden`, each multiplied by that token's error for
#   this class, and added up.
#
# **Your turn.** Return the gradients of `hidden` and of `weight`, without autograd. The errors are
# (tokens, classes), and each gradient has the shape of its tensor. To reach every row's target at
# once, write `errors[torch.arange(len(targets)), targets]`.


# %%
def gradients_by_hand(hidden, weight, targets):
    raise NotImplementedError


with mt.your_turn() as expect:
    yours = gradients_by_hand(HIDDEN, WEIGHT, TARGETS)
    autograds = gradients(unchunked, HIDDEN, WEIGHT, TARGETS)
    expect(yours[0], autograds[0], "the gradient of the hidden states", tolerance=1e-6)
    expect(yours[1], autograds[1], "the gradient of the weight", tolerance=1e-6)

# %% [markdown]
# <details class="solution"><summary>Show the answer</summary>
#
# ```python
# def gradients_by_hand(hidden, weight, targets):
#     errors = (hidden @ weight.T).softmax(dim=1)
#     errors[torch.arange(len(targets)), targets] -= 1
#     return errors @ weight, errors.T @ hidden
# ```
#
# </details>
#
# A token's errors needed no other token. So we can take each chunk all the way to its gradients while
# its logits are at hand, and then forget them. We call one such pass over the chunks a *sweep*.
#
# Each chunk has rows of its own in the gradient of `hidden`. But all the chunks use the same `weight`,
# so their parts of its gradient must be added up.


# %% tags=["solution"]
def first_sweep(hidden, weight, targets, chunk):
    """Return the sum of the losses, and its gradients for `hidden` and `weight`."""
    total = hidden.new_zeros(())
    hidden_gradient, weight_gradient = torch.zeros_like(hidden), torch.zeros_like(weight)
    for rows in torch.arange(len(targets)).split(chunk):
        logits = hidden[rows] @ weight.T
        total += F.cross_entropy(logits, targets[rows], reduction="sum")
        errors = logits.softmax(dim=1)
        errors[torch.arange(len(rows)), targets[rows]] -= 1
        hidden_gradient[rows] = errors @ weight
        weight_gradient += errors.T @ hidden[rows]
    return total, (hidden_gradient, weight_gradient)


total, (_, weight_gradient) = first_sweep(HIDDEN, WEIGHT, TARGETS, chunk=2)
print("in two chunks:", total, weight_gradient, sep="\n")
print("autograd:", unchunked(HIDDEN, WEIGHT, TARGETS), sep="\n")
print(gradients(unchunked, HIDDEN, WEIGHT, TARGETS)[1])

# %% [markdown]
# ## Step 3: hand the gradients to autograd
#
# The gradient of `hidden` has yet to travel back through the rest of the model, which is autograd's
# work. So we make our sweep an operation of autograd's, by subclassing `torch.autograd.Function`:
#
# - We call it through `apply`, which runs our `forward`. Autograd records nothing inside it.
# - `ctx` is an object on which `forward` can leave things for `backward`.
# - Autograd calls our `backward` when it reaches the operation. That returns a gradient for each
#   argument of `forward`, with `None` for those that can have none.
#
# Our `backward` seems to have nothing left to do. We try it on the sum of the losses, and then on
# their mean, which is a quarter of the sum.


# %% tags=["solution"]
class FirstLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx, hidden, weight, targets):
        total, ctx.gradients = first_sweep(hidden, weight, targets, CHUNK)
        return total

    @staticmethod
    def backward(ctx, upstream):
        hidden_gradient, weight_gradient = ctx.gradients
        return hidden_gradient, weight_gradient, None


for name, factor in [("sum", 1), ("mean", 1 / 4)]:
    found, _ = gradients(FirstLoss.apply, HIDDEN, WEIGHT, TARGETS, factor)
    right, _ = gradients(unchunked, HIDDEN, WEIGHT, TARGETS, factor)
    print(f"{name:4}  the first token's gradient is {found[0]}, and should be {right[0]}")

# %% [markdown]
# The mean's gradient is four times too large. Forward could not know that its result would be divided
# afterwards.
#
# That is what the argument `upstream` is for. It is the gradient of our result: how much the final
# loss changes when our sum changes by 1. For the mean of four tokens it is 0.25.
#
# **Your turn.** Mend `backward`. Work in place, with `mul_`, since a real weight's gradient is too
# large to copy.


# %%
class MyLoss(FirstLoss):
    @staticmethod
    def backward(ctx, upstream):
        raise NotImplementedError


with mt.your_turn() as expect:
    for factor in (1, 0.25, 1024):
        yours = gradients(MyLoss.apply, HIDDEN, WEIGHT, TARGETS, factor)
        autograds = gradients(unchunked, HIDDEN, WEIGHT, TARGETS, factor)
        expect(yours, autograds, f"both gradients of {factor} times the sum", tolerance=1e-5)

# %% [markdown]
# <details class="solution"><summary>Show the answer</summary>
#
# ```python
# class MyLoss(FirstLoss):
#     @staticmethod
#     def backward(ctx, upstream):
#         hidden_gradient, weight_gradient = ctx.gradients
#         return hidden_gradient.mul_(upstream), weight_gradient.mul_(upstream), None
# ```
#
# </details>
#
# ## Step 4: one chunk, and no copies
#
# What does the first sweep cost? It has to hold the two gradients, and one chunk of logits.

# %%
peak, matmuls = cost(FirstLoss.apply)
needed = 4 * (TOKENS + CLASSES) * WIDTH + 4 * CHUNK * CLASSES
print(f"{matmuls:g} matmuls, and a peak of {peak / 1e6:.1f} MB where {needed / 1e6:.1f} would do")

# %% [markdown]
# We are back at three matmuls. But `cross_entropy` and `softmax` each make a new tensor of the chunk's
# size. To avoid those, we have to do their work ourselves, *in place*: each operation writes its result
# over its input. In PyTorch, `-=`, `*=` and the methods that end in `_` do that.
#
# If we write out the softmax, a token's loss is the log of the sum of its exponentials, minus its
# target's logit. Here is that formula, on our first row of logits. Then we add 100 to all three, which
# changes no probability.

# %%
for shift in (0, 100):
    row = HIDDEN[0] @ WEIGHT.T + shift
    print("exponentials:", row.exp(), " loss:", row.exp().sum().log() - row[1])

# %% [markdown]
# The exponential of 100 is too large for fp32. But if adding a number to a whole row changes no
# probability, then neither does subtracting one. So we first subtract each row's largest logit. After
# that, no exponential is above 1.
#
# **Your turn.** Return each row's loss. You may overwrite `logits`, but make no second tensor of its
# size. `logits.amax(dim=1, keepdim=True)` is a column with each row's largest. Take care over the last
# check, where the target's exponential is rounded to zero.


# %%
def losses_in_place(logits, targets):
    raise NotImplementedError


with mt.your_turn() as expect:
    for rows, what in [
        ([[0.0, 1.0, 2.0], [3.0, 0.0, 0.0]], "ordinary logits"),
        ([[900.0, 901.0, 902.0], [3.0, 0.0, 0.0]], "one row far above the other"),
        ([[0.0, -500.0, 2.0], [3.0, 0.0, 0.0]], "a very unlikely target"),
    ]:
        logits, targets = torch.tensor(rows), torch.tensor([1, 0])
        right = F.cross_entropy(logits, targets, reduction="none")
        expect(losses_in_place(logits, targets), right, f"the losses for {what}", tolerance=1e-6)
    logits, targets = torch.zeros(2, 1000), torch.tensor([1, 0])
    with mt.measure_memory() as memory:
        losses_in_place(logits, targets)
    expect(memory.peak // logits.nbytes, 0, "the number of new tensors of the size of the logits")

# %% [markdown]
# <details class="solution"><summary>Show the answer</summary>
#
# ```python
# def losses_in_place(logits, targets):
#     logits -= logits.amax(dim=1, keepdim=True)
#     of_targets = logits[torch.arange(len(logits)), targets]
#     totals = logits.exp_().sum(dim=1)
#     return totals.log() - of_targets
# ```
#
# The target's logit is read before `exp_` replaces it. No logarithm could bring it back from zero.
#
# </details>
#
# Afterwards the tensor holds the exponentials, and the errors are two lines away. We divide each row by
# its sum, which gives the softmax, and subtract 1 at the target.
#
# Here is the package's function for all of this. It can also multiply each row's errors by a factor,
# which it takes in `scales`. We pass ones.


# %% tags=["solution"] same_as="minitrain/chunked_loss.py"
def cross_entropy_in_place(logits: Tensor, targets: Tensor, scales: Tensor | None) -> Tensor:
    """Return each row's loss, and use up the logits.

    Given `scales`, leave the gradient of `(losses * scales).sum()` in the place of the logits.
    """
    rows = torch.arange(len(logits), device=logits.device)
    logits -= logits.amax(dim=1, keepdim=True)  # the softmax is the same, and exp cannot overflow
    of_targets = logits[rows, targets]
    totals = logits.exp_().sum(dim=1)
    if scales is not None:
        logits *= (scales / totals)[:, None]
        logits[rows, targets] -= scales
    return totals.log() - of_targets


logits = HIDDEN @ WEIGHT.T
print("losses:", cross_entropy_in_place(logits, TARGETS, torch.ones(4)))
print("what is left in `logits`:", logits, sep="\n")

# %% [markdown]
# ## Step 5: tokens with no target
#
# Often a token is not meant to be learned from. It may be padding, or the user's part of a
# conversation. Its target is then set to −100, which tells `F.cross_entropy` to ignore it. Our sweep
# does not know that.

# %%
hidden, weight, targets = random_inputs(tokens=4, width=2, classes=200)
targets[1:3] = -100
_, (hidden_gradient, _) = first_sweep(hidden, weight, targets, chunk=2)
print("ours:", hidden_gradient, sep="\n")
print("autograd's:", gradients(unchunked, hidden, weight, targets)[0], sep="\n")

# %% [markdown]
# The two middle rows should be zero. There was no error, because Python takes the index −100 for the
# hundredth class from the end. So we would teach the model to predict that class.
#
# The cure saves work too. An ignored token needs no logits at all, so we leave it out of the chunks.
#
# **Your turn.** Return the numbers of the rows that have a target, `size` at a time, as a sequence of
# tensors. `mask.nonzero().flatten()` lists the places at which a mask is `True`.


# %%
def rows_in_chunks(targets, size):
    raise NotImplementedError


with mt.your_turn() as expect:
    expect(rows_in_chunks(torch.tensor([5, 6, 7]), 2), [[0, 1], [2]], "the chunks for 5, 6 and 7")
    targets = torch.tensor([5, -100, 0, -100, -100, 7, 7, 2])
    expect(rows_in_chunks(targets, 2), [[0, 2], [5, 6], [7]], f"the chunks for {targets.tolist()}")

# %% [markdown]
# <details class="solution"><summary>Show the answer</summary>
#
# ```python
# def rows_in_chunks(targets, size):
#     return (targets != -100).nonzero().flatten().split(size)
# ```
#
# </details>
#
# ## Step 6: add up in fp32
#
# Models often compute in bf16, a 16-bit format that keeps only two or three decimal digits. We test
# our sweep on a bf16 model that knows nothing. Its weight is zero, so all its 1,000 classes are equally
# likely. Every token's loss is then the log of 1,000, or 6.91.
#
# **Predict.** Does the mean loss depend on the size of the chunks?
#
# <details><summary>Show the answer</summary>
#
# It should not, but it does. With chunks of two tokens it comes out as 1.00.
#
# </details>

# %%
hidden, weight, targets = random_inputs(tokens=4096, width=16, classes=1000)
hidden, weight = hidden.bfloat16(), torch.zeros_like(weight).bfloat16()
print(f"a blind guess costs {math.log(1000):.2f}")
for size in (4096, 32, 8, 2):
    total, _ = first_sweep(hidden, weight, targets, size)
    print(f"in chunks of {size:4}: a sum of {total:6.0f}, and a mean of {total / 4096:.2f}")

# %% [markdown]
# Even one chunk is a little off, since each loss is rounded. But small chunks are far worse.
#
# The running total is in bf16. Once it has reached 4,096, the next number that bf16 can hold is 4,128.
# A chunk of two tokens adds only 13.8, so the sum is rounded back to 4,096, every time. The weight's
# gradient is a running total too, and suffers in the same way. So both must be kept in fp32.
#
# ## The loss, whole
#
# Here is the sweep with all its mends. Three details are new:
#
# - `torch.promote_types` picks the wider of two types. So 16-bit inputs are converted to fp32, and
#   float64 ones stay as they are.
# - Every chunk's logits go into one buffer, through the argument `out`. Otherwise the old chunk would
#   still be alive while the new one is made.
# - `total += a @ b` first makes `a @ b`, which here is as large as the whole weight.
#   `torch.addmm(total, a, b, out=total)` adds it in as it goes.


# %% tags=["solution"]
def sweep(hidden, weight, targets, chunk):
    """Return the sum of the losses, and its gradients for `hidden` and `weight`, in fp32 or wider."""
    wide = torch.promote_types(weight.dtype, torch.float32)
    hidden, weight = hidden.to(wide), weight.to(wide)
    losses = hidden.new_zeros(len(hidden))
    hidden_gradient, weight_gradient = torch.zeros_like(hidden), torch.zeros_like(weight)
    buffer = hidden.new_empty(chunk, len(weight))

    rows_with_a_target = (targets != -100).nonzero().flatten()
    for rows in rows_with_a_target.split(chunk):
        x = hidden[rows]  # (rows, width)
        logits = torch.mm(x, weight.T, out=buffer[: len(rows)])  # (rows, classes)
        losses[rows] = cross_entropy_in_place(logits, targets[rows], x.new_ones(len(rows)))
        errors = logits  # the same tensor, which has been overwritten
        hidden_gradient[rows] = errors @ weight
        torch.addmm(weight_gradient, errors.T, x, out=weight_gradient)
    return losses.sum(), (hidden_gradient, weight_gradient)


# %% [markdown]
# The `Function` has one new line too. `backward` removes the gradients from `ctx`. Otherwise they would
# stay in memory for as long as anybody kept the loss.
#
# It returns them in fp32. Autograd then rounds each to the type of its input, just once.


# %% tags=["solution"] name="costs"
class ChunkedLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx, hidden, weight, targets, chunk):
        total, ctx.gradients = sweep(hidden, weight, targets, chunk)
        return total

    @staticmethod
    def backward(ctx, upstream):
        hidden_gradient, weight_gradient = ctx.gradients
        del ctx.gradients
        return hidden_gradient.mul_(upstream), weight_gradient.mul_(upstream), None, None


def chunked(hidden, weight, targets):
    return ChunkedLoss.apply(hidden, weight, targets, CHUNK)


show_costs(unchunked, in_a_loop, recomputed, chunked)

# %% [markdown]
# That is the least memory of the four, with the arithmetic of the first.
#
# ## Experiments
#
# Training uses the mean of the losses. We divide the sum once, by the number of tokens that have a
# target. `ours(64)` makes such a loss, with chunks of 64.
#
# Recent versions of PyTorch have a chunked loss too, `F.linear_cross_entropy`, and we compare with it
# where it exists. What the text says of it is about torch 2.13.


# %%
def unchunked_mean(hidden, weight, targets):
    return F.cross_entropy(hidden @ weight.T, targets)


def ours(chunk):
    def mean_loss(hidden, weight, targets):
        return ChunkedLoss.apply(hidden, weight, targets, chunk) / (targets != -100).sum()

    return mean_loss


def torchs(chunk):
    options = nn.LinearCrossEntropyOptions(batch_chunk_size=chunk)
    return partial(F.linear_cross_entropy, options=options)


rivals = {"torch's": torchs, "ours": ours}
if not hasattr(F, "linear_cross_entropy"):
    print("This torch is too old to have a chunked loss of its own, so only ours is shown.")
    del rivals["torch's"]

# %% [markdown]
# ### A whole training step
#
# `mt.Llama` is chapter 13's model. Its `hidden_states` runs everything but the output layer, whose
# weight is also the model's table of token embeddings. We recompute each of its four blocks, so that
# they save little. Its weights and its optimizer's state take 35 MB.
#
# **Predict.** A step has 1,024 tokens and 16,384 classes. How high is its peak with the unchunked loss?
# And is the loss still the highest point once it goes in chunks of 64?
#
# <details><summary>Show the answer</summary>
#
# The logits take 67 MB, so three such tables and the 35 MB make about 240. In chunks, the loss is not
# the highest point at all. The peak moves into the rest of backward.
#
# </details>

# %% figure="step" alt="Memory through a step. With the unchunked loss a thin spike reaches 240 MB as backward begins, and with the chunked loss that spike is gone and the peak is 64 MB."
CONFIG = mt.LlamaConfig(vocab_size=16384, context=256, layers=4, heads=4, width=128)
torch.manual_seed(0)
sequences, next_tokens = torch.randint(CONFIG.vocab_size, (2, 4, CONFIG.context))
model = mt.Llama(CONFIG)
for block in model.blocks:
    block.forward = partial(mt.recompute, block.forward)
optimizer = mt.AdamW(model.parameters())


def measured_step(loss_of):
    with mt.measure_memory(model, optimizer) as memory:
        hidden = model.hidden_states(sequences).flatten(0, 1)  # (tokens, width)
        loss_of(hidden, model.token_embedding.weight, next_tokens.flatten()).backward()
        mt.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    return memory


measured_step(ours(CHUNK))  # the optimizer makes its state in its first step
runs = {"unchunked": measured_step(unchunked_mean), "chunked": measured_step(ours(CHUNK))}
_, panels = plt.subplots(1, 2, figsize=(9, 3.2), sharey=True)
for axes, (name, memory) in zip(panels, runs.items(), strict=True):
    plot_memory(axes, memory, legend=name == "chunked")
    axes.plot([moment.total / 1e6 for moment in memory.timeline], linewidth=0.4)  # for thin spikes
    axes.set_title(f"{name}: peak {memory.at_peak.total / 1e6:.0f} MB")
plt.show()

table = 4 * next_tokens.numel() * CONFIG.vocab_size
print(f"the logits take {table / 1e6:.0f} MB")
assert 3 * table < runs["unchunked"].peak < 3.1 * table, (
    "the unchunked peak should be three times the logits, but with a small "
    "vocabulary the rest of the step counts too"
)
assert runs["chunked"].peak < table / 2 and runs["chunked"].at_peak.in_backward, (
    "the chunked peak should be in backward and under half of the logits, which takes "
    "a short CHUNK and a large vocabulary"
)

# %% [markdown]
# The spike on the left is brief, but it decides whether the step fits in memory. On the right, the
# yellow that lasts through backward is mostly the weight's gradient. The meter calls it an activation,
# because forward made it.
#
# ### How small a chunk is worth having?
#
# **Predict.** We measure the loss alone, forward and backward. Does its peak keep halving when the
# chunk does?
#
# <details><summary>Show the answer</summary>
#
# No. The weight's gradient has to be there whatever we do. It has `WIDTH` numbers for each class, so it
# is as large as the logits of `WIDTH` tokens. Once a chunk is that short, no shorter one can halve the
# peak again.
#
# </details>

# %% alt="The loss's peak memory against the tokens in a chunk, with the measured dots on the formula's line. It falls from 36 MB at 1,024 tokens to 4.5 at 64, and then levels off near 2.5."
hidden, weight, targets = random_inputs()
sizes, peaks = [2**power for power in range(3, 11)], []
for size in sizes:
    with mt.measure_memory() as memory:
        gradients(ours(size), hidden, weight, targets)
    peaks.append(memory.peak)
formula = [hidden.nbytes + weight.nbytes + 4 * size * CLASSES for size in sizes]

plt.plot(sizes, torch.tensor(formula) / 1e6, color="C3", label="two gradients and one chunk")
plt.plot(sizes, torch.tensor(peaks) / 1e6, "o", label="measured")
plt.axvline(WIDTH, color="0.8", linestyle="--", zorder=0, label="a chunk as long as the width")
plt.xscale("log")
plt.xticks(sizes, sizes)
plt.minorticks_off()
plt.xlabel("tokens per chunk")
plt.ylabel("peak (MB)")
plt.ylim(bottom=0)
plt.legend()
plt.show()

assert all(1 <= peak / planned < 1.05 for peak, planned in zip(peaks, formula, strict=True)), (
    "the peak should be within 5% of two gradients and one chunk, which holds only if CLASSES "
    "is far above WIDTH and TOKENS fills the chunk"
)
assert all(peak < 2 * peaks[0] for size, peak in zip(sizes, peaks, strict=True) if size <= WIDTH), (
    "once a chunk is as short as WIDTH, no shorter one should halve the peak again"
)

# %% [markdown]
# ### Many small additions in bf16
#
# Step 6 showed a wrong loss. A wrong gradient is worse, since that is what the model learns from. We
# compare the weight's gradient with one that is worked out in float64, from the same bf16 inputs. Its
# *relative error* is the length of the difference, divided by the length of the exact gradient.
#
# **Predict.** Rounding the exact gradient to bf16 costs about 0.16%. What becomes of that when torch's
# loss, or ours, takes the same 4,096 tokens in more and more chunks?
#
# <details><summary>Show the answer</summary>
#
# Torch's rounds its running total after every chunk, as our first sweep did. So its error grows with
# their number, to 9%. Ours adds in fp32 and rounds once, so it stays at 0.16%.
#
# </details>


# %% figure="errors" alt="The error of the weight's gradient in bf16. Torch's grows from 0.16% in one chunk to 9% in 2,048, while ours stays at 0.16%."
def relative_error(gradient, exact):
    return ((gradient.double() - exact).norm() / exact.norm()).item()


hidden, weight, targets = random_inputs(tokens=4096, width=16, classes=200)
hidden, weight = hidden.bfloat16(), weight.bfloat16()
_, exact = gradients(unchunked_mean, hidden.double(), weight.double(), targets)
counts, errors = [1, 8, 64, 512, 2048], {}
for name, loss_with in rivals.items():
    errors[name] = []
    for count in counts:
        _, gradient = gradients(loss_with(len(targets) // count), hidden, weight, targets)
        errors[name].append(relative_error(gradient, exact))
    plt.loglog(counts, 100 * torch.tensor(errors[name]), "o-", label=name)
plt.xticks(counts, counts)
plt.yticks([0.1, 1, 10], ["0.1%", "1%", "10%"])
plt.minorticks_off()
plt.xlabel("number of chunks")
plt.ylabel("error of the weight's gradient")
plt.legend()
plt.show()

rounded_once = relative_error(exact.bfloat16(), exact)
print(f"rounded once: {rounded_once:.2%}")
for name, found in errors.items():
    print(f"{name}, in {counts[-1]:,} chunks: {found[-1]:.2%}")
assert 0.0015 < rounded_once < 0.0019 and max(errors["ours"]) < 1.01 * rounded_once, (
    "rounding once to bf16 should cost about 0.16%, and our loss no more than "
    "that in any number of chunks"
)
if "torch's" in errors:
    found = errors["torch's"]
    assert found == sorted(found) and found[-1] > 20 * rounded_once, (
        "torch's error should grow with the number of chunks, to over 20 roundings"
    )

# %% [markdown]
# ### A loss scale that comes too late
#
# The other 16-bit format, fp16, cannot hold anything below 6e-8. Chapter 4 rescues small gradients
# with a *loss scale*: it multiplies the loss by a large number before backward, so that every
# gradient is that much larger. Here we make the weight so small that the hidden states' gradients
# are about 1e-7.
#
# **Predict.** Both losses make their gradients in forward, before they can know the scale. Does a
# larger scale help either of them?
#
# <details><summary>Show the answer</summary>
#
# Only ours. Torch's has rounded its gradients to fp16 by then, and the scale merely enlarges what
# is left of them. Ours wait in fp32. The scale arrives in `upstream`, and lifts them before they
# are rounded.
#
# </details>

# %% alt="The error of the hidden states' gradient in fp16 against the loss scale. Torch's stays above 10% at every scale, while ours falls from there to 0.02%."
hidden, weight, targets = random_inputs(tokens=4096, width=16, classes=200)
hidden, weight = hidden.half(), (weight / 500).half()
exact, _ = gradients(unchunked_mean, hidden.double(), weight.double(), targets)
scales, errors = [1, 8, 64, 512, 4096], {}
for name, loss_with in rivals.items():
    errors[name] = []
    for scale in scales:
        gradient, _ = gradients(loss_with(256), hidden, weight, targets, scale)
        errors[name].append(relative_error(gradient, scale * exact))
    plt.loglog(scales, 100 * torch.tensor(errors[name]), "o-", label=name)
plt.xticks(scales, scales)
plt.yticks([0.01, 0.1, 1, 10], ["0.01%", "0.1%", "1%", "10%"])
plt.minorticks_off()
plt.xlabel("loss scale")
plt.ylabel("error of the hidden states' gradient")
plt.legend()
plt.show()

assert 0.5e-7 < exact.std() < 2e-7, (
    "the gradients should be about 1e-7, but they shrink as the tokens and the width grow"
)
rescued = [name for name, found in errors.items() if min(found) <= 0.1]
assert rescued == ["ours"] and errors["ours"][0] > 0.1 and errors["ours"][-1] < 2**-11, (
    "only our loss should be rescued by the scale, which shows only if the unscaled "
    "gradients are near fp16's smallest number"
)

# %% [markdown]
# ### What ignored tokens save
#
# **Predict.** Only a quarter of the tokens have a target. What share of its arithmetic does each loss
# still do?
#
# <details><summary>Show the answer</summary>
#
# The unchunked loss does all of it, since it has made the logits before it looks at a target. Ours
# does a quarter.
#
# </details>

# %%
SHARE = 0.25
hidden, weight, targets = random_inputs()
masked = targets.masked_fill(torch.arange(TOKENS) >= SHARE * TOKENS, -100)

left = {}
for name, loss_of in {"unchunked": unchunked_mean, "ours": ours(CHUNK)}.items():
    with FlopCounterMode(display=False) as counter:
        gradients(loss_of, hidden, weight, masked)
    left[name] = counter.get_total_flops() / (3 * 2 * TOKENS * WIDTH * CLASSES)
    print(f"{name}: {left[name]:.0%}")

assert left == {"unchunked": 1, "ours": SHARE}, (
    "only our loss should skip the ignored rows, and its share equals SHARE exactly "
    "only if SHARE * TOKENS is a whole number"
)

# %% [markdown]
# ### The same bits?
#
# **Predict.** In fp32, do chunks of 64 and of 256 give the weight the same gradient, to the last bit?
# Is either of them less exact than the unchunked loss, by enough to matter?
#
# <details><summary>Show the answer</summary>
#
# No, and no. The size of the chunks sets the order in which the tokens' parts are added up. Each
# addition is rounded, so the order changes the last bits. All three are right to six digits.
#
# </details>

# %%
hidden, weight, targets = random_inputs(tokens=4096, width=16, classes=200)
_, exact = gradients(unchunked_mean, hidden.double(), weight.double(), targets)
ways = {"unchunked": unchunked_mean, "chunks of 64": ours(64), "chunks of 256": ours(256)}
found = {name: gradients(loss_of, hidden, weight, targets)[1] for name, loss_of in ways.items()}
for name, gradient in found.items():
    print(f"{name}: an error of {relative_error(gradient, exact):.0e}")
same = found["chunks of 64"].equal(found["chunks of 256"])
print("the two sizes give the same bits:", same)

assert not same, "another size of chunk should change the last bits"
assert all(relative_error(gradient, exact) < 1e-6 for gradient in found.values()), (
    "all three ways should be right to six digits in fp32"
)

# %% [markdown]
# ## Beside the package's
#
# `mt.chunked_cross_entropy` is the same sweep, with more care at the edges. It skips a gradient that
# nobody needs, allows a second backward, and can return a loss for each token. With the same size of
# chunk, it should give just what ours gives.

# %%
hidden, weight, targets = random_inputs()
targets[::3] = -100
built_here = gradients(ours(CHUNK), hidden, weight, targets)
packages = gradients(partial(mt.chunked_cross_entropy, chunk=CHUNK), hidden, weight, targets)
same = all(a.equal(b) for a, b in zip(built_here, packages, strict=True))
print("the same gradients, to the last bit:", same)

assert same, "both sweeps do the same arithmetic in the same order, so their bits should agree"

# %% [markdown]
# With the logits in chunks, most of what a step still holds is the weights, their gradients and the
# optimizer's state. [Notebook 15](15_offload.ipynb) moves those to the disk.
