"""Compute the statistics of rows: from step to step of a loop, or from slices that are held on chip."""

from collections.abc import Sequence

from inductor_ext.ir import partials
from inductor_ext.ir.partials import Partial, is_summarised
from inductor_ext.ir.program import Shape, Type, Value
from inductor_ext.ir.tiles import Function, Tiles
from inductor_ext.region.combiners import COMBINERS
from inductor_ext.region.values import Reduce
from inductor_ext.transforms.nest import Statistic


def fields_of(statistics: Sequence[Statistic], states: Sequence[Partial]) -> dict[int, Value]:
    """The region's values that some states stand for."""
    pairs = zip(statistics, states, strict=True)
    return {position: state.fields[i] for each, state in pairs for i, position in each.fields.items()}


class Statistics:
    """In a loop, a cheap combiner keeps a state in each lane, and a costly one a summary of each line."""

    def __init__(self, function: Function, height: int) -> None:
        self._region, self._builder, self._height = function.region, function.builder, height

    def initial(self, reduce: Reduce, shape: Shape) -> Partial:
        types = [Type(self._region.values[each].dtype, shape) for each in reduce.elements]
        if is_summarised(reduce):
            fields = len(COMBINERS[reduce.combiner].identity(reduce.dtype))
            dtypes = [each.dtype for each in types] if len(types) == fields else [reduce.dtype] * fields
            types = [Type(dtype, self._summary_shape(shape)) for dtype in dtypes]
        return partials.identity(self._builder, reduce.combiner, types)

    def updated(self, state: Partial, reduce: Reduce, tiles: Tiles) -> Partial:
        if is_summarised(reduce):
            return self._summarised(state, reduce, tiles)
        return partials.merged(self._builder, [state, tiles.lanes_of(reduce)])

    def finished(self, statistics: Sequence[Statistic], states: Sequence[Partial]) -> list[Partial]:
        """After a loop. All that is left to merge shares one trip across the threads."""
        if any(is_summarised(each.reduce) for each in statistics):
            pairs = zip(statistics, states, strict=True)
            states = [
                state if is_summarised(each.reduce) else self._condensed(state) for each, state in pairs
            ]
        return self._of_rows(self._across_lanes(states))

    def of_slices(self, statistics: Sequence[Statistic], slices: Sequence[Tiles]) -> list[Partial]:
        builder = self._builder
        cheap, costly = ([x for x in statistics if is_summarised(x.reduce) == flag] for flag in (False, True))
        states = self._across_lanes(
            [partials.merged(builder, [x.lanes_of(each.reduce) for x in slices]) for each in cheap]
        )
        for each in costly:
            elements = [tiles.elements_of(each.reduce, tiles.shape) for tiles in slices]
            combiner = each.reduce.combiner
            states.append(partials.summarise(builder, combiner, elements, 1, shape=self._folded_shape))
        finished = self._of_rows(states)
        return [finished[(cheap + costly).index(each)] for each in statistics]

    @property
    def _row_shape(self) -> Shape:
        """The statistics of a block's only row are scalars, so that none has a layout to convert."""
        return (self._height, 1) if self._height > 1 else ()

    @property
    def _folded_shape(self) -> Shape | None:
        """What each fold of a summary is given at once, if it is the whole row's."""
        return self._row_shape

    def _of_rows(self, states: list[Partial]) -> list[Partial]:
        fields = [self._builder.reshape(x, self._row_shape) for x in partials.flattened(states)]
        return partials.regrouped(fields, states)

    def _across_lanes(self, states: Sequence[Partial]) -> list[Partial]:
        if self._region.invariant:
            return partials.reduce_in_pairs(self._builder, states)
        return partials.reduce(self._builder, states, 1)

    def _summary_shape(self, shape: Shape) -> Shape:
        return shape[0], 1

    def _summarised(self, state: Partial, reduce: Reduce, tiles: Tiles) -> Partial:
        elements = tiles.elements_of(reduce, tiles.shape)
        return partials.summarise(self._builder, reduce.combiner, [elements], 1, before=state)

    def _condensed(self, state: Partial) -> Partial:
        """A cheap combiner's lanes, merged down to the shape of a summary."""
        return partials.reduce(self._builder, [state], 1)[0]


class StatisticsByThread(Statistics):
    """Each thread keeps a summary of its own, so that threads do not meet until the loop ends."""

    def __init__(self, function: Function, height: int, threads: int, vector: int) -> None:
        super().__init__(function, height)
        self._threads, self._vector = threads, vector

    def _summary_shape(self, shape: Shape) -> Shape:
        return shape[0], self._threads

    def _by_thread(self, shape: Shape) -> Shape:
        """A tile as [row, repeat, thread, element of a vector]. Dimensions 1 and 3 lie within a thread."""
        return shape[0], shape[1] // (self._threads * self._vector), self._threads, self._vector

    def _summarised(self, state: Partial, reduce: Reduce, tiles: Tiles) -> Partial:
        elements = tiles.elements_of(reduce, self._by_thread(tiles.shape))
        fresh = partials.summarise(self._builder, reduce.combiner, [elements], 3, 1)
        return partials.merged(self._builder, [state, self._for_each_thread(fresh)])

    def _condensed(self, state: Partial) -> Partial:
        fields = tuple(self._builder.reshape(x, self._by_thread(x.type.shape)) for x in state.fields)
        return self._for_each_thread(*partials.reduce(self._builder, [Partial(state.combiner, fields)], 3, 1))

    def _for_each_thread(self, state: Partial) -> Partial:
        builder, shape = self._builder, (self._height, self._threads)
        return Partial(
            state.combiner, tuple(builder.reshape(builder.squeeze(x), shape) for x in state.fields)
        )
