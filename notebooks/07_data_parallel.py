# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # 7. Data parallelism
#
# One process can train only so fast. In *data parallelism*, several processes each hold a copy of
# the model, and each takes a part of every batch. Together they train exactly the model that one
# process would have trained.
#
# In this notebook you write your first distributed code. You start by adding up three numbers
# across processes, and end with a class that does what PyTorch's `DistributedDataParallel` does. A
# laptop is enough. [Chapter 7](../chapters/07_data_parallel/README.md) goes on to the pitfalls.
#
# Run the cells in order. At **Predict**, guess before you run. At **Your turn**, fill in a blank
# and run its cell, which checks your code. You may skip those: all the other cells run the book's
# code. Names in capitals are knobs to turn. An `assert` states what the text claims, so a knob may
# trip it.

# %%
import statistics
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import matplotlib.pyplot as plt
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

import minitrain as mt
from minitrain.corpus import standard_library
from minitrain.data import encode, training_batch
from minitrain.loss import loss_share
from minitrain.measure.link import slow_link
from minitrain.measure.plots import activity_patches, plot_timelines, use_book_style
from minitrain.simple.mixed_precision import MasterWeights

use_book_style()  # the colours and sizes of the book's figures

# %% [markdown]
# ## Ranks
#
# Each of the processes is called a *rank*. The number of ranks is the *world size*. All ranks run
# the same code, and each has its own variables. They differ in just one thing: `dist.get_rank()`
# returns 0 on the first, 1 on the second, and so on. `dist` is PyTorch's `torch.distributed`.
#
# Real processes are slow to start and hard to look into. So for most of this notebook we use
# `mt.simulate(fn)`. It runs `fn` once for each rank, inside this process, and returns a list of the
# results. The function itself is ordinary PyTorch, and runs unchanged on real ranks.


# %%
def hello():
    print(f"I am rank {dist.get_rank()} of {dist.get_world_size()}")
    return 10 ** dist.get_rank()


mt.simulate(hello, world_size=3)

# %% [markdown]
# A rank uses its number to pick its own data. Let us try that on the smallest model, y = w·x. There
# are two examples, (x, y) = (1, 1) and (3, 9), and each of two ranks gets one. Two is the default
# world size.
#
# **Predict.** Each rank trains alone, and at the end we average their two weights. Is that the
# weight that one process learns from both examples?
#
# <details><summary>Show the answer</summary>
#
# No. The ranks learn 1 and 3, whose mean is 2. One process learns 2.8, because an error in w costs
# much more on the example with the larger x.
#
# </details>

# %%
EXAMPLES = torch.tensor([[1.0, 1.0], [3.0, 9.0]])  # each row is an x and a y


def gradient_at(w, examples):
    """Return the gradient of the mean squared error on these examples."""
    w, (x, y) = torch.tensor(w, requires_grad=True), examples.T
    (w * x - y).square().mean().backward()
    return w.grad


def fit(examples):
    w = 0.0
    for _ in range(100):
        w -= 0.05 * gradient_at(w, examples).item()
    return round(w, 2)


def own_example():
    return EXAMPLES[[dist.get_rank()]]


print("each rank alone:", mt.simulate(lambda: fit(own_example())))
print("one process:    ", fit(EXAMPLES))

# %% [markdown]
# So we cannot average trained weights. But look at the gradients, when both ranks are at w = 0.

# %%
print("each rank alone:", mt.simulate(lambda: gradient_at(0.0, own_example()).item()))
print("one process:    ", gradient_at(0.0, EXAMPLES).item())

# %% [markdown]
# The mean of −2 and −54 is −28. That is no accident. The batch's loss is the mean of the two ranks'
# losses, so its gradient is the mean of their gradients.
#
# This gives us the plan. The ranks start from the same weights. At every step they average their
# gradients. Then they all take the same step, so their weights are the same again. All we lack is a
# way for ranks to talk.
#
# ## Four collectives
#
# A *collective* is a function that all ranks call together, to exchange tensors. There are four
# that we need, here and in the next two notebooks. We try each on three ranks, with numbers that
# show where they came from: rank 0 has ones, rank 1 tens, and rank 2 hundreds.
#
# ### All-reduce
#
# To *reduce* is to combine many values into one, here by adding them. `dist.all_reduce(tensor)`
# adds up the ranks' tensors, element by element, and gives the sum to *all* of them. It works in
# place: the sum overwrites the tensor.


# %%
def own_numbers():
    return torch.tensor([1.0, 2.0, 3.0]) * 10 ** dist.get_rank()


def try_all_reduce():
    numbers = own_numbers()
    print("before:", numbers.tolist())
    dist.all_reduce(numbers)
    print("after: ", numbers.tolist())


mt.simulate(try_all_reduce, world_size=3).trace

# %% [markdown]
# Look at the order of the printed lines. No rank gets to "after" until every rank has passed
# "before". A collective *blocks*: a rank waits inside the call until its result is there.
#
# The table is the *trace*, a record of all that the ranks said to each other. It has a row for each
# call, and a column for each rank. `gives` is what the rank put in, and `gets` is what it took out.
# `holds` lists all the tensors that the rank had in memory when the call ended. Under the call's
# name are the cell and the line that made it.
#
# One all-reduce is enough to mend our training. It gives a sum, so we divide by the world size.


# %%
def fit_together():
    w = 0.0
    for _ in range(100):
        gradient = gradient_at(w, own_example())
        dist.all_reduce(gradient)
        gradient /= dist.get_world_size()
        w -= 0.05 * gradient.item()
    return round(w, 2)


together = mt.simulate(fit_together)
print("each rank learns:", together)

assert together == [fit(EXAMPLES)] * 2, "both ranks should learn what one process does"

# %% [markdown]
# That is data parallelism. Neither rank ever saw the other's example.
#
# ### Broadcast
#
# `dist.broadcast(tensor, src=0)` copies the tensor of rank 0, the *source*, to everyone. The
# receivers make the same call as the sender. Each brings a tensor of the right size, which is
# overwritten.


# %%
def try_broadcast():
    numbers = own_numbers()
    print("before:", numbers.tolist())
    dist.broadcast(numbers, src=0)
    print("after: ", numbers.tolist())


mt.simulate(try_broadcast, world_size=3).trace

# %% [markdown]
# ### Reduce-scatter
#
# Each rank cuts its tensor into equal *chunks*, as many as there are ranks. Here a chunk is a
# single number. `dist.reduce_scatter(total, chunks)` adds up the ranks' tensors, as all-reduce
# does. But it *scatters* the sum: rank 0 gets only chunk 0 of it, rank 1 only chunk 1, and so on.
#
# The chunks go in as a list. We keep them as the rows of a matrix, and `list(matrix)` makes a list
# of its rows. The result is written into `total`, which has the size of one chunk.
#
# **Predict.** What does rank 1 get?
#
# <details><summary>Show the answer</summary>
#
# The sum of everybody's chunk 1, which is 2 + 20 + 200 = 222.
#
# </details>


# %%
def try_reduce_scatter():
    chunks = own_numbers().view(3, 1)  # a matrix, with one chunk in each row
    total = torch.zeros(1)
    print("before:", chunks.tolist())
    dist.reduce_scatter(total, list(chunks))
    print("after: ", total.tolist())


mt.simulate(try_reduce_scatter, world_size=3).trace

# %% [markdown]
# ### All-gather
#
# `dist.all_gather(chunks, own)` goes the other way. Each rank brings one chunk, and all of them
# leave with all the chunks, in rank order. Nothing is added.
#
# It writes into a list of tensors, and again we pass the rows of a matrix. Those are *views*: they
# share the matrix's memory. So filling the list fills the matrix.


