"""For `batch_invariant`: name the ops that no region covers."""

import torch
from torch.fx import Graph, Node

from inductor_ext.fx.matmuls import is_matmul
from inductor_ext.fx.nodes import COLLECTIVES, arguments, op_name
from inductor_ext.fx.reductions import is_reduction
from inductor_ext.region.op import LAUNCH

_ADDS_IN_ITS_OWN_ORDER = (
    *("attention", "convolution", "cumsum", "cumprod", "batch_norm", "rnn", "lstm", "fft", "linalg"),
    *("embedding_bag", "scatter_add", "scatter_reduce", "index_add", "index_reduce", "cdist", "_pack_mm"),
)
"""Parts of the names of ATen's ops."""


def uncovered(graph: Graph) -> list[str]:
    """The ops that regions have left, and whose order of arithmetic may depend on the batch."""
    return sorted({str(node.target) for node in graph.nodes if _is_uncovered(node)})


def _is_uncovered(node: Node) -> bool:
    target, name = node.target, op_name(node)
    if name == "index_put":
        return bool(arguments(node)["accumulate"])
    if name:
        return is_matmul(node) or is_reduction(node) or any(part in name for part in _ADDS_IN_ITS_OWN_ORDER)
    if isinstance(target, torch._ops.OpOverload):
        return "reduce" in str(target) if target.namespace in COLLECTIVES else target is not LAUNCH
    return isinstance(target, torch._ops.HigherOrderOperator)
