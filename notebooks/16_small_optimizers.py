# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # 16. Small optimizers
#
# To train one weight with Adam, we keep four numbers: the weight, its gradient, and two running
# averages. In fp32, with 4 bytes for each, that is 16 bytes per parameter.
#
# In this notebook you bring that down to 6. First all four numbers go into two bytes each, and then the
# two averages go into one byte each. The obvious way fails both times, and you mend it.
# [Chapter 16](../chapters/16_small_optimizers/README.md) has the proofs, and runs with five seeds.
#
# Run the cells in order. At **Predict**, guess before you run. At **Your turn**, fill in a blank and
# run its cell, which checks your code. You may skip those: all the other cells run the book's code.
# Names in capitals are knobs to turn. An `assert` states what the text claims, so a knob may trip it.

# %%
import hashlib
import math
from functools import partial

import matplotlib.pyplot as plt
import torch
from torch import Tensor, nn

import minitrain as mt
from minitrain.corpus import standard_library
from minitrain.data import encode, training_batch
from minitrain.loss import accumulate_gradients
from minitrain.measure.plots import use_book_style

use_book_style()  # the colours and sizes of the book's figures

# %% [markdown]
# ## What Adam keeps
#
# Adam's two running averages are called *moments*. The first is the mean of the recent gradients, and
# the second is the mean of their squares. The two *betas* say how much of the old average is kept at
# each step.
#
# Adam then moves the weight by the learning rate, times the first moment, divided by the root of the
# second. Both averages start at zero, so at first they are too small. Dividing by `1 - beta**step`
# corrects that.

# %%
BETAS = (0.9, 0.999)


def moving_averages(mean, mean_square, gradient, betas):
    """Return the two moments after this gradient. `a.lerp(b, w)` goes a share w from a to b."""
    return mean.lerp(gradient, 1 - betas[0]), mean_square.lerp(gradient**2, 1 - betas[1])


def adam_update(mean, mean_square, step, lr, betas):
    """Return what Adam subtracts from the weights."""
    typical_size = (mean_square / (1 - betas[1] ** step)).sqrt() + 1e-8  # 1e-8 is Adam's epsilon
    return lr * mean / (1 - betas[0] ** step) / typical_size


def show(label, values):
    print(f"{label:22}" + "".join(f"{value:10.3g}" for value in values))


gradient = torch.tensor([1.0, -0.02, 0.0001])
mean, mean_square = moving_averages(torch.zeros(3), torch.zeros(3), gradient, BETAS)
show("gradient", gradient)
show("first moment", mean)
show("second moment", mean_square)
show("update", adam_update(mean, mean_square, step=1, lr=0.001, betas=BETAS))

# %% [markdown]
# Whatever the size of its gradient, each weight moves by about the rate. So updates are small numbers.
#
# ## An update that vanishes
#
# bf16 is a format of two bytes. It has the range of fp32, but far fewer digits. After 1, the next
# number that it can hold is 1 + 1/128. We call the distance between two such neighbours the *gap*.
#
# **Predict.** We add 0.0001 to a bf16 weight of 1, a thousand times. Where does it end?
#
# <details><summary>Show the answer</summary>
#
# At 1. The nearest bf16 number to 1.0001 is 1, and the same happens at every step.
#
# </details>

# %%
weight = torch.ones((), dtype=torch.bfloat16)
for _ in range(1000):
    weight = (weight.float() + 0.0001).bfloat16()
print("it should be 1.1, and it is", weight.item())

# %% [markdown]
# Chapter 5 cured this with a second copy of each weight, in fp32. But that takes more memory, not less.
#
# ## Step 1: round at random
#
# Each error is tiny. The trouble is that it is the *same* error every time. So let us toss a coin.
# If a number lies a quarter of the way from one neighbour to the next, we send it to the far one a
# quarter of the time. On average, it is then exactly right. This is *stochastic rounding*.
#
# **Your turn.** Try it on whole numbers first, where the gap is 1. `noise` has a random number
# between 0 and 1 for each element of `x`. One addition and one `floor()` will do. The check uses
# evenly spread noise, and counts the results.


# %%
def round_to_whole(x, noise):
    raise NotImplementedError


with mt.your_turn() as expect:
    noise = (torch.arange(100) + 0.5) / 100
    for number, counts in [(2.25, {2: 75, 3: 25}), (7.0, {7: 100}), (-0.1, {-1: 10, 0: 90})]:
        results = round_to_whole(torch.full((100,), number), noise).tolist()
        found = {result: results.count(result) for result in sorted(set(results))}
        expect(found, counts, f"how often each result comes, in 100 roundings of {number}")

# %% [markdown]
# <details class="solution"><summary>Show the answer</summary>
#
# ```python
# def round_to_whole(x, noise):
#     return (x + noise).floor()
# ```
#
# 2.25 reaches 3 only if the noise is at least 0.75, which happens a quarter of the time.
#
# </details>
#
# In bf16 the gap is not always the same: it doubles at every power of two. Luckily, the bits take
# care of that. `view(torch.int32)` shows the 32 bits of an fp32 number as an integer, without
# changing them.

