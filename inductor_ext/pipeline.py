"""From a region to a checked binary.

Region ─▶ Schedule ─▶ Program ─▶ Source ─▶ binary ─▶ resources
             ▲                                           │
             └───────────── did not fit: shrink ─────────┘
"""

import functools
import logging
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

from inductor_ext.emit.source import Source
from inductor_ext.emit.triton import emit_triton
from inductor_ext.errors import BuildError
from inductor_ext.families import FAMILIES, Schedule
from inductor_ext.ir.passes import hoist_invariants, merge_duplicates, remove_dead
from inductor_ext.ir.verifier import verify
from inductor_ext.regions.op import Spec
from inductor_ext.regions.specialise import Variant, specialise
from inductor_ext.runtime.resources import Resources, read_resources
from inductor_ext.runtime.toolchain import LANGUAGE_LOCK, compile_source
from schedules.target import Chip, target_for

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Built:
    schedule: Schedule
    source: Source
    resources: Resources
    predicted_us: float


def write(name: str, variant: Variant, schedule: Schedule) -> Source:
    """The text of a region under one schedule."""
    program = FAMILIES[variant.region.kind].build(variant.region, schedule, variant.wide)
    body = program.body
    for transform in (hoist_invariants, merge_duplicates, remove_dead):
        body = transform(body)
    verify(body)
    return emit_triton(name, replace(program, body=body), variant.region, schedule)


@functools.lru_cache(maxsize=4096)
def _compiled(name: str, variant: Variant, schedule: Schedule, chip: Chip) -> tuple[Source, Resources]:
    source = write(name, variant, schedule)
    return source, read_resources(compile_source(source, chip))


def _build(spec: Spec, variant: Variant, sizes: tuple[int, ...]) -> Built:
    target, family = target_for(spec.chip), FAMILIES[variant.region.kind]
    problem = family.describe(variant.region, variant.arguments(sizes), True)
    schedule = family.deduce(problem, target)
    while True:
        source, used = _compiled(spec.name, variant, schedule, spec.chip)
        too_large = used.shared_bytes > spec.chip.shared_bytes_per_block
        if not too_large and not used.spill_bytes:
            break
        smaller = family.shrink(problem, schedule, target, "shared memory" if too_large else "registers")
        log.debug(
            "%s: %s takes %d shared bytes and spills %d",
            spec.name,
            schedule,
            used.shared_bytes,
            used.spill_bytes,
        )
        if smaller is None and too_large:
            raise BuildError(
                f"its smallest schedule ({schedule}) needs {used.shared_bytes} bytes of shared memory, "
                f"and {spec.chip.name} allows {spec.chip.shared_bytes_per_block}"
            )
        if smaller is None:
            break  # Spilling is slow, but it runs.
        schedule = smaller
    return Built(schedule, source, used, family.predict_us(problem, schedule, target))


def build(spec: Spec, variant: Variant, sizes: tuple[int, ...]) -> Built:
    """The kernel for one launch. Sizes up to the same powers of two get the same one."""
    with LANGUAGE_LOCK:
        return _build(spec, variant, sizes)


def traced_variant(spec: Spec) -> Variant:
    return specialise(spec.region, spec.hints)


def build_all(specs: Iterable[Spec], threads: int) -> dict[Spec, BaseException]:
    """Build each distinct region as it was traced, in parallel. Returns the errors of those that failed."""
    with LANGUAGE_LOCK, ThreadPoolExecutor(threads) as pool:
        builds = {
            spec: pool.submit(_build, spec, traced_variant(spec), spec.hints) for spec in dict.fromkeys(specs)
        }
    return {spec: error for spec, future in builds.items() if (error := future.exception())}
