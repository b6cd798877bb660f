"""Which whole numbers a value can be, as for a code that is unpacked from a byte.

((w >> 4) & 15).float() - 8  ->  from -8 to 7
"""

from collections.abc import Callable, Sequence

import torch
from sympy import Expr, Integer

from inductor_ext.region.dtypes import BOOL, INT32, INT64, DType
from inductor_ext.region.index import Space, expand, known_divisor
from inductor_ext.region.values import Apply, Cast, Constant, Position, Value

Range = tuple[int, int]
"""The least and the greatest."""
_MOST_DEPTH = 10
_LARGEST_STRIDE = 2**31
"""An index never wraps around, as an int64 that is made with larger numbers may."""


def whole_numbers_of(dtype: DType) -> Range:
    """A dtype holds each of these exactly."""
    if dtype.is_float:
        greatest = int(2 / torch.finfo(dtype.in_torch).eps)
        return -greatest, greatest
    return (0, 1) if dtype == BOOL else (torch.iinfo(dtype.in_torch).min, torch.iinfo(dtype.in_torch).max)


def lies_within(inner: Range | None, outer: Range) -> bool:
    return inner is not None and outer[0] <= inner[0] and inner[1] <= outer[1]


def range_of(
    values: Sequence[Value], position: int, chosen: Callable[[int], int] = int, depth: int = 0
) -> Range | None:
    """None if it may be no whole number. It holds for the lanes past a tile's edge too.

    `chosen` gives the value that another is known to equal, such as one side of a `where`.
    """
    value = values[chosen(position)]
    exact = whole_numbers_of(value.dtype)
    found = None
    if isinstance(value, Constant) and value.dtype != BOOL and float(value.literal).is_integer():
        found = (int(float(value.literal)),) * 2
    elif isinstance(value, Cast | Apply) and depth < _MOST_DEPTH:
        ranges = [range_of(values, arg, chosen, depth + 1) for arg in value.args]
        if known := [each for each in ranges if each] if all(ranges) else []:
            found = known[0] if isinstance(value, Cast) else _after(value.op, known)
    if lies_within(found, exact):
        return found
    return None if value.dtype.is_float else exact


def _after(op: str, operands: Sequence[Range]) -> Range | None:
    match op, operands:
        case "add", [(a, b), (c, d)]:
            return a + c, b + d
        case "sub", [(a, b), (c, d)]:
            return a - d, b - c
        case "where", [_, (a, b), (c, d)]:
            return min(a, c), max(b, d)
        case "bitwise_and", _ if masks := [high for low, high in operands if low >= 0]:
            return 0, min(masks)
        case "bitwise_right_shift", [(a, b), (c, d)] if c == d >= 0:
            return a >> c, b >> c
        case "floor_divide", [(a, b), (c, d)] if c == d > 0:
            return a // c, b // c
        case "remainder", [_, (c, d)] if c > 0:
            return 0, d - 1
    return None


def as_index(values: Sequence[Value], position: int, space: Space, depth: int = 0) -> Expr | None:
    """An int64 that is made of positions and constants, as an index: `arange(n) // 2` is `k // 2`."""
    value = values[position]
    if value.dtype != INT64:
        return None
    if (
        isinstance(value, Cast)
        and isinstance(source := values[value.args[0]], Position)
        and source.dtype == INT32
    ):
        return source.index
    if isinstance(value, Position | Constant):
        index = value.index if isinstance(value, Position) else Integer(value.literal)
        return None if index.is_Integer and abs(index) >= _LARGEST_STRIDE else index
    if not isinstance(value, Apply) or depth == _MOST_DEPTH:
        return None
    match value.op, [as_index(values, arg, space, depth + 1) for arg in value.args]:
        case "add", [Expr() as a, Expr() as b]:
            return expand(a + b)
        case "mul", [Expr() as a, Integer() as b] if abs(known_divisor(a) * b) < _LARGEST_STRIDE:
            return expand(a * b)
        case "floor_divide" | "remainder", [Expr() as a, Integer() as b] if b > 0 and space.nonnegative(a):
            return space.divmod(a, b)[value.op == "remainder"]
    return None
