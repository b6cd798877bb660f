"""Small questions about FX nodes."""

import math
import re
from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import Node

from inductor_ext.region.candidate import hint

LOOKUPS = ("embedding", "gather")
COLLECTIVES = ("_c10d_functional", "_c10d_functional_autograd", "c10d", "_dtensor")
"""The namespaces of ops that communicate."""


def op_name(node: Node) -> str:
    """`add` for every overload of `aten.add`, and nothing for what is not one of torch's own ops."""
    target = node.target
    if isinstance(target, torch._ops.OpOverload) and target.namespace in ("aten", "prims"):
        return target.overloadpacket.__name__
    return ""


def fake(node: Node) -> Any:
    """The fake tensor, or symbolic number, that stands for a node's result."""
    return node.meta.get("val")


def is_tensor(argument: object) -> bool:
    return isinstance(argument, Node) and isinstance(fake(argument), torch.Tensor)


def tensor_inputs(node: Node) -> Iterator[Node]:
    return (
        source for source in node.all_input_nodes if isinstance(fake(source), torch.Tensor | list | tuple)
    )


def arguments(node: Node) -> dict[str, Any]:
    """An op's arguments by the names in its schema, defaults included."""
    assert isinstance(node.target, torch._ops.OpOverload)
    named = {}
    for position, parameter in enumerate(node.target._schema.arguments):
        given = position < len(node.args) and not parameter.kwarg_only
        default = node.kwargs.get(parameter.name, parameter.default_value)
        named[parameter.name] = node.args[position] if given else default
    return named


def element_count(node: Node) -> int:
    return math.prod(map(hint, fake(node).shape)) if is_tensor(node) else 0


def size_bytes(node: Node) -> int:
    return element_count(node) * fake(node).element_size()


def source_line(node: Node) -> str:
    """`file:line: code` of the innermost frame outside torch that led to a node."""
    frames = re.findall(r'File "(.+)", line (\d+), in .*\n(?!\s*File ")\s*(.*)', node.stack_trace or "")
    own = [frame for frame in frames if not frame[0].startswith(torch.__path__[0] + "/")]
    if frames:
        return "{}:{}: {}".format(*(own or frames)[-1])
    modules = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
    return f"module {modules[-1]}" if modules else "unknown source line"
