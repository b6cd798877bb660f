"""The unit of a run: one check, case or test, which is all that a fault or a hang costs."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import StrEnum
from typing import Any


class Outcome(StrEnum):
    PASSED = "passed"
    SKIPPED = "skipped"
    COLLECTED = "collected"
    """The job only listed other jobs, so it is no evidence of anything."""
    FAILED = "failed"
    CRASHED = "crashed"
    """The GPU faulted, or the process died."""
    HUNG = "hung"
    INTERRUPTED = "interrupted"
    """The run was stopped while this was running."""
    LATE = "late"
    """The run has not come to it."""


FATAL = (Outcome.CRASHED, Outcome.HUNG)
"""The outcomes that leave a process unusable."""
FAILURES = (Outcome.FAILED, *FATAL)


@dataclass(frozen=True)
class Job:
    part: str
    name: str
    work: Callable[..., "Result"]
    """Pickled for a worker, which calls it with its `Link` to the pool."""
    patience_seconds: float = 150
    """It has hung if it neither ends nor is ready to be timed by then."""

    @property
    def key(self) -> tuple[str, str]:
        return self.part, self.name


@dataclass(frozen=True)
class Result:
    outcome: Outcome
    detail: str = ""
    """Why it did not pass."""
    kernels: tuple[str, ...] = ()
    """The names of our kernels that it was running last."""
    findings: tuple[Any, ...] = ()
    """Such as its timings."""
    jobs: tuple[Job, ...] = ()
    """Further jobs that it found."""
    traits: tuple[str, ...] = ()
    """Those of the one kernel to blame, if there is one."""
