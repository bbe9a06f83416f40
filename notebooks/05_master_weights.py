# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # 5. Master weights
#
# A number takes 32 bits in the usual format, fp32. In *half precision* it takes 16. A model that is
# stored in half precision computes faster on a GPU, and the tensors that it keeps for backward take
# half the memory. But its weights are too coarse to learn: a small update is simply rounded away.
#
# In this notebook you mend that by giving each weight a second copy, in fp32. You start with a single
# weight, and end with a class that converts any model.
# [Chapter 5](../chapters/05_master_weights/README.md) goes on to the pitfalls.
#
# Run the cells in order. At **Predict**, guess before you run. At **Your turn**, fill in a blank and
# run its cell, which checks your code. You may skip those: all the other cells run the book's code.
# Names in capitals are knobs to turn. An `assert` states what the text claims, so a knob may trip it.

# %%
import copy
from collections.abc import Iterator

import matplotlib.pyplot as plt
import torch
from torch import Tensor, nn

import minitrain as mt
from minitrain.corpus import standard_library
from minitrain.data import Batch, encode, training_batch, validation_batch
from minitrain.loss import accumulate_gradients, evaluate, loss_share
from minitrain.measure.plots import plot_memory, use_book_style
from minitrain.simple.mixed_precision import LossScaler

use_book_style()  # the colours and sizes of the book's figures

# %% [markdown]
# ## An update that vanishes
#
# There are two half-precision formats. fp16, or `torch.float16`, has about three decimal digits. bf16,
# or `torch.bfloat16`, has only about two, but it can hold much smaller and much larger numbers.
#
# In either, there is a gap between one number and the next. Here is the next number above 1.

# %%
for dtype in (torch.float32, torch.float16, torch.bfloat16):
    one = torch.tensor(1.0, dtype=dtype)
    print(f"{dtype!s:15} {one.nextafter(2 * one).item():.7f}")

# %% [markdown]
# The result of every addition is rounded to the nearest number that the format has.
#
# **Predict.** An fp16 weight is 1. We add an update of 0.0003 to it, five times. Where does it end up?
#
# <details><summary>Show the answer</summary>
#
# At 1. The sum 1.0003 is nearer to 1 than to 1.00098. So each update is rounded away before the next
# one arrives.
#
# </details>

# %%
weight = torch.tensor(1.0, dtype=torch.float16)
for count in range(1, 6):
    weight += 0.0003
    print(f"after update {count}: {weight.item():.4f}")

# %% [markdown]
# The cure is to keep the running total in fp32. That total is called the *master weight*. The updates
# go to the master. The model computes with a rounded copy of it, which we renew after each update.
# `weight.copy_(master)` writes the master's value into the weight, and rounds it on the way.

# %% name="one_master"
master = torch.tensor(1.0)
weight = master.to(torch.float16)
for count in range(1, 6):
    master += 0.0003
    weight.copy_(master)
    print(f"after update {count}: master {master.item():.4f}, weight {weight.item():.4f}")

# %% [markdown]
# The master remembers every update, and the weight follows it in jumps. The weight is never more than
# half a gap from the truth, and that error does not build up.
#
# **Your turn.** A weight starts at `start`, and gets the list of `updates`. Keep an fp32 master, and
# return the weight in `dtype` after the last update.


# %%
def weight_after(start, updates, dtype):
    raise NotImplementedError


with mt.your_turn() as expect:
    found = weight_after(1.0, [0.0001] * 100, torch.float16)
    expect(found, 1.009765625, "1 after 100 updates of 0.0001, rounded to fp16")
    found = weight_after(1.003, [0.002], torch.bfloat16)
    expect(found, 1.0078125, "1.003 + 0.002 in bf16, if the master starts with all its digits")

# %% [markdown]
# <details class="solution"><summary>Show the answer</summary>
#
# ```python
# def weight_after(start, updates, dtype):
#     master = torch.tensor(start)
#     for update in updates:
#         master += update
#     return master.to(dtype)
# ```
#
# Rounding `start` first would turn 1.003 into 1, and then the update would not reach the next number.
#
# </details>
#
# ## An update that explodes
#
# In fp16 there is a second fault. The optimizer Adam keeps two running averages for each weight, called
# its *moments*. One is of the gradient, and the other of the gradient's square. Its step divides by the
# root of the second, plus a tiny *epsilon* of 10⁻⁸ that keeps the divisor above zero.
#
# Adam makes its moments in the type of the weight. But in fp16, anything under 3 × 10⁻⁸ is rounded to
# zero. That includes epsilon itself.
#
# **Predict.** Adam's first step moves a weight by the learning rate, whatever the size of its gradient.
# We take that step in fp16. For which gradients does it come out right?
#
# <details><summary>Show the answer</summary>
#
# Only for the large ones. The second moment starts at zero, and each step moves it a thousandth of
# the way to the gradient's square. So after one step it is a thousandth of that square. For a
# gradient below about 0.005, that is zero in fp16. Adam divides by zero, and the step is infinite.
#
# </details>

# %% alt="Adam's first step against the size of the gradient. In fp32 it is always one learning rate, while in fp16 it is infinite below a gradient of 0.005, wobbles just above that, and then settles at one."
EPSILON = 1e-8
sizes, first_step = torch.logspace(-6, 0, 200), {}
for dtype in (torch.float32, torch.float16):
    weights = torch.zeros(len(sizes), dtype=dtype)
    weights.grad = sizes.to(dtype)
    torch.optim.Adam([weights], lr=0.001, eps=EPSILON).step()
    first_step[dtype] = -weights.float() / 0.001

