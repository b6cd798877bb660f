"""Follow a call through Dynamo, AOTAutograd and Inductor on fake tensors, with our pass and without it.

The function is called once, so that its side effects happen once. Each graph that it comes to is gone through
twice, and each way has a `Usage` of its own.
"""

import collections
import contextlib
import copy
import re
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch._dynamo import convert_frame, pgo
from torch._dynamo.eval_frame import reset_code
from torch._guards import CompileContext, TracingContext
from torch._inductor import config
from torch._inductor.compile_fx import compile_fx
from torch._logging._internal import trace_log
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensor,
    FakeTensorMode,
)
from torch.fx import Graph, GraphModule
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only
from tqdm import tqdm

from inductor_ext.codegen.pipeline import ON_A_TERMINAL
from inductor_ext.dry_run import fake_gpu
from inductor_ext.dry_run.optimizers import Optimizers
from inductor_ext.dry_run.usage import Usage
from inductor_ext.dry_run.wrappers import WITHOUT_A_DEVICE, Runnable, Unscheduled, Wrapper, layout_of
from inductor_ext.fx.matmuls import MATMUL_OPS
from inductor_ext.fx.nodes import module_path, source_line, users_line
from inductor_ext.inductor.backend import breaks_so_far
from inductor_ext.inductor.graph_pass import RegionPass, take_regions, warn_of_unmatched
from inductor_ext.inductor.joint_pass import as_inductor_would_have_it, with_joint_passes
from inductor_ext.inductor.settings import lacks_python_wrapper, split_settings, users_passes
from inductor_ext.inductor.spellings import as_inductor_writes_them
from inductor_ext.plan.calls import cost_of_node
from inductor_ext.plan.declined import Declined, operands_described
from inductor_ext.plan.joint.heads import IS_HEAD, RECOMPUTED
from inductor_ext.plan.workspace import INDUCTORS_US, NOT_FUSED
from inductor_ext.region import op
from schedules.target import Target

_META = torch.device("meta")
_HARMLESS_BREAK = re.compile("backward|trace generator")
"""Dynamo counts a call of `backward` as a break, and each generator that the call runs."""


@dataclass(frozen=True)
class TracedLaunch:
    """One of our launches, and where it comes from."""

    spec: op.Spec
    source_line: str
    module: str
    backward: bool
    inductors_us: float | None
    """The predicted time of what Inductor would launch for the same work."""
    not_fused: tuple[str, ...]


@dataclass
class Trace:
    ours: Usage
    inductors: Usage
    launches: list[TracedLaunch] = field(default_factory=list)
    declined: list[Declined] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    """What was not seen as a GPU would run it."""


def trace(
    fn: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    target: Target,
    options: Mapping[str, Any] | None,
    dynamic: bool | None = None,
) -> Trace:
    tracer = _Tracer(target, options)
    on_a_gpu = any(isinstance(each, Tensor) and each.is_cuda for each in tree_leaves((args, kwargs)))
    try:
        with (
            fake_gpu.meta_as_cpu(),
            fake_gpu.fused_attention_with_dropout(),
            fake_gpu.recurrent_layers_on_fakes(tracer.mode, tracer.note_recurrent_layer),
            tracer.progress,
            contextlib.nullcontext() if on_a_gpu else fake_gpu.cuda_autocast_on_cpu(tracer.note_autocast),
            tracer.mode,
            # Dynamo remembers the sizes that it sees, and would make the user's later compile dynamic.
            mock.patch.object(pgo, "_CODE_STATE", collections.defaultdict(pgo.CodeState)),
            mock.patch.object(convert_frame, "input_codes", tracer.frames),
            # Under `TORCH_TRACE` torch holds on to gradients, which autograd would then copy.
            mock.patch.object(trace_log, "handlers", []),
            torch._functorch.config.patch(enable_autograd_cache=False),
            torch._dynamo.config.patch(recompile_limit=torch._dynamo.config.accumulated_recompile_limit),
        ):
            args, kwargs = tree_map_only(Tensor, tracer.mode.from_tensor, (args, kwargs))
            torch.compile(fn, backend=tracer.backend, dynamic=dynamic)(*args, **kwargs)
    except (DataDependentOutputException, DynamicOutputShapeException) as error:
        frames = traceback.extract_tb(error.__traceback__)
        # Some releases of Dynamo give the code of a branch the line of its function's `def`.
        is_vague = users_line(frames).partition(": ")[2].startswith("def ")
        line = tracer.last_break if is_vague and tracer.last_break else users_line(frames)
        raise ValueError(
            f"explain runs nothing, so it cannot follow code that reads a tensor's values, at {line}"
        ) from error
    finally:
        tracer.forget()
    tracer.note_other_breaks()
    warn_of_unmatched(tracer.options, tracer.skipped)
    return tracer.result


