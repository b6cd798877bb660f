"""A region: everything that one kernel computes, as frozen data.

Its values form a scalar program over an iteration space. A value refers to earlier ones by position.
Loads and stores carry their address and their whole mask, so views leave no other trace. A value or a
store whose expressions name a `Subscript` has that among its arguments.
"""

import dataclasses
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

import sympy
from sympy import Expr, Symbol

from inductor_ext.regions.index import Index, Mask, Space, size_symbol, symbol

BATCH, M, N, K = (symbol(name) for name in "bmnk")
ROW, COLUMN, PART = symbol("row"), symbol("column"), symbol("part")


@dataclass(frozen=True)
class Axis:
    symbol: Symbol
    extent: Expr


@dataclass(frozen=True)
class Tensor:
    dtype: str
    shape: Index
    strides: Index
    aligned: bool = True
    """Its first element lies on a 16-byte boundary."""
    in_place: bool = False
    """An output that exists already, of which only some elements are written."""


@dataclass(frozen=True)
class Load:
    """An element of an input, or zero where the mask is false."""

    dtype: str
    input: int
    address: Expr
    mask: Mask
    args: tuple[int, ...] = ()


@dataclass(frozen=True)
class Constant:
    dtype: str
    literal: str
    """As text, which keeps NaN equal to itself and -0.0 apart from 0.0."""
    args: tuple[()] = ()


@dataclass(frozen=True)
class Position:
    """An index expression used as a number."""

    dtype: str
    index: Expr
    args: tuple[int, ...] = ()


@dataclass(frozen=True)
class Inside:
    """Whether a mask is true."""

    mask: Mask
    dtype: str = "bool"
    args: tuple[int, ...] = ()


@dataclass(frozen=True)
class Cast:
    dtype: str
    args: tuple[int]


@dataclass(frozen=True)
class Apply:
    """A row of the op table."""

    dtype: str
    op: str
    args: tuple[int, ...]


@dataclass(frozen=True)
class Dot:
    """The sum along `depth`, under the mask, of a value at (`M`, depth) times one at (depth, `column`).

    A third argument is another product, whose accumulator this one goes on adding to.
    """

    dtype: str
    args: tuple[int, ...]
    mask: Mask
    tf32: bool = False
    depth: Symbol = K
    column: Symbol = N


@dataclass(frozen=True)
class Swap:
    """A value at the column `column ^ distance`, which lies in the same tile of a product."""

    dtype: str
    args: tuple[int]
    distance: int


@dataclass(frozen=True)
class Reduce:
    """One field of a combiner's state, over the elements of an axis where the mask is true.

    The arguments are an element or, with one for each field, a state from an earlier launch.
    """

    dtype: str
    combiner: str
    args: tuple[int, ...]
    mask: Mask
    field: int = 0
    axis: Symbol = COLUMN
    width: int = 0
    """Along a product's columns: each aligned run of this many is reduced by itself, within a tile."""


@dataclass(frozen=True)
class Subscript:
    """A value that addresses use under a name. Where the mask is true it must be in [0, extent)."""

    name: Symbol
    extent: Expr
    mask: Mask
    args: tuple[int, ...]
    dtype: str = "int64"


Value = Load | Constant | Position | Inside | Cast | Apply | Dot | Swap | Reduce | Subscript


@dataclass(frozen=True)
class Store:
    output: int
    value: int
    address: Expr
    mask: Mask
    args: tuple[int, ...] = ()

    @property
    def roots(self) -> tuple[int, ...]:
        return self.value, *self.args

    def renumbered(self, moved: Mapping[int, int] | Sequence[int]) -> "Store":
        return dataclasses.replace(self, value=moved[self.value], args=tuple(moved[arg] for arg in self.args))


