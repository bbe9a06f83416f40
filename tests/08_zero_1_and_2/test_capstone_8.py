"""The stages of minitrain/simple/zero2.py."""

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
    Overflow,
    Run,
    assert_only_matrices_were_halved,
    assert_trains_like_one_process,
    halve_what_decays,
    norm_over_ranks,
    on_ranks_with_nan,
    runs,
    weights_of_each_kind,
)
from support import assert_same_bits

import minitrain as mt
from minitrain.simple import zero2 as page

LEARNED = "the weights after three steps, and those of one process with all the ranks' batches"
BESIDE_UNUSED = "the steps of a weight with gradients of 1 and 3, and of an unused one beside it"

each_case = pytest.mark.parametrize(
    ("world_size", "micro_batches", "tied"),
    [(2, 1, False), (3, 2, True)],
)


def trained(stage, micro_batches, tied):
    stack = Stack(tied=tied)
    zero = page.Zero2(stack, stack.blocks, stage=stage)
    train(stack, stack, zero.parameters(), micro_batches, zero.reduce_scatter, zero.all_gather)
    return dict(stack.state_dict())


def steps_beside_an_unused_weight(stage):
    scale = Scale()
    scale.unused = torch.nn.Parameter(torch.ones(4))
    zero = page.Zero2(scale, [], stage=stage)
    scale(torch.tensor(1.0 + 2 * dist.get_rank())).backward()
    zero.reduce_scatter()
    torch.optim.SGD(zero.parameters(), lr=1).step()
    zero.all_gather()
    return [1 - weight[0].item() for weight in (scale.weight, scale.unused)]


def measured_steps(stage, dtype=None):
    with memory_by_phase() as phases:
        stack = Stack(**DEEP)
        zero = page.Zero2(stack, stack.blocks, compute_dtype=dtype, stage=stage)
        optimizer = torch.optim.SGD(zero.parameters(), lr=0.01)
        phases.end("wrapping")
        for step in range(1, STEPS + 1):
            stack(stack.batch(step)).backward()
            zero.reduce_scatter()
            phases.end(f"backward {step}")
            optimizer.step()
            optimizer.zero_grad()
            zero.all_gather()
            phases.end(f"update {step}")
    return phases


def assert_no_full_gradients_pile_up(phases, weight_bytes, passes=STEPS):
    for step in range(1, passes + 1):
        when, allowed = f"backward {step}", weight_bytes + MODEL_BYTES + 7 * BLOCK_BYTES
        why = "the weights, this rank's shards and their gradients, and seven blocks"
        assert_at_most(phases.peak[when], allowed, f"during {when}", why)


class Stage:
    def test_a_first_small_use_works_with_torch_alone(self, on_ranks):
        on_ranks(2, lambda: assert_own_work(page, lambda: page.Zero2(Scale(), [])))

    def test_the_optimizer_is_given_half_of_the_elements_on_two_ranks(self, on_ranks):
        def run():
            stack = Stack(**DEEP)
            return sum(shard.nbytes for shard in page.Zero2(stack, stack.blocks).parameters())

        for size in on_ranks(2, run):
            assert size == pytest.approx(MODEL_BYTES / 2, rel=0.05), "the bytes in parameters()"


class TestZero2Shards(Stage):
    @pytest.mark.parametrize("world_size", [2, 3])
    def test_all_gather_rebuilds_rank_0s_weights_from_the_shards(self, on_ranks, world_size):
        def run():
            stack = Stack(seed=dist.get_rank(), tied=True)
            zero = page.Zero2(stack, stack.blocks)
            start = {name: tensor.clone() for name, tensor in stack.state_dict().items()}
            for shard in zero.parameters():
                shard.data.mul_(2)
            zero.all_gather()
            return start, list(stack.parameters())

        stack = Stack(tied=True)
        for start, doubled in on_ranks(world_size, run):
            what = "the state after wrapping, and rank 0's"
            assert_same_bits(start, dict(stack.state_dict()), what=what)
            what = "the weights gathered from doubled shards, and twice rank 0's"
            assert_same_bits(doubled, [2 * weight for weight in stack.parameters()], what=what)

    def test_a_frozen_weight_has_no_shard(self, on_ranks):
        def run():
            stack = Stack(width=64)
            stack.blocks[1].requires_grad_(False)
            return sum(shard.nbytes for shard in page.Zero2(stack, stack.blocks).parameters())

        half = pytest.approx(BLOCK_BYTES, rel=0.05)
        assert on_ranks(2, run) == [half] * 2, "the bytes in parameters(), if two blocks train"

    def test_a_shards_dim_tells_whether_it_is_of_a_matrix(self, on_ranks):
        def run():
            model = weights_of_each_kind()
            zero = page.Zero2(model, [])
            halve_what_decays(zero.parameters())
            zero.all_gather()
            return model.state_dict()

        assert_only_matrices_were_halved(on_ranks(2, run)[0])


