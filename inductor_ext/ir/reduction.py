"""The program of a reduction: rows held on chip, or streamed through in passes."""

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace

from sympy import Expr, Symbol

from inductor_ext.ir import statistics
from inductor_ext.ir.program import Program, Shape, Type, Value
from inductor_ext.ir.statistics import Partial
from inductor_ext.ir.tiles import Frame, Tiles, overhang
from inductor_ext.regions.combiners import COMBINERS
from inductor_ext.regions.index import ONE, ZERO, Quotient, Within, ceiling, expand, symbol
from inductor_ext.regions.passes_over_rows import Passes, Statistic
from inductor_ext.regions.region import BATCH, COLUMN, PART, ROW, Reduce, Region
from inductor_ext.regions.rewrites import in_fewest_passes
from schedules.reduction import ReductionSchedule
from schedules.units import next_power_of_two


def build_reduction(region: Region, schedule: ReductionSchedule, wide: bool) -> Program:
    region = in_fewest_passes(region) if schedule.streamed else region
    return ReductionBuilder(Frame.of(region, wide), schedule).build()


def takes_elements(reduce: Reduce) -> bool:
    """Whether this is a costly combiner that is given elements, and not the states of an earlier launch."""
    return COMBINERS[reduce.combiner].summarise is not None and len(reduce.args) == 1


