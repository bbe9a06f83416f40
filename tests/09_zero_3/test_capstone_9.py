"""The stages of minitrain/simple/zero3.py."""

from functools import partial
from math import inf, nan

import pytest
import torch
import torch.distributed as dist
from capstones import (
    BLOCK_BYTES,
    DEEP,
    MODEL_BYTES,
    STEPS,
    Scale,
    Stack,
    assert_at_most,
    assert_own_work,
    assert_same_in_fp32,
    given_runs,
    memory_by_phase,
    train,
    trained_alone,
)
from hypothesis import example
from sharded_runs import (
    PLACES,
    Overflow,
    Run,
    add_checkpoints,
    assert_only_matrices_were_halved,
    assert_trains_like_one_process,
    halve_what_decays,
    norm_over_ranks,
    on_ranks_with_nan,
    runs,
    weights_of_each_kind,
)
from support import assert_same_bits
from torch import nn

import minitrain as mt
from minitrain.simple import zero3 as page

SHARDS = MODEL_BYTES / 2  # on two ranks
LEARNED = "the weights after three steps, and those of one process with all the ranks' batches"
STEPPED = "the weights after a step, and those of the plain model"


def build(recompute=None, dtype=None, **shape):
    stack = Stack(**shape)
    add_checkpoints(stack, recompute)
    return stack, page.Zero3(stack, stack.blocks, compute_dtype=dtype)


def trained(micro_batches=1, **options):
    stack, model = build(**options)
    train(stack, model, model.parameters(), micro_batches)
    return dict(model.full_state_dict())


def measured_steps(steps, **options):
    with memory_by_phase() as phases:
        stack, model = build(**DEEP, **options)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        phases.end("wrapping")
        for step in range(1, steps + 1):
            loss = model(stack.batch(step))
            phases.end(f"forward {step}")
            loss.backward()
            phases.end(f"backward {step}")
            optimizer.step()
            optimizer.zero_grad()
            phases.end(f"update {step}")
        with torch.no_grad():
            model(stack.batch(0))
        phases.end("evaluation")
    return phases


def assert_saves_memory(on_ranks, steps=1, **options):
    """A design may hold several copies of the unit at work, but far from all 24 units."""
    for phases in on_ranks(2, partial(measured_steps, steps, **options)):
        for when, peak in list(phases.peak.items())[1:]:
            if when.startswith(("forward", "evaluation")):
                allowed, why = SHARDS, "this rank's shards"
            else:
                allowed, why = 2 * SHARDS, "this rank's shards, their gradients"
            assert_at_most(peak, allowed + 9 * BLOCK_BYTES, f"in {when}", f"{why} and nine blocks")


class Stage:
    def test_a_first_small_use_works_with_torch_alone(self, on_ranks):
        on_ranks(2, lambda: assert_own_work(page, lambda: page.Zero3(Scale(), [])))

    def test_a_rank_keeps_only_its_shards_after_wrapping(self, on_ranks):
        def run():
            with memory_by_phase() as phases:
                _, model = build(**DEEP)
                phases.end("wrapping")
            return sum(shard.nbytes for shard in model.parameters()), phases.left["wrapping"]

        for in_parameters, alive in on_ranks(2, run):
            assert in_parameters == pytest.approx(SHARDS, rel=0.05), "the bytes in parameters()"
            why = "half of the model and three blocks"
            assert_at_most(alive, SHARDS + 3 * BLOCK_BYTES, "after wrapping", why)


class TestZero3Shards(Stage):
    @pytest.mark.parametrize("world_size", [2, 3])
    def test_the_full_state_dict_is_rank_0s(self, on_ranks, world_size):
        states = on_ranks(world_size, lambda: build(seed=dist.get_rank())[1].full_state_dict())
        for state in states:
            what = "the full state dict, and that of rank 0's plain model"
            assert_same_bits(dict(state), dict(Stack().state_dict()), what=what)

    def test_each_full_state_dict_has_the_shards_and_buffers_as_they_are_now(self, on_ranks):
        def run():
            scale = Scale()
            scale.register_buffer("count", torch.ones(()))
            model = page.Zero3(scale, [])
            model.full_state_dict()
            for tensor in [*model.parameters(), scale.count]:
                tensor.data.mul_(3)
            return {name: tensor.tolist() for name, tensor in model.full_state_dict().items()}

        what = "a second full state dict, after tripling the shards and a buffer, which were ones"
        assert on_ranks(2, run) == [{"weight": [3] * 4, "count": 3}] * 2, what

    def test_a_shards_dim_tells_whether_it_is_of_a_matrix(self, on_ranks):
        def run():
            model = page.Zero3(weights_of_each_kind(), [])
            halve_what_decays(model.parameters())
            return model.full_state_dict()

        assert_only_matrices_were_halved(on_ranks(2, run)[0])


