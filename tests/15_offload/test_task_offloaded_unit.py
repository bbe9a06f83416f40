"""A unit reads its weights from a file, and adds its gradients to one, with the usual bits."""

import weakref
from itertools import groupby

import pytest
import torch
from by_hand import by_rank
from hypothesis import given, settings
from support import Awkward, assert_same_bits, dtypes, gradients, ones_layer, quirks

import minitrain as mt
from minitrain.common.pieces import PIECE
from minitrain.offload.disk import OnDisk


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("offload")


def offloaded_ones(count, folder, **options):
    """The gradient of this model's weight is its input."""
    model = mt.Offloaded(ones_layer(count), [], folder, **options)
    return model, model.module.weight


def backward(model, *values):
    model(torch.tensor(values, dtype=torch.float32)).backward()


def read(gradient):
    assert isinstance(gradient, OnDisk), "without a hook, the gradient belongs on the disk"
    return gradient[:]


def large_layer(folder):
    """Return a model whose weight has 16 pieces, an input, and the bytes of 1.5 such weights."""
    layer = torch.nn.Linear(PIECE // 16, 256, bias=False)
    limit, x = 1.5 * layer.weight.nbytes, torch.ones(1, layer.in_features)
    return mt.Offloaded(layer, [], folder), x, limit


def test_forward_finds_the_weights(folder):
    model, _ = offloaded_ones(2, folder)
    assert model(torch.tensor([3.0, 4])).item() == 7, "the result for (3, 4), with weights of 1"


def test_a_later_forward_finds_the_weights_that_are_in_the_file_by_then(folder):
    (model, weight), x = offloaded_ones(2, folder), torch.tensor([3.0, 4])
    with torch.no_grad():
        model(x)
    weight.on_disk[:] = torch.tensor([2.0, 10])
    assert model(x).item() == 46, "the result for (3, 4), once the weights are 2 and 10"


def test_no_second_copy_is_made_of_a_weight_of_16_pieces(folder):
    model, x, limit = large_layer(folder)
    with mt.measure_memory(model) as memory:
        model(x)
    assert memory.peak < limit, "the peak of forward in bytes, and one and a half weights"


def test_two_backward_passes_add_up_in_the_same_place(folder):
    model, weight = offloaded_ones(2, folder)
    backward(model, 3, 0)
    assert read(weight.grad).tolist() == [3, 0], "the gradient after a backward of (3, 0)"
    backward(model, 0, 4)
    assert read(weight.grad).tolist() == [3, 4], "the gradient after another, of (0, 4)"
    assert model.files["gradient"].size == 8, "the size of the gradients' file in bytes"


@settings(max_examples=15)
@given(quirks, dtypes)
def test_two_micro_batches_give_the_gradients_of_a_model_in_memory(folder, quirks, dtype):
    plain, inner = Awkward(quirks).to(dtype), Awkward(quirks)
    model, totals = mt.Offloaded(inner, inner.blocks, folder, dtype), {}
    for index in range(2):
        model(inner.batch(index)).backward()
        plain.zero_grad()
        plain(plain.batch(index)).backward()
        for name, gradient in gradients(plain).items():
            if gradient is not None:  # the sum is in fp32, whatever the model computes in
                term = gradient.flatten().float()
                totals[name] = totals[name] + term if index else term
    ours = {name: read(g) for name, g in gradients(inner).items() if g is not None}
    assert_same_bits(ours, totals, what="the summed gradients, and those of a model in memory")


def test_two_models_whose_passes_interleave_keep_their_own_gradients(folder):
    (one, first), (other, second) = offloaded_ones(2, folder), offloaded_ones(3, folder)
    losses = [one(torch.tensor([3.0, 0])), other(torch.ones(3)), one(torch.tensor([0.0, 4]))]
    for loss in losses:
        loss.backward()
    assert read(first.grad).tolist() == [3, 4], "the first model's gradient, of two passes"
    assert read(second.grad).tolist() == [1, 1, 1], "the second model's gradient, of one"


@pytest.mark.parametrize(("reduction", "expected"), [("mean", [5, 8]), ("sum", [10, 16])])
def test_each_of_two_ranks_keeps_its_own_shard_of_both_gradients(
    on_ranks, folder, reduction, expected
):
    def job():
        model, weight = offloaded_ones(2, folder, reduction=reduction)
        for _ in range(2):
            loss = model(torch.tensor(by_rank([1.0, 2], [4.0, 6])))
            loss.backward()
        return {"loss": loss.item(), "gradient": read(weight.grad).item()}

    by_hand = [{"loss": 3, "gradient": expected[0]}, {"loss": 10, "gradient": expected[1]}]
    assert on_ranks(2, job) == by_hand, "the loss, and the shard's gradient after two passes"


def test_the_ranks_terms_are_added_to_the_earlier_sum_one_after_the_other(on_ranks, folder):
    def job():
        model, weight = offloaded_ones(2, folder, reduction="sum")
        backward(model, 2**23, 2**23)
        backward(model, 1, 1)
        return read(weight.grad).item()

    # In fp32, 2**24 + 1 rounds back to 2**24 each time, and 2**24 + (1 + 1) would not.
    assert on_ranks(2, job) == [2**24] * 2, "the gradient of 2**24, after each rank has added 1"


def test_after_zero_grad_neither_the_old_gradient_nor_its_factor_counts(folder):
    model, weight = offloaded_ones(2, folder)
    backward(model, 3, 4)
    weight.grad.mul_(0.5)
    model.zero_grad()
    backward(model, 1, 2)
    assert read(weight.grad).tolist() == [1, 2], "the gradient, and the last backward's alone"


def test_a_factor_counts_once_in_every_piece_and_only_for_what_came_before_it(folder):
    model, weight = offloaded_ones(2 * PIECE + 5, folder)
    first, second = torch.randn(2, 2 * PIECE + 5)
    model(first).backward()
    weight.grad.mul_(0.5)
    model(second).backward()
    what = "the gradient, and half the first backward's plus the second's"
    assert_same_bits(read(weight.grad), 0.5 * first + second, what=what)


def test_no_second_copy_is_made_of_a_gradient_of_16_pieces(folder):
    model, x, limit = large_layer(folder)
    model(x).sum().backward()
    with mt.measure_memory(model) as memory:
        model(x).sum().backward()
    # The weight and its gradient meet once, in backward. Then the unit is released, and reduces.
    is_over = (moment.total > limit for moment in memory.timeline)
    stretches = [over for over, _ in groupby(is_over)]
    what = "whether each stretch of the pass holds two tensors of the weight's size"
    assert stretches == [False, True, False], what


def test_a_gradient_that_a_hook_is_waiting_for_is_never_written(folder):
    (model, weight), seen = offloaded_ones(2, folder), []
    weight.register_post_accumulate_grad_hook(lambda weight: seen.append(weight.grad.tolist()))
    backward(model, 3, 4)
    assert seen == [[[3, 4]]], "what the hook saw"
    assert model.files["gradient"].bytes_written == 0, "the bytes written to the gradients' file"


def test_a_hook_sees_every_piece_and_nothing_of_the_step_before(folder):
    (model, weight), seen = offloaded_ones(PIECE + 5, folder), []
    weight.register_post_accumulate_grad_hook(lambda weight: seen.append(weight.grad.clone()))
    inputs = list(torch.randn(2, 1, PIECE + 5))
    for x in inputs:
        model(x).backward()
        model.zero_grad()
    assert_same_bits(seen, inputs, what="what the hook saw in each step, and that step's gradient")


def test_a_hook_also_sees_what_earlier_passes_left_on_the_disk(folder):
    (model, weight), seen = offloaded_ones(2, folder), []
    backward(model, 6, 0)
    weight.grad.mul_(0.5)
    weight.register_post_accumulate_grad_hook(lambda weight: seen.append(weight.grad.tolist()))
    backward(model, 0, 4)
    assert seen == [[[3, 4]]], "what the hook saw, and half of (6, 0) plus (0, 4)"


def test_a_gradient_that_a_hook_left_in_memory_is_added_to(folder):
    model, weight = offloaded_ones(2, folder)
    with weight.register_post_accumulate_grad_hook(lambda weight: None):
        backward(model, 3, 0)
        backward(model, 0, 4)
    assert weight.grad.tolist() == [[3, 4]], "the gradient after two passes with a hook"
    in_memory = weakref.ref(weight.grad.untyped_storage())
    backward(model, 1, 1)
    assert read(weight.grad).tolist() == [4, 5], "the gradient after a third pass, without the hook"
    is_freed = in_memory() is None
    assert is_freed, "the sum is on the disk, but the earlier gradient is still in memory"
