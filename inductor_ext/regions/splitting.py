"""Cut a reduction region's rows or columns into pieces, which become separate blocks.

Pieces never meet through atomics. Each stores its partial state, and a later launch merges those in a
fixed order, so that the same call gives the same bits.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from sympy import Expr, Integer, Symbol

from inductor_ext.regions.combiners import COMBINERS
from inductor_ext.regions.index import ONE, Mask, Within, ceiling, contiguous_strides, expand
from inductor_ext.regions.passes_over_rows import Passes
from inductor_ext.regions.region import (
    BATCH,
    COLUMN,
    PART,
    ROW,
    Axis,
    Load,
    Reduce,
    Region,
    Store,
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


def _renumbered(stores: Sequence[Store]) -> list[Store]:
    return [replace(store, output=position) for position, store in enumerate(stores)]
