"""What a pointwise FX node computes, given its operands: torch's type promotion, and the irregular ops."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch.fx import Node

from inductor_ext.errors import Unsupported
from inductor_ext.fx.nodes import arguments, fake, is_tensor, op_name, tensor_inputs
from inductor_ext.fx.sizes import Sizes
from inductor_ext.region.dtypes import BOOL, INT64, DType, dtype_of
from inductor_ext.region.index import ZERO
from inductor_ext.region.ops import ALIASES, OPS
from inductor_ext.region.scalars import Scalars
from inductor_ext.region.values import Load, Position

FILLS = {"full": "fill_value", "scalar_tensor": "s"}
"""The ops that make a tensor of one number, and their names for it."""
_UNROLLED_POWERS = range(2, 9)
_CHEAP_POWERS = (0.5, -0.5, -1, -2, 1, *_UNROLLED_POWERS)


@dataclass(frozen=True)
class Pointwise:
    scalars: Scalars
    sizes: Sizes
    read: Callable[[Node], int]
    """The value of a tensor operand, already broadcast."""

    def compute(self, node: Node) -> int:
        name = op_name(node)
        if not is_tensor(node) or node.meta.get("unbacked_bindings"):
            raise Unsupported(f"{node.target} is not pointwise")
        dtype = dtype_of(fake(node).dtype)
        if name in ("clone", "lift_fresh_copy"):
            return self.operand(node.args[0], dtype)
        if name == "convert_element_type":
            return self.scalars.rounded(self.read(next(tensor_inputs(node))), dtype)
        if name in FILLS:
            return self.operand(arguments(node)[FILLS[name]], dtype, rounds=True)
        if name == "pow" and isinstance(node.args[1], int | float):
            return self._power(self.operand(node.args[0], dtype), node.args[1])
        if name == "ldexp" and fake(cast(Node, node.args[1])).is_floating_point():
            x, exponent = (self.operand(each, dtype) for each in node.args)
            return self.scalars.apply("mul", x, self.scalars.apply("exp2", exponent))
        return self._from_table(node, ALIASES.get(name, name), dtype)

    def operand(self, argument: Any, dtype: DType, rounds: bool = False) -> int:
        """A tensor or a number, converted for an op on `dtype`. Arithmetic keeps float32's precision.

        A comparison `rounds` its operands as eager does, so that `x == x.amax()` finds the maximum.
        """
        scalars, held = self.scalars, dtype.computed_in
        if isinstance(argument, bool | int | float):
            return scalars.constant(argument, dtype if rounds else held)
        if is_tensor(argument):
            value = self.read(argument)
        else:
            value = scalars.add(Position(INT64, self.sizes(argument)))
        return scalars.rounded(value, dtype) if rounds else scalars.cast(value, held)

    def _from_table(self, node: Node, name: str, dtype: DType) -> int:
        named = arguments(node) if name in OPS else {}
        alpha = named.pop("alpha", 1)
        if mode := named.pop("rounding_mode", None):
            name = f"{mode}_divide"
        given = list(named.values())
        if name not in OPS or len(given) != OPS[name].arity:
            raise Unsupported(f"{node.target} is not in the table of pointwise ops")
        if OPS[name].operands == "promoted":
            examples = [_example(argument) for argument in (given[0], given[-1])]
            common = dtype_of(torch.result_type(*examples))
            return self.scalars.apply(name, *(self.operand(x, common, rounds=True) for x in given))
        types = [BOOL if OPS[name].operands == "bool" else dtype] * len(given)
        if name == "where":
            types[0] = BOOL
        operands = [self.operand(x, each) for x, each in zip(given, types, strict=True)]
        if name == "sub":
            operands = self._rounded_alike(operands, dtype) if all(map(is_tensor, given)) else operands
        if alpha != 1:
            operands[1] = self.scalars.apply("mul", operands[1], self.operand(alpha, dtype))
        return self.scalars.apply(name, *operands)

    def _rounded_alike(self, operands: list[int], dtype: DType) -> list[int]:
        """If one side of a difference is rounded, so is the other, or `z - max(z)` could be above zero."""
        is_rounded = dtype in map(self.scalars.narrow_source, operands)
        scalars = self.scalars
        return [
            scalars.rounded(x, dtype) if is_rounded and not scalars.narrow_source(x) else x for x in operands
        ]

    def _power(self, base: int, exponent: float) -> int:
        """The special cases are eager's, and far cheaper than the general function."""
        scalars, dtype = self.scalars, self.scalars.dtype(base)
        if exponent in (0.5, -0.5):
            return scalars.apply("sqrt" if exponent > 0 else "rsqrt", base)
        if exponent in (-1, -2):
            return scalars.apply("reciprocal", self._power(base, -exponent))
        if exponent == 1:
            return base
        if exponent in _UNROLLED_POWERS:
            half = self._power(base, exponent // 2)
            square = scalars.apply("mul", half, half)
            return scalars.apply("mul", square, base) if exponent % 2 else square
        return scalars.apply("pow", base, scalars.constant(exponent, dtype))


def inlined_length(node: Node) -> int:
    """The instructions of the long function that a node calls, if it calls one."""
    name = op_name(node)
    if name not in OPS or (name == "pow" and node.args[1] in _CHEAP_POWERS):
        return 0
    return OPS[name].length if is_tensor(node) and fake(node).is_floating_point() else 0


def _example(argument: Any) -> Any:
    """A stand-in that takes the same part in type promotion."""
    if is_tensor(argument):
        return fake(argument)
    return 1 if isinstance(argument, Node) else argument


def is_pointwise(node: Node) -> bool:
    return why_not_pointwise(node) is None


def why_not_pointwise(node: Node) -> str | None:
    """Why no region can compute this node. Found by trying, so that it cannot disagree with `compute`."""
    scalars, sizes = Scalars(), Sizes()

    def read(source: Node) -> int:
        if fake(source).device != fake(node).device:
            raise Unsupported("an operand is on another device")
        return scalars.widened(scalars.add(Load(sizes.tensor(source).dtype, 0, ZERO, ())))

    try:
        Pointwise(scalars, sizes, read).compute(node)
        sizes.tensor(node)
    except Unsupported as error:
        return str(error)
    return None