class TestZero2Stage1(Stage):
    @each_case
    def test_ranks_learn_what_one_process_would(self, on_ranks, world_size, micro_batches, tied):
        for state in on_ranks(world_size, trained, 1, micro_batches, tied):
            alone = trained_alone(world_size, micro_batches, tied=tied)
            assert_same_in_fp32(state, alone, what=LEARNED)

    def test_padding_adds_nothing_to_the_gradient(self, on_ranks):
        def run():
            scale = Scale()
            zero = page.Zero2(scale, [], stage=1)
            scale(torch.tensor(3.0)).backward()
            zero.reduce_scatter()
            return norm_over_ranks(zero.parameters())

        what = "the norm of four gradients of 3 on three ranks, if empty tensors hold NaN"
        assert on_ranks_with_nan(on_ranks, 3, run) == [6] * 3, what

    def test_a_weight_may_get_no_gradient(self, on_ranks):
        assert on_ranks(2, steps_beside_an_unused_weight, 1) == [[2, 0]] * 2, BESIDE_UNUSED

    def test_backward_sends_nothing(self, on_ranks):
        def run():
            stack = Stack()
            zero = page.Zero2(stack, stack.blocks, stage=1)
            sent = []
            for step in range(2):
                with mt.measure_traffic() as traffic:
                    stack(stack.batch(step)).backward()
                zero.reduce_scatter()
                sent.append(traffic.sent)
            return sent

        assert on_ranks(2, run) == [[0, 0]] * 2, "the bytes sent by each of two backward passes"


class TestZero2Stage2(Stage):
    @each_case
    def test_ranks_learn_what_one_process_would(self, on_ranks, world_size, micro_batches, tied):
        for state in on_ranks(world_size, trained, 2, micro_batches, tied):
            alone = trained_alone(world_size, micro_batches, tied=tied)
            assert_same_in_fp32(state, alone, what=LEARNED)

    def test_two_models_may_run_forward_twice_before_any_backward(self, on_ranks):
        def run():
            scales, x = [Scale(), Scale()], torch.tensor(1.0 + 2 * dist.get_rank())
            zeros = [page.Zero2(scale, []) for scale in scales]
            for loss in [scales[0](x) + scales[1](10 * x) for _ in range(2)]:
                loss.backward()
            for zero in zeros:
                zero.reduce_scatter()
                torch.optim.SGD(zero.parameters(), lr=1).step()
                zero.all_gather()
            return [1 - scale.weight[0].item() for scale in scales]

        assert on_ranks(2, run) == [[4, 40]] * 2, "the gradients that the two models stepped by"

    def test_a_weight_may_get_no_gradient(self, on_ranks):
        assert on_ranks(2, steps_beside_an_unused_weight, 2) == [[2, 0]] * 2, BESIDE_UNUSED

    def test_full_gradients_never_pile_up(self, on_ranks):
        for phases in on_ranks(2, measured_steps, 2):
            assert_no_full_gradients_pile_up(phases, MODEL_BYTES)

    def test_none_pile_up_with_a_tied_weight_frozen_biases_and_two_micro_batches(self, on_ranks):
        def run():
            with memory_by_phase() as phases:
                stack = Stack(**DEEP, tied=True)
                for block in stack.blocks:
                    block.linear.bias.requires_grad_(False)
                zero = page.Zero2(stack, stack.blocks)
                phases.end("wrapping")
                for index in (1, 2):
                    stack(stack.batch(index)).backward()
                    phases.end(f"backward {index}")
                zero.reduce_scatter()
            return phases

        for phases in on_ranks(2, run):
            assert_no_full_gradients_pile_up(phases, MODEL_BYTES, passes=2)


