"""Hopper's main loop: persistent programs, each with a warp that loads and warpgroups that multiply.

    producer ── TMA ─▶ ring of stages ── wgmma ─▶ consumers ── staging ── TMA ─▶ outputs
       ▲          full ───────────────────────────▶ │
       └─────────────────────────────────── empty ──┘

Both sides count through the ring without ever starting over, so the next tile's loads run during this
tile's epilogue. The consumers walk the nest as any kernel does, but take their operands from the ring.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from sympy import Expr, Symbol

from inductor_ext.ir import tma, walker
from inductor_ext.ir.gluon import explicit
from inductor_ext.ir.gluon.explicit import SLOT, Partition, Ring
from inductor_ext.ir.partials import Partial
from inductor_ext.ir.program import Barrier, Bound, MmaLayout, Program, Type, Value
from inductor_ext.ir.tiles import Function, Point, Tiles
from inductor_ext.ir.tiling import MMA_DEPTH_BITS, MatmulTiling, Steps
from inductor_ext.region.index import Remainder, ceiling, symbol
from inductor_ext.region.region import Region
from inductor_ext.region.values import Store, Swap
from inductor_ext.transforms.descriptors import Descriptor, describe_access, operand_descriptors
from inductor_ext.transforms.nest import Branch, Loop, nest_of
from schedules.persistent import PRODUCER_REGISTERS, RingSchedule

_ACROSS_THREADS = (2, 4)
"""A thread holds two neighbouring columns of every eight, so partners this far away are another's."""


def refusal(region: Region, once_copied: bool) -> str | None:
    """Why the ring cannot run a nest, if it cannot."""
    if any(isinstance(value, Swap) and value.distance in _ACROSS_THREADS for value in region.values):
        return "it pairs columns that lie in different threads"
    return tma.refusal(region, once_copied)


def build_ring(function: Function, schedule: RingSchedule) -> Program:
    return _RingWalker(MatmulTiling(function, schedule), schedule).build()


@dataclass(frozen=True)
class _Copy:
    """A tile that TMA moves, between a tensor and the slots of a buffer."""

    descriptor: Value
    buffer: Value


