"""The schedule of a region of ours, and its predicted time."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from inductor_ext.codegen.strategies import Strategy, is_dependent, main_loops_for, scheduled, strategies_for
from inductor_ext.codegen.traits import DEPENDENT, SPLIT_FLOAT32
from inductor_ext.options import Options
from inductor_ext.plan.proposal import Change
from inductor_ext.region.candidate import Candidate
from inductor_ext.region.op import Spec
from inductor_ext.region.region import Region
from inductor_ext.transforms.packed.narrow import with_float32_split
from inductor_ext.transforms.specialise import specialise
from inductor_ext.transforms.splitting import can_split_product
from schedules import chain, margins
from schedules.matmul import gains_from_split_float32
from schedules.planning import Plan, plan_ours
from schedules.target import Target
from schedules.units import VECTOR_BYTES

Sizes = tuple[int, ...]
MANY_ROWS = 4096
"""A graph with a dynamic number of rows is planned for those it was traced with, and checked at this many."""


def has_static_rows(candidate: Candidate) -> bool:
    return bool(candidate.region.extents[candidate.region.rows].is_Integer)


class Pricing:
    def __init__(self, target: Target, options: Options, slowdowns: Mapping[Region, float]) -> None:
        """Layers repeat their regions, so each answer is kept."""
        overlaps = options.dependent_launch and not target.bars({DEPENDENT})
        self.target = target if overlaps else chain.without_overlap(target)
        self.options, self._slowdowns = options, slowdowns
        self._as_traced, self._spec = functools.cache(self._specialised), functools.cache(self._scheduled)

    def _as_run(self, region: Region) -> Region:
        """With its float32 products on tensor cores, where that is wanted and the target gains by it."""
        asked = self.options.split_float32
        is_wanted = self.target.trusts(SPLIT_FLOAT32) if asked is None else asked
        is_able = gains_from_split_float32(self.target) and not self.target.bars({SPLIT_FLOAT32})
        return with_float32_split(region) if is_wanted and is_able else region

    def _specialised(self, region: Region, hints: Sizes) -> tuple[Region, Sizes, Strategy]:
        """The variant of a region that the traced call would run, its sizes, and a strategy for it."""
        variant = specialise(self._as_run(region), hints)
        region, sizes = variant.region, variant.arguments(hints)
        return region, sizes, strategies_for(region, sizes, self.target, self.options.gluon)[0]

    def _scheduled(self, region: Region, hints: Sizes) -> Spec:
        return scheduled(self._as_run(region), hints, self.target, self.options)

    def spec(self, candidate: Candidate) -> Spec:
        """With the strategy and the schedule that its launch will carry."""
        return self._spec(candidate.region, candidate.hints)

    def problem(self, candidate: Candidate) -> Any:
        region, sizes, strategy = self._as_traced(candidate.region, candidate.hints)
        return strategy.describe(region, sizes, False)

    def plan(
        self, candidate: Candidate, may_copy: bool = False, may_split: bool = True, rows: int | None = None
    ) -> Plan:
        """For the traced number of rows, or for another. Only a matmul has a choice of copies and splits."""
        region, _, strategy = self._as_traced(candidate.region, candidate.hints)
        problem, target, gluon = self.problem(candidate), self.target, self.options.gluon
        if not region.is_matmul:
            problem = replace(problem, rows=rows or problem.rows)
            return Plan(strategy.estimate(problem, strategy.candidates(problem, target)[0], target).us)
        may_copy = may_copy and min(problem.load_bytes) < VECTOR_BYTES
        may_split = may_split and can_split_product(candidate.region)
        problem = replace(problem, m=rows or problem.m)
        main_loops = main_loops_for(region, target, gluon, may_copy)
        plan = plan_ours(problem, target, may_copy, may_split, main_loops, gluon)
        return replace(plan, predicted_us=plan.predicted_us * self._slowdowns.get(candidate.region, 1))

    def overlap_us(self, us: float, problem: Any = None) -> float:
        """What a launch of this length saves beside another of ours."""
        return (
            chain.overlap_us(us, self.target) if is_dependent(problem, us, self.target, self.options) else 0
        )

    def in_sequence_us(self, times_us: Sequence[float]) -> float:
        return sum(times_us) - sum(map(self.overlap_us, times_us[1:]))

    def us(self, change: Change) -> float:
        """Of its launches, each as it stands."""
        return self.in_sequence_us(
            [self.plan(x.candidate, may_split=False).predicted_us for x in change.launches]
        )

    def margin_for_not_storing(self, product_bytes: int, change: Change) -> margins.Margin:
        """For a change whose first launch reduces a product in its epilogue."""
        if product_bytes > self.target.chip.l2_bytes:
            return margins.SPARES_MEMORY
        return margins.FUSED[self.plan(change.launches[0].candidate, may_split=False).bound]
