"""Check that a region is well formed, so that a mistake in a rewrite is named where it was made."""

from collections.abc import Iterator

from inductor_ext.region.combiners import COMBINERS
from inductor_ext.region.dtypes import FLOAT8S
from inductor_ext.region.ops import OPS
from inductor_ext.region.printer import print_value
from inductor_ext.region.region import Region
from inductor_ext.region.values import Apply, Dot, Load, Reduce, Store, Subscript, Value, symbols_in


class InvalidRegion(ValueError):
    pass


def verify_region(region: Region) -> None:
    parts: list[Value | Store] = [*region.values, *region.stores]
    for position, part in enumerate(parts):
        if not all(0 <= arg < min(position, len(region.values)) for arg in part.args):
            raise InvalidRegion(f"an argument is not an earlier value: {print_value(part)}")
    for part in parts:
        if fault := next(_faults(region, part), None):
            raise InvalidRegion(f"{fault}: {print_value(part)}")
    if unwritten := set(range(len(region.outputs))) - {store.output for store in region.stores}:
        raise InvalidRegion(f"nothing stores to out{min(unwritten)}")


def _faults(region: Region, part: Value | Store) -> Iterator[str]:
    values, spans = region.values, region.spans
    subscripts = {x.name for x in (part, *(values[arg] for arg in part.args)) if isinstance(x, Subscript)}
    for name in symbols_in(part) - subscripts - {*region.extents, *region.size_symbols}:
        yield f"{name} is no axis, no size and no subscript among the arguments"
    match part:
        case Load() if part.input >= len(region.inputs) or region.tensor_of(part).dtype != part.dtype:
            yield "there is no such input of this dtype"
        case Store():
            if part.output >= len(region.outputs) or region.tensor_of(part).dtype != values[part.value].dtype:
                yield "there is no such output of this dtype"
            named = symbols_in(part).union(*(spans[each] for each in part.subscripts))
            for axis in spans[part.value] - named.intersection([*part.axes, *region.outer]):
                if region.extents[axis] != 1:
                    yield f"the value varies along {axis}, which the store does not span"
        case Apply():
            row, dtype = OPS.get(part.op), values[part.args[-1]].dtype
            if not (row and len(part.args) == row.arity and row.spelling(dtype)):
                yield "the table has no such op of these operands"
        case Dot():
            dtypes = {values[part.left].dtype, values[part.right].dtype}
            if part.rows != region.rows or (len(dtypes) > 1 and not dtypes <= set(FLOAT8S)):
                yield "the operands are not of the region's rows and of one dtype"
            if part.columns in spans[part.left] or part.rows in spans[part.right]:
                yield "an operand varies along the other one's axis"
            if None not in (part.peak, part.addend):
                yield "a peak would rescale the addend too"
            peak = None if part.peak is None else values[part.peak]
            if peak and not (
                isinstance(peak, Reduce) and (peak.combiner, peak.axis) == ("online_softmax", part.axis)
            ):
                yield "the peak is no online softmax along the same axis"
        case Reduce() if part.combiner not in COMBINERS:
            yield "the table has no such combiner"
