"""The ways to run a nest. Each says which nests it supports, and how it is scheduled, priced and built."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from inductor_ext.errors import Unsupported
from inductor_ext.ir import tma, walker
from inductor_ext.ir.gluon import ring
from inductor_ext.ir.gluon.warps import build_across_warps
from inductor_ext.ir.program import Program
from inductor_ext.ir.tiles import Frame
from inductor_ext.region.region import Kind, Region
from inductor_ext.transforms.descriptors import within_tma_limits
from inductor_ext.transforms.nest import nest_of
from inductor_ext.transforms.problems import (
    describe_attention,
    describe_matmul,
    describe_reduction,
    describe_tiles,
)
from inductor_ext.transforms.rows import rows_of
from schedules import attention_tiles, copy, cost, fitting, invariant, persistent, reduction
from schedules.copy import CopySchedule
from schedules.matmul import MatmulSchedule
from schedules.planning import best_main_loop
from schedules.reduction import ReductionSchedule
from schedules.speed_limit import MainLoop
from schedules.target import Target

Schedule = MatmulSchedule | attention_tiles.AttentionSchedule | ReductionSchedule | CopySchedule


@dataclass(frozen=True)
class Support:
    """True, unless it names an obstacle."""

    obstacle: str | None = None

    def __bool__(self) -> bool:
        return self.obstacle is None


@dataclass(frozen=True, eq=False)
class Strategy:
    name: str
    kind: Kind
    describe: Callable[[Region, tuple[int, ...], bool], Any]
    """The region as a problem for `schedules`, at some sizes, which may be rounded up."""
    candidates: Callable[[Any, Target], Sequence[Schedule]]
    """The best first."""
    estimate: Callable[[Any, Any, Target], cost.Estimate]
    build: Callable[[Frame, Any], Program]
    shrink: Callable[[Any, Any, Target, fitting.Resource], Schedule | None] = lambda *_: None
    safer: Callable[[Any, Any, Target], tuple[Any, Schedule] | None] = lambda *_: None
    """What to try after a fault in the binary: the problem as it is then to be priced, and its schedule."""
    supports: Callable[[Region, tuple[int, ...], Target], Support] = lambda region, *_: Support(
        walker.refusal(region)
    )
    on_request: bool = False
    """It is synchronised by hand, so only the option `gluon`, or a calibration that it won, brings it."""
    can_wait: bool = True
    """Its kernels can be launched as dependent ones. The ring's spare warps would exit without waiting."""
    invariant: bool = False
    """It is for the regions of `batch_invariant`, which take no other."""


def _streaming(us: float, target: Target) -> cost.Estimate:
    return cost.Estimate(us, "launch" if us <= 2 * target.rates.launch_us else "memory")


def _persistent(
    main_loop: MainLoop, build: Callable[[Frame, Any], Program], refusal: Callable[[Region], str | None]
) -> Strategy:
    def supports(region: Region, sizes: tuple[int, ...], target: Target) -> Support:
        if not within_tma_limits(region, sizes):
            return Support("a tensor is empty, or too large for a descriptor")
        return Support(
            refusal(region) or persistent.refusal(describe_matmul(region, sizes, True), target, main_loop)
        )

    return Strategy(
        main_loop,
        "matmul",
        describe_matmul,
        lambda problem, target: persistent.candidates(problem, target, main_loop),
        lambda problem, schedule, target: cost.estimate(problem, schedule.tile, target, main_loop=main_loop),
        build,
        persistent.shrink,
        persistent.safer,
        supports=supports,
        on_request=main_loop == "ring",
        can_wait=main_loop != "ring",
    )


_describe_unpeeled = functools.partial(describe_reduction, may_peel=False)


def _warps_support(region: Region, sizes: tuple[int, ...], target: Target) -> Support:
    if target.chip.backend != "cuda":
        return Support("the GPU is not NVIDIA's")
    if list(nest_of(region)[0].loops) != rows_of(region).passes:
        return Support("it has a loop that is not along the row")
    spans_warps = reduction.spans_warps(_describe_unpeeled(region, sizes, True), target)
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
TMA = _persistent("tma", tma.build_tma, tma.refusal)
RING = _persistent("ring", ring.build_ring, ring.refusal)
KEYS = Strategy(
    "keys",
    "attention",
    describe_attention,
    attention_tiles.candidates,
    attention_tiles.estimate,
    walker.build_attention,
    attention_tiles.shrink,
    attention_tiles.safer,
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
TILES = Strategy(
    "tiles",
    "copy",
    describe_tiles,
    lambda problem, target: [copy.deduce(problem, target)],
    lambda problem, schedule, target: _streaming(cost.streaming_us(problem.moved_bytes, target), target),
    walker.build_tiles,
)

STRATEGIES = [
    RING,
    TMA,
    POINTERS,
    replace(POINTERS, invariant=True, candidates=invariant.matmul_candidates),
    KEYS,
    replace(
        KEYS,
        invariant=True,
        candidates=attention_tiles.invariant_candidates,
        shrink=attention_tiles.shrink_invariant,
    ),
    replace(
        ROWS,
        name="warps",
        describe=_describe_unpeeled,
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
    TILES,
]
"""Where several support a region the first is taken, except that main loops compete by price."""


def strategies_for(region: Region, sizes: tuple[int, ...], target: Target, gluon: bool) -> list[Strategy]:
    """Those that can run a region, the preferred one first. Raises `Unsupported` if there is none."""

    def is_offered(strategy: Strategy) -> bool:
        return gluon or not strategy.on_request or target.trusts(strategy.name)

    kind = TILES.kind if region.in_tiles else region.kind
    allowed = (x for x in STRATEGIES if (x.kind, x.invariant) == (kind, region.invariant))
    verdicts = [(x, x.supports(region, sizes, target)) for x in allowed if is_offered(x)]
    if not (able := [strategy for strategy, support in verdicts if support]):
        raise Unsupported(verdicts[-1][1].obstacle)
    if POINTERS in able and len(able) > 1:
        others: tuple[MainLoop, ...] = ("tma", "ring") if gluon else ("tma",)
        best, _, _ = best_main_loop(describe_matmul(region, sizes, True), target, others)
        able.sort(key=lambda each: (each.name != best, each is not POINTERS))
    return able
