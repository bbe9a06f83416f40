"""The pytest plugin through which `mt.check` runs a page's graded tests, on simulated ranks."""

import io
import re
import sys
from contextlib import redirect_stderr, redirect_stdout
from functools import wraps
from pathlib import Path

import pytest
from hypothesis import is_hypothesis_test, settings
from per_rank import PerRank
from seeded import one_thread_and_a_seed, seed_examples, use_profile  # noqa: F401

from minitrain import RankError, simulate
from minitrain.course.testbed.failures import (
    case_of,
    message_of,
    pytest_assertrepr_compare,  # noqa: F401
)

pytest.register_assert_rewrite("support")


class Attempt:
    """`page` stands in for the module that the tests import. `listener` hears how they go."""

    def __init__(self, page, listener):
        self.page, self.listener = page, listener
        self.prints, self.trace = io.StringIO(), None

    def pytest_configure(self, config):
        before = settings.get_current_profile_name()
        config.add_cleanup(lambda: settings.load_profile(before))
        use_profile()

    def pytest_collection_modifyitems(self, items):
        seed_examples(items)
        for item in items:
            item.module.page = self.page
        for test in {item.function for item in items if is_hypothesis_test(item.obj)}:
            test.hypothesis.inner_test = self._afresh(test.hypothesis.inner_test)
        for module in list(sys.modules.values()):
            if Path(vars(module).get("__file__") or "").is_relative_to(Path(__file__).parent):
                module.__tracebackhide__ = True  # so that errors show the reader's lines, not ours

    def _afresh(self, test):
        """Hypothesis ends with the smallest example that fails. Keep the prints of that alone."""

        @wraps(test)
        def run(*args, **kwargs):
            self._forget()
            return test(*args, **kwargs)

        return run

    def _forget(self):
        self.prints.truncate(self.prints.seek(0))
        self.trace = None

    @pytest.fixture(scope="session")
    def on_ranks(self):
        def run(world_size, fn, *args):
            try:
                results = simulate(fn, *args, world_size=world_size)
            except RankError as error:
                self.trace = error.trace
                raise
            self.trace = results.trace
            return PerRank(results)

        return run

    def pytest_runtest_setup(self, item):
        self.item = item
        if not self.listener.begins(item.cls.__name__):
            pytest.skip("this stage has failed already")

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self):
        self._forget()
        with redirect_stdout(self.prints), redirect_stderr(self.prints):
            return (yield)

    def pytest_runtest_logreport(self, report):
        if report.when == "call" and report.passed:
            self.listener.passes()

    def pytest_exception_interact(self, node, call):
        if not isinstance(node, pytest.Function):
            self.listener.cannot_run(call.excinfo.value)
            return
        self._tell(node, call.excinfo.value)

    def pytest_keyboard_interrupt(self, excinfo):
        self._tell(getattr(self, "item", None), excinfo.value)

    def _tell(self, item, error):
        claim = item.originalname.removeprefix("test_").replace("_", " ") if item else ""
        claim = re.sub(r"(rank \d)s\b", r"\1's", claim)
        inner = getattr(error, "original", None) or error
        words = message_of(inner), self.prints.getvalue(), self.trace
        self.listener.fails(error, claim, case_of(item, error), *words)
