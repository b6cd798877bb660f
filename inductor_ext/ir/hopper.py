"""Hopper's matmul: persistent programs, each with a warp that loads and warpgroups that multiply.

    producer ── TMA ─▶ ring of stages ── wgmma ─▶ consumers ── staging ── TMA ─▶ outputs
       ▲          full ───────────────────────────▶ │
       └─────────────────────────────────── empty ──┘

Both sides count through the ring without ever starting over, so the next tile's loads run during this
tile's epilogue.
"""

import math
from collections.abc import Callable, Sequence

from sympy import Expr

from inductor_ext.ir import explicit
from inductor_ext.ir.explicit import SLOT, Partition, Ring
from inductor_ext.ir.program import Barrier, Bound, MmaLayout, Program, Type, Value
from inductor_ext.ir.tiles import Frame, Tiles
from inductor_ext.ir.tiling import Point, Tiling
from inductor_ext.regions.index import Remainder, ceiling, symbol
from inductor_ext.regions.region import BATCH, K, M, N, Region
from inductor_ext.regions.tma import Descriptor, describe_access, operand_descriptors
from schedules.hopper import PRODUCER_REGISTERS, RingSchedule
from schedules.units import ITEM_BYTES

_MMA_DEPTH_BYTES = 32


def build_hopper_matmul(region: Region, schedule: RingSchedule, wide: bool) -> Program:
    return _HopperBuilder(Frame.of(region, wide), schedule).build()


