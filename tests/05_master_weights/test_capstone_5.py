"""The stages of `MasterWeights` in minitrain/simple/mixed_precision.py."""

import pytest
import torch
from capstones import (
    BLOCK_BYTES,
    DEEP,
    MODEL_BYTES,
    STEPS,
    Scale,
    Stack,
    assert_at_most,
    assert_own_work,
    memory_by_phase,
)
from support import assert_same_bits
from torch import nn

from minitrain.simple import mixed_precision as page

each_half_type = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)


class Stage:
    def test_the_page_is_your_own_work(self):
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
        page.MasterWeights(model, torch.float16)
        assert model.offset.dtype == torch.float32, "a buffer's type"
        assert model.count.dtype == torch.int64, "an integer parameter's type"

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
