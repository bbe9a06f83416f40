"""The stages of `LossScaler` in minitrain/simple/mixed_precision.py."""

import math
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from capstones import NOT_FINITE, assert_own_work, faults_by_step, given_runs, sgd
from hypothesis import example, given
from hypothesis import strategies as st
from support import Awkward, Quirks, assert_close, assert_same_bits, one_weight, small_numbers
from torch import nn

from minitrain.simple import mixed_precision as page


def with_gradients(*values):
    parameters = [nn.Parameter(torch.ones(2)) for _ in values]
    for parameter, value in zip(parameters, values, strict=True):
        parameter.grad = None if value is None else torch.tensor([1.0, value])
    return parameters


class Stage:
    def test_a_first_small_use_works_with_torch_alone(self):
        assert_own_work(page, lambda: page.LossScaler().scale(torch.ones(())))


class TestScalerScale(Stage):
    @pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
    def test_the_scale_starts_at_65536_and_the_product_is_made_in_fp32(self, dtype):
        scaler = page.LossScaler()
        assert scaler.loss_scale == 65536, "the default loss_scale"
        scaled = scaler.scale(torch.tensor(5.0, dtype=dtype))
        assert_same_bits(scaled, torch.tensor(327680.0), what="a half loss of 5, scaled")

    def test_scaling_leaves_the_loss_itself_as_it_was(self):
        loss = torch.tensor(5.0)
        page.LossScaler().scale(loss)
        assert loss.item() == 5, "a loss of 5, after it was passed to scale"

    @pytest.mark.parametrize("bad", NOT_FINITE)
    def test_scaling_does_not_hide_a_loss_that_is_not_finite(self, bad):
        scaled = page.LossScaler().scale(torch.tensor(bad))
        assert_same_bits(scaled, torch.tensor(bad), equal_nan=True, what=f"{bad}, scaled")

    @pytest.mark.parametrize("scale", [2.5, 0.75, 2.0**40])
    def test_the_scale_need_not_be_a_whole_number_or_fit_in_fp16(self, scale):
        scaler, [weight] = page.LossScaler(scale), with_gradients(scale)
        assert scaler.scale(torch.ones(())).item() == scale, "a loss of 1, scaled"
        scaler.unscale_([weight])
        # Multiplying by 1 / scale is as good as dividing, and rounds twice, by 6e-8 each time.
        what = f"a gradient of {scale}, unscaled"
        assert_close(weight.grad[1], torch.ones(()), rtol=2e-7, what=what)

    def test_a_gradient_that_fp16_would_lose_survives(self):
        weight, scaler = nn.Parameter(torch.ones(())), page.LossScaler(init_scale=1024)
        scaler.scale(weight.half().float() * 2.0**-30).backward()
        assert scaler.unscale_([weight]) is True, "what unscale_ returns"
        assert weight.grad.item() == 2.0**-30, "the gradient after unscaling"

    @given(st.lists(st.none() | small_numbers, min_size=1), st.integers(0, 20))
    def test_unscaling_divides_each_gradient_that_there_is(self, values, exponent):
        parameters = with_gradients(*values)
        expected = [None if p.grad is None else p.grad / 2**exponent for p in parameters]
        assert page.LossScaler(2.0**exponent).unscale_(iter(parameters)) is True, "the verdict"
        gradients = [p.grad for p in parameters]
        assert_same_bits(gradients, expected, what="each gradient, and its quotient by the scale")

    def test_both_methods_follow_a_change_of_the_scale(self):
        scaler = page.LossScaler()
        for scale in (2.0, 8.0, 4.0):
            scaler.loss_scale, [weight] = scale, with_gradients(8.0)
            assert scaler.scale(torch.ones(())).item() == scale, "a loss of 1, scaled"
            scaler.unscale_([weight])
            assert weight.grad[1].item() == 8 / scale, "a gradient of 8, unscaled"

    @pytest.mark.parametrize("shapes", [[(2, 3), ()], [(2,), (0,)], []], ids=str)
    def test_there_may_be_any_number_of_gradients_of_any_shape(self, shapes):
        parameters = [nn.Parameter(torch.ones(shape)) for shape in shapes]
        for parameter in parameters:
            parameter.grad = torch.full_like(parameter, 4.0)
        assert page.LossScaler(4.0).unscale_(parameters) is True, "what unscale_ returns"
        gradients, ones = [p.grad for p in parameters], [torch.ones(shape) for shape in shapes]
        assert_same_bits(gradients, ones, what="gradients of 4, unscaled by 4")

    def test_gradients_may_be_transposed_views_of_one_tensor(self):
        parameters = [nn.Parameter(torch.ones(3, 2)) for _ in range(2)]
        for parameter, piece in zip(parameters, torch.full((2, 2, 3), 4.0), strict=True):
            parameter.grad = piece.T
        page.LossScaler(4.0).unscale_(parameters)
        gradients, ones = [p.grad for p in parameters], [torch.ones(3, 2)] * 2
        assert_same_bits(gradients, ones, what="gradients of 4, unscaled by 4")

    def test_a_gradient_is_divided_even_after_an_overflow_or_on_a_frozen_weight(self):
        parameters = with_gradients(math.inf, 4.0, 4.0)
        parameters[2].requires_grad_(False)
        page.LossScaler(4.0).unscale_(parameters)
        found = [p.grad[1].item() for p in parameters[1:]]
        assert found == [1, 1], "two gradients of 4, unscaled by 4, of which the second is frozen"

    @pytest.mark.parametrize("bad", NOT_FINITE)
    @pytest.mark.parametrize(("place", "scale"), [(0, 65536.0), (1, 65536.0), (2, 1.0)])
    def test_one_element_that_is_not_finite_is_an_overflow(self, bad, place, scale):
        values, scaler = [1.0, 1.0, 1.0], page.LossScaler(scale)
        values[place] = bad
        assert scaler.unscale_(with_gradients(*values)) is False, "what unscale_ returns"
        assert scaler.unscale_(with_gradients(1.0)) is True, "the verdict on the next step"

    def test_large_gradients_are_no_overflow_even_if_their_sum_would_be(self):
        assert page.LossScaler(1.0).unscale_(with_gradients(3e38, 3e38)) is True, "the verdict"


