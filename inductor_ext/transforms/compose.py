"""Make one region of several."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Generic

import torch
from sympy import Expr, Symbol, sympify

from inductor_ext.errors import Unsupported
from inductor_ext.region.candidate import Candidate, Handle
from inductor_ext.region.index import size_symbol, symbol
from inductor_ext.region.region import Region, Tensor
from inductor_ext.region.scalars import Scalars
from inductor_ext.region.values import Load, Store, Subscript, group_width, map_expressions
from inductor_ext.transforms.nest import nest_of
from inductor_ext.transforms.rows import rows_of


class Composition(Generic[Handle]):
    """A region that collects the inputs, sizes, values and stores of others."""

    def __init__(self) -> None:
        self.scalars = Scalars()
        self.inputs: dict[Handle, Tensor] = {}
        self._outputs: list[Tensor] = []
        self._stores: list[Store] = []
        self._sizes: dict[Expr, int | torch.SymInt] = {}
        self._destinations: list[Handle] = []
        self._subscripts, self._exact = 0, False

    def adopt(self, candidate: Candidate[Handle], axes: Mapping[Symbol, Symbol]) -> Region:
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
        positions = [list(self.inputs).index(each) for each in candidate.inputs]
        values = (replace(x, input=positions[x.input]) if isinstance(x, Load) else x for x in region.values)
        return replace(region, values=tuple(values))

    def include(self, region: Region, forwarded: Mapping[Handle, Store] | None = None) -> list[int]:
        """Add an adopted region's values and stores, and return the values' new positions.

        A load of a `forwarded` tensor gives way to the value that was to be stored at the same place.
        """
        stores = {list(self.inputs).index(tensor): store for tensor, store in (forwarded or {}).items()}

        def instead(_: int, value: object) -> int | None:
            if not (isinstance(value, Load) and (store := stores.get(value.input))):
                return None
            edges = set(region.space.edges(store.axes))
            if value.address != store.address or not set(value.mask) <= set(store.mask) == edges:
                raise Unsupported("a tensor is read in another order than it is stored")
            return store.value

        moved = self.scalars.include(region.values, instead)
        self._stores += (
            replace(x.renumbered(moved), output=len(self._outputs) + x.output) for x in region.stores
        )
        self._outputs += region.outputs
        return moved

    def candidate(self, like: Region) -> Candidate[Handle]:
        """Of the kind and on the axes of an adopted region."""
        inputs, sizes = tuple(self.inputs.values()), tuple(self._sizes.values())
        program = tuple(self._outputs), tuple(self.scalars.values), tuple(self._stores)
        region = Region(like.kind, like.axes, like.rows, len(sizes), inputs, *program, self._exact)
        region = replace(region, whole_rows=like.whole_rows)
        return Candidate(region, tuple(self.inputs), sizes, tuple(self._destinations)).with_region(region)


def side_by_side(candidates: Sequence[Candidate[Handle]]) -> Candidate[Handle]:
    """Matmuls of the same rows as one launch. Each keeps its own weights, columns and epilogue."""
    whole = Composition[Handle]()
    whole.include(joined := whole.adopt(candidates[0], {}))
    for candidate in candidates[1:]:
        [branch] = nest_of(candidate.region)
        names = {branch.columns: joined.fresh_axis(str(branch.columns)), candidate.region.rows: joined.rows}
        whole.include(region := whole.adopt(candidate, names))
        if any(joined.extents.get(axis.symbol, axis.extent) != axis.extent for axis in region.axes):
            raise Unsupported("the matmuls differ in more than their columns")
        joined = replace(joined, axes=tuple(dict.fromkeys(joined.axes + region.axes)))
    return whole.candidate(joined)


def with_its_reader(
    writer: Candidate[Handle], output: int, tensor: Handle, reduction: Candidate[Handle]
) -> Candidate[Handle]:
    """Elementwise work, done in the reduction that reads one of its outputs. All outputs remain."""
    whole, [store, *more] = Composition[Handle](), [x for x in writer.region.stores if x.output == output]
    along_rows = reduction.region.rows, rows_of(reduction.region).axis
    first = whole.adopt(writer, dict(zip(store.axes, along_rows, strict=False)))
    second = whole.adopt(reduction, {})
    is_elementwise = max(map(group_width, first.values)) == len(nest_of(writer.region)) == 1
    if more or second.outer or not (is_elementwise and set(second.axes) <= set(first.axes)):
        raise Unsupported("the reduction's rows are not those that are written")
    stored = first.stores[writer.region.stores.index(store)]
    whole.include(second, {tensor: stored.renumbered(whole.include(first))})
    return whole.candidate(replace(first, whole_rows=True))
