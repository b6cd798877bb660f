"""Renumber a product's columns so that those which its epilogue combines are neighbours.

A rotary embedding pairs column n with n + 32, which takes a tile of 64, and in decoding leaves too few tiles
to fill the chip. In the order 0, 32, 1, 33, ... a tile of two will do. A weight that lies along K is read as
well in any order of its columns. The stores are scattered, which costs little for a few rows.
"""

from dataclasses import replace

from sympy import Integer

from inductor_ext.region.region import Region
from inductor_ext.region.values import Reduce, Swap
from inductor_ext.transforms.packed.repeats import streamed
from inductor_ext.transforms.splitting import reindexed
from schedules.matmul import FEW_ROWS


def with_neighbours_swapped(region: Region) -> Region:
    """For a region of one branch. It stays as it is unless all its swaps have one distance."""
    space, rows = region.space, region.extents[region.rows]
    swaps = {(x.axis, x.distance) for x in region.values if isinstance(x, Swap)}
    is_reduced = any(isinstance(x, Reduce) for x in region.values)
    if len(swaps) != 1 or is_reduced or not (rows.is_Integer and rows <= FEW_ROWS):
        return region
    [(axis, distance)] = swaps
    weights = (streamed(region, dot.right, dot.columns, dot.axis) for dot in region.dots.values())
    lie_along_k = all(space.terms(x.load.address).get(x.depth) == 1 for x in weights)
    if region.extents[axis] % (2 * distance) != 0 or not lie_along_k:
        return region
    pair, side = space.divmod(axis, Integer(2))
    run, place = space.divmod(pair, Integer(distance))
    column = 2 * distance * run + distance * side + place
    region = reindexed(region, {axis: region.extents[axis]}, {axis: column})
    values = (replace(x, distance=1) if isinstance(x, Swap) else x for x in region.values)
    return replace(region, values=tuple(values))
