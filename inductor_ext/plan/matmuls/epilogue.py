"""Grow a matmul's epilogue: the consumers that a tile of the product is enough to compute.

A consumer is *placed* once it is known which of its elements a point (m, n) stands for. It may read its
sources at other columns than n, as a rotary embedding does, but never at other rows.
"""

import heapq
import operator
from collections.abc import Sequence

from sympy import Expr
from torch.fx import Node

from inductor_ext.fx.nodes import element_count, fake, op_name, tensor_inputs
from inductor_ext.fx.placement import BATCH, REPEAT, WIDEST_GROUP, M, N, Placements
from inductor_ext.fx.reductions import is_reduction, operand_of, reduced_dims
from inductor_ext.fx.scatter import scatter_of
from inductor_ext.fx.sizes import Sizes
from inductor_ext.fx.views import Placement, operand_view, view_source
from inductor_ext.plan.baseline import cheapest_cut
from inductor_ext.plan.fusion import Fusion, is_elementwise
from inductor_ext.plan.order import written_before
from inductor_ext.region.index import (
    ONE,
    ZERO,
    Index,
    Space,
    Within,
    contiguous_strides,
    expand,
    known_nonnegative,
    product,
    symbol,
)
from schedules.units import next_power_of_two

_MOST_REPEATS = 16
_ORDERED = "a write to memory, a collective, a size from data or the option skip lies between them"