class ReductionBuilder:
    def __init__(self, frame: Frame, schedule: ReductionSchedule) -> None:
        self.frame, self.builder, self.schedule = frame, frame.builder, schedule
        self.passes, self.extents = Passes(frame.region), frame.region.space.extents
        self.shape = height, width = schedule.rows_per_block, schedule.block_columns
        self.reach = self.extents | {
            ROW: overhang(self.extents[ROW], height),
            COLUMN: overhang(self.extents[COLUMN], width),
        }

    def build(self) -> Program:
        builder, schedule = self.builder, self.schedule
        if self.passes.column_stores:
            self._walk_rows(builder.program_id())
            return Program(builder.finish(), self.extents[BATCH], schedule.warps, stages=1)
        row_blocks = ceiling(self.extents[ROW], schedule.rows_per_block)
        piece, block = self.frame.peel_off("piece", builder.program_id(), self.extents[BATCH], row_blocks)
        at = {
            BATCH: piece,
            ROW: self._lanes(ROW, ZERO if row_blocks == 1 else block * schedule.rows_per_block),
        }
        known = self._merge_pieces(at)
        if schedule.streamed:
            self._stream(at, known)
        else:
            self._on_chip(at, known)
        return Program(builder.finish(), expand(self.extents[BATCH] * row_blocks), schedule.warps, stages=1)

    def _lanes(self, axis: Symbol, start: Expr) -> Expr:
        """A block's only row is a scalar, as are its statistics, so that none has a layout to convert."""
        dim = int(axis == COLUMN)
        lanes = (
            self.builder.lanes(f"{axis.name}s", self.shape[dim], dim) if dim or self.shape[0] > 1 else ZERO
        )
        return self.builder.let(axis.name, start + lanes)

    def _results(self, found: Iterable[Statistic], states: Sequence[Partial]) -> dict[int, Value]:
        """The region's values that some finished statistics of the rows stand for."""
        shape = (self.shape[0], 1) if self.schedule.rows_per_block > 1 else ()
        return {
            position: self.builder.reshape(value, shape) for position, value in _fields(found, states).items()
        }

    def _across_lanes(self, states: list[Partial]) -> list[Partial]:
        if self.frame.region.invariant:
            return statistics.reduce_in_pairs(self.builder, states)
        return statistics.reduce(self.builder, states, 1)

    def _across_warps(self, states: list[Partial]) -> list[Partial]:
        """Triton's reductions have covered that level already."""
        return states

    def _store_rows(self, at: dict[Symbol, Expr], known: Mapping[int, Value]) -> None:
        """Where a warp holds whole rows, each row's first thread stores its result, with no barrier.

        Left to itself, Triton would gather the results of neighbouring rows through shared memory.
        """
        threads, stores, reach = self.schedule.threads_per_row, self.passes.row_stores, self.reach
        if self.schedule.rows_per_block > 1 and self.schedule.warps_per_row == 1 and threads > 1:
            lane = symbol("lane")
            at, reach = at | {lane: self.builder.lanes("lane", threads, 1)}, reach | {lane: ZERO + threads}
            # In the lane that stores this changes nothing. Triton now sees lanes, not rows, as neighbours.
            one = Quotient(lane, ZERO + threads) + 1
            stores = [
                replace(s, address=s.address * one + lane, mask=(*s.mask, Within(lane, ONE))) for s in stores
            ]
        tiles = Tiles(self.frame, at, reach, known)
        for store in stores:
            tiles.store(store)

    def _lane_state(self, tiles: Tiles, reduce: Reduce, shape: tuple[int, int]) -> Partial:
        fields = [tiles.value(arg) for arg in reduce.args]
        return statistics.padded(
            self.builder, reduce.combiner, fields, tiles.mask("valid", reduce.mask), shape
        )

    def _merge_pieces(self, at: dict[Symbol, Expr]) -> dict[int, Value]:
        """In a second stage: the statistics, from the partial states that the first stage left."""
        if not (found := self.passes.reductions(PART)):
            return {}
        width = next_power_of_two(int(self.extents[PART]))
        tiles = Tiles(
            self.frame, at | {PART: self.builder.lanes("part", width, 1)}, self.reach | {PART: ZERO + width}
        )
        states = [self._lane_state(tiles, reduce, (self.shape[0], width)) for reduce, _ in found]
        return self._results(found, statistics.reduce(self.builder, states, 1))

    # Rows on chip

    def _slices(self, at: dict[Symbol, Expr], known: dict[int, Value]) -> list[Tiles]:
        width = self.schedule.block_columns
        return [
            Tiles(
                self.frame,
                at | {COLUMN: self._lanes(COLUMN, ZERO + start)},
                self.reach | {COLUMN: ZERO + start + width},
                known,
                shape=self.shape,
            )
            for start in range(0, self.schedule.slices * width, width)
        ]

    def _on_chip(self, at: dict[Symbol, Expr], known: dict[int, Value]) -> list[Tiles]:
        """Every element is loaded once, and each level of statistics is one trip across the threads."""
        builder, slices = self.builder, self._slices(at, known)
        # No load moves above a barrier or a store, so all that stream from memory start now.
        for position, tiles in itertools.product(self.passes.streamed_loads, slices):
            if self.passes.levels[position] == 0:
                tiles.value(position)
        for level in range(self.passes.depth + 1):
            for store, tiles in itertools.product(self.passes.stores_in_pass(level), slices):
                tiles.value(store.value)
            for store, tiles in itertools.product(self.passes.stores_in_pass(level), slices):
                tiles.store(store)
            found = self.passes.reductions(level=level)
            cheap, costly = ([x for x in found if takes_elements(x[0]) == flag] for flag in (False, True))
            lanes = [
                statistics.merged(builder, [self._lane_state(t, r, self.shape) for t in slices])
                for r, _ in cheap
            ]
            states = self._across_lanes(lanes) + [
                statistics.summarise(
                    builder, r.combiner, [self._elements(t, r, self.shape) for t in slices], 1
                )
                for r, _ in costly
            ]
            known = known | self._results(cheap + costly, self._across_warps(states))
            for tiles in slices:
                tiles.define(known)
        self._store_rows(at, known)
        return slices

    def _elements(self, tiles: Tiles, reduce: Reduce, shape: Shape) -> statistics.Elements:
        def shaped(value: Value) -> Value:
            return self.builder.reshape(self.builder.broadcast(value, self.shape), shape)

        valid = tiles.mask("valid", reduce.mask)
        return shaped(tiles.value(reduce.args[0])), valid and shaped(valid)

    def _walk_rows(self, piece: Expr) -> None:
        """A block goes through its piece of the rows, and adds each to its running sums of the columns."""
        builder, found = self.builder, self.passes.reductions(ROW)
        initial = [
            statistics.identity(builder, reduce.combiner, [Type(reduce.dtype, self.shape)])
            for _ in range(self.schedule.slices)
            for reduce, _ in found
        ]

        def step(start: Expr, states: list[Partial]) -> list[Partial]:
            slices = self._on_chip({BATCH: piece, ROW: self._lanes(ROW, start)}, {})
            rows = (self._lane_state(tiles, reduce, self.shape) for tiles in slices for reduce, _ in found)
            return [statistics.merged(builder, pair) for pair in zip(states, rows, strict=True)]

        states = self._loop(
            "first_row", self.extents[ROW], self.shape[0], initial, step, self.schedule.stages
        )
        sums = iter(statistics.reduce(builder, states, 0))
        for tiles in self._slices({BATCH: piece}, {}):
            tiles.define(_fields(found, [next(sums) for _ in found]))
            for store in self.passes.column_stores:
                tiles.store(store)

    # Streamed rows

    def _stream(self, at: dict[Symbol, Expr], known: dict[int, Value]) -> None:
        for level in range(self.passes.count):
            known = known | self._pass(level, at, Tiles(self.frame, at, self.reach, known))
        self._store_rows(at, known)

    def _pass(self, level: int, at: dict[Symbol, Expr], rows: Tiles) -> dict[int, Value]:
        """One loop over the columns. Threads keep to themselves until it ends."""
        builder, width, region = self.builder, self.schedule.block_columns, self.frame.region
        found, stores = self.passes.reductions(level=level), self.passes.stores_in_pass(level)
        needed = region.needed_for(self.passes.roots(level), through_accumulations=False)
        known = {position: rows.value(position) for position in needed if position not in self.passes.varying}

        def initial(reduce: Reduce) -> Partial:
            if takes_elements(reduce):
                fields = len(COMBINERS[reduce.combiner].identity(reduce.dtype))
                types = [Type(reduce.dtype, self._summary_shape)] * fields
            else:
                types = [Type(region.values[arg].dtype, self.shape) for arg in reduce.args]
            return statistics.identity(builder, reduce.combiner, types)

        def step(start: Expr, states: list[Partial]) -> list[Partial]:
            # Going back the way it came, a pass first meets what is most likely still in L2.
            if level % 2 and not region.invariant:
                start = (ceiling(self.extents[COLUMN], width) - 1) * width - start
            here = at | {COLUMN: self._lanes(COLUMN, start)}
            tiles = Tiles(self.frame, here, self.reach, known, shape=self.shape)
            for store in self.passes.read_backs(level):
                tiles.read_back(store)
            fresh = [
                self._summary(tiles, r) if takes_elements(r) else self._lane_state(tiles, r, self.shape)
                for r, _ in found
            ]
            for store in stores:
                tiles.store(store)
            return [statistics.merged(builder, pair) for pair in zip(states, fresh, strict=True)]

        states = self._loop("start", self.extents[COLUMN], width, [initial(r) for r, _ in found], step)
        if any(takes_elements(reduce) for reduce, _ in found):
            pairs = zip(found, states, strict=True)
            states = [state if takes_elements(r) else self._condensed(state) for (r, _), state in pairs]
        return self._results(found, self._across_warps(self._across_lanes(states)))

    @property
    def _summary_shape(self) -> Shape:
        """A costly combiner's running state has one lane for each thread."""
        return self.shape[0], self.schedule.threads_per_row

    @property
    def _by_thread(self) -> Shape:
        """A tile as [row, repeat, thread, element of a vector]. Dimensions 1 and 3 lie within a thread."""
        threads, vector = self.schedule.threads_per_row, self.schedule.vector
        return self.shape[0], self.shape[1] // (threads * vector), threads, vector

    def _summary(self, tiles: Tiles, reduce: Reduce) -> Partial:
        elements = self._elements(tiles, reduce, self._by_thread)
        return self._per_thread(statistics.summarise(self.builder, reduce.combiner, [elements], 3, 1))

    def _condensed(self, state: Partial) -> Partial:
        """A cheap combiner's lanes, merged down to the shape of a summary."""
        fields = tuple(self.builder.reshape(field, self._by_thread) for field in state.fields)
        [state] = statistics.reduce(self.builder, [Partial(state.combiner, fields)], 3, 1)
        return self._per_thread(state)

    def _per_thread(self, state: Partial) -> Partial:
        fields = (self.builder.reshape(self.builder.squeeze(x), self._summary_shape) for x in state.fields)
        return Partial(state.combiner, tuple(fields))

    def _loop(
        self,
        name: str,
        stop: Expr,
        step: int,
        initial: list[Partial],
        body: Callable[[Expr, list[Partial]], list[Partial]],
        stages: int = 1,
    ) -> list[Partial]:
        def flat_body(counter: Expr, *carried: Value) -> list[Value]:
            return statistics.flattened(body(counter, statistics.regrouped(carried, initial)))

        results = self.builder.loop(name, stop, step, statistics.flattened(initial), flat_body, stages)
        return statistics.regrouped(results, initial)


def _fields(found: Iterable[Statistic], states: Sequence[Partial]) -> dict[int, Value]:
    pairs = zip(found, states, strict=True)
    return {position: state.fields[field] for (_, used), state in pairs for field, position in used.items()}
