"""Rules for operands that are unpacked from narrow storage, and for float32 on tensor cores."""

import functools
from dataclasses import replace

from inductor_ext.region.dtypes import FLOAT8S, FLOAT32, HALVES, DType
from inductor_ext.region.index import Space
from inductor_ext.region.ranges import as_index, lies_within, range_of, whole_numbers_of
from inductor_ext.region.region import Region
from inductor_ext.region.scalars import Scalars
from inductor_ext.region.values import Apply, Cast, Dot, Position, Subscript, Value
from inductor_ext.transforms.packed.interleaving import with_pieces_interleaved
from inductor_ext.transforms.rewrites import Rule, is_same_along, operands_of, rewrite, scale_may_cross


def with_cheaper_operands(region: Region) -> Region:
    """For a region whose operands are computed. With eager's roundings emulated, no scale moves."""
    as_position = functools.partial(_divided_position, region.space)
    rules: list[Rule] = [as_position, _exact_round_trip, *[_scaled_after] * (not region.exact)]
    return with_pieces_interleaved(rewrite(region, *rules))


def _divided_position(space: Space, scalars: Scalars, value: Value) -> int | None:
    """arange(n) % 2  ->  the index k % 2, which is then known for each lane"""
    is_division = isinstance(value, Apply) and value.op in ("floor_divide", "remainder")
    index = as_index([*scalars.values, value], len(scalars.values), space) if is_division else None
    is_of_axes = index is not None and not any(
        isinstance(x, Subscript) and index.has(x.name) for x in scalars.values
    )
    return scalars.add(Position(value.dtype, index)) if is_of_axes else None


def _is_code(scalars: Scalars, position: int, dtype: DType) -> bool:
    """Whether a float32 value is an FP8 number or a small integer, which another dtype holds exactly."""
    value = scalars.values[position]
    if isinstance(value, Cast) and scalars.dtype(value.args[0]) in FLOAT8S:
        return True
    return lies_within(range_of(scalars.values, position), whole_numbers_of(dtype))


def _unrounded(scalars: Scalars, position: int) -> int:
    """What a value was before it was rounded to its own dtype."""
    own = {scalars.dtype(position), FLOAT32}
    while isinstance(value := scalars.values[position], Cast):
        if {value.dtype, scalars.dtype(value.args[0])} - own:
            break
        position = value.args[0]
    return position


def _exact_round_trip(scalars: Scalars, value: Value) -> int | None:
    """(w & 15).bfloat16().float()  ->  (w & 15).float()"""
    if not (isinstance(value, Cast) and value.dtype == FLOAT32):
        return None
    half = scalars.values[value.args[0]]
    is_exact = isinstance(half, Cast) and half.dtype in HALVES and _is_code(scalars, half.args[0], half.dtype)
    return half.args[0] if is_exact else None


def _scaled_after(scalars: Scalars, dot: Value) -> int | None:
    """x @ (code * s).half()  ->  (x @ code.half()) * s, where s is the same along K

    The code is exact in the operand's dtype, so this only spares a rounding.
    """
    if not isinstance(dot, Dot) or dot.addend is not None:
        return None
    if not scale_may_cross(scalars.dtype(dot.left), scalars.dtype(dot.left)):
        return None
    for side in ("right", "left"):
        dtype, wide = scalars.dtype(getattr(dot, side)), _unrounded(scalars, getattr(dot, side))
        factors, terms = operands_of(scalars, wide, "mul"), operands_of(scalars, wide, "div")
        for code, scale in (factors, factors[::-1]) if factors else [terms] * bool(terms):
            if _is_code(scalars, code, dtype) and is_same_along(scalars, scale, dot.axis):
                unscaled = replace(dot, **{side: scalars.cast(code, dtype)})  # type: ignore[arg-type]
                product = _scaled_after(scalars, unscaled) or scalars.add(unscaled)
                return scalars.apply("mul" if factors else "div", product, scale)
    return None


def with_float32_split(region: Region) -> Region:
    """A matmul's loops multiply float32 on tensor cores. What may use TF32 is there already."""
    values = list(region.values)
    for position, dot in region.dots.items() if region.is_matmul else ():
        if values[dot.left].dtype == FLOAT32 and not dot.tf32:
            values[position] = replace(dot, split=True)
    return replace(region, values=tuple(values))
