"""From a region to a checked binary.

Region ─▶ Nest ─▶ Schedule ─▶ Program ─▶ Source ─▶ binary ─▶ resources
                     ▲                                           │
                     └─────── does not fit, or is unsafe ────────┘
"""

import functools
import logging
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

from tqdm import tqdm

from inductor_ext.codegen.strategies import Schedule, Strategy, choose, is_dependent, strategies_for
from inductor_ext.codegen.traits import DEPENDENT, traits_of
from inductor_ext.emit.module import emit
from inductor_ext.emit.source import Call, Source
from inductor_ext.errors import BuildError, Unsupported
from inductor_ext.ir.barriers import count_barriers, insert_barriers, merge_barriers, prune_barriers
from inductor_ext.ir.passes import hoist_invariants, merge_duplicates, remove_dead
from inductor_ext.ir.tiles import Chaining, Function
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
from inductor_ext.transforms.specialise import Variant, specialise
from schedules import chain
from schedules.matmul import MatmulSchedule
from schedules.target import Chip, Target
from schedules.times import Estimate

log = logging.getLogger(__name__)

_RUNNERS_UP = 3
ON_A_TERMINAL: dict[str, Any] = {"disable": None, "leave": False}
"""For a progress bar that no log file sees."""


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
    rejected: tuple[tuple[Schedule, str], ...]
    """The schedules that were tried first, and what was wrong with each."""
    traits: frozenset[str]
    slowdown: float
    """Its predicted time over that of the schedule that was planned, which may not have fitted."""


def write(
    spec: Spec,
    variant: Variant,
    strategy: Strategy,
    schedule: Schedule,
    dependent: bool = False,
    sizes: tuple[int, ...] | None = None,
) -> tuple[Source, tuple[int, int]]:
    """The text of a region under one schedule, with its counts of barriers."""
    sizes = variant.arguments(spec.hints) if sizes is None else sizes
    prune = spec.options.barriers == "pruned"
    chaining = _chaining(spec, variant, strategy, schedule, sizes) if dependent else None
    return _write(spec.name, variant, strategy, schedule, chaining, prune, spec.chip.converts_float8)


def _chaining(
    spec: Spec, variant: Variant, strategy: Strategy, schedule: Schedule, sizes: tuple[int, ...]
) -> Chaining:
    """A group's weights are not known before the wait."""
    wanted, region, depth = spec.options.dependent_launch, variant.region, 0
    if isinstance(schedule, MatmulSchedule) and wanted in (True, "prefetch") and not region.groups:
        problem = strategy.describe(region, sizes, True)
        resident = strategy.resident_blocks(problem, schedule.tile, spec.target)
        depth = chain.prefetched_depth(problem, schedule.tile, resident, spec.target)
    return Chaining(wanted in (True, "signal"), depth)


@functools.lru_cache(maxsize=4096)
def _write(
    name: str,
    variant: Variant,
    strategy: Strategy,
    schedule: Schedule,
    chaining: Chaining | None,
    prune: bool,
    converts_float8: bool,
) -> tuple[Source, tuple[int, int]]:
    """The stages, in order."""
    verify_region(variant.region)
    program = strategy.build(Function(variant.region, variant.wide, chaining), schedule)
    body = insert_barriers(remove_dead(program.body))
    inserted = count_barriers(body)
    if prune and inserted:
        body = merge_barriers(remove_dead(body))
        body = prune_barriers(body, guards_shared_memory=TRITON_GUARDS_SHARED_MEMORY)
    body = merge_duplicates(hoist_invariants(body))
    verify(body)
    source = emit(name, replace(program, body=body), variant.region, schedule, converts_float8)
    return source, (inserted, count_barriers(body))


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
    """Under the chosen strategy, and under plainer ones if that fails or spills."""
    arguments, target = variant.arguments(sizes), spec.target
    able = strategies_for(variant.region, arguments, target, spec.options.gluon)
    chosen, schedule = _as_planned(spec, variant, arguments, able) or choose(
        variant.region, arguments, target, spec.options.gluon
    )
    planned_us = chosen.estimate(chosen.describe(variant.region, arguments, True), schedule, target).us
    spilling = []
    for strategy in dict.fromkeys([chosen, *reversed(able)]):
        if strategy is not chosen:
            schedule = strategy.candidates(strategy.describe(variant.region, arguments, True), target)[0]
        try:
            built = _fitted(spec, variant, arguments, strategy, schedule, planned_us)
        except (Unsupported, BuildError) as error:
            log.debug("%s cannot use %s: %s", spec.name, strategy.name, error)
            last_error = error
            continue
        if strategy.on_request or not built.resources.spill_bytes:
            return built
        spilling.append(built)
    if spilling:
        return spilling[0]
    raise last_error