class TestScalerSearch(Stage):
    @given(st.lists(st.booleans(), max_size=14), st.integers(1, 4))
    def test_the_scale_moves_as_grad_scalers_does(self, overflows, interval):
        ours = page.LossScaler(growth_interval=interval)
        stock = torch.amp.GradScaler("cpu", growth_interval=interval)
        weight, optimizer = one_weight()
        for overflow in overflows:
            stock.scale(weight * (math.inf if overflow else 1)).backward()
            stock.step(optimizer)
            stock.update()
            optimizer.zero_grad()
            ours.update(not overflow)
            assert ours.loss_scale == stock.get_scale(), "the scale, and GradScaler's"

    def test_by_default_it_grows_after_2000_steps(self):
        scaler, scales = page.LossScaler(4.0), []
        for _ in range(2000):
            scaler.update(True)
            scales.append(scaler.loss_scale)
        assert scales[-2:] == [4, 8], "the scale after steps 1,999 and 2,000"

    def test_each_scaler_counts_its_own_steps(self):
        scalers = [page.LossScaler(4.0, growth_interval=2) for _ in range(2)]
        for scaler in scalers:
            scaler.update(True)
        assert [s.loss_scale for s in scalers] == [4, 4], "two scales, after one step of each"

    def test_the_scale_can_grow_far_beyond_the_range_of_fp16(self):
        scaler = page.LossScaler(2.0**100, growth_interval=1)
        scaler.update(True)
        assert scaler.loss_scale == 2.0**101, "a scale of 2**100, after it has grown"

    def test_a_scale_that_the_caller_has_set_can_fall_all_the_way_to_1_and_recover(self):
        scaler = page.LossScaler(growth_interval=1)
        scaler.loss_scale = 2.0**60
        for _ in range(60):
            scaler.update(False)
        assert scaler.loss_scale == 1, "a scale that was set to 2**60, after 60 overflows"
        scaler.update(True)
        assert scaler.loss_scale == 2, "a scale of 1, after it has grown"

    @pytest.mark.parametrize("init_scale", [2.0, 1.5])
    def test_an_overflow_at_a_scale_of_1_or_less_is_an_error(self, init_scale):
        scaler = page.LossScaler(init_scale)
        scaler.update(False)
        assert scaler.loss_scale == init_scale / 2, "the scale after the first overflow"
        with pytest.raises(FloatingPointError):
            scaler.update(False)


def verdicts(gradients_by_step):
    scaler = page.LossScaler()
    return [scaler.unscale_(with_gradients(each[dist.get_rank()])) for each in gradients_by_step]


def verdict_if_rank_0_has_no_parameters():
    return page.LossScaler().unscale_(with_gradients(math.inf) if dist.get_rank() else [])


