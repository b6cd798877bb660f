"""Start a matmul's weights on their way to L2, while the kernel before it is still running.

L2 is where the whole chip's writes meet, so this is safe even for a tensor that is still being written.
"""

from collections.abc import Sequence

from sympy import Integer

from inductor_ext.ir.program import Value
from inductor_ext.ir.tiles import Point
from inductor_ext.ir.tiling import MatmulTiling, overhang
from inductor_ext.region.index import ZERO, Space, ceiling
from inductor_ext.region.values import Load
from inductor_ext.transforms.nest import Branch
from inductor_ext.transforms.repeats import coarsened
from schedules.units import next_power_of_two

_LINE_BITS = 1024


def prefetch_weights(tiling: MatmulTiling, branch: Branch, corner: Point) -> Sequence[Value]:
    """One lane for each cache line that the first steps load for their right operands."""
    region, tile = tiling.frame.region, tiling.schedule.tile
    for dot in next((loop.dots.values() for loop in branch.loops if loop.dots), ()):
        spans = {dot.axis: tile.block_k * next_power_of_two(tile.stages - 1), dot.columns: tiling.width}
        for load in (region.values[position] for position in region.needed_for([dot.right])):
            if not (
                isinstance(load, Load)
                and not load.args
                and load.address.has(dot.axis)
                and load.address.has(dot.columns)
            ):
                continue
            load, runs = coarsened(region, load, tuple(spans.items()))
            tiles, strides = tiling.scope(corner), region.space.terms(load.address)
            for dim, (axis, run) in enumerate(runs):
                span, reach = spans[axis] // run, ceiling(overhang(region.extents[axis], spans[axis]), run)
                step = min(_LINE_BITS // load.dtype.bits, span) if strides.get(axis) == 1 else 1
                start, _ = Space({}).divmod(corner.get(axis, ZERO), Integer(run))
                lanes = tiling.builder.lanes(f"ahead_{axis}", span // step, dim)
                tiles = tiles.within(axis, start, start + step * lanes, reach, ())
            tiles.prefetch(load)
    return ()
