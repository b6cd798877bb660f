"""Turn what masks a softmax's scores into conditions on indices, from which its loop takes its bounds.

    softmax(where(j <= m + filled, x, -inf))  ->  softmax(x) along j, where 0 <= m + filled - j

What is not recognised stays pointwise work on the scores, which is as right and skips nothing.
"""

import functools
import math
from dataclasses import dataclass, replace

from sympy import Expr, Integer, Symbol

from inductor_ext.region.dtypes import BOOL, FLOAT8S, INT32, INT64, DType
from inductor_ext.region.index import ZERO, Within, expand, symbol
from inductor_ext.region.region import Region, without_dead_values
from inductor_ext.region.scalars import Scalars
from inductor_ext.region.values import (
    Apply,
    Cast,
    Constant,
    Dot,
    Load,
    Position,
    Reduce,
    Subscript,
    Value,
    symbols_in,
)
from inductor_ext.transforms.nest import nest_of
from inductor_ext.transforms.rewrites import number_of, operands_of, rebuilt, rewrite

_AND, _OR, _NOT = (("logical_" + name, "bitwise_" + name) for name in ("and", "or", "not"))
_GAPS = {"ge": (1, 0), "gt": (1, -1), "le": (-1, 0), "lt": (-1, -1)}
"""A comparison of a and b holds where `sign * (a - b) + offset` is not negative."""
_LONGEST, _LARGEST_INDEX = Integer(2**24), 2**28


Outcomes = frozenset[tuple[int, bool]]
"""Tests, each with the outcome without which some value is absent."""


def with_masks_as_bounds(region: Region, is_gradient: bool = False) -> Region:
    """For the loop along the keys. A key is masked by a score of -inf, or by a weight of zero.

    In a gradient, a masked weight stays zero whatever multiplies it, though that could be NaN.
    """
    region = rewrite(region, _test_of_a_choice, _test_of_a_distance, _folded)
    [loop] = nest_of(region)[0].loops
    reader, absences = _Reader(region, loop.axis), _Absences(region, is_gradient)
    tests = frozenset.intersection(*(absences.of(region.values[each]) for each in loop.results))
    remains = {test: reader.take(test, truth) for test, truth in _with_their_parts(region, tests).items()}

    scalars, mask, subscripts = reader.scalars, tuple(reader.mask), tuple(reader.subscripts)
    for_all_rows = tuple(each for each in mask if not each.index.has(region.rows, *reader.of_each_row))
    shared = tuple(x for x in subscripts if symbols_in(scalars.values[x]).isdisjoint(reader.of_each_row))
    # Unused values must not be multiplied. Unused keys do no harm, but their pages need not exist.
    right_operands = {
        x.right
        for x in region.dots.values()
        if x.axis == loop.axis or _is_gathered_along(region, x.right, loop.axis)
    }

    def masked(position: int, value: Value) -> int | None:
        if position in remains:
            return remains[position]
        if isinstance(value, Dot | Reduce) and value.axis == loop.axis:
            return scalars.add(replace(value, mask=value.mask + mask, subscripts=subscripts))
        if isinstance(value, Load) and position in right_operands and for_all_rows:
            return scalars.add(replace(value, mask=value.mask + for_all_rows, args=value.args + shared))
        return None

    return rewrite(without_dead_values(rebuilt(region, scalars, masked)), _folded)


def _is_gathered_along(region: Region, operand: int, axis: Symbol) -> bool:
    return any(axis in region.spans[subscript] for subscript in region.values[operand].args)


