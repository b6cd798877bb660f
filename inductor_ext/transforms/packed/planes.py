"""Take a packed operand a plane at a time, and unpack it in 16-bit arithmetic.

A *plane* is every second k of a step where a byte holds two codes, or every eighth where a word holds eight.
Within one, each code lies at the same bits of its item, so nothing has to be shuffled or selected:

    where(k % 2, w[k // 2] >> 4, w[k // 2] & 15)  ->  bits 0 to 3 of w in one plane, and 4 to 7 in the other

One instruction works on two 16-bit numbers. Their sum, difference or product has the same bits as one that is
computed in float32 and then rounded, so such a chain of ops needs no conversions. Codes that are packed along
N, as AWQ's are, make a single plane. Each is shifted into place by itself, and goes on in pairs.
"""

import ast
import functools
import itertools
import operator
from dataclasses import dataclass
from typing import NamedTuple

from sympy import Expr

from inductor_ext.region.dtypes import BOOL, FLOAT32, HALVES, UINT8, DType
from inductor_ext.region.ranges import lies_within, range_of, whole_numbers_of
from inductor_ext.region.region import Region
from inductor_ext.region.values import Apply, Cast, Constant, Dot, Inside, Load, Position, Value
from inductor_ext.transforms.packed.repeats import loads_for, streamed

PAIRED_OPS = {"add": operator.add, "sub": operator.sub, "mul": operator.mul}
_WORD_BITS, _MOST_VISITS = 64, 1000


class Field(NamedTuple):
    """A run of bits of an integer."""

    low: int
    bits: int
    signed: bool


@dataclass(frozen=True)
class Code:
    """A field of the integer at this position."""

    source: int
    field: Field


@dataclass(frozen=True)
class Paired:
    """One of `PAIRED_OPS`, in 16 bits."""

    op: str
    operands: tuple["Term", "Term"]


Term = Code | Paired | int
"""An int is the position of a value that is computed as usual, and that the operand's dtype holds exactly."""


def planes_of(region: Region, dot: Dot) -> int:
    """How many of a 16-bit right operand's neighbours along K share a stored item. 0 if it is not packed."""
    if region.values[dot.right].dtype not in HALVES:
        return 0
    stream = streamed(region, dot.right, dot.columns, dot.axis)
    return stream.depth_run if max(stream.depth_run, stream.packed) > 1 else 0


def parts_of(term: Term) -> list[Term]:
    operands = term.operands if isinstance(term, Paired) else ()
    return [term, *(part for each in operands for part in parts_of(each))]


@functools.lru_cache(maxsize=4096)
def terms_in_pairs(region: Region, dot: Dot, planes: int, plane: int) -> dict[int, Term]:
    """By position, the last values of a right operand that 16-bit arithmetic on codes gives in one plane.

    That is the operand itself unless, say, its scales are float32.
    """
    view = _Plane(region, dot, planes * dot.axis + plane)
    try:
        return view.terms(dot.right)
    except _TooLong:
        return {}


class _TooLong(Exception):
    """No format takes this many ops to unpack."""


@dataclass(frozen=True)
class _Bits:
    """An integer, extended to 64 bits. Each of them is that bit of a source, or None for zero."""

    source: int
    places: tuple[int | None, ...]

    def held_in(self, dtype: DType) -> "_Bits":
        kept = self.places[: dtype.bits]
        return _Bits(self.source, kept + (None if dtype == UINT8 else kept[-1],) * (_WORD_BITS - dtype.bits))

    def masked(self, mask: int) -> "_Bits":
        return _Bits(self.source, tuple(x if mask >> i & 1 else None for i, x in enumerate(self.places)))

    def shifted_left(self, count: int) -> "_Bits":
        return _Bits(self.source, ((None,) * count + self.places)[:_WORD_BITS])

    def shifted_right(self, count: int) -> "_Bits":
        return _Bits(self.source, self.places[count:] + self.places[-1:] * count)

    @property
    def field(self) -> Field | None:
        """If they are consecutive bits of the source, below zeros or below copies of the highest."""
        low, sign = self.places[0], self.places[-1]
        if low is None:
            return None
        count = len(set(self.places) - {None})
        is_run = self.places == (*range(low, low + count), *[sign] * (_WORD_BITS - count))
        return Field(low, count, sign is not None) if is_run and sign in (None, low + count - 1) else None


