"""`Sharded` on small cases, in which sharding tends to go wrong without saying so."""

import gc
import math
import warnings
import weakref
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from by_hand import by_rank
from support import Awkward, Quirks, assert_same_bits
from torch import nn
from wrapping import (
    Weights,
    assert_as_plain,
    every_sharding,
    every_wrapper,
    weights_of,
    whole_gradients,
    wrap,
)

import minitrain as mt
from minitrain.parallel.sharded import assign_parameters

# Unused weights, accumulation, clipping, and mistakes.


@every_wrapper
def test_ranks_may_use_different_weights_of_a_unit(on_ranks, any_wrapper):
    def job():
        model = any_wrapper(Weights(a=1.0, b=1.0, unused=[1.0]))
        model(lambda m: 10 * m.b if dist.get_rank() else 1 * m.a).backward()
        return model.module.unused.grad, whole_gradients(model)

    assert on_ranks(2, job) == [(None, {"a": 0.5, "b": 5, "unused": [0]})] * 2


@pytest.mark.parametrize("no_sync", [False, True])
@every_wrapper
def test_micro_batches_add_up_even_if_the_last_leaves_a_unit_out(on_ranks, any_wrapper, no_sync):
    def job():
        module = Weights(a=[1.0, 1.0])
        module.blocks = nn.ModuleList([Weights(b=[1.0, 1.0])])
        model = any_wrapper(module)
        with model.no_sync() if no_sync else nullcontext():
            model(lambda m: m.a.sum() + m.blocks[0](lambda block: block.b.sum())).backward()
        model(lambda m: 10 * m.a.sum()).backward()
        return whole_gradients(model)

    assert on_ranks(2, job) == [{"a": [11, 11], "blocks.0.b": [1, 1]}] * 2


@every_wrapper
def test_an_accumulation_can_be_abandoned(on_ranks, any_wrapper):
    def job():
        model = any_wrapper(Weights(a=[1.0, 1.0]))
        with model.no_sync():
            model(lambda m: m.a.sum()).backward()
        model.zero_grad()
        model(lambda m: 10 * m.a.sum()).backward()
        return whole_gradients(model)

    assert on_ranks(2, job) == [{"a": [10, 10]}] * 2


@every_wrapper
def test_ranks_with_unequal_numbers_of_tokens_get_the_mean_over_tokens(on_ranks, any_wrapper):
    def job():
        model = any_wrapper(Weights(a=1.0), reduction="sum")
        token_losses = torch.tensor([[4.0], [0.0, 0.0, 0.0]][dist.get_rank()])
        (model(lambda m: m.a * token_losses).sum() / 4).backward()
        return whole_gradients(model)

    assert on_ranks(2, job) == [{"a": 1}] * 2


@every_sharding
def test_a_batch_norm_stays_in_fp32(on_ranks, shard):
    def job():
        module = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
        model, seen = shard(module, compute_dtype=torch.bfloat16), []
        for layer in module:
            layer.register_forward_pre_hook(lambda m, _: seen.append(m.weight.dtype))
        model(torch.randn(4, 2)).sum().backward()
        return [*seen, module[1].running_mean.dtype]

    assert on_ranks(2, job) == [[torch.bfloat16, torch.float32, torch.float32]] * 2


@every_sharding
def test_a_rank_with_no_elements_still_takes_part(on_ranks, shard):
    def job():
        model = shard(Weights(a=[1.0, 1.0]), reduction="sum")
        model(lambda m: m.a.sum() * 10 ** dist.get_rank()).backward()
        return model.module.a.numel(), whole_gradients(model)["a"]

    assert on_ranks(3, job) == [(1, [111, 111]), (1, [111, 111]), (0, [111, 111])]


@every_sharding
def test_clipping_uses_the_whole_norm_and_counts_unsharded_weights_once(on_ranks, shard):
    def job():
        model, extra = shard(Weights(a=[0.0, 0.0])), nn.Parameter(torch.zeros(()))
        (model(lambda m: m.a @ torch.tensor([3.0, 4.0])) + 12 * extra).backward()
        shards_only = mt.clip_grad_norm_(model.parameters(), math.inf)
        return shards_only.item(), mt.clip_grad_norm_([*model.parameters(), extra], 1).item()

    assert on_ranks(2, job) == [(5, 13)] * 2


