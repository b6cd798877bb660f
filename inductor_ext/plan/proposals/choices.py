"""The regions that a matmul could become, each priced against Inductor, and the best of them."""

import contextlib
import functools
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace

from torch.fx import Node

from inductor_ext.errors import Unsupported
from inductor_ext.fx.matmuls import is_plain_product
from inductor_ext.fx.nodes import op_name
from inductor_ext.plan.adjacency import Adjacency
from inductor_ext.plan.baseline import inductors_us, library_problem
from inductor_ext.plan.decision import objection
from inductor_ext.plan.graph.order import written_before
from inductor_ext.plan.graph.surgery import dependants
from inductor_ext.plan.growth.grower import Reach
from inductor_ext.plan.growth.operands import partners_of, siblings_of
from inductor_ext.plan.growth.products import GrownProducts, Layouts
from inductor_ext.plan.growth.tiles import ELEMENTWISE, TILE
from inductor_ext.plan.pricing import MANY_ROWS, has_static_rows
from inductor_ext.plan.proposal import Price
from inductor_ext.plan.workspace import Workspace
from inductor_ext.region.candidate import Candidate
from inductor_ext.region.values import Load
from inductor_ext.transforms.compose import side_by_side
from schedules import margins
from schedules.fitting import streams_weights
from schedules.main_loops import offered
from schedules.matmul import Matmul, NothingFits
from schedules.planning import Plan, Unfused, plan_ours
from schedules.times import streaming_us
from schedules.units import ITEM_BYTES

_CLOSE_SHARE = margins.FEWER_LAUNCHES.share - 1
_LEVEL_SHARE = 0.98


@dataclass(frozen=True)
class Choice:
    branches: tuple[GrownProducts, ...]
    """Several run side by side. The last is the one that the choice is for."""
    candidate: Candidate[Node]
    problem: Matmul
    plan: Plan
    unfused: Unfused
    inductors_us: float
    layouts: Layouts
    """Of the operands whose producers are to write aligned rows."""
    added_us: float
    """For what Inductor has to store because of us."""
    shares_a_prologue: bool = False

    @property
    def products(self) -> list[Node]:
        return [product for branch in self.branches for product in branch.products]

    @property
    def anchor(self) -> Node:
        return self.branches[-1].anchor

    @property
    def saved_us(self) -> float:
        return self.inductors_us - self.plan.predicted_us - self.added_us


