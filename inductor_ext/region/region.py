"""A region: everything that one kernel computes, as frozen data.

Its values form a scalar program over an iteration space. An axis means nothing by its name: what it is
follows from the accumulations that run along it and the stores that span it.
"""

import functools
import itertools
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from sympy import Expr, Symbol

from inductor_ext.region.dtypes import DType
from inductor_ext.region.index import Index, Mask, Space, size_symbol, symbol
from inductor_ext.region.ops import OPS
from inductor_ext.region.values import (
    Apply,
    Dot,
    Group,
    Load,
    Reduce,
    Store,
    Subscript,
    Value,
    is_accumulation,
    map_expressions,
    symbols_in,
)

Kind = Literal["matmul", "attention", "reduction", "copy"]


@dataclass(frozen=True)
class Axis:
    symbol: Symbol
    extent: Expr


@dataclass(frozen=True)
class Tensor:
    dtype: DType
    shape: Index
    strides: Index
    aligned: bool = True
    """Its first element lies on a 16-byte boundary."""
    in_place: bool = False
    """An output that exists already, of which only some elements are written."""
    updated_by: int | None = None
    """For an input such as a recurrent state: the output that is the same memory."""


@dataclass(frozen=True)
class Region:
    kind: Kind
    """A label for names and reports. What is done with a region follows from the rest."""
    axes: tuple[Axis, ...]
    rows: Symbol
    """The axis that runs down every tile."""
    sizes: int
    """How many sizes (`s0`, `s1`, ...) arrive at launch."""
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    values: tuple[Value, ...]
    stores: tuple[Store, ...]
    exact: bool = False
    """No multiplication may be contracted with an addition."""
    invariant: bool = False
    """The order of a row's arithmetic, and the kernel's text, must not depend on the number of rows."""
    whole_rows: bool = False
    """A block takes whole rows, as for their statistics, and not a tile of the columns."""
    along_keys: bool = False
    """A block holds some rows and goes along the keys, making each step's scores in its loop."""

    def __hash__(self) -> int:
        return self._hash

    @functools.cached_property
    def _hash(self) -> int:
        """Regions are the keys of many caches."""
        return hash((self.axes, self.values, self.stores))

    @functools.cached_property
    def extents(self) -> dict[Symbol, Expr]:
        return {axis.symbol: axis.extent for axis in self.axes}

    @functools.cached_property
    def space(self) -> Space:
        subscripts = {value.name: value.extent for value in self.values if isinstance(value, Subscript)}
        return Space(self.extents | subscripts)

    @functools.cached_property
    def spans(self) -> list[frozenset[Symbol]]:
        """For each value, the axes that it varies along."""
        spans: list[frozenset[Symbol]] = []
        for value in self.values:
            axes = frozenset(symbols_in(value) & self.extents.keys()).union(*(spans[x] for x in value.args))
            sums = isinstance(value, Dot | Group) or is_accumulation(value)
            spans.append(axes - {value.axis} if sums else axes)  # type: ignore[union-attr]
        return spans

    @functools.cached_property
    def outer(self) -> list[Symbol]:
        """The axes that no tile has, such as a batch. A block works at one index of each."""
        named = symbols_in(self.stores).union(*(self.spans[root] for root in roots_of(self.stores)))
        tiled = {self.rows, *(axis for store in self.stores for axis in store.axes)}
        return [axis for axis in self.extents if axis in named - tiled]

    @functools.cached_property
    def inlined_length(self) -> int:
        """The instructions of its long functions, for each element."""
        return sum(OPS[x.op].length for x in self.values if isinstance(x, Apply) and x.dtype.is_float)

    @property
    def draws(self) -> bool:
        """Whether it makes random numbers."""
        return any(isinstance(value, Apply) and value.op == "philox" for value in self.values)

    @functools.cached_property
    def dots(self) -> dict[int, Dot]:
        """The products that take a loop."""
        return {i: value for i, value in enumerate(self.values) if isinstance(value, Dot) and not value.thin}

    @functools.cached_property
    def is_nested(self) -> bool:
        """Whether a product or a statistic reads scores that are made in its loop."""
        pairs = itertools.product(self.dots.values(), repeat=2)
        return self.along_keys or any(inner.columns == outer.axis for inner, outer in pairs)

    @property
    def is_matmul(self) -> bool:
        """Whether it has products, none of which reads another."""
        return bool(self.dots) and not self.is_nested

    @property
    def merges_products(self) -> bool:
        """Whether it is the second stage of a split K, or of split keys."""
        return not self.dots and (self.kind == "attention" or not (self.whole_rows or self.kind == "copy"))

    @functools.cached_property
    def thin_dots(self) -> dict[int, Dot]:
        return {i: value for i, value in enumerate(self.values) if isinstance(value, Dot) and value.thin}

    @functools.cached_property
    def groups(self) -> dict[int, Group]:
        return {i: value for i, value in enumerate(self.values) if isinstance(value, Group)}

    @property
    def matmuls_side_by_side(self) -> int:
        """Each has columns of its own."""
        return len({store.axes[1:] for store in self.stores} & {(dot.columns,) for dot in self.dots.values()})

    @property
    def is_split(self) -> bool:
        """Whether blocks accumulate pieces of an axis, which another launch merges."""
        masks = (each for value in self.values if isinstance(value, Dot | Reduce) for each in value.mask)
        return any(each.index.has(*self.outer) for each in masks)

    @property
    def size_symbols(self) -> tuple[Symbol, ...]:
        return tuple(size_symbol(position) for position in range(self.sizes))

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return self.inputs + self.outputs

    @property
    def accesses(self) -> tuple[Load | Store, ...]:
        return (*(value for value in self.values if isinstance(value, Load)), *self.stores)

    def bind(self, sizes: Sequence[Any]) -> dict[Symbol, Any]:
        return dict(zip(self.size_symbols, sizes, strict=True))

    def for_all_rows(self, mask: Mask) -> Mask:
        """The conditions that are the same for each row, and so can mask a right operand."""
        spans = zip(self.values, self.spans, strict=True)
        of_rows = (x.name for x, span in spans if isinstance(x, Subscript) and self.rows in span)
        names = {self.rows, *of_rows}
        return tuple(each for each in mask if names.isdisjoint(symbols_in(each)))

    def tensor_of(self, access: Load | Store) -> Tensor:
        return self.inputs[access.input] if isinstance(access, Load) else self.outputs[access.output]

    def fresh_axis(self, name: str) -> Symbol:
        names = (symbol(f"{name}{number or ''}") for number in itertools.count())
        return next(each for each in names if each not in self.extents)

    def needed_for(
        self, roots: Iterable[int], through_accumulations: bool = True, given: Collection[int] = ()
    ) -> list[int]:
        """The values that some others depend on, themselves included, in order. The `given` need none."""
        needed: set[int] = set()
        pending = list(roots)
        while pending:
            if (position := pending.pop()) not in needed:
                needed.add(position)
                value = self.values[position]
                if position not in given and (through_accumulations or not is_accumulation(value)):
                    pending += value.args
        return sorted(needed)


