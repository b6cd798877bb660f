"""Spare each head's memory: by reducing it in its epilogue, in pieces, or by overwriting it."""

import contextlib
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import Any

from torch.fx import Node

from inductor_ext.errors import Unsupported
from inductor_ext.fx.matmuls import MATMUL_OPS
from inductor_ext.fx.nodes import fake, is_of_the_backward_pass, op_name, size_bytes
from inductor_ext.fx.placement import N
from inductor_ext.fx.reductions import is_reduction, reduced_dims
from inductor_ext.fx.scatter import COLUMN_WRITES, SLICE_WRITES
from inductor_ext.plan.baseline import STANDS_FOR, inductors_us
from inductor_ext.plan.decision import decide
from inductor_ext.plan.growth.heads import (
    Head,
    around_saved_logits,
    may_be_a_head,
    row_sums_behind,
    wide_producers,
)
from inductor_ext.plan.growth.operands import partners_of, thin_among
from inductor_ext.plan.joint.heads import HAS_ALIGNED_ROWS, IS_HEAD, KEPT
from inductor_ext.plan.pricing import Pricing
from inductor_ext.plan.proposal import Change, NewCall, Output, Price, Proposal
from inductor_ext.plan.proposals.pieces import take_in_pieces
from inductor_ext.plan.proposals.reductions import candidate_of, change_for
from inductor_ext.plan.proposals.runs import in_runs_of_rows
from inductor_ext.plan.proposals.selection import is_only_selected_from, selection
from inductor_ext.plan.workspace import Workspace
from inductor_ext.region.candidate import Candidate
from inductor_ext.region.dtypes import HALVES
from inductor_ext.transforms.masks import with_masks_as_bounds
from inductor_ext.transforms.nested import in_one_loop
from inductor_ext.transforms.online import in_fewest_passes, with_sums_from_the_peak
from inductor_ext.transforms.splitting import Pieces, takes_one_pass, with_first_pass_apart
from schedules import margins
from schedules.matmul import NothingFits
from schedules.planning import Unfused
from schedules.units import VECTOR_BYTES, round_up

_GROUPS = (256, 128)
"""How many columns one state covers. Wide groups leave fewer states; narrow ones allow smaller tiles."""
_ROWS_OF_A_BLOCK = 64


def take_heads(workspace: Workspace) -> None:
    """Thin products go last, since a deeper one may take them in."""
    nodes = [] if workspace.options.batch_invariant else list(reversed(workspace.graph.nodes))
    thin = thin_among(node for node in nodes if op_name(node) in MATMUL_OPS)
    for node in filter(workspace.is_open, sorted(filter(may_be_a_head, nodes), key=thin.__contains__)):
        is_wanted = workspace.options.chunk_loss and IS_HEAD in node.meta and KEPT not in node.meta
        if workspace.options.chunk_loss and KEPT in node.meta:
            workspace.missed[node] = "loss", node.meta[KEPT]
        if (head := _head(workspace, node)) and is_only_selected_from(head):
            with workspace.or_missing(node, "top-k"):
                decide(workspace, selection(workspace, head))
        elif head and not head.obstacles and (is_wanted or not head.gradients):
            with workspace.or_missing(node, "reduction"):
                if head.statistics:
                    proposal = scoring(workspace, head, head.members - head.wide, is_wanted)
                    decide(workspace, proposal, is_wanted=workspace.options.chunk_loss)
                if head.gradients and (rest := _head(workspace, node) if head.statistics else head):
                    take_in_pieces(workspace, rest)
        if IS_HEAD in node.meta and not node._erased:
            _align_rows(node, workspace)


def _head(workspace: Workspace, product: Node) -> Head | None:
    """With the products that are computed only to be combined with it, such as an adapter's."""
    head = None
    with contextlib.suppress(Unsupported):
        head = Head([product], workspace.fusion)
        if partners := partners_of(product, head.wide, workspace.fusion):
            head = Head(sorted([*partners, product]), workspace.fusion)
    return head


