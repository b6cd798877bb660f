"""ATen's reductions, in terms of the combiners."""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, cast

from sympy import Expr, Symbol
from torch.fx import Node

from inductor_ext.errors import Unsupported
from inductor_ext.fx.nodes import arguments, fake, is_tensor, op_name
from inductor_ext.region.candidate import hint
from inductor_ext.region.dtypes import BFLOAT16, BOOL, FLOAT16, INT32, INT64, NARROW_FLOATS, DType, dtype_of
from inductor_ext.region.index import Mask
from inductor_ext.region.scalars import Scalars
from inductor_ext.region.values import Position, Reduce

_EXACT_TERMS = dict.fromkeys(NARROW_FLOATS, 2**16) | {FLOAT16: 2**13}
"""How many equal numbers of a dtype add up in float32 without a rounding."""
_MOST_TERMS = 2**40
MOST_COORDINATES = 16
_MOST_SELECTED, _MOST_CANDIDATES = 8, 512


@dataclass(frozen=True)
class Reducing:
    """One reduction node being translated."""

    scalars: Scalars
    node: Node
    element: int
    position: Expr
    """The element's place among those that are reduced together."""
    count: Expr
    mask: Mask
    axis: Symbol
    group: int | None = None

    @property
    def dtype(self) -> DType:
        result = fake(self.node)
        return dtype_of((result[0] if isinstance(result, tuple | list) else result).dtype)

    def reduce(self, combiner: str, *args: int, field: int = 0) -> int:
        dtype = self.scalars.dtype(args[field])
        return self.scalars.add(Reduce(dtype, combiner, args, self.mask, self.axis, field, group=self.group))

    def wide(self, value: int) -> int:
        """Shuffles move 32 bits, so narrower integers gain nothing from staying narrow."""
        return self.scalars.cast(value, INT32) if self.scalars.dtype(value).bits < 32 else value

    def converted(self) -> int:
        """torch converts each element to the result's dtype first, if that is another one."""
        converts = dtype_of(fake(operand_of(self.node)).dtype) != self.dtype
        return self.wide(self.scalars.rounded(self.element, self.dtype) if converts else self.element)

    def accumulate(self, combiner: str) -> int:
        return self.scalars.cast(self.reduce(combiner, self.converted()), self.dtype.computed_in)

    def over_count(self, total: int, correction: float = 0) -> int:
        scalars, dtype = self.scalars, self.scalars.dtype(total)
        count = scalars.count(self.count, dtype)
        if correction and self.count.is_Integer:
            count = scalars.constant(max(int(self.count) - correction, 0), dtype)
        elif correction:
            count = scalars.apply("maximum", scalars.apply("sub", count, float(correction)), 0.0)
        return scalars.apply("rounded_divide", total, count)

    def truth(self, combiner: str) -> int:
        scalars = self.scalars
        found = self.reduce(combiner, self.wide(scalars.cast(self.element, BOOL)))
        return scalars.cast(found, self.dtype)

    def located(self, combiner: str) -> int:
        """The elements are rounded as eager sees them, since rounding makes ties that decide the index."""
        scalars, dtype = self.scalars, dtype_of(fake(operand_of(self.node)).dtype)
        narrow = self.count.is_Integer and self.count < 2**31
        position = scalars.add(Position(INT32 if narrow else INT64, self.position))
        element = self.wide(scalars.rounded(self.element, dtype))
        return scalars.cast(self.reduce(combiner, element, position, field=1), INT64)

    def extreme(self, name: str) -> tuple[int, ...]:
        """The value is of the unrounded elements, which its readers compare it with."""
        value = self.accumulate(name)
        return (value, self.located(f"arg{name}")) if "dim" in arguments(self.node) else (value,)

    def selected(self) -> tuple[int, ...]:
        """The value and the index of each of the top k in turn. One that is taken then loses every tie.

        NaN is the greatest number, so among the least it counts as an infinity that comes after the others.
        """
        scalars, named, count = self.scalars, arguments(self.node), float(self.count)
        element, position = (
            scalars.rounded(self.element, self.dtype),
            scalars.add(Position(INT32, self.position)),
        )
        combiner, worst = ("argmax", -math.inf) if named["largest"] else ("argmin", math.inf)
        if not named["largest"]:
            is_nan = scalars.apply("isnan", element)
            element = scalars.apply("where", is_nan, worst, element)
            position = scalars.apply("where", is_nan, scalars.apply("add", position, count), position)
        results: list[int] = []
        for _ in range(named["k"]):
            value, index = (self.reduce(combiner, element, position, field=field) for field in range(2))
            is_taken = scalars.apply("eq", position, index)
            element = scalars.apply("where", is_taken, worst, element)
            position = scalars.apply("where", is_taken, 2 * count, position)
            if not named["largest"]:
                was_nan = scalars.apply("ge", index, count)
                value = scalars.apply("where", was_nan, math.nan, value)
                index = scalars.apply("where", was_nan, scalars.apply("sub", index, count), index)
            results += value, scalars.cast(index, INT64)
        return tuple(results)

    def moments(self) -> tuple[int, int]:
        """In passes, which is cheapest for a row in registers. `online` makes them one for the others."""
        scalars, correction = self.scalars, arguments(self.node).get("correction")
        if isinstance(correction, Node) or "unbiased" in arguments(self.node):
            raise Unsupported("the variance's correction is not a plain number")
        mean = self._exact_mean()
        deviation = scalars.apply("sub", self.element, mean)
        squares = self.reduce("sum", scalars.apply("mul", deviation, deviation))
        return self.over_count(squares, 1 if correction is None else correction), mean

    def _exact_mean(self) -> int:
        """Of equal elements it is that element, as in torch. A variance would square any error.

        The terms are scaled down by a power of two, so that their sum cannot overflow.
        """
        scalars, element = self.scalars, self.element
        source = scalars.narrow_source(element)
        adds_exactly = source and self.count.is_Integer and self.count <= _EXACT_TERMS[source]
        scale = 0.5 / (_EXACT_TERMS[BFLOAT16] if adds_exactly else _MOST_TERMS)
        total = self.reduce("sum", scalars.apply("mul", element, scale))
        mean = scalars.apply("mul", self.over_count(total), 1 / scale)
        if adds_exactly:
            return mean
        error = self.over_count(self.reduce("sum", scalars.apply("sub", element, mean)))
        return scalars.apply("add", mean, error)

    def exponentials(self) -> tuple[int, int]:
        peak = self.reduce("max", self.element)
        return peak, self.reduce(
            "sum", self.scalars.apply("exp", self.scalars.apply("sub", self.element, peak))
        )


