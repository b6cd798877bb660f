"""The axes that regions are given, and where a graph's nodes lie on them.

    y = mm(x, w).view(rows, heads, 64)  ->  the point (m, n) computes y[m, n // 64, n % 64]

The names are only labels, for whoever reads a kernel. Nothing outside `fx/` and `plan/` knows them.
"""

from dataclasses import dataclass, field

from sympy import Symbol
from torch.fx import Node

from inductor_ext.fx.sizes import Sizes
from inductor_ext.fx.views import Placement
from inductor_ext.region.index import Index, Space, symbol

BATCH, M, N, K = (symbol(name) for name in "bmnk")
KEY = symbol("j")
"""In nested products: the inner one's columns, which the outer one sums along. In attention, the keys."""
CHAIN = (KEY, K, symbol("k1"), symbol("k2"))
"""From the outermost of nested products inwards: each sums along the columns of the next."""
GATE = symbol("k3")
"""The depth of a second inner product, where it is not that of the first."""
GROUP = symbol("g")
ROW, COLUMN = symbol("row"), symbol("column")
REPEAT = symbol("repeat")
"""Which copy of an element, in an output that repeats it."""

WIDEST_GROUP = 256
"""Columns that work together have to fit in one tile."""


@dataclass(frozen=True)
class Product:
    """A product whose result the region's tiles hold."""

    depth: Symbol
    transposed: bool = False
    """Its columns are the region's rows, as in `v.T @ p.T`."""

    def oriented(self, index: Index) -> Index:
        """From the order of the region's axes to that of the product's dimensions, and back."""
        return (*index[:-2], index[-1], index[-2]) if self.transposed else index


@dataclass
class Placements:
    """A node's placement says which of its elements each point of the space computes, and under what mask.

    Every element of a placed node belongs to exactly one point.
    """

    space: Space
    sizes: Sizes
    rows: Symbol
    columns: Symbol
    whole_rows: bool
    """Statistics run along all the columns. Otherwise a block sees one tile of them."""
    products: dict[Node, Product] = field(default_factory=dict)
    placed: dict[Node, Placement] = field(default_factory=dict)
    members: set[Node] = field(default_factory=set)
    """The placed nodes that the region computes in Inductor's stead."""
    follows: dict[Node, list[Node]] = field(default_factory=dict)
    """For a member, the sources whose elements it needs are those that the same point computes."""
    groups: dict[Node, int] = field(default_factory=dict)
    """For each reduction within a tile, how many columns it spans."""
    partial_sums: dict[Node, Symbol] = field(default_factory=dict)
    """The sums of which the region does only the part along one axis. Another launch finishes them."""
    joined: set[Node] = field(default_factory=set)
    """Each `cat` whose pieces all have one placement. Every point stores an element of each piece."""

    is_depth_joined: bool = False
    """An inner product is the sum of one along K, and one along `GATE`, which is the rest of its depth."""

    def spans_columns(self, node: Node) -> bool:
        return any(i.has(self.columns) for i in self.placed[node][0])

    def is_repeated(self, node: Node) -> bool:
        return any(i.has(REPEAT) for i in self.placed[node][0])

    def stored_along(self, node: Node) -> tuple[Symbol, ...]:
        """The axes of the tile that would write a member."""
        if self.partial_sums.get(node) == self.rows:
            return (self.columns,)
        is_of_rows = self.whole_rows and not self.spans_columns(node)
        return (self.rows,) if is_of_rows else (self.rows, self.columns)
