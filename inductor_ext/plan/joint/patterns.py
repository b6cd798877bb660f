"""Keep Inductor's patterns off attention that is written out, from the joint graph until our own pass.

They would turn it into a fused op, in which our planner finds less to gain.

    amax(x, dim, keepdim=True)  <->  unsqueeze(amax(x, dim), dim), which none of them matches
"""

import contextlib

import torch
from torch.fx import Graph, Node

from inductor_ext.errors import Unsupported
from inductor_ext.fx.nodes import arguments, fake, op_name
from inductor_ext.fx.reductions import reduced_dims
from inductor_ext.fx.views import view_source
from inductor_ext.options import Options
from inductor_ext.plan.decision import objection
from inductor_ext.plan.graph.surgery import Surgeon
from inductor_ext.plan.growth.chains import Chain, GrownChain, chains_into
from inductor_ext.plan.growth.fusion import Fusion
from inductor_ext.plan.pricing import Pricing
from inductor_ext.plan.proposals.chains import price_beside_the_fused_op
from inductor_ext.plan.workspace import TargetOf
from schedules.matmul import NothingFits

aten = torch.ops.aten
_HIDDEN = "inductor_ext_hidden"
_PLAIN_OPS = ("clone", "convert_element_type", "add", "amax", "sub", "exp", "sum")


def hide_attention(graph: Graph, target_of: TargetOf, options: Options) -> None:
    """Only plain attention that torch's fused kernel would run faster is left to the patterns."""
    if not graph.find_nodes(op="call_function", target=aten.amax.default):
        return
    fusion, found = Fusion(graph, False, (), False), set[Node]()
    for chain in (chain for node in graph.nodes for chain in chains_into(node, fusion)):
        maxima = {x for x in chain.maxima if x.target is aten.amax.default} - found
        if maxima and _is_wanted(chain, fusion, target_of, options):
            found |= maxima
    hidden = sorted(x for x in found if arguments(x)["keepdim"] and len(reduced_dims(x)) == 1)
    surgeon = Surgeon(graph, lambda node: False)
    for maximum in hidden:
        flat = surgeon.call(maximum, aten.amax.default, maximum.args[0], reduced_dims(maximum), like=maximum)
        kept = surgeon.call(flat, aten.unsqueeze.default, flat, *reduced_dims(maximum), like=maximum)
        kept.meta[_HIDDEN] = True
        maximum.replace_all_uses_with(kept)
        graph.erase_node(maximum)


def _is_wanted(chain: Chain, fusion: Fusion, target_of: TargetOf, options: Options) -> bool:
    with contextlib.suppress(Unsupported, NothingFits):
        target, grown = target_of(fake(chain.outer).device), GrownChain(chain, fusion)
        candidate = grown.candidate()
        if options.claims_all or not all(map(_is_plain, grown.between)):
            return True
        return not objection(price_beside_the_fused_op(candidate, Pricing(target, options, {})), target)
    return False


def _is_plain(node: Node) -> bool:
    """Part of a scale by a number, a bias or the softmax."""
    if op_name(node) in ("mul", "div"):
        return not isinstance(factor := node.args[1], Node) or op_name(factor) == "sum"
    return bool(view_source(node)) or op_name(node) in _PLAIN_OPS


def reveal_attention(graph: Graph) -> bool:
    """Returns whether anything was hidden."""
    marked = [
        node
        for node in graph.find_nodes(op="call_function", target=aten.unsqueeze.default)
        if node.meta.get(_HIDDEN) and op_name(node.args[0]) == "amax" and len(node.args[0].users) == 1
    ]
    for kept in marked:
        [flat] = kept.all_input_nodes
        flat.args, flat.meta["val"] = (*flat.args[:2], True), fake(kept)
        kept.replace_all_uses_with(flat)
        graph.erase_node(kept)
    return bool(marked)
