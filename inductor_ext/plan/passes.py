"""Planning, as a list of passes over a scratch copy of the graph."""

from collections.abc import Callable

from inductor_ext.fx.matmuls import is_matmul
from inductor_ext.plan.declined import Declined
from inductor_ext.plan.graph.agreement import note_agreements
from inductor_ext.plan.graph.copies import cast_copies
from inductor_ext.plan.graph.counters import gather_counters
from inductor_ext.plan.graph.joins import distribute_over_joins
from inductor_ext.plan.graph.reassociation import reassociate
from inductor_ext.plan.graph.regrouping import batch_by_groups
from inductor_ext.plan.graph.sharing import share_inputs
from inductor_ext.plan.graph.sizes import calculate_sizes
from inductor_ext.plan.graph.streams import drop_implied_dependencies
from inductor_ext.plan.graph.upright import turn_upright
from inductor_ext.plan.proposals.chains import take_attention, take_chains
from inductor_ext.plan.proposals.heads import take_heads, take_saved_heads
from inductor_ext.plan.proposals.links import take_links
from inductor_ext.plan.proposals.matmuls import take_matmuls
from inductor_ext.plan.proposals.norms import fold_norms
from inductor_ext.plan.proposals.reductions import take_reductions
from inductor_ext.plan.proposals.splits import split_products
from inductor_ext.plan.proposals.unstored import take_unstored
from inductor_ext.plan.proposals.windows import take_windows
from inductor_ext.plan.workspace import Workspace

PASSES: list[Callable[[Workspace], None]] = [
    drop_implied_dependencies,
    calculate_sizes,
    cast_copies,
    lambda workspace: note_agreements(workspace.graph),
    reassociate,
    take_attention,
    distribute_over_joins,
    batch_by_groups,
    take_heads,
    turn_upright,
    share_inputs,
    take_chains,
    take_unstored,
    take_matmuls,
    take_saved_heads,
    take_reductions,
    fold_norms,
    split_products,
    take_links,
    take_windows,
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