class _HopperBuilder(Tiling):
    schedule: RingSchedule

    def __init__(self, frame: Frame, schedule: RingSchedule) -> None:
        super().__init__(frame, schedule)
        builder, region, tile = self.builder, frame.region, self.tile
        [(self.product, self.dot)] = region.dots.items()
        self.tiles, self.steps = (
            symbol(builder.argument(name, Type(builder.index_dtype)).name) for name in ("tiles", "steps")
        )
        self.descriptors: dict[Value, Descriptor] = {}
        operands = operand_descriptors(region)
        assert operands is not None
        self.operands = [
            self._declare(name, descriptor, tile.block_n, tile.stages)
            for name, descriptor in zip("ab", operands, strict=True)
        ]
        self.staged = {
            store: self._declare(f"y{store.output}", descriptor, self.slice_width, schedule.staging)
            for store in region.stores
            if (descriptor := describe_access(region, store, (M, N)))
        }
        self.full, self.empty = (explicit.mbarriers(builder, name, tile.stages) for name in ("full", "empty"))
        self.depth = _MMA_DEPTH_BYTES // ITEM_BYTES[self.operands[0][0].type.dtype]

    def _declare(self, name: str, descriptor: Descriptor, width: int, slots: int) -> tuple[Value, Value]:
        """A descriptor as an argument, and a buffer with slots for its blocks."""
        block = {BATCH: 1, M: self.tile.block_m, N: width, K: self.tile.block_k}
        dtype = self.frame.region.tensors[descriptor.tensor].dtype
        shape = tuple(block[axis] for axis in descriptor.axes)
        argument = self.builder.argument(f"{name}_desc", Type(dtype, shape, storage="descriptor"))
        self.descriptors[argument] = descriptor
        return argument, explicit.allocate(self.builder, name, dtype, (slots, *shape))

    def build(self) -> Program:
        producer = Partition("producer", warps=1, registers=PRODUCER_REGISTERS)
        explicit.specialize(self.builder, (Partition("consumer"), self._consume), (producer, self._produce))
        return Program(
            self.builder.finish(),
            self.blocks,
            self.tile.warps,
            self.tile.stages,
            layout=MmaLayout(self.slice_width, self.depth),
            most_programs=self.schedule.programs,
            counts=(self.blocks, ceiling(self.extents[K], self.tile.block_k)),
            descriptors=tuple(self.descriptors.values()),
            uses_wgmma=True,
        )

    def _each_tile(self, body: Callable[[Point, Ring], Ring]) -> None:
        builder = self.builder
        first, ring = builder.program_id(), Ring.start(builder, self.tile.stages)

        def turn(done: Expr, *position: Value) -> Sequence[Value]:
            rows, tile_n = self.position(builder.let("tile", first + done))
            return body(rows | {N: tile_n * self.width}, ring.at(*position)).values

        builder.loop("done", self.tiles - first, self.schedule.programs, ring.values, turn)

    def _start(self, descriptor: Value, at: Point) -> list[Value]:
        names = ((f"first_{axis}", at[axis]) for axis in self.descriptors[descriptor].axes)
        return [self.builder.cast(self.builder.index(name, start), "int32", name) for name, start in names]

    def _produce(self) -> list[Value]:
        builder = self.builder
        descriptors, buffers = zip(*self.operands, strict=True)
        stage_bytes = sum(math.prod(each.type.shape) * ITEM_BYTES[each.type.dtype] for each in descriptors)

        def load_tile(corner: Point, ring: Ring) -> Ring:
            def load(step: Expr, *position: Value) -> Sequence[Value]:
                here = ring.at(*position)
                # A fresh mbarrier counts as having completed the phase before its first.
                drained = here.phase.flipped(builder)
                full, *stages = explicit.wait(builder, self.empty, here.slot, drained, self.full, *buffers)
                builder.effect("expect", full, here.slot, attribute=stage_bytes)
                for descriptor, buffer in zip(descriptors, stages, strict=True):
                    start = self._start(descriptor, corner | {K: step * self.tile.block_k})
                    builder.effect("tma_load", buffer, here.slot, full, descriptor, *start)
                return here.advanced(builder).values

            return ring.at(*builder.loop("step", self.steps, 1, ring.values, load))

        self._each_tile(load_tile)
        return []

    def _consume(self) -> Sequence[Value]:
        def compute_tile(corner: Point, ring: Ring) -> Ring:
            product, ring = self._multiply(ring)
            self._epilogue(corner, product)
            return ring

        self._each_tile(compute_tile)
        staging = [buffer for _, buffer in self.staged.values()]
        return explicit.barrier(self.builder, Barrier("store_wait", 0), *staging) if staging else ()

    def _multiply(self, ring: Ring) -> tuple[Value, Ring]:
        """One MMA stays in flight, so each step hands back the stage of the step before it."""
        builder, tile = self.builder, self.tile
        descriptors, buffers = zip(*self.operands, strict=True)
        transposed = tuple(
            self.descriptors[each].axes[-1] != axis for each, axis in zip(descriptors, (K, N), strict=True)
        )
        type = Type(self.dot.dtype, (tile.block_m, tile.block_n))

        def release(total: Value, at: Ring, pending: int, *condition: Value) -> Value:
            total, empty = explicit.barrier(builder, Barrier("mma_wait", pending), total, self.empty)
            behind = builder.index("behind", Remainder(symbol(at.slot.name) + tile.stages - 1, tile.stages))
            builder.effect("arrive", empty, builder.cast(behind, SLOT.dtype, "behind"), *condition)
            return total

        def multiply(step: Expr, total: Value, *position: Value) -> Sequence[Value]:
            here = ring.at(*position)
            a, b = explicit.wait(builder, self.full, here.slot, here.phase, *buffers)
            total = builder.emit("acc", type, "mma", a, b, here.slot, total, attribute=transposed)
            started = builder.inside("started", [Bound(step - 1, None)])
            assert started is not None
            return release(total, here, 1, started), *here.advanced(builder).values

        zeros = builder.emit("acc", type, "accumulator", attribute=MmaLayout(tile.block_n, self.depth))
        total, *position = builder.loop("step", self.steps, 1, (zeros, *ring.values), multiply)
        ring = ring.at(*position)
        return release(total, ring, 0), ring

    def _epilogue(self, corner: Point, product: Value) -> None:
        """A slice waits only for the store that last used its slot, so stores overlap the next tile."""
        builder, staging = self.builder, {store: buffer for store, (_, buffer) in self.staged.items()}
        others = Barrier("store_wait", self.schedule.staging * len(staging) - 1)
        for number, piece in enumerate(self.slices(product)):
            at = corner | {N: corner[N] + number * self.slice_width}
            known = {self.product: builder.emit("product", piece.type, "relayout", piece)}
            tiles = Tiles(self.frame, self.coordinates(at, self.slice_width), self.reach, known)
            slot = builder.constant("slot", SLOT, str(number % self.schedule.staging))
            for store in self.frame.region.stores:
                if store not in staging:
                    tiles.store(store)
                    continue
                descriptor, value = (
                    self.staged[store][0],
                    builder.broadcast(tiles.value(store.value), piece.type.shape),
                )
                [staging[store]] = explicit.barrier(builder, others, staging[store])
                builder.effect("shared_store", staging[store], slot, value)
                builder.effect("tma_store", staging[store], slot, descriptor, *self._start(descriptor, at))
