"""The one grower: from a few placed nodes, take in each consumer that one of its rules can place.

    y = mm(x, w);  h = y.view(m, 4, 64);  z = h * g  ->  y at (m, n);  h and z at (m, n // 64, n % 64)

What a block can see decides the rules: a tile of columns (`tiles.py`), or whole rows (`rows.py`).
Producers need no placement, since the translator computes them at whichever index is asked for.
"""

import collections
import heapq
import operator
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

from torch.fx import Node

from inductor_ext.errors import Unsupported
from inductor_ext.fx.matmuls import is_matmul
from inductor_ext.fx.nodes import element_count, is_tensor, op_name, tensor_inputs
from inductor_ext.fx.placement import COLUMN, ROW, M, N, Placements
from inductor_ext.fx.pointwise import why_not_pointwise
from inductor_ext.fx.reductions import is_reduction, is_selected
from inductor_ext.fx.regions import RegionTranslator
from inductor_ext.fx.sizes import Sizes
from inductor_ext.fx.views import Placement, final_readers, operand_view
from inductor_ext.plan.baseline import cheapest_cut, stored_for_others
from inductor_ext.plan.graph.surgery import dependants
from inductor_ext.plan.growth.fusion import MOST_NODES, TOO_LONG, Fusion, can_inline, is_elementwise
from inductor_ext.region.candidate import Candidate
from inductor_ext.region.index import Index, Space, product
from inductor_ext.region.ops import OPS
from inductor_ext.region.region import Tensor
from inductor_ext.transforms.rewrites import canonical
from inductor_ext.transforms.sampling import with_draws_from_logits

Rule = Callable[["Grower", Node], Placement | None]
"""Where a node lies, given those of its inputs that are placed. None if the rule does not know."""


@dataclass(frozen=True)
class Reach:
    """How far a region may grow."""

    rules: Sequence[Rule]
    """The first that places a node counts."""
    whole_rows: bool = False
    spreads_back: bool = False
    """A member's large inputs are placed too, and so lead to other reductions of the same rows."""
    runs_before_readers: bool = True
    """Once a consumer is refused, later ones may only read what exists before it.

    That keeps the graph acyclic, and stops a region from following a residual stream into later layers.
    """


