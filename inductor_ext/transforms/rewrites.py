"""Rewrite a region's values by rules, and the rules that every region gets."""

import collections
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import TypeGuard

from sympy import Expr, Symbol, sympify

from inductor_ext.region.dtypes import BOOL, FLOAT32, HALVES, DType
from inductor_ext.region.ops import OPS
from inductor_ext.region.ranges import range_of
from inductor_ext.region.reach import reachable
from inductor_ext.region.region import Region, roots_of, without_dead_values
from inductor_ext.region.scalars import Scalars
from inductor_ext.region.values import Apply, Cast, Constant, Dot, Reduce, Value, symbols_in

_THICKEST = 64

Rule = Callable[[Scalars, Value], int | None]
"""Given a value whose arguments are already rewritten: the position of what replaces it, if anything."""


def rewrite(region: Region, *rules: Rule) -> Region:
    """Values that fall out of use are dropped. Inputs keep their positions."""
    scalars = Scalars()

    def first_that_applies(position: int, value: Value) -> int | None:
        return next((found for rule in rules if (found := rule(scalars, value)) is not None), None)

    return without_dead_values(rebuilt(region, scalars, first_that_applies))


def rebuilt(region: Region, scalars: Scalars, instead: Callable[[int, Value], int | None]) -> Region:
    """With its values added to `scalars`, or those that `instead` names in their place."""
    moved = scalars.include(region.values, instead)
    stores = tuple(store.renumbered(moved) for store in region.stores)
    return replace(region, values=tuple(scalars.values), stores=stores)


def operands_of(scalars: Scalars, position: int, *ops: str) -> tuple[int, ...]:
    """The arguments of a value if it is one of these ops, and none otherwise."""
    value = scalars.values[position]
    return value.args if isinstance(value, Apply) and value.op in ops else ()


def number_of(scalars: Scalars, position: int) -> float | None:
    value = scalars.values[position]
    return float(value.literal) if isinstance(value, Constant) and value.dtype != BOOL else None


def sources_of(scalars: Scalars, position: int, axis: Symbol) -> list[Value]:
    """A value and what it is computed from, down to the statistics along an axis."""
    values = scalars.values
    found = reachable([position], lambda x: () if is_statistic_along(values[x], axis) else values[x].args)
    return [values[x] for x in found]


def is_statistic_along(value: Value, axis: Symbol) -> TypeGuard[Reduce]:
    return isinstance(value, Reduce) and value.axis == axis


def is_same_along(scalars: Scalars, position: int, axis: Symbol) -> bool:
    sources = sources_of(scalars, position, axis)
    return all(is_statistic_along(each, axis) or axis not in symbols_in(each) for each in sources)


def scale_may_cross(cast: DType, operand: DType) -> bool:
    """Whether a row's scale may move across a cast, on its way out of a product's operand.

    That changes what the cast rounds. The error bound holds only for the product's own rounding to 16 bits.
    """
    return cast.is_float and (cast.bits >= FLOAT32.bits or (cast == operand and cast in HALVES))


def _unscaled_softmax(scalars: Scalars, value: Value) -> int | None:
    """(y - max(y)) * (sign * c), where y = x * sign  ->  x * c - max(x * c)

    Inductor turns the second into the first, for fear that `x * c - max` is contracted. Regions with a
    maximum are compiled without contraction, so they can keep what the user wrote, which streams.
    """
    if not (isinstance(value, Apply) and value.op in ("mul", "div")):
        return None
    match operands_of(scalars, value.args[0], "sub"):
        case (y, top) if signed := operands_of(scalars, y, "mul"):
            (x, sign), peak = signed, scalars.values[top]
        case _:
            return None
    if not isinstance(peak, Reduce) or (peak.combiner, peak.elements) != ("max", (y,)):
        return None
    scale = _scale(scalars, sign, value.args[1])
    if scale is None or not is_same_along(scalars, scale, peak.axis):
        return None
    scaled = scalars.apply(value.op, x, scale)
    return scalars.apply("sub", scaled, scalars.add(replace(peak, elements=(scaled,))))


def _scale(scalars: Scalars, sign: int, magnitude: int) -> int | None:
    """A factor c, given its sign and `sign * c`."""
    unit, size = number_of(scalars, sign), number_of(scalars, magnitude)
    if unit in (1, -1) and size is not None and size > 0:
        return scalars.constant(unit * size, scalars.dtype(magnitude))
    match operands_of(scalars, sign, "where"), operands_of(scalars, magnitude, "mul"):
        case (test, plus, minus), (first, scale) if first == sign:
            negated = operands_of(scalars, minus, "neg") == (plus,) or number_of(scalars, minus) == -1
            zero = scalars.constant(0, scalars.dtype(scale))
            tests_scale = operands_of(scalars, test, "ge") == (scale, zero)
            return scale if tests_scale and negated and number_of(scalars, plus) == 1 else None
    return None


def _same_on_both_sides(scalars: Scalars, value: Value) -> int | None:
    """where(c, x, x)  ->  x"""
    is_idle = isinstance(value, Apply) and value.op == "where" and value.args[1] == value.args[2]
    return value.args[1] if is_idle else None


