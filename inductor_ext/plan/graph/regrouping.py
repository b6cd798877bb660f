"""Turn a product whose columns are reduced in groups into a batch of products, one for each group.

    (q @ d.view(n * 300, k).T).view(m, n, 300).amax(-1)  ->  (q @ d.mT).amax(-1), with q shared by the batch

Each group is then a whole row, which a tile or a head can reduce, whatever its length.
"""

import contextlib
import functools

import torch
from torch.fx import Node

from inductor_ext.errors import Unsupported
from inductor_ext.fx.matmuls import operands_of
from inductor_ext.fx.nodes import fake, is_of_the_backward_pass, op_name, size_bytes
from inductor_ext.fx.placement import BATCH, M, N
from inductor_ext.fx.reductions import is_reduction, operand_of, reduced_dims
from inductor_ext.plan.growth.products import GrownProducts
from inductor_ext.plan.growth.tiles import TILE
from inductor_ext.plan.proposal import Change, Hope
from inductor_ext.plan.workspace import Workspace

aten = torch.ops.aten


def batch_by_groups(workspace: Workspace) -> None:
    """Only a product that outgrows L2. If the batch stays with the library, planning starts again without."""
    for node in [] if workspace.options.batch_invariant else list(workspace.graph.nodes):
        if op_name(node) not in ("mm", "bmm") or len(node.args) > 2 or is_of_the_backward_pass(node):
            continue
        with contextlib.suppress(Unsupported):
            is_large = size_bytes(node) > workspace.pricing(node).target.chip.l2_bytes
            is_open = workspace.is_open(node) and not workspace.is_doubted(node)
            if is_open and is_large and (found := _groups(node, workspace)):
                _batch(node, *found, workspace)


def _groups(product: Node, workspace: Workspace) -> tuple[bool, int | torch.SymInt] | None:
    """Whether its rows, and not its columns, are reduced in groups that no tile holds, and their length."""
    grown = GrownProducts([product], workspace.fusion, TILE)
    if not grown.refused or not all(map(is_reduction, grown.refused)) or grown.space.extents[BATCH] != 1:
        return None
    reduction = min(grown.refused)
    (index, mask), dims = grown.placed[operand_of(reduction)], reduced_dims(reduction)
    if mask or len(dims) != 1:
        return None
    length = fake(operand_of(reduction)).shape[dims[0]]
    for axis in (M, N):
        is_a_part = grown.sizes(length) != grown.space.extents[axis]
        if is_a_part and index[dims[0]] == grown.space.divmod(axis, grown.sizes(length))[1]:
            return axis == M, length
    return None


def _batch(product: Node, of_rows: bool, length: int | torch.SymInt, workspace: Workspace) -> None:
    change = Change()
    call, order = functools.partial(change.call, product), slice(None, None, -1 if of_rows else 1)
    (*_, rows, columns), depth = fake(product).shape, fake(operands_of(product)[0]).shape[-1]
    kept, grouped = (rows, columns)[order]
    a, b = (call(aten.reshape.default, x, list(fake(x).shape[-2:])) for x in operands_of(product))
    shared, split = (call(aten.permute.default, x, [0, 1][order]) for x in [a, b][order])
    count = grouped // length
    split = call(aten.permute.default, call(aten.reshape.default, split, [depth, count, length]), [1, 0, 2])
    batch = call(aten.bmm.default, call(aten.expand.default, shared, [count, kept, depth]), split)
    result = call(aten.permute.default, batch, [0, 2, 1] if of_rows else [1, 0, 2])
    result = call(aten.clone.default, result, memory_format=torch.contiguous_format)
    change.replaced[product] = call(aten.reshape.default, result, list(fake(product).shape))
    workspace.hopes.add(Hope(workspace.apply(change)[batch], runs_before=True))