# %%
for number in (1.0, 1 + 0.25 / 128, 1 + 0.5 / 128, 1 + 1 / 128):
    bits = f"{torch.tensor(number).view(torch.int32).item():032b}"
    print(f"{number:.5f}  upper half {bits[:16]}  lower half {bits[16:]} = {int(bits[16:], 2):6,}")

# %% [markdown]
# The first and the last of these are neighbours in bf16. A bf16 number is simply the upper half of
# an fp32 number. The lower half says how far the number lies towards the next neighbour, in
# 65,536ths of the gap.
#
# So the lower half plays the part of the digits after the point. We add noise from 0 to 65,535,
# which may carry 1 into the upper half. Then `>> 16` drops the lower half, as `floor` did.
#
# The package's function has one more line, which keeps a NaN from being changed into a number.


# %% tags=["solution"] same_as="minitrain/precision/stochastic.py"
def round_stochastically(x: Tensor, noise: Tensor) -> Tensor:
    """Round fp32 to bf16, given int32 `noise` of the same shape, uniform from 0 to 65,535.

    bf16 is the upper half of fp32's bits. Added to the lower half, the noise carries into the upper
    with a chance of (lower half) / 65,536, which is how far `x` lies towards its outer neighbour.
    """
    # Some NaNs have all their bits set, and a carry would turn those into zero. Use the usual one.
    bits = x.nan_to_num(math.nan, math.inf, -math.inf).view(torch.int32)
    return ((bits + noise) >> 16).to(torch.int16).view(torch.bfloat16)


quarter_way = torch.full((4,), 1 + 0.25 / 128)
noise = torch.tensor([0, 49151, 49152, 65535], dtype=torch.int32)
print(round_stochastically(quarter_way, noise).tolist())

# %% [markdown]
# ## Step 2: noise that everyone agrees on
#
# Our first attempt draws the noise from torch's random generator. We give the thousand updates to a
# thousand weights, to see their mean and their *spread*, or standard deviation.
#
# We also do it twice. In chapter 7, several processes called *ranks* each hold a copy of the model.
# The copies stay equal only because all take the same steps. But each rank's generator has a seed
# of its own.


# %% name="two_roundings"
def round_with_the_generator(x):
    return round_stochastically(x, torch.randint(2**16, x.shape, dtype=torch.int32))


def after_many_updates(rounded, seed):
    """Add 0.0001 a thousand times to each of a thousand bf16 weights of 1."""
    torch.manual_seed(seed)
    weights = torch.ones(1000, dtype=torch.bfloat16)
    for _ in range(1000):
        weights = rounded(weights.float() + 0.0001)
    return weights.double()


print(f"{'':12}{'mean':>7}{'spread':>9}{'weights on which two ranks differ':>36}")
for name, rounded in [("to nearest", Tensor.bfloat16), ("stochastic", round_with_the_generator)]:
    first, second = after_many_updates(rounded, seed=0), after_many_updates(rounded, seed=1)
    differing = (first != second).double().mean()
    print(f"{name:12}{first.mean():7.3f}{first.std():9.3f}{differing:36.0%}")

# %% [markdown]
# The mean is right. But the two copies have drifted apart, and nothing will bring them together again.
#
# So we use no generator. We *compute* the noise with a *hash*: a function that scrambles its input
# so well that the result looks random. The same input always gives the same result, on any rank.
#
# `noise_at` takes the *places* of some elements in their tensor, such as 0, 1 and 2. It also takes
# a few more integers, the *key*. Python's `sha256` turns the key into two numbers, which are added
# to the places. In between, multiplications mix low bits into high ones, and `x ^= x >> n` mixes
# high bits into low ones. The constants are just ones that mix well.


# %% same_as="minitrain/precision/stochastic.py"
def noise_at(places: Tensor, *key: int) -> Tensor:
    """Return the noise for these int32 places in a tensor. Another `key` gives unrelated noise.

    It is a hash, and not a generator with a state. So whoever holds an element can work out its
    noise: on any rank, in any order, and again after a run has been resumed.
    """
    digest = hashlib.sha256(" ".join(map(str, key)).encode()).digest()
    first, second = (int.from_bytes(digest[i : i + 4], "little", signed=True) for i in (0, 4))
    # Each line can be undone, so if the key is uniform, the result is too. Products wrap around.
    x = places + first
    x ^= (x >> 16) & 0xFFFF
    x *= 0x7FEB352D
    x += second
    x ^= (x >> 15) & 0x1FFFF
    x *= 0x5BD1E995
    return (x >> 16) & 0xFFFF


# %%
def places_in(tensor):
    return torch.arange(tensor.numel(), dtype=torch.int32)


places = places_in(torch.empty(5))
print("key 1:             ", noise_at(places, 1).tolist())
print("key 2:             ", noise_at(places, 2).tolist())
print("key 1, places 2 on:", noise_at(places[2:], 1).tolist())

# %% [markdown]
# The last line matters in chapter 8, where a rank holds only a part of each tensor. It still gets
# the noise that those elements would have had in the whole one.
#
# **Your turn.** Choose the key. `x` is a flat fp32 tensor, which belongs to the optimizer's
# parameter number `number`, at the step `step`. Round it, so that each rounding gets fresh noise,
# and yet two ranks agree.


# %%
def round_parameter(x, step, number):
    raise NotImplementedError


