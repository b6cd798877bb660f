"""Let a reduction's kernel write a state's new value over the old one, as a recurrent layer's step does.

new = state * decay + k * delta;  state.copy_(new);  (new * q).sum(-2)  ->  one read and one write
"""

from collections.abc import Collection

from torch.fx import Node

from inductor_ext.fx.nodes import SIZE_QUERIES, fake, op_name
from inductor_ext.fx.sizes import Sizes
from inductor_ext.fx.views import final_readers, view_base
from inductor_ext.region.candidate import Candidate
from inductor_ext.transforms.overwriting import may_update


def with_states_in_place(
    candidate: Candidate[Node], outputs: list[Node], inside: Collection[Node], sizes: Sizes
) -> tuple[Candidate[Node], list[Node]]:
    """`inside` are the nodes that only this kernel computes. Also gives what each output now stands for."""
    outputs = list(outputs)
    for position, node in enumerate(outputs):
        if not (write := _only_write_of(node, inside)):
            continue
        state, new = write.all_input_nodes
        is_dense = fake(node).is_contiguous() and fake(state).is_contiguous()
        is_alike = is_dense and (fake(state).dtype, sizes.shape(state)) == (fake(new).dtype, sizes.shape(new))
        readers = {x for x in final_readers(state.users) if op_name(x) not in SIZE_QUERIES} - {write}
        is_private = state.op == "placeholder" and readers <= set(inside) and state in candidate.inputs
        is_read_once = not any(x is not state and view_base(x) is state for x in candidate.inputs)
        is_possible = is_alike and is_private and is_read_once
        if is_possible and may_update(candidate.region, position, candidate.inputs.index(state)):
            candidate, outputs[position] = candidate.updating(state, position), new
    return candidate, outputs


def _only_write_of(node: Node, inside: Collection[Node]) -> Node | None:
    """The `copy_` that is all that reads a node outside the kernel, perhaps reshaped."""
    readers, pending = [], list(node.users)
    while pending:
        if op_name(user := pending.pop()) in ("reshape", "view"):
            pending += user.users
        elif not (user in inside or all(x in inside for x in final_readers([user]))):
            readers.append(user)
    is_a_write = len(readers) == 1 and op_name(readers[0]) == "copy_" and len(readers[0].all_input_nodes) == 2
    return readers[0] if is_a_write else None
