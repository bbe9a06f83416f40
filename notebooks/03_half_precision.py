# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # 3. Half precision
#
# PyTorch's usual number, *fp32*, takes 32 bits. A number of 16 bits takes half the memory, and GPUs
# multiply it much faster. That is *half precision*. But it cannot be trusted with everything.
#
# In this notebook you take such a number apart, and write the rounding yourself. You find out which
# arithmetic it ruins. Then you build *autocast*, which uses 16 bits only where they are safe, and
# train a model to the same bits as PyTorch's.
# [Chapter 3](../chapters/03_half_precision/README.md) goes on to the pitfalls.
#
# Run the cells in order. At **Predict**, guess before you run. At **Your turn**, fill in a blank and
# run its cell, which checks your code. You may skip those: all the other cells run the book's code.
# Names in capitals are knobs to turn. An `assert` states what the text claims, so a knob may trip it.

# %%
import timeit
from contextlib import nullcontext
from typing import NamedTuple

import matplotlib.pyplot as plt
import numpy as np
import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import minitrain as mt
from minitrain.corpus import standard_library
from minitrain.data import encode, training_batch
from minitrain.measure.plots import plot_memory, use_book_style
from minitrain.precision.native import has_fast_matmul

use_book_style()  # the colours and sizes of the book's figures
_ = torch.manual_seed(0)

# %% [markdown]
# ## Two kinds of half
#
# PyTorch has two 16-bit types. `.half()` converts a tensor to *fp16*, and `.bfloat16()` converts it
# to *bf16*. Such a conversion is called a *cast*. Here is what becomes of four numbers.

# %%
numbers = torch.tensor([0.1, 257.0, 70_000.0, 1e-8])
for name, cast in {"fp32": numbers, "fp16": numbers.half(), "bf16": numbers.bfloat16()}.items():
    print(f"{name}, {cast.element_size()} bytes:", *(f"{x:12.6g}" for x in cast.tolist()))

# %% [markdown]
# They fail in different ways. fp16 is the more exact, but it loses very large and very small numbers
# altogether. bf16 keeps them all, but it cannot even hold 257. To see why, we look at the bits.
#
# ## What is in a float
#
# ### Step 1: read one number
#
# A floating-point number, or *float*, is scientific notation in binary. 6.5 is 1.625 × 2². Its bits
# are in three fields: a *sign*, an *exponent* for the power of two, and a *fraction* for the digits
# after the point. fp16 has 1, 5 and 10 bits for them.
#
# `view(torch.uint16)` reads the same 16 bits as a whole number, which Python can print in binary.

# %%
pattern = torch.tensor(6.5).half().view(torch.uint16).item()
bits = f"{pattern:016b}"
for name, field in {"sign": bits[0], "exponent": bits[1:6], "fraction": bits[6:]}.items():
    print(f"{name:9}{field:>10} = {int(field, 2)}")

# %% [markdown]
# - The sign is 0, for plus.
# - The exponent is 17, and stands for 2². A *bias* of 15 has been added to the power, so that
#   negative powers need no sign of their own.
# - The fraction is 640, out of the 1,024 that ten bits can count. That is 0.625. The 1 before the
#   point is not stored, since it is always there.
#
# So a *format* is just two numbers of bits. The bias lies in the middle of the exponents. bf16 has as
# many exponent bits as fp32, and pays for them with its fraction.


# %%
class Format(NamedTuple):
    exponent_bits: int
    fraction_bits: int

    @property
    def bias(self):
        return 2 ** (self.exponent_bits - 1) - 1


FP16 = Format(exponent_bits=5, fraction_bits=10)
BF16 = Format(exponent_bits=8, fraction_bits=7)


def normal_value(exponent, fraction, format):
    return (1 + fraction / 2**format.fraction_bits) * 2.0 ** (exponent - format.bias)


normal_value(17, 640, FP16)

# %% [markdown]
# ### Step 2: find room for zero
#
# A format with 3 bits of exponent and 2 of fraction is small enough to print. Here are its three
# lowest exponents, each with its four fractions.

