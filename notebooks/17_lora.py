# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # 17. LoRA and QLoRA
#
# *Fine-tuning* takes a model that is already trained, and trains it a little more on a new task.
# Done in the ordinary way, it takes 16 bytes per parameter: 4 each for the weight, its gradient,
# and the two running averages, or *moments*, of the optimizer Adam.
#
# In this notebook you bring that down to less than one byte. First you freeze the model, and learn
# a small correction beside it. That is LoRA. Then you store the frozen weights in four bits, which
# makes it QLoRA. [Chapter 17](../chapters/17_lora/README.md) goes on to the pitfalls, and to real
# models.
#
# Run the cells in order. At **Predict**, guess before you run. At **Your turn**, fill in a blank and
# run its cell, which checks your code. You may skip those: all the other cells run the book's code.
# Names in capitals are knobs to turn. An `assert` states what the text claims, so a knob may trip it.

# %%
import math
from copy import deepcopy

import matplotlib.pyplot as plt
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

import minitrain as mt
from minitrain.corpus import standard_library
from minitrain.data import encode, split_tokens, training_batch, validation_batch
from minitrain.loss import accumulate_gradients, evaluate
from minitrain.measure.plots import plot_memory, use_book_style
from minitrain.optim import learning_rate

use_book_style()  # the colours and sizes of the book's figures

# %% [markdown]
# ## A large matrix from two thin ones
#
# A linear layer's weight W has a row for each output, and a column for each input. Fine-tuning adds
# some change to it, which is a matrix of the same size.
#
# But some matrices can be written with far fewer numbers. Here is a column B times a row A.

# %%
B = torch.tensor([[1.0], [0.0], [-2.0], [10.0]])
A = torch.tensor([[1.0, 2.0, 3.0, 4.0, 5.0]])
print(B @ A)
print(f"{(B @ A).numel()} numbers, made from {B.numel() + A.numel()}")

# %% [markdown]
# Every row is a multiple of A. If A had two rows and B two columns, every row would be a mix of
# those two. That count is called the *rank*. It has nothing to do with the ranks of chapter 7,
# which are processes.
#
# *Low-rank adaptation*, or LoRA, is a bet that fine-tuning needs only such a simple change. It
# leaves W as it is, and trains A and B. The two together are an *adapter*, and the layer that they
# correct is the *base*. If W is 1,024 by 1,024 and the rank is 8, the adapter has one number for
# every 64 of W's.
#
# ## Step 1: where to start
#
# Training should start from the model as it is, so `B @ A` must start at zero. We try two ways to
# get that. W just copies the first two of three inputs. The loss asks for a second output of 6.5,
# where W gives 2.
#
# **Predict.** First both A and B start at zero, and then only B. Does each adapter learn?
#
# <details><summary>Show the answer</summary>
#
# Only the second. A's gradient is multiplied by B, and B's gradient by A. If both are zero, each
# waits for the other for ever. If only B is zero, B moves in the first step, and A follows in the
# second.
#
# </details>

# %%
W, X = torch.tensor([[1.0, 0.0, 0.0], [0.0, 1.0, 0.0]]), torch.tensor([1.0, 2.0, 1.0])

for start in ([0.0, 0.0, 0.0], [1.0, 0.0, 2.0]):
    a, b = nn.Parameter(torch.tensor([start])), nn.Parameter(torch.zeros(2, 1))
    optimizer = torch.optim.SGD([a, b], lr=0.03)
    print(f"A starts at {start}")
    for step in range(1, 5):
        output = (W + b @ a) @ X
        ((output[1] - 6.5) ** 2).backward()
        sizes = f"A {a.grad.norm():5.2f}, B {b.grad.norm():5.2f}"
        print(f"  step {step}: second output {output[1]:.2f}, size of the gradients: {sizes}")
        optimizer.step()
        optimizer.zero_grad()

# %% [markdown]
# So B starts at zero, and A at random, in the same range as the weights of a new `nn.Linear`.
#
# Here is that as a module. `requires_grad_(False)` *freezes* the base: it gets no gradient, and so
# Adam keeps no moments for it. By custom, the change is also multiplied by a `scale`, which is a
# setting *alpha* divided by the rank. We leave it at 1.


# %% tags=["solution"]
class Adapter(nn.Module):
    """A frozen linear layer, with A and B beside it. A subclass says how they are used."""

    def __init__(self, base, rank, alpha=None):
        super().__init__()
        self.base = base.requires_grad_(False)
        self.scale = 1.0 if alpha is None else alpha / rank
        bound = 1 / math.sqrt(base.in_features)
        self.lora_A = nn.Parameter(torch.empty(rank, base.in_features).uniform_(-bound, bound))
        self.lora_B = nn.Parameter(torch.zeros(base.out_features, rank))


