"""Take a run's stages through pools of workers, and write each result as it comes."""

import itertools
import tempfile
import time

from benchmarks import records
from benchmarks.run.plan import Workers
from benchmarks.run.rehearsal import Rehearsal
from inductor_ext.measure.job import FAILURES, Outcome
from inductor_ext.measure.pool import Pool
from inductor_ext.runtime import profile

_DEFAULT_CONSTANTS = {profile.VARIABLE: ""}
_SANITISING = {"TRITON_INSTRUMENTATION_MODE": "consan", "CUDA_LAUNCH_BLOCKING": "1"}


class Runner:
    def __init__(self, folder, journal, workers, deadline, rehearsal):
        """`deadline` is a reading of `time.monotonic`."""
        self._folder, self._journal, self._workers = folder, journal, workers
        self._deadline, self._rehearsal = deadline, rehearsal

    def run(self, stages):
        self._journal.expect([job for stage in stages for job in stage.jobs])
        for kind, neighbours in itertools.groupby(stages, lambda stage: stage.workers):
            with (
                tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch,
                Pool(
                    self._workers, self._environment(kind, scratch), scratch, self._deadline, records.ROOT
                ) as pool,
            ):
                for stage in neighbours:
                    if self._seconds_left() > 0 and self._journal.due(stage.jobs):
                        print(f"\n== {stage.title}" + " (rehearsal: not measurements)" * self._rehearsal)
                        self._run_jobs(stage.jobs, pool)

    def _environment(self, kind, scratch):
        # Empty caches make compile times true, and keep out what another device's autotuning chose.
        caches = {"TORCHINDUCTOR_CACHE_DIR": f"{scratch}/inductor", "TRITON_CACHE_DIR": f"{scratch}/triton"}
        sanitising = _SANITISING if kind is Workers.SANITISING else {}
        return _DEFAULT_CONSTANTS | (Rehearsal.environment if self._rehearsal else caches) | sanitising

    def _run_jobs(self, jobs, pool):
        due, found, started_at = self._journal.due(jobs), [], {}

        def on_start(job):
            started_at[job.key] = time.monotonic()
            self._journal.note([job], Outcome.INTERRUPTED)  # This stands if the whole run is killed.

        for done, (job, result) in enumerate(pool.run(due, on_start), 1):
            for file, lines in itertools.groupby(result.findings, lambda pair: pair[0]):
                records.append(self._folder / file, *(line for _, line in lines))
            self._journal.expect(result.jobs)
            found += result.jobs
            seconds = round(time.monotonic() - started_at[job.key], 1)
            self._journal.note(
                [job], result.outcome, kernels=result.kernels, detail=result.detail, seconds=seconds
            )
            progress = f"[{done}/{len(due)}, {max(self._seconds_left(), 0):.0f} s left]"
            print(f"{progress} {result.outcome}: {job.name}", flush=True)
            if result.outcome in FAILURES:
                print(result.detail, flush=True)
        if found:
            self._run_jobs(found, pool)

    def _seconds_left(self):
        return self._deadline - time.monotonic()
