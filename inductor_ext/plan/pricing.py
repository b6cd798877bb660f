"""The predicted time of a region of ours, under the strategy that would run it."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from inductor_ext.ir import tma
from inductor_ext.options import Options
from inductor_ext.region.candidate import Candidate
from inductor_ext.region.region import Region
from inductor_ext.strategies import Strategy, strategies_for
from inductor_ext.traits import SPLIT_FLOAT32
from inductor_ext.transforms.narrow import with_float32_split
from inductor_ext.transforms.specialise import specialise
from inductor_ext.transforms.splitting import can_split_product
from schedules.matmul import gains_from_split_float32
from schedules.planning import Plan, plan_ours
from schedules.target import Target
from schedules.units import VECTOR_BYTES

MANY_ROWS, MOST_LOSS_AT_MANY_ROWS = 4096, 1.1
"""A graph with a dynamic number of rows is planned for those it was traced with, and checked at this many."""


def has_static_rows(candidate: Candidate) -> bool:
    return bool(candidate.region.extents[candidate.region.rows].is_Integer)


@dataclass(frozen=True)
class Pricing:
    target: Target
    options: Options
    slowdowns: Mapping[Region, float]

    def as_run(self, region: Region) -> Region:
        """With its float32 products on tensor cores, where that is wanted and the target gains by it."""
        asked = self.options.split_float32
        is_wanted = self.target.trusts(SPLIT_FLOAT32) if asked is None else asked
        is_able = gains_from_split_float32(self.target) and not self.target.bars({SPLIT_FLOAT32})
        return with_float32_split(region) if is_wanted and is_able else region

    def _as_traced(self, candidate: Candidate) -> tuple[Region, tuple[int, ...]]:
        """The variant of a region that the traced call would run, and its sizes."""
        variant = specialise(self.as_run(candidate.region), candidate.hints)
        return variant.region, variant.arguments(candidate.hints)

    def strategy(self, candidate: Candidate) -> Strategy:
        return strategies_for(*self._as_traced(candidate), self.target, self.options.gluon)[0]

    def problem(self, candidate: Candidate) -> Any:
        return self.strategy(candidate).describe(*self._as_traced(candidate), False)

    def plan(
        self, candidate: Candidate, may_copy: bool = False, may_split: bool = True, rows: int | None = None
    ) -> Plan:
        """For the traced number of rows, or for another."""
        strategy, problem, target = self.strategy(candidate), self.problem(candidate), self.target
        if strategy.kind != "matmul":
            problem = replace(problem, rows=rows or problem.rows)
            return Plan(strategy.estimate(problem, strategy.candidates(problem, target)[0], target).us)
        once_copied = may_copy and min(problem.load_bytes) < VECTOR_BYTES
        takes_tma = not (
            candidate.region.invariant or tma.refusal(self._as_traced(candidate)[0], once_copied)
        )
        main_loops = (("tma", "ring") if self.options.gluon else ("tma",)) if takes_tma else ()
        may_split = may_split and can_split_product(candidate.region)
        plan = plan_ours(replace(problem, m=rows or problem.m), target, may_copy, may_split, main_loops)
        return replace(plan, predicted_us=plan.predicted_us * self.slowdowns.get(candidate.region, 1))
