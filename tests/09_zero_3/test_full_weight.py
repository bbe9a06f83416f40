"""However a tensor leaves a unit, nothing reads a weight that has been freed."""

import copy
import gc
from collections import OrderedDict, defaultdict
from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import torch
from support import Awkward, Quirks, assert_same_bits
from torch import nn
from wrapping import (
    Weights,
    assert_as_plain,
    every_sharding,
    trained,
    whole_gradients,
    with_blocks,
    wrap,
)

import minitrain as mt

# Results, side doors, and compiled code.


class Fussy(dict):
    """Its constructor and its attributes defeat `copy.copy`."""

    __getattr__ = dict.__getitem__

    def __init__(self, y, _required):
        super().__init__(y=y)


class KeysAsAttributes(dict):
    def __init__(self, y):
        super().__init__(y=y)
        self.__dict__ = self


@dataclass(slots=True)
class Slotted:
    y: torch.Tensor


def subclass(base):
    return type("Subclass", (base,), {})


CONTAINERS = {
    "dict": (lambda y: subclass(dict)(y=y), lambda c: c["y"]),
    "OrderedDict": (lambda y: subclass(OrderedDict)(y=y), lambda c: c.popitem(last=False)[1]),
    "defaultdict": (lambda y: subclass(defaultdict)(int, y=y), lambda c: c["y"] + c["missing"]),
    "fussy dict": (lambda y: Fussy(y, None), lambda c: c.y),
    "keys as attributes": (KeysAsAttributes, lambda c: c.y),
    "list": (lambda y: subclass(list)([y]), lambda c: c[0]),
    "tuple": (lambda y: subclass(tuple)([y, y.shape]), lambda c: c[0]),
    "object beside a tensor": (lambda y: (torch.ones(1), SimpleNamespace(y=y)), lambda c: c[1].y),
    "slots beside a tensor": (lambda y: (torch.ones(1), Slotted(y)), lambda c: c[1].y),
    "closure beside a tensor": (lambda y: (torch.ones(1), lambda: y), lambda c: c[1]()),
}


def square():
    return Weights(w=[[1.0, 2.0], [3.0, 4.0]])


@pytest.mark.parametrize("tuning", [None, mt.Tuning()], ids=["plain", "tuned"])
@pytest.mark.parametrize("container", CONTAINERS)
def test_a_result_may_come_in_any_container(on_ranks, container, tuning):
    pack, unpack = CONTAINERS[container]

    def habit(wrapper):
        model = wrapper(with_blocks(square(), square(), x=[1.0, -2.0]))

        def forward(m):
            y = m.x
            for block in m.blocks:
                y = unpack(block(lambda b, y=y: pack(y @ b.w)))
            return y.sum()

        model(forward).backward()
        return whole_gradients(model)

    assert_as_plain(on_ranks, lambda module: wrap(module, 3, tuning=tuning), habit)


class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, w):
        ctx.row = w[0]  # on the context, where autograd knows nothing of it
        return x * w[0]

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.row, None


USES = {
    "a product": lambda x, w: x * w,
    "a matmul": lambda x, w: x @ w.T,
    "a view that is changed in place": lambda x, w: nn.functional.linear(x[None, None], w).relu_(),
    "a custom function": Scale.apply,
    "a recomputation": lambda x, w: mt.recompute(lambda x: (x @ w).sin(), x),
}


@every_sharding
@pytest.mark.parametrize("use", USES)
def test_the_loss_may_use_only_what_left_a_unit_by_a_side_door(on_ranks, shard, use):
    def habit(wrapper):
        model, door = wrapper(with_blocks(square(), square(), x=[1.0, 2.0])), []

        def forward(m):
            for block in m.blocks:
                block(lambda b: door.append(USES[use](m.x, b.w)))

        for _ in range(2):  # the second pass prefetches
            model(forward)
            (door.pop() + door.pop()).sum().backward()
        return whole_gradients(model)

    assert_as_plain(on_ranks, shard, habit)


