"""Ranks that fall out of step are told who was doing what, and never train on the wrong bytes."""

import os
import re
import tempfile

import pytest
import torch
import torch.distributed as dist
from support import Awkward, Quirks
from torch import nn
from wrapping import Weights, wrap

import minitrain as mt
from minitrain.parallel.collectives import join_group


@pytest.fixture(scope="module")
def complaints():
    """Run a job whose ranks fall out of step, and return what each is told."""

    def regroup_and_run(store, job, *args):
        dist.destroy_process_group()  # the last job has left it unusable
        join_group("cpu", timeout=2, store=dist.FileStore(store, 2))
        try:
            job(*args)
        except mt.OutOfStepError as error:
            return str(error)

    def run(job, *args):
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            return ranks.run(regroup_and_run, os.path.join(folder, "store"), job, *args)

    with mt.Ranks(2) as ranks:
        ranks.run(lambda: mt.AdamW([torch.ones(1)]) and None)  # slow imports, before any timeout
        yield run


def assert_told(message, *patterns):
    assert message is not None, "there was no error"
    assert all(re.search(pattern, message) for pattern in patterns), message


tunings = pytest.mark.parametrize("tuning", [None, mt.Tuning()], ids=["plain", "tuned"])


@tunings
def test_ranks_that_call_different_units_of_one_size(complaints, tuning):
    def job():
        both = nn.ModuleDict({"a": Weights(w=[2.0, 2.0]), "b": Weights(w=[3.0, 3.0])})
        mt.Sharded(both, both.values(), tuning=tuning)
        both["ab"[dist.get_rank()]](lambda m: pytest.fail(f"computed with {m.w}"))

    for message in complaints(job):
        assert_told(message, "rank 0 is gathering a for forward", "rank 1 is gathering b for")


@tunings
@pytest.mark.parametrize("stage", [1, 2, 3])
@pytest.mark.parametrize("good_steps", [0, 2])  # after which prefetching has learned the order
def test_a_rank_that_skips_a_block(complaints, tuning, stage, good_steps):
    def job():
        module = Awkward(Quirks())
        model = wrap(module, stage, tuning=tuning)
        for step in range(good_steps + 1):
            if step == good_steps and dist.get_rank() == 1:
                module.call = lambda block, x: x if block is module.blocks[1] else block(x)
            model(module.batch()).backward()

    for message in complaints(job):
        assert_told(message, "rank 0 is", "rank 1 is", r"blocks\.\d")


def test_a_rank_that_evaluates_while_the_other_trains(complaints):
    def job():
        model = wrap(Awkward(Quirks()), 3)
        with torch.set_grad_enabled(dist.get_rank() == 0):
            model(model.module.batch())

    for message in complaints(job):
        assert_told(message, "rank 0 is gathering .* for forward", "rank 1 .* for evaluation")


def test_a_rank_that_clips_alone(complaints):
    def job():
        model = wrap(Awkward(Quirks()), 2)
        if dist.get_rank() == 1:
            mt.clip_grad_norm_(model.parameters(), 1)
        model(model.module.batch())

    for message in complaints(job):
        assert_told(message, "rank 0 is gathering the root unit", "rank 1 is clipping")


@pytest.mark.parametrize("stage", [0, 3])
def test_a_rank_that_freezes_a_block_alone(complaints, stage):
    def job():
        model = wrap(Awkward(Quirks()), stage)
        model.module.blocks[1].requires_grad_(dist.get_rank() == 0)
        model(model.module.batch()).backward()

    for message in complaints(job):
        assert_told(message, "rank 0 is reducing", "rank 1 is")


@pytest.mark.parametrize("stage", [0, 3])
def test_ranks_with_different_models(complaints, stage):
    for message in complaints(lambda: wrap(nn.Linear(2 + dist.get_rank(), 16), stage)):
        assert_told(message, r"rank 0 is copying .* \((32|48) x", r"rank 1 is copying")


@pytest.mark.parametrize(("stage", "awaited"), [(0, "reducing the bucket of"), (3, "gathering")])
def test_a_rank_that_never_comes(complaints, stage, awaited):
    def job():
        model = wrap(Awkward(Quirks()), stage)
        if dist.get_rank() == 0:
            model(model.module.batch()).backward()

    assert_told(complaints(job)[0], f"rank 0 timed out waiting for rank 1 while {awaited}")


def test_ranks_that_agree_are_named_together():
    def job():
        model = wrap(Awkward(Quirks()), 3)
        model.module.blocks[dist.get_rank() % 2](model.module.batch())

    with pytest.raises(mt.RankError, match=r"ranks 0, 2 are gathering blocks.0.*\n.*rank 1 is"):
        mt.launch(job, nproc=3)
