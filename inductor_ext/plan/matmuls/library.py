"""Pad a matmul that stays with the vendor's library, since Inductor's own padding is switched off."""

import torch
from torch.fx import Node

from inductor_ext.fx.matmuls import is_plain_product, matmul_op
from inductor_ext.fx.nodes import arguments, fake, op_name
from inductor_ext.plan.surgery import Surgeon

aten = torch.ops.aten


def can_pad(anchor: Node) -> bool:
    """A factor of zero drops its term's NaNs, which a multiplication after the product would not."""
    named = arguments(anchor)
    may_be_zero = named.get("alpha") == 0 or any(isinstance(named.get(x), Node) for x in ("alpha", "beta"))
    return is_plain_product(anchor) and not may_be_zero


def use_padded_operands(
    surgeon: Surgeon, anchor: Node, operands: list[Node], grown: tuple[bool, bool]
) -> None:
    """Zeros along K change nothing. Where M or N has `grown`, the product is cut back to size.

    addmm(c, a, b)  ->  add(clone(mm(a_padded, b_padded)[:m, :n]), c)

    The clone keeps the padded strides from every reader, and Inductor folds it into its next kernel.
    """
    if not any(grown):
        for position, operand in zip(matmul_op(anchor).operands, operands, strict=True):
            anchor.update_arg(position, operand)
        return

    def call(target: torch._ops.OpOverload, *args: object, **kwargs: object) -> Node:
        return surgeon.call(anchor.prev, target, *args, like=anchor, **kwargs)

    named = arguments(anchor)
    plain = getattr(aten, matmul_op(anchor).bare or op_name(anchor))
    result = (
        call(plain.dtype, *operands, named["out_dtype"])
        if "out_dtype" in named
        else call(plain.default, *operands)
    )
    for dim, was_grown in zip((-2, -1), grown, strict=True):
        if was_grown:
            extent = surgeon.size(fake(anchor).shape[dim], anchor, anchor.all_input_nodes)
            result = call(aten.slice.Tensor, result, dim, 0, extent)
    result = call(aten.clone.default, result, memory_format=torch.contiguous_format)
    if named.get("alpha", 1) != 1:
        result = call(aten.mul.Tensor, result, named["alpha"])
    if named.get("beta", 0) != 0:
        result = call(aten.add.Tensor, result, named["self"], alpha=named["beta"])
    surgeon.replace([anchor], [result])
