"""Walk a graph and decide, region by region, between our kernels and Inductor's."""

import contextlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch
from torch.fx import Node

from inductor_ext.errors import Slower, Unsupported
from inductor_ext.regions.folding import Folding
from inductor_ext.regions.matmul_claims import MatmulClaims
from inductor_ext.regions.nodes import fake, hint, op_name, source_line, tensor_inputs
from inductor_ext.regions.operands import MATMULS, OTHER_MATMULS
from inductor_ext.regions.reduction_claims import ReductionClaims
from inductor_ext.regions.reductions import is_reduction, operand_of, reduced_dims
from inductor_ext.regions.sharing import share_inputs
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
    ours_us: float | None = None
    inductors_us: float | None = None
    """Both times, where they decided. The reason says whether they were predicted or measured."""


def claim_regions(workspace: Workspace, target_of: TargetOf) -> list[Declined]:
    """Replace what we take by launches, and return the rest in graph order."""
    declined: dict[Node, Declined] = {}

    def offer(anchors: Iterable[Node], claim: Callable[[Node, Target], None]) -> None:
        for anchor in anchors:
            if not anchor._erased:
                try:
                    if anchor in workspace.skipped:
                        raise Unsupported("the option skip names its kernel")
                    claim(anchor, target_of(fake(next(tensor_inputs(anchor))).device))
                except (Unsupported, NothingFits) as reason:
                    times = (reason.ours_us, reason.inductors_us) if isinstance(reason, Slower) else ()
                    declined[anchor] = Declined(str(anchor.target), str(reason), source_line(anchor), *times)

    nodes = list(workspace.graph.nodes)
    # Later matmuls go first: an op that joins two products then falls to the one that need not wait.
    matmuls = [node for node in nodes if op_name(node) in MATMULS + OTHER_MATMULS]
    share_inputs(workspace.graph, workspace.fusion, workspace.surgeon)
    offer(reversed(matmuls), MatmulClaims(workspace).claim)
    # Reductions along memory go first, since they can take the ones across it with them.
    reductions = sorted(filter(is_reduction, nodes), key=lambda node: not _runs_along_memory(node))
    offer(reductions, ReductionClaims(workspace).claim)
    norms = [node for node in workspace.graph.nodes if workspace.kind_of(node) == "reduction"]
    for norm in () if workspace.options.batch_invariant else norms:
        with contextlib.suppress(Unsupported):
            Folding(workspace, norm, target_of(fake(norm)[0].device)).fold()
    return [declined[node] for node in nodes if node in declined and (node in matmuls or not node._erased)]


def _runs_along_memory(reduction: Node) -> bool:
    operand = fake(operand_of(reduction))
    return any(hint(operand.stride(dim)) == 1 < hint(operand.shape[dim]) for dim in reduced_dims(reduction))
