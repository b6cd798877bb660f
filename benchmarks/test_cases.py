"""The pytest-benchmark suite: one measurement for each case, and one test for each contender in it."""

import contextlib
import datetime

import pytest

from benchmarks import device, records
from benchmarks.measure import CONTENDERS, measure
from benchmarks.rehearsal import stand_in_cuda


class _Playback:
    """A clock that moves by given samples.

    pytest-benchmark would time one contender after another, by the host's clock. With this as its timer,
    its tables and files hold the interleaved device times instead.
    """

    def __init__(self):
        self._seconds = 0.0

    def now(self):
        return self._seconds

    def advance(self, samples_us):
        self._seconds += next(samples_us) / 1e6


_CLOCK = _Playback()


@pytest.fixture(scope="module")
def record(case, pytestconfig):
    rehearsal = pytestconfig.getoption("rehearse")
    with stand_in_cuda() if rehearsal else contextlib.nullcontext():
        record = measure(case, rehearsal) | {"environment": device.environment()}
    record |= {"measured": not rehearsal, "at": datetime.datetime.now(datetime.UTC).isoformat("T", "seconds")}
    records.append(pytestconfig.getoption("out") / records.CASES, record)
    return record


@pytest.mark.benchmark(timer=_CLOCK.now)
@pytest.mark.parametrize("mode", records.MODES)
@pytest.mark.parametrize("contender", CONTENDERS)
def test_case(record, contender, mode, request):
    result = record["contenders"][contender]
    if "failure" in result:
        pytest.fail(result["failure"], pytrace=False)
    if contender == "ours":
        assert result["accurate"], result["errors"]
    if request.config.pluginmanager.hasplugin("benchmark"):
        benchmark, samples_us = request.getfixturevalue("benchmark"), result[mode]["samples_us"]
        benchmark.group = f"{record['case']}, {mode}" + ("" if record["measured"] else " (not measurements)")
        benchmark.pedantic(_CLOCK.advance, (iter(samples_us),), rounds=len(samples_us))
