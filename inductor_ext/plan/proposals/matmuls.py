"""Propose each matmul's best region, and pad its operands for whichever side then runs it."""

import itertools
from dataclasses import replace
from typing import Any

from torch.fx import Node

from inductor_ext.fx.matmuls import MATMUL_OPS, is_matmul, is_plain_product, operands_of
from inductor_ext.fx.nodes import op_name
from inductor_ext.fx.reductions import is_reduction
from inductor_ext.plan.baseline import library_problem
from inductor_ext.plan.decision import TooSlow, decide
from inductor_ext.plan.growth.operands import thin_among
from inductor_ext.plan.joint.heads import HAS_ALIGNED_ROWS
from inductor_ext.plan.proposal import Change, Output, Proposal
from inductor_ext.plan.proposals.choices import Choice, Chooser
from inductor_ext.plan.proposals.padding import (
    can_pad,
    for_the_library,
    is_transposed,
    padded_copy,
    padded_layout,
)
from inductor_ext.plan.workspace import Workspace
from inductor_ext.region.candidate import Candidate
from schedules import margins
from schedules.planning import Plan, plan_library


def take_matmuls(workspace: Workspace) -> None:
    """Later ones go first: an op that joins two products then falls to the one that need not wait.

    Thin ones go last, since a deeper product may take them in.
    """
    matmuls = [*filter(is_matmul, reversed(workspace.graph.nodes))]
    thin = thin_among(node for node in matmuls if op_name(node) in MATMUL_OPS)
    for anchor in filter(workspace.is_open, sorted(matmuls, key=thin.__contains__)):
        take_matmul(workspace, anchor, alone=workspace.options.batch_invariant)


def take_matmul(workspace: Workspace, anchor: Node, alone: bool, is_wanted: bool = False) -> None:
    """One that is `alone` shares its launch with no other, and has only an elementwise epilogue."""
    with workspace.or_leaving(anchor):
        chooser = Chooser(workspace, anchor)
        choice = chooser.plainest() if alone else chooser.best()
        library = plan_library(library_problem(anchor), choice.unfused, workspace.pricing(anchor).target)
        price = chooser.price(choice, _measured_us(workspace, choice, library))
        if HAS_ALIGNED_ROWS in anchor.meta:  # The library's padded product would have to be copied.
            price = replace(price, margin=margins.LEVEL)
        pads = any(library.copies) and can_pad(anchor)
        price = replace(price, rival=price.rival + " on padded operands" * pads)
        left_out = [(branch.anchor, *each) for branch in choice.branches for each in branch.left_out()]
        try:
            decide(workspace, Proposal(_change(choice), price), is_wanted=is_wanted)
        except TooSlow as reason:
            workspace.leave([anchor], reason)
            if pads:
                workspace.apply(for_the_library(anchor, library, workspace.fusion))
            return
        for product, reader, why in left_out:
            workspace.note_apart(product, f"{reader.target}: {why}", reader)
        for node in choice.layouts.keys() & choice.candidate.inputs:
            workspace.surgeon.restride(node, choice.candidate)


def _measured_us(workspace: Workspace, choice: Choice, library: Plan) -> tuple[float, float] | None:
    """Ours and Inductor's, under `max-autotune`, where each side is one plain launch for each product."""
    referee, products = workspace.referee, choice.products
    is_one_launch = not any(choice.plan.copies + library.copies) and choice.plan.splits == 1
    is_plain = is_one_launch and all(map(is_plain_product, products))
    if not (referee and workspace.only_if_faster and is_plain and referee.can_time(choice.candidate.region)):
        return None
    ours_us = referee.ours_us(workspace.spec(choice.anchor, choice.candidate))
    return ours_us, referee.inductors_us(products, choice.unfused)


def _change(choice: Choice) -> Change:
    change, grown, copies = Change(), choice.branches[-1], dict[Node, Output]()
    layouts = dict(choice.layouts)
    for side in itertools.compress((0, 1), choice.plan.copies):
        operand, transposed = operands_of(grown.anchor)[side], is_transposed(choice.problem, side)
        if operand not in copies:
            pad = (transposed, not transposed)
            copies[operand] = padded_copy(change, grown.anchor, side, pad, grown.fusion, transposed)
            # Each region numbers its sizes for itself, so the copy's own description would not do.
            layouts[operand] = padded_layout(grown.sizes.tensor(operand), pad, transposed)
    candidate: Candidate[Any] = grown.candidate((), layouts) if copies else choice.candidate
    reductions = (node for branch in choice.branches for node in sorted(branch.members) if is_reduction(node))
    results = change.launch(
        replace(candidate, inputs=tuple(copies.get(node, node) for node in candidate.inputs)),
        [grown.anchor, *choice.products, *reductions],
        inductors_us=choice.inductors_us,
        priced_as=choice.candidate.region,
    )
    change.replace((node for branch in choice.branches for node in branch.outputs()), results)
    return change
