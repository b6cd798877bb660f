"""Grow a region around a head: a product whose rows are too wide for a tile, and which its readers shrink.

z = x @ w;  loss = logsumexp(z) - z[label];  dx = (softmax(z) - one_hot(label)) @ w.T
"""

from collections.abc import Collection, Iterator
from dataclasses import replace

from torch.fx import Node

from inductor_ext.errors import Unsupported
from inductor_ext.fx.matmuls import is_matmul, is_plain_product, operands_of
from inductor_ext.fx.nodes import (
    SIZE_QUERIES,
    arguments,
    element_count,
    fake,
    is_float,
    is_of_the_backward_pass,
    is_tensor,
    op_name,
    tensor_inputs,
)
from inductor_ext.fx.placement import WIDEST_GROUP, M, N
from inductor_ext.fx.pointwise import FILLS
from inductor_ext.fx.reductions import is_reduction, operand_of, reduced_dims
from inductor_ext.fx.sizes import Sizes
from inductor_ext.fx.views import Placement
from inductor_ext.plan.baseline import stored_for_others
from inductor_ext.plan.graph.surgery import dependants
from inductor_ext.plan.growth import rows
from inductor_ext.plan.growth.fusion import Fusion
from inductor_ext.plan.growth.grower import Grower, Reach
from inductor_ext.plan.growth.neighbours import space_of
from inductor_ext.plan.growth.products import GrownProducts
from inductor_ext.plan.growth.rules import elementwise
from inductor_ext.region.candidate import Candidate, hint
from inductor_ext.region.index import ZERO

_STEP_FUNCTIONS = ("sign", "copysign", "floor", "ceil", "trunc")


def _feeds_no_layer(grower: Grower, node: Node) -> None:
    if is_matmul(node) and not is_of_the_backward_pass(node):
        raise Unsupported("it feeds another layer")


def _of_logits_or_statistics(grower: Grower, node: Node) -> Placement | None:
    """Work on each row joins only if it needs nothing but statistics. Other inputs may come from the loss."""
    sources = (source for source in tensor_inputs(node) if op_name(source) not in FILLS)
    placement = elementwise(grower, node)
    is_wide = placement and any(i.has(grower.columns) for i in placement[0])
    is_one_column = placement and any(each.index.has(grower.columns) for each in placement[1])
    return placement if is_wide or (grower.members.issuperset(sources) and not is_one_column) else None


def _statistic(grower: Grower, node: Node) -> Placement | None:
    """A top-k takes many passes, so `proposals/selection.py` has its own way."""
    return None if op_name(node) == "topk" else rows.statistic(grower, node)


def _total(grower: Grower, node: Node) -> Placement | None:
    """A sum or a mean over the columns and some rows. The region leaves one sum for each row."""
    if op_name(node) not in ("sum", "mean") or operand_of(node) not in grower.members:
        return None
    index, mask = grower.placed[operand_of(node)]
    dims = [dim for dim, i in enumerate(index) if i.has(grower.columns)]
    is_whole_rows = [index[dim] for dim in dims] == [grower.columns] and dims[0] in reduced_dims(node)
    if not is_whole_rows or any(each.index.has(grower.columns) for each in mask):
        return None
    grower.partial_sums[node] = grower.columns
    return tuple(ZERO if dim in dims else i for dim, i in enumerate(index)), mask


SHARED = Reach(
    [_of_logits_or_statistics, _statistic, rows.picked, rows.written_into, _total],
    whole_rows=True,
    runs_before_readers=False,
)
"""For a product that each of its readers computes again."""
HEAD = replace(SHARED, rules=[_feeds_no_layer, *SHARED.rules])


def may_be_a_head(node: Node) -> bool:
    """A narrower product's rows fit in one tile, where an ordinary epilogue reduces them."""
    is_product = is_plain_product(node) and is_float(node)
    return is_product and hint(fake(node).shape[-1]) > WIDEST_GROUP


