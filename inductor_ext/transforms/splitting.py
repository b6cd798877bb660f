"""Cut an axis into pieces, which become separate blocks: a matmul's K, a long row, or many rows.

Pieces never meet through atomics. Each stores its partial state, and a later launch merges those in a
fixed order, so that the same call gives the same bits.
"""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

from sympy import Expr, Integer, Symbol

from inductor_ext.region.combiners import COMBINERS, relative_exp
from inductor_ext.region.dtypes import BOOL
from inductor_ext.region.index import (
    ONE,
    Space,
    Within,
    ceiling,
    contiguous_strides,
    expand,
    product,
    size_symbol,
)
from inductor_ext.region.region import Axis, Region, Tensor, with_stores, without_dead_values
from inductor_ext.region.scalars import Scalars
from inductor_ext.region.values import (
    Dot,
    Load,
    Reduce,
    Store,
    Value,
    map_indices,
)
from inductor_ext.transforms.nest import nest_of, step_roots, walk
from inductor_ext.transforms.rewrites import is_statistic_along


@dataclass(frozen=True)
class Pieces:
    length: Expr
    count: Expr
    innermost: bool = False
    """Where an output has a result of each piece, those of one element lie next to each other."""
    within_tiles: bool = False
    """The axis is a product's columns. Each piece is a group of them, which one tile's epilogue reduces."""

    @staticmethod
    def covering(extent: Expr, most: int, granule: int, innermost: bool = False) -> "Pieces":
        """Their length is in whole granules."""
        length = granule * ceiling(extent, most * granule)
        return Pieces(length, ceiling(extent, int(length)) if extent.is_Integer else Integer(most), innermost)

    @staticmethod
    def in_groups(extent: Expr, group: int) -> "Pieces":
        return Pieces(Integer(group), ceiling(extent, group), within_tiles=True)

    def stacked(self, tensor: Tensor, address: Expr, piece: Expr) -> tuple[Tensor, Expr]:
        """A dense tensor with a leading dimension for the pieces, and an address within it."""
        step, scale = (ONE, self.count) if self.innermost else (product(tensor.shape), 1)
        strides = step, *(expand(stride * scale) for stride in tensor.strides)
        stacked = replace(tensor, shape=(self.count, *tensor.shape), strides=strides)
        return stacked, expand(address * scale + piece * step)


def split(region: Region, axis: Symbol, pieces: Pieces) -> Region:
    """Make `axis` run over one piece, and a fresh axis over the pieces.

    An output that is accumulated along the axis then holds the partial result of each piece.
    """
    if pieces.within_tiles:
        return _in_groups(region, axis, pieces)
    piece = region.fresh_axis("piece")
    whole = expand(piece * pieces.length + axis)

    def moved(part: Any) -> Any:
        part = map_indices(part, lambda expr: expand(expr.xreplace({axis: whole})))
        if any(each.index == whole for each in getattr(part, "mask", ())):
            return replace(part, mask=(*part.mask, Within(axis, pieces.length)))
        return part

    axes = (Axis(axis, pieces.length) if each.symbol == axis else each for each in region.axes)
    region = replace(region, axes=(Axis(piece, pieces.count), *axes), values=tuple(map(moved, region.values)))
    outputs, stores = list(region.outputs), []
    for store in map(moved, region.stores):
        if axis not in store.axes and piece in region.spans[store.value]:
            outputs[store.output], address = pieces.stacked(region.tensor_of(store), store.address, piece)
            store = replace(store, address=address)
        elif axis not in store.axes:  # Every piece computes it, and the first stores it.
            store = replace(store, mask=(*store.mask, Within(piece, ONE)))
        stores.append(store)
    return replace(region, outputs=tuple(outputs), stores=tuple(stores))


def _in_groups(region: Region, axis: Symbol, pieces: Pieces) -> Region:
    """For a region that stores only statistics along the axis. Each group's first lane stores them."""
    piece, lane = region.space.divmod(axis, pieces.length)
    values = (
        replace(x, group=int(pieces.length)) if is_statistic_along(x, axis) else x for x in region.values
    )
    outputs, stores = list(region.outputs), []
    for store in region.stores:
        outputs[store.output], address = pieces.stacked(region.tensor_of(store), store.address, piece)
        mask = Within(lane, ONE), *store.mask, *region.space.edges([axis])
        stores.append(replace(store, axes=(*store.axes, axis), address=address, mask=mask))
    return replace(region, outputs=tuple(outputs), values=tuple(values), stores=tuple(stores))