with mt.your_turn() as expect:
    half_way = torch.full((1000,), 1 + 0.5 / 128)
    once = round_parameter(half_way, step=1, number=2)
    expect(once.unique(), [1, 1 + 1 / 128], "the results for 1,000 numbers half-way between two")
    for step, number, same in [(1, 2, True), (2, 2, False), (1, 3, False), (2, 1, False)]:
        again = round_parameter(half_way, step, number)
        expect(
            again.equal(once), same, f"whether {step=}, {number=} rounds as step=1, number=2 does"
        )

# %% [markdown]
# <details class="solution"><summary>Show the answer</summary>
#
# ```python
# def round_parameter(x, step, number):
#     return round_stochastically(x, noise_at(places_in(x), step, number))
# ```
#
# Without the step, a weight that failed to move once would fail for ever. Without the number, all
# tensors would jump in the same places.
#
# </details>
#
# Let us watch the thousand weights move, with that noise.
#
# **Predict.** What does the path of a single weight look like?
#
# <details><summary>Show the answer</summary>
#
# A staircase. An update is 1/78 of the gap, so a weight waits for about 78 steps, and then jumps a
# whole gap.
#
# </details>

# %% figure="walk" alt="Eight weights climb in random jumps of one gap. The mean of a thousand climbs in a straight line from 1 to 1.1, while a weight that is rounded to nearest stays at 1."
UPDATE, STEPS, GAP = 0.0001, 1000, 2**-7


def walk(rounded):
    history = [torch.ones(1000, dtype=torch.bfloat16)]
    for step in range(STEPS):
        history.append(rounded(history[-1].float() + UPDATE, step))
    return torch.stack(history).double()


nearest = walk(lambda x, step: x.bfloat16())
stochastic = walk(lambda x, step: round_stochastically(x, noise_at(places_in(x), step)))

plt.plot(stochastic[:, :8], color="0.7", linewidth=0.7)
plt.plot([], color="0.7", linewidth=0.7, label="stochastic: eight of the weights")
plt.plot(stochastic.mean(dim=1), label="stochastic: the mean of all")
plt.plot(nearest[:, 0], label="to nearest")
plt.xlabel("updates")
plt.ylabel("weight")
plt.legend()
plt.show()

end, distance = stochastic[-1], STEPS * UPDATE
spread = (distance * GAP) ** 0.5
print(f"mean {end.mean():.3f}, spread {end.std():.3f}, and by the formula {spread:.3f}")
assert (nearest == 1).all() and abs(end.mean() - 1 - distance) < 3 * spread / len(end) ** 0.5, (
    "rounding to nearest stands still only for an UPDATE under half the gap, and the "
    "stochastic mean should follow the exact sum"
)
assert 0.9 * spread < end.std() < 1.1 * spread, (
    "the spread follows the formula only if UPDATE is far below GAP and the weights stay "
    "between 1 and 2, where GAP is bf16's gap"
)

# %% [markdown]
# The price of being right on average is that spread. It is the square root of the distance times
# the gap. So the further a weight goes, the less the noise matters in proportion.
#
# ## Step 3: Adam in bf16
#
# Do the moments need stochastic rounding too? Take a second moment of 1, and let the gradients be
# zero from now on. Each step should multiply it by 0.999.
#
# **Predict.** Where is it after a thousand steps, in bf16?
#
# <details><summary>Show the answer</summary>
#
# It should be at 0.37. Rounded to nearest, it is still 1, because 0.999 is nearer to 1 than to the bf16
# number below. Adam would never notice that the gradients have shrunk.
#
# </details>

# %%
to_nearest = at_random = torch.ones(1000, dtype=torch.bfloat16)
for step in range(1000):
    to_nearest = (to_nearest.float() * 0.999).bfloat16()
    at_random = round_stochastically(
        at_random.float() * 0.999, noise_at(places_in(at_random), step)
    )
print(
    f"exact {0.999**1000:.2f}, to nearest {to_nearest.mean():.2f}, at random {at_random.mean():.2f}"
)

# %% [markdown]
# So all three are rounded at random. The arithmetic of a step stays in fp32, and only what is
# *kept* is bf16.
#
# We subclass PyTorch's `Optimizer`. It keeps the parameters and their settings in `param_groups`,
# and gives us a dictionary for each parameter in `state`. We allow just one group, and leave out
# weight decay. The moments are handled by a method of their own, `advance`, because we will replace
# it later.


# %% tags=["solution"]
class StochasticAdam(torch.optim.Optimizer):
    def __init__(self, parameters, lr, betas=BETAS):
        super().__init__(parameters, {"lr": lr, "betas": betas})

    @torch.no_grad()
    def step(self):
        [group] = self.param_groups
        for number, weight in enumerate(group["params"]):
            if weight.grad is None:
                continue
            state = self.state[weight]
            step = state["step"] = state.get("step", 0) + 1
            noise = noise_at(places_in(weight), step, number)

            moments = self.advance(state, weight.grad.flatten().float(), group["betas"], noise)
            update = adam_update(*moments, step, group["lr"], group["betas"])
            new_weight = weight.flatten().float() - update
            if weight.dtype == torch.bfloat16:
                new_weight = round_stochastically(new_weight, noise)
            weight.copy_(new_weight.view(weight.shape))

    def advance(self, state, gradient, betas, noise):
        """Take the gradient into the moments, and keep them in bf16. Return them unrounded."""
        mean = mean_square = torch.zeros_like(gradient)
        if state["step"] > 1:
            mean, mean_square = state["mean"].float(), state["mean_square"].float()
        mean, mean_square = moving_averages(mean, mean_square, gradient, betas)
        state["mean"] = round_stochastically(mean, noise)
        state["mean_square"] = round_stochastically(mean_square, noise)
        return mean, mean_square


