# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # 4. Loss scaling
#
# PyTorch usually stores a number in 32 bits, in a format called fp32. The format fp16 has only 16.
# It takes half the memory, and GPUs multiply it much faster. But it rounds very small numbers to
# zero, and gradients are often very small.
#
# In this notebook you rescue those gradients with one multiplication. You start with a single
# number, and end with a class that does what PyTorch's `GradScaler` does.
# [Chapter 4](../chapters/04_loss_scaling/README.md) goes on to the pitfalls.
#
# Run the cells in order. At **Predict**, guess before you run. At **Your turn**, fill in a blank and
# run its cell, which checks your code. You may skip those: all the other cells run the book's code.
# Names in capitals are knobs to turn. An `assert` states what the text claims, so a knob may trip it.

# %%
import math
from collections.abc import Iterable

import matplotlib.pyplot as plt
import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

import minitrain as mt
from minitrain.corpus import standard_library
from minitrain.data import encode, training_batch
from minitrain.loss import loss_share
from minitrain.measure.plots import use_book_style

use_book_style()  # the colours and sizes of the book's figures

# %% [markdown]
# ## A gradient that vanishes
#
# `.half()` rounds a tensor to fp16. Here are three numbers, before and after.

# %%
numbers = torch.tensor([2.0**-30, 0.5, 2.0**16])
print("fp32:", numbers.tolist())
print("fp16:", numbers.half().tolist())

# %% [markdown]
# The smallest number above zero that fp16 can hold is 2⁻²⁴. So 2⁻³⁰ became 0, which is called
# *underflow*. The largest is 65,504. So 2¹⁶ became infinity, which is called *overflow*.
#
# Gradients suffer the same way. Where forward computes in fp16, backward does too. We can see that
# with three weights and no model. The loss below is each weight times a constant, added up. So the
# true gradients are just those constants.


# %%
GRADIENTS = torch.tensor([2.0**-30, 2.0**-10, 4.0])


def toy_loss(weights, gradients=GRADIENTS):
    """Return a loss that has these gradients, and sends them through fp16 on their way back."""
    return weights.half().float() @ gradients


weights = torch.ones(3, requires_grad=True)
toy_loss(weights).backward()
print("true:   ", GRADIENTS.tolist())
print("arrived:", weights.grad.tolist())

# %% [markdown]
# The weights are fp32, and so is their `.grad`. But the first gradient was lost on the way there.
# That weight will never learn, and nothing warns us.
#
# ## Step 1: multiply the loss
#
# Multiply the loss by 1,024, and every gradient is multiplied by 1,024 too. Then 2⁻³⁰ travels as
# 2⁻²⁰, which fp16 can hold. Once it has arrived in fp32, we divide it by 1,024 again.

# %%
weights = torch.ones(3, requires_grad=True)
(toy_loss(weights) * 1024).backward()
print("arrived: ", weights.grad.tolist())
weights.grad /= 1024
print("divided: ", weights.grad.tolist())

assert weights.grad.equal(GRADIENTS), "a scale of 1,024 should bring all three gradients through"

# %% [markdown]
# That is the whole idea. The factor is called the *loss scale*, and dividing by it is *unscaling*.
#
# We always choose a power of two. A number is stored as some digits times a power of two, whose
# *exponent* is stored beside them. Our scale changes only that exponent, so it rounds nothing.
#
# Here are the same lines as a function that takes a whole training step. An optimizer keeps its
# parameters in `param_groups`. A parameter that the loss did not use has a `.grad` of `None`, so we
# pass over it.


# %%
def static_step(loss, optimizer, scale):
    """Take a step with the loss multiplied by `scale`, and the gradients divided by it."""
    (loss * scale).backward()
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            if parameter.grad is not None:
                parameter.grad /= scale
    optimizer.step()
    optimizer.zero_grad()