infinite = ~first_step[torch.float16].isfinite()
plt.semilogx(sizes, first_step[torch.float32], label="fp32")
plt.semilogx(sizes, first_step[torch.float16], label="fp16")
plt.fill_between(sizes, 0, 1.5, where=infinite, color="C1", alpha=0.15, label="fp16: infinite")
plt.xlabel("gradient")
plt.ylabel("first step (learning rates)")
plt.legend(loc="lower right")
plt.show()

assert infinite[sizes < 5e-3].all() and not infinite[sizes > 6e-3].any(), (
    "fp16's steps should be infinite for just the gradients below about 0.005, but an "
    "EPSILON that fp16 can hold prevents that"
)

# %% [markdown]
# Try `EPSILON = 1e-4`. The infinities go, and the steps are still wrong.
#
# Masters cure this fault too. If Adam is given fp32 masters, it makes its moments in fp32.
#
# ## Step 1: two copies
#
# So the model gets the half weights, and the optimizer gets the masters. Neither knows about the other.
# We have to carry the gradients one way, and the new weights the other:
#
# ```text
#              forward and backward
# half weight ---------------------> half gradient
#      ^                                  |
#      | round                            | widen to fp32
#      |        optimizer's step          v
# fp32 master <--------------------- fp32 gradient
# ```
#
# Here is one turn of that cycle, by hand. Our toy model has weights that start at 1. Its loss is each
# weight times a constant, added up. So we can choose the gradients: they are just those constants.
#
# `weight.data` is the tensor of values inside a parameter, with no gradient attached. `.float()`
# converts a tensor to fp32, which we call *widening* it.


# %%
class Toy(nn.Module):
    """Some weights of 1. `toy(gradients)` is a loss that gives them those gradients."""

    def __init__(self, count=1):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(count))

    def forward(self, gradients):
        return self.weight.float() @ torch.tensor(gradients)


def show(name, tensor):
    print(f"{name:20}{tensor.item():8.4f}  {tensor.dtype}")


# %% tags=["solution"]
model = Toy()
master = nn.Parameter(model.weight.data.clone())
model.to(torch.float16)
optimizer = torch.optim.SGD([master], lr=0.0003)

model([-2.0]).backward()
show("weight's gradient", model.weight.grad)
master.grad = model.weight.grad.float()
show("master's gradient", master.grad)
optimizer.step()
show("new master", master)
with torch.no_grad():  # otherwise autograd refuses to let us overwrite a parameter
    model.weight.copy_(master)
show("new weight", model.weight)

# %% [markdown]
# Here are the same lines as a class, for a model with any number of weights. The dict `master_of` leads
# from each weight to its master. `parameters()` gives the masters, in the model's order. So we can make
# an optimizer from them just as we would from a model.


# %% tags=["solution"]
class TwoCopies:
    def __init__(self, model, dtype):
        self.master_of = {}
        for weight in model.parameters():
            self.master_of[weight] = nn.Parameter(weight.data.clone())
        model.to(dtype)  # only now, or the masters would start from rounded values

    def parameters(self):
        return iter(self.master_of.values())

    def move_gradients(self):
        """Call this before the optimizer's step."""
        for weight, master in self.master_of.items():
            if weight.grad is not None:
                master.grad = weight.grad.float()
                weight.grad = None

    @torch.no_grad()
    def copy_to_model(self):
        """Call this after it."""
        for weight, master in self.master_of.items():
            weight.copy_(master)


# %% [markdown]
# We try it on both faults. Five updates of 0.0003 should add up. And Adam should move a weight from 1 to
# 0.999, unless its gradient is zero.


# %% name="both_faults"
def weights_after(kind_of_optimizer, lr, gradients, steps):
    model = Toy(len(gradients))
    masters = TwoCopies(model, torch.float16)
    optimizer = kind_of_optimizer(masters.parameters(), lr=lr)
    for _ in range(steps):
        model(gradients).backward()
        masters.move_gradients()
        optimizer.step()
        masters.copy_to_model()
        optimizer.zero_grad()
    return " ".join(f"{weight:.3f}" for weight in model.weight.tolist())


print("five updates of 0.0003:", weights_after(torch.optim.SGD, 0.0003, [-1.0], steps=5))
after_adam = weights_after(torch.optim.Adam, 0.001, [0.0, 0.001, 1.0], steps=1)
print("Adam on the gradients 0, 0.001 and 1:", after_adam)

# %% [markdown]
# Both are cured. The five updates make 1.0015, and the nearest number in fp16 is 1.002.
#
# But there is one more running total in training. A batch that is too large for memory is cut into
# *micro-batches*. Each has its own backward, and autograd adds up their gradients in `.grad`. The
# optimizer steps once, after the last.
#
# **Predict.** In bf16, we run 300 micro-batches, each with a gradient of 1. What reaches the master?
#
# <details><summary>Show the answer</summary>
#
# 256. The sum is kept in the weight's `.grad`, which is bf16. There the next number above 256 is 258,
# and 256 + 1 is rounded back to 256.
#
# </details>

