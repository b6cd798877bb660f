"""Keep a synchronisation of streams from counting as a reader of everything that comes before it."""

from typing import cast

from torch.fx import Node

from inductor_ext.plan.growth.fusion import is_control_dependency
from inductor_ext.plan.workspace import Workspace


def drop_implied_dependencies(workspace: Workspace) -> None:
    """torch orders a stream's wait after every earlier node, so a region would store each of its values.

    A node whose readers all come before the wait does so too, and need not be named.

    e = exp(x); s = sum(e); control_deps((e, s), wait)  ->  control_deps((s,), wait)
    """
    for wait in list(filter(is_control_dependency, workspace.graph.nodes)):
        earlier, operands = cast(tuple[Node, ...], wait.args[0]), wait.args[2:]
        ordered = {*earlier, wait}
        kept = tuple(
            node
            for node in earlier
            if node in operands or not (workspace.is_pure(node) and ordered.issuperset(node.users))
        )
        wait.update_arg(0, kept or earlier[:1])  # Inductor takes no empty list.
        workspace.surgeon.erase_unused(earlier)
