"""On shards, an optimizer, a clipper or a loss scaler gives its plain result, or is refused."""

import copy
import io
from functools import partial

import pytest
import torch
from pythons import run_python
from support import assert_same_bits
from torch import nn, optim
from wrapping import Weights

import minitrain as mt


class Custom(optim.Optimizer):
    """Momentum, followed by `rule(weight, gradient, momentum)`, which gives the step."""

    def __init__(self, params, rule):
        super().__init__(params, {"lr": 0.1})
        self.rule = rule

    @torch.no_grad()
    def step(self):
        for weight in self.param_groups[0]["params"]:
            momentum = self.state[weight].setdefault("momentum", torch.zeros_like(weight))
            momentum.mul_(0.5).add_(weight.grad)
            weight.data -= 0.125 * self.rule(weight, weight.grad, momentum)


def custom(rule):
    return partial(Custom, rule=rule)


def through_a_buffer(write):
    """Normalise the gradient in a tensor that was not made from it, and is not in the state."""

    def rule(_weight, gradient, _momentum):
        buffer = torch.zeros(gradient.shape)
        write(buffer, gradient)
        return buffer / buffer.norm()

    return custom(rule)


def subclass(base):
    return type("Subclass", (base,), {})


def layer():
    module = nn.Linear(4, 3, bias=False)
    module.weight.data = torch.arange(12.0).view(3, 4) / 8
    return module


def trained(model, optimizer):
    def closure():
        optimizer.zero_grad()
        loss = model(torch.tensor([1.0, -2.0, 0.5, 1.0])).square().sum()
        loss.backward()
        return loss

    for _ in range(3):
        closure()
        optimizer.step(closure) if isinstance(optimizer, optim.LBFGS) else optimizer.step()
    return model.full_state_dict() if isinstance(model, mt.Sharded) else dict(model.state_dict())


