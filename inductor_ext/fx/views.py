"""Views as index maps.

`backward` takes an index into a view to the index of the same element in its source. `forward` goes the
other way, with the mask under which the element is in the view at all.
"""

import operator
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Protocol, cast

from sympy import Expr
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import guard_or_false

from inductor_ext.errors import Unsupported
from inductor_ext.fx.nodes import arguments, fake, op_name
from inductor_ext.fx.sizes import Sizes
from inductor_ext.region.index import (
    ONE,
    ZERO,
    Index,
    Mask,
    Space,
    Within,
    contiguous_strides,
    expand,
    product,
    remembered,
)

Placement = tuple[Index, Mask]


class View(Protocol):
    def backward(self, space: Space, index: Index) -> Index: ...

    def forward(self, space: Space, index: Index) -> Placement | None: ...


@dataclass(frozen=True)
class Permute:
    dims: tuple[int, ...]

    def backward(self, space: Space, index: Index) -> Index:
        return tuple(index[self.dims.index(dim)] for dim in range(len(index)))

    def forward(self, space: Space, index: Index) -> Placement:
        return tuple(index[dim] for dim in self.dims), ()


@dataclass(frozen=True)
class Reshape:
    source: Index
    result: Index

    def backward(self, space: Space, index: Index) -> Index:
        return reshape(space, index, self.result, self.source)

    def forward(self, space: Space, index: Index) -> Placement:
        return reshape(space, index, self.source, self.result), ()


@dataclass(frozen=True)
class Broadcast:
    source: Index
    result: Index

    def backward(self, space: Space, index: Index) -> Index:
        trailing = index[len(index) - len(self.source) :]
        return tuple(ZERO if extent == 1 else i for i, extent in zip(trailing, self.source, strict=True))

    def forward(self, space: Space, index: Index) -> Placement | None:
        """An element that is repeated has no single place."""
        added = len(self.result) - len(self.source)
        return ((ZERO,) * added + index, ()) if self.result == (ONE,) * added + self.source else None


@dataclass(frozen=True)
class Slice:
    dim: int
    start: Expr
    length: Expr
    step: Expr = ONE
    drops_dim: bool = False

    def backward(self, space: Space, index: Index) -> Index:
        before, after = index[: self.dim], index[self.dim + (not self.drops_dim) :]
        return (
            *before,
            expand(self.start + self.step * (ZERO if self.drops_dim else index[self.dim])),
            *after,
        )

    def forward(self, space: Space, index: Index) -> Placement:
        offset = expand(index[self.dim] - self.start)
        position, between = space.divmod(offset, self.step)
        mask = Within(offset, expand(self.step * self.length)), Within(between, ONE)
        kept = () if self.drops_dim else (ZERO if self.length == 1 else position,)
        return index[: self.dim] + kept + index[self.dim + 1 :], space.unproved(mask)

    def within(self, space: Space, index: Index) -> Placement:
        """As `forward`, for a reader. Slices that interleave then name one position for their neighbours."""
        (run, lane), (first_run, own) = (space.divmod(x, self.step) for x in (index[self.dim], self.start))
        position = expand(run - first_run)
        kept = () if self.drops_dim else (ZERO if self.length == 1 else position,)
        mask = Within(position, self.length), Within(expand(lane - own), ONE)
        return index[: self.dim] + kept + index[self.dim + 1 :], space.unproved(mask)


@dataclass(frozen=True)
class Flip:
    dims: tuple[int, ...]
    shape: Index

    def backward(self, space: Space, index: Index) -> Index:
        return tuple(
            expand(self.shape[dim] - 1 - i) if dim in self.dims else i for dim, i in enumerate(index)
        )

    def forward(self, space: Space, index: Index) -> Placement:
        return self.backward(space, index), ()


class Identity:
    def backward(self, space: Space, index: Index) -> Index:
        return index

    def forward(self, space: Space, index: Index) -> Placement:
        return index, ()


@remembered
def reshape(space: Space, index: Index, source: Index, result: Index) -> Index:
    """Runs of dimensions with equal products are mapped one by one, which keeps the expressions small."""
    mapped: list[Expr] = []
    start = 0
    for end in range(1, len(source) + 1):
        elements = product(source[start:end])
        stops = range(len(mapped) + 1, len(result) + 1)
        stop = next((stop for stop in stops if product(result[len(mapped) : stop]) == elements), None)
        if end == len(source):
            stop = len(result)  # The sizes agree here even where their spellings do not.
        elif elements == 1:
            start = end
            continue
        if stop is not None and stop > len(mapped):
            flat = space.linearize(index[start:end], contiguous_strides(source[start:end]))
            mapped += space.delinearize(flat, result[len(mapped) : stop])
            start = end
    return (*mapped, *[ZERO] * (len(result) - len(mapped)))


