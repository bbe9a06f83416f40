"""A wrapped model may be frozen and called in any way. Other changes are refused."""

import copy
import gc
import io
from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
from by_hand import by_rank
from torch import nn
from wrapping import (
    Weights,
    assert_as_plain,
    every_wrapper,
    weights_of,
    whole_gradients,
    with_blocks,
    wrap,
)

import minitrain as mt


def one_or_three(m):
    """Every weight's gradient is 1 on rank 0 and 3 on rank 1, so their mean is 2."""
    return by_rank(1, 3) * sum(weight.sum() for weight in m.parameters(recurse=False))


def step(model):
    model(one_or_three).backward()
    model.zero_grad()


def cast_there_and_back(model):
    step(model)
    model.double().float()


def evaluate_first(model):
    with torch.inference_mode():
        model(one_or_three)


def thaw(model):
    model.requires_grad_(False)
    model(one_or_three)
    model.requires_grad_()


@every_wrapper
@pytest.mark.parametrize("round_the_wrapper", [False, True])
@pytest.mark.parametrize("before", [id, cast_there_and_back, evaluate_first, thaw])
def test_the_gradient_is_the_mean_whatever_came_before(
    on_ranks, any_wrapper, before, round_the_wrapper
):
    def job():
        model = any_wrapper(Weights(a=[1.0, 1.0]))
        before(model)
        (model.module if round_the_wrapper else model)(one_or_three).backward()
        return whole_gradients(model)

    assert on_ranks(2, job) == [{"a": [2, 2]}] * 2


def test_a_half_weight_may_be_written_to_as_soon_as_it_is_wrapped(on_ranks):
    def job():
        module = Weights(a=by_rank([1.0, 0.125], [3.0, 4.0]))
        masters = mt.MasterWeights(module, torch.bfloat16)
        mt.DataParallel(module).module.a.detach().clamp_(max=0.25)
        masters.copy_to_model()
        return module.a.tolist()

    assert on_ranks(2, job) == [[0.25, 0.125]] * 2


CHANGES = {
    "cast": (lambda m: m.double(), "a was cast, moved or resized"),
    "resized": (lambda m: setattr(m.a, "data", torch.ones(7)), "a was cast, moved or resized"),
    "added": (lambda m: setattr(m, "b", nn.Parameter(torch.ones(3))), "b was added"),
    "tied": (lambda m: setattr(m, "b", m.a), "b was added"),
    "rebuilt": (lambda m: setattr(m, "a", nn.Parameter(m.a.detach())), "a was replaced"),
    "block appended": (lambda m: m.blocks.append(Weights(w=1.0)), r"1\.w was added"),
    "removed": (lambda m: delattr(m.blocks[0], "w"), r"blocks\.0\.w was removed"),
}


@every_wrapper
@pytest.mark.parametrize("round_the_wrapper", [False, True])
@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_model_is_refused_every_time(on_ranks, any_wrapper, change, round_the_wrapper):
    make_change, cause = CHANGES[change]

    def job():
        model = any_wrapper(with_blocks(Weights(w=[1.0, 2.0]), a=[1.0, 2.0]))
        step(model)
        make_change(model.module)
        for _ in range(2):
            with pytest.raises(RuntimeError, match=f"{cause}.*finish the model first"):
                (model.module if round_the_wrapper else model)(
                    lambda m: m.a.sum() + m.blocks[0](lambda block: getattr(block, "w", m.a).sum())
                ).backward()

    on_ranks(2, job)


def test_a_changed_model_can_be_given_a_new_data_parallel(on_ranks):
    def job():
        first = mt.DataParallel(Weights(a=[1.0]))
        step(first)
        first.module.b = nn.Parameter(torch.tensor([by_rank(5.0, 7.0)]))
        second = mt.DataParallel(first.module)
        second(one_or_three).backward()
        return second.module.b.item(), whole_gradients(second)

    assert on_ranks(2, job) == [(5, {"a": [2], "b": [2]})] * 2


