"""Describe a region to the planner, in plain numbers."""

import collections
import functools
import math
from collections.abc import Iterable
from dataclasses import replace

import numpy as np
from sympy import Symbol, sympify

from inductor_ext.region.combiners import COMBINERS
from inductor_ext.region.dtypes import FLOAT8S
from inductor_ext.region.index import Remainder
from inductor_ext.region.notation import evaluate
from inductor_ext.region.ops import OPS
from inductor_ext.region.region import Region, Tensor, roots_of
from inductor_ext.region.values import Apply, Cast, Dot, Inside, Load, Reduce, Store, Subscript, group_width
from inductor_ext.transforms.nest import Branch, Loop, nest_of, step_roots, walk
from inductor_ext.transforms.online import in_fewest_passes
from inductor_ext.transforms.packed.planes import Code, Paired, parts_of, planes_of, terms_in_pairs
from inductor_ext.transforms.packed.repeats import Stream, loads_for, streamed
from inductor_ext.transforms.rows import rows_of
from schedules.copy import Copy
from schedules.invariant import NOMINAL_ROWS
from schedules.matmul import SMALLEST_SIDE, Epilogue, Matmul, Pairs, Prologue, in_groups
from schedules.nested import Nested
from schedules.reduction import SHORTEST_PEELED_ROW, Reduction
from schedules.units import VECTOR_BYTES, ceil_div, next_power_of_two

_LIBRARY_OPERATIONS = 20
"""What a call of libdevice, such as `tanh`, counts as."""
_EXP_OPERATIONS, _RELAYOUT_OPERATIONS = 8, 4
_LOOKUP_OPERATIONS, _SPLIT_OPERATIONS = 6, 5
"""A load takes four turns, after two for its address. A split is two masks and three sums."""
_CODE_INSTRUCTIONS = 3
"""For a pair of codes: a shift, a mask and a subtraction."""
_TENSOR_CORE_LEAD = 8
"""How many times as fast as scalar arithmetic they are, at the least."""
_SAMPLED_ROWS = 33


def extents(region: Region, sizes: tuple[int, ...], rounded: bool) -> dict[Symbol, int]:
    """If `rounded`, a dynamic extent counts as the next power of two, so that few schedules serve all.

    An invariant region then counts as having the same rows, however many it has.
    """
    found = {}
    for axis in region.axes:
        extent = max(evaluate(axis.extent, region.bind(sizes)), 1)
        found[axis.symbol] = next_power_of_two(extent) if rounded and not axis.extent.is_Integer else extent
    nominal = dict.fromkeys(region.outer, 1) | {region.rows: NOMINAL_ROWS}
    return found | nominal if rounded and region.invariant else found


def _batch(region: Region, extent: dict[Symbol, int]) -> int:
    return math.prod(extent[axis] for axis in region.outer)


def _stride(region: Region, sizes: tuple[int, ...], access: Load | Store, axis: Symbol) -> int:
    origin = region.bind(sizes) | dict.fromkeys(region.space.extents, 0)
    return evaluate(access.address, origin | {axis: 1}) - evaluate(access.address, origin)


@functools.lru_cache(maxsize=4096)
def vector_width(
    region: Region, access: Load | Store, axes: tuple[Symbol, ...], unmasked: Symbol | None = None
) -> int:
    """The most elements that one thread can move at once, along any of these axes."""
    tensor = region.tensor_of(access)
    most = tensor.dtype.vector if tensor.aligned else 1
    mask = tuple(condition for condition in access.mask if condition.index != unmasked)
    return max(region.space.vector_width(access.address, mask, axis, most) for axis in axes)


