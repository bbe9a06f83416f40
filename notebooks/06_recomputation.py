# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # 6. Recomputation
#
# Forward leaves many tensors behind, because backward will need them. In a deep model they can take
# more memory than the weights do. But we do not have to keep them. We can throw them away, and
# compute them again when backward asks.
#
# In this notebook you build `recompute(fn, *args)`, which does that for any function. You start with
# three sines, and end with what PyTorch calls *gradient checkpointing*. The gradients will not change
# by one bit. [Chapter 6](../chapters/06_recomputation/README.md) goes on to the pitfalls.
#
# Run the cells in order. At **Predict**, guess before you run. At **Your turn**, fill in a blank and
# run its cell, which checks your code. You may skip those: all the other cells run the book's code.
# Names in capitals are knobs to turn. An `assert` states what the text claims, so a knob may trip it.

# %%
import gc
import itertools
import time
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import matplotlib.pyplot as plt
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

import minitrain as mt
from minitrain.data import Batch
from minitrain.loss import accumulate_gradients
from minitrain.measure.plots import plot_memory, use_book_style

use_book_style()  # the colours and sizes of the book's figures

# %% [markdown]
# ## What forward leaves behind
#
# *Autograd* is the part of PyTorch that computes gradients. During forward it builds a *graph*, with
# one *node* for each operation. Backward then visits those nodes, from the last to the first.
#
# Most nodes need a tensor from forward. The derivative of sin(x) is cos(x), so the node of a sine has
# to know x. We say that it *saves* x. Saved tensors that are not weights are called *activations*.
#
# We can watch that happen with two *hooks*, which are functions of ours that PyTorch calls. We set them
# with `saved_tensors_hooks`, from `torch.autograd.graph`. Inside
# `with saved_tensors_hooks(pack, unpack):`, saving works like a cloakroom:
#
# - When a node wants to save a tensor, autograd calls `pack(tensor)`. The node keeps whatever `pack`
#   returns, and not the tensor.
# - When backward needs the tensor, autograd calls `unpack` with what the node kept. It uses whatever
#   `unpack` returns.


# %% name="watching"
def trainable(value):
    return torch.tensor(value, requires_grad=True)


def three_sines(x):
    return x.sin().sin().sin()


def announce_pack(tensor):
    print(f"forward saves  {tensor.item():.3f}")
    return tensor.detach()  # the same values in the same memory, with no link to the graph


def announce_unpack(kept):
    print(f"backward reads {kept.item():.3f}")
    return kept


x = trainable(1.0)
with saved_tensors_hooks(announce_pack, announce_unpack):
    y = three_sines(x)
y.backward()
print(f"the gradient is {x.grad.item():.4f}")

# %% [markdown]
# Backward ran outside the `with`, and still called our hook. Each node remembers the hooks under
# which it saved.
#
# Now look at the three numbers. The first is the input. The second is sin(1.000), and the third is
# sin(0.841). So two of the three tell us nothing new. That gives us a plan:
#
# 1. In forward, keep only the function's input.
# 2. When backward reaches the function, run it a second time, to get the other tensors back.
#
# A model is a chain of blocks, and we will treat each block like this. Then only the block that
# backward is working on has all its activations. Each of the others holds just its input.
#
# ## Step 1: a node of our own
#
# The first design that comes to mind turns the whole function into a single node. It has a flaw, and
# the flaw will show us the right design.
#
# To define a node, we write a subclass of `torch.autograd.Function`, and call its `apply`:
#
# - Its `forward` computes the result. Autograd is off in there, so the sines save nothing.
# - Its `backward` is given the gradient of the result. It returns a gradient for each argument of
#   `forward`, or `None` for one that is not a tensor.
# - `ctx` is an object that carries things from the one to the other.
#
# Our `backward` does three things:
#
# 1. It starts a small new graph at `x`. `detach()` cuts `x` loose from the old graph, and
#    `requires_grad_()` asks for its gradient. A final `_` means "change this very tensor".
# 2. It turns autograd on with `torch.enable_grad()`, and runs the function again.
# 3. It sends the gradient back through the new graph. A loss's `backward()` starts from a gradient of 1.
#    We are in the middle of a model, so `backward(gradient)` starts from the gradient that reached us.


# %%
class RunTwice(torch.autograd.Function):
    """`RunTwice.apply(fn, x)` is `fn(x)`, with only `x` saved."""

    @staticmethod
    def forward(ctx, fn, x):
        ctx.fn = fn
        ctx.save_for_backward(x)
        return fn(x)  # autograd records nothing inside a Function's forward

    @staticmethod
    def backward(ctx, gradient):
        x = ctx.saved_tensors[0].detach().requires_grad_()
        with torch.enable_grad():
            ctx.fn(x).backward(gradient)  # this also fills in the `.grad` of fn's weights
        return None, x.grad


x = trainable(1.0)
RunTwice.apply(three_sines, x).backward()
print(f"the gradient is {x.grad.item():.4f}")

# %% [markdown]
# The gradient is right. Did we save any memory?
#
# We will ask many such questions, so we write each as a *trial*. A trial is given `call`, a way to
# call a function, and returns what it observed. `compare` runs it twice: with the plain call
# `fn(*args)`, and with ours. The trial's docstring is the label of its row.
#
# The first trial counts the tensors that are still in memory. A tensor's bytes are in an object
# called its *storage*. We put each storage into a `WeakSet`. That is a set which does not keep its
# members alive, so a storage drops out of it when it is freed.


# %%
def plain(fn, *args):
    return fn(*args)


def outcome(trial, call):
    """Return what the trial observes, or the name of the error that it meets."""
    torch.manual_seed(0)
    try:
        result = trial(call)
    except (RuntimeError, KeyError) as error:
        return type(error).__name__
    return f"{result.item():.1f}" if isinstance(result, Tensor) else str(result)


def compare(call, *trials):
    print(f"{'':50}{'plain':>14}{'ours':>14}")
    for trial in trials:
        print(f"{trial.__doc__:50}{outcome(trial, plain):>14}{outcome(trial, call):>14}")


def watched_sines(x, count, alive):
    """Take `count` sines in a row, and put the storage of each one's input into `alive`."""
    for _ in range(count):
        alive.add(x.untyped_storage())
        x = x.sin()
    return x


