"""Algebra on a region's values."""

import collections
import functools
from collections.abc import Callable
from dataclasses import replace

from inductor_ext.regions.combiners import finite_or_zero
from inductor_ext.regions.region import (
    COLUMN,
    Apply,
    Constant,
    Dot,
    Reduce,
    Region,
    Value,
    expressions,
    without_dead_values,
)
from inductor_ext.regions.scalars import Scalars

Rule = Callable[[Scalars, Value], int | None]
"""Given a value whose arguments are already rewritten: the position of what replaces it, if anything."""


def rewrite(region: Region, *rules: Rule) -> Region:
    """Values that fall out of use are dropped. Inputs keep their positions."""
    scalars = Scalars()

    def first_that_applies(position: int, value: Value) -> int | None:
        return next((found for rule in rules if (found := rule(scalars, value)) is not None), None)

    moved = scalars.include(region.values, first_that_applies)
    stores = tuple(store.renumbered(moved) for store in region.stores)
    return without_dead_values(replace(region, values=tuple(scalars.values), stores=stores))


def operands_of(scalars: Scalars, position: int, *ops: str) -> tuple[int, ...]:
    """The arguments of a value if it is one of these ops, and none otherwise."""
    value = scalars.values[position]
    return value.args if isinstance(value, Apply) and value.op in ops else ()


def _number(scalars: Scalars, position: int) -> float | None:
    value = scalars.values[position]
    return float(value.literal) if isinstance(value, Constant) and value.dtype != "bool" else None


def _sources_in_row(scalars: Scalars, position: int) -> list[Value] | None:
    """What a value is computed from, down to the reductions, if it is the same for all columns."""
    sources, pending, seen = [], [position], {position}
    while pending:
        sources.append(value := scalars.values[pending.pop()])
        if isinstance(value, Reduce):
            continue
        if any(expr.has(COLUMN) for expr in expressions(value)):
            return None
        pending += set(value.args) - seen
        seen.update(value.args)
    return sources


def _follows(scalars: Scalars, position: int, combiner: str, element: int) -> bool:
    """Whether a value is the same for all columns, and depends on this reduction of this element."""
    sources = _sources_in_row(scalars, position) or ()
    return any(isinstance(v, Reduce) and (v.combiner, v.args) == (combiner, (element,)) for v in sources)


def _welford(scalars: Scalars, value: Value) -> int | None:
    """sum((x - c)²)  ->  m2 + count * (mean - c)², where c follows from sum(x)"""
    if not (isinstance(value, Reduce) and value.combiner == "sum" and "float" in value.dtype):
        return None
    match operands_of(scalars, value.args[0], "mul"):
        case (deviation, other) if deviation == other and (difference := operands_of(scalars, other, "sub")):
            x, centre = difference
        case _:
            return None
    if value.axis != COLUMN or not _follows(scalars, centre, "sum", x):
        return None
    mean, squares, count = (
        scalars.add(replace(value, combiner="welford", args=(x,), field=i)) for i in range(3)
    )
    gap = scalars.apply("sub", mean, centre)
    return scalars.apply("add", squares, scalars.apply("mul", count, scalars.apply("mul", gap, gap)))


def _online_softmax(scalars: Scalars, value: Value) -> int | None:
    """sum(exp(x - c))  ->  total * exp(peak - c), where c follows from max(x)"""
    if not (isinstance(value, Reduce) and value.combiner == "sum" and value.axis == COLUMN):
        return None
    match operands_of(scalars, value.args[0], "exp"):
        case (exponent,) if difference := operands_of(scalars, exponent, "sub"):
            x, shift = difference
        case _:
            return None
    if not _follows(scalars, shift, "max", x):
        return None
    peak, total = (
        scalars.add(replace(value, combiner="online_softmax", args=(x,), field=i)) for i in range(2)
    )
    rescale = scalars.apply("exp", scalars.apply("sub", finite_or_zero(scalars.apply, peak), shift))
    return scalars.apply("mul", total, rescale)


