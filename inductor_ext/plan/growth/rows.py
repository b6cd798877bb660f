"""Rules for a block that sees whole rows: those of a reduction's operand, or of a head's logits.

A placed node spans either both axes, like the operand, or only the rows, like a statistic.
"""

import operator

from sympy import Symbol
from torch.fx import Node

from inductor_ext.fx.nodes import arguments, op_name
from inductor_ext.fx.reductions import is_reduction, operand_of, reduced_dims
from inductor_ext.fx.scatter import COLUMN_WRITES, SLICE_WRITES, chosen_columns
from inductor_ext.fx.views import Placement, written_slice
from inductor_ext.plan.growth.fusion import is_computable
from inductor_ext.plan.growth.grower import Grower
from inductor_ext.plan.growth.rules import index_of_result
from inductor_ext.region.index import ZERO


def statistic(grower: Grower, node: Node) -> Placement | None:
    """A reduction along the rows. One that the growth has passed could no longer take its readers along."""
    if node.target is operator.getitem and is_reduction(node.all_input_nodes[0]):
        return grower.placed.get(node.all_input_nodes[0])
    if not (is_reduction(node) and node is grower.latest and reduces_only(grower, node, grower.columns)):
        return None
    index, mask = grower.placed[operand_of(node)]
    return index_of_result(node, index), mask


def independent_statistic(grower: Grower, node: Node) -> Placement | None:
    """One that waits for no other, so that its rows can be split over blocks."""
    return None if is_reduction(node) and operand_of(node) in grower.members else statistic(grower, node)


def reduces_only(grower: Grower, reduction: Node, axis: Symbol) -> bool:
    """Whether a reduction goes along the whole of one axis, and along no other."""
    operand, dims, space = operand_of(reduction), reduced_dims(reduction), grower.space
    if operand not in grower.placed:
        return False
    index, mask = grower.placed[operand]
    spanned = {each for i in index for each in space.axes_of(i)}
    has_both_axes = all(each in spanned or space.at(each) == 0 for each in (grower.rows, grower.columns))
    is_apart = all(
        set(space.axes_of(i)) <= {axis} if dim in dims else not i.has(axis) for dim, i in enumerate(index)
    )
    return has_both_axes and is_apart and not any(each.index.has(axis) for each in mask)


def picked(grower: Grower, node: Node) -> Placement | None:
    """One column of each row of a member, as `logits.gather(-1, labels)` reads."""
    if op_name(node) not in ("gather", "index") or (dim := _chosen_dimension(grower, node)) is None:
        return None
    index, mask = grower.placed[arguments(node)["self"]]
    return (*index[:dim], *[ZERO] * (op_name(node) == "gather"), *index[dim + 1 :]), mask


def _chosen_dimension(grower: Grower, node: Node) -> int | None:
    """If an op reads or writes one column of each row of a member, and reads no other member."""
    source = arguments(node)["self"]
    if grower.members_read_by(node) != [source] or not is_computable(node):
        return None
    (index, mask), chosen = grower.placed[source], chosen_columns(node)
    is_along_rows = chosen and index[chosen[0]] == grower.columns
    return (
        chosen[0] if chosen and is_along_rows and not any(x.index.has(grower.columns) for x in mask) else None
    )


def written_into(grower: Grower, node: Node) -> Placement | None:
    """A member with one column of each row replaced, or a slice's gradient that goes back among all rows."""
    if op_name(node) in COLUMN_WRITES and _chosen_dimension(grower, node) is not None:
        grower.follows[node] = [source := arguments(node)["self"]]
        return grower.placed[source]
    if op_name(node) not in SLICE_WRITES or not grower.fusion.computable(node):
        return None
    view, (own_index, own_mask) = written_slice(node, grower.sizes), grower.placed[arguments(node)["src"]]
    for index, mask in grower.placements_by_shape[grower.sizes.shape(node)]:
        at, here = view.within(grower.space, index)
        if at == own_index and {*mask, *here} == {*own_mask}:
            return index, mask
    return None
