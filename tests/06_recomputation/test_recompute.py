"""`recompute` gives the plain run's gradients, as stock checkpointing does, and holds less."""

from dataclasses import dataclass
from functools import cache, partial

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from references import plain, stock_checkpoint
from support import assert_same_bits, dtypes, gpt_configs, gradients, seeds
from torch import nn
from torch.nn.utils.parametrizations import spectral_norm

import minitrain as mt
from minitrain.model import Block


@given(gpt_configs(dropout=(0.0, 0.3)), dtypes, st.booleans(), st.booleans(), seeds)
def test_gradients_and_random_state_are_bit_equal(config, dtype, nested, input_grad, seed):
    def run(call):
        torch.manual_seed(seed)
        blocks = nn.ModuleList(Block(config) for _ in range(config.layers)).to(dtype)
        x = torch.randn(2, config.context, config.width, dtype=dtype, requires_grad=input_grad)

        def stack(x):
            for block in blocks:
                x = call(block, x)
            return x

        with mt.emulate_tensor_cores():
            y = call(stack, x) if nested else stack(x)
            F.dropout(y).sum().backward()
        return y, x.grad, gradients(blocks), torch.get_rng_state()

    ours = run(mt.recompute)
    assert_same_bits(ours, run(plain))
    assert_same_bits(ours, run(stock_checkpoint))


def test_the_second_run_stops_at_a_matmul_that_is_the_last_to_save():
    reached = []

    def region(x):
        y = x.sin() @ x
        reached.append("the end")
        return y + 1

    mt.recompute(region, torch.ones(1, 1, requires_grad=True)).backward()
    assert reached == ["the end"]


@pytest.mark.parametrize("autocast", [mt.autocast, torch.autocast])
def test_autocast_is_replayed_and_no_cast_goes_stale(autocast):
    def weights(call):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 1))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
        for _ in range(3):
            with autocast("cpu", dtype=torch.bfloat16):
                loss = call(model, torch.randn(3, 4)).sum()
            loss.backward()
            optimizer.step()
        return model.state_dict()

    assert_same_bits(weights(mt.recompute), weights(plain))


@pytest.mark.parametrize("kind", ["keyword", "weight", "bias", "intermediate"])
def test_an_in_place_change_is_an_error(kind):
    t, m = torch.ones((), requires_grad=True), torch.ones(())
    if kind == "keyword":
        y = mt.recompute(lambda t, m: t * (m + 0), t, m=m)
    elif kind == "weight":
        y = mt.recompute(lambda t: t * m, t)
    elif kind == "bias":  # never saved, but read again
        y = mt.recompute(lambda t: (t + m).sin(), t)
    else:
        y = mt.recompute(lambda t: t.exp().add_(1).sin(), t)
    m.mul_(7)
    with pytest.raises(RuntimeError, match="other values" if kind == "bias" else "inplace"):
        y.backward()


def test_a_function_that_saves_other_shapes_the_second_time_is_told_so():
    sizes = iter([1, 2])
    y = mt.recompute(lambda x: x.repeat(next(sizes)).sin(), torch.ones(2, requires_grad=True))
    with pytest.raises(RuntimeError, match=r"\(4,\) in place of .*\(2,\)"):
        y.sum().backward()


def test_a_function_that_saves_less_the_second_time_is_told_so():
    steps = iter([2, 1])

    def region(x):
        for _ in range(next(steps)):
            x = x.sin()
        return x

    with pytest.raises(RuntimeError, match="1 tensors in place of 2"):
        mt.recompute(region, torch.ones((), requires_grad=True)).backward()


def test_the_result_may_be_changed_in_place():
    x = torch.tensor(3.0, requires_grad=True)
    mt.recompute(lambda x: (x * x).add_(1), x).mul_(2).backward()
    assert x.grad == 12


def test_tensors_in_dicts_and_dataclasses_are_arguments_too():
    @dataclass
    class Inputs:
        parts: dict

    x = torch.tensor(3.0, requires_grad=True)
    mt.recompute(lambda i: i.parts["a"] * i.parts["b"][0], Inputs({"a": x, "b": [x]})).backward()
    assert x.grad == 6