# %% [markdown]
# The plainest `forward` adds the change to the weight, as we did above. `F.linear(x, weight, bias)`
# is what a linear layer computes: `x @ weight.T + bias`, for an `x` with a row for each token.


# %%
class AddedFirst(Adapter):
    def forward(self, x):
        weight = self.base.weight + self.scale * self.lora_B @ self.lora_A
        return F.linear(x, weight, self.base.bias)


# %% [markdown]
# We measure a training step of 16 layers, whose weights take 67 MB.
#
# - `mt.measure_memory` notes the bytes of all tensors after each operation. We read what is held
#   between two steps, and at the peak.
# - PyTorch's `FlopCounterMode` counts the arithmetic of matrix multiplications, or *matmuls*. Our
#   unit is one multiplication of the tokens by each layer's weight. An ordinary layer takes three:
#   one in forward, one for the gradient of its input, and one for the gradient of its weight.
# - `mt.AdamW` is chapter 1's Adam.
#
# **Predict.** `AddedFirst` trains 64 times fewer numbers. Is its peak close to the 67 MB of the
# frozen weights?
#
# <details><summary>Show the answer</summary>
#
# No, it is twice that. Each layer's sum is a new matrix as large as W, and autograd saves it for
# backward. Backward then works out that matrix's whole gradient, only to boil it down to those of A
# and B.
#
# </details>

# %%
LAYERS, WIDTH, TOKENS, RANK = 16, 1024, 32, 8


def cost(way, layers=LAYERS):
    """Return the bytes held between steps and at the peak, and the work in matmuls per layer."""
    model = nn.Sequential(*(way(nn.Linear(WIDTH, WIDTH, bias=False)) for _ in range(layers)))
    optimizer, x = mt.AdamW(model.parameters()), torch.randn(TOKENS, WIDTH, requires_grad=True)
    for _ in range(2):  # the first step makes Adam's moments
        with mt.measure_memory(model, optimizer) as memory, FlopCounterMode(display=False) as work:
            model(x).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
    matmuls = work.get_total_flops() / (2 * TOKENS * WIDTH * WIDTH * layers)
    return memory.timeline[0].total, memory.at_peak.total, matmuls


def show_costs(ways):
    print(f"{'':20}{'between steps':>15}{'peak':>9}{'matmuls':>10}")
    for name, way in ways.items():
        between, peak, matmuls = cost(way)
        print(f"{name:20}{between / 1e6:12.0f} MB{peak / 1e6:6.0f} MB{matmuls:10.2f}")


show_costs(
    {
        "every weight trained": lambda layer: layer,
        "AddedFirst": lambda layer: AddedFirst(layer, RANK),
    }
)

# %% [markdown]
# ## Step 2: move a bracket
#
# For one input x, (W + B A) x is the same as W x + B (A x). In the second form, A boils the input
# down to a few numbers, and B spreads those over the outputs. No large matrix is ever made.
#
# **Your turn.** Write `forward` in that way. `self.base(x)` runs the base, and `x` has a row for
# each token.


# %%
class MyLoRA(Adapter):
    def forward(self, x):
        raise NotImplementedError


