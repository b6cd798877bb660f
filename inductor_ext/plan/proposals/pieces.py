"""Compute a head's gradient one run of columns after another, so that only one piece of it is ever in memory.

    dz = f(x @ w); dx = dz @ w.T; dw = x.T @ dz
      ->  for each run i:  dz = f(x @ w[:, i]);  dx += dz @ w[:, i].T, in float32;  dw[:, i] = x.T @ dz

The columns are cut and not the rows: their number is static, and a piece of `dw` needs no adding up.
"""

import functools
import itertools
from dataclasses import dataclass, field, replace

import torch
from torch.fx import Node

from inductor_ext.fx.matmuls import is_matmul, operands_of
from inductor_ext.fx.nodes import fake, op_name
from inductor_ext.fx.placement import M, N
from inductor_ext.plan.growth.heads import Head
from inductor_ext.plan.proposal import Change, NewCall, Output
from inductor_ext.plan.proposals.matmuls import take_matmul
from inductor_ext.plan.workspace import Workspace
from inductor_ext.transforms.splitting import one_piece
from schedules.units import ceil_div, round_up

aten, prims = torch.ops.aten, torch.ops.prims
_GRANULE = 256
"""A run is a whole number of the widest tiles."""


def take_in_pieces(workspace: Workspace, head: Head, count: int = 16) -> None:
    """The caller has decided for it, so it has no price."""
    width, change = int(fake(head.anchor).shape[-1]), Change()
    whole = width - width % _GRANULE
    starts = sorted({*range(0, whole, round_up(ceil_div(width, count), _GRANULE)), whole, width})
    gradients = [_Gradient(change, head, reader) for reader in head.gradients]
    outputs = sorted({gradient.stored for gradient in gradients})
    candidate = head.candidate_for(outputs)
    for start, stop in itertools.pairwise(starts):
        region = one_piece(candidate.region, N, stop - start, _GRANULE)
        piece = replace(candidate, sizes=(*candidate.sizes, start // _GRANULE, stop - start)).with_region(
            region
        )
        results = dict(zip(outputs, change.launch(piece, [head.anchor, *head.products]), strict=True))
        for gradient in gradients:
            gradient.add(results[gradient.stored], start, stop)
    change.replace(head.gradients, [gradient.whole() for gradient in gradients])
    nodes = workspace.apply(change)
    for calls in (calls for gradient in gradients for calls in gradient.apart):
        workspace.fusion.set_apart(*map(nodes.__getitem__, calls))
    # Left to the later pass, the pieces would be siblings and run side by side. Left to Inductor, the work on
    # them would be fused across pieces, and a float32 sum would cost a launch for each.
    for node in reversed([*filter(is_matmul, nodes.values())]):
        take_matmul(workspace, node, alone=True, is_wanted=fake(node).dtype == torch.float32)


@dataclass
class _Gradient:
    """A product with a wide member of a head, or its sum over the rows, as it is put together from pieces."""

    change: Change
    head: Head
    reader: Node
    parts: list[NewCall] = field(default_factory=list)
    apart: list[list[NewCall]] = field(default_factory=list)
    """The calls that may fuse only with each other."""

    def __post_init__(self) -> None:
        self._call = functools.partial(self.change.call, self.reader)
        [self._source] = self.head.members_read_by(self.reader)
        self.stored, _ = self.head.fusion.views_behind(self.reader, self._source)
        self._is_transposed = self.head.placed[self._source][0] != self.head.point(M, N)
        self._side = operands_of(self.reader).index(self._source) if is_matmul(self.reader) else None
        self._sums_columns = self._side == int(self._is_transposed)

    def add(self, stored: Output, start: int, stop: int) -> None:
        call, reader, rows = self._call, self.reader, fake(self.head.anchor).shape[:-1]
        piece = call(aten.reshape.default, stored, [*rows, stop - start])
        if self._side is None:
            self.parts.append(
                call(aten.sum.dim_IntList, piece, list(range(len(rows))), dtype=fake(reader).dtype)
            )
            return
        if self._is_transposed:
            piece = call(aten.permute.default, piece, [*range(len(rows) - 1), -1, -2])
        other: Node | NewCall = operands_of(reader)[1 - self._side]
        if self._sums_columns:
            # The slice joins no region, so every piece is the same kernel on another part of the tensor.
            other = call(aten.slice.Tensor, other, self._side - 2, start, stop)
            self.apart.append([other])
        operands = (other, piece) if self._side else (piece, other)
        if not self._sums_columns:
            self.parts.append(call(reader.target, *operands))  # type: ignore[arg-type]
            return
        product = getattr(aten, op_name(reader))
        is_wide = fake(reader).dtype == torch.float32
        steps = [
            call(product.default, *operands) if is_wide else call(product.dtype, *operands, torch.float32)
        ]
        steps += [call(aten.add.Tensor, total, steps[0]) for total in self.parts]
        self.parts = steps[-1:]
        if stop != fake(self.head.anchor).shape[-1]:  # Or the last kernel would take every addition.
            self.apart.append(steps)

    def whole(self) -> NewCall:
        result = fake(self.reader)
        if self._sums_columns:
            return self._call(prims.convert_element_type.default, *self.parts, result.dtype)
        if self._side is None:
            return self._call(
                aten.reshape.default, self._call(aten.cat.default, self.parts), list(result.shape)
            )
        return self._call(aten.cat.default, self.parts, self._side - 2)
