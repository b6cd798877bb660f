"""Take a reduction from Inductor, in one launch or in two."""

import contextlib
from dataclasses import replace

import torch
from torch.fx import Node

from inductor_ext.errors import Unsupported
from inductor_ext.regions.nodes import fake, op_name
from inductor_ext.regions.passes_over_rows import Passes
from inductor_ext.regions.problems import describe_reduction
from inductor_ext.regions.reduction import ReductionSite
from inductor_ext.regions.region import COLUMN, ROW
from inductor_ext.regions.rewrites import in_fewest_passes
from inductor_ext.regions.splitting import cut, in_two_stages, piece_length
from inductor_ext.regions.translator import Candidate
from inductor_ext.regions.workspace import Workspace, as_traced
from schedules import reduction
from schedules.cost import streaming_us
from schedules.reduction import Reduction
from schedules.target import Target

_UNROLLED_COLUMNS = 8
"""Inductor unrolls shorter reductions into pointwise code, which fuses with anything."""
_MOST_COLUMN_SUMS = 3


class ReductionClaims:
    def __init__(self, workspace: Workspace) -> None:
        self._workspace, self._surgeon = workspace, workspace.surgeon
        self._convolves = any("convolution" in op_name(node) for node in workspace.graph.nodes)
        self._left: dict[Node, Unsupported] = {}
        """Taking a reduction from beside a declined one would split Inductor's kernel in two."""

    def claim(self, anchor: Node, target: Target) -> None:
        """Raises `Unsupported` to decline."""
        if anchor in self._left:
            raise self._left[anchor]
        site = ReductionSite(anchor, self._workspace.fusion)
        candidate = site.candidate()
        if not candidate.region.stores:
            raise Unsupported("nothing reads its result")
        if self._workspace.options.batch_invariant:
            self._workspace.join(anchor, site.reductions)
            self._surgeon.replace(site.outputs, self._workspace.launch(anchor, candidate, target))
            return
        problem = describe_reduction(*as_traced(candidate))
        if Passes(in_fewest_passes(candidate.region)).depth > 1 and _needs_more_blocks(problem, target):
            site = ReductionSite(anchor, self._workspace.fusion, chains=False)
            candidate = site.candidate()
            problem = describe_reduction(*as_traced(candidate))
        if self._workspace.only_if_faster:
            try:
                self._require_no_loss(site, candidate, problem)
            except Unsupported as reason:
                self._left |= dict.fromkeys(site.reductions, reason)
                raise
        self._take(site, candidate, problem, target)

    def _require_no_loss(self, site: ReductionSite, candidate: Candidate, problem: Reduction) -> None:
        if problem.columns < _UNROLLED_COLUMNS:
            raise Unsupported(f"Inductor unrolls a reduction of {problem.columns} into its neighbours")
        if neighbour := site.lost_fusion(candidate):
            raise Unsupported(f"Inductor would fuse it with {neighbour.target}, which is not supported")
        if self._convolves and any(len(tensor.shape) == 4 for tensor in candidate.region.tensors):
            raise Unsupported("Inductor chooses the layout of 4-D tensors in a graph with convolutions")

    def _take(self, site: ReductionSite, candidate: Candidate, problem: Reduction, target: Target) -> None:
        extents = candidate.region.space.extents
        if extents[COLUMN].is_Integer and extents[ROW] != 1 and not problem.across_rows:
            fitting = (
                n
                for n in range(_MOST_COLUMN_SUMS, 0, -1)
                if reduction.fits_on_chip(replace(problem, column_sums=n))
            )
            site.take_column_sums(most=next(fitting, 0))
        self._workspace.join(site.anchor, [*site.reductions, *site.column_sums])
        if site.column_sums:
            self._take_with_column_sums(site, target)
            return
        online = in_fewest_passes(candidate.region)
        splits = reduction.column_splits(problem, target) if Passes(online).depth == 1 else 1
        if splits == 1:
            self._surgeon.replace(site.outputs, self._workspace.launch(site.anchor, candidate, target))
            return
        granule = reduction.piece_granule(problem)
        stages = in_two_stages(online, *piece_length(extents[COLUMN], splits, granule), problem.across_rows)
        first = self._workspace.launch(site.anchor, candidate.with_region(stages.first), target)
        early, partials = first[: len(stages.early)], first[len(stages.early) :]
        try:
            second = candidate.with_region(stages.second, *partials)
            late = self._workspace.launch(site.anchor, second, target)
        except Unsupported:
            self._surgeon.erase_unused(first)
            raise
        outputs = site.outputs
        order = sorted(range(len(outputs)), key=lambda position: position not in stages.early)
        self._surgeon.replace([outputs[position] for position in order], early + late)

    def _take_with_column_sums(self, site: ReductionSite, target: Target) -> None:
        """dx = f(row sums of g); dw = sum(g, 0)  ->  dx, partials = launch(g); dw = sum(partials, 0)"""
        candidate = site.candidate()
        problem = describe_reduction(*as_traced(candidate))
        granule = reduction.deduce(problem, target).rows_per_block
        rows = candidate.region.space.extents[ROW]
        length, pieces = piece_length(rows, reduction.row_splits(problem, target), granule)
        candidate = site.candidate(pieces)
        candidate = replace(candidate, region=cut(candidate.region, ROW, length, pieces))

        outputs, results = site.outputs, self._workspace.launch(site.anchor, candidate, target)
        totals = []
        for position, node in enumerate(outputs):
            if node in site.column_sums:
                totals.append(self._call(node, torch.ops.aten.sum.dim_IntList, results[position], [0]))
                convert = torch.ops.prims.convert_element_type.default
                results[position] = self._call(node, convert, totals[-1], fake(node).dtype)
        self._surgeon.replace(outputs, results)
        for total in sorted(totals):
            if not total._erased:
                with contextlib.suppress(Unsupported):  # Inductor can add them up as well.
                    self.claim(total, target)

    def _call(self, like: Node, target: torch._ops.OpOverload, source: Node, *args: object) -> Node:
        node = self._surgeon.call(source, target, source, *args, like=like)
        self._workspace.fusion.adopt(node, like)
        self._workspace.join(node, [like])
        return node


def _needs_more_blocks(problem: Reduction, target: Target) -> bool:
    """Only reductions of one level can be split over blocks. Several levels then take two launches each."""
    alone_us = reduction.predict_us(problem, None, target)
    return reduction.column_splits(problem, target) > 1 and alone_us > 2 * problem.passes * streaming_us(
        0, target
    )
