"""`StochasticAdamW` computes in fp32, and rounds with the noise of the seed, step and place."""

import pytest
import torch
from by_steps import stepped_by
from support import assert_same_bits, assert_same_in_float64
from torch import nn

import minitrain as mt
from minitrain.common.pieces import PIECE
from minitrain.precision.stochastic import (
    MOMENTS,
    moving_averages,
    noise_at,
    round_stochastically,
    stepped,
)

SETTINGS = {"lr": 0.01, "betas": (0.9, 0.99), "eps": 1e-8, "weight_decay": 0.1}
OTHER_SETTINGS = {"lr": 0.1, "betas": (0.5, 0.8), "eps": 1e-3, "weight_decay": 0}
BY_HAND = "the weight and its moments, and those from stepping the whole tensor by hand"


def by_hand(start, gradients, seed=0, number=0, settings=SETTINGS):
    """Take the steps on the whole tensor at once."""
    kept = [start, torch.zeros_like(start), torch.zeros_like(start)]
    places = torch.arange(start.numel(), dtype=torch.int32).view(start.shape)
    for step, gradient in enumerate(gradients, start=1):
        weight, *moments = (x.float() for x in kept)
        moments = moving_averages(*moments, gradient.to(start.dtype).float(), settings["betas"])
        kept = [stepped(weight, *moments, step, settings), *moments]
        if start.dtype == torch.bfloat16:
            kept = [round_stochastically(x, noise_at(places, seed, step, number)) for x in kept]
    return dict(zip(["weight", *MOMENTS], kept, strict=True))


def ours(start, gradients, seed=0):
    weight, state = stepped_by(mt.StochasticAdamW, start, gradients, **SETTINGS, seed=seed)
    return {"weight": weight} | {kind: state[kind] for kind in MOMENTS}


def test_the_first_step_moves_a_weight_by_the_rate():
    settings = {"lr": 0.25, "betas": (0.5, 0.75), "eps": 0, "weight_decay": 0}
    start, gradient = torch.ones(2), torch.tensor([2, -8])
    weight, state = stepped_by(mt.StochasticAdamW, start, [gradient], **settings)
    what = "two weights of 1, after the gradients 2 and -8 at a rate of 0.25"
    assert_same_in_float64(weight.tolist(), [0.75, 1.25], what=what)
    assert state["step"] == 1, "the state's count of steps"


def test_three_steps_are_those_worked_out_by_hand():
    start, gradients = torch.randn(7, 9), torch.randn(3, 7, 9)
    assert_same_bits(ours(start, gradients), by_hand(start, gradients), what=BY_HAND)


def test_a_rate_that_changes_between_steps_is_followed():
    weight, seen = nn.Parameter(torch.zeros(1)), []
    optimizer = mt.StochasticAdamW([weight], betas=(0, 0), eps=0, weight_decay=0)
    for rate in 1, 4, 2:
        weight.grad, optimizer.param_groups[0]["lr"] = torch.ones(1), rate
        optimizer.step()
        seen.append(weight.item())
    assert seen == [-1, -5, -7], "a weight of 0, after each step at the rates 1, 4 and 2"


def test_three_steps_in_bf16_are_rounded_with_the_noise_of_the_key():
    start, gradients = torch.randn(7, 9).bfloat16(), torch.randn(3, 7, 9)
    assert_same_bits(
        ours(start, gradients, seed=5), by_hand(start, gradients, seed=5), what=BY_HAND
    )


def test_two_equal_tensors_do_not_share_their_noise():
    weights = [nn.Parameter(torch.ones(1000, dtype=torch.bfloat16)) for _ in range(2)]
    for weight in weights:
        weight.grad = torch.ones_like(weight)
    mt.StochasticAdamW([{"params": [weight]} for weight in weights]).step()
    assert not torch.equal(*weights), "both were rounded alike: is their number in the key?"