REDUCTIONS: dict[str, Callable[[Reducing], tuple[int, ...]]] = {
    "sum": lambda r: (r.accumulate("sum"),),
    "prod": lambda r: (r.accumulate("prod"),),
    "mean": lambda r: (r.over_count(r.reduce("sum", r.scalars.cast(r.element, r.dtype.computed_in))),),
    "amax": lambda r: (r.accumulate("max"),),
    "amin": lambda r: (r.accumulate("min"),),
    "max": lambda r: r.extreme("max"),
    "min": lambda r: r.extreme("min"),
    "argmax": lambda r: (r.located("argmax"),),
    "argmin": lambda r: (r.located("argmin"),),
    "any": lambda r: (r.truth("any"),),
    "all": lambda r: (r.truth("all"),),
    "var": lambda r: r.moments()[:1],
    "var_mean": Reducing.moments,
    "prepare_softmax_online": Reducing.exponentials,
    "topk": Reducing.selected,
}


def is_reduction(node: Node) -> bool:
    if op_name(node) == "topk":
        named, scores = arguments(node), fake(operand_of(node))
        is_of_floats = scores.is_floating_point() and scores.ndim > 0
        return is_of_floats and is_a_short_selection(named["k"], scores.shape[named["dim"]])
    return op_name(node) in REDUCTIONS and is_tensor(node.args[0])


def is_a_short_selection(k: object, count: object) -> bool:
    """Each of the k takes a pass, so the row has to stay in registers."""
    is_few = isinstance(k, int) and 0 < k <= _MOST_SELECTED
    return is_few and isinstance(count, int) and 1 < count <= _MOST_CANDIDATES


def is_selected(node: Node) -> bool:
    """The values or the indices of a `topk`. All k of a row are stored from one point."""
    return node.target is operator.getitem and op_name(node.all_input_nodes[0]) == "topk"


def is_a_short_sum(node: Node) -> bool:
    """Of a few floats along one dimension, such as a point's coordinates. It can be written out."""
    if op_name(node) != "sum" or not is_reduction(node) or len(dims := reduced_dims(node)) != 1:
        return False
    terms = fake(operand_of(node))
    is_few = 0 < hint(terms.shape[dims[0]]) <= MOST_COORDINATES
    return is_few and terms.is_floating_point() and terms.dtype == fake(node).dtype


def operand_of(node: Node) -> Node:
    return cast(Node, node.args[0])


def reduced_dims(node: Node) -> list[int]:
    """No dimensions means all of them, except to `any` and `all`."""
    named, rank = arguments(node), fake(operand_of(node)).ndim
    given: Any = named.get("dim")
    if given is None or (given == [] and op_name(node) not in ("any", "all")) or rank == 0:
        return list(range(rank))
    return sorted(dim % rank for dim in ([given] if isinstance(given, int) else given))
