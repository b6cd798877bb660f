"""Rewrite statistics that wait for each other so that one pass over a row computes them all."""

import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from sympy import Expr, Symbol

from inductor_ext.region.combiners import relative_exp
from inductor_ext.region.dtypes import DType
from inductor_ext.region.region import Region
from inductor_ext.region.scalars import Scalars
from inductor_ext.region.values import Apply, Cast, Constant, Dot, Position, Reduce, Value
from inductor_ext.transforms.rewrites import (
    is_same_along,
    number_of,
    operands_of,
    rewrite,
    scale_may_cross,
    sources_of,
)


def _statistic(like: Reduce, combiner: str, element: int, field: int = 0) -> Reduce:
    """Another statistic over the same axis and mask."""
    return replace(like, combiner=combiner, elements=(element,), field=field)


def _is_scaled_sum(scalars: Scalars, position: int, total: Reduce) -> bool:
    """Whether a value is a sum, or a mean, times something positive, and so has the same infinities."""

    def unscaled(position: int) -> int:
        while True:
            value = scalars.values[position]
            scaled = operands_of(scalars, position, "mul", "div", "rounded_divide")
            is_conversion = isinstance(value, Cast) and value.dtype.is_float
            is_scaled = scaled and _is_positive(scalars, scaled[1], total.axis)
            if position == total.elements[0] or not (is_conversion or is_scaled):
                return position
            position = value.args[0]

    found = scalars.values[unscaled(position)]
    if not isinstance(found, Reduce):
        return False
    of_the_elements = replace(found, elements=(unscaled(found.elements[0]),))
    return of_the_elements in (total, replace(total, combiner="welford"))


def _is_positive(scalars: Scalars, position: int, axis: Symbol) -> bool:
    """A positive constant, or a count of elements."""
    if (number := number_of(scalars, position)) is not None:
        return 0 < number < math.inf
    sources = sources_of(scalars, position, axis)
    is_count = any(isinstance(each, Position) for each in sources) and is_same_along(scalars, position, axis)
    return is_count and all(isinstance(each, Position | Constant | Cast | Apply) for each in sources)


def _is_safe_shift(scalars: Scalars, shift: int, peak: Reduce) -> bool:
    """Whether a value follows from a maximum, and is minus infinity only where that is.

    Otherwise `x - shift` may be NaN for some x and not for the greatest, which no online state can tell.
    """
    if peak not in sources_of(scalars, shift, peak.axis) or not is_same_along(scalars, shift, peak.axis):
        return False
    safe: set[int] = set()
    for position, value in enumerate(scalars.values[: shift + 1]):
        match value:
            case Constant():
                holds = math.isfinite(number_of(scalars, position) or 0)
            case Cast(dtype, (source,)):
                holds = source in safe and _holds_every_element(scalars, dtype, peak)
            case Apply(_, "maximum", args):
                holds = not safe.isdisjoint(args)
            case Apply(_, "minimum" | "where", args):
                holds = safe.issuperset(args[-2:])
            case Apply(_, "add" | "sub", (left, right)):
                holds = safe.issuperset((left, right)) and number_of(scalars, right) is not None
            case _:
                holds = value == peak
        if holds:
            safe.add(position)
    return shift in safe


def _holds_every_element(scalars: Scalars, dtype: DType, peak: Reduce) -> bool:
    """A cast to a narrower type could overflow."""
    element = scalars.values[peak.elements[0]]
    was_that = isinstance(element, Cast) and scalars.dtype(element.args[0]) == dtype
    return dtype.is_float and (dtype.bits >= peak.dtype.bits or was_that)


def _corrected_mean(counts: Mapping[Symbol, Expr], scalars: Scalars, value: Value) -> int | None:
    """c + sum(x - c) / count  ->  Welford's mean, where c is a multiple of sum(x)"""
    if not (isinstance(value, Apply) and value.op == "add"):
        return None
    rough, error = value.args
    quotient = operands_of(scalars, error, "rounded_divide")
    total = scalars.values[quotient[0]] if quotient else None
    if not (isinstance(total, Reduce) and total.combiner == "sum" and total.group is None):
        return None
    match operands_of(scalars, total.elements[0], "sub"):
        case (x, centre) if centre == rough and _is_scaled_sum(scalars, rough, _statistic(total, "sum", x)):
            is_mean = quotient[1] == scalars.count(counts[total.axis], total.dtype)
            return scalars.add(_statistic(total, "welford", x)) if is_mean else None
    return None


