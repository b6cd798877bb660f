"""What a whole call costs."""

import itertools
from dataclasses import dataclass

from inductor_ext.codegen import pipeline
from inductor_ext.dry_run.usage import OurLaunch, Usage
from inductor_ext.plan.calls import Cost
from inductor_ext.report.differences import roofline_us
from inductor_ext.report.work import work_of
from inductor_ext.transforms.specialise import specialise
from schedules import chain


@dataclass(frozen=True)
class Totals:
    """Of our kernels, Inductor's, the libraries' and what runs between graphs."""

    launches: int = 0
    moved_bytes: int = 0
    """Each launch's reads and writes, as if the caches were perfect within it and empty before it."""
    peak_bytes: int = 0
    """The most that the call adds to its inputs, results and gradients included."""
    predicted_us: float = 0
    """On the GPU, with launches back to back as in a CUDA graph, less `overlap_us`."""
    unpriced: tuple[str, ...] = ()
    """The ops whose arithmetic has no model. Each counts only as a launch that moves its bytes."""
    overlap_us: float = 0
    """What our launches are predicted to save by starting while the one before still runs."""
    roofline_us: float = 0
    """What the same launches would take at the peak rates of the memory and the tensor cores."""


def totals_of(usage: Usage) -> tuple[Totals, list[Cost]]:
    """With the cost of each launch."""
    built = {launch: _built(launch) for launch in set(usage.ours)}
    costs = [*usage.costs, *(built[launch][0] for launch in usage.ours)]
    overlap_us = sum(
        chain.overlap_us(built[launch][0].us, usage.target)
        for before, launch in itertools.pairwise(usage.ours)
        if before.precedes_ours and built[before][1] and built[launch][1]
    )
    totals = Totals(
        len(costs),
        sum(cost.moved_bytes for cost in costs),
        usage.peak_bytes,
        sum(cost.us for cost in costs) - overlap_us,
        tuple(sorted({cost.name for cost in costs if not cost.is_priced})),
        overlap_us,
        sum(roofline_us(cost, usage.target) for cost in costs),
    )
    return totals, costs


def _built(launch: OurLaunch) -> tuple[Cost, bool]:
    """Its cost alone, and whether it is a dependent launch."""
    variant, target = specialise(launch.spec.region, launch.sizes), launch.spec.target
    built = pipeline.build(launch.spec, variant, launch.sizes)
    work = work_of(variant.region, variant.arguments(launch.sizes))
    arithmetic_us = work.operations / (work.peak_tflops(target) * 1e6)
    cost = Cost(launch.spec.name, work.moved_bytes, built.estimate.us, arithmetic_us=arithmetic_us)
    return cost, built.source.dependent


def bottom_line(ours: Totals, inductors: Totals) -> str:
    """Such as `predicted 1.3× faster than Inductor: 164 launches for 452`."""
    ratio = inductors.predicted_us / ours.predicted_us if ours.predicted_us else 1
    if f"{ratio:.2f}" == "1.00":
        speed = "as fast as"
    else:
        speed = f"{ratio:.2f}× faster than" if ratio > 1 else f"at {ratio:.2f}× the speed of"
    return f"predicted {speed} Inductor: {counted(ours.launches, 'launch', 'es')} for {inductors.launches}"


def counted(count: int, noun: str, plural: str = "s") -> str:
    return f"{count} {noun}{plural * (count != 1)}"
