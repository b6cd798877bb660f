"""The predicted time of one call of an ATen op, as Inductor's wrapper or eager code would make it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node, map_arg
from torch.utils._pytree import tree_leaves

from inductor_ext.fx.matmuls import MATMUL_OPS
from inductor_ext.fx.nodes import LOOKUPS, fake
from inductor_ext.fx.reductions import REDUCTIONS
from inductor_ext.plan.baseline import product_problem
from inductor_ext.region.candidate import hint
from inductor_ext.region.dtypes import dtype_of
from schedules import attention
from schedules.cost import streaming_us
from schedules.matmul import NothingFits
from schedules.planning import Unfused, plan_library
from schedules.target import Target

_GATHERS = {*LOOKUPS, "index_select"}
_STREAMING = {
    *("copy", "_to_copy", "cat", "stack", "constant_pad_nd", "repeat", "arange", "tril", "triu", "flip"),
    *("fill", "zero", "zeros", "ones", "full", "zeros_like", "ones_like", "full_like", "scalar_tensor"),
    *("rand", "randn", "randint", "normal", "uniform", "bernoulli", "masked_fill", "convert_element_type"),
    *("_softmax", "_log_softmax", "native_layer_norm", "new_zeros", "new_ones", "new_full", "slice_backward"),
    *_GATHERS,
    *REDUCTIONS,
}
"""Beside pointwise ops: those whose time is that of their bytes."""


@dataclass(frozen=True)
class Step:
    """One launch, whoever makes it."""

    name: str
    moved_bytes: int
    us: float
    is_priced: bool = True
    """If it is not, nothing is known of its arithmetic, and its time is only that of its bytes."""


def step_of(
    op: torch._ops.OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any], result: Any, target: Target
) -> Step:
    name = op.overloadpacket.__name__.removesuffix("_")
    named = dict(zip((each.name for each in op._schema.arguments), args, strict=False)) | dict(kwargs)
    written = _bytes(result)
    read = _bytes([value for key, value in named.items() if key != "out"])
    moved_bytes = written + (min(read, written) if name in _GATHERS else read)
    try:
        us = _library_us(name, args, named, target) if op.namespace == "aten" else None
    except NothingFits:
        us = None
    if us is not None:
        return Step(str(op), moved_bytes, us)
    streams = name in _STREAMING or torch.Tag.pointwise in op.tags
    return Step(str(op), moved_bytes, streaming_us(moved_bytes, target), streams)


def step_of_node(node: Node, target: Target) -> Step:
    args, kwargs = map_arg((node.args, node.kwargs), fake)
    return step_of(node.target, args, kwargs, fake(node), target)  # type: ignore[arg-type]


def is_attention(name: str) -> bool:
    return "scaled_dot_product" in name


def _library_us(name: str, args: Sequence[Any], named: Mapping[str, Any], target: Target) -> float | None:
    if name in MATMUL_OPS:
        a, b = (args[position] for position in MATMUL_OPS[name].operands)
        if b.ndim >= a.ndim and a.dtype in (each.in_torch for each in MATMUL_OPS[name].dtypes):
            return plan_library(product_problem(a, b, dtype_of(a.dtype)), Unfused(), target).predicted_us
    elif is_attention(name) and named["query"].numel() and named["key"].numel():
        *batch, heads, queries, width = map(hint, named["query"].shape)
        kv_heads, keys = map(hint, named["key"].shape[-3:-1])
        sizes = math.prod(batch), queries, keys, heads, kv_heads, width
        dtype, causal = dtype_of(named["query"].dtype).name, bool(named.get("is_causal"))
        return attention.library_us(attention.Attention(*sizes, dtype, causal, "backward" in name), target)
    return None


def _bytes(values: Any) -> int:
    """An element that is broadcast counts once."""
    return sum(
        tensor.element_size()
        * math.prod(hint(n) for n, stride in zip(tensor.shape, tensor.stride(), strict=True) if hint(stride))
        for tensor in tree_leaves(values)
        if isinstance(tensor, Tensor) and tensor.layout == torch.strided
    )
