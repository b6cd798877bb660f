"""Index arithmetic: addresses and masks as sympy expressions, and what can be proved about them.

An expression is a polynomial in *axes*, which run over a known extent, *sizes*, which are known only
at launch, and `Quotient` and `Remainder` of such expressions. A proof that fails says nothing.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar, cast

import sympy
from sympy import Expr, Integer, Symbol

Index = tuple[Expr, ...]
ZERO, ONE = Integer(0), Integer(1)


class Quotient(sympy.Function):
    """`x // d`, rounded down. Where its value is used, x is not negative. Under a false mask it may be."""

    is_integer = True

    @classmethod
    def eval(cls, x: Expr, d: Expr) -> Expr | None:
        return x // d if x.is_Integer and d.is_Integer and d else None


class Remainder(sympy.Function):
    """`x % d`, likewise."""

    is_integer = True

    @classmethod
    def eval(cls, x: Expr, d: Expr) -> Expr | None:
        return x % d if x.is_Integer and d.is_Integer and d else None


def symbol(name: str) -> Symbol:
    return Symbol(name, integer=True)


def size_symbol(position: int) -> Symbol:
    return symbol(f"s{position}")


@dataclass(frozen=True)
class Within:
    """The condition `0 <= index < extent`. Every mask is a conjunction of these."""

    index: Expr
    extent: Expr


Mask = tuple[Within, ...]


def expand(expr: Expr | int) -> Expr:
    """A sum of products. Equal polynomials then compare equal."""
    expr = sympy.sympify(expr, strict=True)
    return expr if expr.is_Atom else _expand(expr)


@functools.lru_cache(maxsize=16384)
def _expand(expr: Expr) -> Expr:
    if isinstance(expr, Quotient | Remainder) or (expr.is_Pow and expr.base.is_Atom):
        return expr
    args = [expand(arg) for arg in expr.args]
    if expr.is_Add:
        return sympy.Add(*args)
    factors = [args[0]] * int(args[1]) if expr.is_Pow else args
    return sympy.Add(*(sympy.Mul(*terms) for terms in itertools.product(*map(sympy.Add.make_args, factors))))


def product(factors: Iterable[Expr]) -> Expr:
    return expand(sympy.Mul(*factors))


def contiguous_strides(shape: Sequence[Expr]) -> Index:
    return tuple(product(shape[dim + 1 :]) for dim in range(len(shape)))


def known_divisor(expr: Expr) -> int:
    """The largest integer that provably divides every value of an expression. Zero for zero."""
    return math.gcd(*(int(term.as_coeff_Mul()[0]) for term in sympy.Add.make_args(expand(expr))))


def known_nonnegative(size: Expr) -> bool:
    """For a polynomial in sizes, which are never negative."""
    return all(term.as_coeff_Mul()[0] >= 0 for term in sympy.Add.make_args(expand(size)))


def negative_terms(size: Expr) -> Expr:
    """Their sum, which is a lower bound of a polynomial in sizes."""
    return sympy.Add(*(term for term in sympy.Add.make_args(expand(size)) if term.as_coeff_Mul()[0] < 0))


@functools.lru_cache(maxsize=16384)
def _divided(size: Expr, divisor: Expr) -> Expr | None:
    """`size / divisor`, if that is a polynomial with whole coefficients."""
    if divisor.is_Add:
        ratio = sympy.cancel(size / divisor)
    else:
        ratio = sympy.Add(*(term / divisor for term in sympy.Add.make_args(size)))
    return expand(ratio) if all(sympy.denom(term) == 1 for term in sympy.Add.make_args(ratio)) else None


def ceiling(size: Expr, divisor: int) -> Expr:
    """`size / divisor`, rounded up."""
    return Space({}).divmod(size + divisor - 1, Integer(divisor))[0]


Method = TypeVar("Method", bound=Callable[..., Any])


def remembered(function: Method) -> Method:
    """Cache a function of a space and of expressions. Every layer of a model asks the same questions."""

    @functools.lru_cache(maxsize=16384)
    def cached(extents: tuple[tuple[Symbol, Expr], ...], *args: Any) -> Any:
        return function(Space(dict(extents)), *args)

    @functools.wraps(function)
    def call(space: "Space", *args: Any) -> Any:
        return cached(tuple(space.extents.items()), *(tuple(x) if isinstance(x, list) else x for x in args))

    return cast(Method, call)


class Space:
    """Axes with their extents. It builds expressions in their simplest form, and proves things of them."""

    def __init__(self, extents: Mapping[Symbol, Expr]) -> None:
        self.extents = dict(extents)

    @property
    def index(self) -> Index:
        """The generic point."""
        return tuple(map(self.at, self.extents))

    def at(self, axis: Symbol) -> Expr:
        """The generic index along an axis. One of a single element stays at zero."""
        return ZERO if self.extents[axis] == 1 else axis

    def edges(self, axes: Iterable[Symbol]) -> Mask:
        """True everywhere in the space, but not in a tile that hangs over its edge."""
        return tuple(Within(axis, self.extents[axis]) for axis in axes)

    def axes_of(self, expr: Expr) -> list[Symbol]:
        free = expr.free_symbols
        return [axis for axis in self.extents if axis in free]

    def terms(self, expr: Expr) -> dict[Expr, Expr]:
        """An expression as {part that varies with the axes: its coefficient}. The constant is under 1."""
        terms: dict[Expr, Expr] = {}
        for term in sympy.Add.make_args(expand(expr)):
            varying, coefficient = ONE, ONE
            for factor in sympy.Mul.make_args(term):
                if self.axes_of(factor):
                    varying *= factor
                else:
                    coefficient *= factor
            terms[varying] = terms.get(varying, ZERO) + coefficient
        return terms

    @remembered
    def bounds(self, expr: Expr) -> tuple[Expr, Expr] | None:
        """The least and the greatest value over the space, as polynomials in the sizes."""
        low = high = ZERO
        for varying, coefficient in self.terms(expr).items():
            if varying == 1:
                low, high = low + coefficient, high + coefficient
            elif (greatest := self._greatest(varying)) is None:
                return None
            else:
                falling = negative_terms(coefficient)
                low, high = low + falling * greatest, high + (coefficient - falling) * greatest
        return expand(low), expand(high)

    def _greatest(self, varying: Expr) -> Expr | None:
        if varying in self.extents:
            return self.extents[varying] - 1
        if isinstance(varying, Remainder):
            return varying.args[1] - 1
        if isinstance(varying, Quotient) and (bounds := self.bounds(varying.args[0])):
            greatest, divisor = bounds[1], varying.args[1]
            whole = _divided(expand(greatest + 1), divisor)
            return Quotient(greatest, divisor) if whole is None else whole - 1
        if varying.is_Mul or varying.is_Pow:
            factors = [self._greatest(arg) if self.axes_of(arg) else arg for arg in varying.args]
            return None if None in factors else expand(varying.func(*factors))
        return None

    def nonnegative(self, expr: Expr) -> bool:
        bounds = self.bounds(expr)
        return bounds is not None and known_nonnegative(bounds[0])

    def below(self, expr: Expr, extent: Expr) -> bool:
        bounds = self.bounds(expr)
        return bounds is not None and known_nonnegative(extent - 1 - bounds[1])

    @remembered
    def holds(self, condition: Within) -> bool:
        return self.nonnegative(condition.index) and self.below(condition.index, condition.extent)

    def unproved(self, mask: Iterable[Within]) -> Mask:
        return tuple(dict.fromkeys(condition for condition in mask if not self.holds(condition)))

    @remembered
    def divmod(self, x: Expr, divisor: Expr) -> tuple[Expr, Expr]:
        """`(x // divisor, x % divisor)`, with whole multiples of the divisor taken out of both.

        (64*m + n) // 32  ->  2*m + n // 32
        """
        if divisor == 1:
            return expand(x), ZERO
        whole, rest = ZERO, ZERO
        for varying, coefficient in self.terms(x).items():
            for part in (coefficient,) if divisor.is_Add else sympy.Add.make_args(coefficient):
                if varying == 1 and part.is_Integer and divisor.is_Integer:
                    whole, rest = whole + part // divisor, rest + part % divisor
                elif (multiple := _divided(part, divisor)) is not None:
                    whole += multiple * varying
                else:
                    rest += part * varying
        if not self.nonnegative(rest):
            return Quotient(expand(x), divisor), Remainder(expand(x), divisor)
        quotient, remainder = self._divide(expand(rest), divisor)
        return expand(whole + quotient), expand(remainder)

    def _divide(self, x: Expr, divisor: Expr) -> tuple[Expr, Expr]:
        """For an x that is never negative and has no whole multiples left."""
        if x == 0 or self.below(x, divisor):
            return ZERO, x
        terms = self.terms(x)
        for step in terms.values():
            # Where x = step*high + low with low < step, and step divides the divisor, low never carries.
            if step == 1 or (smaller := _divided(divisor, step)) is None:
                continue
            multiples = {varying: _divided(coefficient, step) for varying, coefficient in terms.items()}
            high = sum(multiple * varying for varying, multiple in multiples.items() if multiple is not None)
            low = expand(x - step * high)
            if self.holds(Within(low, step)):
                quotient, remainder = self.divmod(high, smaller)
                return quotient, step * remainder + low
        if isinstance(x, Quotient):
            return Quotient(x.args[0], expand(x.args[1] * divisor)), Remainder(x, divisor)
        if isinstance(x, Remainder) and (digits := _divided(x.args[1], divisor)) is not None:
            quotient, remainder = self.divmod(x.args[0], divisor)
            return self.divmod(quotient, digits)[1], remainder
        return Quotient(x, divisor), Remainder(x, divisor)

    @remembered
    def linearize(self, index: Sequence[Expr], strides: Sequence[Expr]) -> Expr:
        """The dot product, with digits that were split apart joined again.

        32*(n // 32) + n % 32  ->  n
        """
        expr = expand(sum((i * stride for i, stride in zip(index, strides, strict=True)), ZERO))
        while expr.has(Remainder) and (joined := self._join_digits(expr)) is not None:
            expr = joined
        return expr

    def _join_digits(self, expr: Expr) -> Expr | None:
        terms = self.terms(expr)
        for low, coefficient in terms.items():
            if not isinstance(low, Remainder):
                continue
            x, base = low.args
            above = self.divmod(x, base)[0]
            for high, weight in terms.items():
                if expand(weight - coefficient * base) != 0:
                    continue
                if high == above:
                    return expand(expr - weight * high + coefficient * (x - low))
                if isinstance(high, Remainder) and high.args[0] == above:
                    both = self.divmod(x, expand(base * high.args[1]))[1]
                    return expand(expr - weight * high + coefficient * (both - low))
        return None

    def delinearize(self, flat: Expr, shape: Sequence[Expr]) -> Index:
        """The index of the `flat`-th element of a row-major shape. `flat` must lie inside it."""
        digits = []
        for extent in reversed(shape[1:]):
            flat, digit = self.divmod(flat, extent)
            digits.append(digit)
        return (ZERO if shape[0] == 1 else flat, *reversed(digits))

    @remembered
    def simplify(self, expr: Expr) -> Expr:
        """Rebuild an expression after a substitution, which may have made its divisions exact."""
        if not expr.has(Quotient, Remainder):
            return expand(expr)
        args = [self.simplify(arg) for arg in expr.args]
        if isinstance(expr, Quotient | Remainder):
            return self.divmod(*args)[isinstance(expr, Remainder)]
        return self.linearize([expr.func(*args)], [ONE])

    @remembered
    def with_nonnegative_dividends(self, expr: Expr) -> Expr:
        """The same value, with whole divisors added to each dividend that could be negative in the space.

        (n - 5) // 4  ->  (n + 3) // 4 - 2
        """
        if not (self.axes_of(expr) and expr.has(Quotient, Remainder)):
            return expr
        args = [self.with_nonnegative_dividends(arg) for arg in expr.args]
        if not isinstance(expr, Quotient | Remainder):
            return expand(expr.func(*args))
        (x, divisor), bounds = args, self.bounds(args[0])
        assert bounds is not None
        deficit = -negative_terms(bounds[0])
        turns = ZERO if deficit == 0 else Quotient(expand(deficit + divisor - 1), divisor)
        shifted = expr.func(expand(x + turns * divisor), divisor)
        return expand(shifted - turns) if isinstance(expr, Quotient) else shifted

    @remembered
    def vector_width(self, address: Expr, mask: Mask, axis: Symbol, most: int) -> int:
        """How many neighbours along an axis provably form one aligned run in memory, under one mask."""
        is_divided = any(each.has(axis) for each in address.atoms(Quotient, Remainder))
        if not is_divided and expand(address - axis).has(axis):  # Its stride is not one.
            return 1
        width, lane = most, symbol("lane")

        def is_run(expr: Expr) -> bool:
            return not (start := expand(expr - lane)).has(lane) and known_divisor(start) % width == 0

        while width > 1:
            groups = ceiling(self.extents[axis], width)
            space = Space(self.extents | {axis: groups, lane: Integer(width)})
            spread = {axis: width * axis + lane}
            indices = [space.simplify(condition.index.xreplace(spread)) for condition in mask]
            if is_run(space.simplify(address.xreplace(spread))) and all(
                not index.has(lane) or (is_run(index) and known_divisor(condition.extent) % width == 0)
                for index, condition in zip(indices, mask, strict=True)
            ):
                break
            width //= 2
        return width
