"""ATen's reductions, in terms of the combiners."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, cast

from sympy import Expr, Symbol
from torch.fx import Node

from inductor_ext.errors import Unsupported
from inductor_ext.fx.nodes import arguments, fake, is_tensor, op_name
from inductor_ext.region.dtypes import BOOL, INT32, INT64, DType, dtype_of
from inductor_ext.region.index import Mask
from inductor_ext.region.scalars import Scalars
from inductor_ext.region.values import Position, Reduce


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
        if self.count.is_Integer:
            return scalars.apply("rounded_divide", total, float(max(int(self.count) - correction, 0)))
        count = scalars.cast(scalars.add(Position(INT64, self.count)), dtype)
        return scalars.apply(
            "rounded_divide",
            total,
            scalars.apply("maximum", scalars.apply("sub", count, float(correction)), 0.0),
        )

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

    def moments(self) -> tuple[int, int]:
        """Two passes, which is cheapest for a row in registers. `online` makes it one for the others."""
        scalars, correction = self.scalars, arguments(self.node).get("correction")
        if isinstance(correction, Node) or "unbiased" in arguments(self.node):
            raise Unsupported("the variance's correction is not a plain number")
        mean = self.over_count(self.reduce("sum", self.element))
        deviation = scalars.apply("sub", self.element, mean)
        squares = self.reduce("sum", scalars.apply("mul", deviation, deviation))
        return self.over_count(squares, 1 if correction is None else correction), mean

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
}


def is_reduction(node: Node) -> bool:
    return (
        op_name(node) in REDUCTIONS and sum(map(is_tensor, node.args)) == 1 and "other" not in arguments(node)
    )


def operand_of(node: Node) -> Node:
    return cast(Node, node.args[0])


def reduced_dims(node: Node) -> list[int]:
    """No dimensions means all of them, except to `any` and `all`."""
    named, rank = arguments(node), fake(operand_of(node)).ndim
    given: Any = named.get("dim", named.get("dims"))
    if given is None or (given == [] and op_name(node) not in ("any", "all")) or rank == 0:
        return list(range(rank))
    return sorted(dim % rank for dim in ([given] if isinstance(given, int) else given))
