"""Tell which loads and stores the copy engine (TMA) can do, and describe their tensors to it."""

from collections.abc import Sequence
from dataclasses import dataclass

from sympy import Expr, Symbol

from inductor_ext.regions.index import ONE, ZERO, ceiling, expand, known_divisor, known_nonnegative
from inductor_ext.regions.notation import evaluate
from inductor_ext.regions.region import BATCH, K, Load, M, N, Reduce, Region, Store, Swap
from schedules.units import ITEM_BYTES, VECTOR_BYTES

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


def describe_access(
    region: Region, access: Load | Store, *orders: tuple[Symbol, Symbol]
) -> Descriptor | None:
    """For the first order of two axes whose second is contiguous, if the other strides are whole vectors."""
    tensor, space = region.tensor_of(access), region.space
    vector = VECTOR_BYTES // ITEM_BYTES[tensor.dtype]
    strides = space.terms(access.address)
    offset = strides.pop(ONE, ZERO)
    strides = {axis: stride for axis, stride in strides.items() if stride != 0}
    edges = {condition.index: condition.extent for condition in access.mask}
    if not tensor.aligned or tensor.dtype == "bool" or known_divisor(offset) % vector:
        return None
    for outer, inner in orders:
        axes = (BATCH, outer, inner) if BATCH in strides else (outer, inner)
        if not strides.keys() <= set(axes) or len(access.mask) != 2 or edges.keys() != {outer, inner}:
            return None
        shape = tuple(edges.get(axis, space.extents[axis]) for axis in axes)
        # An axis of one element has no stride of its own.
        unit = {outer: vector * ceiling(edges[inner], vector), inner: ONE}
        steps = [strides.get(axis, unit[axis] if edges.get(axis) == 1 else ZERO) for axis in axes[-2:]]
        steps = [strides[BATCH], *steps] if BATCH in strides else steps
        whole = all(
            step != 0 and known_nonnegative(step) and known_divisor(step) % vector == 0 for step in steps[:-1]
        )
        # A store writes on to the end of its last vector.
        overruns = isinstance(access, Store) and known_divisor(edges[inner]) % vector > 0
        if steps[-1] == 1 and whole and not overruns:
            position = access.input if isinstance(access, Load) else len(region.inputs) + access.output
            return Descriptor(position, axes, offset, shape, tuple(map(expand, steps)))
    return None


def operand_descriptors(region: Region) -> tuple[Descriptor, Descriptor] | None:
    """None unless the region is one product whose operands TMA can load and wgmma can read."""
    if len(region.dots) > 1 or any(isinstance(value, Reduce | Swap) for value in region.values):
        return None
    [dot] = region.dots.values()
    a, b = (region.values[arg] for arg in dot.args)
    if not (isinstance(a, Load) and isinstance(b, Load)) or (a.dtype == "float32" and not dot.tf32):
        return None
    # Only 16-bit operands can be transposed on their way to the tensor cores.
    orders = 2 if ITEM_BYTES[a.dtype] == 2 else 1
    first = describe_access(region, a, *((M, K), (K, M))[:orders])
    second = describe_access(region, b, *((N, K), (K, N))[:orders])
    return (first, second) if first and second else None


def within_tma_limits(region: Region, sizes: Sequence[int]) -> bool:
    """Coordinates are 32 bits wide, even in a tile that hangs over an edge, and strides 40."""
    values = region.bind(sizes)
    strides = ((stride, tensor.dtype) for tensor in region.tensors for stride in tensor.strides)
    return all(evaluate(axis.extent, values) <= _LONGEST_EXTENT for axis in region.axes) and all(
        evaluate(stride, values) * ITEM_BYTES[dtype] < _STRIDE_BYTES_LIMIT for stride, dtype in strides
    )