class _Absences:
    """For each value, the outcomes without which it is zero, and those without which it is -inf."""

    def __init__(self, region: Region, is_gradient: bool) -> None:
        self._region, self._is_gradient, self._scalars = region, is_gradient, Scalars()
        self._scalars.include(region.values)
        self._unless: dict[float, list[Outcomes]] = {0: [], -math.inf: []}
        for value in region.values:
            for absent, known in self._unless.items():
                known.append(self._outcomes(value, absent))

    def of(self, accumulation: Value) -> Outcomes:
        """Those without which a key adds nothing to it."""
        match accumulation:
            case Dot(peak=int(peak)):
                return self.of(self._region.values[peak])
            case Dot(left=term) | Reduce(combiner="sum", elements=(term,)):
                return self._unless[0][term]
            case Reduce(combiner="max" | "online_softmax", elements=(score,)):
                return self._unless[-math.inf][score]
        return frozenset()

    def _outcomes(self, value: Value, absent: float) -> Outcomes:
        known, scalars, absorbs = self._unless[absent], self._scalars, self._is_gradient and not absent
        match value:
            case Cast(dtype, (x,)) if dtype.is_float and dtype not in FLOAT8S:  # Those saturate.
                return known[x]
            case Apply(_, "where", (test, x, fill)) if number_of(scalars, fill) == absent:
                return known[x] | {(test, True)}
            case Apply(_, "where", (test, fill, x)) if number_of(scalars, fill) == absent:
                return known[x] | {(test, False)}
            case Apply(_, "add" | "sub" as op, (x, y)) if absent:
                return known[x] | known[y] if op == "add" else known[x]
            case Apply(_, "add" | "sub" | "where", (*_, x, y)):
                return known[x] & known[y]
            case Apply(_, "mul", (x, y)) if absorbs:
                return known[x] | known[y]
            case Apply(_, "fma", (x, y, z)) if absorbs:
                return (known[x] | known[y]) & known[z]
            case Apply(_, "div" | "neg", (x, *_)) if absorbs:
                return known[x]
            case Apply(_, "exp", (x,)) if absorbs:
                return self._unless[-math.inf][x]
            case Apply(_, "mul" | "div", (x, factor)) if 0 < (number_of(scalars, factor) or 0) < math.inf:
                return known[x]
            case Apply(_, "div", (x, count)) if not absent and _is_a_size(self._region, count):
                return known[x]
        return frozenset()


def _with_their_parts(region: Region, tests: Outcomes) -> dict[int, bool]:
    """If `a and b` has to be true, so have both."""
    outcomes = dict(sorted(tests))
    for position in range(max(outcomes, default=0), -1, -1):
        if position in outcomes and isinstance(test := region.values[position], Apply):
            truth = outcomes[position]
            if test.op in _NOT or test.op in (_AND if truth else _OR):
                outcomes |= dict.fromkeys(test.args, truth != (test.op in _NOT))
    return dict(sorted(outcomes.items()))


@dataclass(frozen=True)
class _Affine:
    """An integer as a small index, plus a value that all of a row's keys share. That may be any integer."""

    index: Expr
    shared: int | None = None


