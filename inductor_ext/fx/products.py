"""Evaluate matmuls, and what lies within a tile of them, at symbolic indices."""

import functools
import operator
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from sympy import Expr, Integer, Symbol
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import guard_or_false

from inductor_ext.errors import Unsupported
from inductor_ext.fx.matmuls import matmul_op, offsets_of, operands_of, scales_of, uses_tf32
from inductor_ext.fx.nodes import arguments, fake, op_name
from inductor_ext.fx.placement import GROUP, REPEAT, WIDEST_GROUP, M, N, Placements
from inductor_ext.fx.reductions import REDUCTIONS, Reducing, operand_of, reduced_dims
from inductor_ext.fx.scatter import scatter_of
from inductor_ext.fx.sizes import Sizes
from inductor_ext.fx.translator import Translator
from inductor_ext.fx.views import Reshape, final_readers
from inductor_ext.region.dtypes import FLOAT32, INT64, dtype_of
from inductor_ext.region.index import ONE, ZERO, Index, Mask, Space, Within, expand, product
from inductor_ext.region.notation import evaluate
from inductor_ext.region.values import Dot, Group, Inside, Load, Swap
from inductor_ext.transforms.rewrites import is_same_along
from schedules.matmul import PROMOTED_DEPTH


@dataclass(frozen=True)
class Operand:
    node: Node
    base: Node
    views: list[Node]


@dataclass(frozen=True)
class Product:
    a: Operand
    b: Operand
    depth: Symbol


