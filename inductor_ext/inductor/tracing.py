"""Follow a call through Dynamo, AOTAutograd and our pass on fake tensors, and note what it would launch."""

import collections
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from types import CodeType
from typing import Any
from unittest import mock

import torch
from torch._dynamo import pgo
from torch._dynamo.eval_frame import reset_code
from torch._functorch.aot_autograd import make_boxed_func
from torch._guards import TracingContext, detect_fake_mode
from torch._inductor.compile_fx import compile_fx, fake_tensor_prop
from torch._inductor.fx_passes.post_grad import view_to_reshape
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensor,
    FakeTensorMode,
)
from torch.fx import GraphModule
from torch.utils._pytree import tree_map_only

from inductor_ext.fx.nodes import source_line
from inductor_ext.inductor.graph_pass import take_regions
from inductor_ext.inductor.settings import split_settings, users_passes
from inductor_ext.plan.workspace import INDUCTORS_US, Declined
from inductor_ext.region import op
from schedules.target import Target

_NO_CACHES = {"fx_graph_cache": False, "fx_graph_remote_cache": False}


@dataclass
class Trace:
    launches: list[tuple[op.Spec, str, float | None]] = field(default_factory=list)
    """Each with the user's source line, and Inductor's predicted time for the same work."""
    declined: list[Declined] = field(default_factory=list)


def trace(
    fn: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    target: Target,
    options: Mapping[str, Any] | None,
) -> Trace:
    ours, patches = split_settings(None, options)
    result, frames = Trace(), []

    def compile_aten(module: GraphModule, inputs: Sequence[Any], **settings: Any) -> Any:
        """Stands in for Inductor's code generation."""
        found = Trace()
        fake_tensor_prop(module, inputs)
        for each in reversed([each for each in module.modules() if isinstance(each, GraphModule)]):
            view_to_reshape(each)
            for users_pass in users_passes(patches):
                users_pass(each.graph)
            found.declined += take_regions(each.graph, lambda device: target, ours)
            nodes = (node for node in each.graph.nodes if node.target is op.LAUNCH)
            found.launches += (
                (op.loads(node.args[0]), source_line(node), node.meta[INDUCTORS_US]) for node in nodes
            )
            each.recompile()

        def run(*arguments: Any) -> Any:
            result.launches += found.launches
            result.declined += found.declined
            return module(*arguments)

        return make_boxed_func(run)

    def backend(module: GraphModule, inputs: Sequence[Any]) -> Any:
        frames.append(TracingContext.get().traced_code[0])
        settings = patches | _NO_CACHES | {"shape_padding": False}

        def compile_graph(module: GraphModule, inputs: Sequence[Any]) -> Any:
            return compile_fx(module, inputs, inner_compile=compile_aten, config_patches=settings)

        return _as_if_on_cpu(module, inputs, compile_graph)

    mode = FakeTensorMode(allow_non_fake_inputs=True)
    try:
        with (
            mode,
            # Dynamo remembers the sizes that it sees, and would make the user's later compile dynamic.
            mock.patch.object(pgo, "_CODE_STATE", collections.defaultdict(pgo.CodeState)),
            torch._functorch.config.patch(enable_autograd_cache=False),
            torch._dynamo.config.patch(recompile_limit=torch._dynamo.config.accumulated_recompile_limit),
        ):
            args, kwargs = tree_map_only(torch.Tensor, mode.from_tensor, (args, kwargs))
            torch.compile(fn, backend=backend, dynamic=False)(*args, **kwargs)
    except (DataDependentOutputException, DynamicOutputShapeException) as error:
        raise ValueError(
            f"explain runs nothing, so it cannot follow code that reads a tensor's values ({error})"
        ) from error
    finally:
        _forget(frames, mode)
    return result


def _forget(frames: list[CodeType], mode: FakeTensorMode) -> None:
    """Remove our compiled frames, which count against the recompile limit, and any fake gradients."""
    for code in frames:
        reset_code(code)
    for tensor in list(mode.fake_tensor_converter.meta_converter.describer.lookup_tensor):
        if tensor.is_leaf and isinstance(tensor.grad, FakeTensor):
            tensor.grad = None


def _as_if_on_cpu(module: GraphModule, inputs: Sequence[Any], compile_graph: Callable[..., Any]) -> Any:
    """On the meta device torch has no fused attention, and would show matmuls that no GPU runs."""
    if not any(isinstance(value, torch.Tensor) and value.is_meta for value in inputs):
        return compile_graph(module, inputs)

    def on_cpu(value: Any) -> Any:
        if isinstance(value, torch.device | str) and str(value) == "meta":
            return torch.device("cpu")
        if not (isinstance(value, torch.Tensor) and value.is_meta):
            return value
        span = value.untyped_storage().nbytes() // value.element_size()
        storage = torch.empty(span, dtype=value.dtype, device="cpu")
        return (
            storage.as_strided(value.shape, value.stride(), value.storage_offset())
            .detach()
            .requires_grad_(value.requires_grad)
        )

    for node in module.graph.nodes:
        node.args, node.kwargs = torch.fx.node.map_aggregate((node.args, node.kwargs), on_cpu)
    module.recompile()
    with detect_fake_mode() or FakeTensorMode():
        examples = [on_cpu(value) for value in inputs]
    compiled = compile_graph(module, examples)

    def run(*arguments: Any) -> Any:
        outputs = compiled(*tree_map_only(torch.Tensor, lambda tensor: tensor.to("cpu"), arguments))
        return tree_map_only(torch.Tensor, lambda tensor: tensor.to("meta"), outputs)

    return run
