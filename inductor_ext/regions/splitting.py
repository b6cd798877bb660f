"""Cut a reduction's rows or columns, or a matmul's K, into pieces, which become separate blocks.

Pieces never meet through atomics. Each stores its partial state, and a later launch merges those in a
fixed order, so that the same call gives the same bits.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from sympy import Expr, Integer, Symbol

from inductor_ext.regions.combiners import COMBINERS
from inductor_ext.regions.index import ONE, Mask, Space, Within, ceiling, contiguous_strides, expand
from inductor_ext.regions.passes_over_rows import Passes
from inductor_ext.regions.region import (
    BATCH,
    COLUMN,
    PART,
    ROW,
    Axis,
    Dot,
    Inside,
    K,
    Load,
    M,
    N,
    Reduce,
    Region,
    Store,
    Subscript,
    Swap,
    Tensor,
    map_expressions,
)


def piece_length(extent: Expr, splits: int, granule: int) -> tuple[Expr, int]:
    """A length in whole granules that covers an extent in at most `splits` pieces, and how many it takes."""
    length = granule * ceiling(extent, splits * granule)
    return length, int(ceiling(extent, int(length))) if extent.is_Integer else splits


def cut(region: Region, axis: Symbol, length: Expr, pieces: int) -> Region:
    """Make `axis` run over one piece, and `BATCH` over the pieces."""
    whole = expand(BATCH * length + axis)

    def moved(access: Any) -> Any:
        access = map_expressions(access, lambda expr: expand(expr.xreplace({axis: whole})))
        if isinstance(access, Reduce) and access.axis == whole:
            access = replace(access, axis=axis)
        if isinstance(access, Dot):
            access = replace(access, depth=axis)
        mask: Mask = getattr(access, "mask", ())
        return (
            replace(access, mask=(*mask, Within(axis, length)))
            if any(c.index == whole for c in mask)
            else access
        )

    extents = {axis: length, BATCH: Integer(pieces)}
    return replace(
        region,
        axes=tuple(Axis(each.symbol, extents.get(each.symbol, each.extent)) for each in region.axes),
        values=tuple(map(moved, region.values)),
        stores=tuple(map(moved, region.stores)),
    )


@dataclass(frozen=True)
class TwoStages:
    first: Region
    """Its outputs are the original ones at `early`, and then the partial states."""
    second: Region
    """Its inputs are the original ones and then the partial states. Its outputs are the remaining ones."""
    early: list[int]


def in_two_stages(region: Region, length: Expr, pieces: int, across_rows: bool) -> TwoStages:
    """For a region whose reductions are all of one level.

    softmax(x)  ->  (peaks, totals) of each piece;  merge them all, and normalise this piece
    """
    region = cut(region, COLUMN, length, pieces)
    passes, rows = Passes(region), region.space.extents[ROW]
    shape = (Integer(pieces), rows)
    strides = contiguous_strides(shape) if across_rows else (ONE, shape[0])
    row = ROW if rows != 1 else 0

    early = passes.stores_in_pass(0)
    values, stores = list(region.values), _renumbered(early)
    partials: dict[object, list[int]] = {}
    tensors: list[Tensor] = []
    for reduce, _ in passes.reductions():
        for field in range(len(COMBINERS[reduce.combiner].identity(reduce.dtype))):
            dtype = region.values[reduce.args[min(field, len(reduce.args) - 1)]].dtype
            values.append(replace(reduce, field=field, dtype=dtype))
            address = expand(BATCH * strides[0] + row * strides[1])
            stores.append(Store(len(stores), len(values) - 1, address, (Within(ROW, rows),)))
            partials.setdefault((reduce.combiner, reduce.args), []).append(len(tensors))
            tensors.append(Tensor(dtype, shape, strides))
    outputs = (*(region.outputs[store.output] for store in early), *tensors)
    first = replace(region, outputs=outputs, values=tuple(values), stores=tuple(stores))

    # With nothing left to write along the columns, the pieces are the second stage's columns.
    revisits = bool(passes.stores_in_pass(1))
    part, values = PART if revisits else COLUMN, []
    mask = (Within(part, shape[0]),)
    for position, tensor in enumerate(tensors):
        address = expand(part * strides[0] + row * strides[1])
        values.append(Load(tensor.dtype, len(region.inputs) + position, address, (*mask, Within(ROW, rows))))
    for old in region.values:
        value: Any = old
        if isinstance(value, Reduce):
            values.append(
                replace(value, args=tuple(partials[value.combiner, value.args]), mask=mask, axis=part)
            )
        else:
            values.append(replace(value, args=tuple(arg + len(tensors) for arg in value.args)))
    once = (Within(BATCH, ONE),) if revisits else ()
    late = [
        replace(
            store, value=store.value + len(tensors), mask=store.mask + once * (store in passes.row_stores)
        )
        for store in region.stores
        if store not in early
    ]
    axes = (
        (*region.axes, Axis(PART, shape[0]))
        if revisits
        else (Axis(BATCH, ONE), Axis(ROW, rows), Axis(COLUMN, shape[0]))
    )
    second = replace(
        region,
        axes=axes,
        inputs=(*region.inputs, *tensors),
        outputs=tuple(region.outputs[store.output] for store in late),
        values=tuple(values),
        stores=tuple(_renumbered(late)),
    )
    return TwoStages(first, second, [store.output for store in early])


def can_split_k(region: Region) -> bool:
    """One unbatched product of a static number of rows, with an elementwise epilogue."""
    extents = region.space.extents
    within_tiles = any(isinstance(value, Reduce | Swap | Subscript) for value in region.values)
    return len(region.dots) == 1 and not within_tiles and extents[BATCH] == 1 and extents[M].is_Integer


def split_k(region: Region, length: Expr, pieces: int) -> tuple[Region, Region]:
    """The partial products, and a reduction that adds them up and runs the epilogue.

    The reduction has a row for each element of the product, and the partial products as its last input.
    """
    [(position, dot)], space = region.dots.items(), region.space
    m, n = space.extents[M], space.extents[N]
    elements = expand(m * n)
    partials = Tensor(dot.dtype, (Integer(pieces), m, n), (elements, n, ONE))
    store = Store(0, position, expand(BATCH * elements + M * n + N), space.edges((M, N)))
    first = replace(cut(region, K, length, pieces), outputs=(partials,), stores=(store,))

    flat = Space(space.extents | {ROW: elements, COLUMN: Integer(pieces)})
    at = dict(zip((M, N), flat.divmod(ROW, n), strict=True))
    edges = {Within(axis, space.extents[axis]) for axis in (M, N)}

    def flattened(part: Any) -> Any:
        mask: Mask = getattr(part, "mask", ())
        if mask and not isinstance(part, Inside):
            part = replace(part, mask=(*(each for each in mask if each not in edges), Within(ROW, elements)))
        return map_expressions(
            part, lambda expr: flat.simplify(expr.xreplace(at)) if expr.has(M, N) else expr
        )

    piece = Load(dot.dtype, len(region.inputs), expand(COLUMN * elements + ROW), flat.edges((ROW, COLUMN)))
    values = [flattened(replace(x, args=tuple(arg + 1 for arg in x.args))) for x in region.values]  # type: ignore[arg-type]
    values[position] = Reduce(dot.dtype, "sum", (0,), flat.edges([COLUMN]))
    second = replace(
        region,
        kind="reduction",
        axes=(Axis(BATCH, ONE), Axis(ROW, elements), Axis(COLUMN, Integer(pieces))),
        inputs=(*region.inputs, partials),
        values=(piece, *values),
        stores=tuple(flattened(replace(store, value=store.value + 1)) for store in region.stores),
    )
    return first, second


def _renumbered(stores: Sequence[Store]) -> list[Store]:
    return [replace(store, output=position) for position, store in enumerate(stores)]
