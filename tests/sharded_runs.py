"""A whole training run with a ZeRO page, beside the same run in one process of stock PyTorch."""

import math
from contextlib import contextmanager
from dataclasses import dataclass, fields
from functools import partial
from typing import NamedTuple

import torch
import torch.distributed as dist
from capstones import STEPS, assert_same_in_fp32
from hypothesis import strategies as st
from references import plain, stock_checkpoint
from support import assert_close
from torch import nn

from minitrain.optim import decay_groups

LOSS_SCALE = 64.0
PLACES = ["inside each unit", "around each unit", "around all units"]  # for a checkpoint


class Overflow(NamedTuple):
    """At `step`, one element of the gradient is `value` on some `ranks`."""

    step: int
    ranks: tuple
    value: float


@dataclass(frozen=True, repr=False)
class Run:
    """The defaults are the plainest run. A failure shows only what differs from them."""

    stage: int
    world_size: int
    width: int = 2
    has_units: bool = True
    tied: str | None = None
    frozen: str | None = None  # the weights whose names start with this do not train
    unused: str | None = None  # how often forward leaves out some weights, and a whole unit
    reused: bool = False  # whether the first block runs again at the end
    arguments: str = "one tensor"  # of the model, and of each block
    result: str = "one tensor"
    recompute: str | None = None
    compute_dtype: torch.dtype | None = None
    micro_batches: int = 1
    max_norm: float = 100.0
    overflow: Overflow | None = None

    def __repr__(self):
        unusual = [f.name for f in fields(self) if getattr(self, f.name) != f.default]
        return f"Run({', '.join(f'{name}={getattr(self, name)!r}' for name in unusual)})"

    def _repr_pretty_(self, printer, _cycle):
        printer.text(repr(self))  # or Hypothesis would list every field


@st.composite
def runs(draw, stages):
    def one_of(*choices):
        return draw(st.sampled_from(choices))

    world_size = draw(st.integers(1, 4))
    ranks = st.sets(st.integers(0, world_size - 1), min_size=1).map(sorted).map(tuple)
    values = st.sampled_from([math.inf, -math.inf, math.nan])
    return Run(
        stage=one_of(*stages),
        world_size=world_size,
        width=one_of(2, 1, 3, 5, 7),
        has_units=one_of(True, False),
        tied=one_of(None, "in one unit", "in two units", "in a unit and outside"),
        frozen=one_of(None, "blocks.0", "blocks.1.linear.weight", "blocks", "head"),
        unused=one_of(None, "always", "sometimes"),
        reused=one_of(False, True),
        arguments=one_of("one tensor", "several", "keywords", "nested"),
        result=one_of("one tensor", "a named tuple", "nested"),
        recompute=one_of(None, *PLACES),
        compute_dtype=one_of(None, torch.float16, torch.bfloat16),
        micro_batches=one_of(1, 2),
        max_norm=one_of(100.0, 0.25),
        overflow=draw(st.none() | st.builds(Overflow, st.integers(1, STEPS), ranks, values)),
    )


class Pair(NamedTuple):
    aside: torch.Tensor  # the loss does not use it, so a hook on it is never called
    output: torch.Tensor


def call_as_in(run, fn, x):
    """Call `fn` with the run's kind of arguments, and find the output in its kind of result."""
    order = torch.arange(run.width).flip(0)
    if run.arguments == "one tensor":
        result = fn(x)
    elif run.arguments == "several":
        result = fn(x, order, 0.5)
    elif run.arguments == "keywords":
        result = fn(x=x, order=order, factor=0.5)
    else:
        result = fn({"tensors": [x, order], "factor": 0.5})

    if run.result == "one tensor":
        return result
    return result.output if run.result == "a named tuple" else result["tensors"][0][0]


def input_from(x, order, factor):
    """Make one tensor of any kind of arguments, so that each of them matters."""
    if isinstance(x, dict):
        (x, order), factor = x["tensors"], x["factor"]
    return x if order is None else factor * x.index_select(1, order)


def result_for(run, output, aside):
    if run.result == "one tensor":
        return output
    if run.result == "a named tuple":
        return Pair(aside, output)
    return {"loss": None, "tensors": [(output,), aside.detach(), aside], "width": run.width}


