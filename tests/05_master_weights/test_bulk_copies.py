"""The notebook's first step equals the engine, until gradients accumulate."""

import torch
from cells import definitions
from hypothesis import given
from support import Awkward, assert_same_bits, half_dtypes, quirks

import minitrain as mt

TwoCopies = definitions("05_master_weights", "TwoCopies").TwoCopies


@given(quirks, half_dtypes)
def test_with_one_micro_batch_it_is_bit_equal(quirks, dtype):
    first, real = Awkward(quirks), Awkward(quirks)
    copies, masters = TwoCopies(first, dtype), mt.MasterWeights(real, dtype)
    optimizers = [mt.AdamW(each.parameters()) for each in (copies, masters)]
    for step in range(3):
        for model in (first, real):
            model(model.batch(step)).backward()
        copies.move_gradients()
        for each, optimizer in zip((copies, masters), optimizers, strict=True):
            optimizer.step()
            optimizer.zero_grad()
            each.copy_to_model()
    assert_same_bits(first.state_dict(), real.state_dict())


def test_it_accumulates_in_half_precision():
    model = torch.nn.ParameterList([torch.zeros(())])
    copies = TwoCopies(model, torch.bfloat16)
    for _ in range(300):
        model[0].backward()
    copies.move_gradients()
    assert copies.master_of[model[0]].grad == 256
