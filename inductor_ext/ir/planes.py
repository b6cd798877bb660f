"""One step of a packed weight as a product for each plane. `transforms/packed/planes.py` says why.

a @ unpack(w)  ->  a[:, 0::2] @ low_bits(w) + a[:, 1::2] @ high_bits(w)
"""

from collections.abc import Sequence

from inductor_ext.ir.builder import Builder
from inductor_ext.ir.program import Type, Value
from inductor_ext.ir.tiles import Tiles
from inductor_ext.region.dtypes import BOOL, FLOAT32, DType
from inductor_ext.region.values import Dot, Load
from inductor_ext.transforms.packed.planes import Code, Paired, Term, terms_in_pairs


def dealt_out(builder: Builder, tile: Value, count: int) -> list[Value]:
    """A tile's columns, in turn, to a power of two of narrower tiles."""
    hands = [tile]
    while len(hands) < count:
        evens, odds = zip(*map(builder.alternate, hands), strict=True)
        hands = [*evens, *odds]
    return hands


def unpack(dot: Dot, planes: Sequence[Tiles]) -> None:
    """Load what the planes share once, and leave in each scope what pairs can compute."""
    first, region = planes[0], planes[0].function.region
    for position in region.needed_for([dot.right], given=first.known):
        value = region.values[position]
        if isinstance(value, Load) and position not in first.known and first.is_alike_in_every_plane(value):
            loaded = first.value(position)
            for tiles in planes:
                tiles.known[position] = loaded
    half = region.values[dot.right].dtype
    for number, tiles in enumerate(planes):
        for position, term in terms_in_pairs(region, dot, len(planes), number).items():
            dtype = region.values[position].dtype
            tiles.known[position] = _converted(tiles.function.builder, _evaluated(term, tiles, half), dtype)


def _evaluated(term: Term, tiles: Tiles, half: DType) -> Value:
    builder = tiles.function.builder
    if isinstance(term, Code):
        items = tiles.value(term.source)
        return builder.emit("code", Type(half, items.type.shape), "field", items, attribute=term.field)
    if isinstance(term, Paired):
        return builder.apply(term.op, *(_evaluated(each, tiles, half) for each in term.operands))
    return _converted(builder, tiles.value(term), half)


def _converted(builder: Builder, value: Value, dtype: DType) -> Value:
    """An integer here is small enough for 16 bits to hold it."""
    if value.type.dtype == dtype:
        return value
    if value.type.dtype.is_float or value.type.dtype == BOOL:
        wide = builder.cast(value, FLOAT32, "as_float32")
    else:
        wide = builder.emit("code", Type(FLOAT32, value.type.shape), "from_code", value)
    return builder.cast(wide, dtype, f"as_{dtype}")
