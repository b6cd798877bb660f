"""From a region to a checked binary.

Region ─▶ Schedule ─▶ Nest ─▶ Program ─▶ Source ─▶ binary ─▶ resources
             ▲                                                   │
             └─────────── does not fit, or is unsafe ────────────┘
"""

import functools
import itertools
import logging
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

from inductor_ext.emit.module import emit
from inductor_ext.emit.source import Call, Source
from inductor_ext.errors import BuildError, Unsupported
from inductor_ext.ir.barriers import count_barriers, insert_barriers, merge_barriers, prune_barriers
from inductor_ext.ir.passes import hoist_invariants, merge_duplicates, remove_dead
from inductor_ext.ir.tiles import Frame
from inductor_ext.ir.verifier import verify
from inductor_ext.region.op import Spec
from inductor_ext.region.verifier import verify_region
from inductor_ext.runtime.hazards import RUNS_AHEAD
from inductor_ext.runtime.resources import Resources, read_resources
from inductor_ext.runtime.toolchain import (
    LANGUAGE_LOCK,
    TRITON_GUARDS_SHARED_MEMORY,
    compile_source,
    replacing_cache_entries,
)
from inductor_ext.strategies import Schedule, Strategy, strategies_for
from inductor_ext.transforms.specialise import Variant, specialise
from schedules.cost import Estimate, gains_from_dependent_launch
from schedules.target import Chip, target_for

log = logging.getLogger(__name__)

_RUNNERS_UP = 3


@dataclass(frozen=True)
class Built:
    strategy: Strategy
    schedule: Schedule
    source: Source
    barriers: tuple[int, int]
    """How many block barriers and fences were inserted, and how many kept."""
    resources: Resources
    estimate: Estimate
    runners_up: tuple[tuple[Schedule, float], ...]
    """The next best schedules, with their predicted microseconds."""
    slowdown: float
    """Its predicted time over that of the schedule that was planned, which may not have fitted."""


def write(
    spec: Spec, variant: Variant, strategy: Strategy, schedule: Schedule, dependent: bool = False
) -> tuple[Source, tuple[int, int]]:
    """The text of a region under one schedule, with its counts of barriers."""
    return _write(spec.name, variant, strategy, schedule, dependent, spec.options.barriers == "pruned")


@functools.lru_cache(maxsize=4096)
def _write(
    name: str, variant: Variant, strategy: Strategy, schedule: Schedule, dependent: bool, prune: bool
) -> tuple[Source, tuple[int, int]]:
    """The stages, in order."""
    verify_region(variant.region)
    program = strategy.build(Frame(variant.region, variant.wide, dependent), schedule)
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
    try:
        return read_resources(compile_source(source, chip))
    except Exception:  # Its entry in Triton's cache may be damaged.
        with replacing_cache_entries():
            return read_resources(compile_source(source, chip))


def _require_a_legal_grid(source: Source, call: Call, chip: Chip) -> None:
    """CUDA counts a grid's blocks in 31 bits, and HIP its threads in 32."""
    most = 2**31 - 1 if chip.backend == "cuda" else (2**32 - 1) // (source.warps * chip.warp_size)
    if call.programs > most:
        raise Unsupported(f"{source.name} needs {call.programs} blocks, and {chip.name} allows {most}")


def _build(spec: Spec, variant: Variant, sizes: tuple[int, ...]) -> Built:
    """Under the planned strategy, unless that fails or this launch is unlike the traced one."""
    arguments, is_as_traced = (
        variant.arguments(sizes),
        sizes == spec.hints and variant == traced_variant(spec),
    )
    strategies = strategies_for(variant.region, arguments, target_for(spec.chip), spec.options.gluon)
    if is_as_traced:
        strategies.sort(key=lambda each: each.name != spec.strategy)
    for strategy in strategies[:-1]:
        try:
            return _fitted(spec, variant, arguments, strategy)
        except (Unsupported, BuildError) as reason:
            log.debug("%s cannot use %s: %s", spec.name, strategy.name, reason)
    return _fitted(spec, variant, arguments, strategies[-1])


def _fitted(spec: Spec, variant: Variant, arguments: tuple[int, ...], strategy: Strategy) -> Built:
    target = target_for(spec.chip)
    problem = strategy.describe(variant.region, arguments, True)
    ranked = strategy.candidates(problem, target)
    as_timed = (
        spec.rank
        and variant == traced_variant(spec)
        and problem == strategy.describe(variant.region, variant.arguments(spec.hints), True)
    )
    schedule = ranked[spec.rank if as_timed else 0]
    first_us = strategy.estimate(problem, schedule, target).us
    dependent = (
        spec.options.dependent_launch and strategy.can_wait and gains_from_dependent_launch(first_us, target)
    )
    while True:
        source, barriers = write(spec, variant, strategy, schedule, dependent)
        _require_a_legal_grid(source, source.call(arguments), spec.chip)
        used = _resources(source, spec.chip)
        too_large = used.shared_bytes > spec.chip.shared_bytes_per_block
        if not (too_large or used.spill_bytes or used.fault):
            break
        log.debug("%s under %s: %s", spec.name, schedule, used)
        if used.fault == RUNS_AHEAD:
            dependent = False
            continue
        if not (too_large or used.spill_bytes):
            if not (safer := strategy.safer(problem, schedule, target)):
                raise Unsupported(f"under every schedule, {used.fault}")
            problem, schedule = safer
            continue
        smaller = strategy.shrink(problem, schedule, target, "shared memory" if too_large else "registers")
        if smaller is None and too_large:
            raise BuildError(
                f"its smallest schedule ({schedule}) needs {used.shared_bytes} bytes of shared memory, "
                f"and {spec.chip.name} allows {spec.chip.shared_bytes_per_block}"
            )
        if smaller is None and used.fault:
            raise Unsupported(f"under every schedule, {used.fault}")
        if smaller is None:
            break  # Spilling is slow, but it runs.
        schedule = smaller
    slowdown = strategy.estimate(problem, schedule, target).us / first_us
    if spec.region.invariant:  # The schedule was chosen for a nominal number of rows.
        problem = strategy.describe(variant.region, arguments, False)
    others = [
        (x, strategy.estimate(problem, x, target).us) for x in ranked[: _RUNNERS_UP + 1] if x != schedule
    ]
    return Built(
        strategy,
        schedule,
        source,
        barriers,
        used,
        strategy.estimate(problem, schedule, target),
        tuple(others[:_RUNNERS_UP]),
        slowdown,
    )


def build(spec: Spec, variant: Variant, sizes: tuple[int, ...]) -> Built:
    """The kernel for one launch. Sizes up to the same powers of two get the same one."""
    with LANGUAGE_LOCK:
        return _build(spec, variant, sizes)


def traced_variant(spec: Spec) -> Variant:
    return specialise(spec.region, spec.hints)


def build_all(specs: Iterable[Spec], threads: int) -> dict[Spec, Exception]:
    """Build each distinct region as it was traced, in parallel. Returns the errors of those that failed."""

    def failure(spec: Spec) -> Exception | None:
        try:
            _build(spec, traced_variant(spec), spec.hints)
        except Exception as error:
            return error
        return None

    distinct = list(dict.fromkeys(specs))
    with LANGUAGE_LOCK:
        with ThreadPoolExecutor(threads) as pool:
            suspects = list(itertools.compress(distinct, pool.map(failure, distinct)))
        # In some releases of Python `ast.parse` fails at random beside other threads, and Triton calls it.
        return {spec: error for spec in suspects if (error := failure(spec))}