with mt.your_turn() as expect:
    layer = nn.Linear(300, 200)
    yours, first = MyLoRA(layer, rank=2, alpha=6), AddedFirst(layer, rank=2, alpha=6)
    nn.init.normal_(first.lora_B)  # as if trained, since a B of zero would hide any mistake
    yours.load_state_dict(first.state_dict())
    x = torch.randn(1, 300)
    with torch.no_grad(), mt.measure_memory() as memory:
        output = yours(x)
    expect(
        output[0, :4], first(x)[0, :4], "the first four outputs, at a scale of 3", tolerance=1e-4
    )
    expect(memory.peak // layer.weight.nbytes, 0, "the number of new matrices as large as W")

# %% [markdown]
# <details class="solution"><summary>Show the answer</summary>
#
# ```python
# class MyLoRA(Adapter):
#     def forward(self, x):
#         return self.base(x) + F.linear(F.linear(x, self.lora_A), self.lora_B) * self.scale
# ```
#
# </details>


# %% tags=["solution"]
class LoRA(Adapter):
    def forward(self, x):
        y = self.base(x)  # (tokens, out)
        few = F.linear(x, self.lora_A)  # (tokens, rank)
        return y + F.linear(few, self.lora_B) * self.scale


show_costs({"LoRA": lambda layer: LoRA(layer, RANK)})

# %% [markdown]
# The peak is now little more than the frozen weights. The matmul for W's gradient has gone too. The
# one for the input's gradient must stay, since the adapters of earlier layers need it.
#
# To adapt a whole model, we freeze all of it, and put each linear layer inside a `LoRA`.
# `named_children` lists the modules directly inside a module, and `setattr` replaces one.


# %%
def replace_layers(module, kinds, make):
    """Replace each layer of these kinds, at any depth, with `make(layer)`."""
    for name, child in module.named_children():
        if isinstance(child, kinds):
            setattr(module, name, make(child))
        else:
            replace_layers(child, kinds, make)


network = nn.Sequential(nn.Linear(3, 4), nn.ReLU(), nn.Linear(4, 2)).requires_grad_(False)
replace_layers(network, nn.Linear, lambda layer: LoRA(layer, rank=1))
for name, parameter in network.named_parameters():
    print(
        f"{name:14}{tuple(parameter.shape)!s:8}", "trains" if parameter.requires_grad else "frozen"
    )

# %% [markdown]
# ## Step 3: merge
#
# When training is over, we can add the change to the weight once and for all. That gives a plain
# layer again, which is no slower than the base. It is called *merging*.
#
# **Your turn.** Return the weight of a plain layer that computes what the adapted `layer` does.
# Leave the base's own weight as it is, since another part of the model may share it.


# %%
def merged_weight(layer):
    raise NotImplementedError


with mt.your_turn() as expect, torch.no_grad():
    layer = LoRA(nn.Linear(3, 2, bias=False), rank=1, alpha=3)
    layer.base.weight[:] = W
    layer.lora_A[:], layer.lora_B[:] = torch.tensor([[1.0, 0.0, 2.0]]), torch.tensor([[0.0], [0.5]])
    expect(merged_weight(layer), [[1, 0, 0], [1.5, 1, 3]], "the merged weight, at a scale of 3")
    expect(layer.base.weight, W, "the base's weight afterwards")

# %% [markdown]
# <details class="solution"><summary>Show the answer</summary>
#
# ```python
# def merged_weight(layer):
#     return layer.base.weight + (layer.lora_B @ layer.lora_A) * layer.scale
# ```
#
# </details>


# %% tags=["solution"]
@torch.no_grad()
def merged(layer):
    """Return a plain linear layer that computes what this adapted one does."""
    plain = nn.Linear(layer.base.in_features, layer.base.out_features)
    plain.weight[:] = layer.base.weight + (layer.lora_B @ layer.lora_A) * layer.scale
    plain.bias = layer.base.bias
    return plain


torch.manual_seed(0)
layer = LoRA(nn.Linear(3, 2), rank=1)
nn.init.normal_(layer.lora_B)  # as if trained
print("base:   ", layer.base(X).detach())
print("adapted:", layer(X).detach())
print("merged: ", merged(layer)(X).detach())

# %% [markdown]
# ## Step 4: sixteen values
#
# Nearly all that is left is the frozen weights. Since they never change, we can round them once,
# and coarsely. Four bits allow 16 different values. We store the weights as chapter 16 stores
# Adam's moments:
#
# 1. Cut them into *blocks*, which are runs of 64 neighbouring numbers.
# 2. Divide each block by its largest magnitude, which is called its *scale*. All its numbers now
#    lie between −1 and 1.
# 3. Replace each number with its *code*: the index of the nearest value in a table.
#
# To find the nearest value, we take the midpoints between the table's values. `torch.bucketize`
# counts how many of those lie below a number. We start with evenly spaced values. If −1, 0 and 1
# are to be among them, there is no place for a sixteenth.

# %% tags=["solution"]
BLOCK, EVEN = 64, torch.arange(-7, 8) / 7


def codes_and_scales(weights, values, block=BLOCK):
    """Return a row of codes and a scale for each block. The last block is filled up with zeros."""
    flat = weights.detach().flatten()
    missing = -len(flat) % block
    blocks = F.pad(flat, (0, missing)).view(-1, block)
    scales = blocks.abs().amax(dim=1)
    scaled = blocks * (1 / scales.clamp(min=1e-38))[:, None]  # a block of zeros has a scale of 0
    midpoints = (values[:-1] + values[1:]) / 2
    return torch.bucketize(scaled, midpoints), scales


codes, scales = codes_and_scales(torch.tensor([2, 1.1, -0.5, 0]), EVEN, block=4)
print("codes:", codes, " scale:", scales)
print("they stand for:", EVEN[codes] * scales[:, None])

# %% [markdown]
# A layer's weights are spread roughly like a normal distribution, with many near zero and few far
# out. Let us round such numbers, and count how often each code is used. The *error* is the length
# of what rounding changed, divided by the length of the weights.


# %%
def rounding_error(weights, values, block=BLOCK):
    codes, scales = codes_and_scales(weights, values, block)
    rounded = (values[codes] * scales[:, None]).flatten()[: len(weights)]
    return ((rounded - weights).norm() / weights.norm()).item()


def show_use(weights, values):
    codes, _ = codes_and_scales(weights, values)
    print("value", *(f"{value:5.2f}" for value in values))
    print("used ", *(f"{count / codes.numel():5.0%}" for count in codes.flatten().bincount()))
    print(f"error {rounding_error(weights, values):.1%}")


torch.manual_seed(0)
normal = torch.randn(2**18)
show_use(normal, EVEN)

# %% [markdown]
# The codes in the middle do most of the work, and those near the ends are almost wasted. We would
# do better to put the values close together where the weights are many.
#
# *Quantiles* do that. The quantile at 0.7 is the number below which 70% of a distribution lies. For
# the normal distribution, `torch.special.ndtri` gives it. Between the quantiles of evenly spaced
# shares lie equally many weights.

# %%
shares = torch.tensor([0.5, 0.6, 0.7, 0.8, 0.9, 1.0])
print(shares, torch.special.ndtri(shares), sep="\n")

# %% [markdown]
# Three details turn these into the format called *NormalFloat*, or NF4:
#
# - The quantile at 1 is infinite, so we stop a little before it, at `OUTERMOST`.
# - Zero should stay exactly zero. That leaves 15 values, so the positive side gets eight and the
#   negative side seven.
# - A scaled block runs from −1 to 1, so we divide all the values by the largest.

# %% tags=["solution"] same_as="minitrain/quantized/nf4.py"
OUTERMOST = 0.9677083


def nf4_values() -> Tensor:
    """Return 16 quantiles of the normal distribution, scaled to run from -1 to 1.

    Zero has to be exact, which leaves 15 values: seven for one side, and eight for the other.
    """

    def quantiles(count: int) -> Tensor:
        shares = torch.linspace(OUTERMOST, 0.5, count + 1, dtype=torch.float32, device="cpu")
        return torch.special.ndtri(shares.double()).float()  # falling, down to zero

    values = torch.cat([-quantiles(7)[:-1], quantiles(8).flip(0)])
    return values / values.max()


NF4 = nf4_values()
show_use(normal, NF4)

# %% [markdown]
# The codes share the work more evenly, and the error is smaller.
#
# ## Step 5: two codes in a byte
#
# So far we have saved nothing, since no type of PyTorch's that we can compute with is smaller than
# a byte. So we *pack* two codes into each byte, as the two digits of a number in base 16. The codes
# 15 and 12 become 15 × 16 + 12 = 252.
#
# **Your turn.** Write both directions, for flat tensors. `codes[0::2]` is every second element,
# from the first on. `torch.stack([a, b], dim=1).flatten()` takes elements from `a` and `b` in turn.


# %%
def pack(codes):
    raise NotImplementedError


def unpack(packed):
    raise NotImplementedError


with mt.your_turn() as expect:
    codes = torch.tensor([15, 12, 4, 7, 0, 1], dtype=torch.uint8)
    expect(pack(codes), [252, 71, 1], f"the bytes for {codes.tolist()}")
    expect(unpack(pack(codes)), codes, "the codes, unpacked again")

# %% [markdown]
# <details class="solution"><summary>Show the answer</summary>
#
# ```python
# def pack(codes):
#     return codes[0::2] * 16 + codes[1::2]
#
#
# def unpack(packed):
#     return torch.stack([packed // 16, packed % 16], dim=1).flatten()
# ```
#
# </details>
#
# We will decode at every step, so we take a short cut there. A byte has only 256 possibilities.
# `PAIRS` has a row for each, with the two values that it stands for, and `index_select` looks up
# the rows.

# %% tags=["solution"]
PAIRS = torch.cartesian_prod(NF4, NF4)  # row 16 * i + j has the values of the codes i and j


def to_nf4(weight):
    codes, scales = codes_and_scales(weight, NF4)
    codes = codes.flatten().to(torch.uint8)
    return codes[0::2] * 16 + codes[1::2], scales


def from_nf4(packed, scales, shape):
    blocks = PAIRS.index_select(0, packed.int()).view(-1, BLOCK)
    blocks *= scales[:, None]
    return blocks.flatten()[: math.prod(shape)].view(shape)  # without the zeros that filled up


packed, scales = to_nf4(torch.tensor([[2, 1], [-0.5, 0]]))
print("the first two bytes:", packed[:2].tolist(), " scale:", scales.tolist())
print(from_nf4(packed, scales, (2, 2)))
print("bits per weight in a full block:", 8 * (packed.nbytes + scales.nbytes) / BLOCK)

# %% [markdown]
# Nothing is multiplied in four bits. A layer keeps the codes, decodes its weight when it is called,
# and multiplies as usual. Then it drops the decoded copy.
#
# **Predict.** The 16 layers' weights now take 9 MB in place of 67. LoRA's peak was 73 MB. What is
# it now?
#
# <details><summary>Show the answer</summary>
#
# Higher than before. Backward needs the weight for the gradient of the input, so autograd saves
# every decoded copy. By the end of forward we hold the whole model in fp32, and its codes as well.
#
# </details>


# %%
class DecodedOnce(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.in_features, self.out_features = layer.in_features, layer.out_features
        self.shape, self.bias = layer.weight.shape, layer.bias
        packed, scales = to_nf4(layer.weight)
        self.packed = nn.Parameter(packed, requires_grad=False)
        self.scales = nn.Parameter(scales, requires_grad=False)

    @property
    def weight(self):
        return from_nf4(self.packed, self.scales, self.shape)

    def forward(self, x):
        return F.linear(x, self.weight, self.bias)  # reading `weight` decodes it


show_costs({"LoRA on DecodedOnce": lambda layer: LoRA(DecodedOnce(layer), RANK)})

# %% [markdown]
# ## Step 6: decode again in backward
#
# The decoded weight is large to keep, and cheap to make again. To choose for ourselves what is
# saved, we subclass `torch.autograd.Function`, and write both halves of the operation:
#
# - We call it through `apply`, which runs our `forward`. Autograd records nothing inside it.
# - `forward` leaves on `ctx` what `backward` will need. Tensors go through `save_for_backward`, and
#   come back as `ctx.saved_tensors`. We save the codes and the scales, which exist anyway.
# - `backward` is handed `upstream`, the gradient of the output. It returns a gradient for each
#   argument of `forward`, with `None` for those that have none.
#
# **Your turn.** Write `backward`. Only `x` gets a gradient. `upstream` is (tokens, out), the weight
# is (out, in), and the gradient of `x` must be (tokens, in).


# %% tags=["solution"]
class MyDecodedLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, packed, scales, shape):
        ctx.save_for_backward(packed, scales)
        ctx.shape = shape
        return F.linear(x, from_nf4(packed, scales, shape))

    @staticmethod
    def backward(ctx, upstream):
        raise NotImplementedError


with mt.your_turn() as expect:
    for width_in, width_out in [(3, 3), (3, 2)]:
        layer = DecodedOnce(nn.Linear(width_in, width_out, bias=False))
        x, upstream = torch.randn(2, width_in, requires_grad=True), torch.randn(2, width_out)
        MyDecodedLinear.apply(x, layer.packed, layer.scales, layer.shape).backward(upstream)
        [right] = torch.autograd.grad(layer(x), x, upstream)
        expect(x.grad, right, f"the gradient of x, with {width_out} outputs", tolerance=1e-6)

# %% [markdown]
# <details class="solution"><summary>Show the answer</summary>
#
# ```python
# class MyDecodedLinear(torch.autograd.Function):
#     @staticmethod
#     def forward(ctx, x, packed, scales, shape):
#         ctx.save_for_backward(packed, scales)
#         ctx.shape = shape
#         return F.linear(x, from_nf4(packed, scales, shape))
#
#     @staticmethod
#     def backward(ctx, upstream):
#         packed, scales = ctx.saved_tensors
#         return upstream @ from_nf4(packed, scales, ctx.shape), None, None, None
# ```
#
# </details>
#
# Here is the book's, in a layer, with all five ways side by side.


# %% tags=["solution"] name="costs"
class DecodedLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, packed, scales, shape):
        ctx.save_for_backward(packed, scales)
        ctx.shape = shape
        return F.linear(x, from_nf4(packed, scales, shape))

    @staticmethod
    def backward(ctx, upstream):
        packed, scales = ctx.saved_tensors
        return upstream @ from_nf4(packed, scales, ctx.shape), None, None, None


