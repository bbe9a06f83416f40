"""The collectives that the wrappers are made of. Their `chunks` has one row per rank.

Each rank sends straight to each other rank. That takes as many bytes as a ring, and lets a sum be
made in one place, in rank order. gloo's own would not do: its all-gather receives into a temporary
as large as all the chunks, and its reduce-scatter sends twice the bytes.
"""

from collections.abc import Iterable

import torch
from torch import Tensor

from minitrain.parallel.group import peers, rank_and_count
from minitrain.parallel.transfer import Transfer


def start_all_gather(chunks: Tensor, what: str) -> Transfer:
    """Rank r has filled in chunk r. Start filling in the others."""
    own = chunks[rank_and_count()[0]]
    return Transfer(what, dict.fromkeys(peers(), own), {peer: chunks[peer] for peer in peers()})


class ReduceScatter:
    """Start a reduce-scatter: send chunk r to rank r. The caller adds up what `wait` returns.

    The other ranks' chunks arrive in `inbox`, which has one row per peer. `used` says which
    parameters have a gradient on this rank, since in a chunk a missing gradient looks like zeros.
    """

    def __init__(self, chunks: Tensor, inbox: Tensor, used: list[bool], what: str) -> None:
        self.chunks, self.inbox = chunks, inbox
        self.used = torch.tensor([used] * len(chunks), device="cpu")
        start_all_gather(self.used, what)
        outgoing = {peer: chunks[peer] for peer in peers()}
        self.transfer = Transfer(what, outgoing, dict(zip(peers(), inbox, strict=True)))

    def wait(self) -> tuple[list[Tensor], list[bool]]:
        """Return each rank's version of our chunk, in rank order, and which parameters any used."""
        self.transfer.wait()
        rank, received = rank_and_count()[0], list(self.inbox)
        received.insert(rank, self.chunks[rank])
        return received, self.used.any(dim=0).tolist()


def add_up(terms: Iterable[Tensor], dtype: torch.dtype, onto: Tensor | None = None) -> Tensor:
    """Add the terms in order, as gradient accumulation in one process does, to get its bits."""
    terms = list(terms)
    if onto is None and len(terms) > 1 and terms[0].dtype == dtype:
        onto = terms.pop(0) + terms.pop(0)  # a new tensor already, which spares the copy
    for term in terms:
        onto = term.to(dtype, copy=True) if onto is None else onto.add_(term)
    assert onto is not None
    return onto


def from_every_rank(tensor: Tensor, what: str) -> Tensor:
    """Stack every rank's value of a small tensor."""
    chunks = torch.stack([tensor] * rank_and_count()[1])
    start_all_gather(chunks, what).wait()
    return chunks


@torch.no_grad()
def broadcast_(tensor: Tensor, what: str) -> None:
    """Give `tensor` the value that it has on rank 0."""
    dense = tensor.contiguous()
    if rank_and_count()[0] == 0:
        Transfer(what, dict.fromkeys(peers(), dense), {}).wait()
    else:
        Transfer(what, {}, {0: dense}).wait()
        tensor.copy_(dense)
