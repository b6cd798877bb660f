"""The order of a region's loops, derived once, as data. The builder walks it and the planner prices it.

    softmax(q @ k) @ v         tile along m, n
                                 loop along j: peak, total, and the product with v
                                   loop along d: the product of q and k
                                 store

An accumulation runs as far out as the axes that it varies along allow. One that needs the finished result
of another gets a later loop, and those that need not wait for each other share one.
"""

import functools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from sympy import Expr, Symbol, sign

from inductor_ext.region.index import Mask, Quotient, Within, expand
from inductor_ext.region.notation import spell
from inductor_ext.region.printer import names
from inductor_ext.region.region import Region, roots_of
from inductor_ext.region.values import Dot, Reduce, Store, Subscript, is_accumulation


@dataclass(frozen=True)
class Statistic:
    """One run of a combiner."""

    reduce: Reduce
    fields: dict[int, int]
    """For each field of its state that the region uses, the position of that value."""


@dataclass(frozen=True, eq=False)
class Loop:
    """Each step runs the inner loops, updates the statistics and then the products, and stores."""

    axis: Symbol
    dots: dict[int, Dot]
    """Products of one left operand, which they load once."""
    statistics: tuple[Statistic, ...]
    inner: tuple["Loop", ...]
    stores: tuple[Store, ...]
    mask: Mask
    """The conditions under which it does anything."""
    bounding: Mask
    """Those of them that give its starts and its ends."""
    starts: tuple[Expr, ...]
    ends: tuple[Expr, ...]
    """For one row, the loop does nothing before any of the starts, or from any of the ends on."""

    @property
    def results(self) -> list[int]:
        """The values that it carries from step to step."""
        return [*self.dots, *(position for each in self.statistics for position in each.fields.values())]


@dataclass(frozen=True, eq=False)
class Branch:
    """What a block does with one tile: its loops in order, and then its stores."""

    columns: Symbol | None
    """The tile's second axis. Matmuls side by side have a branch each, and a row's reduction has none."""
    loops: tuple[Loop, ...]
    stores: tuple[Store, ...]


def walk(loops: Iterable[Loop]) -> Iterator[Loop]:
    """Every loop, however deeply nested, each after those within it."""
    for loop in loops:
        yield from walk(loop.inner)
        yield loop


def step_roots(region: Region, accumulations: Iterable[int], stores: Iterable[Store]) -> list[int]:
    """What one step of a loop reads."""
    return [*(arg for position in accumulations for arg in region.values[position].args), *roots_of(stores)]


@functools.lru_cache(maxsize=4096)
def nest_of(region: Region) -> tuple[Branch, ...]:
    looped = {value.axis for value in region.values if is_accumulation(value)}  # type: ignore[union-attr]
    tile_columns: dict[Symbol, None] = {}
    for store in region.stores:
        axis = store.axes[-1]
        # A block that holds whole rows writes them in a loop, like the loops that read them.
        in_a_loop = len(store.axes) == 2 and (axis in looped or region.whole_rows)
        if axis != region.rows and not in_a_loop:
            tile_columns[axis] = None

    by_columns: dict[Symbol | None, list[Store]] = {axis: [] for axis in tile_columns} or {None: []}
    for store in region.stores:
        by_columns.get(store.axes[-1], next(iter(by_columns.values()))).append(store)
    branches = []
    for columns, stores in by_columns.items():
        bound = {*region.outer, *({region.rows} - looped), *filter(None, [columns])}
        branches.append(Branch(columns, *_scope(region, [], stores, bound, set())))
    return tuple(branches)


def _scope(
    region: Region, carried: Sequence[int], stores: Sequence[Store], bound: set[Symbol], done: set[int]
) -> tuple[tuple[Loop, ...], tuple[Store, ...]]:
    """The loops that run where some axes are bound, and the stores that are left for after them.

    `carried` are the accumulations of the loop around. The `done` ones belong to outer loops.
    """
    needed = region.needed_for(step_roots(region, carried, stores), given=done)
    own = [
        x for x in needed if is_accumulation(region.values[x]) and region.spans[x] <= bound and x not in done
    ]
    passes = _passes(region, needed, set(own))

    groups: dict[tuple[int, Symbol, int | None], tuple[list[int], list[Store]]] = {}

    def group(number: int, axis: Symbol) -> tuple[list[int], list[Store]]:
        """Row reductions and stores fuse into a product's K loop, if there is one."""
        key = next((key for key in groups if key[:2] == (number, axis)), (number, axis, None))
        return groups.setdefault(key, ([], []))

    for position in own:
        if dot := region.dots.get(position):
            groups.setdefault((passes[position], dot.axis, dot.left), ([], []))[0].append(position)
    for position in own:
        if isinstance(reduce := region.values[position], Reduce):
            group(passes[position], reduce.axis)[0].append(position)
    for store in stores:
        if unbound := [axis for axis in store.axes if axis not in bound]:
            group(1 + max(passes[arg] for arg in store.args), unbound[0])[1].append(store)

    # Within a pass, products go last, so that their accumulators are held for the shortest time.
    order = sorted(groups, key=lambda key: (key[0], key[2] is not None))
    loops = tuple(_loop(region, key[1], *groups[key], bound, done | set(own)) for key in order)
    return loops, tuple(store for store in stores if bound.issuperset(store.axes))


