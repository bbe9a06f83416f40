"""`measure_memory` finds the profiler's peak, and says what each byte is for."""

import weakref

import pytest
import torch
from from_scratch import assert_from_scratch
from hypothesis import given
from hypothesis import strategies as st
from support import Awkward, Quirks, assert_same_bits, profiler_peak
from torch import nn

import minitrain as mt

actions = st.lists(
    st.tuples(
        st.sampled_from(["allocate", "view", "copy", "change", "drop"]),
        st.integers(1, 1000),
    ),
    max_size=25,
)


def perform(actions):
    tensors = []
    for action, number in actions:
        if action == "allocate" or not tensors:
            tensors.append(torch.ones(number))
            continue
        index = number % len(tensors)
        if action == "view":
            tensors.append(tensors[index][::2])
        elif action == "copy":
            tensors.append(tensors[index].clone())
        elif action == "change":
            tensors[index].neg_()
        else:
            del tensors[index]


@given(actions)
def test_the_profiler_agrees_on_the_peak_of_any_sequence_of_views_and_copies(actions):
    with mt.measure_memory() as memory:
        perform(actions)
    assert_same_bits(memory.peak, profiler_peak(lambda: perform(actions)))


def test_the_peak_is_above_the_level_on_entry():
    old = torch.ones(1000)
    with mt.measure_memory() as memory:
        old[:500].add_(1)
        new = old[:100] * torch.tensor(2.0)
    assert (memory.peak, memory.timeline[-1].total) == (404, old.nbytes + new.nbytes)


def test_each_operation_leaves_a_moment():
    x = torch.ones(2, requires_grad=True)
    with mt.measure_memory() as memory:
        x.sin().sum().backward()
    moments = {moment.operation: moment.in_backward for moment in memory.timeline}
    assert (moments.get("sin.default"), moments.get("cos.default")) == (False, True)


def test_a_parameter_is_named_even_outside_a_module():
    weight = nn.Parameter(torch.ones(100))
    with mt.measure_memory() as memory:
        weight + 1
    assert memory.most("parameters") == 400


@pytest.mark.parametrize("backward", [False, True])
def test_activations_are_what_forward_leaves_alive(backward):
    weight = nn.Parameter(torch.ones(250))
    with mt.measure_memory() as memory:
        loss = (weight.exp().exp() + 1).sum()  # each exp saves its result; the addition's is freed
        if backward:
            loss.backward()
    assert memory.most("activations") // weight.nbytes == 2


def test_an_input_that_forward_has_touched_is_an_activation_too():
    weight, x = nn.Parameter(torch.ones(())), torch.ones(250)
    with mt.measure_memory() as memory:
        (weight * x).sum().backward()
    assert memory.most("activations") // x.nbytes == 1, "in tensors of the input's size"


def test_an_old_tensor_that_is_passed_by_keyword_is_not_new():
    x, out = torch.ones(100), torch.ones(100)
    with mt.measure_memory() as memory:
        torch.neg(x, out=out)
    assert memory.peak == 0


@pytest.mark.parametrize("frozen", [False, True], ids=["under no_grad", "frozen"])
def test_without_a_graph_there_are_no_activations(frozen):
    model = Awkward(Quirks()).requires_grad_(not frozen)
    with mt.measure_memory() as memory, torch.set_grad_enabled(frozen):
        loss = model(model.batch())
    assert memory.most("activations") == 0
    assert memory.timeline[-1].by_kind["temporaries"] == loss.nbytes


def test_gradients_that_are_freed_straight_after_backward_are_named():
    weight = nn.Parameter(torch.ones(100))
    with mt.measure_memory() as memory:
        weight.square().sum().backward()
        weight.grad = None
    assert memory.most("gradients") == 400


def test_the_meter_keeps_nothing_alive_and_stops_at_the_end():
    with mt.measure_memory() as outer, mt.measure_memory() as inner:
        alive = weakref.ref(torch.ones(10).untyped_storage())
        assert alive() is None
    torch.ones(1000)
    assert outer.peak == inner.peak == 40


def test_it_is_built_from_scratch():
    def measure():
        with mt.measure_memory():
            torch.ones(1)

    assert_from_scratch(measure)