# %%
TINY = Format(exponent_bits=3, fraction_bits=2)
for exponent in range(3):
    row = [normal_value(exponent, fraction, TINY) for fraction in range(2**TINY.fraction_bits)]
    print(f"exponent {exponent}:", row)

# %% [markdown]
# There is no zero. With a 1 before the point, there never can be.
#
# So the exponent 0 gets a rule of its own. Its numbers have a 0 before the point, and they use the
# same power of two as the exponent 1. They are called *subnormal*, and all the others *normal*. In
# the tiny format, the first row should become 0, 0.0625, 0.125 and 0.1875.
#
# **Your turn.** Return the value for any exponent, the lowest included.


# %%
def value_of(exponent, fraction, format):
    raise NotImplementedError


with mt.your_turn() as expect:
    expect(value_of(17, 640, FP16), 6.5, "exponent 17 and fraction 640 in fp16")
    row = [value_of(0, fraction, Format(3, 2)) for fraction in range(4)]
    expect(row, [0, 0.0625, 0.125, 0.1875], "the tiny format's subnormal numbers")
    expect(value_of(0, 1, FP16), 2**-24, "the smallest fp16 number above zero")

# %% [markdown]
# <details class="solution"><summary>Show the answer</summary>
#
# ```python
# def value_of(exponent, fraction, format):
#     if exponent == 0:
#         return fraction / 2**format.fraction_bits * 2.0 ** (1 - format.bias)
#     return normal_value(exponent, fraction, format)
# ```
#
# </details>
#
# The highest exponent is special too. With a fraction of 0 it means infinity. With any other it means
# NaN, "not a number", which is what 0 / 0 gives.
#
# **Predict.** That leaves the tiny format 28 finite numbers from zero upwards. How many of them are
# below 1, and what is the largest?
#
# <details><summary>Show the answer</summary>
#
# Twelve, and 14. The largest has the exponent 6, so it is 1.75 × 2³.
#
# </details>

# %% tags=["solution"] alt="The 28 numbers of a tiny float as ticks on a line from 0 to 14. They crowd together near zero, where the four subnormals are, and the gaps double at each power of two."
fractions, exponents = range(2**TINY.fraction_bits), range(1, 2**TINY.exponent_bits - 1)
subnormal = [f / len(fractions) * 2.0 ** (1 - TINY.bias) for f in fractions]
normal = [normal_value(e, f, TINY) for e in exponents for f in fractions]

plt.figure(figsize=(9, 1.5))
plt.vlines(normal, 0, 1, color="C0", label="normal")
plt.vlines(subnormal, 0, 1, color="C1", label="subnormal")
plt.yticks([])
plt.gca().spines["left"].set_visible(False)
plt.xlabel("value")
plt.legend(loc="upper left", bbox_to_anchor=(1, 1))
plt.show()

assert sum(x < 1 for x in subnormal + normal) == 12 and max(normal) == 14, (
    "the text's twelve numbers below 1, and its largest of 14, are for a TINY with 3 bits "
    "of exponent and 2 of fraction"
)

# %% [markdown]
# Keep this picture in mind, since every float looks like it. From 1 to 2 there are four numbers, and
# from 2 to 4 there are four again. So the *gap* between neighbours doubles at each power of two.
#
# **Your turn.** Return the gap between a format's numbers near `x`. Take `x` to be positive, and in
# the normal range. First find the power of two at or below it. `np.floor` and `np.log2` will help.


# %%
def gap_at(x, format):
    raise NotImplementedError


with mt.your_turn() as expect:
    expect(gap_at(7, Format(3, 2)), 1, "the tiny format's gap at 7")
    expect(gap_at(8, Format(3, 2)), 2, "the tiny format's gap from 8 upwards")
    expect(gap_at(0.3, Format(3, 2)), 0.0625, "the tiny format's gap at 0.3")
    expect(gap_at(257, BF16), 2, "bf16's gap at 257")

