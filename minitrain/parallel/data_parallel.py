"""Data parallelism: every rank has the whole model, and all apply the same gradient.

`DataParallel` makes the copies equal. In each backward pass, its `Reducer` hears of the gradients
as they are finished, and sends them off in `Bucket`s while the rest are still being computed.

Li et al., PyTorch Distributed: https://arxiv.org/abs/2006.15704
"""

import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook
from torch.utils.weak import WeakIdKeyDictionary

from minitrain.common.master_links import link_of, master_of
from minitrain.common.nested import tensors_in
from minitrain.common.torch_internals import after_backward, clean_up_after_backward, in_backward
from minitrain.parallel.collectives import (
    ReduceScatter,
    add_up,
    broadcast_,
    peers,
    rank_and_count,
    start_all_gather,
)
from minitrain.parallel.layout import Layout
from minitrain.parallel.structure import Structure, check_wrapping

BUCKET_BYTES = 4_000_000


class DataParallel(nn.Module):
    """Keep the ranks' copies of `module` equal, starting from rank 0's.

    When backward returns, each `.grad` is the `reduction` over the ranks, or None if no rank used
    the parameter. Gradients travel during backward, in buckets of about `bucket_bytes`. If the
    module has `MasterWeights`, they travel in fp32.

    Parameters may be frozen and unfrozen later, but not added, replaced, cast or moved.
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
        for name, tensor in [*module.named_parameters(), *module.named_buffers()]:
            if link := link_of(tensor):  # a half weight, which is only its master rounded
                link.pass_on_writes()
                broadcast_(link.master, f"copying rank 0's master of {name}")
                link.copy_to_weight()
            else:
                broadcast_(tensor, f"copying rank 0's {name}")
        self._reducer = Reducer(module, reduction == "mean", bucket_bytes)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Call the module."""
        if torch.is_grad_enabled() and not in_backward():  # not for evaluation or recomputation
            self._reducer.structure.check()
            self._reducer.claim_weights()
        output = self.module(*args, **kwargs)
        for tensor in tensors_in(output):
            node: Any = tensor.grad_fn
            if node:  # have the graph keep the reducer alive, even if nobody keeps the wrapper
                node.metadata[self._reducer] = None
        return output

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """Accumulate gradients locally. The first backward outside this context reduces them."""
        before, self._reducer.accumulating = self._reducer.accumulating, True
        try:
            yield
        finally:
            self._reducer.accumulating = before


class Bucket:
    """An all-reduce of the `.grad` of `parameters`, in three steps. Backward goes on in between."""

    def __init__(self, name: str, parameters: list[Tensor], mean: bool) -> None:
        self.name, self.parameters, self.mean = name, parameters, mean
        self.layout = Layout(parameters, *rank_and_count())

    def scatter(self) -> None:
        """Move the gradients into one buffer, and start sending chunk r of it to rank r."""
        first, gradients = self.parameters[0], [p.grad for p in self.parameters]
        self.flat = self.layout.new_flat(first.dtype, first.device)  # (ranks, chunk)
        self.layout.fill(self.flat, gradients)
        inbox = torch.empty_like(self.flat[1:])  # (ranks - 1, chunk)
        used = [gradient is not None for gradient in gradients]
        self.scattering = ReduceScatter(self.flat, inbox, used, f"reducing {self.name}")
        for parameter in self.parameters:
            parameter.grad = None

    def add_and_share(self) -> None:
        """Add up this rank's chunk, and start sending the result to the others."""
        terms, self.used = self.scattering.wait()
        total = add_up(terms[1:], self.flat.dtype, onto=terms[0])
        self.flat[self.layout.rank] = total.div_(len(terms)) if self.mean else total
        self.sharing = start_all_gather(self.flat, f"sharing the sum of {self.name}")
        del self.scattering

    def finish(self) -> None:
        """Make views of the buffer the new gradients."""
        self.sharing.wait()
        totals = self.layout.unflatten(self.flat)
        for parameter, total, used in zip(self.parameters, totals, self.used, strict=True):
            # None, unlike zero, tells the optimizer to leave the parameter alone.
            parameter.grad = total if used else None
        del self.flat


def fill_buckets(parameters: dict[str, Tensor], capacity: int, mean: bool) -> list[Bucket]:
    """Start with the last parameter, whose gradient comes first, and go on to the first."""
    groups: list[list[str]] = []
    room, kind = 0, None
    for name, parameter in reversed(parameters.items()):
        if room <= 0 or kind != (parameter.dtype, parameter.device):
            groups.append([])
            room, kind = capacity, (parameter.dtype, parameter.device)
        groups[-1].append(name)
        room -= parameter.nbytes
    return [
        Bucket(f"the bucket of {names[0]}", [parameters[name] for name in names], mean)
        for names in groups
    ]