# %%
def try_all_gather():
    own = torch.tensor([111.0 * (dist.get_rank() + 1)])
    chunks = torch.zeros(3, 1)
    print("before:", own.tolist())
    dist.all_gather(list(chunks), own)
    print("after: ", chunks.tolist())


mt.simulate(try_all_gather, world_size=3).trace

# %% [markdown]
# We began that all-gather with what the reduce-scatter had left. It ended with 111, 222 and 333 on
# every rank, just as the all-reduce did. So **an all-reduce is a reduce-scatter and then an
# all-gather**. Notebooks 8 and 9 are built on this fact.
#
# **Your turn.** Return the sum of `vector` over all ranks, as a vector, using only those two
# collectives. The world size divides the vector's length, so
# `vector.view(dist.get_world_size(), -1)` cuts it into a matrix of chunks. The `-1` stands for
# whatever length fits.


# %%
def sum_in_two_halves(vector):
    raise NotImplementedError


with mt.your_turn() as expect:
    sums = mt.simulate(lambda: sum_in_two_halves(own_numbers()), world_size=3)
    expect(sums, [[111, 222, 333]] * 3, "the results on three ranks")
    sums = mt.simulate(lambda: sum_in_two_halves(torch.arange(6.0) + dist.get_rank()))
    expect(sums, [[1, 3, 5, 7, 9, 11]] * 2, "the results on two ranks, with chunks of three")

# %% [markdown]
# <details class="solution"><summary>Show the answer</summary>
#
# ```python
# def sum_in_two_halves(vector):
#     chunks = vector.view(dist.get_world_size(), -1)
#     total = torch.zeros_like(chunks[0])
#     dist.reduce_scatter(total, list(chunks))
#     gathered = torch.zeros_like(chunks)
#     dist.all_gather(list(gathered), total)
#     return gathered.flatten()
# ```
#
# </details>
#
# ## A deadlock
#
# Here is a mistake that everyone makes once. We want to print the mean loss of the two ranks, and
# one line is enough. So we let rank 0 do it.
#
# **Predict.** What does this print?
#
# <details><summary>Show the answer</summary>
#
# It never gets to the `print`. Rank 0 waits in `all_reduce` for rank 1, which has skipped the call.
#
# </details>


# %% name="deadlock"
def log_the_loss():
    loss = torch.tensor(2.0 + dist.get_rank())
    if dist.get_rank() == 0:
        dist.all_reduce(loss)
        print("mean loss:", loss.item() / 2)


def show_failure(fn, *args, world_size=2):
    """Simulate a function that is going to fail. Print the error, and return the trace."""
    try:
        mt.simulate(fn, *args, world_size=world_size)
    except mt.RankError as error:
        print(error)
        return error.trace


show_failure(log_the_loss)

# %% [markdown]
# A wait that can never end is a *deadlock*. On real ranks it looks like a program that has gone
# quiet, until a timeout stops it minutes later. The simulation can see that no rank is able to go
# on. So it raises `mt.RankError` at once, and says where each rank was.
# [Debugging ranks](../docs/debugging.md) has more on such errors.
#
# The rule is: **every rank makes the same collectives, in the same order, with tensors of the same
# size.** Only the `print` belongs under the `if`.
#
# **Your turn.** A language model reads text in small pieces, called *tokens*, and has a loss for
# each. Every rank has a vector with the losses of its own tokens. The ranks may have different
# numbers of tokens, and one may have none. Return the mean over all the tokens, as a Python number,
# on every rank. A collective takes only tensors, so put any number that has to travel into one.


# %%
def mean_over_all_tokens(own_losses):
    raise NotImplementedError


def with_losses(*losses):
    return mt.simulate(lambda: mean_over_all_tokens(torch.tensor(losses[dist.get_rank()])))


with mt.your_turn() as expect:
    expect(with_losses([2.0], [3.0]), [2.5, 2.5], "the mean of [2] and [3]")
    expect(with_losses([4.0], [0.0, 0.0, 0.0]), [1, 1], "the mean of [4] and [0, 0, 0]")
    expect(with_losses([1.0, 5.0], []), [3, 3], "the mean of [1, 5] and []")

# %% [markdown]
# <details class="solution"><summary>Show the answer</summary>
#
# ```python
# def mean_over_all_tokens(own_losses):
#     totals = torch.tensor([own_losses.sum().item(), len(own_losses)])
#     dist.all_reduce(totals)
#     loss, tokens = totals.tolist()
#     return loss / tokens
# ```
#
# The mean of the ranks' means would be wrong, unless their counts are equal. And a rank with no
# tokens must still make the call.
#
# </details>
#
# ## Inside all-reduce: the ring
#
# What does an all-reduce cost? To find out, we build one. Underneath the collectives are messages
# from one rank to one other. `dist.send(tensor, 1)` sends a tensor to rank 1. There,
# `dist.recv(tensor, 0)` receives it from rank 0, and overwrites `tensor` with it.
#
# The obvious way is to let rank 0 collect all the tensors, add them, and send the sum back. As in
# PyTorch, the `_` at the end of the name says that the function works in place.


# %%
def all_reduce_at_rank_0_(tensor):
    if dist.get_rank() == 0:
        others, arrived = range(1, dist.get_world_size()), torch.empty_like(tensor)
        for rank in others:
            dist.recv(arrived, rank)
            tensor += arrived
        for rank in others:
            dist.send(tensor, rank)
    else:
        dist.send(tensor, 0)
        dist.recv(tensor, 0)


mt.simulate(lambda: all_reduce_at_rank_0_(own_numbers()), world_size=3).trace

# %% [markdown]
# Here a row of the trace is one message: the sender `gives`, and the receiver `gets`. It works, but
# rank 0 is in every row. With a thousand ranks, 999 would queue up for it.
#
# To share out the work, we seat the ranks in a circle, the *ring*. Each rank sends only to the next
# one, on its right, and receives only from the one on its left. The last rank sends to rank 0,
# which is what `% world_size` does below. One such round of messages is a *hop*.
#
# **Predict.** Here is one hop, in which each rank sends its own number. What does rank 0 receive?
#
# <details><summary>Show the answer</summary>
#
# Nothing. `send` blocks too, until the receiver calls `recv`. But every receiver is stuck in its
# own `send`. This is the other common deadlock: everyone waits for a neighbour, all the way round.
#
# </details>


# %% name="circle"
def send_and_then_receive():
    rank, world_size = dist.get_rank(), dist.get_world_size()
    outgoing, incoming = torch.tensor([rank]), torch.tensor([-1])
    dist.send(outgoing, (rank + 1) % world_size)
    dist.recv(incoming, (rank - 1) % world_size)


show_failure(send_and_then_receive, world_size=3)

# %% [markdown]
# A rank has to send and listen at the same time. `dist.isend` and `dist.irecv` only *start* a
# message, and return immediately. Each returns a *handle*, an object that stands for the unfinished
# work. The handle's `wait()` blocks until that work is done. So we start both, and only then wait.
#
# PyTorch has a way to start several messages as one batch, which GPUs need:
#
# - `dist.P2POp(dist.isend, tensor, rank)` describes a message, and does not start it yet. P2P is
#   short for point-to-point.
# - `dist.batch_isend_irecv` starts a list of those, and returns their handles. The code below calls
#   a handle a `request`.


# %% tags=["solution"] same_as="minitrain/parallel/ring.py"
def _pass_on(outgoing: Tensor, incoming: Tensor) -> None:
    """Send to the right and receive from the left, both at once.

    A send ends only when its receiver listens. If every rank sent first, none would ever listen.
    """
    rank, world_size = dist.get_rank(), dist.get_world_size()
    receive = dist.P2POp(dist.irecv, incoming, (rank - 1) % world_size)
    send = dist.P2POp(dist.isend, outgoing, (rank + 1) % world_size)
    for request in dist.batch_isend_irecv([receive, send]):
        request.wait()


