"""The values of a region's scalar program, and its stores.

A value refers to earlier ones by position, and `args` lists them all. Loads and stores carry their address
and their whole mask, so views leave no other trace. Whatever names a `Subscript` in an expression has that
among its arguments.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, is_dataclass, replace
from typing import Any, Self, TypeVar

import sympy
from sympy import Expr, Symbol

from inductor_ext.region.dtypes import BOOL, INT64, DType
from inductor_ext.region.index import Mask, symbol

Moved = Mapping[int, int] | Sequence[int]
"""For each old position of a value, its new one."""
_GROUPS = symbol("g")


class _HasArgs:
    def renumbered(self: Any, moved: Moved) -> Any:
        return replace(self, args=tuple(moved[arg] for arg in self.args)) if self.args else self


@dataclass(frozen=True)
class Load(_HasArgs):
    """An element of an input, or zero where the mask is false."""

    dtype: DType
    input: int
    address: Expr
    mask: Mask
    args: tuple[int, ...] = ()


@dataclass(frozen=True)
class Constant(_HasArgs):
    dtype: DType
    literal: str
    """As text, which keeps NaN equal to itself and -0.0 apart from 0.0."""
    args: tuple[()] = ()


@dataclass(frozen=True)
class Position(_HasArgs):
    """An index expression used as a number."""

    dtype: DType
    index: Expr
    args: tuple[int, ...] = ()


@dataclass(frozen=True)
class Inside(_HasArgs):
    """Whether a mask is true."""

    mask: Mask
    dtype: DType = BOOL
    args: tuple[int, ...] = ()


@dataclass(frozen=True)
class Cast(_HasArgs):
    dtype: DType
    args: tuple[int]


@dataclass(frozen=True)
class Apply(_HasArgs):
    """A row of the op table."""

    dtype: DType
    op: str
    args: tuple[int, ...]


@dataclass(frozen=True)
class Swap(_HasArgs):
    """A value as it is in the other half of its run of `2 * distance`, within a tile of a product."""

    dtype: DType
    args: tuple[int]
    axis: Symbol
    distance: int


@dataclass(frozen=True)
class Subscript(_HasArgs):
    """A value that expressions use under a name. Where the mask is true it must be in [0, extent)."""

    name: Symbol
    extent: Expr
    mask: Mask
    args: tuple[int, ...]
    dtype: DType = INT64
    clamped: bool = False
    """Any value is allowed, and counts as the nearest one in that range."""


@dataclass(frozen=True)
class Group(Subscript):
    """The number of the run of rows that a row lies in, such as its expert's. No tile spans two runs.

    Its arguments are each run's first row and its end, along `axis`. The last run also has any rows beyond.
    """

    axis: Symbol = _GROUPS


@dataclass(frozen=True)
class Dot:
    """The sum along `axis`, under the mask, of `left` at (rows, axis) times `right` at (axis, columns).

    An operand that is a plain load must itself give zeros past the end of the axis.
    """

    dtype: DType
    left: int
    right: int
    mask: Mask
    rows: Symbol
    axis: Symbol
    columns: Symbol
    tf32: bool = False
    addend: int | None = None
    """Another product, whose accumulator this one goes on adding to."""
    peak: int | None = None
    """The maximum of an online softmax along the same axis, if `left` is a multiple of `exp(-peak)`.

    The product then need not wait for that maximum: it uses the greatest value so far, and rescales its
    accumulator whenever that rises.
    """
    subscripts: tuple[int, ...] = ()
    thin: bool = False
    """It is shallow, so it takes no loop and no accumulator: the epilogue of a deeper product computes it."""
    promoted: bool = False
    """Tensor cores add up only one step, since they keep fewer bits of a sum of FP8 products."""
    scales: tuple[int, ...] = ()
    """Factors of `left` and of `right` that hold throughout a promoted step, and scale its product."""
    split: bool = False
    """Float32 operands are multiplied on tensor cores, as three bfloat16 parts each."""

    @property
    def precision(self) -> str:
        """One word for all of the above. `ieee` and `tf32` are Triton's."""
        return "promoted" if self.promoted else "split" if self.split else "tf32" if self.tf32 else "ieee"

    @property
    def args(self) -> tuple[int, ...]:
        optional = (each for each in (self.addend, self.peak) if each is not None)
        return self.left, self.right, *optional, *self.subscripts, *self.scales

    def renumbered(self, moved: Moved) -> Self:
        left, right, subscripts = moved[self.left], moved[self.right], _each(self.subscripts, moved)
        addend, peak = (None if each is None else moved[each] for each in (self.addend, self.peak))
        lists = {"subscripts": subscripts, "scales": _each(self.scales, moved)}
        return replace(self, left=left, right=right, addend=addend, peak=peak, **lists)  # type: ignore[arg-type]