class DecodedTwice(DecodedOnce):
    def forward(self, x):
        y = DecodedLinear.apply(x, self.packed, self.scales, self.shape)
        return y if self.bias is None else y + self.bias


WAYS = {
    "every weight trained": lambda layer: layer,
    "AddedFirst": lambda layer: AddedFirst(layer, RANK),
    "LoRA": lambda layer: LoRA(layer, RANK),
    "LoRA on DecodedOnce": lambda layer: LoRA(DecodedOnce(layer), RANK),
    "LoRA on DecodedTwice": lambda layer: LoRA(DecodedTwice(layer), RANK),
}
show_costs(WAYS)

# %% [markdown]
# The last row is QLoRA: adapters on a base in NF4. Only one decoded weight is alive at a time.
#
# ## Experiments
#
# An adapter needs a model to adapt. So we first train a small `mt.Llama`, chapter 13's model, on
# Python's standard library. Its new task will be the same text in capitals.
#
# - `encode` turns text into tokens, one for each byte. `split_tokens` sets a part aside for validation.
# - `training_batch` picks a step's sequences, and `accumulate_gradients` runs forward and backward
#   on them.
# - `learning_rate` raises the rate to its peak, and then lets it fall.
# - `evaluate` returns the loss on the sequences of `validation_batch`.

