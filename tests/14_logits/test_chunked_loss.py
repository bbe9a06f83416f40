"""`chunked_cross_entropy` against the unchunked loss, in every type and beside every technique."""

import math
from contextlib import nullcontext
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from support import (
    Spy,
    assert_close,
    assert_same_bits,
    assert_same_in_float64,
    gradients,
    half_dtypes,
    profiler_peak,
    seeds,
)
from torch import nn
from wrapping import weights_of, wrap

import minitrain as mt

reductions = st.sampled_from(["mean", "sum", "none"])
every_reduction = pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
chunks = st.integers(1, 12)


def problem(shape=(2, 5), width=4, classes=7, masked=0.3, seed=0):
    torch.manual_seed(seed)
    targets = torch.randint(classes, shape).masked_fill(torch.rand(shape) < masked, -100)
    return torch.randn(*shape, width), torch.randn(classes, width), targets


problems = st.builds(
    problem,
    shape=st.lists(st.integers(0, 4), max_size=3).map(tuple),
    width=st.integers(1, 6),
    classes=st.integers(1, 9),
    masked=st.sampled_from([0, 0.5, 1]),
    seed=seeds,
)


def unchunked(hidden, weight, targets, reduction="mean", **options):
    logits = F.linear(hidden, weight).reshape(-1, len(weight))
    loss = F.cross_entropy(logits, targets.flatten(), reduction=reduction, **options)
    return loss.view(targets.shape) if reduction == "none" else loss


def outcome(loss_of, hidden, weight, targets, dtype=None, scale=1, **options):
    """Return the loss and both gradients. Each loss counts differently, and exactly in any type."""
    inputs = [x.detach().to(dtype).requires_grad_() for x in (hidden, weight)]
    loss = loss_of(*inputs, targets, **options)
    upstream = scale * (1 + torch.arange(loss.numel()) % 3).view(loss.shape).to(loss)
    return [loss.detach(), *torch.autograd.grad(loss, inputs, upstream)]


ours = partial(outcome, mt.chunked_cross_entropy)
stock = partial(outcome, unchunked)


@given(problems, chunks, reductions, st.sampled_from([-100, 0]))
def test_it_is_the_unchunked_loss_for_any_shape_mask_and_chunk(given, chunk, reduction, ignored):
    hidden, weight, targets = given
    inputs = hidden, weight, targets.masked_fill(targets == -100, ignored), torch.float64
    options = {"reduction": reduction, "ignore_index": ignored}
    mine, theirs = ours(*inputs, chunk=chunk, **options), stock(*inputs, **options)
    assert_same_bits(mine[0].isnan(), theirs[0].isnan())  # the mean of no targets
    assert_same_in_float64([mine[0].nan_to_num(), *mine[1:]], [theirs[0].nan_to_num(), *theirs[1:]])


def test_strides_and_narrow_targets_change_nothing():
    hidden, weight, targets = problem()
    twisted = hidden.mT.contiguous().mT, weight.T.contiguous().T, targets.to(torch.int8)
    assert_same_in_float64(
        ours(*twisted, torch.float64, chunk=3), stock(hidden, weight, targets, torch.float64)
    )


@given(problems, chunks, reductions, half_dtypes, st.sampled_from([1, 1024]), st.booleans())
def test_half_precision_is_fp32_rounded_once_after_the_loss_scale(
    given, chunk, reduction, dtype, scale, emulated
):
    hidden, weight, targets = given
    inputs = (hidden / 1024).to(dtype), (weight / 1024).to(dtype), targets
    options = {"chunk": chunk, "reduction": reduction, "scale": scale}
    loss, *wide = ours(*inputs, torch.float32, **options)
    with mt.emulate_tensor_cores() if emulated else nullcontext():
        half = ours(*inputs, **options)
    assert_same_bits(half, [loss, *(gradient.to(dtype) for gradient in wide)], equal_nan=True)


