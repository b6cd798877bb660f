"""ATen's products. Taking another is a row of `MATMUL_OPS`."""

from dataclasses import dataclass
from typing import cast

import torch
from torch.fx import Node

from inductor_ext.errors import Unsupported
from inductor_ext.fx.nodes import fake, op_name
from inductor_ext.region.dtypes import FLOAT32, HALVES, INT8, INT32, DType, dtype_of


@dataclass(frozen=True)
class MatmulOp:
    operands: tuple[int, int] = (0, 1)
    """The positions of A and B among its arguments."""
    dtypes: tuple[DType, ...] = (*HALVES, FLOAT32)
    accumulator: DType = FLOAT32
    bare: str | None = None
    """For one that computes `beta * self + alpha * product`: the op for the product alone."""


MATMUL_OPS = {
    "mm": MatmulOp(),
    "bmm": MatmulOp(),
    "addmm": MatmulOp((1, 2), bare="mm"),
    "baddbmm": MatmulOp((1, 2), bare="bmm"),
    "_int_mm": MatmulOp(dtypes=(INT8,), accumulator=INT32),
}
_UNSUPPORTED = (
    "_scaled_mm",
    "_scaled_mm_v2",
    "_grouped_mm",
    "_scaled_grouped_mm",
    "addbmm",
    "mv",
    "addmv",
    "dot",
)


def is_matmul(node: Node) -> bool:
    """Whether or not regions can take it."""
    return op_name(node) in MATMUL_OPS or op_name(node) in _UNSUPPORTED


def matmul_op(node: Node) -> MatmulOp:
    if op_name(node) not in MATMUL_OPS:
        raise Unsupported(f"{node.target} is not supported")
    return MATMUL_OPS[op_name(node)]


def operands_of(node: Node) -> list[Node]:
    return [cast(Node, node.args[position]) for position in matmul_op(node).operands]


def operand_dtype(node: Node) -> DType:
    a, b = (dtype_of(fake(operand).dtype) for operand in operands_of(node))
    if a not in matmul_op(node).dtypes:
        raise Unsupported(f"a product of {a} is not supported")
    if a != b:
        raise Unsupported("the operands' dtypes differ")
    return a


def uses_tf32(dtype: DType) -> bool:
    return dtype == FLOAT32 and allows_tf32()


def allows_tf32() -> bool:
    return torch.backends.cuda.matmul.fp32_precision == "tf32"
