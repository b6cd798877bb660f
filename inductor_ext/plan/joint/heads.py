"""On the joint graph: find the heads, and save only their products, or under `chunk_loss` not even those."""

import contextlib
import math

from torch.fx import Graph, Node

from inductor_ext.errors import Unsupported
from inductor_ext.fx.nodes import fake, is_of_the_backward_pass, size_bytes
from inductor_ext.options import Options
from inductor_ext.plan.growth.fusion import Fusion
from inductor_ext.plan.growth.heads import Head, may_be_a_head, test_against_itself
from inductor_ext.plan.joint.recomputation import Recomputation, is_saved
from inductor_ext.region.candidate import hint

IS_HEAD = "inductor_ext_is_head"
"""A key in a product's `meta`. The partitioner copies that into both halves, and onto a saved tensor."""
RECOMPUTED = "inductor_ext_recomputed"
"""Without this backend, the product would have been saved."""
KEPT = "inductor_ext_kept"
"""Why `chunk_loss` could do nothing for it."""
HAS_ALIGNED_ROWS = "inductor_ext_has_aligned_rows"
"""It is to be saved with padded rows."""


def mark_heads(graph: Graph, options: Options) -> None:
    """A graph with no backward pass saves nothing, so only `chunk_loss` has a use for its marks."""
    if not (options.chunk_loss or any(map(is_of_the_backward_pass, graph.nodes))):
        return
    fusion, recomputation = Fusion(graph, False, (), False), Recomputation(graph)
    products = [node for node in graph.nodes if may_be_a_head(node) and not is_of_the_backward_pass(node)]
    widest = max(reversed(products), key=lambda node: hint(fake(node).shape[-1]), default=None)
    for node in products:
        with contextlib.suppress(Unsupported):
            head = Head([node], fusion)
            # The widest may be a head whose loss is out of sight, as beyond a graph break.
            if set(head.statistics).difference(head.partial_sums) or (head.obstacles and node is widest):
                _mark(head, options, recomputation)


def _mark(head: Head, options: Options, recomputation: Recomputation) -> None:
    meta = head.anchor.meta
    if head.obstacles:
        meta[KEPT] = _why_kept(head.obstacles[0])
        return
    meta[IS_HEAD] = True
    if options.chunk_loss:
        int(fake(head.anchor).shape[-1])  # Guards on the width, since pieces are cut at fixed columns.
        if test := test_against_itself(head.wide, head.statistics):
            cause = f"{test.target} compares the logits with their own statistic"
            meta[KEPT] = f"{cause}, so chunk_loss has to keep them"
    forward = {x for x in head.wide if not is_of_the_backward_pass(x) and not is_saved(x)} - {head.anchor}
    if options.chunk_loss and KEPT not in meta:
        meta[RECOMPUTED] = "recompute" not in meta
        recomputation.add({head.anchor, *forward}, math.inf)
    else:  # With dynamic sizes, the partitioner may otherwise save a float32 copy in the product's place.
        recomputation.add(forward, size_bytes(head.anchor))


def _why_kept(reader: Node) -> str:
    if reader.op == "output":
        advice = "return only the loss, with no graph break before it"
        return "the logits leave the compiled function, so chunk_loss cannot spare them; " + advice
    return f"{reader.target} needs all the logits at once, so chunk_loss cannot spare them"
