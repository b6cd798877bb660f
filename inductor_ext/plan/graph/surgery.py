"""Change an FX graph: put a launch in, and take what it replaces out."""

import contextlib
import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from sympy import Expr
from torch._dispatch.python import enable_python_dispatcher
from torch._guards import detect_fake_mode
from torch.fx import Graph, Node, map_arg

from inductor_ext.errors import Unsupported
from inductor_ext.fx.nodes import fake, op_name
from inductor_ext.region import op
from inductor_ext.region.candidate import Candidate
from inductor_ext.region.reach import reachable

_SIZE_OPERATORS: dict[str, Callable[[Any, Any], Any]] = {
    "Add": operator.add,
    "Mul": operator.mul,
    "Pow": operator.pow,
    "FloorDiv": operator.floordiv,
    "CleanDiv": operator.floordiv,
    "Mod": operator.mod,
    "PythonMod": operator.mod,
    "Max": torch.sym_max,
    "Min": torch.sym_min,
}
_INHERITED = (
    "stack_trace",
    "custom",
    "nn_module_stack",
    "fwd_nn_module_stack",
    "source_fn_stack",
    "seq_nr",
    "original_aten",
    "partitioner_tag",
)


def _is_ours(node: Node) -> bool:
    return (node.all_input_nodes[0] if node.target is operator.getitem else node).target is op.LAUNCH


def dependants(nodes: Iterable[Node], before: Node) -> set[Node]:
    """All that reads these nodes, directly or not, up to some point of the graph."""

    def readers(node: Node) -> list[Node]:
        return [user for user in node.users if user < before]

    return set(reachable((user for node in nodes for user in readers(node)), readers))


class Surgeon:
    def __init__(self, graph: Graph, is_pure: Callable[[Node], bool]) -> None:
        """`is_pure` tells which of the graph's own nodes may be dropped once nothing reads them."""
        self.graph, self._is_pure = graph, is_pure
        self._size_nodes: dict[Expr, Node] = {}
        for node in graph.nodes:
            if isinstance(fake(node), torch.SymInt):
                self._size_nodes.setdefault(fake(node).node.expr, node)

    def call(
        self, after: Node, target: Callable[..., Any], *args: Any, like: Node | None = None, **kwargs: Any
    ) -> Node:
        """A new node, placed after `after` and after its own arguments."""
        sources: list[Node] = [after]
        map_arg((args, kwargs), sources.append)
        values, named = map_arg((args, kwargs), fake)
        last = max(sources)
        while last.next.op == "placeholder":
            last = last.next
        with self.graph.inserting_after(last):
            node = self.graph.call_function(target, args, kwargs)
        with detect_fake_mode(values) or contextlib.nullcontext(), enable_python_dispatcher():
            node.meta["val"] = target(*values, **named)
        node.meta.update({key: like.meta[key] for key in _INHERITED if like and key in like.meta})
        return node

    def size(self, size: int | torch.SymInt, anchor: Node, tensors: Sequence[Node]) -> int | Node:
        """A node for a symbolic size, read off one of `tensors` if need be."""
        return size if isinstance(size, int) else self._size(size.node.expr, anchor, tensors)

    def _size(self, expr: Expr, anchor: Node, tensors: Sequence[Node]) -> int | Node:
        if expr.is_Integer:
            return int(expr)
        latest = max([anchor, *tensors])
        if (known := self._size_nodes.get(expr)) and not known._erased and known < latest:
            return known
        with contextlib.suppress(Unsupported):
            return self._calculated(expr, anchor, tensors)
        for tensor in (*self.graph.find_nodes(op="placeholder"), *tensors):
            if isinstance(value := fake(tensor), torch.Tensor):
                aten = torch.ops.aten
                for query, sizes in ((aten.sym_size.int, value.shape), (aten.sym_stride.int, value.stride())):
                    for dim, size in enumerate(sizes):
                        if isinstance(size, torch.SymInt) and size.node.expr == expr:
                            return self.call(tensor, query, tensor, dim)
        raise Unsupported(f"the size {expr} cannot be computed from the graph's values")

    def _calculated(self, expr: Expr, anchor: Node, tensors: Sequence[Node]) -> int | Node:
        """Arithmetic on other sizes comes first, since asking a tensor keeps that tensor in memory."""
        if not (combine := _SIZE_OPERATORS.get(type(expr).__name__)):
            raise Unsupported(f"no operator calculates {expr}")
        first = next(iter(self.graph.nodes))
        parts = [self._size(arg, anchor, tensors) for arg in expr.args]
        return functools.reduce(lambda x, y: self.call(first, combine, x, y), parts)

    def ask_earlier(self, query: Node) -> None:
        """Take a size from what exists before the tensor that was asked, so that this tensor can go."""
        [asked], size = query.all_input_nodes, fake(query)
        earlier = self.size(size, asked, ())
        for user in list(query.users):
            user.args, user.kwargs = map_arg((user.args, user.kwargs), lambda x: earlier if x is query else x)
        self.graph.erase_node(query)
        if isinstance(earlier, Node):
            self._size_nodes[size.node.expr] = earlier

    def launch(self, anchor: Node, candidate: Candidate, spec: op.Spec, after: Node | None) -> list[Node]:
        """Insert a region where its anchor is, or `after` some node and its last input. Returns its outputs.

        One that writes in place goes where its last write is, so that earlier reads see the old contents.
        """
        users = (user for destination in candidate.destinations for user in destination.users)
        place = max([anchor, *(user for user in users if op_name(user) == "index_put")])
        sizes = [self.size(size, anchor, candidate.inputs) for size in candidate.sizes]
        node = self.call(
            max(place.prev, after or place.prev),
            op.LAUNCH,
            op.dumps(spec),
            [*candidate.inputs, *candidate.destinations],
            sizes,
            like=anchor,
        )
        count = len(candidate.region.outputs)
        return [self.call(node, operator.getitem, node, i, like=anchor) for i in reversed(range(count))][::-1]

    def restride(self, node: Node, candidate: Candidate) -> None:
        """Tell whoever computes a region's input, if it is another region, which strides it is read with."""
        tensor = candidate.region.inputs[candidate.inputs.index(node)]
        strides = list(map(candidate.evaluated, tensor.strides))
        with fake(node).fake_mode:
            node.meta["val"] = fake(node).new_empty_strided(fake(node).shape, strides)

    def replace(self, old: Sequence[Node], new: Sequence[Node]) -> None:
        """Redirect readers, drop what has become dead, and move readers that now come too early."""
        last = max(new)
        if not dependants(old, before=last.next).isdisjoint(new):
            raise ValueError(f"the replacement of {old} depends on them")
        for before, after in zip(old, new, strict=True):
            before.replace_all_uses_with(after)
        self.erase_unused(old)
        for node in sorted(dependants(new, before=last), reverse=True):
            last.append(node)

    def erase_unused(self, nodes: Iterable[Node]) -> None:
        pending = list(nodes)
        while pending:
            node = pending.pop()
            if not node._erased and not node.users and (_is_ours(node) or self._is_pure(node)):
                pending += node.all_input_nodes
                self.graph.erase_node(node)