class Shift(nn.Module):
    """Like a position embedding, it takes no tensor, and returns a view of its weight."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.rand(7))

    def forward(self, width):
        return self.weight[:width]


class UntidyBlock(nn.Module):
    def __init__(self, run):
        super().__init__()
        self.run, self.uses_all = run, True
        self.linear = nn.Linear(run.width, run.width, bias=False)
        self.bias = nn.Parameter(torch.rand(run.width))
        self.gain = nn.Parameter(torch.rand(run.width) + 0.5)

    def forward(self, x, order=None, factor=None):
        x = input_from(x, order, factor)
        hidden = (self.linear(x) + self.bias).tanh()
        return result_for(self.run, x + (self.gain * hidden if self.uses_all else hidden), hidden)


class Untidy(nn.Module):
    """A model with all that a run asks for.

    Only vectors go unused. They do not decay, so a gradient of zeros does the same as none.
    """

    def __init__(self, run, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.run, self.uses_all, self.call = run, True, plain
        self.shift, self.squash = Shift(), nn.Tanh()
        self.blocks = nn.ModuleList(UntidyBlock(run) for _ in range(2))
        self.head = nn.Linear(run.width, run.width, bias=False)
        self.level = nn.Parameter(torch.rand(()))
        self.register_buffer("count", torch.randint(1000, ()))
        self.register_buffer("offset", torch.rand(()), persistent=False)

        first, second = self.blocks
        if run.tied == "in one unit":
            first.gain = first.bias
        elif run.tied == "in two units":
            second.linear.weight = first.linear.weight
        elif run.tied == "in a unit and outside":
            self.head.weight = first.linear.weight
        for name, weight in self.named_parameters(remove_duplicate=False):
            if run.frozen and name.startswith(run.frozen):
                weight.requires_grad_(False)

    def forward(self, x, order=None, factor=None):
        x = input_from(x, order, factor)
        if self.uses_all:
            x = x + self.shift(self.run.width)
        for block in [*self.blocks, self.blocks[0]] if self.run.reused else self.blocks:
            x = call_as_in(self.run, partial(self.call, block), x)
        outputs = self.head(self.squash(x)).flatten() - self.offset
        # `level` is an output by itself, so that its gradient alone can be made to overflow.
        return result_for(self.run, torch.cat([outputs, self.level.view(1)]), x)

    def units(self):
        return iter([self.shift, *self.blocks, self.squash] if self.run.has_units else [])

    def batch(self, *indices):
        generator = torch.Generator().manual_seed(hash(indices) % 2**31)
        return torch.randn(2, self.run.width, generator=generator)

    def backward(self, forward, step, index, rank, dtype):
        """Send a micro-batch of `dtype` through `forward` and back, and return its loss."""
        run = self.run
        for module in [self, *self.blocks]:
            module.uses_all = not run.unused or (run.unused == "sometimes" and (step + index) % 2)
        outputs = call_as_in(run, forward, self.batch(step, index, rank).to(dtype)).float()
        loss = outputs.square().mean()
        scaled = LOSS_SCALE * loss
        if run.overflow and index == 0 and step == run.overflow.step and rank in run.overflow.ranks:
            scaled = scaled + run.overflow.value * outputs[-1]
        scaled.backward()
        return loss.item()

    @torch.no_grad()
    def evaluate(self):
        return call_as_in(self.run, self, self.batch(0).to(self.run.compute_dtype))


def add_checkpoints(model, where):
    # Without stopping early, the second run goes through all of a unit's hooks.
    checkpoint = partial(stock_checkpoint, early_stop=False)
    if where == "inside each unit":
        for block in model.blocks:
            block.forward = partial(checkpoint, block.forward)
    elif where == "around each unit":
        model.call = checkpoint
    elif where == "around all units":
        model.forward = partial(checkpoint, model.forward)


@contextmanager
def empty_tensors_full_of_nan():
    """Memory from `torch.empty` often happens to hold zeros, which hides a read of it."""
    before = torch.get_deterministic_debug_mode()
    torch.set_deterministic_debug_mode("warn")  # this turns on `fill_uninitialized_memory`
    try:
        yield
    finally:
        torch.set_deterministic_debug_mode(before)


def on_ranks_with_nan(on_ranks, world_size, fn):
    """Simulated ranks share this process's setting, so it is also made here, around them all."""

    def run():
        with empty_tensors_full_of_nan():
            return fn()

    with empty_tensors_full_of_nan():
        return on_ranks(world_size, run)


def optimizer_for(parameters):
    """Unlike Adam, SGD shows a gradient that is wrong by a constant factor."""
    return torch.optim.SGD(decay_groups(parameters), lr=0.1, weight_decay=0.5)


def norm_over_ranks(shards):
    squares = sum((x.grad.square().sum() for x in shards if x.grad is not None), torch.zeros(()))
    dist.all_reduce(squares)
    return squares.sqrt().item()


def multiply_gradients(parameters, factor):
    for parameter in parameters:
        if parameter.grad is not None:
            parameter.grad *= factor


class Step(NamedTuple):
    losses: list  # of the micro-batches
    norm: float | None  # of the gradient, or None if that was not finite