# %%
CONFIG, BATCH_SIZE = mt.LlamaConfig(context=32, layers=2, heads=2, width=64), 8
code, capitals = encode(standard_library()), encode(standard_library().upper())


def train(model, text, steps=80, peak_lr=1e-2, seed=0):
    optimizer = mt.AdamW([p for p in model.parameters() if p.requires_grad], betas=(0.9, 0.99))
    for step in range(1, steps + 1):
        batch = training_batch(split_tokens(text)[0], BATCH_SIZE, CONFIG.context, seed, step)
        accumulate_gradients(model, batch, BATCH_SIZE)
        optimizer.param_groups[0]["lr"] = learning_rate(step, steps, peak_lr)
        optimizer.step()
        optimizer.zero_grad()
    return model


def loss_on(text, model):
    return evaluate(model, validation_batch(split_tokens(text)[1], CONFIG.context, 8192), 64)


def adapted(model, rank, quantized=None, seed=0):
    """Return a frozen copy with adapters. `quantized` is a class for its linear layers, or None."""
    model = deepcopy(model).requires_grad_(False)
    if quantized:
        replace_layers(model, nn.Linear, quantized)
    torch.manual_seed(seed)
    replace_layers(model, (nn.Linear, DecodedOnce), lambda layer: LoRA(layer, rank))
    return model