class TestZero3Forward(Stage):
    @pytest.mark.parametrize("world_size", [2, 3])
    def test_each_rank_gets_the_plain_models_loss_on_its_own_batch(self, on_ranks, world_size):
        @torch.no_grad()
        def run():
            stack, model = build()
            return [model(x=stack.batch(step, dist.get_rank())).item() for step in range(2)]

        stack = Stack()
        for rank, losses in enumerate(on_ranks(world_size, run)):
            plain = [stack(stack.batch(step, rank)).item() for step in range(2)]
            assert_same_in_fp32(losses, plain, what=f"rank {rank}'s losses, and the plain model's")

    def test_forward_sees_a_change_to_the_shards(self, on_ranks):
        @torch.no_grad()
        def run():
            model, losses = page.Zero3(Scale(), []), []
            for _ in range(2):
                losses.append(model(torch.ones(4)).item())
                for shard in model.parameters():
                    shard.mul_(2)
            return losses

        assert on_ranks(2, run) == [[4, 8]] * 2, "the result before and after doubling the shards"

    def test_a_unit_may_take_several_arguments_and_keywords(self, on_ranks):
        @torch.no_grad()
        def run(wrap):
            torch.manual_seed(0)
            layer = nn.Bilinear(2, 2, 1)
            model, x = page.Zero3(layer, []) if wrap else layer, torch.randn(2)
            return [model(x, 2 * x), model(x, input2=3 * x)]

        what = "the results of a layer with two inputs, and the plain layer's"
        assert_same_in_fp32(on_ranks(2, run, True)[0], run(False), what=what)

    def test_the_model_itself_has_parameters_and_can_be_called(self, on_ranks):
        @torch.no_grad()
        def run():
            scale = Scale()
            page.Zero3(scale, [])
            return bool(list(scale.parameters())), scale(torch.ones(4)).item()

        what = "whether the wrapped model still has parameters, and the sum of its four weights"
        assert on_ranks(2, run) == [(True, 4)] * 2, what

    def test_eval_and_train_reach_the_model(self, on_ranks):
        def run():
            stack, model = build(depth=1)
            dropout = stack.blocks[0].dropout
            model.eval()
            after_eval = dropout.training
            model.train()
            return after_eval, dropout.training

        what = "whether a dropout is on after the wrapper's eval(), and after its train()"
        assert on_ranks(2, run)[0] == (False, True), what


class TestZero3Backward(Stage):
    def test_gradients_of_1_and_3_become_2(self, on_ranks):
        def run():
            model = page.Zero3(Scale(), [])
            model(torch.tensor(1.0 + 2 * dist.get_rank())).backward()
            torch.optim.SGD(model.parameters(), lr=1).step()
            return (1 - model.full_state_dict()["weight"]).tolist()

        assert on_ranks(2, run) == [[2] * 4] * 2, "the gradient that the optimizer stepped by"

    @pytest.mark.parametrize(("world_size", "micro_batches"), [(2, 1), (3, 2)])
    def test_ranks_learn_what_one_process_would(self, on_ranks, world_size, micro_batches):
        for state in on_ranks(world_size, trained, micro_batches):
            assert_same_in_fp32(state, trained_alone(world_size, micro_batches), what=LEARNED)

    def test_padding_adds_nothing_to_the_gradient(self, on_ranks):
        def run():
            model = page.Zero3(Scale(), [])
            model(torch.tensor(3.0)).backward()
            return norm_over_ranks(model.parameters())

        what = "the norm of four gradients of 3 on three ranks, if empty tensors hold NaN"
        assert on_ranks_with_nan(on_ranks, 3, run) == [6] * 3, what

    def test_a_forward_may_have_no_backward_and_a_model_may_learn_in_eval_mode(self, on_ranks):
        def run(wrap):
            stack = Stack(depth=2).eval()
            model = page.Zero3(stack, stack.blocks) if wrap else stack
            model(stack.batch(0))
            model(stack.batch(1)).backward()
            torch.optim.SGD(model.parameters(), lr=0.1).step()
            return dict(model.full_state_dict() if wrap else model.state_dict())

        assert_same_in_fp32(on_ranks(2, run, True)[0], run(False), what=STEPPED)

    def test_two_models_may_run_forward_twice_and_evaluate_before_any_backward(self, on_ranks):
        def run(wrap):
            stacks = [Stack(depth=2, seed=seed) for seed in range(2)]
            models = [page.Zero3(stack, stack.blocks) if wrap else stack for stack in stacks]
            losses = [sum(model(stacks[0].batch(index)) for model in models) for index in range(2)]
            with torch.no_grad():
                models[0](stacks[0].batch(2))
            for loss in losses:
                loss.backward()
            for model in models:
                torch.optim.SGD(model.parameters(), lr=0.1).step()
            return [dict(m.full_state_dict() if wrap else m.state_dict()) for m in models]

        what = "both models' weights after a step, and those of the plain models"
        assert_same_in_fp32(on_ranks(2, run, True)[0], run(False), what=what)


