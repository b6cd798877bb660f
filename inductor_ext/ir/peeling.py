"""Load a row of odd length in whole vectors, by peeling off its ends.

    row:   ..hhh|bbbbbbbb|bbbbbbbb|ttttt...        | is a 16-byte boundary

The body is aligned, and its masks hold for whole vectors. The head and the tail are one narrow tile, the rim.
"""

from dataclasses import replace

from sympy import Expr, Integer

from inductor_ext.ir.program import Bound
from inductor_ext.ir.tiles import Edge, Tiles
from inductor_ext.region.index import ZERO, Quotient, expand
from inductor_ext.transforms.nest import Loop


class Peeling:
    def __init__(self, scope: Tiles, loop: Loop, row_start: Expr, vector: int) -> None:
        self._scope, self._axis, builder = scope, loop.axis, scope.function.builder
        self._edges = frozenset(each for each in loop.mask if each.index.coeff(loop.axis) == 1)
        self._reach = scope.function.region.extents[loop.axis] + 2 * vector
        size, start = Integer(vector), scope.at(row_start)
        # The row's start then cancels out of each address, which leaves Triton a multiple of the vector.
        self._head = (
            builder.let("vectors_before", Quotient(expand(start + vector - 1), size)) * vector - start
        )
        ends = sorted((expand(each.extent - each.index + loop.axis) for each in self._edges), key=str)
        end = builder.extreme("end", "minimum", *map(scope.at, ends))
        rest = builder.extreme("rest", "maximum", expand(end - self._head), ZERO)
        self._body = builder.let("body", Quotient(rest, size) * vector)

        lanes = builder.lanes("rim", 2 * vector, 1)
        is_tail = Quotient(expand(lanes + 2 * vector - self._head), 2 * size)
        index = builder.let(loop.axis.name, lanes + self._body * is_tail)
        self.rim = scope.within(loop.axis, ZERO, index, self._reach, (1, 2 * vector))

    def body(self, start: Expr, width: int) -> Tiles:
        """So many of the body's elements."""
        offsets = self._scope.function.builder.let(
            "offsets", start + self._scope.function.builder.lanes("columns", width, 1)
        )
        tiles = self._scope.within(self._axis, start, self._head + offsets, self._reach + width, (1, width))
        return replace(tiles, edge=Edge(self._edges, (Bound(offsets, self._body),)))
