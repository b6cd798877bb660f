"""Draw one sample of a softmax as torch does, but with Inductor's seeds, so that a kernel can take it.

multinomial(p, 1)  ->  argmax(p / q), where q is exponential noise;  assert that no row of p is NaN
"""

import functools
from typing import Any

import torch
from torch._inductor import config, inductor_prims
from torch.fx import Graph, Node

from inductor_ext.fx.nodes import arguments, fake, is_float, op_name, size_bytes
from inductor_ext.fx.reductions import operand_of, reduced_dims
from inductor_ext.plan.baseline import STANDS_FOR
from inductor_ext.plan.calls import multinomial_work
from inductor_ext.plan.graph.surgery import Surgeon
from schedules.planning import Unfused

aten, prims = torch.ops.aten, torch.ops.prims
_LEAST_NOISE = 2.0**-32
"""In place of zero, by which even a probability of zero would win. Uniform numbers lie 2^-31 apart there."""


def draw_by_argmax(graph: Graph) -> None:
    """Inductor's settings for eager's own random numbers leave `multinomial` as it is."""
    if config.fallback_random or getattr(config, "align_random_eager", False):
        return
    for node in graph.find_nodes(op="call_function", target=aten.multinomial.default):
        named = arguments(node)
        if (
            named["num_samples"] == 1
            and not named["generator"]
            and (total := _total_of_softmax(named["self"]))
        ):
            _replace(node, total, Surgeon(graph, lambda each, node=node: each is node))  # type: ignore[misc]


def _total_of_softmax(node: Node) -> Node | None:
    while op_name(node) == "convert_element_type" and is_float(node) and fake(node).element_size() > 1:
        node = operand_of(node)
    match op_name(node), node.args:
        case "div", (Node() as weights, Node() as total) if not node.kwargs and op_name(weights) == "exp":
            is_their_sum = (
                op_name(total) == "sum" and total.args[0] is weights and arguments(total).get("keepdim")
            )
            return total if is_their_sum and reduced_dims(total) == [fake(node).ndim - 1] else None
    return None


def _replace(node: Node, total: Node, surgeon: Surgeon) -> None:
    call, probabilities = functools.partial(surgeon.call, node, like=node), operand_of(node)
    shape: list[Any] = [surgeon.size(size, node, [probabilities]) for size in fake(probabilities).shape]
    seed = call(inductor_prims.lookup_seed, call(inductor_prims.seeds, 1, fake(node).device), 0)
    uniform = call(inductor_prims.random, shape, seed, "rand")
    noise = call(aten.neg.default, call(aten.log1p.default, call(aten.neg.default, uniform)))
    ratios = call(aten.div.Tensor, probabilities, call(aten.clamp_min.default, noise, _LEAST_NOISE))
    drawn = call(aten.argmax.default, ratios, -1, True)
    drawn.meta[STANDS_FOR] = multinomial_work(size_bytes(probabilities)) + Unfused(
        0, size_bytes(probabilities)
    )
    call = functools.partial(surgeon.call, drawn, like=node)  # An earlier reader would end the region.
    is_valid = call(
        aten.logical_and.default, call(aten.gt.Scalar, total, 0), call(aten.lt.Scalar, total, torch.inf)
    )
    is_invalid = call(aten.any.default, call(aten.logical_not.default, is_valid))
    message = "probability tensor contains either `inf`, `nan` or element < 0"
    call(aten._assert_async.msg, call(aten.logical_not.default, is_invalid), message)
    surgeon.replace([node], [drawn])
