"""The trainer's `--loss-chunk`: the same lesson as without it, and never all the logits."""

from dataclasses import replace

import pytest
import torch
from llamas import SMALL, run_of
from support import assert_same_bits, assert_same_in_float64, gradients, random_batch

import minitrain as mt
from minitrain.chunked_loss import chunked_loss_share, end_in_the_loss
from minitrain.data import IGNORE, Batch, training_batch
from minitrain.loss import loss_share
from minitrain.trainer.learner import Learner

MODELS = {
    "gpt": lambda: mt.GPT(mt.GPTConfig(context=8, layers=1, heads=2, width=8)),
    "tied llama": lambda: mt.Llama(SMALL),
    "untied llama": lambda: mt.Llama(replace(SMALL, tied=False)),
}


@pytest.mark.parametrize("name", MODELS)
def test_a_micro_batchs_share_and_its_gradients_are_the_unchunked_ones(name):
    model = MODELS[name]().double()
    inputs, targets = random_batch(model.config, 2)
    micro_batch = Batch(inputs, targets.masked_fill(targets % 3 == 0, IGNORE))

    def outcome(share_of):
        model.zero_grad()
        share = share_of(model, micro_batch, batch_tokens=50)
        share.backward()
        return share, gradients(model)

    expected = outcome(loss_share)
    end_in_the_loss(model, chunk=3)
    assert_same_in_float64(outcome(chunked_loss_share), expected)


def test_neither_a_step_nor_a_validation_holds_the_logits():
    config = replace(SMALL, vocab_size=4096, layers=1, width=8, heads=2)
    batch = random_batch(config, 16)
    logits = 4 * batch.tokens * config.vocab_size

    def peaks(**flags):
        learner = Learner(run_of(config, batch_size=16, micro_batch=16, **flags))
        for work in (lambda: learner.step(batch, 1), lambda: learner.evaluate(batch)):
            with mt.measure_memory() as memory:
                work()
            yield memory.peak

    assert min(peaks()) > 2 * logits
    assert max(peaks(loss_chunk=16)) < logits / 4


def trained(run):
    learner, figures = Learner(run), []
    for step in (1, 2):
        inputs, targets = training_batch(torch.arange(256), 4, run.context, 0, step)
        masked = targets.masked_fill(targets % 3 == 0, IGNORE)
        if step == 1:
            masked[2:] = IGNORE  # so that one rank has no target at all
        figures.append(learner.step(Batch(inputs, masked), step))
    assert not any(figure.get("skipped") for figure in figures)
    units = learner.unsharded()
    return figures, {name: weight.clone() for unit in units for name, weight in unit.items()}


@pytest.mark.parametrize(("precision", "tied"), [("fp32", True), ("fp16", True), ("bf16", False)])
def test_with_one_size_of_chunk_sharding_and_recomputation_change_no_bit(on_ranks, precision, tied):
    def run(**flags):
        batch = {"batch_size": 4, "micro_batch": 2, "clip": 0, "loss_chunk": 5}
        return run_of(replace(SMALL, layers=1, tied=tied), precision=precision, **batch, **flags)

    saving = run(nproc=2, zero=3, recompute="full")
    assert_same_bits(on_ranks(2, trained, saving), [trained(run())] * 2)