@dataclass(frozen=True)
class Reduce:
    """One field of a combiner's state, over the elements along `axis` where the mask is true."""

    dtype: DType
    combiner: str
    elements: tuple[int, ...]
    """What is combined: a value, with its index for `argmax`, or the fields of a partial state."""
    mask: Mask
    axis: Symbol
    field: int = 0
    merges_states: bool = False
    """The elements are the states that the pieces of a split have left."""
    group: int | None = None
    """Each aligned run of this many is reduced by itself, within a tile. Every lane gets its run's result."""
    subscripts: tuple[int, ...] = ()

    @property
    def args(self) -> tuple[int, ...]:
        return *self.elements, *self.subscripts

    def renumbered(self, moved: Moved) -> Self:
        return replace(self, elements=_each(self.elements, moved), subscripts=_each(self.subscripts, moved))


Value = Load | Constant | Position | Inside | Cast | Apply | Dot | Swap | Reduce | Subscript | Group


@dataclass(frozen=True)
class Store:
    output: int
    value: int
    axes: tuple[Symbol, ...]
    """The axes of the tile that it writes: the rows, some columns, or both in that order."""
    address: Expr
    mask: Mask
    subscripts: tuple[int, ...] = ()

    @property
    def args(self) -> tuple[int, ...]:
        return self.value, *self.subscripts

    def renumbered(self, moved: Moved) -> Self:
        return replace(self, value=moved[self.value], subscripts=_each(self.subscripts, moved))


def _each(positions: tuple[int, ...], moved: Moved) -> tuple[int, ...]:
    return tuple(moved[position] for position in positions)


def is_accumulation(value: Value) -> bool:
    """Whether it takes a loop along its axis."""
    return (isinstance(value, Dot) and not value.thin) or (isinstance(value, Reduce) and value.group is None)


def group_width(value: Value) -> int:
    """How many neighbouring columns it needs together."""
    if isinstance(value, Swap):
        return 2 * value.distance
    return value.group or 1 if isinstance(value, Reduce) else 1


def fields_of(record: Any) -> list[Any]:
    return [getattr(record, name) for name in record.__match_args__]


Data = TypeVar("Data")


def map_expressions(data: Data, change: Callable[[Expr], Expr]) -> Data:
    """A copy of a region, or of any part of one, with every expression changed."""
    changed: Any = data
    if isinstance(data, sympy.Basic):
        changed = change(data)
    elif isinstance(data, tuple):
        changed = tuple(map_expressions(item, change) for item in data)
    elif is_dataclass(data) and not isinstance(data, DType):
        changed = type(changed)(*(map_expressions(field, change) for field in fields_of(data)))
    return changed


def map_indices(part: Any, change: Callable[[Expr], Expr]) -> Any:
    """A value or a store with its address, mask and position changed. The axes that it names stay."""
    names = {"address", "mask", "index"}.intersection(part.__match_args__)
    return replace(part, **{name: map_expressions(getattr(part, name), change) for name in names})


def expressions(data: object) -> Iterator[Expr]:
    pending = [data]
    while pending:
        if isinstance(item := pending.pop(), sympy.Basic):
            yield item
        elif isinstance(item, tuple):
            pending += item
        elif hasattr(item, "__match_args__") and not isinstance(item, DType):
            pending += fields_of(item)


def symbols_in(data: object) -> set[Symbol]:
    return set().union(*(expr.free_symbols for expr in expressions(data)))
