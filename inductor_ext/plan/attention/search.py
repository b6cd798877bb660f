"""Find attention: a fused op, or a maximum that has a product behind it and another ahead of it."""

import heapq
import math
import operator
from collections.abc import Collection, Iterator
from typing import cast

from torch.fx import Node

from inductor_ext.errors import Unsupported
from inductor_ext.fx.attention import FUSED_OPS, Attention
from inductor_ext.fx.matmuls import is_plain_product, operands_of
from inductor_ext.fx.nodes import arguments, element_count, fake, op_name, tensor_inputs
from inductor_ext.fx.reductions import is_reduction, operand_of
from inductor_ext.plan.fusion import MOST_NODES, Fusion
from inductor_ext.region.candidate import hint

_MAXIMA = ("amax", "max", "prepare_softmax_online")
_NEEDS_MORE = "it needs a gradient, or more than its result is used"
_HAS_DROPOUT = "it has dropout"


def fused_attention(node: Node) -> Attention:
    if arguments(node)["dropout_p"] != 0:
        raise Unsupported(_HAS_DROPOUT)
    used = [user for user in node.users if user.users]
    if [user.args[1] for user in used] != [0]:
        raise Unsupported(_NEEDS_MORE)
    return Attention(node, used[0])


def is_fused_attention(node: Node) -> bool:
    return op_name(node) in FUSED_OPS


def written_attentions(maximum: Node, fusion: Fusion) -> list[Attention]:
    """The ways to read a node as the maximum of a softmax between two products. Mostly there is none."""
    if op_name(maximum) not in _MAXIMA or not is_reduction(maximum):
        return []
    firsts = list(_products_behind(operand_of(maximum), fusion))
    reached = list(_downstream(maximum, fusion, ())) if firsts else []
    is_a_softmax = any(op_name(node) in ("exp", "exp2") for node in reached)
    for second in (node for node in reached if is_a_softmax and is_plain_product(node)):
        sides = [side for side, operand in enumerate(operands_of(second)) if operand not in reached]
        if len(sides) == 1:
            return [Attention(first, second, *sides) for first in firsts]
    return []


def between_products(attention: Attention, epilogue: Collection[Node], fusion: Fusion) -> set[Node]:
    """All that depends on the scores and is not in the epilogue. None of it may be needed elsewhere."""
    between = set(_downstream(attention.first, fusion, epilogue))
    for node in sorted(between):
        if node.op == "output":
            raise Unsupported("it needs a gradient, or its scores or probabilities are returned")
        if not (_passes_on(node, fusion) and fusion.together(attention.result, node)):
            raise Unsupported(f"{node.target} also reads its scores or probabilities")
    if len(between) >= MOST_NODES or not fusion.together(attention.result, attention.first):
        raise Unsupported("too much lies between its products")
    if any(_is_random(source, fusion) for node in between for source in tensor_inputs(node)):
        raise Unsupported(_HAS_DROPOUT)
    return between


def _is_random(node: Node, fusion: Fusion) -> bool:
    is_test = op_name(node) in ("gt", "lt") and fusion.computable(node)
    return is_test and any("rand" in op_name(source) for source in tensor_inputs(node))


def _passes_on(node: Node, fusion: Fusion) -> bool:
    source = cast(Node, node.args[0]) if node.target is operator.getitem else node
    return fusion.computable(node) or is_reduction(source)


def _products_behind(scores: Node, fusion: Fusion) -> Iterator[Node]:
    """Through pointwise ops and views, of tensors that hold at least one matrix of scores."""
    pending, seen, least = [scores], {scores}, math.prod(map(hint, fake(scores).shape[-2:]))
    while pending and len(seen) < MOST_NODES:
        if is_plain_product(node := pending.pop()):
            yield node
        elif fusion.computable(node):
            large = [x for x in tensor_inputs(node) if element_count(x) >= least]
            pending += (source for source in large if source not in seen)
            seen.update(large)


def _downstream(start: Node, fusion: Fusion, excluded: Collection[Node]) -> Iterator[Node]:
    """In graph order, what reads a node through pointwise ops, views and reductions."""
    pending, seen = [start], {start, *excluded}
    for _ in range(MOST_NODES + 1):
        if not pending:
            return
        if (node := heapq.heappop(pending)) is not start:
            yield node
        if node is start or _passes_on(node, fusion):
            for user in node.users.keys() - seen:
                seen.add(user)
                heapq.heappush(pending, user)
