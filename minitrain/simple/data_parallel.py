"""Data parallelism: every rank has the whole model and its own data, and all take the same step.

    dist.init_process_group("gloo")  # in each process that torchrun has started
    model = DataParallel(model)
    loss_of(model, this_ranks_batch).backward()  # every `.grad` is now the mean over the ranks
    optimizer.step()

The copies start equal, by a broadcast, and stay equal because all apply the same gradient. A hook
on each parameter reports when its gradient is finished. Gradients are packed into buckets, since
each message has a fixed cost, and a full bucket is all-reduced while backward goes on.

Left out, and where the engine in minitrain/parallel/ has it:
- parameters that get no gradient, which this page refuses: data_parallel.py
- parameters that are frozen or unfrozen after wrapping: data_parallel.py
- parameters of several types, and gradients that are not held twice on their way: data_parallel.py
- a sum in rank order, whose bits on any number of ranks are those of one process: collectives.py
- an error that says what each rank was doing, when they fall out of step: transfer.py
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves


class DataParallel(nn.Module):
    """Keep the ranks' copies of `module` equal, starting from rank 0's.

    If the module has master weights, pass them as `masters`, since they too must start equal.
    """

    def __init__(
        self, module: nn.Module, masters: Iterable[Tensor] = (), bucket_bytes: int = 4_000_000
    ) -> None:
        super().__init__()
        self.module = module
        masters = list(masters)
        weights = [weight for weight in module.parameters() if weight.requires_grad]
        # `MasterWeights` sets `grad_dtype` to None, so that a half weight can have an fp32 `.grad`.
        if not masters and any(weight.grad_dtype is None for weight in weights):
            raise ValueError(
                "the module has master weights: pass their `parameters()` as `masters`"
            )
        for tensor in [*module.parameters(), *module.buffers(), *masters]:
            dist.broadcast(tensor.detach(), src=0)

        parameters = masters or weights
        self.buckets = fill_buckets(parameters, bucket_bytes)
        for weight, parameter in zip(weights, parameters, strict=True):
            weight.register_post_accumulate_grad_hook(partial(self.on_gradient, parameter))

        self.syncing = True
        self.finished: set[Tensor] = set()  # the parameters that this backward is done with
        self.sent: set[Tensor] = set()  # those of them whose bucket is on its way
        self.started = 0  # how many of the buckets are on their way

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        self.check_all_averaged()  # in case the last backward passed none of the hooks below
        result = self.module(*args, **kwargs)
        for output in tree_leaves(result):  # this looks inside tuples, lists and dicts
            if isinstance(output, Tensor) and output.requires_grad:
                output.register_hook(self.check_when_backward_ends)
        return result

    def check_when_backward_ends(self, _gradient: Tensor) -> None:
        torch.autograd.Variable._execution_engine.queue_callback(self.check_all_averaged)

    def check_all_averaged(self) -> None:
        """A gradient that still waits for others is this rank's own, and must not be applied."""
        if self.finished:
            raise RuntimeError(
                "backward left a parameter without a gradient: freeze it. "
                "Or a reentrant checkpoint gave one a second gradient: pass use_reentrant=False"
            )

    def on_gradient(self, parameter: Tensor, _weight: Tensor) -> None:
        """Backward calls this as each gradient is finished."""
        if not self.syncing or parameter.grad is None:  # a `Function` may return None for it
            return
        if parameter in self.sent:  # the mean that comes back would overwrite the new term
            raise RuntimeError(
                "a parameter got a second gradient after its first was sent, "
                "as it can under a reentrant checkpoint: pass use_reentrant=False"
            )
        self.finished.add(parameter)

        # Collectives are matched by their order alone, so a full bucket must wait for its turn.
        for bucket in self.buckets[self.started :]:
            if not self.finished.issuperset(bucket.parameters):
                return
            bucket.start_all_reduce()
            self.sent.update(bucket.parameters)
            self.started += 1

        # That was the last gradient, so there is no computing left to hide the transfers behind.
        for bucket in self.buckets:
            bucket.finish_all_reduce()
        self.finished, self.sent, self.started = set(), set(), 0

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """Accumulate gradients locally. The first backward outside this context reduces the sum."""
        before, self.syncing = self.syncing, False
        try:
            yield
        finally:
            self.syncing = before


class Bucket:
    """Parameters whose gradients travel in one message."""

    def __init__(self, parameters: list[Any]) -> None:
        self.parameters = parameters

    def start_all_reduce(self) -> None:
        """Lay the gradients end to end, and start summing them over the ranks."""
        self.flat = torch.cat([parameter.grad.flatten() for parameter in self.parameters])
        self.work = dist.all_reduce(self.flat, async_op=True)

    def finish_all_reduce(self) -> None:
        """Wait for the sum, and make each gradient the mean."""
        self.work.wait()
        gradients = [parameter.grad for parameter in self.parameters]
        totals = self.flat.split([gradient.numel() for gradient in gradients])
        for gradient, total in zip(gradients, totals, strict=True):
            gradient.copy_(total.view_as(gradient) / dist.get_world_size())
        del self.flat, self.work


def fill_buckets(parameters: Iterable[Tensor], bucket_bytes: int) -> list[Bucket]:
    """Go from the last parameter to the first, which is about the order of backward."""
    buckets: list[Bucket] = []
    room = 0
    for parameter in reversed(list(parameters)):
        if room <= 0:
            buckets.append(Bucket([]))
            room = bucket_bytes
        buckets[-1].parameters.append(parameter)
        room -= parameter.nbytes
    return buckets
