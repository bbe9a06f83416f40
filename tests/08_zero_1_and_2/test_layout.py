"""The ranks' shards of a parameter, put end to end, are the parameter."""

import torch
from hypothesis import given
from hypothesis import strategies as st
from support import assert_same_bits

from minitrain.parallel.layout import Layout

shapes = st.lists(st.lists(st.integers(1, 6), max_size=3).map(torch.Size), min_size=1, max_size=4)


def laid_out(shapes, nproc):
    """Return numbered parameters, a buffer of them, and each rank's shards of that."""
    full_weights = [
        100.0 * i + torch.arange(shape.numel()).view(shape) for i, shape in enumerate(shapes)
    ]
    layouts = [Layout(full_weights, rank, nproc) for rank in range(nproc)]
    flat = layouts[0].fill(torch.full((nproc, layouts[0].shard_size), -1.0), full_weights)
    return full_weights, flat, [layout.own_shards(flat) for layout in layouts]


@given(shapes, st.integers(1, 5))
def test_every_element_is_in_one_shard_and_padding_in_none(shapes, nproc):
    full_weights, _, ranks = laid_out(shapes, nproc)
    joined = [torch.cat([s.flatten() for s in shards]) for shards in zip(*ranks, strict=True)]
    what = "the ranks' shards of each parameter, end to end, and the parameter"
    assert_same_bits(joined, [whole.flatten() for whole in full_weights], what=what)


def test_one_layout_cuts_whichever_chunk_it_is_given():
    layout = Layout([torch.empty(4)], 1, 2)  # rank 1 of 2
    chunks = [torch.tensor([1, 2]), torch.tensor([3, 4])]
    shards = [layout.shards(chunk)[0].flatten().tolist() for chunk in chunks]
    assert shards == [[1, 2], [3, 4]], "rank 1's shard of four elements, in each of two chunks"


@given(shapes, st.integers(1, 5))
def test_shards_are_views_of_the_chunk(shapes, nproc):
    _, flat, ranks = laid_out(shapes, nproc)
    flat.zero_()
    left = sum(shard.count_nonzero().item() for shards in ranks for shard in shards)
    assert left == 0, "the shards' elements that are not zero, once the buffer has been zeroed"


@given(shapes, st.integers(1, 5))
def test_a_shard_has_as_many_dimensions_as_its_parameter(shapes, nproc):
    for shards in laid_out(shapes, nproc)[2]:
        empty = [int(shard.numel() == 0) for shard in shards]  # which no scalar can be
        expected = list(map(max, map(len, shapes), empty))
        assert [s.dim() for s in shards] == expected, "the dim() of each of a rank's shards"
