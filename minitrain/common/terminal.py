"""All that the commands print goes through here, since much of it is text that others wrote."""

import os
import sys
import unicodedata
from contextlib import suppress
from typing import TextIO

CLOSED_PIPE = 13  # the number of SIGPIPE, which Python turns into `BrokenPipeError`


def printable(text: str) -> str:
    """Replace control codes, which a model can write as easily as letters, and a terminal obeys."""
    return "".join(
        "\ufffd" if unicodedata.category(c) == "Cc" and c not in "\n\t" else c for c in text
    )


def say(text: str = "", end: str = "\n") -> None:
    """Print at once. If that fails, raise `OSError` this one time, and print nothing from then."""
    _write(printable(text) + end, sys.stdout)


def warn(text: str) -> None:
    """Print to the standard error, if it is still there."""
    with suppress(OSError):
        _write(printable(text) + "\n", sys.stderr)


def _write(text: str, stream: TextIO) -> None:
    try:
        print(text, end="", file=stream, flush=True)
    except OSError:
        # The text stays in Python's buffer, and would fail again at every flush and at the exit.
        with suppress(OSError), open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), stream.fileno())
        raise
