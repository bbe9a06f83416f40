"""One fixed scale is harmless in range, a rescue below it, and fatal above it."""

import torch
from cells import definitions
from hypothesis import given
from hypothesis import strategies as st
from support import Awkward, assert_same_bits, quirks

steps = definitions("04_loss_scaling", "static_step")


@given(quirks, st.integers(1, 30))
def test_in_fp32_a_power_of_two_changes_no_bit(quirks, exponent):
    def weights(scale):
        model = Awkward(quirks)
        steps.static_step(model(model.batch()), torch.optim.SGD(model.parameters(), lr=1), scale)
        return model.state_dict()

    assert_same_bits(weights(2.0**exponent), weights(1.0))


def test_the_chapters_table():
    def gradients(scale):
        weight = torch.zeros(3, requires_grad=True)
        loss = weight.half().float() @ torch.tensor([2**-30, 2**-10, 2**2])
        steps.static_step(loss, torch.optim.SGD([weight], lr=1), scale)
        return (-weight).tolist()

    assert gradients(1) == [0, 2**-10, 4]
    assert gradients(2**10) == [2**-30, 2**-10, 4]
    assert gradients(2**16) == [2**-30, 2**-10, torch.inf]
