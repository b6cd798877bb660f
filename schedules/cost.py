"""Predicted times, from a model of the machine.

A block alone is a chain: its start, its steps along K, its epilogue. Blocks that share a multiprocessor
fill each other's waits until one of its units is busy. Waves of them share DRAM and a power limit.
"""

import math

from schedules import gemv
from schedules.main_loops import MAIN_LOOPS
from schedules.matmul import Matmul, Tile
from schedules.target import Rates, Target, target_named
from schedules.times import Estimate, bound_of, larger, overlapped, smaller, streaming_us
from schedules.units import ITEM_BYTES
from schedules.vendor import library
from schedules.vendor.speed_limit import limited_us
from schedules.work import Work, count

_POWER_LIMIT_ORDER = 16
"""The clock only drops close to the limit."""
_DRAIN_US = 0.07
"""From a step's last wgmma until its wait returns: some 128 cycles. No recording has it, so it is a guess."""


def predict_us(
    problem: Matmul, tile: Tile | None, target: str | Target, *, main_loop: str = "pointers"
) -> float:
    """The predicted time of one launch, in microseconds. `tile=None` prices the vendor's library."""
    return estimate(problem, tile, target, main_loop=main_loop).us


def estimate(
    problem: Matmul, tile: Tile | None, target: str | Target, *, main_loop: str = "pointers"
) -> Estimate:
    """The library (`tile=None`) computes the bare product, after a kernel for each operand to convert."""
    if main_loop not in MAIN_LOOPS:
        raise ValueError(f"unknown main loop {main_loop!r}; the main loops are {', '.join(MAIN_LOOPS)}")
    machine = target if isinstance(target, Target) else target_named(target)
    rates = machine.rates
    if tile is None:
        library_work = library.count(problem, machine)
        us, compute_us = library.times_us(library_work, rates)
        for dtype, size in zip((problem.a_dtype, problem.b_dtype), problem.operand_bytes, strict=True):
            if dtype != problem.dtype:
                us += streaming_us(size + size // ITEM_BYTES[dtype] * ITEM_BYTES[problem.dtype], machine)
        return Estimate(us, bound_of(us, library.fixed_us(library_work, rates), compute_us))
    if main_loop == "gemv":
        return gemv.estimate(problem, tile, machine)
    if work := count(problem, tile, machine, main_loop):
        us, compute_us = times_us(work, rates)
        return Estimate(
            limited_us(us, problem, machine, main_loop), bound_of(us, rates.launch_us, compute_us)
        )
    return Estimate(math.inf, "memory")


def times_us(work: Work, rates: Rates) -> tuple[float, float]:
    """A tiled kernel's launch before the speed limit, and the part that its arithmetic alone would take."""
    a, b, step, ending, grid = work
    order = rates.overlap_order

    # One step of one block, on each unit of its multiprocessor.
    multiply_us = step.peak_us
    shared_bytes_per_us = rates.shared_gb_per_s_per_multiprocessor * 1e3
    shared_us = step.shared_bytes / shared_bytes_per_us
    issue_us = _issue_ns(work, rates) / 1e3 + step.prologue_us
    loaded_bytes = a.sector_bytes + b.sector_bytes
    requested_bytes = loaded_bytes + rates.l2_partial_line_cost * (a.line_bytes + b.line_bytes - loaded_bytes)
    feed_us = requested_bytes / (rates.l2_gb_per_s_per_multiprocessor * 1e3)

    # A stage is requested, arrives, is multiplied and is requested again. Stages in flight share that trip.
    missed_bytes, block_dram_us = _dram(work, rates)
    latency_us = _latency_us(smaller(missed_bytes / (grid.steps * loaded_bytes), 1), rates)
    latency_us += (a.scalar_loads + b.scalar_loads) * rates.scalar_load_us
    # An awaited step hides neither its wgmmas' latency nor the next A's way into registers.
    stalled_us = step.awaited * (_DRAIN_US + step.a_shared_bytes / shared_bytes_per_us)
    own_us = rates.step_us + stalled_us + (larger(multiply_us, shared_us) + issue_us) * step.idle_factor
    trip_us = latency_us + feed_us + own_us * larger(step.serial, rates.stage_hold_share)
    step_us = overlapped(larger(own_us, feed_us), trip_us / step.in_flight, order)

    finish_us = (
        ending.accesses * rates.epilogue_access_ns + ending.elements * rates.epilogue_element_ns
    ) / 1e3 + ending.operations_us
    stored_bytes = (
        ending.moved_bytes * (1 + ending.partial_sectors * rates.partial_sector_cost) + ending.reread_bytes
    )
    store_us = stored_bytes / (rates.store_gb_per_s_per_multiprocessor * 1e3)
    start_us = grid.cold_share * (rates.block_start_us + rates.load_latency_us)
    waits_us = start_us + ending.round_trips * _latency_us(1 - grid.a_in_l2, rates)
    alone_us = waits_us + grid.steps * step_us + finish_us * step.idle_factor + store_us

    core_us = (
        grid.steps * (multiply_us**order + shared_us**order + issue_us**order) ** (1 / order) + finish_us
    )
    busy_us = overlapped(larger(core_us, grid.steps * feed_us + store_us), rates.dispatch_ns / 1e3, 2)

    def wave_us(resident: float, blocks: float) -> float:
        """One block takes `alone_us`, and many take what their busiest unit, or DRAM, needs for them all."""
        return (alone_us**2 + (resident**2 - 1) * busy_us**2 + (blocks * block_dram_us) ** 2) ** 0.5

    waves_us = grid.full_waves * wave_us(grid.resident, grid.wave_blocks)
    waves_us += smaller(grid.tail_resident, 1) * wave_us(larger(grid.tail_resident, 1), grid.tail_blocks)
    body_us = overlapped(waves_us, grid.tensor_peak_us / rates.sustained_share, _POWER_LIMIT_ORDER)
    return rates.launch_us + body_us, (grid.full_waves * grid.resident + grid.tail_resident) * core_us


def _latency_us(miss_share: float, rates: Rates) -> float:
    return rates.load_latency_us * (miss_share + (1 - miss_share) * rates.l2_latency_share)


def _issue_ns(work: Work, rates: Rates) -> float:
    """All that the warps do in one step apart from multiplying."""
    a, b, step = work.a, work.b, work.step
    return (
        step.warps * rates.warp_step_ns
        + (a.vector_loads + b.vector_loads) * rates.vector_load_ns
        + (a.narrow_loads + b.narrow_loads) * rates.narrow_load_ns
        + step.fma_operands * rates.fma_operand_ns
        + step.conflicting_operands * rates.bank_conflict_ns
        + step.converted * rates.convert_ns
        + step.restaged * rates.restage_ns
        + step.transposed * rates.transpose_ns
        + step.spills * rates.spill_ns
    )


def _dram(work: Work, rates: Rates) -> tuple[float, float]:
    """Per block: the operand bytes that miss L2, and DRAM's time for those and the epilogue's.

    A's band is read again by the next wave, and B by the next band. Each survives if what lies between fits.
    """
    a, b, grid = work.a, work.b, work.grid
    wave_miss = 1 / (1 + (rates.l2_reach / grid.wave_set) ** 3)
    band_miss = 1 / (1 + (rates.l2_reach / grid.band_set) ** 3)
    drift = rates.drift_share * wave_miss
    a_bytes = a.total_bytes * (1 + (grid.a_passes - 1) * wave_miss + (grid.a_readers - grid.a_passes) * drift)
    b_bytes = b.total_bytes * (1 + (grid.b_passes - 1) * band_miss + (grid.b_readers - grid.b_passes) * drift)
    a_bytes = a_bytes * (1 - grid.a_in_l2)
    missed_bytes = (a_bytes + b_bytes * (1 - grid.b_in_l2)) / grid.blocks
    partial_bytes = (a_bytes * a.partial_lines + b_bytes * b.partial_lines) / grid.blocks
    moved_bytes = (a_bytes + b_bytes) / grid.blocks + work.ending.moved_bytes
    moved_bytes = moved_bytes + partial_bytes * rates.dram_partial_line_cost
    return missed_bytes, moved_bytes / (rates.dram_gb_per_s * 1e3 * rates.dram_share)
