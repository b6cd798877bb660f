"""Decide between our kernel and the library for each matmul, and pad its operands for whichever runs it."""

import contextlib
import itertools
from dataclasses import dataclass

from torch.fx import Node

from inductor_ext.errors import Unsupported
from inductor_ext.fx.matmuls import MATMUL_OPS, is_matmul, is_plain_product, operands_of
from inductor_ext.fx.nodes import op_name
from inductor_ext.fx.reductions import is_reduction
from inductor_ext.plan.baseline import library_problem
from inductor_ext.plan.matmuls.choices import NOISE_SHARE, Choice, Chooser
from inductor_ext.plan.matmuls.library import can_pad, use_padded_operands
from inductor_ext.plan.matmuls.operands import siblings_of, thin_among
from inductor_ext.plan.matmuls.padding import padded_copy
from inductor_ext.plan.order import written_before
from inductor_ext.plan.pricing import MANY_ROWS
from inductor_ext.plan.workspace import Decision, Leave, Workspace
from schedules.matmul import Matmul, NothingFits
from schedules.planning import Plan, plan_library


def take_matmuls(workspace: Workspace) -> None:
    """Later ones go first: an op that joins two products then falls to the one that need not wait.

    Thin ones go last, since a deeper product may take them in.
    """
    matmuls = [*filter(is_matmul, reversed(workspace.graph.nodes))]
    thin = thin_among(node for node in matmuls if op_name(node) in MATMUL_OPS)
    workspace.decide_each(sorted(matmuls, key=thin.__contains__), _decide)


def decide_alone(workspace: Workspace, anchor: Node, must_take: bool) -> Decision:
    """For a matmul that may share its launch with no other, and has only an elementwise epilogue."""
    chooser = Chooser(workspace.fusion, workspace.pricing(anchor), takes_all=not workspace.only_if_faster)
    choice = chooser.plainest(anchor)
    if must_take or not workspace.only_if_faster:
        return Take(choice)
    return _against_the_library(workspace, choice, chooser)


def _decide(workspace: Workspace, anchor: Node) -> Decision:
    careful = workspace.only_if_faster
    chooser = Chooser(workspace.fusion, workspace.pricing(anchor), takes_all=not careful)
    if workspace.options.batch_invariant:
        return Take(chooser.plainest(anchor))
    siblings = siblings_of(anchor, workspace.fusion)
    choice = chooser.best(anchor, siblings)
    if not set(siblings) <= set(choice.anchors):
        # On its own it may not have a prologue that its siblings need too.
        alone = chooser.best(anchor) if choice.shares_a_prologue else choice
        try:
            choice = _together(choice, siblings, chooser, careful)
        except (Unsupported, NothingFits) as reason:
            choice = alone
            workspace.note_apart(anchor, f"another matmul of the same input: {reason}")
    return _against_the_library(workspace, choice, chooser) if careful else Take(choice)


def _together(first: Choice, siblings: list[Node], chooser: Chooser, careful: bool) -> Choice:
    """With the siblings that can share its launch, if that is best. Otherwise raises `Unsupported`."""
    choices = [first]
    for node in siblings:
        if not any(node in choice.anchors for choice in choices):
            with contextlib.suppress(Unsupported, NothingFits):
                choice = chooser.best(node, [*first.anchors, *siblings])
                if all(_are_independent(choice, other) for other in choices):
                    choices.append(choice)
    if len(choices) < 2:
        raise Unsupported("one needs the other's result, or is not supported")
    if any(x.strides for x in choices):
        raise Unsupported("one needs a padded operand")
    together = chooser.side_by_side(choices[::-1])
    apart_us = sum(x.saved_us for x in choices if not careful or chooser.wins(x))
    allowance_us = 0 if careful else NOISE_SHARE * together.plan.predicted_us
    if together.saved_us < apart_us - allowance_us or (careful and not chooser.wins(together)):
        raise Unsupported("one launch for both is not predicted to pay")
    return together


