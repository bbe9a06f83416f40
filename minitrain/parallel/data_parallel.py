"""Data parallelism: every rank has the whole model, and all apply the same gradient."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, Literal

import torch.distributed as dist
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge

from minitrain.marks import master_of
from minitrain.parallel.backward_pass import after_backward
from minitrain.parallel.bucket import Bucket, fill_buckets
from minitrain.parallel.collectives import broadcast_
from minitrain.parallel.guards.replicas import Replicas
from minitrain.parallel.structure import check_wrapping

BUCKET_BYTES = 4_000_000


class DataParallel(nn.Module):
    """Keep the ranks' copies of `module` equal, starting from rank 0's.

    When backward returns, each `.grad` is the `reduction` over the ranks, or None if no rank used
    the parameter. Gradients travel during backward, in buckets of about `bucket_bytes`. If the
    module has `MasterWeights`, it is the masters' gradients that are reduced.
    """

    def __init__(
        self,
        module: nn.Module,
        reduction: Literal["mean", "sum"] = "mean",
        bucket_bytes: int = BUCKET_BYTES,
    ) -> None:
        super().__init__()
        check_wrapping(module, reduction)
        self.module = module
        self._replicas = Replicas(module, Reducer(reduction == "mean", bucket_bytes))
        self._replicas.adopt()  # copies rank 0's parameters
        for name, buffer in module.named_buffers():
            broadcast_(buffer, f"copying rank 0's {name}")

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Call the module."""
        self._replicas.before_forward()  # it follows any change to the model
        return self._replicas.kept_alive_by(self.module(*args, **kwargs))

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """Accumulate gradients locally. The first backward outside this context reduces them."""
        reducer = self._replicas.reducer
        before, reducer.accumulating = reducer.accumulating, True
        try:
            yield
        finally:
            reducer.accumulating = before


class Reducer:
    """Send each bucket off as soon as backward has filled it and all those before it."""

    def __init__(self, mean: bool, bucket_bytes: int) -> None:
        self.mean, self.bucket_bytes = mean, bucket_bytes
        self.accumulating = False  # inside `no_sync`
        self.running = False  # inside a backward pass
        self.reduced: set[Tensor] = set()  # those whose `.grad` has all the ranks' terms
        self.watched: list[Any] = []
        self.nodes: list[Any] = []
        self.hooks: list[Any] = []

    def watch(self, weights: dict[str, Tensor]) -> None:
        """Hook into the nodes that add to `.grad`, unless these weights are watched already."""
        self.running = False  # an exception may have cut the last pass short
        watched = [(id(w), id(master_of(w)), w.shape, w.stride()) for w in weights.values()]
        if (
            watched == self.watched and _accumulators(weights) == self.nodes
        ):  # a cast makes new ones
            return
        for hook in self.hooks:
            hook.remove()
        self.watched, self.nodes, self.hooks = watched, [], []
        masters = {name: master_of(weight) for name, weight in weights.items()}
        self.buckets = fill_buckets(masters, self.bucket_bytes, self.mean)
        self.bucket_of = {p: i for i, bucket in enumerate(self.buckets) for p in bucket.parameters}
        # Keep the nodes alive. Otherwise autograd makes new ones, without our hooks.
        self.nodes = _accumulators(weights)
        for (name, master), node in zip(masters.items(), self.nodes, strict=True):
            arrived = partial(self.arrived, name, master)
            self.hooks += [node.register_prehook(self.begin), node.register_hook(arrived)]

    def begin(self, _: Any) -> None:
        if self.running:
            return
        self.running, self.sent = True, 0
        self.missing = [set(bucket.parameters) for bucket in self.buckets]
        after_backward(self.end)
        if not self.mean and dist.get_rank() != 0:
            for parameter in self.reduced.intersection(self.bucket_of):
                parameter.grad = None  # every rank has the sum so far, and it must count once
        self.reduced.difference_update(self.bucket_of)

    def arrived(self, name: str, parameter: Tensor, *_: Any) -> None:
        if self.accumulating:
            return
        if self.bucket_of[parameter] < self.sent:
            raise RuntimeError(
                f"{name} got a second gradient after its first was sent: in place of a "
                "reentrant checkpoint, use minitrain.recompute"
            )
        self.missing[self.bucket_of[parameter]].discard(parameter)
        while self.sent < len(self.buckets) and not self.missing[self.sent]:
            self.send(self.buckets[self.sent])

    def send(self, bucket: Bucket) -> None:
        bucket.scatter()
        if self.sent:  # the previous bucket has had time to arrive, so this should not block
            self.buckets[self.sent - 1].add_and_share()
        self.sent += 1

    def end(self) -> None:
        self.running = False
        if self.accumulating:
            return
        for bucket in self.buckets[self.sent :]:  # held up by a parameter that this rank never used
            self.send(bucket)
        self.buckets[-1].add_and_share()
        for bucket in self.buckets:
            bucket.finish()
        self.reduced.update(self.bucket_of)


def _accumulators(weights: dict[str, Tensor]) -> list[Any]:
    return [get_gradient_edge(weight).node for weight in weights.values()]
