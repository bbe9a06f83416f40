"""Pipeline parallelism: each rank has one stage of the model, and micro-batches flow through them.

    pipeline = Pipeline(stage, one_f_one_b(stages, micro_batches), loss_fn, boundary, group)
    pipeline.run(inputs, targets)  # once, or several times to accumulate
    loss = pipeline.finish()  # every `.grad` is now the mean over the micro-batches

Left out: runs without backward, several stages per rank, boundaries that change their shape, and a
tied weight that is frozen at one end only. And NCCL, which has no tags, and needs each send to be
started together with the opposite receive.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

Action = tuple[str, int]  # "F" for forward or "B" for backward, and the number of a micro-batch
Schedule = list[list[Action]]  # for each stage, what it does, in order


def naive(stages: int, micro_batches: int) -> Schedule:
    """Each micro-batch goes there and back before the next one starts."""
    return [[(kind, i) for i in range(micro_batches) for kind in "FB"] for _ in range(stages)]


def gpipe(stages: int, micro_batches: int) -> Schedule:
    """All the forwards, and then all the backwards."""
    return [[(kind, i) for kind in "FB" for i in range(micro_batches)] for _ in range(stages)]


def one_f_one_b(stages: int, micro_batches: int) -> Schedule:
    """A stage's forwards run just far enough ahead of its backwards to keep later stages busy."""
    schedule = []
    for ahead in reversed(range(stages)):
        turns = [(("F", i + ahead), ("B", i)) for i in range(-ahead, micro_batches)]
        schedule.append([(kind, i) for turn in turns for kind, i in turn if 0 <= i < micro_batches])
    return schedule


def timetable(schedule: Schedule) -> dict[tuple[int, Action], range]:
    """Return the ticks that each stage spends on each action: one for an F, and two for a B."""
    count = len(schedule[0]) // 2 if schedule else 0
    if not count or any(sorted(actions) != sorted(gpipe(1, count)[0]) for actions in schedule):
        raise ValueError("every stage must have one F and one B for each micro-batch, from 0 on")
    ticks: dict[tuple[int, Action], range] = {}
    left, free_at = {stage: list(todo) for stage, todo in enumerate(schedule)}, [0] * len(schedule)
    while waiting := {stage: todo[0] for stage, todo in left.items() if todo}:
        for stage, (kind, i) in waiting.items():
            sender = stage - 1 if kind == "F" else stage + 1
            needs = [(sender, (kind, i))] if sender in left else []
            needs += [(stage, ("F", i))] if kind == "B" else []
            if all(need in ticks for need in needs):
                start = max([free_at[stage], *(ticks[need].stop for need in needs)])
                free_at[stage] = start + (1 if kind == "F" else 2)
                ticks[stage, left[stage].pop(0)] = range(start, free_at[stage])
        if not any(action in ticks for action in waiting.items()):
            raise ValueError(f"the schedule would deadlock, with its stages at {waiting}")
    return ticks