# %%
def one_hop():
    outgoing, incoming = torch.tensor([dist.get_rank()]), torch.tensor([-1])
    _pass_on(outgoing, incoming)
    return incoming.item()


mt.simulate(one_hop, world_size=3)

# %% [markdown]
# Each rank has its left neighbour's number. Now we can do the first half of an all-reduce, the
# reduce-scatter. Rank 0 is to end up with the sum of everybody's chunk 0, which is 1 + 10 + 100. So
# that chunk travels round the ring, and each rank adds its own term:
#
# 1. In hop 1, rank 1 sends its 10 to rank 2, which adds its 100.
# 2. In hop 2, rank 2 sends that 110 to rank 0, which adds its 1.
#
# Chunks 1 and 2 make the same journey at the same time, each one seat further round. So in hop 1,
# every rank sends chunk `rank - 1`. In hop 2 it sends chunk `rank - 2`, which it has just added to.
#
# `chunks` is a matrix with one chunk in each row. `_place_in_ring` checks that it has a row for
# each rank, and returns the rank and the world size.


# %% tags=["solution"] same_as="minitrain/parallel/ring.py"
def _place_in_ring(chunks: Tensor) -> tuple[int, int]:
    rank, world_size = dist.get_rank(), dist.get_world_size()
    if chunks.dim() < 2 or len(chunks) != world_size:
        shape = tuple(chunks.shape)
        raise ValueError(f"{world_size} ranks need a matrix of {world_size} rows, not {shape}")
    return rank, world_size


def ring_reduce_scatter_(chunks: Tensor) -> None:
    """Leave the sum of every rank's chunk r in chunk r of rank r. The other chunks are spoiled."""
    rank, world_size = _place_in_ring(chunks)
    arrived = torch.empty_like(chunks[0])
    for hop in range(1, world_size):
        # A chunk sets out from the rank after its owner, and gains one term at each stop.
        _pass_on(chunks[(rank - hop) % world_size], arrived)
        chunks[(rank - hop - 1) % world_size] += arrived


# %%
def try_the_ring():
    chunks = own_numbers().view(3, 1)
    ring_reduce_scatter_(chunks)
    print("after:", chunks.flatten().tolist())


mt.simulate(try_the_ring, world_size=3).trace

# %% [markdown]
# The first three rows of the trace are hop 1, and the last three are hop 2. Find the 10 and
# the 110. In the end rank 0 has 111, rank 1 has 222, and rank 2 has 333. Their other chunks hold
# half-made sums, which nobody needs.
#
# **Your turn.** Write the second half, the all-gather. At the start, only chunk `rank` is filled in
# on each rank. Use `_pass_on` until every rank has every chunk. A rank can pass on only what it
# has, so draw three ranks and ask: which chunk does rank 0 send first, and which does it receive?


# %%
def my_ring_all_gather_(chunks):
    raise NotImplementedError


def gathered_on_a_ring():
    chunks = torch.zeros(dist.get_world_size(), 1)
    chunks[dist.get_rank()] = dist.get_rank() + 1
    my_ring_all_gather_(chunks)
    return chunks.flatten()


with mt.your_turn() as expect:
    for world_size in (2, 3, 4):
        results = mt.simulate(gathered_on_a_ring, world_size=world_size)
        everything = list(range(1, world_size + 1))
        expect(results, [everything] * world_size, f"the chunks on {world_size} ranks")
        expect(len(results.trace), world_size * (world_size - 1), "the number of messages")

# %% [markdown]
# <details class="solution"><summary>Show the answer</summary>
#
# ```python
# def my_ring_all_gather_(chunks):
#     rank, world_size = dist.get_rank(), dist.get_world_size()
#     for hop in range(world_size - 1):
#         outgoing = chunks[(rank - hop) % world_size]
#         incoming = chunks[(rank - hop - 1) % world_size]
#         _pass_on(outgoing, incoming)
# ```
#
# A rank sends its own chunk first. After that, it always sends the chunk that has just arrived.
#
# </details>
#
# Here is the book's all-gather, and the all-reduce that joins the two halves.
#
# A tensor need not divide evenly among the ranks, so we first *pad* it with zeros. Seven numbers on
# three ranks need two zeros. In Python, `-7 % 3` is just that 2: the distance up to the next
# multiple of 3. `F.pad(vector, (0, 2))` puts no zeros in front and two behind. At the end we drop
# them again.


# %% tags=["solution"] same_as="minitrain/parallel/ring.py"
def ring_all_gather_(chunks: Tensor) -> None:
    """Rank r has filled in chunk r. Fill in the others."""
    rank, world_size = _place_in_ring(chunks)
    for hop in range(world_size - 1):
        _pass_on(chunks[(rank - hop) % world_size], chunks[(rank - hop - 1) % world_size])


def ring_all_reduce_(tensor: Tensor) -> None:
    """Replace `tensor` with its sum over the ranks."""
    world_size, length = dist.get_world_size(), tensor.numel()
    chunks = F.pad(tensor.flatten(), (0, -length % world_size)).view(world_size, -1)
    ring_reduce_scatter_(chunks)
    ring_all_gather_(chunks)
    tensor.copy_(chunks.flatten()[:length].view_as(tensor))


# %% [markdown]
# `mt.measure_traffic()` counts the bytes that a rank sends inside a `with` block. We use it to
# compare our two all-reduces. `mt.simulate(fn, x)` calls `fn(x)` on every rank, which is how we say
# which one to run.
#
# **Predict.** With 16 ranks, how many times the tensor's size does the busiest rank send in each?
#
# <details><summary>Show the answer</summary>
#
# Rank 0 sends the whole tensor to 15 others. On the ring there are 15 hops in each half, and a hop
# carries a sixteenth of the tensor. That makes 30/16, which is less than 2.
#
# </details>

# %% alt="What the busiest rank sends, against the number of ranks. Through rank 0 it grows in a straight line, and on the ring it stays below twice the tensor's size."
WORLD_SIZES = [2, 4, 8, 16]


def tensors_sent(all_reduce_):
    tensor = torch.ones(1600)
    with mt.measure_traffic() as traffic:
        all_reduce_(tensor)
    assert (tensor == dist.get_world_size()).all(), "every rank should have the sum"
    return traffic.sent / tensor.nbytes


for name, method in [("through rank 0", all_reduce_at_rank_0_), ("on a ring", ring_all_reduce_)]:
    most = [max(mt.simulate(tensors_sent, method, world_size=n)) for n in WORLD_SIZES]
    plt.plot(WORLD_SIZES, most, "o-", label=name)
    print(f"{name:15}", most)
plt.gca().set(xlabel="ranks", ylabel="sent by the busiest rank, in tensors", xticks=WORLD_SIZES)
plt.legend()
plt.show()

assert max(most) < 2, "on a ring, no rank should send as much as twice the tensor"

# %% [markdown]
# On N ranks, each sends 2(N − 1)/N times the tensor. That stays below 2 however many ranks there
# are, which is why data parallelism works on thousands of GPUs.
#
# The ring has one side effect. Floating-point addition rounds, so the order of the terms can change
# the last bits of a sum. One process would add rank 0's term, then rank 1's, and so on. The ring
# starts each chunk at a different rank.
#
# **Predict.** What share of the ring's sums differ from one process's, on two ranks and on four?
#
# <details><summary>Show the answer</summary>
#
# None on two ranks, because a + b and b + a are always the same. About a third on four.
#
# </details>


