"""Cut a loop's axis into the stretches that one tile of rows has to go through.

keys in a window:   skipped | masked | unmasked interior | masked | skipped
"""

from dataclasses import dataclass

from sympy import Expr, Integer

from inductor_ext.ir.tiles import Tiles
from inductor_ext.ir.tiling import Steps, Tiling
from inductor_ext.region.index import ZERO, Quotient, Space
from inductor_ext.transforms.nest import Loop, direction


@dataclass(frozen=True)
class Stretch:
    first: Expr
    stop: Expr
    masked: bool = True
    only_step: int | None = None
    """It is one step of this width, and needs no loop."""


def stretches_of(tiling: Tiling, loop: Loop, steps: Steps, scope: Tiles) -> list[Stretch]:
    extent = tiling.extents[loop.axis]
    if steps.once:
        return [Stretch(ZERO, extent, only_step=steps.width)]
    if steps.tail:
        whole_steps, _ = Space({}).divmod(extent, Integer(steps.width))
        whole = tiling.builder.let(f"whole_{loop.axis}", whole_steps * steps.width)
        return [Stretch(ZERO, whole, masked=False)] * (whole != 0) + [
            Stretch(whole, extent, True, steps.tail)
        ]
    if loop.ends or steps.unmasked_interior:
        return _within_bounds(tiling, loop, steps, scope)
    return [Stretch(ZERO, extent)] * (extent != 0)


def _within_bounds(tiling: Tiling, loop: Loop, steps: Steps, scope: Tiles) -> list[Stretch]:
    builder, rows, extent = tiling.builder, tiling.rows, tiling.extents[loop.axis]
    space = tiling.frame.region.space
    starts = [each for each in loop.starts if not space.nonnegative(-each)]
    ends = [each for each in loop.ends if not space.nonnegative(each - extent)]

    def furthest(bounds: list[Expr], side: int) -> list[Expr]:
        """Each at the tile's row where it is least, for a side of -1, or greatest."""
        is_last = (direction(each, rows) == side for each in bounds)
        at = ({rows: scope.corner[rows] + (tiling.height - 1) * last} for last in is_last)
        return list(map(scope.at, bounds, at))

    def whole_steps(name: str, indices: list[Expr]) -> Expr:
        """The greatest of some indices and zero, rounded down."""
        index = builder.extreme(name, "maximum", ZERO, *indices) if indices else ZERO
        return builder.let(name, Quotient(index, Integer(steps.width)) * steps.width)

    first = whole_steps("start", furthest(starts, -1))
    stop = builder.extreme("stop", "minimum", extent, *furthest(ends, 1))
    if not steps.unmasked_interior:
        return [Stretch(first, stop)]
    inner_first = whole_steps("inner_start", [each + steps.width - 1 for each in furthest(starts, 1)])
    inner_end = builder.extreme("inner_stop", "minimum", extent, *furthest(ends, -1))
    inner_stop = whole_steps("inner_stop", [inner_first, inner_end])
    before = [Stretch(first, builder.extreme("stop", "minimum", inner_first, stop))] if starts else []
    return [*before, Stretch(inner_first, inner_stop, masked=False), Stretch(inner_stop, stop)]
