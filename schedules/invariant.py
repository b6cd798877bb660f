"""Schedules under which a row's arithmetic has one order, whatever the rows around it and their layout."""

from schedules import fitting
from schedules.matmul import Matmul, MatmulSchedule
from schedules.reduction import Reduction, ReductionSchedule, complete, fits_on_chip
from schedules.target import Target
from schedules.units import clamp, next_power_of_two

NOMINAL_ROWS = 256
"""Every matmul is planned for this many: between a step of decoding and a prefill."""

_WARPGROUP_ROWS = 64
_MOST_SLICES = 8
_NARROWEST_BLOCK, _WIDEST_BLOCK = 256, 4096
_ELEMENTS_PER_THREAD, _MOST_WARPS = 8, 8


def matmul_candidates(problem: Matmul, target: Target) -> list[MatmulSchedule]:
    """Every tile adds along K in order. These are also tall enough to use one and the same instruction."""
    ranked = fitting.candidates(problem, target)
    return [schedule for schedule in ranked if schedule.tile.block_m >= _WARPGROUP_ROWS] or list(ranked)


def deduce_reduction(problem: Reduction, target: Target) -> ReductionSchedule:
    """A row is added up block by block, and the block's lanes then in pairs. So only its width matters."""
    columns = next_power_of_two(problem.columns)
    width = min(columns, clamp(columns // _MOST_SLICES, _NARROWEST_BLOCK, _WIDEST_BLOCK))
    rows = max((_WIDEST_BLOCK if problem.across_rows else _NARROWEST_BLOCK) // width, 1)
    warps = clamp(rows * width // (_ELEMENTS_PER_THREAD * target.chip.warp_size), 1, _MOST_WARPS)
    streamed = rows * columns > _MOST_SLICES * _WIDEST_BLOCK or not fits_on_chip(problem)
    return complete(problem, target, rows, width, warps, streamed)


def shrink_reduction(
    problem: Reduction, schedule: ReductionSchedule, target: Target, resource: fitting.Resource
) -> ReductionSchedule | None:
    """Stream the row, and then take fewer rows. The block's width stays."""
    rows = schedule.rows_per_block // 2 if schedule.streamed else schedule.rows_per_block
    return complete(problem, target, rows, schedule.block_columns, schedule.warps, True) if rows else None
