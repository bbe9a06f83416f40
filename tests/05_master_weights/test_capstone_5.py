"""The stages of `MasterWeights` in minitrain/simple/mixed_precision.py."""

import math
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from capstones import (
    BLOCK_BYTES,
    DEEP,
    MODEL_BYTES,
    NOT_FINITE,
    STEPS,
    Scale,
    Stack,
    assert_at_most,
    assert_own_work,
    faults_by_step,
    given_runs,
    memory_by_phase,
)
from hypothesis import example
from hypothesis import strategies as st
from master_runs import Tagger, train, train_with_casts
from support import assert_close, assert_same_bits, dtypes
from torch import nn

from minitrain.simple import mixed_precision as page

each_half_type = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)


class Stage:
    def test_a_first_small_use_works_with_torch_alone(self):
        assert_own_work(page, lambda: page.MasterWeights(Scale(), torch.float16))


class TestMastersCopies(Stage):
    @each_half_type
    @pytest.mark.parametrize("tied", [False, True])
    def test_masters_keep_every_digit_and_the_weights_are_rounded(self, dtype, tied):
        model, before = Stack(tied=tied), [p.detach() for p in Stack(tied=tied).parameters()]
        weights, masters = list(model.parameters()), page.MasterWeights(model, dtype)
        what = "the masters, and the weights from before the rounding"
        assert_same_bits(list(masters.parameters()), before, what=what)
        what = "the model's weights, and the old ones rounded"
        assert_same_bits(list(model.parameters()), [x.to(dtype) for x in before], what=what)
        ids = list(map(id, model.parameters()))
        assert ids == list(map(id, weights)), "the ids of the weights, and their ids before"

    def test_a_frozen_weight_is_rounded_and_has_no_master(self):
        model = Stack(depth=1)
        model.gain.requires_grad_(False)
        masters = page.MasterWeights(model, torch.float16)
        assert len(list(masters.parameters())) == 2, "the masters of 3 weights, with 1 frozen"
        assert model.gain.dtype == torch.float16, "the frozen weight's type"

    def test_buffers_and_integers_are_left_alone(self):
        model = Stack(depth=1)
        model.count = nn.Parameter(torch.tensor(1), requires_grad=False)
        model.blocks[0].register_buffer("position", torch.tensor(2049.0, dtype=torch.float64))
        before = {name: buffer.clone() for name, buffer in model.named_buffers()}
        page.MasterWeights(model, torch.float16)
        assert_same_bits(dict(model.named_buffers()), before, what="the buffers, and the old ones")
        assert model.count.dtype == torch.int64, "an integer parameter's type"

    def test_norms_embeddings_and_scalars_are_no_exception(self):
        model = Tagger(width=1)
        shapes = [weight.shape for weight in model.parameters()]
        masters = page.MasterWeights(model, torch.float16)
        assert [p.shape for p in masters.parameters()] == shapes, "the masters' shapes"
        others = [name for name, p in model.named_parameters() if p.dtype != torch.float16]
        assert others == [], "the weights that are not in fp16"

    @pytest.mark.parametrize("old_type", [torch.bfloat16, torch.float64], ids=str)
    def test_the_model_need_not_start_in_fp32(self, old_type):
        model = Scale().to(old_type)
        [master] = page.MasterWeights(model, torch.float16).parameters()
        assert model.weight.dtype == torch.float16, "the weight's type"
        assert master.dtype == torch.float32, "the master's type"

    @pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
    def test_a_master_is_an_fp32_copy_even_if_the_weight_keeps_its_type(self, dtype):
        model = Scale().to(dtype)
        [master] = page.MasterWeights(model, dtype).parameters()
        assert master.dtype == torch.float32, "the master's type"
        nn.init.zeros_(master)
        assert model.weight.tolist() == [1] * 4, "weights of 1, after their master is zeroed"

    def test_each_model_has_its_own_masters_whenever_it_is_asked(self):
        both = [page.MasterWeights(Stack(depth=depth), torch.float16) for depth in (1, 2)]
        first, again = ([list(masters.parameters()) for masters in both] for _ in range(2))
        assert list(map(len, first)) == [3, 5], "the number of masters of each of two models"
        ids = [[id(master) for masters in call for master in masters] for call in (again, first)]
        assert ids[0] == ids[1], "the masters' ids at a second call of parameters(), and the first"


