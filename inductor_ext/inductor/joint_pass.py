"""The passes that Inductor runs on the joint graph, ahead of its own patterns and after them."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch._inductor import config
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch._inductor.fx_passes.joint_graph import joint_graph_passes
from torch.fx import Graph, GraphModule

from inductor_ext.inductor.exact_patterns import recheck_attention_patterns
from inductor_ext.inductor.graph_pass import report_failure
from inductor_ext.inductor.settings import lacks_python_wrapper, source_digest, users_passes, uuids_of
from inductor_ext.inductor.spellings import restore_products, restore_selections
from inductor_ext.options import Options
from inductor_ext.plan.graph.order import note_order
from inductor_ext.plan.growth.weights import keep_unsaved
from inductor_ext.plan.joint.diagonals import pick_diagonals
from inductor_ext.plan.joint.heads import mark_heads
from inductor_ext.plan.joint.matrices import mark_matrices
from inductor_ext.plan.joint.patterns import hide_attention, reveal_attention
from inductor_ext.plan.joint.recomputation import save_compared
from inductor_ext.plan.joint.sinks import separate_sinks
from inductor_ext.plan.workspace import TargetOf

_BEFORE, _AFTER = "joint_custom_pre_pass", "joint_custom_post_pass"


class JointPass(CustomGraphPass):
    def __init__(self, ours: Callable[[Graph], None], earlier: Sequence[Callable[[Graph], Any]]) -> None:
        """`earlier` are the user's own passes for this hook."""
        self._ours, self._earlier = ours, earlier

    def __call__(self, graph: Graph) -> None:
        for each in self._earlier:
            each(graph)
        if not lacks_python_wrapper({}):
            self._ours(graph)

    def uuid(self) -> str | None:
        """The options and the targets are in the key already, through the later pass."""
        theirs = uuids_of(self._earlier)
        return repr((source_digest(), theirs)) if all(theirs) else None


def _prepare(graph: Graph, target_of: TargetOf, options: Options) -> None:
    recheck_attention_patterns(lambda: has_joint_passes({}))
    restore_products(graph)
    restore_selections(graph)
    separate_sinks(graph)
    hide_attention(graph, target_of, options)


def _annotate(graph: Graph, target_of: TargetOf, options: Options) -> None:
    """Note the order of the ops, and choose what is saved for the backward pass."""
    pick_diagonals(graph)
    note_order(graph)
    save_compared(graph)
    mark_heads(graph, options)
    try:
        mark_matrices(graph, target_of, options, config.emulate_precision_casts)
    except Exception as error:
        report_failure(options, "planning the backward pass failed", error, "its saved tensors")
    keep_unsaved(graph)


def with_joint_passes(patches: Mapping[str, Any], options: Options, target_of: TargetOf) -> dict[str, Any]:
    ours = {
        _BEFORE: functools.partial(_prepare, target_of=target_of, options=options),
        _AFTER: functools.partial(_annotate, target_of=target_of, options=options),
    }
    return {**patches, **{hook: JointPass(each, users_passes(patches, hook)) for hook, each in ours.items()}}


def has_joint_passes(patches: Mapping[str, Any]) -> bool:
    return any(isinstance(each, JointPass) for each in users_passes(patches, _BEFORE))


def as_inductor_would_have_it(module: GraphModule) -> None:
    """Let Inductor's patterns have what was kept from them, for a fair comparison."""
    if reveal_attention(module.graph):
        with config.patch({_BEFORE: None, _AFTER: None}):
            joint_graph_passes(module)
        module.recompile()
