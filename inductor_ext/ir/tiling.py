"""What a schedule means for a nest: which tile a block takes, and in what steps it goes along each loop."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from sympy import Expr, Integer, Symbol

from inductor_ext.ir.program import Program, Shape, Value
from inductor_ext.ir.statistics import Statistics, StatisticsByThread
from inductor_ext.ir.tiles import Function, Point, Tiles
from inductor_ext.region.index import (
    ONE,
    ZERO,
    Quotient,
    Remainder,
    Space,
    Within,
    ceiling,
    expand,
    known_divisor,
    product,
    symbol,
)
from inductor_ext.region.values import Dot, Load, Store
from inductor_ext.transforms.nest import Loop, nest_of, walk
from inductor_ext.transforms.packed.planes import planes_of
from inductor_ext.transforms.rows import rows_of
from schedules.matmul import SMALLEST_SIDE, MatmulSchedule, takes_planes
from schedules.nested import NestedSchedule, inner_step
from schedules.reduction import ReductionSchedule
from schedules.units import next_power_of_two, round_up

MMA_DEPTH_BITS = 256
_STATISTIC_ELEMENTS_PER_WARP = 1024


def overhang(extent: Expr, block: int) -> Expr:
    """How far whole blocks can reach along an axis."""
    if extent.is_Integer:
        return Integer(round_up(int(extent), block))
    return extent if known_divisor(extent) % block == 0 else extent + block


@dataclass(frozen=True)
class Steps:
    width: int
    held: int | None = None
    """There is no loop: this many slices lie side by side in registers, and later passes use them again."""
    early_loads: Sequence[int] = ()
    """No load moves above a barrier or a store, so a pass over held slices starts these first."""
    stages: int = 1
    tail: int | None = None
    """The last, partial step has this width and runs after the loop, which then needs no mask."""
    once: bool = False
    """One step covers the axis, so there is no loop."""
    unrolled: bool = False
    """The steps follow each other with no loop, so that all their loads can be in flight at once."""
    unmasked_interior: bool = False
    """The steps in which every condition holds for every row get a loop of their own, with no masks."""
    backwards: bool = False
    read_backs: Sequence[Store] = ()
    awaited: bool = False
    eviction: Mapping[Load, str] = field(default_factory=dict)
    peeled: tuple[Expr, int] | None = None
    """For a row of odd length: its start in memory, and the vector that its body is aligned to."""


class Tiling:
    """A block takes `height` rows, and `slices` slices of the columns if its branch has any."""

    spreads_vectors = False
    accumulates_in_registers = True

    def __init__(
        self, function: Function, warps: int, height: int, slice_width: int, slices: int = 1, group: int = 1
    ) -> None:
        self.function, self.builder, self.extents = function, function.builder, function.region.extents
        self.height, self.width, self.slices = height, slice_width * slices, Steps(slice_width, held=slices)
        self.statistics, function.warps, self._group = Statistics(function, height), warps, group
        self.rows, nest = function.region.rows, nest_of(function.region)
        self.walks_rows = any(loop.axis == self.rows for branch in nest for loop in branch.loops)
        self._tiles_down = self.tiles_down()
        self.tiles_across = {
            x: ceiling(self.extents[x.columns], self.width) if x.columns else ONE for x in nest
        }
        self._across = expand(sum(self.tiles_across.values(), ZERO))
        self.blocks = self.blocks_of(self._across)

    def tiles_down(self) -> Expr:
        return ONE if self.walks_rows else ceiling(self.extents[self.rows], self.height)

    def blocks_of(self, across: Expr) -> Expr:
        return product(
            [*(self.extents[axis] for axis in self.function.region.outer), self._tiles_down, across]
        )

    def program(self, first_blocks: tuple[Expr, ...]) -> Program:
        function, body = self.function, self.builder.finish()
        descriptors = tuple(function.descriptors.values())
        return Program(
            body, self.blocks, function.warps, 1, descriptors=descriptors, first_blocks=first_blocks
        )

    def steps(self, loop: Loop) -> Steps:
        return Steps(self.height if loop.axis == self.rows else self.slices.width)

    def planes(self, dot: Dot, depth: int) -> int:
        """How many products a step of this depth is taken in, or 0 if it is not unpacked in pairs."""
        return 0

    def position(self, block: Expr, across: Expr | None = None) -> tuple[Point, Expr]:
        """A block's outer indices and first row, and its tile's number among so many, or all, columns."""
        corner, outer, across = {}, self.function.region.outer, across or self._across
        for number, axis in enumerate(outer):
            inner = product([*(self.extents[x] for x in outer[number + 1 :]), self._tiles_down, across])
            corner[axis], block = self._peel_off(axis.name, block, self.extents[axis], inner)
        down, across = self._tile_position(block, across)
        return corner | {self.rows: down * self.height}, across

    def scope(self, corner: Point) -> Tiles:
        """Where only the outer axes are bound."""
        region = self.function.region
        return Tiles(
            self.function, corner, {axis: corner[axis] for axis in region.outer}, region.space.extents
        )

    def with_rows(self, corner: Point, body: Callable[[Tiles], Sequence[Value]]) -> Sequence[Value]:
        """Run a block's work in a scope that has its rows, unless it goes down them in a loop."""
        scope, reach = self.scope(corner), overhang(self.extents[self.rows], self.height)
        return body(
            scope if self.walks_rows else self.along(scope, self.rows, corner[self.rows], self.height, reach)
        )

    def first_block(self, across: Expr) -> Expr:
        """A block whose tile has this number among the columns."""
        return (
            across * min(self._group, self._tiles_down)
            if self._tiles_down.is_Integer
            else across * self._group
        )

    def _peel_off(self, name: str, block: Expr, count: Expr, inner: Expr) -> tuple[Expr, Expr]:
        """Split a block's number into one of `count` outer positions and one of `inner` inner ones."""
        if count == 1:
            return ZERO, block
        outer, rest = Space({}).divmod(block, self.builder.let(f"blocks_per_{name}", inner))
        return self.builder.let(name, outer), self.builder.let(f"block_in_{name}", rest)

    def _tile_position(self, block: Expr, across: Expr) -> tuple[Expr, Expr]:
        """Blocks go down a band of `group` rows of tiles, column by column, and then to the next band."""
        builder, group, down = self.builder, self._group, self._tiles_down
        if down == 1 or across == 1:
            return ZERO if down == 1 else block, ZERO if across == 1 else block
        if group == 1:
            return self._peel_off("tile_m", block, down, across)
        band, block = self._peel_off("band", block, ceiling(down, group), expand(group * across))
        height = Integer(group)
        if known_divisor(down) % group:
            height = builder.extreme("height", "minimum", down - band * group, height)
        return builder.let("tile_m", band * group + Remainder(block, height)), builder.let(
            "tile_n", Quotient(block, height)
        )

    def shape(self, width: int) -> Shape:
        return self.height, width

    def lanes(self, axis: Symbol, count: int) -> Expr:
        """A block's only row is a scalar."""
        if axis == self.rows:
            return self.builder.lanes("rows", count, 0) if count > 1 else ZERO
        return self.builder.lanes("columns", count, 1)

    def along(self, scope: Tiles, axis: Symbol, start: Expr, width: int, reach: Expr) -> Tiles:
        """An inner scope, with `width` indices along an axis."""
        index = self.builder.let(axis.name, start + self.lanes(axis, width))
        tiles = scope.within(axis, start, index, reach, self.shape(1 if axis == self.rows else width))
        return replace(tiles, spread=axis) if self.spreads_vectors and axis != self.rows else tiles

    def store_whole(self, scope: Tiles, stores: Sequence[Store]) -> None:
        """Stores whose axes a scope has bound already."""
        for store in stores:
            scope.store(store)


