"""The kinds of kernel, each with the functions that schedule and build it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from inductor_ext.ir.copy import build_copy
from inductor_ext.ir.matmul import build_matmul
from inductor_ext.ir.program import Program
from inductor_ext.ir.reduction import build_reduction
from inductor_ext.regions.problems import describe_copy, describe_matmul, describe_reduction
from inductor_ext.regions.region import Region
from schedules import copy, cost, fitting, reduction
from schedules.copy import CopySchedule
from schedules.matmul import MatmulSchedule
from schedules.reduction import ReductionSchedule
from schedules.target import Target

Schedule = MatmulSchedule | ReductionSchedule | CopySchedule


@dataclass(frozen=True)
class Family:
    describe: Callable[[Region, tuple[int, ...], bool], Any]
    """The region as a problem for `schedules`, at some sizes, which may be rounded up."""
    deduce: Callable[[Any, Target], Schedule]
    shrink: Callable[[Any, Any, Target, fitting.Resource], Schedule | None]
    predict_us: Callable[[Any, Any, Target], float]
    build: Callable[[Region, Any, bool], Program]


FAMILIES = {
    "matmul": Family(
        describe_matmul,
        fitting.deduce,
        fitting.shrink,
        lambda problem, schedule, target: cost.predict_us(problem, schedule.tile, target),
        build_matmul,
    ),
    "reduction": Family(
        describe_reduction, reduction.deduce, reduction.shrink, reduction.predict_us, build_reduction
    ),
    "copy": Family(
        describe_copy,
        lambda problem, target: copy.deduce(problem),
        lambda problem, schedule, target, resource: None,
        lambda problem, schedule, target: cost.streaming_us(problem.moved_bytes, target),
        build_copy,
    ),
}
