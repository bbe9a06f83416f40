"""The pytest plugin through which `minitrain course` learns how a task's tests went.

It does not import minitrain, which is the learner's and may be broken.
"""

import faulthandler
import json
import os
import traceback
from pathlib import Path

import pytest
from failures import case_of, message_of, pytest_assertrepr_compare  # noqa: F401

FOLDER = Path(os.environ["MINITRAIN_VERDICT"])
verdict = {"tests": 0, "passed": 0, "begun": [], "failure": None}

# After a crash, or when time is up, this file shows which line was running.
stack = (FOLDER / "stack.txt").open("w")
faulthandler.enable(stack)
faulthandler.dump_traceback_later(float(os.environ["MINITRAIN_SECONDS"]), file=stack, exit=True)


def pytest_runtest_logstart(nodeid):
    """Save at once, so that a crash or a deadlock does not cost the stages before it."""
    if not verdict["failure"]:
        verdict["begun"].append(nodeid)
        save()


def pytest_runtest_logreport(report):
    verdict["passed"] += report.when == "call" and report.passed
    if report.skipped:
        note_failure(report.nodeid, message=f"it could not run: {report.longrepr[-1]}")


def pytest_exception_interact(node, call):
    error = call.excinfo.value
    if isinstance(error, pytest.Collector.CollectError):
        error = error.__cause__ or error
    trace = "".join(traceback.format_exception(error))
    note_failure(node.nodeid, message_of(error), case_of(node, error), trace)


def note_failure(test, message, case="", trace=""):
    failure = {"test": test, "case": case, "message": message, "trace": trace}
    verdict["failure"] = verdict["failure"] or failure


def pytest_sessionfinish(session):
    verdict["tests"] = session.testscollected
    save()


def save():
    (FOLDER / "verdict.json").write_text(json.dumps(verdict), encoding="utf-8")
