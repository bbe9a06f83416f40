"""Running pytest, and telling the grader how each test went as soon as that is known.

The learner's code runs in this process, and can write wherever we can. So each line of the report
is signed, with a key that the grader sends before any of that code is imported.
"""

import faulthandler
import hmac
import json
import os
import sys
import traceback
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Any

import pytest
from hypothesis import is_hypothesis_test
from hypothesis.errors import UnsatisfiedAssumption

from . import failures

LONGEST = 20_000  # characters from each end of a message or a trace


def main() -> None:
    """The standard input has the key, the output takes the report, and the errors take a stack."""
    key, report, stack = os.read(0, 64), os.dup(1), os.dup(2)
    with open(os.devnull, "r+b") as nowhere:
        for stream in range(3):
            os.dup2(nowhere.fileno(), stream)
    # After a crash, or when time is up, the stack shows which line was running.
    faulthandler.enable(stack)
    faulthandler.dump_traceback_later(float(os.environ["MINITRAIN_SECONDS"]), file=stack, exit=True)

    with open(report, "wb") as output:

        def tell(kind: str, content: Any) -> None:
            text = json.dumps([kind, content]).encode()
            output.write(b"\n%s %s\n" % (hmac.digest(key, text, "sha256").hex().encode(), text))
            output.flush()

        tell("started", None)
        sys.exit(pytest.main(plugins=[Reporter(tell), failures]))


class Reporter:
    """A plugin for pytest. A test that is skipped, or expected to fail, has failed."""

    def __init__(self, tell: Callable[[str, Any], None]) -> None:
        self._tell = tell
        self._phases_passed: list[str] = []

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.skipped:
            self._skipped(report)

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        self._tell("tests", [item.nodeid for item in session.items])
        tests = {item.function for item in session.items if isinstance(item, pytest.Function)}
        for test in filter(is_hypothesis_test, tests):
            test.hypothesis.inner_test = _with_every_example(test.hypothesis.inner_test)

    def pytest_runtest_logstart(self) -> None:
        self._phases_passed = []

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.skipped:
            self._skipped(report)
        elif report.passed:
            self._phases_passed.append(report.when)
        if self._phases_passed == ["setup", "call", "teardown"]:
            self._tell("passed", report.nodeid)

    def pytest_exception_interact(self, node: pytest.Item | pytest.Collector, call: Any) -> None:
        error = call.excinfo.value
        if isinstance(error, pytest.Collector.CollectError):
            error = error.__cause__ or error
        case, trace = failures.case_of(node, error), "".join(traceback.format_exception(error))
        self._failed(node.nodeid, failures.message_of(error), case, trace)

    def _skipped(self, report: pytest.CollectReport | pytest.TestReport) -> None:
        why = report.longrepr[-1] if isinstance(report.longrepr, tuple) else "it called xfail"
        self._failed(report.nodeid, f"it could not run: {why}")

    def _failed(self, test: str, message: str, case: str = "", trace: str = "") -> None:
        self._tell("failed", [_shortened(text) for text in (test, case, message, trace)])


def _with_every_example(test: Callable[..., None]) -> Callable[..., None]:
    """Hypothesis drops an example on request. That is for a test to ask, and not for a solution."""
    solution = Path(os.environ["MINITRAIN_TASK_FILE"]).resolve()

    @wraps(test)
    def run(*args: Any, **kwargs: Any) -> None:
        try:
            return test(*args, **kwargs)
        except UnsatisfiedAssumption as error:
            frames = traceback.walk_tb(error.__traceback__)
            if any(Path(frame.f_code.co_filename) == solution for frame, _ in frames):
                raise AssertionError("your code told Hypothesis to drop this case") from error
            raise

    return run


def _shortened(text: str) -> str:
    return text if len(text) <= 2 * LONGEST else f"{text[:LONGEST]}\n{text[-LONGEST:]}"
