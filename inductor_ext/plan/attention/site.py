"""One attention and what grows around it, as a region."""

import contextlib
from collections.abc import Iterable

from sympy import Expr, Integer
from torch.fx import Node

from inductor_ext.errors import Unsupported
from inductor_ext.fx.attention import Attention, AttentionTranslator
from inductor_ext.fx.matmuls import operands_of
from inductor_ext.fx.nodes import fake, is_tensor, op_name, size_bytes, tensor_inputs
from inductor_ext.fx.placement import BATCH, KEY, K, M, N
from inductor_ext.fx.pointwise import FILLS
from inductor_ext.fx.sizes import Sizes
from inductor_ext.fx.views import view_source
from inductor_ext.plan.attention.search import between_products
from inductor_ext.plan.baseline import Boundary, stored_for_others
from inductor_ext.plan.fusion import MOST_NODES, Fusion
from inductor_ext.plan.matmuls.epilogue import Epilogue
from inductor_ext.region.candidate import Candidate
from inductor_ext.region.dtypes import dtype_of
from inductor_ext.region.index import ONE, ZERO, Quotient, Space, known_divisor, product
from inductor_ext.region.region import Region
from inductor_ext.region.values import Load, Reduce
from inductor_ext.transforms.masks import with_masks_as_bounds
from inductor_ext.transforms.online import with_carried_softmax
from inductor_ext.transforms.rewrites import canonical
from schedules.attention_tiles import WIDEST_HEAD
from schedules.planning import Unfused

_KEEP_RELATIVE_ERROR = ("clone", "convert_element_type", "mul", "div", "neg")


