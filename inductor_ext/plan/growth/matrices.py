"""Find a matrix of all pairs: some products, the pointwise work on them, and the readers that shrink it.

s = q @ k.mT;  p = exp(s - amax(s));  o = p @ v;  dv = p.mT @ do  ->  s and p, read by amax, o and dv
"""

import itertools
import math
from collections.abc import Iterable, Iterator

from torch.fx import Node

from inductor_ext.errors import Unsupported
from inductor_ext.fx.matmuls import is_matmul, is_plain_product, operands_of
from inductor_ext.fx.nodes import (
    SIZE_QUERIES,
    element_count,
    fake,
    is_float,
    is_of_the_backward_pass,
    op_name,
    size_bytes,
    tensor_inputs,
)
from inductor_ext.fx.reductions import is_reduction, operand_of, reduced_dims
from inductor_ext.fx.scatter import chosen_columns
from inductor_ext.plan.baseline import inductors_us
from inductor_ext.plan.growth.fusion import MOST_NODES, Fusion
from inductor_ext.plan.growth.grower import is_cast
from inductor_ext.plan.growth.heads import test_against_itself
from inductor_ext.plan.growth.sources import source_of
from inductor_ext.region.candidate import hint
from inductor_ext.region.reach import reachable
from schedules.nested import WIDEST_TILE
from schedules.planning import Unfused
from schedules.target import Target

_LEAST_GROWTH = 4
"""A matrix has this many times the elements of each operand, and of each reader's result."""


def is_of_pairs(node: Node) -> bool:
    if not (is_plain_product(node) and is_float(node)):
        return False
    return 0 < _LEAST_GROWTH * max(map(element_count, operands_of(node))) <= element_count(node)


def is_narrow(product: Node) -> bool:
    """Whether a tile holds a whole row, or a whole column, of its result."""
    return min(map(hint, fake(product).shape[-2:])) <= WIDEST_TILE


class Matrix:
    def __init__(self, product: Node, fusion: Fusion) -> None:
        """Raises `Unsupported` unless each reader could compute what it needs of the matrix by itself."""
        self.anchor, self._fusion, self._elements = product, fusion, element_count(product)
        self._pairs = math.prod(map(hint, fake(product).shape[-2:]))
        self.products = [product]
        """Those of the same pairs whose results are combined, as scores and their gradient are."""
        while True:
            self.wide = self._nearest(reachable(self.products, self._wide_users))
            """The products, and all that is computed from them for each pair."""
            if (products := self.products_behind(self.wide)) == self.products:
                break
            self.products = products
        users = {user for node in self.wide for user in node.users if op_name(user) not in SIZE_QUERIES}
        self.readers = sorted(users - self.wide)
        for reader in self.readers:
            self._check(reader)
        self.statistics = [reader for reader in self.readers if not is_matmul(reader)]
        if test := test_against_itself(self.wide, self.statistics):
            raise Unsupported(f"{test.target} compares the product with its own statistic")

    def _nearest(self, nodes: Iterable[Node]) -> set[Node]:
        if len(found := set(itertools.islice(nodes, 2 * MOST_NODES))) == 2 * MOST_NODES:
            raise Unsupported("too much is computed for each pair")
        return found

    def _wide_users(self, node: Node) -> Iterator[Node]:
        return (x for x in node.users if self._fusion.computable(x) and 2 * element_count(x) > self._elements)

    def terms_of(self, nodes: Iterable[Node]) -> set[Node]:
        """These nodes, and all that they need for each pair, such as a mask that every head has."""

        def inputs(node: Node) -> Iterator[Node]:
            is_loaded = not self._fusion.computable(node) and node not in self.wide - {*self.products}
            return (x for x in tensor_inputs(node) if not is_loaded and 2 * element_count(x) > self._pairs)

        return self._nearest(reachable(nodes, inputs))

    def products_behind(self, nodes: Iterable[Node]) -> list[Node]:
        return sorted(
            x for x in self.terms_of(nodes) if is_of_pairs(x) and element_count(x) == self._elements
        )

    def read_by(self, reader: Node) -> list[Node]:
        return [source for source in tensor_inputs(reader) if source in self.wide]

    def _check(self, reader: Node) -> None:
        if is_plain_product(reader):
            can_recompute = is_narrow(reader) or is_of_the_backward_pass(reader)
        else:
            can_recompute = is_reduction(reader) or bool(chosen_columns(reader))
        if not can_recompute or _LEAST_GROWTH * element_count(reader) > self._elements:
            raise Unsupported(f"{reader.target} needs the whole product")

    @property
    def is_a_loss(self) -> bool:
        """Whether the forward pass only takes its statistics."""
        return all(is_of_the_backward_pass(x) or x in self.statistics for x in self.readers)

    @property
    def rounded(self) -> list[Node]:
        """What one kernel would round and another might not. All have to, or they would not share statistics.

        An operand's scale is among them, which a chain would otherwise move behind the product.
        """
        extremes = (x for x in self.statistics if op_name(x) in ("amax", "amin", "max", "min"))
        narrow = (x for x in map(operand_of, extremes) if fake(x).element_size() < 4)
        sources = (source_of(operand, x, self._fusion) for x in self.products for operand in operands_of(x))
        scales = (node for source in sources for node in source.way if op_name(node) in ("mul", "div"))
        return [*filter(is_cast, self.products), *narrow, *scales]

    def inductors_us(self, target: Target) -> float:
        """It stores the products and their readers' operands, with a kernel for each pass and direction."""
        kernels: dict[object, set[Node]] = {}
        for reader in self.readers:
            [source, *_] = self.read_by(reader)
            stored, _ = self._fusion.views_behind(source, source)
            if stored not in self.products or is_reduction(reader):
                is_transposed = is_reduction(reader) and self._runs_down_columns(reader)
                moved = kernels.setdefault((is_of_the_backward_pass(reader), is_transposed), set())
                moved.update(self.products_behind([source]), [stored] * is_matmul(reader))
        unfused = Unfused(len(kernels), sum(size_bytes(x) for moved in kernels.values() for x in moved))
        return inductors_us([*self.products, *filter(is_matmul, self.readers)], unfused, target)

    def _runs_down_columns(self, reduction: Node) -> bool:
        behind = (x for x in self.terms_of([operand_of(reduction)]) if x in self.wide)
        turns = sum(op_name(x) == "permute" and hint(fake(x).stride(-1)) != 1 for x in behind)
        return (fake(operand_of(reduction)).ndim - 1 in reduced_dims(reduction)) == bool(turns % 2)
