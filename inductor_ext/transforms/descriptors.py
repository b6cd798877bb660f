"""Tell which loads and stores the copy engine (TMA) can do, and describe their tensors to it."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

from sympy import Expr, Symbol

from inductor_ext.region.dtypes import BOOL
from inductor_ext.region.index import ONE, ZERO, ceiling, expand, known_divisor, known_nonnegative
from inductor_ext.region.notation import evaluate
from inductor_ext.region.region import Region
from inductor_ext.region.values import Dot, Load, Store

_LONGEST_EXTENT, _STRIDE_BYTES_LIMIT = 2**31 - 2**10, 2**40


@dataclass(frozen=True)
class Descriptor:
    """A strided box within a tensor. Past its edges a load gives zeros and a store does nothing."""

    tensor: int
    """Its position among the region's inputs and outputs."""
    axes: tuple[Symbol, ...]
    """The region's axes, from the outermost dimension to the contiguous one."""
    offset: Expr
    shape: tuple[Expr, ...]
    strides: tuple[Expr, ...]
    """In elements, like the offset."""


@functools.lru_cache(maxsize=4096)
def describe_access(region: Region, access: Load | Store, outer: Symbol, inner: Symbol) -> Descriptor | None:
    """If `inner` is contiguous, the other strides are whole vectors, and only the edges are masked."""
    tensor, space, vector = region.tensor_of(access), region.space, region.tensor_of(access).dtype.vector
    strides = {axis: stride for axis, stride in space.terms(access.address).items() if stride != 0}
    offset = strides.pop(ONE, ZERO)
    # An axis of one element has no stride of its own.
    units = {outer: vector * ceiling(region.extents[inner], vector), inner: ONE}
    strides = {axis: unit for axis, unit in units.items() if region.extents[axis] == 1} | strides
    axes = (*(axis for axis in region.outer if axis in strides), outer, inner)
    if strides.keys() != set(axes) or strides[inner] != 1 or space.unproved(access.mask):
        return None
    in_vectors = [offset, *(strides[axis] for axis in axes[:-1])]
    if isinstance(access, Store):  # It writes on to the end of its last vector.
        in_vectors.append(region.extents[inner])
    is_aligned = tensor.aligned and all(known_divisor(each) % vector == 0 for each in in_vectors)
    if not is_aligned or tensor.dtype == BOOL or not all(map(known_nonnegative, strides.values())):
        return None
    position = access.input if isinstance(access, Load) else len(region.inputs) + access.output
    shape, steps = (tuple(expand(each[axis]) for axis in axes) for each in (region.extents, strides))
    return Descriptor(position, axes, offset, shape, steps)


def operand_descriptors(region: Region, dot: Dot) -> list[Descriptor | None]:
    """For the left operand and the right one. Either may lie along the product's axis, or across it."""
    return [
        describe_access(region, load, across, dot.axis) or describe_access(region, load, dot.axis, across)
        if isinstance(load, Load)
        else None
        for load, across in ((region.values[dot.left], dot.rows), (region.values[dot.right], dot.columns))
    ]


def within_tma_limits(region: Region, sizes: Sequence[int]) -> bool:
    """Coordinates are 32 bits wide, even in a tile that hangs over an edge, and strides 40."""
    values = region.bind(sizes)
    stride_bytes = (x.dtype.bytes(evaluate(stride, values)) for x in region.tensors for stride in x.strides)
    extents_fit = all(0 < evaluate(axis.extent, values) <= _LONGEST_EXTENT for axis in region.axes)
    return extents_fit and all(each < _STRIDE_BYTES_LIMIT for each in stride_bytes)
