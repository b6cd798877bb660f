"""Multiply the pieces of two joined operands one by one, so that neither is copied together.

    cat([-2 * x, |x|², 1], -1) @ cat([y, 1, |y|²], -1).T  ->  -2 * (x @ y.T) + |x|² * 1 + 1 * |y|²

That is how torch writes `cdist`. The terms are the same, and are only added in another order.
"""

import contextlib
import functools

import torch
from torch.fx import Node

from inductor_ext.errors import Unsupported
from inductor_ext.fx.matmuls import operands_of
from inductor_ext.fx.nodes import arguments, fake, op_name, size_bytes
from inductor_ext.fx.placement import BATCH, K, M
from inductor_ext.fx.sizes import Sizes
from inductor_ext.fx.views import view_of
from inductor_ext.plan.baseline import STANDS_FOR
from inductor_ext.plan.proposal import Change, Hope, NewCall
from inductor_ext.plan.workspace import Workspace
from inductor_ext.region.index import Space
from schedules.planning import Unfused

aten = torch.ops.aten


def distribute_over_joins(workspace: Workspace) -> None:
    """For a float32 product that outgrows L2. If it stays with the library, planning starts again without."""
    for node in [] if workspace.options.batch_invariant else list(workspace.graph.nodes):
        if op_name(node) not in ("mm", "bmm") or len(node.args) > 2 or fake(node).dtype != torch.float32:
            continue
        with contextlib.suppress(Unsupported):
            is_large = size_bytes(node) > workspace.pricing(node).target.chip.l2_bytes
            if is_large and workspace.is_open(node) and not workspace.is_doubted(node):
                _distribute(node, _pieces(node, 0, workspace), _pieces(node, 1, workspace), workspace)


def _pieces(product: Node, side: int, workspace: Workspace) -> list[Node]:
    """Those of an operand that is a `cat` along its last dimension, which the product sums along."""
    operand, sizes = operands_of(product)[side], Sizes()
    base, views = workspace.fusion.views_behind(product, operand)
    if op_name(base) != "cat" or not workspace.fusion.together(product, base):
        raise Unsupported("it is not joined")
    order = slice(None, None, -1 if side else 1)
    *batch, rows, depth = *sizes.shape(operand)[:-2], *sizes.shape(operand)[-2:][order]
    space = Space({BATCH: batch[0] if batch else 1, M: rows, K: depth})
    point = tuple(map(space.at, (BATCH, M, K)))[-fake(operand).ndim :]
    index = (*point[:-2], *point[-2:][order])
    for view in views:
        index = view_of(view, sizes).backward(space, index)
    is_whole = index == point and sizes.shape(base) == (*batch, rows, depth)
    if not is_whole or arguments(base)["dim"] not in (-1, len(point) - 1):
        raise Unsupported("it is joined along another dimension")
    return list(arguments(base)["tensors"])


def _unscaled(node: Node) -> tuple[Node, int]:
    """A tensor and its factor, if that changes no rounding by moving behind the product."""
    match op_name(node), node.args:
        case "mul", (Node() as tensor, int(scale) | float(scale)) if (
            scale in (-2, -1, 2) and fake(tensor).dtype == torch.float32
        ):
            return tensor, int(scale)
    return node, 1


def _distribute(product: Node, lefts: list[Node], rights: list[Node], workspace: Workspace) -> None:
    sizes, change = Sizes(), Change()
    depths, others = ([sizes.shape(x)[-1] for x in pieces] for pieces in (lefts, rights))
    is_alike = all(
        (fake(x).dtype, fake(x).ndim) == (torch.float32, fake(product).ndim) for x in (*lefts, *rights)
    )
    if depths != others or not is_alike or depths[0] == 1 or set(depths[1:]) != {1}:
        raise Unsupported("it is not one product and some terms of rank one")
    call, rank = functools.partial(change.call, product), fake(product).ndim
    turned = [call(aten.permute.default, x, [*range(rank - 2), -1, -2]) for x in rights]
    left, scale = _unscaled(lefts[0])
    main = call(aten.mm.default if rank == 2 else aten.bmm.default, left, turned[0])
    total: NewCall = call(aten.mul.Tensor, main, scale)
    for pair in zip(lefts[1:], turned[1:], strict=True):
        total = call(aten.add.Tensor, total, call(aten.mul.Tensor, *pair))
    change.replaced[product] = total
    joined = sum(size_bytes(x) for x in operands_of(product))
    new = workspace.apply(change)[main]
    new.meta[STANDS_FOR] = Unfused(2, 2 * joined)
    workspace.hopes.add(Hope(new, runs_before=True))