# %% name="half_sum"
model = Toy()
masters = TwoCopies(model, torch.bfloat16)
for _ in range(300):
    model([1.0]).backward()
masters.move_gradients()
print("300 gradients of 1 add up to", masters.master_of[model.weight].grad.item())

# %% [markdown]
# ## Step 2: add up in fp32
#
# It is the same fault as before, and it has the same cure: keep the total in fp32. So we move the
# gradient after *every* backward, and add it to what the master already has.
#
# **Your turn.** Write that for one weight. Before the first micro-batch, `master.grad` is `None`. Think
# about what must become of `weight.grad`, given that the next backward would add to it.


# %%
def add_to_master(weight, master):
    raise NotImplementedError


with mt.your_turn() as expect:
    model, master = Toy().to(torch.bfloat16), nn.Parameter(torch.ones(1))
    for gradient, total in [(256.0, 256), (1.0, 257), (1.0, 258)]:
        model([gradient]).backward()
        add_to_master(model.weight, master)
        expect(master.grad, [total], f"the master's gradient, after one more of {gradient}")
    expect(model.weight.grad, None, "what is left on the weight")

# %% [markdown]
# <details class="solution"><summary>Show the answer</summary>
#
# ```python
# def add_to_master(weight, master):
#     if master.grad is None:
#         master.grad = weight.grad.float()
#     else:
#         master.grad += weight.grad
#     weight.grad = None
# ```
#
# A gradient that stayed on the weight would be counted again with the next micro-batch.
#
# </details>


# %% name="fp32_sum" tags=["solution"]
class AddsInFp32(TwoCopies):
    def move_gradients(self):
        """Call this after every backward pass."""
        for weight in self.master_of:
            if weight.grad is not None:
                self.move_gradient(weight)

    def move_gradient(self, weight):
        master = self.master_of[weight]
        if master.grad is None:
            master.grad = weight.grad.float()
        else:
            master.grad += weight.grad
        weight.grad = None


model = Toy()
masters = AddsInFp32(model, torch.bfloat16)
for _ in range(300):
    model([1.0]).backward()
    masters.move_gradients()
print("300 gradients of 1 add up to", masters.master_of[model.weight].grad.item())

# %% [markdown]
# ## Step 3: move each gradient at once
#
# The sum is right, but we waste memory. By the end of a backward, every weight has a half gradient, of
# 2 bytes. Every master still has the fp32 total of the earlier micro-batches, of 4 bytes.
#
# We need not wait for the end. Backward finishes the weights one after another, from the last layer to
# the first. A *hook* is a function of ours that PyTorch calls when something happens. After
# `weight.register_post_accumulate_grad_hook(f)`, it calls `f(weight)` each time that backward has
# finished writing `weight.grad`. Watch it on three layers:


# %%
def announce(_weight):
    print("layers with a gradient:", [layer.weight.grad is not None for layer in layers])


layers = nn.Sequential(nn.Linear(1, 1), nn.Linear(1, 1), nn.Linear(1, 1))
for layer in layers:
    layer.weight.register_post_accumulate_grad_hook(announce)
layers(torch.ones(1)).backward()

# %% [markdown]
# So we make `move_gradient` the hook. Then each half gradient lives for only an instant, and nobody has
# to call `move_gradients`.


# %% tags=["solution"]
class Hooked(AddsInFp32):
    def __init__(self, model, dtype):
        super().__init__(model, dtype)
        for weight in model.parameters():
            weight.register_post_accumulate_grad_hook(self.move_gradient)


# %% [markdown]
# To see the difference, we run two micro-batches through 20 layers. A hook of our own adds up the
# bytes of all the gradients, each time that backward finishes one. Hooks run in the order in which
# they were registered, so ours sees each gradient before it is moved.
#
# Without the hook that moves, we expect 2 + 4 bytes per parameter. With it, only one layer of the
# 20 has a half gradient at any time, so we expect 0.1 + 4.


# %% name="weighing"
def weigh_gradients(kind):
    model = nn.Sequential(*(nn.Linear(4, 4, bias=False) for _ in range(20)))
    totals = []

    def weigh(_weight):
        both = [*model.parameters(), *masters.parameters()]
        totals.append(sum(each.grad.nbytes for each in both if each.grad is not None))

    for weight in model.parameters():
        weight.register_post_accumulate_grad_hook(weigh)
    masters = kind(model, torch.bfloat16)
    for _ in range(2):
        model(torch.ones(4, dtype=torch.bfloat16)).sum().backward()
        masters.move_gradients()  # it finds none if hooks have moved them
    count = sum(weight.numel() for weight in model.parameters())
    print(f"{kind.__name__:11} gradients peak at {max(totals) / count:.1f} bytes per parameter")


weigh_gradients(AddsInFp32)
weigh_gradients(Hooked)

# %% [markdown]
# ## Step 4: convert only what should be converted
#
# Real models hold more than trainable weights:
#
# - A *buffer* is a tensor that a module keeps but does not learn, such as a table of positions.
# - A *frozen* weight is one that we have chosen not to train. Its `requires_grad` is `False`.
# - A frozen parameter may even hold integers.
#
# Here is a model with all three. We try `model.to` on it, and then `Hooked` on a frozen layer.


