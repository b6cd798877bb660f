"""What a worker does for each kind of job."""

import datetime
from dataclasses import replace

from benchmarks import records
from benchmarks.fitting.timings import to_record
from benchmarks.parts import PARTS, cases_of
from benchmarks.run import measure
from benchmarks.run.environment import environment, target_name
from benchmarks.run.rehearsal import Rehearsal
from inductor_ext.calibrate import form_check
from inductor_ext.calibrate.forms import FORMS
from inductor_ext.calibrate.sweep import sweep
from inductor_ext.measure.job import Outcome, Result


def check_form(name, bench, link):
    """The shapes are chosen for an H100, so there every form has to come out."""
    [form] = (form for form in FORMS if form.name == name)
    result = form_check.check(form, bench, link)
    is_missing = result.outcome == Outcome.SKIPPED and (
        isinstance(bench, Rehearsal) or target_name() == "h100"
    )
    return replace(result, outcome=Outcome.FAILED) if is_missing else result


def time_case(name, bench, link, contenders=measure.USUAL_CONTENDERS):
    record = measure.measure(case_named(name, bench), contenders, bench, link)
    now = datetime.datetime.now(datetime.UTC).isoformat("T", "seconds")
    flaws = "\n".join(measure.flaws(record))
    line = records.CASES, record | _context(bench) | {"at": now}
    return Result(Outcome.FAILED if flaws else Outcome.PASSED, flaws, findings=(line,))


def time_autotuned_case(name, bench, link):
    return time_case(name, bench, link, tuple(measure.CONTENDERS))


def calibrate_case(name, bench, link):
    context = {"case": name} | _context(bench)
    lines = [
        to_record(timing) | {"schedule": label, "samples_us": samples_us} | context
        for timing, label, samples_us in sweep(case_named(name, bench), bench, link)
    ]
    if not lines:
        return Result(Outcome.SKIPPED, "the backend launched no kernel of its own")
    return Result(Outcome.PASSED, findings=tuple((records.CALIBRATION, line) for line in lines))


def case_named(name, bench):
    [case] = (case for case in cases_of(PARTS, isinstance(bench, Rehearsal)) if case.name == name)
    return case


def _context(bench):
    return {"measured": not isinstance(bench, Rehearsal), "environment": environment()}
