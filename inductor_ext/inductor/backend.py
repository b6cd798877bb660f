"""The entry point that `torch.compile(backend="inductor_ext")` finds."""

import functools
import logging
import pkgutil
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch._inductor.compile_fx import compile_fx
from torch.fx import GraphModule
from torch.utils._pytree import tree_leaves

from inductor_ext.errors import Unsupported
from inductor_ext.inductor.settings import lacks_python_wrapper, split_settings, users_passes
from inductor_ext.options import Options
from inductor_ext.runtime.devices import device_target

log = logging.getLogger(__name__)

_RELIED_ON = (
    "torch._inductor.config:post_grad_custom_pre_pass",
    "torch._inductor.ir:ExternKernel.realize_input",
    "torch._inductor.ir:ExternKernel.require_exact_strides",
    "torch._inductor.ir:ExternKernel.unwrap_storage",
    "torch._inductor.ir:MutationOutput",
    "torch._inductor.ir:NoneLayout",
    "torch._inductor.lowering:empty_strided",
    "inductor_ext.inductor.graph_pass:RegionPass",
    "inductor_ext.kernel:Kernel",
)
"""What would be missed too late to turn back, and the modules whose imports name the rest."""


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
        if _has_a_target(graph, example_inputs, ours, patches):
            ending = getattr(graph, "compile_subgraph_reason", None)
            patches = _with_our_pass(ours, patches, breaks=bool(ending and ending.graph_break))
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


def _with_our_pass(ours: Options, patches: Mapping[str, Any], breaks: bool = False) -> dict[str, Any]:
    from inductor_ext.inductor.graph_pass import RegionPass
    from inductor_ext.inductor.joint_pass import with_joint_passes

    # Inductor pads by timing on the device, before our pass can see the graph.
    our_pass = RegionPass(ours, users_passes(patches), breaks)
    patches = with_joint_passes(patches, ours, functools.partial(device_target, options=ours))
    return {"shape_padding": False, **patches, "post_grad_custom_pre_pass": our_pass}


def _finds_torchs_insides() -> bool:
    try:
        for name in _RELIED_ON:
            pkgutil.resolve_name(name)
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