class Chooser:
    def __init__(self, workspace: Workspace, anchor: Node) -> None:
        self._workspace, self._pricing, self._anchor = workspace, workspace.pricing(anchor), anchor
        self._target, self._takes_all = self._pricing.target, not workspace.only_if_faster

    def plainest(self) -> Choice:
        """One launch with an elementwise epilogue: a choice that does not depend on the number of rows."""
        grown = self._grown([self._anchor], ELEMENTWISE)
        with contextlib.suppress(Unsupported, NothingFits):
            return self._priced(grown, grown.weights_unpacking(), alone=True)
        return self._priced(grown, (), alone=True)

    def best(self) -> Choice:
        """With the matmuls of the same input, if that is best. Raises `Unsupported` if there is no region."""
        anchor = self._anchor
        siblings = siblings_of(anchor, self._workspace.fusion)
        choice = self._best_around(anchor, siblings)
        if set(siblings) <= set(choice.products):
            return choice
        try:
            return self._with_siblings(choice, siblings)
        except (Unsupported, NothingFits) as reason:
            self._workspace.note_apart(anchor, f"another matmul of the same input: {reason}")
        # On its own it may not have a prologue that its siblings need too.
        return self._best_around(anchor) if choice.shares_a_prologue else choice

    def _best_around(self, anchor: Node, beside: Collection[Node] = ()) -> Choice:
        choices = []
        for grown in self._regions(anchor):
            a_side, b_side = grown.prologues(beside)
            for prologue in dict.fromkeys(map(frozenset, ((), b_side, a_side | b_side))):
                try:
                    choice = self._priced(grown, prologue)
                    choices.append(replace(choice, shares_a_prologue=bool(beside and prologue & a_side)))
                except (Unsupported, NothingFits):
                    if grown.is_elementwise and len(grown.products) == 1 and not prologue:
                        raise
        return max(choices, key=self._worth_us)

    def _grown(self, products: Sequence[Node], reach: Reach) -> GrownProducts:
        grown = GrownProducts(products, self._workspace.fusion, reach)
        grown.cut()
        return grown

    def _regions(self, anchor: Node) -> Iterator[GrownProducts]:
        """From the least ambitious to the most."""
        grown = self._grown([anchor], TILE)
        if not grown.is_elementwise:
            yield self._grown([anchor], ELEMENTWISE)
        yield grown
        partners = partners_of(anchor, grown.reached, self._workspace.fusion)
        for first in range(len(partners)):
            with contextlib.suppress(Unsupported):
                yield self._grown(sorted([*partners[first:], anchor]), TILE)
                return

    def _worth_us(self, choice: Choice) -> float:
        """Where all is taken, a fuller epilogue wins a close call: it spares Inductor a launch."""
        is_fuller = self._takes_all and not choice.branches[-1].is_elementwise
        allowance_us = _CLOSE_SHARE * choice.plan.predicted_us if is_fuller else 0
        return choice.saved_us + allowance_us + self._partners_worth_us(choice)

    def _partners_worth_us(self, choice: Choice) -> float:
        """Where a partner would be ours anyway, it is spared a launch of its own, which may be a loss."""
        must_be_ours = self._takes_all or bool(choice.candidate.region.groups)
        if not must_be_ours or not (partners := [x for x in choice.products if x is not choice.anchor]):
            return 0
        return sum(map(self._loss_alone_us, partners)) + _CLOSE_SHARE * choice.plan.predicted_us

    def _loss_alone_us(self, product: Node) -> float:
        ours = plan_ours(library_problem(product), self._target, main_loops=offered(self._target))
        return max(ours.predicted_us - inductors_us([product], Unfused(), self._target), 0)

    def _priced(self, grown: GrownProducts, prologue: Collection[Node], alone: bool = False) -> Choice:
        """A launch that is `alone` has no padding copy before it and no second stage after it."""
        layouts = {} if prologue or alone else grown.free_strides()
        candidate = grown.candidate(prologue, layouts)
        region, problem = candidate.region, self._pricing.problem(candidate)
        operands = (region.values[x] for dot in region.dots.values() for x in (dot.left, dot.right))
        is_plain = len(grown.products) == 1 and is_plain_product(grown.anchor) and not (alone or prologue)
        may_copy = is_plain and all(isinstance(operand, Load) for operand in operands)
        plan = self._pricing.plan(candidate, may_copy, may_split=not alone)
        unfused, added = grown.unfused(problem, candidate.inputs, prologue)
        theirs_us = inductors_us(list(grown.products), unfused, self._target)
        return Choice((grown,), candidate, problem, plan, unfused, theirs_us, layouts, added.us(self._target))

    # Side by side

    def _with_siblings(self, first: Choice, siblings: list[Node]) -> Choice:
        choices = [first]
        for node in siblings:
            if not any(node in choice.products for choice in choices):
                with contextlib.suppress(Unsupported, NothingFits):
                    choice = self._best_around(node, [*first.products, *siblings])
                    if all(_are_independent(choice, other) for other in choices):
                        choices.append(choice)
        if len(choices) < 2:
            raise Unsupported("one needs the other's result, or is not supported")
        if any(choice.layouts for choice in choices):
            raise Unsupported("one needs a padded operand")
        together = self._side_by_side(choices[::-1])
        apart_us = sum(map(self.gain_us, choices))
        allowance_us = _CLOSE_SHARE * together.plan.predicted_us if self._takes_all else 0
        if together.saved_us < apart_us - allowance_us or not self._is_taken(together):
            raise Unsupported("one launch for both is not predicted to pay")
        return together

    def _side_by_side(self, choices: Sequence[Choice]) -> Choice:
        candidate = side_by_side([choice.candidate for choice in choices])
        return Choice(
            tuple(branch for choice in choices for branch in choice.branches),
            candidate,
            self._pricing.problem(candidate),
            self._pricing.plan(candidate),
            sum((choice.unfused for choice in choices), Unfused()),
            sum(choice.inductors_us for choice in choices),
            {},
            sum(choice.added_us for choice in choices),
        )

    # Prices

    def _is_taken(self, choice: Choice) -> bool:
        return self._takes_all or not objection(self.price(choice), self._target)

    def gain_us(self, choice: Choice) -> float:
        """What it would save, or nothing if it would be declined."""
        return choice.saved_us if self._is_taken(choice) else 0

    def price(self, choice: Choice, measured_us: tuple[float, float] | None = None) -> Price:
        """A measurement is of a launch alone. Unlike the library, ours also overlaps its neighbours."""
        members = {node for branch in choice.branches for node in branch.members}
        adjacency = Adjacency(self._workspace, members, choice.candidate.inputs)
        ours_us, theirs_us = measured_us or (choice.plan.predicted_us, choice.inductors_us)
        overlap_us = self._pricing.overlap_us(ours_us, choice.problem)
        price = Price(ours_us + choice.added_us, theirs_us, margins.LEVEL, is_measured=bool(measured_us))
        if not measured_us:
            margin = self._margin(choice, bool(overlap_us and (adjacency.overlaps or adjacency.hopes)))
            at_many_rows = functools.partial(self._price_at_many_rows, choice)
            price = replace(price, margin=margin, at_large_sizes=at_many_rows)
        return adjacency.priced_in(price, overlap_us)

    def _margin(self, choice: Choice, overlaps: bool) -> margins.Margin:
        """The library's lead is cuBLAS's. For 8-bit products and for groups, torch has other kernels."""
        fuses, bound = choice.unfused != Unfused() or len(choice.products) > 1, choice.plan.bound
        if bound != "compute" and choice.candidate.region.groups:
            return margins.NOISE
        is_8_bit = bound != "compute" and ITEM_BYTES[choice.problem.dtype] == 1
        is_level = is_8_bit or self._gains_only_launches(choice, fuses, overlaps)
        return margins.LEVEL if is_level else margins.of_a_matmul(bound, fuses)

    def _gains_only_launches(self, choice: Choice, fuses: bool, overlaps: bool) -> bool:
        """Both sides stream the same weights, and what we save beside those is counted, so it is sure.

        In a chain that is the overlap. Alone it is what we fuse, if we are at the DRAM roofline.
        """
        if not (self._target.fitted and streams_weights(choice.problem, self._target)):
            return False
        weights_bytes = (library_problem(product).operand_bytes[1] for product in choice.products)
        least_us = sum(streaming_us(x, self._target) for x in weights_bytes) + choice.unfused.us(self._target)
        return overlaps or (fuses and choice.plan.predicted_us <= least_us / _LEVEL_SHARE)

    def _price_at_many_rows(self, choice: Choice) -> Price | None:
        """A narrow weight may lose as much there as it gains at the traced rows."""
        if has_static_rows(choice.candidate) or choice.problem.m >= MANY_ROWS:
            return None
        # Inductor unpacks a weight once, whatever the rows.
        is_unpacked = choice.problem.item_bytes[1] < ITEM_BYTES[choice.problem.dtype]
        growth = 1 if is_unpacked else MANY_ROWS / choice.problem.m
        unfused = replace(choice.unfused, moved_bytes=choice.unfused.moved_bytes * growth)
        gain = choice.inductors_us / choice.plan.predicted_us
        ours = self._pricing.plan(choice.candidate, any(choice.plan.copies), rows=MANY_ROWS)
        margin = margins.Margin(max(margins.AT_LARGE_SIZES.share, gain * is_unpacked))
        return Price(
            ours.predicted_us, inductors_us(choice.products, unfused, self._target, MANY_ROWS), margin
        )


def _are_independent(one: Choice, other: Choice) -> bool:
    """Neither region needs anything that comes from the other, and no read moves past the other's write.

    In a later call, what a product reads may overlap what the other writes in place.
    """
    for first, second in ((one, other), (other, one)):
        theirs = [node for branch in second.branches for node in branch.members]
        writes = [node for node in theirs if op_name(node) == "index_put"]
        readers = [branch.before for branch in first.branches if branch.before]
        if writes and readers and min(readers) < max(writes):
            return False
        if any(written_before(write, product) for write in writes for product in first.products):
            return False
        needed = {*second.candidate.inputs, *theirs}
        own = {node for branch in first.branches for node in branch.members}
        if not needed.isdisjoint(own | dependants(own, before=max(needed).next)):
            return False
    return True