class _Watched(FakeTensorMode):
    """Reports the ops that run between graphs."""

    def __init__(self, report: Callable[..., None]) -> None:
        super().__init__(allow_non_fake_inputs=True)
        self._report, self._depth = report, 0

    @contextlib.contextmanager
    def unwatched(self) -> Iterator[None]:
        self._depth += 1
        try:
            yield
        finally:
            self._depth -= 1

    def dispatch(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with self.unwatched():
            result = super().dispatch(func, types, args, kwargs or {})
            if self._depth == 1 and CompileContext.try_get() is None:
                self._report(func, args, kwargs or {}, result)
        return result


class _Tracer:
    def __init__(self, target: Target, options: Mapping[str, Any] | None) -> None:
        self.options, patches = split_settings(None, options)
        if any(isinstance(each, RegionPass) for each in users_passes(patches)):
            raise ValueError(
                "the settings of inductor_config are in force, so Inductor's side would run our kernels too; "
                "give explain the options themselves"
            )
        self.result, self.mode = Trace(Usage(target), Usage(target)), _Watched(self._note_eager)
        self.skipped: set[str] = set()
        self.last_break = ""
        self._target = target
        self._stands_aside = lacks_python_wrapper(patches)
        if self._stands_aside:
            self._note(f"every graph is left to Inductor: {self._stands_aside}")
        else:
            patches = with_joint_passes(patches, self.options, lambda device: target)
        self._patches = patches | WITHOUT_A_DEVICE
        self.progress = tqdm(desc="tracing", bar_format="explain: {desc} [{elapsed}]", **ON_A_TERMINAL)
        self.frames = convert_frame.Tracker()
        """The code that Dynamo has compiled for us, or has given up on."""
        self._optimizers = Optimizers()
        self._earlier_breaks = breaks_so_far()
        self._leaves: dict[int, Tensor] = {}
        if any(patches.get(key) for key in ("max_autotune", "max_autotune_gemm")):
            self._note("max-autotune times kernels on a GPU, so both sides are shown as they are without it")

    def _note(self, text: str) -> None:
        if text not in self.result.notes:
            self.result.notes.append(text)

    def note_autocast(self, is_on: bool) -> None:
        if is_on:
            self._note(
                "autocast follows the CPU's list of ops, so a softmax, a norm or a sum that a GPU would "
                "widen to float32 may be shown in 16 bits"
            )
        elif not torch.cuda.is_available():
            self._note(
                "an autocast('cuda') is off; without a GPU torch turns off one that was made before explain "
                "was called, such as a decorator, so to see its effect write it as a with block"
            )

    def note_recurrent_layer(self) -> None:
        self._note(
            "torch.compile leaves nn.LSTM, nn.GRU and nn.RNN to cuDNN, and both sides show the CPU's ops for "
            "them; a loop over nn.LSTMCell or nn.GRUCell is compiled"
        )

    def note_other_breaks(self) -> None:
        """A break inside a loop ends no graph, since Dynamo gives the whole function up."""
        causes = [x for x in breaks_so_far() - self._earlier_breaks if not _HARMLESS_BREAK.search(x)]
        if causes and not any("graph break" in note or "graph_breaks" in note for note in self.result.notes):
            self._note(f"graph break ({_first_line(causes[0])}); TORCH_LOGS=graph_breaks says where")

    def backend(self, module: GraphModule, inputs: Sequence[Any]) -> Any:
        ending: Any = module.compile_subgraph_reason
        if ending.graph_break and "backward" not in ending.reason:
            self.last_break = users_line(ending.user_stack)
            self._note(f"graph break at {self.last_break} ({_first_line(ending.reason)})")
        return compile_fx(module, inputs, inner_compile=self._compile, config_patches=self._patches)

    def _compile(self, module: GraphModule, inputs: Sequence[Any], **settings: Any) -> Any:
        """Stands in for Inductor's inner compile."""
        launches: list[TracedLaunch] = []
        declined: list[Declined] = []
        backward = settings.get("is_backward", False)

        def our_pass(graph: Graph) -> None:
            left = take_regions(graph, lambda device: self._target, self.options, self.skipped)
            declined.extend(replace(each, backward=backward) for each in left)
            launches.extend(_launches_in(graph, backward))

        with _disable_current_modes(), self.mode.unwatched():
            untouched = copy.deepcopy(module)
            as_inductor_would_have_it(untouched)
            recomputed = [x for x in module.graph.nodes if backward and x.meta.get(RECOMPUTED)]
            only_ours = [cost_of_node(node, self._target) for node in recomputed]
        with _disable_current_modes(), self.mode.unwatched(), fake_gpu.believing_in(self._target.chip):
            devices = [_device_of(value) for value in module.graph.output_node().args[0]]  # type: ignore[union-attr]
            their_inputs, _ = fake_gpu.moved_to_cuda(untouched, inputs)
            inputs, constants = fake_gpu.moved_to_cuda(module, inputs)
            has_a_head = any(IS_HEAD in node.meta for node in module.graph.nodes)
            passes = [] if self._stands_aside else [our_pass]
            theirs = untouched, their_inputs, settings, as_inductor_writes_them
            self.progress.set_description_str("planning a graph with our kernels")
            ours = self._schedule(module, inputs, settings, *passes)
            self.progress.set_description_str("planning it with Inductor alone")
            # AOTAutograd takes the strides of a graph's outputs from one compile only.
            with TracingContext.report_output_strides():
                inductors = self._schedule(*theirs) if launches or has_a_head else ours
        self.progress.set_description_str("tracing")

        def run(arguments: list[Any]) -> list[Any]:
            self.result.launches += launches
            self.result.declined += declined
            self._leaves.update({id(x): x for x in arguments if _is_real(x)})
            arguments += constants
            with self.mode.unwatched():
                # Dynamo makes some optimizers' state while it traces, outside any graph.
                for tensor in filter(_is_real, self._optimizers.new_state()):
                    self.result.ours.allocate(tensor)
                    self.result.inductors.allocate(tensor)
                results = self._run(ours, inductors, arguments, devices)
            for cost in only_ours:
                self.result.inductors.strike(cost)
            return results

        run._boxed_call = True  # type: ignore[attr-defined]
        return run

    def _schedule(
        self, module: GraphModule, inputs: Sequence[Any], settings: Any, *passes: Callable[[Graph], None]
    ) -> Runnable:
        every_pass = [*users_passes(self._patches), *passes]
        planned: list[Graph] = []

        def hook(graph: Graph) -> None:
            for each in every_pass:
                each(graph)
            planned.append(graph)

        try:
            with config.patch(post_grad_custom_pre_pass=hook):
                wrapper = Wrapper(module, inputs, settings, self._target)
        except Exception as error:
            if module.graph not in planned:  # The fault is that of a pass.
                raise
            cause = _first_line(str(error))
        else:
            graphs = (each.graph for each in module.modules() if isinstance(each, GraphModule))
            if not any(_reads_values(node) for graph in graphs for node in graph.nodes):
                if module.graph.find_nodes(op="call_function", target=torch.ops.higher_order.cond):
                    self._note("the totals follow torch.cond's true branch; the kernels are those of both")
                return wrapper
            cause = "what it runs depends on a tensor's values; a loop's body counts once"
        self._note(
            f"Inductor's plan for a graph is unknown, so its launches are estimated from its ops ({cause})"
        )
        return Unscheduled(module.graph)

    def _run(
        self, ours: Runnable, inductors: Runnable, arguments: list[Any], devices: list[Any]
    ) -> list[Any]:
        """Each side gets stand-ins for the arguments, which hold the memory that its own `Usage` knows of."""
        sides = {self.result.ours: ours, self.result.inductors: inductors}
        with _disable_current_modes():
            given = {usage: [_stand_in(value, usage) for value in arguments] for usage in sides}
            arguments.clear()
            results = {usage: side.run(given[usage], usage) for usage, side in sides.items()}
        outputs = []
        for position, value in enumerate(results[self.result.ours]):
            if isinstance(value, Tensor):
                value = layout_of(value, devices[position])
                for usage in sides:
                    usage.share(results[usage][position], value)
            outputs.append(value)
        return outputs

    def _note_eager(self, func: Any, args: Sequence[Any], kwargs: Mapping[str, Any], result: Any) -> None:
        self.result.inductors.note_call(func, args, kwargs, result)
        cost = self.result.ours.note_call(func, args, kwargs, result)
        if cost and func.overloadpacket.__name__ in MATMUL_OPS:
            left = Declined(str(func), "it runs outside any graph", users_line(traceback.extract_stack()))
            backward = torch._C._current_graph_task_id() >= 0
            breaks = [*(breaks_so_far() - self._earlier_breaks), "a function is not compiled"]
            self._note(
                f"torch.compile leaves part of this call to eager, where neither compiler sees it "
                f"({_first_line(breaks[0])}); TORCH_LOGS=graph_breaks says more"
            )
            details = {
                "module": _running_module(),
                "backward": backward,
                "predicted_us": cost.us,
                **operands_described(args),
            }
            self.result.declined.append(replace(left, **details))

    def forget(self) -> None:
        """Undo what would affect the user's later calls: Dynamo's record of frames, and fake state."""
        for code in filter(None, (reference() for reference in self.frames.seen)):
            reset_code(code)
        self._optimizers.restore()
        seen_eagerly = self.mode.fake_tensor_converter.meta_converter.describer.lookup_tensor
        for tensor in (*seen_eagerly, *self._leaves.values()):
            if tensor.is_leaf and isinstance(tensor.grad, FakeTensor):
                tensor.grad = None


def _launches_in(graph: Graph, backward: bool) -> Iterator[TracedLaunch]:
    for node in graph.nodes:
        if node.target is op.LAUNCH:
            where = source_line(node), module_path(node), backward
            yield TracedLaunch(
                op.loads(node.args[0]), *where, node.meta[INDUCTORS_US], node.meta.get(NOT_FUSED, ())
            )


def _stand_in(value: Any, usage: Usage) -> Any:
    return usage.share(value, layout_of(value, _META)) if isinstance(value, Tensor) else value


def _first_line(text: str) -> str:
    return text.strip().partition("\n")[0]


def _running_module() -> str:
    """The path of the innermost module on Python's stack, below the outermost."""
    owners = (frame.f_locals.get("self") for frame, _ in traceback.walk_stack(None))
    modules = [owner for owner in owners if isinstance(owner, torch.nn.Module)]
    paths = {module: path for path, module in modules[-1].named_modules()} if modules else {}
    return paths.get(modules[0], "").removeprefix("_orig_mod.") if modules else ""


def _is_real(value: Any) -> bool:
    """Such as a parameter, which the function reaches without its being an argument."""
    return isinstance(value, Tensor) and not isinstance(value, FakeTensor)


def _device_of(output: Any) -> torch.device:
    return getattr(getattr(output, "meta", {}).get("val"), "device", torch.device("cpu"))


def _reads_values(node: Any) -> bool:
    has_unknown_sizes = bool(node.meta.get("unbacked_bindings"))
    return has_unknown_sizes or node.target is torch.ops.higher_order.while_loop