def held_after_forward(call):
    """8 sines: tensors held after forward"""
    alive = weakref.WeakSet()
    _result = call(lambda x: watched_sines(x, 8, alive), trainable(1.0))  # its graph lives on
    return len(alive)


compare(RunTwice.apply, held_after_forward)

# %% [markdown]
# One tensor in place of eight. But a real block also has weights, and they are not among its
# arguments. So here are two trials on the function `x * w`, where `w` is a weight. With x = 2, the
# gradient of `w` should be 2.
#
# In the first trial, `x` needs no gradient. That happens whenever a block is given raw data. The
# second trial asks with `torch.autograd.grad(y, w)`. That returns the gradient of `w`, where
# `y.backward()` would add it to `w.grad`.
#
# **Predict.** Does `RunTwice` find the gradient of `w`?
#
# <details><summary>Show the answer</summary>
#
# No, in neither trial. Autograd was off in `forward`, so it never saw that `w` was used.
#
# </details>


# %% name="one_node"
def frozen_input(call):
    """x * w: w's gradient, if x needs none"""
    w = trainable(3.0)
    y = call(lambda x: x * w, torch.tensor(2.0))
    if y.requires_grad:
        y.backward()
    return w.grad


def by_autograd_grad(call):
    """x * w: w's gradient, by autograd.grad"""
    w = trainable(3.0)
    y = call(lambda x: x * w, trainable(2.0))
    return torch.autograd.grad(y, w, allow_unused=True)[0]


compare(RunTwice.apply, held_after_forward, frozen_input, by_autograd_grad)

# %% [markdown]
# The graph has one node, whose only input is `x`. The weight is not in the graph at all, so a block
# that is given raw data would never learn.
#
# We replaced the graph, when we wanted to replace only what it *stores*. So we put `RunTwice` aside,
# and go back to the hooks.
#
# ## Step 2: keep the graph, and drop the tensors
#
# Let autograd build its usual graph, with all the weights in it. The nodes themselves are tiny. But
# let `pack` hand out a cloakroom ticket for each tensor: the numbers 0, 1, 2 and so on. Then nothing
# refers to the tensor, and it is freed.
#
# To get the tensors back, we run the function a second time, under a second pair of hooks. Their
# `pack` collects the tensors in a list. The same code saves the same tensors in the same order. So
# number n of the first run stands for item n of that list.
#
# Here it is by hand. Nobody will run backward through the second run's graph. So its `pack` returns
# nothing, and its `unpack` is never called.

# %% name="by_hand" tags=["solution"]
x, tickets, second_run = trainable(1.0), itertools.count(), []


def give_number(tensor):
    number = next(tickets)
    print(f"first run:  drops {tensor.item():.3f}, and keeps the number {number}")
    return number


def collect_tensor(tensor):
    print(f"second run: collects {tensor.item():.3f} as item {len(second_run)}")
    second_run.append(tensor.detach())


def look_up(number):
    print(f"backward:   hands in {number}, and gets {second_run[number].item():.3f}")
    return second_run[number]


with saved_tensors_hooks(give_number, look_up):
    y = three_sines(x)
with saved_tensors_hooks(collect_tensor, lambda nothing: nothing):
    three_sines(x)
y.backward()
print(f"the gradient is {x.grad.item():.4f}")

# %% [markdown]
# That is the whole idea. Backward went through the *first* run's graph, with the *second* run's
# tensors.
#
# But we made the second run too early. To save memory, it has to wait until backward asks for a
# tensor. So it belongs inside `unpack`, and there two traps are waiting.
#
# **The first trap: autograd is off during backward.** Here an `unpack` runs a sine, and reports on it.


# %%
def unpack_and_report(kept):
    print("in unpack, autograd is on:", torch.is_grad_enabled())
    print("a sine there gets a node: ", trainable(1.0).sin().grad_fn is not None)
    return kept


with saved_tensors_hooks(Tensor.detach, unpack_and_report):
    y = trainable(1.0).sin()
y.backward()

# %% [markdown]
# With no nodes, nothing is saved, and our list would stay empty. So the second run must be inside
# `with torch.enable_grad():`.
#
# **The second trap: a tensor holds on to its graph.** That is why we collected `tensor.detach()`, and
# not the tensor. Here is a second run in each way. Afterwards we let go of everything, and even call
# Python's garbage collector.


# %% name="leak" tags=["solution"]
def tensors_left_over(detach):
    alive = weakref.WeakSet()

    def run():
        saved = []

        def collect(tensor):
            saved.append(tensor.detach() if detach else tensor)

        with saved_tensors_hooks(collect, lambda nothing: nothing):
            watched_sines(trainable(1.0), 8, alive)

    run()
    gc.collect()
    return len(alive)


print("tensors that are never freed, without detach:", tensors_left_over(detach=False))
print("tensors that are never freed, with detach:   ", tensors_left_over(detach=True))

# %% [markdown]
# Without `detach`, the references go round in a circle:
#
# ```text
# our list --> a tensor --> its node --> the hook `collect` --> our list
# ```
#
# Each keeps the next alive. Python can usually free such a circle, but the node lives in PyTorch's
# C++ code, where Python cannot look. So we would leak the activations of every step. A detached tensor
# has no node, and the circle never closes. Nothing then refers to the second run's nodes, so they are
# freed at once. The tensors' bytes stay for as long as our list holds them.
#
# **Your turn.** Write the second run. `saved_by(fn, x)` runs `fn(x)`, and returns a list of the
# tensors that autograd saves in it. Avoid both traps.


# %%
def saved_by(fn, x):
    raise NotImplementedError


with mt.your_turn() as expect:
    found = saved_by(three_sines, trainable(1.0))
    expect(found, [1.0, 0.841, 0.746], "what three sines save", tolerance=0.001)
    expect([each.requires_grad for each in found], [False] * 3, "which were not detached")
    with torch.no_grad():
        found = saved_by(three_sines, trainable(1.0))
    expect(len(found), 3, "how many are found if autograd is off, as it is during backward")

