"""`RandomState` turns the default generator back to an earlier moment."""

import torch
from hypothesis import given
from hypothesis import strategies as st
from support import assert_same_bits

from minitrain.activations.replay import RandomState


@given(st.integers(0, 5), st.integers(1, 5), st.integers(1, 2))
def test_the_same_numbers_come_again_as_often_as_it_is_restored(drawn_before, drawn_after, times):
    torch.rand(drawn_before)
    snapshot, first = RandomState(), torch.rand(drawn_after)
    for _ in range(times):
        snapshot.restore()
        what = "the numbers drawn after restore, and those drawn after the snapshot"
        assert_same_bits(torch.rand(drawn_after), first, what=what)


def test_taking_a_snapshot_changes_nothing():
    before = torch.get_rng_state()
    RandomState()
    assert_same_bits(torch.get_rng_state(), before, what="the generator's state, and its old one")


def test_two_snapshots_do_not_disturb_each_other():
    moments = [(RandomState(), torch.rand(2)) for _ in range(2)]
    for snapshot, drawn in [*moments, *reversed(moments)]:
        snapshot.restore()
        what = "the numbers drawn after restore, and those drawn after that same snapshot"
        assert_same_bits(torch.rand(2), drawn, what=what)
