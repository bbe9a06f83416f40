"""`mt.your_turn`: the check under a notebook's exercise, which answers in the cell."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from minitrain.common.terminal import say
from minitrain.errors import RankError

NOT_WRITTEN = "Not written yet. Put your code in the place of `raise NotImplementedError`."
CORRECT = "Correct."


class _Differs(Exception):
    """It ends a check at the first wrong value."""


@contextmanager
def your_turn() -> Iterator[Callable[..., None]]:
    """Check an exercise, and print how it went. A blank or a wrong value does not stop Run All.

    It gives you `expect(yours, expected, what, tolerance=0)`, which compares numbers, tensors,
    or lists and dicts of them. `what` names the value. `tolerance` is relative and absolute::

        with mt.your_turn() as expect:
            expect(double(2), 4, "twice 2")
    """
    compared = []

    def expect(yours: Any, expected: Any, what: str, tolerance: float = 0) -> None:
        compared.append(what)
        if not _is_same(yours, expected, tolerance):
            raise _Differs(f"Not yet: {what}\n  yours:    {yours!r}\n  expected: {expected!r}")

    try:
        yield expect
    except Exception as error:
        cause = error.original if isinstance(error, RankError) else error
        if isinstance(cause, _Differs):
            say(str(cause))
        elif is_blank(cause):
            say(NOT_WRITTEN)
        else:
            raise  # the reader's own error, with its traceback for %debug
    else:
        if not compared:
            raise RuntimeError("this check has compared nothing: call expect inside it")
        say(CORRECT)


def is_blank(error: BaseException | None) -> bool:
    """torch raises this type too, for an operation that it lacks, but never without a message."""
    return isinstance(error, NotImplementedError) and not error.args


def _is_same(yours: Any, expected: Any, tolerance: float) -> bool:
    yours, expected = (x.tolist() if isinstance(x, torch.Tensor) else x for x in (yours, expected))
    if isinstance(expected, dict):
        return (
            isinstance(yours, dict)
            and yours.keys() == expected.keys()
            and all(_is_same(yours[key], expected[key], tolerance) for key in expected)
        )
    if isinstance(expected, list | tuple):
        return (
            isinstance(yours, list | tuple)
            and len(yours) == len(expected)
            and all(_is_same(*pair, tolerance) for pair in zip(yours, expected, strict=True))
        )
    if isinstance(yours, int | float) and isinstance(expected, int | float):
        both_nan = math.isnan(yours) and math.isnan(expected)
        return both_nan or math.isclose(yours, expected, rel_tol=tolerance, abs_tol=tolerance)
    return bool(yours == expected)