# %% [markdown]
# We try it with the optimizer Adam. Its first step divides each gradient by that gradient's own
# size, plus a tiny `eps`. We make `eps` far smaller than any of our gradients.
#
# **Predict.** At a learning rate of 0.1, that step moves a weight from 1.0 to 0.9, unless its
# gradient is zero. What happens to our three weights at a scale of 1, of 2¹⁰ and of 2¹⁶?
#
# <details><summary>Show the answer</summary>
#
# At 1 the first gradient is lost, so the first weight stays at 1.0. At 2¹⁰ all three move. At 2¹⁶
# the gradient of 4 travels as 2¹⁸, and overflows. Adam then divides infinity by infinity, and the
# third weight becomes NaN, "not a number".
#
# </details>

# %% name="three_scales"
for exponent in (0, 10, 16):
    weights = torch.ones(3, requires_grad=True)
    optimizer = torch.optim.Adam([weights], lr=0.1, eps=1e-20)
    static_step(toy_loss(weights), optimizer, 2.0**exponent)
    print(f"scale 2^{exponent:<2}  weights", *(f"{w:4.1f}" for w in weights.tolist()))

# %% [markdown]
# **Your turn.** So a scale can be too low or too high. Find the highest that works: the largest
# power of two by which `gradients` can be multiplied, and still be finite in fp16. Start at 2⁶⁰ and
# halve. `tensor.isfinite()` is `True` for each element that is neither infinite nor NaN.


# %%
def highest_scale(gradients):
    raise NotImplementedError


with mt.your_turn() as expect:
    expect(highest_scale(GRADIENTS), 2**13, "the scale for a largest gradient of 4")
    expect(highest_scale(torch.tensor([1.0, -300.0])), 2**7, "the scale for 1 and -300")
    expect(highest_scale(torch.tensor([2.0**-30])), 2**45, "the scale for 2^-30 alone")

# %% [markdown]
# <details class="solution"><summary>Show the answer</summary>
#
# ```python
# def highest_scale(gradients):
#     scale = 2.0**60
#     while not (gradients * scale).half().isfinite().all():
#         scale /= 2
#     return scale
# ```
#
# </details>
#
# ## Step 2: skip a step that overflows
#
# In real training we do not know the gradients in advance, so the scale is a guess. A guess that is
# too high must not ruin the weights.
#
# Luckily, overflow is easy to see. Any sum or product with an infinity in it is infinite or NaN. So
# an overflow anywhere in backward shows up in the weights' gradients. We look there before the
# optimizer steps, and throw the batch away if one is not finite.
#
# For that we split `static_step` into methods, with room between them:
#
# - `scale` multiplies the loss. It converts the loss to fp32 first, since the product may be too
#   large for fp16. A loss of 5 at a scale of 2¹⁶ would be.
# - `unscale_` divides the gradients, and returns whether all are finite. As in PyTorch, the `_` says
#   that it works in place.
# - `update` is told that verdict. It does nothing with it yet.


# %% tags=["solution"]
class SkippingScaler:
    def __init__(self, init_scale):
        self.loss_scale = init_scale

    def scale(self, loss):
        return loss.float() * self.loss_scale

    def unscale_(self, parameters):
        overflows = 0
        for parameter in parameters:
            if parameter.grad is not None:
                parameter.grad *= 1 / self.loss_scale
                overflows += not parameter.grad.isfinite().all()
        return overflows == 0

    def update(self, finite):
        """Leave the scale as it is."""


# %% [markdown]
# To try a scaler, we follow it for thirteen steps. A step can end in three ways. It is a `skip` if
# a gradient overflowed. It is `lost` if a gradient underflowed. Otherwise it is a good `step`.
#
# Real gradients drift during training. So from the ninth step on, we make ours 256 times smaller.


# %% name="skipping"
def outcome(scaler, gradients):
    """Run one backward pass under the scaler, and say what an optimizer would get from it."""
    weights = torch.ones(3, requires_grad=True)
    scaler.scale(toy_loss(weights, gradients)).backward()
    finite = scaler.unscale_([weights])
    scaler.update(finite)
    if not finite:
        return "skip"
    return "step" if weights.grad.all() else "lost"


