"""The notebook's steps are all right in the easy case, and each mends what the one before fails."""

import pytest
import torch
from cells import definitions
from references import plain
from support import assert_same_bits, gradients

import minitrain as mt
from minitrain.model import Block
from minitrain.simple.recompute import recompute

FORWARD = ["held_after_forward"]
GRAPH = ["frozen_input", "by_autograd_grad"]
POPPING = ["held_late_in_backward", "backward_twice"]
RANDOM = ["dropout_mask", "generator_untouched"]
CHANGES = ["changed_weight", "changed_after_saving", "changed_argument", "another_path"]
TRIALS = FORWARD + GRAPH + POPPING + RANDOM + CHANGES

# Each version, the trials that it passes, and those that the notebook shows it failing.
STEPS = {
    "RunTwice": (FORWARD, GRAPH),
    "NumberingCall": (FORWARD + GRAPH, ["held_late_in_backward", *RANDOM]),
    "HastyCall": ([*FORWARD, *GRAPH, "held_late_in_backward"], ["backward_twice"]),
    "PoppingCall": (FORWARD + GRAPH + POPPING, RANDOM),
    "RewindingCall": ([*FORWARD, *GRAPH, *POPPING, "dropout_mask"], ["generator_untouched"]),
    "ReplayingCall": (FORWARD + GRAPH + POPPING + RANDOM, CHANGES),
    "CheckingCall": (TRIALS, []),
}

notebook = vars(definitions("06_recomputation", "outcome", *STEPS, *TRIALS))
every_step = pytest.mark.parametrize("step", STEPS)


def passes(name, call):
    """Agree with the plain call, or refuse what was changed behind our back."""
    outcome, trial = notebook["outcome"], notebook[name]
    expected = "RuntimeError" if name in CHANGES else outcome(trial, plain)
    return outcome(trial, call) == ("1" if name in FORWARD else expected)


@every_step
def test_a_block_without_dropout_gets_its_gradients_from_less_memory(step):
    def run(call):
        torch.manual_seed(0)
        block, x = Block(mt.GPTConfig(width=8)), torch.randn(2, 4, 8, requires_grad=True)
        with mt.measure_memory() as memory:
            loss = call(block, x).sum()
        loss.backward()
        return (x.grad, gradients(block)), memory.most("activations") // x.nbytes

    (ours, held), (expected, plainly_held) = run(notebook[step].apply), run(plain)
    assert_same_bits(ours, expected)
    assert held == 1 < plainly_held


@every_step
def test_a_step_passes_all_trials_so_far_and_fails_those_left_to_the_next(step):
    so_far, failed = STEPS[step]
    assert [name for name in so_far + failed if not passes(name, notebook[step].apply)] == failed


@pytest.mark.parametrize("call", [recompute, mt.recompute], ids=["page", "engine"])
def test_the_finished_versions_pass_every_trial(call):
    assert [name for name in TRIALS if not passes(name, call)] == []