# %% name="order"
def share_that_differs():
    torch.manual_seed(0)
    everyones = torch.randn(dist.get_world_size(), 100_000)  # the same matrix on every rank
    own = everyones[dist.get_rank()].clone()
    ring_all_reduce_(own)
    return (own != sum(everyones)).float().mean().item()


differs = {n: mt.simulate(share_that_differs, world_size=n)[0] for n in (2, 4)}
for n, share in differs.items():
    print(f"{n} ranks: {share:.0%} of the sums differ in their last bits")

assert differs[2] == 0 and differs[4] > 0.2, "the order should matter only above two ranks"

# %% [markdown]
# The ranks still agree with each other, since each sum is made once and then copied. From here on
# we use `dist.all_reduce`, which does this kind of work for us.
#
# ## Step 1: average after backward
#
# Now for a whole model. To keep the traces readable, ours has three weights, `a`, `b` and `c`. Its
# loss is each weight times a factor, added up. So each weight's gradient is just its factor.
#
# The factors play the part of the data. They are 1, 10 and 100 on rank 0, and 3, 30 and 300 on
# rank 1. **The mean gradients should always come out as 2, 20 and 200.**


# %%
class Toy(nn.Module):
    def __init__(self):
        super().__init__()
        start = float(dist.get_rank())  # random initial weights would differ between ranks too
        self.a, self.b, self.c = (nn.Parameter(torch.tensor(start)) for _ in range(3))

    def forward(self, **factors):
        """For example, toy(a=1, b=10) is 1 * a + 10 * b."""
        return sum(factor * getattr(self, name) for name, factor in factors.items())


def own_factors():
    return [{"a": 1, "b": 10, "c": 100}, {"a": 3, "b": 30, "c": 300}][dist.get_rank()]


def gradients_of(model):
    return [None if p.grad is None else p.grad.item() for p in model.parameters()]


def step_and_show(model):
    torch.optim.SGD(model.parameters(), lr=1).step()
    weights = [p.item() for p in model.parameters()]
    print("gradients", gradients_of(model), " weights after the step", weights)


# %% [markdown]
# We do to every parameter what we did to `w`. A parameter that the loss did not use has a `.grad`
# of `None`, so we pass over it.


# %%
def average_gradients(model):
    """Call this after backward."""
    for parameter in model.parameters():
        if parameter.grad is not None:
            dist.all_reduce(parameter.grad)
            parameter.grad /= dist.get_world_size()


def try_step_1():
    model = Toy()
    model(**own_factors()).backward()
    average_gradients(model)
    step_and_show(model)


mt.simulate(try_step_1).trace

# %% [markdown]
# From here on, `holds` is crowded with weights and gradients. It is enough to read `gives` and
# `gets`.
#
# The gradients are right, but the weights differ. The ranks started from different weights, and
# equal steps keep them just as far apart. A broadcast at the start will mend that.
#
# There is also time to be saved. Backward goes from the last layer to the first, so the last
# layer's gradient is finished long before backward ends. It could travel while backward is still
# computing.
#
# ## Step 2: start equal, and send during backward
#
# For that we need two tools. The first is a *hook*, a function that PyTorch calls when something
# happens. A hook given to `register_post_accumulate_grad_hook` is called during backward, as soon
# as that parameter's `.grad` is finished. It gets the parameter as its argument.


# %%
def announce(parameter):
    print("a gradient is finished:", parameter.grad.item())


def try_a_hook():
    model = Toy()
    for parameter in model.parameters():
        parameter.register_post_accumulate_grad_hook(announce)
    model(a=1, b=10, c=100).backward()
    print("backward has returned")


_ = mt.simulate(try_a_hook, world_size=1)

# %% [markdown]
# `c` was used last, so it is finished first.
#
# A plain `all_reduce` in the hook would block, and hold up backward. So the second tool is
# `async_op=True`, for *asynchronous*. The call then only starts the collective, and returns a
# handle, as `isend` did. PyTorch's name for this handle is `work`. Until its `wait()` has returned,
# the tensor is not ours to read or change. Here is what happens if we forget.


# %%
def divide_too_early():
    numbers = own_numbers()
    work = dist.all_reduce(numbers, async_op=True)
    numbers /= 2
    work.wait()


show_failure(divide_too_early)

# %% [markdown]
# Real ranks would give no error, and the result would depend on which came first, the sum or the
# division. So the order must be: start, do other work, wait, divide.
#
# We put all this into a *wrapper*: a module that keeps the real model as `self.module`, and passes
# calls on to it.
#
# - At the start, it broadcasts rank 0's parameters. It does the same for the *buffers*, which are a
#   module's tensors that are not trained, such as running averages.
# - It broadcasts `tensor.detach()`. That has the same memory, but is hidden from *autograd*, the
#   part of PyTorch that records operations for backward. Otherwise autograd would take the
#   broadcast for a part of the model, and warn in backward that it cannot differentiate it.
# - Each hook starts an all-reduce. *Frozen* parameters, whose `requires_grad` is `False`, get no
#   hook.
# - The hook that runs last waits for all the handles, and divides. So when backward returns, the
#   gradients are ready, and the training loop needs no extra call.


# %% tags=["solution"]
class Hooks(nn.Module):
    """Start from rank 0's weights, and send each gradient as soon as it is finished."""

    def __init__(self, module):
        super().__init__()
        self.module = module
        for tensor in [*module.parameters(), *module.buffers()]:
            dist.broadcast(tensor.detach(), src=0)
        self.weights = [weight for weight in module.parameters() if weight.requires_grad]
        for weight in self.weights:
            weight.register_post_accumulate_grad_hook(self.on_gradient)
        self.under_way = []

    def forward(self, *args, **kwargs):
        return self.module(*args, **kwargs)

    def on_gradient(self, weight):
        work = dist.all_reduce(weight.grad, async_op=True)
        self.under_way.append((weight, work))
        if len(self.under_way) == len(self.weights):  # that was the last one
            for sent, work in self.under_way:
                work.wait()
                sent.grad /= dist.get_world_size()
            self.under_way = []


# %%
def one_step(wrapper):
    model = wrapper(Toy())
    model(**own_factors()).backward()
    step_and_show(model)


mt.simulate(one_step, Hooks).trace

# %% [markdown]
# Three broadcasts, three all-reduces, and the ranks have equal weights.
#
# But there is a trap. In some models, the data decides in which order the layers run. Below, rank 1
# uses `b` before `a`. Its loss and its own gradients are the same as before.
#
# **Predict.** Do we get 2, 20 and 200, or an error, or something else?
#
# <details><summary>Show the answer</summary>
#
# Wrong numbers, and no error. Rank 0's gradient of `b` is averaged with rank 1's gradient of `a`.
#
# </details>


# %%
def backward_in_another_order(model):
    if dist.get_rank() == 0:
        model(a=1, b=10, c=100).backward()
    else:
        model(b=30, a=3, c=300).backward()


def another_order(wrapper):
    model = wrapper(Toy())
    backward_in_another_order(model)
    return gradients_of(model)


mixed_up = mt.simulate(another_order, Hooks)
print(mixed_up)
mixed_up.trace[3:]  # without the three broadcasts

# %% [markdown]
# In row 5, rank 0 gives the 10 of `b`, and rank 1 gives the 3 of `a`. An all-reduce sees only
# numbers, and has no idea which parameter they belong to. **Collectives are matched by their order
# alone**: one rank's fifth call meets the other's fifth. The sizes happen to fit, so nothing
# complains.
#
# ## Step 3: buckets
#
# So all ranks must send in one order, fixed in advance, whatever order backward takes.
#
# While we are at it, we mend a second fault. Every message has a fixed cost in time, however small
# it is, and a real model has hundreds of parameters. So we send several gradients in one message.
# Such a group is called a *bucket*.
#
# To pack tensors of different shapes, we flatten them and join them with `torch.cat`. To unpack
# them, `split` cuts the result into pieces of given lengths, and `view_as` gives each its shape
# back.

