"""Keep questions about dynamic sizes from tying down the tensors that they ask."""

import contextlib

from inductor_ext.errors import Unsupported
from inductor_ext.fx.nodes import SIZE_QUERIES, op_name
from inductor_ext.plan.workspace import Workspace


def calculate_sizes(workspace: Workspace) -> None:
    """Otherwise a region would store a value only for its size to be read, or need that size to be launched.

    y = view(mm(x, w), [b, -1, n]); sym_size(y, 1)  ->  rows // b
    """
    for node in list(workspace.graph.nodes):
        if op_name(node) in SIZE_QUERIES and node.all_input_nodes[0].op != "placeholder":
            with contextlib.suppress(Unsupported):  # A size that depends on data first appears in a tensor.
                workspace.surgeon.ask_earlier(node)