def extremes_of_groups(region: Region, axis: Symbol, group: int, largest: bool) -> Region:
    """Store only the greatest or least of each group of a product's columns. NaN counts as the greatest."""
    scalars, [store] = Scalars(), region.stores
    x = scalars.widened(scalars.include(region.values)[store.value])

    def reduced(combiner: str, element: int) -> int:
        return scalars.add(Reduce(scalars.dtype(x), combiner, (element,), region.space.edges([axis]), axis))

    if largest:
        extreme = reduced("max", x)
    else:
        is_nan = scalars.apply("isnan", x)
        least = reduced("min", scalars.apply("where", is_nan, math.inf, x))
        only_nans = scalars.cast(reduced("min", scalars.cast(is_nan, scalars.dtype(x))), BOOL)
        extreme = scalars.apply("where", only_nans, math.nan, least)
    stored = scalars.values[scalars.cast(extreme, region.tensor_of(store).dtype)]
    bare = replace(with_stores(region, ()), values=tuple(scalars.values))
    region = without_dead_values(_also_storing(bare, stored, region.outer, (region.rows,)))
    return split(region, axis, replace(Pieces.in_groups(region.extents[axis], group), innermost=True))


@dataclass(frozen=True)
class TwoStages:
    first: Region
    """Its outputs are the original ones at `early`, and then the partial states."""
    second: Region
    """Its inputs are the original ones and then the partial states. Its outputs are the remaining ones."""
    early: list[int]


def in_two_stages(region: Region, axis: Symbol, pieces: Pieces) -> TwoStages:
    """For a region whose accumulations along the axis do not wait for each other.

    softmax(x)  ->  (peaks, totals) of each piece;  merge them all, and normalise this piece
    a @ b + c   ->  the product of each piece;      add them up, and add c
    max(a @ b)  ->  the maximum of each piece;      the maximum of those
    """
    along = _accumulations_along(region, axis)
    early = [x for x in region.stores if axis in x.axes and along.isdisjoint(region.needed_for(x.args))]
    late = [store for store in region.stores if store not in early]
    first, part = with_stores(region, early), region.fresh_axis("part")
    whole = Space(region.extents | {part: pieces.count})
    partials: dict[Value, tuple[Tensor, Expr]] = {}
    scalars = Scalars()

    def load(state: Dot | Reduce, piece: Expr) -> int:
        """One piece's share of one field of a state, which the first stage is made to store."""
        nonlocal first
        axes = (region.rows, state.columns) if isinstance(state, Dot) else (region.rows,)
        if state not in partials:
            first = _also_storing(first, state, region.outer, axes)
            partials[state] = pieces.stacked(first.outputs[-1], first.stores[-1].address, part)
        position, address = len(region.inputs) + list(partials).index(state), partials[state][1]
        mask = whole.edges((part, *axes) if piece == part else axes)
        return scalars.add(Load(state.dtype, position, expand(address.xreplace({part: piece})), mask))

    def share(dot: Dot, piece: Expr, peak: int | None) -> int:
        """One piece's product, brought from the scale of its own maximum to that of the whole row."""
        product = load(dot, piece)
        if dot.peak is None:
            return product
        own_peak = load(cast(Reduce, region.values[dot.peak]), piece)
        return scalars.apply("mul", product, relative_exp(scalars.apply, own_peak, peak))

    def merged(position: int, renumbered: Value) -> int | None:
        match value := region.values[position]:
            case Dot() if position in along and region.is_nested:
                shares = share(value, part, cast(Dot, renumbered).peak)
                return scalars.add(Reduce(value.dtype, "sum", (shares,), whole.edges([part]), part))
            case Dot() if position in along:  # A tile has no third axis, so the pieces are added one by one.
                pieces_shares = (share(value, Integer(piece), None) for piece in range(pieces.count))
                return functools.reduce(functools.partial(scalars.apply, "add"), pieces_shares)
            case Reduce() if position in along:
                fields = tuple(load(field, part) for field in _fields(region, value))
                return scalars.add(
                    replace(value, elements=fields, mask=whole.edges([part]), axis=part, merges_states=True)
                )
        return None

    moved = scalars.include(region.values, merged)
    revisits = any(axis in store.axes for store in late)
    second = replace(
        region,
        kind="reduction" if region.kind == "matmul" else region.kind,
        axes=tuple(Axis(*each) for each in whole.extents.items() if revisits or each[0] != axis),
        inputs=(*region.inputs, *(tensor for tensor, _ in partials.values())),
        values=tuple(scalars.values),
        whole_rows=along.isdisjoint(region.dots),
        along_keys=False,
    )
    second = without_dead_values(with_stores(second, [store.renumbered(moved) for store in late]))
    second = split(second, axis, pieces) if revisits else second
    second = _with_columns_as_rows(second) if region.is_nested else second
    return TwoStages(split(first, axis, pieces), second, [store.output for store in early])


def _with_columns_as_rows(region: Region) -> Region:
    """A block takes some columns of one row, so that all their pieces are loaded at once, as one tile."""
    stores = tuple(replace(store, axes=store.axes[1:]) for store in region.stores)
    return replace(region, rows=stores[0].axes[0], stores=stores, whole_rows=True)