torch.manual_seed(0)
base = train(mt.Llama(CONFIG), code, steps=400)
print(f"loss on Python {loss_on(code, base):.2f}, and in capitals {loss_on(capitals, base):.2f}")

# %% [markdown]
# ### What the adapters give up
#
# We fine-tune in three ways: every weight, adapters on the model as it is, and adapters on the model in
# four bits. Each seed draws other batches and another A.
#
# **Predict.** Most layers are 64 numbers wide. How much of the way to full fine-tuning does rank 1
# get? And what do the four bits cost?
#
# <details><summary>Show the answer</summary>
#
# Rank 1 gets more than half of the way, and a higher rank gets further. What the four bits cost is
# lost in the spread between seeds.
#
# </details>

# %% figure="ranks" alt="Validation loss by rank, with the lines of LoRA and QLoRA on top of each other. It falls from 2.92 before fine-tuning to 2.54 at rank 1 and 2.46 at rank 16, while training every weight reaches 2.33."
RANKS, SEEDS = [1, 4, 16], range(3)
losses, models = {}, {}
for name, quantized in {"LoRA": None, "QLoRA": DecodedTwice}.items():
    for rank in RANKS:
        runs = [train(adapted(base, rank, quantized, s), capitals, seed=s) for s in SEEDS]
        losses[name, rank] = torch.tensor([loss_on(capitals, model) for model in runs])
        models[name, rank] = runs[0]
runs = [train(deepcopy(base), capitals, peak_lr=3e-3, seed=s) for s in SEEDS]
full, before = torch.tensor([loss_on(capitals, model) for model in runs]), loss_on(capitals, base)

plt.axhline(before, color="C3", linestyle="--", label="not fine-tuned")
for name, colour, shift in [("LoRA", "C0", 0.96), ("QLoRA", "C1", 1.04)]:
    places, found = [shift * rank for rank in RANKS], torch.stack([losses[name, r] for r in RANKS])
    plt.plot(places, found, ".", color=colour)
    plt.plot(places, found.mean(dim=1), color=colour, label=name)
plt.axhspan(full.min(), full.max(), color="C4", alpha=0.5, linewidth=0, label="every weight")
plt.xscale("log")
plt.xticks(RANKS, RANKS)
plt.minorticks_off()
plt.xlabel("rank")
plt.ylabel("validation loss in capitals")
plt.legend(loc="upper left", bbox_to_anchor=(1, 1))
plt.show()

for (name, rank), found in losses.items():
    print(f"{name:>5} of rank {rank:2}: {found.mean():.3f} ± {found.std():.3f}")
print(f"    every weight: {full.mean():.3f} ± {full.std():.3f}")
means = [before, *(losses["LoRA", rank].mean() for rank in RANKS), full.mean()]
assert means == sorted(means, reverse=True) and before - means[1] > (before - full.mean()) / 2, (
    "each higher rank should get nearer to full fine-tuning, and the first over half-way, but "
    "close RANKS or few SEEDS let noise upset the order"
)
assert all(abs((losses["QLoRA", r] - losses["LoRA", r]).mean()) < 0.03 for r in RANKS), (
    "four bits should change the loss by under 0.03, but with few SEEDS the "
    "noise can be larger than that"
)

