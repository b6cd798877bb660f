"""The loops in which a matmul region's accumulations run."""

import functools
from dataclasses import dataclass, field

from sympy import Symbol

from inductor_ext.regions.region import Dot, Reduce, Region


@dataclass(frozen=True)
class Loop:
    axis: Symbol
    dots: dict[int, Dot] = field(default_factory=dict)
    """Products of one left operand, which they load once."""
    statistics: dict[int, Reduce] = field(default_factory=dict)
    """Of A's rows."""

    @property
    def accumulations(self) -> list[Dot | Reduce]:
        return [*self.dots.values(), *self.statistics.values()]


@functools.lru_cache(maxsize=4096)
def loops_of(region: Region, column: Symbol) -> list[Loop]:
    """In order. A statistic that no operand waits for rides along in a product's loop."""
    needed = region.needed_for(root for store in region.stores_along(column) for root in store.roots)
    dots = {position: region.dots[position] for position in needed if position in region.dots}
    products: dict[object, Loop] = {}
    for position, dot in dots.items():
        key = position if len(dot.args) == 3 else (dot.args[0], dot.depth)
        products.setdefault(key, Loop(dot.depth)).dots[position] = dot

    statistics = {i: x for i in needed if isinstance(x := region.values[i], Reduce) and not x.width}
    awaited = [arg for position in (*dots, *statistics) for arg in region.values[position].args[:2]]
    early, levels = set(region.needed_for(awaited)), dict[int, int]()
    passes: dict[tuple[int, str], Loop] = {}
    for position, statistic in statistics.items():
        levels[position] = 1 + max(levels.get(each, 0) for each in region.needed_for(statistic.args))
        host = next((loop for loop in products.values() if loop.axis == statistic.axis), None)
        if position in early or host is None:
            host = passes.setdefault((levels[position], statistic.axis.name), Loop(statistic.axis))
        host.statistics[position] = statistic
    return [*(passes[key] for key in sorted(passes)), *products.values()]
