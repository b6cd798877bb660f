"""Compute a head one run of columns after another, so that only one piece of it is ever in memory.

    dz = f(x @ w); dx = dz @ w.T; dw = x.T @ dz
      ->  for each run i:  dz = f(x @ w[:, i]);  dx += dz @ w[:, i].T, in float32;  dw[:, i] = x.T @ dz

The columns are cut and not the rows: their number is static, and a piece of `dw` needs no adding up.
"""

import collections
import functools
import itertools
from collections.abc import Sequence

import torch
from torch.fx import Node

from inductor_ext.errors import Unsupported
from inductor_ext.fx.matmuls import is_matmul, operands_of
from inductor_ext.fx.nodes import fake, op_name
from inductor_ext.fx.reductions import is_reduction, reduced_dims
from inductor_ext.plan.heads.flat import Flat
from inductor_ext.plan.heads.head import Head
from inductor_ext.plan.matmuls.claims import decide_alone
from inductor_ext.plan.surgery import dependants
from inductor_ext.plan.workspace import Workspace
from schedules.units import ceil_div, round_up

aten = torch.ops.aten
GRANULE = 256
"""A run is a whole number of the widest tiles."""
_PIECES = 16
_MERGES = {"amax": aten.maximum.default, "amin": aten.minimum.default}
_ADDED_UP = ("sum", "mean", "gather", "index", "mm", "bmm")


def unmergeable(head: Head) -> Node | None:
    """A reader whose result does not follow from those of the pieces."""
    return next((node for node in head.readers if op_name(node) not in (*_MERGES, *_ADDED_UP)), None)


def in_pieces(head: Head, workspace: Workspace) -> None:
    """A reader that needs another's result goes through all the pieces again."""
    if reader := unmergeable(head):
        raise Unsupported(f"{reader.target} is not computed in pieces")
    width = int(head.width)
    whole = width - width % GRANULE
    starts = sorted({*range(0, whole, round_up(ceil_div(width, _PIECES), GRANULE)), whole, width})
    runs = list(itertools.starmap(range, itertools.pairwise(starts)))
    waiting = list(head.readers)
    while waiting:
        later = dependants(waiting, before=max(waiting).next)
        ready, waiting = ([x for x in waiting if (x in later) == flag] for flag in (False, True))
        _Sweep(head, workspace, ready).run(runs)


class _Sweep:
    def __init__(self, head: Head, workspace: Workspace, readers: Sequence[Node]) -> None:
        self._head, self._workspace, self._readers = head, workspace, readers
        self._flat = Flat(head, workspace, max(readers))

    def run(self, runs: Sequence[range]) -> None:
        flat, workspace = self._flat, self._workspace
        parts: dict[Node, list[Node]] = collections.defaultdict(list)
        try:
            for columns, reader in itertools.product(runs, self._readers):
                parts[reader].append(part := self._part(reader, columns))
                if self._keeps_columns(reader) is not None:
                    continue
                if len(parts[reader]) > 1:
                    merge = _MERGES.get(op_name(reader), aten.add.Tensor)
                    parts[reader] = [flat.call(merge, *parts[reader])]
                if is_matmul(reader) and columns != runs[-1]:  # Or the last kernel would take every addition.
                    workspace.fusion.set_apart(part, *parts[reader])
            workspace.surgeon.replace(self._readers, [self._whole(x, parts[x]) for x in self._readers])
        finally:
            workspace.surgeon.erase_unused(flat.nodes)
        # Left to the later pass, the pieces would be siblings and run side by side. Left to Inductor, the
        # work on them would be fused across pieces, and a float32 sum would cost a launch for each.
        for node in reversed(list(filter(is_matmul, flat.nodes))):
            must_take = node in flat.products or fake(node).dtype == torch.float32
            workspace.decide_each([node], functools.partial(decide_alone, must_take=must_take))

    def _keeps_columns(self, reader: Node) -> int | None:
        """The dimension of a reader's result that runs along the columns, if they are not reduced."""
        member, axis = self._head.readers[reader], self._head.frame_read_by(reader).axis
        if is_matmul(reader):
            outer = fake(member).ndim - 2 + operands_of(reader).index(member)
            return axis if axis == outer else None
        if op_name(reader) == "sum" and axis not in reduced_dims(reader):
            return axis if fake(reader).ndim == fake(member).ndim else 0
        return None

    def _part(self, reader: Node, columns: range) -> Node:
        flat, member, frame = self._flat, self._head.readers[reader], self._head.frame_read_by(reader)
        if op_name(reader) in _MERGES:
            return flat.statistic(reader, frame, columns)
        tile = flat.tile(member, frame, columns)
        if self._keeps_columns(reader) is not None:
            piece = flat.restored(tile, member, frame)
            args = (piece if arg is member else arg for arg in reader.args)
            return flat.call(reader.target, *args, like=reader, **reader.kwargs)  # type: ignore[arg-type]
        if is_matmul(reader):
            piece = flat.restored(tile, member, frame)
            a, b = (
                piece if operand is member else flat.sliced(operand, -1 - side, columns)
                for side, operand in enumerate(operands_of(reader))
            )
            if fake(reader).dtype == torch.float32:
                return flat.call(reader.target, a, b, like=reader)  # type: ignore[arg-type]
            return flat.call(getattr(aten, op_name(reader)).dtype, a, b, torch.float32, like=reader)
        if not is_reduction(reader):
            # Looking the column up among all of them checks that it is one.
            column = flat.positions(flat.chosen(reader, frame))
            is_picked = flat.call(aten.eq.Tensor, flat.positions(columns), column)
            tile = flat.call(aten.where.self, is_picked, tile, flat.filled(0, fake(tile).dtype))
        return flat.row_sums(tile, reader)

    def _whole(self, reader: Node, parts: list[Node]) -> Node:
        if (dim := self._keeps_columns(reader)) is not None:
            return self._flat.call(aten.cat.default, parts, dim, like=reader)
        if is_matmul(reader):
            return self._flat.cast(parts[0], fake(reader).dtype)
        return self._flat.result(parts[0], reader, self._head.frame_read_by(reader))