class Pipeline:
    """Rank r of `group` runs stage r, and tensors like `boundary` pass between the stages."""

    def __init__(
        self,
        stage: nn.Module,
        schedule: Schedule,
        loss_fn: Callable[[Tensor, Tensor], Tensor],
        boundary: Tensor,
        group: dist.ProcessGroup | None = None,
        tied: Tensor | None = None,  # a weight of which the first and last stages have equal copies
    ) -> None:
        self.rank, self.last = dist.get_rank(group), dist.get_world_size(group) - 1
        if len(schedule) != self.last + 1:
            raise ValueError(f"the schedule has {len(schedule)} stages for {self.last + 1} ranks")
        self.ticks, self.actions = timetable(schedule), schedule[self.rank]
        self.stage, self.loss_fn, self.boundary, self.group = stage, loss_fn, boundary, group
        self.tied = tied if self.last and self.rank in (0, self.last) else None
        self.sending: dict[tuple[int, Action], Any] = {}  # by the receiver and what it will do
        self.loss, self.count = boundary.new_zeros((), dtype=torch.float64), 0

    def run(self, inputs: Tensor, targets: Tensor) -> None:
        """Cut a batch into micro-batches, and add their gradients to each `.grad`."""
        count = len(self.actions) // 2
        if len(inputs) % count:
            raise ValueError(f"{len(inputs)} sequences do not make {count} equal micro-batches")
        held = {}  # each micro-batch's input and output, and through them its activations
        for action in self.actions:
            self.finish_sends(before=self.ticks[self.rank, action].start)
            kind, i = action
            if kind == "F":
                held[i] = self.forward(action, inputs.chunk(count)[i], targets.chunk(count)[i])
            else:
                self.backward(action, *held.pop(i))
        self.finish_sends(before=torch.inf)
        self.count += count

    def forward(self, action: Action, inputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        x = self.receive(self.rank - 1, action).requires_grad_() if self.rank else inputs
        y = self.stage(x)
        if self.rank == self.last:
            y = self.loss_fn(y, targets)
            self.loss += y.detach()
        elif isinstance(y, Tensor):
            self.send(y.detach(), self.rank + 1, action)
        else:
            raise TypeError(
                f"the stage made a {type(y).__name__}: return one tensor like `boundary`"
            )
        return x, y

    def backward(self, action: Action, x: Tensor, y: Tensor) -> None:
        gradient = self.receive(self.rank + 1, action) if self.rank < self.last else None
        if y.requires_grad:  # the first stage may be frozen
            y.backward(gradient)
        if self.rank:
            self.send(x.grad, self.rank - 1, action)

    def receive(self, peer: int, action: Action) -> Tensor:
        message = self.boundary.new_empty(self.boundary.shape)
        dist.recv(message, group=self.group, group_src=peer, tag=action[1])
        return message

    def send(self, x: Any, peer: int, action: Action) -> None:
        """Do not wait: the peer may be sending to us at this very moment."""
        if (x.shape, x.dtype) != (self.boundary.shape, self.boundary.dtype):
            raise ValueError(f"the stage made {x.shape} of {x.dtype}, which is unlike `boundary`")
        request = dist.isend(x.contiguous(), group=self.group, group_dst=peer, tag=action[1])
        self.sending[peer, action] = request

    def finish_sends(self, before: float) -> None:
        """Free what was sent. It is safe to wait for a receive that the timetable has before us."""
        for receive in [r for r in self.sending if self.ticks[r].start < before]:
            self.sending.pop(receive).wait()

    def finish(self) -> float:
        """Turn the sums of all runs since the last call into means. Return the loss."""
        if not self.count:
            raise RuntimeError("there is nothing to finish: call `run` before each `finish`")
        if self.tied is not None and self.tied.grad is not None:
            ours, theirs = self.tied.grad, torch.empty_like(self.tied.grad)
            request: Any = dist.isend(ours, group=self.group, group_dst=self.last - self.rank)
            dist.recv(theirs, group=self.group, group_src=self.last - self.rank)
            request.wait()
            ours += theirs
        for gradient in (w.grad for w in self.stage.parameters() if w.grad is not None):
            gradient /= self.count
        dist.all_reduce(self.loss, group=self.group)
        loss, self.loss, self.count = self.loss.item() / self.count, torch.zeros_like(self.loss), 0
        return loss

    def clip_grad_norm_(self, max_norm: float, squared_norm: Any = None) -> Tensor:
        """Clip the whole model's gradient. Pass `squared_norm(weights)` if stages are split too."""
        counted = [w for w in self.stage.parameters() if not (self.rank and w is self.tied)]
        squares = (w.grad.double().square().sum() for w in counted if w.grad is not None)
        total = squared_norm(counted) if squared_norm else sum(squares, torch.zeros_like(self.loss))
        dist.all_reduce(total, group=self.group)
        for gradient in (w.grad for w in self.stage.parameters() if w.grad is not None):
            gradient *= (max_norm / (total.sqrt() + 1e-6)).clamp(max=1)
        return total.sqrt()
