"""Cut an axis into pieces, which become separate blocks: a matmul's K, a long row, or many rows.

Pieces never meet through atomics. Each stores its partial state, and a later launch merges those in a
fixed order, so that the same call gives the same bits.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from sympy import Expr, Integer, Symbol

from inductor_ext.region.combiners import COMBINERS
from inductor_ext.region.index import ONE, Space, Within, ceiling, contiguous_strides, expand, product
from inductor_ext.region.region import Axis, Region, Tensor, without_dead_values
from inductor_ext.region.scalars import Scalars
from inductor_ext.region.values import (
    Dot,
    Load,
    Reduce,
    Store,
    Subscript,
    Swap,
    Value,
    is_accumulation,
    map_indices,
)


@dataclass(frozen=True)
class Pieces:
    length: Expr
    count: int
    innermost: bool = False
    """Where an output has a result of each piece, those of one element lie next to each other."""

    @staticmethod
    def covering(extent: Expr, most: int, granule: int, innermost: bool = False) -> "Pieces":
        """Their length is in whole granules."""
        length = granule * ceiling(extent, most * granule)
        return Pieces(length, int(ceiling(extent, int(length))) if extent.is_Integer else most, innermost)

    def stacked(self, tensor: Tensor, address: Expr, piece: Symbol) -> tuple[Tensor, Expr]:
        """A dense tensor with a leading dimension for the pieces, and an address within it."""
        step, scale = (ONE, self.count) if self.innermost else (product(tensor.shape), 1)
        strides = step, *(expand(stride * scale) for stride in tensor.strides)
        stacked = replace(tensor, shape=(Integer(self.count), *tensor.shape), strides=strides)
        return stacked, expand(address * scale + piece * step)


def split(region: Region, axis: Symbol, pieces: Pieces) -> Region:
    """Make `axis` run over one piece, and a fresh axis over the pieces.

    An output that is accumulated along the axis then holds the partial result of each piece.
    """
    piece = region.fresh_axis("piece")
    whole = expand(piece * pieces.length + axis)

    def moved(part: Any) -> Any:
        part = map_indices(part, lambda expr: expand(expr.xreplace({axis: whole})))
        if any(each.index == whole for each in getattr(part, "mask", ())):
            return replace(part, mask=(*part.mask, Within(axis, pieces.length)))
        return part

    axes = (Axis(axis, pieces.length) if each.symbol == axis else each for each in region.axes)
    region = replace(
        region, axes=(Axis(piece, Integer(pieces.count)), *axes), values=tuple(map(moved, region.values))
    )
    outputs, stores = list(region.outputs), []
    for store in map(moved, region.stores):
        if axis not in store.axes and piece in region.spans[store.value]:
            outputs[store.output], address = pieces.stacked(region.tensor_of(store), store.address, piece)
            store = replace(store, address=address)
        elif axis not in store.axes:  # Every piece computes it, and the first stores it.
            store = replace(store, mask=(*store.mask, Within(piece, ONE)))
        stores.append(store)
    return replace(region, outputs=tuple(outputs), stores=tuple(stores))


@dataclass(frozen=True)
class TwoStages:
    first: Region
    """Its outputs are the original ones at `early`, and then the partial states."""
    second: Region
    """Its inputs are the original ones and then the partial states. Its outputs are the remaining ones."""
    early: list[int]


def in_two_stages(region: Region, axis: Symbol, pieces: Pieces) -> TwoStages:
    """For a region whose accumulations all run along one axis, none waiting for another.

    softmax(x)  ->  (peaks, totals) of each piece;  merge them all, and normalise this piece
    a @ b + c   ->  the product of each piece;      add them up, and add c
    """
    accumulations = {i for i, value in enumerate(region.values) if is_accumulation(value)}
    early = [
        x for x in region.stores if axis in x.axes and accumulations.isdisjoint(region.needed_for(x.args))
    ]
    late = [store for store in region.stores if store not in early]
    first, part = _with_stores(region, early), region.fresh_axis("part")
    whole = Space(region.extents | {part: Integer(pieces.count)})

    partials: list[Tensor] = []
    scalars, loaded = Scalars(), dict[Value, int]()

    def partial(state: Dot | Reduce) -> int:
        """Let the first stage store one field of a state, and the second load it."""
        nonlocal first
        if state not in loaded:
            axes = (region.rows, state.columns) if isinstance(state, Dot) else (region.rows,)
            space = Space({each: region.extents[each] for each in (*region.outer, *axes)})
            tensor = Tensor(state.dtype, shape := tuple(space.extents.values()), contiguous_strides(shape))
            address = space.linearize(space.index, tensor.strides)
            store = Store(len(first.outputs), len(first.values), axes, address, space.edges(axes))
            first = replace(
                first,
                outputs=(*first.outputs, tensor),
                values=(*first.values, state),
                stores=(*first.stores, store),
            )
            tensor, address = pieces.stacked(tensor, address, part)
            loaded[state] = scalars.add(
                Load(state.dtype, len(region.inputs) + len(partials), address, whole.edges((part, *axes)))
            )
            partials.append(tensor)
        return loaded[state]

    def merged(position: int, _: Value) -> int | None:
        match value := region.values[position]:
            case Dot():
                combiner, field, fields = "sum", 0, [partial(value)]
            case Reduce():
                combiner, field, fields = (
                    value.combiner,
                    value.field,
                    list(map(partial, _fields(region, value))),
                )
            case _:
                return None
        return scalars.add(
            Reduce(value.dtype, combiner, tuple(fields), whole.edges([part]), part, field, merges_states=True)
        )

    moved = scalars.include(region.values, merged)
    revisits = any(axis in store.axes for store in late)
    axes = tuple(Axis(*each) for each in whole.extents.items() if revisits or each[0] != axis)
    second = replace(
        region, kind="reduction", axes=axes, inputs=(*region.inputs, *partials), values=tuple(scalars.values)
    )
    second = without_dead_values(_with_stores(second, [store.renumbered(moved) for store in late]))
    second = split(second, axis, pieces) if revisits else _flattened(second, late[0].axes)
    return TwoStages(split(first, axis, pieces), second, [store.output for store in early])


def _fields(region: Region, reduce: Reduce) -> list[Reduce]:
    count = len(COMBINERS[reduce.combiner].identity(reduce.dtype))
    elements = reduce.elements * (count // len(reduce.elements))
    return [replace(reduce, field=i, dtype=region.values[x].dtype) for i, x in enumerate(elements)]


def _with_stores(region: Region, stores: Sequence[Store]) -> Region:
    kept = list(dict.fromkeys(store.output for store in stores))
    renumbered = tuple(replace(store, output=kept.index(store.output)) for store in stores)
    return replace(region, outputs=tuple(region.outputs[old] for old in kept), stores=renumbered)


def _flattened(region: Region, axes: tuple[Symbol, ...]) -> Region:
    """Make each element of a product a row, which the merge of its pieces runs along."""
    if len(axes) == 1:
        return region
    rows, (height, width) = region.fresh_axis("row"), (region.extents[axis] for axis in axes)
    flat = Space(
        {rows: expand(height * width)} | {x: extent for x, extent in region.extents.items() if x not in axes}
    )
    at, edges = dict(zip(axes, flat.divmod(rows, width), strict=True)), set(region.space.edges(axes))

    def flattened(part: Any) -> Any:
        if isinstance(part, Load | Store) and part.mask:
            part = replace(
                part, mask=(*(each for each in part.mask if each not in edges), *flat.edges([rows]))
            )
        return map_indices(part, lambda expr: flat.simplify(expr.xreplace(at)) if expr.has(*axes) else expr)

    return replace(
        region,
        axes=tuple(Axis(*each) for each in flat.extents.items()),
        rows=rows,
        values=tuple(map(flattened, region.values)),
        stores=tuple(flattened(replace(store, axes=(rows,))) for store in region.stores),
    )


def can_split_product(region: Region) -> bool:
    """One unbatched product of a static number of rows, with an elementwise epilogue."""
    within_tiles = any(isinstance(value, Reduce | Swap | Subscript) for value in region.values)
    is_static = region.extents[region.rows].is_Integer
    return len(region.dots) == 1 and not within_tiles and not region.outer and is_static
