"""Where a chain's operands lie in memory, and the nodes between, which its kernel computes as it loads.

cache[table].flatten(1, 2).to(bfloat16) * scale  ->  the cache, a page number for each key, and the scale
"""

from dataclasses import dataclass

from torch.fx import Node

from inductor_ext.fx.matmuls import is_matmul
from inductor_ext.fx.nodes import ROUNDS, arguments, element_count, fake, is_float, op_name, size_bytes
from inductor_ext.fx.views import final_readers, view_source
from inductor_ext.plan.growth.fusion import Fusion
from inductor_ext.plan.growth.weights import gathers_rows
from inductor_ext.transforms.nested import is_moderate
from schedules.planning import Unfused


@dataclass(frozen=True)
class Source:
    way: list[Node]
    """From the operand down: views, copies, gathers of rows, widenings and scales."""
    stored: Node

    @property
    def copying(self) -> Unfused:
        """What Inductor would do, if the way is more than views."""
        copy = next((node for node in self.way if not view_source(node)), None)
        return (
            Unfused(1, size_bytes(copy) + min(size_bytes(self.stored), size_bytes(copy)))
            if copy
            else Unfused()
        )


def source_of(operand: Node, anchor: Node, fusion: Fusion) -> Source:
    """A scale by a tensor joins only for values of 8 bits, which pass through registers anyway."""
    way, node, scaled_by_tensor = list[Node](), operand, None
    while fusion.joins(anchor, node) and isinstance(source := node.args[0], Node):
        if _is_scaled_by_a_tensor(node):
            scaled_by_tensor = scaled_by_tensor or Source(list(way), node)
        elif not (only_moves(node) or gathers_rows(node) or is_exact_or_scaled(node, fusion)):
            break
        way.append(node)
        node = source
    is_narrow = is_float(node) and fake(node).element_size() == 1
    return Source(way, node) if is_narrow or not scaled_by_tensor else scaled_by_tensor


def only_moves(node: Node) -> bool:
    return bool(view_source(node)) or op_name(node) == "clone"


def is_exact_or_scaled(node: Node, fusion: Fusion) -> bool:
    """A widening of a float, or a scale by a number that may move behind the product."""
    if not (isinstance(source := node.args[0], Node) and is_float(source)):
        return False
    if op_name(node) == "convert_element_type":
        return is_float(node) and size_bytes(source) < size_bytes(node)
    rounds = fusion.rounds_every_op or node.kwargs.get("rounding_mode") or node.meta.get(ROUNDS)
    return op_name(node) in ("mul", "div") and not rounds and is_moderate(node.args[1])


def _is_scaled_by_a_tensor(node: Node) -> bool:
    if (
        op_name(node) != "mul"
        or node.meta.get(ROUNDS)
        or not all(isinstance(each, Node) and is_float(each) for each in node.args)
    ):
        return False
    return (
        element_count(node.all_input_nodes[-1])
        < element_count(node.all_input_nodes[0])
        == element_count(node)
    )


def halves_of(node: Node, anchor: Node, fusion: Fusion) -> list[Source]:
    """The sources of two tensors that are concatenated along the last dimension, or else none."""
    if op_name(node) != "cat" or not fusion.joins(anchor, node):
        return []
    pieces, dim = arguments(node)["tensors"], arguments(node)["dim"]
    is_a_pair = len(pieces) == 2 and dim in (-1, fake(node).ndim - 1)
    return [source_of(piece, anchor, fusion) for piece in pieces] if is_a_pair else []


def is_in_memory_anyway(node: Node, fusion: Fusion) -> bool:
    """Otherwise the kernel that computes it might store it as part of a `cat`."""
    is_shared = len(set(final_readers(node.users))) > 1
    return is_shared or not (fusion.computable(node) or is_matmul(node))
