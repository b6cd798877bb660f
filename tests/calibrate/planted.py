"""A stand-in GPU whose times come from the cost model under planted rates."""

import contextlib
import random
from dataclasses import dataclass, replace
from unittest import mock

import torch

from benchmarks.run.rehearsal import FORMS, Rehearsal
from inductor_ext.calibrate import regression, sweep
from inductor_ext.measure import watch
from schedules.target import target_named

RATES = {"launch_us": 3.1, "dram_share": 0.7, "library_start_us": 6.0, "library_dram_share": 0.8}
TARGET = regression.with_constants(target_named("h100"), RATES)
WRONG_FORM = "row-in-a-warp"
_SPEEDS = {"": 1, "tma": 1.02, "ring": 1.25, "warps": 0.9}
"""Of each strategy, over the best plain kernel of the same problem."""


@dataclass(frozen=True)
class Planted(Rehearsal):
    """The small forms run in the simulator. The cases are compiled, but are too large to run."""

    most_schedules = 3

    @contextlib.contextmanager
    def staged(self, name, link):
        with super().staged(name, link), contextlib.ExitStack() as stack:
            if name == WRONG_FORM:
                stack.enter_context(watch.intercepted(_off_by_one))
            elif name not in FORMS:
                stack.enter_context(mock.patch("inductor_ext.kernel.simulate", _write_zeros))
                stack.enter_context(mock.patch.object(torch, "randn", torch.zeros))
                nothing = mock.Mock()
                stack.enter_context(
                    mock.patch.multiple(sweep, _check=nothing, _operands=nothing, _timed=_timed)
                )
            yield


def _off_by_one(spec, tensors, launch):
    launch()
    tensors[-1][0, 0] += 1


def _write_zeros(source, call, tensors, inputs):
    for output in tensors[inputs:]:
        output.zero_()


def _timed(rivals, tensors, rounds):
    plain = [each.timing for each in rivals if not each.timing.strategy]
    times = dict(zip(plain, regression.Predictor(plain, TARGET)(TARGET.rates).tolist(), strict=True))
    for each in rivals:
        us = times.get(each.timing, min(times.values())) / _SPEEDS[each.timing.strategy]
        us *= random.Random(each.label).uniform(0.99, 1.01)
        yield sweep.Measured(replace(each.timing, us=us), each.label, (us,))