@every_sharding
def test_an_overflow_in_one_shard_makes_every_rank_skip(on_ranks, shard):
    def job():
        model, scaler = shard(Weights(a=[1.0, 1.0])), mt.LossScaler(init_scale=8)
        scaler.scale(model(lambda m: m.a @ torch.tensor([1.0, math.inf]))).backward()
        stepped = scaler.step(torch.optim.SGD(model.parameters(), lr=1))
        scaler.update()
        return stepped, scaler.get_scale(), model.module.a.item()

    assert on_ranks(2, job) == [(False, 4, 1)] * 2


@every_wrapper
def test_an_optimizer_built_before_sharding_trains(on_ranks, any_wrapper):
    def job():
        module = Weights(a=[1.0, 2.0])
        optimizer = torch.optim.SGD(module.parameters(), lr=1)
        model = any_wrapper(module)
        model(lambda m: m.a.sum()).backward()
        optimizer.step()
        return weights_of(model)["a"].tolist()

    assert on_ranks(2, job) == [[0, 1]] * 2


@pytest.mark.parametrize(
    "result",
    [lambda m: m.a, lambda m: m.a[:2], lambda m: m.a.detach() * m.a, lambda m: (m.a * m.a)[:2]],
    ids=["a weight", "a view of one", "a new tensor", "a view of that"],
)
@every_sharding
def test_an_output_may_be_changed_in_place(on_ranks, shard, result):
    def job():
        model = shard(Weights(a=[1.0, 2.0, 3.0]))
        model(result).add_(1).square().sum().backward()
        return whole_gradients(model)

    plain = Weights(a=[1.0, 2.0, 3.0])
    (plain(result) + 1).square().sum().backward()
    assert on_ranks(2, job) == [whole_gradients(plain)] * 2


@every_wrapper
def test_two_forwards_then_two_backwards_with_an_evaluation_between(on_ranks, any_wrapper):
    def job(wrapped):
        module = Awkward(Quirks(frozen="blocks.1"))
        model = any_wrapper(module) if wrapped else module
        losses = [model(module.batch(index)) for index in range(2)]
        with torch.inference_mode():
            model(module.batch())
        for loss in losses:
            loss.backward()
        return whole_gradients(model)

    assert_same_bits(on_ranks(2, job, True), [job(False)] * 2)


@every_sharding
def test_a_step_between_forward_and_backward_is_an_error_as_in_plain_autograd(on_ranks, shard):
    def job():
        model = shard(Weights(a=[1.0, 2.0]))
        loss = model(lambda m: m.a @ m.a)
        nn.init.zeros_(model.module.a)
        with pytest.raises(RuntimeError, match="between forward and backward"):
            loss.backward()

    on_ranks(2, job)


@every_wrapper
def test_a_deleted_model_gives_its_memory_back(on_ranks, any_wrapper):
    def job():
        model = any_wrapper(Weights(a=[1.0], b=[2.0]))
        model(lambda m: m.a @ m.b).backward()
        shard = weakref.ref(model.module.a)
        del model
        gc.collect()
        return shard() is None

    assert on_ranks(1, job) == [True]


def test_mistakes_are_named(on_ranks):
    def job():
        module = Awkward(Quirks())
        for options, cause in [
            ({"units": [nn.Linear(1, 1)]}, "submodule"),
            ({"units": [module.blocks]}, "ModuleList"),
            ({"reduction": "max"}, "reduction"),
            ({"stage": 4}, "stage"),
            ({"compute_dtype": "bf16"}, "torch.bfloat16"),
        ]:
            with pytest.raises(ValueError, match=cause):
                mt.Sharded(module, **options)
        with pytest.raises(ValueError, match="no values"):
            mt.Sharded(nn.Linear(1, 1, device="meta"))
        with pytest.raises(TypeError, match="SimpleNamespace"):
            mt.Sharded(Weights(a=1.0))(lambda m: SimpleNamespace(loss=2 * m.a))
        state, model = module.state_dict(), mt.Sharded(module)
        with pytest.raises(ValueError, match="sharded already"):
            mt.Sharded(module)
        with pytest.raises(ValueError, match="gain"):
            model.load_full_state_dict(state | {"gain": torch.ones(2)})
        with pytest.raises(RuntimeError, match="second derivative"):
            model(module.batch()).backward(create_graph=True)

    on_ranks(1, job)
    with pytest.raises(RuntimeError, match="launch"):
        mt.Sharded(nn.Linear(1, 1))


