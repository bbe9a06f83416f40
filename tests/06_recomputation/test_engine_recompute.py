"""`recompute` gives the gradients of PyTorch's plain call, and holds only the arguments."""

import weakref

import pytest
import torch
import torch.nn.functional as F
from from_scratch import assert_from_scratch
from hypothesis import given, settings
from hypothesis import strategies as st
from references import plain
from support import assert_same_bits, gradients
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef

import minitrain as mt

LAYERS = {
    "linear": lambda: nn.Linear(2, 2),
    "tanh": nn.Tanh,
    "dropout": nn.Dropout,
    "frozen": lambda: nn.Linear(2, 2).requires_grad_(False),
    "batch norm": lambda: nn.BatchNorm1d(2),
}


def assert_as_plain(run, what):
    assert_same_bits(run(mt.recompute), run(plain), what=f"{what}, and the plain call's")


def check_a_step(layers, constant_input=False, nested=False):
    def run(call):
        torch.manual_seed(torch.initial_seed())
        model = nn.Sequential(nn.Linear(2, 2), *(LAYERS[name]() for name in layers))
        x = torch.randn(3, 2, requires_grad=not constant_input)
        y = call(lambda x: call(model, x).sin(), x) if nested else call(model, x)
        (y * torch.randn(3, 2)).sum().backward()
        results = {"result": y, "x.grad": x.grad, "gradients": gradients(model)}
        return results | {"buffers": dict(model.named_buffers()), "next random": torch.rand(())}

    assert_as_plain(run, "all that a step leaves behind")


def check_backward_in_turns(turns, dropout):
    def found_by(call):
        torch.manual_seed(0)
        x = torch.rand(6, requires_grad=True)
        results = call(lambda x: {"a": x.sin().exp(), "b": F.dropout(x, dropout).cos()}, x)
        losses = [sum(results[name].sum() for name in names) for names in turns]
        return [torch.autograd.grad(loss, x, retain_graph=True)[0] for loss in losses]

    assert_as_plain(found_by, "the gradient from each backward")


def check_calls_that_interleave(*layers):
    """One `Recompute` serves every call, and each step has two forwards and an evaluation."""

    def run(call):
        torch.manual_seed(0)
        model, found = nn.Sequential(nn.Linear(2, 2), *(LAYERS[name]() for name in layers)), {}
        for step in (1, 2):
            losses = [call(model, torch.randn(step + more, 2)).sin().sum() for more in (1, 2)]
            with torch.no_grad():
                found[f"evaluation in step {step}"] = call(model, torch.randn(3, 2))
            for loss in losses:
                loss.backward()
            found[f"gradients of step {step}"] = gradients(model)
            torch.optim.SGD(model.parameters(), lr=0.1).step()
            model.zero_grad()
        return found | {"buffers": dict(model.named_buffers()), "next random": torch.rand(())}

    what = "all that two steps leave behind, and the plain call's"
    assert_same_bits(run(mt.Recompute()), run(plain), what=what)


def sines(x, count=8):
    for _ in range(count):
        x = x.sin()
    return x


def test_the_result_and_the_gradients_are_as_in_the_plain_run():
    check_a_step(["tanh", "frozen", "linear"])


def test_after_forward_only_the_input_and_the_result_are_held():
    x = torch.ones(100_000, requires_grad=True)
    with mt.measure_memory(x) as memory:
        _result = mt.recompute(sines, x)
    tensors_held = memory.timeline[-1].total // x.nbytes
    assert tensors_held == 2, "the number of tensors held"


def test_backward_runs_each_region_once_more():
    y, runs = torch.ones(2, requires_grad=True), []
    for region in "abcd":
        y = mt.recompute(lambda y, region: runs.append(region) or sines(y), y, region)
    y.sum().backward()
    assert "".join(runs) == "abcddcba", "the order in which regions a to d ran"


def test_it_is_built_from_scratch():
    assert_from_scratch(lambda: mt.recompute(sines, torch.ones((), requires_grad=True)).backward())


def test_weights_get_their_gradients_though_no_argument_needs_one():
    check_a_step(["tanh", "linear"], constant_input=True)


def test_every_keyword_goes_to_the_function_and_any_result_comes_back():
    x = torch.tensor(3.0, requires_grad=True)
    y, label = mt.recompute(lambda pair, fn: (pair[0] * pair[1], fn), [x, x], fn="square")
    assert label == "square", "the keyword argument fn, which the function returns"
    assert torch.autograd.grad(y, x)[0].item() == 6, "the gradient of x * x at 3"


def test_retained_graphs_and_second_derivatives():
    def derivatives(call):
        x = torch.linspace(0, 1, 4, requires_grad=True)
        y = call(lambda x: x.exp().sin(), x).sum()
        (first,) = torch.autograd.grad(y, x, create_graph=True)
        return first, torch.autograd.grad(first.sum() + y, x)

    assert_as_plain(derivatives, "the first and second derivatives")


@pytest.mark.parametrize("turns", ["a a b", "a b a", "b ab ab"])
def test_backward_can_go_through_results_a_and_b_in_turn_with_a_retained_graph(turns):
    check_backward_in_turns(turns.split(), dropout=0.0)


