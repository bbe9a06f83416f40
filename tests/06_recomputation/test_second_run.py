"""Whatever has changed since forward, the second run repeats the first or raises an error."""

import random
import weakref
from contextlib import nullcontext
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from second_runs import assert_plain, leaf
from support import gradients
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import minitrain as mt


def assert_refused(y, remedy="pass it in as an argument"):
    with pytest.raises(RuntimeError, match=remedy):
        y.sum().backward()


@pytest.mark.parametrize("check", [False, True])
@pytest.mark.parametrize("source", ["iterator", "class", "array", "variable", "generator"])
def test_a_value_that_changes_between_the_runs_is_an_error(source, check):
    class Settings:
        factor = 2.0

    factors, array, variable = iter([2.0, 5.0]), np.array([2.0, 3.0]), 2.0
    generator = torch.Generator()
    read = {
        "iterator": lambda: next(factors),
        "class": lambda: Settings.factor,
        "array": lambda: torch.from_numpy(array),
        "variable": lambda: variable,
        "generator": lambda: torch.rand(2, generator=generator),
    }[source]
    y = mt.Recompute(check=check)(lambda x: (x * read()).sin(), leaf(2))
    Settings.factor = variable = 5.0
    array[:] = array[::-1]  # the same sum
    assert_refused(y)


def test_a_lambda_in_a_loop_is_an_error_since_its_variable_has_moved_on():
    y = leaf(2)
    for block in [nn.Linear(2, 2) for _ in range(3)]:
        y = mt.recompute(lambda y: block(y).sin(), y)  # noqa: B023
    assert_refused(y)


@pytest.mark.parametrize("change", ["layer", "data"])
def test_backward_uses_the_weights_of_the_first_run(change):
    def run(call):
        layers, x = [nn.Linear(2, 2)], leaf(3, 2)
        y = call(lambda x: layers[0](x.sin()), x)
        if change == "layer":
            layers[0] = nn.Linear(2, 2)
        else:
            layers[0].weight.data = torch.ones(2, 2)
        return torch.autograd.grad(y.sum(), x)

    assert_plain(run)


@pytest.mark.parametrize("change", ["rate", "submodule", "hook removed", "hook added"])
def test_a_module_that_changes_before_backward_is_an_error(change):
    model = nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.5), nn.Tanh())
    hook = model[0].register_forward_hook(lambda _, args, y: 2 * y)
    y = mt.recompute(model, leaf(4, 4))
    {
        "rate": lambda: setattr(model[1], "p", 0.1),
        "submodule": lambda: setattr(model, "0", nn.Linear(4, 4)),
        "hook removed": hook.remove,
        "hook added": lambda: model[2].register_forward_pre_hook(lambda _, x: x[0] + 1),
    }[change]()
    assert_refused(y)


def attend(cache, x):
    cache.append(x)
    return torch.cat(cache).sin()


def test_a_cache_grows_once_if_it_is_a_list_among_the_arguments():
    def run(call):
        cache, x = [], leaf(2)
        (call(attend, cache, x).sum() + call(lambda x: attend([x], x), x).sum()).backward()
        return x.grad, cache

    assert_plain(run)


def test_any_other_cache_is_an_error():
    assert_refused(mt.recompute(partial(attend, []), leaf(2)), "A cache")


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("use_cache", [False, True])
def test_the_layers_of_transformers_and_peft_work_and_fill_a_cache_once(use_cache, padded, lora):
    transformers, peft = map(pytest.importorskip, ["transformers", "peft"])
    shape = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "vocab_size": 9}

    def run(call):
        config = transformers.LlamaConfig(num_hidden_layers=2, **shape)
        model = transformers.LlamaForCausalLM(config)
        for layer in model.model.layers:
            layer.forward = partial(call, layer.forward)
        if lora:
            options = peft.LoraConfig(r=2, lora_dropout=0.1, init_lora_weights=False)
            model = peft.get_peft_model(model, options)
        tokens, mask = torch.randint(9, (1, 3)), torch.tensor([[1, 1, 0 if padded else 1]])
        output = model(tokens, mask, labels=tokens, use_cache=use_cache)
        for keep_graph in (True, False):  # so each layer runs three times
            output.loss.backward(retain_graph=keep_graph)
        keys = [layer.keys for layer in output.past_key_values.layers] if use_cache else []
        return gradients(model), keys

    assert_plain(run)


