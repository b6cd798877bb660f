"""Evaluate statistics of a product's whole rows, and picks of one of its columns, at symbolic indices."""

import operator

from torch.fx import Node

from inductor_ext.fx.nodes import op_name
from inductor_ext.fx.placement import M, N
from inductor_ext.fx.products import ProductTranslator
from inductor_ext.fx.reductions import REDUCTIONS, Reducing, is_reduction, operand_of
from inductor_ext.region.index import ONE, ZERO, Index, Mask, Within
from inductor_ext.region.values import Inside, Reduce


class ScoreTranslator(ProductTranslator):
    """Every tensor inside has the product's shape, or broadcasts to it."""

    @property
    def _point(self) -> Index:
        return next(iter(self._epilogue.members.values()))[0]

    def store_for_each_row(self, node: Node) -> None:
        index = (*self._point[:-1], ZERO)
        self.store(self.sizes.tensor(node), self.value(node, index), (M,), (), index)

    def _evaluate(self, node: Node, index: Index, mask: Mask) -> int:
        reduction = node.all_input_nodes[0] if node.target is operator.getitem else node
        if node in self._inside and is_reduction(reduction):
            element, columns = self.value(operand_of(reduction), self._point), self.space.extents[N]
            reducing = Reducing(self.scalars, reduction, element, N, columns, self.space.edges([N]), N)
            field = node.args[1] if node is not reduction else 0
            return self.finished(node, REDUCTIONS[op_name(reduction)](reducing)[field])  # type: ignore[index]
        if op_name(node) == "gather" and operand_of(node) in self._products:
            return self._picked(node, index, mask)
        return super()._evaluate(node, index, mask)

    def _picked(self, gather: Node, index: Index, mask: Mask) -> int:
        """The sum of a row in which every other column counts as zero."""
        product, indices = gather.all_input_nodes
        column = self._subscript(self.value(indices, index, mask), self.space.extents[N], index, mask)
        is_picked = self.add(Inside((Within(N - column, ONE),)))
        element = self.scalars.apply("where", is_picked, self.value(product, self._point), 0.0)
        return self.scalars.add(
            Reduce(self.scalars.dtype(element), "sum", (element,), self.space.edges([N]), N)
        )
