"""The next unit's weights travel while this one computes, and no result changes."""

from dataclasses import replace
from functools import partial
from unittest.mock import patch

import pytest
import torch
from by_hand import descend, descended_alone, every_model, quirks_of
from support import Awkward, Quirks, assert_same_in_float64
from wrapping import LOOKS, Gathered, Wanderer, weights_of, whole_gradients, wrap

import minitrain as mt
from minitrain.parallel.transfer import Transfer

PREFETCH = mt.Tuning(reuse_buffers=False, overlap_reduction=False, keep_last=False)


@pytest.mark.parametrize("stage", [3, 2])
@every_model
def test_the_weights_after_two_steps_with_all_tuning_on(on_ranks, model, stage):
    quirks = quirks_of(model)
    ours = on_ranks(2, lambda: weights_of(descend(wrap(Awkward(quirks).double(), stage), 2)))
    assert_same_in_float64(ours, [descended_alone(quirks, 4, divisor=2)] * 2)


@pytest.mark.parametrize(
    ("prefetch", "gathered"),
    [
        (False, [[0], [1], [2], [], [2], [1], [0], []]),
        (True, [[0, 1], [1, 2], [2], [], [1, 2], [0, 1], [0], []]),
    ],
    ids=str,
)
def test_the_blocks_that_have_memory_through_a_second_step(on_ranks, prefetch, gathered):
    def job():
        module = Awkward(Quirks())
        watcher = Gathered(module)
        model = wrap(module, 3, tuning=replace(PREFETCH, prefetch=prefetch))
        return [watcher.during_a_step(model, module.batch()) for _ in range(2)][-1]

    assert on_ranks(2, job) == [gathered] * 2, LOOKS


def test_a_prefetched_block_is_awaited_only_when_its_turn_comes(on_ranks):
    def job():
        module, waited, wait = Awkward(Quirks()), set(), Transfer.wait
        model, seen = descend(wrap(module, 3, tuning=PREFETCH)), []
        for block in module.blocks:
            block.linear.register_forward_hook(lambda *_: seen.append(len(waited)))
        with patch.object(Transfer, "wait", lambda self: waited.add(self) or wait(self)):
            model(module.batch())
        return seen

    assert on_ranks(2, job) == [[2, 3, 4]] * 2  # the root's transfer is the first


@pytest.mark.parametrize(
    "routes", [["012", "02"], ["012", "0"], ["01", "21", "0120", "012"]], ids=str
)
def test_wrong_guesses_change_no_gradient_and_leave_nothing_gathered(on_ranks, routes):
    quirks = quirks_of("five wide")

    def run(wrapper):
        module = Wanderer(quirks).double()
        watcher, model = Gathered(module), wrapper(module)
        for route in routes:
            model(module.batch().double(), list(map(int, route))).backward()
        watcher.look()
        return watcher.seen[-1], whole_gradients(model)

    for left_gathered, ours in on_ranks(2, run, partial(wrap, stage=3, tuning=PREFETCH)):
        assert left_gathered == []
        assert_same_in_float64(ours, run(lambda module: module)[1])


def test_at_stage_2_a_wrong_guess_keeps_its_weights_and_fresh_ones_are_not_sent(on_ranks):
    def job():
        module = Wanderer(Quirks())
        watcher, model = Gathered(module), wrap(module, 2, tuning=PREFETCH)
        model(module.batch(), [0, 1, 2]).backward()  # after which the weights are stale
        with torch.no_grad():
            model(module.batch(), [0, 2])
            watcher.look()
            kept = watcher.seen[-1]
            with mt.measure_traffic() as traffic:
                model(module.batch(), [0, 2])
        return {"blocks with memory": kept, "bytes sent again": traffic.sent}

    assert on_ranks(2, job) == [{"blocks with memory": [0, 1, 2], "bytes sent again": 0}] * 2


def test_with_nested_units_no_third_one_is_fetched(on_ranks):
    def job():
        module = Awkward(Quirks())
        outer, inner, _ = module.blocks
        outer.linear.register_forward_hook(lambda _, __, y: inner(y))  # so `outer` is still in use
        module.call = lambda block, x: x if block is inner else block(x)
        watcher, model = Gathered(module), wrap(module, 3, tuning=PREFETCH)
        with torch.no_grad():
            for _ in range(2):
                model(module.batch())
        return max(map(len, watcher.seen))

    assert on_ranks(2, job) == [2] * 2
