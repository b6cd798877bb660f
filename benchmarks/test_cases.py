"""The pytest-benchmark suite: it plays back a run's samples, for that plugin's tables and files."""

import pytest

from benchmarks import records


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


@pytest.mark.benchmark(timer=_CLOCK.now)
@pytest.mark.parametrize("mode", records.MODES)
def test_case(record, contender, mode, benchmark):
    samples_us = record["contenders"][contender][mode]["samples_us"]
    benchmark.group = f"{record['case']}, {mode}" + ("" if record["measured"] else " (not measurements)")
    benchmark.pedantic(_CLOCK.advance, (iter(samples_us),), rounds=len(samples_us))
    assert 1e6 * benchmark.stats["median"] == pytest.approx(record["contenders"][contender][mode]["us"])
