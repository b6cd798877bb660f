"""Make one region of several."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
from sympy import Expr, Symbol, sympify
from torch.fx import Node

from inductor_ext.errors import Unsupported
from inductor_ext.regions.index import size_symbol, symbol
from inductor_ext.regions.region import Axis, Load, N, Region, Store, Subscript, Tensor, map_expressions
from inductor_ext.regions.scalars import Scalars
from inductor_ext.regions.translator import Candidate


class Composition:
    """A matmul region that collects the inputs, sizes, values and stores of others."""

    def __init__(self) -> None:
        self.scalars = Scalars()
        self.inputs: dict[Node, Tensor] = {}
        self.outputs: list[Tensor] = []
        self.stores: list[Store] = []
        self._sizes: dict[Expr, int | torch.SymInt] = {}
        self._destinations: list[Node] = []
        self._subscripts, self._exact = 0, False

    def adopt(self, candidate: Candidate, axes: Mapping[Symbol, Expr]) -> Region:
        """A region in this one's inputs, sizes and subscripts, with some of its axes renamed."""
        region, names = candidate.region, dict(axes)
        for old, size in zip(region.size_symbols, candidate.sizes, strict=True):
            self._sizes.setdefault(sympify(size), size)
            names[old] = size_symbol(list(self._sizes).index(sympify(size)))
        for value in region.values:
            if isinstance(value, Subscript):
                names[value.name] = symbol(f"i{self._subscripts}")
                self._subscripts += 1
        region = map_expressions(region, lambda expr: expr.xreplace(names))
        self.inputs |= dict(zip(candidate.inputs, region.inputs, strict=True))
        self._destinations += candidate.destinations
        self._exact |= region.exact
        positions = [list(self.inputs).index(node) for node in candidate.inputs]
        values = (replace(x, input=positions[x.input]) if isinstance(x, Load) else x for x in region.values)
        return replace(region, values=tuple(values))

    def include_stores(self, region: Region, moved: Sequence[int]) -> None:
        for store in region.stores:
            self.stores.append(replace(store.renumbered(moved), output=len(self.outputs) + store.output))
        self.outputs += region.outputs

    def candidate(self, axes: Sequence[Axis]) -> Candidate:
        program = tuple(self.outputs), tuple(self.scalars.values), tuple(self.stores)
        inputs, sizes = tuple(self.inputs.values()), tuple(self._sizes.values())
        region = Region("matmul", tuple(axes), len(sizes), inputs, *program, self._exact)
        return Candidate(region, tuple(self.inputs), sizes, tuple(self._destinations)).with_region(region)


def side_by_side(candidates: Sequence[Candidate]) -> Candidate:
    """Matmuls of the same rows as one launch. Each keeps its own weights, columns and epilogue."""
    whole = Composition()
    axes: dict[Symbol, Axis] = {}
    for number, candidate in enumerate(candidates):
        region = whole.adopt(candidate, {N: symbol(f"n{number or ''}")})
        whole.include_stores(region, whole.scalars.include(region.values))
        if any(axes.setdefault(axis.symbol, axis) != axis for axis in region.axes):
            raise Unsupported("the matmuls differ in more than their columns")
    return whole.candidate(list(axes.values()))