plain_adam = partial(mt.AdamW, weight_decay=0)  # chapter 1's, with the bits of PyTorch's

for name, make_optimizer in [("plain Adam", plain_adam), ("StochasticAdam", StochasticAdam)]:
    weights = nn.Parameter(torch.ones(1000, dtype=torch.bfloat16))
    optimizer = make_optimizer([weights], lr=0.0001)
    for _ in range(1000):
        weights.grad = -torch.ones_like(weights)
        optimizer.step()
    print(f"{name:15} takes bf16 weights from 1 to {weights.float().mean():.3f} on average")

# %% [markdown]
# We are at 8 bytes per parameter, and half of that is the moments.
#
# ## Step 4: a moment in one byte
#
# The moments only steer the step, so perhaps they need not be precise. A byte can hold 256
# different integers. So let us divide a tensor's range into equal parts, and keep only the number
# of the nearest mark. That is a *linear code*. The first moment may be negative, so it gets 127
# parts on each side of zero.


# %% same_as="chapters/16_small_optimizers/failure.py"
def through_a_byte(x, top):
    """Return what is left of `x` if each number is kept as an integer no larger than `top`."""
    unit = x.abs().max().clamp(min=1e-30) / top
    return (x / unit).round() * unit


class LinearAdamW(mt.AdamW):
    """It only pretends to save memory: the moments stay fp32, with the values that bytes allow."""

    def step(self):
        super().step()
        for state in self.state.values():
            state["exp_avg"] = through_a_byte(state["exp_avg"], top=127)  # one bit is the sign
            state["exp_avg_sq"] = through_a_byte(state["exp_avg_sq"], top=255)


# %% [markdown]
# We test it on two weights. The first always has a gradient of 1. The second has a gradient of
# 0.02, and then one of 0. They are padded with zeros to a tensor of 256, for later.
#
# **Predict.** Plain Adam's second step for that weight is 0.67 times the rate. How far off is the
# linear code?
#
# <details><summary>Show the answer</summary>
#
# By a factor of over a million.
#
# </details>


# %%
def steps_of_the_second(make_optimizer, gradients, betas=BETAS):
    """Return its steps at a rate of 1, beside a weight whose gradient is always 1."""
    weight, steps = nn.Parameter(torch.zeros(256)), []
    optimizer = make_optimizer([weight], lr=1, betas=betas)
    for gradient in gradients:
        before, weight.grad = weight[1].item(), torch.zeros(256)
        weight.grad[:2] = torch.tensor([1, gradient])
        optimizer.step()
        steps.append(before - weight[1].item())
    return steps


def show_steps(name, make_optimizer, gradients):
    first, second = steps_of_the_second(make_optimizer, gradients)
    print(f"{name:14} gradients {gradients}, steps {first:.2f} and {second:,.2f}")


show_steps("plain Adam", plain_adam, [0.02, 0])
show_steps("linear code", partial(LinearAdamW, weight_decay=0), [0.02, 0])
print("1 and 0.02 in a byte:", through_a_byte(torch.tensor([1, 0.02]), top=127))
print("and their squares:   ", through_a_byte(torch.tensor([1, 0.02]) ** 2, top=255))

# %% [markdown]
# The gradient of 0.02 survives, roughly. But its square is 0.0004, and that is rounded to zero.
# Adam *divides* by the root of the second moment, so it divides by nothing but its epsilon.
#
# Squares span twice as many powers of ten as the gradients do. What a second moment needs is range,
# much more than precision. We get it in two ways.
#
# ## Step 5: a scale for each block
#
# One large number sets the size of the parts for its whole tensor. To limit the harm, we cut the
# tensor into *blocks*, which here are just runs of neighbouring numbers. Each block gets a *scale*
# of its own: its largest magnitude. Divided by that, all its numbers lie between −1 and 1.
#
# **Your turn.** Return the blocks divided by their scales, as rows, and also the scales.
# `x.view(-1, block)` cuts a flat tensor into rows. Let no scale be below 1e-12, or a block of zeros
# would give 0 / 0.


# %%
def scaled_blocks(x, block):
    raise NotImplementedError


with mt.your_turn() as expect:
    rows, scales = scaled_blocks(torch.tensor([2.0, 0.5, -800, 100, 0, 0]), block=2)
    expect(scales.flatten(), [2, 800, 1e-12], "the three scales", tolerance=1e-6)
    expect(rows, [[1, 0.25], [-1, 0.125], [0, 0]], "the scaled blocks", tolerance=1e-6)

