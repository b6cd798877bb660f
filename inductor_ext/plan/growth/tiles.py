"""Rules for a block that holds one tile of a product's columns.

A consumer may read its sources at other columns than its own, as a rotary embedding does, but never at
other rows.
"""

import operator

from sympy import Expr
from torch.fx import Node

from inductor_ext.fx.nodes import op_name, tensor_inputs
from inductor_ext.fx.placement import BATCH, REPEAT, WIDEST_GROUP, M, N
from inductor_ext.fx.reductions import is_reduction, operand_of, reduced_dims
from inductor_ext.fx.scatter import scatter_of
from inductor_ext.fx.views import Placement
from inductor_ext.plan.graph.order import written_before
from inductor_ext.plan.growth.fusion import is_elementwise
from inductor_ext.plan.growth.grower import Grower, Reach
from inductor_ext.plan.growth.rules import carried_over, elementwise, index_of_result, reads_a_final_value
from inductor_ext.region.index import (
    ONE,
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


def _within_the_tile(grower: Grower, node: Node) -> Placement | None:
    if reads_a_final_value(grower, node):
        return None
    if is_reduction(node):
        return _reduced(grower, node)
    if node.target is operator.getitem and node.all_input_nodes[0] in grower.groups:
        return grower.placed[node.all_input_nodes[0]]
    if not grower.fusion.computable(node):
        return _written_in_place(grower, node)
    if op_name(node) == "cat":
        placed = {source: grower.placed[source] for source in grower.members_read_by(node)}
        return _afresh(grower, node, placed) or _joined(grower, node)
    return _across_columns(grower, node) if is_elementwise(node) else None


def _across_columns(grower: Grower, node: Node) -> Placement | None:
    """A pointwise op whose sources lie at different columns, or a broadcast."""
    sources = grower.members_read_by(node)
    carried = {source: found for source in sources if (found := carried_over(grower, source, node))}
    if len(set(carried.values())) == 1:
        grower.follows[node] = list(carried)
        return next(iter(carried.values()))
    if carried:
        return _afresh(grower, node, carried)
    return _repeated(grower, node, sources[0]) if op_name(node) == "expand" else None


def _afresh(grower: Grower, node: Node, sources: dict[Node, Placement]) -> Placement | None:
    """Place a node that combines different columns of the product, such as the two halves of a head.

    No source's placement fits it. So it takes their rows, and its elements within a row go to the
    columns in order, from the first one that a source has.

    y[:, :32] * y[:, 32:]  ->  column n < 32 computes element n, and reads the product at n and n + 32
    """
    source, (index, mask) = next(iter(sources.items()))
    space, shape = grower.space, grower.sizes.shape(node)
    columns = [dim for dim, i in enumerate(index) if not i.has(M, BATCH)]
    rows = [dim for dim in range(len(index)) if dim not in columns]
    joins_rows = op_name(node) == "cat" and any(shape[d] != grower.sizes.shape(source)[d] for d in rows)
    extents = [shape[dim] for dim in columns]
    start = min(_first_column(placement) for placement in sources.values())
    if not columns or joins_rows or any(index[dim].has(N) for dim in rows):
        return None
    if not known_nonnegative(space.extents[N] - start - product(extents)):
        return None
    digits = dict(zip(columns, space.delinearize(N - start, extents), strict=True))
    mask = (*(each for each in mask if not each.index.has(N)), Within(N - start, product(extents)))
    return tuple(digits.get(dim, i) for dim, i in enumerate(index)), space.unproved(mask)


def _first_column(placement: Placement) -> int:
    starts = (expand(N - condition.index) for condition in placement[1])
    return max([0, *(int(start) for start in starts if start.is_Integer)])


def _joined(grower: Grower, node: Node) -> Placement | None:
    """A result too large for a point each, as when a gated pair's gradients go back into one tensor."""
    places = {(grower.placed.get(piece), grower.sizes.shape(piece)) for piece in tensor_inputs(node)}
    if len(places) > 1:
        return None
    grower.joined.add(node)
    return places.pop()[0]


def _repeated(grower: Grower, node: Node, source: Node) -> Placement | None:
    """One dimension is expanded, as for grouped keys and values. The tile is stored several times."""
    (index, mask), shape, narrow = grower.placed[source], grower.sizes.shape(node), grower.sizes.shape(source)
    grown = [dim for dim, extent in enumerate(narrow) if extent != shape[dim]]
    if len(narrow) != len(shape) or len(grown) != 1 or grower.is_repeated(source):
        return None
    count = shape[grown[0]]
    is_few = count.is_Integer and count <= _MOST_REPEATS
    if not is_few or grower.space.extents.setdefault(REPEAT, count) != count:
        return None
    return tuple(REPEAT if dim in grown else i for dim, i in enumerate(index)), mask


def _reduced(grower: Grower, node: Node) -> Placement | None:
    """A reduction over aligned runs of columns, such as a head. A run's first column stores it."""
    space, (index, mask), dims = grower.space, grower.placed[operand_of(node)], reduced_dims(node)
    extents = [grower.sizes.shape(operand_of(node))[dim] for dim in dims]
    count = product(extents)
    if not count.is_Integer or not 1 < count <= WIDEST_GROUP:
        return None
    width, lane = next_power_of_two(int(count)), space.divmod(N, count)[1]
    runs_along_a_group = space.linearize([index[dim] for dim in dims], contiguous_strides(extents)) == lane
    stays_in_a_group = all(_is_same_across(space, i, count) for dim, i in enumerate(index) if dim not in dims)
    masks_whole_groups = all(
        (each.index - N).is_Integer and (each.index - N) % count == each.extent % count == 0
        for each in mask
        if each.index.has(N)
    )
    is_aligned = count in (width, space.extents[N])
    if not (runs_along_a_group and stays_in_a_group and masks_whole_groups and is_aligned):
        return None
    grower.groups[node] = width
    return index_of_result(node, index), (*mask, Within(lane, ONE))


def _is_same_across(space: Space, expr: Expr, count: Expr) -> bool:
    """Whether an index is the same for all columns of an aligned run."""
    lane = symbol("lane")
    return not Space(space.extents | {lane: count}).simplify(expr.xreplace({N: count * N + lane})).has(lane)


def _written_in_place(grower: Grower, node: Node) -> Placement | None:
    """No earlier reader and no later product may move past the write, which their inputs may overlap."""
    is_crossed = grower.before or any(written_before(node, product) for product in grower.products)
    scatter = None if is_crossed else scatter_of(node, grower.sizes)
    writes_a_member = scatter and grower.members_read_by(node) == [scatter.values]
    return grower.placed[scatter.values] if scatter and writes_a_member else None


ELEMENTWISE = Reach([elementwise])
TILE = Reach([elementwise, _within_the_tile])
