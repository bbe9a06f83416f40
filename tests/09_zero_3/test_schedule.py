"""ZeRO-3 on two ranks learns what one process learns, with one unit gathered at a time."""

from copy import deepcopy
from functools import partial

import pytest
import torch
from by_hand import (
    QUIRKS,
    descend,
    descended_alone,
    every_model,
    quirks_of,
    shard_gradients,
    wide_stack,
)
from from_scratch import assert_from_scratch
from references import stock_checkpoint
from support import Awkward, Quirks, assert_same_in_float64
from torch import nn
from wrapping import LOOKS, Gathered, Weights, weights_of, wrap

import minitrain as mt

sharded = partial(wrap, stage=3, tuning=None)
LAYER = 64 * 64 * 4  # the bytes of a layer of `wide_stack`
LEARNED = "the weights after two steps, and those of one process with both ranks' batches"
GRADIENTS = "the gradient of each of this rank's shards"
REUSED = "a block that is called twice"


def plain_stack():
    """Three blocks and a root, in which every weight is trained, and used once."""
    module = Awkward(Quirks(seed=torch.initial_seed())).double()
    for block in module.blocks:
        del block.unused
    return module


def assert_learns_as_one_process(on_ranks, model, stage=3):
    quirks = quirks_of(model)

    def job():
        return weights_of(descend(sharded(Awkward(quirks).double(), stage=stage), 2, no_sync=True))

    alone = descended_alone(quirks, 4, divisor=2)
    assert_same_in_float64(on_ranks(2, job), [alone] * 2, what=LEARNED)


def assert_one_block_at_a_time(on_ranks, module, passes):
    def job():
        gathered, model, looks = Gathered(module), sharded(module), []
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for step in range(passes):
            looks.append(gathered.during_a_step(model, module.batch(step)).copy())
            if step % 3:  # or else the next backward adds to this one's gradients
                optimizer.step()
                optimizer.zero_grad()
            if step % 5 == 4:
                with torch.no_grad():
                    model(module.batch())
        return looks

    for step, looks in enumerate(zip(*on_ranks(2, job), strict=True), start=1):
        expected = [[0], [1], [2], [], [2], [1], [0], []]
        assert list(looks) == [expected] * 2, f"the blocks gathered in pass {step}, {LOOKS}"


def assert_steps_as_plain(on_ranks, passes):
    """Twice over, run `passes(model, x)` and step. The mean of two equal terms is exact."""
    module = plain_stack()

    def job(wrapper):
        model = wrapper(deepcopy(module))
        for step in range(2):
            passes(model, module.batch(step))
            torch.optim.SGD(model.parameters(), lr=0.01).step()
            model.zero_grad()
        return weights_of(model)

    what = "the weights after two steps, and those of the plain model"
    assert_same_in_float64(on_ranks(2, job, sharded), [job(lambda m: m)] * 2, what=what)


def test_forward_gives_the_plain_models_loss_and_sees_a_change_to_the_shards(on_ranks):
    module = plain_stack()

    @torch.no_grad()
    def job(wrapper):
        model, losses = wrapper(module), []
        for step in range(2):
            losses.append(model(module.batch(step)).item())
            for parameter in model.parameters():
                parameter.mul_(2)
        return losses

    what = "the loss before and after doubling the weights, and the plain model's"
    assert_same_in_float64(on_ranks(2, job, sharded), [job(lambda m: m)] * 2, what=what)


def test_forward_gathers_one_block_at_a_time_and_leaves_the_modules_their_shards(on_ranks):
    @torch.no_grad()
    def job():
        module = plain_stack()
        gathered, model = Gathered(module), sharded(module)
        shards = list(map(id, model.parameters()))
        model(module.batch())
        gathered.look()
        return gathered.seen, list(map(id, model.parameters())) == shards

    for looks, have_their_shards in on_ranks(2, job):
        assert looks == [[0], [1], [2], []], "the blocks gathered as each computes, and afterwards"
        assert have_their_shards, "after forward, a module holds something other than its shard"


def test_it_is_built_from_scratch(on_ranks):
    @torch.no_grad()
    def work():
        sharded(Weights(a=[1.0, 2.0]))(lambda m: m.a @ m.a)

    on_ranks(2, assert_from_scratch, work)


