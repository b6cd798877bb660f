"""The ways to run a nest. Each says which nests it supports, and how it is scheduled, priced and built."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from inductor_ext.errors import Unsupported
from inductor_ext.ir import ring, walker
from inductor_ext.ir.program import Program
from inductor_ext.ir.warps import build_across_warps
from inductor_ext.region.region import Kind, Region
from inductor_ext.transforms.descriptors import within_tma_limits
from inductor_ext.transforms.nest import nest_of
from inductor_ext.transforms.problems import describe_copy, describe_matmul, describe_reduction
from inductor_ext.transforms.rows import rows_of
from schedules import copy, cost, fitting, hopper, invariant, reduction
from schedules.copy import CopySchedule
from schedules.matmul import MatmulSchedule
from schedules.reduction import ReductionSchedule
from schedules.target import Target

Schedule = MatmulSchedule | ReductionSchedule | CopySchedule


@dataclass(frozen=True)
class Support:
    """True, unless it names an obstacle."""

    obstacle: str | None = None

    def __bool__(self) -> bool:
        return self.obstacle is None


@dataclass(frozen=True)
class Strategy:
    name: str
    kind: Kind
    describe: Callable[[Region, tuple[int, ...], bool], Any]
    """The region as a problem for `schedules`, at some sizes, which may be rounded up."""
    candidates: Callable[[Any, Target], Sequence[Schedule]]
    """The best first."""
    estimate: Callable[[Any, Any, Target], cost.Estimate]
    build: Callable[[Region, Any, bool], Program]
    shrink: Callable[[Any, Any, Target, fitting.Resource], Schedule | None] = lambda *_: None
    safer: Callable[[Any, Any, Target], tuple[Any, Schedule] | None] = lambda *_: None
    """What to try after a fault in the binary: the problem as it is then to be priced, and its schedule."""
    supports: Callable[[Region, tuple[int, ...], Target], Support] = lambda region, *_: Support(
        walker.refusal(region)
    )
    on_request: bool = False
    """It is synchronised by hand and has never run on hardware, so only the option `gluon` brings it."""
    invariant: bool = False
    """It is for the regions of `batch_invariant`, which take no other."""


def _streaming(us: float, target: Target) -> cost.Estimate:
    return cost.Estimate(us, "launch" if us <= 2 * target.rates.launch_us else "memory")


def _ring_supports(region: Region, sizes: tuple[int, ...], target: Target) -> Support:
    if not within_tma_limits(region, sizes):
        return Support("a tensor is empty, or too large for a descriptor")
    return Support(ring.refusal(region) or hopper.refusal(describe_matmul(region, sizes, True), target))


def _warps_support(region: Region, sizes: tuple[int, ...], target: Target) -> Support:
    if target.chip.backend != "cuda":
        return Support("the GPU is not NVIDIA's")
    if list(nest_of(region)[0].loops) != rows_of(region).passes:
        return Support("it has a loop that is not along the row")
    spans_warps = reduction.spans_warps(describe_reduction(region, sizes, True), target)
    return Support(None if spans_warps else "a row lies within one warp")


POINTERS = Strategy(
    "pointers",
    "matmul",
    describe_matmul,
    fitting.candidates,
    lambda problem, schedule, target: cost.estimate(problem, schedule.tile, target),
    walker.build_matmul,
    fitting.shrink,
    fitting.safer,
)
RING = Strategy(
    "ring",
    "matmul",
    describe_matmul,
    hopper.candidates,
    lambda problem, schedule, target: cost.estimate(problem, schedule.tile, target, main_loop="ring"),
    ring.build_ring,
    hopper.shrink,
    supports=_ring_supports,
    on_request=True,
)
ROWS = Strategy(
    "rows",
    "reduction",
    describe_reduction,
    lambda problem, target: [reduction.deduce(problem, target)],
    lambda problem, schedule, target: _streaming(reduction.predict_us(problem, schedule, target), target),
    walker.build_reduction,
    reduction.shrink,
)

STRATEGIES = [
    RING,
    POINTERS,
    replace(POINTERS, invariant=True, candidates=invariant.matmul_candidates),
    replace(
        ROWS,
        name="warps",
        candidates=lambda problem, target: [reduction.one_row_a_block(problem, target)],
        build=build_across_warps,
        supports=_warps_support,
        on_request=True,
    ),
    ROWS,
    replace(
        ROWS,
        invariant=True,
        candidates=lambda problem, target: [invariant.deduce_reduction(problem, target)],
        shrink=invariant.shrink_reduction,
    ),
    Strategy(
        "copy",
        "copy",
        describe_copy,
        lambda problem, target: [copy.deduce(problem)],
        lambda problem, schedule, target: _streaming(cost.streaming_us(problem.moved_bytes, target), target),
        walker.build_copy,
    ),
]
"""In the order of preference."""


def strategies_for(region: Region, sizes: tuple[int, ...], target: Target, gluon: bool) -> list[Strategy]:
    """Those that can run a region, the preferred one first. Raises `Unsupported` if there is none."""
    allowed = (x for x in STRATEGIES if (x.kind, x.invariant) == (region.kind, region.invariant))
    verdicts = [(x, x.supports(region, sizes, target)) for x in allowed if gluon or not x.on_request]
    if not (able := [strategy for strategy, support in verdicts if support]):
        raise Unsupported(verdicts[-1][1].obstacle)
    return able
