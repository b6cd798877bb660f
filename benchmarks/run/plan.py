"""A run's jobs in order: the most telling evidence first, and what takes long last."""

import enum
import functools
from dataclasses import dataclass

from _pytest.mark.expression import Expression

from benchmarks.parts import CALIBRATION, FORMS, MAX_AUTOTUNE, NUMERICS, PARTS, SANITISER, cases_of
from benchmarks.run import project_tests, tasks
from benchmarks.run.rehearsal import FORMS as REHEARSED_FORMS
from inductor_ext.calibrate import forms
from inductor_ext.measure.bench import Bench
from inductor_ext.measure.job import Job

_MODEL_PATIENCE_SECONDS = 360
_AUTOTUNING_SLOWDOWN = 3


class KeywordError(ValueError):
    """The expression after `-k` cannot be read."""


class Workers(enum.Enum):
    """Neighbouring stages of one kind share their processes and their compile caches."""

    TIMING = enum.auto()
    TESTING = enum.auto()
    SANITISING = enum.auto()
    AUTOTUNING = enum.auto()


@dataclass(frozen=True)
class Stage:
    title: str
    jobs: tuple[Job, ...]
    workers: Workers = Workers.TIMING
    first: bool = False
    """It is meant to fit into the default time limit."""


def stages(names, keyword="", rehearsal=None):
    """Of these parts, the jobs that match `keyword`, as pytest's `-k` takes it.

    `rehearsal` is a `Rehearsal`, or None on a GPU.
    """
    matches = _matcher(keyword)

    def job(part, name, task, patience_seconds=Job.patience_seconds):
        return Job(part, name, functools.partial((rehearsal or Bench()).run, task, name), patience_seconds)

    def cases(parts, first):
        """A rehearsal's cases all come first."""
        return [
            (part, case.name)
            for part in parts
            for case in cases_of([part], rehearsal)
            if matches(case.name) and first == (bool(rehearsal) or case.name in PARTS[part].first)
        ]

    def patience(part):
        return _MODEL_PATIENCE_SECONDS if PARTS[part].models else Job.patience_seconds

    def timed(parts, first):
        task = tasks.calibrate_case if parts == [CALIBRATION] else tasks.time_case
        return tuple(job(part, name, task, patience(part)) for part, name in cases(parts, first))

    def tests(part):
        collect = functools.partial(project_tests.collect, part, keyword, rehearsal)
        return (Job(part, project_tests.COLLECTION, collect),) if part in names else ()

    checked = REHEARSED_FORMS if rehearsal else [form.name for form in forms.FORMS]
    checks = tuple(job(FORMS, name, tasks.check_form) for name in checked if FORMS in names and matches(name))
    calibration = [CALIBRATION] if CALIBRATION in names else []
    contested = [part for part in PARTS if part != CALIBRATION]
    chosen = [part for part in contested if part in names]
    kernels, models = ([part for part in chosen if PARTS[part].models == each] for each in (False, True))

    # Named with no part that has contenders, max-autotune takes the cases of them all.
    repeated = chosen or (contested if MAX_AUTOTUNE in names else [])
    repeated = sorted(repeated, key=lambda part: PARTS[part].models)
    autotuned = tuple(
        job(MAX_AUTOTUNE, name, tasks.time_autotuned_case, _AUTOTUNING_SLOWDOWN * patience(part))
        for part, name in [*cases(repeated, first=True), *cases(repeated, first=False)]
    )
    everything = [
        Stage("one check of each kernel form", checks, first=True),
        Stage("a few timings of each family", timed(kernels, first=True), first=True),
        Stage("the small models", timed(models, first=True), first=True),
        Stage("a short calibration", timed(calibration, first=True), first=True),
        Stage("the numerical tests", tests(NUMERICS), Workers.TESTING),
        Stage("the Gluon tests under the sanitiser", tests(SANITISER), Workers.SANITISING),
        Stage("the other timings, and the sweeps", timed(kernels, first=False)),
        Stage("the larger models", timed(models, first=False)),
        Stage("the rest of the calibration", timed(calibration, first=False)),
        Stage("beside max-autotune", autotuned[:1] if rehearsal else autotuned, Workers.AUTOTUNING),
    ]
    return [stage for stage in everything if stage.jobs]


def _matcher(keyword):
    try:
        expression = Expression.compile(keyword)
    except Exception as error:  # Its class differs between pytest's releases.
        raise KeywordError(str(error)) from None
    return lambda name: not keyword or expression.evaluate(lambda word, **_: word.lower() in name.lower())
