"""Follow a product's rows and columns through views, slices of its rows, and writes of one column a row."""

import math
from dataclasses import dataclass, replace
from typing import Any

import sympy
import torch
from torch.fx import Node

from inductor_ext.fx.nodes import arguments, fake, op_name
from inductor_ext.region.candidate import hint

Size = int | torch.SymInt
RESHAPES = ("view", "reshape", "_unsafe_view", "squeeze", "unsqueeze", "alias", "detach", "clone")
SLICES, SLICE_WRITES = ("slice", "select"), ("slice_scatter", "select_scatter")
COLUMN_WRITES = ("scatter", "scatter_add", "index_put")


def same(one: Any, other: Any) -> bool:
    """Whether two sizes, or two shapes, are equal in every call. Unlike `==`, it adds no guard."""
    if isinstance(one, tuple | list):
        return len(one) == len(other) and all(map(same, one, other))
    return bool(
        one == other if type(one) is type(other) is int else sympy.expand(sympy.sympify(one - other)) == 0
    )


@dataclass(frozen=True, eq=False)
class Cut:
    """A slice of the rows, such as the one that drops the last token of each sequence."""

    whole: tuple[Size, ...]
    """The rows before it, in the shape that was sliced."""
    dim: int
    start: Size
    length: Size

    @property
    def kept(self) -> tuple[Size, ...]:
        return (*self.whole[: self.dim], self.length, *self.whole[self.dim + 1 :])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Cut) and same(list(vars(self).values()), list(vars(other).values()))

    def __hash__(self) -> int:
        return self.dim


@dataclass(frozen=True)
class Frame:
    """How a tensor lies on a product: `axis` runs along the columns, and the rest over the rows, in order."""

    axis: int
    cuts: tuple[Cut, ...] = ()

    def rows(self, shape: Any) -> tuple[Size, ...]:
        return (*shape[: self.axis], *shape[self.axis + 1 :])


def frame_of_source(node: Node, source: Node, frame: Frame) -> Frame | None:
    """Given a node's frame, that of an input which has the same columns. None if it has no such frame."""
    name, shape, theirs = op_name(node), fake(node).shape, fake(source).shape
    if name in RESHAPES:
        before, width = math.prod(shape[: frame.axis]), shape[frame.axis]
        dims = (
            dim for dim in range(len(theirs)) if same((math.prod(theirs[:dim]), theirs[dim]), (before, width))
        )
        is_reinterpreted = fake(node).dtype != fake(source).dtype
        return None if is_reinterpreted else next((replace(frame, axis=dim) for dim in dims), None)
    if name == "permute":
        order = [dim % len(shape) for dim in arguments(node)["dims"]]
        rows = [dim for dim in frame.rows(order) if not same(theirs[dim], 1)]
        return replace(frame, axis=order[frame.axis]) if rows == sorted(rows) else None
    if name in SLICES:
        axis = frame.axis + (name == "select" and arguments(node)["dim"] % len(theirs) <= frame.axis)
        cut = cut_of(node, axis)
        return Frame(axis, frame.cuts[:-1]) if cut and frame.cuts[-1:] == (cut,) else None
    if name in SLICE_WRITES and source is node.args[1]:
        dropped = name == "select_scatter" and arguments(node)["dim"] % len(shape) < frame.axis
        cut = cut_of(node, frame.axis)
        return Frame(frame.axis - dropped, (*frame.cuts, cut)) if cut else None
    return frame if same(shape, theirs) and name != "rev" else None


def frame_of_user(user: Node, source: Node, frame: Frame) -> Frame | None:
    """The inverse of `frame_of_source`."""
    options = [frame.cuts, frame.cuts[:-1]]
    if op_name(user) in SLICES and (cut := cut_of(user, frame.axis)):
        options = [(*frame.cuts, cut)]
    frames = (Frame(axis, cuts) for axis in range(fake(user).ndim) for cuts in options)
    return next((each for each in frames if frame_of_source(user, source, each) == frame), None)


def cut_of(node: Node, axis: int) -> Cut | None:
    """Of a slice or of a write into one, if it has no step and leaves the columns whole."""
    named = arguments(node)
    whole = fake(named["self"]).shape
    dim, start = named["dim"] % len(whole), named.get("index", named.get("start")) or 0
    if dim == axis or not isinstance(start, int) or named.get("step", 1) != 1:
        return None
    start = start if start >= 0 else whole[dim] + start
    length = 1 if "index" in named else fake(named.get("src", node)).shape[dim]
    if hint(start) < 0 or hint(length) == 0:
        return None
    return Cut(Frame(axis).rows(whole), dim - (dim > axis), start, length)


def chosen_columns(node: Node, axis: int) -> Node | None:
    """The indices of an op that reads or writes one column of each row.

    gather(x, -1, labels[:, None]);  x[arange(len(x)), labels];  and the writes that are their gradients
    """
    named, name = arguments(node), op_name(node)
    shape = fake(named["self"]).shape
    if name in ("gather", "scatter", "scatter_add") and not named.get("reduce"):
        wanted = (*shape[:axis], 1, *shape[axis + 1 :])
        fits = named["dim"] % len(shape) == axis and same(fake(named["index"]).shape, wanted)
        return (
            named["index"]
            if fits and ("src" not in named or same(fake(named["src"]).shape, wanted))
            else None
        )
    if name in ("index", "index_put") and len(shape) == len(named["indices"]) == 2 and axis == 1:
        rows, columns = named["indices"]
        if rows is None or columns is None or op_name(rows) != "iota" or fake(columns).dtype != torch.int64:
            return None
        counts_rows = (arguments(rows)["start"], arguments(rows)["step"]) == (0, 1)
        are_of_rows = all(
            same(fake(each).shape, shape[:1]) for each in (rows, columns, named.get("values", rows))
        )
        return columns if counts_rows and are_of_rows else None
    return None
