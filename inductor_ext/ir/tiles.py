"""Evaluate a region's scalar program on whole tiles."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, replace

from sympy import Expr, Integer, Symbol

from inductor_ext.ir import statistics
from inductor_ext.ir.builder import Builder
from inductor_ext.ir.program import Bound, Shape, Type, Value
from inductor_ext.regions.index import ZERO, Mask, Space, known_divisor, symbol
from inductor_ext.regions.region import (
    COLUMN,
    Apply,
    Cast,
    Constant,
    Inside,
    Load,
    Position,
    Reduce,
    Region,
    Store,
    Subscript,
    Swap,
)
from schedules.units import round_up


def overhang(extent: Expr, block: int) -> Expr:
    """How far whole blocks can reach along an axis."""
    if extent.is_Integer:
        return Integer(round_up(int(extent), block))
    return extent if known_divisor(extent) % block == 0 else extent + block


@dataclass(frozen=True)
class Frame:
    """A kernel under construction, with its parameters declared."""

    builder: Builder
    region: Region
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]

    @staticmethod
    def of(region: Region, wide: bool) -> "Frame":
        builder = Builder("int64" if wide else "int32")
        inputs, outputs = (
            tuple(builder.argument(f"{name}{i}", Type(t.dtype, pointer=True)) for i, t in enumerate(tensors))
            for name, tensors in (("in", region.inputs), ("out", region.outputs))
        )
        for size in region.size_symbols:
            builder.argument(size.name, Type(builder.index_dtype))
        return Frame(builder, region, inputs, outputs)

    @functools.cached_property
    def subscripts(self) -> dict[Symbol, int]:
        return {value.name: i for i, value in enumerate(self.region.values) if isinstance(value, Subscript)}

    def peel_off(self, name: str, block: Expr, count: Expr, inner: Expr) -> tuple[Expr, Expr]:
        """Split a block's number into one of `count` outer positions and one of `inner` inner ones."""
        if count == 1:
            return ZERO, block
        outer, rest = Space({}).divmod(block, self.builder.let(f"blocks_per_{name}", inner))
        return self.builder.let(name, outer), self.builder.let(f"block_in_{name}", rest)


