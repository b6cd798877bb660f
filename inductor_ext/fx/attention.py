"""Decompose torch's fused attention ops into two products around the softmax, as a textbook writes it.

From there on they are like attention that a user wrote out. `transforms/online.py` makes both one pass.
"""

import math
from dataclasses import dataclass
from typing import cast

import torch
from sympy import Expr
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import guard_or_false

from inductor_ext.errors import Unsupported
from inductor_ext.fx.nodes import arguments, fake, op_name, require_known_arguments
from inductor_ext.fx.placement import KEY, K, N
from inductor_ext.fx.products import Products
from inductor_ext.fx.reductions import Reducing
from inductor_ext.fx.translator import Translator
from inductor_ext.fx.views import Broadcast
from inductor_ext.region.dtypes import FLOAT32, INT64
from inductor_ext.region.index import ZERO, Index, expand
from inductor_ext.region.values import Position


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
HAS_DROPOUT = "it has dropout"
_KNOWN_ARGUMENTS = {
    *("query", "key", "value", "attn_mask", "attn_bias", "is_causal", "scale", "dropout_p"),
    *("compute_log_sumexp", "return_debug_mask"),
}


def is_fused_attention(node: Node) -> bool:
    """Under any overload, whether or not regions can take it."""
    return op_name(node).partition(".")[0] in FUSED_OPS


def result_of(node: Node) -> Node:
    """A fused op's first output. Raises `Unsupported` unless `attention_at` computes all that it does."""
    if op_name(node) not in FUSED_OPS:
        raise Unsupported(f"{node.target} is not supported")
    named, used = arguments(node), [user for user in node.users if user.users]
    if named["dropout_p"] != 0:
        raise Unsupported(HAS_DROPOUT)
    if [user.args[1] for user in used] != [0]:
        raise Unsupported("it needs a gradient, or more than its result is used")
    require_known_arguments(node, _KNOWN_ARGUMENTS)
    # Tracing does not check this.
    if guard_or_false(fake(named["key"]).shape[-2] != fake(named["value"]).shape[-2]):
        raise Unsupported("its keys and values differ in number")
    return used[0]


def attention_at(translator: Translator, products: Products, node: Node, index: Index) -> int:
    """One element of a fused op's result."""
    scalars, space, sizes = translator.scalars, translator.space, translator.sizes
    (batch, head, query, column), named, row = index, arguments(node), FUSED_OPS[op_name(node)]
    (q, k, v), key, depth = cast(list[Node], node.args[:3]), space.at(KEY), space.at(K)

    def broadcast(operand: Node, *at: Expr) -> Index:
        return Broadcast(*[sizes.shape(operand)] * 2).backward(space, at)

    def shared(operand: Node, *within_head: Expr) -> Index:
        """Neighbouring query heads may share one of keys or values."""
        group = sizes(fake(q).shape[1] // fake(operand).shape[1])
        return broadcast(operand, batch, space.divmod(head, group)[0], *within_head)

    scores = products.inner((q, (batch, head, query, depth)), (k, shared(k, key, depth)))
    scores = scalars.apply("mul", scores, _scale(translator, named["scale"], sizes.shape(q)[-1]))
    if row.bias and (bias := named[row.bias]):
        if fake(bias).dtype == torch.bool:
            raise Unsupported("its bias is boolean")
        added = translator.value(bias, broadcast(bias, batch, head, query, key))
        scores = scalars.apply("add", scores, scalars.cast(added, FLOAT32))
    if named["is_causal"]:
        lead = space.extents[KEY] - sizes.shape(q)[2] if row.ends_together else ZERO
        seen = scalars.apply("ge", translator.add(Position(INT64, expand(query + lead - KEY))), 0.0)
        scores = scalars.apply("where", seen, scores, -math.inf)

    reducing = Reducing(scalars, node, scores, KEY, space.extents[KEY], space.edges([KEY]), KEY)
    peak, total = reducing.exponentials()
    weights = scalars.apply("div", scalars.apply("exp", scalars.apply("sub", scores, peak)), total)
    weights = scalars.apply("where", scalars.apply("eq", peak, -math.inf), 0.0, weights)
    return products.times(weights, (v, shared(v, key, column)), KEY, N)


def _scale(translator: Translator, given: object, width: Expr) -> int:
    scalars = translator.scalars
    if isinstance(given, Node):
        raise Unsupported("its scale is known only at run time")
    if given is None and not width.is_Integer:
        return scalars.apply("rsqrt", scalars.count(width, FLOAT32))
    return scalars.constant(int(width) ** -0.5 if given is None else cast(float, given), FLOAT32)
