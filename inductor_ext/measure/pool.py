"""Run jobs in worker processes: side by side while they compile, and alone while they time.

    worker 1   compile        | time |      |      | compile
    worker 2   compile------- |      | time |      | compile--
    worker 3   compile--      |      |      | time | compile

A job that calls `wait_until_alone` stands still until all the others have too, or have ended. They are then
let go one at a time, and no new job starts until the last has ended. A worker that faults or hangs is killed.
"""

import collections
import contextlib
import math
import multiprocessing.connection
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from inductor_ext.measure import worker
from inductor_ext.measure.job import FATAL, Job, Outcome, Result

_USUAL_TIMING_SECONDS = 6
_MOST_TIMING_SECONDS = 90
_DYING_SECONDS = 10
_LONGEST_SLEEP_SECONDS = 0.5
_ONE_CORE_EACH = {"TORCHINDUCTOR_COMPILE_THREADS": "1", "OMP_NUM_THREADS": "1"}


class _Worker:
    """A process, and what it has said about its job."""

    def __init__(self, environment: Mapping[str, str], lock_file: str, folder: str | None) -> None:
        self.connection, theirs = multiprocessing.Pipe()
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-P", worker.__file__, str(theirs.fileno()), lock_file],
                cwd=folder,
                env={
                    **os.environ,
                    "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
                    **environment,
                },
                stdin=subprocess.PIPE,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )

    def start(self, job: Job) -> None:
        self.job = job
        self.suspects: tuple[str, ...] = ()
        self.traits: tuple[str, ...] = ()
        self.waiting = self.timing = False
        self._job_due, self._block_due = time.monotonic() + job.patience_seconds, math.inf
        self._send(job.work)

    def let_go(self) -> None:
        self.waiting, self.timing = False, True
        self._job_due = time.monotonic() + _MOST_TIMING_SECONDS
        self._send(None)

    def _send(self, message: object) -> None:
        with contextlib.suppress(ConnectionError):  # `poll` will find that the process has died.
            self.connection.send(message)

    def poll(self) -> Result | None:
        """Take in its messages. Returns the job's result once there is one."""
        try:
            while self.connection.poll():
                match self.connection.recv():
                    case worker.RESULT, result:
                        return result
                    case worker.SUSPECT, blame:
                        self.suspects, self.traits = blame
                    case worker.LIMIT, seconds:
                        self._block_due = math.inf if seconds is None else time.monotonic() + seconds
                    case worker.READY, _:
                        self.waiting, self._job_due = True, math.inf
        except (EOFError, OSError):
            return Result(Outcome.CRASHED, "its process died")
        if time.monotonic() > min(self._job_due, self._block_due):
            return Result(Outcome.HUNG, "it did not end in time")
        return None

    def kill(self) -> None:
        """The compilers that it started end with it."""
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.connection.close()
        assert self.process.stdin
        self.process.stdin.close()


class Pool:
    def __init__(
        self,
        size: int,
        environment: Mapping[str, str],
        scratch: str,
        deadline: float,
        folder: str | None = None,
    ) -> None:
        """`environment` is added to the workers', who run in `folder`. `deadline` is on `time.monotonic`."""
        self._size, self._environment, self.deadline = size, environment, deadline
        self._lock_file = os.path.join(scratch, "gpu.lock")
        self._folder = folder
        self._idle: list[_Worker] = []
        self._busy: list[_Worker] = []

    def __enter__(self) -> "Pool":
        return self

    def __exit__(self, *exception: object) -> None:
        self._bury([*self._idle, *self._busy])

    def run(
        self, jobs: Iterable[Job], on_start: Callable[[Job], None] = lambda job: None
    ) -> Iterator[tuple[Job, Result]]:
        """Yields each job that was started, with its result. It ends by the deadline."""
        pending = collections.deque(jobs)
        while (pending or self._busy) and time.monotonic() < self.deadline:
            yield from self._make_time_for_timing()
            while pending and self._may_start():
                on_start(pending[0])
                self._busy.append(self._idle.pop() if self._idle else self._new_worker())
                self._busy[-1].start(pending.popleft())
            if all(each.waiting for each in self._busy):
                self._busy[0].let_go()
            multiprocessing.connection.wait([each.connection for each in self._busy], _LONGEST_SLEEP_SECONDS)
            for each in list(self._busy):
                if result := each.poll():
                    yield self._finish(each, result)
        yield from self._abandon(list(self._busy))

    def _new_worker(self) -> _Worker:
        return _Worker(_ONE_CORE_EACH | dict(self._environment), self._lock_file, self._folder)

    def _may_start(self) -> bool:
        return len(self._busy) < self._size and not any(each.waiting or each.timing for each in self._busy)

    def _make_time_for_timing(self) -> Iterator[tuple[Job, Result]]:
        """Near the deadline, a slow compile must not cost the jobs that are ready."""
        ready = sum(each.waiting for each in self._busy)
        if ready and self.deadline - time.monotonic() < ready * _USUAL_TIMING_SECONDS:
            yield from self._abandon([each for each in self._busy if not (each.waiting or each.timing)])

    def _finish(self, finished: _Worker, result: Result) -> tuple[Job, Result]:
        self._busy.remove(finished)
        if result.outcome in FATAL:
            self._bury([finished])
        else:
            self._idle.append(finished)
        return finished.job, replace(result, kernels=finished.suspects, traits=finished.traits)

    def _abandon(self, workers: Sequence[_Worker]) -> Iterator[tuple[Job, Result]]:
        self._busy = [each for each in self._busy if each not in workers]
        self._bury(workers)
        for each in workers:
            outcome = Outcome.INTERRUPTED if each.suspects else Outcome.LATE
            yield each.job, Result(outcome, "the run's time was up", each.suspects)

    def _bury(self, workers: Sequence[_Worker]) -> None:
        """A hung kernel holds the GPU until its process has gone, so wait for that, but not for ever."""
        for each in workers:
            each.kill()
        give_up = min(time.monotonic() + _DYING_SECONDS, self.deadline + 1)
        for each in workers:
            with contextlib.suppress(subprocess.TimeoutExpired):
                each.process.wait(give_up - time.monotonic())
