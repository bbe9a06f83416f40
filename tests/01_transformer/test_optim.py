"""AdamW and clipping against PyTorch's, and the shape of the schedule."""

import copy
import math

import pytest
import torch
from fused_sums import needs_stock_rounding
from hypothesis import given
from hypothesis import strategies as st
from support import assert_same_bits, dtypes, seeds
from torch import nn

import minitrain as mt
from minitrain.optim import decay_groups, learning_rate

shapes = st.lists(st.lists(st.integers(1, 9), max_size=3), min_size=1, max_size=4)
adamw_settings = st.fixed_dictionaries(
    {
        "lr": st.floats(1e-5, 1.0),
        "betas": st.tuples(st.floats(0, 0.999), st.floats(0, 0.9999)),
        "eps": st.floats(1e-10, 1e-3),
        "weight_decay": st.floats(0, 0.5),
    }
)


def twins(shapes, dtype=torch.float32):
    ours = [nn.Parameter(torch.randn(shape, dtype=dtype)) for shape in shapes]
    return ours, copy.deepcopy(ours)


def give_gradients(ours, stock, size=1.0, missing=0.0):
    for a, b in zip(ours, stock, strict=True):
        a.grad = None if torch.rand(()) < missing else size * torch.randn_like(a)
        b.grad = copy.deepcopy(a.grad)


@needs_stock_rounding
@given(shapes, dtypes, adamw_settings, st.lists(st.floats(0, 1), min_size=1, max_size=8), seeds)
def test_adamw_is_bit_equal_to_stock(shapes, dtype, settings, schedule, seed):
    torch.manual_seed(seed)
    ours, stock = twins(shapes, dtype)
    optimizers = [
        mt.AdamW(decay_groups(ours), **settings),
        torch.optim.AdamW(decay_groups(stock), **settings),
    ]
    for factor in schedule:
        give_gradients(ours, stock, missing=0.2)
        for optimizer in optimizers:
            optimizer.param_groups[0]["lr"] = factor * settings["lr"]
            optimizer.step()
        assert_same_bits(ours, stock, equal_nan=True)  # in fp16, `eps` can round to zero


def test_a_step_of_adamw_has_temporaries_of_the_size_of_the_largest_weight():
    weights = [nn.Parameter(torch.ones(size)) for size in (600, 1000, 500, 500, 1)]
    for weight in weights:
        weight.grad = torch.ones_like(weight)
    optimizer = mt.AdamW(weights)
    optimizer.step()  # the first makes the moments
    with mt.measure_memory(optimizer) as memory:
        optimizer.step()
    assert memory.peak == 4 * 1000


def test_the_learning_rate_may_be_a_tensor():
    weight = nn.Parameter(torch.tensor([3.0]))
    weight.grad = torch.ones(1)
    mt.AdamW([weight], lr=torch.tensor(0.5), weight_decay=0).step()
    assert weight.item() == pytest.approx(2.5)


@needs_stock_rounding
@pytest.mark.parametrize(
    ("first", "second"), [(mt.AdamW, torch.optim.AdamW), (torch.optim.AdamW, mt.AdamW)]
)
def test_one_adamw_continues_from_the_state_of_the_other(first, second):
    ours, stock = twins([(3, 2)])
    unbroken, optimizer = torch.optim.AdamW(stock), first(ours)
    for step in range(4):
        if step == 2:
            state, optimizer = optimizer.state_dict(), second(ours)
            optimizer.load_state_dict(state)
        give_gradients(ours, stock)
        optimizer.step()
        unbroken.step()
    assert_same_bits(ours, stock)


def test_adamw_runs_a_closure_and_returns_its_loss():
    weight = nn.Parameter(torch.tensor(3.0))

    def closure():
        (loss := weight**2).backward()
        return loss

    assert mt.AdamW([weight], lr=0.5, weight_decay=0).step(closure) == 9
    assert weight.item() == pytest.approx(2.5)  # the first step has the length lr


@pytest.mark.parametrize("setting", [{"lr": -1}, {"eps": math.nan}, {"betas": (0.9, 1.0)}])
def test_adamw_names_a_bad_setting(setting):
    with pytest.raises(ValueError, match=next(iter(setting))):
        mt.AdamW([nn.Parameter(torch.ones(1))], **setting)


def test_only_matrices_decay():
    layer = nn.Linear(2, 2)
    before = copy.deepcopy(layer)
    for parameter in layer.parameters():
        parameter.grad = torch.zeros_like(parameter)
    mt.AdamW(decay_groups(layer.parameters()), lr=1, weight_decay=0.5).step()
    assert_same_bits([layer.weight, layer.bias], [before.weight / 2, before.bias])


@given(shapes, st.floats(1e-3, 100), st.floats(1e-3, 100), seeds)
def test_clipping_equals_stock_done_in_float64(shapes, size, max_norm, seed):
    torch.manual_seed(seed)
    ours, stock = twins(shapes)
    give_gradients(ours, stock, size, missing=0.2)
    stock = list(nn.ParameterList(stock).double())

    norm = mt.clip_grad_norm_(ours, max_norm)
    stock_norm = nn.utils.clip_grad_norm_(stock, max_norm)

    assert_same_bits(norm, stock_norm.float())
    # We round twice, the factor and the product, by at most 2**-24 each.
    torch.testing.assert_close(
        [p.grad for p in ours], [p.grad for p in stock], rtol=2**-23, atol=0, check_dtype=False
    )


def test_clipping_leaves_a_short_gradient_untouched():
    ours, before = twins([(5,)])
    give_gradients(ours, before)
    mt.clip_grad_norm_(ours[0], 100.0)
    assert_same_bits(ours[0].grad, before[0].grad)


def test_the_schedule_climbs_holds_and_falls():
    rates = [learning_rate(step, 100, peak=2.0) for step in (1, 5, 10, 51, 76, 100)]
    assert rates == pytest.approx([0.2, 1.0, 2.0, 2.0, 1.0, 0.04])


@given(st.integers(1, 300))
def test_every_step_of_any_run_learns(steps):
    rates = [learning_rate(step, steps, peak=1.0) for step in range(1, steps + 1)]
    assert min(rates) > 0
    assert max(rates) == 1.0
