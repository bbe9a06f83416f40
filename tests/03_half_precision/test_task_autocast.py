"""`autocast` gives each operation its inputs in the types that PyTorch's would."""

import pytest
import torch
import torch.nn.functional as F
from from_scratch import assert_from_scratch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import assert_same_bits, half_dtypes
from torch import nn

import minitrain as mt

OPERATIONS = {
    "half: a product": lambda a, b: a @ b,
    "half: with a keyword": lambda a, b: F.linear(a, weight=b),
    "fp32: a loss": F.mse_loss,
    "widest: a list of tensors": lambda a, b: torch.stack([a, b]),
    "widest: with integers": lambda a, b: a.index_copy(0, torch.tensor([1, 0]), b),
    "not in the table": lambda a, b: a.sin() * b,
}


@pytest.mark.parametrize("operation", OPERATIONS)
@settings(max_examples=16)
@given(half_dtypes, st.booleans(), st.booleans())
def test_results_and_gradients_are_as_in_pytorch(operation, half, first_is_half, second_is_half):
    values, types = torch.randn(2, 2, 2), [torch.float32, half]

    def run(autocast):
        a, b = values[0].to(types[first_is_half]), values[1].to(types[second_is_half])
        inputs = [a.requires_grad_(), b.requires_grad_()]
        with autocast("cpu", dtype=half):
            result = OPERATIONS[operation](*inputs)
        return {"result": result, "gradients": torch.autograd.grad(result.sum(), inputs)}

    assert_same_bits(run(mt.autocast), run(torch.autocast))


@given(st.lists(st.tuples(half_dtypes, st.booleans()), min_size=1, max_size=3))
def test_the_innermost_context_decides(levels):
    def nest(autocast, levels):
        x = torch.full((2, 2), 1e5 / 3)  # fp16 and bf16 round this differently
        if not levels:
            return [x @ torch.eye(2)]
        with autocast("cpu", *levels[0]):
            return [*nest(autocast, levels[1:]), x @ torch.eye(2)]

    assert_same_bits(nest(mt.autocast, levels), nest(torch.autocast, levels))


def test_float64_integers_out_and_other_devices_are_left_alone():
    x = torch.ones(2, 2)
    with mt.autocast("cpu"):
        results = [x.double() @ x.double(), x.long() @ x.long(), torch.mm(x, x, out=x.clone())]
    with mt.autocast("cuda"):
        results.append(x @ x)
    assert [r.dtype for r in results] == [torch.float64, torch.int64, torch.float32, torch.float32]


def test_steps_inside_one_context_move_the_loss():
    layer, losses = nn.Linear(1, 1), []
    optimizer = torch.optim.SGD(layer.parameters(), lr=0.1)
    with mt.autocast("cpu"):
        for _ in range(3):
            loss = (layer(torch.ones(1)) - 5).square()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())
    assert losses[0] > losses[1] > losses[2]


def test_a_failed_operation_does_not_turn_casting_off():
    with mt.autocast("cpu"):
        with pytest.raises(RuntimeError):
            torch.ones(2, 3) @ torch.ones(2, 3)
        assert (torch.ones(2, 2) @ torch.ones(2, 2)).dtype == torch.bfloat16


def test_it_is_built_from_scratch():
    def multiply():
        with mt.autocast("cpu"):
            torch.ones(2, 2) @ torch.ones(2, 2)

    assert_from_scratch(multiply, "torch.amp.", "set_autocast_enabled")
