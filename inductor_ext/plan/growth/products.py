"""Grow a region around a matmul, or around several whose results are combined."""

import functools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from sympy import Expr, Integer, Symbol
from torch.fx import Node

from inductor_ext.errors import Unsupported
from inductor_ext.fx.matmuls import check_arguments, is_plain_product, offsets_of, operand_dtype, operands_of
from inductor_ext.fx.nodes import fake, op_name
from inductor_ext.fx.placement import BATCH, GROUP, K, M, N, Product
from inductor_ext.fx.pointwise import is_pointwise
from inductor_ext.fx.regions import RegionTranslator
from inductor_ext.fx.scatter import SLICE_WRITES
from inductor_ext.fx.sizes import Sizes
from inductor_ext.fx.translator import Translator
from inductor_ext.fx.views import final_readers
from inductor_ext.plan.baseline import Boundary, inductor_would_inline, operand_copy
from inductor_ext.plan.growth.fusion import Fusion
from inductor_ext.plan.growth.grower import Grower, Reach
from inductor_ext.plan.growth.operands import prologue_of, thin_among
from inductor_ext.plan.growth.weights import unpacking_of
from inductor_ext.region.candidate import Candidate
from inductor_ext.region.index import ONE, Index, Space, ceiling, contiguous_strides, known_divisor, symbol
from inductor_ext.region.region import Tensor
from inductor_ext.transforms.packed.narrow import with_cheaper_operands
from inductor_ext.transforms.packed.planes import PAIRED_OPS
from inductor_ext.transforms.rewrites import canonical
from inductor_ext.transforms.swaps import with_neighbours_swapped
from schedules.matmul import Matmul
from schedules.planning import Unfused

_MOST_ACCUMULATORS = 8
"""An LSTM has four gates, each from two products."""

Layouts = Mapping[Node, Tensor]