# %%
matrix, bias = torch.tensor([[1.0, 2.0], [3.0, 4.0]]), torch.tensor([5.0, 6.0])
packed = torch.cat([matrix.flatten(), bias.flatten()])
first, second = packed.split([matrix.numel(), bias.numel()])
print("packed:  ", packed.tolist())
print("unpacked:", first.view_as(matrix).tolist(), second.view_as(bias).tolist())

# %% [markdown]
# **Your turn.** Replace each of `tensors` with its mean over the ranks, in place, using a single
# all-reduce. `torch.cat` makes a copy, so the results have to be copied back, with
# `tensor.copy_(...)`.


# %%
def average_in_one_message_(tensors):
    raise NotImplementedError


def averaged():
    tensors = [own_numbers(), torch.full((2, 2), 3.0 * dist.get_rank())]
    average_in_one_message_(tensors)
    return [tensor.tolist() for tensor in tensors]


with mt.your_turn() as expect:
    results = mt.simulate(averaged, world_size=3)
    expect(results, [[[37, 74, 111], [[3, 3], [3, 3]]]] * 3, "the two tensors, on three ranks")
    expect(len(results.trace), 1, "the number of collectives")

# %% [markdown]
# <details class="solution"><summary>Show the answer</summary>
#
# ```python
# def average_in_one_message_(tensors):
#     flat = torch.cat([tensor.flatten() for tensor in tensors])
#     dist.all_reduce(flat)
#     totals = flat.split([tensor.numel() for tensor in tensors])
#     for tensor, total in zip(tensors, totals):
#         tensor.copy_(total.view_as(tensor) / dist.get_world_size())
# ```
#
# </details>
#
# The book's `Bucket` does that in two methods, so that backward can go on between them. The first
# packs the gradients and starts the all-reduce. The second waits, unpacks, and lets go of the
# packed copy.


# %% tags=["solution"] same_as="minitrain/simple/data_parallel.py"
class Bucket:
    """Parameters whose gradients travel in one message."""

    def __init__(self, parameters: list[Any]) -> None:
        self.parameters = parameters

    def start_all_reduce(self) -> None:
        """Lay the gradients end to end, and start summing them over the ranks."""
        self.flat = torch.cat([parameter.grad.flatten() for parameter in self.parameters])
        self.work = dist.all_reduce(self.flat, async_op=True)

    def finish_all_reduce(self) -> None:
        """Wait for the sum, and make each gradient the mean."""
        self.work.wait()
        gradients = [parameter.grad for parameter in self.parameters]
        totals = self.flat.split([gradient.numel() for gradient in gradients])
        for gradient, total in zip(gradients, totals, strict=True):
            gradient.copy_(total.view_as(gradient) / dist.get_world_size())
        del self.flat, self.work


# %% [markdown]
# Which parameters share a bucket? The first bucket should be the first to fill. So we go through
# the parameters from last to first, as backward roughly does. `room` counts the bytes that are left
# in the current bucket. When there are none, the next parameter opens a new one.


# %% tags=["solution"] same_as="minitrain/simple/data_parallel.py"
def fill_buckets(parameters: Iterable[Tensor], bucket_bytes: int) -> list[Bucket]:
    """Go from the last parameter to the first, which is about the order of backward."""
    buckets: list[Bucket] = []
    room = 0
    for parameter in reversed(list(parameters)):
        if room <= 0:
            buckets.append(Bucket([]))
            room = bucket_bytes
        buckets[-1].parameters.append(parameter)
        room -= parameter.nbytes
    return buckets


# %%
def names_in_buckets(bucket_bytes):
    names = {parameter: name for name, parameter in Toy().named_parameters()}
    return [[names[p] for p in bucket.parameters] for bucket in fill_buckets(names, bucket_bytes)]


for size in (4, 8, 100):  # each of the toy's weights takes 4 bytes
    print(f"buckets of {size:3} bytes:", *mt.simulate(names_in_buckets, size, world_size=1))

# %% [markdown]
# Now the rule that keeps the ranks in order. A bucket is *full* when all of its gradients are
# finished. It leaves when it is full **and all the buckets before it have left**. A bucket that
# fills early has to wait for its turn.
#
# **Your turn.** `buckets` is a list of lists of names, and `finished` is a set of names. The first
# `started` buckets have left already. Return a list of the buckets that leave now.


# %%
def leaving_now(buckets, finished, started):
    raise NotImplementedError


with mt.your_turn() as expect:
    buckets = [["e", "d"], ["c"], ["b", "a"]]
    for finished, started, leaving in [
        ("e", 0, []),
        ("ed", 0, [["e", "d"]]),
        ("edba", 1, []),
        ("edcba", 1, [["c"], ["b", "a"]]),
    ]:
        what = f"what leaves when {list(finished)} are finished, and {started} have left"
        expect(leaving_now(buckets, set(finished), started), leaving, what)

# %% [markdown]
# <details class="solution"><summary>Show the answer</summary>
#
# ```python
# def leaving_now(buckets, finished, started):
#     leaving = []
#     for bucket in buckets[started:]:
#         if not finished.issuperset(bucket):
#             break
#         leaving.append(bucket)
#     return leaving
# ```
#
# </details>
#
# The new hook follows that rule. It keeps the set `finished` and the count `started`. If its loop
# meets a bucket that is not full, it returns, and backward goes on. If the loop runs to its end,
# the last bucket has left. Then the hook waits for them all, and clears its notes for the next
# backward.


# %% tags=["solution"]
class Buckets(Hooks):
    """Send a few large messages, in an order that is fixed in advance."""

    def __init__(self, module, bucket_bytes=4_000_000):
        super().__init__(module)
        self.buckets = fill_buckets(self.weights, bucket_bytes)
        self.finished = set()  # the weights whose gradients are finished
        self.started = 0  # how many of the buckets have left

    def on_gradient(self, weight):
        self.finished.add(weight)
        for bucket in self.buckets[self.started :]:
            if not self.finished.issuperset(bucket.parameters):
                return
            bucket.start_all_reduce()
            self.started += 1

        for bucket in self.buckets:
            bucket.finish_all_reduce()
        self.finished, self.started = set(), 0


# %% [markdown]
# We try the other order again, with one weight in each bucket. A second hook on each weight notes
# how many buckets have left by then. It asks `mt.measure_traffic()`, whose `calls.total()` is the
# number of collectives so far.
#
# Hooks run in the order in which they were registered, so this one runs after the wrapper's.
# `partial(note, name)` is the function `note` with its first argument filled in.


# %%
def watch_the_buckets():
    model, notes = Buckets(Toy(), bucket_bytes=4), []

    def note(name, _weight):
        notes.append(f"{name} is finished, buckets sent so far: {traffic.calls.total()}")

    for name, weight in model.module.named_parameters():
        weight.register_post_accumulate_grad_hook(partial(note, name))
    with mt.measure_traffic() as traffic:
        backward_in_another_order(model)
    print(*notes, f"gradients {gradients_of(model)}", sep="\n")


mt.simulate(watch_the_buckets).trace[3:]

# %% [markdown]
# On rank 1, `a` is finished early, and its bucket waits. When `b` is finished, two buckets leave at
# once. Every row of the trace now pairs gradients of the same weight.
#
# Here is what buckets do for a GPT of six blocks, with 11 MB of weights. `mt.GPT` is chapter 1's
# language model, and its *blocks* are the layers that it repeats. Backward goes through them from 5
# down to 0. So the messages that have left when it reaches block 0 can travel while it still has
# work to do. The function `watch` is there only to count those messages.