class _Reader:
    """Gathers the conditions, and a subscript for each one that depends on loaded numbers."""

    def __init__(self, region: Region, axis: Symbol) -> None:
        self._region, self._axis, self.scalars = region, axis, Scalars()
        self.scalars.include(region.values)
        self.mask: list[Within] = []
        self.subscripts: list[int] = []
        self.of_each_row: set[Symbol] = set()
        """The names of those that differ from row to row."""
        self._loaded_for_rows: set[int] = set()
        self._affine: list[_Affine | None] = []
        for position in range(len(region.values)):
            self._affine.append(self._as_affine(position))

    def take(self, test: int, truth: bool) -> int | None:
        """If a test's outcome bounds the axis, add that condition, and return what is left of the test."""
        scalars, value = self.scalars, self.scalars.values[test]
        if not (isinstance(value, Apply) and value.op in _GAPS):
            return None
        (sign, offset), sides = _GAPS[value.op], [self._unwidened(arg) for arg in value.args]
        a, b = (self._affine[side] for side in sides)
        if a is None or b is None:
            return None
        gap = sign * (a.index - b.index) + offset
        indices, sign = (expand(gap), sign) if truth else (expand(-gap - 1), -sign)
        slope, bounds = indices.coeff(self._axis), self._region.space.bounds(indices)
        if slope not in (1, -1) or expand(indices - slope * self._axis).has(self._axis) or not bounds:
            return None
        (low, high), outcome = bounds, scalars.constant(truth, BOOL)
        if a.shared is None and b.shared is None:
            self.mask += self._region.space.unproved([Within(indices, expand(high + 1))])
            return outcome

        # Beyond these limits the outcome is the same everywhere, so the shared part is clamped to them.
        name, extent = symbol(f"bound{len(self.subscripts)}"), expand(high - low + 2)
        total = scalars.add(Position(INT64, expand(high + 1)))
        for side, op in zip((a, b)[::sign], ("add", "sub"), strict=True):
            total = total if side.shared is None else scalars.apply(op, total, self._limited(side.shared))
        if (is_exact := self._cannot_wrap([a, b])) is not None:
            # Otherwise nothing is skipped and the test decides, in which a small side then counts as zero.
            total = scalars.apply("where", is_exact, total, scalars.add(Position(INT64, extent)))
            zero = scalars.constant(0, scalars.dtype(value.args[0]))
            args = (zero if side.shared is None else x for side, x in zip((a, b), value.args, strict=True))
            outcome = scalars.apply("where", is_exact, outcome, scalars.apply(value.op, *args))
        if not self._loaded_for_rows.isdisjoint(self._region.needed_for([test])):
            self.of_each_row.add(name)
        self.subscripts.append(scalars.add(Subscript(name, extent, (), (total,), clamped=True)))
        self.mask.append(Within(expand(indices + name - high - 1), expand(high - low + 1)))
        return outcome

    def _limited(self, shared: int) -> int:
        """In int64, and so far from its limits that no sum of the bound's overflows."""
        scalars, limit = self.scalars, float(_safe_magnitude(INT64))
        return scalars.apply("minimum", scalars.apply("maximum", scalars.cast(shared, INT64), -limit), limit)

    def _cannot_wrap(self, sides: list[_Affine]) -> int | None:
        """Whether the shared parts are so small that `row + reach` is a true sum. None if none is needed."""
        scalars, shared = self.scalars, [side for side in sides if side.shared is not None]
        if len(shared) == 1 and shared[0].index == 0:
            return None
        tests: list[int] = []
        for part in (side.shared for side in sides if side.shared is not None):
            limit = float(_safe_magnitude(scalars.dtype(part)))
            tests += scalars.apply("ge", part, -limit), scalars.apply("le", part, limit)
        return functools.reduce(functools.partial(scalars.apply, "logical_and"), tests)

    def _unwidened(self, position: int) -> int:
        value = self.scalars.values[position]
        return value.args[0] if isinstance(value, Cast) and self._is_widened(value) else position

    def _is_widened(self, cast: Cast) -> bool:
        return (self.scalars.dtype(cast.args[0]), cast.dtype) == (INT32, INT64)

    def _as_affine(self, position: int) -> _Affine | None:
        region, value = self._region, self._region.values[position]
        if value.dtype not in (INT32, INT64):
            return None
        found = self._from_arguments(value)
        is_small = found is not None and self._is_small(found.index)
        if region.spans[position] <= set(region.outer) and not (found and is_small and found.shared is None):
            return _Affine(ZERO, position)
        if not is_small and region.spans[position] <= {*region.outer, region.rows}:
            self._loaded_for_rows.add(position)
            return _Affine(ZERO, position)
        return found if is_small else None

    def _from_arguments(self, value: Value) -> _Affine | None:
        """The shared part wraps around as the value itself would."""
        scalars, parts = self.scalars, [self._affine[arg] for arg in value.args]

        def shared(op: str, *operands: int | None) -> int | None:
            if all(each is None for each in operands):
                return None
            return scalars.apply(
                op, *(scalars.constant(0, value.dtype) if x is None else x for x in operands)
            )

        match value, parts:
            case Constant(), _:
                return _Affine(Integer(value.literal))
            case Position(), []:
                # A size that is no axis's extent is a number like any other, and may stand for "unlimited".
                is_known = value.index.free_symbols <= symbols_in(self._region.axes)
                return _Affine(value.index) if is_known or self._region.space.axes_of(value.index) else None
            case Cast(), [_Affine(shared=None) as x]:
                return x
            case Apply(op="add" | "sub" as op), [_Affine() as x, _Affine() as y]:
                return _Affine(
                    x.index + y.index if op == "add" else x.index - y.index, shared(op, x.shared, y.shared)
                )
            case Apply(op="neg"), [_Affine() as x]:
                return _Affine(-x.index, shared("neg", x.shared))
            case Apply(op="mul"), [_Affine() as x, _Affine(Integer() as factor, None)] | [
                _Affine(Integer() as factor, None),
                _Affine() as x,
            ]:
                scaled = x.shared is not None and scalars.apply("mul", x.shared, float(factor))
                return _Affine(expand(x.index * factor), None if x.shared is None else scaled)
        return None

    def _is_small(self, index: Expr) -> bool:
        """At any sizes that attention can have, it is far below the limits of an int32."""
        bounds, sizes = self._region.space.bounds(index), dict.fromkeys(self._region.size_symbols, _LONGEST)
        return bounds is not None and all(abs(each.xreplace(sizes)) < _LARGEST_INDEX for each in bounds)