def test_the_gradient_of_a_times_a_at_1_and_2(on_ranks):
    def job():
        model = sharded(Weights(a=[1.0, 2.0]))
        loss = model(lambda m: m.a @ m.a)
        loss.backward()
        return loss.item(), shard_gradients(model.parameters())

    assert on_ranks(2, job) == [(5, [[2]]), (5, [[4]])], "the loss, and the shard's gradient"


def test_a_plain_stack_learns_what_one_process_would(on_ranks):
    module = plain_stack()
    ours = on_ranks(2, lambda: weights_of(descend(sharded(module), 2)))
    assert_same_in_float64(ours, [weights_of(descend(module, 4, divisor=2))] * 2, what=LEARNED)


def test_backward_is_built_from_scratch_too(on_ranks):
    def work():
        sharded(Weights(a=[1.0, 2.0]))(lambda m: m.a @ m.a).backward()

    on_ranks(2, assert_from_scratch, work)


def test_the_blocks_that_are_gathered_as_each_computes_and_after_each_pass(on_ranks):
    assert_one_block_at_a_time(on_ranks, plain_stack(), passes=40)


def test_16_layers_take_three_transfers_each_and_their_whole_gradients_do_not_pile_up(on_ranks):
    def job():
        module = wide_stack()
        model = mt.Sharded(module, module, tuning=None)
        with mt.measure_memory(model) as memory, mt.measure_traffic() as traffic:
            for _ in range(4):
                model(torch.ones(64)).sum().backward()
                model.zero_grad()
        return memory.peak / LAYER, traffic.sent / (4 * 16 * LAYER / 2)

    for layers_worth_of_memory, transfers_a_layer in on_ranks(2, job):
        assert layers_worth_of_memory < 8 + 6, "the peak, in layers: 8 are the shards' gradients"
        assert transfers_a_layer < 3.2, "the transfers for each layer, with their labels"


def test_a_weight_that_is_unused_or_frozen_gets_no_gradient(on_ranks):
    def job():
        module = Weights(a=1.0, unused=1.0, frozen=1.0)
        module.frozen.requires_grad_(False)
        sharded(module)(lambda m: m.a * m.frozen).backward()
        return [p.grad is not None for p in module.parameters()]

    what = "whether a used, an unused and a frozen weight have a gradient"
    assert on_ranks(2, job) == [[True, False, False]] * 2, what


@pytest.mark.parametrize("model", [model for model in QUIRKS if model != REUSED])
def test_the_weights_after_two_steps_of_two_micro_batches(on_ranks, model):
    assert_learns_as_one_process(on_ranks, model)


def test_an_unused_weight_does_not_keep_its_block_gathered(on_ranks):
    assert_one_block_at_a_time(on_ranks, Awkward(Quirks()), passes=2)


def test_backward_may_need_a_frozen_weight_after_the_last_trainable_one(on_ranks):
    def job():
        module, x = Weights(frozen=[3.0, 4.0], a=[1.0, 2.0]), torch.ones(2, requires_grad=True)
        module.frozen.requires_grad_(False)
        sharded(module)(lambda m: x * m.frozen * m.a).sum().backward()
        return x.grad.tolist()

    assert on_ranks(2, job) == [[3, 8]] * 2, "the gradient of the input"


def test_nothing_stays_gathered_and_the_modules_hold_their_shards(on_ranks):
    def job():
        module, seen = Awkward(Quirks(frozen="blocks.0")), []
        gathered, model = Gathered(module), sharded(module)
        shards = list(map(id, model.parameters()))
        for trains in (False, True, True):
            with torch.set_grad_enabled(trains):
                loss = model(module.batch().requires_grad_())
            if trains:
                loss.backward()
            gathered.look()
            seen.append((gathered.seen[-1], list(map(id, model.parameters())) == shards))
        return seen

    what = (
        "the blocks still gathered, and whether the modules hold their shards: after an "
        "evaluation, and after each of two backward passes through a frozen block"
    )
    assert on_ranks(2, job) == [[([], True)] * 3] * 2, what


