"""The ways in which a matmul could become a region, each priced against what Inductor would do."""

import contextlib
import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from torch.fx import Node

from inductor_ext.errors import Unsupported
from inductor_ext.regions.compose import side_by_side
from inductor_ext.regions.fusion import Fusion
from inductor_ext.regions.index import Index
from inductor_ext.regions.matmul import MatmulSite, library_problem
from inductor_ext.regions.operands import partners_of
from inductor_ext.regions.problems import describe_matmul
from inductor_ext.regions.region import Load, M, Region
from inductor_ext.regions.splitting import can_split_k
from inductor_ext.regions.translator import Candidate
from inductor_ext.regions.workspace import MANY_ROWS, MOST_LOSS_AT_MANY_ROWS, as_traced
from schedules.matmul import Matmul, NothingFits
from schedules.planning import Plan, Unfused, plan_library, plan_ours, worth_taking
from schedules.target import Target


@dataclass(frozen=True)
class Choice:
    sites: tuple[MatmulSite, ...]
    """Several run side by side."""
    candidate: Candidate
    strides: dict[Node, Index]
    problem: Matmul
    plan: Plan
    unfused: Unfused
    inductors_us: float
    shares_a_prologue: bool = False

    @property
    def anchors(self) -> list[Node]:
        return [anchor for site in self.sites for anchor in site.anchors]

    @property
    def saved_us(self) -> float:
        return self.inductors_us - self.plan.predicted_us


class Chooser:
    def __init__(self, fusion: Fusion, target: Target, slowdowns: Mapping[Region, float]) -> None:
        self._fusion, self._target, self._slowdowns = fusion, target, slowdowns

    def _as_built(self, plan: Plan, candidate: Candidate) -> Plan:
        return replace(plan, predicted_us=plan.predicted_us * self._slowdowns.get(candidate.region, 1))

    def best(self, anchor: Node, beside: Collection[Node] = ()) -> Choice:
        """The region around one matmul that saves most. Raises `Unsupported` if there is none."""
        choices = []
        for site in self._sites(anchor):
            a_side, b_side = site.prologues(beside)
            prologues = dict.fromkeys(map(frozenset, ((), b_side, a_side | b_side)))
            for prologue in prologues:
                try:
                    choices.append(
                        replace(
                            self._priced(site, prologue), shares_a_prologue=bool(beside and prologue & a_side)
                        )
                    )
                except (Unsupported, NothingFits):
                    if site.epilogue.is_plain and len(site.anchors) == 1 and not prologue:
                        raise
        return max(choices, key=lambda choice: choice.saved_us)

    def plainest(self, anchor: Node) -> Choice:
        """One launch with an elementwise epilogue: a choice that does not depend on the number of rows."""
        return self._priced(MatmulSite([anchor], self._fusion, plain=True), (), alone=True)

    def _sites(self, anchor: Node) -> Iterator[MatmulSite]:
        """From the least ambitious to the most."""
        site = MatmulSite([anchor], self._fusion)
        if not site.epilogue.is_plain:
            yield MatmulSite([anchor], self._fusion, plain=True)
        yield site
        partners = partners_of(anchor, site.epilogue.grown, self._fusion)
        for first in range(len(partners)):
            with contextlib.suppress(Unsupported):
                yield MatmulSite([*partners[first:], anchor], self._fusion)
                return

    def _priced(self, site: MatmulSite, prologue: Collection[Node], alone: bool = False) -> Choice:
        """A launch that is `alone` has no padding copy before it and no second stage after it."""
        strides = {} if prologue or alone else site.free_strides()
        candidate = site.candidate(site.operands, strides, prologue)
        region, sizes = as_traced(candidate)
        problem = describe_matmul(region, sizes)
        loads = all(
            isinstance(region.values[arg], Load) for dot in region.dots.values() for arg in dot.args[:2]
        )
        may_copy = loads and len(site.anchors) == 1 and not alone
        plan = plan_ours(problem, self._target, may_copy, can_split_k(region) and not alone)
        plan = self._as_built(plan, candidate)
        unfused = site.unfused(problem, candidate.inputs, prologue)
        return Choice(
            (site,), candidate, strides, problem, plan, unfused, self._inductors_us(site.anchors, unfused)
        )

    def _inductors_us(self, anchors: Sequence[Node], unfused: Unfused, rows: int | None = None) -> float:
        problems = (replace(problem, m=rows or problem.m) for problem in map(library_problem, anchors))
        around = itertools.chain([unfused], itertools.repeat(Unfused()))
        return sum(
            plan_library(*pair, self._target).predicted_us for pair in zip(problems, around, strict=False)
        )

    def side_by_side(self, choices: Sequence[Choice]) -> Choice:
        candidate = side_by_side([choice.candidate for choice in choices])
        problem = describe_matmul(*as_traced(candidate))
        launches, moved_bytes = (
            sum(each) for each in zip(*(vars(x.unfused).values() for x in choices), strict=True)
        )
        return Choice(
            tuple(site for choice in choices for site in choice.sites),
            candidate,
            {},
            problem,
            self._as_built(plan_ours(problem, self._target), candidate),
            Unfused(launches, moved_bytes),
            sum(choice.inductors_us for choice in choices),
        )

    def wins(self, choice: Choice) -> bool:
        """With a dynamic number of rows, it must also not lose much when there are many."""
        fuses = choice.unfused != Unfused() or len(choice.anchors) > 1
        if not worth_taking(choice.plan, choice.inductors_us, fuses, self._target):
            return False
        if choice.candidate.region.space.extents[M].is_Integer or choice.problem.m >= MANY_ROWS:
            return True
        unfused = replace(
            choice.unfused, moved_bytes=choice.unfused.moved_bytes * MANY_ROWS / choice.problem.m
        )
        ours = plan_ours(replace(choice.problem, m=MANY_ROWS), self._target, any(choice.plan.copies))
        return ours.predicted_us <= MOST_LOSS_AT_MANY_ROWS * self._inductors_us(
            choice.anchors, unfused, MANY_ROWS
        )