def _is_a_size(region: Region, position: int) -> bool:
    """Whether a float is the dynamic length of an axis, which is not zero if anything is computed."""
    while isinstance(value := region.values[position], Cast):
        position = value.args[0]
    return isinstance(value, Position) and value.index in region.extents.values()


def _safe_magnitude(dtype: DType) -> int:
    """Two such numbers and an index add up without overflow, and one of them outweighs any index."""
    return 2 ** (dtype.bits - 3)


def _truth_of(scalars: Scalars, position: int) -> bool | None:
    value = scalars.values[position]
    return value.literal == "True" if isinstance(value, Constant) and value.dtype == BOOL else None


def _folded(scalars: Scalars, value: Value) -> int | None:
    """What is left of a mask once the outcomes of its tests are known."""
    if isinstance(value, Cast) and value.dtype.is_float and number_of(scalars, value.args[0]) == 0:
        return scalars.add(Constant(value.dtype, value.dtype.literal(0)))
    if not isinstance(value, Apply):
        return None
    truths = [_truth_of(scalars, arg) for arg in value.args]
    if value.op == "where" and truths[0] is not None:
        return value.args[1 if truths[0] else 2]
    if value.op in _NOT and truths[0] is not None:
        return scalars.constant(not truths[0], BOOL)
    for slot, arg in enumerate(value.args if len(value.args) == 2 else ()):
        is_idle = truths[slot] is (value.op in _AND) and value.op in (*_AND, *_OR)
        if is_idle or (value.op == "add" and number_of(scalars, arg) == 0):
            return value.args[1 - slot]
    return None


def _test_of_a_choice(scalars: Scalars, value: Value) -> int | None:
    """where(test, 1, 0) == 0  ->  not test, as for a mask that was made by `tril` of ones"""
    if isinstance(value, Cast) and value.dtype == BOOL:
        choice, is_equality = value.args[0], False
    elif isinstance(value, Apply) and value.op in ("eq", "ne") and number_of(scalars, value.args[1]) == 0:
        choice, is_equality = value.args[0], value.op == "eq"
    else:
        return None
    match operands_of(scalars, choice, "where"):
        case (test, one, zero) if (number_of(scalars, one), number_of(scalars, zero)) == (1, 0):
            return scalars.apply("logical_not", test) if is_equality else test
    return None


def _test_of_a_distance(scalars: Scalars, value: Value) -> int | None:
    """|gap| <= w  ->  gap <= w and -gap <= w, for integers"""
    if not (isinstance(value, Apply) and value.op in _GAPS) or scalars.dtype(value.args[0]) not in (
        INT32,
        INT64,
    ):
        return None
    if not (gap := operands_of(scalars, value.args[0], "abs")):
        return None
    sides = (scalars.apply(value.op, each, value.args[1]) for each in (*gap, scalars.apply("neg", *gap)))
    return scalars.apply("logical_and" if value.op in ("le", "lt") else "logical_or", *sides)
