"""Arithmetic on values that carry a bound on how far another correct implementation may differ.

A fixed tolerance would be too loose for a copy and too tight after a cancellation, or where a rounding
decides a comparison. Here each op widens the bound by its own rounding, and by what its operands' do.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

_ULPS = 8
"""Covers Triton's approximate division and exponential, and libdevice's functions."""

_EXACT = {
    *("where", "maximum", "minimum", "relu", "abs", "neg", "sign", "copysign"),
    *("floor", "ceil", "trunc", "round", "floor_divide", "trunc_divide", "fmod", "philox"),
}
_CORRECTLY_ROUNDED = {"add", "sub", "mul", "fma"}
_DIVISIONS = {"div", "rounded_divide", "trunc_divide", "floor_divide", "fmod", "remainder", "reciprocal"}
_WORD = 2**32 - 1


def _philox(seed: Tensor, position: Tensor) -> Tensor:
    """As Triton's `rand`: the first word of Philox-4x32 after ten rounds, as a number in [0, 1)."""
    keys, words = [seed & _WORD, seed >> 32 & _WORD], [position.long() & _WORD, *[torch.zeros_like(seed)] * 3]
    for _ in range(10):
        a, b = 0xD2511F53 * words[0], 0xCD9E8D57 * words[2]
        words = [(x & _WORD) for x in (b >> 32 ^ words[1] ^ keys[0], b, a >> 32 ^ words[3] ^ keys[1], a)]
        keys = [keys[0] + 0x9E3779B9, keys[1] + 0xBB67AE85]
    return torch.minimum(words[0], _WORD - words[0]).float() * 4.6566127342e-10


_NOT_IN_ATEN: dict[str, Callable[..., Tensor]] = {
    "fma": lambda a, b, c: a * b + c,
    "philox": _philox,
    "rounded_divide": torch.div,
    "trunc_divide": lambda a, b: torch.div(a, b, rounding_mode="trunc"),
}


@dataclass(frozen=True)
class Interval:
    centre: Tensor
    radius: Tensor
    """In float64, and of the centre's shape. Where it is infinite, nothing is known."""

    @classmethod
    def exact(cls, value: Tensor) -> "Interval":
        return cls(value, value.new_zeros((), dtype=torch.float64).expand(value.shape))

    def moved(self, move: Callable[[Tensor], Tensor]) -> "Interval":
        return Interval(move(self.centre), move(self.radius))

    def widened(self, ulps: float) -> "Interval":
        limits = torch.finfo(self.centre.dtype)
        size = _finite(self.centre).abs()
        return Interval(self.centre, self.radius + ulps * limits.eps * size + limits.tiny * (size > 0))

    def contains(self, value: Tensor) -> Tensor:
        return _distance(value, self.centre) <= self.radius

    def ends(self) -> list[Tensor]:
        centre, unsure = self.centre, self.radius > 0
        if not unsure.any():
            return [centre]
        if centre.dtype == torch.bool:
            return [centre & ~unsure, centre | unsure]
        if not centre.is_floating_point():
            reach = self.radius.clamp(max=2.0**62).ceil().long()
            return [(centre.long() + sign * reach).to(centre.dtype) for sign in (-1, 1)]
        return [
            torch.where(self.radius.isinf(), sign * math.inf, centre + sign * self.radius).to(centre.dtype)
            for sign in (-1, 1)
        ]


def _finite(value: Tensor) -> Tensor:
    return value.double().nan_to_num(0.0, 0.0, 0.0)


def _distance(a: Tensor, b: Tensor) -> Tensor:
    same = (a == b) | (a.isnan() & b.isnan())
    apart = (a.double() - b.double()).abs().nan_to_num(math.inf, math.inf)
    return torch.where(same, 0.0, apart if a.is_floating_point() else apart.clamp(min=1))


