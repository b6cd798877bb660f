"""Turn a product with one column into one with one row, where its matrix is read in place.

    bmm(experts[chosen], x[..., None])  ->  bmm(x[:, None], experts[chosen].mT), reshaped

The weights' rows are then the tile's columns, which an epilogue can combine, as a gated activation does.
"""

import functools

import torch

from inductor_ext.fx.matmuls import operands_of
from inductor_ext.fx.nodes import fake, op_name
from inductor_ext.plan.growth.weights import unpacking_of
from inductor_ext.plan.proposal import Change
from inductor_ext.plan.workspace import Workspace

aten = torch.ops.aten


def turn_upright(workspace: Workspace) -> None:
    fusion = workspace.fusion
    # The one column of an `mm` may be a batch, and must then be added up as each of many would be.
    products = ("bmm",) if workspace.options.batch_invariant else ("mm", "bmm")
    for node in list(workspace.graph.nodes):
        if op_name(node) not in products or node in workspace.declined or str(fake(node).shape[-1]) != "1":
            continue
        matrix, vector = operands_of(node)
        if unpacking_of(node, fusion.views_behind(node, matrix)[0], fusion):
            change, order = Change(), (0, 2, 1) if op_name(node) == "bmm" else (1, 0)
            call = functools.partial(change.call, node)
            operands = [call(aten.permute.default, each, order) for each in (vector, matrix)]
            product = call(node.target, *operands, *node.args[2:], **node.kwargs)
            change.replaced[node] = call(aten.permute.default, product, order)
            workspace.apply(change)