# Which unit a parameter belongs to.


OWNED = "for each unit, the places of each parameter that it owns"


def owners(root, *units):
    """Return the assignment by name: for each unit, the places of each of its parameters."""
    names = {module: name or "root" for name, module in root.named_modules()}
    assignment = assign_parameters(root, {root.get_submodule(name) for name in units})
    for places in assignment.values():
        are_right = all(getattr(m, name) is p for p in places for m, name in places[p])
        assert are_right, "a parameter is listed with a place that does not hold it"
    return {
        names[unit]: sorted(sorted({f"{names[m]}.{n}" for m, n in its}) for its in places.values())
        for unit, places in assignment.items()
    }


def tree():
    root = Weights(w=0.0)
    root.a, root.b = Weights(w=0.0), Weights(w=0.0)
    root.a.inner = Weights(w=0.0)
    return root


@pytest.mark.parametrize(
    ("units", "expected"),
    [
        ([], {"root": [["a.inner.w"], ["a.w"], ["b.w"], ["root.w"]]}),
        (["a"], {"root": [["b.w"], ["root.w"]], "a": [["a.inner.w"], ["a.w"]]}),
        (
            ["a", "a.inner"],
            {"root": [["b.w"], ["root.w"]], "a": [["a.w"]], "a.inner": [["a.inner.w"]]},
        ),
    ],
    ids=["no units", "one unit", "nested units"],
)
def test_a_parameter_goes_to_the_nearest_unit_around_it(units, expected):
    assert owners(tree(), *units) == expected, OWNED


def test_units_and_their_parameters_come_in_the_order_of_the_model():
    root = nn.Sequential(*(nn.Linear(1, 1) for _ in range(20)))
    assignment = assign_parameters(root, set(root))
    position = {parameter: index for index, parameter in enumerate(root.parameters())}
    order = [position[parameter] for unit in assignment.values() for parameter in unit]
    assert order == list(range(40)), "the position in the model of each parameter, as returned"


def test_a_layer_may_have_no_bias():
    assert owners(nn.Linear(1, 1, bias=False)) == {"root": [["root.weight"]]}, OWNED


def test_a_weight_that_is_tied_inside_a_unit_stays_there_with_all_its_places():
    root = tree()
    root.a.inner.w = root.a.again = root.a.w
    assert owners(root, "a")["a"] == [["a.again", "a.inner.w", "a.w"]], (
        "the places of a's parameters"
    )


def test_a_weight_that_is_tied_across_units_goes_to_the_root_and_an_empty_unit_is_left_out():
    root = tree()
    root.b.w = root.a.w
    expected = {"root": [["a.w", "b.w"], ["root.w"]], "a": [["a.inner.w"]]}
    assert owners(root, "a", "b") == expected, OWNED


def test_a_tied_weight_keeps_its_place_in_the_order():
    root = nn.Sequential(*(nn.Linear(1, 1, bias=False) for _ in range(3)))
    root[2].weight = root[0].weight
    names = {parameter: name for name, parameter in root.named_parameters()}
    order = [names[parameter] for parameter in assign_parameters(root, {root[2]})[root]]
    assert order == ["0.weight", "1.weight"], "the root's parameters, as returned"


def test_a_layer_that_two_units_share_goes_to_the_root():
    root = tree()
    root.b.inner = root.a.inner
    assert owners(root, "a", "b")["root"] == [["a.inner.w"], ["root.w"]], "the root's parameters"


def test_a_second_call_sees_the_model_as_it_is_then():
    root = tree()
    owners(root, "a", "b")
    root.b.w = root.w
    what = "the root's parameters, once a weight is tied and a is no longer a unit"
    assert owners(root, "b")["root"] == [["a.inner.w"], ["a.w"], ["b.w", "root.w"]], what