def test_a_region_can_be_inside_another():
    check_a_step(["tanh", "linear"], nested=True)


def test_one_recompute_object_serves_calls_that_interleave():
    check_calls_that_interleave("tanh", "linear")


@settings(max_examples=2 * settings().max_examples)
@given(st.lists(st.sampled_from(list(LAYERS)), max_size=4), st.booleans(), st.booleans())
def test_gradients_buffers_and_random_state_are_as_in_the_plain_run(layers, constant_input, nested):
    check_a_step(layers, constant_input, nested)


@given(st.lists(st.sampled_from(["a", "b", "ab"]), min_size=2, max_size=4))
def test_every_backward_through_a_retained_graph_has_the_same_dropout_mask(turns):
    check_backward_in_turns(turns, dropout=0.5)


def test_calls_that_interleave_have_their_own_random_numbers_and_buffers():
    check_calls_that_interleave("dropout", "batch norm")


@pytest.mark.parametrize("library", ["torch", "minitrain"])
def test_the_second_run_has_the_autocast_of_the_first(library):
    def gradient(call):
        x = torch.tensor([[0.1, 0.2], [0.3, 0.4]], requires_grad=True)
        with (torch if library == "torch" else mt).autocast("cpu", dtype=torch.bfloat16):
            y = call(lambda x: (x @ x).sin(), x)
        return torch.autograd.grad(y.sum(), x)

    assert_as_plain(gradient, "the gradient under autocast")


@pytest.mark.parametrize("changed", ["positional", "in a list", "keyword"])
def test_an_argument_that_is_changed_in_place_before_backward_is_a_runtime_error(changed):
    t, a, b, c = torch.ones((), requires_grad=True), torch.ones(()), torch.ones(()), torch.ones(())
    y = mt.recompute(lambda t, a, more, c: t * a * more[0] * c, t, a, [b], c=c)
    {"positional": a, "in a list": b, "keyword": c}[changed].mul_(7)
    with pytest.raises(RuntimeError):
        y.backward()


def test_an_argument_that_is_changed_between_two_backwards_is_a_runtime_error():
    weight, x = torch.ones(1, requires_grad=True), torch.tensor([2.0])
    y = mt.recompute(lambda x: (weight * x).sum(), x)
    y.backward(retain_graph=True)
    x.zero_()
    with pytest.raises(RuntimeError):
        y.backward()


def test_an_argument_may_change_once_its_backward_is_over():
    x, factor = torch.ones((), requires_grad=True), torch.ones(())
    for _ in range(2):
        mt.recompute(torch.mul, x, factor).backward()
        factor.mul_(7)
    assert x.grad.item() == 8, "the sum of two steps' gradients, which are 1 and 7"


def test_backward_holds_one_region_at_a_time():
    x = torch.ones(100_000, requires_grad=True)
    with mt.measure_memory(x) as memory:
        y = x
        for _ in range(4):
            y = mt.recompute(sines, y)
        y.sum().backward()
    # Four results, one region's eight tensors, and three or four gradients under way. Plainly, 34.
    assert memory.peak // x.nbytes <= 16, "the most tensors held at once"


def test_activations_are_freed_in_forward_and_again_in_backward(no_collector):
    hidden = []

    def region(x):
        y = x.exp()
        hidden.append(StorageWeakRef(y.untyped_storage()))
        return y.sin()

    x = torch.ones(3, requires_grad=True)
    kept = region(x)
    y = mt.recompute(region, x)
    freed = [storage.expired() for storage in hidden]
    assert freed == [False, True], "whether a saved tensor is freed: [plain call, first run]"
    (kept + y).sum().backward()
    freed = [storage.expired() for storage in hidden]
    assert freed == [True] * 3, "whether backward has freed it: [plain call, first run, second run]"


@pytest.mark.parametrize("retain_graph", [False, True])
def test_a_recomputed_tensor_is_freed_as_soon_as_backward_has_used_it(no_collector, retain_graph):
    late, alive_at_first_layer = [], []

    def look(_):
        alive_at_first_layer.append(sum(not storage.expired() for storage in late))

    def region(x):
        y = x.exp()
        y.register_hook(look)
        z = y + 1
        late.append(StorageWeakRef(z.untyped_storage()))
        return z.sin()

    mt.recompute(region, torch.ones(3, requires_grad=True)).sum().backward(
        retain_graph=retain_graph
    )
    assert max(alive_at_first_layer) == 0, "tensors of later layers that are still held"


@pytest.mark.parametrize("backward", [True, False])
def test_the_input_goes_when_the_graph_does(no_collector, backward):
    x = torch.ones(3, requires_grad=True) * 2
    alive, y = weakref.ref(x), mt.recompute(lambda x: x.exp().sin(), x)
    if backward:
        y.sum().backward()
    del x, y
    assert alive() is None, "the argument, once nothing else refers to it or to the result"


def test_the_input_goes_too_if_backward_used_only_one_of_two_results(no_collector):
    x = torch.ones(3, requires_grad=True) * 2
    alive, results = weakref.ref(x), mt.recompute(lambda x: (x.exp().sin(), x.exp().cos()), x)
    results[0].sum().backward()
    del x, results
    assert alive() is None, "the argument, once nothing else refers to it or to the results"
