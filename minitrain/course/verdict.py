"""Hearing from the process that runs the tests, and believing only what our own plugin signed."""

import hmac
import json
import os
import secrets
import socket
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import takewhile
from typing import NamedTuple

from minitrain.ranks.forks import Streams

REPORT_BYTES, STACK_BYTES = 4 << 20, 64 << 10  # what is sent beyond these is dropped


class Failure(NamedTuple):
    test: str
    case: str
    message: str
    trace: str


@dataclass
class Verdict:
    """What `testbed/reporter.py` said, up to the first failure. Tests go by pytest's names."""

    has_started: bool = False
    tests: list[str] = field(default_factory=list)
    passed: set[str] = field(default_factory=set)
    failure: Failure | None = None
    has_forgeries: bool = False
    stack: str = ""  # not signed, so it may explain a verdict and never decide one

    @property
    def all_passed(self) -> bool:
        return bool(self.tests) and self.passed.issuperset(self.tests) and not self.failure

    @property
    def reached(self) -> list[str]:
        """The tests before which every other has passed."""
        if self.failure and self.failure.test not in self.tests:  # while they were collected
            return []
        return self.tests[: 1 + len(list(takewhile(self.passed.__contains__, self.tests)))]


@contextmanager
def listening() -> Iterator[tuple[Streams, Verdict]]:
    """Yield the streams for a process. The verdict is filled in when the block ends."""
    key, verdict = secrets.token_hex(16).encode(), Verdict()
    key_out, key_in = os.pipe()
    os.write(key_in, key)
    os.close(key_in)
    try:
        with _channel(REPORT_BYTES) as (output, report), _channel(STACK_BYTES) as (errors, stack):
            yield (key_out, output, errors), verdict
    finally:
        os.close(key_out)
    verdict.stack = stack.decode(errors="replace").replace("\r\n", "\n")
    *lines, _ = bytes(report).split(b"\n")  # a kill may have cut the last one short
    for line in filter(None, lines):
        signature, _, text = line.partition(b" ")
        if signature != hmac.digest(key, text, "sha256").hex().encode():
            verdict.has_forgeries = True
        elif not verdict.failure:
            with suppress(ValueError, TypeError, RecursionError):  # somebody has found the key
                _note(verdict, text)


def _note(verdict: Verdict, text: bytes) -> None:
    match json.loads(text):
        case ["started", _]:
            verdict.has_started = True
        case ["tests", tests]:
            verdict.tests = list(map(str, tests))
        case ["passed", test]:
            verdict.passed.add(str(test))
        case ["failed", texts]:
            verdict.failure = Failure(*map(str, texts))


@contextmanager
def _channel(limit: int) -> Iterator[tuple[int, bytearray]]:
    """Yield a descriptor to write to, and the bytes that arrive.

    What went into a socket cannot be taken back, as it could from a file or, by /proc, a pipe.
    """
    if sys.platform == "win32":
        ours, theirs = os.pipe()
    else:
        ours, theirs = (end.detach() for end in socket.socketpair())
    received = bytearray()

    def receive() -> None:
        with open(ours, "rb", buffering=0) as source:
            while piece := source.read(1 << 16):
                received.extend(piece[: limit - len(received)])

    receiver = threading.Thread(target=receive, daemon=True)
    receiver.start()
    try:
        yield theirs, received
    finally:
        os.close(theirs)
        receiver.join(timeout=5)  # at once, unless an unconfined process has got away with its end
