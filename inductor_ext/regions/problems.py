"""Describe a region to the planner, in plain numbers."""

import collections
import functools
import math
from collections.abc import Iterable
from typing import cast

from sympy import Symbol

from inductor_ext.regions.index import Remainder
from inductor_ext.regions.loops import loops_of
from inductor_ext.regions.notation import evaluate
from inductor_ext.regions.passes_over_rows import Passes
from inductor_ext.regions.region import (
    BATCH,
    COLUMN,
    ROW,
    Apply,
    Load,
    M,
    Reduce,
    Region,
    Store,
    Tensor,
    widest_group,
)
from inductor_ext.regions.rewrites import in_fewest_passes
from schedules.copy import Copy
from schedules.invariant import NOMINAL_ROWS
from schedules.matmul import Epilogue, Matmul, Prologue
from schedules.reduction import Reduction
from schedules.units import ITEM_BYTES, VECTOR_BYTES, next_power_of_two


def extents(region: Region, sizes: tuple[int, ...], rounded: bool) -> dict[Symbol, int]:
    """If `rounded`, a dynamic extent counts as the next power of two, so that few schedules serve all.

    An invariant region then counts as having the same rows, however many it has.
    """
    found = {}
    for axis in region.axes:
        extent = max(evaluate(axis.extent, region.bind(sizes)), 1)
        found[axis.symbol] = next_power_of_two(extent) if rounded and not axis.extent.is_Integer else extent
    return found | ({BATCH: 1, region.rows: NOMINAL_ROWS} if rounded and region.invariant else {})


@functools.lru_cache(maxsize=4096)
def vector_width(
    region: Region, access: Load | Store, axes: tuple[Symbol, ...], unmasked: Symbol | None = None
) -> int:
    """The most elements that one thread can move at once, along any of these axes."""
    tensor = region.tensor_of(access)
    most = VECTOR_BYTES // ITEM_BYTES[tensor.dtype] if tensor.aligned else 1
    mask = tuple(condition for condition in access.mask if condition.index != unmasked)
    return max(region.space.vector_width(access.address, mask, axis, most) for axis in axes)