# %% [markdown]
# <details class="solution"><summary>Show the answer</summary>
#
# ```python
# def scaled_blocks(x, block):
#     blocks = x.view(-1, block)
#     scales = blocks.abs().amax(dim=1).clamp(min=1e-12)
#     return blocks / scales[:, None], scales
# ```
#
# </details>
#
# Now we need to round only numbers between −1 and 1. We write the values that we allow into a
# table, the *codebook*. Each number is stored as the index of the nearest value, which is its
# *code*. All this is called *block-wise quantisation*.
#
# In `encode`, `torch.bucketize` counts how many of the table's values lie at or below each number.
# That finds the number's two neighbours, `low` and `high`. We take the upper one if it is at least
# half-way there.


# %% tags=["solution"] same_as="minitrain/quantized/blocks.py"
class Codebook:
    """Up to 256 fp32 `values` between -1 and 1, in rising order."""

    def __init__(self, values: Tensor) -> None:
        self.values = values

    def encode(self, x: Tensor) -> Tensor:
        """Return the index of the nearest value to each number, as uint8. A tie goes upward."""
        values = self.values
        below = (torch.bucketize(x, values, right=True) - 1).clamp(0, len(values) - 2)
        low, high = values[below], values[below + 1]
        return (below + (x - low >= (high - low) / 2)).to(torch.uint8)

    def decode(self, codes: Tensor) -> Tensor:
        return self.values.index_select(0, codes.flatten().int()).view(codes.shape)


def quantize(x: Tensor, codebook: Codebook, block: int) -> tuple[Tensor, Tensor]:
    """Return the codes and the scales of a flat fp32 tensor that is a whole number of blocks."""
    blocks = x.view(-1, block)
    scales = blocks.abs().amax(dim=1).clamp(min=1e-12)  # or a block of zeros would give 0 / 0
    return codebook.encode(blocks / scales[:, None]).flatten(), scales


def dequantize(codes: Tensor, scales: Tensor, codebook: Codebook) -> Tensor:
    """Return the flat fp32 tensor that these codes and scales stand for."""
    return codebook.decode(codes.view(len(scales), -1)).mul_(scales[:, None]).flatten()


five_values = Codebook(torch.tensor([-1, -0.25, 0, 0.25, 1]))
numbers = torch.tensor([2, 0.4, 0, -800, 100, 250])
show("the numbers", numbers)
for block in (6, 3):
    codes, scales = quantize(numbers, five_values, block)
    print(f"\nin blocks of {block}, with the scales {scales.tolist()}")
    show("  codes", codes)
    show("  decoded", dequantize(codes, scales, five_values))

# %% [markdown]
# Under one scale, the first three numbers are lost. In a block of their own, they survive. Real
# blocks have 256 numbers, so a scale of four bytes adds only 0.016 bytes to each.
#
# ## Step 6: spend the values unevenly
#
# Nothing says that a codebook's values must be evenly spaced. Call the range from 0.1 to 1 a
# *decade*, the range from 0.01 to 0.1 the next, and so on. The *dynamic code* gives half of its
# values to the top decade, a quarter to the next, and so on for seven decades.


# %% same_as="minitrain/quantized/blocks.py" name="two_codes"
def dynamic_values(signed: bool) -> Tensor:
    """Return 256 values that span seven powers of ten, and are finest near the top.

    Each decade is cut into equal parts, twice as many as the decade below it has, and the values
    are their midpoints. With 0 and 1 that makes 256. A sign takes half of the parts.
    """
    values = [torch.tensor([0.0, 1.0], dtype=torch.float32, device="cpu")]
    for decade in range(7):
        parts = 2**decade if signed else 2 ** (decade + 1)
        edges = torch.linspace(0.1, 1, parts + 1, dtype=torch.float32, device="cpu")
        midpoints = (edges[:-1] + edges[1:]) / 2 * 10.0 ** (decade - 6)
        values += [midpoints, -midpoints] if signed else [midpoints]
    return torch.cat(values).sort().values


SIGNED = Codebook(dynamic_values(signed=True))  # for first moments
UNSIGNED = Codebook(dynamic_values(signed=False))  # for second moments, which are never negative

five = torch.tensor([1, 0.3, 0.02, 0.002, 0.0001])
for name, x, top, codebook in [("gradient", five, 127, SIGNED), ("square", five**2, 255, UNSIGNED)]:
    show(name, x)
    show("  in the linear code", through_a_byte(x, top))
    show("  in the dynamic code", dequantize(*quantize(x, codebook, block=5), codebook))

# %% [markdown]
# The square of 0.02 is now right to within a few per cent. Let us see the two codes over their
# whole range.
#
# **Predict.** Below which size does each code round a number to zero? Where is the linear code the
# better one?
#
# <details><summary>Show the answer</summary>
#
# The linear code loses everything under half of one part, which is 1/510. The dynamic code reaches
# four decades further down. It pays for that in the top decade, where the linear code is finer.
#
# </details>