def _probed(function: Callable[..., Tensor], operands: Sequence[Interval]) -> Interval:
    """The radius is the furthest that the result moves at any corner of the operands' box."""
    result = Interval.exact(function(*(operand.centre for operand in operands)))
    radius = result.radius
    for corner in itertools.product(*(operand.ends() for operand in operands)):
        radius = torch.maximum(radius, _distance(function(*corner), result.centre))
    return Interval(result.centre, radius)


def cast(operand: Interval, dtype: torch.dtype) -> Interval:
    """Few of torch's ops take FP8, so those numbers are held in float32. A cast to e4m3 saturates."""
    if not (dtype.is_floating_point and dtype.itemsize == 1):
        return _probed(lambda value: value.to(dtype), [operand])
    limit = torch.finfo(dtype).max if dtype == torch.float8_e4m3fn else math.inf
    return _probed(lambda value: value.clamp(-limit, limit).to(dtype).float(), [operand])


def held(memory: Tensor) -> Tensor:
    return memory.float() if memory.is_floating_point() and memory.element_size() == 1 else memory


def apply(op: str, *given: Interval | float) -> Interval:
    """A row of the op table. A float is a number in the dtype of the last interval."""
    like = next(operand.centre for operand in reversed(given) if isinstance(operand, Interval))
    operands = [x if isinstance(x, Interval) else Interval.exact(like.new_tensor(x)) for x in given]
    aten = _NOT_IN_ATEN.get(op) or getattr(torch.ops.aten, op)

    def function(*values: Tensor) -> Tensor:
        if op in _DIVISIONS and not like.is_floating_point():  # Lanes past an edge divide by zero.
            return aten(values[0], torch.where(values[1] == 0, 1, values[1]))
        return aten(*values)

    result = _probed(function, operands)
    if result.centre.is_floating_point() and op not in _EXACT:
        if op not in _CORRECTLY_ROUNDED:  # Fast functions are exact for a slightly different argument.
            result = _probed(function, [operands[0].widened(2), *operands[1:]])
        if op == "fma":
            result = Interval(result.centre, result.radius + apply("mul", *operands[:2]).radius)
        result = result.widened(1 if op in _CORRECTLY_ROUNDED else _ULPS)
    # These are not monotonic, so their corners do not bound them.
    if op in ("eq", "ne"):
        reach = operands[0].radius + operands[1].radius
        close = (reach > 0) & (_distance(operands[0].centre, operands[1].centre) <= reach)
        return Interval(result.centre, close.double())
    if op in _DIVISIONS:
        divisor = operands[-1]
        may_be_zero = (divisor.radius > 0) & (divisor.centre.abs() <= divisor.radius)
        return Interval(result.centre, torch.where(may_be_zero, math.inf, result.radius))
    return result


def dot(a: Interval, b: Interval, dim: int, dtype: torch.dtype, term_error: float) -> Interval:
    """The sum along one dimension of the broadcast product, which keeps that dimension.

    `term_error` is the share of each term that may be lost beyond the accumulator's own rounding.
    """
    dims = list(range(a.centre.ndim))

    def contract(left: Tensor, right: Tensor) -> Tensor:
        return torch.einsum(left, dims, right, dims, [x for x in dims if x != dim]).unsqueeze(dim)

    # Tensor cores truncate as they accumulate, so their error grows with the length and not with its root.
    rounding = torch.finfo(dtype).eps * (16 + a.centre.shape[dim] / 8) if dtype.is_floating_point else 0
    left, right = _finite(a.centre).abs(), _finite(b.centre).abs()
    radius = contract(left * (rounding + term_error) + a.radius, right)
    if b.radius.any():
        radius = radius + contract(left + a.radius, b.radius)
    if dtype.is_floating_point:  # Terms may underflow, and in another order the partial sums may overflow.
        limits = torch.finfo(dtype)
        may_overflow = radius > rounding * limits.max
        radius = torch.where(may_overflow, math.inf, radius + a.centre.shape[dim] * limits.tiny)
    centre = contract(a.centre.double(), b.centre.double()).to(dtype)
    return Interval(centre, radius.nan_to_num(math.inf, math.inf))