@functools.lru_cache(maxsize=4096)
def in_fewest_passes(region: Region) -> Region:
    """For a row that is streamed: compute statistics that wait for each other in one pass, online."""
    if region.invariant:
        return region  # An online statistic is gathered by thread, so its order follows the layout.
    region = rewrite(region, _welford, _online_softmax)
    states = {v.args for v in region.values if isinstance(v, Reduce) and v.combiner == "online_softmax"}
    # A maximum is the first field of the online state, where there is one.
    values = (
        replace(v, combiner="online_softmax")
        if isinstance(v, Reduce) and v.combiner == "max" and v.args in states
        else v
        for v in region.values
    )
    return rewrite(replace(region, values=tuple(values)))


def _unscaled_softmax(scalars: Scalars, value: Value) -> int | None:
    """(y - max(y)) * (sign * c), where y = x * sign  ->  x * c - max(x * c)

    Inductor turns the second into the first, for fear that `x * c - max` is contracted. Regions with a
    maximum are compiled without contraction, so they can keep what the user wrote, which streams.
    """
    if not (isinstance(value, Apply) and value.op in ("mul", "div")):
        return None
    match operands_of(scalars, value.args[0], "sub"):
        case (y, top) if (signed := operands_of(scalars, y, "mul")) and isinstance(
            peak := scalars.values[top], Reduce
        ):
            x, sign = signed
        case _:
            return None
    if (peak.combiner, peak.args) != ("max", (y,)) or (scale := _scale(scalars, sign, value.args[1])) is None:
        return None
    scaled = scalars.apply(value.op, x, scale)
    return scalars.apply("sub", scaled, scalars.add(replace(peak, args=(scaled,))))


def _scale(scalars: Scalars, sign: int, magnitude: int) -> int | None:
    """The c that is the same for all columns, given its sign and `sign * c`."""
    unit, size = _number(scalars, sign), _number(scalars, magnitude)
    if unit in (1, -1) and size is not None and size > 0:
        return scalars.constant(unit * size, scalars.dtype(magnitude))
    match operands_of(scalars, sign, "where"), operands_of(scalars, magnitude, "mul"):
        case (test, plus, minus), (first, scale) if first == sign and _sources_in_row(scalars, scale):
            negated = operands_of(scalars, minus, "neg") == (plus,) or _number(scalars, minus) == -1
            tests_scale = operands_of(scalars, test, "ge") == (
                scale,
                scalars.constant(0, scalars.dtype(scale)),
            )
            return scale if tests_scale and negated and _number(scalars, plus) == 1 else None
    return None


def _same_on_both_sides(scalars: Scalars, value: Value) -> int | None:
    """where(c, x, x)  ->  x"""
    is_idle = isinstance(value, Apply) and value.op == "where" and value.args[1] == value.args[2]
    return value.args[1] if is_idle else None


def _chained(region: Region) -> Region:
    """a @ b + c @ d  ->  one accumulator that goes through both loops"""
    uses = collections.Counter(arg for value in region.values for arg in value.args)
    uses.update(store.value for store in region.stores)
    values = list(region.values)
    for position, value in enumerate(values):
        if isinstance(value, Apply) and value.op == "add" and all(uses[arg] == 1 for arg in value.args):
            for first, second in (value.args, value.args[::-1]):
                dot = values[second]
                if isinstance(values[first], Dot) and isinstance(dot, Dot) and len(dot.args) == 2:
                    values[position] = replace(dot, args=(*dot.args, first))
                    break
    return replace(region, values=tuple(values))


def canonical(region: Region) -> Region:
    region = rewrite(_chained(region), _unscaled_softmax, _same_on_both_sides)
    peaks = [i for i, v in enumerate(region.values) if isinstance(v, Reduce) and v.combiner in ("max", "min")]
    # A product that is rounded on its way into the maximum, but not on its way into `x - max`, overflows exp.
    feeding = (region.values[position] for position in region.needed_for(peaks))
    return replace(
        region, exact=region.exact or any(isinstance(v, Apply) and v.op in ("mul", "div") for v in feeding)
    )