class TestZero2Half(Stage):
    @pytest.mark.parametrize("stage", [2, 1])
    @pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
    def test_shards_are_masters_and_the_mean_is_taken_in_fp32(self, on_ranks, stage, dtype):
        def run():
            scale = Scale()
            scale.weight.data += 2**-12  # which neither type can hold
            zero = page.Zero2(scale, [], compute_dtype=dtype, stage=stage)
            for gradients in [(2048.0, 1.0), (-1024.0, -1024.0), (0.5, 0.5)]:
                scale(torch.tensor(gradients[dist.get_rank()])).backward()
                zero.reduce_scatter()
                torch.optim.SGD(zero.parameters(), lr=1).step()
                torch.optim.SGD(zero.parameters(), lr=1).zero_grad()
                zero.all_gather()
            return scale.weight

        what = "the half weight after three steps that take 1 from its master of 1 + 2**-12"
        assert_same_bits(on_ranks(2, run), [torch.full((4,), 2**-12).to(dtype)] * 2, what=what)

    def test_the_smallest_gradient_is_not_lost_in_the_division(self, on_ranks):
        def run():
            scale = Scale()
            zero = page.Zero2(scale, [], compute_dtype=torch.float16)
            scale(torch.tensor(2.0**-24)).backward()
            zero.reduce_scatter()
            return norm_over_ranks(zero.parameters())

        what = "the norm of four gradients of 2**-24, half of which is 0 in fp16"
        assert on_ranks(2, run) == [2**-23] * 2, what

    def test_frozen_weights_get_the_type_too_and_buffers_do_not(self, on_ranks):
        def run():
            stack = Stack(depth=1)
            stack.gain.requires_grad_(False)
            page.Zero2(stack, stack.blocks, compute_dtype=torch.bfloat16)
            return stack.gain.dtype, stack.offset

        dtype, buffer = on_ranks(2, run)[0]
        assert dtype == torch.bfloat16, "the type of a frozen weight"
        assert_same_bits(buffer, Stack(depth=1).offset, what="a buffer after wrapping, and before")

    def test_only_the_shards_are_kept_in_fp32(self, on_ranks):
        for phases in on_ranks(2, measured_steps, 2, torch.bfloat16):
            assert_no_full_gradients_pile_up(phases, MODEL_BYTES / 2)

    def test_no_shard_keeps_its_full_fp32_weight_alive_at_stage_1(self, on_ranks):
        def run():
            stack = Stack(**DEEP)
            zero = page.Zero2(stack, stack.blocks, compute_dtype=torch.bfloat16, stage=1)
            storages = [shard.untyped_storage() for shard in zero.parameters()]
            return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())

        half = pytest.approx(MODEL_BYTES / 2, rel=0.05)
        assert on_ranks(2, run) == [half] * 2, "the bytes in the shards' storages"


class TestZero2Clip(Stage):
    @pytest.mark.parametrize(("max_norm", "after"), [(1.0, [0.6, 0.8]), (10.0, [3.0, 4.0])])
    def test_shards_of_3_and_4_are_clipped_as_one_gradient_of_norm_5(
        self, on_ranks, max_norm, after
    ):
        def run():
            shards = [torch.nn.Parameter(torch.ones(1)) for _ in range(2)]
            shards[0].grad = torch.tensor([3.0 + dist.get_rank()])
            norm = page.clip_grad_norm_(iter(shards), max_norm)
            return float(norm), shards[0].grad.item()

        what = "the norm returned, and the shard's gradient afterwards"
        assert_same_in_fp32(on_ranks(2, run), [(5.0, gradient) for gradient in after], what=what)

    def test_a_rank_may_have_no_gradient_at_all(self, on_ranks):
        def run():
            shards = [torch.nn.Parameter(torch.ones(1)) for _ in range(2)]
            if dist.get_rank() == 1:
                shards[1].grad = torch.tensor([0.5])
            norm = page.clip_grad_norm_(shards, 0.25)
            return float(norm), [shard.grad.item() for shard in shards if shard.grad is not None]

        what = "the norm returned, and the gradients after clipping the only one from 0.5 to 0.25"
        assert_same_in_fp32(on_ranks(2, run), [(0.5, []), (0.5, [0.25])], what=what)

    @pytest.mark.parametrize("gradient", [2.0**-30, 0.0])
    def test_a_tiny_gradient_is_left_as_it_is(self, on_ranks, gradient):
        def run():
            shard = torch.nn.Parameter(torch.ones(1))
            shard.grad = torch.tensor([gradient])
            page.clip_grad_norm_([shard], 1.0)
            return shard.grad.item()

        assert on_ranks(2, run) == [gradient] * 2, "the shard's gradient after clipping to 1"


class TestZero2Run(Stage):
    @example(run=Run(2, world_size=1, width=1, has_units=False, max_norm=0.25))
    @example(run=Run(2, world_size=2, unused="sometimes", micro_batches=2))
    @example(run=Run(1, world_size=2, unused="sometimes", frozen="blocks.0"))
    @example(run=Run(2, world_size=2, overflow=Overflow(1, (1,), inf), arguments="keywords"))
    @example(run=Run(1, world_size=2, overflow=Overflow(2, (0, 1), nan), result="nested"))
    @example(run=Run(2, world_size=4, width=3, tied="in a unit and outside", max_norm=0.25))
    @example(run=Run(1, world_size=3, compute_dtype=torch.bfloat16, unused="always"))
    @example(
        run=Run(
            2,
            world_size=2,
            reused=True,
            recompute="inside each unit",
            compute_dtype=torch.float16,
            overflow=Overflow(2, (0,), inf),
        )
    )
    @given_runs(6, run=runs(stages=[2, 1]))
    def test_the_training_script_learns_what_one_process_would(self, on_ranks, run):
        assert_trains_like_one_process(on_ranks, page, run)
