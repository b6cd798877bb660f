"""Evaluate attention at symbolic indices: torch's fused ops, and products around a softmax.

Both become the softmax as it is written in a textbook. `transforms/online.py` then makes that one pass.
"""

import math
import operator
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import cast

import torch
from sympy import Expr, Symbol
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import guard_or_false

from inductor_ext.errors import Unsupported
from inductor_ext.fx.matmuls import operands_of, uses_tf32
from inductor_ext.fx.nodes import arguments, fake, op_name
from inductor_ext.fx.placement import KEY, K, M, N, Placements
from inductor_ext.fx.products import ProductTranslator, is_cast
from inductor_ext.fx.reductions import REDUCTIONS, Reducing, is_reduction, operand_of, reduced_dims
from inductor_ext.fx.sizes import Sizes
from inductor_ext.fx.views import Broadcast
from inductor_ext.region.dtypes import FLOAT32, HALVES, INT64, DType, dtype_of
from inductor_ext.region.index import ZERO, Index, Mask, Space, expand
from inductor_ext.region.values import Apply, Cast, Dot, Load, Position


@dataclass(frozen=True)
class FusedOp:
    bias: str | None
    """The name of its argument that is added to the scores."""
    ends_together: bool = False
    """Under `is_causal` the last query sees the last key. Otherwise the first sees only the first."""


FUSED_OPS = {
    "_scaled_dot_product_flash_attention": FusedOp(None, ends_together=True),
    "_scaled_dot_product_flash_attention_for_cpu": FusedOp("attn_mask"),
    "_scaled_dot_product_efficient_attention": FusedOp("attn_bias"),
    "_scaled_dot_product_cudnn_attention": FusedOp("attn_bias"),
}
"""What `scaled_dot_product_attention` is lowered to, when it is not written out."""


@dataclass(frozen=True)
class Attention:
    """Where one lies in a graph."""

    first: Node
    """The product of queries and keys, or else the fused op."""
    result: Node
    """The product with the values, or else the fused op's first output."""
    values_side: int = 1
    """Which operand of that product the values are."""

    @property
    def is_fused(self) -> bool:
        return op_name(self.first) in FUSED_OPS

    @property
    def operands(self) -> list[Node]:
        """Queries and keys in either order, and then the values."""
        if self.is_fused:
            return cast(list[Node], list(self.first.args[:3]))
        return [*operands_of(self.first), operands_of(self.result)[self.values_side]]

    def require_sizes_agree(self) -> None:
        """Tracing does not check this of a fused op."""
        _, keys, values = map(fake, self.operands)
        if self.is_fused and guard_or_false(keys.shape[-2] != values.shape[-2]):
            raise Unsupported("its keys and values differ in number")

    def oriented(self, index: Index) -> Index:
        """From (..., query, column) to the order of the second product's own dimensions, and back."""
        return index if self.values_side else (*index[:-2], index[-1], index[-2])


@dataclass(frozen=True)
class _Operand:
    load: int
    factors: list[tuple[str, int]]
    """The ops that scale it by a number, which are done to the product instead."""


