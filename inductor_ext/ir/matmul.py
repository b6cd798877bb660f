"""The program of a matmul: pick a tile, loop over K, run the epilogue."""

from sympy import Expr, Integer

from inductor_ext.ir.program import Program, Type, Value
from inductor_ext.ir.tiles import Frame, Tiles, overhang
from inductor_ext.regions.index import (
    ZERO,
    Quotient,
    Remainder,
    Space,
    ceiling,
    expand,
    known_divisor,
    symbol,
)
from inductor_ext.regions.region import BATCH, Dot, K, Load, M, N, Region
from schedules.matmul import MatmulSchedule
from schedules.units import ITEM_BYTES, next_power_of_two

_MMA_DEPTH_BYTES = 32
_SHALLOWEST_DOT = 16


def build_matmul(region: Region, schedule: MatmulSchedule, wide: bool) -> Program:
    return _MatmulBuilder(Frame.of(region, wide), schedule).build()


class _MatmulBuilder:
    def __init__(self, frame: Frame, schedule: MatmulSchedule) -> None:
        self.frame, self.builder, self.schedule, self.tile = frame, frame.builder, schedule, schedule.tile
        self.extents = frame.region.space.extents
        blocks = {BATCH: 1, M: self.tile.block_m, N: self.tile.block_n, K: self.tile.block_k}
        self.reach = self.extents | {
            axis: overhang(self.extents[axis], block) for axis, block in blocks.items()
        }
        self.tiles_m = ceiling(self.extents[M], self.tile.block_m)
        self.tiles_n = ceiling(self.extents[N], self.tile.block_n)

    def build(self) -> Program:
        builder, tile, region = self.builder, self.tile, self.frame.region
        tiles = expand(self.tiles_m * self.tiles_n)
        batch, block = self.frame.peel_off("batch", builder.program_id(), self.extents[BATCH], tiles)
        tile_m, tile_n = self._tile_position(block)
        rows = builder.let("m", tile_m * tile.block_m + builder.lanes("rows", tile.block_m, 0))
        columns = builder.let("n", tile_n * tile.block_n + builder.lanes("columns", tile.block_n, 1))
        at = {BATCH: batch, M: rows, N: columns}

        [(position, dot)] = ((i, value) for i, value in enumerate(region.values) if isinstance(value, Dot))
        slices = [self._product(dot, at)]
        while len(slices) < self.schedule.epilogue_slices:
            slices = [half for whole in slices for half in builder.halves(whole)]
        width = tile.block_n // len(slices)
        for number, product in enumerate(slices):
            if len(slices) > 1:
                first = tile_n * tile.block_n + number * width
                columns = builder.let("n", first + builder.lanes("columns", width, 1))
            epilogue = Tiles(self.frame, at | {N: columns}, self.reach, {position: product})
            for store in region.stores:
                epilogue.store(store)
        return Program(builder.finish(), expand(self.extents[BATCH] * tiles), tile.warps, tile.stages)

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

    def _product(self, dot: Dot, at: dict[Expr, Expr]) -> Value:
        builder, tile, depth = self.builder, self.tile, self.extents[K]
        total = builder.constant("acc", Type(dot.dtype, (tile.block_m, tile.block_n)), "0")
        peel = self.schedule.peel_tail and known_divisor(depth) % tile.block_k > 0
        stop, tail = depth, ZERO
        if peel:
            steps, tail = Space({}).divmod(depth, Integer(tile.block_k))
            stop = builder.let("k_whole", steps * tile.block_k)

        def step(start: Expr, accumulator: Value) -> list[Value]:
            return [self._step(dot, at, start, tile.block_k, accumulator, masked=not peel)]

        if stop != 0:
            [total] = builder.loop("k", stop, tile.block_k, [total], step)
        if peel:
            operand = self.frame.region.values[dot.args[0]]
            shallowest = max(_SHALLOWEST_DOT, _MMA_DEPTH_BYTES // ITEM_BYTES[operand.dtype])
            width = max(next_power_of_two(int(tail)), shallowest) if tail.is_Integer else tile.block_k
            total = self._step(dot, at, stop, width, total, masked=True)
        return total

    def _step(
        self, dot: Dot, at: dict[Expr, Expr], start: Expr, width: int, accumulator: Value, masked: bool
    ) -> Value:
        """Multiply `width` columns of A by as many rows of B."""
        operands = []
        shapes = (self.tile.block_m, width), (width, self.tile.block_n)
        for name, arg, shape, dim in zip("ab", dot.args, shapes, (1, 0), strict=True):
            k = start + self.builder.lanes(f"{name}_k", width, dim)
            load = self.frame.region.values[arg]
            assert isinstance(load, Load)
            tiles = Tiles(self.frame, at | {K: k}, self.reach, unmasked=None if masked else K)
            operands.append(tiles.load(load, name, shape))
        return self.builder.emit("acc", accumulator.type, "dot", *operands, accumulator, attribute=dot.tf32)
