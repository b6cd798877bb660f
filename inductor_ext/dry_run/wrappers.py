"""Have Inductor schedule a graph and write its wrapper, and go through that wrapper without launching.

The wrapper is the record of what Inductor fused, and of which buffers it reuses and when it frees them.
It runs here on meta tensors, with each kernel replaced by a note of its cost.
"""

import collections
import contextlib
import functools
import math
import operator
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import SimpleNamespace
from typing import Any, Protocol
from unittest import mock

import sympy
import torch
from torch import Tensor
from torch._inductor.async_compile import AsyncCompile
from torch._inductor.codegen.triton import TritonScheduling
from torch._inductor.codegen.wrapper import PythonWrapperCodegen
from torch._inductor.compile_fx import compile_fx_inner
from torch._inductor.dependencies import MemoryDep
from torch._inductor.graph import GraphLowering
from torch._inductor.virtualized import V
from torch.fx import Graph, GraphModule, Node, map_arg
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from inductor_ext.dry_run.usage import OurLaunch, Usage
from inductor_ext.fx.nodes import fake
from inductor_ext.fx.pointwise import is_pointwise
from inductor_ext.fx.reductions import is_reduction
from inductor_ext.kernel import Kernel
from inductor_ext.plan.calls import Cost
from inductor_ext.region import op
from inductor_ext.region.candidate import hint
from schedules import reduction
from schedules.target import Target
from schedules.times import streaming_us

WITHOUT_A_DEVICE = {
    **dict.fromkeys(("max_autotune", "max_autotune_gemm", "max_autotune_pointwise"), False),
    **dict.fromkeys(("shape_padding", "benchmark_fusion", "benchmark_combo_kernel"), False),
    **dict.fromkeys(("triton.autotune_at_compile_time", "triton.cudagraphs", "triton.multi_kernel"), False),
    **dict.fromkeys(("fx_graph_cache", "fx_graph_remote_cache", "cpp_wrapper", "trace.enabled"), False),
    **dict.fromkeys(("size_asserts", "alignment_asserts", "nan_asserts", "benchmark_harness"), False),
}
"""Inductor's settings under which it times nothing, and caches nothing."""
_META = torch.device("meta")
_WITHOUT_RNG_STATE: dict[str, Any] = {
    "run_and_save_rng_state": lambda op, *args, **kwargs: (torch.empty(0, device=_META), op(*args, **kwargs)),
    "run_with_rng_state": lambda state, op, *args, **kwargs: op(*args, **kwargs),
}
"""Checkpointing replays a random op from its generator's state, and meta tensors have no generator."""
_LOOP_OVER_A_ROW = re.compile(r"^ *for r0_offset in ", re.MULTILINE)

Number = Callable[[Any], int]
"""Gives the value of a symbolic size."""


class Runnable(Protocol):
    def run(self, arguments: list[Any], usage: Usage) -> Sequence[Any]:
        """Takes the arguments out of their list, so that each is freed after its last use."""