def test_each_weight_has_its_own_type_and_count_of_steps_and_its_groups_settings():
    starts = [torch.randn(50).bfloat16(), torch.randn(40), torch.randn(60).bfloat16()]
    gradients = [torch.randn(3, 50), torch.randn(3, 40), [None, *torch.randn(2, 60)]]
    weights = [nn.Parameter(start.clone()) for start in starts]
    groups = [{"params": weights[:2]}, {"params": weights[2:], "seed": 7, **OTHER_SETTINGS}]
    optimizer = mt.StochasticAdamW(groups, **SETTINGS)
    for step in range(3):
        for weight, own in zip(weights, gradients, strict=True):
            weight.grad = None if own[step] is None else own[step].to(weight.dtype)
        optimizer.step()
    expected = [
        by_hand(starts[0], gradients[0]),
        by_hand(starts[1], gradients[1]),
        by_hand(starts[2], gradients[2][1:], seed=7, number=2, settings=OTHER_SETTINGS),
    ]
    what = "weights in bf16, in fp32, and in a second group that starts late, and those by hand"
    assert_same_bits(weights, [each["weight"] for each in expected], what=what)


def test_a_new_optimizer_goes_on_from_the_state_of_an_old_one():
    start, gradients = torch.randn(50).bfloat16(), torch.randn(3, 50).bfloat16()
    weight, saved = nn.Parameter(start.clone()), None
    for gradient in gradients:
        weight.grad, optimizer = gradient, mt.StochasticAdamW([weight], **SETTINGS)
        if saved:
            optimizer.load_state_dict(saved)
        optimizer.step()
        saved = optimizer.state_dict()
    what = "a weight whose run was resumed after every step, and one stepped by hand"
    assert_same_bits(weight.detach(), by_hand(start, gradients)["weight"], what=what)


def test_a_shard_gets_the_noise_of_its_place_in_the_whole():
    start, gradient = torch.randn(2, 1000).bfloat16()
    shard = nn.Parameter(start[300:].clone())
    shard.start, shard.grad = 300, gradient[300:]  # as `Sharded` marks it
    mt.StochasticAdamW([shard], **SETTINGS).step()
    what = "a shard from element 300 on, and that part of the whole weight stepped by hand"
    assert_same_bits(shard.detach(), by_hand(start, [gradient])["weight"][300:], what=what)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["fp32", "bf16"])
@pytest.mark.parametrize("shape", [(PIECE + 100,), (), (0,)], ids=str)
def test_a_weight_of_several_pieces_or_of_hardly_one_is_stepped_alike(shape, dtype):
    start, gradients = torch.randn(shape).to(dtype), torch.randn(3, *shape)
    assert_same_bits(
        ours(start, gradients, seed=5), by_hand(start, gradients, seed=5), what=BY_HAND
    )


def test_the_step_of_a_large_weight_takes_no_more_memory_than_a_small_ones():
    def peak(length):
        weight = nn.Parameter(torch.ones(length, dtype=torch.bfloat16))
        weight.grad, optimizer = torch.ones_like(weight), mt.StochasticAdamW([weight])
        optimizer.step()
        with mt.measure_memory() as memory:
            optimizer.step()
        return memory.peak

    assert peak(6 * PIECE) <= peak(3 * PIECE), (
        "a step's peak in bytes for six pieces, and for three"
    )


def test_a_transposed_weight_is_stepped_as_it_lies_in_memory():
    start, gradients = torch.randn(7, 9).bfloat16(), torch.randn(3, 7, 9)
    found, expected = ours(start.T, gradients.mT)["weight"].T, by_hand(start, gradients)["weight"]
    what = "a transposed weight, turned back after three steps, and a plain one stepped by hand"
    assert_same_bits(found, expected, what=what)


def test_fp16_is_refused():
    with pytest.raises(TypeError, match="fp32 or bf16"):
        ours(torch.ones(2, dtype=torch.float16), torch.ones(1, 2))