@dataclass(frozen=True)
class Region:
    kind: Literal["matmul", "reduction", "copy"]
    axes: tuple[Axis, ...]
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

    @property
    def rows(self) -> Symbol:
        return M if self.kind == "matmul" else ROW

    @property
    def space(self) -> Space:
        subscripts = {value.name: value.extent for value in self.values if isinstance(value, Subscript)}
        return Space({axis.symbol: axis.extent for axis in self.axes} | subscripts)

    @property
    def size_symbols(self) -> tuple[Symbol, ...]:
        return tuple(size_symbol(position) for position in range(self.sizes))

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return self.inputs + self.outputs

    @property
    def accesses(self) -> tuple[Load | Store, ...]:
        return (*(value for value in self.values if isinstance(value, Load)), *self.stores)

    @property
    def dots(self) -> dict[int, Dot]:
        return {position: value for position, value in enumerate(self.values) if isinstance(value, Dot)}

    @property
    def columns(self) -> list[Symbol]:
        """Matmuls that run side by side each have an axis of columns, and stores, of their own."""
        return list(dict.fromkeys(dot.column for dot in self.dots.values()))

    def stores_along(self, column: Symbol) -> list[Store]:
        return [store for store in self.stores if any(each.index == column for each in store.mask)]

    def bind(self, sizes: Sequence[Any]) -> dict[Symbol, Any]:
        return dict(zip(self.size_symbols, sizes, strict=True))

    def tensor_of(self, access: Load | Store) -> Tensor:
        return self.inputs[access.input] if isinstance(access, Load) else self.outputs[access.output]

    def needed_for(
        self, roots: Iterable[int], through_accumulations: bool = True, given: Collection[int] = ()
    ) -> list[int]:
        """The values that some others depend on, themselves included, in order. The `given` need none."""
        needed = set(roots)
        for position in reversed(range(len(self.values))):
            value = self.values[position]
            opaque = position in given or (isinstance(value, Dot | Reduce) and not through_accumulations)
            if position in needed and not opaque:
                needed.update(value.args)
        return sorted(needed)


Data = TypeVar("Data")


def map_expressions(data: Data, change: Callable[[Expr], Expr]) -> Data:
    """A copy of a region, or of any part of one, with every expression changed."""
    changed: Any = data
    if isinstance(data, sympy.Basic):
        changed = change(data)
    elif isinstance(data, tuple):
        changed = tuple(map_expressions(item, change) for item in data)
    elif dataclasses.is_dataclass(data):
        changed = type(changed)(*(map_expressions(field, change) for field in vars(data).values()))
    return changed


def expressions(data: object) -> Iterator[Expr]:
    found: list[Expr] = []

    def collect(expr: Expr) -> Expr:
        found.append(expr)
        return expr

    map_expressions(data, collect)
    return iter(found)


def widest_group(values: Iterable[Value]) -> int:
    """How many neighbouring columns of a product these values need together."""
    swaps_and_sums = (x for x in values if isinstance(x, Swap | Reduce))
    return max([1, *(2 * x.distance if isinstance(x, Swap) else x.width for x in swaps_and_sums)])


def as_named(region: Region) -> Region:
    """What the kernel's name follows from. An invariant region's shapes would count its rows."""
    if not region.invariant:
        return region
    inputs, outputs = (
        tuple(dataclasses.replace(tensor, shape=(), strides=()) for tensor in tensors)
        for tensors in (region.inputs, region.outputs)
    )
    return dataclasses.replace(region, inputs=inputs, outputs=outputs)


def without_dead_values(region: Region) -> Region:
    kept = region.needed_for(root for store in region.stores for root in store.roots)
    renumbered = {old: new for new, old in enumerate(kept)}
    values: list[Any] = [region.values[old] for old in kept]
    return dataclasses.replace(
        region,
        values=tuple(dataclasses.replace(v, args=tuple(renumbered[arg] for arg in v.args)) for v in values),
        stores=tuple(store.renumbered(renumbered) for store in region.stores),
    )


def compact(region: Region) -> tuple[Region, list[int], list[int]]:
    """Drop unused values, inputs and sizes, and number the rest in order of use.

    Also returns the old positions of the inputs and of the sizes that remain.
    """
    region = without_dead_values(region)
    inputs: dict[int, int] = {}
    values = tuple(
        dataclasses.replace(value, input=inputs.setdefault(value.input, len(inputs)))
        if isinstance(value, Load)
        else value
        for value in region.values
    )
    region = dataclasses.replace(region, inputs=tuple(region.inputs[old] for old in inputs), values=values)
    if not region.sizes:
        return region, list(inputs), []
    used = set().union(*(expr.free_symbols for expr in expressions(region)))
    sizes = [old for old in range(region.sizes) if size_symbol(old) in used]
    renamed = {size_symbol(old): size_symbol(new) for new, old in enumerate(sizes)}
    region = map_expressions(region, lambda expr: expr.xreplace(renamed))
    return dataclasses.replace(region, sizes=len(sizes)), list(inputs), sizes
