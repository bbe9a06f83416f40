"""Both optimizers agree across ranks and resumes, hold the bytes that they claim, and stay safe."""

import copy
import io
import math
from functools import partial

import pytest
import torch
import torch.distributed as dist
from by_steps import stepped_by
from hypothesis import given
from hypothesis import strategies as st
from support import Awkward, Quirks, assert_same_bits, seeds
from torch import nn
from wrapping import weights_of, wrap

import minitrain as mt
from minitrain.precision.stochastic import MOMENTS, moving_averages, noise_at
from minitrain.quantized.adamw8bit import codebook_for, floor_of
from minitrain.quantized.blocks import (
    Codebook,
    TabledCodebook,
    dequantize,
    dynamic_values,
    quantize,
)

both = pytest.mark.parametrize("make_optimizer", [mt.StochasticAdamW, mt.AdamW8bit])
both_types = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["fp32", "bf16"])
PLACES = torch.arange(2**16, dtype=torch.int32)


def assert_uniform_together(first, second):
    """Count the pairs in 256 cells. Chi-squared then has the mean 255 and the variance 510."""
    counts = torch.bincount(16 * first + second, minlength=256)
    expected = len(first) / 256
    assert abs(((counts - expected) ** 2 / expected).sum() - 255) < 5 * math.sqrt(510)


@pytest.mark.parametrize("shift", [0, 12], ids=["low bits", "high bits"])
@pytest.mark.parametrize(
    ("offset", "key"),
    [
        (1, (1, 2, 3)),
        (256, (1, 2, 3)),
        (0, (2, 2, 3)),
        (0, (1, 3, 3)),
        (0, (1, 2, 4)),
        (0, (12, 3)),
    ],
)
def test_the_noise_says_nothing_of_that_of_another_place_or_key(offset, key, shift):
    noises = noise_at(PLACES, 1, 2, 3), noise_at(PLACES + offset, *key)
    assert all(noise.min() >= 0 and noise.max() < 2**16 for noise in noises)
    assert_uniform_together(*((noise >> shift) & 15 for noise in noises))


def test_the_noise_of_one_place_is_uniform_over_the_steps():
    noise = torch.cat([noise_at(PLACES[:1], 0, step, 0) for step in range(4096)])
    assert_uniform_together(noise[:-1] >> 12, noise[1:] >> 12)


def test_the_noise_is_the_same_in_every_release():
    assert noise_at(PLACES[:4], 0, 1, 0).tolist() == [29983, 3469, 36886, 28280]


def test_bf16_weights_and_moments_decay_by_steps_that_rounding_to_nearest_loses():
    start, gradients = torch.ones(4096).bfloat16(), torch.zeros(1000, 4096)

    def with_a_moment_of_1(make_optimizer, weights, **options):
        optimizer = make_optimizer(weights, **options)
        optimizer.state[weights[0]].update(step=0, exp_avg=0 * start, exp_avg_sq=start.clone())
        return optimizer

    (weight, state), (nearest, nearest_state) = (
        stepped_by(partial(with_a_moment_of_1, make), start, gradients, weight_decay=0.1)
        for make in (mt.StochasticAdamW, mt.AdamW)
    )
    assert (nearest == 1).all() and (nearest_state["exp_avg_sq"] == 1).all()
    for found, exact in (weight, 0.9999**1000), (state["exp_avg_sq"], 0.999**1000):
        # The variance is under (distance travelled) x (gap), and the mean has 4,096 terms.
        assert abs(found.double().mean() - exact) < 4 * math.sqrt((1 - exact) * 2**-8 / 4096)


def trained_in_bf16(make_optimizer, width, stage=None):
    """Every rank gets the same batches, so that the mean of two ranks' gradients is exact."""
    module = Awkward(Quirks(width=width, tied=True)).bfloat16()
    module.blocks[1].linear.weight = nn.Parameter(module.blocks[1].linear.weight.detach().T)
    model = module if stage is None else wrap(module, stage)
    optimizer = make_optimizer(model.parameters())
    torch.manual_seed(0 if stage is None else 1 + dist.get_rank())  # as ranks do, for dropout
    for step in range(3):
        with mt.emulate_tensor_cores():
            model(module.batch(step)).backward()
        optimizer.step()
        optimizer.zero_grad()
    return weights_of(model)


