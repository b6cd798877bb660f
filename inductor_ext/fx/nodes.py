"""Small questions about FX nodes."""

import math
import os
import re
from collections.abc import Collection, Iterator, Sequence
from traceback import FrameSummary
from typing import Any

import torch
from torch.fx import Node

from inductor_ext.errors import Unsupported
from inductor_ext.fx.overloads import name_of
from inductor_ext.region.candidate import hint

LOOKUPS = ("embedding", "gather", "index")
SIZE_QUERIES = ("sym_size", "sym_stride")
"""They read none of a tensor's elements."""
COLLECTIVES = ("_c10d_functional", "_c10d_functional_autograd", "c10d", "_dtensor")
"""The namespaces of ops that communicate."""
ROUNDS = "low_precision_pointwise_barrier"
"""A key in a node's `meta`, and Inductor's own: even fused readers see its result rounded to its dtype."""
_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + "/"


def op_name(node: Node) -> str:
    """The key of a node's op in the tables, and nothing for what is not one of torch's own ops."""
    target = node.target
    if isinstance(target, torch._ops.OpOverload) and target.namespace in ("aten", "prims"):
        return name_of(target)
    return ""


def scope_of(node: Node) -> frozenset[tuple[str, Any]]:
    """The stream and the memory pool that the user chose for a node. It is empty for the default ones."""
    custom = node.meta.get("custom") or {}
    return frozenset((key, custom[key]) for key in ("stream", "mempool") if key in custom)


def fake(node: Node) -> Any:
    """The fake tensor, or symbolic number, that stands for a node's result."""
    return node.meta.get("val")


def is_tensor(argument: object) -> bool:
    return isinstance(argument, Node) and isinstance(fake(argument), torch.Tensor)


def is_float(node: Node) -> bool:
    return is_tensor(node) and fake(node).is_floating_point()


def is_of_the_backward_pass(node: Node) -> bool:
    return node.meta.get("partitioner_tag") == "is_backward"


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


def require_known_arguments(node: Node, known: Collection[str]) -> None:
    """A later torch may give an op another argument, which must not be dropped."""
    defaults = {each.name: each.default_value for each in node.target._schema.arguments}  # type: ignore[union-attr]
    for name, value in arguments(node).items():
        if name not in known and value != defaults[name]:
            raise Unsupported(f"its argument {name} is not supported")


def element_count(node: Node) -> int:
    value = fake(node)
    return math.prod(map(hint, value.shape)) if isinstance(value, torch.Tensor) else 0


def size_bytes(node: Node) -> int:
    return element_count(node) * fake(node).element_size()


def source_line(node: Node) -> str:
    """`file:line: code` of the innermost frame outside torch that led to a node."""
    frames = re.findall(r'File "(.+)", line (\d+), in .*\n(?!\s*File ")\s*(.*)', node.stack_trace or "")
    own = [frame for frame in frames if not frame[0].startswith(torch.__path__[0] + "/")]
    if frames:
        return "{}:{}: {}".format(*(own or frames)[-1])
    return f"module {path}" if (path := module_path(node)) else "unknown source line"


def module_path(node: Node) -> str:
    """Such as `layers.3.mlp`: the innermost module that led to a node, below the outermost one."""
    stack = node.meta.get("nn_module_stack") or node.meta.get("fwd_nn_module_stack") or {}
    path = [path for path, _ in stack.values()][-1] if stack else ""
    steps = re.findall(r"\w+", re.sub(r"^.*?[LG]\['\w+'\](\[\d+\])?", "", path))
    return ".".join(step for step in steps if step not in ("_modules", "__dict__"))


def users_line(stack: Sequence[FrameSummary]) -> str:
    """The same of a Python stack, whose innermost frames may be the backend's own."""
    libraries = (torch.__path__[0] + "/", os.path.dirname(os.__file__) + "/contextlib", _PACKAGE, "<")
    own = [frame for frame in stack if not frame.filename.startswith(libraries)]
    return f"{own[-1].filename}:{own[-1].lineno}: {own[-1].line}" if own else "unknown source line"
