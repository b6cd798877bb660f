"""The one model of Inductor's plan: what it would fuse, and what taking a region out of its graph changes.

Inductor calls the library for a product, and fuses pointwise ops into each other and into reductions.
"""

import itertools
import math
import operator
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, replace

import torch
from torch.fx import Node

from inductor_ext.fx.matmuls import matmul_op, operand_dtype, operands_of, uses_tf32
from inductor_ext.fx.nodes import (
    LOOKUPS,
    arguments,
    element_count,
    fake,
    is_tensor,
    op_name,
    size_bytes,
    tensor_inputs,
)
from inductor_ext.fx.pointwise import FILLS
from inductor_ext.fx.reductions import is_reduction, operand_of, reduced_dims
from inductor_ext.fx.views import final_readers, view_base, view_source
from inductor_ext.region.candidate import hint
from inductor_ext.region.dtypes import DType
from inductor_ext.region.op import LAUNCH
from inductor_ext.region.ops import OPS
from inductor_ext.region.reach import reachable
from schedules.matmul import Matmul, in_groups
from schedules.planning import Unfused, plan_library
from schedules.target import Target

STANDS_FOR = "inductor_ext_stands_for"
"""A key in the `meta` of a node that we wrote: the `Unfused` work that Inductor would do in its place."""

_MOST_NORM_NODES, _UNROLLED, _MOST_INLINED_LOADS = 64, 8, 4
_INLINED_BY_INDUCTOR = {
    *("convert_element_type", "copy", "copy_", "constant_pad_nd", "index_put", "fma", "cumsum"),
    *("slice_scatter", "select_scatter", "inductor_random", "inductor_randint", "cat", "iota", *LOOKUPS),
    *("repeat", "_unsafe_index", "_unsafe_masked_index", "scatter", "searchsorted", "bucketize"),
    *(f"{name}{rank}d" for name in ("avg_pool", "_adaptive_avg_pool", "upsample_nearest") for rank in (2, 3)),
    *("scatter_add", "_low_memory_max_pool_with_offsets"),
}
"""Beside pointwise ops and reductions."""
_OTHER_VIEWS = ("diagonal", "unfold")
"""Inductor reads through these, and regions do not."""


def inductor_would_inline(user: Node) -> bool:
    """Whether Inductor can compute a pointwise operand inside this user, so that it never reaches memory."""
    return all(
        all(map(inductor_would_inline, each.users))
        if op_name(each) in _OTHER_VIEWS
        else _is_inductors_pointwise(each) or is_reduction(each)
        for each in final_readers([user])
    )


def is_unrolled(node: Node) -> bool:
    """Inductor unrolls a short reduction into pointwise code, which fuses with anything."""
    shape = fake(operand_of(node)).shape if is_reduction(node) else None
    return shape is not None and math.prod(hint(shape[dim]) for dim in reduced_dims(node)) < _UNROLLED


def _concatenates(user: Node) -> bool:
    """Inductor has the producers of a `cat` write straight into its result, which our kernels cannot."""
    return any(op_name(each) == "cat" for each in final_readers([user]))


def _is_inductors_pointwise(node: Node) -> bool:
    if node.target is operator.getitem:
        node = node.all_input_nodes[0]
    tags = getattr(node.target, "tags", ())
    return bool(op_name(node)) and (torch.Tag.pointwise in tags or op_name(node) in _INLINED_BY_INDUCTOR)


def forced_into_memory(inputs: Iterable[Node]) -> list[Node]:
    """The inputs of a region that Inductor would have computed in passing, and must now store."""
    return [node for node in map(_behind_other_views, inputs) if _is_never_stored(node)]


def _is_never_stored(node: Node) -> bool:
    is_pointwise_there = _is_inductors_pointwise(node) or (is_tensor(node) and is_unrolled(node))
    is_inlined = is_pointwise_there and all(map(inductor_would_inline, node.users))
    return is_inlined and not _is_stored_for_reuse(node)


def _is_stored_for_reuse(node: Node) -> bool:
    """Inductor stores a pointwise result that has several readers and takes many loads."""

    def computed(each: Node) -> list[Node]:
        return each.all_input_nodes if _is_inductors_pointwise(each) or view_source(each) else []

    last = node
    while len(last.users) == 1 and computed(user := next(iter(last.users))) == [last]:
        last = user
    behind = itertools.islice(reachable([node], computed), _MOST_NORM_NODES)
    loads = [x for each in behind if op_name(each) in OPS for x in tensor_inputs(each) if _is_loaded(x)]
    return len(last.users) > 1 and len(loads) > _MOST_INLINED_LOADS


def _is_loaded(node: Node) -> bool:
    while view_source(node) or op_name(node) == "convert_element_type":
        node = node.all_input_nodes[0]
    return op_name(node) not in (*OPS, *FILLS, "iota")


