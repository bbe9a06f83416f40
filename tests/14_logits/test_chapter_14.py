"""The chapter's first attempts and worked examples are as its text says."""

import pytest
import torch
from cells import definitions
from support import assert_same_in_float64

import minitrain as mt

LOSSES = ["unchunked", "in_a_loop", "recomputed", "chunked"]
lesson = definitions("14_logits", *LOSSES, "cost", "TOKENS", "WIDTH", "CLASSES", "CHUNK")


def the_packages(hidden, weight, targets):
    return mt.chunked_cross_entropy(hidden, weight, targets, lesson.CHUNK, reduction="sum")


FINISHED = [lesson.chunked, the_packages]
ATTEMPTS = [lesson.in_a_loop, lesson.recomputed, *FINISHED]


@pytest.mark.parametrize("attempt", ATTEMPTS)
def test_every_attempt_has_the_unchunked_loss_and_gradients(attempt):
    rows = 2 * lesson.CHUNK + 1
    inputs = [torch.randn(n, 3, dtype=torch.float64, requires_grad=True) for n in (rows, 5)]
    targets = torch.randint(5, (rows,))
    losses = (loss_of(*inputs, targets) for loss_of in (attempt, lesson.unchunked))
    assert_same_in_float64(*([loss, *torch.autograd.grad(loss, inputs)] for loss in losses))


def test_each_attempt_holds_and_multiplies_what_the_text_derives():
    logits, chunk = (4 * rows * lesson.CLASSES for rows in (lesson.TOKENS, lesson.CHUNK))
    gradients = 4 * lesson.WIDTH * (lesson.TOKENS + lesson.CLASSES)
    peaks, products = zip(*map(lesson.cost, [lesson.unchunked, *ATTEMPTS]), strict=True)
    assert products == (3, 3, 4, 3, 3)
    assert peaks[0] // logits == 3 and peaks[1] // logits == 1 and peaks[2] < logits / 3
    for peak in peaks[3:]:
        assert 0 <= peak - (gradients + chunk) < chunk / 10  # a few numbers for each row


@pytest.mark.parametrize("loss_of", FINISHED)
def test_the_worked_example(loss_of):
    hidden = torch.ones(1, 1, dtype=torch.float64, requires_grad=True)
    weight = torch.tensor([[1], [2], [5]], dtype=torch.float64).log().requires_grad_()
    loss = loss_of(hidden, weight, torch.tensor([1]))
    loss.backward()
    assert (round(loss.item(), 2), round(hidden.grad.item(), 2)) == (1.39, 0.49)
    assert_same_in_float64(weight.grad.flatten().tolist(), [0.125, -0.75, 0.625])


@pytest.mark.parametrize(("chunk", "stalled"), [(2, 1), (8, 4)])
def test_a_bf16_total_stalls_where_the_opening_failure_does(chunk, stalled):
    total, share = torch.zeros((), dtype=torch.bfloat16), torch.tensor(1000).log() * chunk / 4096
    for _ in range(4096 // chunk):
        total += share
    assert total == stalled
