"""Algebra that moves a norm, or any other function of whole rows, into the matmuls around it."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace

from sympy import Integer
from torch.fx import Node

from inductor_ext.errors import Unsupported
from inductor_ext.regions.compose import Composition
from inductor_ext.regions.index import ONE, Within, expand
from inductor_ext.regions.region import (
    BATCH,
    COLUMN,
    PART,
    ROW,
    Apply,
    Axis,
    Cast,
    Dot,
    K,
    Load,
    M,
    N,
    Reduce,
    Region,
    Store,
    Subscript,
    Tensor,
    Value,
    expressions,
)
from inductor_ext.regions.rewrites import operands_of, rewrite
from inductor_ext.regions.scalars import Scalars
from inductor_ext.regions.translator import Candidate


def inlined(norm: Candidate, result: Node, consumer: Candidate) -> Candidate:
    """Compute a reduction's result where a matmul loads it. Each operation and rounding stays as it was.

    y = norm(x); y @ w  ->  one kernel that reads its rows of x for the statistics, and again for the product
    """
    whole = Composition()
    rows, matmul = whole.adopt(norm, {ROW: M, COLUMN: K}), whole.adopt(consumer, {})
    simple = not any(
        isinstance(x, Subscript) or (isinstance(x, Reduce) and len(x.args) > 1) for x in rows.values
    )
    if not (simple and len(rows.stores) == 1 and {Axis(BATCH, ONE), *rows.axes} <= set(matmul.axes)):
        raise Unsupported("the reduction's rows are not the matmul's")
    [store], position = rows.stores, list(whole.inputs).index(result)
    element = whole.scalars.include(rows.values)[store.value]

    def instead(_: int, value: Value) -> int | None:
        if not isinstance(value, Load) or value.input != position:
            return None
        if value.address != store.address or set(value.mask) != set(store.mask):
            raise Unsupported("the matmul reads the result in another order")
        return element

    whole.include_stores(matmul, whole.scalars.include(matmul.values, instead))
    return whole.candidate(matmul.axes)


def commuted(region: Region) -> Region:
    """Move the scale of an RMS norm from A to the product, so that no operand waits for a statistic.

    (x * r[m] * g[k]) @ w  ->  ((x * g[k]) @ w) * r[m]
    """
    return region if region.exact else rewrite(region, _scale_last)


def _scale_last(scalars: Scalars, value: Value) -> int | None:
    if isinstance(value, Dot) and len(value.args) > 2 and not isinstance(scalars.values[value.args[2]], Dot):
        # The product that this one went on adding to has been scaled, so they cannot share an accumulator.
        alone = replace(value, args=value.args[:2])
        scaled = _scale_last(scalars, alone)
        return scalars.apply("add", value.args[2], scalars.add(alone) if scaled is None else scaled)
    if not isinstance(value, Dot) or len(value.args) > 2 or not (found := _factored(scalars, value.args[0])):
        return None
    operand, op, scale = found
    # The unscaled row could overflow float16, or lose its digits there. Only the input itself is safe.
    rounds = (x for x in _sources(scalars, operand) if isinstance(x, Cast) and x.dtype == "float16")
    if any(rounds) or _statistics(scalars, operand):
        return None
    return scalars.apply(op, scalars.add(replace(value, args=(operand, value.args[1]))), scale)


def _factored(scalars: Scalars, position: int) -> tuple[int, str, int] | None:
    """A value as the rest of it, `mul` or `div`, and a scale that is the same along its row.

    cast(x * r) * g  ->  cast(x) * g, "mul", r
    """
    outer: list[Callable[[int], int]] = []
    while True:
        value = scalars.values[position]
        if isinstance(value, Cast) and "float" in value.dtype:
            outer.append(functools.partial(scalars.cast, dtype=value.dtype))
            [position] = value.args
            continue
        if not isinstance(value, Apply) or value.op not in ("mul", "div"):
            return None
        orders = [value.args, value.args[::-1]] if value.op == "mul" else [value.args]
        for rest, scale in orders:
            if _is_root_mean_square(scalars, scale):
                return functools.reduce(lambda x, redo: redo(x), reversed(outer), rest), value.op, scale
        plain = [(varying, factor) for varying, factor in orders if not _statistics(scalars, factor)]
        if not plain:
            return None
        position, factor = plain[0]
        outer.append(functools.partial(_combined, scalars, value.op, factor))


def _combined(scalars: Scalars, op: str, right: int, left: int) -> int:
    return scalars.apply(op, left, right)


def _is_root_mean_square(scalars: Scalars, position: int) -> bool:
    """Where a sum of squares is finite, the row is small enough for its product to be finite too."""
    statistics = _statistics(scalars, position)
    squares = all(
        x.combiner == "sum" and len(set(operands_of(scalars, x.args[0], "mul"))) == 1 for x in statistics
    )
    others = (x for x in _sources(scalars, position) if not isinstance(x, Reduce))
    along_row = any(expr.has(K) for x in others for expr in expressions(x))
    return bool(statistics) and squares and not along_row and scalars.dtype(position) == "float32"


def _sources(scalars: Scalars, position: int) -> list[Value]:
    """A value and what it is computed from, down to the statistics."""
    needed = {position}
    for each in range(position, -1, -1):
        if each in needed and not isinstance(scalars.values[each], Reduce):
            needed.update(scalars.values[each].args)
    return [scalars.values[each] for each in needed]


def _statistics(scalars: Scalars, position: int) -> list[Reduce]:
    return [value for value in _sources(scalars, position) if isinstance(value, Reduce)]


@dataclass(frozen=True)
class Handover:
    producer: Candidate
    """With more outputs after its own."""
    consumer: Region
    """With those as its last inputs."""


def handed_over(consumer: Candidate, row: Node, producer: Candidate, output: int, group: int) -> Handover:
    """Let the matmul that stores a row also store partial sums of it, and the operand if that needs none.

    x = a @ b; (x * g) @ w * rsqrt(sum(x²))
      ->  x = a @ b, with p = sums of x² in groups and y = x * g; y @ w * rsqrt(sum(p))
    """
    region, space = consumer.region, consumer.region.space
    m, k = space.extents[M], space.extents[K]
    statistics = {i: x for i, x in enumerate(region.values) if isinstance(x, Reduce) and x.axis == K}
    elements = region.needed_for(each.args[0] for each in statistics.values())
    if (
        not k.is_Integer
        or k % group
        or any(x.combiner != "sum" or i in elements for i, x in statistics.items())
    ):
        raise Unsupported("the statistics are not independent sums over whole groups")
    parts, (part, lane) = Integer(k // group), space.divmod(K, Integer(group))
    edges, inputs = space.edges((M, K)), len(region.inputs)
    theirs, ours = list(region.values), Scalars()
    tensors: list[Tensor] = []
    stores: list[Store] = []
    loaded: dict[int, int] = {}
    for position, statistic in statistics.items():
        theirs[position] = replace(statistic, mask=(), width=group)
        stores.append(Store(len(tensors), position, expand(M * parts + part), (Within(lane, ONE), *edges)))
        mask = edges[0], Within(PART, parts)
        partial = ours.add(Load(statistic.dtype, inputs + len(tensors), expand(M * parts + PART), mask))
        loaded[position] = ours.add(replace(statistic, args=(partial,), mask=mask[1:], axis=PART))
        tensors.append(Tensor(statistic.dtype, (m, parts), (parts, ONE)))
    row_loads = {position for position in elements if isinstance(region.values[position], Load)}
    for position in dict.fromkeys(dot.args[0] for dot in region.dots.values() if dot.depth == K):
        operand, sources = region.values[position], region.needed_for([position])
        is_computed_from_the_row = not isinstance(operand, Load) and not row_loads.isdisjoint(sources)
        if is_computed_from_the_row and statistics.keys().isdisjoint(sources):
            stores.append(Store(len(tensors), position, expand(M * k + K), edges))
            loaded[position] = ours.add(Load(operand.dtype, inputs + len(tensors), expand(M * k + K), edges))
            tensors.append(Tensor(operand.dtype, (m, k), (k, ONE)))

    axes = Axis(BATCH, ONE), Axis(M, m), Axis(K, k)
    extra = replace(region, axes=axes, outputs=tuple(tensors), values=tuple(theirs), stores=tuple(stores))
    moved = ours.include(region.values, lambda position, value: loaded.get(position))
    reader = replace(
        region,
        axes=(*region.axes, Axis(PART, parts)),
        inputs=(*region.inputs, *tensors),
        values=tuple(ours.values),
        stores=tuple(store.renumbered(moved) for store in region.stores),
    )
    return Handover(_appended(producer, output, row, consumer.with_region(extra)), reader)


def _appended(producer: Candidate, output: int, row: Node, extra: Candidate) -> Candidate:
    """The producer, also computing a region that reads its output `row` at the same place."""
    whole = Composition()
    matmul, more = whole.adopt(producer, {}), whole.adopt(extra, {K: N})
    stores = [store for store in matmul.stores if store.output == output]
    if len(stores) != 1 or len(matmul.columns) != 1 or not set(more.axes) <= set(matmul.axes):
        raise Unsupported("the producer's tiles are not whole pieces of the rows")
    moved, position = whole.scalars.include(matmul.values), list(whole.inputs).index(row)
    whole.include_stores(matmul, moved)

    def instead(_: int, value: Value) -> int | None:
        if not isinstance(value, Load) or value.input != position:
            return None
        if value.address != stores[0].address or set(stores[0].mask) != set(matmul.space.edges((M, N))):
            raise Unsupported("the producer stores the rows in another order")
        return moved[stores[0].value]

    whole.include_stores(more, whole.scalars.include(more.values, instead))
    return whole.candidate(matmul.axes)
