"""Messages between ranks, which travel in the background until someone waits for them."""

import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch.distributed as dist
from torch import Tensor

from minitrain.parallel.lockstep import OutOfStepError, RollCall
from minitrain.rank_state import own

Wait = Callable[[], None]  # returns when one transfer has ended
Observer = Callable[["Transfer", Wait], Wait]


def _under_way() -> deque[tuple["Transfer", Wait]]:
    """Transfers are awaited in the order in which they began.

    So if the ranks disagree, the error names the first disagreement. The queue also keeps a
    transfer's tensors alive while messages may still arrive, even if an exception has ended the
    code that started it.
    """
    return own("transfers under way", deque)


def _observers() -> list[Observer]:
    return own("observers of transfers", list)


class Transfer:
    """Start sending `outgoing[r]` to rank r, and receiving `incoming[r]` from it.

    The tensors all have one size, and must be left alone until `wait` returns. Every rank must
    start a transfer with the same `what`, such as "gathering blocks.0".
    """

    def __init__(self, what: str, outgoing: dict[int, Tensor], incoming: dict[int, Tensor]) -> None:
        self.what, self.done = what, not (outgoing or incoming)
        if self.done:
            return
        self.began = time.perf_counter()
        self.bytes_sent = sum(tensor.nbytes for tensor in outgoing.values())
        sample = next(iter((outgoing or incoming).values()))
        dtype = str(sample.dtype).removeprefix("torch.")
        self._roll_call = RollCall(f"{what} ({sample.numel():,} x {dtype})")
        tag = self._roll_call.tag
        # Receives go first. A peer sends only once it hears that we are ready to receive, and that
        # signal would otherwise queue behind our own outgoing data.
        messages = [dist.P2POp(dist.irecv, t, peer, tag=tag) for peer, t in incoming.items()]
        messages += [dist.P2POp(dist.isend, t, peer, tag=tag) for peer, t in outgoing.items()]
        with self._roll_call.awaiting(None):
            requests = dist.batch_isend_irecv(messages)
        # gloo returns one request per message, and NCCL a single one for them all.
        self._requests = list(zip([*incoming, *outgoing], requests, strict=False))
        wait: Wait = self._finish
        for observer in _observers():
            wait = observer(self, wait)
        _under_way().append((self, wait))

    def wait(self) -> None:
        """Return once everything has been sent and received."""
        while not self.done:
            if not _under_way():
                raise OutOfStepError(f"the ranks fell out of step before {self.what}")
            oldest, wait = _under_way()[0]
            try:
                wait()
            except OutOfStepError:
                _under_way().clear()
                raise
            _under_way().popleft()
            oldest.done = True

    def _finish(self) -> None:
        self._roll_call.check()
        while self._requests:
            peer, request = self._requests.pop(0)
            with self._roll_call.awaiting(peer):
                request.wait()


@contextmanager
def observing(observer: Observer) -> Iterator[None]:
    """Show `observer` the transfers that are under way, and each new one as it starts.

    It is also given the function that waits for that transfer, and returns one to use instead.
    """
    for index, (transfer, wait) in enumerate(list(_under_way())):
        _under_way()[index] = transfer, observer(transfer, wait)
    _observers().append(observer)
    try:
        yield
    finally:
        _observers().remove(observer)
