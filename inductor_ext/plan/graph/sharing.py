"""Compute once what a model's code spells out again for each matmul or each layer."""

import contextlib

import torch
from torch.fx import Node, map_arg

from inductor_ext.errors import Unsupported
from inductor_ext.fx.matmuls import MATMUL_OPS, operands_of
from inductor_ext.fx.nodes import SIZE_QUERIES, fake, op_name
from inductor_ext.plan.calls import is_attention
from inductor_ext.plan.graph.surgery import Surgeon
from inductor_ext.plan.growth.fusion import Fusion
from inductor_ext.plan.workspace import Workspace


def share_inputs(workspace: Workspace) -> None:
    """Let matmuls that each reshape and cast one input read one node, and attentions one mask.

    mm(view(cast(x)), w); mm(view(cast(x)), v)  ->  a = view(cast(x)); mm(a, w); mm(a, v)
    """
    fusion, surgeon = workspace.fusion, workspace.surgeon
    first: dict[object, Node] = {}
    same: dict[Node, Node] = {}
    masks: dict[Node, None] = {}
    for node in list(workspace.graph.nodes):
        if _is_repeatable(node, fusion):
            key = node.target, repr(map_arg((node.args, node.kwargs), lambda x: same.get(x, x)))
            if not fusion.together(first.setdefault(key, node), node):
                first[key] = node
            same[node] = first[key]
        elif (is_matmul := op_name(node) in MATMUL_OPS) or _is_attention(node):
            for own in operands_of(node)[:1] if is_matmul else node.all_input_nodes[3:]:
                if same.get(own, own) is not own and fusion.together(same[own], node):
                    node.replace_input_with(own, same[own])
                    surgeon.erase_unused([own])
                    masks |= {} if is_matmul else {same[own]: None}
    for mask in masks:
        base, _ = fusion.views_behind(mask, mask)
        if _is_repeatable(base, fusion):
            with contextlib.suppress(Unsupported):
                _store(base, fusion, surgeon)


def _is_repeatable(node: Node, fusion: Fusion) -> bool:
    return fusion.computable(node) or op_name(node) == "constant_pad_nd"


def _is_attention(node: Node) -> bool:
    return is_attention(op_name(node)) and "backward" not in op_name(node)


def _store(node: Node, fusion: Fusion, surgeon: Surgeon) -> None:
    """Inductor would compute a cheap tensor again, in a launch, for each library call that reads it."""
    strides = [surgeon.size(stride, node, [node]) for stride in fake(node).stride()]
    readers = [user for user in node.users if op_name(user) not in SIZE_QUERIES]
    if all(stride < min(readers) for stride in strides if isinstance(stride, Node)):
        stored = surgeon.call(
            node, torch.ops.prims.inductor_force_stride_order.default, node, strides, like=node
        )
        fusion.adopt(stored, node)
        for user in readers:
            user.replace_input_with(node, stored)
