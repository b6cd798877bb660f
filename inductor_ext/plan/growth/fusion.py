"""What may be fused with what: the rules that every kind of region grows by."""

import heapq
import itertools
from collections.abc import Callable, Collection, Iterator
from typing import cast

import torch
from torch.fx import Graph, Node

from inductor_ext.errors import Unsupported
from inductor_ext.fx.nodes import (
    COLLECTIVES,
    LOOKUPS,
    ROUNDS,
    arguments,
    element_count,
    fake,
    is_tensor,
    op_name,
    tensor_inputs,
)
from inductor_ext.fx.pointwise import FILLS, inlined_length, is_pointwise
from inductor_ext.fx.reductions import is_reduction
from inductor_ext.fx.scatter import COLUMN_WRITES, SLICE_WRITES, chosen_columns
from inductor_ext.fx.sizes import Sizes
from inductor_ext.fx.views import view_base, view_of, view_source, written_slice
from inductor_ext.plan.baseline import forced_into_memory, inductor_would_inline
from inductor_ext.region.ops import MOST_INLINED, OPS
from inductor_ext.region.reach import reachable

MOST_NODES = 128
"""A region takes at most this many consumers and this many producers, which keeps the pass linear."""
_COSTLY_NODES = 5
"""What an op counts as if it is slow to compile. A call of libdevice is inlined for each element, and
Triton's time grows with the square of a kernel's reductions and stores."""

TOO_LONG = "with one more long function the kernel would take too long to compile"

_PARTIAL_WRITES = (*SLICE_WRITES, *COLUMN_WRITES)
_GATHERING = ("cat", "iota", *LOOKUPS, *_PARTIAL_WRITES)
_MOST_PIECES = 4
"""A region reads every piece of a `cat` under a mask, so it takes only short ones."""


