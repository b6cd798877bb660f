"""Grow a region around a product that reads another's result, which then joins as an inner loop.

    relu(x @ a) @ b;    softmax(q @ k.mT) @ v;    scaled_dot_product_attention(q, k, v)

The region grows from the outer product like any other. The inner one, and all that lies between the two,
are its producers.
"""

import itertools
import math
import operator
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import cast

from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import guard_or_false

from inductor_ext.errors import Unsupported
from inductor_ext.fx.attention import HAS_DROPOUT, is_fused_attention
from inductor_ext.fx.matmuls import check_arguments, is_matmul, is_plain_product, operand_dtype, operands_of
from inductor_ext.fx.nodes import (
    arguments,
    element_count,
    fake,
    is_float,
    is_of_the_backward_pass,
    op_name,
    size_bytes,
    tensor_inputs,
)
from inductor_ext.fx.placement import BATCH, CHAIN, GATE, KEY, K, M, N, Product
from inductor_ext.fx.pointwise import FILLS
from inductor_ext.fx.reductions import is_a_short_sum, is_reduction, operand_of
from inductor_ext.fx.sizes import Sizes
from inductor_ext.fx.views import final_readers, view_source
from inductor_ext.plan.baseline import Boundary
from inductor_ext.plan.growth.fusion import MOST_NODES, Fusion, is_computable
from inductor_ext.plan.growth.grower import Grower
from inductor_ext.plan.growth.sources import Source, halves_of, is_in_memory_anyway, source_of
from inductor_ext.plan.growth.tiles import ELEMENTWISE
from inductor_ext.region.candidate import Candidate, hint
from inductor_ext.region.index import Space, product
from inductor_ext.region.reach import reachable
from inductor_ext.region.values import symbols_in
from inductor_ext.transforms.masks import with_masks_as_bounds
from inductor_ext.transforms.nested import in_one_loop
from schedules.matmul import SMALLEST_SIDE
from schedules.nested import WIDEST_TILE
from schedules.planning import Unfused

_MAXIMA = ("amax", "max", "prepare_softmax_online")
_PLUMBING = ("where", "clone", "convert_element_type", "constant_pad_nd", *FILLS)


@dataclass(frozen=True)
class Chain:
    inner: Node
    """A product, a fused attention op, or a sum over the coordinates of all pairs of points."""
    outer: Node
    """The product that reads it, or the fused op's result."""
    side: int = 0
    """Which operand of the outer product comes from the inner one."""
    maxima: tuple[Node, ...] = ()
    """Those of a softmax that is written out between them."""
    gates: tuple[Node, ...] = ()
    """More products like the inner one, whose results are combined with it."""
    feeders: tuple[Node, ...] = ()
    """The products before the inner one, the nearest first. Each is computed once, ahead of the loop."""
    is_shared: bool = False
    """Others read what lies between the products too, and will compute it again for themselves."""

    @property
    def is_fused(self) -> bool:
        return is_fused_attention(self.inner)

    @property
    def inners(self) -> list[Node]:
        return [self.inner, *self.gates, *self.feeders]

    @property
    def products(self) -> list[Node]:
        return [] if self.is_fused else [*filter(is_plain_product, self.inners), self.outer]

    @property
    def operands(self) -> list[Node]:
        """Those that come from memory, such as queries, keys and values. The outer product's is the last."""
        if self.is_fused:
            return cast(list[Node], list(self.inner.args[:3]))
        is_fed = self.products[:-2] if self.feeders else ()
        inners = (x for node in self.products[:-1] for x in operands_of(node)[node in is_fed :])
        return [*inners, operands_of(self.outer)[1 - self.side]]

    @property
    def width(self) -> int:
        """Of the result. The inner product is computed again for each tile of it."""
        return hint(fake(self.outer).shape[-1 - self.side])


