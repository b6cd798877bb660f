"""Let attention read a latent as it is, where keys and values would be expanded from it by a product.

    softmax(q @ (c @ Wk).mT) @ (c @ Wv)  ->  (softmax((q @ Wk.mT) @ c.mT) @ c) @ Wv

All the heads then share their keys, so a few queries cost far less. A part of the keys that every head has,
such as a rotary one, stays joined to the latent. The queries are rounded in place of the keys,
so `emulate_precision_casts` forbids it, and so does float16, in which they could overflow.
"""

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import torch
from torch.fx import Node

from inductor_ext.errors import Unsupported
from inductor_ext.fx.attention import is_fused_attention, result_of
from inductor_ext.fx.matmuls import operands_of
from inductor_ext.fx.nodes import arguments, fake, is_tensor, op_name
from inductor_ext.fx.placement import BATCH, KEY, K, M
from inductor_ext.fx.sizes import Sizes
from inductor_ext.fx.views import view_of, view_source, written_slice
from inductor_ext.plan.growth.chains import Chain, chains_into
from inductor_ext.plan.growth.sources import is_exact_or_scaled, only_moves
from inductor_ext.plan.proposal import Change, Hope, NewCall, Result
from inductor_ext.plan.workspace import Workspace
from inductor_ext.region.candidate import hint
from inductor_ext.region.index import Index, Space, expand, symbol

aten, prims = torch.ops.aten, torch.ops.prims
HEAD = symbol("head")
_LEAST_GAIN = 2
"""In operations. The library's expansion runs nearer to the peak than attention does."""


def reassociate(workspace: Workspace) -> None:
    """If the attention then stays with the library, planning starts again without."""
    if workspace.fusion.rounds_every_op or workspace.options.batch_invariant:
        return
    for node in filter(workspace.is_open, list(workspace.graph.nodes)):
        with contextlib.suppress(Unsupported):
            if is_fused_attention(node) and not workspace.is_doubted(node):
                _Attention(Chain(node, result_of(node)), workspace).rewrite()
        for chain in chains_into(node, workspace.fusion):
            is_batched = chain.maxima and not chain.side and {*map(op_name, chain.products)} == {"bmm"}
            with contextlib.suppress(Unsupported):
                if is_batched and not (node._erased or workspace.is_doubted(node)):
                    _Attention(chain, workspace).rewrite()


class _Step(NamedTuple):
    """An element of a node, of which an operand's element is a multiple."""

    node: Node
    at: Index
    scale: float


@dataclass(frozen=True)
class _Expansion:
    """`(latent @ weight).view(batch, keys, heads, -1)[..., first : first + width]`"""

    product: Node
    first: int
    width: int


