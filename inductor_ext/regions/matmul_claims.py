"""Decide between our kernel and the library for a matmul, and pad its operands for whichever runs it."""

import contextlib
import itertools

from torch.fx import Node

from inductor_ext.errors import Slower, Unsupported
from inductor_ext.regions.choices import Choice, Chooser
from inductor_ext.regions.copies import padded_copy
from inductor_ext.regions.library import can_pad, use_padded_operands
from inductor_ext.regions.matmul import library_problem
from inductor_ext.regions.operands import operands_of, siblings_of
from inductor_ext.regions.reductions import is_reduction
from inductor_ext.regions.region import K, Region
from inductor_ext.regions.splitting import piece_length, split_k
from inductor_ext.regions.translator import Candidate
from inductor_ext.regions.workspace import PRICED_AS, Workspace
from schedules.matmul import Matmul, NothingFits
from schedules.planning import PIECE_GRANULE, plan_library
from schedules.target import Target

_MOST_SIBLINGS = 3


class MatmulClaims:
    def __init__(self, workspace: Workspace) -> None:
        self._workspace, self._fusion, self._surgeon = workspace, workspace.fusion, workspace.surgeon
        self._copies: dict[tuple[Region, tuple[Node, ...]], tuple[Node, Node]] = {}

    def claim(self, anchor: Node, target: Target) -> None:
        """Raises `Unsupported` to decline."""
        chooser = Chooser(self._fusion, target, self._workspace.lessons.slowdowns)
        if self._workspace.options.batch_invariant:
            self._take(chooser.plainest(anchor), target)
            return
        siblings = [node for node in siblings_of(anchor, self._fusion) if node < anchor][:_MOST_SIBLINGS]
        choice = chooser.best(anchor, siblings)
        if not set(siblings) <= set(choice.anchors):
            # On its own it may not have a prologue that its siblings need too.
            alone = chooser.best(anchor) if choice.shares_a_prologue else choice
            choice = self._together(choice, siblings, chooser) or alone
        if self._workspace.only_if_faster:
            self._require_a_win(choice, chooser, target)
        self._take(choice, target)

    def _together(self, first: Choice, siblings: list[Node], chooser: Chooser) -> Choice | None:
        """With the siblings that can share its launch, if that is the best that can be done with them."""
        choices = [first]
        for node in siblings:
            if not any(node in choice.anchors for choice in choices):
                with contextlib.suppress(Unsupported, NothingFits):
                    choice = chooser.best(node, [*first.anchors, *siblings])
                    if all(_are_independent(choice, other) for other in choices):
                        choices.append(choice)
        if len(choices) < 2 or any(x.strides for x in choices):
            return None
        try:
            together = chooser.side_by_side(choices[::-1])
        except (Unsupported, NothingFits):
            return None
        careful = self._workspace.only_if_faster
        apart = sum(x.saved_us for x in choices if not careful or chooser.wins(x))
        return together if together.saved_us >= apart and (not careful or chooser.wins(together)) else None

    def _require_a_win(self, choice: Choice, chooser: Chooser, target: Target) -> None:
        """Decline the matmul if the library is the better choice, and pad it for the library if that pays."""
        referee, anchor = self._workspace.referee, choice.anchors[-1]
        problem = library_problem(anchor)
        library = plan_library(problem, choice.unfused, target)
        if referee and not any(choice.plan.copies + library.copies) and choice.plan.splits == 1:
            ours_us = referee.ours_us(self._workspace.spec(choice.candidate, target))
            inductors_us = referee.inductors_us(choice.anchors, choice.unfused)
            how, wins = "measured", ours_us <= inductors_us
        else:
            ours_us, inductors_us = choice.plan.predicted_us, choice.inductors_us
            how, wins = "predicted", chooser.wins(choice)
        if wins:
            return
        reason = f"{how} {ours_us:.1f} us, against {inductors_us:.1f} us with the library"
        if any(library.copies) and can_pad(anchor):
            pad_m, pad_n, pad_k = library.padded
            unpadded, operands = operands_of(anchor), operands_of(anchor)
            for side in itertools.compress((0, 1), library.copies):
                pad = (pad_k, pad_n) if side else (pad_m, pad_k)
                operands[side] = self._copy(anchor, side, pad, _is_transposed(problem, side), target)
            use_padded_operands(self._surgeon, anchor, operands, (pad_m, pad_n))
            self._surgeon.erase_unused(unpadded)
            reason += " on padded operands"
        raise Slower(reason + ", which is too close" * (ours_us < inductors_us), ours_us, inductors_us)

    def _take(self, choice: Choice, target: Target) -> None:
        site, candidate, plan = choice.sites[-1], choice.candidate, choice.plan
        operands = list(site.operands)
        reductions = (node for each in choice.sites for node in each.members if is_reduction(node))
        self._workspace.join(site.anchor, [*choice.anchors, *reductions])
        try:
            for side in itertools.compress((0, 1), plan.copies):
                transposed = _is_transposed(choice.problem, side)
                operands[side] = self._copy(
                    site.anchor, side, (transposed, not transposed), transposed, target
                )
            if any(plan.copies):
                candidate = site.candidate(operands, choice.strides, ())
            if plan.splits > 1:
                results = self._launch_split(candidate, choice, target)
            else:
                results = self._launch(candidate, choice, target)
            self._surgeon.replace([node for each in choice.sites for node in each.outputs], results)
        finally:
            self._surgeon.erase_unused(operands)
        for node in choice.strides.keys() & candidate.inputs:
            self._surgeon.restride(node, candidate)

    def _launch(self, candidate: Candidate, choice: Choice, target: Target) -> list[Node]:
        results = self._workspace.launch(choice.anchors[-1], candidate, target, choice.inductors_us)
        results[0].all_input_nodes[0].meta[PRICED_AS] = choice.candidate.region
        return results

    def _launch_split(self, candidate: Candidate, choice: Choice, target: Target) -> list[Node]:
        anchor = choice.anchors[-1]
        pieces = piece_length(candidate.region.space.extents[K], choice.plan.splits, PIECE_GRANULE)
        first, second = split_k(candidate.region, *pieces)
        partials = self._launch(candidate.with_region(first), choice, target)
        try:
            return self._workspace.launch(anchor, candidate.with_region(second, *partials), target)
        except Unsupported:
            self._surgeon.erase_unused(partials)
            raise

    def _copy(
        self, anchor: Node, side: int, pad: tuple[bool, bool], transposed: bool, target: Target
    ) -> Node:
        """An aligned copy of an operand. Matmuls that read the same operand share it."""
        candidate = padded_copy(anchor, operands_of(anchor)[side], pad, transposed, self._fusion)
        key = candidate.region, candidate.inputs
        [copy] = self._workspace.launch(anchor, candidate, target)
        if key in self._copies:
            sibling, its_copy = self._copies[key]
            if sibling is not anchor and its_copy.users and self._fusion.together(anchor, sibling):
                self._surgeon.replace([its_copy], [copy])
        self._copies[key] = anchor, copy
        return copy


def _are_independent(one: Choice, other: Choice) -> bool:
    """Neither region needs, or would compute, anything that comes from the other."""
    for first, second in ((one, other), (other, one)):
        needed = {*second.candidate.inputs, *(node for site in second.sites for node in site.members)}
        last = max(needed)
        reached, pending = set[Node](), [node for site in first.sites for node in site.members]
        while pending:
            if (node := pending.pop()) not in reached and not last < node:
                reached.add(node)
                pending += node.users
        if not reached.isdisjoint(needed):
            return False
    return True


def _is_transposed(problem: Matmul, side: int) -> bool:
    """Whether an operand is read down its columns."""
    return problem.along_k[side] == (side == 1)