def test_a_weight_may_be_frozen_and_thawed_between_steps(on_ranks):
    def job():
        module, seen = Weights(a=1.0, b=1.0), []
        model = sharded(module)
        for trains in (False, True, False):
            module.b.requires_grad_(trains)
            model(lambda m: m.a * m.b).backward()
            seen.append(module.b.grad is not None)
            model.zero_grad()
        return seen

    assert on_ranks(2, job) == [[False, True, False]] * 2, "whether it got a gradient at each step"


def test_a_unit_stays_gathered_while_one_inside_it_computes(on_ranks):
    def job():
        root, looks = Weights(), []
        root.outer = outer = Weights(a=[1.0, 2.0])
        outer.inner = Weights(b=[3.0, 4.0])
        model = mt.Sharded(root, [outer, outer.inner], tuning=None)

        def around(outer):
            square, storage = outer.a * outer.a, outer.a.untyped_storage()

            def inside(inner):
                product = inner.b * square
                looks.append(storage.nbytes() > 0)
                product.register_hook(lambda _: looks.append(storage.nbytes() > 0))
                return product + 0

            return 2 * outer.inner(inside)

        for _ in range(2):
            model(lambda _: outer(around)).sum().backward()
        return shard_gradients(model.parameters()), looks

    gradients, looks = zip(*on_ranks(2, job), strict=True)
    assert gradients == ([[24], [4]], [[64], [16]]), "each rank's gradients after two passes"
    what = "whether rank 0's outer unit is gathered in the inner one's forward and backward, twice"
    assert looks[0] == [True] * 4, what


def test_a_block_may_be_called_twice(on_ranks):
    assert_learns_as_one_process(on_ranks, REUSED)


def test_two_forwards_then_two_backwards(on_ranks):
    def job():
        model = sharded(Weights(a=[1.0, 2.0]))
        for loss in [model(lambda m: m.a @ m.a), model(lambda m: 10 * m.a @ m.a)]:
            loss.backward()
        return shard_gradients(model.parameters())

    assert on_ranks(2, job) == [[[22]], [[44]]], GRADIENTS


def two_forwards_in_one_loss(model, x):
    (model(x) + model(2 * x)).backward()


def the_later_forwards_backward_first(model, x):
    for loss in reversed([model(x), model(2 * x)]):
        loss.backward()


def a_forward_that_gets_no_backward(model, x):
    model(x)
    model(2 * x).backward()


def an_evaluation_before_backward(model, x):
    loss = model(x)
    with torch.no_grad():
        model(2 * x)
    loss.backward()


HABITS = {
    habit.__name__.replace("_", " "): habit
    for habit in (
        two_forwards_in_one_loss,
        the_later_forwards_backward_first,
        a_forward_that_gets_no_backward,
        an_evaluation_before_backward,
    )
}


@pytest.mark.parametrize("habit", HABITS)
def test_a_step_may_have_any_of_these(on_ranks, habit):
    assert_steps_as_plain(on_ranks, HABITS[habit])


def test_two_models_may_share_a_backward(on_ranks):
    def job():
        first, second = sharded(Weights(a=[1.0, 2.0])), sharded(Weights(a=[3.0, 4.0]))
        (first(lambda m: m.a * m.a) @ second(lambda m: m.a * m.a)).backward()
        return shard_gradients([*first.parameters(), *second.parameters()])

    assert on_ranks(2, job) == [[[18], [6]], [[64], [32]]], GRADIENTS


RESULTS = {
    "a tuple": (lambda m: (m.a * m.a, "a label"), lambda y: y[0]),
    "two tensors in a dict": (lambda m: {0: m.a * m.a, 1: m.a.sin()}, lambda y: y[0] * y[1]),
    "two, and the first is used": (lambda m: (m.a * m.a, m.a.sin()), lambda y: y[0]),
    "two, and the last is used": (lambda m: (m.a.sin(), m.a * m.a), lambda y: y[1]),
    "a view in a dict in a tuple": (lambda m: (m.a.sin(), {0: m.a[:1]}), lambda y: 3 * y[1][0]),
    "a view of a weight": (lambda m: m.a[:1], lambda y: 3 * y),
    "a view that the caller changes": (lambda m: (m.a * m.a)[:1], lambda y: y.mul_(3)),
}


