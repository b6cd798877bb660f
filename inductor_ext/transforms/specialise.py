"""Facts that are known only at launch, folded into a region.

A kernel is fast when its pointers are aligned and its strides are multiples of a vector. Neither is
guarded on: each launch looks, and runs the variant of the region that is true of it.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import sympy
from sympy import Expr, Symbol

from inductor_ext.region.index import ZERO, Quotient, Remainder, known_divisor
from inductor_ext.region.notation import evaluate, spell
from inductor_ext.region.region import Region
from inductor_ext.region.values import expressions, map_expressions

_LARGEST_NARROW_INDEX = 2**31 - 2**20
"""Leaves room for the lanes of a tile that hang over an edge."""


@dataclass(frozen=True)
class Variant:
    region: Region
    divisors: tuple[int, ...]
    """The kernel receives each size divided by this, and multiplies it back, which tells Triton too."""
    wide: bool
    """Indices are 64 bits wide."""

    def arguments(self, sizes: Sequence[int]) -> tuple[int, ...]:
        return tuple(size // divisor for size, divisor in zip(sizes, self.divisors, strict=True))


def specialise(region: Region, sizes: Sequence[int], aligned: Sequence[bool] | None = None) -> Variant:
    """`aligned` has an entry for each input and output. Without it, the traced alignments hold."""
    region = _without_division_by_zero(region, sizes)
    wanted = _useful_divisors(region)
    divisors = tuple(
        divisor if size % divisor == 0 else 1 for size, divisor in zip(sizes, wanted, strict=True)
    )
    greatest = region.bind(sizes)
    greatest |= {
        axis: max(evaluate(extent, greatest) - 1, 0) for axis, extent in region.space.extents.items()
    }
    wide = any(_magnitude(index, greatest) > _LARGEST_NARROW_INDEX for index in _indices(region))
    flags = tuple(aligned or (tensor.aligned for tensor in region.tensors))
    return Variant(_substituted(region, divisors, flags), divisors, wide)


def _without_division_by_zero(region: Region, sizes: Sequence[int]) -> Region:
    """An index is divided by zero only where it counts the elements of an empty tensor, so none uses it."""
    values = region.bind(sizes)
    for division in _divisions(region):
        if evaluate(division.args[1], values) == 0:
            region = map_expressions(region, lambda expr, idle=division: expr.xreplace({idle: ZERO}))  # type: ignore[misc]
            return _without_division_by_zero(region, sizes)
    return region


@functools.lru_cache(maxsize=4096)
def _divisions(region: Region) -> tuple[Expr, ...]:
    """Each comes after those within it."""
    found = {part for expr in expressions(region) for part in expr.atoms(Quotient, Remainder)}
    return tuple(sorted(found, key=lambda part: (part.count(Quotient) + part.count(Remainder), spell(part))))


@functools.lru_cache(maxsize=4096)
def _substituted(region: Region, divisors: tuple[int, ...], aligned: tuple[bool, ...]) -> Region:
    scaled = {size: size * divisor for size, divisor in region.bind(divisors).items() if divisor > 1}
    if scaled:
        space = map_expressions(region, lambda expr: expr.xreplace(scaled)).space
        region = map_expressions(
            region, lambda expr: space.simplify(expr.xreplace(scaled)) if expr.has(*scaled) else expr
        )
    tensors = tuple(
        replace(tensor, aligned=flag) for tensor, flag in zip(region.tensors, aligned, strict=True)
    )
    return replace(region, inputs=tensors[: len(region.inputs)], outputs=tensors[len(region.inputs) :])


@functools.lru_cache(maxsize=4096)
def _useful_divisors(region: Region) -> tuple[int, ...]:
    """For each size, the divisor that would widen an access. A count of rows has none."""
    space, divisors = region.space, dict.fromkeys(region.size_symbols, 1)
    for access in region.accesses:
        vector = region.tensor_of(access).dtype.vector
        terms = space.terms(access.address)
        contiguous = {varying for varying, stride in terms.items() if stride == 1}
        extents = [condition.extent for condition in access.mask if condition.index in contiguous]
        for size in (*terms.values(), *extents) if contiguous else ():
            if known_divisor(size) % vector:
                for name in size.free_symbols:
                    divisors[name] = max(divisors[name], vector)
    if region.invariant:
        divisors |= dict.fromkeys(space.extents[region.rows].free_symbols, 1)
    return tuple(divisors.values())


@functools.lru_cache(maxsize=4096)
def _indices(region: Region) -> frozenset[Expr]:
    """Every index that the kernel computes. A dividend may be shifted by up to its divisor and its size."""
    whole = set(expressions((region.axes, region.values, region.stores)))
    divided = {sympy.Add(*division.args, evaluate=False) for division in _divisions(region)}
    return frozenset(whole | divided | set(region.size_symbols))


def _magnitude(expr: Expr, greatest: dict[Symbol, int]) -> int:
    """At least an index's absolute value, in whichever order its terms are added."""
    if expr.is_Atom:
        return abs(int(expr)) if expr.is_Integer else greatest[expr]
    if isinstance(expr, Quotient | Remainder):
        x, divisor = _magnitude(expr.args[0], greatest), max(evaluate(expr.args[1], greatest), 1)
        return x // divisor if isinstance(expr, Quotient) else min(x, divisor - 1)
    parts = [_magnitude(arg, greatest) for arg in expr.args]
    return sum(parts) if expr.is_Add else parts[0] ** parts[1] if expr.is_Pow else math.prod(parts)
