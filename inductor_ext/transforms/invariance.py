"""For `batch_invariant`: make a region the same for any number of rows."""

from dataclasses import replace
from typing import TypeVar

from inductor_ext.region.candidate import Candidate, Handle
from inductor_ext.region.dtypes import FLOAT32
from inductor_ext.region.index import ONE, Within, size_symbol
from inductor_ext.region.region import Axis, Region
from inductor_ext.region.scalars import Scalars
from inductor_ext.region.values import Apply, Cast, Dot, Load, Store, Subscript, Value
from inductor_ext.transforms.rewrites import rewrite

Access = TypeVar("Access", bound=Load | Store | Subscript)


def for_any_row_count(candidate: Candidate[Handle]) -> Candidate[Handle]:
    """Pass a static number of rows at launch.

    m < 130: load(64*m + k) if m < 130  ->  m < s0: load(64*m + k) if m < s0
    """
    if candidate.region.is_nested:  # Its schedule alone fixes the order of a row's arithmetic.
        return replace(candidate, region=replace(candidate.region, invariant=True))
    region = replace(_with_bias_unrounded(candidate.region), invariant=True)
    rows, count = region.rows, region.extents[region.rows]
    size = size_symbol(region.sizes) if count.is_Integer else count
    old, new = Within(rows, count), Within(rows, size)
    weights = set(region.needed_for(dot.right for dot in region.dots.values()))

    def general(access: Access, is_weight: bool = False) -> Access:
        if count == 1 and not is_weight and not isinstance(access, Subscript):
            access = _with_row_stride(access, region)
        moves = old in access.mask or (not isinstance(access, Subscript) and access.address.has(rows))
        return replace(access, mask=((new,) if moves else ()) + tuple(x for x in access.mask if x != old))

    region = replace(
        region,
        axes=tuple(Axis(rows, size) if axis.symbol == rows else axis for axis in region.axes),
        sizes=region.sizes + count.is_Integer,
        values=tuple(
            general(value, position in weights) if isinstance(value, Load | Subscript) else value
            for position, value in enumerate(region.values)
        ),
        stores=tuple(map(general, region.stores)),
    )
    passed = (int(count),) if count.is_Integer else ()
    return replace(candidate, region=region, sizes=candidate.sizes + passed)


def _with_bias_unrounded(region: Region) -> Region:
    """torch makes a linear layer `addmm` if its input is contiguous, as a batch of one may be, and else `mm`.

    round(x @ w) + bias  ->  x @ w + bias
    """

    def rule(scalars: Scalars, value: Value) -> int | None:
        if not (isinstance(value, Apply) and value.op == "add"):
            return None
        (rounded, addend), product = value.args, value.args[0]
        while isinstance(dot := scalars.values[product], Cast):
            [product] = dot.args
        while isinstance(bias := scalars.values[addend], Cast):
            [addend] = bias.args
        is_bias = isinstance(bias, Load) and len(region.tensor_of(bias).shape) == 1
        # Only the matmul's own rounding, to its operands' dtype, may go. Any other cast is the user's.
        if is_bias and isinstance(dot, Dot) and dot.dtype == FLOAT32:
            own = scalars.rounded(product, scalars.dtype(dot.left))
            return scalars.apply("add", product, value.args[1]) if rounded == own else None
        return None

    return rewrite(region, rule)


def _with_row_stride(access: Access, region: Region) -> Access:
    """A lone row's address has lost its stride. Any is right for row 0, so take that of more rows."""
    assert not isinstance(access, Subscript)
    tensor = region.tensor_of(access)
    is_one_row = len(tensor.shape) > 1 and all(extent == 1 for extent in tensor.shape[:-1])
    if not is_one_row and isinstance(access, Load):
        return access
    return replace(access, address=access.address + region.rows * (tensor.strides[-2] if is_one_row else ONE))
