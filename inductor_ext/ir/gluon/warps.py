"""A reduction with its levels spelled out, for a row that several warps share.

    shuffle within each warp ─▶ one partial a warp in shared memory ─▶ barrier ─▶ shuffle the partials

A tile here is one row folded up, with a line for each warp. Statistics that wait for each other are
computed online, so that all of a row's meet at the one barrier.
"""

from dataclasses import replace

from sympy import Expr, Symbol

from inductor_ext.ir import partials
from inductor_ext.ir.gluon import explicit
from inductor_ext.ir.partials import Partial
from inductor_ext.ir.program import Program, RowLayout, Shape, Type
from inductor_ext.ir.statistics import Statistics
from inductor_ext.ir.tiles import Function
from inductor_ext.ir.tiling import RowTiling
from inductor_ext.ir.walker import Walker
from inductor_ext.region.index import ZERO
from schedules.reduction import ReductionSchedule


def build_across_warps(function: Function, schedule: ReductionSchedule) -> Program:
    tiling = _WarpTiling(function.online(), schedule)
    tiling.statistics = _WarpStatistics(tiling.function, height=1)
    return replace(Walker(tiling).build(), layout=RowLayout(schedule.vector))


class _WarpTiling(RowTiling):
    def shape(self, width: int) -> Shape:
        return self.schedule.warps, width // self.schedule.warps

    def lanes(self, axis: Symbol, count: int) -> Expr:
        if axis == self.rows:
            return ZERO
        warps, width = self.shape(count)
        return self.builder.lanes("warp", warps, 0) * width + self.builder.lanes("columns", width, 1)


class _WarpStatistics(Statistics):
    @property
    def _folded_shape(self) -> None:
        """Each warp has a fold of its own."""

    def _of_rows(self, states: list[Partial]) -> list[Partial]:
        """A warp that lies past the row's end contributes the identity, as its padded lanes do."""
        builder, by_warp = self._builder, partials.flattened(states)
        slot = builder.constant("slot", explicit.SLOT, "0")
        buffers = [explicit.allocate(builder, "partials", x.type.dtype, (1, *x.type.shape)) for x in by_warp]
        for buffer, partial in zip(buffers, by_warp, strict=True):
            builder.effect("shared_store", buffer, slot, partial)
        gathered = [
            builder.emit("by_warp", Type(x.type.dtype, x.type.shape[:2]), "shared_load", x, slot)
            for x in buffers
        ]
        return super()._of_rows(partials.reduce(builder, partials.regrouped(gathered, states), 1))
