"""Strategies, toy models and comparisons that several chapters' tests share."""

import gc
import itertools
import os
import runpy
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace

import fused_sums  # noqa: F401 (for its effect, on every rank too)
import pytest
import torch
from differences import other_bits, side_by_side
from hypothesis import strategies as st
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import minitrain as mt
from minitrain.data import Batch
from minitrain.parallel.pool import CAN_LEND

ROOT = Path(__file__).parents[1]
PATIENCE = float(os.environ.get("MINITRAIN_PATIENCE", 60))  # seconds, for a message between ranks

# Without the pool, a rank holds less between transfers than the formulas and the planner allow.
needs_the_pool = pytest.mark.skipif(not CAN_LEND, reason="torch 2.11 cannot reuse buffers")

seeds = st.integers(0, 2**31)
small_numbers = st.integers(-9, 9).map(float)  # for examples that can be followed by hand
half_dtypes = st.sampled_from([torch.float16, torch.bfloat16])
dtypes = st.sampled_from([torch.float32, torch.float16, torch.bfloat16])


@st.composite
def gpt_configs(draw, dropout=(0.0,)):
    heads = draw(st.integers(1, 3))
    return mt.GPTConfig(
        vocab_size=draw(st.integers(2, 40)),
        context=draw(st.integers(1, 12)),
        layers=draw(st.integers(1, 3)),
        heads=heads,
        width=heads * draw(st.integers(2, 7)),
        dropout=draw(st.sampled_from(dropout)),
        fused_attention=draw(st.booleans()),
    )


def chapter_script(chapter, name):
    """Run a script in a chapter's folder, and return what it defines."""
    return SimpleNamespace(**runpy.run_path(str(ROOT / "chapters" / chapter / f"{name}.py")))


def random_tokens(config, sequences=2):
    return torch.randint(config.vocab_size, (sequences, config.context))


def random_batch(config, sequences):
    return Batch(random_tokens(config, sequences), random_tokens(config, sequences))


def gradients(model):
    return {name: parameter.grad for name, parameter in model.named_parameters()}


def one_weight():
    weight = nn.Parameter(torch.ones(()))
    return weight, torch.optim.SGD([weight], lr=1.0)


def ones_layer(count=1):
    layer = nn.Linear(count, 1, bias=False)
    nn.init.ones_(layer.weight)
    return layer


def add_gradient_of_another_rank(monkeypatch, module, value):
    """Have the `sum_over_gradients` of a module see one gradient more than it is given."""
    elsewhere, add_up = nn.Parameter(torch.ones(1)), module.sum_over_gradients
    elsewhere.grad = torch.tensor([value])

    def sum_over_gradients(parameters, measure):
        return add_up([*parameters, elsewhere], measure)

    monkeypatch.setattr(module, "sum_over_gradients", sum_over_gradients)


class Spy(TorchDispatchMode):
    """Notes the operations that reach the kernels."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.calls.append((op.__name__, args))
        return op(*args, **(kwargs or {}))

    def types_in(self, word):
        return {args[0].dtype for name, args in self.calls if word in name}


def new_group(ranks):
    """A group has its own timeout, and torch's would let a deadlock last for half an hour."""
    return torch.distributed.new_group(ranks, timedelta(seconds=PATIENCE))


def profiler_peak(work):
    """Add up the allocator's own events."""
    gc.collect()  # or the garbage of an earlier measurement would count as freed in this one
    # `torch.profiler` would also build a tree of all operations, which takes longer than the work.
    with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profile:
        work()
    events = [e for e in profile.kineto_results.events() if e.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return max(itertools.accumulate((event.nbytes() for event in events), initial=0))


def assert_close(ours, stock, rtol, atol=0, equal_nan=False, *, what=""):
    """`torch.testing.assert_close`, with the first difference shown side by side.

    `what` names the two sides for a student, as in "the weights after a step, and PyTorch's".
    """
    tolerance = {"rtol": rtol, "atol": atol, "equal_nan": equal_nan}
    try:
        torch.testing.assert_close(ours, stock, **tolerance)
    except (AssertionError, TypeError):
        raise AssertionError(f"{what}\n{side_by_side(ours, stock, tolerance)}") from None


def assert_same_bits(ours, stock, equal_nan=False, *, what=""):
    """Compare tensors, or lists or dicts of them, bit for bit. So -0.0 is not 0.0."""
    assert_close(ours, stock, rtol=0, equal_nan=equal_nan, what=what)
    if difference := other_bits(ours, stock):
        raise AssertionError(f"{what}\n{difference}")


def assert_same_in_float64(ours, stock, *, what=""):
    """Compare float64 results of one formula, summed in different orders.

    A float64 operation errs by 1e-16, and these tests chain fewer than a million on values near 1.
    A wrong formula errs by far more than the resulting 1e-10.
    """
    assert_close(ours, stock, rtol=1e-10, atol=1e-10, what=what)


@dataclass(frozen=True)
class Quirks:
    """The ways in which an `Awkward` model differs from a plain stack of three layers."""

    seed: int = 0
    width: int = 3
    tied: bool = False  # the first and last blocks share a weight
    frozen: str = "nothing"  # the parameters whose names start with this do not train
    reused: bool = False  # the first block runs again at the end


quirks = st.builds(
    Quirks,
    seed=seeds,
    width=st.integers(1, 9),
    tied=st.booleans(),
    frozen=st.sampled_from(["nothing", "blocks.1", "blocks.0.linear.bias", "gain"]),
    reused=st.booleans(),
)


class AwkwardBlock(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.linear = nn.Linear(width, width)
        self.unused = nn.Parameter(torch.ones(2))

    def forward(self, x):
        return x + self.linear(x).tanh()


class Awkward(nn.Module):
    """A toy model with the kinds of parameter that wrappers get wrong. It returns a loss."""

    def __init__(self, quirks):
        super().__init__()
        torch.manual_seed(quirks.seed)
        self.quirks = quirks
        self.gain = nn.Parameter(torch.rand(1) + 0.5)
        self.blocks = nn.ModuleList(AwkwardBlock(quirks.width) for _ in range(3))
        if quirks.tied:
            self.blocks[2].linear.weight = self.blocks[0].linear.weight
        for name, parameter in self.named_parameters():
            parameter.requires_grad_(not name.startswith(quirks.frozen))

    def forward(self, x):
        x = x.to(self.gain.dtype)
        for block in [*self.blocks, self.blocks[0]] if self.quirks.reused else self.blocks:
            x = self.call(block, x)
        return (self.gain * x).to(torch.promote_types(x.dtype, torch.float32)).square().mean()

    def call(self, block, x):
        return block(x)

    def batch(self, *indices):
        """Return the input that belongs to some step, rank or micro-batch."""
        generator = torch.Generator().manual_seed(hash((self.quirks.seed, *indices)))
        return torch.randn(2, self.quirks.width, generator=generator)
