import functools
import os
import subprocess
import sys
import time

import pytest

from benchmarks import records
from inductor_ext.measure import pool
from inductor_ext.measure.job import Job, Outcome
from tests.measure import fake_work

NEVER = 3600


@pytest.fixture
def run(tmp_path):
    def run(jobs, workers=1, seconds=NEVER):
        with pool.Pool(workers, {}, tmp_path, time.monotonic() + seconds) as running:
            return {job.name: result for job, result in running.run(jobs, lambda job: None)}

    return run


def job(name, work, *args, **settings):
    return Job("a part", name, functools.partial(work, *args), **settings)


def test_jobs_compile_side_by_side(run, tmp_path):
    a, b = tmp_path / "a", tmp_path / "b"
    results = run([job("a", fake_work.meets, a, b), job("b", fake_work.meets, b, a)], workers=2)
    assert [result.outcome for result in results.values()] == [Outcome.PASSED] * 2


def test_nothing_else_runs_while_a_job_is_timed(run, tmp_path):
    log = tmp_path / "log"
    run([job(name, fake_work.compiles_and_times, log, name) for name in "abcde"], workers=3)
    events = [line.split() for line in log.read_text().splitlines()]
    assert [name for event, name in events if event == "time"] == list("abcde")
    for position, (event, name) in enumerate(events):
        if event == "time":
            earlier = [each for each, _ in events[:position]]
            assert earlier.count("compile") == earlier.count("compiled")
            assert events[position + 1] == ["timed", name]


@pytest.mark.parametrize(
    ("trouble", "outcome", "kernels"),
    [
        (job("bad", fake_work.faults), Outcome.CRASHED, ("matmul_faulty",)),
        (job("bad", fake_work.dies), Outcome.CRASHED, ("matmul_deadly",)),
        (job("bad", fake_work.hangs_in_a_kernel), Outcome.HUNG, ("matmul_endless",)),
        (job("bad", fake_work.never_ends, patience_seconds=0.1), Outcome.HUNG, ()),
    ],
)
def test_a_fault_or_a_hang_costs_one_job_and_its_process(run, trouble, outcome, kernels):
    results = run([job("before", fake_work.passes), trouble, *(job(name, fake_work.passes) for name in "ab")])
    assert (results["bad"].outcome, results["bad"].kernels) == (outcome, kernels)
    assert (results["a"].outcome, results["a"].kernels) == (Outcome.PASSED, ())
    assert results["before"].detail != results["a"].detail == results["b"].detail, "these are process ids"


def test_the_deadline_stops_a_job_and_starts_no_other(run):
    results = run([job("slow", fake_work.never_ends), job("next", fake_work.passes)], seconds=0.5)
    assert {name: result.outcome for name, result in results.items()} == {"slow": Outcome.LATE}


def test_near_the_deadline_a_slow_compile_gives_way_to_what_is_ready(run, tmp_path, monkeypatch):
    monkeypatch.setattr(pool, "_USUAL_TIMING_SECONDS", 2 * NEVER)
    ready = job("ready", fake_work.compiles_and_times, tmp_path / "log", "ready")
    results = run([job("slow", fake_work.never_ends), ready], workers=2)
    assert (results["slow"].outcome, results["ready"].outcome) == (Outcome.LATE, Outcome.PASSED)


_SUPERVISOR = """
import functools, math, pathlib, sys
from inductor_ext.measure import job
from inductor_ext.measure import pool
from tests.measure import fake_work
fifo = pathlib.Path(sys.argv[1])
work = functools.partial(fake_work.holds_open, fifo)
list(pool.Pool(1, {}, fifo.parent, math.inf).run([job.Job("", "", work)], lambda job: None))
"""


def test_workers_die_with_a_run_that_is_killed(tmp_path):
    fifo = tmp_path / "fifo"
    os.mkfifo(fifo)
    with (
        subprocess.Popen([sys.executable, "-c", _SUPERVISOR, fifo], cwd=records.ROOT) as run,
        fifo.open() as held,
    ):
        run.kill()
        assert held.read() == "", "this returns once the worker has gone"