def follow(scaler):
    rows = {"step": range(1, 14), "scale": [], "outcome": []}
    for step in rows["step"]:
        rows["scale"].append(f"2^{math.log2(scaler.loss_scale):.0f}")
        rows["outcome"].append(outcome(scaler, GRADIENTS if step < 9 else GRADIENTS / 256))
    for name, row in rows.items():
        print(f"{name:7}", *(f"{entry:>5}" for entry in row))


follow(SkippingScaler(2.0**15))

# %% [markdown]
# No weight is ruined. But for eight steps nothing is learned, and a real model would skip for ever:
# its gradients shrink only when it learns.
#
# ## Step 3: halve the scale
#
# An overflow tells us that the scale is too high. So `update` halves it.


# %% tags=["solution"]
class HalvingScaler(SkippingScaler):
    def update(self, finite):
        if not finite:
            self.loss_scale /= 2


# %% [markdown]
# We give it a second trial too. Sometimes training *diverges*: the loss itself becomes NaN, and no
# scale can help.
#
# **Predict.** How many steps are skipped now? What happens from the ninth step on? And what does
# this scaler do about a loss of NaN?
#
# <details><summary>Show the answer</summary>
#
# Two skips bring the scale down to 2¹³. From the ninth step on, the smallest gradient is 2⁻³⁸. It
# travels as 2⁻²⁵, and is lost. With a loss of NaN, the scaler halves for ever and never complains.
#
# </details>


# %% name="halving"
def diverge(scaler):
    print("\nthen 100 steps with a loss of NaN:")
    try:
        skipped = [outcome(scaler, GRADIENTS * math.nan) for _ in range(100)].count("skip")
        print(f"{skipped} skipped, and the scale is 2^{math.log2(scaler.loss_scale):.0f}")
    except FloatingPointError as error:
        print(f"FloatingPointError: {error}")


scaler = HalvingScaler(2.0**15)
follow(scaler)
diverge(scaler)

# %% [markdown]
# ## Step 4: let the scale grow again
#
# The scale has to rise when the gradients shrink. But we cannot see underflow, because a lost
# gradient looks like any other zero. We can see only overflow. So we keep the scale as high as it
# will go: after a long stretch without an overflow, we try doubling it.
#
# That needs a count of the finite steps in a row. There are three rules:
#
# | the step | what `update` does |
# |---|---|
# | was finite | It adds 1 to the count. If that reaches `growth_interval`, it doubles the scale, and the count starts again at 0. |
# | overflowed, at a scale above 1 | It halves the scale, and the count starts again at 0. |
# | overflowed, at a scale of 1 | It raises `FloatingPointError`. Even the unscaled gradients are too large, so training has diverged. |
#
# **Your turn.** Write those rules. The check feeds your scaler some verdicts, and notes the scale
# after each.


# %%
class GrowingScaler(SkippingScaler):
    def __init__(self, init_scale, growth_interval):
        super().__init__(init_scale)
        self.growth_interval = growth_interval
        self.finite_steps = 0

    def update(self, finite):
        raise NotImplementedError


def scales_after(verdicts, scaler):
    scales = []
    for finite in verdicts:
        try:
            scaler.update(finite)
            scales.append(scaler.loss_scale)
        except FloatingPointError:
            scales.append("error")
    return scales


with mt.your_turn() as expect:
    for verdicts, scales in [
        ([True, True, True, True], [4, 8, 8, 16]),
        ([True, False, True, True], [4, 2, 2, 4]),
        ([False, False, False], [2, 1, "error"]),
    ]:
        yours = scales_after(verdicts, GrowingScaler(4, growth_interval=2))
        expect(yours, scales, f"from 4, with an interval of 2, the scales after {verdicts}")