class Wrapper:
    def __init__(
        self, module: GraphModule, inputs: Sequence[Any], settings: Mapping[str, Any], target: Target
    ) -> None:
        """`settings` are those that Inductor's inner compile takes. The graph is used up."""
        self._target, self._namespace = target, dict[str, Any]()
        self._costs: dict[str, Callable[[Number], Cost]] = {}
        self._size_inputs = {i: x.node.expr for i, x in enumerate(inputs) if isinstance(x, torch.SymInt)}
        self._sizes: dict[sympy.Expr, int] = {}
        self._usage = Usage(target)
        settings = {**settings, "cudagraphs": None}
        with self._instead_of_compiling():
            compiled = compile_fx_inner(module, inputs, **settings)
        self._namespace.setdefault("call", compiled)  # A graph with no ops gets no wrapper.

    @contextlib.contextmanager
    def _instead_of_compiling(self) -> Iterator[None]:
        define = TritonScheduling.define_kernel

        def defined(scheduling: Any, source: str, *args: Any, **kwargs: Any) -> str:
            name = define(scheduling, source, *args, **kwargs)
            self._shape_env = V.graph.sizevars.shape_env
            self._costs.setdefault(name, _cost_of(name, source, V.graph.scheduler.current_node, self._target))
            return name

        def triton_kernel(compiler: Any, name: str, *args: Any, **kwargs: Any) -> Any:
            return SimpleNamespace(run=functools.partial(self._launch_inductors, name))

        with (
            mock.patch.object(TritonScheduling, "define_kernel", defined),
            # From torch 2.16 a wrapper would define its kernels as code, and not through `AsyncCompile`.
            mock.patch.object(
                PythonWrapperCodegen, "defines_triton_kernels_as_code", lambda _: False, create=True
            ),
            mock.patch.object(GraphLowering, "compile_to_module", lambda graph: self._load(graph)),
            mock.patch.multiple(
                AsyncCompile,
                triton=triton_kernel,
                cpp_pybinding=lambda *args: lambda *tensors: None,
                wait=lambda *args: None,
            ),
        ):
            yield

    def _load(self, graph: GraphLowering) -> SimpleNamespace:
        names = self._namespace
        names["__name__"] = "inductor_ext_wrapper"
        exec(graph.codegen()[0].value, names)
        names |= {name: layout_of(tensor, _META) for name, tensor in graph.constants.items()}
        names |= {
            name: functools.partial(self._launch_ours, kernel)
            for name, kernel in names.items()
            if isinstance(kernel, Kernel)
        }
        names |= {
            "empty_strided_cuda": lambda *layout: torch.empty_strided(
                *layout[:2], dtype=layout[2], device=_META
            ),
            "reinterpret_tensor": _reinterpreted,
            "device": lambda *args, **kwargs: _META,
            "get_raw_stream": lambda index: 0,
            **dict.fromkeys(("copy_if_misaligned", "copy_misaligned"), lambda tensor: tensor),
        }
        return SimpleNamespace(call=names["call"], __file__="")

    def _launch_ours(self, kernel: Kernel, tensors: Sequence[Tensor], sizes: tuple[int, ...]) -> None:
        self._usage.ours.append(OurLaunch(kernel.spec, sizes, kernel.signals_early))

    def _launch_inductors(self, name: str, *args: Any, **kwargs: Any) -> None:
        """A kernel that the scheduler did not make is the user's own."""
        unknown = Cost(name, 0, streaming_us(0, self._target), is_priced=False)
        self._usage.costs.append(self._costs[name](self._number) if name in self._costs else unknown)

    def _number(self, size: Any) -> int:
        """A symbolic size in this call, or else in the call that was traced."""
        return hint(self._shape_env.create_symintnode(sympy.sympify(size).subs(self._sizes), hint=None))

    def run(self, arguments: list[Any], usage: Usage) -> Sequence[Any]:
        self._usage = usage
        self._sizes = {size: arguments[i] for i, size in self._size_inputs.items() if size.is_Symbol}
        with (
            mock.patch.object(torch.cuda, "_DeviceGuard", contextlib.nullcontext),
            mock.patch.object(torch.cuda, "set_device", lambda device: None),
            mock.patch.multiple(torch.ops.higher_order, **_WITHOUT_RNG_STATE),
            _Noting(usage),
        ):
            return self._namespace["call"](arguments)


class Unscheduled:
    """In place of a wrapper that cannot be written or followed: a launch for each of a graph's ops.

    Those that Inductor would surely fuse are left out, or its side would look far slower than it is.
    """

    def __init__(self, graph: Graph) -> None:
        self._graph = graph

    def run(self, arguments: list[Any], usage: Usage) -> Sequence[Any]:
        values: dict[Any, Any] = {}
        for node in self._graph.nodes:
            args, kwargs = map_arg((node.args, node.kwargs), values.get)
            values[node] = tree_map_only(Tensor, functools.partial(layout_of, device=_META), fake(node))
            if node.target is op.LAUNCH:
                usage.ours.append(OurLaunch(op.loads(args[0]), tuple(map(hint, args[2]))))
                for tensor in values[node]:
                    usage.allocate(tensor)
            elif isinstance(node.target, torch._ops.OpOverload) and not _fuses_into_readers(node):
                usage.note_call(node.target, args, kwargs, values[node])
            elif node.op == "get_attr":
                inner = operator.attrgetter(node.target)(self._graph.owning_module)
                if isinstance(inner, GraphModule):
                    Unscheduled(inner.graph).run([], usage)
        arguments.clear()
        return tree_map_only(torch.SymInt, hint, args[0])


