"""A matmul node and what grows around it, as a region."""

import itertools
import math
import operator
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace

from sympy import Expr, Symbol
from torch.fx import Node

from inductor_ext.errors import Unsupported
from inductor_ext.regions import dtypes
from inductor_ext.regions.epilogue import Epilogue
from inductor_ext.regions.fusion import (
    Fusion,
    concatenates,
    forced_into_memory,
    inductor_would_inline,
    stored_for_others,
)
from inductor_ext.regions.index import ONE, Index, Space, ceiling, contiguous_strides, known_divisor, symbol
from inductor_ext.regions.nodes import fake, hint, op_name, size_bytes
from inductor_ext.regions.op import LAUNCH
from inductor_ext.regions.operands import MATMULS, operands_of, prologue_of
from inductor_ext.regions.pointwise import is_pointwise
from inductor_ext.regions.products import ACCUMULATED_IN, Operand, Product, ProductTranslator, allows_tf32
from inductor_ext.regions.reductions import is_reduction
from inductor_ext.regions.region import BATCH, K, M, N
from inductor_ext.regions.rewrites import canonical
from inductor_ext.regions.sizes import Sizes
from inductor_ext.regions.translator import Candidate, Translator
from inductor_ext.regions.views import final_readers
from schedules.matmul import Matmul
from schedules.planning import Unfused
from schedules.units import VECTOR_BYTES

_MOST_ACCUMULATORS = 4
_MOST_NORM_NODES = 64


