"""Describe a region to the planner, in plain numbers."""

import functools
import math
from typing import cast

from sympy import Symbol

from inductor_ext.regions.notation import evaluate
from inductor_ext.regions.passes_over_rows import Passes
from inductor_ext.regions.region import BATCH, COLUMN, ROW, Dot, K, Load, M, N, Region, Store
from inductor_ext.regions.rewrites import in_fewest_passes
from schedules.copy import Copy
from schedules.matmul import Epilogue, Matmul
from schedules.reduction import Reduction
from schedules.units import ITEM_BYTES, VECTOR_BYTES, next_power_of_two


def extents(region: Region, sizes: tuple[int, ...], rounded: bool) -> dict[Symbol, int]:
    """If `rounded`, a dynamic extent counts as the next power of two, so that few schedules serve all."""
    found = {}
    for axis in region.axes:
        extent = max(evaluate(axis.extent, region.bind(sizes)), 1)
        found[axis.symbol] = next_power_of_two(extent) if rounded and not axis.extent.is_Integer else extent
    return found


@functools.lru_cache(maxsize=4096)
def vector_width(
    region: Region, access: Load | Store, axes: tuple[Symbol, ...], masked_k: bool = True
) -> int:
    """The most elements that one thread can move at once, along any of these axes."""
    tensor = region.tensor_of(access)
    most = VECTOR_BYTES // ITEM_BYTES[tensor.dtype] if tensor.aligned else 1
    mask = tuple(condition for condition in access.mask if masked_k or condition.index != K)
    return max(region.space.vector_width(access.address, mask, axis, most) for axis in axes)


@functools.lru_cache(maxsize=4096)
def describe_matmul(region: Region, sizes: tuple[int, ...], rounded: bool = False) -> Matmul:
    extent = extents(region, sizes, rounded)
    [dot] = (value for value in region.values if isinstance(value, Dot))
    a, b = (region.values[arg] for arg in dot.args)
    assert isinstance(a, Load) and isinstance(b, Load)
    origin = region.bind(sizes) | dict.fromkeys(region.space.extents, 0)

    def strides(load: Load, outer: Symbol) -> tuple[int, int]:
        """Those of a dense operand that lies the same way."""
        steps = [
            evaluate(load.address, origin | {axis: 1}) - evaluate(load.address, origin) for axis in (outer, K)
        ]
        return (1, max(extent[outer], 2)) if steps[0] == 1 != steps[1] else (max(extent[K], 2), 1)

    operands = (a, (M, K)), (b, (K, N))
    widths = [vector_width(region, load, axes, masked_k=False) for load, axes in operands]
    return Matmul(
        extent[M],
        extent[N],
        extent[K],
        a.dtype,
        b.dtype,
        strides(a, M),
        strides(b, N)[::-1],
        extent[BATCH],
        dot.tf32,
        _describe_epilogue(region, extent),
        vector_bytes=(widths[0] * ITEM_BYTES[a.dtype], widths[1] * ITEM_BYTES[b.dtype]),
        ragged_k=widths != [vector_width(region, load, axes) for load, axes in operands],
    )


def _describe_epilogue(region: Region, extent: dict[Symbol, int]) -> Epilogue:
    needed = region.needed_for((store.value for store in region.stores), through_accumulations=False)
    values = [region.values[position] for position in needed]
    spanned = {axis for axis in (M, N) if extent[axis] > 1}
    loads = [value for value in values if isinstance(value, Load) and spanned <= value.address.free_symbols]
    tiles: list[Load | Store] = [*loads, *region.stores]
    item_bytes = [ITEM_BYTES[region.tensor_of(access).dtype] for access in tiles]
    return Epilogue(
        read_bytes=sum(item_bytes[: len(loads)]),
        write_bytes=sum(item_bytes[len(loads) :]),
        widest_bytes=max(item_bytes),
        vector_elements=min(vector_width(region, access, (M, N)) for access in tiles),
    )


def describe_copy(region: Region, sizes: tuple[int, ...], rounded: bool = False) -> Copy:
    extent = extents(region, sizes, rounded)
    return Copy(
        extent[ROW], extent[COLUMN], 2 * math.prod(extent.values()) * ITEM_BYTES[region.outputs[0].dtype]
    )


@functools.lru_cache(maxsize=4096)
def describe_reduction(region: Region, sizes: tuple[int, ...], rounded: bool = False) -> Reduction:
    extent, passes = extents(region, sizes, rounded), Passes(region)
    loads = [cast(Load, region.values[position]) for position in passes.streamed_loads]

    def item_bytes(access: Load | Store) -> int:
        return ITEM_BYTES[region.tensor_of(access).dtype]

    tiles: list[Load | Store] = [*loads, *passes.whole_stores]

    def contiguous_bytes(axis: Symbol) -> int:
        origin = region.bind(sizes) | dict.fromkeys(region.space.extents, 0)
        steps = (
            evaluate(tile.address, origin | {axis: 1}) - evaluate(tile.address, origin) for tile in tiles
        )
        return sum(item_bytes(tile) for tile, step in zip(tiles, steps, strict=True) if abs(step) == 1)

    across_rows = contiguous_bytes(ROW) > contiguous_bytes(COLUMN)
    return Reduction(
        rows=extent[ROW],
        columns=extent[COLUMN],
        read_bytes=sum(map(item_bytes, loads)),
        write_bytes=sum(map(item_bytes, passes.whole_stores)),
        item_bytes=min(map(item_bytes, tiles), default=4),
        vector=max(
            (vector_width(region, tile, (ROW if across_rows else COLUMN,)) for tile in tiles), default=1
        ),
        across_rows=across_rows,
        held=passes.held(),
        passes=Passes(in_fewest_passes(region)).count,
        column_sums=len(passes.reductions(axis=ROW)),
        splits=extent[BATCH],
    )
