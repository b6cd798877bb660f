"""What became of each job, as `tests.jsonl` tells it. The last line about a job stands."""

import collections
import re

from benchmarks import records
from benchmarks.parts import CALIBRATION, MAX_AUTOTUNE, NUMERICS, PARTS
from inductor_ext.measure.job import FAILURES, FATAL, Outcome

PASSED, FAILED, UNFINISHED, RAN_NOTHING = "passed", "FAILED", "unfinished", "ran nothing"

_SETTLED = (Outcome.PASSED, Outcome.SKIPPED, *FATAL)
_SUSPICIOUS = (Outcome.FAILED, Outcome.INTERRUPTED)


class Journal:
    """One run's view of the file. Unless the run resumes, it knows nothing of earlier ones."""

    def __init__(self, folder, resume, measured):
        self._file, self._measured = folder / records.TESTS, measured
        self.outcomes = {key: line["outcome"] for key, line in read(folder).items()} if resume else {}

    def note(self, jobs, outcome, **details):
        about = {"outcome": outcome, "measured": self._measured, **details}
        records.append(self._file, *({"part": job.part, "test": job.name, **about} for job in jobs))
        self.outcomes |= {job.key: outcome for job in jobs}

    def expect(self, jobs):
        """Written ahead, so that even a killed run shows what it did not come to."""
        self.note([job for job in jobs if job.key not in self.outcomes], Outcome.LATE)

    def due(self, jobs):
        """The jobs to run, with those that went wrong before at the end.

        What crashed or hung is not tried again, not even beside max-autotune.
        """
        fatal = {
            name for (part, name), outcome in self.outcomes.items() if part in PARTS and outcome in FATAL
        }
        due = [job for job in jobs if self.outcomes.get(job.key) not in _SETTLED and job.name not in fatal]
        return sorted(due, key=lambda job: self.outcomes.get(job.key) in _SUSPICIOUS)


def verdict(outcomes):
    """Of a part, from the outcomes of its jobs. Only a part that ran something can have passed."""
    outcomes = set(outcomes)
    if outcomes & set(FAILURES):
        return FAILED
    if Outcome.PASSED not in outcomes:
        return RAN_NOTHING
    return UNFINISHED if outcomes & {Outcome.LATE, Outcome.INTERRUPTED} else PASSED


def read(*folders):
    """The last line about each job, by the job's part and name."""
    last = {}
    for folder in folders:
        lines = records.read(folder / records.TESTS)
        pytests = {line["test"]: line["outcome"] for line in lines if "part" not in line}
        for line in [*_from_pytest_ids(pytests), *(line for line in lines if "part" in line)]:
            last[line["part"], line["test"]] = line
    return last


_CALIBRATION_ID = re.compile(r"benchmarks/test_calibration.py::test_calibration\[(.*)\]")
_CASE_ID = re.compile(
    r"benchmarks/test_cases.py::test_case\[(.*)-(?:eager|inductor|max-autotune|ours)-(?:cuda-graph|no-graph)\]"
)
_IDS_PER_CASE = 8


def _from_pytest_ids(outcomes):
    """Release 0.1.0 wrote pytest's ids and no part, with an id for each contender and mode of a case.

    Its sanitiser wrote the numerical tests' ids, so no line of it shows that the sanitiser ran.
    """
    by_case = collections.defaultdict(list)
    for test, outcome in outcomes.items():
        if found := _CASE_ID.fullmatch(test):
            by_case[found[1]].append(outcome)
        elif found := _CALIBRATION_ID.fullmatch(test):
            yield {"part": CALIBRATION, "test": found[1], "outcome": outcome}
        else:
            yield {"part": NUMERICS, "test": test, "outcome": outcome}

    parts = {case.name: name for name, part in PARTS.items() for case in (*part.cases, *part.rehearsed)}
    for case, each in by_case.items():
        whole = Outcome.PASSED if each.count(Outcome.PASSED) == _IDS_PER_CASE else Outcome.LATE
        outcome = next((bad for bad in _SUSPICIOUS if bad in each), whole)
        for part in (parts.get(case, "unknown"), MAX_AUTOTUNE):
            yield {"part": part, "test": case, "outcome": outcome}