@functools.lru_cache(maxsize=4096)
def describe_matmul(region: Region, sizes: tuple[int, ...], rounded: bool = False) -> Matmul:
    """The work of a nest with products. Several accumulators, and branches, count as one wider product."""
    extent, nest = extents(region, sizes, rounded), nest_of(region)
    products = [_outermost_dots(branch.loops) for branch in nest]
    dots = [dot for each in products for dot in each]
    a = [streamed(region, dot.left, dot.rows, dot.axis) for dot in dots]
    b = [streamed(region, dot.right, dot.columns, dot.axis) for dot in dots]

    def strides(stream: Stream) -> tuple[int, int]:
        """Those of a dense operand that lies the same way."""
        load, outer, depth, *_ = stream
        is_transposed = _stride(region, sizes, load, outer) == 1 != _stride(region, sizes, load, depth)
        return (1, max(extent[outer], 2)) if is_transposed else (max(extent[depth], 2), 1)

    def load_bytes(side: list[Stream], peeled: bool) -> int:
        return min(
            load.dtype.bytes(vector_width(region, load, (outer, depth), depth if peeled else None))
            for load, outer, depth, *_ in side
        )

    live = [sum(dot.addend is None for dot in each) for each in products]
    accumulators = next_power_of_two(max(live))
    m, n = extent[region.rows], accumulators * sum(extent[each[0].columns] for each in products)
    k = max(
        sum(extent[dot.axis] for dot in each) // count for each, count in zip(products, live, strict=True)
    )
    vector_bytes = load_bytes(a, peeled=True), load_bytes(b, peeled=True)
    batch, rows, multiplied = _batch(region, extent), m, region.values[dots[0].left].dtype
    for group in region.groups.values():
        batch, rows = in_groups(m, extent[group.axis])
    # The two kinds of FP8 go to the tensor cores as they are, even in one product.
    a_dtype, b_dtype = (
        multiplied if {multiplied, x.load.dtype} <= set(FLOAT8S) else x.load.dtype for x in (a[0], b[0])
    )
    return Matmul(
        rows,
        n,
        k,
        a_dtype.name,
        b_dtype.name,
        strides(a[0]),
        strides(b[0])[::-1],
        batch,
        dots[0].tf32,
        _describe_epilogue(region, extent, _batch(region, extent) * m * n),
        vector_bytes,
        ragged_k=vector_bytes != (load_bytes(a, peeled=False), load_bytes(b, peeled=False)),
        multiplied=multiplied.name,
        prologue=_describe_prologue(region, nest[0], extent),
        accumulators=accumulators,
        group_n=max(map(group_width, region.values)),
        reduced_n=_reduced_columns(region),
        awaited=any(dot.split or _passes_through_registers(region, dot.left) for dot in dots),
        packed=(a[0].packed, b[0].packed),
        promoted=any(dot.promoted or dot.split for dot in dots),
        split=dots[0].split,
        pieces=batch if region.is_split else 1,
        in_a_model=True,
    )


def _reduced_columns(region: Region) -> int:
    """How many have to lie in one slice. A group whose statistic is only stored may span several."""
    widest = max(group_width(value) if isinstance(value, Reduce) else 1 for value in region.values)
    only_stored = all(isinstance(region.values[x.value], Reduce) and _is_sparse(x) for x in region.stores)
    is_read = any(group_width(region.values[arg]) > 1 for value in region.values for arg in value.args)
    return min(widest, SMALLEST_SIDE) if only_stored and not is_read else widest


def _lanes_per_access(access: Load | Store) -> int:
    """More than 1 if only one lane in a group makes it, as for a partial sum."""
    groups = (
        each.index.args[1] for each in access.mask if isinstance(each.index, Remainder) and each.extent == 1
    )
    return max((int(group) for group in groups if group.is_Integer), default=1)


def _is_sparse(access: Load | Store) -> bool:
    return _lanes_per_access(access) > 1


def _outermost_dots(loops: Iterable[Loop]) -> list[Dot]:
    return [dot for loop in loops for dot in loop.dots.values() or _outermost_dots(loop.inner)]


def _passes_through_registers(region: Region, operand: int) -> bool:
    """Whether an operand is computed, or feeds a statistic beside its product."""
    summed = (value.elements[0] for value in region.values if isinstance(value, Reduce))
    return not isinstance(region.values[operand], Load) or operand in region.needed_for(summed, False)


@functools.lru_cache(maxsize=256)
def _for_one_lane(region: Region) -> Region:
    """A choice by `k % 8` among a word's codes is known for each register, so only one side is computed."""
    values = list(region.values)
    for position, value in enumerate(values):
        test = values[value.args[0]] if isinstance(value, Apply) and value.op == "where" else None
        if isinstance(test, Inside) and all(
            each.index.has(Remainder) and each.extent == 1 for each in test.mask
        ):
            values[position] = Cast(value.dtype, (value.args[1],))
    return replace(region, values=tuple(values))