def chains_into(outer: Node, fusion: Fusion) -> Iterator[Chain]:
    """The products behind an operand, through pointwise ops and views of at least one of its matrices."""
    for side, operand in enumerate(operands_of(outer) if is_plain_product(outer) else ()):
        seen = _behind(operand, fusion)
        has_exponential = any(op_name(node) in ("exp", "exp2") for node in seen)
        readers = (user for node in seen for user in node.users if has_exponential and user < outer)
        maxima = tuple(sorted({x for x in readers if op_name(x) in _MAXIMA and is_reduction(x)}))
        products = sorted(filter(is_plain_product, seen), reverse=True)
        if products and not maxima and side == 0:
            yield from _longer(Chain(products[0], outer), products[1:], fusion)
        if len(products) == 2 and not maxima and (side or len({operands_of(x)[0] for x in products}) == 2):
            yield Chain(products[0], outer, side, gates=(products[1],))
        for inner in [*products, *filter(_is_of_all_pairs, seen)]:
            yield Chain(inner, outer, side, maxima)


def _longer(chain: Chain, others: list[Node], fusion: Fusion) -> Iterator[Chain]:
    """With the inner product's gates, and with as many products before it as there are. The longest first."""
    left = operands_of(chain.inner)[0]
    chains = [replace(chain, gates=tuple(x for x in others if operands_of(x)[0] is left))]
    while len(chains) < len(CHAIN) - 1 and SMALLEST_SIDE <= hint(fake(left).shape[-1]) <= WIDEST_TILE:
        if len(earlier := [*filter(is_plain_product, _behind(left, fusion))]) != 1:
            break
        chains.append(replace(chains[-1], feeders=(*chains[-1].feeders, *earlier)))
        left = operands_of(earlier[0])[0]
    return (each for each in reversed(chains) if each != chain)


def _is_of_all_pairs(node: Node) -> bool:
    """((x[:, None] - y) ** 2).sum(-1), where neither x nor y is nearly as large as the result"""

    def large_inputs(each: Node) -> list[Node]:
        return [x for x in tensor_inputs(each) if element_count(x) >= element_count(node)]

    behind = (
        itertools.islice(reachable([operand_of(node)], large_inputs), MOST_NODES)
        if is_a_short_sum(node)
        else ()
    )
    terms = list(behind)
    return bool(terms) and all(is_computable(x) and len(x.users) == 1 for x in terms)


def _behind(operand: Node, fusion: Fusion) -> list[Node]:
    least = math.prod(map(hint, fake(operand).shape[-2:]))

    def large_inputs(node: Node) -> Iterator[Node]:
        return (x for x in tensor_inputs(node) if element_count(x) >= least and fusion.computable(node))

    return list(itertools.islice(reachable([operand], large_inputs), MOST_NODES))


def _halves_of_joined_operands(
    chain: Chain, sources: list[Source], sizes: Sizes, fusion: Fusion
) -> list[Source]:
    """cat([q, q2]) @ cat([k, k2]).mT  ->  q @ k.mT + q2 @ k2.mT, so that the keys are not copied together"""
    if len(chain.operands) != 3 or chain.gates or chain.feeders:
        return []
    queries, keys = (halves_of(each.stored, chain.outer, fusion) for each in sources[:2])
    if not (queries and keys and all(is_in_memory_anyway(each.stored, fusion) for each in keys)):
        return []
    widths = ([sizes.shape(x)[-1] for x in arguments(each.stored)["tensors"]] for each in sources[:2])
    is_alike = (own := next(widths)) == next(widths) and sum(own) == sizes.shape(chain.operands[0])[-1]
    return [*queries, *keys] if is_alike and 1 not in own else []


