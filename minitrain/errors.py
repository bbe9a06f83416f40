"""The errors that a command turns into one line and an exit status."""

from typing import Any


class UserError(Exception):
    """Something that the user can mend. The message is one line: the cause, then the remedy."""


def is_out_of_memory(error: BaseException) -> bool:
    """On a CPU, torch raises a plain `RuntimeError`, so only the words can tell."""
    phrases = ("out of memory", "allocate memory", "not enough memory", "bad_alloc")
    said = isinstance(error, RuntimeError | OSError) and any(p in str(error) for p in phrases)
    return said or isinstance(error, MemoryError)


class RankError(RuntimeError):
    """A rank raised an exception, died or got stuck. The message names it, and says where.

    After `simulate`, `trace` has what the ranks had said to each other by then, and `original` is
    the exception that the rank raised, if it raised one.
    """

    trace: Any = None
    original: BaseException | None = None

    def __init__(self, rank: int, what_happened: str) -> None:
        super().__init__(rank, what_happened)
        self.rank = rank

    def __str__(self) -> str:
        return "rank {} {}".format(*self.args)


class Stopped(Exception):
    """A signal ended a run early, and the run was saved."""

    def __init__(self, message: str, signal: int) -> None:
        super().__init__(message)
        self.status = 128 + signal  # as a shell reports it
