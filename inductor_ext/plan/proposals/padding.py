"""Copy a matmul's operands into aligned buffers with zeros past their edges, for our kernel or the library's.

Inductor's own padding is switched off, since it would time kernels.
"""

import functools
import itertools
from typing import Any

import torch
from torch.fx import Node

from inductor_ext.fx.matmuls import is_plain_product, matmul_op, operands_of
from inductor_ext.fx.nodes import arguments, fake, op_name
from inductor_ext.fx.placement import BATCH, COLUMN, ROW
from inductor_ext.fx.sizes import Sizes
from inductor_ext.fx.translator import Translator
from inductor_ext.plan.baseline import library_problem
from inductor_ext.plan.growth.fusion import Fusion
from inductor_ext.plan.proposal import Change, Output
from inductor_ext.region.index import ONE, Space, Within, ceiling, contiguous_strides
from inductor_ext.region.region import Tensor
from schedules.matmul import Matmul
from schedules.planning import Plan

aten = torch.ops.aten


def is_transposed(problem: Matmul, side: int) -> bool:
    """Whether an operand is read down its columns."""
    return problem.along_k[side] == (side == 1)


def padded_layout(source: Tensor, pad: tuple[bool, bool], transposed: bool) -> Tensor:
    """`pad` says which of the last two dimensions are rounded up to whole vectors.

    The layout is row-major, or column-major if `transposed`. Callers keep the operand's own orientation,
    so that both the reads and the writes of its copy coalesce.
    """
    vector, batch = source.dtype.vector, source.shape[:-2]
    padded = [
        vector * ceiling(extent, vector) if grows else extent
        for extent, grows in zip(source.shape[-2:], pad, strict=True)
    ]
    order = slice(None, None, -1 if transposed else 1)
    *batch_stride, row_stride, column_stride = contiguous_strides((*batch, *padded[order]))
    return Tensor(source.dtype, (*batch, *padded), (*batch_stride, *(row_stride, column_stride)[order]))


def padded_copy(
    change: Change, product: Node, side: int, pad: tuple[bool, bool], fusion: Fusion, transposed: bool
) -> Output:
    """A launch that copies an operand into its `padded_layout`. Matmuls of the same operand share it."""
    sizes, operand = Sizes(), operands_of(product)[side]
    source, order = sizes.tensor(operand), slice(None, None, -1 if transposed else 1)
    result, batch = padded_layout(source, pad, transposed), source.shape[:-2]
    rows, columns = result.shape[-2:][order]
    space = Space({BATCH: batch[0] if batch else ONE, ROW: rows, COLUMN: columns})
    index = (*space.index[: len(batch)], *space.index[1:][order])
    mask = tuple(map(Within, (ROW, COLUMN)[order], source.shape[-2:]))
    translator = Translator(space, ROW, sizes, fusion.views_behind(product, operand)[1])
    translator.store(result, translator.load(operand, index, mask), (ROW, COLUMN), (), index)
    [copy] = change.launch(translator.candidate("copy"), [product], is_shared=True)
    return copy


def can_pad(product: Node) -> bool:
    """A factor of zero drops its term's NaNs, which a multiplication after the product would not."""
    named = arguments(product)
    may_be_zero = named.get("alpha") == 0 or any(isinstance(named.get(x), Node) for x in ("alpha", "beta"))
    return is_plain_product(product) and not may_be_zero


def for_the_library(product: Node, plan: Plan, fusion: Fusion) -> Change:
    """Zeros along K change nothing. Where M or N has grown, the product is cut back to size.

    addmm(c, a, b)  ->  add(clone(mm(a_padded, b_padded)[:m, :n]), c)

    The clone keeps the padded strides from every reader, and Inductor folds it into its next kernel.
    """
    change, (pad_m, pad_n, pad_k), row = Change(), plan.padded, matmul_op(product)
    args: list[Any] = list(product.args)
    for side in itertools.compress((0, 1), plan.copies):
        pad = (pad_k, pad_n) if side else (pad_m, pad_k)
        transposed = is_transposed(library_problem(product), side)
        args[row.operands[side]] = padded_copy(change, product, side, pad, fusion, transposed)
    call, named = functools.partial(change.call, product), arguments(product)
    if not (pad_m or pad_n):
        change.replaced[product] = call(product.target, *args, **product.kwargs)  # type: ignore[arg-type]
        return change
    bare, operands = getattr(aten, row.bare or op_name(product)), [args[i] for i in row.operands]
    wider = named.get("out_dtype")
    result = call(bare.dtype, *operands, wider) if wider else call(bare.default, *operands)
    for dim in itertools.compress((-2, -1), (pad_m, pad_n)):
        result = call(aten.slice.Tensor, result, dim, 0, fake(product).shape[dim])
    result = call(aten.clone.default, result, memory_format=torch.contiguous_format)
    if named.get("alpha", 1) != 1:
        result = call(aten.mul.Tensor, result, named["alpha"])
    if named.get("beta", 0) != 0:
        result = call(aten.add.Tensor, result, named["self"], alpha=named["beta"])
    change.replaced[product] = result
    return change