# %% figure="codes" alt="The largest relative error against a number's size. The linear code's reaches 100% at 0.002, while the dynamic code's is a little larger in the top decade, but reaches 100% only at about one ten-millionth."
codebooks = {"dynamic": UNSIGNED, "linear": Codebook(torch.linspace(0, 1, 256))}
x, worst, least = torch.logspace(-8, 0, 160 * 500).view(160, 500), {}, {}
for name, codebook in codebooks.items():
    decoded = codebook.decode(codebook.encode(x))
    worst[name], least[name] = ((decoded - x).abs() / x).amax(dim=1), x[decoded > 0].min()
    plt.loglog(x[:, 250], 100 * worst[name], label=name)
    print(f"the {name} code loses all below {least[name]:.1e}")
plt.yticks([0.1, 1, 10, 100], ["0.1%", "1%", "10%", "100%"])
plt.minorticks_off()
plt.xlabel("a number, divided by its scale")
plt.ylabel("largest error nearby")
plt.legend()
plt.show()

assert 1.9e-3 < least["linear"] < 2e-3 and 1.6e-7 < least["dynamic"] < 1.7e-7, (
    "the linear code must lose all below 1/510, and the dynamic code all below about 1.6e-7"
)
assert (worst["linear"] < worst["dynamic"])[x[:, 0] > 0.1].all(), (
    "the linear code must be the finer one in the top decade"
)

# %% [markdown]
# ## Step 7: 8-bit Adam
#
# The optimizer is the one that we have, with another `advance`. It decodes the moments, takes in
# the gradient, and encodes them again. A tensor that is not a whole number of blocks keeps its
# moments in bf16. Those are small ones, such as biases.
#
# Pass over the method `guard` for a moment. It does nothing yet.

# %% tags=["solution"]
BLOCK = 256


class UnguardedAdam8bit(StochasticAdam):
    def advance(self, state, gradient, betas, noise):
        if len(gradient) % BLOCK != 0:
            return super().advance(state, gradient, betas, noise)
        old_mean = old_mean_square = torch.zeros_like(gradient)
        if state["step"] > 1:
            old_mean = dequantize(state["mean"], state["mean_scales"], SIGNED)
            old_mean_square = dequantize(state["mean_square"], state["square_scales"], UNSIGNED)

        mean, mean_square = moving_averages(old_mean, old_mean_square, gradient, betas)
        self.guard(mean_square, old_mean, old_mean_square, state["step"] - 1, betas)

        state["mean"], state["mean_scales"] = quantize(mean, SIGNED, BLOCK)
        state["mean_square"], state["square_scales"] = quantize(mean_square, UNSIGNED, BLOCK)
        return mean, mean_square

    def guard(self, mean_square, old_mean, old_mean_square, steps, betas):
        """Leave the second moment as it is."""


# %% [markdown]
# **Predict.** We try the gradient of 0.02 again, and then one of 0.0001. Look back at the last
# column of the table. What happens to each?
#
# <details><summary>Show the answer</summary>
#
# The first is mended. But 0.0001 still has a code, while its square has none. So that weight is
# thrown 4,200 times as far as the rate. We have made the explosion rare, but not impossible.
#
# </details>

# %%
show_steps("8-bit", UnguardedAdam8bit, [0.02, 0])
show_steps("8-bit", UnguardedAdam8bit, [0.0001, 0])

# %% [markdown]
# ## Step 8: a floor under the second moment
#
# We can tell that such a state is wrong, because both moments come from the same gradients. If
# their mean is large, their squares cannot all have been zero. So the first moment gives us a
# *floor*: a least value that we accept for the second. There are two cases.
#
# - The second moment is not zero. With the usual betas, an exact one is always at least 0.019 times
#   the square of the first. The chapter derives that. Anything lower must be the work of rounding.
# - The second moment has been lost altogether. Then we assume that the gradient was steady, which
#   makes the step about as large as the rate.
#
# In the code, `sign()` is 1 in the first case and 0 in the second, so it chooses between the two
# factors.

# %% same_as="minitrain/quantized/adamw8bit.py"
Betas = tuple[float, float]


def floor_of(mean: Tensor, mean_square: Tensor, steps: int, betas: Betas) -> Tensor:
    """Return the least second moment to accept in the next step, from the moments after `steps`.

    Squares span twice as many decades as the gradients do. So a second moment can be rounded to
    zero, or get stuck on a low code, while the mean lives on. Adam would divide by almost nothing.
    """
    beta1, beta2 = betas
    # Whatever the gradients were, exact moments have mean_square >= possible * mean**2.
    possible = max(0, beta2 - beta1**2) * (1 - beta2) / (1 - beta1) ** 2 / (beta2 or 1)
    # Where it has been lost altogether, assume a steady gradient, whose step is just the rate.
    steady = (1 - beta2**steps) / (1 - beta1**steps) ** 2 if steps else 0.0
    factor = mean_square.sign().mul_(possible - steady).add_(steady)  # `where` takes far longer
    return factor.mul_(mean).mul_(mean).mul_(beta2)


# %%
class Adam8bit(UnguardedAdam8bit):
    def guard(self, mean_square, old_mean, old_mean_square, steps, betas):
        mean_square.clamp_(min=floor_of(old_mean, old_mean_square, steps, betas))


optimizers = {"plain Adam": plain_adam, "without floor": UnguardedAdam8bit, "with floor": Adam8bit}
for name, make_optimizer in optimizers.items():
    show_steps(name, make_optimizer, [0.0001, 0])