class Fusion:
    """Facts about one graph, each worked out once."""

    def __init__(self, graph: Graph, rounds_every_op: bool, apart: Collection[Node], frugal: bool) -> None:
        """Nodes that are set `apart` fuse with nothing. If `frugal`, no fusion may split Inductor's."""
        self.rounds_every_op, self._frugal = rounds_every_op, frugal
        self._computable: dict[Node, bool] = {}
        self._weights: dict[Node, int] = {}
        self._epochs: dict[Node, int] = {}
        epoch = 0
        for node in graph.nodes:
            epoch += _orders_work(node)
            self._epochs[node] = epoch
        self._unused_epochs = itertools.count(-1, -1)
        for node in apart:
            self.set_apart(node)

    def adopt(self, node: Node, beside: Node) -> None:
        """Let a node that was added to the graph take part."""
        self._epochs[node] = self._epochs[beside]

    def set_apart(self, *nodes: Node) -> None:
        """Let some nodes fuse with each other, and with nothing else."""
        self._epochs |= dict.fromkeys(nodes, next(self._unused_epochs))

    def together(self, anchor: Node, node: Node) -> bool:
        """Work moves across nothing that orders it, such as a write, nor between scopes such as streams."""
        same_epoch = self._epochs.get(node) == self._epochs[anchor]
        return same_epoch and (node.meta.get("custom") or {}) == (anchor.meta.get("custom") or {})

    def computable(self, node: Node) -> bool:
        """Whether a region can evaluate a node at any index, at no loss against Inductor.

        Inductor does a write into part of a tensor in place, so we take only those into a constant.
        """
        if node not in self._computable:
            is_in_place = op_name(node) in _PARTIAL_WRITES and not _is_constant(arguments(node)["self"])
            self._computable[node] = not is_in_place and is_computable(node)
        return self._computable[node]

    def joins(self, anchor: Node, node: Node) -> bool:
        """Whether an anchor's region can compute a node."""
        return self.computable(node) and self.together(anchor, node)

    def has_room(self, nodes: Collection[Node], most: int = MOST_NODES) -> bool:
        for node in itertools.filterfalse(self._weights.__contains__, nodes):
            row, is_returned = OPS.get(op_name(node)), any(user.op == "output" for user in node.users)
            is_costly = (row and row.calls_library) or is_reduction(node) or is_returned
            self._weights[node] = _COSTLY_NODES if is_costly else 1
        return sum(map(self._weights.__getitem__, nodes)) < most

    def available(self, anchor: Node, node: Node, before: Node, excluded: Collection[Node]) -> bool:
        """Whether a side input exists before some point, or can be computed from what does."""
        behind = reachable([node], lambda x: () if x < before else tensor_inputs(x))
        return all(
            count < MOST_NODES and x not in excluded and (x < before or self.joins(anchor, x))
            for count, x in enumerate(behind)
        )

    def splits_a_kernel(self, side: Node, elements: int) -> bool:
        """Whether reading a side input would make Inductor store so many elements that it would have fused.

        y = mm(x, w); y * (rand() > p)  ->  the random numbers would have to lie in memory
        """

        def large_inputs(node: Node) -> Iterator[Node]:
            return (x for x in tensor_inputs(node) if self.computable(node) and element_count(x) >= elements)

        behind = itertools.islice(reachable([side], large_inputs), MOST_NODES if self._frugal else 0)
        loaded = (x for x in behind if not self.computable(x) and element_count(x) >= elements)
        return bool(forced_into_memory(loaded))

    def producers(
        self,
        anchor: Node,
        members: Collection[Node],
        before: Node | None,
        kept: Collection[Node] = (),
        repeats: Callable[[Node], bool] = lambda node: False,
    ) -> set[Node]:
        """The nodes that feed a region and are better computed in it than loaded.

        Those are the ones that nothing else needs, which would otherwise cost a launch, the ones that
        are free to repeat, and the ones that do not exist yet at `before`. Nodes in `kept` are loaded.
        `repeats` names more that are worth computing again.
        """
        absorbed: set[Node] = set()
        dying = set(members)
        for node in _latest_first(members, absorbed):
            if _is_a_samplers_noise(node) and dying.issuperset(node.users) and self.together(anchor, node):
                absorbed.add(node)
            if not self.joins(anchor, node):
                continue
            required = before is not None and not node < before
            optional = node not in kept and self.has_room(absorbed) and can_inline(node, members, absorbed)
            if all(user in dying for user in node.users) and optional:
                dying.add(node)
            if required or node in dying or (optional and (_is_free(node) or repeats(node))):
                absorbed.add(node)
        return absorbed

    def views_behind(self, anchor: Node, node: Node) -> tuple[Node, list[Node]]:
        """The tensor that a node is a view of, and the views on the way."""
        views = []
        while (source := view_source(node)) and self.joins(anchor, node):
            views.append(node)
            node = source
        return node, views


def can_inline(node: Node, *beside: Collection[Node]) -> bool:
    """Whether a kernel of some nodes stays quick to compile with one more, which may call a long function."""
    length = inlined_length(node)
    return not length or length + sum(map(inlined_length, itertools.chain(*beside))) <= MOST_INLINED


def is_control_dependency(node: Node) -> bool:
    """torch wraps an op in one to order it after some nodes, as it does a stream's waits and events."""
    return getattr(node.target, "__name__", None) == "control_deps"


def _orders_work(node: Node) -> bool:
    """Work that moved across a collective, or its wait, would no longer overlap with the communication.

    A size that depends on data is unknown to whatever is launched before it, and so is what another stream
    has yet to write.
    """
    if node.meta.get("unbacked_bindings") or is_control_dependency(node):
        return True
    target = node.target
    is_op = isinstance(target, torch._ops.OpOverload)
    return is_op and (target._schema.is_mutable or target.namespace in COLLECTIVES)  # type: ignore[union-attr]


