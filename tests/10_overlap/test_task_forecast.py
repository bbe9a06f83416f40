"""A pass is expected to go as the last one did. Letters stand in for the units."""

import pytest

from minitrain.parallel.forecast import Forecast


@pytest.mark.parametrize(
    ("passes", "guesses"),
    [
        (["ab"], "--"),
        (["ab", "ab"], "b-"),
        (["abac", "abac"], "bac-"),
        (["ab", "abc"], "b--"),
        (["abcd", "axcd"], "b-d-"),
        (["ab", "ba", "ba"], "a-"),
        (["ab", "", "ab"], "b-"),
    ],
    ids=str,
)
def test_the_guess_after_each_unit_of_the_last_pass_with_a_dash_for_none(passes, guesses):
    forecast = Forecast()
    for units in passes:
        ours = "".join(forecast.next_after(unit) or "-" for unit in units)
        forecast.end_pass()
    assert ours == guesses
