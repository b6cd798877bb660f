"""Grow a matmul's epilogue: the consumers that read the product at their tile's own index."""

import heapq
from dataclasses import dataclass

from torch.fx import Node

from inductor_ext.regions.fusion import (
    MOST_NODES,
    Fusion,
    cheapest_cut,
    is_elementwise,
)
from inductor_ext.regions.index import Index, Space
from inductor_ext.regions.nodes import tensor_inputs
from inductor_ext.regions.sizes import Sizes
from inductor_ext.regions.views import Placement, operand_view


@dataclass(frozen=True)
class Epilogue:
    members: dict[Node, Placement]
    """In graph order, the anchor first. Each has the element that one point of the space computes."""
    before: Node | None
    """The first outside reader of a member. The region has to run before it."""


def grow(anchor: Node, index: Index, space: Space, sizes: Sizes, fusion: Fusion) -> Epilogue:
    """Take consumers in graph order.

    Once one is refused, later ones may only read what exists before it. That keeps the graph acyclic,
    and stops a region from following a residual stream into later layers.
    """
    members: dict[Node, Placement] = {anchor: (index, ())}
    before = None
    pending, seen = sorted(anchor.users), set(anchor.users)
    while pending:
        node = heapq.heappop(pending)
        joins = len(members) < MOST_NODES and fusion.computable(node) and fusion.together(anchor, node)
        placement = _place(node, members, space, sizes) if joins else None
        sides = (source for source in tensor_inputs(node) if source not in members)
        if placement and (before is None or all(fusion.available(anchor, x, before, members) for x in sides)):
            members[node] = placement
            for user in node.users.keys() - seen:
                seen.add(user)
                heapq.heappush(pending, user)
        elif before is None:
            before = node
    kept = cheapest_cut(list(members), [anchor])
    return Epilogue({node: placement for node, placement in members.items() if node in kept}, before)


def _place(node: Node, members: dict[Node, Placement], space: Space, sizes: Sizes) -> Placement | None:
    """Where a consumer sits, if all the members that it reads agree on that."""
    if not is_elementwise(node):
        return None
    placements = set()
    for source in tensor_inputs(node):
        if source in members:
            index, mask = members[source]
            placed = operand_view(node, source, sizes).forward(space, index)
            placements.add(placed and (placed[0], tuple(dict.fromkeys(mask + placed[1]))))
    return placements.pop() if len(placements) == 1 else None
