"""How a matmul's product is cut into tiles, and in which order blocks take them."""

from sympy import Expr, Integer, Symbol

from inductor_ext.ir.program import Value
from inductor_ext.ir.tiles import Frame, overhang
from inductor_ext.regions.index import ZERO, Quotient, Remainder, ceiling, expand, known_divisor, symbol
from inductor_ext.regions.region import BATCH, M, N
from schedules.matmul import MatmulSchedule

Point = dict[Symbol, Expr]


class Tiling:
    def __init__(self, frame: Frame, schedule: MatmulSchedule) -> None:
        self.frame, self.builder, self.schedule, self.tile = frame, frame.builder, schedule, schedule.tile
        region, self.extents = frame.region, frame.region.space.extents
        self.width = self.tile.block_n // schedule.accumulators
        self.slice_width = self.width // schedule.epilogue_slices
        blocks = {M: self.tile.block_m} | dict.fromkeys(region.columns, self.width)
        blocks |= {dot.depth: self.tile.block_k for dot in region.dots.values()}
        self.reach = self.extents | {axis: overhang(self.extents[axis], x) for axis, x in blocks.items()}
        self.tiles_m = ceiling(self.extents[M], self.tile.block_m)
        self.tiles_along = {column: ceiling(self.extents[column], self.width) for column in region.columns}
        self.tiles_n = expand(sum(self.tiles_along.values(), ZERO))
        self.blocks = expand(self.extents[BATCH] * self.tiles_m * self.tiles_n)

    def position(self, block: Expr) -> tuple[Point, Expr]:
        """A block's batch and first row, and the number of its tile among all the columns."""
        tiles = expand(self.tiles_m * self.tiles_n)
        batch, block = self.frame.peel_off("batch", block, self.extents[BATCH], tiles)
        tile_m, tile_n = self._tile_position(block)
        return {BATCH: batch, M: tile_m * self.tile.block_m}, tile_n

    def coordinates(self, corner: Point, width: int, column: Symbol = N) -> Point:
        builder = self.builder
        return corner | {
            M: builder.let("m", corner[M] + builder.lanes("rows", self.tile.block_m, 0)),
            column: builder.let("n", corner[column] + builder.lanes("columns", width, 1)),
        }

    def slices(self, product: Value) -> list[Value]:
        slices = [product]
        while len(slices) < self.schedule.epilogue_slices:
            slices = [half for whole in slices for half in self.builder.halves(whole)]
        return slices

    def _tile_position(self, block: Expr) -> tuple[Expr, Expr]:
        """Blocks go down a band of `group_m` rows of tiles, column by column, and then to the next band."""
        builder, group = self.builder, self.schedule.group_m
        if self.tiles_m == 1 or self.tiles_n == 1:
            return (ZERO, block) if self.tiles_m == 1 else (block, ZERO)
        if group == 1:
            return self.frame.peel_off("tile_m", block, self.tiles_m, self.tiles_n)
        bands = ceiling(self.tiles_m, group)
        band, block = self.frame.peel_off("band", block, bands, expand(group * self.tiles_n))
        height = Integer(group)
        if known_divisor(self.tiles_m) % group:
            rest = builder.index("rows_left", self.tiles_m - band * group)
            height = symbol(builder.apply("minimum", rest, builder.index("group", group), name="height").name)
        return (
            builder.let("tile_m", band * group + Remainder(block, height)),
            builder.let("tile_n", Quotient(block, height)),
        )