# %% name="messages"
CONFIG = mt.GPTConfig(layers=6, width=192, context=64)


def backward_on_random_tokens(model, shape=(1, 8)):
    model(torch.randint(CONFIG.vocab_size, shape)).mean().backward()


def messages(wrapper):
    model, early = wrapper(mt.GPT(CONFIG)), []

    def watch(_block, _inputs, output):  # a tensor's hook runs when backward reaches that tensor
        output.register_hook(lambda _: early.append(traffic.calls.total()))

    model.module.blocks[0].register_forward_hook(watch)  # this runs after block 0's forward
    with mt.measure_traffic() as traffic:
        backward_on_random_tokens(model)
    return (
        f"{traffic.sent / 1e6:.0f} MB in {traffic.calls.total()} messages, "
        f"of which {early[0]} left before backward reached block 0"
    )


for wrapper in (Hooks, Buckets):
    print(f"{wrapper.__name__ + ':':8}", mt.simulate(messages, wrapper)[0])

# %% [markdown]
# ## Step 4: gradient accumulation
#
# A rank's part of the batch may be too large for its memory. Then it cuts that part into
# *micro-batches*, and runs backward on each. The gradients add up in `.grad`, and the optimizer
# steps once. This is *gradient accumulation*.
#
# Our wrapper would send all the gradients after every micro-batch. But only the total matters. So
# we give it a flag, `syncing`, and the hooks do nothing while that is off. The last backward, with
# the flag on again, sends all that has added up in `.grad`.
#
# `with model.no_sync():` turns the flag off. `@contextmanager` makes that out of a function: the
# lines before `yield` run on the way into the `with` block, and those after it on the way out.
# `finally` makes sure of that even after an error.


# %% tags=["solution"]
class Accumulating(Buckets):
    """Send nothing until the last micro-batch."""

    syncing = True

    def on_gradient(self, weight):
        if self.syncing:
            super().on_gradient(weight)

    @contextmanager
    def no_sync(self):
        before, self.syncing = self.syncing, False
        try:
            yield
        finally:
            self.syncing = before


# %% [markdown]
# **Predict.** Each rank runs the same micro-batch three times. What are the gradients in the end,
# with `no_sync` around the first two and without it? The toy fits into one bucket. How many
# messages go out?
#
# <details><summary>Show the answer</summary>
#
# 6, 60 and 600 both ways, in one message and in three. Averaging again does no harm to what has
# been averaged already: that part is the same on both ranks, so it is its own mean.
#
# </details>


# %%
def three_micro_batches(wrapper, use_no_sync):
    model = wrapper(Toy())
    with model.no_sync() if use_no_sync else nullcontext():  # nullcontext does nothing
        model(**own_factors()).backward()
        model(**own_factors()).backward()
    model(**own_factors()).backward()
    return gradients_of(model)


for use_no_sync in (False, True):
    results = mt.simulate(three_micro_batches, Accumulating, use_no_sync)
    print(f"no_sync {use_no_sync!s:5}  gradients {results[0]}  messages {len(results.trace[3:])}")
results.trace[3:]

# %% [markdown]
# ## Step 5: three ways to go wrong in silence
#
# The wrapper now does its job on an ordinary model. But there are three cases in which it gives
# wrong numbers and no error. We look at each, and the finished class will deal with all three.
#
# ### Master weights
#
# In [notebook 5](05_master_weights.ipynb), the model's weights are *fp16*, floats of 16 bits. Those
# are too coarse to take a small update. So each weight has a copy in the usual 32 bits, or *fp32*,
# which is called its *master*. The class `MasterWeights` makes them. The optimizer steps the
# masters. Then `copy_to_model()` rounds them into the weights.
#
# **Predict.** We make the masters, wrap the model, and take a step. Do the ranks have equal
# weights?
#
# <details><summary>Show the answer</summary>
#
# No. The broadcast made the weights equal, but not the masters. The first `copy_to_model()` undoes
# it.
#
# </details>


# %%
def with_masters(wrap):
    toy = Toy()
    masters = MasterWeights(toy, torch.float16)
    model = wrap(toy, masters)
    model(**own_factors()).backward()
    torch.optim.SGD(masters.parameters(), lr=1).step()
    masters.copy_to_model()
    return [weight.item() for weight in toy.parameters()]


mt.simulate(with_masters, lambda toy, _masters: Accumulating(toy))

# %% [markdown]
# So the wrapper has to be given the masters, and broadcast them too. It also has to average *their*
# gradients, because those are what the optimizer reads. So the buckets hold the masters.
#
# The hooks cannot move to the masters, though. Forward does not use a master, so backward never
# reaches one. We keep each hook on its weight, and tell it which master to report, with
# `partial(self.on_gradient, master)`.
#
# How does a master get a gradient, then? `MasterWeights` hands it the weight's, in fp32, with the
# help of a hook of its own. That hook was registered before ours, so the master's `.grad` is ready
# when ours runs.
#
# ### A weight that gets no gradient
#
# What if the loss does not use `b`?


# %%
def without_b(wrapper):
    model, factors = wrapper(Toy()), own_factors()
    model(a=factors["a"], c=factors["c"]).backward()
    return gradients_of(model)


mt.simulate(without_b, Accumulating)

# %% [markdown]
# The bucket never filled, so nothing was sent. Each rank would step with its own gradients, and the
# copies would drift apart.
#
# We can notice this. After a complete backward, the last hook has emptied the set `finished`. So if
# anything is still in that set when backward ends, some gradient was never averaged.
#
# But how do we run code when backward ends? PyTorch has only a private way, which its own wrappers
# use too. `queue_callback(fn)` has `fn` called at the very end of the backward that is running. So
# it must be called *during* backward. For that we put a hook on the model's output. A hook that is
# given to a tensor's `register_hook` runs when backward reaches that tensor.


# %%
def at_the_output(_gradient):
    print("backward has reached the output")
    torch.autograd.Variable._execution_engine.queue_callback(lambda: print("backward is ending"))


def try_a_callback():
    model = Toy()
    model.a.register_post_accumulate_grad_hook(announce)
    output = model(a=1)
    output.register_hook(at_the_output)
    output.backward()


_ = mt.simulate(try_a_callback, world_size=1)

# %% [markdown]
# ### A weight that gets two
#
# Normally a weight's hook runs once in a backward, however often forward used the weight. There is
# one exception. A *checkpoint* saves memory by running a part of forward again during backward, as
# in [notebook 6](06_recomputation.ipynb). A *reentrant* checkpoint then runs a small backward of
# its own through that part. If a weight is used in two such checkpoints, each small backward
# finishes it, so its hook runs twice.
#
# Here `c` has a factor of 5 in one checkpoint and 100 in another. Its gradient should be 105.


# %%
def two_checkpoints(wrapper):
    model = wrapper(Toy(), bucket_bytes=4)
    loss = model(a=1, b=10)
    loss = checkpoint(lambda x: x + 5 * model.module.c, loss, use_reentrant=True)
    loss = checkpoint(lambda x: x + 100 * model.module.c, loss, use_reentrant=True)
    loss.backward()
    return gradients_of(model)


mt.simulate(two_checkpoints, Accumulating)

