"""Take reductions from Inductor, each in one launch or in two."""

import functools
from dataclasses import dataclass, replace

import torch
from torch.fx import Node

from inductor_ext.errors import Unsupported
from inductor_ext.fx.nodes import fake, op_name
from inductor_ext.fx.placement import COLUMN, ROW
from inductor_ext.fx.reductions import is_reduction, operand_of, reduced_dims
from inductor_ext.plan.reductions.site import ReductionSite
from inductor_ext.plan.workspace import Decision, Leave, Workspace
from inductor_ext.region.candidate import Candidate, hint
from inductor_ext.region.values import Load
from inductor_ext.transforms.online import in_fewest_passes
from inductor_ext.transforms.rows import rows_of
from inductor_ext.transforms.splitting import Pieces, in_two_stages, split
from schedules import reduction
from schedules.cost import streaming_us
from schedules.reduction import Reduction
from schedules.target import Target

_UNROLLED_COLUMNS = 8
"""Inductor unrolls shorter reductions into pointwise code, which fuses with anything."""
_MOST_COLUMN_SUMS = 3


def take_reductions(workspace: Workspace) -> None:
    """Those along memory go first, since they can take the ones across it with them.

    A second round takes the sums that add up the partial column sums of the first.
    """
    convolves = any("convolution" in op_name(node) for node in workspace.graph.nodes)
    for _ in range(2):
        reductions = sorted(filter(is_reduction, workspace.graph.nodes), key=_runs_across_memory)
        workspace.decide_each(reductions, functools.partial(_decide, convolves=convolves))


def _runs_across_memory(node: Node) -> bool:
    operand = fake(operand_of(node))
    return not any(hint(operand.stride(dim)) == 1 < hint(operand.shape[dim]) for dim in reduced_dims(node))


def _decide(workspace: Workspace, anchor: Node, convolves: bool) -> Decision:
    pricing, site = workspace.pricing(anchor), ReductionSite(anchor, workspace.fusion)
    candidate, target = site.candidate(), pricing.target
    if not candidate.region.stores:
        raise Unsupported("nothing reads its result")
    if workspace.options.batch_invariant:
        return Take(site, candidate)
    if _depth(candidate) > 1 and _needs_more_blocks(pricing.problem(candidate), target):
        site = ReductionSite(anchor, workspace.fusion, chains=False)
        candidate = site.candidate()
    problem, extents = pricing.problem(candidate), candidate.region.extents
    may_lose = workspace.only_if_faster and workspace.wanted.isdisjoint(site.reductions)
    if may_lose and (reason := _loss(site, candidate, problem, target, convolves)):
        # Taking a reduction from beside a declined one would split Inductor's kernel in two.
        return Leave(site.reductions, reason)

    if extents[COLUMN].is_Integer and extents[ROW] != 1 and not problem.across_rows:
        counts = range(1, _MOST_COLUMN_SUMS + 1)
        site.take_column_sums(
            most=sum(reduction.fits_on_chip(replace(problem, column_sums=n)) for n in counts)
        )
    if site.column_sums:
        problem = pricing.problem(candidate := site.candidate())
        granule = reduction.deduce(problem, target).rows_per_block
        pieces = Pieces.covering(
            candidate.region.extents[ROW], reduction.row_splits(problem, target), granule
        )
        return Take(site, replace(candidate, region=split(candidate.region, ROW, pieces)))
    if _depth(candidate) != 1 or (splits := reduction.column_splits(problem, target)) == 1:
        return Take(site, candidate)
    pieces = Pieces.covering(
        extents[COLUMN], splits, reduction.piece_granule(problem), not problem.across_rows
    )
    return TakeInTwoStages(site, candidate, pieces)


def _depth(candidate: Candidate) -> int:
    return rows_of(in_fewest_passes(candidate.region)).depth


def _needs_more_blocks(problem: Reduction, target: Target) -> bool:
    """Only reductions of one level can be split over blocks. Several levels then take two launches each."""
    launches_us = 2 * problem.passes * streaming_us(0, target)
    return (
        reduction.column_splits(problem, target) > 1
        and reduction.predict_us(problem, None, target) > launches_us
    )


def _loss(
    site: ReductionSite, candidate: Candidate, problem: Reduction, target: Target, convolves: bool
) -> str | None:
    """Why Inductor would do better, if it would."""
    if problem.columns < _UNROLLED_COLUMNS:
        return f"Inductor unrolls a reduction of {problem.columns} into its neighbours"
    boundary = site.boundary(candidate)
    if neighbour := boundary.lost_fusion():
        return f"Inductor would fuse it with {neighbour.target}, which is not supported"
    if output := boundary.picked_from():
        return f"few elements of its {output.target} are read, and Inductor computes only those"
    if _rereads(candidate, problem, target):
        return "its rows share their inputs, and a block of ours would read them again for each row"
    if convolves and any(len(tensor.shape) == 4 for tensor in candidate.region.tensors):
        return "Inductor chooses the layout of 4-D tensors in a graph with convolutions"
    return None


def _rereads(candidate: Candidate, problem: Reduction, target: Target) -> bool:
    """Whether most of its time would go on reading memory again, as in distances between all pairs."""
    if any(isinstance(value, Load) and value.args for value in candidate.region.values):
        return False  # Rows that are looked up cost Inductor as much.
    distinct_bytes = sum(hint(fake(node).untyped_storage().nbytes()) for node in candidate.inputs)
    once_us = streaming_us(distinct_bytes + problem.rows * problem.columns * problem.write_bytes, target)
    return streaming_us(problem.rows * problem.columns * problem.read_bytes, target) > 2 * once_us


@dataclass(frozen=True)
class Take:
    site: ReductionSite
    candidate: Candidate

    def apply(self, workspace: Workspace) -> None:
        """dx = f(row sums of g); dw = sum(g, 0)  ->  dx, partials = launch(g); dw = sum(partials, 0)"""
        site, outputs = self.site, self.site.outputs
        results = workspace.launch([site.anchor, *site.reductions, *site.column_sums], self.candidate)
        for position, node in enumerate(outputs):
            if node in site.column_sums:
                partials = results[position]
                total = workspace.call(partials, node, torch.ops.aten.sum.dim_IntList, partials, [0])
                convert = torch.ops.prims.convert_element_type.default
                results[position] = workspace.call(total, node, convert, total, fake(node).dtype)
        workspace.surgeon.replace(outputs, results)


@dataclass(frozen=True)
class TakeInTwoStages:
    site: ReductionSite
    candidate: Candidate
    pieces: Pieces

    def apply(self, workspace: Workspace) -> None:
        candidate, outputs, origins = (
            self.candidate,
            self.site.outputs,
            [self.site.anchor, *self.site.reductions],
        )
        stages = in_two_stages(in_fewest_passes(candidate.region), COLUMN, self.pieces)
        first = workspace.launch(origins, candidate.with_region(stages.first))
        early, partials = first[: len(stages.early)], first[len(stages.early) :]
        late = workspace.launch(origins, candidate.with_region(stages.second, *partials))
        order = sorted(range(len(outputs)), key=lambda position: position not in stages.early)
        workspace.surgeon.replace([outputs[position] for position in order], early + late)
