"""Hooks on gradients, `inputs=` and `zero_grad` mean for a shard what they mean for a weight."""

from functools import partial

import pytest
import torch
from by_hand import by_rank
from wrapping import (
    Weights,
    assert_as_plain,
    every_sharding,
    every_wrapper,
    weights_of,
    whole_gradients,
    with_blocks,
    wrap,
)

import minitrain as mt


def two_units():
    return with_blocks(Weights(w=[1.0, 2.0], unused=[1.0]), a=[3.0, 4.0])


def loss(m):
    return m.a @ m.blocks[0](lambda block: block.w * block.w)


HOOKS = {
    "zero": lambda g: g * 0,
    "a mask of the whole shape": lambda g: g * torch.tensor([0.0, 1.0]),
    "a clamp": lambda g: g.clamp(max=7),
    "a look": lambda g: None,
}


@every_wrapper
@pytest.mark.parametrize("hook", HOOKS)
@pytest.mark.parametrize("early", [True, False], ids=["before wrapping", "after"])
def test_a_tensor_hook_sees_the_whole_gradient_until_removed(on_ranks, any_wrapper, hook, early):
    def habit(wrapper):
        module, seen = two_units(), []
        model = None if early else wrapper(module)
        handle = module.blocks[0].w.register_hook(lambda g: seen.append(g + 0) or HOOKS[hook](g))
        module.blocks[0].unused.register_hook(seen.append)
        model = model or wrapper(module)
        model(loss).backward()
        (model(loss) + model(loss)).backward()
        handle.remove()
        model(loss).backward()
        return seen, whole_gradients(model)

    assert_as_plain(on_ranks, any_wrapper, habit)


@every_sharding
@pytest.mark.parametrize("forwards", [1, 2])
def test_a_post_accumulate_hook_may_step_each_weight_once(on_ranks, shard, forwards):
    def habit(wrapper):
        module, calls = two_units(), []

        def step(index, weight):
            calls.append(index)
            torch.optim.SGD([weight], lr=1 / 64).step()
            weight.grad = None

        for index, weight in enumerate(module.parameters()):
            weight.register_post_accumulate_grad_hook(partial(step, index))
        model = wrapper(module)
        for _ in range(3):
            sum(model(loss) for _ in range(forwards)).backward()
        return sorted(calls), weights_of(model)

    assert_as_plain(on_ranks, shard, habit)


@every_sharding
def test_a_post_accumulate_hook_sees_the_mean_even_under_no_sync(on_ranks, shard):
    def job():
        model, seen = shard(Weights(a=[0.0, 0.0], b=[0.0, 0.0])), []
        model.module.a.register_post_accumulate_grad_hook(lambda a: seen.append(a.grad.tolist()))
        with model.no_sync():
            model(lambda m: by_rank(1, 3) * m.a.sum()).backward()
        model(lambda m: by_rank(m.b, 8 * m.a).sum()).backward()
        return seen

    assert on_ranks(2, job) == [[[2, 2], [6, 6]], [[], []]]


def test_data_parallel_refuses_a_step_before_the_reduction(on_ranks):
    def job():
        model = mt.DataParallel(Weights(a=0.0))
        optimizer = torch.optim.SGD(model.parameters(), lr=1)
        model.module.a.register_post_accumulate_grad_hook(lambda _: optimizer.step())
        with pytest.raises(RuntimeError, match="before it is reduced"):
            model(lambda m: 1 * m.a).backward()
        return model.module.a.item()

    assert mt.launch(job, nproc=2) == [0, 0]  # on ranks of its own, since it cuts a transfer short


@every_wrapper
@pytest.mark.parametrize("chosen", ["a", "blocks.0.w", "blocks.0.unused", "the input"])
def test_backward_gives_gradients_only_to_its_inputs(on_ranks, any_wrapper, chosen):
    def habit(wrapper):
        module, x = two_units(), torch.ones((), requires_grad=True)
        model = wrapper(module)
        inputs = [x if chosen == "the input" else module.get_parameter(chosen)]
        model(lambda m: x * loss(m)).backward(inputs=inputs)
        return x.grad, [p.grad is None for p in module.parameters()], whole_gradients(model)

    assert_as_plain(on_ranks, any_wrapper, habit)


@every_sharding
def test_autograd_grad_of_a_shard_is_refused_and_leaves_no_gradient(on_ranks, shard):
    def job():
        model = shard(Weights(a=[1.0, 2.0]))
        with pytest.raises(RuntimeError, match=r"backward\(inputs="):
            torch.autograd.grad(model(lambda m: m.a @ m.a), model.module.a, allow_unused=True)
        return model.module.a.grad

    assert on_ranks(2, job) == [None] * 2


ZEROINGS = {
    "the optimizer's": lambda model: mt.AdamW(model.parameters()).zero_grad(),
    "the module's": lambda model: model.module.zero_grad(),
    "by hand": lambda model: setattr(model.module.a, "grad", None),
}


@every_wrapper
@pytest.mark.parametrize("zeroing", ZEROINGS)
def test_any_zero_grad_abandons_an_accumulation(on_ranks, any_wrapper, zeroing):
    def job():
        model = any_wrapper(Weights(a=[1.0, 1.0]))
        model(lambda m: 100 * m.a.sum()).backward()
        with model.no_sync():
            model(lambda m: m.a.sum()).backward()
        last = model(lambda m: 10 * m.a.sum())
        ZEROINGS[zeroing](model)
        last.backward()
        return whole_gradients(model)

    assert on_ranks(2, job) == [{"a": [10, 10]}] * 2


@pytest.mark.parametrize("stage", range(4))
def test_zeroing_in_place_abandons_it_too_or_at_stage_1_is_refused(on_ranks, stage):
    def job():
        model = wrap(Weights(a=[1.0, 1.0]), stage)
        with model.no_sync():
            model(lambda m: m.a.sum()).backward()
        if stage == 1:
            with pytest.raises(AttributeError, match="set_to_none"):
                model.zero_grad(set_to_none=False)
        model.zero_grad(set_to_none=stage == 1)
        model(lambda m: 10 * m.a.sum()).backward()
        return whole_gradients(model)

    assert on_ranks(2, job) == [{"a": [10, 10]}] * 2


@every_wrapper
def test_a_penalty_on_the_parameters_adds_up_under_no_sync(on_ranks, any_wrapper):
    def job():
        model = any_wrapper(Weights(a=[1.0, 2.0]))

        def backward():
            (model(lambda m: m.a.sum()) + model.module.a.square().sum()).backward()

        with model.no_sync():
            backward(), backward()
        backward()
        return whole_gradients(model)

    assert on_ranks(2, job) == [{"a": [9, 15]}] * 2


def test_stage_1_refuses_a_step_while_it_keeps_gradients_to_itself(on_ranks):
    def job():
        model = wrap(Weights(a=[1.0, 2.0]), 1)
        optimizer = mt.AdamW(model.parameters())
        with model.no_sync():
            model(lambda m: m.a.sum()).backward()
        with pytest.raises(RuntimeError, match="last backward outside"):
            optimizer.step()
        optimizer.zero_grad()
        optimizer.step()

    on_ranks(2, job)


@every_wrapper
def test_a_sparse_gradient_is_reduced(on_ranks, any_wrapper):
    def habit(wrapper):
        model = wrapper(torch.nn.Embedding(3, 2, sparse=True))
        model(torch.tensor([0, 2, 2])).sum().backward()
        return whole_gradients(model)

    assert_as_plain(on_ranks, any_wrapper, habit)
