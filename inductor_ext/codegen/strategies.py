"""The ways to run a nest. Each says which nests it supports, and how it is scheduled, priced and built."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from inductor_ext.errors import Unsupported
from inductor_ext.ir import gemv as gemv_loop
from inductor_ext.ir import tma, walker
from inductor_ext.ir.gluon import ring
from inductor_ext.ir.gluon.warps import build_across_warps
from inductor_ext.ir.program import Program
from inductor_ext.ir.tiles import Function
from inductor_ext.options import Options
from inductor_ext.region.op import Spec
from inductor_ext.region.ops import MOST_INLINED
from inductor_ext.region.region import Region
from inductor_ext.transforms.descriptors import within_tma_limits
from inductor_ext.transforms.nest import nest_of
from inductor_ext.transforms.problems import (
    describe_matmul,
    describe_nested,
    describe_reduction,
    describe_tiles,
)
from inductor_ext.transforms.rows import rows_of
from inductor_ext.transforms.specialise import specialise
from schedules import chain, copy, cost, fitting, footprint, gemv, invariant, nested, persistent, reduction
from schedules.copy import CopySchedule
from schedules.main_loops import MAIN_LOOPS
from schedules.matmul import FEW_ROWS, Matmul, MatmulSchedule
from schedules.planning import best_main_loop
from schedules.reduction import ReductionSchedule
from schedules.target import Target
from schedules.times import Estimate, streaming_us

Schedule = MatmulSchedule | nested.NestedSchedule | ReductionSchedule | CopySchedule


@dataclass(frozen=True, eq=False)
class Strategy:
    name: str
    runs: Callable[[Region], bool]
    """The shape of nest that it is for."""
    describe: Callable[[Region, tuple[int, ...], bool], Any]
    """The region as a problem for `schedules`, at some sizes, which may be rounded up."""
    candidates: Callable[[Any, Target], Sequence[Schedule]]
    """The best first."""
    estimate: Callable[[Any, Any, Target], Estimate]
    build: Callable[[Function, Any], Program]
    shrink: Callable[[Any, Any, Target, fitting.Resource], Schedule | None] = lambda *_: None
    safer: Callable[[Any, Any, Target], tuple[Any, Schedule] | None] = lambda *_: None
    """What to try after a fault in the binary: the problem as it is then to be priced, and its schedule."""
    refusal: Callable[[Region, bool], str | None] = lambda region, once_copied: walker.refusal(region)
    """What stands in its way in such a nest, if anything, or would once its operands were aligned."""
    refusal_on: Callable[[Region, tuple[int, ...], Target], str | None] = lambda *_: None
    """The same at some sizes, on a target."""
    resident_blocks: Callable[[Any, Any, Target], int] = lambda *_: 1
    """Of a matmul with some tile, on one multiprocessor."""
    on_request: bool = False
    """It is synchronised by hand, so only the option `gluon`, or a calibration that it won, brings it."""
    can_wait: bool = True
    """Its kernels can be launched as dependent ones. The ring's spare warps would exit without waiting."""
    invariant: bool = False
    """It is for the regions of `batch_invariant`, which take no other."""


def _streaming(us: float, target: Target) -> Estimate:
    return Estimate(us, "launch" if us <= 2 * target.rates.launch_us else "memory")


def _persistent(
    name: str, build: Callable[[Function, Any], Program], refusal: Callable[[Region, bool], str | None]
) -> Strategy:
    def refusal_on(region: Region, sizes: tuple[int, ...], target: Target) -> str | None:
        if not within_tma_limits(region, sizes):
            return "a tensor is empty, or too large for a descriptor"
        return persistent.refusal(describe_matmul(region, sizes, True), target, name)

    return replace(
        POINTERS,
        name=name,
        candidates=lambda problem, target: persistent.candidates(problem, target, name),
        estimate=lambda problem, schedule, target: cost.estimate(
            problem, schedule.tile, target, main_loop=name
        ),
        build=build,
        shrink=functools.partial(persistent.shrink, main_loop=name),
        safer=functools.partial(persistent.safer, main_loop=name),
        refusal=refusal,
        refusal_on=refusal_on,
        on_request=MAIN_LOOPS[name].by_hand,
        can_wait=not MAIN_LOOPS[name].by_hand,
    )


_describe_unpeeled = functools.partial(describe_reduction, may_peel=False)


def _refusal_of_warps(region: Region, sizes: tuple[int, ...], target: Target) -> str | None:
    if target.chip.backend != "cuda":
        return "the GPU is not NVIDIA's"
    if list(nest_of(region)[0].loops) != rows_of(region).passes:
        return "it has a loop that is not along the row"
    spans_warps = reduction.spans_warps(_describe_unpeeled(region, sizes, True), target)
    return None if spans_warps else "a row lies within one warp"


