"""Whatever a program does, in whatever order, a wrapped model keeps the bits of a plain one.

A few odd habits get a clear error instead, after which the program goes on unharmed.
"""

import pytest
import torch
import twins
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    precondition,
    rule,
    run_state_machine_as_test,
)
from random_models import blueprints
from support import assert_same_bits, dtypes

batches = st.integers(0, 99)
blocks = st.integers(0, 3)
rarely = st.sampled_from([False, False, True])


class Program(RuleBasedStateMachine):
    """Each rule does one thing on both sides. The conditions keep to what PyTorch allows."""

    def __init__(self, on_ranks, stage):
        super().__init__()
        self.on_ranks, self.stage = on_ranks, stage
        self.gradients = "none"  # then "partial" under `no_sync`, "complete", and "clipped"
        self.has_saved = False

    @initialize(
        blueprint=blueprints(),
        nproc=st.sampled_from([2, 3, 1]),
        tuned=st.booleans(),
        recomputed=st.booleans(),
        dtype=dtypes,
    )
    def wrap(self, **choices):
        self.recipe = twins.Recipe(stage=self.stage, **choices)
        self.plain = twins.Plain(self.recipe)
        self.on_ranks(self.recipe.nproc, twins.start, self.recipe)

    def do(self, method, *arguments):
        """Compare the result, and then the weights, the moments and the gradients, on each rank."""
        complete = self.gradients != "partial" or self.stage >= 2
        ranks = self.on_ranks(self.recipe.nproc, twins.call, method, arguments, complete)
        result = getattr(self.plain, method)(*arguments)
        results = result if isinstance(result, list) else [result] * len(ranks)
        expected = [(result, self.plain.look(complete)) for result in results]
        assert_same_bits(ranks, expected, equal_nan=True)  # an overflow in fp16 leaves NaN

    @precondition(lambda self: len(self.plain.graphs) < 3)
    @rule(batch=batches, side_door=rarely, unwrapped=rarely)
    def forward(self, batch, side_door=False, unwrapped=False):
        self.do("forward", batch, side_door, unwrapped)

    @precondition(lambda self: self.gradients != "clipped")
    @rule(which=st.integers(0, 2), no_sync=st.booleans(), only=st.none() | blocks)
    def backward(self, which, no_sync, only=None):
        """Go back through any forward that is still open, and not just the last."""
        if not self.plain.graphs:
            self.forward(which)
        self.gradients = "partial" if no_sync else "complete"
        self.do("backward", which % len(self.plain.graphs), not no_sync, only)

    def complete_gradients(self):
        if self.gradients in ("none", "partial"):
            self.backward(0, no_sync=False)

    @rule(batch=batches, mode=st.sampled_from([torch.no_grad, torch.inference_mode]))
    def evaluate(self, batch, mode):
        self.do("evaluate", batch, mode)

    @rule(max_norm=st.sampled_from([0.01, 1.0, 100.0]))
    def clip(self, max_norm):
        self.complete_gradients()
        unscale, self.gradients = self.gradients != "clipped", "clipped"
        self.do("clip", max_norm, unscale)

    @rule()
    def step(self):
        self.complete_gradients()
        self.gradients = "none"
        self.do("step")

    @rule()
    def save(self):
        self.has_saved = True
        self.do("save")

    @precondition(lambda self: self.has_saved and self.gradients == "none")
    @rule()
    def load(self):
        self.do("load")

    @precondition(lambda self: self.gradients in ("partial", "complete"))
    @rule()
    def abandon(self):
        self.gradients = "none"
        self.do("abandon")

    @precondition(lambda self: not self.plain.graphs)
    @rule(block=blocks, frozen=st.booleans())
    def freeze(self, block, frozen):
        self.do("freeze", block, frozen)

    @precondition(lambda self: not self.plain.graphs)
    @rule(index=st.integers(0, 9))
    def hook(self, index):
        self.do("hook", index)

    @precondition(lambda self: not self.plain.graphs and self.gradients == "none")
    @rule(how=st.sampled_from(["halve_through_data", "cast_there_and_back", "go_on_with_a_copy"]))
    def meddle(self, how):
        self.do(how)

    @precondition(lambda self: not self.plain.graphs and self.gradients == "none")
    @rule()
    def add_parameter(self):
        self.do("add_parameter")


@pytest.mark.slow
@pytest.mark.parametrize("stage", [0, 1, 2, 3])
def test_after_every_action_the_ranks_agree_with_one_plain_process(on_ranks, stage):
    effort = settings(max_examples=settings().max_examples // 4, stateful_step_count=30)
    run_state_machine_as_test(lambda: Program(on_ranks, stage), settings=effort)