# %% [markdown]
# No rank catches up. The model's *embedding*, its table with a vector for each token, is not a
# linear layer. So it stays frozen, and the base had hardly learned the vectors for capitals. This
# is one small model on one task, so measure it again on yours.
#
# ### Sixteen values, on real weights
#
# We take the weights of the model's linear layers, and divide each block by its scale.
#
# **Predict.** What shape does their histogram have? And is NF4 still better than even spacing?
#
# <details><summary>Show the answer</summary>
#
# They form a bell, with a spike at each end, since every block has one weight that is its largest.
# NF4 takes about a seventh off the error. That is still 9%: four bits are very few.
#
# </details>

# %% figure="values" alt="The scaled weights of a trained model form a bell, with a spike at each end. Under it, NF4's values are close together in the middle and far apart at the ends, beside 15 evenly spaced ones."
weights = torch.cat([p.detach().flatten() for p in base.blocks.parameters() if p.ndim == 2])
blocks = weights.view(-1, BLOCK)
tables = {"NF4": NF4, "evenly spaced": EVEN}

_, (top, bottom) = plt.subplots(2, sharex=True, height_ratios=[3, 1])
top.hist((blocks / blocks.abs().amax(dim=1, keepdim=True)).flatten(), bins=81, color="0.7")
top.set(ylabel="weights", yticks=[])
for (name, values), colour in zip(tables.items(), ["C1", "C0"], strict=True):
    bottom.plot(values, [name] * len(values), "o", color=colour, markersize=5)
bottom.set(xlabel="weight, divided by its block's largest magnitude", ylim=(1.6, -0.6))
plt.show()

errors = {name: rounding_error(weights, values) for name, values in tables.items()}
for name, error in errors.items():
    print(f"{name:>13}: {error:.1%}")
assert 0.085 < errors["NF4"] < 0.1 and errors["NF4"] < 0.9 * errors["evenly spaced"], (
    "NF4's error should be about 9%, and over a tenth below even spacing's, as "
    "long as the weights form a bell"
)

# %% [markdown]
# ### How large a block?
#
# **Predict.** Each block's scale takes 32 bits. What do larger blocks save? And what do they cost,
# if one weight in a thousand is an *outlier*, ten times too large?
#
# <details><summary>Show the answer</summary>
#
# Beyond 64 there is only half a bit left to save. Normal weights would hardly mind larger blocks.
# But an outlier sets the scale of its block, and so spoils all of it.
#
# </details>

# %%
torch.manual_seed(1)
with_outliers = normal.where(torch.rand(len(normal)) > 0.001, 10 * normal)
print("block  bits per weight  normal  with outliers")
found = {}
for block in (16, 64, 256, 4096):
    found[block] = [rounding_error(x, NF4, block) for x in (normal, with_outliers)]
    print(f"{block:5}{4 + 32 / block:17.2f}{found[block][0]:8.1%}{found[block][1]:15.1%}")
assert found[4096][0] < 1.25 * found[64][0] and found[4096][1] > 2 * found[64][1], (
    "large blocks should cost normal weights little, and more than double the error with outliers"
)

# %% [markdown]
# ### Decoding twice, in a picture
#
# Here are forward and backward of a larger Llama, on 64 tokens. The meter calls whatever forward
# saves for backward an *activation*.
#
# **Predict.** Does decoding twice change the gradients at all?
#
# <details><summary>Show the answer</summary>
#
# Not by a bit. The second decoding gives the very numbers that the first did.
#
# </details>

# %% figure="step" alt="Memory through a step, in three ways. LoRA holds 124 MB, mostly weights, QLoRA that decodes once has small weights but activations that climb to a peak of 136 MB, and decoding twice peaks at 41 MB."
large = mt.Llama(mt.LlamaConfig(context=64, layers=8, heads=8, width=512))
batch = training_batch(code, 1, 64, seed=0, step=0)
ways = {"LoRA": None, "QLoRA, decoded once": DecodedOnce, "QLoRA, decoded twice": DecodedTwice}

_, panels = plt.subplots(1, 3, figsize=(10, 3.2), sharey=True)
peaks, gradients = [], []
for axes, (name, quantized) in zip(panels, ways.items(), strict=True):
    model = adapted(large, 8, quantized)
    with mt.measure_memory(model) as memory:
        accumulate_gradients(model, batch, 1)
    peaks.append(memory.at_peak.total)
    gradients.append(torch.cat([p.grad.flatten() for p in model.parameters() if p.requires_grad]))
    plot_memory(axes, memory, legend=axes is panels[-1])
    axes.set_title(f"{name}: {peaks[-1] / 1e6:.0f} MB")
    axes.label_outer()
plt.show()

same = gradients[1].equal(gradients[2])
print("the same gradients, to the last bit:", same)
assert peaks[1] > peaks[0] > 2.5 * peaks[2], (
    "decoding once should hold more than plain LoRA, and decoding twice far less"
)
assert same, "decoding twice must change no bit of the gradients"

