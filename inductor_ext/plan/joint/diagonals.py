"""Write the diagonal of a matrix of all pairs as a pick from each row, and its gradient as a choice.

z.diagonal()  ->  z.gather(1, i[:, None]);    diagonal_scatter(z, g)  ->  where(i[:, None] == i, g, z)
"""

import functools
import itertools

import torch
from torch.fx import Graph, Node

from inductor_ext.fx.nodes import arguments, element_count, fake, op_name, tensor_inputs
from inductor_ext.fx.pointwise import FILLS
from inductor_ext.fx.reductions import operand_of
from inductor_ext.fx.sizes import Sizes
from inductor_ext.fx.views import final_readers, view_source
from inductor_ext.plan.graph.surgery import Surgeon
from inductor_ext.plan.growth.fusion import MOST_NODES
from inductor_ext.plan.growth.matrices import is_of_pairs
from inductor_ext.region.reach import reachable

aten, prims = torch.ops.aten, torch.ops.prims


def pick_diagonals(graph: Graph) -> None:
    if not any(map(is_of_pairs, graph.nodes)):
        return
    surgeon = Surgeon(graph, lambda node: op_name(node) in ("diagonal", "diagonal_scatter"))
    for node in list(graph.nodes):
        if op_name(node) == "iota":
            _widen(node)
        elif op_name(node) in ("diagonal", "diagonal_scatter") and _is_of_a_matrix(node):
            call, matrix = functools.partial(surgeon.call, node, like=node), operand_of(node)
            details = {"dtype": torch.int64, "device": fake(node).device, "requires_grad": False}
            count = surgeon.size(fake(matrix).shape[0], node, [matrix])
            columns = call(prims.iota.default, count, start=0, step=1, **details)
            rows = call(aten.unsqueeze.default, columns, 1)
            if op_name(node) == "diagonal":
                new = call(aten.squeeze.dim, call(aten.gather.default, matrix, 1, rows), 1)
            else:
                new = call(aten.where.self, call(aten.eq.Tensor, rows, columns), node.args[1], matrix)
            surgeon.replace([node], [new])


def _is_of_a_matrix(node: Node) -> bool:
    """The main diagonal of a square, which is a product's or is written into a constant. None is returned."""
    matrix, named = operand_of(node), arguments(node)
    shape = Sizes().shape(matrix)
    if len(shape) != 2 or shape[0] != shape[1] or named["offset"] != 0:
        return False
    if any(reader.op == "output" for reader in final_readers(node.users)):
        return False
    if "src" in named:
        return op_name(matrix) in FILLS and fake(named["src"]).dtype == fake(matrix).dtype
    behind = reachable(
        [matrix], lambda x: (y for y in tensor_inputs(x) if element_count(y) == element_count(x))
    )
    return any(map(is_of_pairs, itertools.islice(behind, MOST_NODES)))


def _widen(iota: Node) -> None:
    """`eye` compares positions in uint16, which regions do not have."""
    is_only_compared = all(op_name(reader) == "eq" for reader in final_readers(iota.users))
    if fake(iota).dtype == torch.uint16 and is_only_compared:
        iota.update_kwarg("dtype", torch.int32)
        with fake(iota).fake_mode:
            for node in reachable([iota], lambda x: filter(view_source, x.users)):
                node.meta["val"] = fake(node).to(torch.int32)