def roots_of(stores: Iterable[Store]) -> list[int]:
    return [arg for store in stores for arg in store.args]


def with_stores(region: Region, stores: Sequence[Store]) -> Region:
    """With these stores alone, and only their outputs."""
    kept = list(dict.fromkeys(store.output for store in stores))
    renumbered = tuple(replace(store, output=kept.index(store.output)) for store in stores)
    return replace(region, outputs=tuple(region.outputs[old] for old in kept), stores=renumbered)


def without_dead_values(region: Region) -> Region:
    kept = region.needed_for(roots_of(region.stores))
    if len(kept) == len(region.values):
        return region
    moved = {old: new for new, old in enumerate(kept)}
    values = tuple(region.values[old].renumbered(moved) for old in kept)
    return replace(region, values=values, stores=tuple(store.renumbered(moved) for store in region.stores))


def compact(region: Region) -> tuple[Region, list[int], list[int]]:
    """Drop unused values, inputs and sizes, and number the rest in order of use.

    Also returns the old positions of the inputs and of the sizes that remain.
    """
    region = without_dead_values(region)
    inputs: dict[int, int] = {}
    values = tuple(
        replace(value, input=inputs.setdefault(value.input, len(inputs)))
        if isinstance(value, Load)
        else value
        for value in region.values
    )
    region = replace(region, inputs=tuple(region.inputs[old] for old in inputs), values=values)
    if not region.sizes:
        return region, list(inputs), []
    used = symbols_in(region)
    sizes = [old for old in range(region.sizes) if size_symbol(old) in used]
    renamed = {size_symbol(old): size_symbol(new) for new, old in enumerate(sizes)}
    region = map_expressions(region, lambda expr: expr.xreplace(renamed))
    return replace(region, sizes=len(sizes)), list(inputs), sizes
