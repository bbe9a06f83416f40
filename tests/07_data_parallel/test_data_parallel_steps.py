"""The chapter's first script runs under torchrun, and the notebook's steps do what it says."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
from cells import definitions
from pythons import run_python
from support import ROOT, Awkward, assert_same_bits, gradients, quirks
from wrapping import given_on_ranks

import minitrain as mt
from minitrain.simple.data_parallel import DataParallel


def load_steps():
    return definitions(
        "07_data_parallel",
        *("average_gradients", "Hooks", "Buckets", "Accumulating"),
        *("CONFIG", "Toy", "gradients_of", "backward_on_random_tokens"),
        *("messages", "another_order", "three_micro_batches"),
    )


@pytest.mark.slow
def test_two_ranks_under_torchrun_learn_what_one_process_would():
    command = "--standalone --local-addr 127.0.0.1 --nproc-per-node 2"
    command += " chapters/07_data_parallel/two_ranks.py"
    text = (ROOT / "chapters/07_data_parallel/README.md").read_text(encoding="utf-8")
    assert f"torchrun {command}" in text
    printed = run_python("-m", "torch.distributed.run", *command.split(), folder=ROOT).stdout
    assert sorted(printed.splitlines()) == [f"rank {rank} learns w = 2.80" for rank in (0, 1)]


@given_on_ranks(quirks)
def test_step_1_has_the_engines_gradients(on_ranks, quirks):
    def both():
        first, real = Awkward(quirks), mt.DataParallel(Awkward(quirks))
        for model in (first, real):
            model(first.batch(dist.get_rank())).backward()
        load_steps().average_gradients(first)
        return gradients(first), gradients(real.module)

    for first, real in on_ranks(2, both):
        assert_same_bits(first, real)


def test_step_1_mixes_up_weights_that_only_some_ranks_use(on_ranks):
    def job():
        steps = load_steps()
        model = steps.Toy()
        (model(b=10) if dist.get_rank() else model(a=1)).backward()
        steps.average_gradients(model)
        return steps.gradients_of(model)

    assert on_ranks(2, job) == [[5.5, None, None], [None, 5.5, None]]


def test_the_later_steps_have_the_pages_weights_and_gradients_pass_after_pass(on_ranks):
    def job():
        steps, results = load_steps(), []
        for wrapper in (DataParallel, steps.Hooks, steps.Buckets, steps.Accumulating):
            torch.manual_seed(dist.get_rank())
            model = wrapper(mt.GPT(steps.CONFIG))
            for _ in range(2):
                steps.backward_on_random_tokens(model)
            results.append([dict(model.state_dict()), gradients(model)])
        assert_same_bits(results[1:], results[:1] * 3)
        return results[0]

    assert_same_bits(*on_ranks(2, job))


def test_on_real_ranks_the_page_passes_the_trials_as_step_4_does(on_ranks):
    def job():
        steps = load_steps()
        trials = [
            steps.messages,
            steps.another_order,
            partial(steps.three_micro_batches, use_no_sync=True),
            partial(sent_for_three_micro_batches, steps),
        ]
        return [[trial(w) for trial in trials] for w in (DataParallel, steps.Accumulating)]

    def sent_for_three_micro_batches(steps, wrapper):
        with mt.measure_traffic() as traffic:
            steps.three_micro_batches(wrapper, use_no_sync=True)
        return traffic.by_operation["allreduce"]

    for page, step_4 in on_ranks(2, job):
        assert page == step_4
        assert page[1:] == [[2, 20, 200], [6, 60, 600], 12]