@pytest.mark.parametrize(
    ("make_optimizer", "width", "stage"),
    [*((mt.StochasticAdamW, 7, stage) for stage in range(4)), (mt.AdamW8bit, 64, 0)],
)
def test_replicas_and_shards_have_the_bits_of_one_process(on_ranks, make_optimizer, width, stage):
    found = on_ranks(2, trained_in_bf16, make_optimizer, width, stage)
    assert_same_bits(found, [trained_in_bf16(make_optimizer, width)] * 2)


def test_shards_that_would_cut_through_blocks_are_refused(on_ranks):
    def refused():
        with pytest.raises(TypeError, match="not element-wise"):
            trained_in_bf16(mt.AdamW8bit, 64, stage=3)

    on_ranks(2, refused)


def two_weights(dtype):
    """One gets coded moments, and one does not."""
    return [nn.Parameter(torch.randn(shape).to(dtype)) for shape in [(64, 64), (64,)]]


def take_steps(optimizer, steps):
    """Return the weights and the state, after gradients that depend only on the step."""
    weights = optimizer.param_groups[0]["params"]
    for step in steps:
        generator = torch.Generator().manual_seed(step)
        for weight in weights:
            weight.grad = torch.randn(weight.shape, generator=generator).to(weight.dtype)
        optimizer.step()
    return [weights, optimizer.state_dict()["state"]]


@both
@both_types
def test_a_resumed_or_copied_optimizer_goes_on_with_the_same_bits(make_optimizer, dtype):
    unbroken, file = make_optimizer(two_weights(dtype), seed=7), io.BytesIO()
    weights, _ = take_steps(unbroken, range(3))
    torch.save(unbroken.state_dict(), file)
    file.seek(0)
    resumed = make_optimizer(copy.deepcopy(weights))  # the seed comes with the state
    resumed.load_state_dict(torch.load(file))
    *others, expected = (
        take_steps(optimizer, range(3, 6))
        for optimizer in (resumed, copy.deepcopy(unbroken), unbroken)
    )
    assert_same_bits(others, [expected] * 2)


@both
def test_the_noise_follows_the_seed_and_leaves_torchs_generator_alone(make_optimizer):
    weights, before = two_weights(torch.bfloat16), torch.get_rng_state()
    first, again, other = (
        take_steps(make_optimizer(copy.deepcopy(weights), seed=seed), [0])[0][0]
        for seed in (0, 0, 1)
    )
    assert torch.equal(first, again) and not torch.equal(first, other)
    assert torch.equal(torch.get_rng_state(), before)


def test_an_ordinary_adamws_moments_are_encoded_and_codes_are_not_taken_for_moments():
    weights = two_weights(torch.float32)
    ordinary, small = mt.AdamW(weights), mt.AdamW8bit(weights)
    _, state = take_steps(ordinary, range(2))
    small.load_state_dict(copy.deepcopy(ordinary.state_dict()))
    for kind in MOMENTS:
        found = small.state[weights[0]]
        expected = quantize(state[0][kind].flatten(), codebook_for(kind, weights[0].device), 256)
        assert_same_bits((found[kind].flatten(), found[f"{kind}_scale"]), expected)
        assert_same_bits(small.state[weights[1]][kind], state[1][kind])
    take_steps(small, [2])
    with pytest.raises(ValueError, match="8-bit codes"):
        mt.StochasticAdamW(weights).load_state_dict(small.state_dict())


@pytest.mark.parametrize(
    ("make_optimizer", "dtype", "per_parameter"),
    [
        (mt.StochasticAdamW, torch.bfloat16, 8),
        (mt.AdamW8bit, torch.float32, 10 + 8 / 256),
        (mt.AdamW8bit, torch.bfloat16, 6 + 8 / 256),
    ],
)
def test_nothing_outlives_a_step_but_the_bytes_that_are_claimed(
    make_optimizer, dtype, per_parameter
):
    def held(length):
        with mt.measure_memory() as memory:
            optimizer = make_optimizer([nn.Parameter(torch.ones(length, dtype=dtype))])
            take_steps(optimizer, range(2))
        return memory.timeline[-1].total

    held(4096)  # the codebooks are made once, for all parameters
    assert held(8192) - held(4096) == per_parameter * 4096