def scoring(workspace: Workspace, head: Head, taken: Collection[Node], may_repeat: bool) -> Proposal:
    """Reduce a head's rows in its own kernel, so that it is never stored. That computes the `taken` members.

    z = x @ w; logsumexp(z) - z[label]  ->  the states of each group of columns; merge them for each row
    """
    pricing, products, outputs = (
        workspace.pricing(head.anchor),
        list(head.products),
        head.outputs_among(taken),
    )
    candidate = head.candidate_for(outputs)
    candidate = candidate.with_region(in_fewest_passes(with_sums_from_the_peak(candidate.region)))
    if not (may_repeat or takes_one_pass(candidate.region, N)):
        raise Unsupported("one statistic of its rows needs another in every column")
    reading = Unfused(1, sum(map(size_bytes, products)))
    unfused = sum((node.meta.get(STANDS_FOR, Unfused()) for node in (*products, *taken)), reading)
    theirs_us = inductors_us(products, unfused, pricing.target)
    origins = [head.anchor, *products, *(x for x in head.statistics if is_reduction(x) and x in taken)]

    def ways() -> Iterator[tuple[Change, Sequence[Output | NewCall], float]]:
        with contextlib.suppress(Unsupported, NothingFits):
            along_keys = _along_keys(candidate, any(map(is_of_the_backward_pass, outputs)), pricing)
            results = (change := Change()).launch(along_keys, origins, inductors_us=theirs_us)
            yield change, results, pricing.us(change)
        for group in _GROUPS:
            with contextlib.suppress(Unsupported, NothingFits):
                results = _scored(change := Change(), candidate, group, origins, theirs_us)
                yield change, results, pricing.us(change)
        with contextlib.suppress(Unsupported, NothingFits):
            yield in_runs_of_rows(head, candidate, origins, pricing)

    if not (found := list(ways())):
        raise Unsupported("no tile holds a group of its columns")
    least_us = min(us for *_, us in found)
    change, results, ours_us = next(way for way in found if way[2] <= margins.FEWER_LAUNCHES.share * least_us)
    for node, result in zip(outputs, results, strict=True):
        is_partial = node in head.partial_sums
        change.replaced[node] = (
            change.finished_sum(node, result, reduced_dims(node)) if is_partial else result
        )
    margin = pricing.margin_for_not_storing(size_bytes(head.anchor), change)
    return Proposal(change, Price(ours_us, theirs_us, margin, "with its result stored"))


def _along_keys(candidate: Candidate[Node], is_gradient: bool, pricing: Pricing) -> Candidate[Node]:
    """One launch, in which a block goes along whole rows. They have to fill the chip, or be mostly masked."""
    region = candidate.region
    if region.thin_dots or not all(
        x.tf32 or region.values[x.left].dtype in HALVES for x in region.dots.values()
    ):
        raise Unsupported("it has a thin product, or one that is not of 16 bits or TF32")
    candidate = candidate.with_region(with_masks_as_bounds(in_one_loop(region), is_gradient))
    problem = pricing.problem(candidate)
    fills_the_chip = problem.batches * problem.rows >= _ROWS_OF_A_BLOCK * pricing.target.chip.multiprocessors
    if not (fills_the_chip or problem.visited_share < 1):
        raise Unsupported("its rows are too few")
    return candidate


def _scored(
    change: Change, candidate: Candidate[Any], group: int, origins: Sequence[Node], theirs_us: float | None
) -> list[Output]:
    """Statistics that wait for others, as an entropy does, compute the product again."""
    region = candidate.region
    if takes_one_pass(region, N):
        return change.split(
            candidate, N, Pieces.in_groups(region.extents[N], group), origins, inductors_us=theirs_us
        )
    first, rest = with_first_pass_apart(region, N)
    statistics = _scored(change, candidate.with_region(first), group, origins, theirs_us)
    return _scored(change, candidate.with_region(rest, *statistics), group, origins, None)


def _align_rows(head: Node, workspace: Workspace) -> None:
    """Give large saved logits the strides that their gradient will have, so that it can overwrite them."""
    logits, vector = fake(head), VECTOR_BYTES // fake(head).element_size()
    width, is_large = logits.shape[-1], size_bytes(head) > workspace.pricing(head).target.chip.l2_bytes
    if is_large and logits.ndim == 2 and isinstance(width, int) and width % vector:
        with logits.fake_mode:
            head.meta["val"] = logits.new_empty_strided(logits.shape, (round_up(width, vector), 1))
        head.meta[HAS_ALIGNED_ROWS] = True


def take_saved_heads(workspace: Workspace) -> None:
    """Let one kernel turn saved logits into their gradient, in place.

    Where rows were sliced or a column was picked, the gradient is written into zeros, which Inductor stores.
    A total, such as the gradient of a scale, would have its terms stored too, unless it goes by rows.
    """
    saved = [node for node in workspace.graph.find_nodes(op="placeholder") if IS_HEAD in node.meta]
    for logits in () if workspace.options.batch_invariant else saved:
        with contextlib.suppress(Unsupported):
            grown, pricing = around_saved_logits(logits, workspace.fusion), workspace.pricing(logits)
            producers = wide_producers(grown, grown.members, [logits])
            if sums := set(row_sums_behind(grown, grown.members | producers)):
                producers = sums | wide_producers(grown, grown.members | sums, [logits])
            writes = (op_name(node) in (*SLICE_WRITES, *COLUMN_WRITES) for node in grown.members | producers)
            if grown.partial_sums or any(writes):
                candidate = grown.without_a_cycle(candidate_of(grown, producers))
                change = change_for(grown, candidate, grown.outputs(producers), pricing)
                price = Price(pricing.us(change), pricing.us(change), margins.SPARES_MEMORY)
                stored_us = Unfused(1, 2 * size_bytes(logits)).us(pricing.target)
                decide(workspace, Proposal(change, replace(price, inductors_us=price.ours_us + stored_us)))
