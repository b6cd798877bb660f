"""The traits of a kernel: the words by which a calibration names a form of kernel, and bars it."""

from collections.abc import Iterator
from typing import Any

from inductor_ext.codegen.strategies import Schedule, Strategy
from inductor_ext.region.region import Region
from inductor_ext.region.values import Load, Reduce, Subscript, Swap
from inductor_ext.transforms.packed.planes import planes_of
from schedules.matmul import Matmul, MatmulSchedule, takes_planes
from schedules.nested import Nested, NestedSchedule
from schedules.reduction import Reduction, ReductionSchedule

DEPENDENT, SPLIT_FLOAT32 = "dependent launch", "split_float32"


def traits_of(
    region: Region, strategy: Strategy, problem: Any, schedule: Schedule, dependent: bool
) -> frozenset[str]:
    """Such as `tma`, `wgmma`, `bfloat16` and `several accumulators`."""
    inputs = [value.input for value in region.values if isinstance(value, Load)]
    found = {
        DEPENDENT: dependent,
        "split": region.is_split,
        "second stage of a split K": region.merges_products and region.kind == "reduction",
        "second stage of split keys": region.merges_products and region.kind == "attention",
        "input read at several places": len(inputs) > len(set(inputs)),
        "scatter": any(store.subscripts for store in region.stores),
        "column swap": any(isinstance(value, Swap) for value in region.values),
        "update in place": any(tensor.updated_by is not None for tensor in region.inputs),
        "random numbers": region.draws,
        "padded copy": region.kind == "copy",
    }
    traits = {strategy.name, *(trait for trait, holds in found.items() if holds)}
    traits.update(value.combiner for value in region.values if isinstance(value, Reduce))
    if isinstance(schedule, MatmulSchedule):
        traits.update(_of_a_matmul(region, problem, schedule))
    elif isinstance(schedule, NestedSchedule):
        traits.update(_of_nested_products(region, problem, schedule))
    elif isinstance(schedule, ReductionSchedule):
        traits.update(_of_a_reduction(problem, schedule))
    return frozenset(traits)


def _of_a_matmul(region: Region, problem: Matmul, schedule: MatmulSchedule) -> Iterator[str]:
    yield schedule.instruction
    yield "tf32" if problem.tf32 and problem.dtype == "float32" else problem.dtype
    roots = (each for dot in region.dots.values() for each in (dot.left, dot.right))
    operands = [region.values[x] for x in region.needed_for(roots, through_accumulations=False)]
    found = {
        "batched": problem.batch > 1 and not (region.is_split or region.groups),
        "side by side": region.matmuls_side_by_side > 1,
        "several accumulators": problem.accumulators > 1,
        "computed operand": any(problem.prologue.operations),
        "converted operand": problem.a_dtype != problem.b_dtype,
        "statistic in a pass": bool(problem.prologue.passes),
        "statistic in the loop": problem.prologue.running > 0,
        "reducing epilogue": problem.reduced_n > 1,
        "thin product": bool(region.thin_dots),
        "packed operand": max(problem.packed) > 1,
        "planes": any(
            takes_planes(planes_of(region, dot), schedule.tile.block_k, schedule.instruction)
            for dot in region.dots.values()
        ),
        "FP8 operand": problem.b_dtype.startswith("float8") and problem.b_dtype != problem.dtype,
        "gathered operand": any(isinstance(x, Load) and x.args for x in operands),
        "groups of rows": bool(region.groups),
        "promoted": problem.promoted and not problem.split,
        "scaled steps": any(dot.scales for dot in region.dots.values()),
        SPLIT_FLOAT32: problem.split,
    }
    yield from (trait for trait, holds in found.items() if holds)


def _of_nested_products(region: Region, problem: Nested, schedule: NestedSchedule) -> Iterator[str]:
    subscripts = [
        (x, span) for x, span in zip(region.values, region.spans, strict=True) if isinstance(x, Subscript)
    ]
    yield from ["bounds for each row"] * any(x.clamped and region.rows in span for x, span in subscripts)
    yield from ["gathered keys"] * any(not x.clamped for x, _ in subscripts)
    yield from (schedule.instruction, problem.dtype, *["unmasked interior"] * schedule.unmasked_interior)
    yield from (*["no softmax"] * (not problem.has_softmax), *["inner loop"] * (not schedule.in_one_step))
    yield from {0: ["all pairs"], 1: []}.get(problem.inner_products, ["gate"])
    yield from ["statistics alone"] * (not problem.value_width)
    yield from ["products ahead of the loop"] * bool(problem.feeders)


def _of_a_reduction(problem: Reduction, schedule: ReductionSchedule) -> Iterator[str]:
    yield "across warps" if schedule.warps_per_row > 1 else "within a warp"
    yield "streamed" if schedule.streamed else "on chip"
    found = {
        "peeled": schedule.peeled,
        "across rows": problem.across_rows,
        "column sums": problem.column_sums > 0,
    }
    yield from (trait for trait, holds in found.items() if holds)
