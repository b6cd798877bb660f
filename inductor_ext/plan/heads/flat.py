"""Compute a head's tensors again, in the shape of its product, and for only some of its columns.

Views and slices of rows vanish. What a slice had dropped is computed from zeros, and masked or cut off later.

    exp(z.view(b, t, v)[:, :-1] - lse)  ->  exp(z[:, 0:8192] - pad(lse).view(b * t, 1))
"""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import Node, map_arg

from inductor_ext.errors import Unsupported
from inductor_ext.fx.matmuls import MATMUL_OPS, is_plain_product
from inductor_ext.fx.nodes import arguments, fake, is_tensor, op_name
from inductor_ext.fx.pointwise import FILLS
from inductor_ext.fx.reductions import operand_of
from inductor_ext.fx.views import view_source
from inductor_ext.plan.heads.frames import (
    COLUMN_WRITES,
    RESHAPES,
    SLICE_WRITES,
    Cut,
    Frame,
    Size,
    chosen_columns,
    frame_of_source,
    same,
)
from inductor_ext.plan.heads.head import Head, is_row_statistic, keeps_elements
from inductor_ext.plan.workspace import Workspace

aten, prims = torch.ops.aten, torch.ops.prims

Columns = range | Node | None
"""A run of columns; or for each row the one that a tensor names; or all of them."""