class MatmulTiling(Tiling):
    def __init__(self, function: Function, schedule: MatmulSchedule) -> None:
        self.schedule, tile, slices = schedule, schedule.tile, schedule.epilogue_slices
        self.accumulates_in_registers = schedule.instruction != "tcgen05"
        super().__init__(
            function,
            tile.warps,
            tile.block_m,
            tile.block_n // schedule.accumulators // slices,
            slices,
            schedule.group_m,
        )

    def program(self, first_blocks: tuple[Expr, ...]) -> Program:
        uses_wgmma = self.schedule.instruction == "wgmma"
        return replace(super().program(first_blocks), stages=self.schedule.tile.stages, uses_wgmma=uses_wgmma)

    def steps(self, loop: Loop) -> Steps:
        tile, extent = self.schedule.tile, self.extents[loop.axis]
        if not any(each.dots for each in walk([loop])):
            # A loop that only reads rows takes wide steps, since each one waits for memory.
            widest = max(tile.warps * _STATISTIC_ELEMENTS_PER_WARP // tile.block_m, SMALLEST_SIDE)
            return Steps(min(widest, next_power_of_two(int(extent))) if extent.is_Integer else widest)
        if not loop.dots:
            return super().steps(loop)
        tail = None
        if self.schedule.peel_tail and known_divisor(extent) % tile.block_k and not loop.ends:
            tail = tile.block_k
            if extent.is_Integer and not loop.statistics:
                bits = self.function.region.values[next(iter(loop.dots.values())).left].dtype.bits
                tail = max(
                    next_power_of_two(int(extent) % tile.block_k), SMALLEST_SIDE, MMA_DEPTH_BITS // bits
                )
        return Steps(tile.block_k, tail=tail, awaited=self.schedule.awaited)

    def planes(self, dot: Dot, depth: int) -> int:
        count = planes_of(self.function.region, dot)
        return count if takes_planes(count, depth, self.schedule.instruction) else 0


class NestedTiling(Tiling):
    def __init__(self, function: Function, schedule: NestedSchedule) -> None:
        super().__init__(function, schedule.tile.warps, schedule.tile.block_m, schedule.tile.block_n)
        self.schedule = schedule

    def program(self, first_blocks: tuple[Expr, ...]) -> Program:
        schedule = self.schedule
        return replace(
            super().program(first_blocks), stages=schedule.tile.stages, uses_wgmma=schedule.awaited
        )

    def steps(self, loop: Loop) -> Steps:
        """Along the keys, and within that along each inner product's depth."""
        schedule, extent = self.schedule, self.extents[loop.axis]
        [branch] = nest_of(self.function.region)
        if loop is branch.loops[0]:
            is_masked = bool(loop.ends) or known_divisor(extent) % schedule.tile.block_k > 0
            apart = schedule.unmasked_interior and is_masked
            awaited = schedule.awaited and bool(loop.dots)
            return Steps(schedule.tile.block_k, unmasked_interior=apart, awaited=awaited)
        feeders = [each.axis for each in walk(branch.loops[0].inner) if each not in branch.loops[0].inner]
        steps = dict(zip(feeders, map(inner_step, schedule.feeder_depths), strict=True))
        depth, once = steps.get(loop.axis, (schedule.depth, schedule.in_one_step))
        return Steps(depth, once=once, awaited=schedule.awaited and not once)


class RowTiling(Tiling):
    spreads_vectors = True

    def __init__(self, function: Function, schedule: ReductionSchedule) -> None:
        super().__init__(
            function, schedule.warps, schedule.rows_per_block, schedule.block_columns, schedule.slices
        )
        self.schedule, self._rows = schedule, rows_of(function.region)
        self.statistics = StatisticsByThread(function, self.height, schedule.threads_per_row, schedule.vector)

    def steps(self, loop: Loop) -> Steps:
        rows, schedule = self._rows, self.schedule
        if loop.axis == self.rows:
            return Steps(self.height, stages=schedule.stages)
        if loop.axis != rows.axis:  # The states that the pieces of a split have left.
            return Steps(next_power_of_two(int(self.extents[loop.axis])), held=1)
        peeled = (rows.common_start, schedule.vector) if schedule.peeled else None
        if not schedule.streamed:
            return replace(self.slices, early_loads=list(rows.streamed_loads), peeled=peeled)
        # Going back the way it came, a pass first meets what is most likely still in L2.
        backwards = rows.passes.index(loop) % 2 == 1 and not self.function.region.invariant
        return Steps(
            schedule.block_columns,
            backwards=backwards,
            read_backs=rows.read_backs(loop),
            eviction=rows.eviction(loop),
            peeled=peeled,
        )

    def store_whole(self, scope: Tiles, stores: Sequence[Store]) -> None:
        """Where a warp holds whole rows, each row's first thread stores its result, with no barrier.

        Left to itself, Triton would gather the results of neighbouring rows through shared memory.
        """
        threads, lane = self.schedule.threads_per_row, symbol("lane")
        are_of_rows = all(store.axes == (self.rows,) for store in stores)
        if are_of_rows and self.height > 1 and self.schedule.warps_per_row == 1 and threads > 1:
            scope = scope.within(lane, ZERO, self.builder.lanes("lane", threads, 1), Integer(threads), ())
            # In the lane that stores this changes nothing. Triton now sees lanes, not rows, as neighbours.
            one = Quotient(lane, Integer(threads)) + 1
            stores = [
                replace(x, address=x.address * one + lane, mask=(*x.mask, Within(lane, ONE))) for x in stores
            ]
        super().store_whole(scope, stores)
