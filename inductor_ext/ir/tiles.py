"""Evaluate a region's scalar program on whole tiles."""

from collections.abc import Mapping
from dataclasses import dataclass

from sympy import Expr, Integer, Symbol

from inductor_ext.ir.builder import Builder
from inductor_ext.ir.program import Bound, Shape, Type, Value
from inductor_ext.regions.index import ZERO, Mask, Space, known_divisor
from inductor_ext.regions.region import Apply, Cast, Constant, Inside, Load, Position, Region, Store
from schedules.units import round_up


def block_count(extent: Expr, block: int) -> Expr:
    return Space({}).divmod(extent + block - 1, Integer(block))[0]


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
    ) -> None:
        """Coordinates stay below `reach`, which decides the masks. None is needed on the `unmasked` axis."""
        self._frame, self._builder = frame, frame.builder
        self._coordinates, self._space, self._unmasked = coordinates, Space(reach), unmasked
        self._values = dict(known or {})

    def value(self, position: int) -> Value:
        if position not in self._values:
            self._values[position] = self._evaluate(position)
        return self._values[position]

    def _evaluate(self, position: int) -> Value:
        builder = self._builder
        match value := self._frame.region.values[position]:
            case Load():
                return self.load(value, f"x{value.input}")
            case Constant(dtype, literal):
                return builder.constant("c", Type(dtype), literal)
            case Position(dtype, index):
                return builder.cast(builder.index("position", self._at(index)), dtype, "position")
            case Inside(mask):
                return self.mask("inside", mask) or builder.constant("inside", Type("bool"), "True")
            case Cast(dtype, (source,)):
                return builder.cast(self.value(source), dtype, f"as_{dtype}")
            case Apply(dtype, op, args):
                return builder.apply(op, *map(self.value, args), dtype=dtype)
        raise AssertionError(f"the kernel's builder has to supply {value}")

    def _at(self, expr: Expr) -> Expr:
        return expr.xreplace(self._coordinates)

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

    def load(self, load: Load, name: str, shape: Shape = ()) -> Value:
        pointer = self._builder.offset(f"{name}_ptr", self._frame.inputs[load.input], self._at(load.address))
        return self._builder.load(name, pointer, self.mask(f"{name}_mask", load.mask), shape)

    def store(self, store: Store) -> None:
        name, value = f"out{store.output}", self.value(store.value)
        pointer = self._builder.offset(
            f"{name}_ptr", self._frame.outputs[store.output], self._at(store.address)
        )
        self._builder.store(pointer, value, self.mask(f"{name}_mask", store.mask))
