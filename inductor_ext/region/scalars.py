"""Write a region's scalar program."""

from collections.abc import Callable, Iterable

from sympy import Expr

from inductor_ext.errors import Unsupported
from inductor_ext.region.dtypes import FLOAT32, INT64, NARROW_FLOATS, UINT8, DType
from inductor_ext.region.ops import OPS
from inductor_ext.region.values import Apply, Cast, Constant, Position, Reduce, Value


class Scalars:
    """A growing list of values, in which equal values share a position."""

    def __init__(self) -> None:
        self.values: list[Value] = []
        self._positions: dict[Value, int] = {}

    def add(self, value: Value) -> int:
        if value not in self._positions:
            self._positions[value] = len(self.values)
            self.values.append(value)
        return self._positions[value]

    def include(
        self,
        values: Iterable[Value],
        instead: Callable[[int, Value], int | None] = lambda position, value: None,
    ) -> list[int]:
        """Add another program's values, and return their new positions.

        `instead` sees each one's old position and its new arguments, and may name what replaces it.
        """
        moved: list[int] = []
        for position, old in enumerate(values):
            value = old.renumbered(moved)
            moved.append(self.add(value) if (other := instead(position, value)) is None else other)
        return moved

    def dtype(self, value: int) -> DType:
        return self.values[value].dtype

    def constant(self, number: float, dtype: DType) -> int:
        """A number rounded to a dtype, and held as that dtype is between ops."""
        return self.add(Constant(dtype.computed_in, dtype.literal(number)))

    def count(self, count: Expr, dtype: DType) -> int:
        """A number of elements, as a float."""
        if count.is_Integer:
            return self.constant(int(count), dtype)
        return self.cast(self.add(Position(INT64, count)), dtype)

    def cast(self, value: int, dtype: DType) -> int:
        """As in torch, narrow floats go by way of float32, and a float reaches uint8 by way of int64.

        A GPU's own conversion to an unsigned type gives zero for a negative number, where torch wraps.
        """
        source = self.values[value]
        if source.dtype == dtype:
            return value
        if (
            isinstance(source, Cast)
            and self.dtype(source.args[0]) == dtype
            and source.dtype == dtype.computed_in
        ):
            return source.args[0]
        if FLOAT32 not in (dtype, source.dtype) and (dtype in NARROW_FLOATS or source.dtype in NARROW_FLOATS):
            value = self.cast(value, FLOAT32)
        if dtype == UINT8 and source.dtype.is_float:
            value = self.cast(value, INT64)
        return self.add(Cast(dtype, (value,)))

    def widened(self, value: int) -> int:
        return self.cast(value, self.dtype(value).computed_in)

    def rounded(self, value: int, dtype: DType) -> int:
        return self.widened(self.cast(value, dtype))

    def narrow_source(self, value: int) -> DType | None:
        """The narrow float that a value was widened from, as were the elements that it is the extreme of."""
        match self.values[value]:
            case Cast(_, (source,)) if self.dtype(source) in NARROW_FLOATS:
                return self.dtype(source)
            case Reduce(_, "max" | "min", (element,)):
                return self.narrow_source(element)
        return None

    def apply(self, op: str, *operands: int | float) -> int:
        """An int is a value's position. A float is a number, in the dtype of the last value."""
        dtype = next(self.dtype(operand) for operand in reversed(operands) if isinstance(operand, int))
        if OPS[op].spelling(dtype) is None:
            raise Unsupported(f"{op} of {dtype} is not supported")
        args = tuple(each if isinstance(each, int) else self.constant(each, dtype) for each in operands)
        return self.add(Apply(OPS[op].result_dtype(dtype), op, args))
