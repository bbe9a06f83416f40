"""Each parameter belongs to the one unit that uses it, or else to the root."""

import pytest
from torch import nn
from wrapping import Weights

from minitrain.parallel.sharded import assign_parameters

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
