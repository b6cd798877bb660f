"""Sum along K in another order, so that the codes of one byte are neighbours and it is loaded once.

    cat([w & 15, w >> 4], -1) has byte j at k = j and at k = j + K/2  ->  they become k = 2j and k = 2j + 1

The halves may also be those of each group. Whatever else is read along K follows the same order.
"""

import functools
from collections.abc import Iterator
from dataclasses import replace

from sympy import Expr, Integer, Symbol

from inductor_ext.region.index import ONE, Remainder, Space, Within, expand
from inductor_ext.region.region import Region
from inductor_ext.region.scalars import Scalars
from inductor_ext.region.values import (
    Constant,
    Dot,
    Inside,
    Load,
    Position,
    Subscript,
    Value,
    map_indices,
    symbols_in,
)
from inductor_ext.transforms.packed.repeats import loads_for
from inductor_ext.transforms.rewrites import rewrite

_PIECE_COUNTS = (2, 4, 8)


def with_pieces_interleaved(region: Region) -> Region:
    """Wherever that leaves one load of a tensor that the pieces of a `cat` each read."""
    for axis, count, length in dict.fromkeys(
        (dot.axis, *pieces) for dot in region.dots.values() for pieces in _pieces(region, dot)
    ):
        changed = rewrite(region, functools.partial(_interleaved, region.space, axis, count, length))
        if _items_read(changed) < _items_read(region):
            return changed
    return region


def _pieces(region: Region, dot: Dot) -> Iterator[tuple[int, int]]:
    """The count and the length of equal pieces that the right operand chooses between along K."""
    edge, depth = region.space.edges([dot.axis]), region.extents[dot.axis]
    checks = (x for value in region.values if isinstance(value, Subscript) for x in value.mask)
    has_partial_checks = any(dot.axis in symbols_in(each) and each not in edge for each in checks)
    # An FP8 product's scales have to hold throughout a step.
    if dot.scales or has_partial_checks or not depth.is_Integer:
        return
    for value in (region.values[position] for position in region.needed_for([dot.right])):
        for condition in value.mask if isinstance(value, Inside) else ():
            _, place = condition.index.as_coeff_Add()
            is_in_groups = isinstance(place, Remainder) and place.args[0] == dot.axis
            period, length = place.args[1] if is_in_groups else depth, condition.extent
            is_even = period / length in _PIECE_COUNTS and length != 1 and depth % period == 0
            if (is_in_groups or place == dot.axis) and is_even:
                yield int(period / length), int(length)


def _items_read(region: Region) -> int:
    """How many loads the right operands make of tensors that hold integers."""
    loads = loads_for(region, [dot.right for dot in region.dots.values()])
    return sum(not load.dtype.is_float for load in loads)


def _interleaved(
    space: Space, axis: Symbol, count: int, length: int, scalars: Scalars, value: Value
) -> int | None:
    """A value that reads the index becomes a choice by `k % count` among what it is in each piece."""
    if not (isinstance(value, Load | Inside | Position) and axis in symbols_in(value)):
        return None
    item, piece = space.divmod(axis, Integer(count))
    group, place = space.divmod(item, Integer(length))
    olds = ((group * count + number) * length + place for number in range(count))
    chosen, *others = (_at(space, axis, expand(old), scalars, value) for old in olds)
    for number, other in enumerate(others, 1):
        if other != chosen:
            chosen = scalars.apply(
                "where", scalars.add(Inside((Within(piece - number, ONE),))), other, chosen
            )
    return chosen


def _at(space: Space, axis: Symbol, index: Expr, scalars: Scalars, value: Load | Inside | Position) -> int:
    """The end of the axis stays where it is."""

    def moved(expr: Expr) -> Expr:
        return space.simplify(expr.xreplace({axis: index}))

    if isinstance(value, Position):
        return scalars.add(map_indices(value, moved))
    along = [each for each in value.mask if each.index.has(axis) and each not in space.edges([axis])]
    conditions = space.unproved(Within(moved(each.index), each.extent) for each in along)
    if any(space.below(x.index, Integer(0)) or space.nonnegative(x.index - x.extent) for x in conditions):
        return scalars.add(Constant(value.dtype, value.dtype.literal(0)))
    mask = (*conditions, *(each for each in value.mask if each not in along))
    return scalars.add(replace(map_indices(value, moved), mask=mask))