def test_a_long_bf16_sum_does_not_stall():
    hidden, weight, targets = torch.ones(1024, 1), torch.zeros(2, 1), torch.zeros(1024).long()
    loss, _, of_weight = ours(hidden, weight, targets, torch.bfloat16, chunk=1, reduction="sum")
    assert_close(loss.item(), 1024 * math.log(2), rtol=1024 * 2**-24)  # a rounding for each term
    assert of_weight.flatten().tolist() == [-512, 512]


def test_an_fp16_sum_may_be_larger_than_fp16_can_hold():
    hidden, weight = torch.ones(100, 1).half(), torch.tensor([[1000], [0]]).half()
    loss = mt.chunked_cross_entropy(hidden, weight, torch.ones(100).long(), reduction="sum")
    assert loss.item() == 100_000


def test_too_large_a_loss_scale_overflows_so_that_the_scaler_sees_it():
    _, *of_inputs = ours(*problem(), torch.float16, scale=2.0**30)
    assert all(gradient.isinf().any() for gradient in of_inputs)


@every_reduction
@pytest.mark.parametrize("autocast", [mt.autocast, torch.autocast])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_autocast_rounds_the_inputs_and_nothing_after_them(autocast, dtype, reduction):
    hidden, weight, targets = problem()
    loss, *half = ours(hidden, weight, targets, dtype, chunk=3, reduction=reduction)
    with autocast("cpu", dtype=dtype):  # around backward too, where it must do no harm
        mixed = ours(hidden.to(dtype), weight, targets, chunk=3, reduction=reduction)
    assert_same_bits(mixed, [loss, half[0], half[1].float()])


@every_reduction
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_with_gradients_off_it_holds_one_chunk_and_gives_the_same_bits(mode, reduction):
    hidden, weight, targets = problem((64,), width=32, classes=2000)
    options = {"chunk": 4, "reduction": reduction}
    expected, *_ = ours(hidden, weight, targets, **options)
    inputs = nn.Parameter(hidden), nn.Parameter(weight), targets
    with mt.measure_memory() as memory, mode():
        loss = mt.chunked_cross_entropy(*inputs, **options)
    assert_same_bits(loss, expected)
    assert memory.peak < 1.25 * 4 * 4 * len(weight)


def test_ignored_rows_are_never_multiplied():
    hidden, weight, targets = problem((40,), masked=0.8)
    with Spy() as spy:
        mt.chunked_cross_entropy(hidden, weight, targets, chunk=3)
    rows = sum(len(args[1]) for name, args in spy.calls if name.startswith("addmm"))
    assert rows == (targets != -100).sum()


@every_reduction
def test_the_allocator_sees_the_two_gradients_and_one_chunk(reduction):
    hidden, weight, targets = problem((256,), width=64, classes=4000)
    one_chunk = 4 * 8 * len(weight)
    peak = profiler_peak(lambda: ours(hidden, weight, targets, chunk=8, reduction=reduction))
    assert peak < hidden.nbytes + weight.nbytes + 1.25 * one_chunk


def test_a_tied_embeddings_gradient_is_added_into_the_heads_in_place():
    embedding, tokens = nn.Embedding(4000, 64), torch.arange(16)

    def step():
        mt.chunked_cross_entropy(embedding(tokens), embedding.weight, tokens, chunk=2).backward()

    # Not by the meter: while any dispatch mode is on, autograd adds into a third tensor.
    assert profiler_peak(step) < 2.1 * embedding.weight.nbytes


@every_reduction
def test_a_second_backward_needs_the_graph_and_an_unchanged_weight(reduction):
    hidden, weight, targets = problem()
    freed, kept = (
        mt.chunked_cross_entropy(
            hidden, weight.requires_grad_(), targets, reduction=reduction
        ).sum()
        for _ in range(2)
    )
    freed.backward()
    with pytest.raises(RuntimeError, match="a second time"):
        freed.backward()
    kept.backward(retain_graph=True)
    weight.detach().zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        kept.backward()