def with_rough_means(region: Region) -> Region:
    """c + sum(x - c) / count  ->  c, for bounds on an error, which would count that of c again and again"""

    def rough(scalars: Scalars, value: Value) -> int | None:
        return None if _corrected_mean(region.extents, scalars, value) is None else value.args[0]

    return rewrite(region, rough)


def _welford(scalars: Scalars, value: Value) -> int | None:
    """sum((x - c)²)  ->  m2 + count * (mean - c)², where c is a multiple of sum(x)"""
    if not (isinstance(value, Reduce) and value.combiner == "sum" and value.dtype.is_float):
        return None
    match operands_of(scalars, value.elements[0], "mul"):
        case (deviation, other) if deviation == other and (difference := operands_of(scalars, other, "sub")):
            x, centre = difference
        case _:
            return None
    if not _is_scaled_sum(scalars, centre, _statistic(value, "sum", x)):
        return None
    mean, squares, count = (scalars.add(_statistic(value, "welford", x, i)) for i in range(3))
    gap = scalars.apply("sub", mean, centre)
    return scalars.apply("add", squares, scalars.apply("mul", count, scalars.apply("mul", gap, gap)))


def _online_softmax(scalars: Scalars, value: Value) -> int | None:
    """sum(exp(x - c))  ->  total * exp(peak - c), where c follows from max(x)

    An infinite peak leaves a total of zero or infinity, and its own term is then the whole sum.
    """
    if not (isinstance(value, Reduce) and value.combiner == "sum"):
        return None
    if not (found := _shifted_exponential(scalars, value.elements[0])):
        return None
    x, shift = found
    if not _is_safe_shift(scalars, shift, _statistic(value, "max", x)):
        return None
    peak, total = (scalars.add(_statistic(value, "online_softmax", x, i)) for i in range(2))
    rescale = scalars.apply("exp", scalars.apply("sub", peak, shift))
    return scalars.apply("mul", total, rescale)


def _shifted_exponential(scalars: Scalars, position: int) -> tuple[int, ...]:
    """x and c, if a value is exp(x - c)."""
    exponent = operands_of(scalars, position, "exp")
    return exponent and operands_of(scalars, exponent[0], "sub")


def _carried_product(scalars: Scalars, value: Value) -> int | None:
    """dot(exp(x - c) / s, v)  ->  dot(exp(x - peak), v) * exp(peak - c) / s, where c follows from max(x)

    Whatever scales or zeroes a whole row moves behind the product.
    """
    if not isinstance(value, Dot) or value.addend is not None:
        return None
    weights, roundings, row_steps = value.left, [], []
    while not (found := _shifted_exponential(scalars, weights)):
        step = scalars.values[weights]
        if isinstance(step, Cast) and scale_may_cross(step.dtype, scalars.dtype(value.left)):
            roundings.append(step.dtype)
            [weights] = step.args
        elif isinstance(step, Apply) and (slot := _scaled_slot(scalars, step, value.axis)) is not None:
            row_steps.append((step, slot))
            weights = step.args[slot]
        else:
            return None
    x, shift = found
    maximum = Reduce(value.dtype, "max", (x,), value.mask, value.axis)
    if not _is_safe_shift(scalars, shift, maximum):
        return None
    peak = scalars.add(_statistic(maximum, "online_softmax", x))
    weights = relative_exp(scalars.apply, x, peak)
    for dtype in reversed(roundings):
        weights = scalars.cast(weights, dtype)
    product = scalars.add(replace(value, left=weights, peak=peak))
    product = scalars.apply("mul", product, scalars.apply("exp", scalars.apply("sub", peak, shift)))
    for step, slot in reversed(row_steps):
        product = scalars.apply(step.op, *step.args[:slot], product, *step.args[slot + 1 :])
    return product


def _scaled_slot(scalars: Scalars, step: Apply, axis: Symbol) -> int | None:
    """Which operand an op multiplies by one factor all along an axis, if it does that."""
    varying = [slot for slot, arg in enumerate(step.args) if not is_same_along(scalars, arg, axis)]
    match step.op, varying:
        case ("mul", [slot]) | ("div", [0 as slot]):
            return slot
        case "where", [1 | 2 as slot] if number_of(scalars, step.args[3 - slot]) == 0:
            return slot
    return None


def _shifted_once(scalars: Scalars, value: Value) -> int | None:
    """y - max(y)  ->  y, where y = x - max(x), as when scores are stabilised by hand before a softmax"""

    def less_its_maximum(x: int, shift: int) -> bool:
        peak = scalars.values[shift]
        return isinstance(peak, Reduce) and (peak.combiner, peak.elements) == ("max", (x,))

    if not (isinstance(value, Apply) and value.op == "sub" and less_its_maximum(*value.args)):
        return None
    earlier = operands_of(scalars, value.args[0], "sub")
    return value.args[0] if earlier and less_its_maximum(*earlier) else None


