"""Grow a matmul's epilogue: the consumers that read the product at their tile's own index."""

import heapq
from dataclasses import dataclass

from torch.fx import Node

from inductor_ext.regions.fusion import (
    MOST_NODES,
    Fusion,
    ancestors,
    inductor_would_inline,
    stored_for_others,
)
from inductor_ext.regions.index import Index, Space
from inductor_ext.regions.nodes import op_name, size_bytes, tensor_inputs
from inductor_ext.regions.sizes import Sizes
from inductor_ext.regions.views import Broadcast, Placement, view_of, view_source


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
    kept = _trim(members)
    return Epilogue({node: placement for node, placement in members.items() if node in kept}, before)


def _place(node: Node, members: dict[Node, Placement], space: Space, sizes: Sizes) -> Placement | None:
    """Where a consumer sits, if all the members that it reads agree on that."""
    if op_name(node) == "cat":
        return None
    placements = set()
    for source in tensor_inputs(node):
        if source in members:
            index, mask = members[source]
            view = (
                view_of(node, sizes)
                if view_source(node)
                else Broadcast(sizes.shape(source), sizes.shape(node))
            )
            placed = view.forward(space, index)
            placements.add(placed and (placed[0], tuple(dict.fromkeys(mask + placed[1]))))
    return placements.pop() if len(placements) == 1 else None


def _trim(members: dict[Node, Placement]) -> set[Node]:
    """Give back the tail that Inductor would fold into its next kernel for free, where that stores less.

    y = mm(x, w); h = y.float(); z = h * h; sum(z)  ->  store y, not h and z
    """
    anchor = next(iter(members))
    must_be_stored = (
        node
        for node in members
        if any(user not in members and not inductor_would_inline(user) for user in node.users)
    )
    required = ancestors([anchor, *must_be_stored], members)
    optional = [node for node in members if node not in required]
    cuts = (required | set(optional[:count]) for count in range(len(optional), -1, -1))
    return min(cuts, key=lambda cut: sum(map(size_bytes, stored_for_others(cut))))