class _RingWalker(walker.Walker):
    def __init__(self, tiling: MatmulTiling, schedule: RingSchedule) -> None:
        super().__init__(tiling)
        self._schedule, builder, region, tile = schedule, self.builder, self.region, schedule.tile
        loops = [loop for branch in nest_of(region) for loop in branch.loops if loop.dots]
        self._tiles = self._count("tiles")
        self._steps = {axis: self._count(f"steps_{axis}") for axis in dict.fromkeys(x.axis for x in loops)}
        self._buffers: dict[tuple[str, Type], Value] = {}
        self._stages = {loop: self._declare_stage(loop) for loop in loops}
        staged = [self._declare_staging(branch) for branch in nest_of(region)]
        self._staged = {store: copy for each in staged for store, copy in each.items()}
        # At least so many other stores start between two that use one slot, whichever branches they are of.
        self._stores_between = schedule.staging * min(filter(None, map(len, staged)), default=1) - 1
        self._full, self._empty = (
            explicit.mbarriers(builder, name, tile.stages) for name in ("full", "empty")
        )
        self._depth = MMA_DEPTH_BITS // self._stages[loops[0]][0].buffer.type.dtype.bits
        self._position: Ring
        self._latest: dict[Value, Value] = {}
        """Within a tile, the name that each buffer has had since the last wait for it."""

    def _count(self, name: str) -> Expr:
        return symbol(self.builder.argument(name, Type(self.builder.index_dtype)).name)

    def _declare(self, name: str, descriptor: Descriptor, block: dict[Symbol, int], slots: int) -> _Copy:
        """A descriptor as an argument. Loops and branches take turns in the buffer of that name."""
        argument = self.function.declare(name, descriptor, block)
        if (name, type := argument.type) not in self._buffers:
            self._buffers[name, type] = explicit.allocate(
                self.builder, name, type.dtype, (slots, *type.shape)
            )
        return _Copy(argument, self._buffers[name, type])

    def _declare_stage(self, loop: Loop) -> list[_Copy]:
        """The left operand, and then each product's right one."""
        tile, stage = self._schedule.tile, []
        for number, dot in enumerate(loop.dots.values()):
            block = {dot.rows: tile.block_m, dot.columns: self.tiling.width, dot.axis: tile.block_k}
            left, right = operand_descriptors(self.region, dot)
            assert left and right
            stage += [self._declare("a", left, block, tile.stages)] if number == 0 else []
            stage.append(self._declare(f"b{number or ''}", right, block, tile.stages))
        return stage

    def _declare_staging(self, branch: Branch) -> dict[Store, _Copy]:
        """A store that has no descriptor goes through pointers."""
        staged: dict[Store, _Copy] = {}
        for store in branch.stores:
            if len(store.axes) == 2 and (descriptor := describe_access(self.region, store, *store.axes)):
                block = dict(zip(store.axes, self.tiling.shape(self.tiling.slices.width), strict=True))
                staged[store] = self._declare(f"y{len(staged)}", descriptor, block, self._schedule.staging)
        return staged

    def build(self) -> Program:
        tile = self._schedule.tile
        return replace(
            super().build(),
            layout=MmaLayout(self.tiling.slices.width, self._depth),
            most_programs=self._schedule.programs,
            counts=(
                self.tiling.blocks,
                *(ceiling(self.region.extents[x], tile.block_k) for x in self._steps),
            ),
        )

    def start(self) -> None:
        producer = Partition("producer", warps=1, registers=PRODUCER_REGISTERS)
        explicit.specialize(self.builder, (Partition("consumer"), self._consume), (producer, self._produce))

    def _each_tile(self, body: Callable[[Branch, Point], object]) -> None:
        builder = self.builder
        first, start = builder.program_id(), Ring.start(builder, self._schedule.tile.stages)

        def run(branch: Branch, corner: Point, *position: Value) -> Sequence[Value]:
            self._position, self._latest = start.at(*position), {}
            body(branch, corner)
            return self._position.values

        def turn(done: Expr, *position: Value) -> Sequence[Value]:
            return self.each_branch(builder.let("tile", first + done), run, *position)

        builder.loop("done", self._tiles - first, self._schedule.programs, start.values, turn)

    def _each_step(self, loop: Loop, body: Callable[..., Sequence[Value]], *totals: Value) -> Sequence[Value]:
        """`body(step, position, *totals)` returns the next totals."""

        def turn(step: Expr, slot: Value, phase: Value, *totals: Value) -> Sequence[Value]:
            here = self._position.at(slot, phase)
            results = body(step, here, *totals)
            return *here.advanced(self.builder).values, *results

        slot, phase, *results = self.builder.loop(
            "step", self._steps[loop.axis], 1, (*self._position.values, *totals), turn
        )
        self._position = self._position.at(slot, phase)
        return results

    def _coordinates(self, copy: _Copy, corner: Point) -> list[Value]:
        return [copy.descriptor, *self.function.box_at(copy.descriptor, corner)]

    def _produce(self) -> list[Value]:
        def load_tile(branch: Branch, corner: Point) -> None:
            for loop in (loop for loop in branch.loops if loop.dots):
                self._each_step(loop, functools.partial(self._load_stage, loop, corner))

        self._each_tile(load_tile)
        return []

    def _load_stage(self, loop: Loop, corner: Point, step: Expr, here: Ring) -> list[Value]:
        builder, stage = self.builder, self._stages[loop]
        # A fresh mbarrier counts as having completed the phase before its first.
        drained = here.phase.flipped(builder)
        full, *buffers = explicit.wait(
            builder, self._empty, here.slot, drained, self._full, *(x.buffer for x in stage)
        )
        stage_bytes = sum(x.descriptor.type.dtype.bytes(math.prod(x.descriptor.type.shape)) for x in stage)
        builder.effect("expect", full, here.slot, attribute=stage_bytes)
        corner = corner | {loop.axis: step * self._schedule.tile.block_k}
        for copy, buffer in zip(stage, buffers, strict=True):
            builder.effect("tma_load", buffer, here.slot, full, *self._coordinates(copy, corner))
        return []

    def _consume(self) -> Sequence[Value]:
        self._each_tile(self.tile)
        staging = list(dict.fromkeys(copy.buffer for copy in self._staged.values()))
        return explicit.barrier(self.builder, Barrier("store_wait", 0), *staging) if staging else ()

    def accumulate(self, loop: Loop, steps: Steps, scope: Tiles) -> list[Partial]:
        """One step's MMAs stay in flight, so each step hands back the stage of the step before it."""
        if not loop.dots:
            return super().accumulate(loop, steps, scope)
        builder, (left, *rights), empty = (
            self.builder,
            self._stages[loop],
            self._latest.get(self._empty, self._empty),
        )

        def release(totals: Sequence[Value], at: Ring, pending: int, *condition: Value) -> tuple[Value, ...]:
            results = explicit.barrier(builder, Barrier("mma_wait", pending), *totals, empty)
            behind = builder.index("behind", Remainder(symbol(at.slot.name) + at.depth - 1, at.depth))
            builder.effect("arrive", results[-1], builder.cast(behind, SLOT.dtype, "behind"), *condition)
            return results

        def is_along_axis(copy: _Copy) -> bool:
            return self.function.descriptors[copy.descriptor].axes[-1] == loop.axis

        def multiply(step: Expr, here: Ring, *totals: Value) -> Sequence[Value]:
            a, *bs = explicit.wait(
                builder, self._full, here.slot, here.phase, *(x.buffer for x in (left, *rights))
            )
            running = []
            for right, b, total in zip(rights, bs, totals, strict=True):
                transposed = not is_along_axis(left), is_along_axis(right)
                running.append(
                    builder.emit("acc", total.type, "mma", a, b, here.slot, total, attribute=transposed)
                )
            started = builder.inside("started", [Bound(step - 1, None)])
            assert started is not None
            return release(running, here, len(running), started)[:-1]

        running = self._each_step(loop, multiply, *(self.initial_total(x, scope) for x in loop.dots.values()))
        *totals, self._latest[self._empty] = release(running, self._position, 0)
        scope.known.update(zip(loop.dots, totals, strict=True))
        return []

    def zeros(self, type: Type) -> Value:
        return self.builder.emit("acc", type, "accumulator", attribute=MmaLayout(type.shape[1], self._depth))

    def cut(self, product: Value, count: int) -> list[Value]:
        return [self.builder.emit("product", x.type, "relayout", x) for x in super().cut(product, count)]

    def store(self, store: Store, tiles: Tiles, slice_number: int) -> None:
        """A slice waits only for the store that last used its slot, so stores overlap the next tile."""
        if not (copy := self._staged.get(store)):
            super().store(store, tiles, slice_number)
            return
        builder, wait = self.builder, Barrier("store_wait", self._stores_between)
        value = builder.broadcast(tiles.value(store.value), tiles.shape)
        slot = builder.constant("slot", SLOT, str(slice_number % self._schedule.staging))
        [buffer] = explicit.barrier(builder, wait, self._latest.get(copy.buffer, copy.buffer))
        builder.effect("shared_store", buffer, slot, value)
        builder.effect("tma_store", buffer, slot, *self._coordinates(copy, tiles.corner))
        self._latest[copy.buffer] = buffer