class TestMastersGradients(Stage):
    def test_backward_gives_the_master_the_gradient_and_keeps_no_other(self):
        model = Scale()
        [master] = page.MasterWeights(model, torch.float16).parameters()
        model(torch.arange(4.0)).backward()
        assert_same_bits(master.grad, torch.arange(4.0), what="the master's gradient")
        if model.weight.grad is not None:
            assert model.weight.grad is master.grad, "the weight's gradient, and the master's"

    def test_micro_batches_add_up_in_fp32(self):
        model = Scale()
        [master] = page.MasterWeights(model, torch.float16).parameters()
        for gradient in (2048.0, 1.0):  # in fp16, 2048 + 1 is 2048
            model(torch.tensor(gradient)).backward()
        assert master.grad.tolist() == [2049] * 4, "the master's gradient, which is 2048 + 1"

    @pytest.mark.parametrize("gradient", [*NOT_FINITE, 0.0, 2.0**100, 2.0**-100])
    def test_the_master_gets_whatever_bf16_can_hold_even_an_overflow(self, gradient):
        model = Scale()
        [master] = page.MasterWeights(model, torch.bfloat16).parameters()
        expected = torch.full((4,), gradient)
        for terms in ([gradient], [gradient, 0.0], [0.0, gradient]):
            master.grad = None
            for term in terms:
                model(torch.tensor(term)).backward()
            what = f"the master's gradient, after micro-batches with the gradients {terms}"
            assert_close(master.grad, expected, rtol=0, equal_nan=True, what=what)

    def test_a_weight_that_backward_does_not_reach_leaves_its_master_without_a_gradient(self):
        models = nn.ModuleList([Scale(), Scale()])
        _, unused = page.MasterWeights(models, torch.float16).parameters()
        models[0](torch.ones(4)).backward()
        assert unused.grad is None, "the gradient of an unused weight's master"

    def test_a_gradient_that_is_changed_in_place_or_replaced_stays_changed(self):
        model = Scale()
        [master] = page.MasterWeights(model, torch.float16).parameters()
        model(torch.tensor(8.0)).backward()
        master.grad.div_(4)
        model(torch.tensor(1.0)).backward()
        assert master.grad.tolist() == [3] * 4, "the master's gradient, which is 8 / 4 + 1"
        master.grad = torch.full((4,), 5.0)
        model(torch.tensor(1.0)).backward()
        assert master.grad.tolist() == [6] * 4, "the master's gradient, which was set to 5, plus 1"

    def test_a_model_in_eval_mode_has_gradients_too(self):
        model = Scale().eval()
        [master] = page.MasterWeights(model, torch.float16).parameters()
        model(torch.ones(4)).backward()
        assert_same_bits(master.grad, torch.ones(4), what="the master's gradient")

    def test_a_later_hook_on_the_weight_finds_the_gradient_on_the_master(self):
        model, seen = Scale(), []
        [master] = page.MasterWeights(model, torch.float16).parameters()
        model.weight.register_post_accumulate_grad_hook(
            lambda _: seen.append(None if master.grad is None else master.grad[0].item())
        )
        for gradient in (2.0, 3.0):
            model(torch.tensor(gradient)).backward()
        assert seen == [2, 5], "the master's gradient inside the hook, for terms of 2 and 3"

    def test_two_models_take_turns_and_each_step_starts_a_new_sum(self):
        models = [Scale(), Scale()]
        masters = [p for m in models for p in page.MasterWeights(m, torch.float16).parameters()]
        for step in range(1, STEPS + 1):
            losses = [model(torch.tensor(step * 10.0**i)) for i, model in enumerate(models)]
            for loss in losses:
                loss.backward()
            expected = [torch.full((4,), step * 10.0**i) for i in range(2)]
            what = f"each model's gradient at step {step}, and its input"
            assert_same_bits([master.grad for master in masters], expected, what=what)
            for master in masters:
                master.grad = None

    def test_half_gradients_never_pile_up(self):
        with memory_by_phase() as phases:
            model = Stack(**DEEP)
            masters = page.MasterWeights(model, torch.bfloat16)
            for step in range(STEPS):
                for master in masters.parameters():
                    master.grad = None
                model(model.batch(step)).backward()
                phases.end(f"step {step + 1}")
        for when, peak in phases.peak.items():
            allowed = 2.5 * MODEL_BYTES + 3 * BLOCK_BYTES
            assert_at_most(peak, allowed, when, "10 bytes per parameter, and three blocks")


