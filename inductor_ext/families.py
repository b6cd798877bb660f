"""The kinds of kernel, each with the functions that schedule and build it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from inductor_ext.ir.copy import build_copy
from inductor_ext.ir.hopper import build_hopper_matmul
from inductor_ext.ir.matmul import build_matmul
from inductor_ext.ir.nested import build_nested_reduction
from inductor_ext.ir.program import Program
from inductor_ext.ir.reduction import build_reduction
from inductor_ext.regions.notation import evaluate
from inductor_ext.regions.problems import describe_copy, describe_matmul, describe_reduction
from inductor_ext.regions.region import PART, Region
from inductor_ext.regions.tma import operand_descriptors, within_tma_limits
from schedules import copy, cost, fitting, hopper, invariant, reduction
from schedules.copy import CopySchedule
from schedules.matmul import MatmulSchedule
from schedules.reduction import ReductionSchedule
from schedules.target import Target

Schedule = MatmulSchedule | ReductionSchedule | CopySchedule


@dataclass(frozen=True)
class Family:
    describe: Callable[[Region, tuple[int, ...], bool], Any]
    """The region as a problem for `schedules`, at some sizes, which may be rounded up."""
    candidates: Callable[[Any, Target], Sequence[Schedule]]
    """The best first."""
    shrink: Callable[[Any, Any, Target, fitting.Resource], Schedule | None]
    estimate: Callable[[Any, Any, Target], cost.Estimate]
    build: Callable[[Region, Any, bool], Program]
    safer: Callable[[Any, Any, Target], tuple[Any, Schedule] | None] = lambda problem, schedule, target: None
    """What to try after a fault in the binary: the problem as it is then to be priced, and its schedule."""


def _streaming(us: float, target: Target) -> cost.Estimate:
    return cost.Estimate(us, "launch" if us <= 2 * target.rates.launch_us else "memory")


FAMILIES = {
    "matmul": Family(
        describe_matmul,
        fitting.candidates,
        fitting.shrink,
        lambda problem, schedule, target: cost.estimate(problem, schedule.tile, target),
        build_matmul,
        fitting.safer,
    ),
    "reduction": Family(
        describe_reduction,
        lambda problem, target: [reduction.deduce(problem, target)],
        reduction.shrink,
        lambda problem, schedule, target: _streaming(reduction.predict_us(problem, schedule, target), target),
        build_reduction,
    ),
    "copy": Family(
        describe_copy,
        lambda problem, target: [copy.deduce(problem)],
        lambda problem, schedule, target, resource: None,
        lambda problem, schedule, target: _streaming(cost.streaming_us(problem.moved_bytes, target), target),
        build_copy,
    ),
}
_HOPPER = replace(
    FAMILIES["matmul"],
    candidates=hopper.candidates,
    shrink=hopper.shrink,
    estimate=lambda problem, schedule, target: cost.estimate(
        problem, schedule.tile, target, main_loop="ring"
    ),
    build=build_hopper_matmul,
    safer=lambda problem, schedule, target: None,
)
_NESTED = replace(
    FAMILIES["reduction"],
    candidates=lambda problem, target: [reduction.one_row_a_block(problem, target)],
    build=build_nested_reduction,
)
_INVARIANT = {
    "matmul": replace(FAMILIES["matmul"], candidates=invariant.matmul_candidates),
    "reduction": replace(
        FAMILIES["reduction"],
        candidates=lambda problem, target: [invariant.deduce_reduction(problem, target)],
        shrink=invariant.shrink_reduction,
    ),
}


def family_of(region: Region, sizes: tuple[int, ...], target: Target, gluon: bool) -> Family:
    """The explicitly synchronised kernels have never run on hardware, so they are used only on request."""
    if region.invariant:
        return _INVARIANT[region.kind]
    plain = FAMILIES[region.kind]
    if not gluon or any(evaluate(axis.extent, region.bind(sizes)) == 0 for axis in region.axes):
        return plain
    problem = plain.describe(region, sizes, True)
    if region.kind == "matmul" and hopper.applies(problem, target) and operand_descriptors(region):
        return _HOPPER if within_tma_limits(region, sizes) else plain
    nests = region.kind == "reduction" and target.chip.backend == "cuda" and PART not in region.space.extents
    return _NESTED if nests and reduction.spans_warps(problem, target) else plain