def test_batch_norm_counts_one_batch():
    norm = nn.BatchNorm1d(1)
    mt.recompute(norm, torch.arange(1.0, 5.0)[:, None]).square().sum().backward()
    assert (norm.num_batches_tracked, norm.running_mean) == (1, 0.25)


class Decaying(nn.Module):
    """Its result depends on a buffer that it replaces at every call."""

    def __init__(self):
        super().__init__()
        self.register_buffer("gain", torch.ones(3))

    def forward(self, x):
        self.gain = self.gain * 0.5
        return (x * self.gain).sin()


@pytest.mark.parametrize("bare_forward", [False, True])
@pytest.mark.parametrize(
    "make", [Decaying, lambda: nn.BatchNorm1d(3), lambda: spectral_norm(nn.Linear(3, 3))]
)
def test_the_second_run_sees_old_buffers_and_flags_and_leaves_the_new_ones(make, bare_forward):
    def run(call):
        torch.manual_seed(0)
        module, x = make(), torch.randn(4, 3, requires_grad=True)
        fn = module.forward if bare_forward else module
        y = call(lambda x: call(fn, x).sin(), call(fn, x))
        module.eval()
        y.square().sum().backward()
        return x.grad, gradients(module), module.state_dict(), module.training

    assert_same_bits(run(mt.recompute), run(plain))


def test_nested_regions_drop_the_inner_inputs_too():
    def stack(x):
        for _ in range(8):
            x = mt.recompute(torch.sin, x)
        return x.sum()

    x = torch.ones(1000, requires_grad=True)
    with mt.measure_memory(x) as memory:
        loss = mt.recompute(stack, x)
    assert memory.timeline[-1].total == x.nbytes + loss.nbytes


def test_each_recomputed_tensor_is_freed_as_soon_as_it_is_used():
    x = torch.ones(1000, requires_grad=True)
    with mt.measure_memory() as memory:
        mt.recompute(lambda x: x.sin().sin().sin().sin().sum(), x).backward()
    at_each_cosine = [m for m in memory.timeline if m.operation == "cos.default"]
    assert [m.by_kind["activations"] // x.nbytes for m in at_each_cosine] == [4, 3, 2, 1]


def test_weights_that_were_lent_to_a_module_are_lent_again():
    def run(call):
        torch.manual_seed(0)
        layer, weight = nn.Linear(2, 2), torch.randn(2, 2, requires_grad=True)
        layer.forward = partial(call, layer.forward)
        x = torch.ones(2, requires_grad=True)
        y = torch.func.functional_call(layer, {"weight": weight}, x)
        return torch.autograd.grad(y.sum(), [x, weight]), layer.weight

    assert_same_bits(run(mt.recompute), run(plain))


def test_a_buffer_that_two_modules_share_is_still_shared_in_the_second_run():
    class Counting(nn.Module):
        def __init__(self, count):
            super().__init__()
            self.register_buffer("count", count)

        def forward(self, x):
            return (x + self.count.add_(1)).sin()

    def run(call):
        count, x = torch.zeros(()), torch.ones((), requires_grad=True)
        model = nn.Sequential(Counting(count), Counting(count))
        return torch.autograd.grad(call(model, x), x), count

    assert_same_bits(run(mt.recompute), run(plain))


def test_unfreezing_before_backward_is_an_error():
    layer = nn.Linear(2, 2).requires_grad_(False)
    y = mt.recompute(layer, torch.ones(2, 2, requires_grad=True))
    layer.requires_grad_(True)
    with pytest.raises(RuntimeError, match="frozen or unfrozen"):
        y.sum().backward()


def test_kept_results_are_never_handed_to_the_wrong_operation():
    table = cache(lambda: torch.ones(2, 2) @ torch.ones(2, 2))  # a matmul in the first run only
    y = mt.Recompute("matmul")(lambda x: (x @ table()).sin(), torch.ones(2, 2, requires_grad=True))
    with pytest.raises(RuntimeError, match="other values"):
        y.sum().backward()
