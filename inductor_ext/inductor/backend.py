"""The entry point that `torch.compile(backend="inductor_ext")` finds."""

import collections
import functools
import logging
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch._dynamo.utils import counters
from torch._inductor.compile_fx import compile_fx
from torch.fx import GraphModule
from torch.utils._pytree import tree_leaves

from inductor_ext.errors import Unsupported
from inductor_ext.inductor.insides import require_insides
from inductor_ext.inductor.settings import lacks_python_wrapper, split_settings, users_passes
from inductor_ext.options import Options
from inductor_ext.runtime.devices import device_target

log = logging.getLogger(__name__)

_CHECKPOINT_FLAG = "skip_fwd_side_effects_in_bwd_under_checkpoint"


class Backend:
    __name__ = "inductor_ext"

    def __call__(
        self,
        graph: GraphModule,
        example_inputs: Sequence[Any],
        *,
        mode: str | None = None,
        options: Mapping[str, Any] | None = None,
        name: str | None = None,
    ) -> Any:
        ours, patches = split_settings(mode, options)
        patches = settings_for(graph, example_inputs, ours, patches) or patches
        named: dict[str, Any] = {"compile_region_name": name} if name else {}
        return compile_fx(graph, example_inputs, config_patches=patches, **named)

    def reset(self) -> None:
        """`torch.compiler.reset` calls this to drop recorded CUDA graphs."""
        if trees := sys.modules.get("torch._inductor.cudagraph_trees"):
            trees.reset_cudagraph_trees()


backend = Backend()


def inductor_config(options: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """Inductor's settings that switch the backend on inside someone else's compile.

    torch.compile(model, options=inductor_config({"claim": "all"}))

    `options` are ours and Inductor's. A pass on `post_grad_custom_pre_pass`, among them or in Inductor's
    configuration at the time of this call, runs before ours.
    """
    ours, patches = split_settings(None, options)
    return _with_our_pass(ours, patches) if _finds_torchs_insides() else patches


def settings_for(
    graph: GraphModule, inputs: Sequence[Any], ours: Options, patches: Mapping[str, Any]
) -> dict[str, Any] | None:
    """Inductor's settings with our passes, if the graph can use them. None if they are there already."""
    if not _has_a_target(graph, inputs, ours, patches):
        return dict(patches)
    from inductor_ext.inductor.joint_pass import has_joint_passes

    if has_joint_passes(patches):
        return None
    if any(_CHECKPOINT_FLAG in cause for cause in breaks_so_far()):
        _warn_of_checkpointing()
    ending = getattr(graph, "compile_subgraph_reason", None)
    return _with_our_pass(ours, patches, breaks=bool(ending and ending.graph_break))


def breaks_so_far() -> collections.Counter[str]:
    """Dynamo's causes, in this process."""
    return counters["graph_break"] + counters["unimplemented"]


@functools.cache
def _warn_of_checkpointing() -> None:
    log.warning(
        "Dynamo has given up on a block that has a side effect, such as a checkpointed layer, so no kernel "
        "of inductor_ext runs in it. For checkpointing, set torch._dynamo.config.%s = True",
        _CHECKPOINT_FLAG,
    )


def _with_our_pass(ours: Options, patches: Mapping[str, Any], breaks: bool = False) -> dict[str, Any]:
    from inductor_ext.inductor.graph_pass import RegionPass
    from inductor_ext.inductor.joint_pass import with_joint_passes

    # Inductor pads by timing on the device, before our pass can see the graph.
    our_pass = RegionPass(ours, users_passes(patches), breaks)
    patches = with_joint_passes(patches, ours, functools.partial(device_target, options=ours))
    return {"shape_padding": False, **patches, "post_grad_custom_pre_pass": our_pass}


def _finds_torchs_insides() -> bool:
    try:
        require_insides()
    except (ImportError, AttributeError) as error:
        _say_once(f"torch {torch.__version__} or its Triton lacks something that the backend needs ({error})")
        return False
    return True


def _has_a_target(
    graph: GraphModule, inputs: Sequence[Any], options: Options, patches: Mapping[str, Any]
) -> bool:
    """Whether any of a graph's devices has one. If none has, the graph goes to Inductor untouched."""
    if reason := lacks_python_wrapper(patches):
        _say_once(reason)
        return False
    if not _finds_torchs_insides():
        return False
    values = tree_leaves([inputs, [node.meta.get("example_value") for node in graph.graph.nodes]])
    for device in sorted({value.device for value in values if isinstance(value, torch.Tensor)}, key=str):
        try:
            device_target(device, options)
        except Unsupported as error:
            reason = str(error)
        else:
            return True
    if reason:
        _say_once(reason)
    return False


@functools.cache
def _say_once(reason: str) -> None:
    log.warning("inductor_ext leaves this graph to Inductor: %s", reason)