# %% [markdown]
# <details class="solution"><summary>Show the answer</summary>
#
# ```python
# class GrowingScaler(SkippingScaler):
#     def __init__(self, init_scale, growth_interval):
#         super().__init__(init_scale)
#         self.growth_interval = growth_interval
#         self.finite_steps = 0
#
#     def update(self, finite):
#         if finite:
#             self.finite_steps += 1
#             if self.finite_steps == self.growth_interval:
#                 self.loss_scale *= 2
#                 self.finite_steps = 0
#         elif self.loss_scale > 1:
#             self.loss_scale /= 2
#             self.finite_steps = 0
#         else:
#             raise FloatingPointError("training has diverged")
# ```
#
# </details>
#
# ## Step 5: skip together
#
# One thing is missing, and it will matter from chapter 8 on. There several processes, called
# *ranks*, train one model together. Each holds a part of the gradients, so perhaps only one of them
# sees an overflow.
#
# `mt.simulate(fn)` runs a function as two ranks, and returns a list of their two results. Inside
# the function, `dist.get_rank()` is 0 on one and 1 on the other. Any further arguments of
# `mt.simulate` are passed on to the function, and each rank gets its own copy of them. We give rank
# 1 an overflow.


# %%
def verdict_of_each_rank(scaler):
    weight = torch.ones((), requires_grad=True)
    weight.grad = torch.tensor(math.inf if dist.get_rank() == 1 else 1.0)
    return scaler.unscale_([weight])


mt.simulate(verdict_of_each_rank, SkippingScaler(1024))

# %% [markdown]
# Rank 0 would step, and rank 1 would skip. From then on, they would hold parts of different models.
#
# They have to tell each other. `dist.all_reduce(tensor)` replaces a tensor with its sum over all the
# ranks. Each rank waits in that call until all have made it. Chapter 7 builds it.


# %%
def add_up():
    number = torch.tensor(10.0 if dist.get_rank() == 0 else 3.0)
    dist.all_reduce(number)
    return number.item()


mt.simulate(add_up)

# %% [markdown]
# **Your turn.** Each rank has counted its own overflows. Return `True` on every rank if no rank had
# any, and `False` on every rank otherwise. Once it works, try returning `False` early when the
# rank's own count is above 0, and read the error.


# %%
def all_are_finite(own_overflows):
    raise NotImplementedError


def with_counts(counts):
    return mt.simulate(lambda: all_are_finite(counts[dist.get_rank()]))


with mt.your_turn() as expect:
    expect(with_counts([0, 0]), [True, True], "the two verdicts, with no overflow")
    expect(with_counts([0, 3]), [False, False], "the two verdicts, with overflows on rank 1")

# %% [markdown]
# <details class="solution"><summary>Show the answer</summary>
#
# ```python
# def all_are_finite(own_overflows):
#     overflows = torch.tensor(own_overflows)
#     dist.all_reduce(overflows)
#     return overflows.item() == 0
# ```
#
# A rank that returns early never calls `all_reduce`. The other would wait for it for ever.
#
# </details>
#
# ## The scaler, whole
#
# Here are the five steps in one class. It is the first half of a *page*: a short file that holds one
# whole mechanism. This one is
# [`minitrain/simple/mixed_precision.py`](../minitrain/simple/mixed_precision.py).
#
# Three details are new, all in `unscale_`:
#
# - `dist.is_initialized()` says whether there are other ranks. A lone process must not call
#   `all_reduce`.
# - The count is a tensor, on the same device as the parameters. It is read only once, with
#   `item()`. On a GPU, each read has to wait for all the work before it. On a tensor, `~` means
#   "not".
# - `model.parameters()` is a generator, which can be read only once. So we make a list of it.