@pytest.mark.parametrize("draw", [random.random, np.random.rand], ids=["python", "numpy"])
def test_the_default_generators_of_python_and_numpy_are_replayed(draw):
    def run(call):
        random.seed(0)
        np.random.seed(0)
        y = call(lambda x: (x * draw()).sin(), x := leaf(2))
        draw()
        return torch.autograd.grad(y.sum(), x), draw()

    assert_plain(run)


class Counting(nn.Module):
    """It counts its calls in two ways, and its result depends on neither."""

    def __init__(self):
        super().__init__()
        self.register_buffer("in_buffer", torch.zeros(()))
        self.in_attribute = 0

    def forward(self, x):
        self.in_buffer += 1
        self.in_attribute += 1
        return x.sin()


@pytest.mark.parametrize("how", ["module", "method", "partial", "its method", "in a list"])
def test_a_module_advances_once_however_it_is_reached(how):
    modules = [module := Counting()]
    fn = {
        "module": module,
        "method": module.forward,
        "partial": partial(module.forward),
        "its method": lambda x: module.forward(x),
        "in a list": lambda x: modules[0](x),
    }[how]
    mt.recompute(fn, leaf()).backward()
    assert (module.in_buffer, module.in_attribute) == (1, 1)


def test_a_batch_norm_that_is_hidden_from_us_is_an_error():
    norms = [nn.BatchNorm1d(2)]
    y = mt.recompute(lambda x: norms[0].forward(x), leaf(3, 2))
    assert_refused(y, "give recompute that module")


@pytest.mark.parametrize("where", ["attribute", "variable"])
def test_a_tensor_that_is_no_buffer_and_would_advance_twice_is_an_error(where):
    module, count = Counting(), torch.zeros(())
    module.in_attribute = torch.zeros(())
    fn = module if where == "attribute" else lambda x: count.add_(1) + x.sin()
    assert_refused(mt.recompute(fn, leaf()), "register_buffer")


def test_no_hook_outlasts_the_call_even_if_it_fails():
    hooks = nn.modules.module._global_forward_pre_hooks
    before, y = dict(hooks), mt.recompute(nn.Linear(2, 2), leaf(2))
    with pytest.raises(ZeroDivisionError):
        mt.recompute(lambda: 1 / 0)
    assert hooks == before
    y.sum().backward()
    assert hooks == before


def clamped_after_saving(x):
    y = x.exp()
    y.data.clamp_(max=1)
    return y


@pytest.mark.parametrize(
    "fn", [nn.RReLU(), lambda x: F.rrelu_(x + 1, training=True), clamped_after_saving]
)
def test_the_second_run_does_not_stop_before_a_saved_tensor_is_final(fn):
    assert_plain(lambda call: torch.autograd.grad(call(fn, x := leaf(20)).sum(), x))


@pytest.mark.parametrize("around", ["forward", "backward"])
@pytest.mark.parametrize(
    "context", [mt.emulate_tensor_cores, partial(sdpa_kernel, SDPBackend.MATH)]
)
def test_the_second_run_uses_the_kernels_of_the_first(context, around):
    def run(call):
        x = leaf(1, 2, 40, 64).bfloat16()
        with context() if around == "forward" else nullcontext():
            y = call(lambda x: F.scaled_dot_product_attention(x, x / 8, x).sin(), x)
        with context() if around == "backward" else nullcontext():
            return torch.autograd.grad(y.sum(), x)

    assert_plain(run)


def test_the_first_call_and_backward_may_be_under_inference_mode():
    class Caching(nn.Linear):
        def forward(self, x):
            if not hasattr(self, "offset"):
                self.offset = torch.ones(2)
            return (super().forward(x) + self.offset).sin()

    def run(call):
        model = Caching(2, 2)
        with torch.inference_mode():
            call(model, torch.ones(2))
        loss = call(model, torch.ones(2)).sum()
        with torch.inference_mode():
            loss.backward()
        return gradients(model)

    assert_plain(run)


@pytest.mark.parametrize("wrap", [lambda y: y, lambda y: [y], lambda y: (y, 1), lambda y: {0: y}])
def test_a_result_that_is_kept_on_the_module_does_not_keep_earlier_steps(no_collector, wrap):
    class Watched(nn.Module):
        def forward(self, x):
            self.latest = wrap(x.exp().mean())  # it has a graph that backward never visits
            return x.sin()

    model, inputs = Watched(), []
    for _ in range(5):
        inputs.append(weakref.ref(x := leaf(2)))
        mt.recompute(model, x).sum().backward()
    assert [reference() is not None for reference in inputs] == [False] * 4 + [True]
