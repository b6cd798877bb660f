"""Grow a region around a reduction: its producers, its consumers, and the other reductions of its rows.

A node is *placed* once it is known which of its elements a point (row, column) stands for. A placed
node spans either both axes, like the reduction's operand, or only the rows, like its result.
"""

import heapq
import operator
from collections.abc import Iterator

from sympy import Expr
from torch.fx import Node

from inductor_ext.errors import Unsupported
from inductor_ext.fx.nodes import arguments, fake, op_name, size_bytes, tensor_inputs
from inductor_ext.fx.placement import COLUMN, ROW
from inductor_ext.fx.reductions import is_reduction, operand_of, reduced_dims
from inductor_ext.fx.sizes import Sizes
from inductor_ext.fx.views import operand_view, view_source
from inductor_ext.plan.baseline import cheapest_cut, inductor_would_inline
from inductor_ext.plan.fusion import MOST_NODES, Fusion, is_elementwise
from inductor_ext.region.index import ZERO, Index, Space, product

_TWIN_DISTANCE = 12
_TWIN_BYTES = 16 << 20


class Neighbourhood:
    def __init__(self, anchor: Node, sizes: Sizes, fusion: Fusion, chains: bool) -> None:
        self.anchor, self._sizes, self._fusion, self._chains = anchor, sizes, fusion, chains
        self.space, index = _space_of(anchor, sizes)
        self.placed: dict[Node, Index] = {}
        self.members: set[Node] = set()
        self.before: Node | None = None
        """The first outside reader of a member, as in a matmul's epilogue."""
        self._frontier = anchor
        self._grown = self.members
        """All that is known to depend on a reduction, including what `cheapest_cut` leaves to Inductor."""
        self._pending: list[Node] = []
        self._seen: set[Node] = set()
        self._spread_back(operand_of(anchor), index)
        self._own = set(self.placed)
        """The placed nodes that need no large input beyond the anchor's."""
        for twin in _twins(anchor, sizes):
            self._spread_back(operand_of(twin), index)
        self._grow()
        reductions = [node for node in self.members if is_reduction(node)]
        results = [user for node in reductions for user in node.users if user.target is operator.getitem]
        self.members = cheapest_cut(sorted(self.members), [*reductions, *results])
        self._add_stored_neighbours()

    # Placement

    def _place(self, node: Node, index: Index) -> None:
        self.placed[node] = index
        for user in node.users.keys() - self._seen:
            self._seen.add(user)
            heapq.heappush(self._pending, user)

    def _spread_back(self, node: Node, index: Index) -> None:
        """Place a node that spans both axes, and each of its producers that has as many elements."""
        stack = [(node, index)]
        while stack and len(self.placed) < 4 * MOST_NODES:
            node, index = stack.pop()
            if node in self.placed:
                continue
            self._place(node, index)
            for source in self._large_inputs(node):
                stack.append((source, operand_view(node, source, self._sizes).backward(self.space, index)))

    def _large_inputs(self, node: Node) -> list[Node]:
        """The inputs that a node reads once for each of its own elements."""
        if not (self._usable(node) and is_elementwise(node)):
            return []
        return [source for source in tensor_inputs(node) if self._elements(source) == self._elements(node)]

    def _elements(self, node: Node) -> object:
        """None for a node with several results."""
        return None if isinstance(fake(node), tuple | list) else product(self._sizes.shape(node))

    def _usable(self, node: Node) -> bool:
        return self._fusion.computable(node) and self._fusion.together(self.anchor, node)

    def spans_columns(self, node: Node) -> bool:
        return any(i.has(COLUMN) for i in self.placed[node])

    def _elementwise_index(self, node: Node) -> Index | None:
        """Where a consumer sits, if it reads every member there at that member's own index."""
        if self._elements(node) is None:
            return None
        sources = [source for source in tensor_inputs(node) if source in self.placed]
        members = [source for source in sources if source in self.members]

        def forward(source: Node) -> Index | None:
            placed = operand_view(node, source, self._sizes).forward(self.space, self.placed[source])
            return placed[0] if placed and not placed[1] else None

        def agrees(member: Node, index: Index) -> bool:
            if member in alike:
                return forward(member) == index
            return operand_view(node, member, self._sizes).backward(self.space, index) == self.placed[member]

        alike = [source for source in members + sources if self._elements(source) == self._elements(node)]
        if alike:
            options = [forward(alike[0])]
        else:  # A row's result is broadcast over columns, and meets only tensors that are not placed.
            shape, whole = self._sizes.shape(node), filter(self.spans_columns, self.placed)
            options = list(
                dict.fromkeys(self.placed[each] for each in whole if self._sizes.shape(each) == shape)
            )
        return next((i for i in options if i is not None and all(agrees(each, i) for each in members)), None)

    def _result_index(self, reduction: Node, over: object) -> Index | None:
        """Where a reduction's result sits, if it reduces exactly the axis `over` of a placed operand."""
        operand, dims = operand_of(reduction), reduced_dims(reduction)
        if operand not in self.placed or self._elements(operand) != product(self.space.extents.values()):
            return None
        index = self.placed[operand]
        if any(
            (set(self.space.axes_of(i)) - {over} if dim in dims else i.has(over))
            for dim, i in enumerate(index)
        ):
            return None
        results = fake(reduction)
        if (results[0] if isinstance(results, tuple | list) else results).ndim == len(index):
            return tuple(ZERO if dim in dims else i for dim, i in enumerate(index))
        return tuple(i for dim, i in enumerate(index) if dim not in dims)

    def _picked_index(self, gather: Node) -> Index | None:
        """A gather of one column from each row of a member has one result for each row."""
        named = arguments(gather)
        source, indices = named["self"], named["index"]
        if source not in self.members or indices in self.members or COLUMN not in self.placed[source]:
            return None
        dim, shape = self.placed[source].index(COLUMN), self._sizes.shape(source)
        if dim != named["dim"] % len(shape) or self._sizes.shape(gather) != (
            *shape[:dim],
            1,
            *shape[dim + 1 :],
        ):
            return None
        return tuple(ZERO if i == COLUMN else i for i in self.placed[source])

    # Growth

    def _index_of(self, node: Node) -> Index | None:
        if not self._fusion.together(self.anchor, node):
            return None
        if is_reduction(node):
            may_join = node is self._frontier and (self._chains or operand_of(node) not in self.members)
            return self._result_index(node, COLUMN) if may_join else None
        if node.target is operator.getitem and is_reduction(node.all_input_nodes[0]):
            return self.placed.get(node.all_input_nodes[0])
        if not self._fusion.computable(node):
            return None
        if op_name(node) == "gather":
            return self._picked_index(node)
        return self._elementwise_index(node) if is_elementwise(node) else None

    def _available(self, node: Node) -> bool:
        sides, before = (source for source in tensor_inputs(node) if source not in self.members), self.before
        return before is None or all(
            self._fusion.available(self.anchor, x, before, self._grown) for x in sides
        )

    def _grow(self) -> None:
        """In graph order. Reductions of the same rows and readers of members join. Others are only placed."""
        while self._pending:
            node = heapq.heappop(self._pending)
            self._frontier = max(self._frontier, node)
            room = self._fusion.has_room(self.members) or node.target is operator.getitem
            index = self._index_of(node) if room and self._available(node) else None
            reads_member = any(source in self.members for source in tensor_inputs(node))
            if not reads_member and not is_reduction(node):
                if index is not None and node not in self.placed:
                    if self._own.issuperset(self._large_inputs(node)):
                        self._own.add(node)
                    self._spread_back(node, index)
            elif index is not None:
                self.members.add(node)
                self._place(node, index)
                for source in self._large_inputs(node) if self.spans_columns(node) else ():
                    self._spread_back(
                        source, operand_view(node, source, self._sizes).backward(self.space, index)
                    )
            elif reads_member and self.before is None:
                self.before = node
        if self.anchor not in self.members:
            raise Unsupported("too much feeds it")

    # Neighbours that do not depend on the reductions

    def producers(self, members: set[Node] | None = None) -> set[Node]:
        return self._fusion.producers(self.anchor, members or self.members, self.before, repeats_unary=True)

    def inputs(self, members: set[Node]) -> set[Node]:
        inside = members | self.producers(members)
        return {source for node in inside for source in tensor_inputs(node)} - inside

    def can_add(self, node: Node) -> bool:
        """Whether the region can compute one more node without coming to depend on itself."""
        members = self.members | {node}
        if not self._fusion.has_room(self.members, 2 * MOST_NODES) or not self._available(node):
            return False
        inputs = self.inputs(members)
        last = max(inputs, default=self.anchor)
        reached: set[Node] = set()
        stack = list(members)  # What the node brings as an input may come from any of them.
        while stack:
            fresh = {user for user in stack.pop().users if not last < user} - reached
            reached |= fresh
            stack += fresh
        return reached.isdisjoint(inputs)

    def _add_stored_neighbours(self) -> None:
        """Also compute what would otherwise be a kernel of its own over the same memory.

        h = x + skip; y = norm(h); return h, y  ->  one kernel with two outputs
        """
        tried: set[Node] = set()
        read_by_others = {node for node in self._own if not all(map(inductor_would_inline, node.users))}
        while True:
            inputs = self.inputs(self.members)
            wanted = ((inputs | read_by_others) & self.placed.keys()) - self.members - tried
            if not wanted:
                return
            tried.add(node := max(wanted))
            if self._usable(node) and not view_source(node) and self.can_add(node):
                self.members.add(node)

    def column_sums(self) -> list[Node]:
        """Sums over the rows of placed tensors, such as the gradient of a norm's weight."""
        users = {user for node in self.placed for user in node.users if op_name(user) == "sum"} - self.members
        return sorted(
            node
            for node in users
            if self._fusion.together(self.anchor, node) and self.column_index(node) is not None
        )

    def column_index(self, node: Node) -> Index | None:
        return self._result_index(node, ROW)


