"""The chapter's first attempts, worked examples and answers are as its text says."""

import math

import pytest
import torch
from by_steps import starting_with, stepped_by
from cells import definitions

import minitrain as mt
from minitrain.precision.stochastic import noise_at, round_stochastically
from minitrain.quantized.adamw8bit import floor_of, is_quantized

lesson = definitions(
    "16_small_optimizers", "after_many_updates", "round_with_the_generator", "LinearAdamW"
)


def assert_travelled(weights, start, distance, gap):
    """Allow four standard errors: spread / sqrt(n) for the mean, and less for the spread."""
    spread = math.sqrt(distance * gap)
    error = 4 * spread / math.sqrt(len(weights))
    assert weights.mean().item() == pytest.approx(start + distance, abs=error)
    assert weights.std().item() == pytest.approx(spread, abs=error)


def test_noise_from_the_generator_is_right_on_average_and_parts_the_replicas():
    first, second = (lesson.after_many_updates(lesson.round_with_the_generator, s) for s in (0, 1))
    assert_travelled(first, start=1, distance=0.1, gap=2**-7)
    assert (first != second).double().mean() > 0.8


def test_a_weight_of_two_hundredths_goes_as_far_as_the_first_answer_says():
    weights, places = torch.full((1000,), 0.02).bfloat16(), torch.arange(1000, dtype=torch.int32)
    start = weights[0].item()
    assert (weights.float() + 1e-5).bfloat16()[0] == start
    for step in range(400):
        weights = round_stochastically(weights.float() + 1e-5, noise_at(places, step))
    assert_travelled(weights.double(), start, distance=0.004, gap=2**-13)


def test_with_the_same_noise_at_every_step_about_one_weight_in_78_moves():
    weights, places = torch.ones(7800).bfloat16(), torch.arange(7800, dtype=torch.int32)
    for _ in range(100):
        weights = round_stochastically(weights.float() + 1e-4, noise_at(places, 0))
    assert weights.unique().tolist() == [1, 1 + 100 / 128]
    assert abs((weights > 1).sum() - 100) < 4 * math.sqrt(100)


def test_the_linear_code_throws_a_weight_whose_gradient_is_a_fiftieth_of_the_largest():
    gradients = [starting_with(1, 0.02), starting_with(1)]
    exact, linear, dynamic = (
        stepped_by(optimizer, torch.zeros(4096), gradients, lr=1, weight_decay=0)[0][1].item()
        for optimizer in (mt.AdamW, lesson.LinearAdamW, mt.AdamW8bit)
    )
    assert round(exact, 1) == round(dynamic, 1) == -1.7 and linear < -1000


def test_a_stuck_first_moment_keeps_its_weight_drifting_at_no_more_than_the_rate():
    gradients = [starting_with(1, 1e-4), *[starting_with(1)] * 199]
    half_way, end = (
        stepped_by(mt.AdamW8bit, torch.zeros(4096), gradients[:n], lr=1, weight_decay=0)[0][1]
        for n in (100, 200)
    )
    assert 0.5 < (half_way - end) / 100 <= 1


def test_the_floors_factor_and_the_largest_step():
    factor = floor_of(torch.ones(()), torch.ones(()), 1000, (0.9, 0.999)).item()
    assert (round(factor, 3), round(factor**-0.5, 1)) == (0.019, 7.3)


def test_which_embedding_is_encoded():
    assert is_quantized(50_257 * 768) and not is_quantized(50_257 * 800)
