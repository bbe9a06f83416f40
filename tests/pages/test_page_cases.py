"""The pages on untidy models, what they refuse, and the memory that they hold."""

from collections import UserDict, namedtuple
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from capstones import BLOCK_BYTES, DEEP, MODEL_BYTES, STEPS, Scale, Stack, memory_by_phase
from hypothesis import strategies as st
from paged import Paged, gradient_in_one_step
from random_models import Drawn, blueprints
from support import assert_close, assert_same_bits
from torch import nn
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint
from wrapping import Weights, given_on_ranks

import minitrain as mt
from minitrain.simple import zero2
from minitrain.simple.data_parallel import DataParallel
from minitrain.simple.mixed_precision import LossScaler, MasterWeights
from minitrain.simple.recompute import recompute
from minitrain.simple.zero3 import Zero3


@pytest.mark.parametrize("stage", [2, 3])
@given_on_ranks(blueprints(), st.sampled_from(["nothing", "inside", "around all"]))
def test_frozen_unused_tied_and_reused_weights_get_their_gradients(
    on_ranks, stage, blueprint, where
):
    def check():
        plain, model = Drawn(blueprint), Drawn(blueprint)
        for module in {"nothing": [], "inside": model.blocks, "around all": [model]}[where]:
            module.forward = partial(recompute, module.forward)

        def backward(model):
            model(plain.batch(0)).backward()  # the same on both ranks, so the mean is exact

        backward(plain)
        found = gradient_in_one_step(Paged(model, stage, units=model.units), backward)
        trained = [p for p in plain.parameters() if p.requires_grad]
        expected = [torch.zeros_like(p) if p.grad is None else p.grad for p in trained]
        if stage == 3 and len(set(blueprint.route)) < len(blueprint.route):
            # Each call of a unit is reduced by itself, so up to five terms add in another order.
            largest = max(gradient.abs().max() for gradient in expected)
            assert_close(found, expected, rtol=0, atol=16 * 2**-24 * largest.item())
        else:
            assert_close(found, expected, rtol=0)

    on_ranks(2, check)


def test_zero3_takes_views_changes_in_place_and_results_in_containers(on_ranks):
    class Pair(nn.Linear):
        def forward(self, x):
            return {"y": super().forward(x), "row": (self.weight[0], None)}

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = nn.Linear(3, 3), Pair(3, 3)

        def forward(self, x):
            results = self.second(self.first(x).relu_())
            return (results["y"].relu_() * results["row"][0]).sum()

    def check():
        torch.manual_seed(0)
        plain, x = Model(), torch.randn(2, 2, 3, requires_grad=True)
        model = deepcopy(plain)
        plain(x).backward()
        paged = Paged(model, 3, units=[model.first, model.second])
        with pytest.raises(RuntimeError, match="shapes"):
            paged.model(x[..., :2])  # a failed forward must leave the shards in place
        found = gradient_in_one_step(paged, lambda model: model(x).backward())
        assert_same_bits(found, [p.grad for p in plain.parameters()])

    on_ranks(2, check)


def test_zero3_rounds_no_weight_to_the_type_of_another(on_ranks):
    def check():
        model = Weights(narrow=1.0, wide=1 + 2**-12)
        model.narrow.data = model.narrow.data.bfloat16()
        model = Zero3(model, [])
        loss = model(lambda w: w.wide**2 / 2)
        loss.backward()
        torch.optim.SGD(model.parameters(), lr=1).step()
        return loss.item() > 0.5, model.full_state_dict()["wide"].item()

    assert on_ranks(2, check) == [(True, 0)] * 2


@pytest.mark.parametrize("stage", [0, 2])
def test_a_parameter_of_integers_is_not_rounded(on_ranks, stage):
    def check():
        stack = Stack()
        stack.count = nn.Parameter(torch.tensor(1001), requires_grad=False)
        Paged(stack, stage, torch.bfloat16)
        return stack.count.item()

    assert on_ranks(2, check) == [1001] * 2


