"""The program of a matmul: pick a tile, loop over K, run the epilogue."""

from sympy import Expr, Integer, Symbol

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


class Tiling:
    """How a matmul's product is cut into tiles, and in which order blocks take them."""

    def __init__(self, frame: Frame, schedule: MatmulSchedule) -> None:
        self.frame, self.builder, self.schedule, self.tile = frame, frame.builder, schedule, schedule.tile
        self.extents = frame.region.space.extents
        blocks = {BATCH: 1, M: self.tile.block_m, N: self.tile.block_n, K: self.tile.block_k}
        self.reach = self.extents | {
            axis: overhang(self.extents[axis], block) for axis, block in blocks.items()
        }
        self.tiles_m = ceiling(self.extents[M], self.tile.block_m)
        self.tiles_n = ceiling(self.extents[N], self.tile.block_n)
        self.blocks = expand(self.extents[BATCH] * self.tiles_m * self.tiles_n)

    def corner(self, block: Expr) -> dict[Symbol, Expr]:
        """The first element of a block's tile."""
        tiles = expand(self.tiles_m * self.tiles_n)
        batch, block = self.frame.peel_off("batch", block, self.extents[BATCH], tiles)
        tile_m, tile_n = self._tile_position(block)
        return {BATCH: batch, M: tile_m * self.tile.block_m, N: tile_n * self.tile.block_n}

    def coordinates(self, corner: dict[Symbol, Expr], width: int) -> dict[Symbol, Expr]:
        builder = self.builder
        return corner | {
            M: builder.let("m", corner[M] + builder.lanes("rows", self.tile.block_m, 0)),
            N: builder.let("n", corner[N] + builder.lanes("columns", width, 1)),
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


class _MatmulBuilder(Tiling):
    def build(self) -> Program:
        builder, tile, region = self.builder, self.tile, self.frame.region
        corner = self.corner(builder.program_id())
        [(position, dot)] = ((i, value) for i, value in enumerate(region.values) if isinstance(value, Dot))
        slices = self.slices(self._product(dot, self.coordinates(corner, tile.block_n)))
        width = tile.block_n // len(slices)
        for number, product in enumerate(slices):
            at = self.coordinates(corner | {N: corner[N] + number * width}, width)
            epilogue = Tiles(self.frame, at, self.reach, {position: product})
            for store in region.stores:
                epilogue.store(store)
        return Program(builder.finish(), self.blocks, tile.warps, tile.stages)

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