# %% name="mixed_model"
def mixed_model():
    model = nn.Module()
    model.weight = nn.Parameter(torch.tensor(1.001))
    model.frozen = nn.Parameter(torch.tensor(2.0), requires_grad=False)
    model.count = nn.Parameter(torch.tensor(7), requires_grad=False)
    model.register_buffer("position", torch.tensor(1001.0))
    return model


print("after model.to(bf16), position 1001 is", mixed_model().to(torch.bfloat16).position.item())
try:
    Hooked(nn.Linear(1, 1).requires_grad_(False), torch.bfloat16)
except RuntimeError as error:
    print("with a frozen weight:", error)

# %% [markdown]
# `model.to(dtype)` rounds the buffers too, and a frozen weight cannot take a hook. So we go through the
# parameters ourselves, and treat each by its kind:
#
# | kind | is it rounded? | does it get a master and a hook? |
# |---|---|---|
# | a trainable weight | yes | yes |
# | a frozen weight | yes | no |
# | a parameter of integers, where `is_floating_point()` is `False` | no | no |
# | a buffer, which is not in `model.parameters()` | no | no |
#
# Two tools will help. Assigning to `weight.data` changes a parameter's values and type, but it stays the
# same object. That matters because two layers may share one weight, which is then called *tied*.
# `model.parameters()` gives such a weight only once, and both layers see the change.
#
# The other tool makes the master. It must be fp32, whatever the weight was, and it must be a copy.
# `clone()` keeps the type, and `float()` makes no copy of a tensor that is fp32 already. But `to` can
# be told to do both.

# %%
values = torch.ones(1)
print("float() makes a copy:        ", values.float() is not values)
print("to(..., copy=True) makes one:", values.to(torch.float32, copy=True) is not values)

# %% [markdown]
# **Your turn.** Follow the table, without the hooks. Round the model in place, and return a list of
# the masters. Make each master *before* you round its weight.


# %%
def convert(model, dtype):
    raise NotImplementedError


with mt.your_turn() as expect:
    model = mixed_model()
    old_weight = model.weight
    made = convert(model, torch.bfloat16)
    expect([each.item() for each in made], [1.001], "the masters' values", tolerance=1e-6)
    types = [model.weight.dtype, model.frozen.dtype, model.count.dtype, model.position.dtype]
    wanted = [torch.bfloat16, torch.bfloat16, torch.int64, torch.float32]
    expect(types, wanted, "the types of weight, frozen, count and position")
    expect(model.weight is old_weight, True, "whether the weight is still the same object")

    model = Toy()
    convert(model, torch.float32)[0].data.zero_()
    expect(model.weight, [1], "a weight that stayed in fp32, after its master is zeroed")

# %% [markdown]
# <details class="solution"><summary>Show the answer</summary>
#
# ```python
# def convert(model, dtype):
#     masters = []
#     for weight in model.parameters():
#         if weight.requires_grad:
#             masters.append(nn.Parameter(weight.data.to(torch.float32, copy=True)))
#         if weight.is_floating_point():
#             weight.data = weight.data.to(dtype)
#     return masters
# ```
#
# </details>
#
# Here is that loop as the constructor, with the hooks.


# %% name="converting" tags=["solution"]
class WeightsOnly(AddsInFp32):
    def __init__(self, model, dtype):
        self.master_of = {}
        for weight in model.parameters():
            if weight.requires_grad:
                self.master_of[weight] = nn.Parameter(weight.data.to(torch.float32, copy=True))
                weight.register_post_accumulate_grad_hook(self.move_gradient)
            if weight.is_floating_point():
                weight.data = weight.data.to(dtype)


model = mixed_model()
masters = WeightsOnly(model, torch.bfloat16)
for name, tensor in model.state_dict().items():
    print(f"{name:10}{tensor.item():8.3f}  {tensor.dtype}")
print("masters:", [round(master.item(), 3) for master in masters.parameters()])

# %% [markdown]
# This class is correct, and would pass the graded tests. But it sets a trap for whoever uses it.
#
# ## Step 5: one gradient for both
#
# Most training loops have two lines that act on the *model's* gradients. `model.zero_grad()` clears
# them. `clip_grad_norm_(model.parameters(), 1.0)` *clips* them: it takes them all as one long
# vector, and scales that down if its length is over 1.
#
# **Predict.** A gradient of 5 arrives, and we clip the model's gradients to 1. Then we call
# `model.zero_grad()`, and a gradient of 2 arrives. What does the master have at those two moments?
#
# <details><summary>Show the answer</summary>
#
# 5, and then 7. It should be 1, and then 2. Our hook has taken the gradient away from the model, so
# both lines find nothing to do. Neither complains.
#
# </details>


# %% name="habits"
def clip_and_clear(kind):
    model = Toy()
    [master] = kind(model, torch.bfloat16).parameters()
    model([5.0]).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    print(f"a gradient of 5, after the model's are clipped to 1: {master.grad.item():.0f}")
    model.zero_grad()
    model([2.0]).backward()
    print(f"after model.zero_grad(), and a new gradient of 2:    {master.grad.item():.0f}")


clip_and_clear(WeightsOnly)

# %% [markdown]
# The safe design gives the weight and its master *the same* gradient. That takes two things: the weight
# must hold an fp32 gradient, and the master must find it there.
#
# ### An fp32 gradient on a half weight
#
# PyTorch normally insists that a gradient has the type of its weight. Setting the weight's `grad_dtype`
# to `None` lifts that rule. Then our hook no longer moves the gradient. It only widens it, where it is.
#
# Autograd adds each later micro-batch to the `.grad` that it finds, which is now fp32. So the hook does
# not even have to add.


