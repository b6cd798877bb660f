"""Keep a sink apart from the scores that it is joined to, as one more term of their softmax.

    softmax(cat([z, sink]))[..., :-1]
      ->  m = maximum(amax(z), sink);  exp(z - m) / (sum(exp(z - m)) + exp(sink - m))

Each op on the joined tensor becomes one on each piece, in both passes. Nothing changes unless all can.
"""

import contextlib
import functools
import itertools
import operator
from collections.abc import Callable
from typing import Any, cast

import torch
from torch.fx import Graph, Node, map_arg

from inductor_ext.errors import Unsupported
from inductor_ext.fx.matmuls import is_matmul
from inductor_ext.fx.nodes import (
    SIZE_QUERIES,
    arguments,
    element_count,
    fake,
    is_tensor,
    op_name,
    tensor_inputs,
)
from inductor_ext.fx.pointwise import FILLS, is_pointwise
from inductor_ext.fx.reductions import is_reduction, operand_of, reduced_dims
from inductor_ext.fx.sizes import Sizes
from inductor_ext.fx.views import Slice, view_of, written_slice
from inductor_ext.plan.graph.surgery import Surgeon
from inductor_ext.plan.growth.fusion import MOST_NODES
from inductor_ext.region.index import ZERO
from inductor_ext.region.reach import reachable

aten = torch.ops.aten
_MERGES = {
    **dict.fromkeys(("amax", "max"), (aten.amax.default, aten.maximum.default)),
    "sum": (aten.sum.dim_IntList, aten.add.Tensor),
}
"""For each reduction: that of one piece, and what combines two."""


def separate_sinks(graph: Graph) -> None:
    for node in graph.find_nodes(op="call_function", target=aten.cat.default):
        if _joins_a_sink(node):
            with contextlib.suppress(Unsupported):
                _Pieces(node).separate()


def _joins_a_sink(cat: Node) -> bool:
    pieces, dim = arguments(cat)["tensors"], arguments(cat)["dim"]
    is_alike = all((fake(x).ndim, fake(x).dtype) == (fake(cat).ndim, fake(cat).dtype) for x in pieces)
    if len(pieces) != 2 or dim not in (-1, fake(cat).ndim - 1) or not is_alike:
        return False
    sink, scores = sorted(pieces, key=element_count)
    behind = reachable(
        [scores], lambda x: (y for y in tensor_inputs(x) if element_count(y) == element_count(x))
    )
    return Sizes().shape(sink)[-1] == 1 and any(map(is_matmul, itertools.islice(behind, MOST_NODES)))


