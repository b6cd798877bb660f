"""Translate placed nodes into a region.

Each output is evaluated at its placement, and that pulls in whatever it needs: a view changes the index, a
product or a reduction brings a loop, and a node that is not inside becomes a load.
"""

import functools
import operator
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from typing import cast

from sympy import Expr, Integer
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import guard_or_false
from torch.utils._pytree import tree_leaves

from inductor_ext.errors import Unsupported
from inductor_ext.fx.attention import FUSED_OPS, attention_at
from inductor_ext.fx.matmuls import MATMUL_OPS
from inductor_ext.fx.nodes import arguments, fake, op_name
from inductor_ext.fx.placement import KEY, REPEAT, K, Placements
from inductor_ext.fx.products import Products
from inductor_ext.fx.reductions import (
    REDUCTIONS,
    Reducing,
    is_a_short_sum,
    is_reduction,
    is_selected,
    operand_of,
    reduced_dims,
)
from inductor_ext.fx.scatter import scatter_of
from inductor_ext.fx.translator import Translator
from inductor_ext.region.candidate import hint
from inductor_ext.region.dtypes import INT64
from inductor_ext.region.index import ONE, Index, Mask, Space, Within, contiguous_strides, expand, product
from inductor_ext.region.region import Tensor
from inductor_ext.region.values import Inside
from schedules.units import next_power_of_two


