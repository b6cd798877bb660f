"""Walk a graph and decide, region by region, between our kernels and Inductor's."""

import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
from torch.fx import Graph, Node

from inductor_ext.errors import Unsupported
from inductor_ext.options import Options
from inductor_ext.regions.copies import padded_copy
from inductor_ext.regions.fusion import Fusion
from inductor_ext.regions.library import use_padded_operands
from inductor_ext.regions.matmul import MATMULS, OTHER_MATMULS, MatmulSite
from inductor_ext.regions.nodes import fake, op_name, source_line
from inductor_ext.regions.problems import describe_matmul
from inductor_ext.regions.region import Region
from inductor_ext.regions.specialise import specialise
from inductor_ext.regions.surgery import Surgeon
from inductor_ext.regions.translator import Candidate
from schedules.matmul import Matmul, NothingFits
from schedules.planning import Plan, plan_library, plan_ours, worth_taking
from schedules.target import Target

TargetOf = Callable[[torch.device], Target]
"""The target to plan for on a device. Raises `Unsupported` where there is none."""


@dataclass(frozen=True)
class Declined:
    """A matmul or a reduction that was left to Inductor."""

    op: str
    reason: str
    source_line: str


class Claims:
    """One attempt at a graph. Regions in `failed` did not build before, and are declined with that reason."""

    def __init__(
        self,
        graph: Graph,
        target_of: TargetOf,
        options: Options,
        rounds_every_op: bool,
        failed: Mapping[Region, str],
    ) -> None:
        self._target_of, self._options, self._failed = target_of, options, failed
        self._fusion = Fusion(graph, rounds_every_op)
        self._copies: dict[tuple[Region, tuple[Node, ...]], tuple[Node, Node]] = {}
        self.surgeon = Surgeon(graph, lambda node: op_name(node) in MATMULS or self._fusion.computable(node))
        self.declined: list[Declined] = []

    def claim_all(self) -> None:
        """Later matmuls go first: an op that joins two products then falls to the one that need not wait."""
        anchors = [node for node in self.surgeon.graph.nodes if op_name(node) in MATMULS + OTHER_MATMULS]
        for anchor in reversed(anchors):
            if anchor._erased:
                continue
            try:
                self._claim_matmul(anchor, self._target_of(fake(anchor).device))
            except (Unsupported, NothingFits) as reason:
                self.declined.insert(0, Declined(str(anchor.target), str(reason), source_line(anchor)))

    def _claim_matmul(self, anchor: Node, target: Target) -> None:
        site = MatmulSite(anchor, self._fusion)
        strides = site.free_strides()
        candidate = site.candidate(site.operands, strides)
        problem = _problem(candidate)
        ours = plan_ours(problem, target)
        if self._options.claim == "faster":
            as_traced = _problem(site.candidate(site.operands, {})) if strides else problem
            self._weigh_against_library(site, as_traced, ours, target)

        operands = list(site.operands)
        try:
            for side in itertools.compress((0, 1), ours.copies):
                transposed = _is_transposed(problem, side)
                operands[side] = self._copy(site, side, (transposed, not transposed), transposed, target)
            if any(ours.copies):
                candidate = site.candidate(operands, strides)
            self.surgeon.replace(site.outputs, self._launch(anchor, candidate, target))
        finally:
            self.surgeon.erase_unused(operands)
        for node in strides.keys() & candidate.inputs:
            self.surgeon.restride(node, candidate)

    def _weigh_against_library(self, site: MatmulSite, problem: Matmul, ours: Plan, target: Target) -> None:
        """Decline the matmul if the library is the better choice, and pad it for the library if that pays."""
        library = plan_library(problem, site.unfused(problem), target)
        if worth_taking(ours, library, target):
            return
        reason = (
            f"predicted {ours.predicted_us:.1f} us, against {library.predicted_us:.1f} us with the library"
        )
        if not any(library.copies):
            raise Unsupported(reason)
        pad_m, pad_n, pad_k = library.padded
        operands = list(site.operands)
        for side in itertools.compress((0, 1), library.copies):
            pad = (pad_k, pad_n) if side else (pad_m, pad_k)
            operands[side] = self._copy(site, side, pad, _is_transposed(problem, side), target)
        use_padded_operands(self.surgeon, site.anchor, operands, (pad_m, pad_n))
        self.surgeon.erase_unused(site.operands)
        raise Unsupported(f"{reason} on padded operands")

    def _launch(self, anchor: Node, candidate: Candidate, target: Target) -> list[Node]:
        if candidate.region in self._failed:
            raise Unsupported(self._failed[candidate.region])
        return self.surgeon.launch(anchor, candidate, target.chip)

    def _copy(
        self, site: MatmulSite, side: int, pad: tuple[bool, bool], transposed: bool, target: Target
    ) -> Node:
        """An aligned copy of an operand. Matmuls that read the same operand share it."""
        candidate = padded_copy(site.anchor, site.operands[side], pad, transposed, self._fusion)
        key = candidate.region, candidate.inputs
        [copy] = self._launch(site.anchor, candidate, target)
        if key in self._copies:
            sibling, its_copy = self._copies[key]
            if sibling is not site.anchor and its_copy.users and self._fusion.together(site.anchor, sibling):
                self.surgeon.replace([its_copy], [copy])
        self._copies[key] = site.anchor, copy
        return copy


def _is_transposed(problem: Matmul, side: int) -> bool:
    """Whether an operand is read down its columns."""
    return problem.along_k[side] == (side == 1)


def _problem(candidate: Candidate) -> Matmul:
    variant = specialise(candidate.region, candidate.hints)
    return describe_matmul(variant.region, variant.arguments(candidate.hints))
