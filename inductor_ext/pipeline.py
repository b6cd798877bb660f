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

from inductor_ext.emit.module import emit
from inductor_ext.emit.source import Source
from inductor_ext.errors import BuildError
from inductor_ext.families import Family, Schedule, family_of
from inductor_ext.ir.barriers import count_barriers, insert_barriers, merge_barriers, prune_barriers
from inductor_ext.ir.passes import hoist_invariants, merge_duplicates, remove_dead
from inductor_ext.ir.verifier import verify
from inductor_ext.regions.op import Spec
from inductor_ext.regions.specialise import Variant, specialise
from inductor_ext.runtime.resources import Resources, read_resources
from inductor_ext.runtime.toolchain import LANGUAGE_LOCK, TRITON_GUARDS_SHARED_MEMORY, compile_source
from schedules.target import Chip, target_for

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Built:
    schedule: Schedule
    source: Source
    barriers: tuple[int, int]
    """How many block barriers and fences were inserted, and how many kept."""
    resources: Resources
    predicted_us: float


def write(spec: Spec, variant: Variant, family: Family, schedule: Schedule) -> tuple[Source, tuple[int, int]]:
    """The text of a region under one schedule, with its counts of barriers."""
    return _write(spec.name, variant, family, schedule, spec.options.barriers == "pruned")


@functools.lru_cache(maxsize=4096)
def _write(
    name: str, variant: Variant, family: Family, schedule: Schedule, prune: bool
) -> tuple[Source, tuple[int, int]]:
    program = family.build(variant.region, schedule, variant.wide)
    body = insert_barriers(remove_dead(program.body))
    inserted = count_barriers(body)
    if prune and inserted:
        body = merge_barriers(remove_dead(body))
        body = prune_barriers(body, guards_shared_memory=TRITON_GUARDS_SHARED_MEMORY)
    body = merge_duplicates(hoist_invariants(body))
    verify(body)
    return emit(name, replace(program, body=body), variant.region, schedule), (inserted, count_barriers(body))


@functools.lru_cache(maxsize=4096)
def _resources(source: Source, chip: Chip) -> Resources:
    return read_resources(compile_source(source, chip))


def _build(spec: Spec, variant: Variant, sizes: tuple[int, ...]) -> Built:
    target, arguments = target_for(spec.chip), variant.arguments(sizes)
    family = family_of(variant.region, arguments, target, spec.options.gluon)
    problem = family.describe(variant.region, arguments, True)
    schedule = family.deduce(problem, target)
    while True:
        source, barriers = write(spec, variant, family, schedule)
        used = _resources(source, spec.chip)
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
    return Built(schedule, source, barriers, used, family.predict_us(problem, schedule, target))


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