# %% [markdown]
# <details class="solution"><summary>Show the answer</summary>
#
# ```python
# def saved_by(fn, x):
#     saved = []
#
#     def collect(tensor):
#         saved.append(tensor.detach())
#
#     with torch.enable_grad(), saved_tensors_hooks(collect, lambda nothing: nothing):
#         fn(x)
#     return saved
# ```
#
# </details>
#
# Now we put the pieces together. The two hooks have to share the function, its arguments, and the
# recomputed tensors. So we make them methods of one object. Each call gets a new object, because a
# model has many calls waiting for backward at the same time.
#
# - `apply` makes that object, and does the first run under its hooks. It is a `classmethod`, so `cls`
#   is the class that it was called on. That lets the later steps inherit it.
# - `self.run` repeats the call. It holds the arguments, which are the only tensors that we keep.
# - `pack` hands out the next number.
# - `unpack` does the second run, the first time that it is called. `dict(enumerate(...))` turns the
#   list into `{0: first, 1: second, ...}`.


# %% name="numbering" tags=["solution"]
class NumberingCall:
    """Autograd keeps numbers, and a second run finds the tensors that they stand for."""

    @classmethod
    def apply(cls, fn, *args):
        call = cls(fn, args)
        with saved_tensors_hooks(call.pack, call.unpack):
            return fn(*args)

    def __init__(self, fn, args):
        self.run = lambda: fn(*args)
        self.count = 0
        self.recomputed = {}

    def pack(self, tensor):
        self.count += 1
        return self.count - 1

    def unpack(self, number):
        if not self.recomputed:
            self.recomputed = dict(enumerate(self.run_again()))
        return self.recomputed[number]

    def run_again(self):
        saved = []

        def collect(tensor):
            saved.append(tensor.detach())

        with torch.enable_grad(), saved_tensors_hooks(collect, lambda nothing: nothing):
            self.run()
        return saved


compare(NumberingCall.apply, held_after_forward, frozen_input, by_autograd_grad)

# %% [markdown]
# The memory is saved, and the weight is found.
#
# Who keeps the object alive, once `apply` has returned? The nodes do, since they remember its hooks.
# When backward has finished with the last of them, the object is freed, and the arguments with it.
#
# That works only if nothing in the object leads back to it. There are two easy ways to close a circle:
#
# ```text
# the object --> fn's result, if we kept it --> its node --> the hook `unpack` --> the object
# the object --> self.run, if it were `lambda: self.fn(*self.args)` --> the object
# ```
#
# Python's garbage collector can free the second circle, but it runs only now and then. Until it does,
# the arguments of many steps pile up. So the object never keeps the result, and its lambda never
# mentions `self`.
#
# ## Step 3: let go of each tensor
#
# A plain backward frees each saved tensor as soon as it has been used. Does ours? This trial counts
# the tensors late in backward, when seven of the eight sines are done. It uses another kind of hook:
# `x.register_hook(f)` calls `f` when backward has computed the gradient of `x`.


# %% name="holding"
def held_late_in_backward(call):
    """8 sines: tensors held with one sine to go"""
    alive, counts = weakref.WeakSet(), []

    def fn(x):
        x = watched_sines(x, 1, alive)
        x.register_hook(lambda _gradient: counts.append(len(alive)))
        return watched_sines(x, 7, alive)

    call(fn, trainable(1.0)).backward()
    return counts[0]


compare(NumberingCall.apply, held_late_in_backward)

# %% [markdown]
# Our dictionary still holds all eight. So `unpack` should *remove* the tensor that it returns, as
# `dict.pop(key)` does.
#
# That raises a question. `y.backward(retain_graph=True)` keeps the graph, so that backward can run
# again. The next backward will then ask for a tensor that we have already given away.
#
# Take a function with two results, x² and x³. The first saves number 0, and the second saves
# number 1. We run backward twice through x², and never through x³:
#
# | backward | asks for | the dictionary has | so `unpack` must | and leaves |
# |---|---|---|---|---|
# | the first | number 0 | `{}` | run the function again | `{1: x}` |
# | the second | number 0 | `{1: x}` | ? | ? |
#
# **Your turn.** Work out the second row, and write `unpack`. You have `self.recomputed` and
# `self.run_again()`, as above. An ordinary backward must still run the function only once more.


# %%
class MyPoppingCall(NumberingCall):
    def unpack(self, number):
        raise NotImplementedError


def backward_twice(call):
    """x**2, x**3 at 3: two backwards through x**2"""
    x = trainable(3.0)
    square, _cube = call(lambda x: (x**2, x**3), x)
    square.backward(retain_graph=True)
    square.backward(retain_graph=True)
    return x.grad


def number_of_runs(call):
    """3 sines: runs in one forward and backward"""
    runs = []

    def fn(x):
        runs.append("one more")
        return three_sines(x)

    call(fn, trainable(1.0)).backward()
    return len(runs)


with mt.your_turn() as expect:
    expect(number_of_runs(MyPoppingCall.apply), 2, "the runs in one forward and backward")
    expect(held_late_in_backward(MyPoppingCall.apply), 1, "the tensors held with one sine to go")
    twice = outcome(backward_twice, MyPoppingCall.apply)
    expect(twice, "12.0", "two gradients of 6, added up; the second backward finds only {1: x}")

# %% [markdown]
# <details class="solution"><summary>Show the answer</summary>
#
# ```python
# class MyPoppingCall(NumberingCall):
#     def unpack(self, number):
#         if number not in self.recomputed:
#             self.recomputed = dict(enumerate(self.run_again()))
#         return self.recomputed.pop(number)
# ```
#
# </details>
#
# It is tempting to add `pop` and change nothing else. Here is that version, and then the right one.


# %% name="popping" tags=["solution"]
class HastyCall(NumberingCall):
    def unpack(self, number):
        if not self.recomputed:
            self.recomputed = dict(enumerate(self.run_again()))
        return self.recomputed.pop(number)


class PoppingCall(NumberingCall):
    def unpack(self, number):
        if number not in self.recomputed:
            self.recomputed = dict(enumerate(self.run_again()))
        return self.recomputed.pop(number)


print("run again if the dictionary is empty:")
compare(HastyCall.apply, held_late_in_backward, backward_twice)
print("\nrun again if the number is missing:")
compare(PoppingCall.apply, held_late_in_backward, backward_twice)

# %% [markdown]
# At the second backward the dictionary is not empty, since it still has number 1. But it lacks number
# 0. So we run again whenever *the wanted number is missing*, and replace the whole dictionary.
#
# ## Step 4: draw the same random numbers
#
# *Dropout* sets some entries of its input to zero, at random. By default, `F.dropout` zeroes half of
# them, and doubles the rest. The pattern of zeros is called its *mask*. Dropout saves the mask, since
# backward has to zero the same places.
#
# **Predict.** We apply dropout to eight ones, so the result and the gradient should be equal. What
# happens under `PoppingCall`? Is there an error?
#
# <details><summary>Show the answer</summary>
#
# There is no error. The second run draws a new mask, so the gradient has its zeros in other places.
# It is the gradient of a network that we never ran.
#
# </details>

