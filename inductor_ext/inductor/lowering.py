"""Lower the launch op: Inductor allocates the outputs, and one line of the wrapper calls the kernel."""

import functools
import hashlib
import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch._inductor import config, ir, lowering
from torch._inductor.codegen.wrapper import MemoryPlanningLine, WrapperLine
from torch._inductor.virtualized import V
from torch.fx import Graph

from inductor_ext.fx.nodes import fake
from inductor_ext.inductor.reuse import allocate_outputs
from inductor_ext.region import op
from inductor_ext.region.candidate import hint
from inductor_ext.region.index import ONE
from inductor_ext.region.notation import evaluate
from inductor_ext.region.region import Region

_IDLE_LINES = {
    *("FreeLine", "LineContext", "CommentLine"),
    *("SizeAssertLine", "AssertSizeStrideLine", "GroupedAssertSizeStrideLine", "AssertAlignmentLine"),
}
"""By name, since each release of torch has others. Any line that is not known counts as a launch."""


class LaunchKernel(ir.ExternKernel):
    """To the scheduler, a kernel that reads its inputs and overwrites its outputs."""

    def __init__(
        self, spec: str, inputs: Sequence[Any], outputs: Sequence[Any], sizes: Sequence[Any]
    ) -> None:
        layout = ir.NoneLayout(device=outputs[0].get_device())
        super().__init__(None, layout, self.unwrap_storage([*inputs, *outputs]), constant_args=tuple(sizes))
        self.spec = spec
        self.mutation_outputs = [ir.MutationOutput(layout, output, self) for output in outputs]
        V.graph.register_operation(self)

    def get_outputs(self) -> list[ir.Buffer]:
        return list(self.mutation_outputs)

    def get_device(self) -> torch.device | None:
        return self.layout.get_device()

    def codegen(self, wrapper: Any) -> None:
        # Specs of one region differ when they are for different chips or sizes.
        name = f"{op.loads(self.spec).name}_{hashlib.sha256(self.spec.encode()).hexdigest()[:4]}"
        _define(wrapper, name, f"inductor_ext.kernel.Kernel({self.spec!r})")
        region = op.loads(self.spec).region
        given = allocate_outputs(region, self.inputs, wrapper)
        tensors = "".join(f"{tensor.codegen_reference()}, " for tensor in given)
        sizes = "".join(f"{wrapper.codegen_python_sizevar(size)}, " for size in self.constant_args)
        extents = _in_graph(region, self.constant_args, region.extents.values())
        if all(V.graph.sizevars.statically_known_gt(x, 0) for x in extents):  # Or it might not be launched.
            _let_the_last_launch_signal_early(wrapper)
        wrapper.writeline(_LaunchLine(name, f"({tensors.rstrip()}), ({sizes.rstrip()})"))


@dataclass
class _LaunchLine(WrapperLine):
    kernel: str
    arguments: str

    def codegen(self, code: Any) -> None:
        code.writeline(f"{self.kernel}({self.arguments})")


def _define(wrapper: Any, name: str, value: str) -> None:
    defined = vars(wrapper).setdefault("inductor_ext_kernels", set())
    if not defined:
        wrapper.header.writeline("import inductor_ext.kernel")
    if name not in defined:
        defined.add(name)
        wrapper.header.writeline(f"{name} = {value}")


def _let_the_last_launch_signal_early(wrapper: Any) -> None:
    """If it is ours, and is sure to be followed by the one that is being written.

    After an early signal any number of kernels may be open. Ours all wait before they load. Another's may
    load at once what was written two launches back, so the launch ahead of it waits before it signals.
    The lines are in their final order, each partition has its own, and a change of stream is one of them.
    """
    last = next(itertools.filterfalse(_launches_nothing, reversed(wrapper.lines)), None)
    if isinstance(last, _LaunchLine):
        _define(wrapper, f"{last.kernel}_early", f"{last.kernel}.signalling_early()")
        last.kernel += "_early"


def _launches_nothing(line: Any) -> bool:
    if isinstance(line, str):
        return line.startswith(("#", "assert_size_stride", "assert_alignment"))
    return isinstance(line, MemoryPlanningLine) or type(line).__name__ in _IDLE_LINES


@lowering.register_lowering(op.LAUNCH, type_promotion_kind=None)
def _lower(spec: str, inputs: list[Any], sizes: list[Any]) -> list[Any]:
    region, sizes = op.loads(spec).region, [sympy.sympify(size) for size in sizes]
    in_graph = functools.partial(_in_graph, region, sizes)
    inputs, destinations = inputs[: len(region.inputs)], iter(inputs[len(region.inputs) :])
    # The addresses were computed from these strides, so Inductor must not pad or reorder them.
    inputs = [
        ir.ExternKernel.require_exact_strides(ir.ExternKernel.realize_input(given), in_graph(tensor.strides))
        for given, tensor in zip(inputs, region.inputs, strict=True)
    ]
    device = inputs[0].get_device()
    # Inductor would launch a kernel to fill an empty tensor of no dimensions, so that gets one.
    # The `copy_` that follows a write in place finds that its source is its destination, and does nothing.
    outputs = [
        next(destinations)
        if tensor.in_place
        else lowering.empty_strided(
            in_graph(tensor.shape or (ONE,)),
            in_graph(tensor.strides or (ONE,)),
            dtype=tensor.dtype.in_torch,
            device=device,
        )
        for tensor in region.outputs
    ]
    LaunchKernel(spec, inputs, outputs, sizes)
    pairs = zip(outputs, region.outputs, strict=True)
    return [output if tensor.shape else lowering.view(output, []) for output, tensor in pairs]


def _in_graph(region: Region, sizes: Sequence[Any], exprs: Iterable[sympy.Expr]) -> list[sympy.Expr]:
    """Expressions of a region, in the sizes of Inductor's graph."""
    values = region.bind([V.graph.sizevars.shape_env.create_symintnode(size, hint=None) for size in sizes])
    results = (evaluate(expr, values) for expr in exprs)
    return [sympy.Integer(each) if isinstance(each, int) else each.node.expr for each in results]


def keep_strides(graph: Graph) -> None:
    """Inductor pads long rows that it saves or gives to the library, and would copy them back for us."""
    for launch in graph.find_nodes(op="call_function", target=op.LAUNCH):
        for node in launch.args[1]:
            strides = (x for x in map(hint, fake(node).stride()) if x > config.padding_stride_threshold)
            if any(x * fake(node).element_size() % config.padding_alignment_bytes for x in strides):
                node.meta["dislike_padding"] = True