def test_zero3_takes_keyword_inputs_and_named_tuples_with_plain_values(on_ranks):
    result_type = namedtuple("Result", "square notes")

    def check():
        weights = Weights(a=3.0)
        notes = [None, True, 1, 0.5, "words", torch.float32, torch.device("cpu"), torch.Size([2])]
        result = Zero3(weights, [])(fn=lambda w: result_type(w.a * w.a, notes))
        result.square.backward()
        return result.notes == notes, weights.a.grad.item()

    assert on_ranks(2, check) == [(True, 6), (True, 0)]  # rank 1's shard is padding


@dataclass
class Output:
    loss: torch.Tensor


@pytest.mark.parametrize(
    ("pack", "name"),
    [
        (Output, "Output"),
        (lambda loss: (loss, {"more": Output(loss)}), "Output"),
        (lambda loss: SimpleNamespace(loss=loss), "SimpleNamespace"),
        (lambda loss: UserDict(loss=loss), "UserDict"),
    ],
)
def test_zero3_names_a_result_that_hides_its_tensors(on_ranks, pack, name):
    def check():
        model = Zero3(Weights(a=3.0), [])
        with pytest.raises(TypeError, match=f"result has a {name},.* return them in a tuple"):
            model(lambda w: pack(w.a * w.a))
        with torch.no_grad():  # no backward follows, so nothing has to be found
            return model(lambda w: Output(w.a * w.a)).loss.item()

    assert on_ranks(2, check) == [9, 9]


def used_twice(weight, x, use_reentrant=True):
    """Return f(10x) - f(x) for f(x) = weight * x, with each call under a checkpoint."""
    f = partial(checkpoint, use_reentrant=use_reentrant)
    return f(lambda x: weight() * x, 10 * x) - f(lambda x: weight() * x, x)


def two():
    return torch.tensor(2.0, requires_grad=True)


# Backward finishes `twice` two times. It finishes `once` after both, or before them.
PLACES = {
    "once is first": lambda w, **how: used_twice(lambda: w.twice, w.once * two(), **how),
    "once is last": lambda w, **how: w.once * used_twice(lambda: w.twice, two(), **how),
}


def gradients_of_reuse(order, place, bucket_bytes, use_reentrant):
    weights = Weights(**dict.fromkeys(order, 1.0))
    model = DataParallel(weights, bucket_bytes=bucket_bytes)
    model(partial(PLACES[place], use_reentrant=use_reentrant)).backward()
    return weights.once.grad.item(), weights.twice.grad.item()


@pytest.mark.parametrize("order", [("once", "twice"), ("twice", "once")], ids=" then ".join)
@pytest.mark.parametrize("bucket_bytes", [1, 100])
@pytest.mark.parametrize("place", PLACES)
def test_data_parallel_counts_a_second_gradient_or_backward_refuses_it(
    on_ranks, order, bucket_bytes, place
):
    case = order, place, bucket_bytes
    leaves_early = order[-1] == "twice" and bucket_bytes == 1

    def refused():
        with pytest.raises(RuntimeError, match=r"second gradient.*use_reentrant=False"):
            gradients_of_reuse(*case, use_reentrant=True)
        dist.barrier()  # a bucket may still be on its way

    if place == "once is last" or leaves_early:
        on_ranks(2, refused)
    else:
        assert on_ranks(2, gradients_of_reuse, *case, True) == [(18, 18)] * 2
    assert on_ranks(2, gradients_of_reuse, *case, False) == [(18, 18)] * 2


@pytest.mark.parametrize("stage", [1, 2])
@pytest.mark.parametrize("place", PLACES)
def test_zero2_counts_a_second_gradient(on_ranks, stage, place):
    def check():
        paged = Paged(Weights(once=1.0, twice=1.0), stage, units=[])
        found = gradient_in_one_step(paged, lambda model: model(PLACES[place]).backward())
        return [gradient.item() for gradient in found]

    assert on_ranks(2, check) == [[18, 18]] * 2


def test_zero3_takes_a_reentrant_checkpoint_around_a_unit_and_refuses_one_inside(on_ranks):
    def check():
        inside = Zero3(Weights(a=1.0), [])
        with pytest.raises(RuntimeError, match="inside a unit use_reentrant=False"):
            inside(lambda w: used_twice(lambda: w.a, two())).backward()

        around = Paged(Weights(a=1.0), 3, units=[])
        [found] = gradient_in_one_step(
            around, lambda model: used_twice(lambda: model(lambda w: w.a), two()).backward()
        )
        return found.item()

    assert on_ranks(2, check) == [18, 18]