def _any_above_minus_infinity(scalars: Scalars, value: Value) -> int | None:
    """any(not x == -inf)  ->  max(x) != -inf, which is how torch looks for a row with no key"""
    if not (isinstance(value, Reduce) and value.combiner == "any"):
        return None
    truth = scalars.values[value.elements[0]]
    negated = isinstance(truth, Cast) and operands_of(scalars, truth.args[0], "logical_not")
    match negated and operands_of(scalars, negated[0], "eq"):
        case (x, lowest) if number_of(scalars, lowest) == -math.inf:
            maximum = scalars.add(replace(_statistic(value, "max", x), dtype=scalars.dtype(x)))
            return scalars.cast(scalars.apply("ne", maximum, lowest), value.dtype)
    return None


@functools.lru_cache(maxsize=4096)
def in_fewest_passes(region: Region) -> Region:
    """For a row that is streamed: compute statistics that wait for each other in one pass, online."""
    if region.invariant:
        return region  # An online statistic is gathered by thread, so its order follows the layout.
    means = functools.partial(_corrected_mean, region.extents)
    return _with_shared_peaks(rewrite(region, means, _welford, _online_softmax))


def with_carried_softmax(region: Region) -> Region:
    """Let a product of a softmax run in the same pass as the softmax's maximum and sum."""
    rules = _shifted_once, _any_above_minus_infinity, _online_softmax, _carried_product
    return _with_shared_peaks(rewrite(region, *rules))


def _with_shared_peaks(region: Region) -> Region:
    """A maximum is the first field of the online state, where there is one."""
    known = set(region.values)

    def shared(value: Value) -> Value:
        if isinstance(value, Reduce) and value.combiner == "max":
            return online if (online := replace(value, combiner="online_softmax")) in known else value
        return value

    return rewrite(replace(region, values=tuple(map(shared, region.values))))


def with_sums_from_the_peak(region: Region) -> Region:
    """Let a weighted sum of log-probabilities, as in label smoothing, run beside the softmax's statistics."""
    return rewrite(region, _sum_from_the_peak)


def _sum_from_the_peak(scalars: Scalars, value: Value) -> int | None:
    """sum(w * (x - c))  ->  sum(w * (x - peak)) + (peak - c) * sum(w), where c is max(x) or logsumexp(x)

    Neither `x - peak` nor `peak - c` is positive, so nothing cancels that the sum as written would not.
    """
    if not (isinstance(value, Reduce) and value.combiner == "sum" and value.dtype.is_float):
        return None

    def waits(position: int) -> bool:
        return any(isinstance(each, Reduce) for each in sources_of(scalars, position, value.axis))

    [x], weight, offsets = value.elements, scalars.constant(1, value.dtype), list[int]()
    while waits(x):
        match scalars.values[x]:
            case Apply(_, "sub", (x, offset)):
                offsets.insert(0, offset)
            case Apply(_, "neg", (x,)) if not offsets:
                weight = scalars.apply("neg", weight)
            case Apply(_, "mul", args) if not offsets and not all(map(waits, args)):
                factor, x = sorted(args, key=waits)
                weight = scalars.apply("mul", weight, factor)
            case _:
                return None
    if not _add_up_to_at_least(scalars, offsets, _statistic(value, "max", x)):
        return None
    state = replace(value, combiner="sum_from_peak", elements=(x, weight))
    peak, total, weights = (scalars.add(replace(state, field=field)) for field in range(3))
    gap = functools.reduce(functools.partial(scalars.apply, "sub"), offsets, peak)
    return scalars.apply("add", total, scalars.apply("mul", gap, weights))


def _add_up_to_at_least(scalars: Scalars, offsets: Sequence[int], peak: Reduce) -> bool:
    """Whether they are a maximum alone, or a shift s and `log(sum(exp(x - s)))`."""
    terms = [term for offset in offsets for term in operands_of(scalars, offset, "add") or (offset,)]
    if [scalars.values[term] for term in terms] == [peak]:
        return True
    for shift, logarithm in itertools.permutations(terms) if len(terms) == 2 else ():
        if _is_safe_shift(scalars, shift, peak) and (total := operands_of(scalars, logarithm, "log")):
            exponential = scalars.apply("exp", scalars.apply("sub", peak.elements[0], shift))
            return scalars.values[total[0]] == _statistic(peak, "sum", exponential)
    return False
