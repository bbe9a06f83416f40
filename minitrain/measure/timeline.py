"""A timeline of one rank: when it computes, when it waits, and when its transfers are under way."""

import json
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from minitrain.common.nested import tensors_in
from minitrain.common.rank_state import is_simulated, on_this_rank
from minitrain.common.torch_internals import in_backward
from minitrain.parallel.collectives import rank_and_count
from minitrain.parallel.transfer import Transfer, Wait, observing

LANES = ("compute", "waiting", "communication")


class Span(NamedTuple):
    """A stretch of time, in seconds on a clock that all the ranks of a machine share."""

    lane: str
    name: str
    start: float
    end: float


@dataclass
class Timeline:
    """What `record_timeline` saw. At any moment a rank is either computing or waiting."""

    rank: int
    spans: list[Span] = field(default_factory=list)

    def seconds(self, lane: str) -> float:
        """Return the time spent in "compute", "waiting" or "communication"."""
        if lane not in LANES:
            raise ValueError(f"lane must be one of {LANES}, not {lane!r}")
        return sum(span.end - span.start for span in self.spans if span.lane == lane)


@contextmanager
def record_timeline(*modules: nn.Module) -> Iterator[Timeline]:
    """Record a block of code. Compute is named after the one of `modules` that began last.

    It follows minitrain's own transfers, by the CPU's clock.
    """
    recorder = _Recorder()
    with ExitStack() as stack:
        for index, module in enumerate(modules):
            for handle in recorder.follow(module, f"{type(module).__name__} {index}"):
                stack.enter_context(handle)
        before_step = on_this_rank(lambda *_: recorder.mark("optimizer"))
        stack.enter_context(register_optimizer_step_pre_hook(before_step))
        stack.callback(recorder.close)
        stack.enter_context(observing(recorder.follow_transfer))
        yield recorder.timeline


def save_trace(timelines: Sequence[Timeline], path: str | Path) -> None:
    """Write the ranks' timelines in the Trace Event format, which Perfetto opens."""
    origin = min((span.start for timeline in timelines for span in timeline.spans), default=0)
    events: list[dict[str, Any]] = []
    for timeline in timelines:
        process = timeline.rank + 1  # to Perfetto, 0 is the idle process
        tracks = {lane: len(LANES) * process + index for index, lane in enumerate(LANES)}
        naming = {"ph": "M", "pid": process}
        events.append(naming | {"name": "process_name", "args": {"name": f"rank {timeline.rank}"}})
        for lane, track in tracks.items():
            events.append(naming | {"name": "thread_name", "tid": track, "args": {"name": lane}})
        for lane, name, *times in timeline.spans:
            start, end = (round(1e6 * (moment - origin)) for moment in times)
            place = {"ph": "X", "pid": process, "tid": tracks[lane], "cat": lane}
            events.append(place | {"name": name, "ts": start, "dur": end - start})
    Path(path).write_text(json.dumps({"traceEvents": events}), encoding="utf-8")


class _Recorder:
    def __init__(self) -> None:
        self.timeline = Timeline(rank_and_count()[0])
        self.doing, self.since = "other", time.perf_counter()
        self.link_free_since = self.since
        self.watcher, self.closed = ThreadPoolExecutor(1), False

    def mark(self, doing: str, lane: str = "compute", name: str | None = None) -> None:
        """End the span that has been open, and begin one for `doing`."""
        if self.closed:
            return
        now = time.perf_counter()
        self.timeline.spans.append(Span(lane, name or self.doing, self.since, now))
        self.doing, self.since = doing, now

    def follow(self, module: nn.Module, name: str) -> list[Any]:
        def before(*_: Any) -> None:
            self.mark(f"{'recompute' if in_backward() else 'forward'} {name}")

        def after(_module: nn.Module, _inputs: Any, output: Any) -> None:
            for tensor in [t for t in tensors_in(output) if t.requires_grad][:1]:
                tensor.register_hook(lambda _: self.mark(f"backward {name}"))

        return [module.register_forward_pre_hook(before), module.register_forward_hook(after)]

    def follow_transfer(self, transfer: Transfer, wait: Wait) -> Wait:
        """The only way to learn when a transfer ends is to wait for it, so a thread does that."""
        what, began = transfer.what, transfer.began

        def watch() -> None:
            wait()
            start, end = max(began, self.link_free_since), time.perf_counter()
            self.timeline.spans.append(Span("communication", what, start, end))
            self.link_free_since = end

        def wait_and_note() -> None:
            self.mark(self.doing)
            finish()
            self.mark(self.doing, "waiting", what)

        # A simulated rank's transfer ends only when that rank itself waits for it.
        finish = watch if is_simulated() else self.watcher.submit(watch).result
        return wait_and_note

    def close(self) -> None:
        self.mark("")
        self.closed = True  # a transfer may still be awaited, after the timeline has been read
        self.watcher.shutdown()
