"""`measure_memory` counts real storage, names it rightly, and agrees with the profiler."""

import warnings

import pytest
import torch
import torch.distributed as dist
from cells import definitions
from hypothesis import given
from hypothesis import strategies as st
from references import stock_fully_shard
from support import (
    Awkward,
    assert_same_bits,
    gpt_configs,
    gradients,
    needs_the_pool,
    profiler_peak,
    quirks,
    random_batch,
)
from torch import nn

import minitrain as mt
from minitrain.loss import accumulate_gradients
from minitrain.parallel.pool import MeteredPool

DEEP = mt.GPTConfig(layers=12, width=256, heads=4, context=256)


def meter_peak(work):
    with mt.measure_memory() as memory:
        work()
    return memory.peak


def training_step(config, sequences, device="cpu"):
    model, batch = mt.GPT(config).to(device), random_batch(config, sequences).to(device)
    optimizer = mt.AdamW(model.parameters())

    def step():
        accumulate_gradients(model, batch, sequences)
        optimizer.step()
        optimizer.zero_grad()

    return step


def test_the_peak_of_a_step_of_the_deep_model_is_within_5_percent_of_the_profilers():
    step = training_step(DEEP, sequences=4)
    step()
    assert meter_peak(step) == pytest.approx(profiler_peak(step), rel=0.05)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
def test_the_peak_on_cuda_is_within_5_percent_of_the_allocators():
    step = training_step(DEEP, sequences=4, device="cuda")
    step()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    step()
    allocated = torch.cuda.max_memory_allocated() - before
    assert meter_peak(step) == pytest.approx(allocated, rel=0.05)


def test_freeing_an_owners_old_gradients_makes_room():
    layer = nn.Linear(100, 100, bias=False)
    layer.weight.grad = torch.ones(100, 100)
    with mt.measure_memory(layer) as memory:
        layer.zero_grad()
        torch.ones(100, 101)
    assert memory.peak == 400


def test_a_resized_storage_is_followed():
    x = torch.ones(100)
    with mt.measure_memory(x) as memory:
        x.untyped_storage().resize_(0)
        torch.ones(1)
        x.untyped_storage().resize_(1000)
    assert [moment.total for moment in memory.timeline] == [400, 4, 1000]


def test_a_storage_that_was_emptied_makes_room_for_one_that_is_refilled():
    x, y = torch.ones(100), torch.ones(100)
    y.untyped_storage().resize_(0)
    with mt.measure_memory(x, y) as memory:
        x.untyped_storage().resize_(0)
        y.untyped_storage().resize_(400)
        y.zero_()
    assert (memory.peak, memory.at_peak.total) == (0, 400)


def test_a_storage_that_is_refilled_before_any_operation_shows_it_is_new():
    x = torch.ones(100)
    x.untyped_storage().resize_(0)
    with mt.measure_memory() as memory:
        x.untyped_storage().resize_(400)
        x.zero_()
        x.untyped_storage().resize_(0)
    assert [moment.total for moment in memory.timeline] == [0, 400, 0]


@needs_the_pool
def test_the_spares_of_a_pool_count_while_no_tensor_has_them():
    pool, x = MeteredPool(), torch.ones(100)
    pool.take_back(x.untyped_storage())
    with mt.measure_memory() as memory:
        pool.lend(x.untyped_storage(), 400)
        x.zero_()
        pool.take_back(x.untyped_storage())
    assert [moment.total for moment in memory.timeline] == [400, 400, 400]


@given(quirks, st.sampled_from([mt.AdamW, torch.optim.AdamW]), st.integers(0, 1))
def test_state_is_named_without_being_told_and_ties_count_once(quirks, adamw, earlier_steps):
    model = Awkward(quirks)
    optimizer = adamw(model.parameters())
    for _ in range(1 + earlier_steps):
        with mt.measure_memory() as memory:
            model(model.batch()).backward()
            gradient_bytes = sum(g.nbytes for g in gradients(model).values() if g is not None)
            optimizer.step()
            optimizer.zero_grad()

    counters = 4 * len(optimizer.state) if adamw is torch.optim.AdamW else 0
    assert memory.most("parameters") == sum(p.nbytes for p in model.parameters())
    assert memory.most("gradients") == gradient_bytes
    assert memory.most("optimizer state") == 2 * gradient_bytes + counters
    assert memory.timeline[-1].by_kind["gradients"] == 0


