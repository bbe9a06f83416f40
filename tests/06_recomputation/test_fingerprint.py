"""A fingerprint tells apart the tensors of two runs that differ, and no others."""

import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from second_runs import assert_plain, leaf
from support import Spy
from torch import nn

import minitrain as mt
from minitrain.activations import fingerprint as module
from minitrain.activations.fingerprint import COLUMNS, differing, fingerprint

FLOATS = [torch.float64, torch.float32, torch.float16, torch.bfloat16]
CHANGES = {
    "rows swapped": lambda x: x[[1, 0, *range(2, len(x))]],
    "reversed": lambda x: x.flip(1),
    "transposed": lambda x: x.T,
    "negated": lambda x: -x,
    "doubled": lambda x: 2 * x,
}


def differ(first, second, **options):
    return differing([fingerprint(first, **options)], [fingerprint(second, **options)]) == {0}


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    monkeypatch.setattr(module, "_is_on_cpu", lambda _: False)


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("dtype", [*FLOATS, torch.int64, torch.int8, torch.complex64], ids=str)
@pytest.mark.parametrize("size", [4, 256, 1500])
def test_a_change_is_seen(size, dtype, change):
    x = (20 * torch.randn(size, size)).to(dtype)
    assert differ(x, CHANGES[change](x))
    assert not differ(x, x.clone())


@given(st.sampled_from(FLOATS), st.sampled_from([9, 5000, 2**21]), st.integers(0))
def test_the_last_bit_of_any_element_is_seen_even_beside_nan(dtype, size, position):
    x, position = torch.randn(size).to(dtype), position % (size - 2)
    x[-2], x[-1] = math.nan, math.inf
    y = x.clone()
    assert not differ(x, y)
    y[position] = torch.nextafter(y[position], y[-1])
    assert differ(x, y)


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x[:, 1::2],
        lambda x: x[1].expand(5, -1),
        lambda x: x.T[None, 1:],
        lambda x: x[1, 1],
        lambda x: x.to_sparse(),
        lambda x: x.to(torch.complex64).conj(),
        lambda x: x > 0,
    ],
)
@pytest.mark.parametrize("every_byte", [False, True])
def test_any_kind_of_tensor_is_read(view, every_byte):
    x = torch.randn(40, 60)
    y = x.clone()
    assert not differ(view(x), view(y), every_byte=every_byte)
    y[1, 1] *= -1
    assert differ(view(x), view(y), every_byte=every_byte)


def test_a_tensor_without_values_is_not_read():
    freed = torch.ones(5000)
    freed.untyped_storage().resize_(0)
    for x in (freed, torch.ones(5, device="meta"), torch.ones(3, 0)):
        assert not differ(x, x)


def test_check_sees_the_one_swap_that_the_fold_cannot():
    x = torch.randn(2, COLUMNS, dtype=torch.float64)
    assert (differ(x, x.flip(0)), differ(x, x.flip(0), every_byte=True)) == (False, True)


def test_modes_and_the_default_generator_notice_nothing(as_on_a_gpu):
    x, state = torch.ones(3), torch.get_rng_state()
    module._weights.cache_clear()
    with Spy() as spy:
        differ(x, x)
    assert spy.calls == [] and torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_on_a_gpu_another_order_of_a_sum_is_no_difference_but_a_change_is(as_on_a_gpu, dtype):
    terms = torch.randn(8, 256, 256).to(dtype)
    x, y = sum(terms), sum(terms.flip(0))
    assert dtype == torch.float64 or not torch.equal(x, y)
    assert not differ(x, y)
    assert all(differ(x, CHANGES[name](x)) for name in CHANGES if name != "rows swapped")
    y[0, 0] = math.nan
    assert (differ(x, y), differ(y, x), differ(y, y)) == (True, True, False)


@pytest.mark.parametrize("change", CHANGES)
def test_on_a_gpu_integers_are_compared_exactly(as_on_a_gpu, change):
    x = torch.randint(10**6, (64, 64))
    y = x.clone()
    assert differ(x, CHANGES[change](x)) and not differ(x, y)
    y[5, 5] += 1
    assert differ(x, y)


@pytest.mark.parametrize("every_byte", [False, True])
def test_the_storage_can_still_be_freed(every_byte):
    fingerprint(x := torch.ones(3), every_byte)
    assert x.untyped_storage().resizable()


def ctc(x):
    targets = torch.ones(8, 3, dtype=torch.long)
    return F.ctc_loss(x.log_softmax(2), targets, [9, 7, 6, 5, 9, 9, 8, 7], [1, 2, 3, 1] * 2)


WITH_WORKSPACES = {
    "rrelu": lambda: nn.RReLU(),
    "lstm": lambda: lambda x, lstm=nn.LSTM(16, 16): lstm(x)[0],  # noqa: B008
    "ctc": lambda: ctc,
    "bag": lambda: lambda x: F.embedding_bag(torch.ones(4, 2, dtype=torch.long), x[0], mode="sum"),
    "log sigmoid": lambda: F.logsigmoid,
    "attention": lambda: lambda x: F.scaled_dot_product_attention(*[x[None]] * 3),
}


@pytest.mark.parametrize("check", [False, True])
@pytest.mark.parametrize("name", WITH_WORKSPACES)
def test_memory_that_a_kernel_leaves_unset_is_no_difference(name, check):
    def run(call):
        x = leaf(9, 8, 16)
        try:  # in this mode, new memory is filled with NaN: so it is in the first run alone
            torch.use_deterministic_algorithms(True)
            y = call(WITH_WORKSPACES[name](), x)
        finally:
            torch.use_deterministic_algorithms(False)
        return torch.autograd.grad(y.sum(), x)

    assert_plain(run, mt.Recompute(check=check))
