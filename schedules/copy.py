"""The schedule of a kernel that only copies."""

from dataclasses import dataclass

from schedules.units import next_power_of_two

_BLOCK_ELEMENTS = 2048


@dataclass(frozen=True)
class Copy:
    rows: int
    columns: int
    moved_bytes: int


@dataclass(frozen=True)
class CopySchedule:
    block_rows: int
    block_columns: int
    warps: int = 8

    def __str__(self) -> str:
        return f"{self.block_rows}x{self.block_columns}, {self.warps} warps"


def deduce(problem: Copy) -> CopySchedule:
    """Rows are cut into short pieces, so that a length just past a power of two wastes few lanes."""
    block_columns = min(next_power_of_two(problem.columns), 256)
    return CopySchedule(min(next_power_of_two(problem.rows), _BLOCK_ELEMENTS // block_columns), block_columns)
