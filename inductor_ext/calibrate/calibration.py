"""The steps of a calibration: check the forms, time the cases, fit the constants, and write the profile."""

import functools
import math
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from inductor_ext.calibrate import extremes, form_check, regression
from inductor_ext.calibrate.cases import CASES, SHORT
from inductor_ext.calibrate.forms import FORMS
from inductor_ext.calibrate.sweep import sweep
from inductor_ext.calibrate.timings import Timing
from inductor_ext.codegen.strategies import STRATEGIES
from inductor_ext.measure.bench import Bench
from inductor_ext.measure.job import FAILURES, Job, Outcome, Result
from inductor_ext.measure.pool import Pool
from inductor_ext.measure.worker import Link
from inductor_ext.runtime import profile
from inductor_ext.runtime.profile import Profile, Verdict
from schedules.target import Target

_FEWEST_CASES = len(SHORT) // 2
"""One of each group. Fewer would leave whole parts of the model to chance."""


@dataclass(frozen=True)
class Agenda:
    workers: int
    seconds: float
    """Timing stops this long after the start, but gets at least half of it. Every form is checked first."""
    forms: Sequence[str] = tuple(form.name for form in FORMS)
    cases: Sequence[str] = tuple(case.name for case in CASES)


@dataclass(frozen=True)
class Findings:
    profile: Profile
    timings: list[Timing]
    troubles: dict[str, str]
    """The cases that went wrong with no kernel to blame, and how."""


def calibrate(target: Target, bench: Bench, agenda: Agenda, on_done: Callable[[str], object]) -> Findings:
    """`on_done` is told the name of each job that has ended."""
    deadline = time.monotonic() + agenda.seconds
    found = Profile(profile.machine_with(target.chip.name), {}, {}, ())
    timings: list[Timing] = []
    troubles, timed_cases = {}, 0
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        # The workers see no earlier profile. Once the forms are checked, they avoid those that failed.
        draft = Path(scratch, "profile.json")
        with Pool(
            agenda.workers, {**bench.environment, profile.VARIABLE: str(draft)}, scratch, math.inf
        ) as pool:
            traits = {form.name: form.traits for form in FORMS}
            for job, result in pool.run(_jobs(_check_form, agenda.forms, bench)):
                found.forms[job.name] = _verdict(result, traits[job.name])
                on_done(job.name)
            profile.write(found, draft)
            pool.deadline = max(deadline, time.monotonic() + agenda.seconds / 2)
            for job, result in pool.run(_jobs(_time_case, agenda.cases, bench)):
                timings += result.findings
                timed_cases += result.outcome == Outcome.PASSED
                if result.outcome in FAILURES and result.traits:
                    found.forms[job.name] = _verdict(result, result.traits)
                elif result.outcome in FAILURES:
                    troubles[job.name] = _last_line(result.detail)
                on_done(job.name)
    constants = regression.fit(timings, target, near_target=True) if timed_cases >= _FEWEST_CASES else {}
    winners = [x.name for x in STRATEGIES if x.on_request and extremes.wins(x.name, timings, target)]
    if extremes.split_float32_wins(timings):
        winners.append("split_float32")
    trusted = tuple(each for each in winners if _passed(each, found))
    forms = {name: found.forms[name] for name in (*agenda.forms, *agenda.cases) if name in found.forms}
    return Findings(replace(found, constants=constants, forms=forms, trusted=trusted), timings, troubles)


def _jobs(task: Callable[[str, Bench, Link], Result], names: Sequence[str], bench: Bench) -> list[Job]:
    return [Job("calibration", name, functools.partial(bench.run, task, name)) for name in names]


def _check_form(name: str, bench: Bench, link: Link) -> Result:
    [form] = (form for form in FORMS if form.name == name)
    return form_check.check(form, bench, link)


def _time_case(name: str, bench: Bench, link: Link) -> Result:
    [case] = (case for case in CASES if case.name == name)
    timings = tuple(measured.timing for measured in sweep(case, bench, link))
    return Result(Outcome.PASSED if timings else Outcome.SKIPPED, findings=timings)


def _verdict(result: Result, traits: tuple[str, ...]) -> Verdict:
    """What went wrong before any kernel of ours ran says nothing of the form."""
    if result.outcome == Outcome.PASSED:
        return Verdict("passed", traits)
    if result.outcome in FAILURES and result.kernels:
        is_another_form = result.traits and not set(result.traits) >= set(traits)
        traits = result.traits if is_another_form else traits
        return Verdict("failed", traits, f"{' or '.join(result.kernels)}: {_last_line(result.detail)}")
    return Verdict("not checked", traits, _last_line(result.detail))


def _passed(strategy: str, found: Profile) -> bool:
    return {verdict.outcome for verdict in found.forms.values() if strategy in verdict.traits} == {"passed"}


def _last_line(detail: str) -> str:
    return detail.strip().rpartition("\n")[2]
