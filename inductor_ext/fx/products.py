"""Evaluate products at symbolic indices: those that a region's tiles hold, and those in an inner loop."""

import functools
import itertools
from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np
from sympy import Expr, Integer, Symbol
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import guard_or_false

from inductor_ext.errors import Unsupported
from inductor_ext.fx.matmuls import matmul_op, offsets_of, operands_of, scales_of, uses_tf32
from inductor_ext.fx.nodes import arguments, fake
from inductor_ext.fx.placement import CHAIN, GATE, GROUP, KEY, WIDEST_GROUP, K, M, N, Placements
from inductor_ext.fx.translator import Translator
from inductor_ext.fx.views import Reshape, view_source
from inductor_ext.region.dtypes import FLOAT32, HALVES, dtype_of
from inductor_ext.region.index import ONE, ZERO, Index, Mask, Within, expand
from inductor_ext.region.notation import evaluate
from inductor_ext.region.values import Dot, Group, Inside, Load, Reduce, Swap
from inductor_ext.transforms.rewrites import is_same_along
from schedules.matmul import FEW_ROWS, PROMOTED_DEPTH

Element = tuple[Node, Index]


class Products:
    def __init__(self, translator: Translator, placements: Placements) -> None:
        self._translator, self._placements = translator, placements
        self.scalars, self.space, self.sizes = translator.scalars, translator.space, translator.sizes

    def at(self, node: Node, index: Index, mask: Mask) -> int:
        if node in self._placements.products:
            total = self._in_the_tile(node, index, mask)
        elif mask:
            raise Unsupported("its inner product is joined with other tensors")
        else:
            (a, b), (*batch, row, column) = operands_of(node), index
            columns, axis = next(
                (x for x in itertools.pairwise(CHAIN) if any(i.has(x[0]) for i in index)), CHAIN[:2]
            )
            if axis == K and self.space.extents.get(GATE) == self.sizes.shape(a)[-1]:
                axis = GATE
            if (
                self.space.extents.get(axis) != self.sizes.shape(a)[-1]
                and not self._placements.is_depth_joined
            ):
                raise Unsupported("its products do not line up")
            depth = self.space.at(axis)
            total = self.inner((a, (*batch, row, depth)), (b, (*batch, depth, column)), columns, axis)
        return self._scaled(node, total, index, mask)

    # Inner products

    def inner(self, a: Element, b: Element, columns: Symbol = KEY, depth: Symbol = K) -> int:
        """A product whose columns an outer one sums along, whichever of its operands comes first."""
        left, right = (b, a) if any(i.has(columns) for i in a[1]) else (a, b)
        outer_axes = (N, *CHAIN[: CHAIN.index(columns) + 1])
        product = self.times(self._along(left, (M, depth), outer_axes), right, depth, columns)
        if not (self._placements.is_depth_joined and depth == K):
            return product
        a, b = (
            (node, tuple(i.xreplace({K: GATE + self.space.extents[K]}) for i in at)) for node, at in (a, b)
        )
        return self.scalars.apply("add", product, self.inner(a, b, columns, GATE))

    def times(self, left: int, right: Element, depth: Symbol, columns: Symbol) -> int:
        if (dtype := dtype_of(fake(right[0]).dtype)) not in (*HALVES, FLOAT32):
            raise Unsupported(f"a product of {dtype} is not supported")
        operands = (
            self.scalars.cast(left, dtype),
            self._along(right, (depth, columns), {M, N, *CHAIN} - {depth, columns}),
        )
        dot = Dot(FLOAT32, *operands, self.space.edges([depth]), M, depth, columns, uses_tf32(dtype))
        return self.scalars.add(dot)

    def _along(self, element: Element, axes: tuple[Symbol, ...], not_along: Iterable[Symbol]) -> int:
        operand = self._operand(*element, self.space.edges(axes), axes)
        if not all(is_same_along(self.scalars, operand, other) for other in not_along):
            raise Unsupported("its products do not line up")
        return operand

    # The tile's own products

    def _in_the_tile(self, anchor: Node, index: Index, mask: Mask) -> int:
        """Another column than a point's own is found in its row or its tile, or gets a second accumulator."""
        oriented, scalars = self._placements.products[anchor].oriented, self.scalars
        *rows, column = oriented(index)
        *own_rows, own_column = oriented(self._placements.placed[anchor][0])
        if rows == own_rows and column != own_column and self._placements.whole_rows:
            return self._picked(self._dot(anchor, rows, own_column), column)
        if rows != own_rows or column.free_symbols - {N, *self.sizes.symbols}:
            raise Unsupported("a consumer reads the product in another row")
        distances = {0} if column == own_column else _distances(column, mask, self.space.extents[N])
        if distances <= {0}:
            return self._dot(anchor, rows, own_column)
        distance, count = max(distances), self.space.extents[M]
        # For a few rows the columns are renumbered, so that partners are neighbours whatever their distance.
        is_in_a_tile = distance.bit_count() == 1 or (count.is_Integer and count <= FEW_ROWS)
        if distances - {0, distance} or not is_in_a_tile or 2 * distance > WIDEST_GROUP:
            return self._dot(anchor, rows, column)
        own = self._dot(anchor, rows, own_column)
        swapped = scalars.add(Swap(scalars.dtype(own), (own,), N, distance))
        if 0 not in distances:
            return swapped
        return scalars.apply("where", self._is_column(column), own, swapped)

    def _is_column(self, column: Expr) -> int:
        return self._translator.add(Inside((Within(expand(column - N), ONE),)))

    def _picked(self, product: int, column: Expr) -> int:
        """One column of a row, as the sum of that row with every other column counted as zero."""
        if column.has(N):
            raise Unsupported("a consumer reads the product in another column")
        element = self.scalars.apply("where", self._is_column(column), product, 0.0)
        return self.scalars.add(
            Reduce(self.scalars.dtype(element), "sum", (element,), self.space.edges([N]), N)
        )

    def _dot(self, anchor: Node, rows: Sequence[Expr], column: Expr) -> int:
        product = self._placements.products[anchor]
        depth, (a, b) = product.depth, operands_of(anchor)[:: -1 if product.transposed else 1]
        k, edge = self.space.at(depth), column if column.has(N) or self.space.extents[N] != 1 else N

        def operand(node: Node, index: Index, edges: Index) -> int:
            extents = product.oriented(self._translator.shape_in_memory(node))[-2:]
            return self._operand(node, product.oriented(index), tuple(map(Within, edges, extents)), [depth])

        left = operand(a, (*rows, k), (M, depth))
        right = operand(b, (*(self._group(anchor) or rows[:-1]), k, column), (depth, edge))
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
            return self._translator.value(scale, (ZERO,) * len(counts))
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
        return self._translator.value(scale, tuple(at))

    def _group(self, anchor: Node) -> Index:
        """The index of a row's weight, if the rows come in groups."""
        if not (offsets := offsets_of(anchor)):
            return ()
        if (count := self.space.extents[GROUP]) == 1:
            return (ZERO,)
        bounds = tuple(self._translator.load(offsets, (g,), (Within(g, count),)) for g in (GROUP - 1, GROUP))
        return (self._translator.named(offsets, lambda name: Group(name, count, (), bounds, axis=GROUP)),)

    def _operand(self, node: Node, index: Index, mask: Mask, padded: Sequence[Symbol]) -> int:
        """In its own dtype. One that is only loaded gives zeros past the ends of the `padded` axes."""
        translator, base = self._translator, node
        while base in translator.inside and (source := view_source(base)):
            base = source
        if base not in translator.inside:
            return translator.load(node, index, mask)
        computed = translator.value(node, index, self.space.unproved(mask))
        element = self.scalars.cast(computed, dtype_of(fake(node).dtype))
        if isinstance(load := self.scalars.values[element], Load):
            return self.scalars.add(
                replace(load, mask=tuple(dict.fromkeys(load.mask + self.space.edges(padded))))
            )
        return element

    def _scaled(self, anchor: Node, total: int, index: Index, mask: Mask) -> int:
        """`beta * addend + alpha * product`. A term whose factor is zero is left out, NaNs and all."""
        if matmul_op(anchor).is_scaled and (bias := arguments(anchor)["bias"]):
            at = Reshape(self.sizes.shape(bias), self.sizes.shape(anchor)[-1:]).backward(
                self.space, index[-1:]
            )
            return self.scalars.apply("add", total, self._translator.value(bias, at, mask))
        if not matmul_op(anchor).bare:
            return total
        named, scalars = arguments(anchor), self.scalars
        pointwise = self._translator.pointwise(anchor, index, mask)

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


@functools.lru_cache(maxsize=4096)
def _distances(column: Expr, mask: Mask, extent: Expr) -> set[int]:
    """Each d, where the mask may hold, for which a column is n's partner in a run of 2 * d.

    Any other column counts as far away.
    """
    if not extent.is_Integer or column.free_symbols - {N}:
        return {2 * WIDEST_GROUP}
    n = np.arange(int(extent))
    used = np.ones_like(n, bool)
    for condition in mask:
        if condition.index.free_symbols == {N} and condition.extent.is_Integer:
            position = evaluate(condition.index, {N: n})
            used &= (position >= 0) & (position < int(condition.extent))
    columns = evaluate(column, {N: n}) + 0 * n
    gaps = np.abs(columns - n)
    run = np.maximum(2 * gaps, 1)
    distances = np.where((columns < len(n)) & (columns // run == n // run), gaps, 2 * WIDEST_GROUP)
    return set(np.unique(distances[used]).tolist())
