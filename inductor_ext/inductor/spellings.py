"""Bring what only CUDA graphs hold to the ops that regions know, and back for Inductor.

Before any pass can see them, Inductor writes a small top-k as rounds of `argmax`, and under
`coordinate_descent_tuning` a product of one row as a sum.
"""

import operator
from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor
from torch._inductor import config
from torch._inductor.decomposition import decompositions
from torch._inductor.pattern_matcher import CallFunctionVarArgs, Match
from torch.fx import Graph, Node

from inductor_ext.fx.nodes import fake, op_name
from inductor_ext.fx.reductions import (
    is_a_short_selection,
    is_reduction,
    operand_of,
    reduced_dims,
)
from inductor_ext.plan.graph.surgery import Surgeon
from inductor_ext.region.reach import reachable

aten = torch.ops.aten
_UNSQUEEZED = {aten.mm.default: [2, 0], aten.bmm.default: [3, 1]}
"""For each product, where its operands gain a dimension. The sum is along K."""
_TOPK = aten.topk.default


def restore_products(graph: Graph) -> None:
    """(a.float()[:, :, None] * b.float()[None]).sum(1).to(dtype)  ->  mm(a, b), if it was written as that"""
    if not config.coordinate_descent_tuning:
        return
    surgeon = Surgeon(graph, lambda node: bool(_written_as(node)))
    for total in graph.find_nodes(op="call_function", target=aten.sum.dim_IntList):
        product, terms = _written_as(total), total.all_input_nodes[0]
        if product not in _UNSQUEEZED or op_name(terms) != "mul":
            continue
        sides = [x for x in terms.args if isinstance(x, Node) and op_name(x) == "unsqueeze"]
        dims = [side.args[1] % fake(terms).ndim for side in sides]
        if dims != _UNSQUEEZED[product] or reduced_dims(total) != [fake(terms).ndim - 2]:
            continue
        result = next((x for x in total.users if _is_its_cast(x, total)), total)
        operands = [side.all_input_nodes[0] for side in sides]
        operands = [
            x.all_input_nodes[0] if result is not total and _is_its_cast(x, total) else x for x in operands
        ]
        if all(fake(x).dtype == fake(result).dtype for x in operands):
            restored = surgeon.call(result, product, *operands, like=result)
            restored.meta = result.meta | restored.meta
            surgeon.replace([result], [restored])


def restore_selections(graph: Graph) -> None:
    """cat([argmax(keys), argmax(the other keys), ...])  ->  topk(x).indices, and likewise its values"""
    surgeon, restored = Surgeon(graph, lambda node: _written_as(node) is _TOPK), dict[Node, Node]()
    for joined in graph.find_nodes(op="call_function", target=aten.cat.default):
        pieces = cast(list[Node], joined.args[0])
        if _written_as(joined) is not _TOPK:
            continue
        are_indices = op_name(pieces[0]) == "argmax"
        first = pieces[0] if are_indices else pieces[0].all_input_nodes[-1]
        scores = _selected_from(first)
        if scores and is_a_short_selection(len(pieces), fake(scores).shape[-1]):
            if first not in restored:
                restored[first] = surgeon.call(scores, _TOPK, scores, len(pieces), like=joined)
            result = surgeon.call(
                restored[first], operator.getitem, restored[first], int(are_indices), like=joined
            )
            surgeon.replace([joined], [result])


def _selected_from(argmax: Node) -> Node | None:
    """The keys are the bits of the scores in float32, with one NaN for all."""
    steps = reachable([argmax], lambda node: node.all_input_nodes if _written_as(node) is _TOPK else ())
    if not (test := next((node for node in steps if op_name(node) == "isnan"), None)):
        return None
    scores = operand_of(test)
    return operand_of(scores) if _is_its_cast(scores, argmax) else scores


def _written_as(node: Node) -> Any:
    """The op that a node is a part of. Before torch 2.16 each node holds its own copy of the op."""
    return next((op for op in (*_UNSQUEEZED, _TOPK) if str(op) == str(node.meta.get("original_aten"))), None)


def _is_its_cast(node: Node, total: Node) -> bool:
    return op_name(node) == "convert_element_type" and _written_as(node) is _written_as(total)


def as_inductor_writes_them(graph: Graph) -> None:
    """Tracing an op again applies Inductor's own rule to it."""
    for node in graph.find_nodes(op="call_function", target=_TOPK):
        if fake(operand_of(node)).is_cuda and is_reduction(node) and _TOPK in decompositions:
            retrace(node, _TOPK)
    for product in _UNSQUEEZED if config.coordinate_descent_tuning else ():
        for node in graph.find_nodes(op="call_function", target=product):
            if fake(node).is_cuda and "1" in map(str, fake(node).shape[-2:]):
                retrace(node, product)


def retrace(node: Node, function: Callable[..., Any]) -> None:
    """Replace a node by the ops of a function of its arguments."""
    match = CallFunctionVarArgs(node.target).match(node)
    assert isinstance(match, Match)
    tensors = node.all_input_nodes

    def traced(*given: Tensor) -> Any:
        return function(*torch.fx.map_arg(node.args, dict(zip(tensors, given, strict=True)).__getitem__))

    with fake(tensors[0]).fake_mode:
        match.replace_by_example(traced, tensors)
