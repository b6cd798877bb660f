"""Walk a graph and decide, region by region, between our kernels and Inductor's."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch
from torch.fx import Node

from inductor_ext.errors import Unsupported
from inductor_ext.regions.matmul import MATMULS, OTHER_MATMULS
from inductor_ext.regions.matmul_claims import MatmulClaims
from inductor_ext.regions.nodes import fake, hint, op_name, source_line, tensor_inputs
from inductor_ext.regions.reduction_claims import ReductionClaims
from inductor_ext.regions.reductions import is_reduction, operand_of, reduced_dims
from inductor_ext.regions.workspace import Workspace
from schedules.matmul import NothingFits
from schedules.target import Target

TargetOf = Callable[[torch.device], Target]
"""The target to plan for on a device. Raises `Unsupported` where there is none."""


@dataclass(frozen=True)
class Declined:
    """A matmul or a reduction that was left to Inductor."""

    op: str
    reason: str
    source_line: str


def claim_regions(workspace: Workspace, target_of: TargetOf) -> list[Declined]:
    """Replace what we take by launches, and return the rest in graph order."""
    declined: dict[Node, Declined] = {}

    def offer(anchors: Iterable[Node], claim: Callable[[Node, Target], None]) -> None:
        for anchor in anchors:
            if not anchor._erased:
                try:
                    claim(anchor, target_of(fake(next(tensor_inputs(anchor))).device))
                except (Unsupported, NothingFits) as reason:
                    declined[anchor] = Declined(str(anchor.target), str(reason), source_line(anchor))

    nodes = list(workspace.graph.nodes)
    # Later matmuls go first: an op that joins two products then falls to the one that need not wait.
    matmuls = [node for node in nodes if op_name(node) in MATMULS + OTHER_MATMULS]
    offer(reversed(matmuls), MatmulClaims(workspace).claim)
    # Reductions along memory go first, since they can take the ones across it with them.
    reductions = sorted(filter(is_reduction, nodes), key=lambda node: not _runs_along_memory(node))
    offer(reductions, ReductionClaims(workspace).claim)
    return [declined[node] for node in nodes if node in declined and (node in matmuls or not node._erased)]


def _runs_along_memory(reduction: Node) -> bool:
    operand = fake(operand_of(reduction))
    return any(hint(operand.stride(dim)) == 1 < hint(operand.shape[dim]) for dim in reduced_dims(reduction))
