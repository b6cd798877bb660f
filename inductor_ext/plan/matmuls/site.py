"""A matmul node and what grows around it, as a region."""

import functools
from collections.abc import Collection, Sequence

from sympy import Expr, Integer, Symbol
from torch.fx import Node

from inductor_ext.errors import Unsupported
from inductor_ext.fx.matmuls import (
    is_plain_product,
    offsets_of,
    operand_dtype,
    operands_of,
    require_sizes_agree,
)
from inductor_ext.fx.nodes import fake, op_name
from inductor_ext.fx.placement import BATCH, GROUP, K, M, N
from inductor_ext.fx.pointwise import is_pointwise
from inductor_ext.fx.products import Operand, Product, ProductTranslator
from inductor_ext.fx.reductions import is_reduction
from inductor_ext.fx.sizes import Sizes
from inductor_ext.fx.translator import Translator
from inductor_ext.fx.views import final_readers
from inductor_ext.plan.baseline import Boundary, inductor_would_inline, operand_copy, stored_for_others
from inductor_ext.plan.fusion import Fusion
from inductor_ext.plan.matmuls.epilogue import Epilogue
from inductor_ext.plan.matmuls.operands import prologue_of, thin_among
from inductor_ext.plan.matmuls.weights import unpacking_of
from inductor_ext.region.candidate import Candidate
from inductor_ext.region.index import ONE, Index, Space, ceiling, contiguous_strides, known_divisor, symbol
from inductor_ext.transforms.narrow import with_cheaper_operands
from inductor_ext.transforms.planes import PAIRED_OPS
from inductor_ext.transforms.rewrites import canonical
from schedules.matmul import Matmul
from schedules.planning import Unfused

_MOST_ACCUMULATORS = 4


