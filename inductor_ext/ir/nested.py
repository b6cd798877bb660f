"""A reduction with its levels spelled out, for a row that several warps share.

    shuffle within each warp ─▶ one partial a warp in shared memory ─▶ barrier ─▶ shuffle the partials

A tile here is one row folded up, with a line for each warp. Statistics that wait for each other are
computed online, so that all of a row's meet at the one barrier.
"""

from dataclasses import replace

from sympy import Expr, Symbol

from inductor_ext.ir import explicit, statistics
from inductor_ext.ir.program import Program, RowLayout, Shape, Type
from inductor_ext.ir.reduction import ReductionBuilder
from inductor_ext.ir.statistics import Partial
from inductor_ext.ir.tiles import Frame, Tiles
from inductor_ext.regions.region import ROW, Reduce, Region
from inductor_ext.regions.rewrites import in_fewest_passes
from schedules.reduction import ReductionSchedule


def build_nested_reduction(region: Region, schedule: ReductionSchedule, wide: bool) -> Program:
    program = _NestedBuilder(Frame.of(in_fewest_passes(region), wide), schedule).build()
    return replace(program, layout=RowLayout(schedule.vector))


class _NestedBuilder(ReductionBuilder):
    def __init__(self, frame: Frame, schedule: ReductionSchedule) -> None:
        super().__init__(frame, schedule)
        self.shape = schedule.warps, schedule.block_columns // schedule.warps

    def _lanes(self, axis: Symbol, start: Expr) -> Expr:
        builder, (warps, width) = self.builder, self.shape
        if axis != ROW:
            start += builder.lanes("warp", warps, 0) * width + builder.lanes("columns", width, 1)
        return builder.let(axis.name, start)

    def _across_warps(self, states: list[Partial]) -> list[Partial]:
        """A warp that lies past the row's end contributes the identity, as its padded lanes do."""
        builder, warps, partials = self.builder, self.shape[0], statistics.flattened(states)
        slot = builder.constant("slot", explicit.SLOT, "0")
        buffers = [explicit.allocate(builder, "partials", x.type.dtype, (1, warps, 1)) for x in partials]
        for buffer, partial in zip(buffers, partials, strict=True):
            builder.effect("shared_store", buffer, slot, partial)
        gathered = [
            builder.emit("by_warp", Type(buffer.type.dtype, (1, warps)), "shared_load", buffer, slot)
            for buffer in buffers
        ]
        return statistics.reduce(builder, statistics.regrouped(gathered, states), 1)

    @property
    def _summary_shape(self) -> Shape:
        return self.shape[0], 1

    def _summary(self, tiles: Tiles, reduce: Reduce) -> Partial:
        return statistics.summarise(
            self.builder, reduce.combiner, [self._elements(tiles, reduce, self.shape)], 1
        )

    def _condensed(self, state: Partial) -> Partial:
        return statistics.reduce(self.builder, [state], 1)[0]