exact, thrown, floored = (steps_of_the_second(make, [0.0001, 0])[1] for make in optimizers.values())
assert round(exact, 2) == round(floored, 2) == 0.67 and round(thrown, -2) == 4200, (
    "the text's steps of 0.67 with the floor and 4,200 without it are for BETAS of 0.9 and 0.999"
)

# %% [markdown]
# ## Experiments
#
# ### A real model
#
# We train chapter 1's `mt.GPT` on Python's standard library.
#
# - `training_batch` picks a step's sequences from the text.
# - `accumulate_gradients` runs forward and backward on them, and returns the loss.
# - `mt.emulate_tensor_cores` has a CPU multiply bf16 matrices as a GPU would, and quickly.
#
# The rate is as low as it is in fine-tuning, where a model that is already trained gets a little
# more training.
#
# **Predict.** Which of the five runs keep up with fp32?
#
# <details><summary>Show the answer</summary>
#
# The two that we have built. With plain Adam, bf16 loses most of its updates, and lags behind. With
# the linear code, the loss leaves the picture.
#
# </details>

# %% alt="Training loss over 100 steps. The runs with stochastic rounding and with 8-bit moments lie on top of the fp32 run. Plain bf16 falls more slowly, and the linear code shoots up out of the picture."
CONFIG, RATE = mt.GPTConfig(context=32, layers=2, heads=2, width=64), 5e-5
text = encode(standard_library())


def train(make_optimizer, dtype, lr=RATE, steps=100):
    torch.manual_seed(0)
    model, losses = mt.GPT(CONFIG).to(dtype), []
    optimizer = make_optimizer(model.parameters(), lr=lr)
    for step in range(steps):
        batch = training_batch(text, 8, CONFIG.context, seed=0, step=step)
        optimizer.zero_grad()
        with mt.emulate_tensor_cores():
            losses.append(accumulate_gradients(model, batch, 8))
        optimizer.step()
    return torch.tensor(losses), optimizer


def bytes_per_parameter(optimizer):
    total = count = 0
    for weight, state in optimizer.state.items():
        tensors = [weight, weight.grad, *filter(torch.is_tensor, state.values())]
        total, count = total + sum(tensor.nbytes for tensor in tensors), count + weight.numel()
    return total / count


final = {}
for name, make_optimizer, dtype, style in [
    ("fp32", plain_adam, torch.float32, {"lw": 5, "color": "0.8"}),
    ("bf16, plain Adam", plain_adam, torch.bfloat16, {"color": "C1"}),
    ("fp32, linear code", partial(LinearAdamW, weight_decay=0), torch.float32, {"color": "C2"}),
    ("bf16, StochasticAdam", StochasticAdam, torch.bfloat16, {"color": "C0"}),
    ("bf16, Adam8bit", Adam8bit, torch.bfloat16, {"color": "C4", "linestyle": "--"}),
]:
    losses, optimizer = train(make_optimizer, dtype)
    plt.plot(losses, label=name, **style)
    final[name] = losses[-20:].mean().item()
    size = f"{bytes_per_parameter(optimizer):.2f} bytes per parameter"
    print(f"{name:21} loss {final[name]:<#10.3g}", "" if "linear" in name else size)
plt.gca().set(xlabel="step", ylabel="training loss (nats per token)", ylim=(3, 6))
plt.legend(loc="upper left", bbox_to_anchor=(1, 1))
plt.show()

fp32, plain_bf16, linear, *ours = final.values()
assert all(abs(loss - fp32) < 0.03 for loss in ours), "both of our optimizers should keep up"
assert plain_bf16 > fp32 + 0.1 and not linear < 6, (
    "plain bf16 should lag, which takes a low RATE, and the linear code should explode"
)

# %% [markdown]
# The package has both optimizers, as `mt.StochasticAdamW` and `mt.AdamW8bit`. They add weight decay
# and several groups. They also work on a piece of a tensor at a time, so that no large fp32 copy is
# ever made.

# %%
losses, optimizer = train(partial(mt.AdamW8bit, weight_decay=0), torch.bfloat16)
loss = losses[-20:].mean().item()
print(f"mt.AdamW8bit: loss {loss:.2f}, {bytes_per_parameter(optimizer):.2f} bytes per parameter")

assert abs(loss - final["bf16, Adam8bit"]) < 0.03, "the package's should learn as well as ours"

# %% [markdown]
# ### What each idea is worth
#
# We train the model with plain Adam at an ordinary rate, and then encode its matrices' second moments.
#
# **Predict.** Which saves more of them from being rounded to zero: a scale for each block, or the
# dynamic code?
#
# <details><summary>Show the answer</summary>
#
# Both help, and the code helps more. With the linear code, blocks bring the share that is lost from
# about a fifth to about 1%. That is still far too many, since each is a weight that Adam may throw
# far away.
#
# </details>

# %%
_, optimizer = train(plain_adam, torch.float32, lr=3e-3)
second_moments = [
    state["exp_avg_sq"].flatten() for weight, state in optimizer.state.items() if weight.dim() == 2
]


def count_lost(codebook, block):
    lost = 0
    for x in second_moments:
        decoded = dequantize(*quantize(x, codebook, block or len(x)), codebook)
        lost += ((decoded == 0) & (x > 0)).sum().item()
    return lost


