"""Where a matmul's operands come from: which are shared, and which are better computed than loaded."""

import collections
import itertools
from collections.abc import Collection, Iterable

from torch.fx import Node

from inductor_ext.fx.matmuls import MATMUL_OPS, operands_of
from inductor_ext.fx.nodes import element_count, fake, is_tensor, op_name, tensor_inputs
from inductor_ext.fx.reductions import is_reduction
from inductor_ext.fx.views import view_source
from inductor_ext.plan.baseline import forced_into_memory
from inductor_ext.plan.growth.fusion import Fusion, is_elementwise
from inductor_ext.region.candidate import hint
from inductor_ext.transforms.rewrites import is_thin

_MOST_PROLOGUE_NODES = 16
_MOST_PARTNERS = _MOST_SIBLINGS = 3
_MOST_THIN_PARTNERS = 3
_MOST_NODES_BETWEEN = 48


def siblings_of(anchor: Node, fusion: Fusion) -> list[Node]:
    """The nearest earlier matmuls of the same left operand, the latest first."""
    a = operands_of(anchor)[0]
    earlier = sorted((x for x in a.users if x < anchor and fusion.together(anchor, x)), reverse=True)
    matmuls = (x for x in earlier if op_name(x) in MATMUL_OPS and operands_of(x)[0] is a)
    return list(itertools.islice(matmuls, _MOST_SIBLINGS))


def partners_of(anchor: Node, members: Collection[Node], fusion: Fusion) -> list[Node]:
    """The products that are computed only to be combined with this one: earlier ones, and thin ones."""
    between, found = set(members), []
    pending = {source for node in members if node is not anchor for source in tensor_inputs(node)} - between
    while pending and len(between) < len(members) + _MOST_NODES_BETWEEN:
        pending.remove(node := max(pending))
        private = all(user in between or user.op == "output" for user in node.users)
        if not (private and (is_tensor(node) or view_source(node)) and fusion.together(anchor, node)):
            continue
        if op_name(node) in MATMUL_OPS:
            found.append(node)
        elif fusion.computable(node) and is_elementwise(node):
            between.add(node)
            pending.update(tensor_inputs(node))
    thin = [node for node in found if is_thin_beside(node, anchor)]
    deep = [node for node in found if node not in thin and not is_thin_beside(anchor, node)]
    return sorted([*thin[:_MOST_THIN_PARTNERS], *(node for node in deep[:_MOST_PARTNERS] if node < anchor)])


def is_thin_beside(node: Node, other: Node) -> bool:
    return is_thin(*(fake(operands_of(each)[0]).shape[-1] for each in (node, other)))


def thin_among(products: Iterable[Node]) -> set[Node]:
    """Those that are thin beside another of their shape, whose epilogue may therefore take them."""
    by_shape = collections.defaultdict(list)
    for node in products:
        by_shape[tuple(map(hint, fake(node).shape))].append(node)
    thin: set[Node] = set()
    for nodes in by_shape.values():
        deepest = max(nodes, key=lambda node: hint(fake(operands_of(node)[0]).shape[-1]))
        thin.update(node for node in nodes if is_thin_beside(node, deepest))
    return thin


def prologue_of(anchor: Node, base: Node, readers: Collection[Node], fusion: Fusion) -> set[Node]:
    """The pointwise ops that turn one tensor into an operand, if only `readers` need them.

    Those that a matmul's or a reduction's kernel could do in passing are left to it. So is a chain that
    starts with an op that we lack, whose result Inductor would otherwise never store.
    """
    absorbed: set[Node] = set()
    node = base
    while len(absorbed) < _MOST_PROLOGUE_NODES and fusion.computable(node) and is_elementwise(node):
        large = [source for source in tensor_inputs(node) if element_count(source) == element_count(node)]
        private = all(user in absorbed or user in readers for user in node.users)
        if len(large) != 1 or not private or not fusion.together(anchor, node):
            return set()
        absorbed.add(node)
        node = large[0]
    source = node.all_input_nodes[0] if op_name(node) == "" and node.all_input_nodes else node
    has_a_kernel = fusion.computable(node) or op_name(source) in MATMUL_OPS or is_reduction(source)
    return set() if has_a_kernel or forced_into_memory([node]) else absorbed