def _against_the_library(workspace: Workspace, choice: Choice, chooser: Chooser) -> Decision:
    referee, anchor = workspace.referee, choice.anchor
    library = plan_library(library_problem(anchor), choice.unfused, workspace.pricing(anchor).target)
    is_one_launch = not any(choice.plan.copies + library.copies) and choice.plan.splits == 1
    if referee and is_one_launch and all(map(is_plain_product, choice.anchors)):
        ours_us = referee.ours_us(workspace.spec(anchor, choice.candidate, choice.plan.main_loop))
        inductors_us = referee.inductors_us(choice.anchors, choice.unfused)
        how, wins = "measured", ours_us <= inductors_us
    else:
        ours_us, inductors_us = choice.plan.predicted_us, choice.inductors_us
        how, wins = "predicted", chooser.wins(choice)
    if wins or (anchor in workspace.wanted and ours_us <= inductors_us):
        return Take(choice)
    pads = any(library.copies) and can_pad(anchor)
    reason = f"{how} {ours_us:.1f} us, against {inductors_us:.1f} us with the library"
    reason += " on padded operands" * pads
    if how == "predicted" and chooser.wins_as_traced(choice):
        reason += f", but the rows are dynamic, and it would lose too much at {MANY_ROWS:,}"
    elif ours_us < inductors_us:
        reason += ", which is too close"
    leave = Leave([anchor], reason, (ours_us, inductors_us))
    return PadAndLeave(leave, library) if pads else leave


@dataclass(frozen=True)
class Take:
    choice: Choice

    def apply(self, workspace: Workspace) -> None:
        choice, site, plan = self.choice, self.choice.sites[-1], self.choice.plan
        candidate, operands = choice.candidate, list(site.operands)
        for side in itertools.compress((0, 1), plan.copies):
            transposed = _is_transposed(choice.problem, side)
            operands[side] = _copy(workspace, site.anchor, side, (transposed, not transposed), transposed)
        if any(plan.copies):
            candidate = site.candidate(operands, choice.strides, ())
        for each in choice.sites:
            for reader, reason in each.left_out():
                workspace.note_apart(each.anchor, f"{reader.target}: {reason}", reader)
        reductions = (node for each in choice.sites for node in each.members if is_reduction(node))
        origins = [site.anchor, *choice.anchors, *reductions]
        results = workspace.launch(
            origins, candidate, plan.main_loop, choice.inductors_us, choice.candidate.region
        )
        workspace.surgeon.replace([node for each in choice.sites for node in each.outputs], results)
        for node in choice.strides.keys() & candidate.inputs:
            workspace.surgeon.restride(node, candidate)


@dataclass(frozen=True)
class PadAndLeave:
    leave: Leave
    library: Plan

    def apply(self, workspace: Workspace) -> None:
        [anchor], (pad_m, pad_n, pad_k) = self.leave.nodes, self.library.padded
        problem, unpadded, operands = library_problem(anchor), operands_of(anchor), operands_of(anchor)
        for side in itertools.compress((0, 1), self.library.copies):
            pad = (pad_k, pad_n) if side else (pad_m, pad_k)
            operands[side] = _copy(workspace, anchor, side, pad, _is_transposed(problem, side))
        self.leave.apply(workspace)
        use_padded_operands(workspace.surgeon, anchor, operands, (pad_m, pad_n))
        workspace.surgeon.erase_unused(unpadded)


def _copy(workspace: Workspace, anchor: Node, side: int, pad: tuple[bool, bool], transposed: bool) -> Node:
    """An aligned copy of an operand. Matmuls that read the same operand share it."""
    candidate = padded_copy(anchor, operands_of(anchor)[side], pad, transposed, workspace.fusion)
    key = candidate.region, candidate.inputs
    [copy] = workspace.launch([anchor], candidate)
    if key in workspace.copies:
        sibling, its_copy = workspace.copies[key]
        if sibling is not anchor and its_copy.users and workspace.fusion.together(anchor, sibling):
            workspace.surgeon.replace([its_copy], [copy])
    workspace.copies[key] = anchor, copy
    return copy


def _are_independent(one: Choice, other: Choice) -> bool:
    """Neither region needs anything that comes from the other, and no read moves past the other's write.

    In a later call, what a product reads may overlap what the other writes in place.
    """
    for first, second in ((one, other), (other, one)):
        writes = [node for site in second.sites for node in site.members if op_name(node) == "index_put"]
        readers = [site.epilogue.before for site in first.sites if site.epilogue.before]
        if writes and readers and min(readers) < max(writes):
            return False
        if any(written_before(write, anchor) for write in writes for anchor in first.anchors):
            return False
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