def _chained(region: Region) -> Region:
    """a @ b + x + c @ d  ->  one accumulator that goes through both loops, plus x

    x may cancel the first product, so it moves only where eager rounds that to fewer bits than we keep.
    """
    uses = collections.Counter(arg for value in region.values for arg in value.args)
    uses.update(store.value for store in region.stores)
    scalars, private = Scalars(), set[int]()

    def joined(total: int, dot: Value) -> int | None:
        """A sum with one more product, which goes on from a product among its terms."""
        value = scalars.values[total]
        if total not in private or not isinstance(dot, Dot) or dot.addend is not None:
            return None
        if isinstance(value, Dot):
            is_alike = scalars.dtype(value.left) == scalars.dtype(dot.left)
            is_alike &= not (_is_outweighed(region, value) and _is_outweighed(region, dot))
            return scalars.add(replace(dot, addend=total)) if is_alike else None
        terms = operands_of(scalars, total, "add") if scalars.dtype(dot.left) != FLOAT32 else ()
        for term, other in (terms, terms[::-1]) if terms else ():
            if (longer := joined(term, dot)) is not None:
                private.add(longer)
                return scalars.apply("add", longer, other)
        return None

    def instead(position: int, value: Value) -> int:
        is_sum = isinstance(value, Apply) and value.op == "add"
        orders = (value.args, value.args[::-1]) if is_sum else ()
        sums = (joined(total, scalars.values[term]) for total, term in orders if term in private)
        new = next((each for each in sums if each is not None), None)
        new = scalars.add(value) if new is None else new
        private.update([new] if uses[position] == 1 else [])
        return new

    return rebuilt(region, scalars, instead)


def is_thin(depth: Expr | int, beside: Expr | int) -> bool:
    """Whether a product is better done in the epilogue of another, as an adapter's is beside its layer's."""
    depth, beside = sympify(depth), sympify(beside)
    return bool(depth.is_Integer and depth <= _THICKEST and not (beside.is_Integer and beside < 4 * depth))


def _with_thin_products(region: Region) -> Region:
    """A shallow product that has joined no accumulator is spared one of its own."""
    addends, values = {dot.addend for dot in region.dots.values()}, list(region.values)
    for position, dot in region.dots.items() if region.is_matmul else ():
        if dot.addend is None and position not in addends and region.values[dot.left].dtype.bits > 8:
            values[position] = replace(dot, thin=_is_outweighed(region, dot))
    return replace(region, values=tuple(values))


def _is_outweighed(region: Region, dot: Dot) -> bool:
    return any(is_thin(region.extents[dot.axis], region.extents[x.axis]) for x in region.dots.values())


def canonical(region: Region) -> Region:
    region = _with_thin_products(rewrite(_chained(region), _unscaled_softmax, _same_on_both_sides))
    feeding = (region.values[position] for position in region.needed_for(_centred(region)))
    may_differ = any(isinstance(value, Apply) and value.op in ("mul", "div") for value in feeding)
    return replace(region, exact=region.exact or may_differ)


def _centred(region: Region) -> Iterator[int]:
    """The values that their own maximum or mean is subtracted from.

    A product that is rounded on its way into the statistic, but is contracted with the subtraction, leaves a
    residue. That overflows the `exp` of a softmax, or the square of a variance.
    """
    values = region.values
    for position, value in enumerate(values):
        if isinstance(value, Reduce) and value.combiner in ("max", "min"):
            yield position
        if isinstance(value, Apply) and value.op == "exp":  # The maximum may come from another kernel.
            exponent = (values[each] for each in region.needed_for(value.args, through_accumulations=False))
            yield from (each.args[0] for each in exponent if isinstance(each, Apply) and each.op == "sub")
        is_square = isinstance(value, Apply) and value.op == "mul" and value.args[0] == value.args[1]
        if is_square and isinstance(deviation := values[value.args[0]], Apply) and deviation.op == "sub":
            centre = (values[each] for each in region.needed_for(deviation.args[1:]))
            yield from deviation.args[:1] if any(isinstance(each, Reduce) for each in centre) else ()


def may_contract(region: Region) -> bool:
    """Whether the compiler may fuse multiplications with additions.

    A rounded product of 16-bit numbers becomes a 16-bit multiplication, which would then lose its rounding.
    """
    values, narrow, products = region.values, set[int](), set[int]()
    for position, value in enumerate(values):
        op = value.op if isinstance(value, Apply) else None
        passed_on = value.args if isinstance(value, Cast) or op in ("neg", "abs", "where") else ()
        if value.dtype in HALVES or isinstance(value, Constant) or not narrow.isdisjoint(passed_on):
            narrow.add(position)
        is_of_narrow = op == "mul" and all(x in narrow or range_of(values, x) for x in value.args)
        if is_of_narrow or not products.isdisjoint(passed_on):
            products.add(position)
    terms = {
        x for value in values if isinstance(value, Apply) and value.op in ("add", "sub") for x in value.args
    }
    return not (region.exact or terms & narrow & products)


def may_approximate(region: Region) -> bool:
    """Whether each op that has a fast form is rounded to 16 bits before anything is stored.

    The statistics of a carried softmax are exempt, since its large terms have small exponents and errors.
    """
    is_carried = any(dot.peak is not None for dot in region.dots.values())
    stores = (store for store in region.stores if not (is_carried and store.axes == (region.rows,)))
    rounded = [i for i, x in enumerate(region.values) if isinstance(x, Cast) and x.dtype in HALVES]
    seen_in_full = region.needed_for(roots_of(stores), given=rounded)
    return not any(_has_a_fast_form(region.values[position]) for position in seen_in_full)


def _has_a_fast_form(value: Value) -> bool:
    if isinstance(value, Reduce):
        return value.combiner == "online_softmax"
    return isinstance(value, Apply) and OPS[value.op].approximate is not None
