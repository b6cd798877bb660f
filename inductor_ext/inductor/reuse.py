"""Allocate a launch's outputs, in the buffers of inputs that die there if it can, as Inductor does."""

import collections
from collections.abc import Sequence
from typing import Any

from torch._inductor import config, ir
from torch._inductor.codegen.wrapper import AllocateLine, FreeIfNotReusedLine, can_match_buffer_size
from torch._inductor.virtualized import V

from inductor_ext.fx.nodes import scope_of
from inductor_ext.region.region import Region
from inductor_ext.transforms.overwriting import overwritable

_OWN_THEIR_MEMORY = (ir.ComputedBuffer, ir.ExternKernelOut, ir.TemplateBuffer, ir.DonatedBuffer)
_BORROWED = (ir.NonOwningLayout, ir.MutationLayoutSHOULDREMOVE, ir.CommBufferLayout)


def allocate_outputs(region: Region, tensors: Sequence[Any], wrapper: Any) -> list[Any]:
    """The launch's inputs and outputs, with each overwritten input now known by its output's name.

    This runs while the wrapper is written, since only the scheduler knows where a buffer dies.

    Inductor has allocated each output already, on the stream and in the memory pool of whatever came before
    the launch. That line is withdrawn, and written again here unless an input's buffer takes its place.
    """
    tensors = list(tensors)
    buffers = [_buffer_named(tensor.get_name()) for tensor in tensors]
    allocations = {
        position: line
        for position, output in enumerate(region.outputs, len(region.inputs))
        if not output.in_place and (line := _withdraw_allocation(buffers[position], wrapper))
    }
    may_reuse = config.inplace_buffers and not any(map(_may_alias, buffers))
    for output, source in overwritable(region) if may_reuse else ():
        position = len(region.inputs) + output
        old, new = buffers[source], buffers[position]
        is_spare = sum(each is old for each in buffers) == 1 and _dies_here(old) and wrapper.can_reuse(old)
        fits = is_spare and tensors[source].get_layout().offset == 0 and can_match_buffer_size(old, new)
        if fits and allocations.pop(position, None):
            wrapper.codegen_inplace_reuse(old, new)
            tensors[source] = tensors[position]
    # Memory planning reuses a buffer by the steps that its lines note, and those have to be in order.
    frees = (line for line in reversed(wrapper.lines) if isinstance(line, FreeIfNotReusedLine))
    last_free = next((line.scheduler_node_index for line in frees), -1)
    for line in allocations.values():
        line.scheduler_node_index = max(line.scheduler_node_index, last_free + 1)
        wrapper.lines.append(line)
    return tensors


def _buffer_named(name: str) -> Any:
    return V.graph.graph_inputs_original.get(name) or V.graph.get_buffer(name)


def _may_alias(buffer: Any) -> bool:
    is_special = isinstance(buffer.get_output_spec(), _BORROWED)
    return is_special or bool(buffer.get_inputs_that_alias_output())


def _dies_here(buffer: Any) -> bool:
    """The last use in the wrapper's text is the last in time only if all uses are on one stream.

    They must also share a memory pool, or the output would lie in another than the user chose.
    """
    scheduler: Any = V.graph.scheduler
    name = buffer.get_name()
    if not (isinstance(buffer, _OWN_THEIR_MEMORY) and name in scheduler.current_node.last_usage):
        return False
    if "inductor_ext_scopes" not in vars(scheduler):
        scheduler.inductor_ext_scopes = _scopes_of_buffers(scheduler)
    return len(scheduler.inductor_ext_scopes[name]) == 1


def _scopes_of_buffers(scheduler: Any) -> dict[str, set[object]]:
    """For each buffer, the streams and pools of all that write or read it, under any of its names."""
    scopes = collections.defaultdict[str, set[object]](set)
    for name in V.graph.graph_inputs_original:
        scopes[name].add(frozenset())
    for kernel in scheduler.nodes:
        found = {scope_of(origin) for part in kernel.get_nodes() for origin in part.node.get_origins()}
        for name in kernel.used_or_aliased_buffer_names():
            scopes[scheduler.mutation_real_name.get(name, name)] |= found
    return scopes


def _withdraw_allocation(buffer: Any, wrapper: Any) -> AllocateLine | None:
    """None if it is allocated in another partition of the graph."""
    for position in reversed(range(len(wrapper.lines))):
        if isinstance(line := wrapper.lines[position], AllocateLine) and line.node is buffer:
            return wrapper.lines.pop(position)
    return None
