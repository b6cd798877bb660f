"""Grow a region around a reduction: its consumers, the other reductions of its rows, and their neighbours."""

from collections.abc import Iterator

from sympy import Expr
from torch.fx import Node

from inductor_ext.errors import Unsupported
from inductor_ext.fx.nodes import op_name, size_bytes, tensor_inputs
from inductor_ext.fx.placement import COLUMN, ROW
from inductor_ext.fx.reductions import is_reduction, operand_of, reduced_dims
from inductor_ext.fx.sizes import Sizes
from inductor_ext.fx.views import view_source
from inductor_ext.plan.baseline import inductor_would_inline
from inductor_ext.plan.graph.surgery import dependants
from inductor_ext.plan.growth import rows
from inductor_ext.plan.growth.fusion import MOST_NODES, Fusion, can_inline, is_unary_and_never_stored
from inductor_ext.plan.growth.grower import Grower, Reach
from inductor_ext.plan.growth.rules import elementwise, index_of_result
from inductor_ext.region.index import Index, Space, product

ROWS = Reach([elementwise, rows.statistic, rows.picked], whole_rows=True, spreads_back=True)
ONE_PASS = Reach([elementwise, rows.independent_statistic, rows.picked], whole_rows=True, spreads_back=True)

_TWIN_DISTANCE = 12
_TWIN_BYTES = 16 << 20


def around_reduction(anchor: Node, fusion: Fusion, reach: Reach) -> Grower:
    sizes = Sizes()
    space, index = space_of(operand_of(anchor), reduced_dims(anchor), sizes)
    grower = Grower(anchor, space, sizes, fusion, reach)
    grower.spread_back(operand_of(anchor), index)
    own = set(grower.placed)
    for twin in _twins(anchor, sizes):
        grower.spread_back(operand_of(twin), index)
    grower.grow()
    if anchor not in grower.members:
        raise Unsupported("too much feeds it")
    for node in sorted(grower.placed.keys() - grower.members):
        if (inputs := grower.large_inputs(node)) and own.issuperset(inputs):
            own.add(node)
    grower.cut()
    _add_stored_neighbours(grower, own)
    return grower


def space_of(node: Node, reduced: list[int], sizes: Sizes) -> tuple[Space, Index]:
    """Rows and columns each run over their dimensions in memory order, so that neighbours stay neighbours."""
    tensor = sizes.tensor(node)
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
        digits = space.delinearize(position, [tensor.shape[dim] for dim in dims]) if dims else ()
        index.update(zip(dims, digits, strict=True))
    return space, tuple(index[dim] for dim in range(len(order)))


def _twins(anchor: Node, sizes: Sizes) -> Iterator[Node]:
    """Nearby reductions of the same form. Small ones cost little but their launch, so they share one."""
    node, form = anchor, (sizes.shape(operand_of(anchor)), reduced_dims(anchor))
    for _ in range(_TWIN_DISTANCE if size_bytes(operand_of(anchor)) <= _TWIN_BYTES else 0):
        if (node := node.next).op == "output":
            return
        if is_reduction(node) and (sizes.shape(operand_of(node)), reduced_dims(node)) == form:
            yield node


def producers_of(grower: Grower, *more_members: Node) -> set[Node]:
    members = grower.members.union(more_members)
    return grower.fusion.producers(grower.anchor, members, grower.before, repeats=is_unary_and_never_stored)


def _inputs(grower: Grower, *more_members: Node) -> set[Node]:
    inside = grower.members.union(more_members, producers_of(grower, *more_members))
    return {source for node in inside for source in tensor_inputs(node)} - inside


def _can_add(grower: Grower, node: Node) -> bool:
    """Whether the region can compute one more node without coming to depend on itself."""
    has_room = grower.fusion.has_room(grower.members, 2 * MOST_NODES) and can_inline(node, grower.members)
    if not (has_room and grower.has_its_other_inputs(node)):
        return False
    inputs = _inputs(grower, node)
    # What the node brings as an input may come from any of the members.
    return inputs.isdisjoint(dependants([*grower.members, node], max(inputs, default=grower.anchor).next))


def _add_stored_neighbours(grower: Grower, own: set[Node]) -> None:
    """Also compute what would otherwise be a kernel of its own over the same memory.

    The `own` nodes need no large input beyond the anchor's.

    h = x + skip; y = norm(h); return h, y  ->  one kernel with two outputs
    """
    tried: set[Node] = set()
    read_by_others = {node for node in own if not all(map(inductor_would_inline, node.users))}
    while wanted := ((_inputs(grower) | read_by_others) & grower.placed.keys()) - grower.members - tried:
        tried.add(node := max(wanted))
        if grower.can_compute(node) and not view_source(node) and _can_add(grower, node):
            grower.members.add(node)


def add_column_sums(grower: Grower, most: int) -> None:
    """Take sums over the rows of placed tensors too, such as the gradient of a norm's weight."""
    sums = {user for node in grower.placed for user in node.users if op_name(user) == "sum"} - grower.members
    for node in sorted(sums):
        fits = grower.fusion.together(grower.anchor, node) and rows.reduces_only(grower, node, ROW)
        is_read = not grower.members.union(producers_of(grower)).isdisjoint(node.users)
        if fits and not is_read and len(grower.partial_sums) < most and _can_add(grower, node):
            index = index_of_result(node, grower.placed[operand_of(node)][0])
            grower.members.add(node)
            grower.placed[node], grower.partial_sums[node] = (index, ()), ROW
