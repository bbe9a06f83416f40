"""`sweep` gives the unchunked losses and gradients, and holds only a chunk of logits."""

import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from mixed_matmul import as_on_a_gpu
from support import Spy, assert_close, assert_same_bits, assert_same_in_float64, seeds

import minitrain as mt
from minitrain import chunked_loss
from minitrain.chunked_loss import cross_entropy_in_place, cut_into_chunks, sweep

BOTH = (True, True)


def as_lists(chunks):
    return [(rows.tolist(), targets.tolist()) for rows, targets in chunks]


def named(losses, gradients):
    names = "the losses", "the gradient of hidden", "the weight's gradient"
    return dict(zip(names, (losses, *gradients), strict=True))


def unchunked(hidden, weight, targets, scale):
    inputs = [tensor.clone().requires_grad_() for tensor in (hidden, weight)]
    losses = F.cross_entropy(F.linear(*inputs), targets, ignore_index=-1, reduction="none")
    return named(losses, torch.autograd.grad((losses * scale).sum(), inputs))


def test_chunks_are_full_and_leave_out_the_rows_that_are_ignored():
    targets = torch.tensor([7, -100, -100, 0, 9])
    chunks = as_lists(cut_into_chunks(targets, 2, -100))
    assert chunks == [([0, 3], [7, 0]), ([4], [9])], "each chunk's rows and targets"
    chunks = as_lists(cut_into_chunks(targets[[0, 3, 4]], 5, 0))
    assert chunks == [([0, 2], [7, 9])], "each chunk's rows and targets, if 0 is ignored"


def test_with_no_target_there_is_no_chunk():
    assert cut_into_chunks(torch.tensor([-100]), 2, -100) == [], "the chunks"


@given(st.integers(1, 9), st.integers(1, 4), st.integers(1, 5), st.integers(1, 10), seeds)
def test_the_losses_and_both_gradients_equal_the_unchunked_ones(rows, width, classes, size, seed):
    torch.manual_seed(seed)
    hidden, weight = torch.randn(rows, width).double(), torch.randn(classes, width).double()
    targets, scales = torch.randint(-1, classes, (rows,)), torch.randn(rows).double()
    stock = unchunked(hidden, weight, targets, scales)
    ours = named(*sweep(hidden, weight, cut_into_chunks(targets, size, -1), scales, BOTH))
    assert_same_in_float64(ours, stock, what="the sweep's results, and F.cross_entropy's")


def test_a_later_sweep_of_the_same_chunks_starts_afresh_and_leaves_earlier_results_alone():
    hidden, weight, targets = (
        torch.randn(5, 3).double(),
        torch.randn(4, 3).double(),
        torch.arange(5) - 1,
    )
    chunks, ours, stock = cut_into_chunks(targets, 3, -1), {}, {}
    for name, scale in [("the first sweep", 3.0), ("the second sweep", 0.5)]:
        stock[name] = unchunked(hidden, weight, targets, scale)
        ours[name] = named(*sweep(hidden, weight, chunks, scale, BOTH))
        weight += torch.randn_like(weight)  # as an optimizer would
    assert_same_in_float64(ours, stock, what="the results of two sweeps, and F.cross_entropy's")


def test_with_no_chunk_everything_is_zero():
    losses, gradients = sweep(torch.ones(1, 2), torch.ones(3, 2), [], 1.0, BOTH)
    zeros = named(torch.zeros(1), (torch.zeros(1, 2), torch.zeros(3, 2)))
    assert_same_bits(named(losses, gradients), zeros, what="the results of no chunk, and zeros")


@pytest.mark.parametrize("wanted", [(False, False), (True, False), (False, True), BOTH])
def test_a_gradient_that_is_not_wanted_is_none_and_costs_no_product(wanted):
    hidden, weight, targets = (
        torch.randn(4, 3).double(),
        torch.randn(5, 3).double(),
        torch.arange(4),
    )
    chunks = cut_into_chunks(targets, 2, -100)
    with Spy() as spy:  # autograd will pass a third flag, for the chunks
        losses, gradients = sweep(hidden, weight, chunks, 1.0, (*wanted, False))
    made = tuple(gradient is not None for gradient in gradients)
    assert made == wanted, "whether there is a gradient of hidden, and one of the weight"
    products = sum("mm" in name for name, _ in spy.calls)
    assert products == 2 * (1 + sum(wanted)), "the number of matrix products for two chunks"

    ours = {name: x for name, x in named(losses, gradients).items() if x is not None}
    stock = {name: x for name, x in unchunked(hidden, weight, targets, 1).items() if name in ours}
    assert_same_in_float64(ours, stock, what="the results that are wanted, and F.cross_entropy's")


