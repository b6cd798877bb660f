"""Planning, as a list of passes over a scratch copy of the graph."""

from collections.abc import Callable

from inductor_ext.fx.matmuls import is_matmul
from inductor_ext.plan.attention.claims import take_attention
from inductor_ext.plan.counters import gather_counters
from inductor_ext.plan.declined import Declined
from inductor_ext.plan.folding import fold_norms
from inductor_ext.plan.heads.claims import take_heads
from inductor_ext.plan.matmuls.claims import take_matmuls
from inductor_ext.plan.matmuls.split import split_products
from inductor_ext.plan.matmuls.upright import turn_upright
from inductor_ext.plan.reductions.claims import take_reductions
from inductor_ext.plan.sharing import share_inputs
from inductor_ext.plan.sizes import calculate_sizes
from inductor_ext.plan.workspace import Workspace

PASSES: list[Callable[[Workspace], None]] = [
    calculate_sizes,
    take_attention,
    take_heads,
    turn_upright,
    share_inputs,
    take_matmuls,
    take_reductions,
    fold_norms,
    split_products,
    gather_counters,
]


def plan(workspace: Workspace) -> list[Declined]:
    """Replace what we take by launches, and return the rest in graph order."""
    for each in PASSES:
        each(workspace)
    workspace.attach_notes()
    # A declined reduction may have joined a later region. A declined matmul is gone only if it was padded.
    remaining = (node for node in workspace.scratch.originals if is_matmul(node) or not node._erased)
    added = (x for x in workspace.graph.nodes if is_matmul(x) and x not in workspace.scratch.originals)
    return [workspace.declined[node] for node in (*remaining, *added) if node in workspace.declined]
