"""Tell which inputs of a region its outputs could overwrite.

A store may land on an element once every read of that element has happened. Blocks and warps run in no order,
so only data can prove that: the stored value has to need each read, and all else that needs one.

    dz = exp(z - lse) * g  ->  dz may take the memory of z
"""

import functools

from inductor_ext.region.region import Region, roots_of
from inductor_ext.region.values import Load, Store, Subscript, group_width, is_accumulation
from inductor_ext.transforms.nest import nest_of


@functools.lru_cache(maxsize=4096)
def overwritable(region: Region) -> list[tuple[int, int]]:
    """Pairs of an output and an input."""
    if len(nest_of(region)) > 1 or any(tensor.in_place for tensor in region.outputs):
        return []
    return [
        (store.output, position)
        for store in region.stores
        if _has_one_owner(region, store)
        for position, tensor in enumerate(region.inputs)
        if tensor.dtype == region.tensor_of(store).dtype and _follows_every_read(region, store, position)
    ]


def _has_one_owner(region: Region, store: Store) -> bool:
    """Whether it is its output's only store, and no other block computes what it writes."""
    summed = {dot.axis for dot in region.dots.values()}
    spans_the_grid = all(store.address.has(axis) or region.extents[axis] == 1 for axis in region.outer)
    is_alone = sum(each.output == store.output for each in region.stores) == 1
    return is_alone and spans_the_grid and len(store.axes) == 2 and summed.isdisjoint(store.axes)


def _follows_every_read(region: Region, store: Store, source: int) -> bool:
    loads = {i: x for i, x in enumerate(region.values) if isinstance(x, Load) and x.input == source}
    awaited = region.needed_for([store.value])
    statistics = [position for position in awaited if is_accumulation(region.values[position])]
    others = roots_of(each for each in region.stores if each is not store)
    # A value that is exchanged between lanes, or that becomes an address, is needed by another thread too.
    shared = [i for i, x in enumerate(region.values) if group_width(x) > 1 or isinstance(x, Subscript)]
    return (
        all(load.address == store.address for load in loads.values())
        and loads.keys() <= set(region.needed_for([store.value], through_accumulations=False))
        and loads.keys().isdisjoint(region.needed_for(others, given=statistics))
        and loads.keys().isdisjoint(region.needed_for(shared, given=statistics))
    )
