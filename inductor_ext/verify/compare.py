"""Run a launch, and compare every element that it stores with the reference."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence

import torch
from sympy import Symbol
from torch import Tensor

from inductor_ext.errors import Mismatch
from inductor_ext.region.notation import evaluate
from inductor_ext.region.region import Region
from inductor_ext.region.values import Dot, Group, Reduce, Store, group_width, symbols_in
from inductor_ext.runtime.overlap import flat_memory
from inductor_ext.transforms.online import with_rough_means
from inductor_ext.verify.intervals import Interval, held
from inductor_ext.verify.reference import Reference
from schedules.units import next_power_of_two, round_up

_BOX_ELEMENTS = 1 << 22
"""The reference holds all its values at once, so it goes through a large launch box by box."""
Box = dict[Symbol, range]


def run_verified(
    name: str, region: Region, launch: Callable[[], None], tensors: Sequence[Tensor], sizes: Sequence[int]
) -> None:
    """`tensors` are the inputs and then the outputs. Raises `Mismatch`."""
    memory = [flat_memory(tensor) for tensor in tensors]
    inputs, outputs = memory[: len(region.inputs)], memory[len(region.inputs) :]
    overwritten = {output.data_ptr() for output in outputs}
    inputs = [held(each.clone() if each.data_ptr() in overwritten else each) for each in inputs]
    launch()
    region, outputs = with_rough_means(region), [*map(held, outputs)]
    with torch.autocast(tensors[0].device.type, enabled=False):
        for store in region.stores:
            if fault := _fault(region, store, inputs, outputs[store.output], sizes):
                raise Mismatch(
                    f"{name} disagrees with ATen: {fault}. "
                    f"To leave it to Inductor, pass options={{'skip': [{name!r}]}}."
                )


def _fault(
    region: Region, store: Store, inputs: Sequence[Tensor], output: Tensor, sizes: Sequence[int]
) -> str | None:
    """Where a tensor of indices names one place twice, either writer may win."""
    right, suspects = torch.zeros_like(output, dtype=torch.bool), []
    for box in _within_groups(region, _boxes(region, store, sizes), inputs, sizes):
        reference = Reference(region, inputs, sizes, box)
        reference.compute(region.needed_for(store.args))
        expected = reference.values[store.value]
        stored, *fields = torch.broadcast_tensors(
            reference.inside(store.mask), reference.index(store.address), expected.centre, expected.radius
        )
        address, centre, radius = (field[stored] for field in fields)
        agrees = Interval(centre, radius).contains(output[address])
        right[address[agrees]] = True
        suspects.append([field[~agrees] for field in (address, centre, radius)])
    for address, centre, radius in suspects:
        if len(wrong := (~right[address]).nonzero()):
            first = int(wrong[0])
            return (
                f"element {int(address[first])} of out{store.output} is {output[address[first]].item()}, "
                f"where {centre[first].item()} ± {radius[first].item():.2g} was expected"
            )
    return None


def _within_groups(
    region: Region, boxes: Iterable[Box], inputs: Sequence[Tensor], sizes: Sequence[int]
) -> Iterator[Box]:
    """Each box, cut wherever a group of rows starts."""
    for box in boxes:
        rows, cuts = box[region.rows], set[int]()
        for group in region.groups.values():
            reference = Reference(region, inputs, sizes, box)
            reference.compute(region.needed_for(group.args))
            cuts.update(x for x in reference.values[group.args[0]].centre.flatten().tolist() if x in rows)
        for start, stop in itertools.pairwise(sorted({rows.start, *cuts, rows.stop})):
            yield box | {region.rows: range(start, stop)}


def _boxes(region: Region, store: Store, sizes: Sequence[int]) -> Iterator[Box]:
    """Boxes that cover a store. Each spans the whole of every axis that is summed over."""
    values = tuple(region.values[position] for position in region.needed_for(store.args))
    extents = {axis.symbol: evaluate(axis.extent, region.bind(sizes)) for axis in region.axes}
    whole = {x.axis: extents[x.axis] for x in values if isinstance(x, Dot | Group)}
    whole |= {
        x.axis: next_power_of_two(extents[x.axis]) for x in values if isinstance(x, Reduce) and not x.group
    }
    named = symbols_in((values, store))
    steps = {axis: max(extent, 1) for axis, extent in extents.items() if axis in named - whole.keys()}

    def elements() -> int:
        """Of the largest value. A product's operand lacks one of the product's axes."""
        lacked = min(sorted(steps.values())[-2:], default=1) if region.dots and len(steps) > 1 else 1
        return math.prod(steps.values()) * max(max(whole.values(), default=1) // lacked, 1)

    while elements() > _BOX_ELEMENTS and max(steps.values(), default=1) > 1:
        longest = max(steps, key=steps.__getitem__)
        steps[longest] = (steps[longest] + 1) // 2
    steps |= {
        axis: round_up(steps[axis], max(map(group_width, values))) for axis in store.axes[1:] if axis in steps
    }
    fixed = {axis: range(whole.get(axis, 1)) for axis in extents}
    for corner in itertools.product(*(range(0, extents[axis], step) for axis, step in steps.items())):
        yield fixed | {axis: range(x, x + steps[axis]) for axis, x in zip(steps, corner, strict=True)}