def test_a_second_derivative_of_each_tokens_loss_is_refused_too():
    hidden, weight, targets = problem()
    losses = mt.chunked_cross_entropy(hidden.requires_grad_(), weight, targets, reduction="none")
    with pytest.raises(RuntimeError, match="create_graph"):
        torch.autograd.grad(losses.sum(), hidden, create_graph=True)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"reduction": "max"}, ValueError, "reduction must be one of"),
        ({"chunk": 0}, ValueError, "at least 1, not 0"),
        ({"chunk": 2.5}, ValueError, "whole number"),
        ({"weight": torch.ones(4, 7)}, ValueError, r"not \(2, 5, 4\), \(4, 7\) and"),
        ({"weight": torch.ones(4)}, ValueError, r"weight \(classes, width\)"),
        ({"weight": torch.ones(7, 4).double()}, RuntimeError, "same dtype"),
        ({"targets": torch.ones(5, 2).long()}, ValueError, r"targets \(...\), .* and \(5, 2\)"),
        ({"targets": torch.ones(2, 5)}, TypeError, "must be integers"),
        (
            {"targets": torch.full((2, 5), 7)},
            IndexError,
            "target 7 is neither a class, from 0 to 6",
        ),
        ({"targets": torch.full((2, 5), -1)}, IndexError, "target -1 .* which is -100"),
    ],
)
def test_a_bad_argument_is_named(change, error, message):
    arguments = dict(zip(("hidden", "weight", "targets"), problem(), strict=True))
    with pytest.raises(error, match=message):
        mt.chunked_cross_entropy(**arguments | change)


CHUNKED = partial(mt.chunked_cross_entropy, chunk=3)


class LlamaWithLoss(mt.Llama):
    def __init__(self, tied, loss_of=CHUNKED):
        torch.manual_seed(0)
        super().__init__(mt.LlamaConfig(vocab_size=11, layers=2, heads=2, width=8, tied=tied))
        self.loss_of = loss_of

    def forward(self, tokens):
        head = (self.head or self.token_embedding).weight
        return self.loss_of(self.hidden_states(tokens[:, :-1]), head, tokens[:, 1:])


TOKENS = torch.arange(12).view(2, 6) % 7
tied_or_not = pytest.mark.parametrize("tied", [True, False])


def gradients_of(model):
    model(TOKENS).backward()
    return gradients(model)


@tied_or_not
def test_a_model_gets_the_gradients_of_the_unchunked_loss(tied):
    models = (LlamaWithLoss(tied, loss_of).double() for loss_of in (CHUNKED, unchunked))
    assert_same_in_float64(*map(gradients_of, models))


@pytest.mark.parametrize("keep", [(), ("matmul",)])
def test_recomputation_around_the_loss_changes_no_bit(keep):
    model = LlamaWithLoss(tied=True)
    model.forward = partial(mt.Recompute(keep, check=True), model.forward)
    assert_same_bits(gradients_of(model), gradients_of(LlamaWithLoss(tied=True)))


@tied_or_not
@pytest.mark.parametrize("dtype", [None, torch.bfloat16, torch.float16])
def test_two_ranks_at_any_stage_train_to_the_bits_of_one_process(on_ranks, tied, dtype):
    def trained(stage):
        model = masters = LlamaWithLoss(tied)
        if stage:
            model = masters = wrap(model, stage, compute_dtype=dtype)
        elif dtype:
            masters = mt.MasterWeights(model, dtype)
        optimizer = mt.AdamW(masters.parameters(), lr=0.01)
        for _ in range(2):
            with mt.emulate_tensor_cores():
                (64 * model(TOKENS)).backward()
            optimizer.step()
            optimizer.zero_grad()
            if masters is not model:
                masters.copy_to_model()
        return weights_of(masters)

    # Both ranks have the same batch, and the mean of two equal terms is exact.
    on_each_rank = on_ranks(2, lambda: [trained(stage) for stage in (1, 2, 3)])
    assert_same_bits(on_each_rank, [[trained(None)] * 3] * 2)


def test_a_shard_is_refused_with_the_remedy(on_ranks):
    def job():
        model = LlamaWithLoss(tied=True)
        wrap(model, 3)
        with pytest.raises(ValueError, match="inside the model's forward"):
            CHUNKED(torch.ones(1, 8), model.token_embedding.weight, torch.tensor([0]))

    on_ranks(2, job)