class Flat:
    """Each new node follows the last, so the graph runs them in the order in which they are asked for."""

    def __init__(self, head: Head, workspace: Workspace, after: Node) -> None:
        self._head, self._workspace, self._last = head, workspace, after
        self._derived = head.derived()
        self._built: dict[object, Node] = {}
        self.nodes: list[Node] = []
        self.products: dict[Node, None] = {}
        """Those that the new nodes start from. For a run of columns, they are new too."""
        self.in_one_region = False
        """A statistic is computed again where it is read, and not taken from the graph."""

    # Nodes

    def call(self, target: Callable[..., Any], *args: Any, like: Node | None = None, **kwargs: Any) -> Node:
        """Symbolic sizes among the arguments become nodes."""
        root, surgeon = self._head.root, self._workspace.surgeon

        def lowered(value: Any) -> Any:
            if isinstance(value, tuple | list):
                return [lowered(each) for each in value]
            return surgeon.size(value, self._last, [root]) if isinstance(value, torch.SymInt) else value

        self._last = self._workspace.call(self._last, like or root, target, *lowered(args), **kwargs)
        self.nodes.append(self._last)
        return self._last

    def _once(self, key: object, build: Callable[[], Node]) -> Node:
        if key not in self._built:
            self._built[key] = build()
        return self._built[key]

    def reshaped(self, node: Node, shape: Sequence[Size]) -> Node:
        return node if same(fake(node).shape, shape) else self.call(aten.reshape.default, node, shape)

    def _expanded(self, node: Node, shape: Sequence[Size]) -> Node:
        return node if same(fake(node).shape, shape) else self.call(aten.expand.default, node, shape)

    def cast(self, node: Node, dtype: torch.dtype) -> Node:
        return (
            node if fake(node).dtype == dtype else self.call(prims.convert_element_type.default, node, dtype)
        )

    def sliced(self, node: Node, dim: int, columns: range) -> Node:
        """It joins no region, so every run of one width is the same kernel on another part of the tensor."""
        if same(fake(node).shape[dim], 1):
            return node
        piece = self.call(aten.slice.Tensor, node, dim, columns.start, columns.stop)
        self._workspace.fusion.set_apart(piece)
        return piece

    # Between a tensor's own shape and the product's

    def _lifted(self, node: Node, cuts: Sequence[Cut], width: Size) -> Node:
        """A tensor whose last dimension has this width, on all of the product's rows."""
        for cut in reversed(cuts):
            later_dims = [0, 0] * (len(cut.whole) - cut.dim)
            around = [cut.start, cut.whole[cut.dim] - cut.start - cut.length]
            node = self.call(
                aten.constant_pad_nd.default, self.reshaped(node, (*cut.kept, width)), later_dims + around
            )
        return self.reshaped(node, (*self._head.rows, width))

    def restored(self, flat: Node, like: Node, frame: Frame) -> Node:
        """The inverse: with the rows of a tensor, and its own columns in the place of that one's."""
        width, rows = fake(flat).shape[-1], frame.rows(fake(like).shape)
        flat = self.reshaped(self.with_rows_cut(flat, frame.cuts), (*rows, width))
        order = [*range(frame.axis), len(rows), *range(frame.axis, len(rows))]
        return flat if order == sorted(order) else self.call(aten.permute.default, flat, order)

    def with_rows_cut(self, flat: Node, cuts: Sequence[Cut]) -> Node:
        for cut in cuts:
            whole = self.reshaped(flat, (*cut.whole, fake(flat).shape[-1]))
            flat = self.call(aten.slice.Tensor, whole, cut.dim, cut.start, cut.start + cut.length)
        return flat

    def _taken(self, flat: Node, columns: Columns) -> Node:
        if isinstance(columns, Node):
            whole = self._expanded(flat, (*self._head.rows, self._head.width))
            return self.call(aten.gather.default, whole, -1, columns)
        return self.sliced(flat, -1, columns) if columns else flat

    def positions(self, columns: Columns) -> Node:
        """The number of each column."""
        head = self._head

        def every() -> Node:
            settings = {"dtype": torch.int64, "device": fake(head.root).device, "requires_grad": False}
            numbers = self.call(prims.iota.default, head.width, start=0, step=1, **settings)
            return self.reshaped(numbers, (*[1] * len(head.rows), head.width))

        return self._taken(self._once("positions", every), columns)

    # Tensors that have the columns

    def tile(self, node: Node, frame: Frame, columns: Columns) -> Node:
        """With every row, and every one of these columns."""
        width = 1 if isinstance(columns, Node) else len(columns) if columns else self._head.width
        return self._expanded(self._wide(node, frame, columns), (*self._head.rows, width))

    def _wide(self, node: Node, frame: Frame, columns: Columns) -> Node:
        """What does not vary along the rows or along the columns is left to broadcast."""
        return self._once((node, frame, columns), lambda: self._compute(node, frame, columns))

    def _compute(self, node: Node, frame: Frame, columns: Columns) -> Node:
        head, name, fusion = self._head, op_name(node), self._workspace.fusion
        if (
            is_plain_product(node)
            and frame == head.members[head.root]
            and same(fake(node).shape, fake(head.root).shape)
        ):
            return self._product(node, columns)
        if not (name and fusion.together(head.root, node) and keeps_elements(node, frame.axis, fusion)):
            return self._loaded(node, fake(node).shape, frame, columns)
        if name in FILLS:
            return self.filled(arguments(node)[FILLS[name]], fake(node).dtype)
        if name in SLICE_WRITES:
            return self._with_slice_written(node, frame, columns)
        if name in COLUMN_WRITES:
            return self._with_column_written(node, frame, columns)
        if name != "expand" and (name in RESHAPES or view_source(node)):
            source = node.all_input_nodes[0]
            if theirs := frame_of_source(node, source, frame):
                return self._wide(source, theirs, columns)
            return self._loaded(node, fake(node).shape, frame, columns)
        if name == "expand":
            return self._operand(node.all_input_nodes[0], node, frame, columns)
        return self._again(node, lambda source: self._operand(source, node, frame, columns))

    def _again(self, node: Node, operand: Callable[[Node], Node]) -> Node:
        args, kwargs = map_arg((node.args, node.kwargs), lambda x: operand(x) if is_tensor(x) else x)
        result = self.call(node.target, *args, like=node, **kwargs)  # type: ignore[arg-type]
        if fake(result).dtype != fake(node).dtype:
            raise Unsupported(f"{node.target} would promote its operands to another dtype")
        return result

    def filled(self, number: Any, dtype: torch.dtype) -> Node:
        shape = [1] * fake(self._head.root).ndim
        return self.call(aten.full.default, shape, number, dtype=dtype, device=fake(self._head.root).device)

    def _product(self, node: Node, columns: Columns) -> Node:
        if isinstance(columns, range) and self._workspace.fusion.together(self._head.root, node):
            args: list[Any] = list(node.args)
            for position, arg in enumerate(args):
                if is_tensor(arg) and fake(arg).ndim and position != MATMUL_OPS[op_name(node)].operands[0]:
                    args[position] = self.sliced(arg, -1, columns)
            node, columns = self.call(node.target, *args, like=node, **node.kwargs), None  # type: ignore[arg-type]
        self.products[node] = None
        return self._taken(node, columns)

    def _operand(self, source: Node, user: Node, frame: Frame, columns: Columns) -> Node:
        """Of a pointwise op, which may broadcast it."""
        shape, own = fake(user).shape, fake(source).shape
        if not own:
            return source
        if op_name(source) == "expand" and fake(source.all_input_nodes[0]).ndim:
            return self._operand(source.all_input_nodes[0], user, frame, columns)
        aligned = (*[1] * (len(shape) - len(own)), *own)
        has_rows, has_columns = same(frame.rows(aligned), frame.rows(shape)), not same(aligned[frame.axis], 1)
        if has_rows and has_columns:
            return self._wide(source, Frame(frame.axis - len(shape) + len(own), frame.cuts), columns)
        if has_rows:
            return self.narrow(source, frame.cuts)
        if same(math.prod(frame.rows(aligned)), 1):
            row = self._once(
                (source, "row"),
                lambda: self.reshaped(source, (*[1] * len(self._head.rows), aligned[frame.axis])),
            )
            return self._taken(row, columns) if has_columns else row
        spread = (*shape[: frame.axis], aligned[frame.axis], *shape[frame.axis + 1 :])
        return self._loaded(source, spread, frame, columns if has_columns else None)

    def _loaded(self, node: Node, shape: Sequence[Size], frame: Frame, columns: Columns) -> Node:
        def lifted() -> Node:
            order, whole = [*frame.rows(range(len(shape))), frame.axis], self._expanded(node, shape)
            last = whole if order == sorted(order) else self.call(aten.permute.default, whole, order)
            return self._lifted(last, frame.cuts, shape[frame.axis])

        return self._taken(self._once((node, frame, str(shape)), lifted), columns)

    def _with_slice_written(self, node: Node, frame: Frame, columns: Columns) -> Node:
        base, written = node.all_input_nodes[:2]
        theirs = frame_of_source(node, written, frame)
        assert theirs is not None

        def inside() -> Node:
            device, kept = fake(node).device, theirs.cuts[-1].kept
            ones = self.call(aten.full.default, (*kept, 1), True, dtype=torch.bool, device=device)
            return self._lifted(ones, theirs.cuts, 1)

        choices = self._wide(written, theirs, columns), self._wide(base, frame, columns)
        return self.call(aten.where.self, self._once(theirs.cuts, inside), *choices)

    def _with_column_written(self, node: Node, frame: Frame, columns: Columns) -> Node:
        named, dtype = arguments(node), fake(node).dtype
        base, given = self._wide(named["self"], frame, columns), named.get("src", named.get("values"))
        written = self.narrow(given, frame.cuts) if given else self.filled(named["value"], dtype)
        if op_name(node) == "scatter_add" or named.get("accumulate"):
            written = self.call(aten.add.Tensor, base, written)
        is_chosen = self.call(aten.eq.Tensor, self.positions(columns), self.chosen(node, frame))
        return self.call(aten.where.self, is_chosen, written, base)

    # Tensors that have one element for each row

    def chosen(self, node: Node, frame: Frame) -> Node:
        """The column of each row that an op reads or writes."""

        def wrapped() -> Node:
            is_negative = self.call(aten.lt.Scalar, indices, 0)
            return self.call(
                aten.where.self, is_negative, self.call(aten.add.Tensor, indices, self._head.width), indices
            )

        indices = self.narrow(chosen_columns(node, frame.axis), frame.cuts)  # type: ignore[arg-type]
        return self._once((indices, "wrapped"), wrapped) if "indices" in arguments(node) else indices

    def narrow(self, node: Node, cuts: tuple[Cut, ...]) -> Node:
        return self._once((node, cuts), lambda: self._compute_narrow(node, cuts))

    def _compute_narrow(self, node: Node, cuts: tuple[Cut, ...]) -> Node:
        head, derived = self._head, self._derived.get(node)
        if self.in_one_region and derived and derived.cuts == cuts:
            if node in head.readers:
                return self.statistic(node, derived, None)
            source = node.all_input_nodes[0]
            if node.target is operator.getitem:
                return self.call(operator.getitem, self.narrow(source, cuts), node.args[1])
            if op_name(node) in RESHAPES:
                return self.narrow(source, cuts)
            return self._again(
                node, lambda x: self.narrow(x, cuts) if x in self._derived else self._constant(x)
            )
        if (
            op_name(node) == "sum"
            and node not in self._derived
            and (frame := self._frame_summed_by(node, cuts))
        ):
            return self.statistic(node, frame, None)
        return self._lifted(node, cuts, 1)

    def _constant(self, node: Node) -> Node:
        return (
            self.filled(arguments(node)[FILLS[op_name(node)]], fake(node).dtype) if fake(node).ndim else node
        )

    def _frame_summed_by(self, node: Node, cuts: tuple[Cut, ...]) -> Frame | None:
        """A sum over a tensor of the same width, such as a gradient of one column, must not store that."""
        shape = fake(operand_of(node)).shape
        axes = (axis for axis in range(len(shape)) if same(shape[axis], self._head.width))
        is_usable = (
            self._workspace.fusion.together(self._head.root, node)
            and operand_of(node) not in self._head.members
        )
        return next((Frame(axis, cuts) for axis in axes if is_usable and is_row_statistic(node, axis)), None)

    def statistic(self, node: Node, frame: Frame, columns: range | None) -> Node:
        """Of each row, over these columns."""
        source = operand_of(node)
        if op_name(node) in ("gather", "index"):
            return self.tile(source, frame, self.chosen(node, frame))
        named = arguments(node)
        dim = -1 if isinstance(named["dim"], int) else [-1]
        named |= {"self": self.tile(source, frame, columns), "dim": dim, "keepdim": True}
        by_name = {each.name for each in node.target._schema.arguments if each.kwarg_only}  # type: ignore[union-attr]
        args = (value for key, value in named.items() if key not in by_name)
        return self.call(node.target, *args, like=node, **{key: named[key] for key in by_name})  # type: ignore[arg-type]

    def row_sums(self, flat: Node, reader: Node) -> Node:
        """What each row adds to a reader's sum or mean. They are not rounded, being yet to be added up."""
        dtype = (
            torch.promote_types(fake(flat).dtype, torch.float32) if fake(flat).is_floating_point() else None
        )
        sums = self.call(aten.sum.dim_IntList, flat, [-1], True, dtype=dtype)
        return self.call(aten.div.Tensor, sums, self._head.width) if op_name(reader) == "mean" else sums

    def by_rows(self, total: Node) -> Node:
        return self.row_sums(
            self.tile(self._head.readers[total], self._head.frame_read_by(total), None), total
        )

    def result(self, flat: Node, node: Node, frame: Frame) -> Node:
        """What replaces a node, given its value for each row. A sum over more than the columns goes on."""
        head = self._head
        if node in head.readers and node not in self._derived:
            rows = self.restored(flat, head.readers[node], frame)
            rest = {key: value for key, value in node.kwargs.items() if key != "dtype"}
            flat = self.call(node.target, rows, *node.args[1:], like=node, **rest)  # type: ignore[arg-type]
        else:
            flat = self.with_rows_cut(flat, frame.cuts)
            if frame.cuts:  # The gaps that a slice leaves must not reach the caller.
                flat = self.call(aten.clone.default, flat, memory_format=torch.contiguous_format)
            flat = self.reshaped(flat, fake(node).shape)
        return self.cast(flat, fake(node).dtype)
