"""Append ops to a program. Index arithmetic stays in sympy until an op needs it."""

import collections
import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import sympy
from sympy import Expr, Symbol

from inductor_ext.ir.program import Block, Bound, Op, Range, Shape, Type, Value, placeholder
from inductor_ext.region.dtypes import BOOL, INT32, DType
from inductor_ext.region.index import expand, symbol
from inductor_ext.region.ops import OPS
from inductor_ext.region.values import map_expressions, symbols_in


def broadcast_shapes(*shapes: Shape) -> Shape:
    return tuple(max(extents) for extents in itertools.zip_longest(*shapes, fillvalue=1))


class Builder:
    def __init__(self, index_dtype: DType) -> None:
        self.index_dtype = index_dtype
        self._ops: list[Op] = []
        self._arguments: list[Value] = []
        self._taken: collections.Counter[str] = collections.Counter()
        self._named: dict[Symbol, Value] = {}
        self._counters: list[Symbol] = []

    def finish(self) -> Block:
        return Block(tuple(self._arguments), tuple(self._ops))

    def value(self, name: str, type: Type) -> Value:
        unique = name
        while symbol(unique) in self._named:
            self._taken[name] += 1
            unique = f"{name}_{self._taken[name] + 1}"
        value = Value(unique, type)
        self._named[symbol(value.name)] = value
        return value

    def aliases(self, values: Sequence[Value]) -> tuple[Value, ...]:
        return tuple(self.value(value.name, value.type) for value in values)

    def argument(self, name: str, type: Type) -> Value:
        self._arguments.append(self.value(name, type))
        return self._arguments[-1]

    def emit(self, name: str, type: Type, opcode: str, *operands: Value, attribute: Any = None) -> Value:
        self._ops.append(Op(opcode, operands, (self.value(name, type),), attribute))
        return self._ops[-1].results[0]

    def effect(self, opcode: str, *operands: Value, attribute: Any = None) -> None:
        self._ops.append(Op(opcode, operands, (), attribute))

    def append(self, op: Op) -> tuple[Value, ...]:
        self._ops.append(op)
        return op.results

    def nested(self, arguments: Sequence[Value], body: Callable[[], Sequence[Value]]) -> Block:
        """The ops that `body` builds, as a block of their own which yields what it returns."""
        outer, self._ops = self._ops, []
        yields = tuple(body())
        block, self._ops = Block(tuple(arguments), tuple(self._ops), yields), outer
        return block

    @contextlib.contextmanager
    def own_names(self) -> Iterator[None]:
        """For a function of its own, whose names are free again afterwards."""
        named, taken = dict(self._named), self._taken.copy()
        yield
        self._named, self._taken = named, taken

    def _bind(self, attribute: Any, first: int = 0) -> tuple[tuple[Value, ...], Any, Shape]:
        """The values that some expressions name, those expressions in placeholders, and their shape."""
        names = sorted(symbols_in(attribute), key=str)
        renamed = {name: placeholder(first + position) for position, name in enumerate(names)}
        operands = tuple(self._named[name] for name in names)
        shape = broadcast_shapes(*(operand.type.shape for operand in operands))
        return operands, map_expressions(attribute, lambda expr: expr.xreplace(renamed)), shape

    # Indices

    def as_index(self, value: Value) -> Expr:
        return symbol(self.cast(value, self.index_dtype, value.name).name)

    def program_id(self) -> Expr:
        return self.as_index(self.emit("block", Type(INT32), "program_id"))

    def lanes(self, name: str, count: int, dim: int, vector: int | None = None) -> Expr:
        """0 to count - 1 along one dimension of a matrix. No thread loads more than a `vector` of them."""
        type = Type(INT32, (count, 1) if dim == 0 else (1, count))
        return self.as_index(self.emit(name, type, "arange", attribute=vector))

    def index(self, name: str, expr: Expr | int) -> Value:
        expr = sympy.sympify(expr)
        if expr.is_Symbol:
            return self._named[expr]
        if expr.is_Integer:
            return self.constant(name, Type(self.index_dtype), str(expr))
        operands, attribute, shape = self._bind(expr)
        return self.emit(name, Type(self.index_dtype, shape), "index", *operands, attribute=attribute)

    def let(self, name: str, expr: Expr) -> Expr:
        """Compute an expression once, under a name."""
        return expr if expr.is_Atom else symbol(self.index(name, expr).name)

    def extreme(self, name: str, op: str, *exprs: Expr) -> Expr:
        """The `minimum` or the `maximum` of some indices."""
        values = (self.index(name, expr) for expr in exprs)
        return symbol(functools.reduce(functools.partial(self.apply, op, name=name), values).name)

    def inside(self, name: str, bounds: Sequence[Bound]) -> Value | None:
        """A mask, or None if there is nothing to check."""
        if not bounds:
            return None
        operands, attribute, shape = self._bind(tuple(bounds))
        if not operands:
            holds = all(
                bound.index >= 0 if bound.limit is None else bound.index < bound.limit for bound in bounds
            )
            return self.constant(name, Type(BOOL), str(holds))
        return self.emit(name, Type(BOOL, shape), "inside", *operands, attribute=attribute)

    def offset(self, name: str, pointer: Value, elements: Expr) -> Value:
        """The part that moves with a loop is added last, so that the rest can be hoisted."""
        fixed, moving = expand(elements).as_independent(*self._counters, as_Add=True)
        for part in (fixed, moving):
            if part != 0:
                operands, attribute, shape = self._bind(part, first=1)
                type = Type(pointer.type.dtype, broadcast_shapes(pointer.type.shape, shape), pointer=True)
                pointer = self.emit(name, type, "offset", pointer, *operands, attribute=attribute)
        return pointer

    # Values

    def constant(self, name: str, type: Type, literal: str) -> Value:
        return self.emit(name, type, "constant", attribute=literal)

    def cast(self, value: Value, dtype: DType, name: str) -> Value:
        return (
            value
            if value.type.dtype == dtype
            else self.emit(name, Type(dtype, value.type.shape), "cast", value)
        )

    def broadcast(self, value: Value, *shapes: Shape) -> Value:
        type = Type(value.type.dtype, broadcast_shapes(value.type.shape, *shapes), value.type.pointer)
        return value if type == value.type else self.emit(f"{value.name}_tile", type, "broadcast", value)

    def reshape(self, tile: Value, shape: Shape) -> Value:
        type = Type(tile.type.dtype, shape)
        return tile if type == tile.type else self.emit(tile.name, type, "reshape", tile)

    def repeat(self, tile: Value, dim: int, times: int) -> Value:
        """A dimension of one element is left to broadcast."""
        shape = list(tile.type.shape)
        if times == 1 or not shape or shape[dim] == 1:
            return tile
        shape[dim] *= times
        return self.emit(tile.name, Type(tile.type.dtype, tuple(shape)), "repeat", tile, attribute=dim)

    def apply(self, op: str, *operands: Value | float, name: str | None = None) -> Value:
        """A float is a number in the dtype of the last value."""
        dtype = next(operand.type.dtype for operand in reversed(operands) if isinstance(operand, Value))
        values = [
            x if isinstance(x, Value) else self.constant("c", Type(dtype), dtype.literal(x)) for x in operands
        ]
        type = Type(OPS[op].result_dtype(dtype), broadcast_shapes(*(value.type.shape for value in values)))
        return self.emit(name or f"{op}_v", type, "apply", *values, attribute=op)

    def reduce(
        self,
        names: Sequence[str],
        tiles: Sequence[Value],
        dim: int,
        merge: Callable[[Sequence[Value], Sequence[Value]], Sequence[Value]],
    ) -> tuple[Value, ...]:
        """The results keep the dimension, with an extent of one."""
        left, right = (
            [self.value(side, Type(tile.type.dtype)) for tile in tiles] for side in ("left", "right")
        )
        block = self.nested((*left, *right), lambda: merge(left, right))
        shape = tuple(1 if i == dim else extent for i, extent in enumerate(tiles[0].type.shape))
        results = tuple(
            self.value(f"{name}_of", Type(tile.type.dtype, shape))
            for name, tile in zip(names, tiles, strict=True)
        )
        return self.append(Op("reduce", tuple(tiles), results, dim, block))

    def squeeze(self, tile: Value) -> Value:
        """A reshape would keep a copy of each element for every register that the last dimension once had."""
        return self.emit(tile.name, Type(tile.type.dtype, tile.type.shape[:-1]), "squeeze", tile)

    def halves(self, tile: Value) -> tuple[Value, ...]:
        return self._in_two("halves", tile, ("left", "right"))

    def alternate(self, tile: Value) -> tuple[Value, ...]:
        return self._in_two("alternate", tile, ("even", "odd"))

    def _in_two(self, opcode: str, tile: Value, names: tuple[str, str]) -> tuple[Value, ...]:
        rows, columns = tile.type.shape
        type = Type(tile.type.dtype, (rows, columns // 2))
        return self.append(Op(opcode, (tile,), tuple(self.value(name, type) for name in names)))

    # Memory

    def load(
        self, name: str, pointer: Value, mask: Value | None, shape: Shape = (), eviction: str | None = None
    ) -> Value:
        masks = (mask,) if mask else ()
        pointer = self.broadcast(pointer, shape, *(each.type.shape for each in masks))
        return self.emit(
            name, Type(pointer.type.dtype, pointer.type.shape), "load", pointer, *masks, attribute=eviction
        )

    def store(self, pointer: Value, value: Value, mask: Value | None) -> None:
        rest = (value, mask) if mask else (value,)
        self.effect("store", self.broadcast(pointer, *(each.type.shape for each in rest)), *rest)

    # Control

    def when(
        self, condition: Value, initial: Sequence[Value], body: Callable[..., Sequence[Value]]
    ) -> tuple[Value, ...]:
        """`body(*initial)` if the condition holds, and otherwise the initial values."""
        carried = self.aliases(initial)
        block = self.nested(carried, lambda: body(*carried))
        return self.append(Op("when", (condition, *initial), self.aliases(initial), None, block))

    def loop(
        self,
        name: str,
        stop: Expr,
        step: int,
        initial: Sequence[Value],
        body: Callable[..., Sequence[Value]],
        **how: Any,
    ) -> tuple[Value, ...]:
        """`body(counter, *carried)` returns the next turn's values. `how` is for the loop's `Range`."""
        limit = self.index(f"{name}_stop", stop)
        counter = self.value(name, Type(self.index_dtype))
        carried = self.aliases(initial)
        self._counters.append(symbol(counter.name))
        block = self.nested((counter, *carried), lambda: body(self._counters[-1], *carried))
        self._counters.pop()
        return self.append(Op("loop", (limit, *initial), self.aliases(initial), Range(step, **how), block))
