"""Signals, turned into a request that all the ranks act on after the same step."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch

from minitrain.files import ScratchFile
from minitrain.parallel.collectives import from_every_rank
from minitrain.parallel.group import rank_and_count
from minitrain.terminal import CLOSED_PIPE

# Those that end a process, come from outside it, and can be caught. No system has them all.
NAMES = {"INT", "TERM", "HUP", "QUIT", "BREAK", "USR1", "USR2", "XCPU", "ALRM", "PWR"}
SIGNALS = [number for number in signal.Signals if number.name.removeprefix("SIG") in NAMES]
ANSWER = b"minitrain: stopping as soon as the run is saved. Ctrl-C twice stops it at once\n"


class StopRequest:
    """It is one byte of a file, so that a parent can write it and its ranks can see it."""

    def __init__(self) -> None:
        self._note = ScratchFile(bytes(1))

    def note(self, number: int) -> None:
        self._note.map()[0] = number

    @contextmanager
    def listening(self, answer: bool = False) -> Iterator[None]:
        """Note the signals in place of dying. A second Ctrl-C interrupts as usual."""

        def handle(number: int, _: Any) -> None:
            if answer:
                with suppress(OSError):  # `print` may be half way through a line, so not that
                    os.write(2, ANSWER)
            self.note(number)
            if number == signal.SIGINT:
                signal.signal(number, signal.default_int_handler)

        may_listen = threading.current_thread() is threading.main_thread()
        fatal = (signal.SIG_DFL, signal.default_int_handler)  # under nohup, SIGHUP stays ignored
        heard = [s for s in SIGNALS if may_listen and signal.getsignal(s) in fatal]
        before = {number: signal.signal(number, handle) for number in heard}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)

    @contextmanager
    def printing(self) -> Iterator[None]:
        """A closed pipe asks the run to stop. It can go on without any other output that fails."""
        try:
            yield
        except OSError as error:
            if isinstance(error, BrokenPipeError):
                self.note(CLOSED_PIPE)

    def agreed(self) -> int:
        """Return the number of a signal that any rank has heard of, or 0. Every rank must call."""
        heard = self._note.map()[0]
        if rank_and_count()[1] == 1:
            return heard
        return int(from_every_rank(torch.tensor(heard), "asking whether to stop").max())