def _fuses_into_readers(node: Node) -> bool:
    return is_pointwise(node) and all(is_pointwise(each) or is_reduction(each) for each in node.users)


class _Noting(TorchDispatchMode):
    def __init__(self, usage: Usage) -> None:
        super().__init__()
        self._usage = usage

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """A call that is given its output needs no running, and may have no kernel for meta tensors."""
        if func is torch.ops.aten._local_scalar_dense.default:
            return True  # The wrapper asks which branch of a `torch.cond` to take.
        kwargs = kwargs or {}
        result = kwargs["out"] if "out" in kwargs else func(*args, **kwargs)
        self._usage.note_call(func, args, kwargs, result)
        return result


def layout_of(tensor: Tensor, device: torch.device) -> Tensor:
    """A new tensor of the same sizes, strides and offset."""
    shape, strides = ([*map(hint, sizes)] for sizes in (tensor.shape, tensor.stride()))
    span = hint(tensor.untyped_storage().nbytes()) // tensor.element_size()
    memory = torch.empty(span, dtype=tensor.dtype, device=device)
    return memory.as_strided(shape, strides, hint(tensor.storage_offset())).detach()


def _reinterpreted(tensor: Tensor, shape: Sequence[int], strides: Sequence[int], offset: int = 0) -> Tensor:
    return tensor.new_empty(0).set_(
        tensor.untyped_storage(), tensor.storage_offset() + offset, shape, strides
    )


def _cost_of(name: str, source: str, node: Any, target: Target) -> Callable[[Number], Cost]:
    """One of the scheduler's fused nodes. Its reductions are priced by the model that prices ours."""
    (reads, writes), is_template = _touched(node), node.is_template()
    passes = max(len(_LOOP_OVER_A_ROW.findall(source)), 1)
    reduced_shape = node.group[1] if node.is_reduction() and not is_template else None

    def at(number: Number) -> Cost:
        read_bytes, written_bytes = (
            sum(min(number(count), number(whole)) * size for count, whole, size in buffers)
            for buffers in (reads, writes)
        )
        moved_bytes = read_bytes + written_bytes
        us = streaming_us(moved_bytes, target)
        if reduced_shape:
            rows, columns = (max(number(extent), 1) for extent in reduced_shape)
            read, written = (round(each / (rows * columns)) for each in (read_bytes, written_bytes))
            problem = reduction.Reduction(rows, columns, max(read, 1), written, passes=passes)
            us = max(us, reduction.predict_us(problem, None, target))
        return Cost(name, moved_bytes, us, is_priced=not is_template)

    return at


def _touched(node: Any) -> Iterator[list[tuple[sympy.Expr, sympy.Expr, int]]]:
    """The buffers that are read, and then those written: each one's accesses, elements and item size.

    Inductor's own figure counts the whole of a table that a fused node only picks rows from.
    """
    graph = V.graph
    stays_in_registers = functools.partial(
        graph.scheduler.can_buffer_be_removed_through_fusion, fused_node_names=node.get_operation_names()
    )
    stored = [access for access in node.read_writes.writes if not stays_in_registers(access.name)]
    for accesses in (node.read_writes.reads, stored):
        counts = collections.defaultdict[str, sympy.Expr](int)
        for access in (each for each in accesses if isinstance(each, MemoryDep)):
            counts[access.name] += math.prod(access.size) if access.is_indirect() else access.get_numel()
        yield [
            (count, graph.get_numel(name), graph.get_dtype(name).itemsize) for name, count in counts.items()
        ]