def _describe_prologue(region: Region, branch: Branch, extent: dict[Symbol, int]) -> Prologue:
    dot = _outermost_dots(branch.loops)[-1]

    def operations(roots: Iterable[int]) -> int:
        """Those that are done for each element, and not once for a row."""
        needed = _for_one_lane(region).needed_for(roots, through_accumulations=False)
        each = [_for_one_lane(region).values[x] for x in needed if dot.axis in region.spans[x]]
        lookups = sum(isinstance(value, Subscript) for value in each)
        splitting = _SPLIT_OPERATIONS * dot.split
        return sum(isinstance(value, Apply) for value in each) + _LOOKUP_OPERATIONS * lookups + splitting

    def row_bytes(loop: Loop) -> int:
        loads = loads_for(region, step_roots(region, loop.results, ()))
        return sum(load.dtype.bytes(extent[loop.axis]) for load in loads)

    running = [each.reduce.elements[0] for loop in branch.loops if loop.dots for each in loop.statistics]
    return Prologue(
        (operations([dot.left, *running]) + len(running), operations([dot.right])),
        len(running),
        tuple(row_bytes(loop) for loop in branch.loops if not any(each.dots for each in walk([loop]))),
        _describe_pairs(region, dot),
    )


def _describe_pairs(region: Region, dot: Dot) -> Pairs | None:
    """What does not come from a code, such as a group's scale, is converted once for many weights."""
    planes = planes_of(region, dot)
    if not planes or not (terms := terms_in_pairs(region, dot, planes, 0)):
        return None
    parts = [part for term in terms.values() for part in parts_of(term)]
    codes, ops = [x.source for x in parts if isinstance(x, Code)], sum(isinstance(x, Paired) for x in parts)
    one_lane = _for_one_lane(region)
    earlier = [x for x in one_lane.needed_for(codes) if isinstance(one_lane.values[x], Apply)]
    shifts = sum({dot.axis, dot.columns} <= region.spans[x] for x in earlier)
    # A wider term is converted, and the values after it are computed one by one, at the full rate.
    later = {position for position in terms if position != dot.right}
    for position in region.needed_for([dot.right]):
        if not later.isdisjoint(region.values[position].args):
            later.add(position)
    restaging = _RELAYOUT_OPERATIONS // 2 * bool(shifts)  # Such codes go on through shared memory.
    return Pairs(planes, restaging + shifts + _CODE_INSTRUCTIONS * len(codes) + ops + len(later))


def _describe_epilogue(region: Region, extent: dict[Symbol, int], elements: int) -> Epilogue:
    """A tensor that is smaller than the product, such as a table of angles, counts at its own size."""
    tiles: list[tuple[Load | Store, tuple[Symbol, ...]]] = []
    for axes in dict.fromkeys(store.axes for store in region.stores):
        stores, spanned = [x for x in region.stores if x.axes == axes], {x for x in axes if extent[x] > 1}
        loads = (x for x in loads_for(region, roots_of(stores)) if spanned <= x.address.free_symbols)
        accesses: list[Load | Store] = [*loads, *stores]
        tiles += ((access, axes) for access in accesses)

    def moved_bytes(kind: type) -> float:
        touched: collections.Counter[tuple[int, Tensor]] = collections.Counter()
        for access, axes in tiles:
            if isinstance(access, kind):
                position = access.input if isinstance(access, Load) else access.output
                points = math.prod(extent[x] for x in (*region.outer, *axes))
                touched[position, region.tensor_of(access)] += ceil_div(points, _lanes_per_access(access))
        most = {x: math.inf if region.invariant else _elements(x) for _, x in touched}
        return sum(x.dtype.bits / 8 * min(count, most[x]) for (_, x), count in touched.items())

    # A sparse access is too little for its width to matter.
    dense = [each for each in tiles if not _is_sparse(each[0])]
    return Epilogue(
        read_bytes=moved_bytes(Load) / elements,
        write_bytes=moved_bytes(Store) / elements,
        widest_bytes=max(region.tensor_of(access).dtype.bytes() for access, _ in tiles) if dense else 1,
        vector_elements=min((vector_width(region, *each) for each in dense), default=VECTOR_BYTES),
        operations=sum(_thin_operations(region, dot) for dot in region.thin_dots.values())
        + (0 if dense else _reducing_operations(region)),
        thin_products=len(region.thin_dots),
    )


