"""The main loop of a GEMV. Each thread keeps sums of its own along K, and the threads meet once, at the end.

a: [rows, step] and b: [step, columns]  ->  sums: [rows, threads, 1, columns]  ->  [rows, columns]
"""

from inductor_ext.ir import partials, walker
from inductor_ext.ir.partials import Partial
from inductor_ext.ir.program import Program, Type, Value
from inductor_ext.ir.tiles import Function, Tiles
from inductor_ext.ir.tiling import MatmulTiling, Steps
from inductor_ext.region.dtypes import FLOAT32
from inductor_ext.region.region import Region, roots_of
from inductor_ext.region.values import Dot, Load
from inductor_ext.transforms.nest import Loop
from schedules.gemv import GemvSchedule


def refusal(region: Region, once_copied: bool) -> str | None:
    if region.groups or region.thin_dots or any(dot.scales for dot in region.dots.values()):
        return "it has groups of rows, a thin product or a scale for each step"
    if not all(region.extents[dot.axis].is_Integer for dot in region.dots.values()):
        return "its K is dynamic, so its steps cannot be unrolled"
    return walker.refusal(region)


def build_gemv(function: Function, schedule: GemvSchedule) -> Program:
    return _GemvWalker(_GemvTiling(function, schedule)).build()


class _GemvTiling(MatmulTiling):
    def __init__(self, function: Function, schedule: GemvSchedule) -> None:
        """A narrow weight is loaded in A's vectors, or Triton would move each step through shared memory."""
        super().__init__(function, schedule)
        function.vector, self.threads = schedule.vector, schedule.tile.block_k // schedule.vector

    def steps(self, loop: Loop) -> Steps:
        if any(loop.axis == dot.axis for dot in self.function.region.dots.values()):
            return Steps(self.schedule.tile.block_k, unrolled=True)
        return super().steps(loop)


class _GemvWalker(walker.Walker):
    tiling: _GemvTiling

    def accumulate(self, loop: Loop, steps: Steps, scope: Tiles) -> list[Partial]:
        self._start_the_epilogues_loads(scope)
        states, builder = super().accumulate(loop, steps, scope), self.builder
        sums = partials.reduce(builder, [Partial("sum", (scope.known[x],)) for x in loop.dots], 1)
        for (position, dot), [total] in zip(loop.dots.items(), (x.fields for x in sums), strict=True):
            total = builder.reshape(total, self.tiling.shape(self.tiling.width))
            if dot.addend is not None:
                total = builder.apply("add", scope.known[dot.addend], total)
            scope.known[position] = total
        return states

    def _start_the_epilogues_loads(self, scope: Tiles) -> None:
        """No load moves above the barrier at which the lanes meet, so a residual would wait for it."""
        needed = self.region.needed_for(roots_of(self.branch.stores), through_accumulations=False)
        loads = [x for x in needed if isinstance(load := self.region.values[x], Load) and not load.args]
        for tiles in self.column_slices(scope):
            tiles.compute_ahead(loads)

    def initial_total(self, dot: Dot, scope: Tiles) -> Value:
        return self.zeros(Type(dot.dtype, (self.tiling.height, self.tiling.threads, 1, self.tiling.width)))

    def multiplied(self, dot: Dot, scope: Tiles, left: Tiles, total: Value) -> Value:
        builder, [(a, b)], threads = self.builder, self.operands(dot, scope, left), self.tiling.threads
        (rows, step), columns = a.type.shape, b.type.shape[1]
        a = builder.reshape(builder.cast(a, dot.dtype, "a"), (rows, threads, step // threads, 1))
        b = builder.reshape(builder.cast(b, dot.dtype, "b"), (1, threads, step // threads, columns))
        # If a vector lies across lanes, each would fuse its own product into the sum, and they would differ.
        # Only a product of float32 has a rounding to lose.
        is_exact = self.region.values[dot.left].dtype != FLOAT32
        terms = builder.apply("mul", a, b) if is_exact else builder.apply("fma", a, b, 0.0)
        [own] = partials.reduce(builder, [Partial("sum", (terms,))], 2)
        return builder.apply("add", total, *own.fields, name="acc")
