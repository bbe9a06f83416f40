"""A failed test in a few plain lines, for a learner."""

import re
from typing import Any

import pytest


def pytest_assertrepr_compare(op: str, left: Any, right: Any) -> list[str]:
    """Tests put the learner's value on the left."""
    place, relation = [], "" if op == "==" else f"{op} "
    # The class is the tests' own, and those of the first releases have none.
    if type(left).__name__ == "PerRank" and op == "==" and len(left) == len(right):
        rank = next((r for r in range(len(left)) if left[r] != right[r]), 0)
        place, left, right = [f"on rank {rank}"], left[rank], right[rank]
    return ["", *place, f"yours:    {left!r}", f"expected: {relation}{right!r}"]


def case_of(node: Any, error: BaseException) -> str:
    """Give the test's parameters, and Hypothesis's example once it has shrunk that."""
    arguments = node.callspec.params if hasattr(node, "callspec") else {}
    case = [f"{name}={value!r}" for name, value in arguments.items()]
    for note in getattr(error, "__notes__", []):
        # Hypothesis gives each argument a line, and wraps a long value over further ones.
        lines = re.sub(r"\n( {5,}| {4}(?=[])}]))", " ", note).splitlines()
        case += [line.split("  #")[0].strip(" ,") for line in lines if "=" in line]
    return ", ".join(part for part in case if not part.startswith(("self=", "on_ranks=")))


def message_of(error: BaseException) -> str:
    if isinstance(error, AssertionError):
        lines = (line.strip() for line in str(error).splitlines())
        message = "\n".join(x for x in lines if x and not x.startswith(("assert", "+ ")))
        if "\nyours: " in message and "\nexpected: " in message:
            return f"Compared: {message}"
        return message or str(error)
    if isinstance(error, pytest.fail.Exception):
        return str(error).replace("DID NOT RAISE", "yours raised no error; expected")
    return f"{type(error).__name__}: {error}"