# %% [markdown]
# The bucket of `c` left with the 100. Then the 5 was added to `.grad`, and the mean that came back
# overwrote it. To notice this, we keep one more set, `sent`, of the parameters whose bucket has
# left. A gradient for one of those is an error.
#
# ## The wrapper, whole
#
# Here are the five steps in one class. With `Bucket` and `fill_buckets` it makes a *page*: a short
# file that holds one whole mechanism. This one is
# [`minitrain/simple/data_parallel.py`](../minitrain/simple/data_parallel.py). Read `on_gradient`
# first.
#
# Five details are new:
#
# - `masters or weights` is the list of masters if there are any, and otherwise the list of weights.
# - `MasterWeights` leaves a mark on each weight: it sets `grad_dtype`, the type that the gradient
#   must have, to `None`. So the wrapper can tell when you have forgotten to pass the masters.
# - A model may return several tensors, in tuples, lists or dicts. `tree_leaves` lists all that is
#   inside.
# - The loss might not come from the wrapper's output, and then no callback is queued. So `forward`
#   begins by checking that the last backward has left `finished` empty.
# - An operation can bring its own backward, as a `torch.autograd.Function`, and that may return
#   `None` as a gradient. The hook is still called, and we count that gradient as missing.


# %% tags=["solution"] same_as="minitrain/simple/data_parallel.py"
class DataParallel(nn.Module):
    """Keep the ranks' copies of `module` equal, starting from rank 0's.

    If the module has master weights, pass them as `masters`, since they too must start equal.
    """

    def __init__(
        self, module: nn.Module, masters: Iterable[Tensor] = (), bucket_bytes: int = 4_000_000
    ) -> None:
        super().__init__()
        self.module = module
        masters = list(masters)
        weights = [weight for weight in module.parameters() if weight.requires_grad]
        # `MasterWeights` sets `grad_dtype` to None, so that a half weight can have an fp32 `.grad`.
        if not masters and any(weight.grad_dtype is None for weight in weights):
            raise ValueError(
                "the module has master weights: pass their `parameters()` as `masters`"
            )
        for tensor in [*module.parameters(), *module.buffers(), *masters]:
            dist.broadcast(tensor.detach(), src=0)

        parameters = masters or weights
        self.buckets = fill_buckets(parameters, bucket_bytes)
        for weight, parameter in zip(weights, parameters, strict=True):
            weight.register_post_accumulate_grad_hook(partial(self.on_gradient, parameter))

        self.syncing = True
        self.finished: set[Tensor] = set()  # the parameters that this backward is done with
        self.sent: set[Tensor] = set()  # those of them whose bucket is on its way
        self.started = 0  # how many of the buckets are on their way

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        self.check_all_averaged()  # in case the last backward passed none of the hooks below
        result = self.module(*args, **kwargs)
        for output in tree_leaves(result):  # this looks inside tuples, lists and dicts
            if isinstance(output, Tensor) and output.requires_grad:
                output.register_hook(self.check_when_backward_ends)
        return result

    def check_when_backward_ends(self, _gradient: Tensor) -> None:
        torch.autograd.Variable._execution_engine.queue_callback(self.check_all_averaged)

    def check_all_averaged(self) -> None:
        """A gradient that still waits for others is this rank's own, and must not be applied."""
        if self.finished:
            raise RuntimeError(
                "backward left a parameter without a gradient: freeze it. "
                "Or a reentrant checkpoint gave one a second gradient: pass use_reentrant=False"
            )

    def on_gradient(self, parameter: Tensor, _weight: Tensor) -> None:
        """Backward calls this as each gradient is finished."""
        if not self.syncing or parameter.grad is None:  # a `Function` may return None for it
            return
        if parameter in self.sent:  # the mean that comes back would overwrite the new term
            raise RuntimeError(
                "a parameter got a second gradient after its first was sent, "
                "as it can under a reentrant checkpoint: pass use_reentrant=False"
            )
        self.finished.add(parameter)

        # Collectives are matched by their order alone, so a full bucket must wait for its turn.
        for bucket in self.buckets[self.started :]:
            if not self.finished.issuperset(bucket.parameters):
                return
            bucket.start_all_reduce()
            self.sent.update(bucket.parameters)
            self.started += 1

        # That was the last gradient, so there is no computing left to hide the transfers behind.
        for bucket in self.buckets:
            bucket.finish_all_reduce()
        self.finished, self.sent, self.started = set(), set(), 0

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """Accumulate gradients locally. The first backward outside this context reduces the sum."""
        before, self.syncing = self.syncing, False
        try:
            yield
        finally:
            self.syncing = before


# %% [markdown]
# It gets the trials that the earlier steps failed. Two come out right, and two are refused with an
# error.

# %%
print("another order:", mt.simulate(another_order, DataParallel))
equal = mt.simulate(with_masters, lambda toy, masters: DataParallel(toy, masters.parameters()))
print("with masters: ", equal)
for trial in (without_b, two_checkpoints):
    try:
        mt.simulate(trial, DataParallel)
    except mt.RankError as error:
        print(f"\n{trial.__name__}: {error.original}")  # the exception that the rank raised

# %% [markdown]
# `mt.check` runs the course's tests on a class from a cell. They come in five groups, the *graded
# stages*, and the number after each is its points.

# %%
report = mt.check(DataParallel)

assert report.score == report.max_score, "the book's DataParallel should pass every stage"

# %% [markdown]
# ## A real model
#
# We promised that the ranks train exactly the model that one process would. Let us hold them to it,
# with a small GPT that reads Python's standard library. From chapter 1 we use:
#
# - `training_batch`, which picks a step's sequences from the text. All ranks pick the same batch,
#   and each keeps its own part. `split(n)` cuts a batch into parts of `n` sequences.
# - `loss_share(model, micro_batch, n)`, which adds up the losses of the tokens and divides by `n`.
#   We pass `own.tokens`, the number of tokens in this rank's part. So a rank's shares add up to its
#   mean loss.
# - `mt.AdamW`, the optimizer.
#
# A batch has two micro-batches. One rank runs them one after the other, and two ranks run one each.
#
# **Predict.** After ten steps, how far apart are the weights of those two runs?
#
# <details><summary>Show the answer</summary>
#
# Not a single bit differs. Both runs add the same two gradients. The single rank halves them first,
# since it divides by twice as many tokens. The two ranks halve the sum. That comes to the same,
# because halving a float rounds nothing.
#
# </details>

# %%
BATCH_SIZE, MICRO_BATCH, STEPS = 8, 4, 10
tokens = encode(standard_library())


