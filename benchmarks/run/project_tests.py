"""The project's own tests as jobs, one for each test, so that a fault costs one test."""

import contextlib
import functools
import io
import os
from unittest import mock

import pytest

from benchmarks.parts import NUMERICS, SANITISER
from inductor_ext.measure import watch
from inductor_ext.measure.bench import Bench
from inductor_ext.measure.job import Job, Outcome, Result

COLLECTION = "collecting the tests"

_SELECTIONS = {
    NUMERICS: ["tests", "-m", "(numerical or gpu) and not slow"],
    SANITISER: ["tests/ir/test_ring.py", "tests/ir/test_warps.py", "-m", "numerical"],
}
_PATIENCE_SECONDS = 240


class _Plugin:
    """Keeps pytest to one test if it is given one, and notes what pytest finds and reports."""

    def __init__(self, only=None):
        self._only, self.tests, self.reports = only, [], []

    def pytest_collection_modifyitems(self, items):
        items[:] = [item for item in items if self._only in (None, item.nodeid)]

    def pytest_collection_finish(self, session):
        self.tests = [item.nodeid for item in session.items]

    def pytest_runtest_logreport(self, report):
        self.reports.append(report)


def collect(part, keyword, rehearsal, link):
    """A job for each test of a part. The test suite simulates them all, so a rehearsal takes only one."""
    plugin = _Plugin()
    status, output = _pytest([*_SELECTIONS[part], "-k", keyword, "--collect-only", "-qq"], plugin)
    jobs = tuple(
        Job(part, test, functools.partial((rehearsal or Bench()).run, _run_test, test), _PATIENCE_SECONDS)
        for test in (plugin.tests[:1] if rehearsal else plugin.tests)
    )
    if status in (pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED):
        return Result(Outcome.COLLECTED, jobs=jobs)
    return Result(Outcome.FAILED, output, jobs=jobs)


def _run_test(test, bench, link):
    plugin = _Plugin(only=test)
    with watch.without_waiting(link):
        status, output = _pytest([test.partition("::")[0]], plugin)
    if status != pytest.ExitCode.OK:
        return Result(Outcome.FAILED, output)
    skips = [report.longreprtext for report in plugin.reports if report.skipped]
    return Result(Outcome.SKIPPED, skips[0]) if skips else Result(Outcome.PASSED)


def _pytest(arguments, plugin):
    """Its exit status and its output. It runs in this process, which has torch loaded already."""
    with (
        mock.patch.dict(os.environ, PYTEST_DISABLE_PLUGIN_AUTOLOAD="1", PYTEST_ADDOPTS=""),
        contextlib.redirect_stdout(io.StringIO()) as output,
        contextlib.redirect_stderr(output),
    ):
        status = pytest.main([*arguments, "-q", "--tb=short", "-p", "no:cacheprovider"], [plugin])
    return status, output.getvalue()
