"""The chapter's first attempts, worked examples and answers are as its text says."""

import pytest
import torch
from adapted import as_if_trained, output_and_gradients, trained
from cells import definitions
from support import assert_same_bits, assert_same_in_float64, chapter_script
from torch import nn

import minitrain as mt
from minitrain.quantized.nf4 import OUTERMOST, decode, encode

SIZES = ["WIDTH", "TOKENS", "RANK"]
lesson = definitions("17_lora", "AddedFirst", "DecodedOnce", "WAYS", "cost", *SIZES)


def test_in_four_bits_the_layer_learns_nothing_or_gets_worse(capsys):
    chapter_script("17_lora", "failure")
    plain, nearest, stochastic = (
        float(line.split()[-5]) for line in capsys.readouterr().out.splitlines()
    )
    assert (plain, nearest) == (0, 1) and 3.5 < stochastic < 4.5


def test_adding_first_computes_what_the_adapter_does():
    base, x = nn.Linear(5, 4).double(), torch.randn(3, 5).double()
    first, real = lesson.AddedFirst(base, 2, alpha=3).double(), mt.LoRA(base, 2, alpha=3)
    real.load_state_dict(as_if_trained(first).state_dict())
    assert_same_in_float64(*(output_and_gradients(layer, x) for layer in (first, real)))


def test_decoding_once_has_the_bits_of_decoding_twice():
    base, x = nn.Linear(50, 4), torch.randn(3, 50)
    layers = lesson.DecodedOnce(base), mt.NF4Linear(base)
    assert_same_bits(*(output_and_gradients(layer, x) for layer in layers))


PACKAGES_WAYS = {
    "LoRA": lambda layer: mt.LoRA(layer, lesson.RANK),
    "LoRA on DecodedTwice": lambda layer: mt.LoRA(mt.NF4Linear(layer), lesson.RANK),
}


@pytest.mark.parametrize(
    "ways", [lesson.WAYS, lesson.WAYS | PACKAGES_WAYS], ids=["notebook", "package"]
)
def test_each_way_holds_and_multiplies_what_the_text_derives(ways):
    layers, weight, thin = 3, 4 * lesson.WIDTH**2, lesson.RANK / lesson.WIDTH
    between, peaks, products = zip(
        *(lesson.cost(way, layers) for way in ways.values()), strict=True
    )
    assert products == (3, 3 + 3 * lesson.RANK / lesson.TOKENS, *[2 + 6 * thin] * 3)
    adapter = 3 * 2 * thin  # A and B, with their two moments
    shares = [3, 1 + adapter, 1 + adapter, 4.5 / 32 + adapter, 4.5 / 32 + adapter]
    x = 4 * lesson.TOKENS * lesson.WIDTH
    for held, share in zip(between, shares, strict=True):
        assert 0 <= held - layers * share * weight < 3 * x  # the input, and its gradient
    whole_weights = [(peak - held) // weight for peak, held in zip(peaks, between, strict=True)]
    assert whole_weights[2::2] == [0, 1] and min(whole_weights[1::2]) >= layers


def test_the_worked_adapter():
    layer = mt.LoRA(nn.Linear(3, 2, bias=False), rank=1)
    layer.base.weight.data = torch.tensor([[1.0, 0, 0], [0, 1, 0]])
    layer.lora_A.data = torch.tensor([[1.0, 0, 2]])
    x = torch.tensor([1.0, 2, 1])
    layer(x).backward(torch.tensor([0.0, -1]))
    assert layer.lora_B.grad.tolist() == [[0], [-3]] and not layer.lora_A.grad.any()
    torch.optim.SGD(trained(layer).values(), lr=0.5).step()
    assert layer(x).tolist() == [1, 6.5]
    assert layer.weight.tolist() == [[1, 0, 0], [1.5, 1, 3]]


def test_the_worked_block_and_the_outermost_quantile():
    packed, scales = encode(torch.tensor([2, 1, -0.5, 0]))
    assert packed[:2].tolist() == [16 * 15 + 12, 16 * 4 + 7] == [252, 71]
    assert [round(x, 2) for x in decode(packed, scales, (4,)).tolist()] == [2, 0.88, -0.57, 0]
    assert round(1 - (1 / 30 + 1 / 32) / 2, 7) == OUTERMOST
    assert round(torch.special.ndtri(torch.tensor(OUTERMOST)).item(), 2) == 1.85


@pytest.mark.parametrize(("quantized", "gigabytes"), [(False, 6.99), (True, 1.45)])
def test_the_state_of_smollm2_1_7b_is_that_of_the_first_exercise(quantized, gigabytes):
    config = mt.LlamaConfig(vocab_size=49152, layers=24, heads=32, width=2048, mlp_width=8192)
    with torch.device("meta"):
        model = mt.Llama(config)
    if quantized:
        mt.quantize_nf4(model)
    mt.add_lora(model, 8)
    count = sum(p.numel() for p in trained(model).values())
    assert count == 24 * 376_832
    assert round((sum(p.nbytes for p in model.parameters()) + 12 * count) / 1e9, 2) == gigabytes
