"""The axes that regions are given, and where the nodes around a matmul lie on them.

The names are only labels, for whoever reads a kernel. Nothing outside `fx/` and `plan/` knows them.
"""

from dataclasses import dataclass, field

from torch.fx import Node

from inductor_ext.fx.views import Placement
from inductor_ext.region.index import Space, symbol

BATCH, M, N, K = (symbol(name) for name in "bmnk")
KEY, GROUP = symbol("j"), symbol("g")
ROW, COLUMN = symbol("row"), symbol("column")
REPEAT = symbol("repeat")
"""Which copy of an element, in an output that repeats it."""

WIDEST_GROUP = 128
"""Columns that work together have to fit in one tile."""


@dataclass
class Placements:
    """A node's placement says which of its elements the lane at (m, n) computes, and under what mask."""

    space: Space
    members: dict[Node, Placement] = field(default_factory=dict)
    """The products and their consumers, in graph order."""
    follows: dict[Node, list[Node]] = field(default_factory=dict)
    """For a member, the sources whose elements it needs are those that the same lane computes."""
    groups: dict[Node, int] = field(default_factory=dict)
    """For each reduction, how many columns it spans."""
    joined: set[Node] = field(default_factory=set)
    """Each `cat` whose pieces all have one placement. Every lane stores an element of each piece."""
