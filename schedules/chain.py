"""Programmatic dependent launch: kernels in a chain, each of which starts while the one before still runs.

    kernel 1   signal | prefetch | wait | work ..........|
    kernel 2            signal | prefetch | wait ........| work ..........|

A kernel signals that the next may start, asks L2 for its weights, and then waits for the one before to end.
So its launch is hidden, and the memory stays busy in between.
"""

import math
from dataclasses import replace

from schedules.matmul import FEW_ROWS, Matmul, Tile
from schedules.target import Target
from schedules.units import LINE_BYTES, next_power_of_two

_LONGEST_US = 100
"""A neighbour that waits takes a share of the multiprocessors, which can slow a kernel that needs them."""
_L2_SHARE = 1 / 4
"""What one launch may prefetch. Half of the cache may hold copies, and the launch before has a share too."""
_MOST_LINES_PER_THREAD = 8
_RESERVED_SHARED_BYTES = 1024


def has_dependent_launch(target: Target) -> bool:
    return target.chip.backend == "cuda" and int(target.chip.arch) >= 90


def gains_from_dependent_launch(us: float, target: Target, has_few_rows: bool = False) -> bool:
    """A product of few rows only streams its weights, however long it takes."""
    return has_dependent_launch(target) and (us <= _LONGEST_US or has_few_rows)


def start_us(target: Target) -> float:
    """From a launch until a block's first loads arrive."""
    return target.rates.launch_us + target.rates.block_start_us + target.rates.load_latency_us


def overlap_us(us: float, target: Target) -> float:
    """What a launch of this length saves in a chain, where its start gives way to what a link costs."""
    saved_us = min(us, start_us(target)) - target.rates.chained_launch_us
    return max(saved_us, 0) if has_dependent_launch(target) else 0


def chained_us(us: float, target: Target) -> float:
    """The time of a launch that follows another of ours."""
    return us - overlap_us(us, target)


def without_overlap(target: Target) -> Target:
    return replace(target, rates=replace(target.rates, chained_launch_us=math.inf))


def stays_in_l2(size_bytes: float, target: Target) -> bool:
    """From one launch to the next."""
    return size_bytes <= _L2_SHARE * target.chip.l2_bytes


def leaving_room(rows: int, target: Target) -> Target:
    """The limits for a block. In decoding it leaves half of a multiprocessor to the next kernel."""
    if rows > FEW_ROWS or not has_dependent_launch(target):
        return target
    chip = target.chip
    shared_bytes = chip.shared_bytes_per_multiprocessor // 2 - _RESERVED_SHARED_BYTES
    half = replace(
        chip,
        shared_bytes_per_block=min(chip.shared_bytes_per_block, shared_bytes),
        registers_per_multiprocessor=chip.registers_per_multiprocessor // 2,
    )
    return replace(target, chip=half)


def prefetched_depth(problem: Matmul, tile: Tile, resident: int, target: Target) -> int:
    """How far along K a block prefetches its weights, if a multiprocessor runs so many blocks at once.

    Blocks of many rows that run in waves ask only for their first steps, since others read the same weights.
    """
    first_steps = tile.block_k * next_power_of_two(tile.stages - 1)
    wave, item_bytes = resident * target.chip.multiprocessors, problem.item_bytes[1]
    if problem.m > tile.block_m and tile.blocks(problem) > wave:
        return first_steps
    open_columns = min(problem.batch * problem.n, wave * tile.block_n)
    by_cache = _L2_SHARE * target.chip.l2_bytes / (open_columns * item_bytes)
    lines = _MOST_LINES_PER_THREAD * tile.warps * target.chip.warp_size
    most = min(by_cache, lines * LINE_BYTES / (tile.block_n * item_bytes))
    return min(next_power_of_two(problem.k), next_power_of_two(int(max(most, LINE_BYTES)) + 1) // 2)
