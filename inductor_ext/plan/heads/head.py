"""Find all that is computed from a product element by element, and what reads that in the end."""

import heapq
import operator

from torch.fx import Node

from inductor_ext.fx.matmuls import operands_of
from inductor_ext.fx.nodes import (
    SIZE_QUERIES,
    arguments,
    fake,
    is_of_the_backward_pass,
    is_tensor,
    op_name,
    tensor_inputs,
)
from inductor_ext.fx.pointwise import FILLS
from inductor_ext.fx.reductions import is_reduction, reduced_dims
from inductor_ext.fx.views import view_source
from inductor_ext.plan.fusion import MOST_NODES, Fusion, is_elementwise
from inductor_ext.plan.heads.frames import (
    COLUMN_WRITES,
    RESHAPES,
    SLICE_WRITES,
    Frame,
    chosen_columns,
    cut_of,
    frame_of_user,
    same,
)


def is_row_statistic(node: Node, axis: int) -> bool:
    return is_reduction(node) and reduced_dims(node) == [axis] and "keepdim" in arguments(node)


def keeps_elements(node: Node, axis: int, fusion: Fusion) -> bool:
    """Whether each of a node's elements comes from one element of each input that has its columns."""
    if op_name(node) in SLICE_WRITES:
        return cut_of(node, axis) is not None
    if op_name(node) in COLUMN_WRITES:
        return chosen_columns(node, axis) is not None
    return is_tensor(node) and fusion.computable(node) and is_elementwise(node)


class Head:
    """Nothing here changes the graph. `root` is the product, or the backward pass's copy of it."""

    def __init__(self, root: Node, fusion: Fusion) -> None:
        self.root, self._fusion = root, fusion
        *self.rows, self.width = fake(root).shape
        self.members = {root: Frame(len(self.rows))}
        """The tensors that have all of its columns."""
        self.readers: dict[Node, Node] = {}
        """Each op that leaves less than that, or multiplies it in the backward pass, with its member."""
        self.obstacles: list[Node] = []
        """Whatever else reads a member, and so needs it whole."""
        self.feeds_a_layer = False
        self._grow()

    def _grow(self) -> None:
        pending, seen = sorted(self.root.users), set(self.root.users)
        while pending and not self.feeds_a_layer:
            node = heapq.heappop(pending)
            sources = [source for source in tensor_inputs(node) if source in self.members]
            is_usable = self._fusion.together(self.root, node) and len(self.members) < MOST_NODES
            if op_name(node) in SIZE_QUERIES:
                continue
            if is_usable and len(sources) == 1 and self._is_a_reader(node, *sources):
                self.readers[node] = sources[0]
            elif is_usable and (frame := self._frame(node, sources)):
                self.members[node] = frame
                for user in node.users.keys() - seen:
                    seen.add(user)
                    heapq.heappush(pending, user)
            else:
                self.obstacles.append(node)
                self.feeds_a_layer = "mm" in op_name(node) and not is_of_the_backward_pass(node)

    def _is_a_reader(self, node: Node, member: Node) -> bool:
        axis, name = self.members[member].axis, op_name(node)
        if name in ("mm", "bmm"):
            is_plain = "out_dtype" not in arguments(node) and len(set(operands_of(node))) == 2
            return is_plain and is_of_the_backward_pass(node) and axis >= fake(member).ndim - 2
        if name in ("gather", "index"):
            return node.args[0] is member and chosen_columns(node, axis) is not None
        if name == "sum":
            sums_all_rows = len(reduced_dims(node)) == fake(member).ndim - 1
            return axis in reduced_dims(node) or (sums_all_rows and is_of_the_backward_pass(node))
        return axis in reduced_dims(node) if name == "mean" else is_row_statistic(node, axis)

    def _frame(self, node: Node, sources: list[Node]) -> Frame | None:
        if not (op_name(node) and is_tensor(node)):
            return None
        frames = {frame_of_user(node, source, self.members[source]) for source in sources}
        frame = frames.pop() if len(frames) == 1 else None
        if op_name(node) in COLUMN_WRITES and sources != [node.args[0]]:
            return None
        return frame if frame and keeps_elements(node, frame.axis, self._fusion) else None

    def frame_read_by(self, reader: Node) -> Frame:
        return self.members[self.readers[reader]]

    @property
    def statistics(self) -> list[Node]:
        """The readers with one result for each row: reductions along the columns, and picks of a column."""
        return [
            node
            for node in self.readers
            if op_name(node) in ("gather", "index") or is_row_statistic(node, self.frame_read_by(node).axis)
        ]

    @property
    def totals(self) -> list[Node]:
        """The sums and means that go over the columns, and over some rows too."""
        sums = (node for node in self.readers if is_reduction(node) and node not in self.statistics)
        return [node for node in sums if self.frame_read_by(node).axis in reduced_dims(node)]

    def derived(self) -> dict[Node, Frame]:
        """The statistics and what follows from them alone, row by row, each with the frame of its rows."""
        found = {node: self.frame_read_by(node) for node in self.statistics}
        pending = sorted({user for node in found for user in node.users})
        while pending and len(found) < MOST_NODES:
            node = heapq.heappop(pending)
            sources = [x for x in tensor_inputs(node) if op_name(x) not in FILLS]
            if node not in found and found.keys() >= set(sources) and self._keeps_rows(node, sources, found):
                found[node] = found[sources[0]]
                for user in node.users:
                    heapq.heappush(pending, user)
        return found

    def _keeps_rows(self, node: Node, sources: list[Node], found: dict[Node, Frame]) -> bool:
        if not self._fusion.together(self.root, node) or len({found[x].cuts for x in sources}) > 1:
            return False
        if node.target is operator.getitem:
            return True
        if not (is_tensor(node) and self._fusion.computable(node)):
            return False
        is_pointwise = is_elementwise(node) and not view_source(node)
        return op_name(node) in RESHAPES or (
            is_pointwise and all(same(fake(x).shape, fake(node).shape) for x in sources)
        )
