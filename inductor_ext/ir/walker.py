"""Walk a region's nest, and build its program. Matmuls, reductions and copies all come from here.

Operands arrive through pointers. Another main loop overrides `operands` or `accumulate`, and shares the rest.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from sympy import Expr, Symbol

from inductor_ext.ir import partials, planes
from inductor_ext.ir.groups import GroupedTiling
from inductor_ext.ir.partials import Partial, is_summarised
from inductor_ext.ir.peeling import Peeling
from inductor_ext.ir.prefetch import prefetch_weights
from inductor_ext.ir.program import Bound, Program, Type, Value
from inductor_ext.ir.segments import Segment, segments_of
from inductor_ext.ir.statistics import fields_of
from inductor_ext.ir.tiles import Edge, Function, Point, Tiles
from inductor_ext.ir.tiling import MatmulTiling, NestedTiling, RowTiling, Steps, Tiling, overhang
from inductor_ext.region.combiners import relative_exp
from inductor_ext.region.index import ONE, ZERO, Within, ceiling
from inductor_ext.region.region import Region, roots_of
from inductor_ext.region.values import Dot, Load, Store, Subscript, Swap
from inductor_ext.transforms.nest import Branch, Loop, nest_of, step_roots, walk
from schedules.copy import CopySchedule
from schedules.matmul import MatmulSchedule
from schedules.nested import NestedSchedule
from schedules.reduction import ReductionSchedule


def build_matmul(function: Function, schedule: MatmulSchedule) -> Program:
    return Walker((GroupedTiling if function.region.groups else MatmulTiling)(function, schedule)).build()


def build_nested(function: Function, schedule: NestedSchedule) -> Program:
    return Walker(NestedTiling(function, schedule)).build()


def build_reduction(function: Function, schedule: ReductionSchedule) -> Program:
    return Walker(RowTiling(function.online() if schedule.streamed else function, schedule)).build()


def build_tiles(function: Function, schedule: CopySchedule) -> Program:
    return Walker(Tiling(function, schedule.warps, schedule.block_rows, schedule.block_columns)).build()


def refusal(region: Region) -> str | None:
    """Why a nest cannot be walked, if it cannot."""
    if len(region.groups) > 1:
        return "its products group their rows differently"
    if any(isinstance(value, Swap) and value.distance.bit_count() > 1 for value in region.values):
        return "it pairs columns whose distance is no power of two"
    for branch in nest_of(region):
        for loop in walk(branch.loops):
            if loop.axis == region.rows and any(is_summarised(each.reduce) for each in loop.statistics):
                return "a variance or a softmax runs down the rows"
            for_each_row = {region.rows, *region.outer}
            spans = (region.spans[position] for position in loop.results if position not in loop.dots)
            if loop.axis != region.rows and not all(span <= for_each_row for span in spans):
                return "a statistic differs from column to column"
    return None


class Walker:
    def __init__(self, tiling: Tiling) -> None:
        self.tiling, self.function = tiling, tiling.function
        self.builder, self.region = tiling.builder, tiling.function.region
        self._slices: dict[tuple[Tiles, Symbol], list[Tiles]] = {}
        self._kept_columns: dict[tuple[Tiles, Symbol], Tiles] = {}
        self._peelings: dict[Tiles, Peeling] = {}
        self._first_blocks: dict[Expr, None] = {}
        self.branch = nest_of(self.region)[0]
        """The one that is being built."""

    def build(self) -> Program:
        if chaining := self.function.chaining:
            if chaining.signals and (flag := self.function.signals_early):
                self.builder.effect("signal_successor", flag)
            if chaining.prefetched_depth:
                self.prefetch()
            self.builder.effect("await_predecessor")
        self.start()
        return self.tiling.program(tuple(self._first_blocks) or (ZERO,))

    def prefetch(self) -> None:
        self.each_branch(self.builder.program_id(), functools.partial(prefetch_weights, self.tiling))

    def start(self) -> None:
        self.each_branch(self.builder.program_id(), self.tile)

    def each_branch(
        self, block: Expr, body: Callable[..., Sequence[Value]], *carried: Value
    ) -> Sequence[Value]:
        """The branches share the grid. A block runs `body(branch, corner, *carried)` for its own."""
        builder, tiles_across, first = self.builder, self.tiling.tiles_across, ZERO
        corner, across = self.tiling.position(block)
        for number, (branch, count) in enumerate(tiles_across.items()):
            columns = {branch.columns: (across - first) * self.tiling.width} if branch.columns else {}
            run = functools.partial(body, branch, corner | columns)
            self._first_blocks[self.tiling.first_block(first)] = None
            bounds = [Bound(across - first, None)] if number > 0 else []
            first += count
            bounds += [Bound(across, first)] if number < len(tiles_across) - 1 else []
            taken = builder.inside("taken", bounds)
            carried = builder.when(taken, carried, run) if taken else tuple(run(*carried))
        return carried

    def tile(self, branch: Branch, corner: Point) -> Sequence[Value]:
        def run(scope: Tiles) -> Sequence[Value]:
            self._run(branch.loops, scope)
            self._finish(branch.stores, scope)
            return ()

        self.branch = branch
        return self.tiling.with_rows(corner, run)

    def _run(self, loops: Sequence[Loop], scope: Tiles) -> None:
        """Each loop leaves its results in the scope."""
        for loop in loops:
            steps, statistics, rim = self.tiling.steps(loop), loop.statistics, None
            if steps.peeled:
                if scope not in self._peelings:
                    self._peelings[scope] = Peeling(scope, loop, *steps.peeled)
                rim = self._over_slices(loop, steps, [self._peelings[scope].rim])
            if steps.held:
                states = self._over_slices(loop, steps, self._slices_of(scope, loop.axis, steps))
            else:
                states = self.accumulate(loop, steps, scope)
            if rim:
                states = [partials.merged(self.builder, pair) for pair in zip(states, rim, strict=True)]
            scope.known.update(fields_of(statistics, states) if states else {})

    # Slices

    def _slices_of(self, scope: Tiles, axis: Symbol, steps: Steps) -> list[Tiles]:
        """A scope's tile along one more axis, in slices that are unrolled. Its products are cut likewise."""
        if (scope, axis) not in self._slices:
            corner, count, slices = scope.corner.get(axis, ZERO), steps.held or 1, []
            whole_reach = overhang(self.region.extents[axis], count * steps.width)
            for start in (corner + number * steps.width for number in range(count)):
                reach = start + steps.width if corner == 0 else whole_reach
                slices.append(self._along(scope, axis, start, steps, reach))
            for position, dot in self.region.dots.items():
                if dot.columns == axis and position in scope.known:
                    for tiles, piece in zip(slices, self.cut(scope.known[position], count), strict=True):
                        tiles.known[position] = piece
            for tiles in slices:
                tiles.slices = slices
            self._slices[scope, axis] = slices
        return self._slices[scope, axis]

    def _along(self, scope: Tiles, axis: Symbol, start: Expr, steps: Steps, reach: Expr) -> Tiles:
        if steps.peeled:
            return self._peelings[scope].body(start, steps.width)
        return self.tiling.along(scope, axis, start, steps.width, reach)

    def cut(self, product: Value, count: int) -> list[Value]:
        pieces = [product]
        while len(pieces) < count:
            pieces = [half for whole in pieces for half in self.builder.halves(whole)]
        return pieces

    def column_slices(self, scope: Tiles) -> list[Tiles]:
        assert self.branch.columns is not None
        return self._slices_of(scope, self.branch.columns, self.tiling.slices)

    def _over_slices(self, loop: Loop, steps: Steps, slices: list[Tiles]) -> list[Partial]:
        """Every element is loaded once, and the pass's statistics are one trip across the threads."""
        for position in (*steps.early_loads, *(store.value for store in loop.stores)):
            for tiles in slices:
                tiles.compute_ahead([position])
        for store in loop.stores:
            for tiles in slices:
                tiles.store(store)
        return self.tiling.statistics.of_slices(loop.statistics, slices)

    def _finish(self, stores: Sequence[Store], scope: Tiles) -> None:
        """The epilogue runs on one slice of the columns after another, which holds fewer registers.

        A row's index is loaded and checked once for all of them.
        """
        if sliced := [store for store in stores if not scope.coordinates.keys() >= set(store.axes)]:
            slices = self.column_slices(scope)
            needed = self.region.needed_for(roots_of(sliced), given=scope.known)
            scope.compute_ahead(x for x in needed if isinstance(self.region.values[x], Subscript))
            for number, tiles in enumerate(slices):
                for store in sliced:
                    self.store(store, tiles, number)
        self.tiling.store_whole(scope, [store for store in stores if store not in sliced])

    def store(self, store: Store, tiles: Tiles, slice_number: int) -> None:
        tiles.store(store)

    # Loops

    def accumulate(self, loop: Loop, steps: Steps, scope: Tiles) -> list[Partial]:
        """Run a loop, leave its products in the scope, and return its statistics of the rows.

        It carries an accumulator for each product, and then the fields of each statistic.
        """
        builder, statistics, extent = self.builder, self.tiling.statistics, self.region.extents[loop.axis]
        scope.compute_ahead(step_roots(self.region, loop.results, loop.stores))
        for dot in loop.dots.values():
            self._keep_columns(dot, scope)
        for inner in loop.inner:
            self._keep_left_operands(inner, scope)
        totals = [self.initial_total(dot, scope) for dot in loop.dots.values()]
        # Sums down the rows keep a state for each slice of the columns.
        down_rows = loop.axis == self.region.rows
        shapes = (
            [x.shape for x in self.column_slices(scope)] if down_rows else [self.tiling.shape(steps.width)]
        )
        states = [statistics.initial(each.reduce, shape) for shape in shapes for each in loop.statistics]

        def step(start: Expr, width: int, segment: Segment, *carried: Value) -> list[Value]:
            reach = overhang(extent, steps.width)
            if loop.dots or self.region.is_nested:
                tiles = self._left(scope, loop.axis, start, width, reach)
                edges = self._edges(loop.axis)
                tiles.edge = scope.edge if segment.masked else Edge(edges.union(loop.bounding))
                if segment.reads_to_stop:
                    tiles.stops = {**scope.stops, **dict.fromkeys(edges, segment.stop)}
            else:
                tiles = self._along(scope, loop.axis, start, steps, reach)
                tiles.eviction = steps.eviction
            before = partials.regrouped(carried[len(totals) :], states)
            return self._step(loop, steps, scope, tiles, carried[: len(totals)], before)

        last = (ceiling(extent, steps.width) - 1) * steps.width

        def turn(segment: Segment, counter: Expr, *carried: Value) -> list[Value]:
            start = last - counter if steps.backwards and not loop.ends else segment.first + counter
            return step(start, steps.width, segment, *carried)

        results: Sequence[Value] = [*totals, *partials.flattened(states)]
        for segment in segments_of(self.tiling, loop, steps, scope):
            if segment.only_step:
                results = step(segment.first, segment.only_step, segment, *results)
            else:
                body, length = functools.partial(turn, segment), segment.stop - segment.first
                results = builder.loop(
                    f"first_{loop.axis}", length, steps.width, results, body, stages=steps.stages
                )

        scope.known.update(zip(loop.dots, results, strict=False))
        states = partials.regrouped(results[len(totals) :], states)
        if not down_rows:
            return statistics.finished(loop.statistics, states)
        sums = iter(partials.reduce(builder, states, 0))
        for tiles in self.column_slices(scope):
            tiles.known.update(fields_of(loop.statistics, [next(sums) for _ in loop.statistics]))
        return []

    def _left(self, scope: Tiles, axis: Symbol, start: Expr, width: int, reach: Expr) -> Tiles:
        """Keep k inline, so that A's base pointer is hoisted out of the loop."""
        index = start + self.builder.lanes(f"a_{axis}", width, 1)
        tiles = scope.within(axis, start, index, reach, self.tiling.shape(width))
        tiles.aligned = None, axis
        return tiles

    def _keep_columns(self, dot: Dot, scope: Tiles) -> None:
        """What a right operand needs once for each column, such as its expert, is loaded before the loop."""
        needed = self.region.needed_for([dot.right], given=scope.known)
        loads = (x for x in needed if isinstance(self.region.values[x], Load) and x not in scope.known)
        if any(dot.axis not in self.region.spans[x] for x in loads):
            across = self._kept_columns.setdefault((scope, dot.columns), self._across(dot, scope))
            across.compute_ahead([dot.right])

    def _keep_left_operands(self, inner: Loop, scope: Tiles) -> None:
        """An inner product of one step loads its left operand before the outer loop, as the queries are."""
        if (steps := self.tiling.steps(inner)).once:
            reach = overhang(self.region.extents[inner.axis], steps.width)
            tiles = self._left(scope, inner.axis, ZERO, steps.width, reach)
            self._run(inner.inner, tiles)
            for dot in inner.dots.values():
                scope.known[dot.left] = tiles.operand(dot.left, "a", dot.mask)

    def initial_total(self, dot: Dot, scope: Tiles) -> Value:
        if dot.addend is not None:
            return scope.known[dot.addend]
        shape = scope.shape if dot.columns in scope.coordinates else self.tiling.shape(self.tiling.width)
        return self.zeros(Type(dot.dtype, shape))

    def zeros(self, type: Type) -> Value:
        return self.builder.constant("acc", type, "0")

    def _edges(self, axis: Symbol) -> frozenset[Within]:
        """The conditions that hold wherever an index is within its axis."""
        masks = (getattr(part, "mask", ()) for part in (*self.region.values, *self.region.stores))
        return frozenset(x for mask in masks for x in mask if x.index == axis and self.region.space.holds(x))

    def _step(
        self,
        loop: Loop,
        steps: Steps,
        scope: Tiles,
        tiles: Tiles,
        totals: Sequence[Value],
        before: list[Partial],
    ) -> list[Value]:
        builder, statistics = self.builder, self.tiling.statistics
        for store in steps.read_backs:
            tiles.read_back(store)
        if not loop.dots or any(dot.left not in scope.known for dot in loop.dots.values()):
            self._run(loop.inner, tiles)
        parts = self.column_slices(tiles) if loop.axis == self.region.rows else [tiles]
        places = [(each.reduce, part) for part in parts for each in loop.statistics]
        after = [statistics.updated(state, *place) for state, place in zip(before, places, strict=True)]

        results = []
        for dot, total in zip(loop.dots.values(), totals, strict=True):
            if dot.peak in loop.results:
                old, new = (fields_of(loop.statistics, states)[dot.peak] for states in (before, after))
                tiles.known[dot.peak] = new
                total = builder.apply("mul", total, relative_exp(builder.apply, old, new), name="rescaled")
            results.append(self.multiplied(dot, scope, tiles, total))
        if steps.awaited:
            results[-1] = builder.emit("acc", results[-1].type, "finished", results[-1])
        self._finish([self._by_one_block(store, scope) for store in loop.stores], tiles)
        return [*results, *partials.flattened(after)]

    def multiplied(self, dot: Dot, scope: Tiles, left: Tiles, total: Value) -> Value:
        """A total with one more step's product.

        FP8 tensor cores before Blackwell keep few bits of a sum. So a promoted product starts each step
        from zero, and is added to the total in float32.
        """
        builder, pairs = self.builder, self.operands(dot, scope, left)
        from_zero = bool(dot.scales) or (dot.promoted and self.tiling.accumulates_in_registers)
        product = builder.constant("zeros", total.type, "0") if from_zero else total
        for operands in pairs:
            product = builder.emit("acc", total.type, "dot", *operands, product, attribute=dot.precision)
        if dot.scales:
            across, start = self._across(dot, scope), left.corner[dot.axis]
            step = across.within(dot.axis, start, start, left.reach[dot.axis], across.shape)
            scale = builder.apply("mul", *map(step.value, dot.scales), name="scale")
            product = builder.apply("mul", product, scale)
        return builder.apply("add", total, product, name="acc") if from_zero else product

    def _by_one_block(self, store: Store, scope: Tiles) -> Store:
        """Every tile of a row computes what a loop along K stores. The first one stores it."""
        if self.branch.columns is None or self.branch.columns in store.axes:
            return store
        return replace(store, mask=(*store.mask, Within(scope.corner[self.branch.columns], ONE)))

    def _across(self, dot: Dot, scope: Tiles) -> Tiles:
        """A scope in which a product's columns are bound. An inner product's are the outer loop's axis."""
        if dot.columns in scope.coordinates:
            return scope
        if kept := self._kept_columns.get((scope, dot.columns)):
            return kept
        reach = overhang(self.region.extents[dot.columns], self.tiling.width)
        return self.tiling.along(scope, dot.columns, scope.corner[dot.columns], self.tiling.width, reach)

    def operands(self, dot: Dot, scope: Tiles, left: Tiles) -> Iterable[tuple[Value, Value]]:
        """One step's, as one pair of tiles or as a pair for each plane of a packed weight.

        A plain load gives zeros past the end of the axis, but a prologue may turn those into anything.
        """
        across, axis, start = self._across(dot, scope), dot.axis, left.corner[dot.axis]
        in_planes = self.tiling.planes(dot, left.shape[1])
        count = in_planes or 1
        shape = left.shape[1] // count, across.shape[1]
        first = start + count * self.builder.lanes(f"b_{axis}", shape[0], 0, self.function.vector)
        rights = [
            across.within(axis, start, first + plane, left.reach[axis], shape) for plane in range(count)
        ]
        for right in rights:
            right.edge, right.stops = left.edge, left.stops
            right.aligned, right.spacing = (axis, dot.columns), count

        def mask(operand: int) -> list[Within]:
            is_loaded = isinstance(self.region.values[operand], Load)
            return [each for each in dot.mask if not (is_loaded and each in self.region.space.edges([axis]))]

        for_all_rows = self.region.for_all_rows(tuple(mask(dot.right)))
        lefts = planes.dealt_out(self.builder, left.operand(dot.left, "a", mask(dot.left)), count)
        if in_planes:
            planes.unpack(dot, rights)
        return zip(lefts, (right.operand(dot.right, "b", for_all_rows) for right in rights), strict=True)