# %% tags=["solution"] same_as="minitrain/simple/mixed_precision.py"
class LossScaler:
    """Search for the largest loss scale at which the gradients do not overflow."""

    def __init__(self, init_scale: float = 2.0**16, growth_interval: int = 2000) -> None:
        # Multiplying by a power of two changes only a float's exponent, so it rounds nothing.
        self.loss_scale = init_scale
        self.growth_interval = growth_interval
        self.finite_steps = 0  # since the scale last changed

    def scale(self, loss: Tensor) -> Tensor:
        """Return the loss to call `backward` on."""
        return loss.float() * self.loss_scale

    def unscale_(self, parameters: Iterable[Tensor]) -> bool:
        """Bring fp32 gradients back to their true size. Return whether all of them are finite."""
        parameters = list(parameters)
        overflows = torch.zeros((), device=parameters[0].device if parameters else None)
        for parameter in parameters:
            if parameter.grad is not None:
                parameter.grad *= 1 / self.loss_scale
                overflows += ~parameter.grad.isfinite().all()

        # With sharded gradients, perhaps only one rank sees the overflow. All must skip the step.
        if dist.is_initialized():
            dist.all_reduce(overflows)
        return overflows.item() == 0

    def update(self, finite: bool) -> None:
        """Halve the scale after an overflow, and double it after a long stretch without one."""
        if finite:
            self.finite_steps += 1
            if self.finite_steps == self.growth_interval:
                self.loss_scale *= 2
                self.finite_steps = 0
        elif self.loss_scale > 1:
            self.loss_scale /= 2
            self.finite_steps = 0
        else:
            raise FloatingPointError("even unscaled gradients overflow: the model has diverged")


# %% [markdown]
# It gets the same two trials, with an interval of 2 so that we can watch it grow.

# %% name="growing"
scaler = LossScaler(2.0**15, growth_interval=2)
follow(scaler)
diverge(scaler)
print("\ntwo ranks:", mt.simulate(verdict_of_each_rank, LossScaler()))

# %% [markdown]
# The scale falls to the highest that works, and keeps testing the next one up. When the gradients
# shrink, it follows. With the usual interval of 2,000, each such test wastes one batch in 2,001.
#
# `mt.check` runs the course's tests on a class from a cell. They compare it with PyTorch's
# `GradScaler` on many random inputs, in four graded stages. The last is a whole training run.

# %%
report = mt.check(LossScaler)

assert report.score == report.max_score, "the book's LossScaler should pass every stage"

# %% [markdown]
# ## A real model
#
# Why would real gradients be as small as 2⁻³⁰? A language model reads text in small pieces, called
# *tokens*, and has a loss for its guess at each. The loss of a batch is the mean over all its
# tokens. So every gradient in backward is divided by their number, which for Llama 2 was four
# million.
#
# A batch like that would take a laptop minutes. So we compute only a small part of it, a
# *micro-batch* of 512 tokens, and divide its loss by four million. Afterwards we multiply its
# gradient by the number of micro-batches, as if all the others had agreed with it. This imitates the
# mean over many tokens. It does not imitate a large model, so the figures below are this toy's.
#
# The rest comes from chapters 1 and 3:
#
# - `mt.GPT` is the model, and `mt.AdamW` the optimizer. The text is Python's standard library.
# - `training_batch` picks a step's sequences from the text.
# - `loss_share(model, batch, n)` adds up the losses of a micro-batch's tokens, and divides by `n`.
# - `mt.autocast` runs the matrix multiplications in fp16, and leaves the weights in fp32.
# - `mt.emulate_tensor_cores` has a CPU do those as a GPU would, and quickly.
#
# Look at the order of the calls in `train`: scale, backward, unscale, step, update. An overflow
# skips the optimizer's step, but never `update` or `zero_grad`.

# %%
BATCH_TOKENS, STEPS = 4_000_000, 200
tokens = encode(standard_library())
config = mt.GPTConfig(context=32, layers=2, heads=4, width=64)


def backward(model, step, scaler, half=True, batch_tokens=BATCH_TOKENS):
    """Leave a scaled estimate of the large batch's gradient, and return the loss."""
    batch = training_batch(tokens, 16, config.context, seed=0, step=step)
    with mt.emulate_tensor_cores():
        with mt.autocast("cpu", dtype=torch.float16, enabled=half):
            share = loss_share(model, batch, batch_tokens)
        scaler.scale(share).backward()
    for parameter in model.parameters():
        parameter.grad *= batch_tokens / batch.tokens
    return share.item() * batch_tokens / batch.tokens


