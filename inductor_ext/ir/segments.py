"""Cut a loop's axis into the segments that one tile of rows has to go through.

keys in a window:   skipped | masked | unmasked interior | masked | skipped
"""

from dataclasses import dataclass

from sympy import Expr, Integer

from inductor_ext.ir import partials
from inductor_ext.ir.partials import Partial
from inductor_ext.ir.tiles import Tiles
from inductor_ext.ir.tiling import Steps, Tiling
from inductor_ext.region.index import ZERO, Quotient, Space
from inductor_ext.transforms.nest import Loop, direction


@dataclass(frozen=True)
class Segment:
    first: Expr
    stop: Expr
    masked: bool = True
    only_step: int | None = None
    """It is one step of this width, and needs no loop."""
    reads_to_stop: bool = False
    """Its last step loads nothing from `stop` on. What lies there, in a cache, may be stale and NaN."""


def segments_of(tiling: Tiling, loop: Loop, steps: Steps, scope: Tiles) -> list[Segment]:
    extent = tiling.extents[loop.axis]
    if steps.once:
        return [Segment(ZERO, extent, only_step=steps.width)]
    if steps.unrolled:
        starts = map(Integer, range(0, int(extent), steps.width))
        return [Segment(x, extent, bool(loop.ends or x + steps.width > extent), steps.width) for x in starts]
    if steps.tail:
        whole_steps, _ = Space({}).divmod(extent, Integer(steps.width))
        whole = tiling.builder.let(f"whole_{loop.axis}", whole_steps * steps.width)
        return [Segment(ZERO, whole, masked=False)] * (whole != 0) + [
            Segment(whole, extent, True, steps.tail)
        ]
    if loop.ends or steps.unmasked_interior:
        return _within_bounds(tiling, loop, steps, scope)
    return [Segment(ZERO, extent)] * (extent != 0)


def _within_bounds(tiling: Tiling, loop: Loop, steps: Steps, scope: Tiles) -> list[Segment]:
    builder, rows, extent = tiling.builder, tiling.rows, tiling.extents[loop.axis]
    space = tiling.function.region.space
    starts = [each for each in loop.starts if not space.nonnegative(-each)]
    ends = [each for each in loop.ends if not space.nonnegative(each - extent)]
    last_row = scope.corner[rows] + tiling.height - 1
    if is_loaded := any(each.has(*tiling.function.subscripts) for each in ends):
        last_row = builder.extreme("last_row", "minimum", last_row, tiling.extents[rows] - 1)
    reads_to_stop = is_loaded and tiling.function.region.for_all_rows(loop.bounding) != loop.bounding

    def furthest(bounds: list[Expr], side: int) -> list[Expr]:
        """Each at the tile's row where it is least, for a side of -1, or greatest."""
        is_last = (direction(each, rows) == side for each in bounds)
        at = ({rows: last_row if last else scope.corner[rows]} for last in is_last)
        return [over_rows(each, side) for each in map(scope.at, bounds, at)]

    def over_rows(bound: Expr, side: int) -> Expr:
        """One that is loaded for each row follows no direction, so the tile's rows are compared."""
        if not (bound.free_symbols and (value := builder.index("bound", bound)).type.shape):
            return bound
        [extreme] = partials.reduce(builder, [Partial("max" if side > 0 else "min", (value,))], 0)
        return builder.as_index(builder.reshape(extreme.fields[0], ()))

    def whole_steps(name: str, indices: list[Expr]) -> Expr:
        """The greatest of some indices and zero, rounded down."""
        index = builder.extreme(name, "maximum", ZERO, *indices) if indices else ZERO
        return builder.let(name, Quotient(index, Integer(steps.width)) * steps.width)

    first = whole_steps("start", furthest(starts, -1))
    stop = builder.extreme("stop", "minimum", extent, *furthest(ends, 1))
    if not steps.unmasked_interior:
        return [Segment(first, stop, reads_to_stop=reads_to_stop)]
    inner_first = whole_steps("inner_start", [each + steps.width - 1 for each in furthest(starts, 1)])
    inner_end = builder.extreme("inner_stop", "minimum", extent, *furthest(ends, -1))
    inner_stop = whole_steps("inner_stop", [inner_first, inner_end])
    before = [Segment(first, builder.extreme("stop", "minimum", inner_first, stop))] if starts else []
    after = Segment(inner_stop, stop, reads_to_stop=reads_to_stop)
    return [*before, Segment(inner_first, inner_stop, masked=False), after]