@pytest.mark.parametrize("result", RESULTS)
def test_a_unit_may_return_any_of_these(on_ranks, result):
    inside, outside = RESULTS[result]

    def gradient(wrapper):
        model = wrapper(Weights(a=[1.0, 2.0]).double())
        outside(model(inside)).sum().backward()
        return next(model.parameters()).grad

    ours = torch.cat(on_ranks(2, gradient, sharded))
    what = "the two shards' gradients, and the plain model's gradient"
    assert_same_in_float64(ours, gradient(lambda m: m), what=what)


def test_backward_gathers_whichever_result_it_comes_through(on_ranks):
    def job():
        sizes, x = [], torch.ones(2, requires_grad=True)

        def two_results(module):
            storage, first, product = module.a.untyped_storage(), x + 1, x * module.a
            product.register_hook(lambda _: sizes.append(storage.nbytes()))
            return first, product + 1

        sharded(Weights(a=[2.0, 3.0]))(two_results)[1].sum().backward()
        return sizes[0] > 0

    assert all(on_ranks(2, job)), "the unit was not gathered when its second result's backward ran"


def test_a_view_of_a_weight_may_be_returned_under_no_grad(on_ranks):
    @torch.no_grad()
    def job():
        return (3 * sharded(Weights(a=[1.0, 2.0]))(lambda m: m.a[1:])).tolist()

    assert on_ranks(2, job) == [[6]] * 2, "three times the view, after the unit has returned it"


@pytest.mark.parametrize("where", ["inside each unit", "around each unit"])
def test_a_block_may_be_recomputed(on_ranks, where):
    quirks = quirks_of("five wide")

    def job():
        module = Awkward(quirks).double()
        if where == "around each unit":
            module.call = stock_checkpoint
        for block in module.blocks if where == "inside each unit" else ():
            block.forward = partial(stock_checkpoint, block.forward)
        return weights_of(descend(sharded(module)))

    alone = descended_alone(quirks, 2, divisor=2)
    assert_same_in_float64(on_ranks(2, job), [alone] * 2, what=LEARNED)


def test_an_evaluation_may_come_between_a_recomputed_forward_and_its_backward(on_ranks):
    def job():
        model, x = sharded(Weights(a=[2.0, 3.0])), torch.ones(2, requires_grad=True)
        y = model(lambda m: stock_checkpoint(lambda x: x * m.a * m.a, x))
        with torch.no_grad():
            model(lambda m: m.a.sum())
        y.sum().backward()
        return shard_gradients(model.parameters())

    assert on_ranks(2, job) == [[[4]], [[6]]], GRADIENTS


def test_recomputing_all_the_blocks_at_once_does_not_gather_them_all(on_ranks):
    def job():
        module = nn.Module()
        module.blocks = wide_stack(layers=6)
        module.forward = partial(stock_checkpoint, module.blocks)
        gathered, model = Gathered(module), sharded(module)
        for block in module.blocks:
            block.register_forward_pre_hook(gathered.look)
        model(torch.ones(64)).sum().backward()
        return max(map(len, gathered.seen))

    # The one that backward is in, and the one that is being recomputed.
    assert max(on_ranks(2, job)) <= 2, "the most blocks that were gathered at once"


@pytest.mark.parametrize("stage", [2, 1])
@every_model
def test_the_same_timetable_serves_stages_1_and_2(on_ranks, model, stage):
    assert_learns_as_one_process(on_ranks, model, stage)


def test_stage_1_reduces_a_unit_that_the_last_micro_batch_leaves_out(on_ranks):
    def job():
        module, seen = Weights(a=[1.0, 1.0]), []
        module.blocks = nn.ModuleList([Weights(b=[1.0, 1.0])])
        model = sharded(module, stage=1)
        for _ in range(2):
            with model.no_sync():
                model(lambda m: m.a.sum() + m.blocks[0](lambda block: block.b.sum())).backward()
            model(lambda m: 10 * m.a.sum()).backward()
            seen.append(shard_gradients(model.parameters()))
            model.zero_grad()
        return seen

    assert on_ranks(2, job) == [[[[11], [1]]] * 2] * 2, f"{GRADIENTS}, in each of two steps"
