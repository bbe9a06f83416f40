"""What the capstones' tests share. They use only the names in a stage's statement."""

import ast
import gc
import math
import sys
import time
from contextlib import contextmanager
from functools import wraps
from pathlib import Path
from types import SimpleNamespace

import torch
import torch.distributed as dist
from from_scratch import assert_from_scratch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import assert_close
from torch import nn

import minitrain as mt

STEPS = 3
DEEP = {"depth": 24, "width": 64}  # one block is a small part of it, and padding does not count
BLOCK_BYTES = 4 * (64 * 64 + 64)
MODEL_BYTES = 24 * BLOCK_BYTES
SECONDS_TO_SHRINK = 8
NOT_FINITE = [math.inf, -math.inf, math.nan]

# For each step of a run, the ranks that meet a number that is not finite, and which number.
faults_by_step = st.lists(
    st.just({}) | st.dictionaries(st.integers(0, 3), st.sampled_from(NOT_FINITE)),
    min_size=3,
    max_size=4,
)


def foreign_imports(source):
    """List what is imported from outside torch and the standard library."""
    names = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            names.append("." * node.level + (node.module or ""))
    return [x for x in names if x.partition(".")[0] not in {"torch", *sys.stdlib_module_names}]


def assert_own_work(page, work):
    source = Path(page.__file__).read_bytes() if page.__file__ else ""  # a cell has no file
    if foreign := foreign_imports(source):
        raise AssertionError(f"your page imports {foreign[0]}: use torch and the standard library")
    assert_from_scratch(work, "minitrain.parallel", "minitrain.precision", "minitrain.activations")


def given_runs(examples, **strategies):
    """Like Hypothesis's `given`, for a test of a whole training run, which is slow.

    After a failure, Hypothesis tries hundreds of smaller cases. If each of them deadlocks, the task
    is out of time before any is shown. So once that search has had its seconds, it tries no more.
    """

    def decorate(test):
        failures, deadline = {}, float("inf")

        @wraps(test)
        def run(*args, **drawn):
            nonlocal deadline
            case, started = repr([drawn[name] for name in strategies]), time.monotonic()
            if started > deadline:
                if case in failures:
                    raise failures[case]
                return
            try:
                test(*args, **drawn)
            except Exception as error:
                failures[case], deadline = error, min(deadline, started + SECONDS_TO_SHRINK)
                raise

        return settings(max_examples=examples)(given(**strategies)(run))

    return decorate


class Block(nn.Module):
    def __init__(self, width, dropout):
        super().__init__()
        self.linear, self.dropout = nn.Linear(width, width), nn.Dropout(dropout)

    def forward(self, x):
        return x + self.dropout(self.linear(x).tanh())


class Stack(nn.Module):
    """Some blocks, and one weight and one buffer that are in none of them. It returns a loss."""

    def __init__(self, depth=3, width=5, seed=0, dropout=0.0, tied=False):
        super().__init__()
        torch.manual_seed(seed)
        self.width = width
        self.gain = nn.Parameter(torch.rand(width) + 0.5)
        self.register_buffer("offset", torch.rand(()))
        self.blocks = nn.ModuleList(Block(width, dropout) for _ in range(depth))
        if tied:
            self.blocks[-1].linear.weight = self.blocks[0].linear.weight

    def forward(self, x):
        x = x.to(self.gain.dtype)
        for block in self.blocks:
            x = self.call(block, x)
        return ((self.gain * x).float() - self.offset).square().mean()

    def call(self, block, x):
        return block(x)

    def batch(self, *indices, rows=2):
        """Return the input that belongs to some step, rank or micro-batch."""
        generator = torch.Generator().manual_seed(hash(indices) % 2**31)
        return torch.randn(rows, self.width, generator=generator)


class Scale(nn.Module):
    """Four weights of 1. Their gradient is the input."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(4))

    def forward(self, x):
        return (self.weight * x.to(self.weight.dtype)).float().sum()


def sgd(parameters):
    """Unlike Adam, it shows a gradient that is wrong by a constant factor."""
    return torch.optim.SGD(parameters, lr=0.05, momentum=0.5)


def train(stack, model, parameters, micro_batches=1, before_step=tuple, after_step=tuple):
    """Train `model`, which is or wraps `stack`, each rank on its own batches."""
    optimizer = sgd(parameters)
    for step in range(STEPS):
        for index in range(micro_batches):
            model(stack.batch(step, index, dist.get_rank())).backward()
        before_step()
        optimizer.step()
        optimizer.zero_grad()
        after_step()


def trained_alone(world_size, micro_batches=1, **shape):
    """Return what one process of plain PyTorch learns from the batches of all the ranks."""
    stack = Stack(**shape)
    optimizer = sgd(stack.parameters())
    for step in range(STEPS):
        for index in range(micro_batches):
            for rank in range(world_size):
                (stack(stack.batch(step, index, rank)) / world_size).backward()
        optimizer.step()
        optimizer.zero_grad()
    return dict(stack.state_dict())


def assert_same_in_fp32(ours, stock, *, what=""):
    """Allow for sums in another order: a few hundred roundings of 6e-8, on values near 1."""
    assert_close(ours, stock, rtol=2e-5, atol=2e-5, what=what)


@contextmanager
def memory_by_phase():
    """Count all tensors made in the block. `end(name)` ends a phase, and notes its bytes.

    Afterwards `peak[name]` has the most that was alive during it, and `left[name]` what it left.
    """
    names = []

    def end(name):
        names.append(name)
        torch.empty(0).sgn_()  # an operation that no model uses, to find the place by

    phases = SimpleNamespace(end=end, peak={}, left={})
    gc.disable()  # memory that only the garbage collector frees comes back too late
    try:
        with mt.measure_memory() as memory:
            yield phases
    finally:
        gc.enable()
    peak, upcoming = 0, iter(names)
    for moment in memory.timeline:
        peak = max(peak, moment.total)
        if moment.operation.startswith("sgn_"):
            name = next(upcoming)
            phases.peak[name], phases.left[name], peak = peak, moment.total, 0
    del phases.end


def assert_at_most(measured, allowed, when, why):
    if measured > allowed:
        raise AssertionError(
            f"{when}: yours has {measured:,} bytes of tensors alive\n"
            f"allowed: {round(allowed):,}, for {why}"
        )