class Stop(torch.autograd.Function):
    """Backward reaches its input, but with None for a gradient."""

    forward = staticmethod(lambda _, x: x.clone())
    backward = staticmethod(lambda *_: None)


def test_data_parallel_refuses_a_parameter_without_a_gradient_before_any_step(on_ranks):
    def check():
        model = DataParallel(Weights(used=1.0, unused=1.0))
        with pytest.raises(RuntimeError, match="without a gradient: freeze it"):
            model(lambda w: {"loss": 2 * w.used, "count": 1})["loss"].backward()

        model = DataParallel(Weights(used=1.0, unused=1.0))
        with pytest.raises(RuntimeError, match="without a gradient: freeze it"):
            model(lambda w: w.used + Stop.apply(w.unused)).backward()

        # No hook can be put on a result in an object, so there the next forward refuses.
        model = DataParallel(Weights(used=1.0, unused=1.0))
        model(lambda w: Output(2 * w.used)).loss.backward()
        with pytest.raises(RuntimeError, match="without a gradient: freeze it"):
            model(lambda w: w.used)

    on_ranks(2, check)


def test_data_parallel_asks_for_the_masters_that_it_must_broadcast(on_ranks):
    def check():
        MasterWeights(scale := Scale(), torch.float16)
        with pytest.raises(ValueError, match="as `masters`"):
            DataParallel(scale)

    on_ranks(2, check)


def test_data_parallel_averages_for_masters_that_are_made_after_it(on_ranks):
    def check():
        weights = Weights(a=1.0, b=1.0)
        model = DataParallel(weights, bucket_bytes=1)
        masters = MasterWeights(weights, torch.float16)
        model(lambda w: (w.b * 10 + w.a) * dist.get_rank()).backward()
        return [master.grad.item() for master in masters.parameters()]

    assert on_ranks(2, check) == [[0.5, 5]] * 2


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("kernel", [{}, {"foreach": True}, {"fused": True}], ids=str)
@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize("through", ["model", "masters"])
def test_clipping_and_clearing_through_either_copy_give_the_plain_result(
    dtype, kernel, set_to_none, through
):
    def train(model, stepped, clipped, clear):
        optimizer, norms = torch.optim.AdamW(stepped, lr=0.1, **kernel), []
        for step in range(STEPS):
            for gradient in (2048.0, 1.0 + step):  # no half type has their sum at every step
                model(gradient * torch.tensor([1.0, -2.0, 0.5, 4.0])).backward()
            norms.append(nn.utils.clip_grad_norm_(clipped, 1))
            optimizer.step()
            (clear or optimizer.zero_grad)(set_to_none)
        return norms, [p.detach() for p in stepped], optimizer.state_dict()["state"]

    plain, model = Scale(), Scale()
    masters = list(MasterWeights(model, dtype).parameters())
    copy = (list(model.parameters()), model.zero_grad) if through == "model" else (masters, None)
    expected = train(plain, [plain.weight], [plain.weight], plain.zero_grad)
    assert_same_bits(train(model, masters, *copy), expected)


def test_a_gradient_that_arrives_in_fp32_is_rounded_as_for_a_plain_half_model():
    plain, model = Weights(a=[1.0]).half(), Weights(a=[1.0])
    [master] = MasterWeights(model, torch.float16).parameters()
    for each in (plain, model):
        (each.a * torch.tensor([2049.0])).backward()
    assert master.grad is model.a.grad
    assert master.grad.item() == plain.a.grad.item() == 2048


def test_a_function_may_give_a_half_weight_no_gradient():
    model = Weights(a=1.0, b=1.0)
    masters = MasterWeights(model, torch.float16)
    (Stop.apply(model.a) + model.b).backward()
    assert [master.grad for master in masters.parameters()] == [None, 1]


def test_a_loss_that_uses_a_master_is_refused():
    [master] = MasterWeights(Scale(), torch.float16).parameters()
    with pytest.raises(RuntimeError, match="compute it from the model's weights"):
        master.square().sum().backward()


def test_no_parameters_have_no_overflow():
    assert LossScaler().unscale_([]) is True


