"""Find the ops that unpack, scale or gather an operand, so that the kernel reads it where it lies.

    (stack([w & 15, w >> 4], -1).view(n, k) - zero) * scale;    experts[chosen];    tokens[order]

No format is named. An op joins wherever its inputs are fewer bytes than its result.
"""

from torch.fx import Graph, Node

from inductor_ext.fx.matmuls import MATMUL_OPS, is_matmul, operands_of
from inductor_ext.fx.nodes import (
    LOOKUPS,
    arguments,
    element_count,
    fake,
    is_of_the_backward_pass,
    is_tensor,
    op_name,
    size_bytes,
    tensor_inputs,
)
from inductor_ext.fx.translator import ASSEMBLING
from inductor_ext.fx.views import final_readers, view_source
from inductor_ext.plan.growth.fusion import MOST_NODES, Fusion, is_computable
from inductor_ext.plan.joint.recomputation import Recomputation, is_saved
from inductor_ext.region.reach import reachable

_SMALL_SHARE, _SMALLEST_SOURCE_SHARE = 1 / 8, 1 / 64
"""Of an operand's elements. Below the first a tensor is a side input, and below the second no source."""
_MOST_CODES_IN_A_WORD = 16

Reads = dict[Node, float]
"""The bytes that are read from each tensor in memory."""


def unpacking_of(anchor: Node, base: Node, fusion: Fusion) -> set[Node]:
    """The nodes that make an operand from what is stored, if that spares a copy of it."""
    if not all(map(is_matmul, final_readers(base.users))):
        return set()
    ancestors, few = _ancestors(anchor, base, fusion), _SMALL_SHARE * element_count(base)
    reads: dict[Node, Reads] = {}
    for node in sorted(ancestors):
        through = _read_through(node, reads)
        is_private = ancestors.issuperset(node.users) or node is base
        is_side_input = is_private and element_count(node) <= few
        # What nothing else needs joins even if that reads as much, since it spares a launch.
        reads_less = is_tensor(node) and sum(through.values()) < size_bytes(node) + is_private
        if view_source(node) or gathers_rows(node) or is_side_input or reads_less:
            reads[node] = through
    absorbed = reads.keys() & reachable([base], lambda node: tensor_inputs(node) if node in reads else ())
    return absorbed if absorbed and _spares_a_copy(base, absorbed, reads[base]) else set()


def keep_unsaved(graph: Graph) -> None:
    """On the joint graph: the backward pass unpacks an operand again, so no wide copy is saved for it."""
    fusion, recomputation = Fusion(graph, False, (), False), Recomputation(graph)
    for node in list(graph.nodes):
        if op_name(node) not in MATMUL_OPS or is_of_the_backward_pass(node):
            continue
        for base, views in (fusion.views_behind(node, operand) for operand in operands_of(node)):
            is_needed_again = any(map(is_of_the_backward_pass, final_readers(base.users)))
            if is_needed_again and (nodes := unpacking_of(node, base, fusion)):
                recomputation.add({x for x in (*nodes, *views) if not is_saved(x)}, size_bytes(base))


def _ancestors(anchor: Node, base: Node, fusion: Fusion) -> set[Node]:
    found, pending = set[Node](), {base}
    while pending and len(found) < MOST_NODES:
        pending.remove(node := max(pending))
        is_long_stack = op_name(node) == "cat" and is_computable(node, _MOST_CODES_IN_A_WORD)
        is_usable = fusion.computable(node) or is_long_stack or op_name(node) in ASSEMBLING
        if is_usable and fusion.together(anchor, node):
            found.add(node)
            pending.update(tensor_inputs(node))
    return found


def _read_through(node: Node, reads: dict[Node, Reads]) -> Reads:
    """What computing a node reads, given those before it that are computed too."""
    through: Reads = {}
    sources = [arguments(node)["src"]] if op_name(node) == "copy" else list(tensor_inputs(node))
    # The indices of whole rows are next to nothing, and must not tip a comparison.
    for source in sources[:1] if gathers_rows(node) else sources:
        whole = source if is_tensor(source) else source.all_input_nodes[0]  # A split stands for its source.
        share = min(element_count(node) / max(element_count(whole), 1), 1) if is_tensor(node) else 1
        for stored, count in reads.get(source, {whole: size_bytes(whole)}).items():
            through[stored] = max(through.get(stored, 0), count * share)
    return through


def gathers_rows(node: Node) -> bool:
    """Whether it picks whole rows or matrices, which are then read as they would be from a copy."""
    if op_name(node) == "index":
        return len(arguments(node)["indices"]) < fake(node.all_input_nodes[0]).ndim
    return op_name(node) == "embedding"


def _spares_a_copy(base: Node, absorbed: set[Node], reads: Reads) -> bool:
    """What another kernel computes is left to that one, unless it is only gathered or repeated."""
    source = max(reads, key=reads.__getitem__, default=None)
    if source is None or element_count(source) < _SMALLEST_SOURCE_SHARE * element_count(base):
        return False
    is_smaller = sum(reads.values()) < size_bytes(base)
    is_stored = (
        source.op in ("placeholder", "get_attr") or op_name(source) == "view.dtype" or is_saved(source)
    )
    only_moves = all(view_source(x) or op_name(x) in ("clone", "repeat", *LOOKUPS) for x in absorbed)
    large = (x for x in absorbed if element_count(x) >= _SMALL_SHARE * element_count(base))
    return any(map(gathers_rows, large)) or (is_smaller and (is_stored or only_moves))
