"""What people do to a model's parameters has the plain result under `MasterWeights`, or is refused.

The numbers are exact in fp16, so the plain result is that of the same code on an fp32 model.
"""

import copy
import pickle
import weakref

import pytest
import torch
from support import assert_same_bits, ones_layer
from torch import nn
from torch.nn.utils import clip_grad_norm_, clip_grad_value_

import minitrain as mt


class Run:
    """A weight of 1, whose gradient is 8, and SGD at 1/16."""

    def __init__(self, half=True, model=None):
        self.model = model or nn.Sequential(ones_layer())
        self.masters = mt.MasterWeights(self.model, torch.float16) if half else None
        [self.trained] = (self.masters or self.model).parameters()
        self.optimizer = torch.optim.SGD([self.trained], lr=1 / 16)

    @property
    def weight(self):
        return self.model[0].weight

    def backward(self):
        (4 * self.weight.square()).sum().backward()

    def step(self):
        self.optimizer.step()
        if self.masters:
            self.masters.copy_to_model()


def after(habit, when, half):
    run = Run(half)
    for prefix in ("", "second "):
        for name, action in [("backward", run.backward), ("step", run.step)]:
            if when in (name, prefix + name):
                with torch.no_grad():
                    habit(run)
            action()
        run.optimizer.zero_grad()
    return run.trained.item(), run.weight.item()


HABITS = {
    "clamp": lambda run: run.weight.clamp_(-0.25, 0.25),
    "clamp .data": lambda run: run.weight.data.clamp_(-0.25, 0.25),
    "assign .data": lambda run: setattr(run.weight, "data", run.weight.data / 2),
    "numpy": lambda run: run.weight.data.numpy().fill(3),
    "init": lambda run: nn.init.constant_(run.weight, 3),
    "state_dict": lambda run: run.model.state_dict()["0.weight"].fill_(3),
    "load, then write": lambda run: (
        run.model.load_state_dict({"0.weight": torch.full((1, 1), 3.0)}),
        run.weight.mul_(2),
    ),
    "zero_grad": lambda run: run.model.zero_grad(),
    "zero_grad in place": lambda run: run.model.zero_grad(set_to_none=False),
    "zero_grad of a parent": lambda run: nn.Sequential(run.model).zero_grad(),
    "grad = None": lambda run: setattr(run.weight, "grad", None),
    "grad by hand": lambda run: setattr(run.weight, "grad", torch.ones_like(run.weight)),
    "scale .grad": lambda run: run.weight.grad is None or run.weight.grad.mul_(0.5),
    "cast": lambda run: run.model.float(),
}


@pytest.mark.parametrize("when", ["backward", "step", "second backward", "second step"])
@pytest.mark.parametrize("habit", HABITS)
def test_a_habit_has_its_plain_result(habit, when):
    assert after(HABITS[habit], when, half=True) == after(HABITS[habit], when, half=False)


@pytest.mark.parametrize("clip", [mt.clip_grad_norm_, clip_grad_norm_, clip_grad_value_])
def test_clipping_the_models_parameters_clips_the_masters(clip):
    run = Run()
    run.backward()
    norm = clip(run.model.parameters(), 1.0)
    assert norm == (None if clip is clip_grad_value_ else 8)
    assert run.trained.grad.item() == pytest.approx(1)  # clipping adds 1e-6 to the norm


def test_our_clipping_counts_a_gradient_once_under_both_its_names():
    model = nn.Linear(1, 1, bias=False)
    masters = mt.MasterWeights(model, torch.bfloat16)
    (8 * model.weight).sum().backward()
    assert mt.clip_grad_norm_([*model.parameters(), *masters.parameters()], 1.0) == 8
    assert model.weight.grad.item() == pytest.approx(1)


def test_a_write_survives_copy_to_model_and_spares_the_other_elements():
    model = ones_layer(2)
    model.weight.data[0, 1] = 0.125 + 2**-20
    masters = mt.MasterWeights(model, torch.float16)
    with torch.no_grad():
        model.weight.clamp_(-0.25, 0.25)
    masters.copy_to_model()
    assert model.weight.tolist() == [[0.25, 0.125]]
    assert masters.state_dict()["weight"].tolist() == [[0.25, 0.125 + 2**-20]]


@pytest.mark.parametrize("columns", [3, 4])
def test_a_change_of_order_through_data_reaches_the_saved_masters(columns):
    model = nn.Linear(columns, 2, bias=False).half().float()
    masters, flipped = mt.MasterWeights(model, torch.float16), model.weight.detach().flip(0)
    model.weight.data.copy_(flipped)
    assert_same_bits(masters.state_dict()["weight"], flipped.float())


def test_reading_data_or_casting_costs_the_masters_nothing():
    model = nn.Linear(4, 4)
    masters = mt.MasterWeights(model, torch.float16)
    for master in masters.parameters():
        master.data += 1
    exact = copy.deepcopy(masters.state_dict())
    model.weight.data.norm()
    model.float()
    masters.copy_to_model()
    assert_same_bits(dict(model.state_dict()), exact)


@pytest.mark.parametrize("registered", ["before", "after", "on the master"])
def test_hooks_see_and_change_the_accumulated_gradient(registered):
    def gradients_seen(half):
        model, seen = nn.Sequential(ones_layer()), []

        def hook(parameter):
            seen.append(parameter.grad.item())
            parameter.grad = parameter.grad.clamp(max=5)

        if registered == "before":
            model[0].weight.register_post_accumulate_grad_hook(hook)
        run = Run(half, model)
        if registered != "before":
            target = run.weight if registered == "after" else run.trained
            target.register_post_accumulate_grad_hook(hook)
        run.weight.register_hook(lambda gradient: gradient / 2)
        run.backward()
        run.backward()
        return seen, run.trained.grad.item()

    assert gradients_seen(half=True) == gradients_seen(half=False) == ([4, 8], 5)


