"""Start a matmul's weights on their way to L2, while the kernel before it is still running.

L2 is where the whole chip's writes meet, so this is safe even for a tensor that is still being written.
"""

from collections.abc import Sequence

from sympy import Integer

from inductor_ext.ir.program import Value
from inductor_ext.ir.tiles import Point
from inductor_ext.ir.tiling import Tiling, overhang
from inductor_ext.region.index import ZERO, Space, ceiling
from inductor_ext.region.values import Load
from inductor_ext.transforms.nest import Branch
from inductor_ext.transforms.packed.repeats import coarsened
from schedules.units import LINE_BYTES, next_power_of_two


def prefetch_weights(tiling: Tiling, branch: Branch, corner: Point) -> Sequence[Value]:
    """One lane for each cache line of the right operands. An address that rests on a load has to wait."""
    region, chaining = tiling.function.region, tiling.function.chaining
    assert chaining is not None
    for dot in (dot for loop in branch.loops for dot in loop.dots.values()):
        depth, extent = chaining.prefetched_depth, region.extents[dot.axis]
        depth = min(depth, next_power_of_two(int(extent))) if extent.is_Integer else depth
        spans = {dot.axis: depth, dot.columns: tiling.width}
        for load in (region.values[position] for position in region.needed_for([dot.right])):
            if not isinstance(load, Load) or load.args or not spans.keys() <= load.address.free_symbols:
                continue
            load, runs = coarsened(region, load, tuple(spans.items()))
            tiles, strides = tiling.scope(corner), region.space.terms(load.address)
            for dim, (axis, run) in enumerate(runs):
                span, reach = spans[axis] // run, ceiling(overhang(region.extents[axis], spans[axis]), run)
                step = min(8 * LINE_BYTES // load.dtype.bits, span) if strides.get(axis) == 1 else 1
                start, _ = Space({}).divmod(corner.get(axis, ZERO), Integer(run))
                lanes = tiling.builder.lanes(f"ahead_{axis}", span // step, dim)
                tiles = tiles.within(axis, start, start + step * lanes, reach, ())
            tiles.prefetch(load)
    return ()