# %% name="masks"
torch.manual_seed(0)
x = torch.ones(8, requires_grad=True)
y = PoppingCall.apply(F.dropout, x)
y.sum().backward()
print("result:  ", y.tolist())
print("gradient:", x.grad.tolist())

# %% [markdown]
# Random numbers come from a *generator*, whose *state* decides what it draws next. Each draw moves the
# state on. `torch.get_rng_state()` returns a copy of the state, and `torch.set_rng_state(state)` puts
# it back.

# %%
torch.manual_seed(0)
state = torch.get_rng_state()
print("first draw:      ", torch.rand(3))
print("second draw:     ", torch.rand(3))
torch.set_rng_state(state)
print("after going back:", torch.rand(3))

# %% [markdown]
# So we note the state before the first run, and go back to it for the second. To try that, we add a
# trial which compares the masks, and one which checks that backward does not move the generator.


# %% name="rewinding" tags=["solution"]
class RewindingCall(PoppingCall):
    def __init__(self, fn, args):
        super().__init__(fn, args)
        self.random_state = torch.get_rng_state()

    def run_again(self):
        torch.set_rng_state(self.random_state)
        return super().run_again()


def dropout_mask(call):
    """dropout: the gradient has the mask of forward"""
    x = torch.ones(100, requires_grad=True)
    y = call(F.dropout, x)
    y.sum().backward()
    return torch.equal(x.grad, y)


def generator_untouched(call):
    """2 dropouts: backward leaves the generator alone"""
    y = call(F.dropout, call(F.dropout, torch.ones(100, requires_grad=True)))
    before = torch.get_rng_state()
    y.sum().backward()
    return torch.equal(before, torch.get_rng_state())


compare(RewindingCall.apply, dropout_mask, generator_untouched)

# %% [markdown]
# The mask is right, but we have left the generator in the past. Follow two blocks, and call the masks
# that the generator would draw A, B, C and so on:
#
# | | draws | the generator's next mask |
# |---|---|---|
# | forward, block 1 | A | B |
# | forward, block 2 | B | C |
# | backward, block 2 | B again | C |
# | backward, block 1 | A again | **B** |
#
# The next training step should start with C, and would use B once more. So after the second run we
# must return to the *present* state, the one that we found when backward called us.
#
# **Your turn.** `run_in_the_past(state, fn)` returns `fn()`, computed with the generator in `state`.
# Afterwards the generator is as it was before the call. That must hold even if `fn` raises an error.
# In `try: ... finally: ...`, the second part runs however the first one ends.


# %%
def run_in_the_past(state, fn):
    raise NotImplementedError


def draw_and_fail():
    torch.rand(1)
    raise ZeroDivisionError


with mt.your_turn() as expect:
    torch.manual_seed(0)
    past, first_draw = torch.get_rng_state(), torch.rand(1)
    torch.rand(5)  # time passes
    now = torch.get_rng_state()
    expect(run_in_the_past(past, lambda: torch.rand(1)), first_draw, "the number that is drawn")
    expect(torch.get_rng_state().equal(now), True, "whether the generator is back in the present")
    try:
        run_in_the_past(past, draw_and_fail)
        expect("no error", "ZeroDivisionError", "what comes out if the function fails")
    except ZeroDivisionError:
        expect(torch.get_rng_state().equal(now), True, "whether it is back after an error, too")

# %% [markdown]
# <details class="solution"><summary>Show the answer</summary>
#
# ```python
# def run_in_the_past(state, fn):
#     present = torch.get_rng_state()
#     torch.set_rng_state(state)
#     try:
#         return fn()
#     finally:
#         torch.set_rng_state(present)
# ```
#
# </details>
#
# The class gets the same lines. It deals with two states: the one from before the first run, and the
# present one.


# %% name="replaying" tags=["solution"]
class ReplayingCall(PoppingCall):
    def __init__(self, fn, args):
        super().__init__(fn, args)
        self.random_state = torch.get_rng_state()

    def run_again(self):
        present = torch.get_rng_state()
        torch.set_rng_state(self.random_state)
        try:
            return super().run_again()
        finally:
            torch.set_rng_state(present)


compare(ReplayingCall.apply, dropout_mask, generator_untouched)

# %% [markdown]
# ## Step 5: refuse what cannot be repeated
#
# All of this rests on one assumption: the second run repeats the first. Here are four ways to break
# it. Three of them change a tensor *in place*, which means in its own memory. PyTorch's methods do
# that if their name ends in `_`, as in `zero_()` and `mul_()`.


# %% name="changes"
def changed_weight(call):
    """x * w: x's gradient, if w is then zeroed"""
    w, x = trainable(3.0), trainable(2.0)
    y = call(lambda x: x * w, x)
    w.detach().zero_()
    y.backward()
    return x.grad


def changed_after_saving(call):
    """x.exp().mul_(2): x's gradient"""
    x = trainable(0.0)
    call(lambda x: x.exp().mul_(2), x).backward()  # exp saves its result, and mul_ overwrites it
    return x.grad


def changed_argument(call):
    """(x + 1) * w: w's gradient, if x is then zeroed"""
    w, x = trainable(3.0), torch.tensor(2.0)
    y = call(lambda x: (x + 1) * w, x)
    x.zero_()
    y.backward()
    return w.grad


def another_path(call):
    """x**2: x's gradient, if it then is (x + 1)**4"""
    x, flipped = trainable(2.0), False
    y = call(lambda x: (x + 1).square().square() if flipped else x.square(), x)
    flipped = True
    y.backward()
    return x.grad


CHANGES = [changed_weight, changed_after_saving, changed_argument, another_path]
compare(ReplayingCall.apply, *CHANGES)