@given(gpt_configs(dropout=(0.0, 0.2)), st.booleans())
def test_activations_are_the_tensors_that_autograd_saves(config, backward):
    model, tokens, saved = mt.GPT(config), random_batch(config, 2).inputs, {}

    def pack(tensor):
        saved[tensor.untyped_storage()] = tensor.untyped_storage().nbytes()

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda _: None):
        model(tokens)
    for parameter in model.parameters():
        saved.pop(parameter.untyped_storage(), None)
    with mt.measure_memory() as memory:
        loss = model(tokens).sum()
        if backward:
            torch.autograd.grad(loss, model.token_embedding.weight)

    own = loss.nbytes * (1 + backward)  # the loss, and the 1 that backward starts from
    assert memory.most("activations") == sum(saved.values()) + own


def test_recomputed_tensors_count_as_activations():
    x = torch.ones(1000, requires_grad=True)
    with mt.measure_memory(x) as memory:
        mt.recompute(lambda x: x.exp().exp().exp().sum(), x).backward()
    before, during = (
        max(m.by_kind["activations"] for m in memory.timeline if m.in_backward == backward)
        for backward in (False, True)
    )
    assert (before, during) == (8, 8 + 3 * x.nbytes)


def test_gathered_weights_count_as_parameters_and_stock_shards_can_be_measured(on_ranks):
    def job():
        x, results = torch.ones(1, 64), []
        for shard in (mt.Sharded, lambda model: stock_fully_shard(model, torch.float32, [])):
            model = shard(nn.Sequential(nn.Linear(64, 64, bias=False), nn.Tanh()))
            with mt.measure_memory(model) as memory:
                model(x).sum().backward()
            results.append((memory.most("parameters"), memory.timeline[-1].by_kind["parameters"]))
        return results

    whole = 64 * 64 * 4
    assert on_ranks(2, job) == [[(1.5 * whole, 0.5 * whole)] * 2] * 2


@given(gpt_configs(dropout=(0.2,)))
def test_measuring_changes_no_bit(config):
    def run():
        torch.manual_seed(0)
        model = mt.GPT(config)
        accumulate_gradients(model, random_batch(config, 4), 2)
        return gradients(model)

    with mt.measure_memory():
        measured = run()
    assert_same_bits(measured, run())


def test_one_device_is_reported():
    with mt.measure_memory() as default, mt.measure_memory(device="meta") as meta:
        torch.ones(10), torch.ones(10**12, device="meta")
    assert (default.peak, meta.peak) == (40, 4 * 10**12)


def test_a_block_that_fails_can_still_be_read():
    with pytest.raises(ZeroDivisionError), mt.measure_memory() as memory:
        len(torch.ones(10)) / 0
    assert memory.peak == 40


def test_mistakes_are_named():
    with mt.measure_memory() as memory, pytest.raises(RuntimeError, match="after"):
        _ = memory.peak
    with pytest.raises(ValueError, match="activations"):
        memory.most("activation")
    with pytest.raises(TypeError, match="'cuda'"), mt.measure_memory("cuda"):
        pass


def test_the_chapters_naive_meter_counts_views_and_forgets_frees():
    def work():
        torch.ones(100).t().add_(1)
        torch.ones(100)

    with definitions("02_memory", "AddUpResults").AddUpResults() as naive:
        work()
    assert (naive.total, meter_peak(work)) == (1600, 400)


def test_a_recomputations_passing_results_are_not_activations():
    x = torch.ones(1000, requires_grad=True)
    with mt.measure_memory(x) as memory:
        mt.recompute(lambda x: (x + 1).exp().sum(), x).backward()  # exp saves its result only
    assert memory.most("activations") // x.nbytes == 1


@pytest.mark.parametrize("async_op", [False, True])
def test_gloos_copy_in_a_reduce_scatter_is_not_taken_for_an_older_tensor(on_ranks, async_op):
    def measure():
        with mt.measure_memory() as memory, warnings.catch_warnings(action="ignore"):
            for _ in range(10):
                shard, full = torch.empty(500), torch.ones(1000)
                if work := dist.reduce_scatter_tensor(shard, full, async_op=async_op):
                    work.wait()
        return memory.timeline[0].total, memory.at_peak.total

    for on_entry, peak in on_ranks(2, measure):
        assert on_entry == 0 and peak >= 4 * (500 + 1000 + 1000)


def test_the_gradients_of_a_backward_pass_with_no_forward_just_before_it_are_named():
    small, large = (torch.nn.Parameter(torch.ones(size)) for size in (10, 100))
    upstream = torch.ones(10), torch.ones(100)
    with mt.measure_memory() as memory:
        for weight, output, gradient in zip(
            (small, large), (small * 2, large * 2), upstream, strict=True
        ):
            output.backward(gradient)
            weight.grad = None
    assert memory.most("gradients") == 400
