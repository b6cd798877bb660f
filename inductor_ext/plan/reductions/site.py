"""A reduction node and what grows around it, as a region."""

from dataclasses import replace

from torch.fx import Node

from inductor_ext.fx.nodes import fake, op_name
from inductor_ext.fx.placement import COLUMN, ROW
from inductor_ext.fx.reductions import REDUCTIONS, Reducing, is_reduction, operand_of, reduced_dims
from inductor_ext.fx.sizes import Sizes
from inductor_ext.fx.translator import Translator
from inductor_ext.plan.baseline import Boundary, stored_for_others
from inductor_ext.plan.fusion import Fusion
from inductor_ext.plan.reductions.neighbourhood import Neighbourhood
from inductor_ext.region.candidate import Candidate
from inductor_ext.region.index import contiguous_strides, product
from inductor_ext.region.region import Tensor
from inductor_ext.transforms.rewrites import canonical


class ReductionSite:
    """A reduction's place in the graph. Nothing here changes the graph."""

    def __init__(self, anchor: Node, fusion: Fusion, chains: bool = True) -> None:
        """Unless it `chains`, the region takes no reduction that waits for another."""
        self.anchor, self._fusion, self._sizes = anchor, fusion, Sizes()
        self._around = Neighbourhood(anchor, self._sizes, fusion, chains)
        self._space = self._around.space
        self.column_sums: list[Node] = []

    @property
    def reductions(self) -> list[Node]:
        """Those along the rows, in graph order."""
        return sorted(filter(is_reduction, self._around.members - set(self.column_sums)))

    @property
    def outputs(self) -> list[Node]:
        """The nodes that the region's outputs replace. For a column sum, that output holds partial sums."""
        members = self._around.members
        dying = set(members)
        for node in sorted(self._around.producers(), reverse=True):
            if dying.issuperset(node.users):
                dying.add(node)
        return [node for node in stored_for_others(dying) if node in members]

    def take_column_sums(self, most: int) -> None:
        for node in self._around.column_sums():
            if len(self.column_sums) < most and self._around.can_add(node):
                self._around.members.add(node)
                self.column_sums.append(node)

    def candidate(self) -> Candidate:
        """A column sum's output is not rounded, since the rows are yet to be split."""
        around, sizes = self._around, self._sizes
        translator = Translator(
            self._space, ROW, sizes, around.members | around.producers(), self._fusion.rounds_every_op
        )
        # A later pass may then read them back.
        translator.stored = {x for x in self.outputs if x in around.placed and around.spans_columns(x)}
        for node in self.reductions:
            results = REDUCTIONS[op_name(node)](self._reducing(translator, node))
            several = isinstance(fake(node), tuple | list)
            for user in node.users if several else (node,):
                result = results[user.args[1] if several else 0]  # type: ignore[index]
                translator.known[user] = translator.finished(user, result)
        for node in self.outputs:
            if node in self.column_sums:
                self._store_column_sum(translator, node)
            else:
                index, axes = around.placed[node], (ROW, COLUMN) if around.spans_columns(node) else (ROW,)
                translator.store(sizes.tensor(node), translator.value(node, index), axes, (), index)
        candidate = translator.candidate("reduction")
        return candidate.with_region(canonical(candidate.region))

    def _reducing(self, translator: Translator, node: Node) -> Reducing:
        operand, dims = operand_of(node), reduced_dims(node)
        index, shape = self._around.placed[operand], self._sizes.shape(operand)
        extents = [shape[dim] for dim in dims]
        position = self._space.linearize([index[dim] for dim in dims], contiguous_strides(extents))
        element = translator.value(operand, index)
        return Reducing(
            translator.scalars, node, element, position, product(extents), self._space.edges([COLUMN]), COLUMN
        )

    def _store_column_sum(self, translator: Translator, node: Node) -> None:
        index, shape = self._around.column_index(node), self._sizes.shape(node)
        assert index is not None
        reducing = replace(self._reducing(translator, node), mask=self._space.edges([ROW]), axis=ROW)
        total = reducing.reduce("sum", reducing.converted())
        tensor = Tensor(translator.scalars.dtype(total), shape, contiguous_strides(shape))
        translator.store(tensor, total, (COLUMN,), (), index)

    def boundary(self, candidate: Candidate) -> Boundary:
        return Boundary(self._around.members, candidate.inputs, self.outputs, self._fusion.computable)
