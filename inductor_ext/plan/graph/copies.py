"""Spell a copy into another dtype as the cast that it is, so that a region can take it."""

import torch

from inductor_ext.fx.nodes import fake, is_tensor
from inductor_ext.plan.workspace import Workspace

aten, prims = torch.ops.aten, torch.ops.prims


def cast_copies(workspace: Workspace) -> None:
    """state.copy_(copy(state, new))  ->  state.copy_(new.to(state.dtype)), where the two lie alike"""
    for node in workspace.graph.find_nodes(op="call_function", target=aten.copy.default):
        if not (is_tensor(node.args[1]) and any(user.target is aten.copy_.default for user in node.users)):
            continue
        old, new = map(fake, node.args[:2])
        if old.dtype != new.dtype and _layout(old) == _layout(new):
            cast = workspace.insert(node, node, prims.convert_element_type.default, node.args[1], old.dtype)
            workspace.surgeon.replace([node], [cast])


def _layout(tensor: torch.Tensor) -> str:
    return str((tensor.device, tensor.shape, tensor.stride()))