def test_a_gradient_that_is_not_wanted_costs_no_memory():
    hidden, weight = torch.randn(200, 100), torch.randn(200, 100)
    chunks = cut_into_chunks(torch.arange(8), 4, -100)
    with mt.measure_memory() as memory:
        sweep(hidden, weight, chunks, 1.0, (False, False))
    assert memory.peak < weight.nbytes, "the peak in bytes, and the size of either gradient"


def test_with_no_gradient_wanted_the_logits_are_not_turned_into_errors(monkeypatch):
    def watched(logits, targets, scales):
        assert scales is None, "the scales for cross_entropy_in_place, if no gradient is wanted"
        return cross_entropy_in_place(logits, targets, scales)

    monkeypatch.setattr(chunked_loss, "cross_entropy_in_place", watched)
    sweep(torch.ones(2, 3), torch.ones(5, 3), cut_into_chunks(torch.arange(2), 2, -100))


def test_it_holds_the_two_gradients_and_at_most_two_chunks_of_logits():
    hidden, weight, size = torch.randn(64, 32), torch.randn(2000, 32), 4
    chunks = cut_into_chunks(torch.arange(64), size, -100)
    with mt.measure_memory() as memory:
        sweep(hidden, weight, chunks, 1.0, BOTH)
    one_chunk = 4 * size * len(weight)
    small_things = one_chunk / 4  # a few numbers for each row
    limit = hidden.nbytes + weight.nbytes + 2 * one_chunk + small_things
    assert memory.peak <= limit, "the peak in bytes, and room for two gradients and two chunks"


def test_bf16_inputs_are_added_up_in_fp32_where_256_and_a_half_is_not_256():
    hidden, weight = torch.ones(600, 1).bfloat16(), torch.zeros(2, 1).bfloat16()
    chunks = cut_into_chunks(torch.zeros(600, dtype=torch.long), 1, -100)
    losses, (_, of_weight) = sweep(hidden, weight, chunks, 1.0, BOTH)
    what = "each row's loss, and the log of 2 in fp32"  # which may differ in the last bit
    assert_close(losses, torch.full((600,), math.log(2)), rtol=2**-23, what=what)
    what = "the weight's gradient, and the sum of 600 halves in fp32"
    assert_same_bits(of_weight, torch.tensor([[-300.0], [300.0]]), what=what)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_on_a_cpu_half_inputs_give_what_their_copies_in_fp32_do(dtype):
    chunks = cut_into_chunks(torch.arange(5), 2, -100)
    for _ in range(2):  # a copy of the first weight is of no use for the second
        hidden, weight = torch.randn(2, 5, 3).to(dtype)
        ours = named(*sweep(hidden, weight, chunks, 1.0, BOTH))
        wide = named(*sweep(hidden.float(), weight.float(), chunks, 1.0, BOTH))
        assert_same_bits(ours, wide, what="the results for half inputs, and yours for fp32 copies")


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_on_a_gpu_half_inputs_and_half_errors_are_multiplied_into_fp32(dtype):
    # Both classes get the logit 1, so the errors are -0.5 and 0.5, and nothing is rounded.
    hidden, weight = torch.ones(3, 2, dtype=dtype), torch.eye(2, dtype=dtype)
    chunks = cut_into_chunks(torch.zeros(3, dtype=torch.long), 2, -100)
    with as_on_a_gpu(), Spy() as spy:
        losses, gradients = sweep(hidden, weight, chunks, 1.0, BOTH)
    assert losses.dtype == torch.float32, "the type of the losses"
    expected = torch.tensor([[-0.5, 0.5]] * 3), torch.tensor([[-1.5, -1.5], [1.5, 1.5]])
    what = "the gradients of hidden and of the weight, and by hand"
    assert_same_bits(list(gradients), list(expected), what=what)
    operands = {x.dtype for name, args in spy.calls if name.startswith("addmm") for x in args[1:3]}
    assert operands == {dtype}, "the types of the matrices that were multiplied"