class Epilogue(Placements):
    def __init__(
        self, anchors: Sequence[Node], index: Index, space: Space, sizes: Sizes, fusion: Fusion, plain: bool
    ) -> None:
        """The anchors are products of one shape, in graph order. A `plain` epilogue is only elementwise."""
        self._anchors, self._index, self._sizes, self._fusion = anchors, index, sizes, fusion
        super().__init__(Space(space.extents))
        self._plain = plain
        self.before: Node | None = None
        """The first outside reader of a member. The region has to run before it."""
        self._refused: dict[Node, str] = {}
        self._grow()
        self.grown = list(self.members)
        """All that could be members, before `cheapest_cut` left the last few to Inductor."""
        fixed = [node for node in self.members if not fusion.computable(node)]
        kept = cheapest_cut(list(self.members), fixed)
        self.members = {node: placement for node, placement in self.members.items() if node in kept}

    @property
    def is_plain(self) -> bool:
        return all(
            node in self._anchors or self.follows.get(node) == self._sources(node) for node in self.members
        )

    def _sources(self, node: Node) -> list[Node]:
        return [source for source in tensor_inputs(node) if source in self.members]

    def _grow(self) -> None:
        """Take consumers in graph order.

        Once one is refused, later ones may only read what exists before it. That keeps the graph acyclic,
        and stops a region from following a residual stream into later layers.
        """
        first, fusion = self._anchors[0], self._fusion
        pending, seen = list(self._anchors), set(self._anchors)
        while pending:
            node = heapq.heappop(pending)
            room = self._fusion.has_room(self.members) or node.target is operator.getitem
            if not room:
                self._refused[node] = "the kernel has as many ops as it may"
            elif not fusion.together(first, node):
                self._refused[node] = _ORDERED
            elif not (placement := self._place(node)):
                self._refused[node] = self._why_unplaced(node)
            elif not self._can_read_sides(node):
                self._refused[node] = "its other input comes too late, or would have to be stored for it"
            else:
                self.members[node] = placement
                for user in node.users.keys() - seen:
                    seen.add(user)
                    heapq.heappush(pending, user)
                continue
            self.before = self.before or node

    def _why_unplaced(self, node: Node) -> str:
        if not (self._fusion.computable(node) or is_reduction(node) or op_name(node) == "index_put"):
            return "it is not supported"
        return "it needs more than one tile" + ", or a kernel that is predicted to be slower" * self._plain

    def why_not(self, reader: Node) -> str:
        """Why one that reads a member is no member."""
        return self._refused.get(reader, "Inductor's next kernel computes it in passing, so less is stored")

    def _can_read_sides(self, node: Node) -> bool:
        first, fusion, before = self._anchors[0], self._fusion, self.before
        sides = [source for source in tensor_inputs(node) if source not in self.members]
        if node not in self._anchors and any(fusion.splits_a_kernel(x, element_count(first)) for x in sides):
            return False
        return not before or all(fusion.available(first, side, before, self.members) for side in sides)

    def _place(self, node: Node) -> Placement | None:
        sources = self._sources(node)
        if node in self._anchors:
            return None if sources else (self._index, ())
        if any(op_name(source) == "index_put" or source in self.joined for source in sources):
            return None
        repeated = any(i.has(REPEAT) for source in sources for i in self.members[source][0])
        if repeated and not (view_source(node) or op_name(node) in ("clone", "convert_element_type")):
            return None
        if self._fusion.computable(node) and is_elementwise(node):
            return self._elementwise(node, sources)
        if self._plain:
            return None
        if is_reduction(node):
            return self._reduced(node)
        if node.target is operator.getitem and sources[0] in self.groups:
            return self.members[sources[0]]
        if op_name(node) == "cat" and self._fusion.computable(node):
            placed = {source: self.members[source] for source in sources}
            return self._afresh(node, placed) or self._joined(node)
        # An earlier reader, or a later product, would move past the write, which their inputs may overlap.
        is_crossed = self.before or any(written_before(node, anchor) for anchor in self._anchors)
        scatter = None if is_crossed else scatter_of(node, self._sizes)
        return self.members[scatter.values] if scatter and sources == [scatter.values] else None

    def _elementwise(self, node: Node, sources: list[Node]) -> Placement | None:
        forward = {}
        for source in sources:
            index, mask = self.members[source]
            if placed := operand_view(node, source, self._sizes).forward(self.space, index):
                forward[source] = placed[0], tuple(dict.fromkeys(mask + placed[1]))
        if len(set(forward.values())) == 1 and (len(forward) == len(sources) or not self._plain):
            self.follows[node] = list(forward)
            return next(iter(forward.values()))
        if self._plain:
            return None
        if forward:
            return self._afresh(node, forward)
        return self._repeated(node, sources[0]) if op_name(node) == "expand" else None

    def _afresh(self, node: Node, sources: dict[Node, Placement]) -> Placement | None:
        """Place a node that combines different columns of the product, such as the two halves of a head.

        No source's placement fits it. So it takes their rows, and its elements within a row go to the
        lanes in order, from the first column that a source has.

        y[:, :32] * y[:, 32:]  ->  lane n < 32 computes element n, and reads the product at n and n + 32
        """
        source, (index, mask) = next(iter(sources.items()))
        shape = self._sizes.shape(node)
        columns = [dim for dim, i in enumerate(index) if not i.has(M, BATCH)]
        rows = [dim for dim in range(len(index)) if dim not in columns]
        joins_rows = op_name(node) == "cat" and any(shape[d] != self._sizes.shape(source)[d] for d in rows)
        extents = [shape[dim] for dim in columns]
        start = min(_first_column(placement) for placement in sources.values())
        if not columns or joins_rows or any(index[dim].has(N) for dim in rows):
            return None
        if not known_nonnegative(self.space.extents[N] - start - product(extents)):
            return None
        digits = dict(zip(columns, self.space.delinearize(N - start, extents), strict=True))
        mask = (*(each for each in mask if not each.index.has(N)), Within(N - start, product(extents)))
        return tuple(digits.get(dim, i) for dim, i in enumerate(index)), self.space.unproved(mask)

    def _joined(self, node: Node) -> Placement | None:
        """A result too large for a lane each, as when a gated pair's gradients go back into one tensor."""
        places = {(self.members.get(piece), self._sizes.shape(piece)) for piece in tensor_inputs(node)}
        if len(places) > 1:
            return None
        self.joined.add(node)
        return places.pop()[0]

    def _repeated(self, node: Node, source: Node) -> Placement | None:
        """One dimension is expanded, as for grouped keys and values. The tile is stored several times."""
        (index, mask), shape = self.members[source], self._sizes.shape(node)
        narrow = self._sizes.shape(source)
        grown = [dim for dim, extent in enumerate(narrow) if extent != shape[dim]]
        if len(narrow) != len(shape) or len(grown) != 1 or any(i.has(REPEAT) for i in index):
            return None
        count = shape[grown[0]]
        if (
            not count.is_Integer
            or count > _MOST_REPEATS
            or self.space.extents.setdefault(REPEAT, count) != count
        ):
            return None
        return tuple(REPEAT if dim in grown else i for dim, i in enumerate(index)), mask

    def _reduced(self, node: Node) -> Placement | None:
        """A reduction over aligned runs of columns, such as a head. A run's first lane stores it."""
        (index, mask), dims = self.members[operand_of(node)], reduced_dims(node)
        extents = [self._sizes.shape(operand_of(node))[dim] for dim in dims]
        count, whole = product(extents), self.space.extents[N]
        if not count.is_Integer or not 1 < count <= WIDEST_GROUP:
            return None
        width = next_power_of_two(int(count))
        lane = self.space.divmod(N, count)[1]
        position = self.space.linearize([index[dim] for dim in dims], contiguous_strides(extents))
        whole_groups = all(self._same_across(i, count) for dim, i in enumerate(index) if dim not in dims)
        masks_groups = all(
            (each.index - N).is_Integer and (each.index - N) % count == each.extent % count == 0
            for each in mask
            if each.index.has(N)
        )
        if position != lane or not (whole_groups and masks_groups) or (width != count and count != whole):
            return None
        self.groups[node] = width
        results = fake(node)
        keeps_dims = (results[0] if isinstance(results, tuple | list) else results).ndim == len(index)
        reduced = (ZERO if dim in dims else i for dim, i in enumerate(index) if keeps_dims or dim not in dims)
        return tuple(reduced), (*mask, Within(lane, ONE))

    def _same_across(self, expr: Expr, count: Expr) -> bool:
        """Whether an index is the same for all columns of an aligned run."""
        lane = symbol("lane")
        space = Space(self.space.extents | {lane: count})
        return not space.simplify(expr.xreplace({N: count * N + lane})).has(lane)


def _first_column(placement: Placement) -> int:
    starts = (expand(N - condition.index) for condition in placement[1])
    return max([0, *(int(start) for start in starts if start.is_Integer)])
