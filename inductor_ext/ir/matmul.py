"""The program of a matmul: pick a tile, loop over K, run the epilogue."""

import functools
from collections.abc import Sequence

from sympy import Expr, Integer, Symbol

from inductor_ext.ir import statistics
from inductor_ext.ir.program import Bound, Program, Shape, Type, Value
from inductor_ext.ir.statistics import Partial
from inductor_ext.ir.tiles import Frame, Tiles, overhang
from inductor_ext.ir.tiling import Point, Tiling
from inductor_ext.regions.index import ZERO, Space, known_divisor
from inductor_ext.regions.loops import Loop, loops_of
from inductor_ext.regions.region import Cast, Dot, Load, Reduce, Region
from schedules.matmul import MatmulSchedule
from schedules.units import ITEM_BYTES, next_power_of_two

_MMA_DEPTH_BYTES = 32
_SHALLOWEST_DOT = 16
_STATISTIC_ELEMENTS_PER_WARP = 1024


def build_matmul(region: Region, schedule: MatmulSchedule, wide: bool) -> Program:
    return _MatmulBuilder(Frame.of(region, wide), schedule).build()


class _MatmulBuilder(Tiling):
    def build(self) -> Program:
        """Matmuls that run side by side share the grid, and each block takes the branch of its columns."""
        builder, first = self.builder, ZERO
        rows, tile_n = self.position(builder.program_id())
        for column, count in self.tiles_along.items():
            branch = functools.partial(self._tile, rows | {column: (tile_n - first) * self.width}, column)
            bounds = [Bound(tile_n - first, None)] * (first != 0)
            first += count
            if taken := builder.inside("taken", bounds + [Bound(tile_n, first)] * (first != self.tiles_n)):
                builder.when(taken, branch)
            else:
                branch()
        wgmma = self.schedule.instruction == "wgmma"
        return Program(builder.finish(), self.blocks, self.tile.warps, self.tile.stages, uses_wgmma=wgmma)

    def _tile(self, corner: Point, column: Symbol) -> Sequence[Value]:
        region, at = self.frame.region, self.coordinates(corner, self.width, column)
        known: dict[int, Value] = {}
        for loop in loops_of(region, column):
            known |= self._accumulate(loop, at, known)
        slices = {position: self.slices(known[position]) for position in known.keys() & region.dots}
        shape = self.tile.block_m, self.slice_width
        for number in range(self.schedule.epilogue_slices):
            at = self.coordinates(corner | {column: corner[column] + number * shape[1]}, shape[1], column)
            products = {position: each[number] for position, each in slices.items()}
            epilogue = Tiles(self.frame, at, self.reach, known | products, shape=shape)
            for store in region.stores_along(column):
                epilogue.store(store)
        return ()

    def _accumulate(self, loop: Loop, at: Point, known: dict[int, Value]) -> dict[int, Value]:
        """A statistic of A's rows stays in its lanes until the loop ends."""
        builder, tile, extent = self.builder, self.tile, self.extents[loop.axis]
        width = tile.block_k if loop.dots else self._statistic_width(extent)
        initial = [
            known[dot.args[2]]
            if len(dot.args) == 3
            else builder.constant("acc", Type(dot.dtype, (tile.block_m, self.width)), "0")
            for dot in loop.dots.values()
        ] + [
            statistics.identity(builder, each.combiner, [Type(each.dtype, (tile.block_m, width))]).fields[0]
            for each in loop.statistics.values()
        ]
        peel = bool(loop.dots) and self.schedule.peel_tail and known_divisor(extent) % width > 0
        stop, tail = extent, ZERO
        if peel:
            steps, tail = Space({}).divmod(extent, Integer(width))
            stop = builder.let("k_whole", steps * width)
        step = functools.partial(self._step, loop, at, known)
        totals: Sequence[Value] = initial
        if stop != 0:
            totals = builder.loop("k", stop, width, initial, functools.partial(step, width, not peel))
        if peel:
            if tail.is_Integer and not loop.statistics:
                operand = self.frame.region.values[next(iter(loop.dots.values())).args[0]]
                shallowest = max(_SHALLOWEST_DOT, _MMA_DEPTH_BYTES // ITEM_BYTES[operand.dtype])
                width = max(next_power_of_two(int(tail)), shallowest)
            totals = step(width, True, stop, *totals)
        products, lanes = totals[: len(loop.dots)], totals[len(loop.dots) :]
        states = [
            Partial(x.combiner, (lane,)) for x, lane in zip(loop.statistics.values(), lanes, strict=True)
        ]
        results = statistics.flattened(statistics.reduce(builder, states, 1))
        return dict(zip([*loop.dots, *loop.statistics], [*products, *results], strict=True))

    def _statistic_width(self, extent: Expr) -> int:
        """A loop that only reads rows takes wide steps, since each one waits for memory."""
        widest = max(self.tile.warps * _STATISTIC_ELEMENTS_PER_WARP // self.tile.block_m, _SHALLOWEST_DOT)
        return min(widest, next_power_of_two(int(extent))) if extent.is_Integer else widest

    def _step(
        self,
        loop: Loop,
        at: Point,
        known: dict[int, Value],
        width: int,
        masked: bool,
        start: Expr,
        *totals: Value,
    ) -> list[Value]:
        """Multiply `width` columns of A by as many rows of B."""
        builder, axis = self.builder, loop.axis
        reach = self.reach | {
            axis: overhang(self.extents[axis], max(width, self.tile.block_k * bool(loop.dots)))
        }
        left, right = (
            Tiles(
                self.frame,
                at | {axis: start + builder.lanes(f"{name}_k", width, dim)},
                reach,
                known,
                unmasked=None if masked else axis,
            )
            for name, dim in (("a", 1), ("b", 0))
        )
        results: list[Value] = []
        rows = self.tile.block_m, width
        for value, total in zip(loop.accumulations, totals, strict=True):
            if isinstance(value, Reduce):
                element, valid = left.value(value.args[0]), left.mask("valid", value.mask)
                fresh = statistics.padded(builder, value.combiner, [element], valid, rows)
                results += statistics.merged(builder, [Partial(value.combiner, (total,)), fresh]).fields
            else:
                a = self._operand(left, value, 0, rows)
                b = self._operand(right, value, 1, (width, self.width))
                results.append(builder.emit("acc", total.type, "dot", a, b, total, attribute=value.tf32))
        if self.schedule.awaited and loop.dots:
            last = len(loop.dots) - 1
            results[last] = builder.emit("acc", results[last].type, "finished", results[last])
        return results

    def _operand(self, tiles: Tiles, dot: Dot, side: int, shape: Shape) -> Value:
        """A masked load gives zeros past K's end, but a prologue may turn those into anything."""
        builder, values, position = self.builder, self.frame.region.values, dot.args[side]
        source = values[position]
        if isinstance(source, Load):
            return tiles.operand(position, "ab"[side], shape)
        while isinstance(source, Cast):
            source = values[source.args[0]]
        operand = tiles.value(position)
        padded = isinstance(source, Load) and set(dot.mask) <= set(source.mask)
        if not padded and (valid := tiles.mask("valid", dot.mask)):
            zero = builder.constant("c", Type(operand.type.dtype), "0")
            operand = builder.apply("where", valid, operand, zero, name="ab"[side])
        return builder.broadcast(operand, shape)
