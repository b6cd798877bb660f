"""Tell which kernels run just before and after a region, and so how much of its launch overlaps theirs.

Two launches of ours in a row overlap once. A neighbour is often a matmul that is still open. A region that
needs to may then count on half of that overlap, and leaves the other half to the matmul. If that stays with
Inductor after all, planning starts again without the hope.
"""

import itertools
import operator
from collections.abc import Callable, Collection, Iterable
from dataclasses import replace

from torch.fx import Node

from inductor_ext.fx.matmuls import is_matmul
from inductor_ext.fx.nodes import tensor_inputs
from inductor_ext.fx.reductions import is_reduction
from inductor_ext.plan.proposal import Hope, Price
from inductor_ext.plan.workspace import Workspace
from inductor_ext.region.op import LAUNCH
from inductor_ext.region.reach import reachable

_MOST_NODES_BETWEEN = 32


class Adjacency:
    def __init__(self, workspace: Workspace, members: Collection[Node], inputs: Iterable[Node]) -> None:
        self._workspace, self.overlaps = workspace, 0.0
        self.hopes: list[Hope] = []
        readers = (user for node in members for user in node.users if user not in members)
        before, after = self._nearest(inputs, tensor_inputs), self._nearest(readers, lambda node: node.users)
        for is_before, nodes in ((True, before), (False, after)):
            undecided = [
                x for x in nodes if is_matmul(x) and workspace.is_open(x) and not workspace.is_doubted(x)
            ]
            if any(map(self._is_ours, nodes)):
                is_shared = any(Hope(node, not is_before) in workspace.hopes for node in members)
                self.overlaps += 0.5 if is_shared else 1
            elif undecided:
                self.hopes.append(Hope(max(undecided) if is_before else min(undecided), is_before))

    def priced_in(self, price: Price, overlap_us: float) -> Price:
        """A price for a launch alone, with what it saves beside these neighbours."""
        ours_us, hoped_us = price.ours_us - self.overlaps * overlap_us, len(self.hopes) * overlap_us / 2
        return replace(price, ours_us=ours_us, hoped_us=hoped_us, hopes=tuple(self.hopes))

    def _nearest(self, starts: Iterable[Node], step: Callable[[Node], Iterable[Node]]) -> list[Node]:
        def onwards(node: Node) -> Iterable[Node]:
            is_between = node.target is operator.getitem or self._workspace.fusion.computable(node)
            return step(node) if is_between else ()

        return list(itertools.islice(reachable(starts, onwards), _MOST_NODES_BETWEEN))

    def _is_ours(self, node: Node) -> bool:
        """Reductions are decided after matmuls, and nearly all are taken."""
        return node.target is LAUNCH or (is_reduction(node) and self._workspace.is_open(node))
