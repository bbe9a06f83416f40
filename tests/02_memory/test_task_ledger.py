"""The ledger notes each storage once, and notices when it grows, shrinks or dies."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from minitrain.measure.ledger import Ledger


def changes(ledger):
    return [change for _, change in ledger.changes]


def test_a_new_storage_is_a_change_and_an_old_one_was_there_from_the_start():
    ledger, old, new = Ledger(), torch.ones(1), torch.ones(2)
    first = ledger.see(old.untyped_storage(), new=False)
    second = ledger.see(new.untyped_storage(), new=True)
    assert (ledger.opening, ledger.changes) == ({first: 4}, [(second, 8)])
    assert (first.size, second.size, first.device) == (4, 8, old.device)


@pytest.mark.parametrize("new", [True, False])
def test_a_view_leads_to_the_same_allocation_and_changes_nothing(new):
    ledger, x = Ledger(), torch.ones(4)
    allocation = ledger.see(x.untyped_storage(), new=True)
    assert ledger.see(x[2:].untyped_storage(), new) is allocation
    assert (ledger.opening, changes(ledger)) == ({}, [16])


@pytest.mark.parametrize("new", [True, False])
def test_memory_goes_when_the_last_view_does(no_collector, new):
    ledger, x = Ledger(), torch.ones(4)
    allocation, view = ledger.see(x.untyped_storage(), new), x[2:]
    del x
    assert allocation.size == 16
    del view
    assert (allocation.size, ledger.changes[-1:]) == (0, [(allocation, -16)])


@given(st.lists(st.integers(1, 5), max_size=20))
def test_a_storage_is_not_mistaken_for_a_dead_one_at_the_same_address(sizes):
    ledger, seen = Ledger(), set()
    for size in sizes:
        seen.add(ledger.see(torch.UntypedStorage(size), new=True))
    assert changes(ledger) == [change for size in sizes for change in (size, -size)]
    assert len(seen) == len(sizes)


def test_a_resized_storage_keeps_its_allocation():
    ledger, storage = Ledger(), torch.UntypedStorage(4)
    with ledger.open():
        allocation = ledger.see(storage, new=True)
        storage.resize_(0)
        storage.resize_(10)
        del storage
    assert ledger.changes == [(allocation, change) for change in (4, -4, 10, -10)]


def test_a_closed_ledger_notes_nothing_more():
    ledger, x = Ledger(), torch.ones(1)
    with ledger.open():
        ledger.see(x.untyped_storage(), new=True)
    del x
    assert changes(ledger) == [4]