@pytest.mark.parametrize("stage", [0, 1, 2, 3])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("set_to_none", [True, False])
def test_the_models_zero_grad_starts_a_new_sum(on_ranks, stage, dtype, set_to_none):
    def check():
        paged = Paged(Scale(), stage, dtype, units=[])
        paged.model(torch.tensor(100.0)).backward()
        paged.reduce()
        paged.model(torch.tensor(10.0)).backward()  # at stage 1, this stays on the weight
        paged.module.zero_grad(set_to_none)
        [found] = gradient_in_one_step(paged, lambda model: model(torch.tensor(1.0)).backward())
        return found.tolist()

    assert on_ranks(2, check) == [[1] * 4] * 2


def test_zero2_refuses_to_clip_the_weights_in_place_of_their_shards(on_ranks):
    def check():
        zero = zero2.Zero2(model := Scale(), [])
        model(torch.tensor(1.0)).backward()
        with pytest.raises(ValueError, match=r"clip `zero.parameters\(\)`"):
            zero2.clip_grad_norm_(model.parameters(), 1.0)
        return zero2.clip_grad_norm_(zero.parameters(), 1.0).item()

    assert on_ranks(2, check) == [2, 2]


@pytest.mark.parametrize("pack", [lambda x: [x], lambda x: ({"x": x},)], ids=["list", "dict"])
def test_recompute_notices_a_change_to_an_argument_in_a_container(pack):
    weight, x = torch.ones(2, requires_grad=True), torch.ones(2)
    loss = recompute(lambda packed: (weight + tree_leaves(packed)[0]).exp(), packed=pack(x)).sum()
    x += 1
    with pytest.raises(RuntimeError, match="changed in place: pass it a clone"):
        loss.backward()


@pytest.mark.parametrize("version", [recompute, mt.recompute], ids=["page", "engine"])
def test_recompute_notices_a_change_to_a_tensor_that_an_earlier_backward_left_over(version):
    x, weight = torch.ones(1, requires_grad=True), torch.tensor([3.0])
    first, second = version(lambda x: (x.sin(), x * weight), x)
    first.backward(retain_graph=True)
    weight.zero_()
    with pytest.raises(RuntimeError, match=r"in ?place"):
        second.backward()


def test_recompute_refuses_autocast_which_it_does_not_replay():
    layer = nn.Linear(2, 2)
    with torch.autocast("cpu"):
        loss = recompute(layer, torch.ones(2)).sum()
    with pytest.raises(RuntimeError, match="autocast"):
        loss.backward()


# Bytes per parameter on each of two ranks, once backward is over: weights, masters, gradients and
# Adam's two moments. Below stage 3, the pages keep fp32 shards beside the weights even in fp32.
@pytest.mark.parametrize(
    ("stage", "dtype", "expected"),
    [
        (0, torch.float32, 4 + 4 + 8),
        (0, torch.bfloat16, 2 + 4 + 4 + 8),
        (1, torch.bfloat16, 2 + 2 + (4 + 8) / 2),
        (2, torch.float32, 4 + (4 + 4 + 8) / 2),
        (2, torch.bfloat16, 2 + (4 + 4 + 8) / 2),
        (3, torch.float32, (4 + 4 + 8) / 2),
        (3, torch.bfloat16, (4 + 4 + 8) / 2),
    ],
    ids=str,
)
def test_a_rank_holds_what_the_formula_says_at_every_step(on_ranks, stage, dtype, expected):
    def held():
        with memory_by_phase() as phases:
            stack = Stack(**DEEP)
            paged = Paged(stack, stage, dtype)
            optimizer = mt.AdamW(paged.parameters)
            for step in range(STEPS):
                paged.model(stack.batch(step)).backward()
                dist.barrier()  # gloo's threads let go of the last message a moment late
                phases.end(step)
                paged.reduce()
                optimizer.step()
                optimizer.zero_grad()
                paged.refresh()
        return list(phases.left.values())

    moments = 8 if stage == 0 else 8 / 2  # which the first backward does not find yet
    for found in on_ranks(2, held):
        for size, per_parameter in zip(
            found, [expected - moments, expected, expected], strict=True
        ):
            assert 0 <= size - per_parameter * MODEL_BYTES / 4 <= 2 * BLOCK_BYTES
