"""The Llama's formulas are the meter's figures, and the trainer keeps to them."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from llamas import llama_configs, run_of
from support import dtypes, random_batch

import minitrain as mt
from minitrain.cost.activations import apply_plan
from minitrain.cost.architectures import block_options, outer_bytes, sizes_of
from minitrain.data import training_batch
from minitrain.loss import accumulate_gradients, loss_share
from minitrain.trainer.learner import Learner

configs = llama_configs(dropout=(0.0, 0.1))


@given(configs, st.integers(1, 3), dtypes)
def test_the_activations_to_the_byte(config, sequences, dtype):
    model, batch = mt.Llama(config).to(dtype), random_batch(config, sequences)
    with mt.measure_memory() as memory, mt.emulate_tensor_cores():
        accumulate_gradients(model, batch, sequences)
    block = {o.name: o for o in block_options(config, sequences, dtype, "cpu")}["none"]
    outer = sum(outer_bytes(config, sequences, dtype))
    assert memory.most("activations") == config.layers * block.stored + outer
    assert sizes_of(config).parameters == sum(p.numel() for p in model.parameters())


@given(configs, st.integers(1, 3), dtypes, st.data())
def test_what_one_more_block_stores_under_each_option(config, sequences, dtype, data):
    option = data.draw(st.sampled_from(block_options(config, sequences, dtype, "cpu")))

    def after_forward(layers):
        model = mt.Llama(replace(config, layers=layers)).to(dtype)
        apply_plan(model, [option.name] * layers)
        batch = random_batch(config, sequences)
        with mt.measure_memory() as memory, mt.emulate_tensor_cores():
            loss = loss_share(model, batch, batch.tokens)
            loss.detach()  # one more moment, by which all of forward's temporaries are gone
        return memory.timeline[-1].by_kind["activations"]

    assert after_forward(2) - after_forward(1) == option.stored


@given(configs, st.integers(1, 3), dtypes)
def test_the_peak_under_each_option(config, sequences, dtype):
    before, after = outer_bytes(config, sequences, dtype)
    for option in block_options(config, sequences, dtype, "cpu"):
        model, batch = mt.Llama(replace(config, layers=1)), random_batch(config, sequences)
        apply_plan(model.to(dtype), [option.name])
        with mt.measure_memory() as memory, mt.emulate_tensor_cores():
            accumulate_gradients(model, batch, sequences)
        # The batch, the loss and its gradient are still there when backward reaches the block.
        in_block = option.working + batch.inputs.nbytes + batch.targets.nbytes + 8
        assert memory.most("activations") == before + max(option.stored + after, in_block)


def measured_activations(run):
    learner = Learner(run)
    batch = training_batch(torch.arange(99) % 2, run.batch_size, run.context, seed=0, step=1)
    with mt.measure_memory() as memory:
        learner.step(batch, step=1)
    return memory.most("activations")


@pytest.mark.slow
@settings(max_examples=settings().max_examples // 2)
@given(configs, st.sampled_from(["fp32", "fp16", "bf16"]), st.floats(0, 1))
def test_the_trainer_keeps_to_its_plan(config, precision, share):
    def run(**flags):
        return run_of(config, precision=precision, batch_size=4, micro_batch=2, **flags)

    least, most = sorted(run(recompute=name).plan.peak for name in ("full", "none"))
    budget = int(least + share * (most - least))
    assert measured_activations(run(activation_budget=str(budget))) <= budget
    # The plan allows for the whole batch twice, and for eight scalars for each sequence.
    allowance = 2 * 5 * (config.context + 1) * 8 + 8 * 4 * 4
    for planned in (run(recompute="selective"), run(recompute="full")):
        assert 0 <= planned.plan.peak - measured_activations(planned) <= allowance