def _thin_operations(region: Region, dot: Dot) -> float:
    """For each element: its multiply-adds, and those that bringing it to the epilogue's layout counts as."""
    depth = max(next_power_of_two(int(region.extents[dot.axis])), SMALLEST_SIDE)
    is_scalar = region.values[dot.left].dtype.bits == 32 and not dot.tf32
    return _RELAYOUT_OPERATIONS + (depth if is_scalar else depth / _TENSOR_CORE_LEAD)


def _reducing_operations(region: Region) -> int:
    """A mask and a merge for each field of a state, and an exponential for a softmax."""
    fields = [value for value in region.values if isinstance(value, Reduce) and value.group]
    return 2 * len(fields) + _EXP_OPERATIONS * any(each.combiner == "online_softmax" for each in fields)


def _elements(tensor: Tensor) -> float:
    """Unlimited if the size is dynamic, so that all sizes up to a power of two are described alike."""
    static = all(extent.is_Integer for extent in tensor.shape)
    return math.prod(map(int, tensor.shape)) if static else math.inf


@functools.lru_cache(maxsize=4096)
def describe_nested(region: Region, sizes: tuple[int, ...], rounded: bool = False) -> Nested:
    extent, [loop] = extents(region, sizes, rounded), nest_of(region)[0].loops
    outer = next(iter(loop.dots.values()), None)
    scores = [dot for dot in region.dots.values() if dot.columns == loop.axis]
    feeders = (dot for dot in region.dots.values() if dot not in scores and dot.axis != loop.axis)
    widest = max(reversed(region.dots.values()), key=lambda dot: region.values[dot.left].dtype.bits)
    statistics = [each.reduce for each in loop.statistics]
    terms = [*(dot.left for dot in loop.dots.values()), *(x for each in statistics for x in each.elements)]
    needed = region.needed_for(terms, through_accumulations=False)
    for_each_score = {loop.axis, *[region.rows] * (extent[region.rows] > 1)}
    between = [region.values[x] for x in needed if for_each_score <= region.spans[x]]
    streams = (streamed(region, dot.right, dot.columns, dot.axis) for dot in (*scores, *loop.dots.values()))
    in_lanes = sum(len(each.elements) for each in statistics if not COMBINERS[each.combiner].summarise)
    return Nested(
        _batch(region, extent),
        extent[region.rows],
        extent[loop.axis],
        max((extent[dot.axis] for dot in scores), default=0),
        extent[outer.columns] if outer else 0,
        region.values[widest.left].dtype.name,
        widest.tf32,
        1 if rounded and sizes else _visited_share(region, sizes, loop),
        sum(_operations(value) for value in between if isinstance(value, Apply)) + in_lanes,
        sum(x.dtype.bytes() for x in between if isinstance(x, Load) and x.address.has(region.rows)),
        min(x.load.dtype.bytes(vector_width(region, x.load, (x.outer, x.depth))) for x in streams),
        has_softmax=any(COMBINERS[each.combiner].summarise for each in statistics),
        inner_products=len(scores),
        feeders=tuple((extent[dot.axis], extent[dot.columns]) for dot in feeders),
        states_in_lanes=in_lanes,
        gate_width=min(extent[dot.axis] for dot in scores) if len(scores) == 2 else None,
    )


def _operations(value: Apply) -> int:
    return _LIBRARY_OPERATIONS if OPS[value.op].calls_library else 1