def is_as_wide(node: Node, logits: Node) -> bool:
    """Whether it has a head's rows and its columns, or nearly so. Such a producer must not be stored."""
    width = hint(fake(logits).shape[-1])
    return element_count(node) > max(width, element_count(logits) // width) or element_count(logits) == width


class Head(GrownProducts):
    def __init__(
        self, products: list[Node], fusion: Fusion, reach: Reach = HEAD, transposed: bool = False
    ) -> None:
        """With the default reach, this raises `Unsupported` if the product feeds another layer."""
        super().__init__(products, fusion, reach, transposed)
        self.wide = set(filter(self.spans_columns, self.members))
        """The members that have all its columns."""
        readers_of_wide = {user for node in self.wide for user in node.users}
        self.statistics = sorted((self.members - self.wide) & readers_of_wide)
        """The reductions of those, and the picks of a column."""
        readers = sorted(node for node in readers_of_wide - self.members if op_name(node) not in SIZE_QUERIES)
        self.gradients = [node for node in readers if self._takes_pieces(node)]
        """The backward pass's products with a wide member, and its sums over all the rows."""
        self.obstacles = [node for node in readers if node not in self.gradients]
        """Whatever else reads a wide member, and so needs it whole."""

    def _takes_pieces(self, reader: Node) -> bool:
        if not (is_of_the_backward_pass(reader) and self.fusion.together(self.anchor, reader)):
            return False
        [source, *others] = self.members_read_by(reader)
        index, mask = self.placed[source]
        if op_name(reader) == "sum":
            kept = [i for dim, i in enumerate(index) if dim not in reduced_dims(reader) and i != ZERO]
            return kept == [N] and not mask
        is_plain = op_name(reader) in ("mm", "bmm") and "out_dtype" not in arguments(reader)
        is_whole = index in (self.point(M, N), self.point(N, M)) and not mask
        return is_plain and is_whole and not others and len(set(operands_of(reader))) == 2

    def candidate_for(self, outputs: list[Node]) -> Candidate[Node]:
        """One region that stores these members."""
        if not outputs:
            raise Unsupported("nothing reads its rows' statistics")
        translator = self.with_operands(wide_producers(self, self.members, self.bases), {})
        translator.add_statistics()
        for node in outputs:
            translator.output(node)
        return self.simplified(self.without_a_cycle(translator.candidate("matmul")))

    def outputs_among(self, taken: Collection[Node]) -> list[Node]:
        """Those that are still read once the rest of them are gone. Wide members stay for other readers."""
        gone = set(taken)
        for node in sorted(self.members, reverse=True):
            if gone.issuperset(node.users):
                gone.add(node)
        return [node for node in stored_for_others(gone) if node in taken]


def test_against_itself(wide: Collection[Node], statistics: Collection[Node]) -> Node | None:
    """A node that jumps where a product passes one of its statistics, as in a maximum's gradient.

    Another kernel may add the product up in another order, and then no element need equal the maximum.
    """
    later = filter(is_tensor, dependants(statistics, before=max(wide).next).intersection(wide))
    return min((x for x in later if not is_float(x) or op_name(x) in _STEP_FUNCTIONS), default=None)


def around_saved_logits(logits: Node, fusion: Fusion) -> Grower:
    """In a backward pass, which reads them from memory."""
    sizes = Sizes()
    space, index = space_of(logits, [fake(logits).ndim - 1], sizes)
    grower = Grower(logits, space, sizes, fusion, HEAD)
    grower.seed(logits, index)
    grower.grow()
    grower.members.remove(logits)
    return grower


def wide_producers(grower: Grower, members: set[Node], kept: list[Node]) -> set[Node]:
    """With every wide tensor that can be computed again, such as the one-hot gradient of a pick.

    Scalars are too, so that `canonical` can see how Inductor has rewritten a softmax's scale.
    """

    def repeats(node: Node) -> bool:
        return element_count(node) == 1 or is_as_wide(node, grower.anchor)

    return grower.fusion.producers(grower.anchor, members, None, kept, repeats)


def row_sums_behind(grower: Grower, inside: set[Node]) -> Iterator[Node]:
    """Sums along the rows of wide tensors that are not the logits', which the same loop can add up."""
    for node in {source for each in inside for source in tensor_inputs(each)} - inside:
        if op_name(node) == "sum" and is_reduction(node) and grower.fusion.together(grower.anchor, node):
            extents = [grower.sizes.shape(operand_of(node))[dim] for dim in reduced_dims(node)]
            keeps_dim = fake(node).ndim == fake(operand_of(node)).ndim
            is_along_rows = keeps_dim and extents == [grower.space.extents[grower.columns]]
            if is_along_rows and inside.issuperset(node.users):
                yield node