class _Attention:
    def __init__(self, chain: Chain, workspace: Workspace) -> None:
        """Raises `Unsupported` unless the keys and the values are expansions of one latent."""
        self._chain, self._workspace, self._sizes, self._change = chain, workspace, Sizes(), Change()
        self._call: Callable[..., NewCall] = functools.partial(self._change.call, chain.inner)
        q, k, v = chain.operands
        shapes = (fake(x).shape for x in self._way(q) if is_tensor(x) and fake(x).ndim == 4)
        shape: tuple[Any, ...] = next(shapes, (0, 0, 0, 0))
        self._batch, self._heads, self._rows, _ = shape
        self._keys = fake(v).shape[-2]
        if not (isinstance(self._heads, int) and isinstance(self._rows, int) and self._heads > 1):
            raise Unsupported("it has no static number of heads and of queries")
        if not chain.is_fused and self._sizes.shape(chain.inner)[:2] != self._sizes.shape(chain.outer)[:2]:
            raise Unsupported("its two products have different rows")
        self._queries, keys = self._by_heads(q, M, False), self._by_heads(k, KEY, not chain.is_fused)
        self._values, self._scale = self._by_heads(v, KEY, False), self._queries.scale * keys.scale
        expanded, *self._shared = self._pieces(keys.node)
        self._of_keys, self._of_values = self._expansion(expanded), self._expansion(self._values.node)
        latents = {self._base(operands_of(x.product)[0]) for x in (self._of_keys, self._of_values)}
        if len(latents) > 1 or not all(map(self._is_shared_by_heads, self._shared)):
            raise Unsupported("its keys and values do not come from one latent")

    # Reading the operands

    def _way(self, node: Node) -> Iterator[Node]:
        fusion = self._workspace.fusion
        yield node
        while fusion.joins(self._chain.outer, node) and (
            only_moves(node) or is_exact_or_scaled(node, fusion)
        ):
            yield (node := cast(Node, node.args[0]))

    def _steps(self, node: Node, space: Space, index: Index) -> Iterator[_Step]:
        scale = 1.0
        for each in self._way(node):
            yield _Step(each, index, scale)
            if view_source(each):
                index = view_of(each, self._sizes).backward(space, index)
            elif op_name(each) in ("mul", "div") and isinstance(factor := each.args[1], int | float):
                scale = scale * factor if op_name(each) == "mul" else scale / factor

    def _space(self, along: Any, width: Any) -> Space:
        count = self._rows if along == M else self._keys
        return Space(
            dict(
                zip(
                    (BATCH, HEAD, along, K),
                    self._sizes.each((self._batch, self._heads, count, width)),
                    strict=True,
                )
            )
        )

    def _by_heads(self, operand: Node, along: Any, is_transposed: bool) -> _Step:
        """The bfloat16 tensor of [batch, head, query or key, width] that an operand is a multiple of."""
        space = self._space(along, fake(operand).shape[-1 - is_transposed])
        batch, head, *matrix = space.index
        leading = (batch, head) if self._chain.is_fused else (expand(batch * self._heads + head),)
        index = (*leading, *matrix[:: -1 if is_transposed else 1])
        for step in self._steps(operand, space, index):
            is_narrow = is_tensor(step.node) and fake(step.node).dtype == torch.bfloat16
            if is_narrow and (step.at, self._sizes.shape(step.node)) == (
                space.index,
                (*space.extents.values(),),
            ):
                return step
        raise Unsupported("an operand is no bfloat16 tensor with a dimension for the heads")

    def _pieces(self, keys: Node) -> list[Node]:
        """What is joined along the width, by `cat` or by assignment to two slices."""
        if op_name(keys) == "cat" and arguments(keys)["dim"] in (-1, 3) and len(keys.args[0]) == 2:  # type: ignore[arg-type]
            return list(arguments(keys)["tensors"])
        if op_name(keys) != "slice_scatter" or op_name(earlier := keys.all_input_nodes[0]) != "slice_scatter":
            return [keys]
        writes = sorted((earlier, keys), key=lambda x: self._sizes.hint(written_slice(x, self._sizes).start))
        first, second = (written_slice(x, self._sizes) for x in writes)
        ends = first.start, first.length, second.start + second.length
        is_covered = ends == (0, second.start, self._sizes.shape(keys)[3])
        if not (is_covered and {(x.dim, x.step) for x in (first, second)} == {(3, 1)}):
            return [keys]
        pieces = [arguments(x)["src"] for x in writes]
        return [arguments(x)["src"] if op_name(x) == "copy" else x for x in pieces]

    def _last_step(self, piece: Node) -> tuple[_Step, Space]:
        space, dtype = self._space(KEY, fake(piece).shape[-1]), fake(self._values.node).dtype
        if self._sizes.shape(piece) != (*space.extents.values(),) or fake(piece).dtype != dtype:
            raise Unsupported("a part of its keys is broadcast or cast as it is joined")
        *_, last = self._steps(piece, space, space.index)
        return last, space

    def _is_shared_by_heads(self, piece: Node) -> bool:
        return not any(i.has(HEAD) for i in self._last_step(piece)[0].at)

    def _expansion(self, piece: Node) -> _Expansion:
        (product, index, scale), space = self._last_step(piece)
        is_bare = op_name(product) == "mm" and len(product.args) == 2 and scale == 1
        if not (is_bare and self._workspace.fusion.together(self._chain.outer, product)):
            raise Unsupported("it is not expanded from a latent")
        (batch, head, key, depth), (batches, heads, keys, width) = space.index, space.extents.values()
        rows, columns = self._sizes.shape(product)
        stride = columns / heads
        first = expand(index[1] - head * stride - depth)
        is_by_keys = expand(index[0] - batch * keys - key) == expand(rows - batches * keys) == 0
        if not (
            is_by_keys and all(x.is_Integer for x in (stride, first, width)) and 0 <= first <= stride - width
        ):
            raise Unsupported("its expansion is not laid out by keys and then by heads, with static widths")
        return _Expansion(product, int(first), int(width))

    def _base(self, latent: Node) -> Node:
        while (
            op_name(latent) in ("reshape", "view")
            and fake(latent.all_input_nodes[0]).shape[-1] == fake(latent).shape[-1]
        ):
            latent = latent.all_input_nodes[0]
        return latent

    # Writing the new form

    def rewrite(self) -> None:
        call, chain, (keys, values) = self._call, self._chain, (self._of_keys, self._of_values)
        latent = operands_of(keys.product)[0]
        rank, count, both = hint(fake(latent).shape[1]), hint(self._keys), keys.width + values.width
        if _LEAST_GAIN * self._rows * rank * (both + 2 * count) > count * both * (rank + self._rows):
            raise Unsupported("it has too many queries to gain")
        own = call(aten.slice.Tensor, self._queries.node, 3, 0, keys.width)
        queries = self._times(own, call(aten.permute.default, self._weight(keys), [0, 2, 1]))
        joined = shared = call(aten.reshape.default, latent, [self._batch, 1, self._keys, -1])
        for piece in self._shared:
            queries = call(
                aten.cat.default, [queries, call(aten.slice.Tensor, self._queries.node, 3, keys.width)], 3
            )
            joined = call(aten.cat.default, [shared, call(aten.slice.Tensor, piece, 1, 0, 1)], 3)
        attend = self._fused if chain.is_fused else self._written_out
        anchor, mixed = attend(queries, joined, shared)
        result = self._expanded(mixed, fake(latent).dtype)
        if (dtype := fake(chain.outer).dtype) != fake(latent).dtype:
            result = call(prims.convert_element_type.default, result, dtype)
        if self._values.scale != 1:
            result = call(aten.mul.Tensor, result, self._values.scale)
        self._change.replaced[chain.outer] = call(aten.reshape.default, result, list(fake(chain.outer).shape))
        self._workspace.hopes.add(Hope(self._workspace.apply(self._change)[anchor], runs_before=True))

    def _expanded(self, mixed: NewCall, dtype: torch.dtype) -> NewCall:
        """What its rounding loses is multiplied too, or the result would have one rounding too many."""
        convert, weight = (
            functools.partial(self._call, prims.convert_element_type.default),
            self._weight(self._of_values),
        )
        high = convert(whole := convert(mixed, torch.float32), dtype)
        low = convert(self._call(aten.sub.Tensor, whole, convert(high, torch.float32)), dtype)
        return self._call(aten.add.Tensor, self._times(high, weight), self._times(low, weight))

    def _weight(self, expansion: _Expansion) -> NewCall:
        """As [head, latent, width]."""
        weight, call = operands_of(expansion.product)[1], self._call
        by_heads = call(aten.reshape.default, weight, [fake(weight).shape[0], self._heads, -1])
        columns = call(aten.slice.Tensor, by_heads, 2, expansion.first, expansion.first + expansion.width)
        return call(aten.permute.default, columns, [1, 0, 2])

    def _times(self, x: Result, weights: Result) -> NewCall:
        """A tensor of [batch, head, query, width], times a matrix for each head."""
        call, heads, rows = self._call, self._heads, self._rows
        by_heads = call(
            aten.reshape.default, call(aten.permute.default, x, [1, 0, 2, 3]), [heads, self._batch * rows, -1]
        )
        product = call(
            aten.reshape.default, call(aten.bmm.default, by_heads, weights), [heads, self._batch, rows, -1]
        )
        return call(aten.permute.default, product, [1, 0, 2, 3])

    def _fused(self, *operands: NewCall) -> tuple[NewCall, NewCall]:
        node = self._chain.inner
        named = arguments(node)
        if isinstance(named["scale"], Node):
            raise Unsupported("its scale is known only at run time")
        scale = self._scale * (
            int(fake(named["query"]).shape[-1]) ** -0.5 if named["scale"] is None else named["scale"]
        )
        attention = self._call(node.target, *operands, *node.args[3:], **{**node.kwargs, "scale": scale})
        return attention, self._call(operator.getitem, attention, 0)

    def _written_out(self, queries: NewCall, keys: NewCall, values: NewCall) -> tuple[NewCall, NewCall]:
        inner, outer, batch, heads = self._chain.inner, self._chain.outer, self._batch, self._heads

        def flat(x: NewCall, count: Any) -> NewCall:
            x = self._call(aten.expand.default, x, [batch, heads, count, -1])
            return self._call(aten.reshape.default, x, [batch * heads, count, -1])

        turned = self._call(aten.permute.default, flat(keys, self._keys), [0, 2, 1])
        scores = self._call(aten.bmm.dtype, flat(queries, self._rows), turned, torch.float32)
        scaled = self._call(aten.mul.Tensor, scores, self._scale)
        self._change.replaced[inner] = self._call(
            prims.convert_element_type.default, scaled, fake(inner).dtype
        )
        call, dtype = functools.partial(self._change.call, outer), fake(self._values.node).dtype
        weights = call(prims.convert_element_type.default, operands_of(outer)[0], dtype)
        mixed = call(aten.bmm.dtype, weights, flat(values, self._keys), torch.float32)
        return mixed, self._call(aten.reshape.default, mixed, [batch, heads, self._rows, -1])
