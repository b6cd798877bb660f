"""The ways in which a matmul could become a region, each priced against what Inductor would do."""

import contextlib
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace

from torch.fx import Node

from inductor_ext.errors import Unsupported
from inductor_ext.fx.matmuls import is_plain_product
from inductor_ext.plan.baseline import inductors_us, library_problem
from inductor_ext.plan.fusion import Fusion
from inductor_ext.plan.matmuls.operands import partners_of
from inductor_ext.plan.matmuls.site import MatmulSite
from inductor_ext.plan.pricing import MANY_ROWS, MOST_LOSS_AT_MANY_ROWS, Pricing, has_static_rows
from inductor_ext.region.candidate import Candidate
from inductor_ext.region.index import Index
from inductor_ext.region.values import Load
from inductor_ext.transforms.compose import side_by_side
from schedules.cost import streaming_us
from schedules.fitting import streams_weights
from schedules.matmul import Matmul, NothingFits
from schedules.planning import Plan, Unfused, plan_ours, worth_taking
from schedules.units import ITEM_BYTES

NOISE_SHARE = 0.05
"""Between two plans of ours whose predictions are this close, the one with fewer launches is taken."""
_LEVEL_SHARE = 0.98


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
    def anchor(self) -> Node:
        """The matmul that it was grown from."""
        return self.sites[-1].anchor

    @property
    def saved_us(self) -> float:
        return self.inductors_us - self.plan.predicted_us


class Chooser:
    def __init__(self, fusion: Fusion, pricing: Pricing, takes_all: bool) -> None:
        self._fusion, self._pricing, self._target, self._takes_all = (
            fusion,
            pricing,
            pricing.target,
            takes_all,
        )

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
        return max(choices, key=self._worth_us)

    def _worth_us(self, choice: Choice) -> float:
        """Where all is taken, a fuller epilogue wins a close call: it spares Inductor a launch."""
        is_fuller = self._takes_all and not choice.sites[-1].epilogue.is_plain
        allowance_us = NOISE_SHARE * choice.plan.predicted_us if is_fuller else 0
        return choice.saved_us + allowance_us + self._partners_worth_us(choice)

    def _partners_worth_us(self, choice: Choice) -> float:
        """Where a partner would be ours anyway, it is spared a launch of its own, which may be a loss."""
        must_be_ours = self._takes_all or bool(choice.candidate.region.groups)
        if not must_be_ours or not (partners := [x for x in choice.anchors if x is not choice.anchor]):
            return 0
        return sum(map(self._loss_alone_us, partners)) + NOISE_SHARE * choice.plan.predicted_us

    def _loss_alone_us(self, anchor: Node) -> float:
        ours = plan_ours(library_problem(anchor), self._target, main_loops=("tma",))
        return max(ours.predicted_us - inductors_us([anchor], Unfused(), self._target), 0)

    def plainest(self, anchor: Node) -> Choice:
        """One launch with an elementwise epilogue: a choice that does not depend on the number of rows."""
        site = MatmulSite([anchor], self._fusion, plain=True)
        with contextlib.suppress(Unsupported, NothingFits):
            return self._priced(site, site.weights_unpacking(), alone=True)
        return self._priced(site, (), alone=True)

    def _sites(self, anchor: Node) -> Iterator[MatmulSite]:
        """From the least ambitious to the most."""
        site = MatmulSite([anchor], self._fusion)
        if not site.epilogue.is_plain:
            yield MatmulSite([anchor], self._fusion, plain=True)
        yield site
        partners = partners_of(anchor, site.epilogue.grown, self._fusion)
        for first in range(len(partners)):
            with contextlib.suppress(Unsupported):
                yield MatmulSite(sorted([*partners[first:], anchor]), self._fusion)
                return

    def _priced(self, site: MatmulSite, prologue: Collection[Node], alone: bool = False) -> Choice:
        """A launch that is `alone` has no padding copy before it and no second stage after it."""
        strides = {} if prologue or alone else site.free_strides()
        candidate = site.candidate(site.operands, strides, prologue)
        region, problem = candidate.region, self._pricing.problem(candidate)
        loads = all(
            isinstance(region.values[x], Load) for dot in region.dots.values() for x in (dot.left, dot.right)
        )
        may_copy = (
            loads and len(site.anchors) == 1 and is_plain_product(site.anchor) and not (alone or prologue)
        )
        plan = self._pricing.plan(candidate, may_copy, may_split=not alone)
        unfused = site.unfused(problem, candidate.inputs, prologue)
        return Choice(
            (site,),
            candidate,
            strides,
            problem,
            plan,
            unfused,
            inductors_us(site.anchors, unfused, self._target),
        )

    def side_by_side(self, choices: Sequence[Choice]) -> Choice:
        candidate = side_by_side([choice.candidate for choice in choices])
        return Choice(
            tuple(site for choice in choices for site in choice.sites),
            candidate,
            {},
            self._pricing.problem(candidate),
            self._pricing.plan(candidate),
            sum((choice.unfused for choice in choices), Unfused()),
            sum(choice.inductors_us for choice in choices),
        )

    def wins(self, choice: Choice) -> bool:
        """With a dynamic number of rows, it must also not lose much when there are many.

        A narrow weight may lose as much there as it gains at the traced rows.
        """
        if not self.wins_as_traced(choice):
            return False
        if has_static_rows(choice.candidate) or choice.problem.m >= MANY_ROWS:
            return True
        # Inductor unpacks a weight once, whatever the rows.
        is_unpacked = choice.problem.item_bytes[1] < ITEM_BYTES[choice.problem.dtype]
        growth = 1 if is_unpacked else MANY_ROWS / choice.problem.m
        unfused = replace(choice.unfused, moved_bytes=choice.unfused.moved_bytes * growth)
        gain = choice.inductors_us / choice.plan.predicted_us
        ours = self._pricing.plan(choice.candidate, any(choice.plan.copies), rows=MANY_ROWS)
        theirs_us = inductors_us(choice.anchors, unfused, self._target, MANY_ROWS)
        return ours.predicted_us <= max(MOST_LOSS_AT_MANY_ROWS, gain * is_unpacked) * theirs_us

    def wins_as_traced(self, choice: Choice) -> bool:
        """The margins come from cuBLAS's recordings. For 8-bit products and groups, torch has other kernels.

        Where memory is the bound, Triton kernels for groups are recorded at the library's price.
        """
        fuses, groups = choice.unfused != Unfused() or len(choice.anchors) > 1, choice.candidate.region.groups
        if choice.plan.bound == "compute" or not (groups or ITEM_BYTES[choice.problem.dtype] == 1):
            is_safe = fuses and self._is_level_with_any_library(choice)
            return is_safe or worth_taking(choice.plan, choice.inductors_us, fuses, self._target)
        return choice.plan.predicted_us <= (1 + NOISE_SHARE * bool(groups)) * choice.inductors_us

    def _is_level_with_any_library(self, choice: Choice) -> bool:
        """A margin is for a library that beats its prediction, and none beats the memory's best rate."""
        if not (self._target.fitted and streams_weights(choice.problem, self._target)):
            return False
        weights_bytes = (library_problem(anchor).operand_bytes[1] for anchor in choice.anchors)
        least_us = sum(streaming_us(x, self._target) for x in weights_bytes) + choice.unfused.us(self._target)
        return choice.plan.predicted_us <= min(choice.inductors_us, least_us / _LEVEL_SHARE)