class MatmulSite:
    """The place of one matmul, or of several that are combined. Nothing here changes the graph."""

    def __init__(self, anchors: Sequence[Node], fusion: Fusion, plain: bool = False) -> None:
        """The anchors are in graph order. A `plain` site's epilogue is only elementwise."""
        self.anchors, self.anchor, self._fusion, self._sizes = anchors, anchors[-1], fusion, Sizes()
        if len({(_operand_dtype(anchor), self._sizes.shape(anchor)) for anchor in anchors}) > 1:
            raise Unsupported("the products differ in shape or dtype")
        self.operands = [operand for anchor in anchors for operand in operands_of(anchor)]
        *batch, m, n = self._sizes.shape(self.anchor)
        self._depths: dict[Expr, Symbol] = {}
        for a in self.operands[::2]:
            self._depths.setdefault(self._sizes.shape(a)[-1], symbol(f"k{len(self._depths) or ''}"))
        depths = {axis: extent for extent, axis in self._depths.items()}
        self._space = Space({BATCH: batch[0] if batch else ONE, M: m, N: n} | depths)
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
        for operand, axes in ((a, (M, K)), (b, (K, N))) if not others else ():
            base = operand.base
            if not is_pointwise(base) or any(len(node.users) > 1 for node in (base, *operand.views)):
                continue
            tensor, vector = self._sizes.tensor(base), VECTOR_BYTES // fake(base).element_size()
            dense = len(tensor.shape) > 1 and tensor.strides == contiguous_strides(tensor.shape)
            if a.base is b.base or not dense or tensor.shape[-1] != self._space.extents[K]:
                continue
            if known_divisor(tensor.shape[-1]) % vector == 0 or self._sizes.hint(tensor.shape[-1]) < vector:
                continue
            row = vector * ceiling(tensor.shape[-1], vector)
            padded = {base: contiguous_strides((*tensor.shape[:-1], row))}
            trial = Translator(self._space, self._sizes, (), strides=padded)
            load = trial.scalars.values[trial.load(operand.node, self._index(*axes), (), operand.views)]
            if self._space.vector_width(load.address, (), K, vector) == vector:  # type: ignore[union-attr]
                strides |= padded
        return strides

    def prologues(self, beside: Collection[Node] = ()) -> list[set[Node]]:
        """For A and for B, the nodes that the kernel could absorb. Matmuls `beside` may share them."""
        found: list[set[Node]] = [set(), set()]
        for position, operand in enumerate(map(self._operand, self.operands)):
            readers = {*self.anchors, *beside, *operand.views}
            if all(readers.issuperset(view.users) for view in operand.views):
                nodes = prologue_of(self.anchor, operand.base, readers, self._fusion)
                found[position % 2].update(nodes, operand.views if nodes else ())
        return found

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
        for node in self.outputs:
            translator.output(node)
        candidate = translator.candidate("matmul")
        if not 0 < len(candidate.region.dots) <= _MOST_ACCUMULATORS:
            raise Unsupported(f"it needs {len(candidate.region.dots)} accumulators")
        return candidate.with_region(canonical(candidate.region))

    def _narrowed_space(self) -> Space:
        """Only the leading columns, if every output lies there, as after a split into gate and up."""
        limits = [{each.extent for each in self.members[x][1] if each.index == N} for x in self.outputs]
        common = set.intersection(*limits)
        if not common or self.epilogue.groups.keys() & self.members:
            return self._space
        return Space(self._space.extents | {N: min(common, key=self._sizes.hint)})

    def unfused(self, problem: Matmul, inputs: Iterable[Node], prologue: Collection[Node]) -> Unfused:
        """What the work around the products would cost in Inductor's hands, less what we add to its work."""
        operands = {self._operand(operand).base for operand in self.operands}
        launches: float = len(operands & set(prologue))
        moved: float = sum(2 * size_bytes(node) for node in operands & set(prologue))
        for node in self.outputs:
            if any(concatenates(user) for user in node.users if user not in self.members):
                launches, moved = launches - 1, moved - 2 * size_bytes(node)
        # We have to load what Inductor would compute inside its kernel, such as a table of cosines.
        forced = forced_into_memory(inputs)
        moved -= sum(2 * size_bytes(node) / _readers(node) for node in forced)
        # It stores those of one shape, such as a cosine and a sine, in one launch.
        launches -= sum({tuple(map(hint, fake(node).shape)): 1 / _readers(node) for node in forced}.values())

        computed = [node for node in self.outputs if node not in self.anchors]
        addends = (x.args[0] for x in self.anchors if "add" in op_name(x))
        if not computed and not any(fake(addend).ndim > 1 for addend in addends):  # type: ignore[arg-type]
            return Unfused(launches, moved)
        epilogue_bytes = (problem.fused.read_bytes + problem.fused.write_bytes) * problem.product_elements
        epilogue_bytes += sum(map(size_bytes, self.anchors))
        readers = [user for node in self.members for user in node.users if user not in self.members]
        launches += bool(self.epilogue.groups.keys() & self.members)
        if (
            computed
            and all(map(inductor_would_inline, readers))
            and "index_put" not in map(op_name, computed)
        ):
            epilogue_bytes = max(epilogue_bytes - 2 * sum(map(size_bytes, self.outputs)), 0)
            launches += self._feeds_a_norm_of_ours()
        else:
            launches += max(len({size_bytes(x) // fake(x).element_size() for x in computed}), 1)
        return Unfused(launches, moved + epilogue_bytes)

    def _feeds_a_norm_of_ours(self) -> bool:
        """Whether Inductor would put the epilogue in a norm that our next matmul can absorb."""
        pending = [(user, False) for node in self.members for user in node.users if user not in self.members]
        for node, reduced in itertools.islice(pending, _MOST_NORM_NODES):
            if node.target is LAUNCH and reduced:
                return True
            if is_reduction(node) or node.target is operator.getitem or self._fusion.computable(node):
                pending += ((user, reduced or is_reduction(node)) for user in node.users)
        return False


def _operand_dtype(anchor: Node) -> str:
    if op_name(anchor) not in MATMULS:
        raise Unsupported(f"{anchor.target} is not supported")
    a, b = (fake(operand).dtype for operand in operands_of(anchor))
    dtype = dtypes.name_of(a)
    if dtype not in ACCUMULATED_IN or (dtype == "int8") != (op_name(anchor) == "_int_mm"):
        raise Unsupported(f"a product of {dtype} is not supported")
    if a != b:
        raise Unsupported("the operands' dtypes differ")
    return dtype


def _readers(node: Node) -> int:
    """Layers that read one table share the cost of storing it."""
    return max(len(list(final_readers(node.users))), 1)


def library_problem(anchor: Node) -> Matmul:
    """The bare product, as the vendor's library would be given it."""
    a, b = (fake(operand) for operand in operands_of(anchor))
    *batch, m, n = map(hint, fake(anchor).shape)
    dtype = _operand_dtype(anchor)
    a_strides, b_strides = ((hint(each.stride(-2)), hint(each.stride(-1))) for each in (a, b))
    sizes = max(m, 1), max(n, 1), max(hint(a.shape[-1]), 1)
    tf32 = dtype == "float32" and allows_tf32()
    problem = Matmul(*sizes, dtype, dtype, a_strides, b_strides, max(math.prod(batch), 1), tf32)
    a_bytes, b_bytes = (
        math.gcd(
            width, *(hint(x) * each.element_size() for x in (each.storage_offset(), *each.stride()[:-2]))
        )
        for width, each in zip(problem.load_bytes, (a, b), strict=True)
    )
    return replace(problem, vector_bytes=(a_bytes, b_bytes))