# %% [markdown]
# <details class="solution"><summary>Show the answer</summary>
#
# ```python
# def gap_at(x, format):
#     power = np.floor(np.log2(x))
#     return 2.0**power / 2**format.fraction_bits
# ```
#
# </details>
#
# So from 256 on, bf16's gap is 2. That is why it has no 257.
#
# ## Rounding
#
# ### Step 1: cut off the extra bits
#
# A cast has to replace each number with one that the format has. For bf16 there seems to be an easy
# way. Its bits are laid out like the top 16 of fp32's, so we could set the other 16 to zero.


# %% name="chopping"
def chop_to_bf16(values):
    """Keep the top 16 bits of each fp32 value."""
    return (np.float32(values).view(np.uint32) & 0xFFFF0000).view(np.float32)


MANY = np.random.default_rng(0).uniform(1, 2, size=100_000).astype(np.float32)


def show_errors(rounded):
    errors = np.float64(rounded) - MANY
    print(f"errors from {errors.min():+.4f} to {errors.max():+.4f}, {errors.sum():+.1f} in all")


show_errors(chop_to_bf16(MANY))

# %% [markdown]
# Each error is small. But all point the same way, so they add up.
#
# ### Step 2: take the nearest
#
# We should go to the nearer neighbour, up or down. So we divide by the gap, round to a whole number,
# and multiply by the gap again. In bf16, 300.7 is 150.35 gaps of 2, and becomes 300.
#
# `np.frexp` finds the power of two exactly. It writes 6.5 as 0.8125 × 2³, so its power is one more
# than ours. `np.rint` rounds to a whole number.


# %% tags=["solution"] name="nearest"
def round_to_nearest(values, format):
    values = np.float64(values)
    power = np.frexp(values)[1] - 1
    gap = 2.0 ** (power - format.fraction_bits)
    return np.rint(values / gap) * gap


show_errors(round_to_nearest(MANY, BF16))

# %% [markdown]
# Now the errors cancel. That leaves the *ties*, which lie just halfway between two neighbours.
#
# **Predict.** bf16 has 256, 258, 260, 262 and 264. Where do 257, 259, 261 and 263 go?
#
# <details><summary>Show the answer</summary>
#
# Down, up, down, up. `np.rint` takes a tie to the *even* whole number, so 128.5 gaps become 128, and
# 129.5 become 130. Hardware does the same, so that ties do not all go one way either.
#
# </details>


# %%
def compare_with_pytorch(rounding, values, format):
    dtype = {FP16: torch.float16, BF16: torch.bfloat16}[format]
    for name, row in [
        ("values", values),
        ("ours", rounding(values, format)),
        ("PyTorch's", torch.tensor(values).to(dtype).tolist()),
    ]:
        print(f"{name:10}", *(f"{x:12.6g}" for x in row))


compare_with_pytorch(round_to_nearest, [257.0, 259.0, 261.0, 263.0], BF16)

# %% [markdown]
# ### Step 3: mind the ends of the range
#
# In the middle of the range, we agree with PyTorch. Let us try the ends of fp16's.

# %%
EXTREMES = [1e-8, 1e-7, 65_519.0, 65_520.0]
compare_with_pytorch(round_to_nearest, EXTREMES, FP16)

# %% [markdown]
# Our function takes any power of two that it likes, but a format has only so many exponents.
#
# - At the low end, the power stops at 1 − bias. Below that are the subnormal numbers, which all have
#   the same gap. A value of half that gap or less rounds to 0. This is called *underflow*.
# - At the high end, the power stops at the bias. For fp16 that is 15, so there is no 2¹⁶. Whatever
#   rounds to that or more becomes infinity. This is called *overflow*.


# %% tags=["solution"]
def round_to(values, format):
    """Return what is left of `values` once they have been stored in `format`."""
    values = np.float64(values)
    power = np.maximum(np.frexp(values)[1] - 1, 1 - format.bias)
    gap = 2.0 ** (power - format.fraction_bits)
    rounded = np.rint(values / gap) * gap
    overflows = np.abs(rounded) >= 2.0 ** (format.bias + 1)
    return np.where(overflows, np.copysign(np.inf, values), rounded)


compare_with_pytorch(round_to, EXTREMES, FP16)

# %% [markdown]
# Four values prove little. So we take every 2,048th bit pattern of fp32. That covers every number of
# both formats, every tie, and values to either side of each tie.