total, lost = sum(map(len, second_moments)), {}
print(f"{f'lost, of {total:,}':18}{'by tensor':>10}{'by block':>10}")
for name in "linear", "dynamic":
    lost[name] = [count_lost(codebooks[name], block) for block in (None, BLOCK)]
    print(f"{name + ' code':18}" + "".join(f"{count:10,}" for count in lost[name]))
assert 0.1 < lost["linear"][0] / total < 0.3 and 0.003 < lost["linear"][1] / total < 0.03, (
    "the linear code should lose about a fifth of the moments by tensor and about 1% by "
    "block, but those shares depend on CONFIG and BLOCK"
)
assert max(lost["dynamic"]) < lost["linear"][1] / 10, (
    "the dynamic code should lose under a tenth as many as the linear code does by block, "
    "but with a tiny BLOCK that loses few as well"
)

# %% [markdown]
# ### A moment that is stuck
#
# Back to our two weights. The second now has a gradient of 0.5, which falls to 0.05 at step 200.
# Adam should get used to the new size, and come back to steps of the size of the rate. We use a
# second beta of 0.99, as the book's trainer does.
#
# **Predict.** Does it, with 8-bit moments? And if the gradient rises from 0.01 to 0.1?
#
# <details><summary>Show the answer</summary>
#
# Neither time. The codes are rounded to nearest. A step changes the second moment by less than half
# the gap to the next value, so it is rounded back to where it was.
#
# </details>

# %% figure="stuck" alt="After a gradient falls to a tenth, fp32 Adam's step dips and returns to the rate, while 8-bit Adam's stays at 0.12 of it. After a gradient rises tenfold, fp32 Adam's step jumps and returns, while 8-bit Adam's stays at 2.3 times the rate."
BETA2, last = 0.99, []
_, panels = plt.subplots(1, 2, figsize=(8, 2.8), sharey=True)
for axes, (before, after) in zip(panels, [(0.5, 0.05), (0.01, 0.1)], strict=True):
    for name, make in {"fp32 moments": plain_adam, "8-bit moments": Adam8bit}.items():
        steps = steps_of_the_second(make, [before] * 200 + [after] * 800, (0.9, BETA2))
        axes.plot(steps, label=name)
        last.append(steps[-1])
    axes.set(title=f"a gradient of {before}, and then of {after}", xlabel="step", ylim=(0, 2.6))
panels[0].set_ylabel("step, in units of the rate")
panels[0].legend(loc="upper left")
plt.show()

print("the last steps:", *(f"{step:.2f}" for step in last))
assert (
    abs(last[0] - 1) < 0.02 and last[1] < 0.2 and abs(last[2] - 1) < 0.02 and 2 < last[3] < 2.35
), (
    "fp32's steps should return to the rate while the 8-bit ones stay stuck, but a lower BETA2 "
    "frees the moment and a higher one slows fp32 too"
)

# %% [markdown]
# On the right, the floor holds the step near the largest that exact Adam can take, which is 2.35
# times the rate with these betas. These are worst cases. Real gradients vary, and that shakes a
# moment loose.
#
# ### Adding up gradients in bf16
#
# A large batch is often cut into parts, called *micro-batches*, whose gradients are added up in
# `.grad`. With bf16 weights, `.grad` is bf16 too. Autograd does that addition, and it rounds to
# nearest.
#
# **Predict.** Each of our micro-batches has the same mean gradient, plus noise of the same size.
# How does the error of the sum grow with their number?
#
# <details><summary>Show the answer</summary>
#
# Slowly at first, with the square root of their number. After some hundreds, a new term is under
# half the gap at the total. Then the sum begins to stall, just as our first weight did.
#
# </details>

# %% alt="The error of a bf16 sum against the number of micro-batches. It grows slowly from under 0.2% to 1.9% at 256, and then steeply to 34% at 1,024."
torch.manual_seed(0)
counts, errors = [2**power for power in range(11)], []
weight, exact = nn.Parameter(torch.zeros(4096, dtype=torch.bfloat16)), 0
signal = torch.randn(4096)
for count in range(1, counts[-1] + 1):
    gradient = signal + torch.randn(4096)
    weight.backward(gradient.bfloat16())
    exact = exact + gradient.double()
    if count in counts:
        errors.append(((weight.grad - exact).norm() / exact.norm()).item())

plt.loglog(counts, 100 * torch.tensor(errors), "o-")
plt.xticks(counts, counts)
plt.yticks([0.1, 1, 10], ["0.1%", "1%", "10%"])
plt.minorticks_off()
plt.xlabel("micro-batches")
plt.ylabel("error of the sum")
plt.show()

error_at = dict(zip(counts, errors, strict=True))
print(*(f"{error_at[count]:.1%} after {count:,}" for count in (32, 256, 1024)), sep=", ")
assert error_at[32] < 0.01 and error_at[1024] > 0.2, (
    "the bf16 sum should be within 1% after 32 micro-batches, and over 20% off after 1,024"
)

# %% [markdown]
# So if you need hundreds of micro-batches, keep the gradients in fp32.
#
# We still keep a gradient and two moments for every weight. In [notebook 17](17_lora.ipynb), most
# weights get neither.
