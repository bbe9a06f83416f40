"""What `LossScaler` is for, and the cases in which it differs from `GradScaler` on purpose."""

import math

import pytest
import torch
from steps import step_with
from support import one_weight
from torch import nn

import minitrain as mt


def test_step_says_whether_it_stepped():
    scaler, (weight, optimizer) = mt.LossScaler(init_scale=4), one_weight()
    assert step_with(math.inf, scaler, weight, optimizer) is False
    assert (weight.item(), scaler.get_scale()) == (1, 2)
    assert step_with(6.0, scaler, weight, optimizer) is True
    assert weight.item() == -2


def test_endless_overflow_is_an_error_at_the_floor():
    scaler, (weight, optimizer) = mt.LossScaler(), one_weight()
    with pytest.raises(FloatingPointError, match="lowest loss scale"):
        for _ in range(144):
            step_with(math.nan, scaler, weight, optimizer)
    assert (weight.item(), scaler.get_scale()) == (1, 1)


def test_a_gradient_that_overflows_when_unscaled_is_skipped():
    assert not step_with(3e38, mt.LossScaler(init_scale=0.5, min_scale=0.1), *one_weight())


def test_sparse_gradients_are_unscaled_and_checked():
    def step(factor):
        embedding, scaler = nn.Embedding(3, 1, sparse=True), mt.LossScaler()
        scaler.scale(factor * embedding(torch.tensor([1, 1])).sum()).backward()
        stepped = scaler.step(torch.optim.SGD(embedding.parameters(), lr=1))
        return stepped, embedding.weight.grad.to_dense().flatten().tolist()

    assert step(1.0) == (True, [0, 2, 0])
    assert step(math.inf) == (False, [0, math.inf, 0])


def test_fp16_gradients_are_refused():
    weight = nn.Parameter(torch.ones((), dtype=torch.float16))
    weight.backward()
    with pytest.raises(ValueError, match="MasterWeights"):
        mt.LossScaler().step(torch.optim.SGD([weight]))


@pytest.mark.parametrize(
    "calls", [["unscale_", "unscale_"], ["step", "step"], ["step", "unscale_"]]
)
def test_a_repeated_call_is_refused(calls):
    scaler, (_, optimizer) = mt.LossScaler(), one_weight()
    getattr(scaler, calls[0])(optimizer)
    with pytest.raises(RuntimeError, match="update"):
        getattr(scaler, calls[1])(optimizer)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *[("init_scale", value) for value in (0, -1, math.nan, math.inf)],
        ("growth_interval", 0),
        ("growth_factor", 1),
        ("backoff_factor", 1),
        ("min_scale", 0),
    ],
)
def test_a_bad_setting_is_named(name, value):
    with pytest.raises(ValueError, match=name.removeprefix("init_")):
        mt.LossScaler(**{name: value})


def test_backward_after_unscaling_is_refused():
    scaler, (weight, optimizer) = mt.LossScaler(), one_weight()
    scaler.scale(weight).backward()
    scaler.unscale_(optimizer)
    with pytest.raises(RuntimeError, match="after the last backward"):
        scaler.scale(weight).backward()
