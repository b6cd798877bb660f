"""The order in which a reduction region's values can be computed."""

import functools

from sympy import Symbol

from inductor_ext.regions.region import COLUMN, ROW, Load, Reduce, Region, Store, expressions
from schedules.units import ITEM_BYTES

Statistic = tuple[Reduce, dict[int, int]]
"""One run of a combiner, and the position of each of its fields that the region uses."""


class Passes:
    """A value's level is the number of passes over its row that have to finish before it is known."""

    def __init__(self, region: Region) -> None:
        self.region = region
        self.levels: list[int] = []
        self.varying: set[int] = set()
        """The values that differ from column to column."""
        crosswise: set[int] = set()
        for position, value in enumerate(region.values):
            reduced = value.axis if isinstance(value, Reduce) else None
            self.levels.append(max((self.levels[arg] for arg in value.args), default=0) + (reduced == COLUMN))
            if reduced == ROW or not crosswise.isdisjoint(value.args):
                crosswise.add(position)
            moves = any(expr.has(COLUMN) for expr in expressions(value))
            if reduced is None and (moves or not self.varying.isdisjoint(value.args)):
                self.varying.add(position)
        self.column_stores = [store for store in region.stores if store.value in crosswise]
        rest = [store for store in region.stores if store.value not in crosswise]
        self.whole_stores = [store for store in rest if any(each.index.has(COLUMN) for each in store.mask)]
        self.row_stores = [store for store in rest if store not in self.whole_stores]

    @property
    def depth(self) -> int:
        return max(self.levels)

    @property
    def count(self) -> int:
        """How often a row is read if it is not kept."""
        return self.depth + bool(self.stores_in_pass(self.depth))

    @functools.cached_property
    def streamed_loads(self) -> list[int]:
        """The loads of the region's large inputs, which it reads once for each element."""
        loads = (
            position for position in sorted(self.varying) if isinstance(self.region.values[position], Load)
        )
        return [position for position in loads if not self._is_shared_by_rows(position)]

    def stores_in_pass(self, level: int) -> list[Store]:
        return [store for store in self.whole_stores if self.levels[store.value] == level]

    def reductions(self, axis: Symbol = COLUMN, level: int | None = None) -> list[Statistic]:
        """The statistics over an axis whose elements are known at a level. None depends on another."""
        found: dict[object, Statistic] = {}
        for position, value in enumerate(self.region.values):
            if (
                isinstance(value, Reduce)
                and value.axis == axis
                and level in (None, self.levels[position] - 1)
            ):
                found.setdefault((value.combiner, value.args), (value, {}))[1][value.field] = position
        return list(found.values())

    def roots(self, level: int) -> list[int]:
        """What a pass computes for each element."""
        elements = [arg for reduce, _ in self.reductions(level=level) for arg in reduce.args]
        return elements + [store.value for store in self.stores_in_pass(level)]

    def read_backs(self, level: int) -> list[Store]:
        """Earlier passes' stores that this one should load, since what they came from is more to read."""

        def read_bytes(stores: list[Store]) -> int:
            given = [store.value for store in stores]
            needed = self.region.needed_for(self.roots(level), through_accumulations=False, given=given)
            read = set(needed) & {*given, *self.streamed_loads}
            return sum(ITEM_BYTES[self.region.values[position].dtype] for position in read)

        chosen: list[Store] = []
        for store in self.whole_stores:
            if self.levels[store.value] < level and read_bytes([*chosen, store]) < read_bytes(chosen):
                chosen.append(store)
        return chosen

    def held(self) -> int:
        """The most 32-bit words of one element that wait in registers for a reduction to finish."""
        values, last_use = self.region.values, dict.fromkeys(self.varying, 0)
        for position, value in enumerate(values):
            for arg in self.varying.intersection(value.args):
                last_use[arg] = max(last_use[arg], self.levels[position] - isinstance(value, Reduce))
        return max(
            sum(
                2 if ITEM_BYTES[values[position].dtype] == 8 else 1
                for position, last in last_use.items()
                if self.levels[position] <= level < last and not self._is_shared_by_rows(position)
            )
            for level in range(self.depth + 1)
        )

    def _is_shared_by_rows(self, position: int) -> bool:
        """Such as a norm's weight, which need not be loaded until it is used."""
        sources = [self.region.values[each] for each in self.region.needed_for([position])]
        indices = [
            each.address if isinstance(each, Load) else each
            for each in sources
            if not isinstance(each, Reduce)
        ]
        return self.region.space.extents[ROW] != 1 and not any(
            expr.has(ROW) for expr in expressions(tuple(indices))
        )
