"""Find the tensors that meet their own statistics, and so must have the same bits for all their readers.

    z == z.amax(-1, keepdim=True);    z.gather(-1, labels) - z.logsumexp(-1, keepdim=True)

Elsewhere each kernel may compute a cheap tensor again, unrounded and with its own fused multiply-adds. Here
that would leave no element equal to the maximum, or give a log-probability above zero.
"""

import itertools
import operator
from collections.abc import Iterator

from torch.fx import Graph, Node

from inductor_ext.fx.nodes import (
    ROUNDS,
    element_count,
    fake,
    is_float,
    is_of_the_backward_pass,
    is_tensor,
    op_name,
    tensor_inputs,
)
from inductor_ext.fx.reductions import is_reduction, operand_of
from inductor_ext.fx.views import view_source
from inductor_ext.region.ops import OPS

_EXTREMES = ("amax", "amin", "max", "min")
_EXACT = ("abs", "neg", "clone")
_MOST_NODES_BEHIND = 24


def note_agreements(graph: Graph) -> None:
    """Mark each such tensor as rounded to its dtype, by our kernels and by Inductor's."""
    compared = (tensor for _, tensor in compared_with_extremes(graph))
    for tensor in (*compared, *(x for node in graph.nodes for x in _behind_a_rounded_statistic(node))):
        tensor.meta[ROUNDS] = True


def compared_with_extremes(graph: Graph) -> Iterator[tuple[Node, Node]]:
    """Each comparison of a tensor with its own maximum or minimum, and that tensor."""
    for node in graph.nodes:
        row = OPS.get(op_name(node))
        if not (row and row.operands == "promoted" and row.arity == 2 and all(map(is_tensor, node.args))):
            continue
        for tensor, extreme in itertools.permutations(map(_source_of_bits, node.args)):
            is_extreme = op_name(extreme) == "topk" or (
                op_name(extreme) in _EXTREMES and is_reduction(extreme)
            )
            if is_extreme and _source_of_bits(operand_of(extreme)) is tensor:
                yield node, tensor


def _source_of_bits(node: Node) -> Node:
    """Behind views and the ops that no two kernels can do differently."""
    while view_source(node) or node.target is operator.getitem or op_name(node) in _EXACT or _widens(node):
        node = node.all_input_nodes[0]
    return node


def _behind_a_rounded_statistic(cast: Node) -> Iterator[Node]:
    """The 16-bit tensors that are widened and reduced, to give a statistic that this node narrows again."""
    if op_name(cast) != "convert_element_type" or not _is_narrow(cast) or is_of_the_backward_pass(cast):
        return
    pending = [(cast.all_input_nodes[0], False)]
    for node, is_reduced in itertools.islice(pending, _MOST_NODES_BEHIND):
        if _is_narrow(node):
            yield from [_source_of_bits(node)] * is_reduced
        elif is_reduction(node):
            pending.append((operand_of(node), True))
        elif view_source(node) or op_name(node) in OPS or node.target is operator.getitem or _widens(node):
            is_broadcast = (
                element_count(x) < element_count(node) and is_tensor(x) for x in tensor_inputs(node)
            )
            sources = zip(tensor_inputs(node), is_broadcast, strict=True)
            pending += ((source, is_reduced) for source, is_smaller in sources if not is_smaller)


def _is_narrow(node: Node) -> bool:
    return is_float(node) and fake(node).element_size() < 4


def _widens(node: Node) -> bool:
    is_cast = op_name(node) == "convert_element_type" and is_float(node)
    return is_cast and _is_narrow(node.all_input_nodes[0]) and not _is_narrow(node)