# %%
values = np.arange(0, 2**32, 2048).astype(np.uint32).view(np.float32)
values = values[np.isfinite(values)]
for format, dtype in [(FP16, torch.float16), (BF16, torch.bfloat16)]:
    stock = torch.from_numpy(values).to(dtype).double().numpy()
    differences = (round_to(values, format) != stock).sum()
    print(f"{dtype!s:15} {differences} differences in {len(values):,} values")
    assert differences == 0, "round_to should do just what PyTorch's casts do"

# %% [markdown]
# ### Range against precision
#
# **Predict.** We round numbers from 10⁻¹⁰ to 10⁶ to both formats. Where is bf16, with its three fewer
# bits of fraction, the more accurate?
#
# <details><summary>Show the answer</summary>
#
# At both ends. In the middle, fp16 is eight times the finer. Below 6 × 10⁻⁵ it turns subnormal, and
# loses a bit with each halving. Above its largest number, 65,504, it falls off a cliff.
#
# </details>

# %% alt="The worst relative error against a number's size. That of bf16 is level at about 0.4%, while that of fp16 is eight times lower in the middle and rises to 100% at both ends."
values = np.geomspace(1e-10, 1e6, 200_000).reshape(200, -1)  # each row has values of one size
sizes, worst = values[:, 0], {}
for name, format in {"fp16": FP16, "bf16": BF16}.items():
    error = np.abs(round_to(values, format) / values - 1)
    worst[name] = np.minimum(error, 1).max(axis=1)  # infinity counts as all wrong
    plt.loglog(sizes, worst[name], label=name)
plt.xlabel("size of the number")
plt.ylabel("worst relative error")
plt.legend()
plt.show()

middle, ends = (sizes > 1e-4) & (sizes < 5e4), (sizes < 3e-6) | (sizes > 7e4)
assert worst["fp16"][middle].max() <= 2**-11 and worst["bf16"].max() <= 2**-8, (
    "rounding must cost at most 2**-11 in fp16's normal range, and at most 2**-8 in bf16"
)
assert (worst["fp16"][ends] > worst["bf16"][ends]).all(), (
    "bf16 must be the more accurate at both ends of the range"
)

# %% [markdown]
# fp16's narrow range is the subject of notebook 4. Here we go on with bf16.
#
# ## Long sums
#
# One rounding to bf16 is off by 0.4% at most, and training shrugs that off. But arithmetic rounds
# after *every* operation.
#
# **Your turn.** Count in a format: start at 0, and keep adding 1, with a `round_to` after each
# addition. Return the total at which adding 1 changes nothing any more.


# %%
def counts_up_to(format):
    raise NotImplementedError


with mt.your_turn() as expect:
    for name, format, limit in [
        ("tiny", Format(3, 2), 8),
        ("bf16", BF16, 256),
        ("fp16", FP16, 2048),
    ]:
        expect(float(counts_up_to(format)), limit, f"where the {name} format stops counting")

# %% [markdown]
# <details class="solution"><summary>Show the answer</summary>
#
# ```python
# def counts_up_to(format):
#     total = 0
#     while round_to(total + 1, format) != total:
#         total = round_to(total + 1, format)
#     return total
# ```
#
# </details>
#
# ### Step 1: keep the total in fp32
#
# In bf16, 256 + 1 is a tie, and rounds back to 256. That matters, because a network is made of sums.
# Each entry of a matrix product is a dot product, of hundreds or thousands of terms.
#
# Here is a dot product whose running total has a type of our choice. Its inputs and its result are
# half in either case.


# %% name="dot"
def dot(a, b, total_dtype):
    """Multiply two half vectors, keeping the running total in `total_dtype`."""
    total = torch.zeros((), dtype=total_dtype)
    for product in a.to(total_dtype) * b.to(total_dtype):
        total += product
    return total.to(a.dtype)


ones = torch.ones(4096, dtype=torch.bfloat16)
print("with the total in bf16:", dot(ones, ones, torch.bfloat16))
print("with the total in fp32:", dot(ones, ones, torch.float32))