@every_wrapper
@pytest.mark.parametrize("through", ["the wrapper", "the units"])
@pytest.mark.parametrize("freeze", ["before forward", "before backward"])
def test_two_networks_may_train_in_turn(on_ranks, any_wrapper, through, freeze):
    def both(m):
        return m.blocks[1](lambda d: d.w @ m.blocks[0](lambda g: g.w.square()))

    def habit(wrapper):
        module = with_blocks(Weights(w=[1.0, 2.0]), Weights(w=[3.0, 4.0]))
        model = wrapper(module)
        for turn in range(4):
            resting = module.blocks[turn % 2]
            resting.requires_grad_(freeze == "before backward")
            loss = model(both) if through == "the wrapper" else both(module)
            resting.requires_grad_(False)
            loss.backward()
            resting.requires_grad_()
        return whole_gradients(model)

    assert_as_plain(on_ranks, any_wrapper, habit)


@every_wrapper
def test_a_sum_counts_each_pass_once_though_weights_are_frozen_in_between(on_ranks, any_wrapper):
    def job():
        model = any_wrapper(Weights(a=0.0, b=0.0), reduction="sum")
        for trained, sync in [("a", True), ("b", False), ("a", True), ("b", True), ("a", True)]:
            for name, weight in model.module.named_parameters():
                weight.requires_grad_(name == trained)
            with nullcontext() if sync else model.no_sync():
                model(one_or_three).backward()
        return whole_gradients(model)

    assert on_ranks(2, job) == [{"a": 12, "b": 8}] * 2


def test_data_parallel_reduces_once_and_only_while_its_wrapper_is_needed(on_ranks):
    def job():
        module, seen = Weights(a=0.0), []
        first = mt.DataParallel(module)
        for make in (lambda: mt.DataParallel(module), lambda first=first: first, lambda: module):
            loss = make()(one_or_three)
            gc.collect()
            loss.backward()
            seen.append(module.a.grad.item())
            module.zero_grad()
        del first, make, loss
        return seen

    assert on_ranks(2, job) == [[2, 2, 2]] * 2


def test_a_model_whose_data_parallel_is_gone_is_plain_again(on_ranks):
    def job():
        module = Weights(a=0.0)
        step(mt.DataParallel(module))
        gc.collect()
        module(one_or_three).backward()
        return module.a.grad.item()

    assert on_ranks(2, job) == [1, 3]


@pytest.mark.parametrize("when", ["at once", "after a forward", "after a step"])
def test_a_deep_copy_of_data_parallel_clips_and_steps_by_itself(on_ranks, when):
    def loss(m):
        return m.a @ m.blocks[0](lambda block: block.w * block.w)

    def train(model):
        model(loss).backward()
        mt.clip_grad_norm_(model.parameters(), 1)
        torch.optim.SGD(model.parameters(), lr=1).step()
        model.zero_grad()

    def habit(wrapper):
        model = wrapper(with_blocks(Weights(w=[1.0, 2.0]), a=[3.0, 4.0]))
        {"at once": id, "after a forward": lambda m: m(loss), "after a step": train}[when](model)
        twin = copy.deepcopy(model)
        train(twin), train(twin), train(model)
        return weights_of(model), weights_of(twin)

    assert_as_plain(on_ranks, mt.DataParallel, habit)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: torch.save(m, io.BytesIO())])
def test_a_sharded_model_cannot_be_copied_and_nor_can_a_unit(on_ranks, duplicate):
    def job():
        model = wrap(with_blocks(Weights(w=[1.0, 2.0]), a=[3.0, 4.0]), 3)
        for part in (model, model.module, model.module.blocks[0]):
            with pytest.raises(TypeError, match="full_state_dict"):
                duplicate(part)

    on_ranks(2, job)


def test_one_rank_may_evaluate_alone_while_its_weights_are_whole(on_ranks):
    def job():
        for stage in (0, 1, 2):
            model = wrap(Weights(a=[1.0, 2.0]), stage)
            with torch.no_grad():
                model(lambda m: m.a.sum())
                if dist.get_rank() == 0:
                    model.module.a.data.norm()
                    assert model(lambda m: m.a.sum()) == 3

    on_ranks(2, job)