class _Pieces:
    def __init__(self, cat: Node) -> None:
        self._sizes, self._pieces = Sizes(), {cat: list(arguments(cat)["tensors"])}
        self._shape = self._sizes.shape(cat)
        first, second = (self._sizes.shape(x)[-1] for x in self._pieces[cat])
        self._slices = [Slice(len(self._shape) - 1, *each) for each in ((ZERO, first), (first, second))]
        self._widths = [fake(x).shape[-1] for x in self._pieces[cat]]
        self._joined = set(
            itertools.islice(reachable([cat], lambda x: filter(self._is_joined, x.users)), MOST_NODES)
        )
        users = {user for node in self._joined for user in node.users}
        self._readers = sorted(user for user in users - self._joined if op_name(user) not in SIZE_QUERIES)
        self._surgeon = Surgeon(cat.graph, self._is_pure)
        self._like = self._pieces[cat]

    def _is_pure(self, node: Node) -> bool:
        is_old = node in self._joined or node in self._readers or node.target is operator.getitem
        return is_old or is_pointwise(node) or op_name(node) in ("slice", "slice_scatter")

    def _is_joined(self, node: Node) -> bool:
        """Whether it has the joined shape, and each element needs only those at its own place."""
        if not (is_tensor(node) and self._sizes.shape(node) == self._shape):
            return False
        return op_name(node) in ("alias", "detach") or is_pointwise(node)

    def separate(self) -> None:
        for reader in self._readers:
            self._check(reader)
        for node in [x for x in sorted(self._joined) if _changes_nothing(x)]:
            self._surgeon.replace([node], [operand_of(node)])
        for reader in (x for x in self._readers if not x._erased):
            pieces = self._of(operand_of(reader))
            if is_reduction(reader):
                (reduce, combine), call = _MERGES[op_name(reader)], self._beside(reader)
                sink, scores = sorted(pieces, key=element_count)
                result = call(combine, call(reduce, scores, [-1], True), sink)
                result = result if arguments(reader)["keepdim"] else call(aten.squeeze.dim, result, -1)
                old = [x for x in reader.users if x.users] if op_name(reader) == "max" else [reader]
                self._surgeon.replace(old, [result] * len(old))
            else:
                self._surgeon.replace(
                    [reader], [pieces[self._slices.index(cast(Slice, view_of(reader, self._sizes)))]]
                )
        self._surgeon.erase_unused([*self._joined, *(x for pieces in self._pieces.values() for x in pieces)])

    def _check(self, reader: Node) -> None:
        if op_name(reader) in _MERGES and is_reduction(reader):
            named = arguments(reader)
            is_plain = (
                "keepdim" in named
                and not named.get("dtype")
                and reduced_dims(reader) == [len(self._shape) - 1]
            )
            used = [x.args[1] for x in reader.users if x.users] if op_name(reader) == "max" else [0]
            if is_plain and used == [0]:
                return
        elif op_name(reader) == "slice" and view_of(reader, self._sizes) in self._slices:
            return
        raise Unsupported(f"{reader.target} needs the joined tensor")

    def _beside(self, node: Node) -> Callable[..., Node]:
        return functools.partial(self._surgeon.call, node, like=node)

    def _of(self, node: Node) -> list[Any]:
        """Its two pieces. What is the same along the last dimension serves as both."""
        if not is_tensor(node) or self._sizes.shape(node)[-1:] != self._shape[-1:]:
            return [node, node]
        if node not in self._pieces:
            self._pieces[node] = self._computed(node)
        return self._pieces[node]

    def _computed(self, node: Node) -> list[Node]:
        call = self._beside(node)
        if op_name(node) in ("alias", "detach"):
            return self._of(operand_of(node))
        if self._is_joined(node) and op_name(node) not in FILLS:
            on_side = (functools.partial(self._side_of, side=side) for side in range(2))
            sides: list[Any] = [map_arg((node.args, node.kwargs), each) for each in on_side]
            return [call(node.target, *args, **kwargs) for args, kwargs in sides]
        # The gradient of the slice is written into zeros.
        written = written_slice(node, self._sizes) if op_name(node) == "slice_scatter" else None
        base = operand_of(node) if written in self._slices else node
        middle = self._surgeon.size(self._widths[0], node, self._like)
        parts = zip(self._slices, ((0, middle), (middle, None)), strict=True)
        return [
            arguments(node)["src"] if x == written else call(aten.slice.Tensor, base, -1, *ends)
            for x, ends in parts
        ]

    def _side_of(self, node: Node, side: int) -> Node:
        return self._of(node)[side]


def _changes_nothing(node: Node) -> bool:
    """y - amax(y), where y is x - max(x), and only its exponential is read, as in a softmax after a shift."""

    def less_its_maximum(difference: Node) -> Node | None:
        if op_name(difference) != "sub" or difference.kwargs or not all(map(is_tensor, difference.args)):
            return None
        x, peak = difference.all_input_nodes[0], difference.all_input_nodes[-1]
        peak = peak.all_input_nodes[0] if peak.target is operator.getitem else peak
        is_own = op_name(peak) in ("amax", "max") and is_reduction(peak) and operand_of(peak) is x
        return x if is_own and arguments(peak).get("keepdim") else None

    if not (shifted := less_its_maximum(node)) or any(op_name(user) != "exp" for user in node.users):
        return False
    is_widened = op_name(shifted) == "convert_element_type" and fake(shifted).dtype == torch.float32
    return bool(less_its_maximum(operand_of(shifted) if is_widened else shifted))
