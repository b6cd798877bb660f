"""The schedule of a kernel that only goes over tiles: a padded copy, or the second stage of a split K."""

from dataclasses import dataclass

from schedules.target import Target
from schedules.units import clamp, next_power_of_two

WIDEST_BLOCK = 256
"""A row of no more columns lies in one tile."""
_TALLEST_BLOCK_ELEMENTS = 2048
_ELEMENTS_PER_WARP, _MOST_WARPS = 128, 8


@dataclass(frozen=True)
class Copy:
    rows: int
    columns: int
    moved_bytes: int
    group_columns: int = 1
    """Aligned runs of this many are needed together."""


@dataclass(frozen=True)
class CopySchedule:
    block_rows: int
    block_columns: int
    warps: int = 8

    def __str__(self) -> str:
        return f"{self.block_rows}x{self.block_columns}, {self.warps} warps"


def deduce(problem: Copy, target: Target) -> CopySchedule:
    """Rows are cut into short pieces, so that a length just past a power of two wastes few lanes.

    A block takes several rows only once every multiprocessor has work.
    """
    columns = max(min(next_power_of_two(problem.columns), WIDEST_BLOCK), problem.group_columns)
    share = next_power_of_two(problem.rows * problem.columns // target.chip.multiprocessors)
    elements = clamp(share, WIDEST_BLOCK, _TALLEST_BLOCK_ELEMENTS)
    rows = clamp(elements // columns, 1, next_power_of_two(problem.rows))
    return CopySchedule(rows, columns, clamp(rows * columns // _ELEMENTS_PER_WARP, 1, _MOST_WARPS))
