"""Algebra that moves a norm, or any other function of whole rows, into the matmuls around it."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Generic

from sympy import Integer, Symbol

from inductor_ext.errors import Unsupported
from inductor_ext.region.candidate import Candidate, Handle
from inductor_ext.region.dtypes import FLOAT8S, FLOAT16, FLOAT32
from inductor_ext.region.index import ONE, Within, expand
from inductor_ext.region.region import Axis, Region, Tensor, with_stores
from inductor_ext.region.scalars import Scalars
from inductor_ext.region.values import (
    Apply,
    Cast,
    Dot,
    Load,
    Reduce,
    Store,
    Subscript,
    Value,
    is_accumulation,
)
from inductor_ext.transforms.compose import Composition
from inductor_ext.transforms.nest import nest_of
from inductor_ext.transforms.rewrites import (
    is_same_along,
    is_statistic_along,
    operands_of,
    rebuilt,
    rewrite,
    scale_may_cross,
    sources_of,
)
from inductor_ext.transforms.rows import rows_of


def inlined(
    norm: Candidate[Handle], result: Handle, consumer: Candidate[Handle], output: int = 0
) -> Candidate[Handle]:
    """Compute a reduction's result where a matmul loads it. Each operation and rounding stays as it was.

    y = norm(x); y @ w  ->  one kernel that reads its rows of x for the statistics, and again for the product

    `result` is the reduction's output number `output`. Its others, such as the sum of a residual stream,
    are stored from the loop that reads the rows, and become the matmul's last outputs.
    """
    whole, first = Composition[Handle](), next(iter(consumer.region.dots.values()))
    rows = whole.adopt(norm, {norm.region.rows: first.rows, rows_of(norm.region).axis: first.axis})
    matmul = whole.adopt(consumer, {})
    is_simple = not any(
        isinstance(x, Subscript) or (isinstance(x, Reduce) and len(x.elements) > 1) for x in rows.values
    )
    stored_once = [store.output for store in rows.stores] == list(range(len(rows.outputs)))
    if not (is_simple and stored_once and set(rows.axes) <= set(matmul.axes) and not matmul.outer):
        raise Unsupported("the reduction's rows are not the matmul's")
    others = [store for store in rows.stores if store.output != output]
    if any(len(store.axes) != 2 for store in others):
        raise Unsupported("it also stores a statistic")
    whole.include(matmul, {result: rows.stores[output].renumbered(whole.scalars.include(rows.values))})
    whole.include(with_stores(rows, others))
    return whole.candidate(matmul)


def commuted(region: Region) -> Region:
    """Move the scale of an RMS norm from A to the product, so that no operand waits for a statistic.

    (x * r[m] * g[k]) @ w  ->  ((x * g[k]) @ w) * r[m]
    """
    return region if region.exact else rewrite(region, _scale_last)


def _scale_last(scalars: Scalars, dot: Value) -> int | None:
    if not isinstance(dot, Dot):
        return None
    if dot.addend is not None:
        if isinstance(scalars.values[dot.addend], Dot):
            return None
        # The product that this one went on adding to has been scaled, so they cannot share an accumulator.
        scaled = _scale_last(scalars, alone := replace(dot, addend=None))
        return scalars.apply("add", dot.addend, scalars.add(alone) if scaled is None else scaled)
    if not (found := _factored(scalars, dot.left, dot.axis)):
        return None
    operand, op, scale = found
    # The unscaled row could overflow float16 or FP8, or lose its digits there. Only the input itself is safe.
    casts = (x for x in sources_of(scalars, operand, dot.axis) if isinstance(x, Cast))
    rounds = (x for x in casts if x.dtype in (FLOAT16, *FLOAT8S))
    if any(rounds) or _statistics(scalars, operand, dot.axis):
        return None
    return scalars.apply(op, scalars.add(replace(dot, left=operand)), scale)


def _factored(scalars: Scalars, position: int, axis: Symbol) -> tuple[int, str, int] | None:
    """A value as the rest of it, `mul` or `div`, and a scale that is the same along its row.

    cast(x * r) * g  ->  cast(x) * g, "mul", r
    """
    outer: list[Callable[[int], int]] = []
    operand = scalars.dtype(position)
    while True:
        value = scalars.values[position]
        if isinstance(value, Cast) and scale_may_cross(value.dtype, operand):
            outer.append(functools.partial(scalars.cast, dtype=value.dtype))
            [position] = value.args
            continue
        if not isinstance(value, Apply) or value.op not in ("mul", "div"):
            return None
        orders = [value.args, value.args[::-1]] if value.op == "mul" else [value.args]
        for rest, scale in orders:
            if _is_root_mean_square(scalars, scale, axis):
                return functools.reduce(lambda x, redo: redo(x), reversed(outer), rest), value.op, scale
        plain = [(varying, factor) for varying, factor in orders if not _statistics(scalars, factor, axis)]
        if not plain:
            return None
        position, factor = plain[0]
        outer.append(functools.partial(_combined, scalars, value.op, factor))


def _combined(scalars: Scalars, op: str, right: int, left: int) -> int:
    return scalars.apply(op, left, right)


def _is_root_mean_square(scalars: Scalars, position: int, axis: Symbol) -> bool:
    """Where a sum of squares is finite, the row is small enough for its product to be finite too."""
    statistics = _statistics(scalars, position, axis)
    squares = all(
        x.combiner == "sum" and len(set(operands_of(scalars, x.elements[0], "mul"))) == 1 for x in statistics
    )
    is_a_scale = is_same_along(scalars, position, axis) and scalars.dtype(position) == FLOAT32
    return bool(statistics) and squares and is_a_scale


def _statistics(scalars: Scalars, position: int, axis: Symbol) -> list[Reduce]:
    return [value for value in sources_of(scalars, position, axis) if is_statistic_along(value, axis)]


@dataclass(frozen=True)
class Handover(Generic[Handle]):
    producer: Candidate[Handle]
    """With more outputs after its own."""
    consumer: Region
    """With those as its last inputs."""


def handed_over(
    consumer: Candidate[Handle], row: Handle, producer: Candidate[Handle], output: int, group: int
) -> Handover[Handle]:
    """Let the matmul that stores a row also store partial sums of it, and the operand if that needs none.

    x = a @ b; (x * g) @ w * rsqrt(sum(x²))
      ->  x = a @ b, with p = sums of x² in groups and y = x * g; y @ w * rsqrt(sum(p))
    """
    region, space, first = consumer.region, consumer.region.space, next(iter(consumer.region.dots.values()))
    m, k, part = first.rows, first.axis, region.fresh_axis("part")
    height, length = region.extents[m], region.extents[k]
    statistics = {
        i: x for i, x in enumerate(region.values) if is_statistic_along(x, k) and is_accumulation(x)
    }
    elements = region.needed_for(each.elements[0] for each in statistics.values())
    are_sums = all(x.combiner == "sum" and i not in elements for i, x in statistics.items())
    if not (length.is_Integer and length % group == 0 and are_sums):
        raise Unsupported("the statistics are not independent sums over whole groups")
    parts, (own_part, lane) = Integer(length // group), space.divmod(k, Integer(group))
    edges, inputs = space.edges((m, k)), len(region.inputs)
    theirs, ours = list(region.values), Scalars()
    tensors: list[Tensor] = []
    stores: list[Store] = []
    loaded: dict[int, int] = {}
    for position, statistic in statistics.items():
        theirs[position] = replace(statistic, mask=(), group=group)
        stores.append(
            Store(len(tensors), position, (m, k), expand(m * parts + own_part), (Within(lane, ONE), *edges))
        )
        mask = edges[0], Within(part, parts)
        partial = ours.add(Load(statistic.dtype, inputs + len(tensors), expand(m * parts + part), mask))
        loaded[position] = ours.add(replace(statistic, elements=(partial,), mask=mask[1:], axis=part))
        tensors.append(Tensor(statistic.dtype, (height, parts), (parts, ONE)))
    address = expand(m * length + k)
    row_loads = {position for position in elements if isinstance(region.values[position], Load)}
    for position in dict.fromkeys(dot.left for dot in region.dots.values() if dot.axis == k):
        operand, sources = region.values[position], region.needed_for([position])
        is_computed_from_the_row = not isinstance(operand, Load) and not row_loads.isdisjoint(sources)
        if is_computed_from_the_row and statistics.keys().isdisjoint(sources):
            stores.append(Store(len(tensors), position, (m, k), address, edges))
            loaded[position] = ours.add(Load(operand.dtype, inputs + len(tensors), address, edges))
            tensors.append(Tensor(operand.dtype, (height, length), (length, ONE)))

    axes = Axis(m, height), Axis(k, length)
    extra = replace(region, axes=axes, outputs=tuple(tensors), values=tuple(theirs), stores=tuple(stores))
    reader = rebuilt(region, ours, lambda position, value: loaded.get(position))
    reader = replace(reader, axes=(*region.axes, Axis(part, parts)), inputs=(*region.inputs, *tensors))
    return Handover(_appended(producer, output, row, consumer.with_region(extra)), reader)


def _appended(
    producer: Candidate[Handle], output: int, row: Handle, extra: Candidate[Handle]
) -> Candidate[Handle]:
    """The producer, also computing a region that reads its output `row` at the same place."""
    whole = Composition[Handle]()
    matmul = whole.adopt(producer, {})
    stores = [store for store in matmul.stores if store.output == output]
    more = whole.adopt(extra, dict(zip(extra.region.extents, stores[0].axes, strict=True)))
    is_one_tile = len(stores) == len(nest_of(producer.region)) == 1 and not matmul.outer
    if not (is_one_tile and set(more.axes) <= set(matmul.axes)):
        raise Unsupported("the producer's tiles are not whole pieces of the rows")
    whole.include(more, {row: stores[0].renumbered(whole.include(matmul))})
    return whole.candidate(matmul)