class GrownProducts(Grower):
    def __init__(
        self, products: Sequence[Node], fusion: Fusion, reach: Reach, transposed: bool = False
    ) -> None:
        """The products are in graph order. The last one that is not thin is the anchor."""
        sizes = Sizes()
        anchor, depths = _anchor_among(products, sizes), dict[Expr, Symbol]()
        for node in products:
            depths.setdefault(sizes.shape(operands_of(node)[0])[-1], symbol(f"k{len(depths) or ''}"))
        oriented = Product(K, transposed).oriented
        *batch, m, n = oriented(sizes.shape(anchor))
        extents = {BATCH: batch[0] if batch else ONE, M: m, N: n} | {axis: x for x, axis in depths.items()}
        super().__init__(anchor, Space(extents | _groups(products)), sizes, fusion, reach)
        if 0 in self.space.extents.values():
            raise Unsupported("the product is empty, or has nothing to sum")
        self.operands = [operand for node in products for operand in operands_of(node)]
        self._behind = {operand: fusion.views_behind(anchor, operand) for operand in self.operands}
        for node in products:
            self.products[node] = Product(depths[sizes.shape(operands_of(node)[0])[-1]], transposed)
            self.seed(node, oriented(self.point(M, N)))
        self.grow()
        if not self.members.issuperset(products):
            raise Unsupported("one product needs another")

    def point(self, *axes: Symbol) -> Index:
        """The generic index of the product, or of an operand."""
        return tuple(map(self.space.at, (BATCH, *axes)))[-fake(self.anchor).ndim :]

    @property
    def is_elementwise(self) -> bool:
        return all(x in self.products or self.follows.get(x) == self.members_read_by(x) for x in self.members)

    # Operands

    def free_strides(self) -> dict[Node, Tensor]:
        """Aligned layouts for operands that are computed only for this matmul, which saves their copy."""
        layouts: dict[Node, Tensor] = {}
        bases = {base for base, _ in self._behind.values()}
        is_alone = is_plain_product(self.anchor) and len(self.operands) == len(bases) == 2
        for operand, axes in zip(self.operands, ((M, K), (K, N)) if is_alone else (), strict=False):
            base, views = self._behind[operand]
            is_computed = is_pointwise(base) or (op_name(base) in SLICE_WRITES and self.can_compute(base))
            if not is_computed or any(len(node.users) > 1 for node in (base, *views)):
                continue
            tensor = self.sizes.tensor(base)
            (*rows, length), vector = tensor.shape or (ONE,), tensor.dtype.vector
            is_dense = bool(rows) and tensor.strides == contiguous_strides(tensor.shape)
            is_ragged = known_divisor(length) % vector > 0 and self.sizes.hint(length) >= vector
            if is_dense and is_ragged and length == self.space.extents[K]:
                strides = contiguous_strides((*rows, vector * ceiling(length, vector)))
                padded = {base: replace(tensor, strides=strides)}
                trial = Translator(self.region_space, M, self.sizes, views, layouts=padded)
                load = trial.scalars.values[trial.load(operand, self.point(*axes), ())]
                if self.space.vector_width(load.address, (), K, vector) == vector:  # type: ignore[union-attr]
                    layouts |= padded
        return layouts

    def prologues(self, beside: Collection[Node] = ()) -> list[set[Node]]:
        """For A and for B, the nodes that the kernel could absorb. Matmuls `beside` may share them."""
        found: list[set[Node]] = [set(), set()]
        for position, operand in enumerate(self.operands):
            base, views = self._behind[operand]
            readers, nodes = {*self.products, *beside, *views}, self._unpacking[operand]
            if not nodes and all(readers.issuperset(view.users) for view in views):
                nodes = prologue_of(self.anchor, base, readers, self.fusion)
            found[position % 2].update(nodes)
        return found

    def weights_unpacking(self) -> set[Node]:
        """The prologue that reads B where it lies, which does not depend on the number of rows."""
        return self._unpacking[operands_of(self.anchor)[1]]

    @functools.cached_property
    def _unpacking(self) -> dict[Node, set[Node]]:
        return {x: unpacking_of(self.anchor, base, self.fusion) for x, (base, _) in self._behind.items()}

    # The region

    def with_operands(self, producers: Collection[Node], layouts: Layouts) -> RegionTranslator:
        """A translator that looks through the operands' views, up to where `layouts` has a tensor lie."""
        views = {view for x, (_, views) in self._behind.items() if x not in layouts for view in views}
        return self.translator(views.union(producers).difference(layouts), layouts, self._narrowed_space())

    @property
    def bases(self) -> list[Node]:
        """What the operands are views of."""
        return [self._behind[operand][0] for operand in self.operands]

    def candidate(self, prologue: Collection[Node] = (), layouts: Layouts | None = None) -> Candidate[Node]:
        """The operands in `layouts` may be larger than their nodes, padded with zeros."""
        if not (outputs := self.outputs()):
            raise Unsupported("nothing reads the product")
        producers = self.fusion.producers(self.anchor, self.members, self.before, self.bases)
        translator = self.with_operands(producers.union(prologue), layouts or {})
        if prologue:
            # With eager's roundings, a weight can be unpacked by 16-bit instructions.
            unpacking = (node for operand in self.operands[1::2] for node in self._unpacking[operand])
            translator.stored.update(node for node in unpacking if op_name(node) in PAIRED_OPS)
        for node in outputs:
            translator.output(node)
        candidate = translator.candidate("matmul")
        region = canonical(with_cheaper_operands(candidate.region) if prologue else candidate.region)
        if not 0 < len(region.dots) <= _MOST_ACCUMULATORS:
            raise Unsupported(f"it needs {len(region.dots)} accumulators")
        if len({region.values[dot.left].dtype for dot in region.dots.values()}) > 1:
            raise Unsupported("the products differ in dtype")
        return candidate.with_region(with_neighbours_swapped(region))

    def _narrowed_space(self) -> Space:
        """Only the leading columns, if every output lies there, as after a split into gate and up."""
        limits = [{each.extent for each in self.placed[x][1] if each.index == N} for x in self.outputs()]
        common = set.intersection(*limits) if limits else None
        if not common or self.groups.keys() & self.members:
            return self.region_space
        return Space(self.region_space.extents | {N: min(common, key=self.sizes.hint)})

    def left_out(self) -> list[tuple[Node, str]]:
        """The readers that Inductor would have fused with a pointwise kernel, and why each is no member."""
        readers = {user for node in self.members for user in node.users} - self.members
        fusable = (x for x in sorted(readers) if inductor_would_inline(x) and not _ends_a_write(x))
        was_cut = "Inductor's next kernel computes it in passing, so less is stored"
        return [(last, self.refused.get(user, was_cut)) for user in fusable for last in final_readers([user])]

    def unfused(
        self, problem: Matmul, inputs: Collection[Node], prologue: Collection[Node]
    ) -> tuple[Unfused, Unfused]:
        """What the work around the products would cost in Inductor's hands, and what we add to its work."""
        boundary = Boundary(self.members, inputs, self.outputs(), self.fusion.computable)
        sides = {base: position % 2 for position, base in enumerate(self.bases) if base in prologue}
        copies = (operand_copy(base, side, self.products, prologue) for base, side in sides.items())
        return sum(copies, boundary.saved(list(self.products), problem)), boundary.added()


def _anchor_among(products: Sequence[Node], sizes: Sizes) -> Node:
    """Raises `Unsupported` unless they can share their tiles."""
    for node in products:
        check_arguments(node)
    thin, dtypes = thin_among(products), {node: operand_dtype(node) for node in products}
    deep = [node for node in products if node not in thin] or products
    if len({dtypes[node] for node in deep}) > 1 or len(set(map(sizes.shape, products))) > 1:
        raise Unsupported("the products differ in shape or dtype")
    if any(not dtypes[node].is_float for node in thin):
        raise Unsupported("a thin product of integers is not supported")
    return deep[-1]


def _groups(products: Sequence[Node]) -> dict[Symbol, Expr]:
    """A block holds the bounds of all the groups of rows, so this guards on their number."""
    offsets = set(filter(None, map(offsets_of, products)))
    if len(offsets) > 1:
        raise Unsupported("the products group their rows differently")
    return {GROUP: Integer(int(fake(offsets.pop()).shape[0]))} if offsets else {}


def _ends_a_write(node: Node) -> bool:
    """The `copy_` after a write in place does nothing."""
    return op_name(node) == "copy_" and op_name(node.all_input_nodes[-1]) == "index_put"
