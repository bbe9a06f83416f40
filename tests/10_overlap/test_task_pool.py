"""The pool moves memory from one storage to the next, and allocates only when it must."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from minitrain.parallel.pool import CAN_LEND, Pool

pytestmark = pytest.mark.skipif(not CAN_LEND, reason="needs a newer torch, such as 2.13")


def borrowed(pool, size):
    storage = torch.UntypedStorage(0)
    pool.lend(storage, size)
    return storage


def test_memory_that_was_taken_back_is_lent_to_the_next_storage():
    pool = Pool()
    first = borrowed(pool, 8).fill_(7)
    address = first.data_ptr()
    pool.take_back(first)
    second = borrowed(pool, 8)
    assert (len(first), second.data_ptr(), second.tolist()) == (0, address, [7] * 8)


@given(st.lists(st.integers(1, 9), min_size=1, max_size=4), st.integers(1, 9))
def test_the_smallest_spare_that_fits_is_lent(spares, size):
    pool = Pool()
    for storage in [borrowed(pool, spare) for spare in spares]:
        pool.take_back(storage)
    assert len(borrowed(pool, size)) == min((s for s in spares if s >= size), default=size)


@given(st.lists(st.integers(1, 9) | st.just("take back"), max_size=12))
def test_loans_never_overlap_and_the_pool_has_as_many_pieces_as_were_ever_out_at_once(events):
    pool, loans, most = Pool(), [], 0
    for event in events:
        if event != "take back":
            loans.append(borrowed(pool, event))
        elif loans:
            pool.take_back(loans.pop(0))
        most = max(most, len(loans))
        assert len({loan.data_ptr() for loan in loans}) == len(loans)
        assert len(loans) + len(pool.spares) == most


def test_an_empty_storage_has_nothing_to_give_back():
    pool = Pool()
    pool.take_back(torch.UntypedStorage(0))
    assert len(pool.spares) == 0