# %% [markdown]
# All four of our gradients are wrong, and there is no warning:
#
# | row | the true gradient | what our second run hands to backward |
# |---|---|---|
# | 1 | w, which was 3 | the zeroed w, so we get 0 |
# | 2 | 2 times exp(0), which is 2 | the doubled result of `exp`, so we get 4 |
# | 3 | x + 1, which was 3 | 0 + 1, so we get 1 |
# | 4 | 2x, which is 4 | x + 1 in the place of x, so we get 6 |
#
# We will not try to repair these cases. But we must notice them, and raise an error.
#
# Plain autograd does just that in the first two rows. How does it know? Every tensor has a *version*,
# `tensor._version`, which counts the changes that were made to it in place. A tensor and its
# `detach()` share one count.

# %%
x = torch.ones(2)
detached = x.detach()
print("new:                   ", x._version)
x.mul_(2)
print("after one change:      ", x._version)
detached.zero_()
print("after its detach's too:", x._version)

# %% [markdown]
# Autograd notes the version when it saves a tensor, and compares it in backward. Hooks turn that
# check off. So we make two checks of our own, each time that a second run has ended.
#
# **Check 1: no argument has changed.** Before the first run, we note the version of each argument that
# is a tensor. Those versions must still be the same. This catches the third row. There `x` itself is
# never saved, only `x + 1`, so plain autograd does not care. But our second run starts from `x`.
#
# **Check 2: both runs saved alike.** `pack` notes a short description of each tensor: its shape, its
# version, and its number format, or *dtype*. After the second run, we describe the collected tensors
# in the same way. The two lists must be equal. This catches the other three rows:
#
# | trial | `pack` noted | after the second run we find |
# |---|---|---|
# | the weight was zeroed | `w` at version 0 | `w` at version 1 |
# | `mul_` overwrote what `exp` saved | the result at version 0 | the result at version 1 |
# | the `if` flipped | one tensor | two tensors |
#
# The middle row shows why we wait until the second run has *ended*. At the moment when the result is
# collected, `mul_` has not yet happened, and the version is still 0.
#
# **Your turn.** Write the description. It can be a string or a tuple. It must not contain the tensor
# or its values, or we would be keeping what we set out to drop.


# %%
def my_describe(tensor):
    raise NotImplementedError


with mt.your_turn() as expect:
    ones = torch.ones(2, 3)
    for other, alike, difference in [
        (torch.zeros(2, 3), True, "only other values"),
        (torch.ones(3, 2), False, "another shape"),
        (torch.ones(2, 3, dtype=torch.float64), False, "another dtype"),
        (torch.ones(2, 3).mul_(1), False, "a higher version"),
    ]:
        same_text = str(my_describe(other)) == str(my_describe(ones))
        expect(same_text, alike, f"whether a tensor with {difference} is described alike")

# %% [markdown]
# <details class="solution"><summary>Show the answer</summary>
#
# ```python
# def my_describe(tensor):
#     return tensor.dtype, tensor.shape, tensor._version
# ```
#
# </details>
#
# The book's description is a string.


# %% tags=["solution"] same_as="minitrain/simple/recompute.py"
def describe(tensor: Tensor) -> str:
    return f"{tensor.dtype} {tensor.shape}, version {version(tensor)}"


def version(tensor: Tensor) -> int:
    """Count the changes that were made to a tensor in place."""
    return tensor._version


# %% [markdown]
# `pack` appends each description to the list `self.dropped`. That list also does the counting for us:
# a tensor's number is the place of its description in the list.


# %% name="checking" tags=["solution"]
class CheckingCall(ReplayingCall):
    def __init__(self, fn, args):
        super().__init__(fn, args)
        self.inputs = [x for x in args if isinstance(x, Tensor)]
        self.input_versions = [version(x) for x in self.inputs]
        self.dropped = []

    def pack(self, tensor):
        self.dropped.append(describe(tensor))
        return len(self.dropped) - 1

    def run_again(self):
        saved = super().run_again()
        if [version(x) for x in self.inputs] != self.input_versions:
            raise RuntimeError("an argument was changed in place")
        if [describe(tensor) for tensor in saved] != self.dropped:
            raise RuntimeError("the second run saved other tensors than the first")
        return saved


compare(CheckingCall.apply, *CHANGES)

# %% [markdown]
# All four are refused. A harmless change in place still passes, as in `(x * 3).relu_().square()`.
# There nothing changes *after* it has been saved, so both runs give the same versions.
#
# ## Recomputation, whole
#
# Steps 2 to 5 make a *page*: a short file that holds one whole mechanism. This one is
# [`minitrain/simple/recompute.py`](../minitrain/simple/recompute.py). You have seen its `describe` and
# `version`. The rest follows here, with three new details.
#
# The first is for GPUs. Each GPU has a generator of its own, so "the random state" is the CPU's state
# and a list of the GPUs' states. If no GPU is in use, that list is empty.


# %% tags=["solution"] same_as="minitrain/simple/recompute.py"
def get_random_state() -> tuple[Tensor, list[Tensor]]:
    """Return the state of the CPU's generator, and that of each GPU's, if any is in use."""
    gpus = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []
    return torch.get_rng_state(), gpus


def set_random_state(state: tuple[Tensor, list[Tensor]]) -> None:
    cpu, gpus = state
    torch.set_rng_state(cpu)
    torch.cuda.set_rng_state_all(gpus)


# %% [markdown]
# The second is that a function may take keyword arguments. We pass them on to both runs, and check
# their versions too. To find every tensor, we use PyTorch's `tree_leaves`. It opens tuples, lists and
# dicts, and returns all that is in them as one flat list.

# %%
args, kwargs = (1, [2, 3]), {"mask": 4}
tree_leaves((args, kwargs))

# %% [markdown]
# Here is the class, with nothing inherited. As you read, find each step in it:
#
# | method | what it does | from step |
# |---|---|---|
# | `__init__` | notes the call, the arguments' versions and the random state, before the first run | 2, 4, 5 |
# | `pack` | notes a description, and returns a number | 2, 5 |
# | `unpack` | runs again and checks, if the number is missing; checks a tensor that has waited; then pops it | 2, 3, 5 |
# | `run_again` | goes back to the old random state, collects detached tensors, and returns to the present | 2, 4 |
# | `check` | compares the arguments' versions, and then the descriptions | 5 |
#
# One message mentions *autocast*, which is chapter 3's way to run some operations in 16 bits. Backward
# runs outside it, so the second run would save other dtypes. So the page refuses to work under
# autocast. Put the autocast inside `fn`, or use the library's `mt.recompute`, which handles it.