def _passes(region: Region, needed: Sequence[int], own: set[int]) -> dict[int, int]:
    """For each value, how many of a scope's loops have to finish one after another before it is known."""
    passes: dict[int, int] = {}
    for position in needed:
        value = region.values[position]
        passes[position] = max((passes.get(arg, 0) for arg in value.args), default=0) + (position in own)
        if isinstance(value, Dot) and position in own and value.peak in own:
            others = set(region.needed_for([value.left, value.right], given=[value.peak])) & own - {
                value.peak
            }
            passes[position] = max([passes[value.peak], *(1 + passes[other] for other in others)])
    return passes


def _loop(
    region: Region, axis: Symbol, carried: list[int], stores: list[Store], bound: set[Symbol], done: set[int]
) -> Loop:
    statistics: dict[object, Statistic] = {}
    for position in carried:
        if isinstance(reduce := region.values[position], Reduce):
            key = reduce.combiner, reduce.elements, reduce.mask
            statistics.setdefault(key, Statistic(reduce, {})).fields[reduce.field] = position
    dots = {position: region.dots[position] for position in carried if position in region.dots}
    # A reduction that walks down its rows reads each of them in passes, as any other does.
    outside = set(region.outer) if axis == region.rows and region.whole_rows else bound
    inner, last_stores = _scope(region, carried, stores, outside | {axis}, done)

    parts: list[Any] = [*(region.values[position] for position in carried), *stores]
    shared = [each for each in parts[0].mask if all(each in part.mask for part in parts)]
    ranges = {each: found for each in shared if (found := _range(region, each, axis, bound))}
    starts, ends = (tuple(each[side] for each in ranges.values()) for side in (0, 1))
    contents = dots, tuple(statistics.values()), inner, last_stores
    return Loop(axis, *contents, tuple(shared), tuple(ranges), starts, ends)


def direction(expr: Expr, rows: Symbol) -> int | None:
    """1 if an index never falls from one row to the next, -1 if it never rises, and 0 if it stays."""
    slope, moving = expand(expr).as_independent(rows, as_Add=True)[1].as_coeff_Mul()
    if isinstance(moving, Quotient) and moving.args[1].is_Integer:
        moving = moving.args[0]
    return int(sign(slope)) if moving == rows or slope == 0 else None


def _range(region: Region, condition: Within, axis: Symbol, bound: set[Symbol]) -> tuple[Expr, Expr] | None:
    """Where along an axis a condition holds, if that moves with the row or comes from a tensor.

    0 <= m - j < 128  ->  from m - 127 up to m + 1
    """
    slope, outer = condition.index.coeff(axis), bound.intersection(region.outer)
    rest = expand(condition.index - slope * axis)
    loaded = {
        value.name
        for value, span in zip(region.values, region.spans, strict=True)
        if isinstance(value, Subscript)
        and span <= (outer | bound & {region.rows} if value.clamped else outer)
    }
    follows_rows = region.rows in bound and direction(rest, region.rows)
    same_for_the_tile = rest.free_symbols - {region.rows} if follows_rows else rest.free_symbols
    same_for_the_tile |= condition.extent.free_symbols
    moves = follows_rows or not loaded.isdisjoint(same_for_the_tile)
    if slope not in (1, -1) or not (moves and same_for_the_tile <= {*loaded, *outer, *region.size_symbols}):
        return None
    first = -rest if slope == 1 else rest - condition.extent + 1
    return expand(first), expand(first + condition.extent)


def print_nest(region: Region) -> str:
    def scope(loops: Iterable[Loop], stores: Iterable[Store]) -> list[str]:
        lines = []
        for loop in loops:
            bounds = "".join(
                f" in [{spell(x)}, {spell(y)})" for x, y in zip(loop.starts, loop.ends, strict=True)
            )
            lines.append(
                f"loop along {loop.axis}{bounds}" + f" for {names(loop.results)}" * bool(loop.results)
            )
            lines += scope(loop.inner, loop.stores)
        return [f"  {line}" for line in (*lines, *(f"store out{store.output}" for store in stores))]

    def tile(branch: Branch) -> list[str]:
        axes = ", ".join(str(axis) for axis in (region.rows, branch.columns) if axis)
        return [f"tile along {axes}", *scope(branch.loops, branch.stores)]

    return "\n".join(line for branch in nest_of(region) for line in tile(branch))