class GrownChain(Grower):
    def __init__(self, chain: Chain, fusion: Fusion) -> None:
        """Raises `Unsupported` unless the chain is one loop, whose steps nothing else needs."""
        sizes, outer = Sizes(), Product(KEY, transposed=chain.side == 1)
        for node in chain.products:
            check_arguments(node)
            if not operand_dtype(node).is_float:
                raise Unsupported("one of its products is of integers")
        *batch, m, n = outer.oriented(sizes.shape(chain.outer))
        keys = outer.oriented(sizes.shape(chain.operands[-1]))[-2]
        lefts = (
            chain.operands[:1]
            if chain.is_fused
            else [operands_of(x)[0] for x in chain.products[:-1] if x not in chain.gates]
        )
        depths = dict(zip(CHAIN[1:], (sizes.shape(each)[-1] for each in lefts), strict=False))
        if gates := {sizes.shape(operands_of(x)[0])[-1] for x in chain.gates} - {depths.get(K)}:
            depths[GATE] = gates.pop()
        sources = [source_of(operand, chain.outer, fusion) for operand in chain.operands]
        if halves := _halves_of_joined_operands(chain, sources, sizes, fusion):
            depths[GATE] = sizes.shape(arguments(sources[1].stored)["tensors"][1])[-1]
            depths[K] -= depths[GATE]
            sources[:2] = (Source([*x.way, x.stored], x.stored) for x in sources[:2])
        if not all(guard_or_false(fake(x).shape[-1] <= WIDEST_TILE) for x in chain.feeders):
            raise Unsupported("a tile may not hold the width of one of its products")
        space = Space({BATCH: product(batch), M: m, N: n, KEY: keys, **depths})
        if 0 in space.extents.values():
            raise Unsupported("it is empty")
        if chain.width > (widest := WIDEST_TILE * (2 if chain.is_fused or chain.maxima else 1)):
            raise Unsupported(f"its result is wider than {widest}")
        super().__init__(chain.outer, space, sizes, fusion, ELEMENTWISE)
        self.chain, self.products[chain.outer] = chain, outer
        batch_index = space.delinearize(space.at(BATCH), batch) if batch else ()
        self.seed(chain.outer, outer.oriented((*batch_index, space.at(M), space.at(N))))
        self.grow()
        self.cut()
        self.between = set() if chain.is_fused else self._between()
        self.statistics = [] if chain.is_fused else self._statistics_for_others()
        self.is_depth_joined = bool(halves)
        self._sources = [*sources, *halves]

    def _between(self) -> set[Node]:
        """All that the members need of the inner products."""
        fusion, inners, between = self.fusion, self.chain.inners, set[Node]()

        def is_known(node: Node) -> bool:
            reduction = node.all_input_nodes[0] if node.target is operator.getitem else node
            is_loaded = self.chain.is_shared and not self.chain.maxima  # Then a statistic has its own launch.
            return fusion.computable(node) or (is_reduction(reduction) and not is_loaded)

        def sources(node: Node) -> Iterator[Node]:
            is_inside = node in self.members or node in inners or is_known(node)
            return (x for x in tensor_inputs(node) if is_inside and x > min(inners))

        for node in sorted(itertools.islice(reachable(self.members, sources), 4 * MOST_NODES)):
            is_derived = any(source in between or source in inners for source in tensor_inputs(node))
            if is_derived and is_known(node) and node not in self.members:
                between.add(node)
        if len(between) > MOST_NODES:
            raise Unsupported("too much lies between its products")
        if not all(fusion.together(self.anchor, node) for node in (*inners, *between)):
            raise Unsupported("a write to memory or the option skip lies between its products")
        if any(self._is_random(source) for node in between for source in tensor_inputs(node)):
            raise Unsupported(HAS_DROPOUT)
        return between

    def _statistics_for_others(self) -> list[Node]:
        """Those of the rows, for the backward pass. Nothing else may be read, unless the chain is shared."""
        loop, scores = {*self.chain.inners, *self.between}, self.elements(self.chain.inner)
        rows = self.space.extents[BATCH] * self.space.extents[M]
        has_whole_rows = all(self.elements(x) in (scores, rows, None) for x in loop)
        statistics, needed_elsewhere = [], set[Node]()
        for node in sorted(loop, reverse=True):
            readers = [x for x in node.users if x in needed_elsewhere or not (x in loop or x in self.members)]
            if readers and has_whole_rows and self.elements(node) == rows != scores:
                statistics.append(node)
            elif readers and self.chain.is_shared:
                needed_elsewhere.add(node)
            elif any(reader.op == "output" for reader in readers):
                raise Unsupported("it needs a gradient, or what lies between its products is returned")
            elif readers:
                raise Unsupported(f"{readers[0].target} also reads what lies between its products")
        return statistics

    def _is_random(self, node: Node) -> bool:
        is_test = op_name(node) in ("gt", "lt") and self.fusion.computable(node)
        return is_test and any("rand" in op_name(source) for source in tensor_inputs(node))

    def _masks(self, sides: Iterable[Node]) -> set[Node]:
        """Arithmetic on indices and truths is done again for each layer, since it may bound the loop."""

        def of_a_mask(nodes: Iterable[Node]) -> Iterator[Node]:
            computable = (x for x in nodes if self.can_compute(x) or op_name(x) == "constant_pad_nd")
            return (x for x in computable if view_source(x) or op_name(x) in _PLUMBING or not is_float(x))

        starts = of_a_mask(side for side in sides if side not in self.chain.operands)
        return set(itertools.islice(reachable(starts, lambda x: of_a_mask(tensor_inputs(x))), MOST_NODES))

    def candidate(self) -> Candidate[Node]:
        chain, loop = self.chain, {*self.chain.inners, *self.between}
        ways = {node for source in self._sources for node in source.way}
        in_memory = {source.stored for source in self._sources if source.stored not in source.way}
        if not in_memory.isdisjoint(loop | self.members):
            raise Unsupported("an operand is computed from the inner product")
        core = loop | self._masks(source for node in loop for source in tensor_inputs(node))
        producers = self.fusion.producers(
            self.anchor, core | self.members, self.before, chain.operands, self._is_a_shared_term
        )
        # Whatever else reads an operand's source, such as a mask or a residual, loads it too.
        translator = self.translator(core.union(producers, ways) - in_memory)
        if not (outputs := self.outputs()):
            raise Unsupported("nothing reads its result")
        for node in outputs:
            translator.output(node)
        for node in self.statistics:
            index, *others = translator.indices_of(node) or [(KEY,)]
            if others or not symbols_in(index) <= {BATCH, M, *self.sizes.symbols}:
                raise Unsupported("a statistic that is read elsewhere is not one of its rows")
            translator.store(self.sizes.tensor(node), translator.value(node, index), (M,), (), index)
        written = translator.candidate("attention" if chain.is_fused or chain.maxima else "matmul")
        is_gradient = is_of_the_backward_pass(chain.outer)
        return written.with_region(with_masks_as_bounds(in_one_loop(written.region), is_gradient))

    def _is_a_shared_term(self, node: Node) -> bool:
        """A bias for all the pairs, say, which is then computed again as the scores are."""
        return self.chain.is_shared and element_count(node) >= math.prod(
            map(hint, fake(self.chain.inner).shape[-2:])
        )

    def unfused(self, inputs: Iterable[Node]) -> Unfused:
        """What Inductor is spared beside the products or the fused op, less what we add to its work."""
        chain, outputs = self.chain, self.outputs()
        work = sum((source.copying for source in self._sources), Unfused())
        if not all(map(view_source, self.between)) or is_reduction(chain.inner):
            read = (each for each in (chain.inner, *chain.gates) if not is_reduction(each))
            work += Unfused(1, sum(map(size_bytes, [*read, operands_of(chain.outer)[chain.side]])))
        for feeder in chain.feeders:
            work += (
                Unfused(1, 2 * size_bytes(feeder))
                if not all(map(is_matmul, final_readers(feeder.users)))
                else Unfused()
            )
        if computed := [node for node in outputs if node is not chain.outer]:
            work += Unfused(1, size_bytes(chain.outer) + sum(map(size_bytes, computed)))
        # A cache is written in place, whoever reads it.
        inputs = [node for node in inputs if op_name(node) != "index_put"]
        return work - Boundary(self.members, inputs, outputs, self.fusion.computable).added()