def _twins(anchor: Node, sizes: Sizes) -> Iterator[Node]:
    """Nearby reductions of the same form. Small ones cost little but their launch, so they share one."""
    node, form = anchor, (sizes.shape(operand_of(anchor)), reduced_dims(anchor))
    for _ in range(_TWIN_DISTANCE if size_bytes(operand_of(anchor)) <= _TWIN_BYTES else 0):
        if (node := node.next).op == "output":
            return
        if is_reduction(node) and (sizes.shape(operand_of(node)), reduced_dims(node)) == form:
            yield node


def _space_of(reduction: Node, sizes: Sizes) -> tuple[Space, Index]:
    """Rows and columns each run over their dimensions in memory order, so that neighbours stay neighbours."""
    tensor, reduced = sizes.tensor(operand_of(reduction)), reduced_dims(reduction)
    if 0 in tensor.shape:
        raise Unsupported("it has no elements")
    order = sorted(range(len(tensor.shape)), key=lambda dim: -sizes.hint(tensor.strides[dim]))
    groups = {
        ROW: [dim for dim in order if dim not in reduced],
        COLUMN: [dim for dim in order if dim in reduced],
    }
    space = Space({axis: product(tensor.shape[dim] for dim in dims) for axis, dims in groups.items()})
    index: dict[int, Expr] = {}
    for dims, position in zip(groups.values(), space.index, strict=True):
        if dims:
            index.update(
                zip(dims, space.delinearize(position, [tensor.shape[dim] for dim in dims]), strict=True)
            )
    return space, tuple(index[dim] for dim in range(len(order)))
