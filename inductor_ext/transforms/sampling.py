"""Let a draw from a softmax run in the same pass as the softmax's statistics."""

import math
from dataclasses import replace

from inductor_ext.region.region import Region
from inductor_ext.region.scalars import Scalars
from inductor_ext.region.values import Apply, Cast, Constant, Reduce, Value
from inductor_ext.transforms.rewrites import operands_of, rewrite

Range = tuple[float, float]
_ANYTHING = -math.inf, math.inf


def with_draws_from_logits(region: Region) -> Region:
    """argmax(softmax(x) / q)  ->  argmax(x - max(x) - log(q)) in one pass, for a random q >= 0

    With exponential noise for q, both draw from the softmax. The second does not round its probabilities.
    """
    return rewrite(region, _from_logits)


def _from_logits(scalars: Scalars, value: Value) -> int | None:
    if not (isinstance(value, Reduce) and (value.combiner, value.field) == ("argmax", 1)):
        return None

    def operands(position: int, op: str) -> tuple[int, ...]:
        while isinstance(cast := scalars.values[position], Cast) and _is_between_floats(scalars, cast):
            [position] = cast.args
        return operands_of(scalars, position, op)

    def is_statistic(position: int, combiner: str, element: int) -> bool:
        expected = replace(
            value, dtype=scalars.dtype(element), combiner=combiner, elements=(element,), field=0
        )
        return scalars.values[position] == expected

    probability, noise = operands(value.elements[0], "div") or (None, None)
    if probability is None or noise is None or _range_of_noise(scalars, noise)[0] < 0:
        return None
    match operands(probability, "div"):
        case (weight, total) if is_statistic(total, "sum", weight) and (exponent := operands(weight, "exp")):
            match operands(exponent[0], "sub"):
                case (x, peak) if is_statistic(peak, "max", x) and scalars.dtype(x) == scalars.dtype(noise):
                    elements = x, scalars.apply("neg", scalars.apply("log", noise)), value.elements[1]
                    drawn = scalars.add(replace(value, combiner="draw", elements=elements, field=2))
                    # If the softmax is NaN, it is so in every column, and the first one wins.
                    return scalars.apply("where", scalars.apply("isnan", total), 0.0, drawn)
    return None


def _is_between_floats(scalars: Scalars, cast: Cast) -> bool:
    return all(dtype.is_float and dtype.bits >= 16 for dtype in (cast.dtype, scalars.dtype(cast.args[0])))


def _range_of_noise(scalars: Scalars, position: int) -> Range:
    """Bounds on what is made from uniform numbers and constants alone. Only their signs are exact."""
    ranges: dict[int, Range] = {}
    for each, value in enumerate(scalars.values[: position + 1]):
        match value, [ranges.get(arg) for arg in value.args]:
            case Constant(dtype, literal), _ if dtype.is_float:
                ranges[each] = float(literal), float(literal)
            case Apply(op="philox"), _:
                ranges[each] = 0, 1
            case Cast(), [(low, high)] if _is_between_floats(scalars, value):
                ranges[each] = low, high
            case Apply(op="neg"), [(low, high)]:
                ranges[each] = -high, -low
            case Apply(op="log"), [(low, high)] if low >= 0 and high <= 1:
                ranges[each] = -math.inf, 0
            case Apply(op="log1p"), [(low, high)] if low >= -1 and high <= 0:
                ranges[each] = -math.inf, 0
            case Apply(op="mul"), [(low, high), (factor, same)] if (
                factor == same and 0 < abs(factor) < math.inf
            ):
                ranges[each] = min(low * factor, high * factor), max(low * factor, high * factor)
            case Apply(op="where" | "maximum"), [*_, (low, high), (other_low, other_high)]:
                ranges[each] = min(low, other_low), max(high, other_high)
    noise = ranges.get(position, _ANYTHING)
    return _ANYTHING if noise[0] == noise[1] else noise