class ProductTranslator(Translator):
    def __init__(
        self,
        space: Space,
        sizes: Sizes,
        epilogue: Placements,
        products: Mapping[Node, Product],
        absorbed: Collection[Node],
        rounds_every_op: bool,
        strides: Mapping[Node, Index],
    ) -> None:
        super().__init__(space, M, sizes, {*absorbed, *epilogue.members}, rounds_every_op, strides)
        self._epilogue, self._products = epilogue, products
        # Whoever casts a product, as `nan_to_num` does, has to see the infinity that it overflows to.
        self.stored = [anchor for anchor in products if is_cast(anchor)]

    def output(self, node: Node) -> None:
        index, mask = self._epilogue.members[node]
        tensor = self.sizes.tensor(node)
        if node in self._epilogue.joined:
            self.store_each(tensor, (M, N), mask, self._pieces(node, index, mask))
            return
        if not (scatter := scatter_of(node, self.sizes)):
            value = self.value(node, index, mask)
            copies = range(self._epilogue.space.extents[REPEAT] if any(i.has(REPEAT) for i in index) else 1)
            indices = (tuple(self._in_copy(i, copy) for i in index) for copy in copies)
            if any(each.index.has(REPEAT) for each in mask):
                raise Unsupported("it keeps only some copies of a repeated element")
            self.store(tensor, value, (M, N), mask, *indices)
            return
        scalars, at, extent = self.scalars, (index[scatter.dim],), tensor.shape[scatter.dim]
        position = scalars.cast(self.value(scatter.positions, at, mask), INT64)
        slot = self._wrapping_subscript(position, extent, at, mask)
        value = self.value(scatter.values, index, mask)
        self._destinations.append(scatter.destination)
        written = tuple(slot if dim == scatter.dim else i for dim, i in enumerate(index))
        self.store(replace(tensor, in_place=True), value, (M, N), mask, written)

    def _pieces(self, node: Node, index: Index, mask: Mask) -> Iterator[tuple[int, Index]]:
        named = arguments(node)
        dim = named["dim"] % len(index)
        for number, piece in enumerate(named["tensors"]):
            position = expand(index[dim] + number * self.sizes.shape(piece)[dim])
            yield self.value(piece, index, mask), (*index[:dim], position, *index[dim + 1 :])

    def _in_copy(self, i: Expr, copy: int) -> Expr:
        return self.space.simplify(i.xreplace({REPEAT: Integer(copy)})) if i.has(REPEAT) else i

    def read(self, source: Node, user: Node, index: Index, mask: Mask = ()) -> int:
        """Where a lane needs the element of a source that it computes itself, take the source's placement.

        Mapping the user's index back through the view gives the same element, but sympy may spell it
        differently, as `64 * (n // 64) + n % 64` for `n`. It would then pass for another column.
        """
        members = self._epilogue.members
        if source in members and user in members:
            own_index, own_mask = members[user]
            follows = source in self._epilogue.follows.get(user, ()) or any(i.has(REPEAT) for i in index)
            if follows and index == own_index and set(own_mask) <= set(mask):
                return self.value(source, members[source][0], mask)
        return super().read(source, user, index, mask)

    def _evaluate(self, node: Node, index: Index, mask: Mask) -> int:
        if node in self._products:
            return self.finished(node, self._scaled(node, self._product_at(node, index, mask), index, mask))
        reduction = node.all_input_nodes[0] if node.target is operator.getitem else node
        if reduction in self._epilogue.groups and reduction in self._epilogue.members:
            field = node.args[1] if node is not reduction else 0
            return self.finished(node, self._reduced(reduction, index)[field])  # type: ignore[index]
        return super()._evaluate(node, index, mask)

    def _product_at(self, anchor: Node, index: Index, mask: Mask) -> int:
        """Another column than a lane's own is found in its tile, or gets a second accumulator."""
        *rows, column = index
        *own_rows, own_column = self._epilogue.members[anchor][0]
        if rows != own_rows or column.free_symbols - {N, *self.sizes.symbols}:
            raise Unsupported("a consumer reads the product in another row")
        distances = {0} if column == own_column else _distances(column, mask, self.space.extents[N])
        if distances <= {0}:
            return self._dot(anchor, rows, own_column)
        distance = max(distances)
        if distances - {0, distance} or distance & (distance - 1) or 2 * distance > WIDEST_GROUP:
            return self._dot(anchor, rows, column)
        own = self._dot(anchor, rows, own_column)
        swapped = self.scalars.add(Swap(self.scalars.dtype(own), (own,), N, distance))
        if 0 not in distances:
            return swapped
        return self.scalars.apply("where", self.add(Inside((Within(expand(column - N), ONE),))), own, swapped)

    def _dot(self, anchor: Node, rows: Sequence[Expr], column: Expr) -> int:
        a, b, depth = vars(self._products[anchor]).values()
        k = ZERO if self.space.extents[depth] == 1 else depth
        edge = column if column.has(N) or self.space.extents[N] != 1 else N
        left = self._operand(a, (*rows, k), (M, depth), depth)
        right = self._operand(b, (*(self._group(anchor) or rows[:-1]), k, column), (depth, edge), depth)
        dtype, tf32 = matmul_op(anchor).accumulator, uses_tf32(self.scalars.dtype(left))
        dot = Dot(dtype, left, right, self.space.edges([depth]), M, depth, N, tf32)
        if not matmul_op(anchor).is_scaled:
            return self.scalars.add(dot)
        places = (*rows, k), (k, column)
        scales = tuple(map(self._scale_at, scales_of(anchor), operands_of(anchor), places))
        if not all(is_same_along(self.scalars, each, depth) for each in scales):
            return self.scalars.add(replace(dot, promoted=True, scales=scales))
        total = self.scalars.add(replace(dot, promoted=not arguments(anchor)["use_fast_accum"]))
        return functools.reduce(functools.partial(self.scalars.apply, "mul"), scales, total)

    def _scale_at(self, scale: Node, operand: Node, index: Index) -> int:
        """Along each dimension there is one scale, one for each element, or one for each block.

        Tracing has already guarded on which it is.
        """
        counts, extents = fake(scale).shape, fake(operand).shape
        if guard_or_false(fake(scale).numel() == 1):
            return self.value(scale, (ZERO,) * len(counts))
        if len(counts) != len(extents):
            raise Unsupported("its scales do not have two dimensions")
        at = []
        for i, count, extent in zip(index, counts, extents, strict=True):
            if guard_or_false(count == 1):
                at.append(ZERO)
            elif guard_or_false(count == extent):
                at.append(i)
            elif guard_or_false(count == (extent + PROMOTED_DEPTH - 1) // PROMOTED_DEPTH):
                at.append(self.space.divmod(i, Integer(PROMOTED_DEPTH))[0])
            else:
                raise Unsupported(f"{count} scales are not known to cover {extent} elements")
        return self.value(scale, tuple(at))

    def _group(self, anchor: Node) -> Index:
        """The index of a row's weight, if the rows come in groups."""
        if not (offsets := offsets_of(anchor)):
            return ()
        if (count := self.space.extents[GROUP]) == 1:
            return (ZERO,)
        bounds = tuple(self.load(offsets, (g,), (Within(g, count),)) for g in (GROUP - 1, GROUP))
        return (self.named(offsets, lambda name: Group(name, count, (), bounds, axis=GROUP)),)

    def _operand(self, operand: Operand, index: Index, edges: tuple[Expr, Expr], depth: Symbol) -> int:
        mask = tuple(map(Within, edges, self.sizes.shape(operand.node)[-2:]))
        if operand.base not in self._inside:
            return self.load(operand.node, index, mask, operand.views)
        dtype = dtype_of(fake(operand.node).dtype)
        element = self.scalars.cast(self.value(operand.node, index, self.space.unproved(mask)), dtype)
        loaded = self.scalars.values[element]
        if isinstance(loaded, Load) and Within(depth, self.space.extents[depth]) not in loaded.mask:
            raise Unsupported("an operand does not stop at the end of the sum")
        return element

    def _scaled(self, anchor: Node, total: int, index: Index, mask: Mask) -> int:
        """`beta * addend + alpha * product`. A term whose factor is zero is left out, NaNs and all."""
        if matmul_op(anchor).is_scaled and (bias := arguments(anchor)["bias"]):
            at = Reshape(self.sizes.shape(bias), self.sizes.shape(anchor)[-1:]).backward(
                self.space, index[-1:]
            )
            return self.scalars.apply("add", total, self.value(bias, at, mask))
        if not matmul_op(anchor).bare:
            return total
        named, scalars, pointwise = arguments(anchor), self.scalars, self.pointwise(anchor, index, mask)

        def times(value: int, factor: object) -> int:
            scale = pointwise.operand(factor, FLOAT32)
            scaled = value if factor == 1 else scalars.apply("mul", value, scale)
            if isinstance(factor, Node):  # It comes from a size, and so may be zero in a later call.
                return scalars.apply("where", scalars.apply("eq", scale, 0.0), 0.0, scaled)
            return scaled

        total = scalars.constant(0, FLOAT32) if named["alpha"] == 0 else times(total, named["alpha"])
        if named["beta"] == 0:
            return total
        return scalars.apply("add", total, times(pointwise.operand(named["self"], FLOAT32), named["beta"]))

    def _reduced(self, node: Node, index: Index) -> tuple[int, ...]:
        if index != self._epilogue.members[node][0]:
            raise Unsupported("a consumer reads the statistic of other columns")
        operand, width = operand_of(node), self._epilogue.groups[node]
        count = product(self.sizes.shape(operand)[dim] for dim in reduced_dims(node))
        element = self.value(operand, *self._epilogue.members[operand])
        mask = () if count == width else self.space.edges([N])
        reducing = Reducing(
            self.scalars, node, element, self.space.divmod(N, count)[1], count, mask, N, width
        )
        return REDUCTIONS[op_name(node)](reducing)


def is_cast(node: Node) -> bool:
    return any(op_name(reader) == "convert_element_type" for reader in final_readers(node.users))


@functools.lru_cache(maxsize=4096)
def _distances(column: Expr, mask: Mask, extent: Expr) -> set[int]:
    """Each `n ^ column` where the mask may hold. A column outside the space counts as far away."""
    if not extent.is_Integer or column.free_symbols - {N}:
        return {2 * WIDEST_GROUP}
    n = np.arange(int(extent))
    used = np.ones_like(n, bool)
    for condition in mask:
        if condition.index.free_symbols == {N} and condition.extent.is_Integer:
            position = evaluate(condition.index, {N: n})
            used &= (position >= 0) & (position < int(condition.extent))
    columns = evaluate(column, {N: n}) + 0 * n
    distances = np.where((columns >= 0) & (columns < len(n)), columns ^ n, 2 * WIDEST_GROUP)
    return set(np.unique(distances[used]).tolist())