def train(wrapper, config):
    """Return the weights, and this rank's time and traffic for a step."""
    rank, world_size = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(rank)
    model = wrapper(mt.GPT(config))
    optimizer = mt.AdamW(model.parameters())

    def take_step(step):
        started = time.perf_counter()
        batch = training_batch(tokens, BATCH_SIZE, config.context, seed=0, step=step)
        own = batch.split(BATCH_SIZE // world_size)[rank]
        for micro_batch in own.split(MICRO_BATCH):
            loss_share(model, micro_batch, own.tokens).backward()
        optimizer.step()
        optimizer.zero_grad()
        return time.perf_counter() - started

    seconds = statistics.median(take_step(step) for step in range(1, STEPS))
    with mt.measure_traffic() as traffic:  # the meter is slow, so this last step is not timed
        take_step(STEPS)
    return torch.cat([p.detach().flatten() for p in model.parameters()]), seconds, traffic


tiny = mt.GPTConfig(layers=2, width=32, context=16)
[(alone, _, _)] = mt.simulate(train, DataParallel, tiny, world_size=1)
for rank, (weights, _, _) in enumerate(mt.simulate(train, DataParallel, tiny)):
    print(f"rank {rank}: {(weights != alone).sum()} of {len(weights):,} weights differ")
    assert weights.equal(alone), "with one micro-batch each, two ranks should keep every bit"

# %% [markdown]
# ### How large should a bucket be?
#
# Simulated ranks take turns, so their times mean nothing. For timing we need real ones.
# `mt.launch(fn, nproc=2)` is used like `mt.simulate`, but starts two processes, which takes some
# seconds.
#
# **Predict.** A bucket of one byte holds one parameter, and one of 100 MB holds our whole six-block
# GPT. Which sends more bytes? Which is slower?
#
# <details><summary>Show the answer</summary>
#
# The bytes are the same. The tiny buckets are usually slower, since they pay the fixed cost 76
# times. Your times will be noisy.
#
# </details>

# %%
BUCKET_SIZES, ROUNDS = [1, 10**5, 10**6, 4 * 10**6, 10**8], 7


def try_sizes():
    models = {size: DataParallel(mt.GPT(CONFIG), bucket_bytes=size) for size in BUCKET_SIZES}
    seconds, rows = {size: [] for size in BUCKET_SIZES}, []
    for size in BUCKET_SIZES * ROUNDS:  # taking turns spreads the noise evenly
        models[size].zero_grad()
        started = time.perf_counter()
        backward_on_random_tokens(models[size], (4, CONFIG.context))
        seconds[size].append(time.perf_counter() - started)
    for size, model in models.items():
        with mt.measure_traffic() as traffic:
            backward_on_random_tokens(model)
        rows.append((size, traffic.calls.total(), traffic.sent, statistics.median(seconds[size])))
    return rows


rows = mt.launch(try_sizes, nproc=2)[0]
for size, count, sent, seconds in rows:
    print(f"{size:11,} bytes: {count:3} messages, {sent / 1e6:.1f} MB, {1000 * seconds:.0f} ms")

assert len({sent for _, _, sent, _ in rows}) == 1, "all sizes of bucket should send the same bytes"

# %% [markdown]
# So why not a single bucket? Because it cannot leave until backward is over. Between two processes
# on one laptop that hardly matters, since sending is just copying. It matters on a network, so we
# pretend to have one: `slow_link` holds transfers back to so many gigabits per second.
#
# `mt.record_timeline` notes when a rank computes, sends and waits. These two tools see only the
# messages that minitrain's own classes send. So this one cell uses `mt.DataParallel`, minitrain's
# version of our class.

# %% figure="overlap" alt="Two timelines. With one bucket the rank waits for a long transfer after backward, and with small buckets the transfers run beneath backward."
GIGABITS = 1


def record(bucket_bytes):
    gpt = mt.GPT(CONFIG)
    model = mt.DataParallel(gpt, bucket_bytes=bucket_bytes)
    backward_on_random_tokens(model, (4, CONFIG.context))  # the first pass is always slow
    model.zero_grad()
    dist.barrier()  # a collective that only waits, so that the ranks set out together
    with slow_link(GIGABITS), mt.record_timeline(*gpt.blocks) as timeline:
        backward_on_random_tokens(model, (4, CONFIG.context))
    return timeline


timelines = mt.launch(lambda: {size: record(size) for size in (10**8, 10**6)}, nproc=2)[0]
_, panels = plt.subplots(2, 1, figsize=(9, 3), sharex=True)
for axes, (size, timeline) in zip(panels, timelines.items(), strict=True):
    plot_timelines(axes, [timeline], legend=False)
    axes.set_title(f"buckets of {size / 1e6:.0f} MB")
    axes.label_outer()
plt.gcf().legend(handles=activity_patches(), loc="outside right center")
plt.show()

for size, timeline in timelines.items():
    first_transfer = min(s.start for s in timeline.spans if s.lane == "communication")
    last_block = min(s.start for s in timeline.spans if s.name == "backward Block 0")
    assert (first_transfer < last_block) == (size == 10**6), (
        "only the small buckets should leave before backward reaches the first block, which "
        "takes a model of several blocks and under 100 MB"
    )

# %% [markdown]
# With one bucket, all the traffic comes at the end, while the rank waits. With small ones, much of
# it is hidden beneath backward. This is called *overlap*. Our default of 4 MB lies between the two
# extremes.
#
# ## Your turn: the whole class
#
# Now write the wrapper yourself, without scrolling up. Use only torch and the standard library.
# Give any helpers names of their own, such as `MyBucket`, so that they do not replace the book's.
# The five graded stages ask for this:
#
# 1. **An equal start.** It is an `nn.Module` that keeps the model as `self.module`, and passes on
#    calls with all their arguments and keywords. Those and the result need not be tensors. Wrapping
#    gives every rank all the parameters and buffers of rank 0, frozen parameters included.
# 2. **The mean gradient.** When backward returns, each `.grad` is the mean over the ranks, for any
#    world size. A second backward adds to it. Frozen parameters are left alone. A parameter may be
#    shared by two layers, and `parameters()` then lists it once. There may be several forward
#    passes before a backward, some under `torch.no_grad()`, and two wrapped models in one loss.
#    An inf or a NaN on any rank makes the mean not finite on all.
# 3. **Buckets.** Gradients travel in buckets of about `bucket_bytes`, with one collective for each.
#    They start while backward is still going on. Ranks may finish their gradients in different
#    orders.
# 4. **Accumulation, and masters.** Inside `with model.no_sync():` backward sends nothing, and the
#    next one outside it averages the total. The context ends even after an error. `masters` may be
#    a generator. It has one master for each trainable weight, in the same order. If there are
#    masters, broadcast them too, and average their `.grad`. The weight's own may be `None`.
# 5. **A whole training run.** The tests draw a model, train it on one to four ranks, and evaluate
#    it. Each step's gradients are the mean that one process finds, up to rounding, and have the
#    same bits on all ranks. So assume as little as you can:
#    - The parameters may be in fp32, fp64 or bf16, or have masters. Buffers may be integers.
#    - Arguments and results may be nested in tuples, lists and dicts.
#    - `zero_grad` may set the gradients to `None`, or to zeros.
#    - A step that overflows is skipped, and must leave no trace in the next.
#    - `torch.empty` and its like are full of NaN, as memory that nobody has written can be.
#
# In the tests, every trainable parameter gets exactly one gradient in each backward. So the errors
# of step 5 are up to you.
#
# Run the cell as often as you like, and take the graded stages one at a time. It shows the first
# failure, with the ranks' last calls. `print` and `breakpoint()` work inside your methods.
#
# If you prefer a file, name the class `DataParallel` there, and run
# `minitrain course check FILE.py` in a terminal.


# %%
class MyDataParallel(nn.Module):
    def __init__(self, module, masters=(), bucket_bytes=4_000_000):
        super().__init__()
        raise NotImplementedError

    def forward(self, *args, **kwargs):
        raise NotImplementedError

    @contextmanager
    def no_sync(self):
        raise NotImplementedError


my_report = mt.check(DataParallel=MyDataParallel)

# %% [markdown]
# ### Beside PyTorch's
#
# Last, we train the six-block GPT on two real ranks, with your wrapper and with PyTorch's
# `DistributedDataParallel`. Until yours passes, the book's takes its place.

# %%
has_passed = my_report.score == my_report.max_score
whose, Wrapper = ("yours", MyDataParallel) if has_passed else ("the book's", DataParallel)
with mt.Ranks(2) as pair:  # like mt.launch, but the processes stay for several runs
    runs = {
        whose: pair.run(train, Wrapper, CONFIG)[0],
        "PyTorch's": pair.run(train, DistributedDataParallel, CONFIG)[0],
    }

for name, (_, seconds, traffic) in runs.items():
    sent = f"{traffic.sent / 1e6:.1f} MB in {traffic.calls.total()} messages"
    print(f"{name:11} {1000 * seconds:4.0f} ms per step, {sent}")
same = torch.equal(*(weights for weights, _, _ in runs.values()))
print("the same weights, to the last bit:", same)

assert same, "both wrappers take the mean of two gradients, so they should train to the same bits"

# %% [markdown]
# The ranks now share the work. But each still holds the whole model, all of its gradients and all
# of the optimizer's state. [Notebook 8](08_zero_1_and_2.ipynb) shares those out too, by stopping an
# all-reduce half-way.
