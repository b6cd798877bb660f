"""Recognise the writes by index that regions can do: of whole slices, or of one column in each row."""

from dataclasses import dataclass

import torch
from torch.fx import Node

from inductor_ext.errors import Unsupported
from inductor_ext.fx.nodes import SIZE_QUERIES, arguments, fake, is_tensor, op_name
from inductor_ext.fx.sizes import Sizes
from inductor_ext.fx.views import final_readers
from inductor_ext.region.index import ONE

SLICE_WRITES = ("slice_scatter", "select_scatter")
COLUMN_WRITES = ("scatter", "scatter_add", "index_put")


@dataclass(frozen=True)
class Scatter:
    """`destination.index_copy_(dim, positions, values)`, into a static KV cache or an empty tensor."""

    destination: Node
    dim: int
    positions: Node
    values: Node


def scatter_of(node: Node, sizes: Sizes) -> Scatter | None:
    """At this stage the write is a functional `index_put`, whose result a trailing `copy_` puts back.

    It may happen early and in place only if nothing else reads what the input held before.
    """
    if op_name(node) != "index_put" or (named := arguments(node))["accumulate"]:
        return None
    destination, values = named["self"], named["values"]
    picks = [(dim, each) for dim, each in enumerate(named["indices"]) if each is not None]
    others = [user for user in destination.users if user is not node and op_name(user) not in SIZE_QUERIES]
    copied_back = (
        len(others) == 1 and op_name(others[0]) == "copy_" and others[0].args[:2] == (destination, node)
    )
    is_an_input = destination.op == "placeholder" and copied_back and not _is_returned(node)
    if not (is_an_input or (op_name(destination) == "empty" and not others)) or len(picks) != 1:
        return None
    [(dim, positions)] = picks
    if fake(positions).ndim != 1 or fake(positions).dtype not in (torch.int32, torch.int64):
        return None
    try:
        into, source = sizes.tensor(destination), sizes.tensor(values)
    except Unsupported:
        return None
    slices = (*into.shape[:dim], *sizes.shape(positions), *into.shape[dim + 1 :])
    alike = (source.dtype, source.shape, sizes.tensor(node).strides) == (into.dtype, slices, into.strides)
    on_device = all(is_tensor(x) and fake(x).device == fake(node).device for x in (positions, values))
    return Scatter(destination, dim, positions, values) if alike and on_device else None


def _is_returned(node: Node) -> bool:
    """The caller, or the backward pass, would get the input itself where it expects a tensor of its own."""
    return any(reader.op == "output" for reader in final_readers(node.users))


def chosen_columns(node: Node) -> tuple[int, Node] | None:
    """If an op reads or writes one column of each row: their dimension, and the tensor that names them.

    gather(x, -1, labels[:, None]);  x[arange(len(x)), labels];  and the writes that are their gradients
    """
    if op_name(node) not in ("gather", "index", *COLUMN_WRITES):
        return None
    named, shape_of = arguments(node), Sizes().shape
    shape, written = shape_of(named["self"]), named.get("src", named.get("values"))
    if "indices" not in named and shape:
        dim, columns = named["dim"] % len(shape), named["index"]
        for_each_row = (*shape[:dim], ONE, *shape[dim + 1 :])
    elif len(shape) == len(named.get("indices", ())) == 2 and _counts_up(rows := named["indices"][0]):
        dim, columns, for_each_row = 1, named["indices"][1], shape[:1]
        if not columns or fake(columns).dtype != torch.int64 or shape_of(rows) != for_each_row:
            return None
    else:
        return None
    fits = all(shape_of(each) == for_each_row for each in (columns, written or columns))
    return (dim, columns) if fits and not isinstance(named.get("value"), Node) else None


def _counts_up(node: Node | None) -> bool:
    named = arguments(node) if node and op_name(node) == "iota" else {}
    return (named.get("start"), named.get("step")) == (0, 1)
