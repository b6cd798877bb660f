"""On the joint graph: choose what the backward pass computes again, and keep what it then reads unchanged.

    y = (codes * scale) @ x.T, which eager differentiates from the saved `codes * scale`
      ->  the backward pass multiplies copies of `codes` and `scale`

An input or an output may be written in place before the backward pass runs, by the graph or by its caller.
Eager allows that of every tensor that its own backward pass does not read, so of those we save a copy.
"""

import functools
from collections.abc import Collection

import torch
from torch.fx import Graph, Node
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.checkpoint import CheckpointPolicy

from inductor_ext.fx.nodes import (
    element_count,
    fake,
    is_of_the_backward_pass,
    is_tensor,
    size_bytes,
    tensor_inputs,
)
from inductor_ext.fx.views import final_readers, view_source
from inductor_ext.plan.graph.agreement import compared_with_extremes
from inductor_ext.plan.growth.fusion import MOST_NODES, is_computable
from inductor_ext.region.reach import reachable

_POLICY = "recompute"
"""The key that the partitioner reads, and that activation checkpointing sets too."""


def save_compared(graph: Graph) -> None:
    """The gradient of a maximum looks for the elements that equal it, so those are not computed again."""
    for comparison, tensor in compared_with_extremes(graph):
        if is_of_the_backward_pass(comparison) and not is_of_the_backward_pass(tensor):
            tensor.meta[_POLICY] = CheckpointPolicy.MUST_SAVE


def is_saved(node: Node) -> bool:
    return node.meta.get(_POLICY) == CheckpointPolicy.MUST_SAVE


class Recomputation:
    def __init__(self, graph: Graph) -> None:
        """Every layer asks which memory is writable, so the graph is searched for it at most once."""
        self._writable = functools.cache(functools.partial(_writable_memory, graph))

    def add(self, nodes: Collection[Node], most_copied_bytes: float) -> None:
        """Have the backward pass compute these nodes again, unless the copies for that would be too large."""
        needed, sources = _needed_again(nodes)
        exposed = [x for x in sources if is_tensor(x) and _memory_of(x) in self._writable()]
        if sum(map(size_bytes, exposed)) >= most_copied_bytes:
            return
        for node in (*nodes, *needed):
            node.meta[_POLICY] = CheckpointPolicy.MUST_RECOMPUTE
        for source in sources:
            kept = _copied_for(needed, source) if source in exposed else source
            kept.meta[_POLICY] = CheckpointPolicy.MUST_SAVE


def _needed_again(nodes: Collection[Node]) -> tuple[set[Node], list[Node]]:
    """What the backward pass would compute, and the tensors that it would read and that eager's does not.

    Under activation checkpointing, eager computes a node again too, and from the same tensors.
    """
    pending = [node for node in nodes if any(map(is_of_the_backward_pass, node.users))]
    needed, sources = set[Node](), set[Node]()
    while pending:
        if (node := pending.pop()) in needed or _POLICY in node.meta:
            continue
        if node in nodes or (len(needed) < MOST_NODES and _is_larger_than_its_inputs(node)):
            needed.add(node)
            pending += tensor_inputs(node)
        elif not any(map(is_of_the_backward_pass, final_readers(node.users))):
            sources.add(node)
    return needed, sorted(sources)


def _is_larger_than_its_inputs(node: Node) -> bool:
    """As a constant, a broadcast or a mask made of positions is. A view is never saved in its own right."""
    if view_source(node):
        return True
    is_read = any(map(is_of_the_backward_pass, final_readers(node.users)))
    inputs = list(tensor_inputs(node))
    is_cheap = is_computable(node) and all(map(is_tensor, inputs))
    return not is_read and is_cheap and sum(map(size_bytes, inputs)) < size_bytes(node)


def _writable_memory(graph: Graph) -> set[StorageWeakRef]:
    """That of the inputs, the outputs, and an input's new values, which Inductor may write in place."""
    outputs = graph.output_node().all_input_nodes
    writes = graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default)

    def earlier_value(node: Node) -> list[Node]:
        return [x for x in node.all_input_nodes[:1] if element_count(x) == element_count(node)]

    new_values = reachable((write.args[1] for write in writes), earlier_value)
    nodes = (*graph.find_nodes(op="placeholder"), *outputs, *new_values)
    return {_memory_of(node) for node in filter(is_tensor, nodes) if fake(node).layout == torch.strided}


def _memory_of(node: Node) -> StorageWeakRef:
    """Fake tensors share theirs as real ones would, through any view."""
    return StorageWeakRef(fake(node).untyped_storage())


def _copied_for(readers: Collection[Node], source: Node) -> Node:
    """The copy is made where the first of the readers is, and they all read it instead."""
    first, *others = sorted(user for user in source.users if user in readers)
    with source.graph.inserting_before(first):
        copy = source.graph.call_function(torch.ops.aten.clone.default, (source,))
    copy.meta = {key: value for key, value in first.meta.items() if key not in (_POLICY, "tensor_meta")}
    with fake(source).fake_mode:
        copy.meta["val"] = fake(source).clone()
    for user in (first, *others):
        user.replace_input_with(source, copy)
    return copy