# %% [markdown]
# In the middle, the blue of the weights has shrunk, but the decoded copies pile up in yellow. On
# the right they are gone.
#
# ### Which weight to merge into
#
# We have trained adapters on the 4-bit model, and we still have the model from before it was
# rounded. We compare the models' *logits*, their scores for each possible next token.
#
# **Predict.** Which of three merged models is nearest to the one that we trained: the rounded
# weights plus the change, the original weights plus the change, or the first of these rounded to
# NF4 again?
#
# <details><summary>Show the answer</summary>
#
# Only the first is the model that we trained, up to fp32's rounding. The other two may have a loss that
# is nearly as good. But they are other models, which our validation never saw.
#
# </details>

# %%
rank = RANKS[len(RANKS) // 2]
trained = models["QLoRA", rank]
into_rounded, into_original = deepcopy(trained), adapted(base, rank)
into_original.load_state_dict(trained.state_dict(), strict=False)  # the adapters, not the codes
replace_layers(into_rounded, LoRA, merged)
replace_layers(into_original, LoRA, merged)
rounded_again = deepcopy(into_rounded)
replace_layers(rounded_again, nn.Linear, DecodedTwice)

tokens = validation_batch(capitals, CONFIG.context, 1024).inputs
merges = {"rounded": into_rounded, "original": into_original, "rounded again": rounded_again}
moved = {name: (model(tokens) - trained(tokens)).abs().max() for name, model in merges.items()}
print(f"{'as trained':>13}: loss {loss_on(capitals, trained):.4f}")
for name, model in merges.items():
    print(f"{name:>13}: loss {loss_on(capitals, model):.4f}, a logit moved by {moved[name]:.0e}")
assert moved["rounded"] < 1e-4 and min(moved["original"], moved["rounded again"]) > 0.1, (
    "only the merge into the rounded weights should keep the logits of the model that we trained"
)

# %% [markdown]
# ### A token that the base never saw
#
# No ordinary text has the byte 255. We now put it in the place of every newline, just as a chat format
# ends each turn with a token of its own.
#
# **Predict.** Where a line really ends, how likely does the model find that byte, after training
# adapters? And after training every weight?
#
# <details><summary>Show the answer</summary>
#
# About 3% with adapters, and about 30% with every weight.
#
# </details>

# %%
END = 255
marked = code.masked_fill(code == ord("\n"), END)
batch = validation_batch(split_tokens(marked)[1], CONFIG.context, 8192)
tuned = {
    "LoRA": train(adapted(base, 16), marked),
    "every weight": train(deepcopy(base), marked, peak_lr=3e-3),
}
chances = {}
for name, model in tuned.items():
    chances[name] = model(batch.inputs).softmax(dim=-1)[batch.targets == END][:, END].mean()
    print(f"{name:>12}: {chances[name]:.1%}")

rows = base.token_embedding.weight.detach()
cosines = F.cosine_similarity(rows, rows[END][None])
print(f"its row has a cosine above 0.8 with {(cosines > 0.8).sum() - 1} others")
assert chances["LoRA"] < chances["every weight"] / 3, (
    "adapters should make the new token under a third as likely as full fine-tuning does, "
    "though the margin depends on CONFIG and BATCH_SIZE"
)

# %% [markdown]
# A token's logit is the model's last vector times that token's row of the embedding. The bytes that
# never occurred were all pushed down alike in training, so their rows point much the same way. A
# cosine near 1 says just that.
#
# The embedding is frozen. An adapter can only move the last vector towards our byte's row, and that
# raises a hundred others with it. Full fine-tuning moves the row itself.
#
# ## Beside the package's
#
# `mt.quantize_nf4`, `mt.add_lora` and `mt.merge_lora` do these things to any model, also in half
# precision. The tests hold them to the bits of peft and bitsandbytes, the libraries that most
# people use. We train with ours and with them, from the same seed.

# %%
ours = train(adapted(base, 4, DecodedTwice), capitals, steps=20)

packages = deepcopy(base)
mt.quantize_nf4(packages)
torch.manual_seed(0)
mt.add_lora(packages, 4)
train(packages, capitals, steps=20)

print(f"ours {loss_on(capitals, ours):.6f}, the package's {loss_on(capitals, packages):.6f}")
same = all(
    parameter.equal(packages.get_parameter(name))
    for name, parameter in ours.named_parameters()
    if parameter.requires_grad
)
print("the same adapters, to the last bit:", same)

assert same, "both do the same arithmetic in the same order, so their bits should agree"

# %% [markdown]
# That is the last of the book's ways to save memory on one device.
# [Notebook 18](18_tensor_parallel.ipynb) goes back to several, and divides a single layer among them.
