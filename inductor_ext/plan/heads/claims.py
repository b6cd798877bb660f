"""Spare each head's memory: by reducing it in its epilogue, in pieces, or by overwriting it."""

from torch.fx import Node

from inductor_ext.errors import Unsupported
from inductor_ext.fx.matmuls import is_matmul
from inductor_ext.fx.nodes import (
    element_count,
    fake,
    is_of_the_backward_pass,
    op_name,
    size_bytes,
    tensor_inputs,
)
from inductor_ext.fx.reductions import is_reduction
from inductor_ext.plan.heads.flat import Flat
from inductor_ext.plan.heads.frames import COLUMN_WRITES, SLICE_WRITES
from inductor_ext.plan.heads.head import Head
from inductor_ext.plan.heads.pieces import in_pieces
from inductor_ext.plan.heads.saving import IS_HEAD, KEPT, may_be_a_head
from inductor_ext.plan.heads.scoring import score
from inductor_ext.plan.workspace import Workspace
from schedules.units import VECTOR_BYTES, round_up


def take_heads(workspace: Workspace) -> None:
    for node in () if workspace.options.batch_invariant else reversed(list(workspace.graph.nodes)):
        is_saved_head = node.op == "placeholder" and IS_HEAD in node.meta
        if node._erased or node in workspace.declined or not (is_saved_head or may_be_a_head(node)):
            continue
        if workspace.options.chunk_loss and KEPT in node.meta:
            workspace.missed[node] = "loss", node.meta[KEPT]
        head = Head(node, workspace.fusion)
        with workspace.attempt():
            try:
                if head.readers and not head.obstacles:
                    (_in_one_kernel if is_saved_head else _spare)(head, workspace)
            except Unsupported as reason:
                workspace.missed[node] = "reduction", str(reason)
            if IS_HEAD in node.meta and not (is_saved_head or node._erased):
                _align_rows(node, workspace)


def _spare(head: Head, workspace: Workspace) -> None:
    is_wanted = workspace.options.chunk_loss and IS_HEAD in head.root.meta
    if head.statistics and not any(map(is_of_the_backward_pass, head.readers)):
        flat = Flat(head, workspace, max(head.readers))
        try:
            score(head, workspace, flat)
            return
        except Unsupported:
            if not is_wanted:
                raise
        finally:
            workspace.surgeon.erase_unused(flat.nodes)
    if is_wanted:
        in_pieces(head, workspace)


def _align_rows(head: Node, workspace: Workspace) -> None:
    """Give large saved logits the strides that their gradient will have, so that it can overwrite them."""
    logits, vector = fake(head), VECTOR_BYTES // fake(head).element_size()
    width, is_large = logits.shape[-1], size_bytes(head) > workspace.pricing(head).target.chip.l2_bytes
    if is_large and logits.ndim == 2 and isinstance(width, int) and width % vector:
        with logits.fake_mode:
            head.meta["val"] = logits.new_empty_strided(logits.shape, (round_up(width, vector), 1))
        workspace.wanted.add(head)  # The library's padded product would have to be copied.


def _in_one_kernel(head: Head, workspace: Workspace) -> None:
    """Let one kernel turn the saved logits into their gradient, in place.

    Where rows were sliced or a column was picked, the gradient is written into zeros, which Inductor stores.
    A total, such as the gradient of a scale, would have its terms stored too, unless it goes by rows.
    """
    gradients = list({member: None for reader, member in head.readers.items() if is_matmul(reader)})
    totals = head.totals
    if not (gradients and (totals or _has_a_scatter(head))):
        return
    flat = Flat(head, workspace, max([*gradients, *totals]))
    try:
        results = [flat.restored(flat.tile(x, head.members[x], None), x, head.members[x]) for x in gradients]
        by_rows = {total: flat.by_rows(total) for total in totals}
        results += (flat.result(sums, total, head.frame_read_by(total)) for total, sums in by_rows.items())
        workspace.surgeon.replace([*gradients, *totals], results)
        workspace.wanted.update(filter(is_reduction, flat.nodes))
    finally:
        workspace.surgeon.erase_unused(flat.nodes)


def _has_a_scatter(head: Head) -> bool:
    """Among all that its members are computed from and that is as wide."""
    pending, seen = list(head.members), set[Node](head.members)
    while pending:
        if op_name(node := pending.pop()) in (*SLICE_WRITES, *COLUMN_WRITES):
            return True
        fresh = {x for x in tensor_inputs(node) if element_count(x) >= element_count(node)} - seen
        pending += fresh
        seen |= fresh
    return False