@every_sharding
def test_the_loss_may_use_only_what_a_forward_hook_saw(on_ranks, shard):
    def habit(wrapper):
        module, seen = (
            nn.Sequential(*(nn.Sequential(nn.Linear(3, 3), nn.Tanh()) for _ in "abc")),
            [],
        )
        module.__dict__["blocks"] = list(module)
        module[1][0].register_forward_hook(lambda _, __, output: seen.append(output))
        model = wrapper(module)
        model(torch.ones(2, 3))
        seen[0].square().sum().backward()
        return whole_gradients(model)

    assert_as_plain(on_ranks, shard, habit)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_a_weight_that_is_kept_past_its_unit_names_that_unit(on_ranks, mode):
    def job():
        model, kept = wrap(with_blocks(square(), square()), 3), []

        def keep(b):
            kept.extend([b.w, b.w[0], b.w.T.detach(), b.w.data, *b.w.unbind()])
            kept.append(b.w.detach().numpy())

        with mode():
            model(lambda m: [m.blocks[0](keep), m.blocks[1](lambda b: 5 * b.w)])
        array = kept.pop()
        for weight in kept:
            for read in (torch.sum, torch.t, torch.Tensor.tolist, repr, lambda w: torch.cat([w])):
                with pytest.raises(RuntimeError, match=r"weight of blocks\.0.*clone"):
                    read(weight)
        return array.tolist()

    assert on_ranks(2, job) == [[[1, 2], [3, 4]]] * 2


@every_sharding
def test_a_kept_view_never_shows_the_values_from_before_a_step(on_ranks, shard):
    def job():
        model, kept = shard(Weights(a=[1.0, 2.0])), []
        model(lambda m: [kept.append(m.a.detach()), m.a.sum()][1]).backward()
        torch.optim.SGD(model.parameters(), lr=1).step()
        with pytest.raises(RuntimeError, match="keep a clone"):
            kept[0].tolist()

    on_ranks(2, job)


@every_sharding
def test_a_step_before_a_backward_through_a_side_door_is_an_error(on_ranks, shard):
    def job():
        model, door = shard(Weights(a=[1.0, 2.0])), []
        model(lambda m: door.append(m.a @ m.a))
        nn.init.zeros_(model.module.a)
        with pytest.raises(RuntimeError, match="between forward and backward"):
            door[0].backward()

    on_ranks(2, job)


@every_sharding
def test_forward_may_take_a_derivative_of_its_own(on_ranks, shard):
    def force(m):
        x = torch.ones(2, requires_grad=True)
        return torch.autograd.grad((x @ m.w).sin().sum(), x, create_graph=True)[0]

    def habit(wrapper):
        model = wrapper(square())
        model(force).square().sum().backward()
        return whole_gradients(model)

    assert_as_plain(on_ranks, shard, habit)


@pytest.mark.parametrize(
    "use",
    [
        lambda x, w: torch.vmap(lambda row: row @ w.T)(x),
        lambda x, w: torch.func.jacrev(lambda row: (row @ w).sin())(x[0]),
        lambda x, w: torch.sparse.mm(x.detach().to_sparse(), w),
    ],
    ids=["vmap", "jacrev", "sparse"],
)
def test_a_weight_may_meet_tensors_that_have_no_storage(on_ranks, use):
    def habit(wrapper):
        model = wrapper(square())
        model(lambda m: use(torch.ones(3, 2), m.w)).sum().backward()
        return whole_gradients(model)

    assert_as_plain(on_ranks, mt.Sharded, habit)


def test_asking_for_a_weights_type_costs_no_further_gather(on_ranks):
    def job(convert):
        model = wrap(with_blocks(square(), x=[1.0, 2.0]), 3, tuning=None)
        with mt.measure_traffic() as traffic:
            model(lambda m: through(m.blocks[0], convert, m.x.sin())).sum().backward()
        return traffic.sent

    def through(block, convert, x):
        return block(lambda b: (x.type_as(b.w) if convert else x) @ b.w)

    assert on_ranks(2, job, True) == on_ranks(2, job, False)