class TestMastersStep(Stage):
    @each_half_type
    def test_updates_too_small_for_the_weight_add_up_in_its_master(self, dtype):
        model = Scale()
        masters = page.MasterWeights(model, dtype)
        optimizer = torch.optim.SGD(masters.parameters(), lr=2**-13)
        for step in range(1, 65):
            model(torch.ones(4)).backward()
            optimizer.step()
            optimizer.zero_grad()
            masters.copy_to_model()
            expected = torch.full((4,), 1 - step * 2**-13).to(dtype)
            what = f"the weights after {step} updates of -2**-13, and the exact sum rounded"
            assert_same_bits(model.weight, expected, what=what)

    def test_whatever_is_written_to_a_masters_data_is_rounded_even_to_infinity(self):
        model = Scale()
        masters = page.MasterWeights(model, torch.float16)
        [master] = masters.parameters()
        for value, rounded in [(2049.0, 2048.0), (1e6, math.inf), (3.0, 3.0)]:
            master.data.fill_(value)
            masters.copy_to_model()
            assert model.weight.tolist() == [rounded] * 4, f"fp16 weights, from a master of {value}"

    def test_each_master_goes_to_its_own_weight_past_frozen_and_tied_ones(self):
        model, stock = Stack(tied=True), Stack(tied=True)
        for each in (model, stock):
            each.gain.requires_grad_(False)
        masters = page.MasterWeights(model, torch.float16)
        trainable = [weight for weight in stock.parameters() if weight.requires_grad]
        for master, weight in zip(masters.parameters(), trainable, strict=True):
            weight.data.copy_(nn.init.normal_(master))
        masters.copy_to_model()
        what = "the weights, and their masters rounded or else their old values"
        assert_same_bits(list(model.parameters()), list(stock.half().parameters()), what=what)

    @pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
    def test_the_master_keeps_its_gradient_and_stays_a_copy(self, dtype):
        model = Scale()
        masters = page.MasterWeights(model, dtype)
        [master] = masters.parameters()
        model(torch.ones(4)).backward()
        masters.copy_to_model()
        assert_same_bits(master.grad, torch.ones(4), what="the master's gradient, after the copy")
        nn.init.zeros_(master)
        assert model.weight.tolist() == [1] * 4, "weights of 1, after their master is zeroed"


def train_with_masters(run):
    """Chapter 5's step, on each of several ranks, which add up their masters' gradients."""
    model = Tagger(run.width, run.tied, run.frozen)
    masters = page.MasterWeights(model, run.dtype)
    names = [name for name, weight in model.named_parameters() if weight.requires_grad]
    parameters = dict(zip(names, masters.parameters(), strict=True))

    def find_gradients(backward):
        backward(model, dist.get_rank())
        for gradient in (p.grad for p in parameters.values() if p.grad is not None):
            terms = [torch.empty_like(gradient) for _ in range(run.world_size)]
            dist.all_gather(terms, gradient)
            gradient.copy_(sum(terms))  # in rank order, which `all_reduce` does not promise

    def weights_after_step():
        masters.copy_to_model()
        return dict(model.named_parameters())

    return train(run, parameters, find_gradients, weights_after_step)


PLAIN = {"width": 3, "tied": True, "frozen": "nothing", "micro_batches": 2, "init_scale": 2.0**8}


class TestMastersRun(Stage):
    @example(world_size=1, dtype=torch.float16, faults=[{}, {}, {0: math.inf}, {}], **PLAIN)
    @example(world_size=2, dtype=torch.bfloat16, faults=[{1: math.nan}, {}, {}], **PLAIN)
    @example(world_size=3, dtype=torch.float32, faults=[{}, {}, {}], **PLAIN)
    @given_runs(
        12,
        world_size=st.integers(1, 4),
        dtype=dtypes,
        # For each step, the ranks whose first loss is multiplied by a number that is not finite.
        faults=faults_by_step,
        width=st.integers(2, 7),
        tied=st.booleans(),
        frozen=st.sampled_from(["nothing", "embedding", "norm", "block.linear.bias"]),
        micro_batches=st.integers(1, 3),
        init_scale=st.sampled_from([2.0**8, 2.0**18]),  # the larger one overflows fp16
    )
    def test_it_trains_as_fp32_weights_do_that_are_rounded_at_each_use(self, on_ranks, **drawn):
        run = SimpleNamespace(**drawn)
        ours, stock = on_ranks(run.world_size, train_with_masters, run), train_with_casts(run)
        # Both sides make the same half gradients, and add them up in fp32 in the same order.
        what = "the state at each step, and that of an fp32 model in one process"
        assert_close(ours, [stock] * run.world_size, rtol=0, equal_nan=True, what=what)
