"""A region's values over a box of its iteration space, from ATen's ops and none of the kernel's code."""

import ast
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from sympy import Expr, Symbol
from torch import Tensor

from inductor_ext.region.combiners import COMBINERS, identity_of
from inductor_ext.region.dtypes import FLOAT8S, dtype_of
from inductor_ext.region.index import Mask
from inductor_ext.region.notation import evaluate
from inductor_ext.region.region import Region
from inductor_ext.region.values import (
    Apply,
    Cast,
    Constant,
    Dot,
    Group,
    Inside,
    Load,
    Position,
    Reduce,
    Subscript,
    Swap,
    Value,
)
from inductor_ext.verify import intervals
from inductor_ext.verify.intervals import Interval
from schedules.matmul import PROMOTED_DEPTH


class Reference:
    """Each axis is one dimension of every tensor here, and values broadcast along those that they lack."""

    def __init__(
        self, region: Region, inputs: Sequence[Tensor], sizes: Sequence[int], box: Mapping[Symbol, range]
    ) -> None:
        """Each input is its memory, as one dimension."""
        self._region, self._inputs, self._box = region, inputs, box
        self._dims = {axis: dim for dim, axis in enumerate(box)}
        self._origin = inputs[0].new_zeros([1] * len(box), dtype=torch.int64)
        self._names: dict[Symbol, Any] = region.bind(sizes)
        for axis, span in box.items():
            steps = torch.arange(span.start, span.stop, device=self._origin.device)
            self._names[axis] = steps.view([len(span) if other == axis else 1 for other in box])
        self.values: dict[int, Interval] = {}

    def compute(self, positions: Sequence[int]) -> None:
        for position in positions:
            value = self._region.values[position]
            self.values[position] = self._value(value, [self.values[arg] for arg in value.args])

    def index(self, expr: Expr) -> Tensor:
        return self._origin + evaluate(expr, self._names)

    def inside(self, mask: Mask) -> Tensor:
        inside = self._origin == 0
        for condition in mask:
            index = self.index(condition.index)
            inside = inside & (index >= 0) & (index < self.index(condition.extent))
        return inside

    def _value(self, value: Value, args: list[Interval]) -> Interval:
        dtype = value.dtype.in_torch
        match value:
            case Constant(literal=text):
                return self._constant(
                    float(text) if dtype.is_floating_point else ast.literal_eval(text), dtype
                )
            case Load():
                memory, address = self._inputs[value.input], self.index(value.address)
                loaded = memory[address.clamp(0, len(memory) - 1)] if len(memory) else address.to(dtype)
                return _at_subscripts(loaded.where(self.inside(value.mask), memory.new_zeros(())), args)
            case Position():
                return _at_subscripts(self.index(value.index).to(dtype), args)
            case Inside():
                return _at_subscripts(self.inside(value.mask), args)
            case Group():  # All of a box's rows lie in one group.
                starts = args[0].centre.flatten()[1:]
                self._names[value.name] = self._origin + (starts <= self._box[self._region.rows].start).sum()
                return Interval.exact(self._names[value.name])
            case Subscript():
                index, last = args[0].centre, self.index(value.extent) - 1
                self._names[value.name] = index.clamp(self._origin, last) if value.clamped else index
                return args[0]
            case Cast():
                return intervals.cast(args[0], dtype)
            case Apply():
                return intervals.apply(value.op, *args)
            case Swap(axis=axis):
                partners = torch.arange(len(self._box[axis]), device=self._origin.device) ^ value.distance
                return self._along(args[0], axis).moved(lambda x: x.index_select(self._dims[axis], partners))
            case Dot():
                for_all_rows = self._region.for_all_rows(value.mask)
                a, b = (
                    self._masked(x, mask, 0, value.axis)
                    for x, mask in zip(args, (value.mask, for_all_rows), strict=False)
                )
                if value.peak is not None:  # The kernel rounds it at the scale of the greatest value so far.
                    a = Interval(a.centre, a.radius + torch.finfo(a.centre.dtype).eps * a.centre.abs())
                if value.scales:
                    a, b = (
                        intervals.apply("mul", x, self.values[i])
                        for x, i in zip((a, b), value.scales, strict=True)
                    )
                product = intervals.dot(a, b, self._dims[value.axis], dtype, self._term_error(value))
                return (
                    product
                    if value.addend is None
                    else intervals.apply("add", product, self.values[value.addend])
                )
            case Reduce():
                return self._reduce(value, args[: len(value.elements)])

    def _term_error(self, dot: Dot) -> float:
        """TF32 truncates both operands. FP8 tensor cores keep 13 bits of a sum, after every 32 terms."""
        if self._region.values[dot.left].dtype in FLOAT8S:
            return 2.0**-13 * (4 + (PROMOTED_DEPTH if dot.promoted else len(self._box[dot.axis])) / 32)
        return 2 * 2.0**-10 * dot.tf32

    def _constant(self, number: float, dtype: torch.dtype) -> Interval:
        return Interval.exact(self._origin.new_full(self._origin.shape, number, dtype=dtype))

    def _along(self, interval: Interval, axis: Symbol) -> Interval:
        shape = [len(span) if other == axis else -1 for other, span in self._box.items()]
        return interval.moved(lambda x: x.expand(shape))

    def _masked(self, interval: Interval, mask: Mask, fill: float, axis: Symbol) -> Interval:
        filler = self._constant(fill, interval.centre.dtype)
        return self._along(
            intervals.apply("where", Interval.exact(self.inside(mask)), interval, filler), axis
        )

    def _reduce(self, reduce: Reduce, args: list[Interval]) -> Interval:
        def fold(combiner: str, term: Callable[..., Interval | float]) -> Interval:
            element = term(*args)
            lanes = (
                element if isinstance(element, Interval) else self._constant(element, args[0].centre.dtype)
            )
            return self._merged(reduce, combiner, [lanes])[0]

        summarise = COMBINERS[reduce.combiner].summarise
        if summarise and not reduce.merges_states:
            return summarise(intervals.apply, fold, None)[reduce.field]
        return self._merged(reduce, reduce.combiner, args)[reduce.field]

    def _merged(self, reduce: Reduce, combiner: str, fields: Sequence[Interval]) -> Sequence[Interval]:
        """Neighbours merge until one lane is left of each group. The box is a multiple of the group."""
        dim, lanes = self._dims[reduce.axis], len(self._box[reduce.axis])
        identity = identity_of(combiner, [dtype_of(field.centre.dtype) for field in fields])
        mask = (*reduce.mask, *self._region.space.edges([reduce.axis]))
        pairs = zip(fields, identity, strict=True)
        state: Sequence[Interval] = [self._masked(field, mask, fill, reduce.axis) for field, fill in pairs]
        for _ in range(int(math.log2(reduce.group or lanes))):
            sides = (functools.partial(_every_other, dim=dim, start=start) for start in (0, 1))
            state = COMBINERS[combiner].merge(
                intervals.apply, *([x.moved(side) for x in state] for side in sides)
            )
        if state[0].centre.is_floating_point() and (combiner == "sum" or COMBINERS[combiner].summarise):
            # A thread adds up its share one by one, which loses more than this tree does.
            state = [Interval(x.centre, x.radius * (4 + math.sqrt(lanes) / 16)) for x in state]
        return [field.moved(lambda x: x.repeat_interleave(reduce.group or 1, dim)) for field in state]


def _every_other(tensor: Tensor, dim: int, start: int) -> Tensor:
    return tensor.unflatten(dim, (-1, 2)).select(dim + 1, start)


def _at_subscripts(value: Tensor, subscripts: Sequence[Interval]) -> Interval:
    """Nothing is known of what lies at an index that a rounding could change."""
    radius = Interval.exact(value).radius
    for subscript in subscripts:
        radius = torch.where(subscript.radius > 0, math.inf, radius)
    return Interval(value.expand(radius.shape), radius)
