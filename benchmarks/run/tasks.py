"""What a worker does for each kind of job. A job carries a name, since its case cannot be pickled."""

import contextlib
import datetime
import gc
import traceback

import torch

from benchmarks import calibration, records
from benchmarks.forms import FORMS
from benchmarks.parts import PARTS, cases_of
from benchmarks.run import device, form_check, measure
from benchmarks.run.job import Outcome, Result


def run(task, name, rehearsal, link):
    """The result of `task(name, rehearsal, link)`, whatever it raises. `rehearsal` is None on a GPU."""
    with rehearsal.staged(name, link) if rehearsal else contextlib.nullcontext():
        torch.manual_seed(0)
        try:
            result = task(name, bool(rehearsal), link)
        except Exception:
            result = Result(Outcome.FAILED, traceback.format_exc())
        try:
            device.synchronize()  # After a fault, every call of CUDA fails until the process ends.
        except Exception:
            return Result(Outcome.CRASHED, result.detail or traceback.format_exc())
        torch._dynamo.reset()
        gc.collect()
        device.give_back_memory()
        return result


def check_form(name, rehearsal, link):
    [form] = (form for form in FORMS if form.name == name)
    target = "h100" if rehearsal else device.target_name()
    if form.targets and target not in form.targets:
        return Result(Outcome.SKIPPED, f"only {' and '.join(form.targets)} have this form")
    form_check.check(form, target or "h100", rehearsal, link)
    return Result(Outcome.PASSED)


def time_case(name, rehearsal, link, contenders=measure.USUAL_CONTENDERS):
    record = measure.measure(case_named(name, rehearsal), contenders, rehearsal, link)
    now = datetime.datetime.now(datetime.UTC).isoformat("T", "seconds")
    flaws = "\n".join(measure.flaws(record))
    line = records.CASES, record | _context(rehearsal) | {"at": now}
    return Result(Outcome.FAILED if flaws else Outcome.PASSED, flaws, lines=(line,))


def time_autotuned_case(name, rehearsal, link):
    return time_case(name, rehearsal, link, tuple(measure.CONTENDERS))


def calibrate_case(name, rehearsal, link):
    timings = list(calibration.calibrate(case_named(name, rehearsal), rehearsal, link))
    if not timings:
        return Result(Outcome.SKIPPED, "the backend launched no kernel of its own")
    context = {"case": name} | _context(rehearsal)
    return Result(Outcome.PASSED, lines=tuple((records.CALIBRATION, each | context) for each in timings))


def case_named(name, rehearsal):
    [case] = (case for case in cases_of(PARTS, rehearsal) if case.name == name)
    return case


def _context(rehearsal):
    return {"measured": not rehearsal, "environment": device.environment()}
