"""Count the operations and the bytes that a launch needs, whatever its schedule."""

import collections
import math
from collections.abc import Iterable
from dataclasses import dataclass

from sympy import Expr, Symbol

from inductor_ext.region.notation import evaluate
from inductor_ext.region.region import Region, Tensor
from inductor_ext.region.values import Apply, Load, Reduce, Store
from inductor_ext.transforms.nest import nest_of
from inductor_ext.transforms.problems import describe_nested
from schedules.matmul import in_groups
from schedules.target import Target


@dataclass(frozen=True)
class Work:
    operations: int
    """A matmul's multiplications and additions in its products, or else every op on every element."""
    moved_bytes: int
    """Each element that is read or written counts once, as if the caches were perfect."""
    arithmetic: str
    """The dtype, as targets name it, whose peak rate applies."""

    def peak_tflops(self, target: Target) -> float:
        return target.instructions_for(self.arithmetic)[0].tflops


def work_of(region: Region, sizes: tuple[int, ...]) -> Work:
    counter = _Counter(region, sizes)
    if not region.dots:
        ops = (value for value in region.values if isinstance(value, Apply | Reduce))
        return Work(sum(counter.points(counter.axes(x.args)) for x in ops), counter.moved_bytes(), "float32")
    *_, last = region.dots.values()
    return Work(
        sum(
            2 * counter.visited({*region.outer, dot.rows, dot.columns, dot.axis})
            for dot in (region.dots | region.thin_dots).values()
        ),
        counter.moved_bytes(),
        "tf32" if last.tf32 else region.values[last.left].dtype.name,
    )


class _Counter:
    def __init__(self, region: Region, sizes: tuple[int, ...]) -> None:
        self._region, self._space, self._sizes = region, region.space, region.bind(sizes)
        self._extents = {axis.symbol: self._number(axis.extent) for axis in region.axes}
        self._keys = nest_of(region)[0].loops[0].axis if region.is_nested else None
        self._visited_share = describe_nested(region, sizes).visited_share if region.is_nested else 1

    def axes(self, values: Iterable[int], indices: Iterable[Expr] = ()) -> set[Symbol]:
        """Those that any of these values or indices varies along."""
        named = {symbol for index in indices for symbol in index.free_symbols if symbol in self._extents}
        return named.union(*(self._region.spans[position] for position in values))

    def points(self, axes: Iterable[Symbol]) -> int:
        return math.prod(self._extents[axis] for axis in axes)

    def visited(self, axes: set[Symbol]) -> int:
        """Less the keys that a mask keeps the loop from."""
        return math.ceil(self.points(axes) * (self._visited_share if self._keys in axes else 1))

    def _read(self, axes: set[Symbol]) -> int:
        """By any row. Each further row brings at most one more key into a window."""
        if self._keys not in axes or self._region.rows in axes:
            return self.visited(axes)
        further = self.points(axes - {self._keys}) * (self._extents[self._region.rows] - 1)
        return min(self.visited(axes) + further, self.points(axes))

    def moved_bytes(self) -> int:
        touched: dict[tuple[int, bool, Tensor], dict[Expr, int]] = collections.defaultdict(dict)
        for access in self._region.accesses:
            position = access.input if isinstance(access, Load) else access.output
            key = position, isinstance(access, Load), self._region.tensor_of(access)
            touched[key][access.address] = self._addresses(access)
        return sum(
            tensor.dtype.bytes(min(sum(counts.values()), self._elements(tensor)))
            for (_, _, tensor), counts in touched.items()
        )

    def _addresses(self, access: Load | Store) -> int:
        """No more than the points that it runs at, nor than the values that its address's terms take."""
        spans = (self._space.bounds(varying) for varying in self._space.terms(access.address))
        values = math.prod(self._number(span[1] - span[0]) + 1 if span else math.inf for span in spans)
        groups = {self._region.groups[each].axis for each in access.args if each in self._region.groups}
        # Only the experts that get rows are read.
        used = (
            in_groups(max(self._extents[self._region.rows], 1), self._extents[axis])[0] for axis in groups
        )
        return int(
            min(self._read(self.axes(access.args, (access.address,)) - groups) * math.prod(used), values)
        )

    def _elements(self, tensor: Tensor) -> int:
        dimensions = zip(tensor.shape, tensor.strides, strict=True)
        return math.prod(self._number(extent) for extent, stride in dimensions if stride != 0)

    def _number(self, size: Expr) -> int:
        return evaluate(size, self._sizes)
