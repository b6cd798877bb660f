"""Lower the launch op: Inductor allocates the outputs, and one line of the wrapper calls the kernel."""

import hashlib
from collections.abc import Sequence
from typing import Any

import sympy
import torch
from torch._inductor import ir, lowering
from torch._inductor.virtualized import V

from inductor_ext.inductor.reuse import with_buffers_reused
from inductor_ext.region import op
from inductor_ext.region.index import ONE
from inductor_ext.region.notation import evaluate


class Launch(ir.ExternKernel):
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
        defined = vars(wrapper).setdefault("inductor_ext_kernels", set())
        if not defined:
            wrapper.header.writeline("import inductor_ext.kernel")
        if name not in defined:
            defined.add(name)
            wrapper.header.writeline(f"{name} = inductor_ext.kernel.Kernel({self.spec!r})")
        given = with_buffers_reused(op.loads(self.spec).region, self.inputs, wrapper)
        tensors = "".join(f"{tensor.codegen_reference()}, " for tensor in given)
        sizes = "".join(f"{wrapper.codegen_python_sizevar(size)}, " for size in self.constant_args)
        wrapper.writeline(f"{name}(({tensors.rstrip()}), ({sizes.rstrip()}))")


@lowering.register_lowering(op.LAUNCH, type_promotion_kind=None)
def _lower(spec: str, inputs: list[Any], sizes: list[Any]) -> list[Any]:
    region, sizes = op.loads(spec).region, [sympy.sympify(size) for size in sizes]
    values = region.bind([V.graph.sizevars.shape_env.create_symintnode(size, hint=None) for size in sizes])

    def in_graph(exprs: Sequence[sympy.Expr]) -> list[sympy.Expr]:
        results = (evaluate(expr, values) for expr in exprs)
        return [sympy.Integer(each) if isinstance(each, int) else each.node.expr for each in results]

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
    Launch(spec, inputs, outputs, sizes)
    pairs = zip(outputs, region.outputs, strict=True)
    return [output if tensor.shape else lowering.view(output, []) for output, tensor in pairs]