# %% name="widening" tags=["solution"]
def widen_gradient(weight):
    weight.grad = weight.grad.float()


model = Toy().to(torch.bfloat16)
model.weight.grad_dtype = None
model.weight.register_post_accumulate_grad_hook(widen_gradient)
for gradient in (256.0, 1.0):
    model([gradient]).backward()
    print(
        f"after a gradient of {gradient:3.0f}:", model.weight.grad.item(), model.weight.grad.dtype
    )

# %% [markdown]
# ### A master that looks there
#
# The optimizer reads `master.grad`. Could we just assign the weight's gradient to it? An optimizer's
# `zero_grad()` works by setting each of its parameters' `.grad` to `None`. See what that does:

# %%
weight, master = nn.Parameter(torch.ones(1)), nn.Parameter(torch.ones(1))
weight.grad = torch.tensor([5.0])
master.grad = weight.grad
torch.optim.SGD([master]).zero_grad()
print("the master has", master.grad, "and the weight still has", weight.grad)

# %% [markdown]
# The old 5 would be added to the next step's gradient. `master.grad` has to be another *name* for
# `weight.grad`, both when it is read and when it is set.
#
# Python has a tool for that. A *property* looks like an attribute. But reading it calls one method, and
# assigning to it calls another. Here `celsius` is stored nowhere, and always goes through `kelvin`.


# %%
class Thermometer:
    kelvin = 293

    @property
    def celsius(self):
        return self.kelvin - 273

    @celsius.setter
    def celsius(self, degrees):
        self.kelvin = degrees + 273


thermometer = Thermometer()
print("reading celsius gives", thermometer.celsius)
thermometer.celsius = 0
print("setting it to 0 makes kelvin", thermometer.kelvin)

# %% [markdown]
# **Your turn.** A master will be a subclass of `nn.Parameter`, with an attribute `weight` that is
# set just after it is made. Give it a property `grad`, which reads and sets `self.weight.grad`.
# Fill in the method that reads, and add the one that sets.


# %%
class SharingMaster(nn.Parameter):
    @property
    def grad(self):
        raise NotImplementedError


with mt.your_turn() as expect:
    weight, master = nn.Parameter(torch.ones(1)), SharingMaster(torch.ones(1))
    master.weight = weight
    weight.grad = torch.tensor([5.0])
    expect(master.grad is weight.grad, True, "whether the master has the weight's own gradient")
    master.grad = None
    expect(weight.grad, None, "the weight's gradient, after the master's is set to None")

# %% [markdown]
# <details class="solution"><summary>Show the answer</summary>
#
# ```python
# class SharingMaster(nn.Parameter):
#     @property
#     def grad(self):
#         return self.weight.grad
#
#     @grad.setter
#     def grad(self, gradient):
#         self.weight.grad = gradient
# ```
#
# </details>
#
# ## Master weights, whole
#
# The finished code is the second half of a *page*: a short file that holds one whole mechanism. This one
# is [`minitrain/simple/mixed_precision.py`](../minitrain/simple/mixed_precision.py), and notebook 4 built
# its first half. Here is its master. The line `weight: Tensor` only announces the attribute.


# %% tags=["solution"] same_as="minitrain/simple/mixed_precision.py"
class Master(nn.Parameter):
    """An fp32 copy of `weight`. Reading or setting its `.grad` reads or sets the weight's."""

    weight: Tensor

    @property
    def grad(self) -> Tensor | None:
        return self.weight.grad

    @grad.setter
    def grad(self, gradient: Tensor | None) -> None:
        self.weight.grad = gradient


# %% [markdown]
# The page takes care of two more details. Each needs a second kind of hook.
# `tensor.register_hook(f)` calls `f(gradient)` when a gradient arrives for the tensor, *before* it is
# stored in `.grad`. If `f` returns a tensor, that takes the gradient's place.
#
# The first detail is a mistake that would go unnoticed. Suppose that a loss uses a master itself, say to
# penalise large weights. Autograd does not know about our property. It stores that gradient in the
# master's real `.grad`, where nobody can read it any more.

# %%
master = Master(torch.ones(1))
master.weight = nn.Parameter(torch.ones(1))
(3 * master).backward()
print("the gradient should be 3, and the optimizer would find", master.grad)

# %% [markdown]
# So each master gets a hook that raises an error.


# %% tags=["solution"] same_as="minitrain/simple/mixed_precision.py"
def refuse_gradient(_gradient: Tensor) -> None:
    """Backward calls this if it reaches a master, whose own gradient nobody would ever read."""
    raise RuntimeError("the loss uses a master: compute it from the model's weights")


# %% [markdown]
# The second detail is about the last bits. A half weight can be sent an fp32 gradient, as when it
# is multiplied by an fp32 tensor. Autograd normally rounds that to the weight's type. With
# `grad_dtype` set to `None`, it does not:

# %%
for grad_dtype in (torch.bfloat16, None):
    weight = nn.Parameter(torch.ones(1, dtype=torch.bfloat16))
    weight.grad_dtype = grad_dtype
    (weight * torch.tensor([0.1])).backward()
    print(f"with grad_dtype {grad_dtype!s:15} the gradient is {weight.grad.item():.6f}")

