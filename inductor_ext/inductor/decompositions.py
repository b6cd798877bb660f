"""Write some ops that Inductor would call as they are in terms that a region can take.

A recurrent cell's fused op would keep its products from having an epilogue. A recurrent layer's step would
break a chain of launches, and read its state once more for each product.
"""

import functools
import itertools
import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from inductor_ext.fx.matmuls import operands_of
from inductor_ext.fx.nodes import arguments, element_count, fake, op_name, tensor_inputs
from inductor_ext.fx.pointwise import is_pointwise
from inductor_ext.fx.reductions import MOST_COORDINATES, operand_of
from inductor_ext.fx.views import view_source
from inductor_ext.inductor.spellings import retrace
from inductor_ext.region.candidate import hint
from inductor_ext.region.reach import reachable

aten = torch.ops.aten
_MOST_TAPS, _WIDEST_STATE, _MOST_NODES_OF_AN_UPDATE = 8, 256, 32


def decompose(graph: Graph) -> None:
    for op, (function, applies) in _DECOMPOSITIONS.items():
        for node in filter(applies, graph.find_nodes(op="call_function", target=op)):
            retrace(node, function)


def _needs_no_workspace(cell: Node) -> bool:
    """That is its last result, which the backward pass reads."""
    return all(x.target is operator.getitem and x.args[1] != len(fake(cell)) - 1 for x in cell.users)


def _lstm(
    inputs: Tensor, hidden: Tensor, cell: Tensor, *biases: Tensor | None
) -> tuple[Tensor, Tensor, None]:
    gates = sum((x.to(_wide(cell)) for x in biases if x is not None), inputs.to(_wide(cell)) + hidden)
    admit, keep, candidate, emit = gates.chunk(4, 1)
    new_cell = keep.sigmoid() * cell + admit.sigmoid() * candidate.tanh()
    return (emit.sigmoid() * new_cell.tanh()).to(cell.dtype), new_cell.to(cell.dtype), None


def _gru(
    inputs: Tensor, hidden: Tensor, state: Tensor, bias: Tensor | None = None, own_bias: Tensor | None = None
) -> tuple[Tensor, None]:
    given, own = (
        (x.to(_wide(state)) if added is None else x.to(_wide(state)) + added).chunk(3, 1)
        for x, added in ((inputs, bias), (hidden, own_bias))
    )
    reset, update = (given[0] + own[0]).sigmoid(), (given[1] + own[1]).sigmoid()
    candidate = (given[2] + reset * own[2]).tanh()
    return (candidate + update * (state - candidate)).to(state.dtype), None


def _wide(tensor: Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32)


def _has_few_coordinates(node: Node) -> bool:
    points, p = fake(operand_of(node)), node.args[2]
    return p in (1, 2) and points.dtype == torch.float32 and 0 < hint(points.shape[-1]) <= MOST_COORDINATES


def _distances(x: Tensor, y: Tensor, p: float, compute_mode: int | None) -> Tensor:
    """From differences. Where torch would use a matmul, it has been written as one before this pass."""
    gaps = x.unsqueeze(-2) - y.unsqueeze(-3)
    return gaps.abs().sum(-1) if p == 1 else (gaps * gaps).sum(-1).sqrt()


def _is_one_step(convolution: Node) -> bool:
    """A depthwise convolution along one dimension, with a short filter and one or two results."""
    named = arguments(convolution)
    x, weight = fake(named["input"]), fake(named["weight"])
    settings = [named[key] for key in ("stride", "padding", "dilation", "transposed")]
    lengths = x.shape[-1], weight.shape[-1]
    is_short = all(isinstance(each, int) for each in lengths) and lengths[0] - 1 <= lengths[1] <= _MOST_TAPS
    is_depthwise = statically_known_true(x.shape[1] == weight.shape[0]) and statically_known_true(
        weight.shape[1] == 1
    )
    return settings == [[1], [0], [1], False] and x.is_floating_point() and is_short and is_depthwise


def _taps(x: Tensor, weight: Tensor, bias: Tensor | None, *settings: Any) -> Tensor:
    count, wide = x.shape[-1] - weight.shape[-1] + 1, _wide(x)
    terms = (x[..., i : i + count].to(wide) * weight[:, :, i].to(wide) for i in range(weight.shape[-1]))
    total = functools.reduce(operator.add, terms)
    return (total if bias is None else total + bias[:, None].to(wide)).to(x.dtype)


def _reads_a_state(product: Node) -> bool:
    """A vector times a small matrix, which is computed from an input that the graph overwrites."""
    (a, b), (*_, rows, columns) = operands_of(product), fake(product).shape
    matrix = b if statically_known_true(rows == 1) else a if statically_known_true(columns == 1) else None
    if not matrix or not all(isinstance(x, int) and x <= _WIDEST_STATE for x in fake(matrix).shape[1:]):
        return False

    def sources(node: Node) -> Iterator[Node]:
        is_elementwise = view_source(node) or is_pointwise(node)
        return (x for x in tensor_inputs(node) if is_elementwise and element_count(x) == element_count(node))

    behind = itertools.islice(reachable([matrix], sources), _MOST_NODES_OF_AN_UPDATE)
    writes = (
        user for node in behind for user in node.users if op_name(user) == "copy_" and user.args[0] is node
    )
    return any(writes)


def _summed_products(a: Tensor, b: Tensor) -> Tensor:
    return (a.to(_wide(a)).unsqueeze(3) * b.to(_wide(b)).unsqueeze(1)).sum(2).to(a.dtype)


_DECOMPOSITIONS: dict[Any, tuple[Callable[..., Any], Callable[[Node], bool]]] = {
    aten._thnn_fused_lstm_cell.default: (_lstm, _needs_no_workspace),
    aten._thnn_fused_gru_cell.default: (_gru, _needs_no_workspace),
    aten._cdist_forward.default: (_distances, _has_few_coordinates),
    aten.convolution.default: (_taps, _is_one_step),
    aten.bmm.default: (_summed_products, _reads_a_state),
}
