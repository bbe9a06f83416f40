"""Collectives on a ring, made of nothing but send and receive.

Every rank cuts its data into one chunk for each rank, and only ever sends to its right-hand
neighbour. All links are busy at once, and none carries much more than twice the data in all.
"""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor


def ring_reduce_scatter_(chunks: Tensor) -> None:
    """Leave the sum of every rank's chunk r in chunk r of rank r. The other chunks are spoiled."""
    rank, world_size = _place_in_ring(chunks)
    arrived = torch.empty_like(chunks[0])
    for hop in range(1, world_size):
        # A chunk sets out from the rank after its owner, and gains one term at each stop.
        _pass_on(chunks[(rank - hop) % world_size], arrived)
        chunks[(rank - hop - 1) % world_size] += arrived


def ring_all_gather_(chunks: Tensor) -> None:
    """Rank r has filled in chunk r. Fill in the others."""
    rank, world_size = _place_in_ring(chunks)
    for hop in range(world_size - 1):
        _pass_on(chunks[(rank - hop) % world_size], chunks[(rank - hop - 1) % world_size])


def ring_all_reduce_(tensor: Tensor) -> None:
    """Replace `tensor` with its sum over the ranks."""
    world_size, length = dist.get_world_size(), tensor.numel()
    chunks = F.pad(tensor.flatten(), (0, -length % world_size)).view(world_size, -1)
    ring_reduce_scatter_(chunks)
    ring_all_gather_(chunks)
    tensor.copy_(chunks.flatten()[:length].view_as(tensor))


def _pass_on(outgoing: Tensor, incoming: Tensor) -> None:
    """Send to the right and receive from the left, both at once.

    A send ends only when its receiver listens. If every rank sent first, none would ever listen.
    """
    rank, world_size = dist.get_rank(), dist.get_world_size()
    receive = dist.P2POp(dist.irecv, incoming, (rank - 1) % world_size)
    send = dist.P2POp(dist.isend, outgoing, (rank + 1) % world_size)
    for request in dist.batch_isend_irecv([receive, send]):
        request.wait()


def _place_in_ring(chunks: Tensor) -> tuple[int, int]:
    rank, world_size = dist.get_rank(), dist.get_world_size()
    if chunks.dim() < 2 or len(chunks) != world_size:
        shape = tuple(chunks.shape)
        raise ValueError(f"{world_size} ranks need a matrix of {world_size} rows, not {shape}")
    return rank, world_size
