"""What a reduction's loops along its rows read, and what they keep."""

import functools

from sympy import Expr, Symbol

from inductor_ext.region.index import expand
from inductor_ext.region.region import Region
from inductor_ext.region.values import Load, Reduce, Store, is_accumulation, symbols_in
from inductor_ext.transforms.nest import Branch, Loop, nest_of, step_roots, walk


class Rows:
    def __init__(self, region: Region, branch: Branch) -> None:
        self._region, loops = region, list(walk(branch.loops))
        self.axis: Symbol = branch.columns or (loops[-1].axis if loops else region.axes[-1].symbol)
        """What a row runs along."""
        self.passes = [loop for loop in loops if loop.axis == self.axis]
        self.column_sums = sum(len(loop.statistics) for loop in loops if loop.axis == region.rows)
        self.whole_stores = [store for store in region.stores if len(store.axes) == 2]

    @property
    def depth(self) -> int:
        """How many statistics of a row wait for each other."""
        return sum(bool(loop.statistics) for loop in self.passes)

    @property
    def reading_passes(self) -> int:
        """One that only computes on positions, such as the sum of a one-hot row, costs no memory traffic."""
        reading = sum(bool(self._read(loop, [])) for loop in self.passes)
        return reading or len(self.passes)

    @functools.cached_property
    def streamed_loads(self) -> dict[int, Load]:
        """The loads of the region's large inputs, which it reads once for each element."""
        values = enumerate(self._region.values)
        return {i: value for i, value in values if isinstance(value, Load) and self._is_for_each_element(i)}

    @functools.cached_property
    def common_start(self) -> Expr | None:
        """Where a row starts, if all that lies along it is contiguous from there in aligned tensors."""
        region = self._region
        accesses = [access for access in region.accesses if access.address.has(self.axis)]
        starts = {expand(access.address - self.axis) for access in accesses}
        if len(starts) != 1 or not all(region.tensor_of(access).aligned for access in accesses):
            return None
        [start] = starts
        is_known = start.free_symbols <= {region.rows, *region.outer, *region.size_symbols}
        return start if is_known and region.space.nonnegative(start) else None

    def eviction(self, loop: Loop) -> dict[Load, str]:
        """Where a row is read more than once, the cache should keep it until the last time, and no longer."""
        later = {
            x
            for each in self.passes[self.passes.index(loop) + 1 :]
            for x in self._read(each, self.read_backs(each))
        }
        loads = self.streamed_loads.items() if len(self.passes) > 1 else ()
        return {load: "evict_last" if position in later else "evict_first" for position, load in loads}

    def _read(self, loop: Loop, read_backs: list[Store]) -> set[int]:
        given = [store.value for store in read_backs]
        needed = self._region.needed_for(step_roots(self._region, loop.results, loop.stores), False, given)
        return {*given, *self.streamed_loads}.intersection(needed)

    def read_backs(self, loop: Loop) -> list[Store]:
        """Earlier passes' stores that a pass should load, since what they came from is more to read."""

        def read_bits(stores: list[Store]) -> int:
            return sum(self._region.values[position].dtype.bits for position in self._read(loop, stores))

        chosen: list[Store] = []
        for store in (store for each in self.passes[: self.passes.index(loop)] for store in each.stores):
            if read_bits([*chosen, store]) < read_bits(chosen):
                chosen.append(store)
        return chosen

    def held(self) -> int:
        """The most 32-bit words of one element that wait in registers for a statistic to finish."""
        values = self._region.values
        finished_after = {x: number for number, loop in enumerate(self.passes, 1) for x in loop.results}
        known_after: list[int] = []
        last_used_after: dict[int, int] = {}
        for position, value in enumerate(values):
            ready = max((known_after[arg] for arg in value.args), default=0)
            known_after.append(finished_after.get(position, ready))
            for arg in filter(self._is_for_each_element, value.args):
                last_used_after[arg] = max(last_used_after.get(arg, 0), ready)
        return max(
            sum(
                max(values[position].dtype.bits // 32, 1)
                for position, last in last_used_after.items()
                if known_after[position] <= number < last
            )
            for number in range(self.depth + 1)
        )

    def _is_for_each_element(self, position: int) -> bool:
        """Unlike a norm's weight, which all rows share and which need not be loaded until it is used."""
        region = self._region
        if self.axis not in region.spans[position] or is_accumulation(region.values[position]):
            return False
        return region.extents[region.rows] == 1 or self._differs_by_row[position]

    @functools.cached_property
    def _differs_by_row(self) -> list[bool]:
        """A load's mask may name the rows where its address does not."""
        differs: list[bool] = []
        for value in self._region.values:
            own = () if isinstance(value, Reduce) else value.address if isinstance(value, Load) else value
            differs.append(self._region.rows in symbols_in(own) or any(differs[arg] for arg in value.args))
        return differs


_remembered = functools.lru_cache(maxsize=4096)(Rows)


def rows_of(region: Region) -> Rows:
    """Loops are told apart by identity, so these have to be of the very nest that `nest_of` gives now."""
    return _remembered(region, *nest_of(region))
