"""Make one loop of a product and what shrinks its rows: another product, some statistics, or both."""

import functools
from collections.abc import Set
from dataclasses import replace

from sympy import Integer, Symbol

from inductor_ext.errors import Unsupported
from inductor_ext.region.dtypes import BFLOAT16, HALVES, DType
from inductor_ext.region.index import ONE, Quotient, Space, known_divisor
from inductor_ext.region.region import Region
from inductor_ext.region.scalars import Scalars
from inductor_ext.region.values import Apply, Cast, Dot, Load, Subscript, Value
from inductor_ext.transforms.nest import nest_of, walk
from inductor_ext.transforms.online import in_fewest_passes, with_carried_softmax
from inductor_ext.transforms.rewrites import canonical, number_of, rewrite
from inductor_ext.transforms.splitting import reindexed

_LARGEST_SCALE = 2**16
_KEEP_RELATIVE_ERROR = ("mul", "div", "neg", "where")


def in_one_loop(region: Region) -> Region:
    """Raises `Unsupported` unless one pass over the keys gives its product and its statistics."""
    region = rewrite(replace(region, along_keys=True), functools.partial(_scaled_after, region))
    region = in_fewest_passes(with_carried_softmax(canonical(_with_shared_operands(region))))
    branch, *others = nest_of(region)
    if others or len(branch.loops) != 1 or any(each.statistics for each in walk(branch.loops[0].inner)):
        raise Unsupported("what lies between its products takes more than one pass over the keys")
    if any(loop.axis in region.spans[store.value] for loop in walk(branch.loops) for store in region.stores):
        raise Unsupported("its result also reads what lies between its products")
    return rewrite(region, functools.partial(_in_stored_dtype, _dtypes_rounded_to(region)))


def is_moderate(scale: object) -> bool:
    """An operand's scale moves behind the product, which is then larger by it, and must not overflow."""
    return isinstance(scale, int | float) and 1 / _LARGEST_SCALE <= abs(scale) <= _LARGEST_SCALE


def _scaled_after(region: Region, scalars: Scalars, dot: Value) -> int | None:
    """(q * c) @ k  ->  (q @ k) * c, so that the operands go from memory straight to the tensor cores"""
    if not isinstance(dot, Dot):
        return None
    operands, scales = [], []
    for operand, axes in ((dot.left, (dot.rows, dot.axis)), (dot.right, (dot.axis, dot.columns))):
        load, own_scales = _load_behind(scalars, operand)
        if load and not (own_scales and region.exact):
            padded = replace(load, mask=tuple(dict.fromkeys(load.mask + region.space.edges(axes))))
            operand = scalars.cast(scalars.add(padded), scalars.dtype(operand))
            scales += own_scales
        operands.append(operand)
    product = scalars.add(replace(dot, left=operands[0], right=operands[1]))
    return functools.reduce(lambda x, scale: scalars.apply(scale.op, x, scale.args[1]), scales, product)


def _load_behind(scalars: Scalars, position: int) -> tuple[Load | None, list[Apply]]:
    """The load that a value is, apart from some scales by a number and casts that would lose none of it."""
    scales, casts = list[Apply](), list[DType]()
    while not isinstance(value := scalars.values[position], Load):
        if isinstance(value, Cast):
            casts.append(value.dtype)
        elif (
            isinstance(value, Apply)
            and value.op in ("mul", "div")
            and is_moderate(number_of(scalars, value.args[1]))
        ):
            scales.append(value)
        else:
            return None, []
        position = value.args[0]
    holds_it = (x == value.dtype or (x.is_float and x.bits > value.dtype.bits) for x in casts)
    return (value, scales) if value.dtype.is_float and all(holds_it) else (None, [])


def _in_stored_dtype(rounded_to: set[DType], scalars: Scalars, dot: Value) -> int | None:
    """q.float() @ k.float()  ->  q @ k, for 16-bit operands, whose products float32 holds exactly

    So with a softmax's weights and widened bfloat16 values, if the result is rounded to that anyway.
    Float16 lacks the range: beside one large score, the other weights would fall among its subnormals.
    """
    if not isinstance(dot, Dot) or (narrow := scalars.narrow_source(dot.right)) not in HALVES:
        return None
    may_round_weights = dot.peak is not None and rounded_to == {narrow} == {BFLOAT16}
    if scalars.narrow_source(dot.left) != narrow and not may_round_weights:
        return None
    left, right = (scalars.cast(operand, narrow) for operand in (dot.left, dot.right))
    return scalars.add(replace(dot, left=left, right=right, tf32=False))


def _dtypes_rounded_to(region: Region) -> set[DType]:
    """Those that the outer product is stored in, unless something magnifies its error before."""
    later = {max(region.dots)}
    for position, value in enumerate(region.values):
        if not later.isdisjoint(value.args):
            later.add(position)
            is_harmless = isinstance(value, Cast) or getattr(value, "op", None) in _KEEP_RELATIVE_ERROR
            if not (is_harmless and value.dtype.is_float):
                return set()
    return {region.tensor_of(store).dtype for store in region.stores if store.value in later}


def _with_shared_operands(region: Region) -> Region:
    """Let a tile hold the rows of all the batches that read the same right operands, as grouped queries do.

    q[b, m] @ k[b // 4]  ->  q[4 * b + m % 4, m // 4] @ k[b]
    """
    for batch in region.outer:
        extent = region.extents[batch]
        rights = (region.values[x] for x in region.needed_for(dot.right for dot in region.dots.values()))
        addresses = [load.address for load in rights if isinstance(load, Load) and load.address.has(batch)]
        divisions = (each for address in addresses for each in address.atoms(Quotient))
        groups = {each.args[1] for each in divisions if each.args[0] == batch} if addresses else {extent}
        for group in sorted((each for each in groups - {ONE} if each.is_Integer), reverse=True):
            if known_divisor(extent) % group == 0:
                grouped = _with_rows_grouped(region, batch, group)
                if not any(region.rows in grouped.spans[dot.right] for dot in grouped.dots.values()):
                    return grouped
    return region


def _with_rows_grouped(region: Region, batch: Symbol, group: Integer) -> Region:
    rows, count = region.rows, Space({}).divmod(region.extents[batch], group)[0]
    space = Space({batch: count, rows: group * region.extents[rows]})
    row, member = space.divmod(rows, group)
    grouped = reindexed(region, space.extents, {batch: group * space.at(batch) + member, rows: row})

    def within_the_rows(value: Value, span: Set[Symbol]) -> Value:
        """A lone row had no edge to stop at, and its group has one."""
        if isinstance(value, Load | Subscript) and rows in span:
            return replace(value, mask=tuple(dict.fromkeys(value.mask + space.edges([rows]))))
        return value

    return replace(grouped, values=tuple(map(within_the_rows, grouped.values, grouped.spans)))