def with_first_pass_apart(region: Region, axis: Symbol) -> tuple[Region, Region]:
    """A region that stores the rows' statistics which wait for no other, and the rest, which loads them.

    p = softmax(x); sum(p * log(p))  ->  the maximum and the total of each row;  the sum
    """
    along, first, values = _accumulations_along(region, axis), with_stores(region, ()), list(region.values)
    for position in sorted(along):
        if along.isdisjoint(region.needed_for(values[position].args)):
            first = _also_storing(first, values[position], region.outer, (region.rows,))
            store, source = first.stores[-1], len(region.inputs) + len(first.outputs) - 1
            values[position] = Load(values[position].dtype, source, store.address, store.mask)
    rest = replace(region, inputs=(*region.inputs, *first.outputs), values=tuple(values))
    return without_dead_values(first), without_dead_values(rest)


def _from_a_start(region: Region, axis: Symbol, length: object, granule: int) -> Region:
    """Two more sizes say at which granule an axis starts, and its length unless that is a plain number."""
    start, count = granule * size_symbol(region.sizes), size_symbol(region.sizes + 1)
    extent = Integer(length) if isinstance(length, int) else count
    return reindexed(replace(region, sizes=region.sizes + 2), {axis: extent}, {axis: axis + start})


def one_run_of_rows(region: Region, length: object) -> Region:
    """A reduction that loads some rows of the only product from one more input, and writes in place."""
    run = _from_a_start(region, region.rows, length, 1)
    [(position, dot)] = run.dots.items()
    space = Space({axis: run.extents[axis] for axis in (dot.rows, dot.columns)})
    tensor = Tensor(dot.dtype, shape := tuple(space.extents.values()), contiguous_strides(shape))
    load = Load(
        dot.dtype, len(run.inputs), space.linearize(space.index, tensor.strides), space.edges(space.extents)
    )
    return replace(
        run,
        kind="reduction",
        inputs=(*run.inputs, tensor),
        outputs=tuple(replace(output, in_place=True) for output in run.outputs),
        values=(*run.values[:position], load, *run.values[position + 1 :]),
        whole_rows=True,
    )


def one_piece(region: Region, axis: Symbol, length: int, granule: int) -> Region:
    """For some indices of an axis, with dense outputs."""
    piece = _from_a_start(region, axis, length, granule)
    dense = with_stores(piece, ())
    for store in piece.stores:
        dense = _also_storing(dense, piece.values[store.value], piece.outer, store.axes)
    return dense


def reindexed(region: Region, extents: Mapping[Symbol, Expr], indices: Mapping[Symbol, Expr]) -> Region:
    """Give some axes other extents, and say what their old indices now are. An edge follows its axis."""
    resized = replace(region, axes=tuple(Axis(*each) for each in (region.extents | dict(extents)).items()))
    space = resized.space
    edges = dict(zip(region.space.edges(extents), space.edges(extents), strict=True))

    def moved(part: Any) -> Any:
        new = map_indices(part, lambda x: space.simplify(x.xreplace(indices)) if x.has(*indices) else x)
        return replace(new, mask=tuple(map(edges.get, part.mask, new.mask))) if hasattr(part, "mask") else new

    return replace(resized, values=tuple(map(moved, region.values)), stores=tuple(map(moved, region.stores)))


def _accumulations_along(region: Region, axis: Symbol) -> set[int]:
    loops = (loop for branch in nest_of(region) for loop in walk(branch.loops) if loop.axis == axis)
    return {position for loop in loops for position in loop.results}


def _also_storing(region: Region, value: Value, outer: Sequence[Symbol], axes: tuple[Symbol, ...]) -> Region:
    """With one more value, in a dense output of its own."""
    space = Space({axis: region.extents[axis] for axis in (*outer, *axes)})
    tensor = Tensor(value.dtype, shape := tuple(space.extents.values()), contiguous_strides(shape))
    address = space.linearize(space.index, tensor.strides)
    values = region.values if value in region.values else (*region.values, value)
    store = Store(len(region.outputs), values.index(value), axes, address, space.edges(axes))
    return replace(region, outputs=(*region.outputs, tensor), values=values, stores=(*region.stores, store))


def _fields(region: Region, reduce: Reduce) -> list[Reduce]:
    count = len(COMBINERS[reduce.combiner].identity(reduce.dtype))
    elements = reduce.elements if len(reduce.elements) == count else reduce.elements[:1] * count
    return [replace(reduce, field=i, dtype=region.values[x].dtype) for i, x in enumerate(elements)]


def can_split_product(region: Region) -> bool:
    """Unbatched products of a static number of rows, all along one axis, where nothing waits for another."""
    axes = {dot.axis for dot in region.dots.values()}
    if len(axes) != 1 or region.outer or region.thin_dots or region.groups:
        return False
    return bool(region.extents[region.rows].is_Integer) and takes_one_pass(region, *axes)


def takes_one_pass(region: Region, axis: Symbol) -> bool:
    """Whether none of the accumulations along an axis waits for another."""
    along = _accumulations_along(region, axis)
    return along.isdisjoint(region.needed_for(step_roots(region, along, ())))