def new_model():
    torch.manual_seed(0)
    model = mt.GPT(config)
    return model, mt.AdamW(model.parameters(), lr=3e-3, betas=(0.9, 0.99))


def train(scaler, half=True, batch_tokens=BATCH_TOKENS, steps=STEPS):
    (model, optimizer), losses, scales = new_model(), [], []
    for step in range(steps):
        scales.append(scaler.loss_scale)
        losses.append(backward(model, step, scaler, half, batch_tokens))
        finite = scaler.unscale_(model.parameters())
        if finite:
            optimizer.step()
        scaler.update(finite)
        optimizer.zero_grad()
    return model, np.array(losses), np.array(scales)


# %% [markdown]
# ### How small are its gradients?
#
# We train in fp32, where nothing is lost. A scale of 1 changes nothing. Then we record the gradient
# of every linear layer's output. These are what backward passes from layer to layer, so under
# autocast they would be fp16.
#
# To get at them we use two *hooks*, which are functions of ours that PyTorch calls.
# `register_forward_hook` has it call `record` with each output of a layer. `register_hook` has it
# hand us that output's gradient, during backward.
#
# **Predict.** What share of them is too small for fp16 with 512 tokens per step? With four million?
#
# <details><summary>Show the answer</summary>
#
# Under 5% with the toy batch, and over 90% with the large one.
#
# </details>

# %% figure="histogram" alt="Three histograms of gradient sizes against the range of fp16. The toy batch fits, the large batch lies to the left of the range, and scaling moves it into the middle."
model, fp32_losses, _ = train(LossScaler(1.0), half=False)
recorded = []


def record(_layer, _inputs, output):
    output.register_hook(lambda gradient: recorded.append(gradient.flatten()))


for layer in model.modules():
    if isinstance(layer, torch.nn.Linear):
        layer.register_forward_hook(record)

plt.figure(figsize=(8, 3.4))
plt.axvspan(-25, -14, color="0.93")
plt.axvspan(-14, 16, color="0.85")
for x, words in [(-37, "zero in fp16"), (-19.5, "subnormal"), (1, "normal"), (20, "infinite")]:
    plt.text(x, 19, words, ha="center")
lost = {}
for name, batch_tokens, scale in [
    ("512 tokens", 512, 1),
    (f"{BATCH_TOKENS:,} tokens", BATCH_TOKENS, 1),
    ("the same, times $2^{28}$", BATCH_TOKENS, 2**28),
]:
    recorded.clear()
    backward(model, STEPS, LossScaler(scale), half=False, batch_tokens=batch_tokens)
    gradients = torch.cat(recorded)
    gradients = gradients[gradients != 0]  # a few are truly zero, and cannot be lost
    lost[name] = (gradients.half() == 0).float().mean().item()
    counts, edges = np.histogram(gradients.abs().log2(), np.arange(-50, 26))
    plt.stairs(100 * counts / len(gradients), edges, lw=2, label=f"{name}: {lost[name]:.0%} lost")
plt.gca().set(xlim=(-50, 25), ylim=(0, 21), xlabel="size of the gradient (power of two)")
plt.ylabel("share of the entries (%)")
plt.gcf().legend(loc="outside lower center", ncols=3)
plt.show()

toy, large, scaled = lost.values()
assert toy < 0.05 and large > 0.9 and scaled < 0.001, (
    "only the large, unscaled batch should lose its gradients, and it loses over 90% "
    "only if BATCH_TOKENS is in the millions"
)