# %% [markdown]
# The extra digits do no harm. But we want the very same bits as step 4 gave, so that the two can be
# tested against each other. So a hook rounds each gradient to half, and converts it back to the type in
# which it came.
#
# The function below sets up a weight with that hook, and with the one that widens. Both allow for a
# gradient of `None`, which backward passes on when an operation has no gradient to give.


# %% tags=["solution"] same_as="minitrain/simple/mixed_precision.py"
def keep_gradient_in_fp32(weight: Tensor, dtype: torch.dtype) -> None:
    """Widen `weight.grad` as soon as backward has written it. Micro-batches then add up in fp32."""

    def widen(weight: Tensor) -> None:
        if weight.grad is not None:
            weight.grad = weight.grad.float()

    def round_to_dtype(gradient: Tensor | None) -> Tensor | None:
        return None if gradient is None else gradient.to(dtype).to(gradient.dtype)

    weight.grad_dtype = None  # or torch insists that a gradient has the type of its weight
    weight.register_post_accumulate_grad_hook(widen)
    # Without a `grad_dtype`, autograd no longer rounds a gradient that arrives in fp32.
    # We round it ourselves, so that each micro-batch gives the bits of a plain half model.
    weight.register_hook(round_to_dtype)


# %% [markdown]
# Last comes the class. Its constructor is step 4's loop. Each master knows its own weight, so a list
# does the job of the dict. And there is no `move_gradients`, since nothing moves.


# %% tags=["solution"] same_as="minitrain/simple/mixed_precision.py"
class MasterWeights:
    """Turn the model's parameters into `dtype`, and keep an fp32 master of each trainable one.

    A weight and its master share one fp32 gradient, so you can clip or clear it through either.
    """

    def __init__(self, model: nn.Module, dtype: torch.dtype) -> None:
        self.masters: list[Master] = []
        for weight in model.parameters():
            if weight.requires_grad:
                # Copy first and round afterwards, so that the master starts with all its digits.
                master = Master(weight.data.to(torch.float32, copy=True))
                master.weight = weight
                master.register_hook(refuse_gradient)
                self.masters.append(master)
                keep_gradient_in_fp32(weight, dtype)
            if weight.is_floating_point():
                weight.data = weight.data.to(dtype)

    def parameters(self) -> Iterator[nn.Parameter]:
        """Yield the masters, for the optimizer."""
        return iter(self.masters)

    @torch.no_grad()
    def copy_to_model(self) -> None:
        """Round each master into its weight. Call this after every step of the optimizer."""
        for master in self.masters:
            master.weight.copy_(master)


# %% [markdown]
# Now the two habitual lines do what they should.

# %% name="sharing"
clip_and_clear(MasterWeights)

# %% [markdown]
# `mt.check` runs the course's tests on the class, in four graded stages. The last is a whole training run.

# %%
report = mt.check(MasterWeights)

assert report.score == report.max_score, "the book's MasterWeights should pass every stage"

# %% [markdown]
# ## Fine-tuning a real model
#
# Lost updates hurt most when the learning rate is small. That is the case in *fine-tuning*, the further
# training of a model that has already learned a lot. So we first train a small model on Python code.
# Then we fine-tune it to write in capitals.
#
# The parts come from chapters 1 and 3:
#
# - `mt.GPT` is the model, and `mt.AdamW` the optimizer. The text is Python's standard library. The
#   model reads it in small pieces, called *tokens*.
# - `training_batch` picks a step's sequences from the text. `validation_batch` picks a fixed set.
# - `accumulate_gradients` runs forward and backward, in micro-batches of a given size. `evaluate`
#   computes only the loss.
# - `mt.emulate_tensor_cores` has a CPU do half-precision arithmetic as a GPU would, and quickly.


# %%
def pretrain(tokens):
    torch.manual_seed(0)
    model = mt.GPT(mt.GPTConfig(context=32, layers=2, heads=4, width=64))
    optimizer = mt.AdamW(model.parameters(), lr=3e-3)
    for step in range(300):
        accumulate_gradients(model, training_batch(tokens, 16, 32, seed=0, step=step), 16)
        optimizer.step()
        optimizer.zero_grad()
    return model


python, capitals = encode(standard_library()), encode(standard_library().upper())
pretrained = pretrain(python)

# %% [markdown]
# We want to see the lost updates alone, without Adam's infinities. So every run keeps its moments
# in fp32. A run "without masters" does have them, but rounds them after each step. So they remember
# no more than the weights do. A run's *progress* is how far its loss falls.
#
# **Predict.** The learning rate is 10⁻⁵. How much of fp32's progress does each format make without
# masters?
#
# <details><summary>Show the answer</summary>
#
# fp16 makes about half, and bf16 about a tenth. With masters, both make all of it.
#
# </details>

# %% figure="fine_tuning" alt="Loss during fine-tuning. The runs with masters lie on the fp32 curve, while without masters fp16 falls half as far and bf16 hardly falls."
LR, STEPS = 1e-5, 200
checked_at = range(0, STEPS + 1, 20)


