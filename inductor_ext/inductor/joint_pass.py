"""The pass that Inductor runs on the joint graph, ahead of its own patterns."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch._inductor import config
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch._inductor.fx_passes.joint_graph import joint_graph_passes
from torch.fx import Graph, GraphModule

from inductor_ext.inductor.settings import lacks_python_wrapper, source_digest, users_passes, uuids_of
from inductor_ext.options import Options
from inductor_ext.plan.attention.shielding import shield, unshield
from inductor_ext.plan.workspace import TargetOf

_HOOK = "joint_custom_pre_pass"


class JointPass(CustomGraphPass):
    def __init__(
        self, options: Options, target_of: TargetOf, earlier: Sequence[Callable[[Graph], Any]]
    ) -> None:
        """`earlier` are the user's own passes for this hook."""
        self._options, self._target_of, self._earlier = options, target_of, earlier

    def __call__(self, graph: Graph) -> None:
        for each in self._earlier:
            each(graph)
        if not lacks_python_wrapper({}):
            shield(graph, self._target_of, self._options)

    def uuid(self) -> str | None:
        """The options and the targets are in the key already, through the later pass."""
        theirs = uuids_of(self._earlier)
        return repr((source_digest(), theirs)) if all(theirs) else None


def with_joint_pass(patches: Mapping[str, Any], options: Options, target_of: TargetOf) -> dict[str, Any]:
    return {**patches, _HOOK: JointPass(options, target_of, users_passes(patches, _HOOK))}


def as_inductor_would_have_it(module: GraphModule) -> None:
    """Let Inductor's patterns have what was kept from them, for a fair comparison."""
    if unshield(module.graph):
        with config.patch({_HOOK: None, "joint_custom_post_pass": None}):
            joint_graph_passes(module)
        module.recompile()
