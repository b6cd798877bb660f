"""Schedules for reductions, level by level: a thread's vectors, a warp, a block's warps, and blocks."""

import functools
from dataclasses import dataclass, replace

from schedules.chain import start_us
from schedules.fitting import Resource
from schedules.target import Target
from schedules.times import dram_us
from schedules.units import LINE_BYTES, ceil_div, clamp, next_power_of_two

_LOAD_BYTES_PER_THREAD = 64
"""With this much in flight for each thread, a full chip keeps its memory busy."""
_MOST_ELEMENTS_PER_THREAD = 32
_ON_CHIP_BYTES = 128 << 10
"""Half of a multiprocessor's registers, which leaves the other half for the arithmetic."""
_STREAMED_ELEMENTS_PER_THREAD = 16
SHORTEST_PEELED_ROW = 2049
"""From here on a block has one row, so that the row's head has one length."""
_BURST_BYTES = 64
_MOST_SLICES = 8
_MOST_THREADS = 1024
_MOST_SPLITS = 512
_SMALLEST_PIECE_BYTES = 8 << 10


@dataclass(frozen=True)
class Reduction:
    """`rows` independent reductions of `columns` elements each, with the work around them."""

    rows: int
    columns: int
    read_bytes: int = 2
    """Per element, over all inputs that span both axes. `write_bytes` is the same for outputs."""
    write_bytes: int = 0
    item_bytes: int = 2
    """The narrowest of those inputs."""
    vector: int = 8
    """How many elements one load can take."""
    across_rows: bool = False
    """Neighbours in memory belong to neighbouring rows, as in a sum over the leading axis."""
    held: int = 1
    """How many 32-bit values of each element are needed again after a reduction."""
    passes: int = 1
    """How many times a row is read if it is not held on chip."""
    column_sums: int = 0
    """How many sums over the rows ride along. Each block then walks through many rows."""
    splits: int = 1
    """The region is one of this many pieces, which are separate blocks of one launch."""
    peeled: bool = False
    """Rows start or end within a vector. Between a head and a tail they can still be loaded by `vector`."""
    shared_bytes: float = 0
    """Of `read_bytes`, those that other rows read too, and that therefore come from L2."""


@dataclass(frozen=True)
class ReductionSchedule:
    vector: int
    """Neighbouring elements of a row that one thread loads at once."""
    threads_per_row: int
    warps_per_row: int
    """With one, a shuffle finishes the row. With more, their partial results meet in a second shuffle."""
    rows_per_block: int
    block_columns: int
    warps: int
    streamed: bool
    """The row passes through in blocks of columns, instead of being loaded once and held in registers."""
    slices: int = 1
    """On chip, a row is this many blocks side by side, so that an odd length wastes few lanes."""
    splits: int = 1
    stages: int = 1
    peeled: bool = False

    def __str__(self) -> str:
        where = "streamed" if self.streamed else "on chip"
        parts = [
            f"{self.rows_per_block}x{self.block_columns * self.slices} {where}",
            f"{self.warps} warps, {self.warps_per_row} a row",
            f"vectors of {self.vector}" + " between a head and a tail" * self.peeled,
        ]
        return ", ".join(parts + [f"{self.splits} splits"] * (self.splits > 1))


def fits_on_chip(problem: Reduction) -> bool:
    rows = _narrowest_rows(problem) if problem.across_rows else 1
    values = max(problem.held, 1) + problem.column_sums
    return rows * problem.columns * 4 * values <= _ON_CHIP_BYTES


@functools.lru_cache(maxsize=4096)
def deduce(problem: Reduction, target: Target) -> ReductionSchedule:
    # A row that is read only once gains nothing from being held, beyond what one step of a loop holds.
    short = problem.columns <= (256 if problem.across_rows else 8192)
    on_chip = (fits_on_chip(problem) and (short or problem.passes > 1)) or problem.column_sums > 0
    return (_across_rows if problem.across_rows else _along_rows)(problem, target, streamed=not on_chip)


