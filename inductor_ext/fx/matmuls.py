"""ATen's products. Taking another is a row of `MATMUL_OPS`."""

from dataclasses import dataclass
from typing import cast

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import guard_or_false

from inductor_ext.errors import Unsupported
from inductor_ext.fx.nodes import arguments, fake, op_name, require_known_arguments
from inductor_ext.region.dtypes import FLOAT8S, FLOAT32, HALVES, INT8, INT32, DType, dtype_of


@dataclass(frozen=True)
class MatmulOp:
    operands: tuple[int, int] = (0, 1)
    """The positions of A and B among its arguments."""
    dtypes: tuple[DType, ...] = (*HALVES, FLOAT32)
    accumulator: DType = FLOAT32
    bare: str | None = None
    """For one that computes `beta * self + alpha * product`: the op for the product alone."""
    is_scaled: bool = False
    """It has a scale for each operand, and may have a bias."""
    is_grouped: bool = False
    """Runs of A's rows, which end at the offsets in a tensor, each have a B of their own."""


MATMUL_OPS = {
    "mm": MatmulOp(),
    "bmm": MatmulOp(),
    "addmm": MatmulOp((1, 2), bare="mm"),
    "baddbmm": MatmulOp((1, 2), bare="bmm"),
    "_int_mm": MatmulOp(dtypes=(INT8,), accumulator=INT32),
    "_scaled_mm": MatmulOp(dtypes=FLOAT8S, is_scaled=True),
    "_scaled_mm_v2": MatmulOp(dtypes=FLOAT8S, is_scaled=True),
    "_grouped_mm": MatmulOp(is_grouped=True),
}
_UNSUPPORTED = ("_scaled_grouped_mm", "_scaled_grouped_mm_v2", "addbmm", "mv", "addmv", "dot")
_TENSOR_AND_ROW_RECIPES = ([0], [1])
_KNOWN_ARGUMENTS = {
    *("self", "mat1", "mat2", "batch1", "batch2", "alpha", "beta", "bias", "out_dtype", "offs"),
    *(f"{name}_{side}" for name in ("scale", "recipe", "swizzle") for side in "ab"),
    *("scale_result", "contraction_dim", "use_fast_accum"),
}


def is_matmul(node: Node) -> bool:
    """Whether or not regions can take it."""
    return op_name(node) in MATMUL_OPS or op_name(node) in _UNSUPPORTED


def is_plain_product(node: Node) -> bool:
    """One whose operands say all there is to it, so that a piece of them gives a piece of it."""
    row = MATMUL_OPS.get(op_name(node))
    return row is not None and not (row.is_scaled or row.is_grouped)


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
    if a != b and not {a, b} <= set(FLOAT8S):
        raise Unsupported("the operands' dtypes differ")
    return a


def check_arguments(node: Node) -> None:
    """Tracing does not check the sizes of a scaled product. Declined, it gets torch's own error."""
    require_known_arguments(node, _KNOWN_ARGUMENTS)
    a, b = map(fake, operands_of(node))
    if guard_or_false(a.shape[-1] != b.shape[-2]):
        raise Unsupported("the operands' depths differ")
    bias = arguments(node)["bias"] if matmul_op(node).is_scaled else None
    if bias and guard_or_false(fake(bias).numel() != b.shape[-1]):
        raise Unsupported("its bias does not have one element for each column")


def scales_of(node: Node) -> list[Node]:
    """Those of A and of B, in a scaled product."""
    named = arguments(node)
    scales = [named["scale_a"], named["scale_b"]]
    if "recipe_a" in named:
        are_plain = all(list(named[f"recipe_{side}"]) in _TENSOR_AND_ROW_RECIPES for side in "ab")
        if not are_plain or named["contraction_dim"]:
            raise Unsupported("of its recipes, only scales for the tensor and for rows are supported")
        scales = [each for [each] in scales]
    if named.get("scale_result") or any(fake(each).dtype != torch.float32 for each in scales):
        raise Unsupported("only float32 scales of the operands are supported")
    return scales


def offsets_of(node: Node) -> Node | None:
    """Where each group of A's rows ends, if it has groups."""
    if not matmul_op(node).is_grouped:
        return None
    named, (a, b) = arguments(node), map(fake, operands_of(node))
    if named["bias"] or b.ndim != 3 or (a.ndim == 2) != bool(named["offs"]):
        raise Unsupported("only groups of rows, each with a weight and no bias, are supported")
    return named["offs"]


def uses_tf32(dtype: DType) -> bool:
    return dtype == FLOAT32 and allows_tf32()


def allows_tf32() -> bool:
    return torch.backends.cuda.matmul.fp32_precision == "tf32"
