"""`LossScaler` in unusual runs: bad settings, shared weights and spoiled buffers."""

import math

import pytest
import torch
from steps import step_with
from support import one_weight
from torch import nn

import minitrain as mt

# What `LossScaler` is for, and the cases in which it differs from `GradScaler` on purpose.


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


# A gradient that two optimizers share is unscaled once, and a spoiled buffer is an error.


def two_owners():
    weight = nn.Parameter(torch.ones(()))
    return weight, *(torch.optim.SGD([weight], lr=0.25) for _ in range(2))


@pytest.mark.parametrize("unscale_first", [False, True])
def test_two_optimizers_over_one_weight(unscale_first):
    scaler, (weight, *optimizers) = mt.LossScaler(), two_owners()
    for expected in (0.5, 0):
        weight.grad = None
        scaler.scale(weight).backward()
        for optimizer in optimizers if unscale_first else []:
            scaler.unscale_(optimizer)
        assert all(map(scaler.step, optimizers))
        scaler.update()
        assert weight.item() == expected


@pytest.mark.parametrize("set_to_none", [False, True])
def test_each_may_have_its_own_backward(set_to_none):
    scaler, (weight, *optimizers) = mt.LossScaler(), two_owners()
    for optimizer in optimizers:
        optimizer.zero_grad(set_to_none)
        scaler.scale(weight).backward()
        scaler.step(optimizer)
    assert weight.item() == 0.5


def test_a_shared_gradient_that_is_half_unscaled_is_refused():
    scaler, (weight, first, second) = mt.LossScaler(), two_owners()
    scaler.scale(weight).backward()
    scaler.step(first)
    scaler.scale(weight).backward()
    with pytest.raises(RuntimeError, match="call zero_grad between"):
        scaler.step(second)


def test_a_sparse_gradient_may_wait_through_another_backward():
    scaler, (weight, optimizer, _) = mt.LossScaler(), two_owners()
    embedding = nn.Embedding(2, 1, sparse=True)
    scaler.scale(embedding(torch.tensor(1)).sum()).backward()
    scaler.step(torch.optim.SGD(embedding.parameters()))
    scaler.scale(weight).backward()
    scaler.step(optimizer)
    assert weight.item() == 0.75


class Averaging(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(()))

    def forward(self, x):
        self.mean = (self.mean + x.detach().mean()) / 2
        return x


def buffers_after(sizes, make, scaler=None):
    """Train on batches of these sizes of number. At 60,000, the first layer overflows fp16."""
    model = nn.Sequential(nn.Conv1d(2, 2, 1), make())
    nn.init.ones_(model[0].weight), nn.init.zeros_(model[0].bias)
    optimizer = torch.optim.SGD(mt.MasterWeights(model, torch.float16).parameters(), lr=0)
    scaler = scaler or mt.LossScaler(init_scale=16)
    for size in sizes:
        for _ in range(2):
            x = size * torch.linspace(0.75, 1, 8).view(2, 2, 2).half()
            scaler.scale(model(x).float().square().mean()).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    return dict(model.named_buffers())


@pytest.mark.parametrize("sizes", [[6e4], [1, 6e4]])
@pytest.mark.parametrize(
    "make", [lambda: nn.BatchNorm1d(2), lambda: nn.BatchNorm1d(2, affine=False), Averaging]
)
def test_an_overflow_in_forward_that_spoils_a_buffer_is_an_error(make, sizes):
    with pytest.raises(FloatingPointError, match="mean is no longer finite"):
        buffers_after(sizes, make)


def test_an_overflow_in_forward_that_spoils_nothing_is_skipped():
    masked, scaler = nn.Identity(), mt.LossScaler(init_scale=16)
    masked.register_buffer("mask", torch.tensor([0, -math.inf]))
    buffers_after([6e4], lambda: masked, scaler)
    assert scaler.get_scale() == 8


def test_an_overflow_in_backward_alone_counts_the_batch_as_pytorch_does():
    scaler = mt.LossScaler(init_scale=2.0**60)
    assert buffers_after([1], lambda: nn.BatchNorm1d(2), scaler)["1.num_batches_tracked"] == 2
    assert scaler.get_scale() == 2.0**59


def test_another_models_batch_norm_is_neither_rewritten_nor_blamed():
    scaler, other = mt.LossScaler(init_scale=16), nn.BatchNorm1d(1)
    other(torch.tensor([[math.inf], [1.0]]))
    buffers_after([6e4], nn.Identity, scaler)
    assert other.running_var.isnan() and other.num_batches_tracked == 1
