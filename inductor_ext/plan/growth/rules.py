"""The rule that every region grows by: a view or a pointwise op lies where its inputs do."""

from collections.abc import Iterator

from torch.fx import Node

from inductor_ext.fx.nodes import fake, is_tensor, op_name, tensor_inputs
from inductor_ext.fx.reductions import operand_of, reduced_dims
from inductor_ext.fx.views import Placement, Reshape, operand_view, view_source
from inductor_ext.plan.growth.fusion import is_elementwise
from inductor_ext.plan.growth.grower import Grower
from inductor_ext.region.index import ZERO, Index, contiguous_strides


def elementwise(grower: Grower, node: Node) -> Placement | None:
    """A node that reads each member at that member's own place, and so needs nothing of other points."""
    if not (grower.fusion.computable(node) and is_elementwise(node)) or reads_a_final_value(grower, node):
        return None
    members = grower.members_read_by(node)
    carried = {source: found for source in members if (found := carried_over(grower, source, node))}

    def agrees(member: Node, placement: Placement) -> bool:
        if member in carried:
            return carried[member] == placement
        (index, mask), view = grower.placed[member], operand_view(node, member, grower.sizes)
        return view.backward(grower.space, placement[0]) == index and set(mask) <= set(placement[1])

    for placement in list(carried.values())[:1] or _of_neighbours(grower, node):
        # A neighbour is placed backwards, which cannot follow a mask, nor pieces that are no one tensor.
        is_whole = is_tensor(node) and not placement[1]
        if (is_whole or not grower.reach.spreads_back) and all(agrees(each, placement) for each in members):
            grower.follows[node] = list(carried)
            return placement
    return None


def reads_a_final_value(grower: Grower, node: Node) -> bool:
    """A write into a cache ends an epilogue, and a tile's copies for `expand` can only be stored."""
    from_a_write = not grower.whole_rows and "index_put" in map(op_name, grower.members_read_by(node))
    is_a_copy = view_source(node) or op_name(node) in ("clone", "convert_element_type")
    return from_a_write or (not is_a_copy and any(map(grower.is_repeated, grower.members_read_by(node))))


def carried_over(grower: Grower, source: Node, node: Node) -> Placement | None:
    """A source's placement, seen through the view that a node reads it by. None if it is broadcast."""
    (index, mask), view = grower.placed[source], operand_view(node, source, grower.sizes)
    if not (moved := view.forward(grower.space, index)):
        return None
    placement = moved[0], tuple(dict.fromkeys(mask + moved[1]))
    if mask and isinstance(view, Reshape):
        return _as_spelled_before(grower, view.result, placement)
    return placement


def _as_spelled_before(grower: Grower, shape: Index, placement: Placement) -> Placement:
    """Sympy cannot see that a reshape undoes another where that holds only under the mask.

    z[:, :-1].reshape(-1, v).view(b, t - 1, v)  ->  the placement of z[:, :-1] itself
    """

    def offset(each: Placement) -> object:
        return grower.space.linearize(each[0], contiguous_strides(shape)), each[1]

    alike = (each for each in grower.placements_by_shape[shape] if offset(each) == offset(placement))
    return next(alike, placement)


def _of_neighbours(grower: Grower, node: Node) -> Iterator[Placement]:
    """For a node that at most broadcasts a row's statistic: where an input lies, or tensors of its shape."""
    if not (grower.whole_rows and is_tensor(node)):
        return
    placed = (x for x in tensor_inputs(node) if x in grower.placed and x not in grower.members)
    if found := next(filter(None, (carried_over(grower, source, node) for source in placed)), None):
        yield found
    elif grower.members_read_by(node):
        yield from grower.placements_by_shape[grower.sizes.shape(node)]


def index_of_result(reduction: Node, index: Index) -> Index:
    """Given that of its operand."""
    results, dims = fake(reduction), reduced_dims(reduction)
    result = results[0] if isinstance(results, tuple | list) else results
    keeps_dims = result.ndim == fake(operand_of(reduction)).ndim
    return tuple(ZERO if dim in dims else i for dim, i in enumerate(index) if keeps_dims or dim not in dims)
