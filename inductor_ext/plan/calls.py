"""The predicted time of one call of an ATen op, as Inductor's wrapper or eager code would make it."""

import contextlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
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
from schedules.matmul import Matmul, NothingFits, instructions_for
from schedules.planning import Unfused, plan_library
from schedules.target import Target
from schedules.times import streaming_us
from schedules.vendor import attention

_GATHERS = {*LOOKUPS, "index_select"}
_STREAMING = {
    *("copy", "_to_copy", "cat", "stack", "constant_pad_nd", "repeat", "arange", "tril", "triu", "flip"),
    *("fill", "zero", "zeros", "ones", "full", "zeros_like", "ones_like", "full_like", "scalar_tensor"),
    *("rand", "randn", "randint", "normal", "uniform", "bernoulli", "masked_fill", "convert_element_type"),
    *("_softmax", "_log_softmax", "native_layer_norm", "new_zeros", "new_ones", "new_full", "slice_backward"),
    *_GATHERS,
    *REDUCTIONS.keys() - {"topk"},
}
"""Beside pointwise ops: those whose time is that of their bytes."""


@dataclass(frozen=True)
class Cost:
    """One launch, whoever makes it."""

    name: str
    moved_bytes: int
    us: float
    is_priced: bool = True
    """If it is not, nothing is known of its arithmetic, and its time is only that of its bytes."""
    arithmetic_us: float = 0
    """What its products take at the tensor cores' peak."""


def cost_of(
    op: torch._ops.OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any], result: Any, target: Target
) -> Cost:
    name = op.overloadpacket.__name__.removesuffix("_")
    named = dict(zip((each.name for each in op._schema.arguments), args, strict=False)) | dict(kwargs)
    written = _bytes(result)
    read = _bytes([value for key, value in named.items() if key != "out"])
    moved_bytes = written + (min(read, written) if name in _GATHERS else read)
    with contextlib.suppress(NothingFits):
        if op.namespace == "aten" and (cost := _of_a_library(name, args, named, moved_bytes, target)):
            return replace(cost, name=str(op))
    streams = name in _STREAMING or torch.Tag.pointwise in op.tags
    return Cost(str(op), moved_bytes, streaming_us(moved_bytes, target), streams)


def cost_of_node(node: Node, target: Target) -> Cost:
    args, kwargs = map_arg((node.args, node.kwargs), fake)
    return cost_of(node.target, args, kwargs, fake(node), target)  # type: ignore[arg-type]


def multinomial_work(probability_bytes: int) -> Unfused:
    """For one sample, torch checks the extremes and the sums, draws noise, divides, and takes the argmax."""
    return Unfused(5, 7 * probability_bytes)


def is_attention(name: str) -> bool:
    return "scaled_dot_product" in name


def _of_a_library(
    name: str, args: Sequence[Any], named: Mapping[str, Any], moved_bytes: int, target: Target
) -> Cost | None:
    if name in MATMUL_OPS:
        a, b = (args[position] for position in MATMUL_OPS[name].operands)
        if b.ndim >= a.ndim and a.dtype in (each.in_torch for each in MATMUL_OPS[name].dtypes):
            problem, addend = product_problem(a, b, dtype_of(a.dtype)), named["self"]
            # The library adds a vector by itself. A matrix is first copied into the result.
            is_copied = MATMUL_OPS[name].bare and addend.ndim > 1 and named.get("beta") != 0
            copy = Unfused(1, _bytes(addend) + 2 * problem.product_elements * a.element_size())
            us = plan_library(problem, copy if is_copied else Unfused(), target).predicted_us
            if b.ndim > a.ndim:  # Experts that get no rows are not read.
                moved_bytes -= _bytes(b) - _bytes(b) * problem.batch // max(hint(b.shape[0]), 1)
            operations = 2 * math.prod(map(hint, a.shape)) * problem.n
            return Cost(name, moved_bytes, us, arithmetic_us=_at_peak_us(operations, problem, target))
    elif name == "multinomial" and named["num_samples"] == 1:
        return Cost(name, moved_bytes, multinomial_work(_bytes(named["self"])).us(target))
    elif is_attention(name) and named["query"].numel() and named["key"].numel():
        *batch, heads, queries, width = map(hint, named["query"].shape)
        kv_heads, keys = map(hint, named["key"].shape[-3:-1])
        sizes = math.prod(batch), queries, keys, heads, kv_heads, width
        dtype, causal = dtype_of(named["query"].dtype).name, bool(named.get("is_causal"))
        us = attention.library_us(attention.Attention(*sizes, dtype, causal, "backward" in name), target)
        products, pairs = (
            5 if "backward" in name else 2,
            queries * (min(queries, keys) / 2 if causal else keys),
        )
        operations = int(2 * products * math.prod(batch) * heads * pairs * width)
        arithmetic_us = _at_peak_us(operations, Matmul(1, 1, 1, dtype, dtype), target)
        return Cost(name, moved_bytes, us, arithmetic_us=arithmetic_us)
    return None


def _at_peak_us(operations: float, like: Matmul, target: Target) -> float:
    return operations / (instructions_for(like, target)[0].tflops * 1e6)


def _bytes(values: Any) -> int:
    """An element that is broadcast counts once."""
    return sum(
        tensor.element_size()
        * math.prod(hint(n) for n, stride in zip(tensor.shape, tensor.stride(), strict=True) if hint(stride))
        for tensor in tree_leaves(values)
        if isinstance(tensor, Tensor) and tensor.layout == torch.strided
    )