def _as_planned(
    spec: Spec, variant: Variant, arguments: tuple[int, ...], able: list[Strategy]
) -> tuple[Strategy, Schedule] | None:
    """The choice that the launch carries, unless this call is unlike the traced one."""
    for strategy in (each for each in able if each.name == spec.strategy and variant == traced_variant(spec)):
        now, traced = (
            strategy.describe(variant.region, x, True) for x in (arguments, variant.arguments(spec.hints))
        )
        return (strategy, spec.schedule) if now == traced else None
    return None


def _fitted(
    spec: Spec,
    variant: Variant,
    arguments: tuple[int, ...],
    strategy: Strategy,
    schedule: Schedule,
    planned_us: float,
) -> Built:
    """Go from a schedule to smaller and safer ones, until its binary is one to run."""
    target, region = spec.target, variant.region
    problem = strategy.describe(region, arguments, True)
    ranked, rejected = strategy.candidates(problem, target), {}
    dependent = strategy.can_wait and is_dependent(problem, planned_us, target, spec.options)
    while True:
        traits = traits_of(region, strategy, problem, schedule, dependent)
        if form := target.bars(traits):
            if DEPENDENT not in form:
                raise Unsupported(f"calibration found a fault on this GPU in kernels with {', '.join(form)}")
            dependent = False
            continue
        source, barriers = write(spec, variant, strategy, schedule, dependent, arguments)
        _require_a_legal_grid(source, source.call(arguments), spec.chip)
        used = _resources(source, spec.chip)
        if used.fault == RUNS_AHEAD:
            dependent = False
            continue
        if not (flaw := flaw_of(used, spec.chip)):
            break
        log.debug("%s under %s: %s", spec.name, schedule, flaw)
        if not (remedy := _remedy(strategy, problem, schedule, used, target)):
            break  # Spilling is slow, but it runs.
        rejected[schedule] = flaw
        problem, schedule = remedy
    slowdown = strategy.estimate(problem, schedule, target).us / planned_us
    if spec.region.invariant or arguments:  # The schedule was chosen for other sizes than these.
        exact = strategy.describe(region, arguments, False)
        problem = replace(exact, awaited=True) if getattr(problem, "awaited", False) else exact
    others = [other for other in ranked[: _RUNNERS_UP + 1] if other != schedule][:_RUNNERS_UP]
    return Built(
        strategy,
        schedule,
        source,
        barriers,
        used,
        strategy.estimate(problem, schedule, target),
        tuple((other, strategy.estimate(problem, other, target).us) for other in others),
        tuple(rejected.items()),
        traits,
        slowdown,
    )


def flaw_of(used: Resources, chip: Chip) -> str | None:
    if used.shared_bytes > chip.shared_bytes_per_block:
        return f"it needs {used.shared_bytes} bytes of shared memory"
    return f"it spills {used.spill_bytes} bytes" if used.spill_bytes else used.fault


def _remedy(
    strategy: Strategy, problem: Any, schedule: Schedule, used: Resources, target: Target
) -> tuple[Any, Schedule] | None:
    """What to try after a flawed binary. None if nothing is left, and its only flaw is that it spills."""
    limit = target.chip.shared_bytes_per_block
    if used.shared_bytes > limit:
        if smaller := strategy.shrink(problem, schedule, target, "shared memory"):
            return problem, smaller
        raise BuildError(
            f"its smallest schedule ({schedule}) needs {used.shared_bytes} bytes of shared memory, "
            f"and {target.chip.name} allows {limit}"
        )
    if used.spill_bytes:
        smaller = strategy.shrink(problem, schedule, target, "registers")
        remedy = (problem, smaller) if smaller else None
    else:
        remedy = strategy.safer(problem, schedule, target)
    if used.fault and not remedy:
        raise Unsupported(f"under every schedule, {used.fault}")
    return remedy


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
            failures = tqdm(
                pool.map(failure, distinct), "inductor_ext kernels", len(distinct), **ON_A_TERMINAL, delay=5
            )
            suspects = [spec for error, spec in zip(failures, distinct, strict=True) if error]
        # In some releases of Python `ast.parse` fails at random beside other threads, and Triton calls it.
        return {spec: error for spec in suspects if (error := failure(spec))}
