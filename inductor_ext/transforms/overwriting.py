"""Tell which inputs of a region its outputs could overwrite.

A store may land on an element once every read of that element has happened. Blocks and warps run in no order,
so only data can prove that: the stored value has to need each read, and all else that needs one.

    dz = exp(z - lse) * g  ->  dz may take the memory of z

That orders only the read that the stored value came from. Where a tile is too small to give each thread
elements of its own, several warps load each one, and the kernel needs a barrier before it stores.
"""

import functools

from inductor_ext.region.region import Region, roots_of
from inductor_ext.region.values import Load, Store, Subscript, group_width, is_accumulation
from inductor_ext.transforms.nest import nest_of, step_roots
from inductor_ext.transforms.online import in_fewest_passes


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


def may_update(region: Region, output: int, source: int) -> bool:
    """Whether a reduction may store an output over an input that its other outputs need too.

    The input is loaded at the store's own address alone, and no pass after the store's loads it again.
    """

    def holds_for(form: Region) -> bool:
        loads = [i for i, x in enumerate(form.values) if isinstance(x, Load) and x.input == source]
        [store, *_], loops = (x for x in form.stores if x.output == output), nest_of(form)[0].loops
        later = loops[1 + next((i for i, loop in enumerate(loops) if store in loop.stores), -1) :]
        roots = (root for loop in later for root in step_roots(form, loop.results, loop.stores))
        is_read_later = not set(loads).isdisjoint(form.needed_for(roots, through_accumulations=False))
        is_at_own_address = [form.values[x].address for x in loads] == [store.address]  # type: ignore[union-attr]
        return _has_one_owner(form, store) and is_at_own_address and not is_read_later

    return holds_for(region) and holds_for(in_fewest_passes(region))


def reads_what_it_stores_over(region: Region, store: Store) -> bool:
    """True of an update, and of every store in `overwritable`, under any sizes and in any form."""
    tensor = region.tensor_of(store)
    needed = (region.values[x] for x in region.needed_for([store.value], through_accumulations=False))
    alike = (x for x in needed if isinstance(x, Load) and region.tensor_of(x).dtype == tensor.dtype)
    is_an_update = any(each.updated_by == store.output for each in region.inputs)
    return is_an_update or (len(store.axes) == 2 and any(x.address == store.address for x in alike))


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