class TestZero3Memory(Stage):
    def test_only_a_few_units_are_ever_full_at_the_third_step_as_at_the_first(self, on_ranks):
        assert_saves_memory(on_ranks, STEPS)

    def test_the_weights_outside_the_units_are_freed_too(self, on_ranks):
        def run():
            with memory_by_phase() as phases:
                stack = Stack(**DEEP)
                model = page.Zero3(stack, [])
                model(stack.batch(0)).backward()
                phases.end("backward")
                with torch.no_grad():
                    model(stack.batch(1))
                phases.end("evaluation")
            return phases.left

        for when, alive in on_ranks(2, run)[0].items():
            why = "this rank's shards, their gradients and nine blocks"
            assert_at_most(alive, 2 * SHARDS + 9 * BLOCK_BYTES, f"after {when}, with no units", why)

    def test_it_still_learns_what_one_process_would(self, on_ranks):
        assert_same_in_fp32(on_ranks(2, trained)[0], trained_alone(2), what=LEARNED)

    def test_a_unit_may_return_a_view_that_its_caller_changes_in_place(self, on_ranks):
        def run(wrap):
            torch.manual_seed(0)
            layers = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3), nn.LeakyReLU(inplace=True))
            model = page.Zero3(layers, layers[:2]) if wrap else layers
            model(torch.randn(2, 2, 3)).sum().backward()  # of such a batch, a layer returns a view
            torch.optim.SGD(model.parameters(), lr=0.1).step()
            return dict(model.full_state_dict() if wrap else model.state_dict())

        assert_same_in_fp32(on_ranks(2, run, True)[0], run(False), what=STEPPED)


class TestZero3Tied(Stage):
    def test_a_weight_in_two_units_is_one_weight_with_both_gradients(self, on_ranks):
        for state in on_ranks(2, partial(trained, tied=True)):
            assert_same_in_fp32(state, trained_alone(2, tied=True), what=LEARNED)

    def test_a_layer_may_be_in_two_units(self, on_ranks):
        def run(wrap):
            stack = Stack()
            stack.blocks[2].linear = stack.blocks[0].linear
            model = page.Zero3(stack, stack.blocks) if wrap else stack
            model(stack.batch(0)).backward()
            torch.optim.SGD(model.parameters(), lr=1).step()
            return dict(model.full_state_dict() if wrap else model.state_dict())

        assert_same_in_fp32(on_ranks(2, run, True)[0], run(False), what=STEPPED)

    def test_it_still_saves_the_memory(self, on_ranks):
        assert_saves_memory(on_ranks, tied=True)