class AttentionTranslator(ProductTranslator):
    def __init__(
        self,
        space: Space,
        sizes: Sizes,
        epilogue: Placements,
        attention: Attention,
        absorbed: Collection[Node],
        rounds_every_op: bool,
        rounded_to: set[DType],
    ) -> None:
        """`rounded_to` are the dtypes that the result is stored in, if nothing magnifies its error before."""
        super().__init__(space, sizes, epilogue, {}, absorbed, rounds_every_op, {})
        self._attention, self._rounded_to = attention, rounded_to
        self.stored = [attention.result] if is_cast(attention.result) else []
        self._key, self._depth_index = (ZERO if space.extents[axis] == 1 else axis for axis in (KEY, K))

    def _evaluate(self, node: Node, index: Index, mask: Mask) -> int:
        attention = self._attention
        reduction = node.all_input_nodes[0] if node.target is operator.getitem else node
        if node is attention.result and attention.is_fused:
            value = self._fused(index)
        elif node is attention.result:
            value = self._scaled(node, self._mixed(attention.oriented(index)), index, mask)
        elif node is attention.first and not mask:
            (a, b, _), (*batch, row, column), depth = attention.operands, index, self._depth_index
            scores = self._scores((a, (*batch, row, depth)), (b, (*batch, depth, column)))
            value = self._scaled(node, scores, index, mask)
        elif node is attention.first:
            raise Unsupported("its scores are joined with others")
        elif reduction in self._inside and is_reduction(reduction):
            value = self._along_keys(reduction, index)[
                cast(int, node.args[1]) if node is not reduction else 0
            ]
        else:
            return super()._evaluate(node, index, mask)
        return self.finished(node, value)

    def _mixed(self, index: Index) -> int:
        (*batch, query, column), attention = index, self._attention
        source = operands_of(attention.result)[1 - attention.values_side]
        weights = self.value(source, attention.oriented((*batch, query, self._key)))
        return self._with_values(weights, attention.oriented((*batch, self._key, column)))

    def _along_keys(self, node: Node, index: Index) -> tuple[int, ...]:
        operand, dims, keys = operand_of(node), reduced_dims(node), self.space.extents[KEY]
        shape = self.sizes.shape(operand)
        if [shape[dim] for dim in dims] != [keys] or any(i.has(KEY, N) for i in index):
            raise Unsupported("its scores are reduced along something else than the keys")
        [dim] = dims
        at = (*index[:dim], self._key, *index[dim + (len(index) == len(shape)) :])
        element, mask = self.value(operand, at), self.space.edges([KEY])
        return REDUCTIONS[op_name(node)](Reducing(self.scalars, node, element, KEY, keys, mask, KEY))

    def _fused(self, index: Index) -> int:
        (batch, head, query, column), node, scalars = index, self._attention.first, self.scalars
        (q, k, v), named, row = self._attention.operands, arguments(node), FUSED_OPS[op_name(node)]

        def shared(operand: Node, *within_head: Expr) -> Index:
            """Neighbouring query heads may share one of keys or values."""
            group = self.sizes(fake(q).shape[1] // fake(operand).shape[1])
            at = batch, self.space.divmod(head, group)[0], *within_head
            return Broadcast(*[self.sizes.shape(operand)] * 2).backward(self.space, at)

        depth, key = self._depth_index, self._key
        scores = self._scores((q, (batch, head, query, depth)), (k, shared(k, key, depth)))
        scores = scalars.apply("mul", scores, self._scale(named["scale"]))
        if row.bias and (bias := named[row.bias]):
            if fake(bias).dtype == torch.bool:
                raise Unsupported("its bias is boolean")
            at = Broadcast(*[self.sizes.shape(bias)] * 2).backward(self.space, (batch, head, query, key))
            scores = scalars.apply("add", scores, scalars.cast(self.value(bias, at), FLOAT32))
        if named["is_causal"]:
            lead = self.space.extents[KEY] - self.sizes.shape(q)[2] if row.ends_together else ZERO
            seen = scalars.apply("ge", self.add(Position(INT64, expand(query + lead - KEY))), 0.0)
            scores = scalars.apply("where", seen, scores, -math.inf)

        reducing = Reducing(scalars, node, scores, KEY, self.space.extents[KEY], self.space.edges([KEY]), KEY)
        peak, total = reducing.exponentials()
        weights = scalars.apply("div", scalars.apply("exp", scalars.apply("sub", scores, peak)), total)
        weights = scalars.apply("where", scalars.apply("eq", peak, -math.inf), 0.0, weights)
        return self._with_values(weights, shared(v, key, column))

    def _scale(self, given: object) -> int:
        width = self.space.extents[K]
        if isinstance(given, Node):
            raise Unsupported("its scale is known only at run time")
        if given is None and not width.is_Integer:
            return self.scalars.apply("rsqrt", self.scalars.cast(self.add(Position(INT64, width)), FLOAT32))
        return self.scalars.constant(int(width) ** -0.5 if given is None else cast(float, given), FLOAT32)

    def _scores(self, *sides: tuple[Node, Index]) -> int:
        """The product of queries and keys, whichever of them comes first."""
        if any(i.has(KEY) for i in sides[0][1]):
            sides = sides[::-1]
        queries, keys = self._loaded(*sides[0], (M, K)), self._loaded(*sides[1], (K, KEY))
        narrow, other = (self.scalars.dtype(each.load) for each in (queries, keys))
        dtype = narrow if narrow == other and narrow in HALVES else dtype_of(fake(sides[0][0]).dtype)
        return self._product(queries.load, keys, dtype, K, KEY, queries.factors)

    def _with_values(self, weights: int, index: Index) -> int:
        """Values that were widened from 16 bits stay so, if the result is rounded to their dtype anyway."""
        node = self._attention.operands[2]
        values = self._loaded(node, index, (KEY, N))
        narrow = self.scalars.dtype(values.load)
        dtype = narrow if narrow in HALVES and self._rounded_to == {narrow} else dtype_of(fake(node).dtype)
        return self._product(weights, values, dtype, KEY, N, [])

    def _product(
        self,
        left: int,
        right: _Operand,
        dtype: DType,
        axis: Symbol,
        columns: Symbol,
        factors: list[tuple[str, int]],
    ) -> int:
        scalars, mask = self.scalars, self.space.edges([axis])
        if not dtype.is_float or dtype.bits > FLOAT32.bits:
            raise Unsupported(f"a product of {dtype} is not supported")
        operands = scalars.cast(left, dtype), scalars.cast(right.load, dtype)
        product = scalars.add(Dot(FLOAT32, *operands, mask, M, axis, columns, uses_tf32(dtype)))
        for op, factor in (*factors, *right.factors):
            product = scalars.apply(op, product, factor)
        return product

    def _loaded(self, node: Node, index: Index, axes: tuple[Symbol, Symbol]) -> _Operand:
        """An operand as it lies in memory, with zeros past the edges of its tile."""
        values, factors = self.scalars.values, []
        value = values[self.value(node, index)]
        while not isinstance(value, Load):
            if isinstance(value, Apply) and value.op in ("mul", "div"):
                factors.append((value.op, value.args[1]))
            elif not isinstance(value, Cast):
                raise Unsupported("an operand is computed from the scores")
            value = values[value.args[0]]
        if value.address.has(*{M, N, K, KEY}.difference(axes)):
            raise Unsupported("its products do not line up")
        mask = tuple(dict.fromkeys((*value.mask, *self.space.edges(axes))))
        return _Operand(self.scalars.add(replace(value, mask=mask)), factors)
