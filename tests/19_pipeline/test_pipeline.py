"""A Llama in stages, against one process and against stock's pipelines."""

import time

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from stages import accumulate, valid_schedules
from support import assert_same_bits, assert_same_in_float64, chapter_script, gradients, seeds
from torch.distributed import pipelining

import minitrain as mt
from minitrain.simple import pipeline as page

LlamaStage = chapter_script("19_pipeline", "stage").LlamaStage
SEQUENCES, CONTEXT, WIDTH = 2, 5, 8


def llama(seed, tied=False, dtype=torch.float32):
    torch.manual_seed(seed)
    layers = max(4, dist.get_world_size() if dist.is_initialized() else 1)  # a stage needs one
    return mt.Llama(mt.LlamaConfig(11, CONTEXT, layers, 2, WIDTH, tied=tied)).to(dtype)


def own_stage(model):
    return LlamaStage(model, dist.get_rank(), dist.get_world_size())


def batch(micro_batches, seed):
    shape = 2, micro_batches * SEQUENCES, CONTEXT
    return torch.randint(11, shape, generator=torch.Generator().manual_seed(seed))


def loss_fn(logits, targets):
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten())


def ours(schedule, seed, tied=False, dtype=torch.float32):
    stage = own_stage(llama(seed, tied, dtype))
    boundary = torch.empty(SEQUENCES, CONTEXT, WIDTH, dtype=dtype)
    pipeline = page.Pipeline(stage, schedule, loss_fn, boundary, tied=stage.tied)
    with mt.measure_traffic() as traffic:
        pipeline.run(*batch(len(schedule[0]) // 2, seed))
    pipeline.finish()
    return gradients(stage), traffic.sent


def alone(schedule, seed, tied=False, dtype=torch.float32):
    order = [i for kind, i in schedule[dist.get_rank()] if kind == "B"]
    accumulate(model := llama(seed, tied, dtype), *batch(len(order), seed), order, loss_fn)
    return gradients(own_stage(model))


@settings(max_examples=20)
@given(st.integers(1, 8), st.data(), seeds, st.sampled_from([torch.float32, torch.bfloat16]))
def test_any_schedule_has_one_processs_bits_and_sends_only_boundaries(
    simulated, stages, data, seed, dtype
):
    schedule = data.draw(valid_schedules(stages))
    results = simulated(stages, lambda: [run(schedule, seed, dtype=dtype) for run in (ours, alone)])
    one_way = len(schedule[0]) // 2 * SEQUENCES * CONTEXT * WIDTH * dtype.itemsize
    for rank, ((found, sent), expected) in enumerate(results):
        assert_same_bits(found, expected)
        assert sent == one_way * ((rank > 0) + (rank < stages - 1))


@pytest.mark.parametrize("stages", [1, 2, 3])
def test_a_tied_llama_has_one_processs_gradients_and_equal_copies(on_ranks, stages):
    case = page.one_f_one_b(stages, 3), 0, True, torch.float64
    results = on_ranks(stages, lambda: (ours(*case)[0], alone(*case)))
    for found, expected in results:
        assert_same_in_float64(found, expected)
    first = results[0][0]
    assert_same_bits(first.get("embedding.weight", first.get("head")), results[-1][0]["head"])


@pytest.mark.parametrize("stages", [2, 3])
@pytest.mark.parametrize(
    ("make", "twin"), [(page.gpipe, "ScheduleGPipe"), (page.one_f_one_b, "Schedule1F1B")]
)
@settings(max_examples=4)
@given(count=st.integers(3, 7), seed=seeds)
def test_gradients_have_stocks_bits(on_ranks, stages, make, twin, count, seed):
    def stock():
        rank, stage = dist.get_rank(), own_stage(llama(seed))
        wrapped = pipelining.PipelineStage(stage, rank, stages, torch.device("cpu"))
        inputs, targets = batch(count, seed)
        getattr(pipelining, twin)(wrapped, count, loss_fn=loss_fn).step(
            *[inputs] * (rank == 0), target=targets if rank == stages - 1 else None
        )
        return gradients(stage)

    for found, expected in on_ranks(stages, lambda: (ours(make(stages, count), seed)[0], stock())):
        assert_same_bits(found, expected)


@pytest.mark.parametrize("stages", [2, 3])
@settings(max_examples=10)
@given(data=st.data())
def test_ranks_that_are_far_from_the_timetable_do_not_deadlock(on_ranks, stages, data):
    schedule = data.draw(valid_schedules(stages))
    slow = data.draw(st.integers(0, stages - 1))

    def run():
        stage = torch.nn.PReLU()
        stage.register_forward_hook(lambda *_: time.sleep(0.01 * (dist.get_rank() == slow)))
        pipeline = page.Pipeline(stage, schedule, lambda y, _: y.sum(), torch.empty(1))
        pipeline.run(*torch.ones(2, len(schedule[0]) // 2))
        return pipeline.finish()

    assert on_ranks(stages, run) == [1] * stages


def test_a_stage_that_makes_a_tuple_is_told_to_make_one_tensor(on_ranks):
    def check():
        boundary = torch.ones(1, 2)
        pipeline = page.Pipeline(torch.nn.GRU(2, 2), page.gpipe(2, 1), F.mse_loss, boundary)
        if dist.get_rank() == 0:  # the other stage would wait for ever
            with pytest.raises(TypeError, match="made a tuple: return one tensor"):
                pipeline.run(boundary, boundary)

    on_ranks(2, check)


def test_a_second_finish_is_refused_and_leaves_the_gradients_alone(on_ranks):
    def check():
        stage, x = torch.nn.Linear(2, 2), torch.ones(1, 2)
        pipeline = page.Pipeline(stage, page.gpipe(1, 1), lambda y, _: y.sum(), x)
        pipeline.run(x, x)
        pipeline.finish()
        with pytest.raises(RuntimeError, match="call `run` before each `finish`"):
            pipeline.finish()
        return stage.bias.grad.tolist()

    assert on_ranks(1, check) == [[1, 1]]
