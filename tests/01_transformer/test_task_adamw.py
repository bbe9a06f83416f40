"""`AdamW` takes PyTorch's steps. In float64, the order of operations does not show."""

import torch
from from_scratch import assert_from_scratch
from hypothesis import given
from hypothesis import strategies as st
from support import assert_same_in_float64, small_numbers
from torch import nn

import minitrain as mt


def stepped(optimizers, weight, gradients, **settings):
    """Step with each optimizer in turn, which takes over the state of the one before."""
    weight, state = nn.Parameter(torch.tensor([weight, -2.0], dtype=torch.float64)), None
    for make in optimizers:
        optimizer = make([weight], **settings)
        if state:
            optimizer.load_state_dict(state)
        for gradient in gradients:
            weight.grad = None if gradient is None else weight.new_tensor([gradient, 0.5])
            optimizer.step()
        state = optimizer.state_dict()
    return {"weight": weight, "gradient": weight.grad}


@given(
    weight=small_numbers,
    gradients=st.lists(small_numbers | st.none(), min_size=1, max_size=6),
    lr=st.sampled_from([1.0, 0.01]),
    betas=st.sampled_from([(0.0, 0.0), (0.5, 0.75), (0.9, 0.999)]),
    eps=st.sampled_from([1e-8, 0.5]),
    weight_decay=st.sampled_from([0.0, 0.25]),
)
def test_the_weights_move_as_in_pytorch(weight, gradients, **settings):
    ours = stepped([mt.AdamW], weight, gradients, **settings)
    assert_same_in_float64(ours, stepped([torch.optim.AdamW], weight, gradients, **settings))


def test_each_weight_counts_its_own_steps_and_has_its_groups_settings():
    def run(make):
        a, b = (nn.Parameter(torch.ones((), dtype=torch.float64)) for _ in "ab")
        optimizer = make([{"params": [a]}, {"params": [b], "lr": 0.5, "weight_decay": 0.5}])
        for loss in (lambda: a, lambda: a * b, lambda: 3 * b):
            optimizer.zero_grad()
            loss().backward()
            optimizer.step()
        return {"a": a, "b": b}

    assert_same_in_float64(run(mt.AdamW), run(torch.optim.AdamW))


def test_it_can_exchange_its_state_with_pytorch():
    ours = stepped([torch.optim.AdamW, mt.AdamW, torch.optim.AdamW], 1.0, [1.0, -3.0])
    assert_same_in_float64(ours, stepped([torch.optim.AdamW] * 3, 1.0, [1.0, -3.0]))


def test_it_is_built_from_scratch():
    assert_from_scratch(lambda: stepped([mt.AdamW], 1.0, [1.0]))