class TestZero3Half(Stage):
    @pytest.mark.parametrize("given", [torch.float32, torch.float64], ids=str)
    def test_the_model_computes_in_the_compute_type_and_its_inputs_are_cast(self, on_ranks, given):
        def run():
            layers = nn.Sequential(nn.Linear(2, 2))
            embedding = nn.Embedding(2, 2)
            return [
                page.Zero3(layers, layers, torch.bfloat16)(torch.ones(2, dtype=given)).dtype,
                page.Zero3(embedding, [], torch.float16)(torch.tensor([1])).dtype,
            ]

        what = "the types of the results of a layer in bf16, and of an embedding in fp16"
        assert on_ranks(2, run)[0] == [torch.bfloat16, torch.float16], what

    def test_a_buffer_keeps_its_type_and_value(self, on_ranks):
        def run():
            _, model = build(dtype=torch.bfloat16, depth=1)
            return model.full_state_dict()["offset"]

        what = "a buffer in the full state dict, and in the plain model"
        assert_same_bits(on_ranks(2, run)[0], Stack(depth=1).offset, what=what)

    @pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
    def test_shards_are_masters_and_the_mean_is_taken_in_fp32(self, on_ranks, dtype):
        def run():
            scale = Scale()
            scale.weight.data += 2**-12  # which neither type can hold
            model = page.Zero3(scale, [], compute_dtype=dtype)
            model(torch.tensor([2048.0, 1.0][dist.get_rank()])).backward()  # nor their sum
            torch.optim.SGD(model.parameters(), lr=1).step()
            return model.full_state_dict()["weight"]

        what = "a master of 1 + 2**-12, after a step by the mean of 2,048 and 1"
        assert_same_bits(on_ranks(2, run), [torch.full((4,), 1 + 2**-12 - 1024.5)] * 2, what=what)

    def test_the_smallest_gradient_is_not_lost_in_the_division(self, on_ranks):
        def run():
            model = page.Zero3(Scale(), [], compute_dtype=torch.float16)
            model(torch.tensor(2.0**-24)).backward()
            return norm_over_ranks(model.parameters())

        what = "the norm of four gradients of 2**-24, half of which is 0 in fp16"
        assert on_ranks(2, run) == [2**-23] * 2, what

    def test_gathering_in_half_precision_sends_half_the_bytes(self, on_ranks):
        @torch.no_grad()
        def run(dtype):
            stack, model = build(dtype=dtype, **DEEP)
            with mt.measure_traffic() as traffic:
                model(stack.batch(0))
            return traffic.sent

        in_half, in_fp32 = (on_ranks(2, run, dtype)[0] for dtype in (torch.bfloat16, None))
        what = "the bytes that forward sends in bf16, and half of those in fp32"
        assert in_half == pytest.approx(in_fp32 / 2, rel=0.05), what

    def test_it_still_saves_the_memory(self, on_ranks):
        assert_saves_memory(on_ranks, dtype=torch.bfloat16)


class TestZero3Recompute(Stage):
    @pytest.mark.parametrize("where", PLACES)
    def test_ranks_learn_what_one_process_would(self, on_ranks, where):
        for state in on_ranks(2, partial(trained, recompute=where)):
            assert_same_in_fp32(state, trained_alone(2), what=LEARNED)

    @pytest.mark.parametrize("where", PLACES)
    def test_it_still_saves_the_memory(self, on_ranks, where):
        assert_saves_memory(on_ranks, recompute=where)


class TestZero3Run(Stage):
    def test_frozen_units_are_freed_by_the_end_of_backward(self, on_ranks):
        def run():
            with memory_by_phase() as phases:
                stack = Stack(depth=8, width=64).requires_grad_(False)
                model = page.Zero3(stack, stack.blocks)
                model(stack.batch(0).requires_grad_()).backward()
                phases.end("backward")
            return phases.left["backward"]

        for alive in on_ranks(2, run):
            why = "half of eight frozen blocks, and three blocks"
            assert_at_most(alive, (4 + 3) * BLOCK_BYTES, "after backward", why)

    @example(run=Run(3, world_size=1, width=1, arguments="several", result="a named tuple"))
    @example(run=Run(3, world_size=2, unused="sometimes", micro_batches=2, tied="in one unit"))
    @example(run=Run(3, world_size=2, overflow=Overflow(1, (1,), inf), result="nested"))
    @example(run=Run(3, world_size=4, width=3, tied="in a unit and outside", max_norm=0.25))
    @example(run=Run(3, world_size=1, frozen="blocks.0", reused=True, recompute="around each unit"))
    @example(run=Run(3, world_size=1, arguments="nested", compute_dtype=torch.bfloat16))
    @example(
        run=Run(
            3,
            world_size=2,
            frozen="blocks.1.linear.weight",
            arguments="keywords",
            recompute="inside each unit",
            compute_dtype=torch.float16,
            overflow=Overflow(2, (0, 1), nan),
        )
    )
    @given_runs(4, run=runs(stages=[3]))
    def test_the_training_script_learns_what_one_process_would(self, on_ranks, run):
        assert_trains_like_one_process(on_ranks, page, run)