def _start(position: Any, extent: Any, sizes: Sizes) -> Expr:
    """A position as Python indexing reads it. Tracing has already guarded on these comparisons."""
    position = fake(position) if isinstance(position, Node) else position or 0
    if guard_or_false(position >= 0):
        return sizes(position)
    if guard_or_false(position < 0) and guard_or_false(position + extent >= 0):
        return sizes(position + extent)
    if guard_or_false(position + extent < 0):
        return ZERO
    raise Unsupported("a slice starts at a position that depends on data")


def _slice(node: Node, source: Node, sizes: Sizes) -> Slice:
    named = arguments(node)
    dim = named["dim"] % fake(source).ndim
    if "index" in named:
        return Slice(dim, _start(named["index"], fake(source).shape[dim], sizes), ONE, drops_dim=True)
    start = _start(named["start"], fake(source).shape[dim], sizes)
    return Slice(dim, start, sizes.shape(named.get("src", node))[dim], sizes(named["step"]))


def written_slice(node: Node, sizes: Sizes) -> Slice:
    """Of a `slice_scatter` or a `select_scatter`."""
    return _slice(node, node, sizes)


def _piece(node: Node, split: Node, sizes: Sizes) -> View:
    pieces, position = fake(split), node.args[1]
    dim = arguments(split)["dim"] % fake(split.all_input_nodes[0]).ndim
    if op_name(split) == "unbind":
        return Slice(dim, sizes(cast(int, position)), ONE, drops_dim=True)
    start = sum((sizes(piece.shape[dim]) for piece in pieces[:position]), ZERO)
    return Slice(dim, start, sizes.shape(node)[dim])


def _reshape(node: Node, source: Node, sizes: Sizes) -> View:
    return Reshape(sizes.shape(source), sizes.shape(node))


def _dims(node: Node) -> tuple[int, ...]:
    return tuple(dim % max(fake(node).ndim, 1) for dim in list(arguments(node).values())[1])


_SPLITS = ("split", "split_with_sizes", "unsafe_split", "unsafe_split_with_sizes", "unbind")
_VIEWS: dict[str, Callable[[Node, Node, Sizes], View]] = {
    "permute": lambda node, source, sizes: Permute(_dims(node)),
    "expand": lambda node, source, sizes: Broadcast(sizes.shape(source), sizes.shape(node)),
    "rev": lambda node, source, sizes: Flip(_dims(node), sizes.shape(node)),
    **dict.fromkeys(("reshape", "view", "_unsafe_view", "squeeze", "unsqueeze"), _reshape),
    **dict.fromkeys(("slice", "select"), _slice),
    # A split stands for its whole source, and each `getitem` after it for a slice of that.
    **dict.fromkeys(("alias", "detach", *_SPLITS), lambda node, source, sizes: Identity()),
}


def view_source(node: Node) -> Node | None:
    """The node whose elements this one only rearranges, if it is a view."""
    source = node.args[0] if node.args else None
    if not isinstance(source, Node) or node.meta.get("unbacked_bindings"):
        return None
    if node.target is operator.getitem:
        return source if op_name(source) in _SPLITS else None
    return source if op_name(node) in _VIEWS else None


def view_base(node: Node) -> Node:
    """What lies behind all of a node's views, or the node itself."""
    while source := view_source(node):
        node = source
    return node


def final_readers(users: Iterable[Node]) -> Iterator[Node]:
    """These nodes, with each view among them replaced by whatever reads it in the end."""
    pending = list(users)
    while pending:
        if view_source(user := pending.pop()):
            pending += user.users
        else:
            yield user


def operand_view(node: Node, source: Node, sizes: Sizes) -> View:
    """How a view or a pointwise op reads one of its inputs."""
    return view_of(node, sizes) if view_source(node) else Broadcast(sizes.shape(source), sizes.shape(node))


def view_of(node: Node, sizes: Sizes) -> View:
    source = view_source(node)
    assert source is not None
    return (_piece if node.target is operator.getitem else _VIEWS[op_name(node)])(node, source, sizes)
