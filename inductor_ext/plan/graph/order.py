"""The order in which the user wrote a graph's ops.

Before planning, Inductor moves each op down to its first reader. Whether a product comes before a write in
place then no longer shows in the graph, and it matters when their tensors come to overlap.
"""

from torch.fx import Graph, Node

_POSITION = "inductor_ext_position"


def note_order(graph: Graph) -> None:
    for position, node in enumerate(graph.nodes):
        node.meta[_POSITION] = position


def written_before(one: Node, other: Node) -> bool:
    """A node that was added since has only its place in the graph."""
    if _POSITION in one.meta and _POSITION in other.meta:
        return one.meta[_POSITION] < other.meta[_POSITION]
    return one < other