def train_on_a_rank(page, run):
    """Follow the train.py of chapter 8 or 9. Return the steps, the state and an evaluation."""
    rank = dist.get_rank()
    model = Untidy(run, seed=rank)
    add_checkpoints(model, run.recompute)
    if run.stage == 3:
        zero = page.Zero3(model, model.units(), compute_dtype=run.compute_dtype)
        forward, dtype = zero, torch.float32  # the wrapper casts its arguments
    else:
        zero = page.Zero2(model, model.units(), compute_dtype=run.compute_dtype, stage=run.stage)
        forward, dtype = model, run.compute_dtype
    shards = list(zero.parameters())
    optimizer = optimizer_for(shards)

    steps = []
    for step in range(1, STEPS + 1):
        losses = [model.backward(forward, step, i, rank, dtype) for i in range(run.micro_batches)]
        if run.stage < 3:
            zero.reduce_scatter()
        multiply_gradients(shards, 1 / LOSS_SCALE)
        if not math.isfinite(norm := norm_over_ranks(shards)):
            norm = None
        elif run.stage == 3:  # that page has no clipping of its own
            multiply_gradients(shards, min(1, run.max_norm / (norm + 1e-6)))
            optimizer.step()
        else:
            norm = float(page.clip_grad_norm_(shards, run.max_norm))
            optimizer.step()
            zero.all_gather()
        optimizer.zero_grad()
        steps.append(Step(losses, norm))
    state = zero.full_state_dict() if run.stage == 3 else model.state_dict()
    return steps, dict(state), model.evaluate()


def train_alone(run):
    """Return what `train_on_a_rank` should on each rank, from one process with all the batches."""
    masters, model = Untidy(run, seed=0), Untidy(run, seed=0)
    pairs = list(zip(masters.parameters(), model.parameters(), strict=True))
    optimizer = optimizer_for(masters.parameters())

    def round_masters():
        for master, weight in pairs:
            weight.data = master.data.to(run.compute_dtype, copy=True)

    def backward(step, index, rank):
        loss = model.backward(model, step, index, rank, run.compute_dtype)
        for master, weight in pairs:
            if weight.grad is not None:
                share = weight.grad.float() / (LOSS_SCALE * run.world_size)
                master.grad = share if master.grad is None else master.grad + share
        model.zero_grad()
        return loss

    steps_by_rank = [[] for _ in range(run.world_size)]
    round_masters()
    for step in range(1, STEPS + 1):
        indices = range(run.micro_batches)
        losses = [[backward(step, i, rank) for i in indices] for rank in range(run.world_size)]
        norm = nn.utils.clip_grad_norm_(masters.parameters(), run.max_norm).item()
        if math.isfinite(norm):
            optimizer.step()
            round_masters()
        optimizer.zero_grad()
        for steps, own in zip(steps_by_rank, losses, strict=True):
            steps.append(Step(own, norm if math.isfinite(norm) else None))
    state = dict((masters if run.stage == 3 else model).state_dict())
    return [(steps, state, model.evaluate()) for steps in steps_by_rank]


def comparison_for(dtype):
    """Right designs differ in which of a gradient's terms they add up in half precision.

    That is one rounding, of half an `eps`, in each step, and one more wherever it tips a master to
    the next half value. So three steps make three `eps`, on values near 1, and a square doubles it.
    """
    if dtype is None:
        return assert_same_in_fp32
    tolerance = 2 * STEPS * torch.finfo(dtype).eps
    return partial(assert_close, rtol=tolerance, atol=tolerance)


def assert_trains_like_one_process(on_ranks, page, run):
    assert_agree = comparison_for(run.compute_dtype)
    results = on_ranks_with_nan(on_ranks, run.world_size, lambda: train_on_a_rank(page, run))
    for rank, (ours, stock) in enumerate(zip(results, train_alone(run), strict=True)):
        (our_steps, our_state, our_outputs), (steps, state, outputs) = ours, stock
        for number, (our_step, step) in enumerate(zip(our_steps, steps, strict=True), start=1):
            what = f"rank {rank}'s losses in step {number}, and one process's on those batches"
            assert_agree(our_step.losses, step.losses, what=what)
            what = (
                f"the norm of all shards' gradients in step {number}, and one process's "
                "(None stands for an inf or a NaN among them, which skips the step)"
            )
            assert_agree(our_step.norm, step.norm, what=what)
        what = f"rank {rank}'s state dict at the end, and one process's"
        assert_agree(our_state, state, what=what)
        what = f"the outputs of the model itself on rank {rank} at the end, and one process's"
        assert_agree(our_outputs, outputs, what=what)


def weights_of_each_kind():
    """Return a model of ones, with a matrix, a vector, a stack of matrices and a single number."""
    shapes = {"matrix": (2, 3), "vector": (3,), "stack": (2, 1, 2), "number": ()}
    return nn.ParameterDict({name: torch.ones(shape) for name, shape in shapes.items()})


def halve_what_decays(shards):
    for shard in decay_groups(shards)[0]["params"]:
        shard.data /= 2


def assert_only_matrices_were_halved(state):
    means = {name: weight.mean().item() for name, weight in state.items()}
    what = "weights of 1, after halving the shards whose dim() is 2 or more"
    assert means == {"matrix": 0.5, "vector": 1, "stack": 0.5, "number": 1}, what