def _behind_other_views(node: Node) -> Node:
    while op_name(node) in _OTHER_VIEWS:
        node = view_base(node.all_input_nodes[0])
    return node


def cheapest_cut(members: Sequence[Node], anchors: Iterable[Node]) -> set[Node]:
    """The members that a region should keep, so that it stores the fewest bytes.

    Its last few ops cost Inductor nothing if their readers are kernels that can compute them in passing.

    y = mm(x, w); h = y.float(); z = h * h; sum(z)  ->  store y alone, and leave h and z to the sum's kernel
    """
    grown = set(members)
    must_be_stored = (x for x in members if not all(map(inductor_would_inline, x.users.keys() - grown)))
    required = _ancestors([*anchors, *must_be_stored], grown)
    optional = [node for node in members if node not in required]
    cuts = (required | set(optional[:count]) for count in range(len(optional), -1, -1))
    return min(cuts, key=lambda cut: sum(map(size_bytes, stored_for_others(cut))))


def stored_for_others(members: Collection[Node]) -> list[Node]:
    """The members that something outside reads, directly or through views that are members too."""
    stored = set()
    for node in members:
        if any(user not in members for user in node.users):
            while (source := view_source(node)) and source in members:
                node = source
            stored.add(node)
    return sorted(stored)


def _ancestors(nodes: Iterable[Node], among: Collection[Node]) -> set[Node]:
    """Some nodes, and all that they depend on within a set."""
    return set(reachable(nodes, lambda node: (x for x in node.all_input_nodes if x in among)))


@dataclass(frozen=True)
class Boundary:
    """A region as Inductor sees it: the nodes that leave its graph, what they read, and what they store."""

    members: Collection[Node]
    inputs: Collection[Node]
    outputs: Collection[Node]
    computable: Callable[[Node], bool]

    @property
    def readers(self) -> list[Node]:
        return [user for node in self.members for user in node.users if user not in self.members]

    def beyond_inductors_kernel(self, neighbours: Collection[Node]) -> tuple[Unfused, str]:
        """For a reduction: what has to run beside our kernel and not beside Inductor's, and a cause.

        That is what Inductor would have fused with it, or with its `neighbours` over the same rows, and no
        region can take; and the outputs of which it would compute only the few elements that are read, as of
        `log_softmax(x)[rows, labels]`.
        """
        work, causes = Unfused(), []
        beside = (x for node in neighbours for x in node.users if element_count(x) == element_count(node))
        after = (user for node in neighbours for user in node.users if is_unrolled(user))
        readers = sorted({*self.readers, *beside, *after}.difference(self.members))
        stranded = [x for x in readers if self._is_stranded(x) or (x in self.readers and _concatenates(x))]
        for node in (*forced_into_memory(self.inputs), *stranded):
            work += _stored(node if is_tensor(node) else node.all_input_nodes[0])
            causes.append(f"it would also fuse {node.target}, which would need a launch beside ours")
        for node in filter(_is_never_stored, self.outputs):
            if 2 * self._elements_read(node) < element_count(node):
                work += Unfused(0, size_bytes(node))
                causes.append(f"few elements of {node.target} are read, and it computes only those")
        return work, next(iter(causes), "")

    def _is_stranded(self, node: Node) -> bool:
        if is_reduction(node):
            return is_unrolled(node)
        return inductor_would_inline(node) and not self.computable(node)

    def _elements_read(self, node: Node) -> int:
        """By all its readers outside, through any views."""
        total = 0
        for user in node.users:
            if view_source(user):
                total += self._elements_read(user)
            elif user not in self.members:
                total += element_count(user if op_name(user) in LOOKUPS else node)
        return total

    def added(self) -> Unfused:
        """The work that Inductor gains: copies into a `cat`, and storing what it computed in passing."""
        work = Unfused()
        for node in self.outputs:
            if any(_concatenates(user) for user in node.users if user not in self.members):
                work += _stored(node)
        launch_shares: dict[tuple[int, ...], float] = {}
        for node in forced_into_memory(self.inputs):
            # Layers that read one table of cosines share its cost. Tables of one shape share a launch.
            share = 1 / max(len(list(final_readers(node.users))), 1)
            if not _lies_beside_a_reduction(node):
                launch_shares[tuple(map(hint, fake(node).shape))] = share
            work += Unfused(0, share * _stored(node).moved_bytes)
        return work + Unfused(launches=sum(launch_shares.values()))

    def saved(self, anchors: Sequence[Node], problem: Matmul) -> Unfused:
        """What Inductor is spared after some products."""
        computed = [node for node in self.outputs if node not in anchors]
        # The library adds a vector by itself.
        addends = (fake(arguments(node)["self"]) for node in anchors if matmul_op(node).bare)
        if not computed and not any(addend.ndim > 1 for addend in addends):
            return Unfused()
        moved_bytes = (problem.fused.read_bytes + problem.fused.write_bytes) * problem.product_elements
        moved_bytes += sum(map(size_bytes, anchors))
        writes_in_place = "index_put" in map(op_name, computed)
        if computed and all(map(inductor_would_inline, self.readers)) and not writes_in_place:
            # The epilogue would be part of its readers' kernel, and never stored.
            moved_bytes = max(moved_bytes - 2 * sum(map(size_bytes, self.outputs)), 0)
            launches = int(self._feeds_a_norm_of_ours())
        else:
            launches = max(len(set(map(element_count, computed))), 1)
        if any(map(is_reduction, self.members)):
            launches = self._launches_with_a_reduction(computed, anchors[0], launches)
        return Unfused(launches, moved_bytes)

    def _launches_with_a_reduction(self, computed: Sequence[Node], anchor: Node, pointwise: int) -> int:
        """A reduction's kernel does the `pointwise` launches' work too, unless that joins columns anew.

        Where an op that we leave would be in that kernel, Inductor launches it all the same.
        """
        if "cat" in map(op_name, self.members):
            return 1 + pointwise
        whole = (node for node in computed if element_count(node) == element_count(anchor))
        left = (user for node in whole for user in final_readers(node.users) if user not in self.members)
        return int(not any(map(_is_inductors_pointwise, left)))

    def _feeds_a_norm_of_ours(self) -> bool:
        """Whether Inductor would put the epilogue in a norm that our next matmul can absorb."""
        pending = [(node, False) for node in self.readers]
        for node, reduced in itertools.islice(pending, _MOST_NORM_NODES):
            if node.target is LAUNCH and reduced:
                return True
            if is_reduction(node) or node.target is operator.getitem or self.computable(node):
                pending += ((user, reduced or is_reduction(node)) for user in node.users)
        return False