@pytest.mark.parametrize("which", ["weight", "trained"])
def test_either_copy_can_be_frozen_and_unfrozen(which):
    run, weights = Run(), []
    for trainable in (False, True):
        getattr(run, which).requires_grad_(trainable)
        run.model(torch.full((1,), 8.0, requires_grad=True).half()).backward()
        run.step()
        weights.append(run.weight.item())
    assert weights == [1, 0.5]


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda run: pickle.loads(pickle.dumps(run))])
def test_a_copy_of_everything_trains_by_itself(clone):
    original = Run()
    run = clone(original)
    run.backward()
    run.step()
    assert (run.weight.item(), original.weight.item()) == (0.5, 1)
    nn.init.zeros_(run.weight)
    assert run.masters.state_dict()["0.weight"] == 0


def test_a_copy_of_the_model_can_have_masters_of_its_own():
    run = Run(model=copy.deepcopy(Run().model))
    run.backward()
    run.step()
    assert run.weight.item() == 0.5


def test_the_model_and_the_masters_are_freed(no_collector):
    run = Run()
    run.backward()
    references = [weakref.ref(each) for each in (run.weight, run.trained, run.model)]
    del run
    assert [reference() for reference in references] == [None] * 3


@pytest.mark.parametrize("first", [True, False])
def test_channels_last_with_a_fused_optimizer(first):
    def weight(layout):
        torch.manual_seed(0)
        model = nn.Conv2d(2, 2, 2, bias=False).to(memory_format=layout if first else None)
        masters = mt.MasterWeights(model, torch.bfloat16)
        model.to(memory_format=layout)
        (model.weight * torch.randn(2, 2, 2, 2)).sum().backward()
        torch.optim.AdamW(masters.parameters(), fused=True).step()
        return masters.state_dict()["weight"].contiguous()

    assert_same_bits(weight(torch.channels_last), weight(torch.contiguous_format))


def test_a_frozen_half_layer_beside_a_trained_fp32_one():
    model = nn.Sequential(ones_layer(), ones_layer().bfloat16().requires_grad_(False))
    run = Run(model=model)
    (8 * model(torch.ones(1).half())).backward()
    run.step()
    assert [weight.item() for weight in model.parameters()] == [0.5, 1]


def test_an_added_layer_may_have_masters_of_its_own():
    run, added = Run(), Run()
    run.model.append(added.model)
    added.backward()
    run.step()
    added.step()
    assert added.weight.item() == 0.5


def test_casting_the_model_between_micro_batches_leaves_their_sum_in_fp32():
    run = Run()
    (2048 * run.weight).sum().backward()
    run.model.half()
    run.weight.sum().backward()
    assert run.trained.grad.item() == 2049


def test_another_librarys_kind_of_parameter_keeps_its_kind():
    class Theirs(nn.Parameter):
        pass

    model = nn.Sequential(ones_layer())
    model[0].weight = Theirs(torch.ones(1, 1))
    run = Run(model=model)
    run.weight.data.fill_(2)
    run.backward()
    assert isinstance(run.weight, Theirs) and run.weight.grad.item() == 16
    run.step()
    assert run.weight.item() == 1


def test_a_write_to_the_masters_after_a_load_is_kept():
    run = Run()
    run.backward()
    run.step()
    run.model.load_state_dict({"0.weight": torch.full((1, 1), 3.0)})
    run.trained.data.mul_(2)
    run.masters.copy_to_model()
    assert run.weight.item() == 6


def test_a_model_can_be_compiled_while_it_has_gradients():
    run = Run()
    compiled = torch.compile(run.model, backend="eager", fullgraph=True)
    for model in (run.model, compiled, compiled):
        model(torch.ones(1).half()).backward()
    assert run.weight.grad.item() == 3


def test_compiled_code_reaches_the_gradient_through_the_weight():
    run = Run()
    run.backward()
    torch.compile(lambda weight: weight.grad.mul_(2), backend="eager")(run.weight)
    assert run.trained.grad.item() == 16


def test_a_backward_through_weights_that_were_not_copied_gets_a_warning():
    run = Run()
    run.backward()
    run.optimizer.step()
    with pytest.warns(UserWarning, match="old weights: call copy_to_model"):
        run.backward()


MISTAKES = {
    "make the optimizer from": lambda run: torch.optim.SGD(run.model.parameters()).step(),
    r"call copy_to_model\(\) first": lambda run: (
        run.optimizer.step(),
        run.weight.data.clamp_(max=0.125),
    ),
    "master held newer values": lambda run: (run.optimizer.step(), nn.init.ones_(run.weight)),
    "1.weight has no master": lambda run: run.model.append(ones_layer())[1].weight.sum().backward(),
    "0.weight was resized": lambda run: setattr(run.weight, "data", torch.ones(2, 1).half()),
    "register_hook on the model's own": lambda run: (
        run.trained.register_hook(abs),
        run.backward(),
    ),
}


@pytest.mark.parametrize("steps", [0, 1])
@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_named(message, steps):
    run = Run()
    for _ in range(steps):
        run.backward()
        run.step()
    run.backward()
    with pytest.raises(RuntimeError, match=message):
        MISTAKES[message](run)
        run.masters.copy_to_model()
