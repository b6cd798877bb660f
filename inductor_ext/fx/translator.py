"""Evaluate FX nodes at symbolic indices, which turns them into a region's values, loads and stores."""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import replace
from typing import Any, cast

from sympy import Expr, Integer, Symbol
from torch.fx import Node

from inductor_ext.fx.nodes import LOOKUPS, ROUNDS, arguments, fake, op_name
from inductor_ext.fx.pointwise import Pointwise
from inductor_ext.fx.scatter import COLUMN_WRITES, chosen_columns
from inductor_ext.fx.sizes import Sizes
from inductor_ext.fx.views import Broadcast, operand_view, view_of, view_source, written_slice
from inductor_ext.region.candidate import Candidate
from inductor_ext.region.dtypes import INT32, INT64, dtype_of
from inductor_ext.region.index import (
    ONE,
    ZERO,
    Index,
    Mask,
    Space,
    Within,
    contiguous_strides,
    expand,
    symbol,
)
from inductor_ext.region.ranges import as_index, lies_within, range_of
from inductor_ext.region.region import Axis, Kind, Region, Tensor
from inductor_ext.region.scalars import Scalars
from inductor_ext.region.values import Inside, Load, Position, Store, Subscript, symbols_in

_Element = tuple[Node, Index, Mask]
_MOST_DEPTH = 12
ASSEMBLING = ("empty", "copy", "repeat", "slice_scatter", "select_scatter", "constant_pad_nd")
"""A region takes these to unpack an operand, or to write into zeros. Inductor does the others in place."""


class _TooDeep(Exception):
    def __init__(self, element: _Element) -> None:
        self.element = element


