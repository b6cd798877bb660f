"""A matmul node and what grows around it, as a region."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import cast

import torch
from torch.fx import Node

from inductor_ext.errors import Unsupported
from inductor_ext.regions import dtypes
from inductor_ext.regions.epilogue import grow
from inductor_ext.regions.fusion import Fusion, forced_into_memory, inductor_would_inline, stored_for_others
from inductor_ext.regions.index import ONE, Index, Space, Within, ceiling, contiguous_strides, known_divisor
from inductor_ext.regions.nodes import arguments, fake, op_name, size_bytes
from inductor_ext.regions.pointwise import is_pointwise
from inductor_ext.regions.region import BATCH, Dot, K, M, N
from inductor_ext.regions.sizes import Sizes
from inductor_ext.regions.translator import Candidate, Translator
from inductor_ext.regions.views import view_source
from schedules.matmul import Matmul
from schedules.planning import Unfused
from schedules.units import VECTOR_BYTES

MATMULS = ("mm", "addmm", "bmm", "baddbmm", "_int_mm")
OTHER_MATMULS = (
    "_scaled_mm",
    "_scaled_mm_v2",
    "_grouped_mm",
    "_scaled_grouped_mm",
    "addbmm",
    "mv",
    "addmv",
    "dot",
)

_ACCUMULATED_IN = {"float16": "float32", "bfloat16": "float32", "float32": "float32", "int8": "int32"}


def operand_positions(anchor: Node) -> tuple[int, int]:
    return (1, 2) if "add" in op_name(anchor) else (0, 1)


def allows_tf32() -> bool:
    return torch.backends.cuda.matmul.fp32_precision == "tf32"


@dataclass(frozen=True)
class _Operand:
    node: Node
    base: Node
    views: list[Node]


class MatmulSite:
    """A matmul's place in the graph. Nothing here changes the graph."""

    def __init__(self, anchor: Node, fusion: Fusion) -> None:
        self.anchor, self._fusion, self._sizes = anchor, fusion, Sizes()
        if op_name(anchor) not in MATMULS:
            raise Unsupported(f"{anchor.target} is not supported")
        self.operands = [cast(Node, anchor.args[position]) for position in operand_positions(anchor)]
        self._dtype = dtypes.name_of(fake(self.operands[0]).dtype)
        if self._dtype not in _ACCUMULATED_IN or (self._dtype == "int8") != (op_name(anchor) == "_int_mm"):
            raise Unsupported(f"a product of {self._dtype} is not supported")
        if fake(self.operands[1]).dtype != fake(self.operands[0]).dtype:
            raise Unsupported("the operands' dtypes differ")
        *batch, m, n = self._sizes.shape(anchor)
        k = self._sizes.shape(self.operands[0])[-1]
        self._space = Space({BATCH: batch[0] if batch else ONE, M: m, N: n, K: k})
        if 0 in self._space.extents.values():
            raise Unsupported("the product is empty, or has nothing to sum")
        self._epilogue = grow(anchor, self._index(M, N), self._space, self._sizes, fusion)
        self.members = self._epilogue.members
        self.outputs = stored_for_others(self.members)
        if not self.outputs:
            raise Unsupported("nothing reads the product")

    def _index(self, *axes: object) -> Index:
        point = dict(zip(self._space.extents, self._space.index, strict=True))
        return tuple(point[axis] for axis in (BATCH, *axes)[-fake(self.anchor).ndim :])

    def _operand(self, node: Node) -> _Operand:
        return _Operand(node, *self._fusion.views_behind(self.anchor, node))

    def free_strides(self) -> dict[Node, Index]:
        """Aligned strides for operands that are computed only for this matmul, which saves their copy."""
        strides: dict[Node, Index] = {}
        a, b = map(self._operand, self.operands)
        for operand, axes in ((a, (M, K)), (b, (K, N))):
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

    def candidate(self, operands: list[Node], strides: dict[Node, Index]) -> Candidate:
        """The region, reading these operands. They may be larger than the anchor's, padded with zeros."""
        a, b = map(self._operand, operands)
        absorbed = self._fusion.producers(
            self.anchor, self.members, self._epilogue.before, [self._operand(x).base for x in self.operands]
        )
        inside = absorbed | self.members.keys()
        translator = Translator(self._space, self._sizes, inside, self._fusion.rounds_every_op, strides)
        loads = []
        for operand, axes in ((a, (M, K)), (b, (K, N))):
            mask = tuple(map(Within, axes, self._sizes.shape(operand.node)[-2:]))
            loads.append(translator.load(operand.node, self._index(*axes), mask, operand.views))
        tf32 = self._dtype == "float32" and allows_tf32()
        product = translator.scalars.add(Dot(_ACCUMULATED_IN[self._dtype], (loads[0], loads[1]), tf32))

        translator.known[self.anchor] = translator.finished(self.anchor, self._scaled(translator, product))
        for node, (index, mask) in self.members.items():
            source = view_source(node)
            translator.known[node] = (
                translator.known[source] if source else translator.value(node, index, mask)
            )
        for node in self.outputs:
            index, mask = self.members[node]
            edges = self._space.edges((M, N))
            translator.store(self._sizes.tensor(node), translator.known[node], index, mask + edges)
        return translator.candidate("matmul")

    def _scaled(self, translator: Translator, product: int) -> int:
        """`beta * addend + alpha * product`. With beta = 0 the addend is not read, so its NaNs stay out."""
        if "add" not in op_name(self.anchor):
            return product
        named, scalars = arguments(self.anchor), translator.scalars
        pointwise = translator.pointwise(self.anchor, self.members[self.anchor][0])

        def times(value: int, factor: object) -> int:
            return value if factor == 1 else scalars.apply("mul", value, pointwise.operand(factor, "float32"))

        product = scalars.constant(0, "float32") if named["alpha"] == 0 else times(product, named["alpha"])
        if named["beta"] == 0:
            return product
        return scalars.apply(
            "add", product, times(pointwise.operand(named["self"], "float32"), named["beta"])
        )

    def unfused(self, problem: Matmul, inputs: Iterable[Node]) -> Unfused:
        """What the epilogue would cost in Inductor's hands. The library adds a bias vector for free."""
        epilogue_bytes = (problem.fused.read_bytes + problem.fused.write_bytes) * problem.product_elements
        computed = [node for node in self.outputs if node is not self.anchor]
        full_addend = "add" in op_name(self.anchor) and fake(self.anchor.args[0]).ndim > 1  # type: ignore[arg-type]
        if not computed and not full_addend:
            return Unfused()
        product_bytes = size_bytes(self.anchor)
        if computed and all(map(inductor_would_inline, self._outside_readers())):
            launches, moved = (
                0,
                max(epilogue_bytes + product_bytes - 2 * sum(map(size_bytes, self.outputs)), 0),
            )
        else:
            launches, moved = 1, product_bytes + epilogue_bytes
        # We have to load what Inductor would compute inside its kernel, such as dropout's random numbers.
        forced = forced_into_memory(inputs)
        return Unfused(launches - len(forced), moved - 2 * sum(map(size_bytes, forced)))

    def _outside_readers(self) -> list[Node]:
        return [user for node in self.members for user in node.users if user not in self.members]
