"""A pytest plugin that notes each outcome as it comes, starts no test after a deadline, and resumes a run."""

import time
from pathlib import Path

import pytest

from benchmarks import records

_LATE = "the deadline has passed"


def pytest_addoption(parser):
    parser.addoption("--out", type=Path, required=True, help="the run's folder")
    parser.addoption("--deadline", type=float, default=float("inf"), help="in seconds since the epoch")
    parser.addoption("--resume", action="store_true", help="leave out what has passed in that folder")


def pytest_configure(config):
    if not hasattr(config, "workerinput"):  # xdist's workers report to their controller.
        config.pluginmanager.register(_Journal(config.getoption("out") / records.TESTS))


def pytest_collection_modifyitems(config, items):
    if config.getoption("resume"):
        outcomes = records.outcomes(config.getoption("out"))
        items[:] = [item for item in items if outcomes.get(item.nodeid) not in ("passed", "skipped")]


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    if time.time() > item.config.getoption("deadline"):
        pytest.skip(_LATE)


class _Journal:
    def __init__(self, file):
        self._file = file

    def pytest_runtest_logstart(self, nodeid):
        """This stands if the test hangs or takes the process down."""
        records.append(self._file, {"test": nodeid, "outcome": "interrupted"})

    def pytest_runtest_logreport(self, report):
        if report.when == "call" or not report.passed:
            outcome = "late" if report.skipped and _LATE in str(report.longrepr) else report.outcome
            records.append(self._file, {"test": report.nodeid, "outcome": outcome})