# %% [markdown]
# The grey bands are what fp16 can hold. The numbers in the lighter one are called *subnormal*, and
# have fewer digits. The hump is about twenty powers of two wide, and fp16 has room for forty. It is
# just in the wrong place. Dividing by more tokens slides it to the left, and scaling slides it
# back.
#
# ### A run that fails, and its rescue
#
# **Predict.** Without scaling, does the large-batch run crash, stand still, or do something else?
#
# <details><summary>Show the answer</summary>
#
# Nothing crashes, and no warning is printed. Adam enlarges the few gradients that survive, so the
# loss even falls at first. But the survivors point the wrong way, and it climbs again.
#
# </details>

# %% figure="rescue" alt="Training loss over 200 steps. The scaled fp16 run lies on top of the fp32 run, and the unscaled run falls at first and then turns upwards."
_, unscaled_losses, _ = train(LossScaler(1.0))
_, scaled_losses, scales = train(LossScaler(2.0**16))
_, toy_losses, _ = train(LossScaler(1.0), batch_tokens=512)


def smooth(losses):
    return np.convolve(losses, np.ones(10) / 10, mode="valid")


plt.plot(smooth(fp32_losses), lw=4, color="0.75", label="fp32")
plt.plot(smooth(scaled_losses), label="fp16, scaled by $2^{16}$")
plt.plot(smooth(unscaled_losses), label="fp16, not scaled")
plt.xlabel("step")
plt.ylabel("training loss (nats per token)")
plt.legend()
plt.show()

runs = {"fp32": fp32_losses, "not scaled": unscaled_losses, "scaled": scaled_losses}
final = {
    name: run[-30:].mean() for name, run in {**runs, "toy batch, not scaled": toy_losses}.items()
}
for name, loss in final.items():
    print(f"{name:22}{loss:.2f}")
assert np.isfinite(unscaled_losses).all() and (scales == 2**16).all(), (
    "neither the unscaled nor the scaled run should overflow, but with few "
    "BATCH_TOKENS a scale of 2**16 can be too high"
)
assert smooth(unscaled_losses).min() < min(unscaled_losses[0], final["not scaled"]) - 0.5, (
    "the unscaled loss should fall and then climb again, which takes enough BATCH_TOKENS "
    "to underflow and enough STEPS to show it"
)
assert abs(final["scaled"] - final["fp32"]) < 0.03, (
    "the scaled run should end where fp32 does, but a fixed scale of 2**16 suits "
    "only a certain range of BATCH_TOKENS"
)
assert abs(final["toy batch, not scaled"] - final["fp32"]) < 0.03, (
    "with a toy batch hardly any gradient underflows, so the unscaled run "
    "should end where fp32 does"
)

# %% [markdown]
# The printed numbers are the mean losses of the last 30 steps. Their unit, the *nat*, says only
# that the loss uses the natural logarithm.
#
# With a toy batch, the unscaled run ends just where fp32 does. That is how this bug gets through
# small tests.
#
# ### The sawtooth
#
# Those runs were shorter than the usual interval, so their scale stood still. Now we shorten the
# interval, and let the scale look after itself. One run starts far too high, and one far too low.
#
# **Predict.** Do they end up at the same scale? What does each pay for its bad start?
#
# <details><summary>Show the answer</summary>
#
# They meet at the ceiling, the highest scale that does not overflow, and keep bumping against it.
# The high start pays one skipped step for each halving. The low start climbs for 120 steps, and
# loses gradients on the way. With the usual interval it would climb for 48,000. So it is better to
# guess high.
#
# </details>

# %% figure="sawtooth" alt="The loss scale of two runs. One starts too high and falls, one starts too low and climbs, and both then bump along the same ceiling."
INTERVAL = 5
found, curves = {}, {}
for exponent in (40, 8):
    _, losses, scales = train(LossScaler(2.0**exponent, INTERVAL))
    skipped = np.flatnonzero(np.diff(scales) < 0)
    [line] = plt.step(range(STEPS), np.log2(scales), where="post", label=f"from $2^{{{exponent}}}$")
    plt.plot(skipped, np.log2(scales[skipped]), "x", color=line.get_color(), markersize=4)
    found[exponent] = np.median(np.log2(scales[-50:]))
    print(f"from 2^{exponent}: {len(skipped)} steps skipped, final loss {losses[-30:].mean():.2f}")
    curves[exponent] = losses