class _Plane:
    """A region's values where a product's axis stands for an index such as `2 * k + 1`."""

    def __init__(self, region: Region, dot: Dot, index: Expr) -> None:
        self._region, self._at, self._visits = region, {dot.axis: index}, itertools.count()
        self._half = region.values[dot.right].dtype
        self._weight = streamed(region, dot.right, dot.columns, dot.axis).load.input

    def _value(self, position: int) -> Value:
        if next(self._visits) > _MOST_VISITS:
            raise _TooLong
        return self._region.values[position]

    def terms(self, position: int) -> dict[int, Term]:
        value = self._value(position := self._chosen(position))
        if not (value.dtype.is_float and isinstance(value, Cast | Apply)):
            return {}
        term = self._rounded(position) if value.dtype == self._half else self._exact(position)
        if term is not None and any(isinstance(part, Code) for part in parts_of(term)):
            return {position: term}
        return {found: term for arg in value.args for found, term in self.terms(arg).items()}

    def _rounded(self, position: int) -> Term:
        """A 16-bit value."""
        if not isinstance(value := self._value(position), Cast):
            return position
        wide = self._chosen(value.args[0])
        exact = self._exact(wide)
        return (self._paired(wide) or position) if exact is None else exact

    def _exact(self, position: int) -> Term | None:
        """A value of another dtype, if 16 bits hold it with no rounding."""
        values, value = self._region.values, self._value(position := self._chosen(position))
        if isinstance(value, Cast) and values[value.args[0]].dtype == self._half:
            return self._rounded(value.args[0])
        if isinstance(value, Constant) and value.dtype == FLOAT32:
            return position if self._half.literal(float(value.literal)) == value.literal else None
        whole_numbers, bits = whole_numbers_of(self._half), self._bits(position)
        if bits and bits.field and 2**bits.field.bits < whole_numbers[1]:
            return Code(bits.source, bits.field)
        possible = range_of(values, position, self._chosen)
        if not lies_within(possible, whole_numbers):
            return None
        may_have_wrapped = possible == whole_numbers_of(value.dtype)
        if may_have_wrapped:
            return position
        return self._exact(value.args[0]) if isinstance(value, Cast) else self._paired(position) or position

    def _paired(self, position: int) -> Paired | None:
        value = self._value(position)
        if not (isinstance(value, Apply) and value.op in PAIRED_OPS):
            return None
        left, right = map(self._exact, value.args)
        return None if left is None or right is None else Paired(value.op, (left, right))

    def _chosen(self, position: int) -> int:
        """Past every `where` whose condition is the same throughout the plane."""
        value = self._value(position)
        is_choice = isinstance(value, Apply) and value.op == "where"
        condition = self._number(value.args[0]) if is_choice else None
        return position if condition is None else self._chosen(value.args[1 if condition else 2])

    def _number(self, position: int) -> int | None:
        """An integer or a truth that is the same throughout the plane, such as a shift."""
        number = None
        match value := self._value(self._chosen(position)):
            case Constant(dtype, literal) if not dtype.is_float:
                number = int(ast.literal_eval(literal))
            case Position(index=index):
                there = self._simplified(index)
                number = int(there) if there.is_Integer else None
            case Inside(mask):
                pairs = [(self._simplified(each.index), each.extent) for each in mask]
                if all(index.is_Integer and extent.is_Integer for index, extent in pairs):
                    number = all(0 <= index < extent for index, extent in pairs)
            case Cast(args=(source,)):
                number = self._number(source)
            case Apply(op=op, args=args) if op in PAIRED_OPS:
                left, right = map(self._number, args)
                number = None if left is None or right is None else PAIRED_OPS[op](left, right)
        fits = number is not None and lies_within((number, number), whole_numbers_of(value.dtype))
        return number if fits else None

    def _simplified(self, index: Expr) -> Expr:
        return self._region.space.simplify(index.xreplace(self._at))

    def _bits(self, position: int) -> _Bits | None:
        value, found = self._value(position := self._chosen(position)), None
        if value.dtype.is_float or value.dtype == BOOL:
            return None
        match value:
            case Load():
                found = _Bits(position, tuple(range(_WORD_BITS)))
            case Cast(args=(source,)):
                found = self._bits(source)
            case Apply(op=op, args=(source, other)):
                if (number := self._number(other)) is not None and (bits := self._bits(source)):
                    found = _after(op, bits, number, value.dtype)
        found = found or self._computed_bits(position)
        return found and found.held_in(value.dtype)

    def _computed_bits(self, position: int) -> _Bits | None:
        """What each lane takes from the weight in its own way, as by a shift that differs by column."""
        values, value = self._region.values, self._region.values[position]
        is_of_the_weight = any(load.input == self._weight for load in loads_for(self._region, [position]))
        if not is_of_the_weight or (isinstance(value, Apply) and value.op in PAIRED_OPS):
            return None
        low, high = range_of(values, position, self._chosen) or whole_numbers_of(value.dtype)
        count = max(high, ~low, 1).bit_length() + (low < 0)
        return _Bits(position, (*range(count), *[count - 1 if low < 0 else None] * (_WORD_BITS - count)))


def _after(op: str, bits: _Bits, number: int, dtype: DType) -> _Bits | None:
    is_shift, is_power_of_two = 0 <= number < dtype.bits, number > 0 and number.bit_count() == 1
    match op:
        case "bitwise_and":
            return bits.masked(number)
        case "bitwise_left_shift" if is_shift:
            return bits.shifted_left(number)
        case "bitwise_right_shift" if is_shift:
            return bits.shifted_right(number)
        case "remainder" if is_power_of_two:
            return bits.masked(number - 1)
        case "floor_divide" if is_power_of_two:
            return bits.shifted_right(number.bit_length() - 1)
    return None