# A shard is not taken for a whole weight, and a write reaches the copy that counts.


@every_sharding
def test_state_dict_warns_once_and_full_state_dict_does_not(on_ranks, shard):
    def job():
        module = Weights(a=[1.0, 2.0])
        module.blocks = nn.ModuleList([nn.Linear(2, 2)])
        model = shard(module)
        for part in (model, module, module.blocks[0]):
            with pytest.warns(UserWarning, match="full_state_dict") as caught:
                part.state_dict()
            assert len(caught) == 1
        with warnings.catch_warnings(action="error"):
            model.load_full_state_dict(model.full_state_dict())

    on_ranks(2, job)


def load(module):
    module.load_state_dict({"a": torch.tensor([5.0, 6.0])})


WRITES = {
    "in place": lambda m: m.a.detach().clamp_(max=1.5),
    "through .data": lambda m: m.a.data.clamp_(max=1.5),
    "to .data": lambda m: setattr(m.a, "data", m.a.data.clamp(max=1.5)),
    "a cast there and back": lambda m: m.bfloat16().float(),
    "load_state_dict": load,
    "a cast that changes nothing": lambda m: m.float(),
}


@every_sharding
@pytest.mark.parametrize("write", WRITES)
def test_a_write_between_two_evaluations_is_seen(on_ranks, shard, write):
    @torch.no_grad()
    def habit(wrapper):
        module = Weights(a=[1.001, 2.001])
        model = wrapper(module)
        model(lambda m: 1 * m.a)
        WRITES[write](module)
        return model(lambda m: 1 * m.a)

    assert_as_plain(on_ranks, shard, habit)


@every_sharding
@pytest.mark.parametrize("write", ["in place", "through .data", "to .data"])
def test_a_write_inside_forward_is_refused(on_ranks, shard, write):
    def job():
        model = shard(Weights(a=[1.0, 2.0]), compute_dtype=torch.bfloat16)
        with pytest.raises(RuntimeError, match=r"root unit was written to.*between two steps"):
            model(WRITES[write])
        return model(lambda m: 1 * m.a).tolist(), weights_of(model)["a"].tolist()

    assert on_ranks(2, job) == [([1, 2], [1, 2])] * 2


def test_other_weights_for_one_call_are_refused_and_not_ignored(on_ranks):
    def job():
        model = mt.Sharded(nn.Linear(1, 1))
        with pytest.raises(RuntimeError, match="bias of a Linear in the root unit was replaced"):
            torch.func.functional_call(model, {"module.bias": torch.ones(1)}, torch.ones(1))

    on_ranks(2, job)


@every_wrapper
def test_an_embedding_that_renormalises_its_rows_is_refused(on_ranks, any_wrapper):
    def job():
        with pytest.raises(ValueError, match="max_norm"):
            any_wrapper(nn.Embedding(2, 2, max_norm=1))

    on_ranks(2, job)


# Parameters of any type and layout, inputs that are cast, and values that come from `init`.


@every_sharding
def test_a_half_model_gets_masters_in_fp32(on_ranks, shard):
    def job():
        module = Weights(a=[1.0, 1.0]).bfloat16()
        model = shard(module, compute_dtype=torch.bfloat16)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
        for _ in range(20):
            model(lambda m: m.a.sum()).backward()
            optimizer.step()
            optimizer.zero_grad()
        return weights_of(model)["a"].tolist()

    # Each of the 20 steps rounds by at most half a unit in the last place.
    assert on_ranks(2, job) == [pytest.approx([0.98, 0.98], abs=20 * 2**-25)] * 2


@every_sharding
def test_a_half_weight_that_got_no_master_cannot_be_unfrozen(on_ranks, shard):
    def job():
        module = Weights(a=[1.0, 1.0]).bfloat16().requires_grad_(False)
        model = shard(module, compute_dtype=torch.bfloat16).requires_grad_()
        with pytest.raises(RuntimeError, match="no master in fp32: unfreeze it first"):
            model(lambda m: m.a.sum())

    on_ranks(2, job)


