"""Time the compiles of a default run's first stages on the virtual GPU, to see that they fit its limit.

No GPU is needed. Nothing is run, so this says nothing of the time that the checks and the timings take.
"""

import argparse
import functools
import itertools
import os
import tempfile
from unittest import mock

import torch
from torch._inductor.utils import fresh_cache

from benchmarks import parts
from benchmarks.run import ahead, measure, plan, tasks
from inductor_ext.calibrate import form_check, sweep
from inductor_ext.calibrate.forms import FORMS
from inductor_ext.measure import watch
from inductor_ext.measure.bench import Bench
from inductor_ext.measure.worker import Link
from tests.virtual_gpu import gpu


def _cpu_seconds():
    """Of this process and of the compilers that it has run."""
    return sum(os.times()[:4])


def _form(name, link):
    [form] = (form for form in FORMS if form.name == name)
    args = form.inputs()

    def compile_it():
        with form_check.precision_of(form):
            ahead.compile_call(Bench().compiled(form.function, form.all_options), args, link)

    return compile_it


def _timed_case(name, link):
    case = tasks.case_named(name, Bench())
    fn, args = case.function(), case.inputs()

    def compile_it():
        _, results = measure.compile_contenders(case, fn, args, measure.USUAL_CONTENDERS, Bench(), link)
        if failures := [result["failure"] for result in results.values() if "failure" in result]:
            raise RuntimeError(failures[0])

    return compile_it


def _calibration_case(name, link):
    case = tasks.case_named(name, Bench())
    fn, args = case.function(), case.inputs()

    def compile_it():
        specs = []
        with watch.intercepted(lambda spec, tensors, launch: specs.append(spec)):
            Bench().compiled(fn, case.options)(*args)
        for spec in specs:
            sweep.contenders(spec, gpu=0, most=Bench.most_schedules)

    return compile_it


@torch.no_grad()
def _job_seconds(part, name):
    """With empty caches, and without drawing the inputs, which is slow on a CPU."""
    prepare = {parts.FORMS: _form, parts.CALIBRATION: _calibration_case}.get(part, _timed_case)
    with (
        tempfile.NamedTemporaryFile() as lock,
        fresh_cache(),
        mock.patch("tests.virtual_gpu.inductor.COMPILED_CONFIGS", slice(None)),
    ):
        with Bench.where:
            compile_it = prepare(name, Link(mock.Mock(), lock.name))
        began = _cpu_seconds()
        compile_it()
        return _cpu_seconds() - began


def _start_up_seconds():
    """The imports, and a first compile, in which the compiler sets itself up."""
    _job_seconds("launches", "softmaxes-32")
    return _cpu_seconds()


def _in_waves(seconds, workers):
    """Each wave takes as long as its slowest job."""
    return sum(max(seconds[start : start + workers]) for start in range(0, len(seconds), workers))


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.first_stages", description=__doc__)
    parser.add_argument("--workers", type=int, default=16, help="of the run to estimate")
    parser.add_argument("-k", default="", metavar="EXPRESSION", help="only the cases that match")
    arguments = parser.parse_args()
    say = functools.partial(print, flush=True)
    with gpu.fresh_process() as process:
        total = process.call(_start_up_seconds)
        say(f"Seconds of CPU on the virtual GPU.\n{total:6.1f}  a worker's start")
        for stage in itertools.takewhile(lambda stage: stage.first, plan.stages(parts.NAMES, arguments.k)):
            seconds = []
            for job in stage.jobs:
                seconds.append(process.call(_job_seconds, job.part, job.name))
                say(f"{seconds[-1]:6.1f}  {job.name}")
            waves = _in_waves(seconds, arguments.workers)
            say(f"== {stage.title}: {len(seconds)} jobs, {sum(seconds):.0f} s in all, {waves:.0f} s in waves")
            total += waves
    say(f"Estimated for {arguments.workers} workers, with a core each: {total:.0f} s of compiling")


if __name__ == "__main__":
    main()