plt.plot([], "kx", label="overflow: step skipped")
plt.xlabel("step")
plt.ylabel("loss scale (power of two)")
plt.legend(loc="lower right")
plt.show()

for losses in curves.values():
    assert losses[-30:].mean() < final["fp32"] + 0.15, (
        "a bad start should cost little loss, but a short INTERVAL or few STEPS "
        "leave too many of the steps skipped"
    )
assert abs(found[40] - found[8]) <= 1, (
    "the two scales should meet at the ceiling, but the low one doubles only once per "
    "INTERVAL and needs enough STEPS to get there"
)

# %% [markdown]
# ## Your turn: the whole class
#
# Now write the scaler yourself, without scrolling up. This is all that it has to do:
#
# - It keeps its scale in the attribute `loss_scale`. That need not be a whole number.
# - `scale(loss)` returns the loss in fp32, times the scale. It leaves `loss` itself as it was.
# - `unscale_(parameters)` divides each gradient that there is. It returns `True` if all of them are
#   finite on all ranks, and `False` if not. It must also work in a lone process, where
#   `dist.is_initialized()` is `False`. A rank may have no parameters, and a gradient no elements.
# - `update(finite)` doubles the scale after `growth_interval` finite steps in a row, and halves it
#   after an overflow. Either change starts the count again. An overflow at a scale of 1 or less
#   raises `FloatingPointError`.
#
# The last stage trains a model with your scaler, on one to four ranks. At some steps, one, several
# or all of them overflow. Every rank must reach the weights that `GradScaler` reaches.
#
# Run the cell as often as you like. It shows the first failure, on the smallest input that fails.
# `print` and `breakpoint()` work inside your methods.
#
# You can also write in a file, and check it with `minitrain course check FILE.py` in a terminal.
# The file needs its own imports, and the book's name for the class, `LossScaler`.


# %%
class MyLossScaler:
    def __init__(self, init_scale=2.0**16, growth_interval=2000):
        raise NotImplementedError

    def scale(self, loss):
        raise NotImplementedError

    def unscale_(self, parameters):
        raise NotImplementedError

    def update(self, finite):
        raise NotImplementedError


my_report = mt.check(LossScaler=MyLossScaler)

# %% [markdown]
# ### Beside PyTorch's
#
# Last, we train with your scaler and with `torch.amp.GradScaler`. Until yours passes, the book's
# takes its place. PyTorch's has `step(optimizer)`, which unscales, and then steps or skips. Both
# start far too high, so that they have to skip some steps.

# %%
has_passed = my_report.score == my_report.max_score
whose, Scaler = ("yours", MyLossScaler) if has_passed else ("the book's", LossScaler)
model, losses, scales = train(Scaler(2.0**40, growth_interval=5), steps=40)

stock = torch.amp.GradScaler("cpu", init_scale=2.0**40, growth_interval=5)
(twin, optimizer), stock_losses, stock_scales = new_model(), [], []
for step in range(40):
    stock_scales.append(stock.get_scale())
    stock_losses.append(backward(twin, step, stock))
    stock.step(optimizer)
    stock.update()
    optimizer.zero_grad()

for name, loss, history in [(whose, losses, scales), ("PyTorch's", stock_losses, stock_scales)]:
    skips, exponent = (np.diff(history) < 0).sum(), math.log2(history[-1])
    print(f"{name:11} {skips} steps skipped, scale 2^{exponent:.0f}, loss {loss[-1]:.6f}")
same = all(a.equal(b) for a, b in zip(model.parameters(), twin.parameters(), strict=True))
print("the same weights, to the last bit:", same)

assert same, "both scalers follow one rule, so they should train to the same bits"

# %% [markdown]
# The gradients now arrive safely. [Notebook 5](05_master_weights.ipynb) stores the weights in fp16
# too, and meets the next thing that rounding can lose: the updates.
