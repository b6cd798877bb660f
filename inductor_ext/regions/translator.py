"""Evaluate FX nodes at symbolic indices, which turns them into a region's values, loads and stores."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.fx import Node

from inductor_ext.regions import dtypes
from inductor_ext.regions.index import ZERO, Index, Mask, Space, Within, expand
from inductor_ext.regions.nodes import arguments, fake, hint, op_name
from inductor_ext.regions.pointwise import Pointwise
from inductor_ext.regions.region import Axis, Inside, Load, Position, Region, Store, Tensor, compact
from inductor_ext.regions.scalars import Scalars
from inductor_ext.regions.sizes import Sizes
from inductor_ext.regions.views import Broadcast, view_of, view_source


@dataclass(frozen=True)
class Candidate:
    """A region, and where it connects to the graph."""

    region: Region
    inputs: tuple[Node, ...]
    sizes: tuple[torch.SymInt, ...]
    hints: tuple[int, ...]
    """Those sizes in the call that was traced."""


class Translator:
    def __init__(
        self,
        space: Space,
        sizes: Sizes,
        inside: Collection[Node],
        rounds_every_op: bool = False,
        strides: Mapping[Node, Index] | None = None,
    ) -> None:
        """Nodes `inside` are computed, and all others loaded, with their own strides or with `strides`."""
        self.space, self.sizes, self.scalars = space, sizes, Scalars()
        self.known: dict[Node, int] = {}
        """Nodes that are only ever read at one index, with their values there."""
        self._inside, self._rounds_every_op, self._strides = inside, rounds_every_op, strides or {}
        self._inputs: dict[Node, Tensor] = {}
        self._outputs: list[Tensor] = []
        self._stores: list[Store] = []
        self._memo: dict[tuple[Node, Index, Mask], int] = {}

    def value(self, node: Node, index: Index, mask: Mask = ()) -> int:
        """One element of a node, as it is held between ops. Memory is read only under the mask."""
        if node in self.known:
            return self.known[node]
        key = node, index, mask
        if key not in self._memo:
            self._memo[key] = self._evaluate(node, index, mask)
        return self._memo[key]

    def broadcast(self, source: Node, user: Node, index: Index, mask: Mask = ()) -> int:
        """The element of an operand that belongs to one element of its user."""
        view = Broadcast(self.sizes.shape(source), self.sizes.shape(user))
        return self.value(source, view.backward(self.space, index), mask)

    def pointwise(self, node: Node, index: Index, mask: Mask = ()) -> Pointwise:
        return Pointwise(self.scalars, self.sizes, lambda source: self.broadcast(source, node, index, mask))

    def finished(self, node: Node, value: int) -> int:
        """Round an op's result to its dtype where eager's roundings are being emulated."""
        if not self._rounds_every_op:
            return value
        return self.scalars.rounded(value, dtypes.name_of(fake(node).dtype))

    def _evaluate(self, node: Node, index: Index, mask: Mask) -> int:
        if node not in self._inside:
            return self.scalars.widened(self.load(node, index, self._with_edges(node, index, mask)))
        if source := view_source(node):
            return self.value(source, view_of(node, self.sizes).backward(self.space, index), mask)
        if op_name(node) == "iota":
            named = arguments(node)
            position = expand(self.sizes(named["start"]) + self.sizes(named["step"]) * index[0])
            return self.scalars.add(Position(dtypes.name_of(fake(node).dtype), position))
        if op_name(node) == "cat":
            return self._concatenated(node, index, mask)
        return self.finished(node, self.pointwise(node, index, mask).compute(node))

    def _concatenated(self, node: Node, index: Index, mask: Mask) -> int:
        named, scalars = arguments(node), self.scalars
        dim, start, result = named["dim"] % len(index), ZERO, None
        for piece in named["tensors"]:
            here = Within(expand(index[dim] - start), self.sizes.shape(piece)[dim])
            position = ZERO if here.extent == 1 else here.index
            value = self.value(piece, (*index[:dim], position, *index[dim + 1 :]), (*mask, here))
            result = (
                value
                if result is None
                else scalars.apply("where", scalars.add(Inside((here,))), value, result)
            )
            start += here.extent
        assert result is not None
        return result

    def load(self, node: Node, index: Index, mask: Mask, views: Collection[Node] = ()) -> int:
        """An element as it lies in memory behind some views, under exactly this mask."""
        while node in views and (source := view_source(node)):
            node, index = source, view_of(node, self.sizes).backward(self.space, index)
        address = self.space.linearize(index, self._tensor(node).strides)
        return self.scalars.add(Load(self._tensor(node).dtype, list(self._inputs).index(node), address, mask))

    def _tensor(self, node: Node) -> Tensor:
        if node not in self._inputs:
            tensor = self.sizes.tensor(node)
            self._inputs[node] = replace(tensor, strides=self._strides.get(node, tensor.strides))
        return self._inputs[node]

    def _with_edges(self, node: Node, index: Index, mask: Mask) -> Mask:
        """A load stops at the end of each axis that its address or its mask moves with."""
        moving = [self.space.linearize(index, self._tensor(node).strides), *(each.index for each in mask)]
        axes = dict.fromkeys(axis for expr in moving for axis in self.space.axes_of(expr))
        return (*self.space.unproved(mask), *self.space.edges(axes))

    def store(self, tensor: Tensor, value: int, index: Index, mask: Mask) -> None:
        """Write a new output. The mask has to name the edges of the axes that the output spans."""
        address = self.space.linearize(index, tensor.strides)
        self._stores.append(Store(len(self._outputs), self.scalars.cast(value, tensor.dtype), address, mask))
        self._outputs.append(tensor)

    def candidate(self, kind: Any) -> Candidate:
        region, inputs, sizes = compact(
            Region(
                kind,
                tuple(Axis(*item) for item in self.space.extents.items()),
                len(self.sizes.passed),
                tuple(self._inputs.values()),
                tuple(self._outputs),
                tuple(self.scalars.values),
                tuple(self._stores),
                exact=self._rounds_every_op,
            )
        )
        nodes, passed = list(self._inputs), tuple(self.sizes.passed[position] for position in sizes)
        return Candidate(
            region, tuple(nodes[position] for position in inputs), passed, tuple(map(hint, passed))
        )
