"""Decide between our kernel and the library for a matmul, and pad its operands for whichever runs it."""

import itertools

from torch.fx import Node

from inductor_ext.errors import Unsupported
from inductor_ext.regions.copies import padded_copy
from inductor_ext.regions.library import use_padded_operands
from inductor_ext.regions.matmul import MatmulSite
from inductor_ext.regions.problems import describe_matmul
from inductor_ext.regions.region import Region
from inductor_ext.regions.workspace import Workspace, as_traced
from schedules.matmul import Matmul
from schedules.planning import Plan, Unfused, plan_library, plan_ours, worth_taking
from schedules.target import Target


class MatmulClaims:
    def __init__(self, workspace: Workspace) -> None:
        self._workspace, self._fusion, self._surgeon = workspace, workspace.fusion, workspace.surgeon
        self._copies: dict[tuple[Region, tuple[Node, ...]], tuple[Node, Node]] = {}

    def claim(self, anchor: Node, target: Target) -> None:
        """Raises `Unsupported` to decline."""
        site = MatmulSite(anchor, self._fusion)
        strides = site.free_strides()
        candidate = site.candidate(site.operands, strides)
        problem = describe_matmul(*as_traced(candidate))
        ours = plan_ours(problem, target)
        if self._workspace.only_if_faster:
            unpadded = describe_matmul(*as_traced(site.candidate(site.operands, {}))) if strides else problem
            self._weigh_against_library(site, unpadded, site.unfused(problem, candidate.inputs), ours, target)

        operands = list(site.operands)
        try:
            for side in itertools.compress((0, 1), ours.copies):
                transposed = _is_transposed(problem, side)
                operands[side] = self._copy(site, side, (transposed, not transposed), transposed, target)
            if any(ours.copies):
                candidate = site.candidate(operands, strides)
            self._surgeon.replace(site.outputs, self._workspace.launch(anchor, candidate, target))
        finally:
            self._surgeon.erase_unused(operands)
        for node in strides.keys() & candidate.inputs:
            self._surgeon.restride(node, candidate)

    def _weigh_against_library(
        self, site: MatmulSite, problem: Matmul, unfused: Unfused, ours: Plan, target: Target
    ) -> None:
        """Decline the matmul if the library is the better choice, and pad it for the library if that pays."""
        library = plan_library(problem, unfused, target)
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
        use_padded_operands(self._surgeon, site.anchor, operands, (pad_m, pad_n))
        self._surgeon.erase_unused(site.operands)
        raise Unsupported(f"{reason} on padded operands")

    def _copy(
        self, site: MatmulSite, side: int, pad: tuple[bool, bool], transposed: bool, target: Target
    ) -> Node:
        """An aligned copy of an operand. Matmuls that read the same operand share it."""
        candidate = padded_copy(site.anchor, site.operands[side], pad, transposed, self._fusion)
        key = candidate.region, candidate.inputs
        [copy] = self._workspace.launch(site.anchor, candidate, target)
        if key in self._copies:
            sibling, its_copy = self._copies[key]
            if sibling is not site.anchor and its_copy.users and self._fusion.together(site.anchor, sibling):
                self._surgeon.replace([its_copy], [copy])
        self._copies[key] = site.anchor, copy
        return copy


def _is_transposed(problem: Matmul, side: int) -> bool:
    """Whether an operand is read down its columns."""
    return problem.along_k[side] == (side == 1)