def _lies_beside_a_reduction(node: Node) -> bool:
    """Whether a reduction's kernel computes it anyway, and can store it too: a row's scale, or a residual."""

    def reaches_one(step: Callable[[Node], Iterable[Node]]) -> bool:
        def alike(each: Node) -> Iterable[Node]:
            others = step(each) if _is_inductors_pointwise(each) or view_source(each) else ()
            return (x for x in others if element_count(x) == element_count(node) or is_reduction(x))

        return any(map(is_reduction, itertools.islice(reachable([node], alike), _MOST_NORM_NODES)))

    def inputs(each: Node) -> Iterable[Node]:
        return (x for x in each.all_input_nodes if element_count(x) == element_count(node))

    return reaches_one(inputs) or reaches_one(lambda each: each.users)


def _stored(node: Node) -> Unfused:
    """A launch that writes a tensor, and the read of it that follows."""
    return Unfused(1, 2 * size_bytes(node))


def operand_copy(base: Node, side: int, anchors: Collection[Node], prologue: Collection[Node]) -> Unfused:
    """The launch that computes an operand for the library. Matmuls that read one weight share its cost."""
    sources = {x for node in _ancestors([base], prologue) for x in node.all_input_nodes if x not in prologue}
    read_bytes = min(sum(size_bytes(x) for x in sources if element_count(x)), size_bytes(base))
    readers = set(final_readers(base.users))
    own_share = len(readers.intersection(anchors)) / len(readers) if side else 1
    return Unfused(own_share, own_share * (read_bytes + size_bytes(base)))


def inductors_us(anchors: Sequence[Node], unfused: Unfused, target: Target, rows: int | None = None) -> float:
    """The library's products and the work around them, for the traced number of rows or for another."""
    first, *others = (replace(problem, m=rows or problem.m) for problem in map(library_problem, anchors))
    plans = plan_library(first, unfused, target), *(plan_library(each, Unfused(), target) for each in others)
    return sum(plan.predicted_us for plan in plans)


def library_problem(anchor: Node) -> Matmul:
    """The bare product, as the vendor's library would be given it."""
    a, b = (fake(operand) for operand in operands_of(anchor))
    return product_problem(a, b, operand_dtype(anchor))


def product_problem(a: torch.Tensor, b: torch.Tensor, dtype: DType) -> Matmul:
    *batch, m, k = map(hint, a.shape)
    if b.ndim > a.ndim:
        *batch, m = in_groups(max(m, 1), max(hint(b.shape[0]), 1))
    a_strides, b_strides = ((hint(each.stride(-2)), hint(each.stride(-1))) for each in (a, b))
    sizes = max(m, 1), max(hint(b.shape[-1]), 1), max(k, 1)
    problem = Matmul(
        *sizes, dtype.name, dtype.name, a_strides, b_strides, max(math.prod(batch), 1), uses_tf32(dtype)
    )
    a_bytes, b_bytes = (
        math.gcd(
            width, *(hint(x) * each.element_size() for x in (each.storage_offset(), *each.stride()[:-2]))
        )
        for width, each in zip(problem.load_bytes, (a, b), strict=True)
    )
    return replace(problem, vector_bytes=(a_bytes, b_bytes))