# %% [markdown]
# bf16 can store the inputs, and it can store the result. It just cannot do the adding.
#
# **Predict.** Now the entries are random, between 0 and 1. The true result grows by a quarter with
# each term. What does the bf16 total do?
#
# <details><summary>Show the answer</summary>
#
# It bends at 128. There the gap grows to 1, and only terms above one half count. It stops at 256,
# where none does.
#
# </details>

# %% alt="A dot product of up to 2,000 terms. The fp32 total climbs straight to nearly 500, while the bf16 total bends at 128 and stops at 256."
TERMS, DTYPE = 2000, torch.bfloat16
torch.manual_seed(0)
a, b = torch.rand(2, TERMS).to(DTYPE)
lengths, results = np.linspace(0, TERMS, 51, dtype=int), {}
for kept_in in (torch.float32, DTYPE):
    results[kept_in] = [dot(a[:n], b[:n], kept_in).item() for n in lengths]
    plt.plot(lengths, results[kept_in], label=f"total in {kept_in}")
plt.xlabel("terms added")
plt.ylabel("the dot product so far")
plt.legend()
plt.show()

exact = (a.double() @ b.double()).item()
assert abs(results[torch.float32][-1] / exact - 1) < 2**-8 and results[DTYPE][-1] == 256, (
    "the fp32 total should stay right while the half one stalls at 256, which takes "
    "bf16 and enough TERMS to get there"
)

# %% [markdown]
# ### Step 2: do that inside PyTorch
#
# A GPU multiplies matrices on units called *tensor cores*. They work just like our good dot product:
# half inputs, an fp32 total, and one rounding at the end.
#
# On a CPU we are less lucky. Its half matrix products are often very slow. And a few of PyTorch's CPU
# routines keep their totals in half. One is the gradient of an embedding, the table with a vector for
# each token. Let one token occur 4,096 times, with a gradient of 1 each time.


# %%
def embedding_gradient():
    table = torch.zeros(1, 1, dtype=torch.bfloat16, requires_grad=True)
    F.embedding(torch.zeros(4096, dtype=torch.long), table).sum().backward()
    return table.grad


embedding_gradient()

# %% [markdown]
# It should be 4,096. We can mend this with a *dispatch mode*, as in notebook 2. Inside its `with`
# block, PyTorch hands each basic operation to its method `__torch_dispatch__`, in backward too.
#
# For the operations on a list, ours casts the inputs up to fp32, which is exact. It runs the fp32
# routine, and rounds the result once. `mm` is the matrix product, `addmm` also adds a bias, and `bmm`
# does a batch of products.


# %% tags=["solution"]
HALF = (torch.float16, torch.bfloat16)
WIDENED = {
    torch.ops.aten.mm.default,
    torch.ops.aten.addmm.default,
    torch.ops.aten.bmm.default,
    torch.ops.aten.embedding_dense_backward.default,
}


def is_half(x):
    return isinstance(x, torch.Tensor) and x.dtype in HALF


