"""Shift a short window in place, as a causal convolution's step does with its state.

    window.copy_(cat([window, x], -1)[..., 1:])  ->  a block loads whole rows, waits, and stores them

Inductor needs a copy, and two launches or more, because its threads would overwrite each other's inputs.
"""

import contextlib

import torch
from torch.fx import Node

from inductor_ext.errors import Unsupported
from inductor_ext.fx.matmuls import is_matmul
from inductor_ext.fx.nodes import fake, is_tensor, op_name, scope_of, size_bytes, tensor_inputs
from inductor_ext.fx.placement import COLUMN, ROW
from inductor_ext.fx.sizes import Sizes
from inductor_ext.fx.translator import Translator
from inductor_ext.fx.views import final_readers, view_source
from inductor_ext.plan.decision import decide
from inductor_ext.plan.growth.neighbours import space_of
from inductor_ext.plan.proposal import Change, Price, Proposal
from inductor_ext.plan.workspace import Workspace
from inductor_ext.region.reach import reachable
from schedules import margins
from schedules.copy import WIDEST_BLOCK
from schedules.times import streaming_us

aten = torch.ops.aten


def take_windows(workspace: Workspace) -> None:
    if workspace.options.batch_invariant:  # That takes only what has a sum, and so an order to keep.
        return
    for write in workspace.graph.find_nodes(op="call_function", target=aten.copy_.default):
        window, new = write.args[:2]
        if is_tensor(new) and len(new.users) == 1 and _is_a_window(window, new, write, workspace):
            with contextlib.suppress(Unsupported):
                proposal = _proposal(workspace, window, new)
                write.prepend(new)  # The launch goes there, so every other reader sees the old window.
                decide(workspace, proposal)


def _is_a_window(window: Node, source: Node, write: Node, workspace: Workspace) -> bool:
    """An input with rows that fit a tile, which nothing else writes, and which is read before this write."""
    old, new = fake(window), fake(source)
    if window.op != "placeholder" or scope_of(write) or not old.ndim:
        return False
    is_short = isinstance(old.shape[-1], int) and old.shape[-1] <= WIDEST_BLOCK and old.is_contiguous()
    readers = set(final_readers(window.users)) - {write}
    are_earlier = all(workspace.fusion.together(window, x) and x < write for x in readers)
    return is_short and are_earlier and (old.dtype, str(old.shape)) == (new.dtype, str(new.shape))


def _proposal(workspace: Workspace, window: Node, new: Node) -> Proposal:
    def only_moves(node: Node) -> bool:
        is_a_move = view_source(node) or op_name(node) in ("cat", "clone", "convert_element_type")
        is_usable = op_name(node) == "copy" or (is_a_move and workspace.fusion.computable(node))
        return bool(is_usable) and workspace.fusion.together(window, node)

    inside = set(filter(only_moves, reachable([new], lambda x: tensor_inputs(x) if only_moves(x) else ())))
    if not (new in inside and any(op_name(node) == "cat" for node in inside)):
        raise Unsupported("it is no shift")
    sizes = Sizes()
    space, index = space_of(window, [fake(window).ndim - 1], sizes)
    translator = Translator(space, ROW, sizes, inside)
    translator.store(sizes.tensor(window), translator.value(new, index), (ROW, COLUMN), (), index)
    if {at[:-1] for at in translator.indices_of(window)} != {index[:-1]}:
        raise Unsupported("it reads other rows, which other blocks may have overwritten")
    candidate = translator.candidate("copy").updating(window, 0)
    if not all(x is window or _keeps_its_value(x, workspace) for x in candidate.inputs):
        raise Unsupported("what it appends may have been overwritten by then")
    change, pricing = Change(), workspace.pricing(new)
    change.replace([new], change.launch(candidate, [new]))
    is_joined_anyway = any(not inside.issuperset(x.users) for x in inside if op_name(x) == "cat")
    copies_us = (1 if is_joined_anyway else 2) * streaming_us(2 * size_bytes(window), pricing.target)
    return Proposal(change, Price(pricing.us(change), copies_us, margins.LEVEL))


def _keeps_its_value(node: Node, workspace: Workspace) -> bool:
    """A product, a result of ours or an input that is only read. Inductor may make another op an alias."""
    if node.op == "placeholder":
        return all(workspace.fusion.together(node, reader) for reader in final_readers(node.users))
    return is_matmul(node) or not workspace.launches.keys().isdisjoint(node.all_input_nodes)