@functools.lru_cache(maxsize=4096)
def describe_matmul(region: Region, sizes: tuple[int, ...], rounded: bool = False) -> Matmul:
    """Several accumulators, and matmuls side by side, count as one wider product."""
    extent, dots = extents(region, sizes, rounded), list(region.dots.values())
    origin = region.bind(sizes) | dict.fromkeys(region.space.extents, 0)
    # For A and for B: what each product streams from memory, its axes, and the axis that it sums along.
    a, b = (
        [(_streamed_load(region, dot.args[side]), dot.column if side else M, dot.depth) for dot in dots]
        for side in (0, 1)
    )

    def strides(load: Load, outer: Symbol, depth: Symbol) -> tuple[int, int]:
        """Those of a dense operand that lies the same way."""
        start = evaluate(load.address, origin)
        steps = [evaluate(load.address, origin | {axis: 1}) - start for axis in (outer, depth)]
        return (1, max(extent[outer], 2)) if steps[0] == 1 != steps[1] else (max(extent[depth], 2), 1)

    def load_bytes(side: list[tuple[Load, Symbol, Symbol]], peeled: bool) -> int:
        return min(
            ITEM_BYTES[load.dtype] * vector_width(region, load, (outer, depth), depth if peeled else None)
            for load, outer, depth in side
        )

    live = {column: sum(len(x.args) == 2 for x in dots if x.column == column) for column in region.columns}
    accumulators = next_power_of_two(max(live.values()))
    n = accumulators * sum(extent[column] for column in live)
    vector_bytes = load_bytes(a, peeled=True), load_bytes(b, peeled=True)
    return Matmul(
        extent[M],
        n,
        max(sum(extent[x.depth] for x in dots if x.column == column) // live[column] for column in live),
        a[0][0].dtype,
        b[0][0].dtype,
        strides(*a[0]),
        strides(*b[0])[::-1],
        extent[BATCH],
        dots[0].tf32,
        _describe_epilogue(region, extent, extent[BATCH] * extent[M] * n),
        vector_bytes,
        ragged_k=vector_bytes != (load_bytes(a, peeled=False), load_bytes(b, peeled=False)),
        multiplied=region.values[dots[0].args[0]].dtype,
        prologue=_describe_prologue(region, extent),
        accumulators=accumulators,
        group_n=widest_group(region.values),
        awaited=any(_passes_through_registers(region, dot.args[0]) for dot in dots),
    )


def _passes_through_registers(region: Region, operand: int) -> bool:
    """Whether an operand is computed, or feeds a statistic beside its product."""
    summed = (value.args[0] for value in region.values if isinstance(value, Reduce))
    return not isinstance(region.values[operand], Load) or operand in region.needed_for(summed, False)


def _loads(region: Region, roots: Iterable[int]) -> list[Load]:
    values = (region.values[i] for i in region.needed_for(roots, through_accumulations=False))
    return [value for value in values if isinstance(value, Load)]


def _streamed_load(region: Region, operand: int) -> Load:
    """Among what an operand is computed from, the load that moves with the most axes."""
    return max(_loads(region, [operand]), key=lambda load: len(region.space.axes_of(load.address)))


def _describe_prologue(region: Region, extent: dict[Symbol, int]) -> Prologue:
    loops = loops_of(region, region.columns[0])
    dot = next(iter(loops[-1].dots.values()))

    def operations(roots: Iterable[int], depth: Symbol) -> int:
        """Those that are done for each element, and not once for a row."""
        varying: set[int] = set()
        for position in region.needed_for(roots, through_accumulations=False):
            value = region.values[position]
            moves = isinstance(value, Load) and value.address.has(depth)
            if moves or (not isinstance(value, Reduce) and not varying.isdisjoint(value.args)):
                varying.add(position)
        return sum(isinstance(region.values[position], Apply) for position in varying)

    running = [each.args[0] for loop in loops if loop.dots for each in loop.statistics.values()]
    passes = [
        extent[loop.axis]
        * sum(ITEM_BYTES[x.dtype] for x in _loads(region, (s.args[0] for s in loop.statistics.values())))
        for loop in loops
        if not loop.dots
    ]
    counts = (
        operations([dot.args[0], *running], dot.depth) + len(running),
        operations([dot.args[1]], dot.depth),
    )
    return Prologue(counts, len(running), tuple(passes))


def _describe_epilogue(region: Region, extent: dict[Symbol, int], elements: int) -> Epilogue:
    """A tensor that is smaller than the product, such as a table of angles, counts at its own size."""
    tiles: list[tuple[Load | Store, Symbol]] = []
    for column in region.columns:
        stores, spanned = region.stores_along(column), {axis for axis in (M, column) if extent[axis] > 1}
        loads = (
            x for x in _loads(region, (store.value for store in stores)) if spanned <= x.address.free_symbols
        )
        accesses: list[Load | Store] = [*loads, *stores]
        tiles += ((access, column) for access in accesses)

    def moved_bytes(kind: type) -> float:
        touched: collections.Counter[tuple[int, Tensor]] = collections.Counter()
        for access, column in tiles:
            if isinstance(access, kind):
                position = access.input if isinstance(access, Load) else access.output
                touched[position, region.tensor_of(access)] += extent[BATCH] * extent[M] * extent[column]
        most = {x: math.inf if region.invariant else _elements(x) for _, x in touched}
        return sum(ITEM_BYTES[x.dtype] * min(count, most[x]) for (_, x), count in touched.items())

    # What only one lane in a group stores, such as a partial sum, is too little for its width to matter.
    dense = [
        x for x in tiles if not any(isinstance(c.index, Remainder) and c.extent == 1 for c in x[0].mask)
    ] or tiles
    return Epilogue(
        read_bytes=moved_bytes(Load) / elements,
        write_bytes=moved_bytes(Store) / elements,
        widest_bytes=max(ITEM_BYTES[region.tensor_of(access).dtype] for access, _ in tiles),
        vector_elements=min(vector_width(region, access, (M, column)) for access, column in dense),
    )


def _elements(tensor: Tensor) -> float:
    """Unlimited if the size is dynamic, so that all sizes up to a power of two are described alike."""
    static = all(extent.is_Integer for extent in tensor.shape)
    return math.prod(map(int, tensor.shape)) if static else math.inf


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