# %% tags=["solution"] same_as="minitrain/simple/recompute.py"
class Call:
    """All that it takes to repeat one call. It lives as long as the graph needs its hooks."""

    def __init__(self, fn: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> None:
        self.run = lambda: fn(*args, **kwargs)
        # `tree_leaves` looks inside tuples, lists and dicts, though not inside other objects.
        self.inputs = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
        self.input_versions = [version(x) for x in self.inputs]
        self.random_state = get_random_state()
        self.dropped: list[str] = []  # a description of each tensor that the first run saved
        self.recomputed: dict[int, Tensor] = {}

    def pack(self, tensor: Tensor) -> int:
        """Give autograd a number to keep, so that the tensor itself can be freed."""
        self.dropped.append(describe(tensor))
        return len(self.dropped) - 1

    def unpack(self, number: int) -> Tensor:
        """Give a tensor back, and forget it, so that it is freed as soon as it has been used."""
        if number not in self.recomputed:
            saved = self.run_again()
            self.check(saved)
            self.recomputed = dict(enumerate(saved))
        elif describe(self.recomputed[number]) != self.dropped[number]:
            # It may have waited here since an earlier backward, and a weight can change meanwhile.
            raise RuntimeError("a tensor that recompute had saved was changed in place")
        return self.recomputed.pop(number)

    def run_again(self) -> list[Tensor]:
        """Repeat the call with the same random numbers, and return what autograd saves in it."""
        saved: list[Tensor] = []

        def collect(tensor: Tensor) -> None:
            saved.append(tensor.detach())  # we want the values, and not this run's graph

        present = get_random_state()
        set_random_state(self.random_state)  # so that dropout draws the same masks
        try:
            # Autograd is off during backward, and would save nothing.
            with torch.enable_grad(), saved_tensors_hooks(collect, lambda nothing: nothing):
                self.run()
        finally:
            set_random_state(present)  # or the next step would draw these masks once more
        return saved

    def check(self, saved: list[Tensor]) -> None:
        """Hooks turn off autograd's own check for changes in place, so we must make it."""
        if [version(x) for x in self.inputs] != self.input_versions:
            raise RuntimeError("an argument of recompute was changed in place: pass it a clone")
        if [describe(tensor) for tensor in saved] != self.dropped:
            raise RuntimeError(
                "recompute's second run saved other tensors than its first: the function took "
                "another path, ran under autocast, or uses a tensor that was changed in place"
            )


# %% [markdown]
# Last comes the function that people call. It does what `apply` did, with the third new detail. Under
# `torch.no_grad()`, as in evaluation, nothing is saved and no backward will follow. So there it just
# calls the function.


# %% tags=["solution"] same_as="minitrain/simple/recompute.py"
def recompute(fn: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Return `fn(*args, **kwargs)`, keeping only the arguments for backward."""
    if not torch.is_grad_enabled():
        return fn(*args, **kwargs)
    call = Call(fn, args, kwargs)
    with saved_tensors_hooks(call.pack, call.unpack):
        return fn(*args, **kwargs)


# %% [markdown]
# `mt.check` runs the course's tests on it, in six graded stages.

# %%
report = mt.check(recompute)

assert report.score == report.max_score, "the book's recompute should pass every stage"

# %% [markdown]
# ## Experiments
#
# ### How wrong is a fresh mask?
#
# `PoppingCall` forgets about random numbers. Would you notice that bug in training? We use it on two
# layers with dropout between them, and vary the *rate*: the share of the entries that dropout zeroes.
# Then we compare its gradient with the true one by the cosine of the angle between them. That is 1 if
# they point the same way, and 0 if they are unrelated.
#
# **Predict.** What is the cosine at the usual rate of 0.1?
#
# <details><summary>Show the answer</summary>
#
# About 0.9. In general it is one minus the rate.
#
# </details>

# %% alt="The cosine with the true gradient against the dropout rate. With the same mask it is always 1, and with a fresh mask it falls in a straight line, as one minus the rate."
RATES = [0, 0.1, 0.3, 0.5, 0.7, 0.9]


def first_layers_gradient(call, rate):
    torch.manual_seed(0)
    w1, w2 = (torch.randn(256, 256, requires_grad=True) for _ in range(2))
    x, gradient_of_y = torch.randn(2, 64, 256)
    y = call(lambda x: F.dropout(x @ w1, rate) @ w2, x)
    y.backward(gradient_of_y)
    return w1.grad.flatten()


def cosine_with_the_truth(call, rate):
    ours, true = first_layers_gradient(call, rate), first_layers_gradient(plain, rate)
    return F.cosine_similarity(ours, true, dim=0).item()


same_mask = [cosine_with_the_truth(recompute, rate) for rate in RATES]
fresh_mask = [cosine_with_the_truth(PoppingCall.apply, rate) for rate in RATES]
plt.plot(RATES, same_mask, "o-", label="the same mask")
plt.plot(RATES, fresh_mask, "o-", label="a fresh mask")
plt.xlabel("dropout rate")
plt.ylabel("cosine with the true gradient")
plt.legend()
plt.show()

assert min(same_mask) > 0.9999, (
    "with the same mask, recomputation must give the true gradient at every rate below 1"
)
assert all(abs(c - (1 - rate)) < 0.05 for rate, c in zip(RATES, fresh_mask, strict=True)), (
    "with a fresh mask the cosine should be about one minus the rate, but near a rate "
    "of 1 too few entries survive to measure it"
)

# %% [markdown]
# At the usual rate the gradient is mostly right. So the loss still falls, and the bug can live for a
# long time. That is why our tests compare gradients bit for bit.
#
# ### The square-root rule
#
# How much of a model should go into one call of `recompute`? We will call that part a *region*. To
# find out, we take a chain of 64 sines, which saves 64 tensors, and cut it into regions of k sines.
#
# `mt.measure_memory()` is chapter 2's meter. It follows the memory of all tensors through a `with`
# block. Afterwards, `most("activations")` is the most bytes of activations that were alive at once.
#
# **Predict.** Which k holds the fewest tensors at its peak: 1, 8 or 64?
#
# <details><summary>Show the answer</summary>
#
# Eight, the square root of 64. It holds 15 tensors. The other two hold all 64, and save nothing.
#
# </details>

# %% figure="square_root" alt="Tensors held against the length of a region, for 64 layers. The measured points lie on a U-shaped curve with its minimum of 15 at a length of 8."
LAYERS = 64


def sines(x, count):
    for _ in range(count):
        x = x.sin()
    return x


def tensors_at_the_peak(length):
    x = torch.ones(100_000, requires_grad=True)
    with mt.measure_memory() as memory:
        y = x
        for _ in range(LAYERS // length):
            y = recompute(sines, y, length)
        y = y.sum()
        y.backward()
    return memory.most("activations") // x.nbytes


lengths = [k for k in range(1, LAYERS + 1) if LAYERS % k == 0]
held = [tensors_at_the_peak(k) for k in lengths]

ks = torch.logspace(0, 1, 200, base=LAYERS)
plt.semilogx(ks, LAYERS / ks + ks - 1, color="C3", label=f"{LAYERS} / k + k - 1")
plt.semilogx(lengths, held, "o", label="measured")
plt.xticks(lengths, lengths)
plt.minorticks_off()
plt.xlabel("layers per region, k")
plt.ylabel("tensors held at the peak")
plt.ylim(bottom=0)
plt.legend(loc="upper center")
plt.show()

assert held == [LAYERS // k + k - 1 for k in lengths], (
    "regions of k layers must hold LAYERS / k + k - 1 tensors"
)

# %% [markdown]
# There are 64 / k regions, and each holds its input. At the peak, one region also has its other k − 1
# tensors back. Short regions have too many inputs, and one long region brings everything back at once.
#
# A transformer's block is already a good region, since its activations are 16 times its input. So the
# usual choice is one region for each block.
#
# ### A real model
#
# `mt.GPT` is chapter 1's transformer, and its blocks are in `model.blocks`. To recompute a block, we
# replace its `forward`. `partial(recompute, block.forward)` is a function that turns a call with `x`
# into `recompute(the old forward, x)`.
#
# `accumulate_gradients` runs forward and backward on a `Batch` of inputs and targets. Ours are random
# tokens, which need as much memory as real ones.


# %%
def new_model(config, call=None, blocks=None):
    """Return a GPT whose first `blocks` blocks, or all of them, run through `call`."""
    torch.manual_seed(0)
    model = mt.GPT(config)
    if call is not None:
        for block in model.blocks[:blocks]:
            block.forward = partial(call, block.forward)
    return model


def new_step(model, sequences):
    """Return a function that trains the model for one step."""
    optimizer = mt.AdamW(model.parameters())
    inputs, targets = torch.randint(256, (2, sequences, model.config.context))

    def step():
        accumulate_gradients(model, Batch(inputs, targets), sequences)
        optimizer.step()
        optimizer.zero_grad()

    step()  # the optimizer makes its own tensors in the first step, so we measure later ones
    return step


def memory_of(step):
    with mt.measure_memory() as memory:
        step()
    return memory


def seconds_of(step):
    started = time.perf_counter()
    step()
    return time.perf_counter() - started


# %% [markdown]
# We draw the memory through one step of a model with twelve blocks. In a plain step, the activations
# make a triangle: they pile up during forward, and are freed during backward.
#
# **Predict.** What is left of that triangle when every block is recomputed? And when is the peak?
#
# <details><summary>Show the answer</summary>
#
# A thin wedge of inputs is left, with one tooth for each block that backward brings back. The peak
# moves from the end of forward to near the end of backward, when almost all the gradients exist.
#
# </details>

# %% figure="step" alt="Memory through a step without and with recomputation. The tall triangle of activations becomes a thin wedge with twelve small teeth, and the peak falls from 324 MB to 173."
DEEP = mt.GPTConfig(layers=12, width=256, heads=4, context=256)
before = memory_of(new_step(new_model(DEEP), sequences=4))
after = memory_of(new_step(new_model(DEEP, recompute), sequences=4))

_, panels = plt.subplots(1, 2, figsize=(9, 3.2), sharey=True)
for axes, name, memory in zip(panels, ["plain", "recomputed"], [before, after], strict=True):
    plot_memory(axes, memory, legend=memory is after)
    axes.set_title(f"{name}: peak {memory.at_peak.total / 1e6:.0f} MB")
    print(f"{name}: activation memory {memory.most('activations') / 1e6:.0f} MB")
plt.show()

assert after.most("activations") < 0.15 * before.most("activations"), (
    "recomputing every block should leave under 15% of the activation memory, "
    "which takes a DEEP with a dozen layers"
)
assert after.at_peak.by_kind["gradients"] > 0.8 * after.most("gradients"), (
    "with recomputation the peak should come late in backward, when most gradients exist"
)

# %% [markdown]
# The activations have shrunk to a seventh. The peak has only halved, since the weights, their
# gradients and the optimizer's state are as large as before. Notebooks 8 and 9 shrink those.
#
# ### Trading memory for time
#
# The price is a second forward. We can pay less of it in two ways. One is to recompute only some of
# the blocks. The other is to keep the results that are slowest to compute, and recompute the rest.
# That is called *selective* recomputation.
#
# A block has two kinds of heavy work: attention, and the matrix multiplications, or *matmuls*, of its
# linear layers. All the rest is light, such as the *norms*, which only rescale a vector.
#
# Our page cannot choose what to keep. So this experiment uses the library's larger version,
# `mt.Recompute`, which is told what to `keep`. We try three ways:
#
# | way | keeps | repeats |
# |---|---|---|
# | PyTorch's own `checkpoint` | only the input, as we do | everything |
# | `keep=["attention"]` | the result of attention too | the matmuls, and the light work |
# | `keep=["attention", "matmul"]` | the results of both | only the light work |
#
# `checkpoint` has two designs. `use_reentrant=True` is our step 1, and `False` is the one with hooks.
#
# We apply each of the three to the first 1, 2, 3 or 4 blocks of a four-block model. Times are noisy,
# so the left panel also counts the multiplications that are repeated.
#
# **Predict.** With `checkpoint`, each of the first three blocks frees 8 MB. How much does the fourth
# free?
#
# <details><summary>Show the answer</summary>
#
# Under 2 MB. Backward starts at the last block, so that block's activations come back almost as soon
# as they were dropped.
#
# </details>

# %% figure="plans" alt="Activation memory against repeated multiplications and against time, for three ways to recompute the first one to four blocks. Keeping the matmuls saves some memory with no repeated multiplication, and the other two save more. The fourth block saves the least."
ROUNDS = 3
SMALL = mt.GPTConfig(layers=4, width=256, heads=4, context=256)

# The multiplications that a block's second run does for each token. Its linear layers have
# 12 * width**2 weights. The last, with a third of them, is not run again: nothing saves its result.
in_linear_layers, in_attention = 8 * SMALL.width**2, 2 * SMALL.context * SMALL.width
ways = {
    "checkpoint": (partial(checkpoint, use_reentrant=False), in_linear_layers + in_attention),
    "keep attention": (mt.Recompute(keep=["attention"]), in_linear_layers),
    "keep attention and matmuls": (mt.Recompute(keep=["attention", "matmul"]), 0),
}
counts = range(SMALL.layers + 1)

_, (left, right) = plt.subplots(1, 2, figsize=(9, 3.6), sharey=True)
megabytes = {}
for name, (call, repeated) in ways.items():
    steps = [new_step(new_model(SMALL, call, blocks), sequences=2) for blocks in counts]
    megabytes[name] = [memory_of(step).most("activations") / 1e6 for step in steps]
    milliseconds = [1000 * min(seconds_of(step) for _ in range(ROUNDS)) for step in steps]
    left.plot([blocks * repeated / 1e6 for blocks in counts], megabytes[name], "o-", label=name)
    right.plot(milliseconds, megabytes[name], "o")
left.set(xlabel="multiplications repeated (millions per token)", ylabel="activation memory (MB)")
right.set(xlabel="time per step (ms)", ylim=(0, None))
plt.gcf().legend(loc="outside lower center", ncols=3)
plt.show()

line = megabytes["checkpoint"]
assert line[-2] - line[-1] < (line[0] - line[1]) / 4, (
    "recomputing the last block should save far less than recomputing the first"
)

# %% [markdown]
# Keeping the matmuls saves some memory without repeating a single matrix multiplication. To save more,
# we have to repeat some. The clock is less kind than the count. To keep a result, the library has to
# look at every operation in Python, and on blocks this small that can cost more than it gains.
#
# ## Your turn: the whole page
#
# Now write `recompute` yourself, without scrolling up. Use `saved_tensors_hooks`, and not `checkpoint`
# or `mt.recompute`. This is all that the six graded stages ask for:
#
# 1. **Pack and unpack.** It returns `fn(*args, **kwargs)`. The arguments and the result can be
#    anything, and need not be tensors. After forward it holds no tensor but the arguments. The gradients
#    have the bits of the plain call's, by `backward` or `torch.autograd.grad`, also for weights that are
#    not arguments. `fn` runs twice in a forward and backward, and once under `torch.no_grad()`.
# 2. **The same random numbers.** The second run draws what the first one drew. Afterwards the generator
#    is where backward found it, even if the second run raises an error. The CPU's generator is enough.
# 3. **Giving the memory back.** Each recomputed tensor is freed once backward has used it, even with
#    `retain_graph=True`. After an ordinary backward nothing is left, without any help from the garbage
#    collector. So make no circle of references, and keep nothing in a global variable.
# 4. **Backward, again.** With `retain_graph=True`, backward can run many times, through all of the
#    results or only some. Several forwards can come before their backwards.
# 5. **Refusing a wrong second run.** Every backward raises `RuntimeError` in these three cases:
#    - A tensor argument, given by position or by keyword, was changed in place.
#    - A saved weight was changed in place, or `fn` changed a tensor after saving it.
#    - The second run saves more tensors than the first, or fewer, or one of another shape or dtype.
#
#    A change in place *before* a tensor is saved is no error. Nor is one after backward is over.
# 6. **A whole training run.** The tests draw a model, train it, and evaluate it. Every loss, gradient and
#    weight has the bits of a run with plain calls. So assume as little as you can:
#    - `fn` takes any number of arguments, even none. Arguments and results may be nested in tuples, lists
#      and dicts, and some results may go unused.
#    - A call may save nothing, or be inside another `recompute`.
#    - The model may be in half precision, with dropout, and with tied or frozen weights. It also saves
#      booleans and integers, which you drop like all the rest.
#    - A step may overflow. An inf or a NaN is no error, and must reach the gradients.
#
# Write your own helpers too, under new names such as `MyCall`, so that they do not replace the book's.
# Run the cell as often as you like. It shows the first failure, and `print` and `breakpoint()` work
# inside your code. If you prefer a file, name the function `recompute` there, and run
# `minitrain course check FILE.py` in a terminal.


# %%
class MyCall:
    def __init__(self, fn, args, kwargs):
        raise NotImplementedError

    def pack(self, tensor):
        raise NotImplementedError

    def unpack(self, number):
        raise NotImplementedError


def my_recompute(fn, *args, **kwargs):
    raise NotImplementedError


my_report = mt.check(recompute=my_recompute)

# %% [markdown]
# ### Beside PyTorch's
#
# Last, we train three copies of a small GPT with dropout: a plain one, one with your `recompute`, and
# one with PyTorch's `checkpoint`. Until yours passes, the book's takes its place.
#
# Expect yours to be a little slower than PyTorch's on most models. `checkpoint` stops its second run as
# soon as the last saved tensor is back, and ours runs to the end.

# %%
has_passed = my_report.score == my_report.max_score
whose, chosen = ("yours", my_recompute) if has_passed else ("the book's", recompute)
calls = {"plain": None, whose: chosen, "PyTorch's": partial(checkpoint, use_reentrant=False)}
config = mt.GPTConfig(layers=6, width=128, heads=4, context=128, dropout=0.1)

weights = {}
print(f"{'':12}{'activations':>12}{'peak':>12}{'step':>10}")
for name, call in calls.items():
    model = new_model(config, call)
    step = new_step(model, sequences=4)
    memory, seconds = memory_of(step), min(seconds_of(step) for _ in range(3))
    activations, peak = memory.most("activations") / 1e6, memory.at_peak.total / 1e6
    print(f"{name:12}{activations:9.1f} MB{peak:9.1f} MB{1000 * seconds:7.0f} ms")
    weights[name] = torch.cat([weight.flatten() for weight in model.parameters()])
same = all(each.equal(weights["plain"]) for each in weights.values())
print("after five steps, the same weights to the last bit:", same)

assert same, "recomputation must not change a single bit of what is learned"

# %% [markdown]
# So far, one process has done all the work. [Notebook 7](07_data_parallel.ipynb) starts a second
# one, and has the two train together.
