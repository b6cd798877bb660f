"""Find the loads that read each element for a run of indices, as of packed weights and their groups' scales.

Such a load is made once for each run, which makes it contiguous, and is then spread over the tile.

    w[n * 2048 + k // 2]  ->  w[n * 2048 + k], for half as many k
"""

import functools
from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

from sympy import Expr, Integer, Symbol

from inductor_ext.region.index import Quotient, Space, Within, ceiling, expand, known_divisor, symbol
from inductor_ext.region.region import Region
from inductor_ext.region.values import Load

_LONGEST_RUN = 256
"""No tile has a longer side."""
Runs = tuple[tuple[Symbol, int], ...]


@functools.lru_cache(maxsize=4096)
def coarsened(region: Region, load: Load, widths: Runs) -> tuple[Load, Runs]:
    """For each axis, the longest run up to its width, and the load in which that axis counts runs.

    The lanes of a run that lie past a mask's end get its element too, and not zero.
    """
    space, runs = region.space, []
    for axis, run in widths:
        is_divided = any(each.has(axis) for each in load.address.atoms(Quotient))
        if not is_divided or any(axis in region.spans[each] for each in load.args):
            run = 1
        while run > 1 and not (coarse := _for_runs(space, load, axis, run)):
            run //= 2
        if run > 1 and coarse:
            load, space = coarse, Space(space.extents | {axis: ceiling(space.extents[axis], run)})
        runs.append((axis, run))
    return load, tuple(runs)


def loads_for(region: Region, roots: Iterable[int]) -> list[Load]:
    values = (region.values[i] for i in region.needed_for(roots, through_accumulations=False))
    return [value for value in values if isinstance(value, Load)]


class Stream(NamedTuple):
    """What an operand reads from memory, step by step."""

    load: Load
    outer: Symbol
    depth: Symbol
    packed: int
    """How many of the operand's elements there are for each one that is loaded."""
    depth_run: int
    """How many neighbours along the depth read the same one."""


def streamed(region: Region, operand: int, outer: Symbol, axis: Symbol) -> Stream:
    """Among what an operand is computed from, the load that moves with the most axes, and most bytes.

    An operand that comes from an inner product streams that one's right operand.
    """
    for position in region.needed_for([operand], through_accumulations=False):
        if (inner := region.dots.get(position)) and inner.columns == axis:
            return streamed(region, inner.right, inner.axis, axis)
    streams, loads = [], loads_for(region, [operand])
    for load in loads:
        coarse, ((_, across), (_, along)) = coarsened(
            region, load, ((outer, _LONGEST_RUN), (axis, _LONGEST_RUN))
        )
        readings = sum(each.input == load.input for each in loads)
        streams.append(Stream(coarse, outer, axis, max(across * along // readings, 1), along))
    return max(
        streams, key=lambda x: (len(region.space.axes_of(x.load.address)), x.load.dtype.bits / x.packed)
    )


def _for_runs(space: Space, load: Load, axis: Symbol, run: int) -> Load | None:
    lane = symbol("lane")
    fine = Space(space.extents | {axis: ceiling(space.extents[axis], run), lane: Integer(run)})

    def by_run(expr: Expr) -> Expr:
        return fine.simplify(expr.xreplace({axis: run * axis + lane}))

    mask = []
    for condition in load.mask:
        index, extent = by_run(condition.index), condition.extent
        if index.has(lane):
            if (first := expand(index - lane)).has(lane) or known_divisor(first) % run:
                return None
            index, extent = expand(first / run), ceiling(extent, run)
        mask.append(Within(index, extent))
    address = by_run(load.address)
    return None if address.has(lane) else replace(load, address=address, mask=tuple(mask))
