"""`SummedLoss` makes its gradients in forward. Backward only scales them and hands them over."""

import math
import weakref

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from mixed_matmul import as_on_a_gpu
from support import Spy, assert_close, assert_same_bits, assert_same_in_float64, seeds

import minitrain as mt


def problem(dtype=torch.float64, rows=6, width=3, classes=5):
    hidden, weight = (torch.randn(n, width).to(dtype).requires_grad_() for n in (rows, classes))
    return hidden, weight, torch.randint(classes, (rows,))


def unchunked(hidden, weight, targets, reduction="mean"):
    return F.cross_entropy(F.linear(hidden, weight), targets, reduction=reduction)


def gradients(loss, hidden, weight, **options):
    of_hidden, of_weight = torch.autograd.grad(loss, (hidden, weight), **options)
    return {"of hidden": of_hidden, "of the weight": of_weight}


def products_in(spy):
    return sum("mm" in name and all(x.numel() for x in args[:2]) for name, args in spy.calls)


def test_two_blind_guesses_between_two_classes_cost_the_log_of_2_each():
    hidden, weight = torch.ones(4, 1).double(), torch.zeros(2, 1).double()
    loss = mt.chunked_cross_entropy(hidden, weight, torch.tensor([-100, -100, 0, 0]), chunk=2)
    assert_same_in_float64(loss.item(), math.log(2), what="the mean loss, and the log of 2")


@given(st.sampled_from([1.0, -3.0, 0.0]), st.sampled_from(["sum", "mean"]), seeds)
def test_the_gradients_of_any_multiple_of_the_loss_equal_stock(factor, reduction, seed):
    torch.manual_seed(seed)
    hidden, weight, targets = problem()
    ours = mt.chunked_cross_entropy(hidden, weight, targets, 4, reduction=reduction)
    stock = unchunked(hidden, weight, targets, reduction)
    assert_same_in_float64(
        *(gradients(factor * loss, hidden, weight) for loss in (ours, stock)),
        what="the gradients of the factor times the loss, and F.cross_entropy's",
    )


def test_two_losses_and_an_evaluation_may_all_come_before_any_backward():
    problems = [problem(rows=6), problem(rows=3)]
    losses = [mt.chunked_cross_entropy(*each, chunk=4) for each in problems]
    with torch.no_grad():
        mt.chunked_cross_entropy(*problem())
    for name, loss, each in zip(["first", "second"], losses, problems, strict=True):
        ours, stock = gradients(loss, *each[:2]), gradients(unchunked(*each), *each[:2])
        what = f"the gradients of the {name} loss, and F.cross_entropy's"
        assert_same_in_float64(ours, stock, what=what)


@pytest.mark.parametrize("trained", [(True, True), (True, False), (False, True)])
def test_forward_has_a_product_for_the_logits_and_one_for_each_gradient(trained):
    *inputs, targets = problem()
    for tensor, is_trained in zip(inputs, trained, strict=True):
        tensor.requires_grad_(is_trained)
    with Spy() as forward:
        loss = mt.chunked_cross_entropy(*inputs, targets)
    with Spy() as backward:
        loss.backward()
    assert products_in(forward) == 1 + sum(trained), "the number of matrix products in forward"
    assert products_in(backward) == 0, "the number of matrix products in backward"

    inputs_that_train = [tensor for tensor in inputs if tensor.requires_grad]
    stock = list(torch.autograd.grad(unchunked(*inputs, targets), inputs_that_train))
    what = "the gradients of the inputs that train, and F.cross_entropy's"
    assert_same_in_float64([tensor.grad for tensor in inputs_that_train], stock, what=what)


def test_backward_makes_no_second_tensor_of_the_size_of_the_weight():
    hidden, weight, targets = problem(width=50, classes=500)
    with mt.measure_memory() as memory:
        torch.autograd.grad(3 * mt.chunked_cross_entropy(hidden, weight, targets, 2), weight)
    assert memory.peak < 1.5 * weight.nbytes, "the peak in bytes, and one and a half weights"