class MatmulSite:
    """The place of one matmul, or of several that are combined. Nothing here changes the graph."""

    def __init__(self, anchors: Sequence[Node], fusion: Fusion, plain: bool = False) -> None:
        """The anchors are in graph order. A `plain` site's epilogue is only elementwise."""
        self.anchors, self._fusion, self._sizes = anchors, fusion, Sizes()
        for anchor in anchors:
            require_sizes_agree(anchor)
        thin, dtypes = thin_among(anchors), {anchor: operand_dtype(anchor) for anchor in anchors}
        *_, self.anchor = deep = [anchor for anchor in anchors if anchor not in thin] or anchors
        if len({dtypes[anchor] for anchor in deep}) > 1 or len(set(map(self._sizes.shape, anchors))) > 1:
            raise Unsupported("the products differ in shape or dtype")
        if any(not dtypes[anchor].is_float for anchor in thin):
            raise Unsupported("a thin product of integers is not supported")
        self.operands = [operand for anchor in anchors for operand in operands_of(anchor)]
        *batch, m, n = self._sizes.shape(self.anchor)
        self._depths: dict[Expr, Symbol] = {}
        for a in self.operands[::2]:
            self._depths.setdefault(self._sizes.shape(a)[-1], symbol(f"k{len(self._depths) or ''}"))
        depths = {axis: extent for extent, axis in self._depths.items()}
        offsets = set(filter(None, map(offsets_of, anchors)))
        if len(offsets) > 1:
            raise Unsupported("the products group their rows differently")
        # A block holds the bounds of all the groups, so this guards on their number.
        groups = {GROUP: Integer(int(fake(offsets.pop()).shape[0]))} if offsets else {}
        self._space = Space({BATCH: batch[0] if batch else ONE, M: m, N: n} | depths | groups)
        if 0 in self._space.extents.values():
            raise Unsupported("the product is empty, or has nothing to sum")
        self.epilogue = Epilogue(anchors, self._index(M, N), self._space, self._sizes, fusion, plain)
        self.members = self.epilogue.members
        self.outputs = stored_for_others(self.members)
        if not self.outputs or not self.members.keys() >= set(anchors):
            raise Unsupported(
                "nothing reads the product" if len(anchors) == 1 else "one product needs another"
            )

    def _index(self, *axes: object) -> Index:
        point = dict(zip(self._space.extents, self._space.index, strict=True))
        return tuple(point[axis] for axis in (BATCH, *axes)[-fake(self.anchor).ndim :])

    def _operand(self, node: Node) -> Operand:
        return Operand(node, *self._fusion.views_behind(self.anchor, node))

    def free_strides(self) -> dict[Node, Index]:
        """Aligned strides for operands that are computed only for this matmul, which saves their copy."""
        strides: dict[Node, Index] = {}
        a, b, *others = map(self._operand, self.operands)
        for operand, axes in (
            ((a, (M, K)), (b, (K, N))) if is_plain_product(self.anchor) and not others else ()
        ):
            base = operand.base
            if not is_pointwise(base) or any(len(node.users) > 1 for node in (base, *operand.views)):
                continue
            tensor = self._sizes.tensor(base)
            vector = tensor.dtype.vector
            dense = len(tensor.shape) > 1 and tensor.strides == contiguous_strides(tensor.shape)
            if a.base is b.base or not dense or tensor.shape[-1] != self._space.extents[K]:
                continue
            if known_divisor(tensor.shape[-1]) % vector == 0 or self._sizes.hint(tensor.shape[-1]) < vector:
                continue
            row = vector * ceiling(tensor.shape[-1], vector)
            padded = {base: contiguous_strides((*tensor.shape[:-1], row))}
            trial = Translator(self._space, M, self._sizes, (), strides=padded)
            load = trial.scalars.values[trial.load(operand.node, self._index(*axes), (), operand.views)]
            if self._space.vector_width(load.address, (), K, vector) == vector:  # type: ignore[union-attr]
                strides |= padded
        return strides

    def prologues(self, beside: Collection[Node] = ()) -> list[set[Node]]:
        """For A and for B, the nodes that the kernel could absorb. Matmuls `beside` may share them."""
        found: list[set[Node]] = [set(), set()]
        for position, operand in enumerate(map(self._operand, self.operands)):
            readers, nodes = {*self.anchors, *beside, *operand.views}, self._unpacking[operand.node]
            if not nodes and all(readers.issuperset(view.users) for view in operand.views):
                nodes = prologue_of(self.anchor, operand.base, readers, self._fusion)
            found[position % 2].update(nodes, operand.views if nodes else ())
        return found

    def weights_unpacking(self) -> set[Node]:
        """The prologue that reads B where it lies, which does not depend on the number of rows."""
        b = self._operand(operands_of(self.anchor)[1])
        return {*nodes, *b.views} if (nodes := self._unpacking[b.node]) else nodes

    @functools.cached_property
    def _unpacking(self) -> dict[Node, set[Node]]:
        return {x: unpacking_of(self.anchor, self._operand(x).base, self._fusion) for x in self.operands}

    def candidate(
        self, operands: list[Node], strides: dict[Node, Index], prologue: Collection[Node]
    ) -> Candidate:
        """The region, reading these operands. They may be larger than the anchors', padded with zeros."""
        described = [self._operand(operand) for operand in operands]
        products = {
            anchor: Product(a, b, self._depths[self._sizes.shape(operands_of(anchor)[0])[-1]])
            for anchor, a, b in zip(self.anchors, described[::2], described[1::2], strict=True)
        }
        bases = [self._operand(operand).base for operand in self.operands]
        absorbed = self._fusion.producers(self.anchor, self.members, self.epilogue.before, bases)
        translator = ProductTranslator(
            self._narrowed_space(),
            self._sizes,
            self.epilogue,
            products,
            absorbed | set(prologue),
            self._fusion.rounds_every_op,
            strides,
        )
        if any(map(is_reduction, self.members)):
            # A backward pass combines a saved statistic with a saved tensor, so the two have to agree.
            translator.stored = [*translator.stored, *self.outputs]
        if prologue:
            # With eager's roundings, a weight can be unpacked by 16-bit instructions.
            unpacking = set().union(*(self._unpacking[each] for each in self.operands[1::2]))
            translator.stored = {*translator.stored, *(x for x in unpacking if op_name(x) in PAIRED_OPS)}
        for node in self.outputs:
            translator.output(node)
        candidate = translator.candidate("matmul")
        region = with_cheaper_operands(candidate.region) if prologue else candidate.region
        candidate = candidate.with_region(canonical(region))
        if not 0 < len(candidate.region.dots) <= _MOST_ACCUMULATORS:
            raise Unsupported(f"it needs {len(candidate.region.dots)} accumulators")
        if len({candidate.region.values[dot.left].dtype for dot in candidate.region.dots.values()}) > 1:
            raise Unsupported("the products differ in dtype")
        return candidate

    def _narrowed_space(self) -> Space:
        """Only the leading columns, if every output lies there, as after a split into gate and up."""
        limits = [{each.extent for each in self.members[x][1] if each.index == N} for x in self.outputs]
        common = set.intersection(*limits)
        if not common or self.epilogue.groups.keys() & self.members:
            return self._space
        return Space(self._space.extents | {N: min(common, key=self._sizes.hint)})

    def left_out(self) -> list[tuple[Node, str]]:
        """The readers that Inductor would have fused with a pointwise kernel, and why each is no member."""
        readers = {user for node in self.members for user in node.users} - self.members.keys()
        # The `copy_` after a write in place does nothing.
        fusable = (x for x in sorted(readers) if inductor_would_inline(x) and not _ends_a_write(x))
        return [(last, self.epilogue.why_not(user)) for user in fusable for last in final_readers([user])]

    def unfused(self, problem: Matmul, inputs: Collection[Node], prologue: Collection[Node]) -> Unfused:
        """What the work around the products would cost in Inductor's hands, less what we add to its work."""
        boundary = Boundary(self.members, inputs, self.outputs, self._fusion.computable)
        sides = {self._operand(operand).base: position % 2 for position, operand in enumerate(self.operands)}
        copies = (operand_copy(x, side, self.anchors, prologue) for x, side in sides.items() if x in prologue)
        return sum(copies, boundary.saved(self.anchors, problem)) - boundary.added()


def _ends_a_write(node: Node) -> bool:
    return op_name(node) == "copy_" and op_name(node.all_input_nodes[-1]) == "index_put"
