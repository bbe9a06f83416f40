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
    assert ledger.opening == {first: 4}, "`opening`, after an old storage of 4 bytes and a new one"
    assert ledger.changes == [(second, 8)], "`changes`, after an old storage and a new one of 8"
    assert (first.size, second.size) == (4, 8), "the old allocation's size, and the new one's"
    assert first.device == old.device, "the allocation's device, and its storage's"


@pytest.mark.parametrize("new", [True, False])
def test_a_view_leads_to_the_same_allocation_and_changes_nothing(new):
    ledger, x = Ledger(), torch.ones(4)
    allocation = ledger.see(x.untyped_storage(), new=True)
    again = ledger.see(x[2:].untyped_storage(), new)
    assert again is allocation, "the allocation of a view, and the very one of its tensor"
    what = "`opening` and the bytes in `changes`, after one new storage was seen twice"
    assert (ledger.opening, changes(ledger)) == ({}, [16]), what


def test_an_old_storage_stays_old_when_an_operation_returns_it():
    ledger, x = Ledger(), torch.ones(4)
    allocation = ledger.see(x.untyped_storage(), new=False)
    ledger.see(x.neg_().untyped_storage(), new=True)
    what = "`opening` and `changes`, after one storage was seen as old and then as new"
    assert (ledger.opening, ledger.changes) == ({allocation: 16}, []), what


@pytest.mark.parametrize("new", [True, False])
def test_memory_goes_when_the_last_view_does(no_collector, new):
    ledger, x = Ledger(), torch.ones(4)
    allocation, view = ledger.see(x.untyped_storage(), new), x[2:]
    del x
    assert allocation.size == 16, "the allocation's size while a view is still alive"
    del view
    assert allocation.size == 0, "the allocation's size once the last view has gone"
    assert ledger.changes[-1:] == [(allocation, -16)], "the last change, once that view has gone"


@given(st.lists(st.integers(1, 5), max_size=20))
def test_a_storage_is_not_mistaken_for_a_dead_one_at_the_same_address(sizes):
    ledger, seen = Ledger(), set()
    for size in sizes:
        seen.add(ledger.see(torch.UntypedStorage(size), new=True))
    expected = [change for size in sizes for change in (size, -size)]
    assert changes(ledger) == expected, "the bytes in `changes`, as each storage comes and goes"
    assert len(seen) == len(sizes), "the number of allocations, and of storages"


def test_a_resized_storage_keeps_its_allocation():
    ledger, storage = Ledger(), torch.UntypedStorage(4)
    with ledger.open():
        allocation = ledger.see(storage, new=True)
        for size in (0, 10):
            storage.resize_(size)
            ledger.notice_resizes()
        del storage
    expected = [(allocation, change) for change in (4, -4, 10, -10)]
    assert ledger.changes == expected, "`changes`, as 4 bytes become 0, become 10 and are freed"


@pytest.mark.parametrize("seen_again_as_new", [False, True])
def test_an_old_storage_that_grows_keeps_its_opening_size(seen_again_as_new):
    ledger, x = Ledger(), torch.ones(1)
    allocation = ledger.see(x.untyped_storage(), new=False)
    ledger.see(x.resize_(3).untyped_storage(), new=seen_again_as_new)
    what = "`opening` and the bytes in `changes`, after an old storage grew from 4 bytes to 12"
    assert (ledger.opening, changes(ledger)) == ({allocation: 4}, [8]), what


def test_a_closed_ledger_notes_nothing_more():
    ledger, x = Ledger(), torch.ones(1)
    with ledger.open():
        ledger.see(x.untyped_storage(), new=True)
    del x
    assert changes(ledger) == [4], "the bytes in `changes`, if the storage dies after the end"


def test_two_ledgers_keep_their_own_accounts_of_one_storage():
    outer, inner, x = Ledger(), Ledger(), torch.ones(1)
    with outer.open():
        outer.see(x.untyped_storage(), new=True)
        with inner.open():
            allocation = inner.see(x.untyped_storage(), new=False)
        del x
    assert changes(outer) == [4, -4], "the bytes in `changes` of the ledger that stayed open"
    what = "`opening` and `changes` of the ledger that opened later and closed earlier"
    assert (inner.opening, inner.changes) == ({allocation: 4}, []), what