def test_an_fp16_gradient_too_small_for_fp16_is_saved_by_the_loss_scale():
    hidden = torch.full((1, 1), 2.0**-16, dtype=torch.float16)
    weight = torch.zeros(1024, 1, dtype=torch.float16, requires_grad=True)
    loss = mt.chunked_cross_entropy(hidden, weight, torch.tensor([0]))
    what = "the loss, and the log of 1,024 in fp32"  # which may differ in the last bit
    assert_close(loss, torch.tensor(math.log(1024)), rtol=2**-23, what=what)
    (1024 * loss).backward()
    expected = torch.tensor([-1023 * 2**-16] + [2**-16] * 1023, dtype=torch.float16)
    what = "the weight's gradient at a loss scale of 1,024, and by hand"
    assert_same_bits(weight.grad.flatten(), expected, what=what)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_on_a_gpu_the_errors_of_unlikely_classes_are_kept_for_the_loss_scale(dtype):
    # Class 1 has a chance of exp(-18), which is less than half the smallest number of fp16.
    hidden, weight = torch.ones(5, 1), torch.tensor([[18.0], [0.0], [17.0]])
    half, exact = (weight.to(kind).requires_grad_() for kind in (dtype, torch.float64))
    targets = torch.full((5,), 2)
    with as_on_a_gpu():
        (mt.chunked_cross_entropy(hidden.to(dtype), half, targets, chunk=2) * 2**14).backward()
    (F.cross_entropy(F.linear(hidden.double(), exact), targets) * 2**14).backward()
    # Two roundings to half, of half an eps each. The fp32 arithmetic around them adds under 2**-18.
    error, what = torch.finfo(dtype).eps + 2**-18, "the weight's gradient, and the exact one"
    assert_close(half.grad.double(), exact.grad, rtol=error, what=what)


def test_on_a_gpu_the_largest_errors_fit_fp16_and_their_scale_stays_with_their_own_loss():
    # The model is sure of the wrong class, so the errors are 1 and -1.
    hidden = torch.ones(1, 1, dtype=torch.float16)
    weight = torch.tensor([[30], [0]], dtype=torch.float16, requires_grad=True)
    with as_on_a_gpu():
        loss = mt.chunked_cross_entropy(hidden, weight, torch.tensor([1]))
        mt.chunked_cross_entropy(*problem(torch.bfloat16))  # a loss that needs no scale
        loss.backward()
    assert weight.grad.tolist() == [[1], [-1]], "the weight's gradient, and by hand"


def test_the_loss_does_not_keep_its_gradients_alive_after_backward():
    hidden, weight, targets = problem()
    loss = mt.chunked_cross_entropy(hidden, weight, targets)
    storage = weakref.ref(torch.autograd.grad(loss, weight)[0].untyped_storage())
    is_freed = storage() is None
    assert is_freed, "the loss still holds the weight's gradient after backward"


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_a_second_backward_gives_the_same_bits_and_leaves_those_of_the_first_alone(dtype):
    hidden, weight, targets = problem(dtype)
    loss = 3 * mt.chunked_cross_entropy(hidden, weight, targets, 4)
    first = gradients(loss, hidden, weight, retain_graph=True)
    copies = {name: gradient.clone() for name, gradient in first.items()}
    mt.chunked_cross_entropy(*problem(rows=3))  # another loss comes between
    for number in 2, 3:
        later = gradients(loss, hidden, weight, retain_graph=True)
        assert_same_bits(
            later, copies, what=f"the gradients of backward {number}, and of the first"
        )
    assert_same_bits(first, copies, what="the first backward's gradients now, and as they were")


def test_a_second_backward_goes_by_its_own_upstream():
    hidden, weight, targets = problem()
    loss = mt.chunked_cross_entropy(hidden, weight, targets, 4)
    gradients(0 * loss, hidden, weight, retain_graph=True)
    assert_same_in_float64(
        *(gradients(5 * x, hidden, weight) for x in (loss, unchunked(hidden, weight, targets))),
        what="the gradients of 5 times the loss after those of 0 times it, and F.cross_entropy's",
    )


@pytest.mark.parametrize("frozen", [0, 1], ids=["hidden", "weight"])
def test_a_second_backward_makes_no_gradient_for_a_frozen_input(frozen):
    *inputs, targets = problem()
    inputs[frozen].requires_grad_(False)
    loss = mt.chunked_cross_entropy(*inputs, targets)
    loss.backward(retain_graph=True)
    with Spy() as again:
        loss.backward()
    assert products_in(again) == 2, "the number of matrix products in a second backward"


def test_a_second_derivative_is_refused():
    hidden, weight, targets = problem()
    loss = mt.chunked_cross_entropy(hidden, weight, targets)
    with pytest.raises(RuntimeError, match="create_graph"):
        torch.autograd.grad(loss, hidden, create_graph=True)