def fine_tune(dtype, remember=True):
    model, losses = copy.deepcopy(pretrained), []
    masters = MasterWeights(model, dtype)
    optimizer = mt.AdamW(masters.parameters(), lr=LR, weight_decay=0)
    for step in range(STEPS + 1):
        with mt.emulate_tensor_cores():
            if step in checked_at:
                losses.append(evaluate(model, validation_batch(capitals, 32, limit=2048), 64))
            accumulate_gradients(model, training_batch(capitals, 8, 32, seed=1, step=step), 8)
        optimizer.step()
        optimizer.zero_grad()
        if not remember:
            for master in masters.parameters():
                master.data.copy_(master.to(dtype))
        masters.copy_to_model()
    return losses


reference, progress = fine_tune(torch.float32), {}
plt.plot(checked_at, reference, lw=5, color="0.8", label="fp32")
for name, dtype, colour, marker in [
    ("fp16", torch.float16, "C0", "o"),
    ("bf16", torch.bfloat16, "C1", "x"),
]:
    for remember in (True, False):
        losses = fine_tune(dtype, remember)
        label = f"{name} with masters" if remember else f"{name} without masters"
        style = f"-{marker}" if remember else "--"
        plt.plot(checked_at, losses, style, color=colour, fillstyle="none", label=label)
        progress[name, remember] = (losses[0] - losses[-1]) / (reference[0] - reference[-1])
        print(f"{label:22}{progress[name, remember]:5.0%} of fp32's progress")
plt.xlabel("step")
plt.ylabel("loss on capitals (nats per token)")
plt.legend(loc="upper left", bbox_to_anchor=(1, 1))
plt.show()

assert min(progress["fp16", True], progress["bf16", True]) > 0.95, (
    "with masters, both formats should make over 95% of fp32's progress, but a very small "
    "or very large LR makes that share noisy"
)
assert progress["bf16", False] < 0.25 < progress["fp16", False] < 0.75, (
    "without masters, fp16 should make about half of the progress and bf16 far less, but a "
    "larger LR closes the gap and a smaller one widens it"
)

# %% [markdown]
# Why is there any progress without masters? The gaps between numbers shrink towards zero. So a weight
# that is close to zero can still take a step of 10⁻⁵. In bf16 it has to be eight times as close.
#
# Set `LR = 3e-3`, and the difference goes. That is why a short run from scratch does not show the
# problem.
#
# ## What it costs and what it saves
#
# A step holds the weights, their gradients, and the optimizer's moments. It also holds the
# *activations*, the tensors that forward keeps for backward. `mt.measure_memory()` is chapter 2's meter,
# which follows all of them through a `with` block. We use it on a model with twelve blocks.
#
# **Predict.** The weights and the activations are now half the size. Does the peak halve? And does it
# fall at all if the batch is a single short sequence?
#
# <details><summary>Show the answer</summary>
#
# With 1,024 tokens it falls by only a quarter. With 64 tokens it *rises*. The half weights do not
# replace the fp32 ones. They come on top of them.
#
# </details>

# %% figure="step" alt="Memory through a step in fp32 and in fp16 with masters. The floor is a little higher and the triangle of activations is half as tall, so the peak falls from 324 MB to 245."
DEEP = mt.GPTConfig(layers=12, width=256, heads=4, context=256)


def measure(half):
    """Return the memory of a step with 64 tokens, and of one with 1,024."""
    gpt, results = mt.GPT(DEEP), []
    masters = MasterWeights(gpt, torch.float16) if half else None
    optimizer = mt.AdamW(masters.parameters() if half else gpt.parameters())
    for shape in [(1, 64), (4, 256)]:
        inputs, targets = torch.randint(256, (2, *shape))  # random tokens need as much as real ones
        with mt.measure_memory() as memory:
            with mt.emulate_tensor_cores():
                accumulate_gradients(gpt, Batch(inputs, targets), 4)
            optimizer.step()
            optimizer.zero_grad()
            if half:
                masters.copy_to_model()
        results.append(memory)
    return results


(short_fp32, long_fp32), (short_fp16, long_fp16) = measure(half=False), measure(half=True)
_, panels = plt.subplots(1, 2, figsize=(9, 3.2), sharey=True)
titles = ["fp32", "fp16 with masters"]
for axes, title, memory in zip(panels, titles, [long_fp32, long_fp16], strict=True):
    plot_memory(axes, memory, legend=memory is long_fp16)
    axes.set_title(f"{title}: peak {memory.at_peak.total / 1e6:.0f} MB")
plt.show()

for name, pair in [("1,024", (long_fp32, long_fp16)), ("64", (short_fp32, short_fp16))]:
    peaks = " -> ".join(f"{run.at_peak.total / 1e6:.0f}" for run in pair)
    activations = " -> ".join(f"{run.most('activations') / 1e6:.0f}" for run in pair)
    print(f"{name:>5} tokens: peak {peaks} MB, activations {activations} MB")
assert long_fp16.most("activations") < 0.51 * long_fp32.most("activations"), (
    "fp16 activations must take half the memory of fp32's"
)
assert 0.7 < long_fp16.at_peak.total / long_fp32.at_peak.total < 0.8, (
    "with 1,024 tokens the peak should fall by about a quarter, for a DEEP of this shape"
)
assert short_fp16.at_peak.total > short_fp32.at_peak.total, (
    "with 64 tokens, half weights on top of their masters should cost more "
    "than the smaller activations save"
)