class TensorCores(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if op not in WIDENED or not is_half(args[0]):
            return op(*args, **kwargs)
        wide = [x.float() if is_half(x) else x for x in args]
        return op(*wide, **kwargs).to(args[0].dtype)


with TensorCores():
    gradient = embedding_gradient()
print(gradient)

assert gradient == 4096, "with an fp32 total, all 4,096 gradients should count"

# %% [markdown]
# The package's `mt.emulate_tensor_cores` is this mode with a longer list, which includes attention and
# the layer norm's gradient. We use it for whole models.
#
# ### Is it faster on your machine?
#
# This has no right answer. `has_fast_matmul` tells whether your processor has instructions of its own
# for a half type. `nullcontext()` is a `with` block that does nothing.

# %% alt="Bars of the time for one matrix product in fp32, and in fp16 and bf16, both with our mode and with PyTorch's own routines. Ours takes about as long as fp32, while PyTorch's own speed depends greatly on the processor's instructions."
SIZE = 512


def milliseconds(dtype, context):
    a, b = torch.randn(2, SIZE, SIZE).to(dtype)
    with context:
        return 1000 * min(timeit.repeat(lambda: a @ b, number=1, repeat=5))


times = {"fp32": milliseconds(torch.float32, nullcontext())}
for name, dtype in {"fp16": torch.float16, "bf16": torch.bfloat16}.items():
    times[f"{name}, our TensorCores"] = milliseconds(dtype, TensorCores())
    times[f"{name}, PyTorch's own"] = milliseconds(dtype, nullcontext())
    print(f"{name} instructions: {'yes' if has_fast_matmul(dtype) else 'no'}")
plt.bar_label(plt.barh(list(times), times.values(), color="C3", log=True), fmt="%.1f", padding=3)
plt.gca().invert_yaxis()
plt.margins(x=0.15)
plt.xlabel(f"one product of two {SIZE} by {SIZE} matrices (ms)")
plt.show()

# %% [markdown]
# Our mode does all of fp32's work, so it cannot be faster than fp32. The famous speed-up belongs to
# the hardware. But the saving in memory is real on any machine, and we go after it next.
#
# ## Autocast
#
# Matrix products are nearly all of a model's work, and with fp32 totals they are safe in half. So we
# run those in half, and leave the delicate things in fp32. That is called *mixed precision*.
#
# ### Step 1: cast by hand
#
# The weights stay in fp32. Just before a product, we make half copies of its inputs. `F.linear(x, w)`
# is the product inside every linear layer.

# %%
weight = torch.tensor([[0.1, 0.2]], requires_grad=True)
x = torch.tensor([3.0, 4.0])

y = F.linear(x.bfloat16(), weight.bfloat16())
y.backward()
print("the result:  ", y.item(), y.dtype)
print("the gradient:", weight.grad.tolist(), weight.grad.dtype)

# %% [markdown]
# The result is bf16, and a little off from 1.1. The gradient is fp32 again. That is because autograd
# records a cast like any other operation, and backward undoes it. So the optimizer notices nothing.
#
# ### Step 2: cast without touching the model
#
# We do not want to write those casts into every layer. We would rather catch the calls. A dispatch
# mode is the wrong tool here. It works underneath autograd, which would never hear of the casts.
#
# A *function mode* is written in the same way, but works above autograd. It gets each call just as
# the model made it: the function as `func`, and its arguments as `args` and `kwargs`.


# %%
class LogCalls(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        shapes = [list(x.shape) for x in args if isinstance(x, torch.Tensor)]
        print(f"{func.__name__:7}", *shapes)
        return func(*args, **(kwargs or {}))


network = torch.nn.Sequential(torch.nn.Linear(2, 8), torch.nn.ReLU(), torch.nn.Linear(8, 1))
x = torch.ones(5, 2)
with LogCalls():
    network(x)

# %% [markdown]
# A linear layer passes its input, its weight and its bias. So here is a mode that casts those three.
# The bias is `None` if the layer has none.


# %%
class CastLinears(TorchFunctionMode):
    """Autocast with a table of one entry."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is F.linear:
            args = [x if x is None else x.bfloat16() for x in args]
        return func(*args, **(kwargs or {}))


# %% [markdown]
# We try it on a block of `mt.GPT`, the transformer of notebook 1. A block has a norm and attention,
# and then another norm and an MLP. It adds the results of attention and of the MLP to its input, which
# is called the *residual stream*. A hook on each layer notes the type of its result.
#
# **Predict.** The block's input is fp32. Which parts return bf16? What does the block return?
#
# <details><summary>Show the answer</summary>
#
# The linear layers return bf16, and what follows them carries on in bf16. But bf16 plus fp32 is fp32.
# So the residual stream, which is itself a long sum, stays fp32. So do the norms, which read it.
#
# </details>

# %%
CONFIG = mt.GPTConfig(context=32, layers=2, heads=4, width=64)
block, dtypes = mt.GPT(CONFIG).blocks[0], {}
for name, layer in block.named_modules():
    layer.register_forward_hook(lambda _, __, y, name=name: dtypes.update({name: y.dtype}))

with mt.emulate_tensor_cores(), CastLinears():
    block(torch.randn(2, CONFIG.context, CONFIG.width))
for name, dtype in dtypes.items():
    print(f"{name or 'the block':16}{dtype}")

assert dtypes[""] == torch.float32, "the residual stream must stay in fp32"

# %% [markdown]
# ### Step 3: protect the loss
#
# Now the whole model. Its last operation is a linear one, so its scores for the next token are bf16.
# The loss takes them as they come.
#
# `training_batch` picks some sequences from a text, here Python's standard library. We compute the
# loss of five batches, in fp32 and under our mode.

# %%
tokens = encode(standard_library())


def loss_at(model, step, sequences=16):
    batch = training_batch(tokens, sequences, model.config.context, seed=0, step=step)
    return F.cross_entropy(model(batch.inputs).flatten(0, 1), batch.targets.flatten())


def show_losses(name, mode):
    torch.manual_seed(0)
    model = mt.GPT(CONFIG)
    with mt.emulate_tensor_cores(), mode:
        losses = [loss_at(model, step) for step in range(5)]
    print(f"{name:12}", *(f"{loss.item():.4f}" for loss in losses), losses[0].dtype)


show_losses("fp32", nullcontext())
show_losses("CastLinears", CastLinears())

# %% [markdown]
# Between 4 and 8, bf16's gap is 0.03, and the losses are no better than that. A loss is also a sum
# over the whole batch. And it is cheap to compute. So it should be cast *up*, to fp32.
#
# But the loss's arguments include the right answers, which are whole numbers. Those must not be cast.
#
# **Your turn.** Cast one argument to `dtype` if it is an fp32, fp16 or bf16 tensor. Return anything
# else as it is. That includes a 64-bit float, since nobody has one of those by accident.


# %%
def cast_one(argument, dtype):
    raise NotImplementedError


with mt.your_turn() as expect:
    for given, asked, expected in [
        (torch.float32, torch.bfloat16, torch.bfloat16),
        (torch.float16, torch.float32, torch.float32),
        (torch.int64, torch.bfloat16, torch.int64),
        (torch.float64, torch.bfloat16, torch.float64),
    ]:
        yours = cast_one(torch.ones(2, dtype=given), asked).dtype
        expect(yours, expected, f"the type of a {given} tensor, when {asked} is asked for")
    expect([cast_one(x, torch.bfloat16) for x in (None, 0.1)], [None, 0.1], "None, and a number")

# %% [markdown]
# <details class="solution"><summary>Show the answer</summary>
#
# ```python
# def cast_one(argument, dtype):
#     castable = (torch.float32, torch.float16, torch.bfloat16)
#     if isinstance(argument, torch.Tensor) and argument.dtype in castable:
#         return argument.to(dtype)
#     return argument
# ```
#
# </details>
#
# ### Autocast, whole
#
# With two rules, we want a table. It says which type each function's inputs get. A function that is
# not in the table runs in whatever type it is given. Attention is two matrix products, so it goes
# with the products. Tensors can also be passed by keyword, so we cast those too.


# %% tags=["solution"]
class Autocast(TorchFunctionMode):
    def __init__(self, half=torch.bfloat16):
        super().__init__()
        self.table = {
            "linear": half,
            "matmul": half,
            "scaled_dot_product_attention": half,
            "cross_entropy": torch.float32,
        }

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        dtype = self.table.get(func.__name__)
        if dtype is None:
            return func(*args, **kwargs)

        def cast(x):
            is_castable = isinstance(x, torch.Tensor) and x.dtype in (torch.float32, *HALF)
            return x.to(dtype) if is_castable else x

        return func(*map(cast, args), **{name: cast(x) for name, x in kwargs.items()})


show_losses("fp32", nullcontext())
show_losses("Autocast", Autocast())

# %% [markdown]
# The products are still bf16, but their errors point both ways, and mostly cancel in the mean.
#
# ## What does it save?
#
# We measure a training step of *deep*, the model of notebook 2, with that notebook's meter.
# *Activations* are the tensors that forward saves for backward.
#
# Look at the two `with` lines. Autocast goes around forward only, since backward follows the casts
# that were recorded. The emulation goes around backward too, which has products of its own.
#
# **Predict.** Nearly every large activation is now half the size. Does their memory halve? We try
# 1,024 tokens, and 256.
#
# <details><summary>Show the answer</summary>
#
# It falls by a third at 1,024 tokens, and hardly at all at 256.
#
# </details>

# %% figure="step" alt="Memory through a step in fp32 and under autocast. The floor is the same and the triangle of activations is a third lower, so the peak falls from 324 MB to 258."
deep = mt.GPT(mt.GPTConfig(layers=12, width=256, heads=4, context=256))
deep_optimizer = mt.AdamW(deep.parameters())


def measure(sequences, mode):
    inputs, targets = torch.randint(256, (2, sequences, 256))
    with mt.measure_memory() as memory:
        with mt.emulate_tensor_cores():
            with mode:
                loss = F.cross_entropy(deep(inputs).flatten(0, 1), targets.flatten())
            loss.backward()
        deep_optimizer.step()
        deep_optimizer.zero_grad()
    return memory


modes = {"fp32": nullcontext(), "autocast to bf16": Autocast()}
runs = {(n, name): measure(n, mode) for n in (1, 4) for name, mode in modes.items()}

_, panels = plt.subplots(1, 2, figsize=(9, 3.2), sharey=True)
for axes, name in zip(panels, modes, strict=True):
    plot_memory(axes, runs[4, name], legend=axes is panels[-1])
    axes.set_title(f"{name}: peak {runs[4, name].at_peak.total / 1e6:.0f} MB")
plt.show()

shares = {}
for n in (4, 1):
    wide, narrow = (runs[n, name].most("activations") / 1e6 for name in modes)
    shares[n] = narrow / wide
    print(f"{256 * n:4} tokens: {wide:3.0f} MB become {narrow:3.0f}, or {shares[n]:.0%}")
assert 0.6 < shares[4] < 0.7 and shares[1] > 0.9, (
    "autocast should save about a third of the activations at 1,024 tokens, "
    "and under a tenth at 256"
)

# %% [markdown]
# There are two reasons why it is not half. The norms save their inputs, which are fp32. And each
# linear layer saves the weight that it multiplied by, which is now a bf16 copy. Those copies take
# 19 MB whatever the batch, so at 256 tokens they eat nearly all of the saving. Notebook 5 gets rid of
# them.
#
# ## Beside PyTorch's
#
# Last, does the model still learn? We train a small one in fp32, and then under our `Autocast`. We
# also try the package's `mt.autocast`, which later notebooks use, and PyTorch's own. Those two have
# longer tables than ours.

# %%
STEPS = 100


def train(mode):
    torch.manual_seed(0)
    model = mt.GPT(CONFIG)
    optimizer = mt.AdamW(model.parameters(), lr=3e-3, betas=(0.9, 0.99))
    for step in range(STEPS):
        with mt.emulate_tensor_cores():
            with mode:
                loss = loss_at(model, step)
            loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    weights = torch.cat([parameter.flatten() for parameter in model.parameters()])
    return weights, loss_at(model, STEPS, sequences=256).item()  # on a new batch, in fp32


trained = {
    "fp32": train(nullcontext()),
    "our Autocast": train(Autocast(torch.bfloat16)),
    "mt.autocast": train(mt.autocast("cpu", dtype=torch.bfloat16)),
    "torch.autocast": train(torch.autocast("cpu", dtype=torch.bfloat16)),
}
our_weights, our_loss = trained["our Autocast"]
same = {name: weights.equal(our_weights) for name, (weights, _) in trained.items()}
for name, (_, loss) in trained.items():
    print(f"{name:15} loss {loss:.4f}, our weights to the last bit: {same[name]}")

assert same["mt.autocast"] and same["torch.autocast"], "the same casts should give the same bits"
assert abs(our_loss - trained["fp32"][1]) < 0.03, "bf16 should learn as well as fp32 does"

# %% [markdown]
# A table of four entries is all that this model needs, and it learns as well as in fp32.
#
# That was bf16. Many GPUs are fast only in fp16, where small gradients underflow.
# [Notebook 4](04_loss_scaling.ipynb) rescues them.