def _visited_share(region: Region, sizes: tuple[int, ...], loop: Loop) -> float:
    """For the average row. A bound that is loaded is taken to exclude nothing."""
    extent = extents(region, sizes, rounded=False)
    rows = np.linspace(0, extent[region.rows] - 1, _SAMPLED_ROWS).astype(np.int64)
    at = region.bind(sizes) | dict.fromkeys(region.outer, 0) | {region.rows: rows}
    loaded = [value.name for value in region.values if isinstance(value, Subscript)]
    start, stop = 0 * rows, 0 * rows + extent[loop.axis]
    for first, end in zip(loop.starts, loop.ends, strict=True):
        if not (first.has(*loaded) or end.has(*loaded)):
            start, stop = np.maximum(start, evaluate(first, at)), np.minimum(stop, evaluate(end, at))
    return float(np.maximum(stop - start, 0).mean()) / extent[loop.axis]


def describe_tiles(region: Region, sizes: tuple[int, ...], rounded: bool = False) -> Copy:
    extent = extents(region, sizes, rounded)
    columns = sum(extent[branch.columns] for branch in nest_of(region))
    spans = [
        *(span for value, span in zip(region.values, region.spans, strict=True) if isinstance(value, Load))
    ]
    spans += (frozenset((*region.outer, *store.axes)) for store in region.stores)
    moved_bytes = sum(
        region.tensor_of(access).dtype.bytes(math.prod(extent[axis] for axis in span))
        for access, span in zip(region.accesses, spans, strict=True)
    )
    return Copy(extent[region.rows], columns, moved_bytes, max(map(group_width, region.values)))


@functools.lru_cache(maxsize=4096)
def describe_reduction(
    region: Region, sizes: tuple[int, ...], rounded: bool = False, may_peel: bool = True
) -> Reduction:
    extent, rows = extents(region, sizes, rounded), rows_of(region)
    tiles: list[Load | Store] = [*rows.streamed_loads.values(), *rows.whole_stores]

    def item_bytes(access: Load | Store) -> int:
        return region.tensor_of(access).dtype.bytes()

    def repeated_bytes(access: Load | Store) -> float:
        share = _repeated_share(region, access, sizes, rounded) if isinstance(access, Load) else 0
        return item_bytes(access) * share

    def contiguous_bytes(axis: Symbol) -> float:
        along = (tile for tile in tiles if abs(_stride(region, sizes, tile, axis)) == 1)
        return sum(item_bytes(tile) - repeated_bytes(tile) for tile in along)

    across_rows = contiguous_bytes(region.rows) > contiguous_bytes(rows.axis)
    contiguous = region.rows if across_rows else rows.axis
    vector = max((vector_width(region, tile, (contiguous,)) for tile in tiles), default=1)
    whole_vector = max((region.tensor_of(tile).dtype.vector for tile in tiles), default=1)
    is_long = extent[rows.axis] >= SHORTEST_PEELED_ROW and not (region.invariant or rows.column_sums)
    peeled = may_peel and is_long and vector < whole_vector and rows.common_start is not None
    return Reduction(
        rows=extent[region.rows],
        columns=extent[rows.axis],
        read_bytes=sum(map(item_bytes, rows.streamed_loads.values())),
        write_bytes=sum(map(item_bytes, rows.whole_stores)),
        item_bytes=min(map(item_bytes, tiles), default=4),
        vector=whole_vector if peeled else vector,
        across_rows=across_rows,
        held=rows.held(),
        passes=rows_of(in_fewest_passes(region)).reading_passes,
        column_sums=rows.column_sums,
        splits=_batch(region, extent),
        peeled=peeled,
        shared_bytes=sum(map(repeated_bytes, rows.streamed_loads.values())),
    )


def _repeated_share(region: Region, load: Load, sizes: tuple[int, ...], rounded: bool) -> float:
    """Of a load's reads, those of elements that another row has read, as of a mask that all heads have."""
    tensor, extent = region.tensor_of(load), extents(region, sizes, rounded)
    span = sympify(1 + sum((n - 1) * stride for n, stride in zip(tensor.shape, tensor.strides, strict=True)))
    reach = int(evaluate(span, region.bind(sizes)))
    reach = next_power_of_two(max(reach, 1)) if rounded and not span.is_Integer else reach
    points = math.prod(extent[axis] for axis in (*region.outer, region.rows, rows_of(region).axis))
    # Sizes that are rounded up may double each of two extents.
    least_points = (8 if rounded and not span.is_Integer else 2) * reach
    return 1 - reach / points if not load.args and 0 < least_points <= points else 0