class AttentionSite:
    """Nothing here changes the graph. Raises `Unsupported` unless the attention is one pass over its keys."""

    def __init__(self, attention: Attention, fusion: Fusion, group: int = 1) -> None:
        """The rows are the queries of `group` neighbouring heads, one query after another."""
        attention.require_sizes_agree()
        self.attention, self._fusion, self._group, self._sizes = attention, fusion, group, Sizes()
        space, result = self._space(), attention.result
        self._epilogue = Epilogue([result], self._index(space), space, self._sizes, fusion, plain=True)
        members = self._epilogue.members
        self.outputs = stored_for_others(members)
        self.between = set() if attention.is_fused else between_products(attention, members, fusion)
        self._on_the_way = [self._way_from_memory(operand) for operand in attention.operands]

        core = {attention.first, *self.between, *members}
        core |= self._masks(source for node in core - members.keys() for source in tensor_inputs(node))
        absorbed = fusion.producers(result, core, self._epilogue.before, attention.operands)
        inside = core.union(absorbed, *self._on_the_way)
        keeps_error = all(
            x is result or view_source(x) or op_name(x) in _KEEP_RELATIVE_ERROR for x in members
        )
        dtypes = {dtype_of(fake(x).dtype) for x in self.outputs if keeps_error}
        translator = AttentionTranslator(
            space, self._sizes, self._epilogue, attention, inside, fusion.rounds_every_op, dtypes
        )
        for node in self.outputs:
            translator.output(node)
        if not self.outputs:
            raise Unsupported("nothing reads its result")
        written = translator.candidate("attention")
        self.candidate: Candidate[Node] = written.with_region(_in_one_pass(written.region))

    def _space(self) -> Space:
        attention, shape = self.attention, self._sizes.shape
        *batch, queries, columns = attention.oriented(shape(attention.result))
        keys, depth = attention.oriented(shape(attention.operands[2]))[-2], shape(attention.operands[0])[-1]
        groups = Space({}).divmod(product(batch), Integer(self._group))[0]
        extents = {BATCH: groups, M: self._group * queries, N: columns, KEY: keys, K: depth}
        if 0 in extents.values():
            raise Unsupported("it is empty")
        if max(map(self._sizes.hint, (depth, columns))) > WIDEST_HEAD:
            raise Unsupported(f"its heads are wider than {WIDEST_HEAD}")
        return Space(extents)

    def _index(self, space: Space) -> tuple[Expr, ...]:
        group, row, column, *_ = space.index
        query, head = space.divmod(row, Integer(self._group))
        batch = self._sizes.shape(self.attention.result)[:-2]
        heads = space.delinearize(self._group * group + head, batch) if batch else ()
        return self.attention.oriented((*heads, query, column))

    def _way_from_memory(self, operand: Node) -> list[Node]:
        """The views, copies, widenings and scales that make an operand out of a tensor in memory."""
        way, node, fusion = [], operand, self._fusion
        while fusion.computable(node) and fusion.together(self.attention.result, node):
            source, name = node.args[0], op_name(node)
            if not (isinstance(source, Node) and fake(source) is not None):
                break
            is_float = is_tensor(source) and fake(source).is_floating_point()
            widens = name == "convert_element_type" and is_float and size_bytes(source) < size_bytes(node)
            scales = name in ("mul", "div") and is_float and isinstance(node.args[1], int | float)
            if not (
                view_source(node) or name == "clone" or widens or (scales and not fusion.rounds_every_op)
            ):
                break
            way.append(node)
            node = source
        return way

    def _masks(self, sides: Iterable[Node]) -> set[Node]:
        """Arithmetic on indices and truths is done again for each layer, since it may bound the loop."""
        found: set[Node] = set()
        pending, fusion = [side for side in sides if side not in self.attention.operands], self._fusion
        while pending and len(found) < MOST_NODES:
            node = pending.pop()
            if node in found or not (
                fusion.computable(node) and fusion.together(self.attention.result, node)
            ):
                continue
            is_plumbing = view_source(node) or op_name(node) in (
                "where",
                "clone",
                "convert_element_type",
                *FILLS,
            )
            if is_plumbing or not fake(node).is_floating_point():
                found.add(node)
                pending += tensor_inputs(node)
        return found

    def with_shared_heads(self) -> "AttentionSite":
        """The site whose tiles hold all the query heads that read the same keys and values."""
        region = self.candidate.region
        extent = region.extents[BATCH]
        loads = [region.values[x] for x in region.needed_for(dot.right for dot in region.dots.values())]
        addresses = [load.address for load in loads if isinstance(load, Load)]
        quotients = (each for address in addresses for each in address.atoms(Quotient))
        groups = {each.args[1] for each in quotients if each.args[0] == BATCH}
        if not any(address.has(BATCH) for address in addresses):
            groups.add(extent)
        for group in sorted((int(each) for each in groups - {ZERO, ONE} if each.is_Integer), reverse=True):
            with contextlib.suppress(Unsupported):
                if known_divisor(extent) % group == 0:
                    return AttentionSite(self.attention, self._fusion, group)
        return self

    def unfused(self) -> Unfused:
        """What Inductor is spared beside the products or the fused op, less what we add to its work."""
        work, members = Unfused(), self._epilogue.members
        for way in self._on_the_way:
            if stored := next((node for node in way if not view_source(node)), None):
                work += Unfused(1, size_bytes(stored) + size_bytes(way[-1].args[0]))  # type: ignore[arg-type]
        if not self.attention.is_fused:
            weights = operands_of(self.attention.result)[1 - self.attention.values_side]
            work += Unfused(1, size_bytes(self.attention.first) + size_bytes(weights))
        if computed := [node for node in self.outputs if node is not self.attention.result]:
            work += Unfused(1, size_bytes(self.attention.result) + sum(map(size_bytes, computed)))
        # A cache is written in place, whoever reads it.
        inputs = [node for node in self.candidate.inputs if op_name(node) != "index_put"]
        return work - Boundary(members, inputs, self.outputs, self._fusion.computable).added()


def _in_one_pass(region: Region) -> Region:
    region = with_carried_softmax(canonical(region))
    statistics = {(x.combiner, x.elements) for x in region.values if isinstance(x, Reduce)}
    carries = [dot.peak is not None for dot in region.dots.values()]
    if len(statistics) != 1 or carries != [False, True]:
        raise Unsupported("what lies between its products is more than pointwise work and then a softmax")
    return with_masks_as_bounds(region)