STOCK = ["SGD", "Adam", "AdamW", "Adagrad", "Adadelta", "Adamax", "ASGD", "NAdam", "RAdam"]
ELEMENT_WISE = {
    **{name: getattr(optim, name) for name in [*STOCK, "RMSprop", "Rprop"]},
    **{f"foreach {name}": partial(getattr(optim, name), foreach=True) for name in STOCK},
    **{f"a subclass of {name}": subclass(getattr(optim, name)) for name in [*STOCK, "Rprop"]},
    **{f"its foreach {n}": partial(subclass(getattr(optim, n)), foreach=True) for n in STOCK},
    "a fused subclass": partial(subclass(optim.AdamW), fused=True),
    "a subclass of ours": subclass(mt.AdamW),
    "casts": custom(lambda w, g, m: (g.bfloat16() + w.new_ones(())).to(m).type_as(w)),
    "masks": custom(lambda w, g, m: torch.where((g > 0) & ~m.isnan(), g, 0).masked_fill(m < 0, 1)),
    "arithmetic": custom(lambda w, g, m: (1 - g**2 / (1 + abs(m))).clip(-1, 1).view_as(w) // 0.25),
    "sign": custom(lambda w, g, m: m.sign()),
    "the larger of two": custom(lambda w, g, m: torch.max(g, m)),
}


@pytest.mark.parametrize("name", ELEMENT_WISE)
def test_an_element_wise_optimizer_keeps_its_bits_and_its_state_is_plain(name):
    def job():
        model = mt.Sharded(layer())
        optimizer = ELEMENT_WISE[name](model.parameters())
        weights = trained(model, optimizer)
        state = optimizer.state[model.module.weight].values()
        assert all(type(value) in (torch.Tensor, int) for value in state)
        return weights

    plain = layer()
    expected = trained(plain, ELEMENT_WISE[name](plain.parameters()))
    assert_same_bits(list(mt.simulate(job)), [expected] * 2)


@pytest.mark.parametrize("make", [optim.SGD, optim.AdamW, optim.Adagrad])
def test_a_fused_step_is_seen_though_an_evaluation_came_just_before(make):
    def job():
        model = mt.Sharded(Weights(a=[1.0, 2.0]), stage=2)
        optimizer = make(model.parameters(), lr=0.5, fused=True)
        model(lambda m: m.a.sum()).backward()
        with torch.no_grad():
            before = model(lambda m: 1 * m.a)
            optimizer.step()
            return bool((model(lambda m: 1 * m.a) < before).all())

    assert list(mt.simulate(job)) == [True] * 2


NOT_ELEMENT_WISE = {
    **{name: getattr(optim, name) for name in ("Muon", "Adafactor", "LBFGS")},
    "AdamW8bit": mt.AdamW8bit,
    "the gradient's norm": custom(lambda w, g, m: g / g.norm()),
    "the weight's norm": custom(lambda w, g, m: g * torch.norm(w)),
    "the norm of .data": custom(lambda w, g, m: g * w.data.norm()),
    "the momentum's mean square": custom(lambda w, g, m: m / (m * m).mean().sqrt()),
    "each row's largest": custom(lambda w, g, m: g / g.abs().max(1, keepdim=True).values),
    "a running sum": custom(lambda w, g, m: g.cumsum(1)),
    "the largest, after the larger of two": custom(lambda w, g, m: g / torch.max(torch.max(g, m))),
    "a histogram": custom(lambda w, g, m: g / torch.histc(g, 2)[0]),
    "NumPy": custom(lambda w, g, m: g / float(abs(g.numpy()).sum())),
    "a buffer that is added to": through_a_buffer(torch.Tensor.add_),
    "a buffer that is assigned to": through_a_buffer(lambda b, g: b.__setitem__(..., g)),
    "a list of buffers": through_a_buffer(lambda b, g: torch._foreach_copy_([b], [g])),
    "a matmul": custom(lambda w, g, m: (x := g.bfloat16()) @ x.T @ x),
}


@pytest.mark.parametrize("world_size", [1, 2])
@pytest.mark.parametrize("name", NOT_ELEMENT_WISE)
def test_any_other_is_refused_and_the_model_can_go_on_with_adamw(name, world_size):
    def job():
        model = mt.Sharded(layer())
        with pytest.raises((TypeError, RuntimeError), match="is not element-wise"):
            trained(model, NOT_ELEMENT_WISE[name](model.parameters()))
        return trained(model, mt.AdamW(model.parameters()))

    plain = layer()
    expected = trained(plain, mt.AdamW(plain.parameters()))
    assert_same_bits(list(mt.simulate(job, world_size=world_size)), [expected] * world_size)


def test_a_subclass_of_a_stock_optimizer_is_watched_to_the_end_of_its_own_step():
    class Normalising(optim.SGD):
        @torch.no_grad()
        def step(self):
            super().step()
            for weight in self.param_groups[0]["params"]:
                weight /= weight.norm()

    def job():
        optim.SGD(layer().parameters())  # from now on, torch calls hooks around SGD's step too
        model = mt.Sharded(layer())
        with pytest.raises(RuntimeError, match="is not element-wise"):
            trained(model, Normalising(model.parameters()))

    mt.simulate(job)


def test_the_pieces_of_an_offloaded_weight_refuse_as_well(tmp_path):
    model = mt.Offloaded(layer(), [], tmp_path)
    with pytest.raises(RuntimeError, match="is not element-wise"):
        trained(model, model.offload(NOT_ELEMENT_WISE["the gradient's norm"](model.parameters())))


@pytest.mark.parametrize("place", [vars, lambda optimizer: optimizer.param_groups[0]])
def test_offload_refuses_a_count_of_steps_that_all_the_pieces_would_share(tmp_path, place):
    class Counting(optim.SGD):
        def step(self):
            place(self)["steps"] = place(self).get("steps", 0) + 1

    model = mt.Offloaded(layer(), [], tmp_path)
    with pytest.raises(TypeError, match="keep the count in `state`"):
        trained(model, model.offload(Counting(model.parameters())))


def test_an_optimizer_may_say_that_it_handles_shards():
    def job():
        model = mt.Sharded(Weights(a=[1.0, 1.0]))
        optimizer = Custom(model.parameters(), lambda w, g, m: g / g.norm())
        optimizer.handles_shards = True
        model(lambda m: m.a @ torch.tensor([3.0, -4.0])).backward()
        optimizer.step()
        with pytest.raises(RuntimeError, match="norm of one rank's shard"):
            model.module.a.grad.norm()
        return model.module.a.item()

    assert list(mt.simulate(job)) == [0.875, 1.125]


def with_gradient_3_and_4():
    model = mt.Sharded(Weights(a=[0.0, 0.0]))
    model(lambda m: m.a @ torch.tensor([3.0, 4.0])).backward()
    return model


@pytest.mark.parametrize("foreach", [None, True, False])
def test_torchs_clipping_is_refused_by_norm_and_works_by_value(foreach):
    def job():
        model = with_gradient_3_and_4()
        with pytest.raises(RuntimeError, match=r"minitrain\.clip_grad_norm_"):
            nn.utils.clip_grad_norm_(model.parameters(), 1, foreach=foreach)
        nn.utils.clip_grad_value_(model.parameters(), 3.5, foreach=foreach)
        return model.module.a.grad.square().sum().sqrt().item()

    assert list(mt.simulate(job)) == [3, 3.5]


@pytest.mark.parametrize(
    "derive", [lambda g: g.data, torch.detach, lambda g: 2 * g, lambda g: torch.cat([g.flatten()])]
)
def test_what_is_computed_from_a_gradient_has_no_norm_either(derive):
    def job():
        with pytest.raises(RuntimeError, match="norm of one rank's shard"):
            derive(with_gradient_3_and_4().module.a.grad).norm(2)

    mt.simulate(job)


def test_on_one_rank_torchs_clipping_sees_the_whole_gradient():
    def job():
        return nn.utils.clip_grad_norm_(with_gradient_3_and_4().parameters(), 1).item()

    assert list(mt.simulate(job, world_size=1)) == [5]


@pytest.mark.parametrize("fused", [False, True])
def test_torchs_scaler_is_refused(fused):
    def job():
        model, scaler = mt.Sharded(Weights(a=[1.0, 1.0])), torch.GradScaler("cpu")
        scaler.scale(model(lambda m: m.a.sum())).backward()
        with pytest.raises(RuntimeError, match=r"minitrain\.LossScaler"):
            scaler.step(optim.SGD(model.parameters(), lr=1, fused=fused))
        return model.module.a.item()

    assert list(mt.simulate(job)) == [1, 1]


def test_a_saved_or_copied_gradient_is_a_plain_tensor():
    def job():
        gradient, file = with_gradient_3_and_4().module.a.grad, io.BytesIO()
        torch.save(gradient, file)
        file.seek(0)
        return torch.load(file).norm().item(), copy.deepcopy(gradient).norm().item()

    assert list(mt.simulate(job)) == [(3, 3), (4, 4)]


HOOKS_COME_AND_GO = """
import gc, torch, minitrain as mt
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

def count():
    gc.collect()
    return len(_global_optimizer_pre_hooks) + len(_global_optimizer_post_hooks)

def job():
    models = [mt.Sharded(torch.nn.Linear(2, 2)) for _ in range(3)]
    return count()

print(*mt.simulate(job, world_size=1), count())
"""


def test_the_hooks_on_optimizers_go_with_the_last_model(tmp_path):
    (script := tmp_path / "script.py").write_text(HOOKS_COME_AND_GO)
    assert run_python(script).stdout.split() == ["2", "0"]