any_betas = st.sampled_from(
    [(0.9, 0.999), (0.9, 0.99), (0.9, 0.95), (0.5, 0.9), (0.9, 0.5), (0, 0)]
)


@given(any_betas, seeds)
def test_exact_moments_never_fall_below_the_floor(betas, seed):
    torch.manual_seed(seed)
    gradients = torch.randn(30, 64, dtype=torch.float64) ** 5
    if betas[0]:  # these come nearest to it
        gradients[:, 0] = (betas[1] / betas[0]) ** torch.arange(30.0, dtype=torch.float64)
    gradients[-1], moments = 0, torch.zeros(2, 64, dtype=torch.float64)
    for steps, gradient in enumerate(gradients):
        floor = floor_of(*moments, steps, betas)
        moments = moving_averages(*moments, gradient, betas)
        assert (moments[1] >= floor * (1 - 1e-10)).all()  # as in assert_same_in_float64


@pytest.mark.parametrize(("beta2", "adams_largest"), [(0.999, 7.28), (0.99, 2.35)])
def test_no_8_bit_step_is_much_larger_than_exact_adams_can_be(beta2, adams_largest):
    weight, sizes = nn.Parameter(torch.zeros(4096)), 10 ** (-8 * torch.rand(4096))
    optimizer = mt.AdamW8bit([weight], lr=1, betas=(0.9, beta2), weight_decay=0)
    for _ in range(200):
        weight.grad = sizes * (torch.rand(4096) < 0.5)
        nn.init.zeros_(weight)
        optimizer.step()
        # The floor and the new gradient's part would add up to a second moment that is possible.
        # The one that is used is at least the larger of the two, and so half of that.
        assert weight.abs().max() <= math.sqrt(2) * adams_largest


@pytest.mark.parametrize("signed", [True, False])
def test_the_table_gives_the_codes_of_the_search(signed):
    values = dynamic_values(signed)
    # Both are steps that rise. So try both ends of every upper half, and all around each boundary.
    upper = PLACES << 16
    around = ((values[:-1] + values[1:]) / 2).view(torch.int32)[:, None] + PLACES[:33] - 16
    x = torch.cat([upper, upper | 0xFFFF, around.flatten()]).view(torch.float32)
    x, searched = x[~x.isnan()], Codebook(values)
    assert (searched.encode(around.view(torch.float32)[:, [0, -1]]).int().diff() != 0).all()
    assert_same_bits(TabledCodebook(values).encode(x), searched.encode(x))


def test_values_too_close_for_the_table_are_refused():
    with pytest.raises(ValueError, match="plain Codebook"):
        TabledCodebook(torch.tensor([0.5, 0.5001, 0.5002]))


@given(st.booleans(), seeds)
def test_no_number_moves_by_more_than_half_the_widest_gap_of_its_block(signed, seed):
    torch.manual_seed(seed)
    x = torch.randn(4, 256) * 10.0 ** torch.randint(-6, 6, (4, 1))
    x, codebook = x if signed else x.abs(), Codebook(dynamic_values(signed))
    codes, scales = quantize(x.flatten(), codebook, 256)
    errors = (dequantize(codes, scales, codebook).view(4, 256) - x).abs() / scales[:, None]
    assert errors.max() <= 0.9 / (64 if signed else 128) / 2 + 4 * 2**-24  # and fp32's roundings


@both
@both_types
def test_a_nan_gradient_shows_in_its_weight(make_optimizer, dtype):
    gradients = torch.ones(2, 4096)
    gradients[0, 0] = math.nan
    weight, _ = stepped_by(make_optimizer, torch.ones(4096, dtype=dtype), gradients)
    assert weight[0].isnan() and weight[256:].isfinite().all()
