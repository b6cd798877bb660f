"""Step many counters in one launch. A cache has one for each layer, and Inductor gives each a kernel."""

import collections
import operator

import torch
from torch.fx import Node

from inductor_ext.fx.nodes import element_count, fake, scope_of
from inductor_ext.plan.workspace import Workspace

aten = torch.ops.aten


def gather_counters(workspace: Workspace) -> None:
    """a.copy_(a + 1); b.copy_(b + 1)  ->  c, d = _foreach_add([a, b], 1); a.copy_(c); b.copy_(d)"""
    groups: dict[object, list[Node]] = collections.defaultdict(list)
    for write in workspace.graph.find_nodes(op="call_function", target=aten.copy_.default):
        counter, stepped = write.args[:2]
        if _is_a_step(stepped, counter) and not (scope_of(stepped) or scope_of(write)):
            groups[fake(counter).dtype, fake(counter).device, stepped.args[1]].append(write)
    surgeon = workspace.surgeon
    for writes in (each for each in groups.values() if len(each) > 1):
        counters, steps = zip(*(write.all_input_nodes for write in writes), strict=True)
        together = surgeon.call(writes[0].prev, aten._foreach_add.Scalar, list(counters), steps[0].args[1])
        results = [surgeon.call(together, operator.getitem, together, i) for i in range(len(steps))]
        surgeon.replace(steps, results)


def _is_a_step(node: Node, counter: Node) -> bool:
    """Of an integer that is an input, and whose new value is only written back."""
    is_sum = node.target is aten.add.Tensor and node.args[0] is counter and type(node.args[1]) is int
    is_counter = (
        counter.op == "placeholder" and element_count(counter) == 1 and fake(counter).dtype == torch.int64
    )
    return is_sum and is_counter and not node.kwargs and len(node.users) == 1
