"""We have torchao's bits where it is right, and differ where it is not."""

from functools import partial

import pytest
import torch
from by_steps import of_like_size, starting_with, stepped_by
from fused_sums import needs_stock_rounding
from hypothesis import given, settings
from hypothesis import strategies as st
from support import assert_same_bits, seeds

import minitrain as mt
from minitrain.common.pieces import PIECE
from minitrain.precision import stochastic
from minitrain.precision.stochastic import MOMENTS, round_stochastically
from minitrain.quantized import adamw8bit
from minitrain.quantized.blocks import dynamic_values

pytestmark = needs_stock_rounding
stock = pytest.importorskip("torchao.optim", reason="torchao, the twin, is not installed")
stock_stochastic = partial(stock._AdamW, bf16_stochastic_round=True)

any_settings = st.fixed_dictionaries(
    {
        "lr": st.sampled_from([1e-5, 3e-3, 0.1]),
        "betas": st.sampled_from([(0.9, 0.999), (0.9, 0.99), (0.8, 0.95), (0.0, 0.9)]),
        "eps": st.sampled_from([1e-8, 1e-3]),
        "weight_decay": st.sampled_from([0, 0.1]),
    }
)


@pytest.fixture(autouse=True, scope="module")
def uncompiled():
    """Compiled, torchao needs a C++ compiler, and has other last bits than it has here."""
    with torch.compiler.set_stance("force_eager"):
        yield


def stock_noise(shape):
    """Draw as torchao does. It rounds outward for a low draw, and we do for a high one."""
    return 65_535 - torch.randint(2**16, shape, dtype=torch.int32)


def assert_as_stock_8bit(start, gradients, **options):
    weight, state = stepped_by(mt.AdamW8bit, start, gradients, **options)
    stock_weight, stock_state = stepped_by(stock.AdamW8bit, start, gradients, **options)
    assert_same_bits(weight, stock_weight)
    for kind in MOMENTS:
        theirs = stock_state[kind]
        if adamw8bit.is_quantized(start.numel()):
            assert_same_bits([state[kind], state[f"{kind}_scale"]], [theirs.codes, theirs.scale])
        else:
            assert_same_bits(state[kind], theirs)


@pytest.mark.parametrize("signed", [True, False])
def test_the_dynamic_code_is_stocks(signed):
    theirs = stock.quant_utils.create_dynamic_map(signed)
    assert_same_bits(dynamic_values(signed), torch.tensor(theirs))


@settings(max_examples=20)
@given(st.sampled_from([(5,), (3840,), (64, 64), (4097,), (3, 7, 256)]), any_settings, seeds)
def test_8_bit_adam_has_stocks_weights_codes_and_scales(shape, options, seed):
    torch.manual_seed(seed)
    assert_as_stock_8bit(torch.randn(shape), of_like_size(10, *shape), **options)


def test_so_does_a_weight_of_several_pieces():
    assert_as_stock_8bit(torch.randn(PIECE + 512), of_like_size(3, PIECE + 512))


def test_the_floor_is_the_only_difference_whatever_the_gradients(monkeypatch):
    start, gradients = torch.randn(4096), torch.randn(20, 4096) ** 9 * torch.rand(4096) ** 9
    with pytest.raises(AssertionError):
        assert_as_stock_8bit(start, gradients)
    monkeypatch.setattr(adamw8bit, "floor_of", lambda *_: 0)
    assert_as_stock_8bit(start, gradients)


def test_a_second_moment_that_is_rounded_to_zero_throws_stocks_weight_and_not_ours():
    start, gradients = torch.zeros(4096), [starting_with(1, 1e-4), starting_with(1)]
    exact, ours, theirs = (
        stepped_by(optimizer, start, gradients, weight_decay=0)[0][1].item()
        for optimizer in (mt.AdamW, mt.AdamW8bit, stock.AdamW8bit)
    )
    assert round(exact, 5) == round(ours, 5) == -0.00167 and round(theirs, 1) == -4.2


@given(seeds)
def test_with_stocks_noise_the_rounding_has_stocks_bits(seed):
    torch.manual_seed(seed)
    x = torch.randn(4096) * 10.0 ** torch.randint(-42, 38, (4096,))
    with torch.random.fork_rng(devices=[]):
        theirs = stock.quant_utils._fp32_to_bf16_sr(x)
    assert_same_bits(round_stochastically(x, stock_noise(x.shape)), theirs)


@pytest.mark.parametrize(
    ("ours", "theirs", "steps"),
    [
        (mt.AdamW8bit, partial(stock.AdamW8bit, bf16_stochastic_round=True), 20),
        (
            mt.StochasticAdamW,
            stock_stochastic,
            1,
        ),  # the next would read differently rounded moments
    ],
    ids=["coded moments", "bf16 moments"],
)
def test_with_stocks_noise_bf16_weights_have_stocks_bits(ours, theirs, steps, monkeypatch):
    monkeypatch.setattr(stochastic, "noise_at", lambda places, *_: stock_noise(places.shape))
    start, gradients = torch.randn(4096).bfloat16(), of_like_size(steps, 4096)
    with torch.random.fork_rng(devices=[]):
        expected, _ = stepped_by(theirs, start, gradients)
    assert_same_bits(stepped_by(ours, start, gradients)[0], expected)


def test_stocks_bf16_second_moment_never_decays():
    gradients = [torch.ones(1), *torch.zeros(20, 1)]
    first, last = (
        stepped_by(stock_stochastic, torch.ones(1).bfloat16(), gradients[:steps])[1]["exp_avg_sq"]
        for steps in (1, 21)
    )
    assert first == last