class Adapted(nn.Module):
    """A frozen bf16 layer, integer codes, and an fp32 adapter."""

    def __init__(self):
        super().__init__()
        self.base = nn.Linear(3, 3).bfloat16().requires_grad_(False)
        self.codes = nn.Parameter(torch.tensor([1001, 2, 3]), requires_grad=False)
        self.adapter = nn.Linear(3, 3)

    def forward(self, x):
        return self.base(x.bfloat16()).to(x.dtype) + self.adapter(x) * (self.codes % 2)


def train(model, x, **options):
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], **options)
    for _ in range(3):
        model(x).square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    return weights_of(model)


@every_wrapper
def test_a_unit_may_mix_types(on_ranks, any_wrapper):
    def habit(wrapper):
        module = nn.Sequential(Adapted(), Adapted(), Adapted())
        module.__dict__["blocks"] = list(module)
        return train(wrapper(module), torch.randn(2, 3))

    assert_as_plain(on_ranks, any_wrapper, habit)


def test_a_compute_type_leaves_integers_and_frozen_half_weights_as_they_are(on_ranks):
    def job():
        model = mt.Sharded(Adapted(), compute_dtype=torch.bfloat16)
        state = train(model, torch.randn(2, 3))
        return state["codes"].tolist(), state["base.weight"].dtype, state["adapter.weight"].dtype

    assert on_ranks(2, job) == [([1001, 2, 3], torch.bfloat16, torch.float32)] * 2


@every_wrapper
@pytest.mark.parametrize("fused", [False, True])
def test_parameters_keep_their_strides(on_ranks, any_wrapper, fused):
    def habit(wrapper):
        # Whole vectors of 16 on each rank, since the fused kernel rounds a remainder otherwise.
        convolutions = [nn.Conv2d(4, 4, 2, bias=False) for _ in range(2)]
        module = nn.Sequential(*convolutions).to(memory_format=torch.channels_last)
        strides = []
        module[0].register_forward_hook(lambda m, *_: strides.append(m.weight.stride()))
        state = {name: torch.randn(4, 4, 2, 2) for name in module.state_dict()}
        model = wrapper(module)
        module.load_state_dict(state)
        return train(model, torch.randn(2, 4, 4, 4), fused=fused), strides

    assert_as_plain(on_ranks, any_wrapper, habit)


def test_inputs_can_be_left_as_they_are(on_ranks):
    def job(cast_inputs):
        module = Weights(a=1.0)
        module.forward = lambda x: torch.exp(-100 - x)
        model = wrap(module, 3, compute_dtype=torch.bfloat16, cast_inputs=cast_inputs)
        return round(model(torch.tensor(-100.2)).item(), 4)

    assert on_ranks(1, job, True) + on_ranks(1, job, False) == [1, 1.2214]


def test_forward_may_change_a_container_only_if_it_had_nothing_to_cast(on_ranks):
    def job():
        module, log = Weights(a=1.0), []
        module.forward = lambda log, cache: log.append(cache["keys"][0].dtype)
        model = wrap(module, 3, compute_dtype=torch.bfloat16)
        model(log, cache={"keys": [torch.ones(1)]})
        with pytest.raises(RuntimeError, match=r"changed a list among its inputs.*cast_inputs"):
            model([torch.ones(1)], cache={"keys": [torch.ones(1)]})
        return log

    assert on_ranks(1, job) == [[torch.bfloat16]]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64, torch.bool], ids=str)
def test_a_buffer_that_init_leaves_out_is_named(on_ranks, dtype):
    def job():
        def build():
            module = nn.Linear(2, 2, device="meta")
            module.register_buffer("table", torch.empty(3, dtype=dtype, device="meta"))
            return module

        with pytest.raises(ValueError, match="init gave table no values"):
            mt.Sharded(build(), init=lambda name, x: name == "table" or x.zero_())
        model = mt.Sharded(build(), init=lambda _, x: x.data.fill_(by_rank(1, 0)))
        return model.module.table.tolist()

    assert on_ranks(2, job) == [[1, 1, 1]] * 2
