"""The ring's sums are stock's. With whole numbers, their order does not matter."""

import pytest
import torch
import torch.distributed as dist
from sending import sends
from support import assert_same_bits

from minitrain.parallel import ring
from minitrain.parallel.ring import ring_all_reduce_, ring_reduce_scatter_


def ours_and_stock(collective, values):
    ours, stock = (values[dist.get_rank()].clone() for _ in range(2))
    collective(ours)
    dist.all_reduce(stock)
    return ours, stock


@pytest.mark.parametrize("length", [1, 2])
def test_on_three_ranks_reduce_scatter_leaves_row_r_of_the_sum_on_rank_r(on_ranks, length):
    values = torch.randint(100, (3, 3, length)).float()
    for rank, (ours, stock) in enumerate(on_ranks(3, ours_and_stock, ring_reduce_scatter_, values)):
        assert_same_bits({f"rank {rank}": ours[rank]}, {f"rank {rank}": stock[rank]})


@pytest.mark.parametrize("shape", [(3,), (1,), (), (4,), (2, 5)], ids=str)
def test_on_three_ranks_all_reduce_is_as_in_pytorch(on_ranks, shape):
    values = torch.randint(100, (3, *shape)).float()
    for rank, (ours, stock) in enumerate(on_ranks(3, ours_and_stock, ring_all_reduce_, values)):
        assert_same_bits({f"rank {rank}": ours}, {f"rank {rank}": stock})


def test_the_ring_takes_a_tensor_that_is_not_contiguous(on_ranks):
    def job():
        tensor = torch.arange(6).view(2, 3) * (1 + dist.get_rank())
        ring_all_reduce_(tensor.T)
        return tensor.tolist()

    assert on_ranks(3, job) == [[[0, 6, 12], [18, 24, 30]]] * 3


@pytest.mark.parametrize(("name", "floats"), [("ring_reduce_scatter_", 2), ("ring_all_reduce_", 4)])
def test_for_three_floats_on_three_ranks_each_sends_so_many_to_the_next(on_ranks, name, floats):
    seen = on_ranks(3, sends, getattr(ring, name), torch.ones(3, 1))
    assert seen == [{"to": {rank}, "bytes": {"send": 4 * floats}} for rank in (1, 2, 0)]