# %% [markdown]
# In fp32, each parameter costs 16 bytes: 4 for the weight, 4 for its gradient, and 8 for the moments.
# The half copy makes that 18. So half precision saves memory only where the activations are a fair share
# of it.
#
# ## Your turn: the whole class
#
# Now write `MasterWeights` yourself, without scrolling up. This is all that the four graded stages ask
# for:
#
# 1. **Two copies of each weight.** The constructor turns the model's floating-point parameters into
#    `dtype`, frozen ones too. Each stays the same object. Buffers and integers are left alone.
#
#    `parameters()` gives an fp32 master for each trainable weight, in the model's order. A master has its
#    weight's shape, and all the digits that it had before the rounding. It is a copy, even if `dtype` is
#    fp32. Every call gives the same masters, and each model has its own.
# 2. **Gradients for the masters.** After a backward, each master's `.grad` is its weight's gradient, in
#    fp32, with no further call. Another backward adds to it, in fp32. Setting it to `None` starts a new
#    sum. An infinity or a NaN arrives unchanged. If backward does not reach a weight, its master's `.grad`
#    stays `None`.
#
#    The half gradients must never all exist at once. So a master's gradient is ready as soon as its
#    weight's is finished. A hook that is added to the weight after yours must find it there.
#
#    The weight may have no gradient, as in step 4. Or it may have the very same one as its master, as in
#    step 5.
# 3. **Back into the model.** `copy_to_model()` rounds each master into its own weight. It changes
#    neither the masters, nor their gradients, nor the frozen weights. A master remains a copy.
# 4. **A whole training run.** There is nothing new to write. Your class trains a small model, in which some
#    steps overflow. It must give the same numbers as an fp32 model whose weights are rounded for each
#    forward. So leave the model's arguments and results alone.
#
# The page's hooks `refuse_gradient` and `round_to_dtype` are not graded. Write your own helpers
# too, under new names such as `MyMaster`, so that they do not replace the book's. Run the cell as
# often as you like. It shows the first failure, and `print` and `breakpoint()` work inside your
# methods.
#
# You can also write in a file, and check it with `minitrain course check FILE.py` in a terminal.
# The file needs its own imports, and the book's name for the class, `MasterWeights`.


# %%
class MyMasterWeights:
    def __init__(self, model, dtype):
        raise NotImplementedError

    def parameters(self):
        raise NotImplementedError

    def copy_to_model(self):
        raise NotImplementedError


my_report = mt.check(MasterWeights=MyMasterWeights)

# %% [markdown]
# ### Beside PyTorch's
#
# Last, we train in fp16 with your class. Until yours passes, the book's takes its place.
#
# fp16 also rounds small *gradients* to zero. So we add notebook 4's `LossScaler`, the other half of the
# page. It multiplies the loss by a large number before backward. Then `unscale_` divides the gradients by
# it again, and says whether all of them are finite. If not, we skip the step. `loss_share` is the forward
# pass alone, and returns the mean loss.
#
# PyTorch's own recipe is `torch.autocast`, with its `GradScaler`. It leaves the model in fp32, so the
# weights are their own masters. It rounds them afresh in every forward, and runs only some operations in
# fp16.


# %% tags=["solution"] task="whole_step"
def step_with_masters(model, kind):
    masters, scaler = kind(model, torch.float16), LossScaler()
    optimizer = mt.AdamW(masters.parameters(), lr=1e-3)

    def step(batch):
        with mt.emulate_tensor_cores():
            loss = loss_share(model, batch, batch.tokens)
            scaler.scale(loss).backward()
        finite = scaler.unscale_(masters.parameters())
        if finite:
            optimizer.step()
            masters.copy_to_model()
        scaler.update(finite)
        optimizer.zero_grad()
        return loss.item()

    return step


def stock_step(model, half):
    optimizer = mt.AdamW(model.parameters(), lr=1e-3)
    scaler = torch.amp.GradScaler("cpu", enabled=half)

    def step(batch):
        with mt.emulate_tensor_cores():
            with torch.autocast("cpu", dtype=torch.float16, enabled=half):
                loss = loss_share(model, batch, batch.tokens)
            scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        return loss.item()

    return step


# %%
has_passed = my_report.score == my_report.max_score
whose, chosen = ("yours", MyMasterWeights) if has_passed else ("the book's", MasterWeights)
recipes = {
    "fp32": stock_step(copy.deepcopy(pretrained), half=False),
    "PyTorch's autocast": stock_step(copy.deepcopy(pretrained), half=True),
    f"masters: {whose}": step_with_masters(copy.deepcopy(pretrained), chosen),
}
batches = [training_batch(capitals, 16, 32, seed=1, step=step) for step in range(30)]

last_losses = []
print(f"{'':20}{'activations':>12}{'peak':>10}{'loss':>8}")
for name, take_step in recipes.items():
    for batch in batches[:-1]:
        take_step(batch)
    with mt.measure_memory() as memory:
        last_losses.append(take_step(batches[-1]))
    activations, peak = memory.most("activations") / 1e6, memory.at_peak.total / 1e6
    print(f"{name:20}{activations:9.1f} MB{peak:7.1f} MB{last_losses[-1]:8.3f}")

assert max(last_losses) - min(last_losses) < 0.01, "all three recipes should learn equally well"

# %% [markdown]
# All three learn equally well. The masters keep the fewest activations, since autocast leaves some
# operations in fp32, and has to keep its rounded weights for backward too.
#
# Half precision can do no better than halve the activations.
# [Notebook 6](06_recomputation.ipynb) throws most of them away.