POINTERS = Strategy(
    "pointers",
    lambda region: region.is_matmul,
    describe_matmul,
    fitting.candidates,
    lambda problem, schedule, target: cost.estimate(problem, schedule.tile, target),
    walker.build_matmul,
    fitting.shrink,
    fitting.safer,
    resident_blocks=footprint.resident_blocks,
)
GEMV = Strategy(
    "gemv",
    POINTERS.runs,
    describe_matmul,
    gemv.candidates,
    lambda problem, schedule, target: gemv.estimate(problem, schedule.tile, target),
    gemv_loop.build_gemv,
    gemv.shrink,
    refusal=gemv_loop.refusal,
    refusal_on=lambda region, sizes, target: gemv.refusal(describe_matmul(region, sizes, True), target),
    resident_blocks=gemv.resident_blocks,
)
TMA = _persistent("tma", tma.build_tma, tma.refusal)
RING = _persistent("ring", ring.build_ring, ring.refusal)
KEYS = Strategy(
    "keys",
    lambda region: region.is_nested,
    describe_nested,
    nested.candidates,
    nested.estimate,
    walker.build_nested,
    nested.shrink,
    nested.safer,
)
ROWS = Strategy(
    "rows",
    lambda region: region.whole_rows,
    describe_reduction,
    lambda problem, target: [reduction.deduce(problem, target)],
    lambda problem, schedule, target: _streaming(reduction.predict_us(problem, schedule, target), target),
    walker.build_reduction,
    reduction.shrink,
)
TILES = Strategy(
    "tiles",
    lambda region: not (region.dots or region.whole_rows),
    describe_tiles,
    lambda problem, target: [copy.deduce(problem, target)],
    lambda problem, schedule, target: _streaming(streaming_us(problem.moved_bytes, target), target),
    walker.build_tiles,
)

STRATEGIES = [
    RING,
    TMA,
    GEMV,
    POINTERS,
    replace(POINTERS, invariant=True, candidates=invariant.matmul_candidates),
    KEYS,
    replace(
        KEYS,
        invariant=True,
        candidates=nested.invariant_candidates,
        shrink=nested.shrink_invariant,
    ),
    replace(
        ROWS,
        name="warps",
        describe=_describe_unpeeled,
        candidates=lambda problem, target: [reduction.one_row_a_block(problem, target)],
        build=build_across_warps,
        refusal_on=_refusal_of_warps,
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


def _require_a_bounded_size(region: Region) -> None:
    """Regions stop growing before this. It catches what cannot be cut, such as attention's scores."""
    if (length := region.inlined_length) > MOST_INLINED:
        raise Unsupported(
            f"it would take too long to compile: its functions inline {length} instructions "
            f"for each element, and a kernel may have {MOST_INLINED}"
        )


def _offered(region: Region, target: Target, gluon: bool) -> list[Strategy]:
    alike = (each for each in STRATEGIES if each.runs(region) and each.invariant == region.invariant)
    if region.draws:  # Those on request are in Gluon, which has no `rand`.
        return [each for each in alike if not each.on_request]
    return [each for each in alike if gluon or not each.on_request or target.trusts(each.name)]


def strategies_for(region: Region, sizes: tuple[int, ...], target: Target, gluon: bool) -> list[Strategy]:
    """Those that can run a region. Raises `Unsupported` if there is none."""
    _require_a_bounded_size(region)
    refusals = {
        x: x.refusal(region, False) or x.refusal_on(region, sizes, target)
        for x in _offered(region, target, gluon)
    }
    if not (able := [strategy for strategy, refusal in refusals.items() if not refusal]):
        raise Unsupported([*refusals.values()][-1])
    return able


def main_loops_for(region: Region, target: Target, gluon: bool, once_copied: bool) -> tuple[str, ...]:
    """Those that a matmul's nest allows, or would once its operands were aligned."""
    return tuple(
        each.name for each in _offered(region, target, gluon) if not each.refusal(region, once_copied)
    )


def choose(region: Region, sizes: tuple[int, ...], target: Target, gluon: bool) -> tuple[Strategy, Schedule]:
    """The strategy and the schedule for some sizes, and for all up to the same powers of two."""
    able = {each.name: each for each in strategies_for(region, sizes, target, gluon)}
    strategy = next(iter(able.values()))
    problem = strategy.describe(region, sizes, True)
    if region.is_matmul and len(able) > 1:
        strategy = able[best_main_loop(problem, target, tuple(able), gluon)[0]]
    return strategy, strategy.candidates(problem, target)[0]


def is_dependent(problem: Any, us: float, target: Target, options: Options) -> bool:
    """Whether a launch of this predicted time is to start before the one ahead of it has ended."""
    has_few_rows = isinstance(problem, Matmul) and problem.m <= FEW_ROWS
    is_wanted = bool(options.dependent_launch)
    return is_wanted and chain.gains_from_dependent_launch(us, target, has_few_rows)


def scheduled(region: Region, hints: tuple[int, ...], target: Target, options: Options) -> Spec:
    """A launch of a region, with its schedule for the traced sizes."""
    variant = specialise(region, hints)
    strategy, schedule = choose(variant.region, variant.arguments(hints), target, options.gluon)
    return Spec(region, target.chip, hints, options, strategy.name, schedule, target.calibration)