class TestScalerRanks(Stage):
    def test_an_overflow_on_any_rank_is_one_on_all(self, on_ranks):
        steps = [(1.0, 1.0), (math.inf, 1.0), (1.0, math.nan), (None, math.inf), (1.0, None)]
        expected = [[True, False, False, False, True]] * 2
        assert on_ranks(2, verdicts, steps) == expected, f"the verdicts on the gradients {steps}"

    def test_overflows_on_both_ranks_do_not_cancel(self, on_ranks):
        steps = [(math.inf, math.inf), (math.inf, -math.inf), (math.nan, math.nan)]
        expected = [[False, False, False]] * 2
        assert on_ranks(2, verdicts, steps) == expected, f"the verdicts on the gradients {steps}"

    def test_a_rank_without_parameters_takes_part(self, on_ranks):
        found = on_ranks(2, verdict_if_rank_0_has_no_parameters)
        assert found == [False, False], "the verdict, if rank 0 has nothing and rank 1 overflows"

    def test_a_lone_process_needs_no_process_group(self):
        assert page.LossScaler().unscale_(with_gradients(1.0)) is True, "what unscale_ returns"


class Part(Awkward):
    """One rank's part of a model. No other rank has these weights, as with shards."""

    def __init__(self, rank, run):
        super().__init__(Quirks(rank, run.width, run.tied, run.frozen))
        self.rank, self.run = rank, run

    def backward(self, scaler, step):
        """Add up a step's gradients, in fp16. Then spoil one element, if a fault is due."""
        for index in range(self.run.micro_batches):
            with torch.autocast("cpu", dtype=torch.float16):
                loss = self(self.batch(step, index))
            scaler.scale(loss / self.run.micro_batches).backward()
        if self.rank in self.run.faults[step]:
            self.blocks[0].linear.weight.grad[-1, -1] = self.run.faults[step][self.rank]

    def outcome(self, skipped, scale):
        weights = nn.utils.parameters_to_vector(self.parameters()).detach()
        return {"skipped": skipped, "next scale": float(scale), "weights": weights}


def train_own_part(run):
    part, history = Part(dist.get_rank(), run), {}
    optimizer = sgd(part.parameters())
    scaler = page.LossScaler(run.init_scale, run.growth_interval)
    for step in range(len(run.faults)):
        part.backward(scaler, step)
        finite = scaler.unscale_(part.parameters())
        if finite:
            optimizer.step()
        scaler.update(finite)
        optimizer.zero_grad()
        history[f"step {step + 1}"] = part.outcome(not finite, scaler.loss_scale)
    return history


def train_all_parts_with_grad_scaler(run):
    parts = nn.ModuleList(Part(rank, run) for rank in range(run.world_size))
    optimizer, histories = sgd(parts.parameters()), [{} for _ in parts]
    scaler = torch.amp.GradScaler("cpu", run.init_scale, growth_interval=run.growth_interval)
    for step in range(len(run.faults)):
        for part in parts:
            part.backward(scaler, step)
        before = scaler.get_scale()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        after = scaler.get_scale()
        for part, history in zip(parts, histories, strict=True):
            history[f"step {step + 1}"] = part.outcome(after < before, after)
    return histories


PLAIN = {"width": 2, "tied": False, "frozen": "nothing", "micro_batches": 2}
PLAIN |= {"init_scale": 2.0**8, "growth_interval": 2}


class TestScalerRun(Stage):
    @example(world_size=1, faults=[{}, {}, {0: math.nan}, {}], **PLAIN)
    @example(world_size=3, faults=[{2: math.inf}, {0: math.inf, 1: math.nan}, {}, {}], **PLAIN)
    @example(world_size=4, faults=[{}, {1: -math.inf}, dict.fromkeys(range(4), math.inf)], **PLAIN)
    @given_runs(
        6,
        world_size=st.integers(1, 4),
        # For each step, the ranks that find an element in their gradients that is not finite.
        faults=faults_by_step,
        width=st.integers(1, 5),
        tied=st.booleans(),
        frozen=st.sampled_from(["nothing", "gain", "blocks.1"]),
        micro_batches=st.integers(1, 2),
        init_scale=st.sampled_from([2.0**8, 2.0**16, 2.0**18]),  # the larger ones overflow fp16
        growth_interval=st.integers(1, 3),
    )
    def test_every_rank_trains_as_pytorch_does_in_one_process(self, on_ranks, **drawn):
        run = SimpleNamespace(**drawn)
        ours = on_ranks(run.world_size, train_own_part, run)
        # The scales are powers of two, so no way to multiply or divide by them rounds anything.
        what = "the state after each step, and the same with GradScaler"
        assert_close(ours, train_all_parts_with_grad_scaler(run), rtol=0, what=what)
