"""Turn what masks a softmax's scores into conditions on indices, from which its loop takes its bounds.

    softmax(where(j <= m + filled, x, -inf))  ->  softmax(x) along j, where 0 <= m + filled - j

What is not recognised stays pointwise work on the scores, which is as right and skips nothing.
"""

import math
from collections.abc import Iterator
from dataclasses import replace

from sympy import Expr, Integer, Symbol

from inductor_ext.region.dtypes import BOOL, INT32, INT64
from inductor_ext.region.index import Within, expand, symbol
from inductor_ext.region.region import Region, without_dead_values
from inductor_ext.region.scalars import Scalars
from inductor_ext.region.values import Apply, Cast, Constant, Dot, Load, Position, Reduce, Subscript, Value
from inductor_ext.transforms.rewrites import number_of, operands_of, rewrite

_AND, _OR, _NOT = (("logical_" + name, "bitwise_" + name) for name in ("and", "or", "not"))
_GAPS = {"ge": (1, 0), "gt": (1, -1), "le": (-1, 0), "lt": (-1, -1)}
"""A comparison of a and b holds where `sign * (a - b) + offset` is not negative."""
_LARGEST_OFFSET = 2**30


def with_masks_as_bounds(region: Region) -> Region:
    """For a region with one product that follows a running maximum."""
    region = rewrite(region, _test_of_a_choice, _folded)
    [product] = (dot for dot in region.dots.values() if dot.peak is not None)
    reader = _Reader(region, product.axis)
    [scores] = region.values[product.peak].elements  # type: ignore[index,union-attr]
    known = {test: truth for test, truth in reader.needed_tests(scores) if reader.take(test, truth)}

    scalars, mask, subscripts = reader.scalars, tuple(reader.mask), tuple(reader.subscripts)
    for_all_rows = tuple(each for each in mask if not each.index.has(region.rows))

    def masked(position: int, value: Value) -> int | None:
        if position in known:
            return scalars.constant(known[position], BOOL)
        if isinstance(value, Dot | Reduce) and value.axis == product.axis:
            return scalars.add(replace(value, mask=value.mask + mask, subscripts=subscripts))
        if isinstance(value, Load) and position == product.right and for_all_rows:
            return scalars.add(replace(value, mask=value.mask + for_all_rows, args=value.args + subscripts))
        return None

    moved = scalars.include(region.values, masked)
    stores = tuple(store.renumbered(moved) for store in region.stores)
    return rewrite(without_dead_values(replace(region, values=tuple(scalars.values), stores=stores)), _folded)


class _Reader:
    """Gathers the conditions, and a subscript for each one that depends on loaded numbers."""

    def __init__(self, region: Region, axis: Symbol) -> None:
        self._region, self._axis, self.scalars = region, axis, Scalars()
        self.scalars.include(region.values)
        self.mask: list[Within] = []
        self.subscripts: list[int] = []
        self._loaded: dict[Symbol, int] = {}

    def needed_tests(self, score: int) -> Iterator[tuple[int, bool]]:
        """Tests, each with the outcome without which a score is minus infinity."""
        scalars = self.scalars
        match scalars.values[score]:
            case Cast(dtype, (source,)) if dtype.is_float:
                yield from self.needed_tests(source)
            case Apply(_, "add" | "sub" as op, args):
                for arg in args if op == "add" else args[:1]:
                    yield from self.needed_tests(arg)
            case Apply(_, "mul" | "div", (x, factor)) if 0 < (number_of(scalars, factor) or 0) < math.inf:
                yield from self.needed_tests(x)
            case Apply(_, "where", (test, if_true, if_false)):
                for truth, kept, other in ((True, if_true, if_false), (False, if_false, if_true)):
                    if number_of(scalars, other) == -math.inf:
                        yield from self._parts(test, truth)
                        yield from self.needed_tests(kept)

    def _parts(self, test: int, truth: bool) -> Iterator[tuple[int, bool]]:
        if negated := operands_of(self.scalars, test, *_NOT):
            yield from self._parts(negated[0], not truth)
        elif both := operands_of(self.scalars, test, *(_AND if truth else _OR)):
            for part in both:
                yield from self._parts(part, truth)
        else:
            yield test, truth

    def take(self, test: int, truth: bool) -> bool:
        """Add the condition for a test's outcome, if that is a bound on the axis."""
        value = self.scalars.values[test]
        if not (isinstance(value, Apply) and value.op in _GAPS):
            return False
        (sign, offset), (a, b) = _GAPS[value.op], map(self._linear, value.args)
        if a is None or b is None:
            return False
        gap = sign * (a - b) + offset
        indices, loaded = expand(gap if truth else -gap - 1).as_independent(*self._loaded, as_Add=True)
        slope, bounds = indices.coeff(self._axis), self._region.space.bounds(indices)
        if slope not in (1, -1) or expand(indices - slope * self._axis).has(self._axis) or not bounds:
            return False
        low, high = bounds
        if loaded == 0:
            condition = Within(indices, expand(high + 1))
        else:
            # Beyond these limits the outcome is the same everywhere, so the loaded part is clamped to them.
            name = self._subscript(loaded, high + 1, expand(high - low + 2))
            condition = Within(expand(indices + name - high - 1), expand(high - low + 1))
        self.mask += self._region.space.unproved([condition]) if loaded == 0 else [condition]
        return True

    def _linear(self, position: int) -> Expr | None:
        """An integer as indices, and as multiples of symbols for what is the same for a whole block."""
        value = self.scalars.values[position]
        if value.dtype not in (INT32, INT64):
            return None
        if isinstance(value, Constant):
            return Integer(value.literal) if abs(int(value.literal)) <= _LARGEST_OFFSET else None
        if isinstance(value, Position) and not value.args:
            return value.index
        if self._region.spans[position] <= set(self._region.outer) and self._is_loaded(position):
            self._loaded[name := symbol(f"loaded{position}")] = position
            return name
        parts = [self._linear(arg) for arg in value.args]
        match value, parts:
            case Cast(), [Expr() as x] if value.dtype == INT64:
                return x
            case Apply(op="add" | "sub" as op), [Expr() as x, Expr() as y]:
                return x + y if op == "add" else x - y
            case Apply(op="mul"), [Expr() as x, Expr() as y] if x.is_Integer or y.is_Integer:
                return x * y
            case Apply(op="neg"), [Expr() as x]:
                return -x
        return None

    def _is_loaded(self, position: int) -> bool:
        return any(isinstance(self._region.values[x], Load) for x in self._region.needed_for([position]))

    def _subscript(self, loaded: Expr, offset: Expr, extent: Expr) -> Symbol:
        scalars, name = self.scalars, symbol(f"bound{len(self.subscripts)}")
        total = scalars.add(Position(INT64, expand(offset)))
        for each, factor in sorted(loaded.as_coefficients_dict().items(), key=str):
            term = scalars.cast(self._loaded[each], INT64)
            term = term if factor == 1 else scalars.apply("mul", term, scalars.constant(int(factor), INT64))
            total = scalars.apply("add", total, term)
        self.subscripts.append(scalars.add(Subscript(name, extent, (), (total,), clamped=True)))
        return name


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
