"""What a whole call costs."""

from dataclasses import dataclass

from inductor_ext import pipeline
from inductor_ext.inductor.ledger import Ledger
from inductor_ext.plan.calls import Step
from inductor_ext.region.op import Spec
from inductor_ext.report.work import work_of
from inductor_ext.transforms.specialise import specialise


@dataclass(frozen=True)
class Totals:
    """Of our kernels, Inductor's, the libraries' and what runs between graphs."""

    launches: int = 0
    moved_bytes: int = 0
    """Each launch's reads and writes, as if the caches were perfect within it and empty before it."""
    peak_bytes: int = 0
    """The most that the call adds to its inputs, results and gradients included."""
    predicted_us: float = 0
    """On the GPU, with launches back to back as in a CUDA graph."""
    unpriced: tuple[str, ...] = ()
    """The ops whose arithmetic has no model. Each counts only as a launch that moves its bytes."""


def totals_of(ledger: Ledger) -> Totals:
    ours = {launch: _step_of(*launch) for launch in set(ledger.ours)}
    steps = [*ledger.steps, *(ours[launch] for launch in ledger.ours)]
    return Totals(
        len(steps),
        sum(step.moved_bytes for step in steps),
        ledger.peak_bytes,
        sum(step.us for step in steps),
        tuple(sorted({step.name for step in steps if not step.is_priced})),
    )


def _step_of(spec: Spec, sizes: tuple[int, ...]) -> Step:
    variant = specialise(spec.region, sizes)
    moved_bytes = work_of(variant.region, variant.arguments(sizes)).moved_bytes
    return Step(spec.name, moved_bytes, pipeline.build(spec, variant, sizes).estimate.us)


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
