"""A reduction node and what grows around it, as a region."""

from sympy import Integer
from torch.fx import Node

from inductor_ext.regions.fusion import (
    Fusion,
    concatenates,
    forced_into_memory,
    inductor_would_inline,
    stored_for_others,
)
from inductor_ext.regions.index import ONE, Space, contiguous_strides, product
from inductor_ext.regions.neighbourhood import Neighbourhood
from inductor_ext.regions.nodes import fake, op_name
from inductor_ext.regions.reductions import REDUCTIONS, Reducing, is_reduction, operand_of, reduced_dims
from inductor_ext.regions.region import BATCH, COLUMN, ROW, Reduce, Tensor
from inductor_ext.regions.rewrites import canonical
from inductor_ext.regions.sizes import Sizes
from inductor_ext.regions.translator import Candidate, Translator


class ReductionSite:
    """A reduction's place in the graph. Nothing here changes the graph."""

    def __init__(self, anchor: Node, fusion: Fusion, chains: bool = True) -> None:
        """Unless it `chains`, the region takes no reduction that waits for another."""
        self.anchor, self._fusion, self._sizes = anchor, fusion, Sizes()
        self._around = Neighbourhood(anchor, self._sizes, fusion, chains)
        self._space = Space({BATCH: ONE} | self._around.space.extents)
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

    def candidate(self, pieces: int = 1) -> Candidate:
        """Each column sum's output has a leading dimension, for the `pieces` that the rows are cut into."""
        around, sizes = self._around, self._sizes
        translator = Translator(
            self._space, sizes, around.members | around.producers(), self._fusion.rounds_every_op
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
                self._store_partial_sums(translator, node, pieces)
            else:
                index, axes = around.placed[node], (ROW, COLUMN) if around.spans_columns(node) else (ROW,)
                translator.store(
                    sizes.tensor(node), translator.value(node, index), self._space.edges(axes), index
                )
        candidate = translator.candidate("reduction")
        return candidate.with_region(canonical(candidate.region))

    def _reducing(self, translator: Translator, node: Node) -> Reducing:
        operand, dims = operand_of(node), reduced_dims(node)
        index, shape = self._around.placed[operand], self._sizes.shape(operand)
        extents = [shape[dim] for dim in dims]
        position = self._space.linearize([index[dim] for dim in dims], contiguous_strides(extents))
        element = translator.value(operand, index)
        return Reducing(
            translator.scalars, node, element, position, product(extents), self._space.edges([COLUMN])
        )

    def _store_partial_sums(self, translator: Translator, node: Node, pieces: int) -> None:
        scalars, index = translator.scalars, self._around.column_index(node)
        assert index is not None
        element = self._reducing(translator, node).converted()
        total = scalars.add(
            Reduce(scalars.dtype(element), "sum", (element,), self._space.edges([ROW]), axis=ROW)
        )
        shape = (Integer(pieces), *self._sizes.shape(node))
        tensor = Tensor(scalars.dtype(total), shape, contiguous_strides(shape))
        translator.store(tensor, total, self._space.edges([COLUMN]), (BATCH, *index))

    def lost_fusion(self, candidate: Candidate) -> Node | None:
        """A neighbour that Inductor would have fused with the reduction, and that a region cannot take."""
        members, computable = self._around.members, self._fusion.computable
        readers = [
            user for node in members - set(self.column_sums) for user in node.users if user not in members
        ]
        unsupported = (
            x
            for x in sorted(readers)
            if concatenates(x) or (inductor_would_inline(x) and not is_reduction(x) and not computable(x))
        )
        return next(iter(forced_into_memory(candidate.inputs)), None) or next(unsupported, None)
