"""Propose each reduction's region, in one launch or in two."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from torch.fx import Node

from inductor_ext.errors import Unsupported
from inductor_ext.fx.nodes import fake, op_name, size_bytes
from inductor_ext.fx.placement import COLUMN, ROW
from inductor_ext.fx.reductions import is_reduction, operand_of, reduced_dims
from inductor_ext.plan.baseline import Boundary, is_unrolled
from inductor_ext.plan.decision import TooSlow, decide
from inductor_ext.plan.growth.grower import Grower
from inductor_ext.plan.growth.neighbours import (
    ONE_PASS,
    ROWS,
    add_column_sums,
    around_reduction,
    producers_of,
)
from inductor_ext.plan.pricing import Pricing
from inductor_ext.plan.proposal import Change, Output, Price, Proposal
from inductor_ext.plan.proposals.states import with_states_in_place
from inductor_ext.plan.workspace import Workspace
from inductor_ext.region.candidate import Candidate, hint
from inductor_ext.transforms.online import in_fewest_passes
from inductor_ext.transforms.rows import rows_of
from inductor_ext.transforms.splitting import Pieces, split
from schedules import margins, reduction
from schedules.reduction import Reduction
from schedules.target import Target
from schedules.times import streaming_us

_MOST_COLUMN_SUMS = 3


def take_reductions(workspace: Workspace) -> None:
    """Those along memory go first, since they can take the ones across it with them.

    A second round takes the sums that add up the partial column sums of the first.
    """
    convolves = any("convolution" in op_name(node) for node in workspace.graph.nodes)
    for _ in range(2):
        reductions = sorted(filter(is_reduction, workspace.graph.nodes), key=_runs_across_memory)
        for anchor in filter(workspace.is_open, reductions):
            with workspace.or_leaving(anchor):
                _take(workspace, anchor, convolves)


def _runs_across_memory(node: Node) -> bool:
    operand = fake(operand_of(node))
    return not any(hint(operand.stride(dim)) == 1 < hint(operand.shape[dim]) for dim in reduced_dims(node))


def _take(workspace: Workspace, anchor: Node, convolves: bool) -> None:
    pricing, grown = workspace.pricing(anchor), around_reduction(anchor, workspace.fusion, ROWS)
    candidate, may_split = candidate_of(grown, producers_of(grown)), not workspace.options.batch_invariant
    if may_split and _depth(candidate) > 1 and _needs_more_blocks(pricing.problem(candidate), pricing.target):
        grown = around_reduction(anchor, workspace.fusion, ONE_PASS)
        candidate = candidate_of(grown, producers_of(grown))
    # Taking a reduction from beside a declined one would split Inductor's kernel in two.
    together = sorted(filter(is_reduction, grown.members))
    images = [x for x in candidate.region.tensors if len(x.shape) == 4]
    if convolves and workspace.only_if_faster and images:
        cause = f"its kernel would touch a tensor of {'x'.join(map(str, images[0].shape))}"
        reason = (
            f"{cause}, and beside convolutions Inductor may change the layout of one with four dimensions"
        )
        workspace.leave(together, Unsupported(reason))
        return
    problem, extents = pricing.problem(candidate), candidate.region.extents
    if may_split and extents[COLUMN].is_Integer and extents[ROW] != 1 and not problem.across_rows:
        counts = range(1, _MOST_COLUMN_SUMS + 1)
        add_column_sums(grown, sum(reduction.fits_on_chip(replace(problem, column_sums=n)) for n in counts))
        candidate = candidate_of(grown, producers_of(grown)) if grown.partial_sums else candidate
    outputs = grown.outputs(producers_of(grown))
    change = change_for(grown, candidate, outputs, pricing if may_split else None)
    if len(change.steps) == 1 and change.launches[0].candidate.region == candidate.region:
        candidate, outputs = with_states_in_place(
            candidate, outputs, grown.dying(producers_of(grown)), grown.sizes
        )
        change = change_for(grown, candidate, outputs, None)
    try:
        decide(workspace, Proposal(change, _price(grown, candidate, change, pricing)))
    except TooSlow as reason:
        workspace.leave(together, reason)


def candidate_of(grown: Grower, producers: Collection[Node]) -> Candidate[Node]:
    translator = grown.translator(producers)
    if not (outputs := grown.outputs(producers)):
        raise Unsupported("nothing reads its result")
    translator.add_statistics()
    for node in outputs:
        translator.output(node)
    reduces = any(map(is_reduction, translator.inside))
    candidate = translator.candidate("reduction" if reduces else "copy", whole_rows=reduces)
    return grown.simplified(candidate)


def change_for(
    grown: Grower, candidate: Candidate[Node], outputs: Sequence[Node], pricing: Pricing | None
) -> Change:
    """With a `pricing`, the region may be split over more blocks.

    dx = f(row sums of g); dw = sum(g, 0)  ->  dx, partials = launch(g); dw = sum(partials, 0)
    """
    change, origins = Change(), [grown.anchor, *sorted(filter(is_reduction, grown.members))]
    results = _launched(change, candidate, origins, pricing) if pricing else change.launch(candidate, origins)
    change.replace(outputs, results)
    for node in (node for node in outputs if node in grown.partial_sums):
        dims = [0] if grown.partial_sums[node] == ROW else reduced_dims(node)
        change.replaced[node] = change.finished_sum(node, change.replaced[node], dims)
    return change


def _launched(
    change: Change, candidate: Candidate[Node], origins: Sequence[Node], pricing: Pricing
) -> list[Output]:
    region, problem, target = candidate.region, pricing.problem(candidate), pricing.target
    if region.whole_rows and problem.column_sums:
        granule = reduction.deduce(problem, target).rows_per_block
        pieces = Pieces.covering(region.extents[ROW], reduction.row_splits(problem, target), granule)
        candidate = replace(candidate, region=split(region, ROW, pieces))
    elif region.whole_rows and _depth(candidate) == 1 and reduction.column_splits(problem, target) > 1:
        splits, granule = reduction.column_splits(problem, target), reduction.piece_granule(problem)
        pieces = Pieces.covering(region.extents[COLUMN], splits, granule, not problem.across_rows)
        return change.split(replace(candidate, region=in_fewest_passes(region)), COLUMN, pieces, origins)
    return change.launch(candidate, origins)


def _depth(candidate: Candidate) -> int:
    return rows_of(in_fewest_passes(candidate.region)).depth


def _needs_more_blocks(problem: Reduction, target: Target) -> bool:
    """Only reductions of one level can be split over blocks. Several levels then take two launches each."""
    launches_us = 2 * problem.passes * streaming_us(0, target)
    would_split = reduction.column_splits(problem, target) > 1
    return would_split and reduction.predict_us(problem, None, target) > launches_us


def _price(grown: Grower, candidate: Candidate[Node], change: Change, pricing: Pricing) -> Price:
    """Inductor would run much the same kernels, so what counts is where the two differ."""
    problem, target, kernels_us = pricing.problem(candidate), pricing.target, pricing.us(change)
    writes = {x for state in candidate.destinations for x in state.users if op_name(x) == "copy_"}
    outputs = [node for node in change.replaced if writes.isdisjoint(node.users)]
    boundary = Boundary(grown.members | writes, candidate.inputs, outputs, grown.fusion.computable)
    added, cause = boundary.beyond_inductors_kernel(grown.placed)
    theirs_us, margin = kernels_us, margins.LEVEL
    if is_unrolled(grown.anchor):
        cause = f"it unrolls a reduction of {problem.columns} into its neighbours"
        margin = margins.BARE["memory"]
    elif problem.shared_bytes and not cause:
        # Inductor's blocks can take several rows, and read once what those share.
        cause = "its rows share their inputs, and a block of ours would read them again for each row"
        elements, own_bytes = problem.rows * problem.columns, problem.read_bytes - problem.shared_bytes
        once_us = streaming_us(elements * (own_bytes + problem.write_bytes), target)
        mostly_rereads = streaming_us(elements * problem.read_bytes, target) > 2 * once_us
        margin = margins.BARE["memory"] if mostly_rereads else margins.NOISE
        once = replace(problem, read_bytes=max(round(own_bytes), 1), shared_bytes=0)
        schedule = reduction.deduce(problem, target)
        ours_us, once_us = (reduction.predict_us(each, schedule, target) for each in (problem, once))
        theirs_us -= max(ours_us - once_us, 0)
    if candidate.destinations and problem.across_rows:  # Inductor writes such a state in a pass of its own.
        theirs_us += streaming_us(sum(map(size_bytes, candidate.destinations)), target)
    return Price(kernels_us + added.us(target), theirs_us, margin, f"with Inductor: {cause}")