def test_a_layer_that_is_called_outside_its_unit_is_refused(on_ranks):
    def job():
        model = mt.Sharded(nn.Sequential(nn.Embedding(4, 2)))
        with pytest.raises(RuntimeError, match=r"Embedding was called outside its unit.*units"):
            model.module[0](torch.tensor([0]))

    on_ranks(2, job)


def test_another_subclass_of_tensor_keeps_its_class_through_a_unit(on_ranks):
    def job():
        x = torch.ones(2).as_subclass(subclass(torch.Tensor))
        return type(mt.Sharded(square())(lambda m: x @ m.w)).__name__

    assert on_ranks(1, job) == ["Subclass"]


def test_a_weight_and_a_view_of_it_may_be_passed_to_a_compiled_function(on_ranks):
    def job(wrapper):
        torch.compiler.reset()
        compiled = torch.compile(lambda a, b: (a @ b).sin(), backend="aot_eager", fullgraph=True)
        model = wrapper(square())
        model(lambda m: compiled(m.w, m.w.T)).sum().backward()
        return whole_gradients(model)

    assert_same_bits(on_ranks(1, job, mt.Sharded), on_ranks(1, job, lambda module: module))


@pytest.mark.parametrize("how", ["torch.compile(block)", "block.compile()", "its forward"])
def test_a_unit_may_be_compiled(on_ranks, how):
    def job(wrapper):
        torch.manual_seed(0)
        torch.compiler.reset()
        blocks = [nn.Sequential(nn.Linear(2, 2), nn.Tanh()) for _ in range(2)]
        for index, block in enumerate(blocks):
            if how == "its forward":
                block.forward = torch.compile(block.forward, backend="aot_eager", fullgraph=True)
            elif how == "block.compile()":
                block.compile(backend="aot_eager")
            else:
                blocks[index] = torch.compile(block, backend="aot_eager")
        model = wrapper(nn.Sequential(*blocks), blocks)
        for _ in range(2):
            model(torch.ones(3, 2)).sum().backward()
        return list(whole_gradients(model).values())

    assert_same_bits(on_ranks(1, job, mt.Sharded), on_ranks(1, job, lambda module, _: module))


# Views that `__torch_function__` is not told of.


def assigned_to(tensor, weight):
    tensor.data = weight.data
    return tensor


VIEWS = {
    ".data =": lambda w: assigned_to(torch.empty(0), w),
    "set_": lambda w: torch.empty(0).set_(w.detach()),
    "as_subclass": lambda w: w.as_subclass(torch.Tensor),
    "the constructor": torch.Tensor,
}


@pytest.mark.parametrize("view", VIEWS)
def test_it_names_its_unit(on_ranks, view):
    def job():
        model, kept = mt.Sharded(Weights(a=[1.0, 2.0]), tuning=None), []
        for _ in range(2):
            model(lambda m: kept.append(VIEWS[view](m.a)))
            with pytest.raises(RuntimeError, match="weight of the root unit"):
                kept[-1] * 2

    on_ranks(1, job)


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy])
def test_a_copy_keeps_the_values(on_ranks, duplicate):
    def job():
        model, kept = mt.Sharded(Weights(a=[1.0, 2.0]), tuning=None), []
        model(lambda m: kept.append(duplicate(m.a.data)))
        return kept[0].tolist()

    assert on_ranks(2, job) == [[1, 2]] * 2


def test_a_parameter_keeps_its_class_and_gets_the_values(on_ranks):
    def job():
        model, other = mt.Sharded(Weights(a=[1.0, 2.0]), tuning=None), nn.Parameter()
        model(lambda m: [assigned_to(other, m.a), None][1])
        return type(other), other.tolist()

    assert on_ranks(2, job) == [(nn.Parameter, [1, 2])] * 2


@pytest.mark.parametrize("dtype", [None, torch.bfloat16], ids=str)
def test_ordinary_training_never_searches(on_ranks, dtype):
    def job():
        searches = []
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(gc, "get_objects", lambda: searches.append(1) or [])
            trained(wrap(Awkward(Quirks(reused=True)), 3, compute_dtype=dtype))
        return searches

    assert on_ranks(2, job) == [[]] * 2
