"""On the joint graph: find the heads, and save only their products, or under `chunk_loss` not even those."""

from torch.fx import Graph, Node
from torch.utils.checkpoint import CheckpointPolicy

from inductor_ext.fx.matmuls import is_plain_product
from inductor_ext.fx.nodes import fake, is_of_the_backward_pass
from inductor_ext.fx.placement import WIDEST_GROUP
from inductor_ext.options import Options
from inductor_ext.plan.fusion import Fusion
from inductor_ext.plan.heads.head import Head
from inductor_ext.plan.heads.pieces import unmergeable
from inductor_ext.region.candidate import hint

IS_HEAD = "inductor_ext_is_head"
"""A key in a product's `meta`. The partitioner copies that into both halves, and onto a saved tensor."""
RECOMPUTED = "inductor_ext_recomputed"
"""Without this backend, the product would have been saved."""
KEPT = "inductor_ext_kept"
"""Why `chunk_loss` could do nothing for it."""


def may_be_a_head(node: Node) -> bool:
    """A narrower product's rows fit in one tile, where an ordinary epilogue reduces them."""
    is_product = is_plain_product(node) and fake(node).is_floating_point()
    return is_product and hint(fake(node).shape[-1]) > WIDEST_GROUP


def mark_heads(graph: Graph, options: Options) -> None:
    fusion = Fusion(graph, False, (), False)
    products = [node for node in graph.nodes if may_be_a_head(node) and not is_of_the_backward_pass(node)]
    widest = max(reversed(products), key=lambda node: hint(fake(node).shape[-1]), default=None)
    for head in (Head(node, fusion) for node in products):
        # The widest may be a head whose loss is out of sight, as beyond a graph break.
        if not head.feeds_a_layer and (head.statistics or (head.obstacles and head.root is widest)):
            _mark(head, options)


def _mark(head: Head, options: Options) -> None:
    meta = head.root.meta
    if head.obstacles:
        meta[KEPT] = _why_kept(head.obstacles[0])
        return
    meta[IS_HEAD] = True
    # With dynamic sizes, the partitioner may otherwise save a float32 copy in the product's place.
    for member in head.members:
        if member is not head.root and not is_of_the_backward_pass(member):
            member.meta["recompute"] = CheckpointPolicy.MUST_RECOMPUTE
    if not options.chunk_loss:
        return
    int(head.width)  # The pieces are cut at fixed columns, so this guards on their number.
    if (reader := unmergeable(head)) and is_of_the_backward_pass(reader):
        meta[KEPT] = _why_kept(reader)
        return
    meta[RECOMPUTED] = "recompute" not in meta
    meta["recompute"] = CheckpointPolicy.MUST_RECOMPUTE


def _why_kept(reader: Node) -> str:
    if reader.op == "output":
        advice = "return only the loss, with no graph break before it"
        return "the logits leave the compiled function, so chunk_loss cannot spare them; " + advice
    return f"{reader.target} needs all the logits at once, so chunk_loss cannot spare them"