class Grower(Placements):
    def __init__(self, anchor: Node, space: Space, sizes: Sizes, fusion: Fusion, reach: Reach) -> None:
        """The `anchor` is the product or the reduction that the region is for."""
        axes = (ROW, COLUMN) if ROW in space.extents else (M, N)
        super().__init__(Space(space.extents), sizes, *axes, reach.whole_rows)
        self.anchor, self.fusion, self.reach, self.region_space = anchor, fusion, reach, space
        self.before: Node | None = None
        """The first outside reader of a member. The region has to run before it."""
        self.refused: dict[Node, str] = {}
        self.latest = anchor
        """The last node in the graph that has been tried."""
        self.reached = self.members
        """All that could be members, before `cut` left the last few to Inductor."""
        self.placements_by_shape: dict[Index, dict[Placement, None]] = collections.defaultdict(dict)
        self._seeds: dict[Node, Index] = {}
        self._pending: list[Node] = []
        self._seen: set[Node] = set()

    # Placing

    def seed(self, node: Node, index: Index) -> None:
        """A member that needs no other, such as a product."""
        self._seeds[node] = index
        self._reach([node])

    def _reach(self, nodes: Iterable[Node]) -> None:
        for node in set(nodes) - self._seen:
            self._seen.add(node)
            heapq.heappush(self._pending, node)

    def _place(self, node: Node, placement: Placement) -> None:
        self.placed[node] = placement
        if self.whole_rows and is_tensor(node) and self.spans_columns(node):
            self.placements_by_shape[self.sizes.shape(node)][placement] = None
        self._reach(node.users)

    def spread_back(self, node: Node, index: Index) -> None:
        """Place a node that spans both axes, and each of its producers that has as many elements."""
        stack = [(node, index)]
        while stack and len(self.placed) < 4 * MOST_NODES:
            node, index = stack.pop()
            if node not in self.placed:
                self._place(node, (index, ()))
                stack += self._large_inputs_at(node, index)

    def _large_inputs_at(self, node: Node, index: Index) -> list[tuple[Node, Index]]:
        views = {source: operand_view(node, source, self.sizes) for source in self.large_inputs(node)}
        return [(source, view.backward(self.space, index)) for source, view in views.items()]

    def large_inputs(self, node: Node) -> list[Node]:
        """The inputs that a node reads once for each of its own elements."""
        if not (self.can_compute(node) and is_elementwise(node)):
            return []
        return [source for source in tensor_inputs(node) if self.elements(source) == self.elements(node)]

    def elements(self, node: Node) -> object:
        """None for a node with several results."""
        return product(self.sizes.shape(node)) if is_tensor(node) else None

    def can_compute(self, node: Node) -> bool:
        return self.fusion.joins(self.anchor, node)

    def members_read_by(self, node: Node) -> list[Node]:
        return [source for source in tensor_inputs(node) if source in self.members]

    # Growing

    def grow(self) -> None:
        """In graph order. Readers of members join, and so do reductions. Other neighbours are only placed."""
        while self._pending:
            node = heapq.heappop(self._pending)
            self.latest = max(self.latest, node)
            is_a_reader = node in self._seeds or bool(self.members_read_by(node))
            found = self._obstacle(node) or self._placement(node) or self._why_unplaced(node)
            if isinstance(found, str):
                if is_a_reader:
                    self.refused[node] = found
                    self.before = self.before or (node if self.reach.runs_before_readers else None)
            elif is_a_reader or is_reduction(node):
                self.members.add(node)
                self._place(node, found)
                if self.reach.spreads_back and self.spans_columns(node):
                    for source, index in self._large_inputs_at(node, found[0]):
                        self.spread_back(source, index)
            else:
                self.spread_back(node, found[0])

    def _obstacle(self, node: Node) -> str | None:
        if not (self.fusion.has_room(self.members) or node.target is operator.getitem):
            return "the kernel has as many ops as it may"
        if not can_inline(node, self.members):
            return TOO_LONG
        if not self.fusion.together(self.anchor, node):
            return "a write to memory, a collective, a size from data or the option skip lies between them"
        return None

    def _placement(self, node: Node) -> Placement | str | None:
        sources = self.members_read_by(node)
        placement: Placement | None
        if node in self._seeds:
            placement = None if sources else (self._seeds[node], ())
        elif any(x in self.joined or x in self.partial_sums or is_selected(x) for x in sources):
            placement = None  # No point holds an element of these.
        else:
            placement = next(filter(None, (rule(self, node) for rule in self.reach.rules)), None)
        if placement and not (self.has_its_other_inputs(node) and self._stores_no_more(node)):
            return "its other input comes too late, or would have to be stored for it"
        return placement

    def _why_unplaced(self, node: Node) -> str:
        if not (self.fusion.computable(node) or is_reduction(node) or op_name(node) == "index_put"):
            return (op_name(node) in OPS and why_not_pointwise(node)) or "it is not supported"
        is_held_back = len(self.reach.rules) == 1
        return "it needs more than one tile" + ", or a kernel that is predicted to be slower" * is_held_back

    def has_its_other_inputs(self, node: Node) -> bool:
        sides, before = (x for x in tensor_inputs(node) if x not in self.members), self.before
        return not before or all(self.fusion.available(self.anchor, x, before, self.reached) for x in sides)

    def _stores_no_more(self, node: Node) -> bool:
        """An epilogue is an extra, so it stops before an input that Inductor would have to store for it."""
        sides = (x for x in tensor_inputs(node) if x not in self.members)
        splits = (self.fusion.splits_a_kernel(x, element_count(self.anchor)) for x in sides)
        return self.whole_rows or node in self._seeds or not any(splits)

    def cut(self) -> None:
        """Leave the last few members to Inductor, where that stores fewer bytes."""
        fixed = (x for x in self.members if not self.fusion.computable(x))
        self.members = cheapest_cut(sorted(self.members), fixed)

    # The region

    def dying(self, producers: Collection[Node]) -> set[Node]:
        """The members, and those of the `producers` that nothing else needs."""
        gone = set(self.members)
        for node in sorted(producers, reverse=True):
            if gone.issuperset(node.users):
                gone.add(node)
        return gone

    def outputs(self, producers: Collection[Node] = ()) -> list[Node]:
        """The members that something else reads."""
        return [node for node in stored_for_others(self.dying(producers)) if node in self.members]

    def without_a_cycle(self, candidate: Candidate[Node]) -> Candidate[Node]:
        """For a region that need not run before its readers. It must not need what they compute."""
        inputs = set(candidate.inputs) - self.members
        if inputs and not dependants(self.members, before=max(inputs).next).isdisjoint(inputs):
            raise Unsupported("it needs something else that comes from it")
        return candidate

    def simplified(self, candidate: Candidate[Node]) -> Candidate[Node]:
        """For a region with statistics of whole rows."""
        region = canonical(candidate.region)
        return candidate.with_region(
            region if self.fusion.rounds_every_op else with_draws_from_logits(region)
        )

    def translator(
        self,
        producers: Collection[Node],
        layouts: Mapping[Node, Tensor] | None = None,
        space: Space | None = None,
    ) -> RegionTranslator:
        space = space or self.region_space
        translator = RegionTranslator(self, space, producers, self.fusion.rounds_every_op, layouts)
        # Whoever casts a product, as `nan_to_num` does, has to see the infinity that it overflows to.
        translator.stored.update(filter(is_cast, filter(is_matmul, translator.inside)))
        if any(map(is_reduction, self.members)):
            # A later pass may combine a statistic with a stored tensor, so the two have to agree.
            translator.stored.update(x for x in self.outputs(producers) if len(self.stored_along(x)) == 2)
        return translator


def is_cast(node: Node) -> bool:
    return any(op_name(reader) == "convert_element_type" for reader in final_readers(node.users))
