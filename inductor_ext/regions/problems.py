"""Describe a region to the planner, in plain numbers."""

import functools
import math

from sympy import Symbol

from inductor_ext.regions.notation import evaluate
from inductor_ext.regions.region import BATCH, COLUMN, ROW, Apply, Dot, K, Load, M, N, Region, Store
from schedules.copy import Copy
from schedules.matmul import Epilogue, Matmul
from schedules.units import ITEM_BYTES, VECTOR_BYTES


def extents(region: Region, sizes: tuple[int, ...]) -> dict[Symbol, int]:
    """An empty launch runs nothing, so it may as well be planned as the smallest one."""
    return {axis.symbol: max(evaluate(axis.extent, region.bind(sizes)), 1) for axis in region.axes}


def vector_width(
    region: Region, access: Load | Store, axes: tuple[Symbol, ...], masked_k: bool = True
) -> int:
    """The most elements that one thread can move at once, along any of these axes."""
    tensor = region.tensor_of(access)
    most = VECTOR_BYTES // ITEM_BYTES[tensor.dtype] if tensor.aligned else 1
    mask = tuple(condition for condition in access.mask if masked_k or condition.index != K)
    return max(region.space.vector_width(access.address, mask, axis, most) for axis in axes)


@functools.lru_cache(maxsize=4096)
def describe_matmul(region: Region, sizes: tuple[int, ...]) -> Matmul:
    extent = extents(region, sizes)
    [dot] = (value for value in region.values if isinstance(value, Dot))
    a, b = (region.values[arg] for arg in dot.args)
    assert isinstance(a, Load) and isinstance(b, Load)
    origin = region.bind(sizes) | dict.fromkeys(extent, 0)

    def stride(load: Load, axis: Symbol) -> int:
        return evaluate(load.address, origin | {axis: 1}) - evaluate(load.address, origin)

    operands = (a, (M, K)), (b, (K, N))
    widths = [vector_width(region, load, axes, masked_k=False) for load, axes in operands]
    return Matmul(
        extent[M],
        extent[N],
        extent[K],
        a.dtype,
        b.dtype,
        (stride(a, M), stride(a, K)),
        (stride(b, K), stride(b, N)),
        extent[BATCH],
        dot.tf32,
        _describe_epilogue(region, extent),
        vector_bytes=(widths[0] * ITEM_BYTES[a.dtype], widths[1] * ITEM_BYTES[b.dtype]),
        ragged_k=widths != [vector_width(region, load, axes) for load, axes in operands],
    )


def _describe_epilogue(region: Region, extent: dict[Symbol, int]) -> Epilogue:
    needed = region.needed_for((store.value for store in region.stores), through_accumulations=False)
    values = [region.values[position] for position in needed]
    spanned = {axis for axis in (M, N) if extent[axis] > 1}
    loads = [value for value in values if isinstance(value, Load) and spanned <= value.address.free_symbols]
    tiles: list[Load | Store] = [*loads, *region.stores]
    item_bytes = [ITEM_BYTES[region.tensor_of(access).dtype] for access in tiles]
    return Epilogue(
        read_bytes=sum(item_bytes[: len(loads)]),
        write_bytes=sum(item_bytes[len(loads) :]),
        widest_bytes=max(item_bytes),
        vector_elements=min(vector_width(region, access, (M, N)) for access in tiles),
    )


def describe_copy(region: Region, sizes: tuple[int, ...]) -> Copy:
    extent = extents(region, sizes)
    return Copy(
        extent[ROW], extent[COLUMN], 2 * math.prod(extent.values()) * ITEM_BYTES[region.outputs[0].dtype]
    )
