"""Keep Inductor's patterns off attention that is written out, from the joint graph until our own pass.

They turn it into a fused op, but overlook the softmax's dimension, a mask's fill and some permutations.

    amax(x, dim, keepdim=True)  <->  unsqueeze(amax(x, dim), dim), which none of them matches
"""

import contextlib

import torch
from torch.fx import Graph, Node

from inductor_ext.errors import Unsupported
from inductor_ext.fx.attention import Attention
from inductor_ext.fx.nodes import arguments, fake, op_name
from inductor_ext.fx.reductions import reduced_dims
from inductor_ext.fx.views import view_source
from inductor_ext.options import Options
from inductor_ext.plan.attention.claims import beats_the_fused_op
from inductor_ext.plan.attention.search import written_attentions
from inductor_ext.plan.attention.site import AttentionSite
from inductor_ext.plan.fusion import Fusion
from inductor_ext.plan.pricing import Pricing
from inductor_ext.plan.surgery import Surgeon
from inductor_ext.plan.workspace import TargetOf
from schedules.matmul import NothingFits

aten = torch.ops.aten
_SHIELD = "inductor_ext_shield"
_PLAIN_OPS = ("clone", "convert_element_type", "add", "amax", "sub", "exp", "sum")


def shield(graph: Graph, target_of: TargetOf, options: Options) -> None:
    """Only plain attention that torch's fused kernel would run faster is left to the patterns."""
    if not (maxima := graph.find_nodes(op="call_function", target=aten.amax.default)):
        return
    fusion, surgeon = Fusion(graph, False, (), False), Surgeon(graph, lambda node: False)
    for maximum in maxima:
        dims, readings = reduced_dims(maximum), written_attentions(maximum, fusion)
        if not (readings and len(dims) == 1 and arguments(maximum)["keepdim"]):
            continue
        is_misread = dims != [fake(maximum).ndim - 1]
        if is_misread or any(_is_wanted(each, fusion, target_of, options) for each in readings):
            flat = surgeon.call(maximum, aten.amax.default, maximum.args[0], dims, like=maximum)
            kept = surgeon.call(flat, aten.unsqueeze.default, flat, *dims, like=maximum)
            kept.meta[_SHIELD] = True
            maximum.replace_all_uses_with(kept)
            graph.erase_node(maximum)
            fusion.adopt(flat, maximum)
            fusion.adopt(kept, maximum)


def _is_wanted(attention: Attention, fusion: Fusion, target_of: TargetOf, options: Options) -> bool:
    with contextlib.suppress(Unsupported, NothingFits):
        pricing = Pricing(target_of(fake(attention.result).device), options, {})
        site = AttentionSite(attention, fusion)
        if options.claims_all or not all(map(_is_plain, site.between)):
            return True
        return beats_the_fused_op(site.with_shared_heads().candidate, pricing)
    return False


def _is_plain(node: Node) -> bool:
    """Part of a scale by a number, a bias or the softmax."""
    if op_name(node) in ("mul", "div"):
        return not isinstance(factor := node.args[1], Node) or op_name(factor) == "sum"
    return bool(view_source(node)) or op_name(node) in _PLAIN_OPS


def unshield(graph: Graph) -> bool:
    """Returns whether anything was shielded."""
    shields = [
        node
        for node in graph.find_nodes(op="call_function", target=aten.unsqueeze.default)
        if node.meta.get(_SHIELD) and op_name(node.args[0]) == "amax" and len(node.args[0].users) == 1
    ]
    for kept in shields:
        [flat] = kept.all_input_nodes
        flat.args, flat.meta["val"] = (*flat.args[:2], True), fake(kept)
        kept.replace_all_uses_with(flat)
        graph.erase_node(kept)
    return bool(shields)