def _latest_first(members: Collection[Node], absorbed: set[Node]) -> Iterator[Node]:
    """The inputs of the members, and of whatever the caller adds to `absorbed`, users before sources."""
    seen = set(members)
    pending: list[_Latest] = []

    def reach(user: Node) -> None:
        for source in tensor_inputs(user):
            if source not in seen:
                seen.add(source)
                heapq.heappush(pending, _Latest(source))

    for member in members:
        reach(member)
    while pending:
        node = heapq.heappop(pending).node
        yield node
        if node in absorbed:
            reach(node)


class _Latest:
    def __init__(self, node: Node) -> None:
        self.node = node

    def __lt__(self, other: "_Latest") -> bool:
        return other.node < self.node


def _is_a_samplers_noise(node: Node) -> bool:
    """Uniform numbers that only an `argmax` reads in the end. No other kernel may draw the same ones.

    Inductor's numbers for a seed depend on its tiles. And for dropout it has a cheaper way to make them.
    """
    if op_name(node) != "inductor_random" or node.args[2] != "rand" or node.kwargs.get("offset"):
        return False
    seed = cast(Node, node.args[1])
    if op_name(seed) != "inductor_lookup_seed" or len(seed.users) > 1:
        return False
    later = reachable([node], lambda x: () if is_reduction(x) else x.users)
    ends = [x for x in itertools.islice(later, MOST_NODES) if is_reduction(x) or not x.users]
    return [op_name(x) for x in ends] in (["argmax"], ["argmin"])


def _is_constant(node: Node) -> bool:
    return op_name(view_base(node)) in FILLS


def is_computable(node: Node, most_pieces: int = _MOST_PIECES) -> bool:
    """Whether a translator can evaluate a node at any index."""
    name, sizes = op_name(node), Sizes()
    if not view_source(node) and name not in _GATHERING:
        return is_pointwise(node)
    try:
        tensors = [sizes.tensor(each) for each in (node, *tensor_inputs(node)) if is_tensor(each)]
        if name == "iota":
            sizes.each(arguments(node)[key] for key in ("start", "step"))
        elif view_source(node):
            view_of(node, sizes)
        elif name in SLICE_WRITES:
            written_slice(node, sizes)
        elif name in COLUMN_WRITES and not chosen_columns(node):
            return False
    except Unsupported:
        return False
    if name == "cat":
        kinds = {(tensor.dtype, len(tensor.shape)) for tensor in tensors}
        if len(kinds) > 1 or len(arguments(node)["tensors"]) > most_pieces:
            return False
    if name in (*LOOKUPS, *_PARTIAL_WRITES):
        devices = {fake(each).device for each in tensor_inputs(node)}
        if len(devices) > 1 or (name == "gather" and not all(tensor.shape for tensor in tensors)):
            return False
    if name == "index" and not _has_adjacent_integer_indices(node):
        return False
    return not any(0 in tensor.shape for tensor in tensors)


def _has_adjacent_integer_indices(node: Node) -> bool:
    picks = {dim: each for dim, each in enumerate(arguments(node)["indices"]) if each is not None}
    are_integers = all(fake(each).dtype in (torch.int32, torch.int64) for each in picks.values())
    return are_integers and bool(picks) and max(picks) - min(picks) == len(picks) - 1


def is_elementwise(node: Node) -> bool:
    """Of a computable node: each of its elements comes from one element of each input, found by a view."""
    return op_name(node) not in _GATHERING


def is_unary_and_never_stored(node: Node) -> bool:
    """An op of one large input, which Inductor would compute again for each of its readers."""
    sizes = Sizes()
    large = [source for source in tensor_inputs(node) if sizes.shape(source) == sizes.shape(node)]
    return len(large) <= 1 and not node.meta.get(ROUNDS) and all(map(inductor_would_inline, node.users))


def _is_free(node: Node) -> bool:
    """Views, constants, widening casts and sums of positions cost nothing to compute again."""
    if op_name(node) == "convert_element_type":
        return fake(node).element_size() >= fake(next(tensor_inputs(node))).element_size()
    if op_name(node) == "add":
        return fake(node).ndim <= 1 and fake(node).dtype == torch.int64
    return view_source(node) is not None or op_name(node) in (*FILLS, "iota")
