"""Give a launch's outputs the buffers of inputs that die there, as Inductor does for its own kernels."""

from collections.abc import Sequence
from typing import Any

from torch._inductor import config, ir
from torch._inductor.codegen.wrapper import AllocateLine, can_match_buffer_size
from torch._inductor.virtualized import V

from inductor_ext.region.region import Region
from inductor_ext.transforms.overwriting import overwritable

_OWN_THEIR_MEMORY = (ir.ComputedBuffer, ir.ExternKernelOut, ir.TemplateBuffer, ir.DonatedBuffer)
_BORROWED = (ir.NonOwningLayout, ir.MutationLayoutSHOULDREMOVE, ir.CommBufferLayout)


def with_buffers_reused(region: Region, tensors: Sequence[Any], wrapper: Any) -> list[Any]:
    """The launch's inputs and outputs, with each overwritten input now known by its output's name.

    This runs while the wrapper is written, since only the scheduler knows where a buffer dies.
    """
    launch = V.graph.scheduler.current_node
    assert launch is not None
    tensors, dying = list(tensors), launch.last_usage
    names = [tensor.get_name() for tensor in tensors]
    buffers: list[Any] = [V.graph.graph_inputs_original.get(x) or V.graph.get_buffer(x) for x in names]
    if not config.inplace_buffers or any(map(_may_alias, buffers)):
        return tensors
    for output, source in overwritable(region):
        position, name = len(region.inputs) + output, names[source]
        old, new = buffers[source], buffers[position]
        is_spare = name in dying and names.count(name) == 1 and isinstance(old, _OWN_THEIR_MEMORY)
        fits = is_spare and tensors[source].get_layout().offset == 0 and can_match_buffer_size(old, new)
        if fits and wrapper.can_reuse(old) and (allocation := _allocation_of(new, wrapper)):
            wrapper.lines[:] = (line for line in wrapper.lines if line is not allocation)
            wrapper.codegen_inplace_reuse(old, new)
            tensors[source] = tensors[position]
    return tensors


def _may_alias(buffer: Any) -> bool:
    is_special = isinstance(buffer.get_output_spec(), _BORROWED)
    return is_special or bool(buffer.get_inputs_that_alias_output())


def _allocation_of(buffer: Any, wrapper: Any) -> AllocateLine | None:
    """None if it has a buffer already, or is allocated in another partition of the graph."""
    lines = (line for line in reversed(wrapper.lines) if isinstance(line, AllocateLine))
    return next((line for line in lines if line.node is buffer), None)