class Reducer:
    """Send each bucket off as soon as backward has filled it and all those before it.

    A backward pass calls `watch`, `begin`, `arrived` for each gradient, and `end`. It gets there
    through hooks on the weights, so it does not matter whether forward went through the wrapper.
    The buckets hold the weights' masters, and a weight that has none is its own.
    """

    def __init__(self, module: nn.Module, mean: bool, bucket_bytes: int) -> None:
        self.mean, self.bucket_bytes = mean, bucket_bytes
        self.structure = Structure(module, "DataParallel")
        named = module.named_parameters()
        self.weights: dict[str, Tensor] = {
            name: p for name, p in named if p.is_floating_point() or p.is_complex()
        }
        self.buckets: list[Bucket] = []
        self.bucket_of: dict[Tensor, int] = {}
        self.nodes: list[Any] = []
        self.node_hooks = ExitStack()
        self.accumulating = False  # inside `no_sync`
        self.is_watching = self.has_begun = False  # in the backward pass that is running
        self.reduced: set[Tensor] = set()  # those whose `.grad` has all the ranks' terms
        self.unsent: set[Tensor] = set()  # those that have accumulated under `no_sync`
        self.claim_weights()

    def claim_weights(self) -> None:
        """Take the weights over from any other wrapper, since two would undo each other's work."""
        for weight in self.weights.values():
            if weight not in _reducers:
                trains = weight.requires_grad  # torch refuses to hook a frozen weight
                weight.requires_grad_().register_hook(partial(_wake_reducer, weakref.ref(weight)))
                weight.requires_grad_(trains)
            _reducers[weight] = weakref.ref(self)

    def watch(self) -> None:
        """Get ready for the backward pass that has just reached its first weight."""
        if self.is_watching:
            return
        self.structure.check()
        ours = {name: w for name, w in self.weights.items() if _reducer_of(w) is self}
        self.arrange_buckets(ours)
        self.hook_nodes({name: w for name, w in ours.items() if w.requires_grad})
        self.is_watching = True
        self.step_hook = register_optimizer_step_pre_hook(self.refuse_step)
        clean_up_after_backward(self.stop_watching)

    def stop_watching(self) -> None:
        self.step_hook.remove()
        self.is_watching = self.has_begun = False

    def hook_nodes(self, weights: dict[str, Tensor]) -> None:
        """Hook the node of the graph that adds to each weight's `.grad`, unless that is done.

        A hook on that node runs after the user's own, which therefore see this rank's gradient.
        And it does not run for `torch.autograd.grad`, which leaves `.grad` alone.
        """
        nodes = [get_gradient_edge(weight).node for weight in weights.values()]
        if nodes == self.nodes:
            return
        self.node_hooks.close()
        self.nodes = nodes  # one that nobody holds would be made anew, without our hooks
        for (name, weight), node in zip(weights.items(), nodes, strict=True):
            arrived = partial(self.arrived, name, master_of(weight))
            self.node_hooks.enter_context(node.register_prehook(self.begin))
            self.node_hooks.enter_context(node.register_hook(arrived))

    def arrange_buckets(self, weights: dict[str, Tensor]) -> None:
        """Fill the buckets anew if other weights train now than in the last pass."""
        # What has accumulated must still be reduced, even if its weight has been frozen since.
        masters = {
            name: master_of(weight)
            for name, weight in weights.items()
            if weight.requires_grad or master_of(weight) in self.unsent
        }
        if set(masters.values()) != set(self.bucket_of):
            self.buckets = fill_buckets(masters, self.bucket_bytes, self.mean)
            self.bucket_of = {p: i for i, b in enumerate(self.buckets) for p in b.parameters}
            self.node_hooks.close()  # they report to the old buckets
            self.nodes = []

    def begin(self, _gradients: Any) -> None:
        if self.has_begun or not self.is_watching:
            return
        self.has_begun = True
        self.sent = 0  # counts the buckets that have left
        self.missing = [set(bucket.parameters) for bucket in self.buckets]
        after_backward(self.end)
        if not self.mean and dist.get_rank() != 0:
            for parameter in self.reduced.intersection(self.bucket_of):
                parameter.grad = None  # every rank has the sum so far, and it must count once
        self.reduced.difference_update(self.bucket_of)

    def arrived(self, name: str, parameter: Tensor, *_: Any) -> None:
        if self.accumulating or not self.is_watching:  # another wrapper may have taken over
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
        if self.accumulating:
            self.unsent.update(self.bucket_of)
            return
        for bucket in self.buckets[self.sent :]:  # held up by a parameter that this rank never used
            self.send(bucket)
        self.buckets[-1].add_and_share()
        for bucket in self.buckets:
            bucket.finish()
        self.reduced.update(self.bucket_of)
        self.unsent.clear()

    def refuse_step(self, optimizer: Optimizer, *_: Any) -> None:
        parameters = (p for group in optimizer.param_groups for p in group["params"])
        if any(parameter in self.bucket_of for parameter in parameters) and peers():
            raise RuntimeError(
                "a step inside backward would use this rank's gradient before it is reduced: step "
                "after backward, or use Sharded, which calls such hooks after the reduction"
            )

    def __reduce__(self) -> Any:
        """A copy starts afresh, since torch copies neither a weight's hooks nor its gradient."""
        self.structure.check()
        return Reducer, (self.structure.module, self.mean, self.bucket_bytes)


# For each weight, a weak reference to the reducer of the latest wrapper to be made or called. So a
# model whose wrapper is gone is plain again.
_reducers: Any = WeakIdKeyDictionary()


def _reducer_of(weight: Tensor | None) -> Reducer | None:
    return _reducers[weight]() if weight in _reducers else None


def _wake_reducer(weight: "weakref.ref[Tensor]", _gradient: Tensor) -> None:
    if reducer := _reducer_of(weight()):
        reducer.watch()


def is_replica(parameter: Tensor) -> bool:
    """Say whether `DataParallel` reduces the gradient of this weight, or of this master."""
    link = link_of(parameter)
    return _reducer_of(link.weight() if link else parameter) is not None