class RegionTranslator(Translator):
    def __init__(
        self,
        placements: Placements,
        space: Space,
        producers: Collection[Node],
        rounds_every_op: bool,
        layouts: Mapping[Node, Tensor] | None = None,
    ) -> None:
        """The members and the `producers` are computed. The space may have fewer columns than were placed."""
        inside = placements.members.union(producers)
        super().__init__(space, placements.rows, placements.sizes, inside, rounds_every_op, layouts)
        self._placements, self._products = placements, Products(self, placements)

    # Outputs

    def add_statistics(self) -> None:
        """Ahead of all else, so that the kernel and its name have them in the program's order."""
        placements = self._placements
        for node in sorted(filter(is_reduction, placements.members.difference(placements.partial_sums))):
            REDUCTIONS[op_name(node)](self._reducing(node, *placements.placed[node]))

    def output(self, node: Node) -> None:
        placements = self._placements
        (index, mask), axes = placements.placed[node], placements.stored_along(node)
        if node in placements.partial_sums:
            self._store_partial_sum(node)
        elif node in placements.joined:
            self.store_each(self.sizes.tensor(node), axes, mask, self._pieces(node, index, mask))
        elif is_selected(node):
            [dim], topk = reduced_dims(node.all_input_nodes[0]), node.all_input_nodes[0]
            results = self._reducing(topk, index, mask).selected()[cast(int, node.args[1]) :: 2]
            ranked = ((x, (*index[:dim], Integer(rank), *index[dim + 1 :])) for rank, x in enumerate(results))
            self.store_each(self.sizes.tensor(node), axes, mask, ranked)
        elif scatter := scatter_of(node, self.sizes):
            tensor, at = self.sizes.tensor(node), (index[scatter.dim],)
            position = self.scalars.cast(self.value(scatter.positions, at, mask), INT64)
            slot = self._wrapping_subscript(position, tensor.shape[scatter.dim], at, mask)
            value = self.value(scatter.values, index, mask)
            self._destinations.append(scatter.destination)
            written = tuple(slot if dim == scatter.dim else i for dim, i in enumerate(index))
            self.store(replace(tensor, in_place=True), value, axes, mask, written)
        elif any(each.index.has(REPEAT) for each in mask):
            raise Unsupported("it keeps only some copies of a repeated element")
        else:
            copies = range(placements.space.extents[REPEAT] if placements.is_repeated(node) else 1)
            indices = (tuple(self._in_copy(i, copy) for i in index) for copy in copies)
            self.store(self.sizes.tensor(node), self.value(node, index, mask), axes, mask, *indices)

    def _pieces(self, node: Node, index: Index, mask: Mask) -> Iterator[tuple[int, Index]]:
        named = arguments(node)
        dim = named["dim"] % len(index)
        for number, piece in enumerate(named["tensors"]):
            position = expand(index[dim] + number * self.sizes.shape(piece)[dim])
            yield self.value(piece, index, mask), (*index[:dim], position, *index[dim + 1 :])

    def _in_copy(self, i: Expr, copy: int) -> Expr:
        return self.space.simplify(i.xreplace({REPEAT: Integer(copy)})) if i.has(REPEAT) else i

    def _store_partial_sum(self, node: Node) -> None:
        """It is dense and unrounded. Sums for each row keep their operand's dimensions."""
        placements, operand = self._placements, operand_of(node)
        axis, (index, mask) = placements.partial_sums[node], placements.placed[node]
        reducing = replace(self._reducing(node, index, mask), mask=self.space.edges([axis]), axis=axis)
        total = reducing.reduce("sum", reducing.converted())
        dimensions = zip(placements.placed[operand][0], self.sizes.shape(operand), strict=True)
        for_each_row = tuple(ONE if i.has(axis) else extent for i, extent in dimensions)
        shape = self.sizes.shape(node) if axis == placements.rows else for_each_row
        tensor = Tensor(self.scalars.dtype(total), shape, contiguous_strides(shape))
        self.store(tensor, total, placements.stored_along(node), mask, index)

    # Values

    def read(self, source: Node, user: Node, index: Index, mask: Mask = ()) -> int:
        """Where a point needs the element of a source that it computes itself, take the source's placement.

        Mapping the user's index back through the view gives the same element, but sympy may spell it
        differently, as `64 * (n // 64) + n % 64` for `n`. It would then pass for another column.
        """
        placements = self._placements
        if source in placements.placed and user in placements.members:
            own_index, own_mask = placements.placed[user]
            follows = source in placements.follows.get(user, ()) or any(i.has(REPEAT) for i in index)
            # A pick from each row is at the same place, apart from its column.
            picked = {own: i for own, i in zip(own_index, index, strict=False) if own != i}
            is_pick = picked.keys() == {placements.columns} and placements.whole_rows
            if follows and (index == own_index or is_pick) and set(own_mask) <= set(mask):
                return self.value(
                    source, tuple(i.xreplace(picked) for i in placements.placed[source][0]), mask
                )
        return super().read(source, user, index, mask)

    def _evaluate(self, node: Node, index: Index, mask: Mask) -> int:
        whole = node.all_input_nodes[0] if node.target is operator.getitem else node
        if node not in self.inside or whole not in self.inside:
            return super()._evaluate(node, index, mask)
        if op_name(whole) in MATMUL_OPS:
            value = self._products.at(node, index, mask)
        elif op_name(whole) in FUSED_OPS:
            value = attention_at(self, self._products, whole, index)
        elif self._is_of_all_pairs and whole not in self._placements.members and is_a_short_sum(whole):
            value = self._unrolled(whole, index, mask)
        elif is_selected(node) or node in self._placements.partial_sums:
            raise Unsupported("it reads a top k or a total that no single point of it has")
        elif is_reduction(whole):
            field = 0 if node is whole else cast(int, node.args[1])
            value = REDUCTIONS[op_name(whole)](self._reducing(whole, index, mask))[field]
        else:
            return super()._evaluate(node, index, mask)
        return self.finished(node, value)

    @property
    def _is_of_all_pairs(self) -> bool:
        """A chain with no inner product has keys and no depth."""
        return KEY in self.space.extents and K not in self.space.extents

    def _unrolled(self, total: Node, index: Index, mask: Mask) -> int:
        operand, [dim] = operand_of(total), reduced_dims(total)
        shape = self.sizes.shape(operand)
        before, after = index[:dim], index[dim + (len(index) == len(shape)) :]
        count = fake(operand).shape[dim]
        most = count if isinstance(count, int) else next_power_of_two(hint(count))
        if not guard_or_false(count <= most):
            raise Unsupported("its points may have too many coordinates")

        def term(i: Integer) -> int:
            exists = self.space.unproved([Within(i, shape[dim])])
            value = self.value(operand, (*before, i, *after), (*mask, *exists))
            return self.scalars.apply("where", self.add(Inside(exists)), value, 0.0) if exists else value

        return functools.reduce(
            functools.partial(self.scalars.apply, "add"), map(term, map(Integer, range(most)))
        )

    def _offset(self, reduction: Node, index: Index) -> Expr:
        """An element of its result, however the index is spelled."""
        [result, *_] = tree_leaves(fake(reduction))
        return self.space.linearize(index, contiguous_strides(self.sizes.each(result.shape)))

    def _reducing(self, node: Node, index: Index, mask: Mask) -> Reducing:
        """A member's operand has been placed. A producer's must lie along the region's loop."""
        placements, operand, dims = self._placements, operand_of(node), reduced_dims(node)
        axis, group = KEY if KEY in self.space.extents else placements.columns, placements.groups.get(node)
        extents = [self.sizes.shape(operand)[dim] for dim in dims]
        if node in placements.members:
            own, _ = placements.placed[node]
            if index != own and self._offset(node, index) != self._offset(node, own):
                raise Unsupported("a consumer reads the statistic of other rows or columns")
            at, mask = placements.placed[operand]
        elif extents == [self.space.extents[axis]] and not any(
            i.has(axis, placements.columns) for i in index
        ):
            [dim], keeps_dim = dims, len(index) == len(self.sizes.shape(operand))
            at = (*index[:dim], self.space.at(axis), *index[dim + keeps_dim :])
        else:
            raise Unsupported("a statistic runs along another axis than the kernel's loop")
        position = self.space.linearize([at[dim] for dim in dims], contiguous_strides(extents))
        element, count = self.value(operand, at, mask), product(extents)
        edge = () if count == group else self.space.edges([axis])
        return Reducing(self.scalars, node, element, position, count, edge, axis, group)