class Tiles:
    """The values of a region where each axis is bound to a tile of indices."""

    def __init__(
        self,
        frame: Frame,
        coordinates: Mapping[Symbol, Expr],
        reach: Mapping[Symbol, Expr],
        known: Mapping[int, Value] | None = None,
        unmasked: Symbol | None = None,
        shape: Shape = (),
    ) -> None:
        """Coordinates stay below `reach`, which decides the masks. None is needed on the `unmasked` axis.

        `shape` is the tile's. In a reduction, a vector along the columns is loaded at that shape, so that
        each thread reads its elements from the cache instead of getting them through shared memory.
        """
        self._frame, self._builder = frame, frame.builder
        self._coordinates, self._space, self._unmasked = coordinates, Space(reach), unmasked
        self._values, self._shape = dict(known or {}), shape

    def define(self, values: Mapping[int, Value]) -> None:
        self._values.update(values)

    def value(self, position: int) -> Value:
        """Its arguments are evaluated first, each in turn, as a recursion would."""
        pending = [position]
        while pending:
            if (current := pending[-1]) in self._values:
                pending.pop()
            elif missing := [x for x in self._frame.region.values[current].args if x not in self._values]:
                pending += reversed(missing)
            else:
                self._values[current] = self._evaluate(current)
        return self._values[position]

    def _evaluate(self, position: int) -> Value:
        builder = self._builder
        match value := self._frame.region.values[position]:
            case Load():
                return self._load(value, f"x{value.input}", self._shape if value.address.has(COLUMN) else ())
            case Constant(dtype, literal):
                return builder.constant("c", Type(dtype), literal)
            case Position(dtype, index):
                return builder.cast(builder.index("position", self._at(index)), dtype, "position")
            case Inside(mask):
                return self.mask("inside", mask) or builder.constant("inside", Type("bool"), "True")
            case Cast(dtype, (source,)):
                return builder.cast(self.value(source), dtype, f"as_{dtype}")
            case Apply(_, op, args):
                return builder.apply(op, *map(self.value, args))
            case Subscript():
                return self._checked(value)
            case Swap(dtype, (source,), distance):
                return builder.emit(
                    "swapped", Type(dtype, self._shape), "swap", self.value(source), attribute=distance
                )
            case Reduce() if value.width:
                return self._reduced_in_groups(value)
        raise AssertionError(f"the kernel's builder has to supply {value}")

    def _reduced_in_groups(self, reduce: Reduce) -> Value:
        """Every lane of a group gets the group's result."""
        builder, (rows, columns) = self._builder, self._shape
        elements, valid = [self.value(arg) for arg in reduce.args], self.mask("valid", reduce.mask)
        state = statistics.padded(builder, reduce.combiner, elements, valid, self._shape)
        groups = rows, columns // reduce.width, reduce.width
        state = replace(state, fields=tuple(builder.reshape(field, groups) for field in state.fields))
        [result] = statistics.reduce(builder, [state], 2)
        return builder.reshape(builder.broadcast(result.fields[reduce.field], groups), self._shape)

    def _at(self, expr: Expr) -> Expr:
        named = {
            name: self._frame.subscripts[name] for name in expr.free_symbols & self._frame.subscripts.keys()
        }
        subscripts = {name: symbol(self.value(position).name) for name, position in named.items()}
        return self._space.with_nonnegative_dividends(expr).xreplace({**self._coordinates, **subscripts})

    def _checked(self, subscript: Subscript) -> Value:
        """An index from memory, asserted to be in range. Where it is not it becomes zero, and stays safe."""
        builder, index = self._builder, self.value(subscript.args[0])
        name = symbol(index.name)
        in_range = builder.inside("in_range", [Bound(name, None), Bound(name, subscript.extent)])
        assert in_range is not None
        holds = in_range
        if mask := self.mask("used", subscript.mask):
            holds = builder.apply("logical_or", in_range, builder.apply("logical_not", mask))
        builder.effect("assert", holds, attribute="index out of bounds")
        return builder.cast(builder.apply("where", in_range, index, 0.0), builder.index_dtype, "subscript")

    def mask(self, name: str, mask: Mask) -> Value | None:
        """Only the bounds that some lane could break."""
        bounds = []
        for condition in mask:
            if condition.index == self._unmasked:
                continue
            if not self._space.nonnegative(condition.index):
                bounds.append(Bound(self._at(condition.index), None))
            if not self._space.below(condition.index, condition.extent):
                bounds.append(Bound(self._at(condition.index), condition.extent))
        return self._builder.inside(name, list(dict.fromkeys(bounds)))

    def operand(self, position: int, name: str, shape: Shape) -> Value:
        """A load that fills a whole tile, even along an axis of one element."""
        load = self._frame.region.values[position]
        assert isinstance(load, Load)
        if position not in self._values:
            self._values[position] = self._load(load, name, shape)
        return self._builder.broadcast(self._values[position], shape)

    def _load(self, load: Load, name: str, shape: Shape = ()) -> Value:
        pointer = self._builder.offset(f"{name}_ptr", self._frame.inputs[load.input], self._at(load.address))
        return self._builder.load(name, pointer, self.mask(f"{name}_mask", load.mask), shape)

    def store(self, store: Store) -> None:
        value = self.value(store.value)
        pointer, mask = self._destination(store)
        self._builder.store(pointer, value, mask)

    def read_back(self, store: Store) -> None:
        """Take a value from where an earlier pass stored it, instead of computing it again."""
        self._values[store.value] = self._builder.load(f"y{store.output}", *self._destination(store))

    def _destination(self, store: Store) -> tuple[Value, Value | None]:
        name, output = f"out{store.output}", self._frame.outputs[store.output]
        pointer = self._builder.offset(f"{name}_ptr", output, self._at(store.address))
        return pointer, self.mask(f"{name}_mask", store.mask)
