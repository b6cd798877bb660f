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
from inductor_ext.inductor.settings import setting, split_settings, users_passes
from inductor_ext.options import Options
from inductor_ext.runtime.devices import device_target
from schedules.target import Target

log = logging.getLogger(__name__)

_NO_PYTHON_WRAPPER = ("cpp_wrapper", "fx_wrapper", "fallback_by_default")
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
        if targets := _targets(graph, example_inputs, ours, patches):
            from inductor_ext.inductor.graph_pass import RegionPass

            # Inductor pads by timing on the device, before our pass can see the graph.
            patches.setdefault("shape_padding", False)
            patches["post_grad_custom_pre_pass"] = RegionPass(ours, users_passes(patches), targets)
        named: dict[str, Any] = {"compile_region_name": name} if name else {}
        return compile_fx(graph, example_inputs, config_patches=patches, **named)

    def reset(self) -> None:
        """`torch.compiler.reset` calls this to drop recorded CUDA graphs."""
        if trees := sys.modules.get("torch._inductor.cudagraph_trees"):
            trees.reset_cudagraph_trees()


backend = Backend()


def _targets(
    graph: GraphModule, inputs: Sequence[Any], options: Options, patches: Mapping[str, Any]
) -> list[Target]:
    """The targets of a graph's devices. With none, the graph goes to Inductor untouched."""
    for key in _NO_PYTHON_WRAPPER:
        if setting(patches, key):
            _say_once(f"{key} is set, and the kernels are launched from Inductor's Python wrapper")
            return []
    try:
        for name in _RELIED_ON:
            pkgutil.resolve_name(name)
    except (ImportError, AttributeError) as error:
        _say_once(f"torch {torch.__version__} or its Triton lacks something that the backend needs ({error})")
        return []
    values = tree_leaves([inputs, [node.meta.get("example_value") for node in graph.graph.nodes]])
    targets, reasons = [], []
    for device in sorted({value.device for value in values if isinstance(value, torch.Tensor)}, key=str):
        try:
            targets.append(device_target(device, options))
        except Unsupported as reason:
            reasons.append(str(reason))
    if reasons and not targets:
        _say_once(reasons[-1])
    return targets


@functools.cache
def _say_once(reason: str) -> None:
    log.warning("inductor_ext leaves this graph to Inductor: %s", reason)