class Translator:
    def __init__(
        self,
        space: Space,
        rows: Symbol,
        sizes: Sizes,
        inside: Collection[Node],
        rounds_every_op: bool = False,
        layouts: Mapping[Node, Tensor] | None = None,
    ) -> None:
        """Nodes `inside` are computed, and all others loaded, as they lie or as `layouts` says they will."""
        self.space, self.sizes, self.scalars = Space(space.extents), sizes, Scalars()
        self._axes, self._rows = tuple(Axis(*item) for item in space.extents.items()), rows
        self._subscripts: dict[Symbol, int] = {}
        self._subscript_names: dict[object, Symbol] = {}
        self.stored: set[Node] = set()
        """Nodes whose readers see them rounded, as they would lie in memory."""
        self.inside, self._rounds_every_op, self._layouts = inside, rounds_every_op, layouts or {}
        self._inputs: dict[Node, Tensor] = {}
        self._outputs: list[Tensor] = []
        self._stores: list[Store] = []
        self._destinations: list[Node] = []
        self._memo: dict[_Element, int] = {}
        self._depth = 0

    def value(self, node: Node, index: Index, mask: Mask = ()) -> int:
        """One element of a node, as it is held between ops. Memory is read only under the mask."""
        element = node, index, mask
        if element not in self._memo:
            if self._depth == _MOST_DEPTH:
                raise _TooDeep(element)
            (self._remember if self._depth else self._remember_in_stages)(element)
        return self._memo[element]

    def _remember(self, element: _Element) -> None:
        self._depth += 1
        try:
            self._memo[element] = self._evaluate(*element)
        finally:
            self._depth -= 1

    def _remember_in_stages(self, element: _Element) -> None:
        """A long chain would overflow Python's stack. So its far end goes first, and the rest starts over."""
        pending = [element]
        while pending:
            try:
                self._remember(pending[-1])
                pending.pop()
            except _TooDeep as further:
                pending.append(further.element)

    def indices_of(self, node: Node) -> set[Index]:
        """Those that it has been evaluated at."""
        return {index for each, index, _ in self._memo if each is node}

    def read(self, source: Node, user: Node, index: Index, mask: Mask = ()) -> int:
        """The element of an operand that belongs to one element of a view or a pointwise op."""
        return self.value(source, operand_view(user, source, self.sizes).backward(self.space, index), mask)

    def pointwise(self, node: Node, index: Index, mask: Mask = ()) -> Pointwise:
        return Pointwise(self.scalars, self.sizes, lambda source: self.read(source, node, index, mask))

    def finished(self, node: Node, value: int) -> int:
        """Round an op's result to its dtype, where its readers have to see what eager's would."""
        if not (self._rounds_every_op or node in self.stored or node.meta.get(ROUNDS)):
            return value
        return self.scalars.rounded(value, dtype_of(fake(node).dtype))

    def _evaluate(self, node: Node, index: Index, mask: Mask) -> int:
        if node not in self.inside:
            address = self.space.linearize(index, self._tensor(node).strides)
            if not self.space.unproved(map(Within, index, self._tensor(node).shape)):
                mask = ()  # Without it, the pieces of a `cat` share their loads.
            return self.scalars.widened(self.load(node, index, self._with_edges([address], mask)))
        if source := view_source(node):
            return self.read(source, node, index, mask)
        if op_name(node) == "iota":
            named = arguments(node)
            position = expand(self.sizes(named["start"]) + self.sizes(named["step"]) * index[0])
            return self.add(Position(dtype_of(fake(node).dtype), position))
        if op_name(node) == "inductor_random":
            seeds, number = cast(Any, node.args[1]).args
            position = self.space.linearize(index, contiguous_strides(self.sizes.shape(node)))
            seed = self.value(seeds, (Integer(number),))
            return self.scalars.apply("philox", seed, self.add(Position(INT32, position)))
        if op_name(node) == "cat":
            return self._concatenated(node, index, mask)
        if op_name(node) in COLUMN_WRITES:
            return self._with_column_written(node, index, mask)
        if op_name(node) in ASSEMBLING:
            return self._assembled(node, index, mask)
        if op_name(node) in LOOKUPS:
            return (self._indexed if op_name(node) == "index" else self._looked_up)(node, index, mask)
        return self.finished(node, self.pointwise(node, index, mask).compute(node))

    def add(self, value: Load | Position | Inside | Subscript) -> int:
        """Add a value that has index expressions, and so may depend on subscripts."""
        return self.scalars.add(replace(value, args=value.args + self._subscripts_in(value)))

    def _subscripts_in(self, data: object) -> tuple[int, ...]:
        named = replace(data, name=ZERO) if isinstance(data, Subscript) else data
        names = symbols_in(named) if self._subscripts else ()
        return tuple(position for name, position in self._subscripts.items() if name in names)

    def _index_from(self, picks: Node, at: Index, mask: Mask) -> tuple[int, Mask]:
        """One of a tensor of indices, and where it has to be in range. Eager checks even those not used."""
        mask = mask if self.space.unproved(map(Within, at, self.sizes.shape(picks))) else ()
        return self.scalars.cast(self.value(picks, at, mask), INT64), mask

    def _subscript(self, picked: int, extent: Expr, at: Index, mask: Mask) -> Symbol:
        is_safe = extent.is_Integer and lies_within(range_of(self.scalars.values, picked), (0, extent - 1))
        mask = self._with_edges(at, () if is_safe else mask)
        return self.named((picked, extent, mask), lambda name: Subscript(name, extent, mask, (picked,)))

    def named(self, key: object, subscript: Callable[[Symbol], Subscript]) -> Symbol:
        """The name of a subscript, which expressions may now use. Equal keys share one."""
        name = self._subscript_names.setdefault(key, symbol(f"i{len(self._subscripts)}"))
        value = subscript(name)
        self._subscripts[name], self.space.extents[name] = self.add(value), value.extent
        return name

    def _looked_up(self, node: Node, index: Index, mask: Mask) -> int:
        """`embedding` and `gather` read their source at an index that comes from memory."""
        named = arguments(node)
        if op_name(node) == "embedding":
            source, dim, picks, at = named["weight"], 0, named["indices"], index[:-1]
            index = (ZERO, index[-1])
        else:
            source, dim, picks, at = named["self"], named["dim"] % len(index), named["index"], index
        picked, used = self._index_from(picks, at, mask)
        name = self._subscript(picked, self.sizes.shape(source)[dim], at, used)
        return self.value(source, (*index[:dim], name, *index[dim + 1 :]), mask)

    def _indexed(self, node: Node, index: Index, mask: Mask) -> int:
        """`x[:, i, j]`, where the tensors of indices stand next to each other."""
        source, given = arguments(node).values()
        picks = {dim: each for dim, each in enumerate(given) if each is not None}
        first = min(picks)
        last = first + max(fake(each).ndim for each in picks.values())
        chosen = []
        for dim, each in picks.items():
            broadcast = Broadcast(self.sizes.shape(each), self.sizes.shape(node)[first:last])
            at, extent = broadcast.backward(self.space, index[first:last]), self.sizes.shape(source)[dim]
            picked, used = self._index_from(each, at, mask)
            known = as_index(self.scalars.values, picked, self.space)
            counts_rows = (known,) == at and self.sizes.shape(each) == (extent,)
            is_known = known is not None and (counts_rows or self.space.holds(Within(known, extent)))
            chosen.append(known if is_known else self._wrapping_subscript(picked, extent, at, used))
        return self.value(source, (*index[:first], *chosen, *index[last:]), mask)

    def _wrapping_subscript(self, picked: int, extent: Expr, at: Index, mask: Mask) -> Symbol:
        """A negative index counts from the end."""
        scalars = self.scalars
        if (possible := range_of(scalars.values, picked)) and possible[0] >= 0:
            return self._subscript(picked, extent, at, mask)
        from_end = scalars.apply("add", picked, self.add(Position(INT64, extent)))
        wrapped = scalars.apply("where", scalars.apply("lt", picked, 0.0), from_end, picked)
        return self._subscript(wrapped, extent, at, mask)

    def _with_column_written(self, node: Node, index: Index, mask: Mask) -> int:
        """`x.scatter(-1, labels, y)` is `where(column == labels, y, x)`, as in the gradient of a pick."""
        named, scalars, dtype = arguments(node), self.scalars, dtype_of(fake(node).dtype)
        dim, columns = cast(tuple[int, Node], chosen_columns(node))
        is_indexing = "indices" in named
        row = index[:1] if is_indexing else (*index[:dim], ZERO, *index[dim + 1 :])
        picked, used = self._index_from(columns, row, mask)
        subscript = self._wrapping_subscript if is_indexing else self._subscript
        column = subscript(picked, self.sizes.shape(node)[dim], row, used)
        old, given = self.read(named["self"], node, index, mask), named.get("src", named.get("values"))
        written = self.value(given, row, mask) if given else scalars.constant(named["value"], dtype)
        if op_name(node) == "scatter_add" or named.get("accumulate"):
            written = self.finished(node, scalars.apply("add", old, written))
        is_chosen = self.add(Inside((Within(expand(index[dim] - column), ONE),)))
        return scalars.apply("where", is_chosen, written, old)

    def _concatenated(self, node: Node, index: Index, mask: Mask) -> int:
        named, scalars = arguments(node), self.scalars
        dim, start, places = named["dim"] % len(index), ZERO, list[tuple[Node, Within]]()
        for piece in named["tensors"]:
            places.append((piece, here := Within(expand(index[dim] - start), self.sizes.shape(piece)[dim])))
            start += here.extent
        result = None
        for piece, here in [each for each in places if self.space.holds(each[1])] or places:
            position = ZERO if here.extent == 1 else here.index
            value = self.value(piece, (*index[:dim], position, *index[dim + 1 :]), (*mask, here))
            result = (
                value if result is None else scalars.apply("where", self.add(Inside((here,))), value, result)
            )
        assert result is not None
        return result

    def _assembled(self, node: Node, index: Index, mask: Mask) -> int:
        """`out = empty(n, k); out[:, 0::2] = low; out[:, 1::2] = high`, a `repeat` or a padding."""
        name, named, scalars, dtype = op_name(node), arguments(node), self.scalars, dtype_of(fake(node).dtype)
        if name == "empty":
            return scalars.constant(0, dtype)
        if name == "copy":
            return scalars.rounded(self.read(named["src"], node, index, mask), dtype)
        if name == "repeat":
            shape = self.sizes.shape(named["self"])
            places = zip(index[len(index) - len(shape) :], shape, strict=True)
            return self.value(named["self"], tuple(self.space.divmod(i, n)[1] for i, n in places), mask)
        if name == "constant_pad_nd":
            shape, before = self.sizes.shape(named["self"]), self.sizes.each(named["pad"][-2::-2])
            shifts = (*[ZERO] * (len(shape) - len(before)), *before)
            at = tuple(expand(i - shift) for i, shift in zip(index, shifts, strict=True))
            here = self.space.unproved(map(Within, at, shape))
            kept = self.value(named["self"], at, (*mask, *here))
            fill = scalars.constant(named["value"], dtype)
            return scalars.apply("where", self.add(Inside(here)), kept, fill) if here else kept
        at, here = written_slice(node, self.sizes).within(self.space, index)
        written, old = self.value(named["src"], at, (*mask, *here)), self.value(named["self"], index, mask)
        return scalars.apply("where", self.add(Inside(here)), scalars.rounded(written, dtype), old)

    def load(self, node: Node, index: Index, mask: Mask) -> int:
        """An element as it lies in memory, behind the views that are inside, under exactly this mask."""
        while node in self.inside and (source := view_source(node)):
            node, index = source, view_of(node, self.sizes).backward(self.space, index)
        address = self.space.linearize(index, self._tensor(node).strides)
        return self.add(Load(self._tensor(node).dtype, list(self._inputs).index(node), address, mask))

    def _tensor(self, node: Node) -> Tensor:
        if node not in self._inputs:
            self._inputs[node] = self._layouts.get(node) or self.sizes.tensor(node)
        return self._inputs[node]

    def shape_in_memory(self, node: Node) -> Index:
        """A padded copy is larger than the node that it stands for."""
        return self._layouts[node].shape if node in self._layouts else self.sizes.shape(node)

    def _with_edges(self, index: Iterable[Expr], mask: Mask) -> Mask:
        """An access stops at the end of each axis that its index or its mask moves with."""
        moving = [*index, *(condition.index for condition in mask)]
        axes = [axis.symbol for axis in self._axes if any(expr.has(axis.symbol) for expr in moving)]
        return (*self.space.unproved(mask), *self.space.edges(axes))

    def store(
        self, tensor: Tensor, value: int, axes: tuple[Symbol, ...], mask: Mask, *indices: Index
    ) -> None:
        """Write a new output from a tile of these axes, up to their edges."""
        self.store_each(tensor, axes, mask, ((value, index) for index in indices))

    def store_each(
        self, tensor: Tensor, axes: tuple[Symbol, ...], mask: Mask, elements: Iterable[tuple[int, Index]]
    ) -> None:
        output, mask = len(self._outputs), mask + self.space.edges(axes)
        for element, index in elements:
            value = self.scalars.cast(element, tensor.dtype)
            address = self.space.linearize(index, tensor.strides)
            self._stores.append(Store(output, value, axes, address, mask, self._subscripts_in(address)))
        self._outputs.append(tensor)

    def candidate(self, kind: Kind, whole_rows: bool = False) -> Candidate[Node]:
        inputs, sizes = tuple(self._inputs.values()), tuple(self.sizes.passed)
        program = tuple(self._outputs), tuple(self.scalars.values), tuple(self._stores)
        region = Region(kind, self._axes, self._rows, len(sizes), inputs, *program)
        region = replace(region, exact=self._rounds_every_op, whole_rows=whole_rows)
        return Candidate(region, tuple(self._inputs), sizes, tuple(self._destinations)).with_region(region)
