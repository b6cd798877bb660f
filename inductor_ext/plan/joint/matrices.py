"""On the joint graph: save a matrix's operands and statistics in its place, where that pays."""

from torch.fx import Graph

from inductor_ext.fx.nodes import is_of_the_backward_pass, size_bytes
from inductor_ext.options import Options
from inductor_ext.plan.graph.agreement import note_agreements
from inductor_ext.plan.growth.matrices import is_of_pairs
from inductor_ext.plan.joint.heads import RECOMPUTED
from inductor_ext.plan.joint.recomputation import Recomputation, is_saved
from inductor_ext.plan.proposals.unstored import UNSTORED, mark_unstored, matrices_of
from inductor_ext.plan.workspace import Lessons, TargetOf, Workspace


def mark_matrices(graph: Graph, target_of: TargetOf, options: Options, rounds_every_op: bool) -> None:
    """`chunk_loss` has settled the heads that it marked."""
    if not (any(map(is_of_the_backward_pass, graph.nodes)) and any(map(is_of_pairs, graph.nodes))):
        return
    workspace = Workspace(graph, target_of, options, rounds_every_op, Lessons(), None)
    note_agreements(workspace.graph)
    products = (x for x in workspace.graph.nodes if is_of_pairs(x) and RECOMPUTED not in x.meta)
    matrices = [x for x in matrices_of(products, workspace) if not any(map(is_saved, x.wide))]
    rounded = {matrix: matrix.rounded for matrix in matrices}
    mark_unstored(workspace, matrices, across_writes=True)
    originals, recomputation = workspace.scratch.originals, Recomputation(graph)
    for matrix in matrices:
        for node in {*matrix.wide, *rounded[matrix]} if UNSTORED in matrix.anchor.meta else matrix.products:
            originals[node].meta.update(node.meta)
        if UNSTORED in matrix.anchor.meta:
            terms = (
                x for x in matrix.terms_of(matrix.wide) if x in matrix.wide or workspace.fusion.computable(x)
            )
            forward = {originals[x] for x in terms if not is_of_the_backward_pass(x)}
            for product in forward.intersection(map(originals.get, matrix.products)):
                product.meta[RECOMPUTED] = "recompute" not in product.meta
            recomputation.add(forward, size_bytes(matrix.anchor))
