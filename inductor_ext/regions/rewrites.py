"""Algebra on a region's values."""

import collections
import functools
import math
from collections.abc import Callable
from dataclasses import replace

from inductor_ext.regions.dtypes import HALVES, is_float
from inductor_ext.regions.ops import OPS
from inductor_ext.regions.region import (
    COLUMN,
    Apply,
    Cast,
    Constant,
    Dot,
    Position,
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


def _is_statistic(value: Value, combiner: str, element: int) -> bool:
    return isinstance(value, Reduce) and (value.combiner, value.args) == (combiner, (element,))


def _is_scaled_sum(scalars: Scalars, position: int, element: int) -> bool:
    """Whether a value is the element's sum times something positive, and so has the same infinities."""
    while not _is_statistic(value := scalars.values[position], "sum", element):
        scaled = operands_of(scalars, position, "mul", "div", "rounded_divide")
        is_conversion = isinstance(value, Cast) and is_float(value.dtype)
        if not (is_conversion or (scaled and _is_positive(scalars, scaled[1]))):
            return False
        position = value.args[0]
    return True


def _is_positive(scalars: Scalars, position: int) -> bool:
    """A positive constant, or a count of elements."""
    if (number := _number(scalars, position)) is not None:
        return 0 < number < math.inf
    sources = _sources_in_row(scalars, position) or ()
    is_count = any(isinstance(each, Position) for each in sources)
    return is_count and all(isinstance(each, Position | Constant | Cast | Apply) for each in sources)


def _is_safe_shift(scalars: Scalars, shift: int, element: int) -> bool:
    """Whether a value follows from the element's maximum, and is minus infinity only where that is.

    Otherwise `x - shift` may be NaN for some x and not for the greatest, which no online state can tell.
    """
    sources = _sources_in_row(scalars, shift) or ()
    if not any(_is_statistic(each, "max", element) for each in sources):
        return False
    safe: set[int] = set()
    for position, value in enumerate(scalars.values[: shift + 1]):
        match value:
            case Constant():
                holds = math.isfinite(_number(scalars, position) or 0)
            case Cast(dtype, (source,)):
                holds = is_float(dtype) and source in safe
            case Apply(_, "maximum", args):
                holds = not safe.isdisjoint(args)
            case Apply(_, "minimum" | "where", args):
                holds = safe.issuperset(args[-2:])
            case Apply(_, "add" | "sub", (left, right)):
                holds = safe.issuperset((left, right)) and _number(scalars, right) is not None
            case _:
                holds = _is_statistic(value, "max", element)
        if holds:
            safe.add(position)
    return shift in safe


def _welford(scalars: Scalars, value: Value) -> int | None:
    """sum((x - c)²)  ->  m2 + count * (mean - c)², where c is a multiple of sum(x)"""
    if not (isinstance(value, Reduce) and value.combiner == "sum" and "float" in value.dtype):
        return None
    match operands_of(scalars, value.args[0], "mul"):
        case (deviation, other) if deviation == other and (difference := operands_of(scalars, other, "sub")):
            x, centre = difference
        case _:
            return None
    if value.axis != COLUMN or not _is_scaled_sum(scalars, centre, x):
        return None
    mean, squares, count = (
        scalars.add(replace(value, combiner="welford", args=(x,), field=i)) for i in range(3)
    )
    gap = scalars.apply("sub", mean, centre)
    return scalars.apply("add", squares, scalars.apply("mul", count, scalars.apply("mul", gap, gap)))


def _online_softmax(scalars: Scalars, value: Value) -> int | None:
    """sum(exp(x - c))  ->  total * exp(peak - c), where c follows from max(x)

    An infinite peak leaves a total of zero or infinity, and its own term is then the whole sum.
    """
    if not (isinstance(value, Reduce) and value.combiner == "sum" and value.axis == COLUMN):
        return None
    match operands_of(scalars, value.args[0], "exp"):
        case (exponent,) if difference := operands_of(scalars, exponent, "sub"):
            x, shift = difference
        case _:
            return None
    if not _is_safe_shift(scalars, shift, x):
        return None
    peak, total = (
        scalars.add(replace(value, combiner="online_softmax", args=(x,), field=i)) for i in range(2)
    )
    rescale = scalars.apply("exp", scalars.apply("sub", peak, shift))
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


def may_approximate(region: Region) -> bool:
    """Whether each op that has a fast form is rounded to 16 bits before anything is stored."""
    rounded = [i for i, x in enumerate(region.values) if isinstance(x, Cast) and x.dtype in HALVES]
    seen_in_full = region.needed_for((root for store in region.stores for root in store.roots), given=rounded)
    return not any(_has_a_fast_form(region.values[position]) for position in seen_in_full)


def _has_a_fast_form(value: Value) -> bool:
    if isinstance(value, Reduce):
        return value.combiner == "online_softmax"
    return isinstance(value, Apply) and OPS[value.op].approximate is not None