def _along_rows(problem: Reduction, target: Target, streamed: bool) -> ReductionSchedule:
    chip = target.chip
    rows, columns = problem.rows * problem.splits, next_power_of_two(problem.columns)
    vector = min(problem.vector, columns)
    most = _STREAMED_ELEMENTS_PER_THREAD if streamed or problem.column_sums else _MOST_ELEMENTS_PER_THREAD
    per_thread = clamp(_floor_power_of_two(_LOAD_BYTES_PER_THREAD // max(problem.read_bytes, 1)), 8, most)
    if rows * columns < per_thread * chip.multiprocessors * 256:
        per_thread = 4  # Too little work to fill the chip, so the time is one thread's latency.
    per_thread = max(per_thread, vector)
    if streamed:
        # Rows that are read again should still be in L2 by then, so few run at once, each on many threads.
        few = problem.passes > 1 or rows < 2 * chip.multiprocessors
        columns = min(columns, per_thread * (_MOST_THREADS if few else _MOST_THREADS // 4))
    warps_per_row = clamp(columns // (per_thread * chip.warp_size), 1, _MOST_THREADS // chip.warp_size)
    if streamed:
        return complete(problem, target, 1, columns, warps_per_row, streamed)

    # A slice is one vector for each of the row's threads. Triton then puts further warps on further rows.
    sweep = min(warps_per_row * chip.warp_size * vector, columns)
    width, rows_per_block = max(sweep, columns // _MOST_SLICES), 1
    if width == sweep:
        rows_per_block = clamp(4 * chip.warp_size * per_thread // columns, 1, next_power_of_two(problem.rows))
    warps = clamp(
        rows_per_block * columns // (per_thread * chip.warp_size), warps_per_row, max(warps_per_row, 4)
    )
    return complete(problem, target, rows_per_block, width, warps, streamed)


def spans_warps(problem: Reduction, target: Target) -> bool:
    """Whether a row is spread over several warps, and a block does nothing but reduce it."""
    return not (problem.across_rows or problem.column_sums) and deduce(problem, target).warps_per_row > 1


def one_row_a_block(problem: Reduction, target: Target) -> ReductionSchedule:
    schedule = deduce(problem, target)
    return complete(problem, target, 1, schedule.block_columns, schedule.warps_per_row, schedule.streamed)


def _across_rows(problem: Reduction, target: Target, streamed: bool) -> ReductionSchedule:
    """A block takes a cache line's worth of rows, or as few as fill a burst if the chip needs more blocks."""
    chip, columns = target.chip, next_power_of_two(problem.columns)
    widest = max(LINE_BYTES // problem.item_bytes, 0 if streamed else 2048 // columns)
    rows = min(widest, next_power_of_two(problem.rows))
    while rows > _narrowest_rows(problem) and (
        ceil_div(problem.rows, rows) * problem.splits < chip.multiprocessors
        or (not streamed and rows * columns * 4 * max(problem.held, 1) > _ON_CHIP_BYTES // 2)
    ):
        rows //= 2
    if streamed:
        columns = min(columns, 256 * _STREAMED_ELEMENTS_PER_THREAD // rows)
    threads = clamp(rows * columns // _STREAMED_ELEMENTS_PER_THREAD, chip.warp_size, _MOST_THREADS)
    return complete(problem, target, rows, columns, threads // chip.warp_size, streamed)


def _narrowest_rows(problem: Reduction) -> int:
    return min(_BURST_BYTES // problem.item_bytes, next_power_of_two(problem.rows))


def _floor_power_of_two(value: int) -> int:
    return 1 << max(value.bit_length() - 1, 0)


def complete(
    problem: Reduction, target: Target, rows: int, columns: int, warps: int, streamed: bool
) -> ReductionSchedule:
    """Triton lays threads along the contiguous axis first, a vector each. The levels follow from that."""
    warp_size = target.chip.warp_size
    threads = warps * warp_size
    vector = clamp(
        rows * columns // threads, 1, min(problem.vector, rows if problem.across_rows else columns)
    )
    if problem.across_rows:
        beside = min(rows // vector, threads)
        threads_per_row, vector = min(threads // beside, columns), 1
        warps_per_row = ceil_div(threads_per_row * min(beside, warp_size), warp_size)
    else:
        threads_per_row = min(columns // vector, threads)
        warps_per_row = ceil_div(threads_per_row, warp_size)
    slices = 1 if streamed else ceil_div(problem.columns, columns)
    stages = 3 if problem.column_sums and target.chip.backend == "cuda" else 1
    return ReductionSchedule(
        vector,
        threads_per_row,
        warps_per_row,
        rows,
        columns,
        warps,
        streamed,
        slices,
        problem.splits,
        stages,
        problem.peeled and rows == 1,
    )


def shrink(
    problem: Reduction, schedule: ReductionSchedule, target: Target, resource: Resource
) -> ReductionSchedule | None:
    """Give each thread less, by more warps, fewer rows, or streaming in ever shorter blocks."""
    rows, columns, warps = schedule.rows_per_block, schedule.block_columns, schedule.warps
    threads = warps * target.chip.warp_size
    if resource == "shared memory" and schedule.stages > 1:
        return replace(schedule, stages=schedule.stages - 1)
    streamed, most_warps = schedule.streamed, _MOST_THREADS // 2 // target.chip.warp_size
    if resource == "registers" and warps < most_warps and rows * columns * schedule.slices > threads:
        warps, columns = warps * 2, columns * 2 if schedule.slices > 1 else columns
    elif rows > (_narrowest_rows(problem) if problem.across_rows else 1):
        rows //= 2
    elif problem.column_sums or (streamed and (rows * columns <= threads or columns == 1)):
        return None
    else:
        # A block of 1,024 threads would allow each only 64 registers.
        columns, warps, streamed = max(columns // 2, 1), min(warps, most_warps), True
    return replace(complete(problem, target, rows, columns, warps, streamed), stages=schedule.stages)


def column_splits(problem: Reduction, target: Target) -> int:
    """Into how many pieces to cut each row, when there are too few rows to fill the chip.

    The pieces' results meet in a second launch, so a split has to save more than that costs.
    """
    chip, schedule = target.chip, deduce(problem, target)
    blocks = ceil_div(problem.rows, schedule.rows_per_block)
    if blocks >= 2 * chip.multiprocessors:
        return 1
    smallest_piece = max(_SMALLEST_PIECE_BYTES // (schedule.rows_per_block * problem.item_bytes), 1)
    splits = min(4 * chip.multiprocessors // blocks, problem.columns // smallest_piece, _MOST_SPLITS)
    if problem.write_bytes:  # Every block of the second launch then merges all of its rows' partial results.
        splits = min(splits, 2048 // schedule.rows_per_block)
    if splits < 2:
        return 1
    piece = replace(problem, columns=ceil_div(problem.columns, splits), splits=splits)
    first = replace(piece, write_bytes=0, passes=1)
    second_us = predict_us(replace(piece, passes=1), None, target) if problem.write_bytes else 0
    split_us = predict_us(first, None, target) + max(second_us, target.rates.launch_us)
    return splits if split_us < predict_us(problem, schedule, target) else 1


def piece_granule(problem: Reduction) -> int:
    """Pieces are multiples of this many columns, which keeps their loads aligned and their steps whole."""
    return 64 if problem.across_rows else 1024


def row_splits(problem: Reduction, target: Target) -> int:
    """How many blocks share the rows when column sums ride along. Each leaves its own partial sums."""
    schedule = deduce(problem, target)
    resident = clamp(512 // (schedule.warps * target.chip.warp_size), 1, 8)
    return clamp(problem.rows // max(schedule.rows_per_block, 4), 1, resident * target.chip.multiprocessors)


def predict_us(problem: Reduction, schedule: ReductionSchedule | None, target: Target) -> float:
    """The slower of the memory's time and the busiest multiprocessor's."""
    chip, rates = target.chip, target.rates
    schedule = schedule or deduce(problem, target)
    rows_per_block = problem.rows if problem.column_sums else min(schedule.rows_per_block, problem.rows)
    blocks = ceil_div(problem.rows, rows_per_block) * problem.splits
    reads = problem.passes if schedule.streamed else 1
    block_reads = rows_per_block * problem.columns * problem.read_bytes
    block_writes = rows_per_block * problem.columns * problem.write_bytes
    cached = min(blocks, 2 * chip.multiprocessors) * block_reads <= chip.l2_bytes // 2
    own_reads = rows_per_block * problem.columns * (problem.read_bytes - problem.shared_bytes)
    memory = dram_us(blocks * (own_reads * (1 if cached else reads) + block_writes), target)
    # An element that is computed from indices alone takes about as long as loading a byte.
    block_bytes = max(own_reads * reads + block_writes, rows_per_block * problem.columns)
    block_us = max(
        block_bytes / (rates.store_gb_per_s_per_multiprocessor * 1e3),
        block_reads * reads / (rates.l2_gb_per_s_per_multiprocessor * 1e3),
    )
    return start_us(target) + max(memory, ceil_div(blocks, chip.multiprocessors) * block_us)
